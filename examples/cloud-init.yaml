#cloud-config
# The same user data for every host. The machine image has systemd, containerd, the kubelet and kubeadm's service for it.
# User data is no place for the backup password: here each host fetches it with its own cloud identity.
write_files:
  - path: /etc/kubernetes/agent.yaml
    permissions: "0600"
    content: |
      clusterName: prod
      kubernetesVersion: v1.37.2
      endpoint: api.example.org:6443
      nodes:
        cp1: {address: 192.0.2.11}
        cp2: {address: 192.0.2.12}
        cp3: {address: 192.0.2.13}
      backup:
        repository: s3:https://s3.example.org/backups/prod
        passwordCommand: aws ssm get-parameter --name /prod/backup --with-decryption --query Parameter.Value --output text

  # It runs until it has succeeded once. From then on the kubelet starts the control plane, and the chart does the rest.
  - path: /etc/systemd/system/agent-first-boot.service
    content: |
      [Unit]
      Description=Bootstrap, join or restore this host
      Wants=network-online.target containerd.service
      After=network-online.target containerd.service
      ConditionPathExists=!/var/lib/agent-first-boot.done
      StartLimitIntervalSec=0

      [Service]
      Type=oneshot
      Environment=IMAGE=localhost/controlplane-agent:v1.37.2
      ExecStartPre=sh -c 'ctr -n k8s.io images ls -q | grep -qxF ${IMAGE} || ctr -n k8s.io images pull ${IMAGE}'
      ExecStart=ctr -n k8s.io run --rm --privileged --net-host --with-ns pid:/proc/1/ns/pid \
        --mount type=bind,src=/,dst=/host,options=rbind:rslave:rw ${IMAGE} agent-${INVOCATION_ID} agent up
      ExecStartPost=touch /var/lib/agent-first-boot.done
      Restart=on-failure
      RestartSec=15

      [Install]
      WantedBy=multi-user.target

runcmd:
  - [systemctl, enable, --now, --no-block, agent-first-boot.service]
