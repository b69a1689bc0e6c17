# The agent on a host that has no cluster yet. As root, with /etc/kubernetes/agent.yaml in place:
#
#   podman kube play --replace host-pod.yaml
#   podman logs --follow controlplane-agent-main
#   podman wait controlplane-agent-main        # prints the exit code
#
# Not a static pod: the agent sets the kubelet up, and needs it stopped or unconfigured before.
apiVersion: v1
kind: Pod
metadata:
  name: controlplane-agent
spec:
  restartPolicy: Never
  hostNetwork: true
  hostPID: true
  containers:
    - name: main
      image: localhost/controlplane-agent:v1.37.2
      imagePullPolicy: IfNotPresent
      # Or [bootstrap], [join] or [restore]; `up` picks the one that this host needs.
      args: [up]
      # To restore on a host without a config, name the repository. Paths are as the container sees them.
      # env:
      #   - {name: RESTIC_REPOSITORY, value: "s3:https://s3.example.org/backups/prod"}
      #   - {name: RESTIC_PASSWORD_FILE, value: /host/root/backup-password}
      #   - {name: AWS_SHARED_CREDENTIALS_FILE, value: /host/root/.aws/credentials}
      securityContext:
        privileged: true
      volumeMounts:
        - {name: host, mountPath: /host, mountPropagation: HostToContainer}
  volumes:
    - {name: host, hostPath: {path: /, type: Directory}}
