# KubeZero up to 1.22 keeps this at /etc/kubernetes/kubezero.yaml. All values are invented. See docs/adopting.md.
# First of three controllers on AWS, before any join has edited the file.
clusterName: larch-prod
highAvailable: true
domain: larch.example.org

nodeName: ctl-a.larch.example.org
listenAddress: 192.0.2.11
nodeLabels: "topology.kubernetes.io/region=eu-west-1,topology.kubernetes.io/zone=eu-west-1a"
providerID: aws:///eu-west-1a/i-0123456789abcdef0

systemd: false
protectKernelDefaults: true

api:
  endpoint: api.larch.example.org:6443
  listenPort: 6443
  etcdServers: "https://etcd-a.larch.example.org:2379,https://etcd-b.larch.example.org:2379,https://etcd-c.larch.example.org:2379"
  apiAudiences: "istio-ca,sts.amazonaws.com"
  serviceAccountIssuer: https://oidc.example.org/k8s/larch-prod
  oidcEndpoint: s3://example-org-config/k8s/larch-prod # read by nothing
  extraArgs: # a map in this layout
    event-ttl: 2h
  awsIamAuth: # a map in this layout
    enabled: true # files migrated from 1.20 may hold the string "true"
    workerNodeRole: arn:aws:iam::111122223333:role/larch-prod-worker
    kubeAdminRole: arn:aws:iam::111122223333:role/larch-prod-admin

etcd:
  # Member name and also the host in its peer and client URLs: must resolve.
  nodeName: etcd-a.larch.example.org
  state: new # join writes "existing" here and adds initialCluster
  extraArgs:
    snapshot-count: "5000"

# Values for the kubezero-network chart.
network:
  multus:
    enabled: true
  calico:
    enabled: true
  cilium:
    enabled: false

# Values for the kubezero-addons chart.
addons:
  clusterBackup:
    enabled: true
    repository: s3:https://s3.example.org/example-org-config/k8s/larch-prod/clusterBackup
    password: sample-only-not-a-secret
    extraEnv:
      - name: AWS_DEFAULT_REGION
        value: eu-west-1
      - name: RESTIC_RETENTION
        value: "14"
  external-dns:
    enabled: true # also switches on the kubezero-api Service
    provider: aws
  aws-node-termination-handler:
    enabled: true
    queueURL: https://sqs.example.org/111122223333/larch-prod_Nth
