//! Where things are on a host. All are the host's own paths, also when the agent runs in a container.

pub const CONFIG: &str = "/etc/kubernetes/agent.yaml";
pub const KUBERNETES: &str = "/etc/kubernetes";
pub const MANIFESTS: &str = "/etc/kubernetes/manifests";
/// Where `agent stop` keeps the manifests, so that the kubelet does not run them.
pub const PARKED: &str = "/etc/kubernetes/manifests.stopped";
/// The same for manifests that the agent did not write and whose pods may hold a virtual IP.
pub const PARKED_OTHERS: &str = "/etc/kubernetes/manifests.stopped-others";
pub const PKI: &str = "/etc/kubernetes/pki";
pub const CA_CERT: &str = "/etc/kubernetes/pki/ca.crt";
/// Where `ca.crt` is a bundle: only the certificate that signs.
pub const SIGNING_CERT: &str = "/etc/kubernetes/pki/ca-signing.crt";
pub const CA_KEY: &str = "/etc/kubernetes/pki/ca.key";
pub const FRONT_PROXY_CA_CERT: &str = "/etc/kubernetes/pki/front-proxy-ca.crt";
pub const ETCD_CA_CERT: &str = "/etc/kubernetes/pki/etcd/ca.crt";
/// An `EncryptionConfiguration`. It lies with the other keys, so whatever saves or removes them covers it too.
pub const ENCRYPTION_CONFIG: &str = "/etc/kubernetes/pki/encryption-config.yaml";
/// Once a key has been rotated. During a rotation it has the old keys and the new.
pub const LINEAGE: &str = "/etc/kubernetes/pki/rotation.json";
pub const ADMIN_CONF: &str = "/etc/kubernetes/admin.conf";
pub const SUPER_ADMIN_CONF: &str = "/etc/kubernetes/super-admin.conf";
pub const BOOTSTRAP_KUBELET_CONF: &str = "/etc/kubernetes/bootstrap-kubelet.conf";
pub const KUBELET_CONF: &str = "/etc/kubernetes/kubelet.conf";
pub const ROOT_KUBECONFIG: &str = "/root/.kube/config";

/// kubeadm's input for this host, and the part of it that the whole cluster shares.
pub const KUBEADM_CONFIG: &str = "/etc/kubernetes/agent/kubeadm.yaml";
pub const KUBEADM_SHARED_CONFIG: &str = "/etc/kubernetes/agent/kubeadm-shared.yaml";
/// The config as it was last applied; the operator's own may be ahead of it.
pub const APPLIED_CONFIG: &str = "/etc/kubernetes/agent/applied.yaml";
pub const KUBEADM_PATCHES: &str = "/etc/kubernetes/agent/patches";
/// What the config names by a relative path: `apply` copies it here from beside the config.
pub const CONFIG_FILES: &str = "/etc/kubernetes/agent/files";
pub const KUBEADM_INPUT: &str = "/etc/kubernetes/agent";
/// Mounted into the API server: audit policy, admission, egress and webhook files.
pub const API_SERVER_FILES: &str = "/etc/kubernetes/apiserver";
pub const AUDIT_POLICY: &str = "/etc/kubernetes/apiserver/audit-policy.yaml";
pub const AUDIT_WEBHOOK: &str = "/etc/kubernetes/apiserver/audit-webhook.yaml";
pub const TOKEN_WEBHOOK: &str = "/etc/kubernetes/apiserver/token-webhook.yaml";
pub const ADMISSION_CONFIG: &str = "/etc/kubernetes/apiserver/admission.yaml";
pub const EGRESS_SELECTOR: &str = "/etc/kubernetes/apiserver/egress-selector.yaml";
pub const AUDIT_LOGS: &str = "/var/log/kubernetes";
pub const SYSCTLS: &str = "/etc/sysctl.d/90-kubernetes-agent.conf";

pub const KONNECTIVITY_CONF: &str = "/etc/kubernetes/konnectivity-server.conf";
pub const KONNECTIVITY_CERT: &str = "/etc/kubernetes/pki/konnectivity-server.crt";
pub const KONNECTIVITY_KEY: &str = "/etc/kubernetes/pki/konnectivity-server.key";
pub const AWS_IAM_CERT: &str = "/etc/kubernetes/pki/aws-iam-authenticator.crt";
pub const AWS_IAM_KEY: &str = "/etc/kubernetes/pki/aws-iam-authenticator.key";
pub const AWS_IAM_ADMIN_CONF: &str = "/etc/kubernetes/admin-aws-iam.yaml";

pub const KUBELET_DIR: &str = "/var/lib/kubelet";
pub const KUBELET_CONFIG: &str = "/var/lib/kubelet/config.yaml";
pub const KUBELET_FLAGS: &str = "/var/lib/kubelet/kubeadm-flags.env";
/// Where distributions and operators put the kubelet's flags. A later one wins.
pub const KUBELET_FLAG_FILES: [&str; 7] = [
    "/etc/systemd/system/kubelet.service",
    "/etc/systemd/system/kubelet.service.d",
    KUBELET_FLAGS,
    "/etc/kubernetes/kubelet.env",
    "/etc/conf.d/kubelet",
    "/etc/sysconfig/kubelet",
    "/etc/default/kubelet",
];
/// A symlink that the kubelet moves each time it rotates; the certificate and its key are in one file.
pub const KUBELET_CLIENT: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";
pub const KUBELET_SERVING_CERT: &str = "/var/lib/kubelet/pki/kubelet.crt";
pub const KUBELET_SERVING_KEY: &str = "/var/lib/kubelet/pki/kubelet.key";

/// The agent's own: the journal, locks, staging and what was set aside.
pub const STATE: &str = "/var/lib/controlplane-agent";

/// What `apply` has put there for the next operation. It goes when the host is up to date.
pub const DELIVERED: &str = "/var/lib/controlplane-agent/delivered";
/// Charts and components from a bundle.
pub const BUNDLED: &str = "/var/lib/controlplane-agent/bundled";
pub const CNI_PLUGINS: &str = "/opt/cni/bin";
pub const POD_NETWORK: &str = "/etc/cni/net.d/10-controlplane-agent.conflist";

/// Where a host has the download of that name, if a bundle has brought it.
pub fn bundled(name: &str) -> String {
    format!("{BUNDLED}/{}", super::sha256(name.as_bytes()))
}

pub fn manifest(pod: &str) -> String {
    format!("{MANIFESTS}/{pod}.yaml")
}
