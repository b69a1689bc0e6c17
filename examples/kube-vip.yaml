# The endpoint is a virtual IP that kube-vip moves between the control-plane hosts, so no load balancer is needed.
# It must be a free address on the hosts' own network. kubeadm accepts this file; kube-vip itself was not run with it.
clusterName: home
kubernetesVersion: v1.37.2
endpoint: 192.168.1.10:6443

networking:
  podSubnet: 10.244.0.0/16

nodes:
  cp1: {address: 192.168.1.11}
  cp2: {address: 192.168.1.12}
  cp3: {address: 192.168.1.13}

roles:
  controlPlane:
    staticPods:
      kube-vip:
        spec:
          hostNetwork: true
          priorityClassName: system-node-critical
          # kube-vip elects its leader at https://kubernetes:6443, which this makes the host's own API server.
          hostAliases:
            - {ip: 127.0.0.1, hostnames: [kubernetes]}
          containers:
            - name: kube-vip
              image: ghcr.io/kube-vip/kube-vip:v0.8.9
              args: [manager]
              env:
                - {name: address, value: 192.168.1.10}
                - {name: port, value: "6443"}
                - {name: vip_cidr, value: "32"}
                - {name: vip_arp, value: "true"}
                - {name: vip_leaderelection, value: "true"}
                - {name: cp_enable, value: "true"}
                - {name: cp_namespace, value: kube-system}
                - {name: vip_nodename, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
              securityContext:
                capabilities: {add: [NET_ADMIN, NET_RAW]}
              volumeMounts:
                - {name: kubeconfig, mountPath: /etc/kubernetes/admin.conf, readOnly: true}
          volumes:
            # admin.conf has no rights until the bootstrap is under way. Every control-plane host has super-admin.conf.
            - name: kubeconfig
              hostPath: {path: /etc/kubernetes/super-admin.conf, type: File}
