# The specs of Kubernetes' own suites that do not run: words of the name, and the reason. Every other spec must pass.
e2e_kubeadm:
  "kubeadm-certs [copy-certs]": >-
    Three specs that are only for `kubeadm init --upload-certs`. The agent never puts the CAs' keys into that Secret.
  "dual-stack podSubnet": It skips itself, since the cluster has only IPv4.
e2e: {}
