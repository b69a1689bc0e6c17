# KubeZero 1.35 keeps this at /etc/kubernetes/kubeadm-values.yaml. All values are invented. See docs/adopting.md.
# Second of three controllers on AWS, as the file stands after a join.
# No addons, network or backup settings: those live in the cluster.
global:
  clusterName: rowan-prod
  highAvailable: true
  platform: aws # read by the script only

domain: rowan.example.org
nodeName: ctl-b.rowan.example.org
listenAddress: 198.51.100.12
nodeLabels: "topology.kubernetes.io/zone=eu-central-1b,node.kubernetes.io/kubezero.version=v1.35.6"
providerID: aws:///eu-central-1b/i-0fedcba9876543210

systemd: false
protectKernelDefaults: true

featureGates: # names only; each is set to true
  - CustomCPUCFSQuotaPeriod
  - MutatingAdmissionPolicy

api:
  endpoint: api.rowan.example.org:6443
  listenPort: 6443
  etcdServers: "https://etcd-a.rowan.example.org:2379,https://etcd-b.rowan.example.org:2379,https://etcd-c.rowan.example.org:2379"
  apiAudiences: "istio-ca,sts.amazonaws.com"
  serviceAccountIssuer: https://oidc.example.org/k8s/rowan-prod
  runtimeConfig: admissionregistration.k8s.io/v1beta1=true
  awsIamAuth: true # a plain bool since 1.31
  falco:
    enabled: false
  extraArgs: # a name/value list since 1.31
    - name: event-ttl
      value: 2h

etcd:
  nodeName: etcd-b.rowan.example.org
  imageTag: 3.5.26-0 # optional pin
  # The next two keys are written by join.
  state: existing
  initialCluster: etcd-a.rowan.example.org=https://etcd-a.rowan.example.org:2380,etcd-b.rowan.example.org=https://etcd-b.rowan.example.org:2380,etcd-c.rowan.example.org=https://etcd-c.rowan.example.org:2380
  extraArgs:
    - name: snapshot-count
      value: "5000"
