//! What depends on the minor version of Kubernetes. From 1.31 to 1.34 kubeadm takes the same input.

use crate::config::{Version, values::OLDEST_KUBERNETES};

/// The first with kubeadm's `v1beta4`. The config refuses older ones as it is read.
pub const OLDEST: Version = OLDEST_KUBERNETES;
pub const NEWEST_TESTED: Version = Version::new(1, 34, 3);

pub const KUBEADM_API: &str = "kubeadm.k8s.io/v1beta4";
pub const KUBELET_API: &str = "kubelet.config.k8s.io/v1beta1";
pub const KUBE_PROXY_API: &str = "kubeproxy.config.k8s.io/v1alpha1";

/// What to tell the operator about a minor that is newer than the tested ones.
pub fn warning(version: Version) -> Option<String> {
    let Version { major, minor, .. } = NEWEST_TESTED;
    ((version.major, version.minor) > (major, minor)).then(|| {
        format!("Kubernetes {version} is newer than this agent was tested with (v{major}.{minor}); try it on a spare cluster first")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_newer_minor_gets_a_warning() {
        for (version, warns) in [("1.31.0", false), ("1.34.9", false), ("1.35.0", true), ("2.0.0", true)] {
            assert_eq!(warning(version.parse().unwrap()).is_some(), warns, "{version}");
        }
    }
}
