# Cilium in place of kube-proxy and Flannel. This example has not been run.
# Its values' keys were checked against the values.yaml of Cilium's main branch at the time of 1.16.
clusterName: prod
# Cilium 1.19 supports Kubernetes up to 1.35.
kubernetesVersion: v1.35.4
endpoint: api.example.org:6443

networking:
  podSubnet: 10.244.0.0/16

kubeProxy:
  enabled: false

# For `agent bundle`, which cannot read that add-on's file on the hosts.
downloads:
  addonImages: {gateway-api: []}

addons:
  # Save standard-install.yaml here, from the Gateway API release that your Cilium asks for: v1.4.1 for 1.19.
  - name: gateway-api
    manifests:
      paths: /etc/kubernetes/addons/gateway-api.yaml

  # The removals are for a cluster that has these; on a new one they do nothing. On a running cluster pods lose
  # their network until each node has been rebooted, which also clears the old interfaces and rules.
  - name: no-kube-proxy
    namespace: kube-system
    remove: {name: kube-proxy}

  - name: no-flannel
    remove:
      labels: {app: flannel}

  - name: cilium
    namespace: kube-system
    helm:
      chart: cilium
      repository: https://helm.cilium.io
      version: 1.19.4
      values:
        # Without kube-proxy, Cilium cannot reach the API through its Service.
        kubeProxyReplacement: true
        k8sServiceHost: ${apiHost}
        k8sServicePort: ${apiPort}
        # Each Node's share of networking.podSubnet.
        ipam: {mode: kubernetes}
        rollOutCiliumPods: true
        operator:
          replicas: ${replicas}
          rollOutPods: true
          prometheus: {enabled: true}
        prometheus: {enabled: true}
        hubble:
          enabled: true
          metrics:
            enabled: [dns, drop, tcp, flow, icmp]
          relay:
            enabled: true
            tolerations: [{key: node-role.kubernetes.io/control-plane, effect: NoSchedule}]
        # What no policy allows is reported, not dropped. Turn audit mode off once Hubble shows no such flows.
        policyEnforcementMode: always
        policyAuditMode: true
        gatewayAPI: {enabled: true}

  - name: cilium-ready
    namespace: kube-system
    timeout: 10m
    wait: {kind: DaemonSet, name: cilium}

  # Last, since Flannel's Namespace may need a working network to go.
  - name: no-flannel-leftovers
    remove:
      labels: {k8s-app: flannel}
