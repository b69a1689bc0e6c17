image:
  # Where you pushed the image that the Dockerfile builds.
  repository: localhost/controlplane-agent
  # For an upgrade, its kubeadm must be of the config's minor.
  tag: v1.37.2
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# How the backup, drill, serve, upgrade and debug pods reach the repository. The host's config wins over these.
repository:
  # A Secret with the keys `repository` and `password`.
  existingSecret: ""
  # More of restic's variables, as in a container's envFrom: [{secretRef: {name: s3-credentials}}]
  envFrom: []
  # For a repository that is a folder: that folder or one above it. Backups see the rest of the host read-only.
  hostPath: ""
  # Those of backup, drill and serve. backup.passwordCommand in the config needs SYS_CHROOT too.
  capabilities: [DAC_READ_SEARCH]

backup:
  enabled: true
  # In UTC.
  schedule: "17 * * * *"

# Proves that the newest backup restores.
drill:
  enabled: true
  schedule: "43 3 * * *"

# A privileged pod on every control-plane host renews the certificates that are due, twice a day.
renewal:
  enabled: true

# For hosts that run no approver of their own: certificates.approver is false in the config.
approver:
  enabled: false

# `agent serve` on every control-plane host. Turn it on with backup.continuous in the config, if the hosts have no
# restic, or if the repository's credentials are in a Secret.
serve:
  enabled: false

# A copy of ANOTHER cluster's repository, which that cluster cannot erase. See docs/mirror.md.
mirror:
  enabled: false
  # That cluster's repository.
  from: ""
  # A PersistentVolumeClaim to keep the mirror in, or else `to`: a place on S3.
  existingClaim: ""
  to: ""
  # Secrets whose key `environment` has the credentials of each side, as NAME=value lines.
  fromSecret: ""
  toSecret: ""
  # A Secret with the key `password`. With it the mirror is drilled every day.
  passwordSecret: ""
  # How long a file stays after the source has dropped it.
  keep: 14d

upgrade:
  # The text of agent.yaml, as in --set-file upgrade.config=agent.yaml. While it is set, each `helm upgrade` takes
  # every control-plane host to it, one after another.
  config: ""
  # All the control-plane Nodes, in the order to upgrade them. Needed where Helm cannot ask the cluster, as in Argo CD.
  nodes: []
  # Evict a host's pods before its kubelet changes.
  drain: false
  # Set aside files that were edited by hand, instead of failing.
  overwriteEdits: false

metrics:
  enabled: true
  # On each control-plane host's own address.
  port: 9479
  # These two need the Prometheus Operator.
  podMonitor: false
  alerts: false
  # For the PodMonitor and the PrometheusRule, so that your Prometheus selects them.
  labels: {}

# A privileged pod to run `agent debug-shell` in.
debug:
  enabled: false
  # By default, any control-plane Node.
  node: ""

# Of every container. A limit could end an upgrade half-way, and a backup's need grows with the cluster.
resources:
  requests: {cpu: 10m, memory: 32Mi}

# Your own taints of the control-plane Nodes, for the backup, the drill and the debug pod. The others tolerate all.
tolerations: []
