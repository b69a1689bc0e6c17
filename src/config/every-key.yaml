# For tests: every key, but those that exclude another one here.
version: 1
clusterName: every
kubernetesVersion: v1.33.4
trial: false
endpoint: api.example.org:443
virtualIP: 192.0.2.100
localBalancer: true
podNetwork: routed
ssh: {user: admin, port: 2222, identityFile: ~/.ssh/cluster}
downloads:
  mirror: https://mirror.example.org
  registryMirror: https://registry.example.org
  registries:
    registry.example.org:
      mirror: https://cache.example.org
      loginFile: /etc/kubernetes/registry-login
      ca: |
        -----BEGIN CERTIFICATE-----
        MIIBbjCCAROgAwIBAgIUJx/X+2EimY3rjd1hFLL/zi/nXiswCgYIKoZIzj0EAwIw
        DDEKMAgGA1UEAwwBYTAeFw0yNzAxMDMwMTUxMTRaFw0yNzAxMDQwMTUxMTRaMAwx
        CjAIBgNVBAMMAWEwWTATBgcqhkjOPQIBBggqhkjOPQMBBwNCAAQtzcrqAFPwb+Ed
        eoR9xep9qpjI01w2BqnmR5UVBU0REZ35HJNA1nomyUM2pfxmg0vqpKsUaK/46Ccq
        gyKNa1kao1MwUTAdBgNVHQ4EFgQUYkwjJ1oXvMTTVjGC8pHnSOeYOGUwHwYDVR0j
        BBgwFoAUYkwjJ1oXvMTTVjGC8pHnSOeYOGUwDwYDVR0TAQH/BAUwAwEB/zAKBggq
        hkjOPQQDAgNJADBGAiEAykIZK1+akRf6khN6VPi7A3EvUMRCY8peLnMYp6CG7qkC
        IQDhU5eofBf9/ygQS7pWGBxHz4BBrtc90LiPlWsAhKN+BQ==
        -----END CERTIFICATE-----
  images: [nginx]
  via: [1.32.9]
  addonImages: {web: [nginx]}
  containerd: 2.3.8
  runc: 1.5.4
  cniPlugins: 1.9.1
  restic: 0.19.1
  helm: 3.22.2
  etcd: 3.5.32
domain: example.org
cloudProvider: external
featureGates: {RotateKubeletServerCertificate: true}
profiling: false
hardening: cis
statusPort: 9481
networking:
  podSubnet: [10.244.0.0/16, "fd00:244::/56"]
  serviceSubnet: 10.96.0.0/16,fd00:96::/112
  dnsDomain: every.local
images: {pullPolicy: Never}
kubernetes: {imageRepository: registry.example.org/kubernetes, imageTag: v1.33.4-eks-1}
apiServer:
  port: 6444
  extraSANs: ["*.example.org", 192.0.2.1]
  gracefulShutdown: true
  drainTime: 10s
  encryptSecrets: true
  verifyKubelets: true
  audit:
    enabled: true
    policy: {rules: [{level: Metadata}]}
    webhook: {url: "http://127.0.0.1:9765/audit"}
  admission:
    plugins: [{name: EventRateLimit, path: /etc/kubernetes/apiserver/limits.yaml}]
  serviceAccount: {issuer: "https://oidc.example.org/every", audiences: [a, b], publicDiscovery: true}
  tokenWebhook:
    url: https://127.0.0.1:9443/review
    caFile: /etc/webhook/ca.crt
    certFile: /etc/kubernetes/apiserver/client.crt
    keyFile: /etc/kubernetes/apiserver/client.key
  extraArgs:
    a: [no, on, 0123, 1e3, 1.30, "~", 12:30, ""]
    b: "a long value: with # all kinds of 'marks', which goes on for well over eighty characters  so that a writer might fold it"
    audit-log-maxage: []
  extraVolumes:
    - {name: extra, hostPath: /srv/a, mountPath: /a, readOnly: true, pathType: DirectoryOrCreate}
controllerManager:
  extraArgs: {profiling: true}
scheduler:
  extraVolumes: [{name: extra, hostPath: /srv/b}]
etcd:
  imageRepository: registry.example.org/etcd-io
  imageTag: 3.5.16-0
  dataDir: /data/etcd
  volume: /data
  dataGuard: true
  serverSANs: [etcd.example.org]
  peerSANs: [peers.example.org]
  extraArgs: {snapshot-count: 5000}
  extraVolumes: [{name: wal, hostPath: /wal}]
kubelet:
  extraArgs: {v: 2}
  config: {maxPods: 200}
kubeProxy:
  enabled: true
  config: {mode: nftables}
coreDNS: {enabled: true, imageTag: v1.12.0}
konnectivity: {enabled: true, version: v0.36.0, host: tunnel.example.org, port: 8133, imageRepository: registry.example.org/kas}
certificates: {directory: /etc/kubernetes/pki, keyAlgorithm: ECDSA-P256, validity: 90d, caValidity: 7300d, approver: false}
backup:
  continuous: true
  keepStream: 48h
  repository: /srv/backups
  passwordFile: /etc/backup-password
  environmentFile: /etc/backup-environment
  keep: {last: 1, hourly: 2, daily: 3, weekly: 4, monthly: 5}
recovery: {autoRestore: true, restoreGrace: 5m, patience: 1h, evictAfter: 30m, selfRepair: false}
notify: {alertmanager: "http://alerts.example.org:9093", webhook: ["https://chat.example.org/a"], heartbeat: "https://ping.example.org/b"}
rebootWindow: {from: "02:00", to: "05:00", days: [sat, sun], timeZone: Europe/Berlin}
metricsAddress: "[::]:9479"
criSocket: unix:///run/crio/crio.sock
labels: {example.org/tier: no, node-role.kubernetes.io/any: "", topology.kubernetes.io/zone: a}
sysctls: {vm.max_map_count: 262144}
ignorePreflightErrors: [NumCPU]
files:
  /etc/motd: {content: "hello\n", mode: 0644}
components:
  - name: kubelet
    url: https://example.org/kubelet
    sha256: 0000000000000000000000000000000000000000000000000000000000000000
    path: /usr/bin/kubelet
  - name: cni
    file: /srv/cni.tar.gz
    sha256: 1111111111111111111111111111111111111111111111111111111111111111
    path: /opt/cni/bin
    archive: true
patches:
  - {target: kube-scheduler, patch: {metadata: {labels: {layer: cluster}}}}
  - {target: kubeletconfiguration, type: merge, patch: {podPidsLimit: 4096}}
roles:
  controlPlane:
    kubelet: {config: {maxPods: 50}}
    patches:
      - {target: kube-scheduler, type: merge, patch: {metadata: {labels: {layer: role}}}}
    staticPods:
      helper: {spec: {containers: [{name: helper, image: helper}]}}
  worker:
    kubelet: {config: {maxPods: 250}}
    taints: [{key: example.org/new, value: yes, effect: NoSchedule}]
nodes:
  cp1:
    name: first
    address: [192.0.2.11, "2001:db8::11"]
    providerID: aws:///eu-central-1a/i-0123
    etcdName: etcd-a
    etcdHost: etcd-a
    ssh: root@192.0.2.11
    apiServer: {extraArgs: {v: 4}}
    patches:
      - {target: kube-scheduler, type: json, patch: [{op: copy, from: /metadata/labels/layer, path: /metadata/labels/seen}]}
  cp2:
  w1: {role: worker}
