version: 1
clusterName: lab
kubernetesVersion: v1.33.4
endpoint: api.lab.test:6443
networking:
  podSubnet: 10.244.0.0/16
nodes:
  cp1:
    address: 10.77.0.11
  cp2:
    address: 10.77.0.12
  cp3:
    address: 10.77.0.13
  w6:
    role: worker
images:
  pullPolicy: Never
konnectivity:
  enabled: false
  version: v0.36.0
kubeProxy:
  config:
    conntrack:
      maxPerCore: 0
kubelet:
  config:
    imageGCHighThresholdPercent: 100
    evictionHard:
      nodefs.available: 0%
      nodefs.inodesFree: 0%
      imagefs.available: 0%
backup:
  repository: /lab/share/repo
  passwordFile: /lab/share/password
  keep:
    hourly: 24
    daily: 7
etcd:
  imageTag: 3.5.16-0
coreDNS:
  enabled: false
