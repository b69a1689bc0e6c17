//! What depends on the minor version of Kubernetes. From 1.31 to 1.37 kubeadm takes the same input.

use serde_json::Value;

use crate::config::{Version, values::OLDEST_KUBERNETES};

/// The first with kubeadm's `v1beta4`. The config refuses older ones as it is read.
pub const OLDEST: Version = OLDEST_KUBERNETES;
pub const NEWEST_TESTED: Version = Version::new(1, 37, 2);

/// The first whose API server tells which minor it emulates.
pub const OLDEST_FOR_TRIAL: Version = Version::new(1, 33, 0);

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

/// From 1.35 a kubelet does not start on cgroup v1, unless its flag or else its config allows that.
pub fn kubelet_needs_cgroup_v2(version: Version, flag: Option<bool>, config: &Value) -> bool {
    flag.or(config["failCgroupV1"].as_bool()).unwrap_or(version.minor >= 35)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_kubelet_of_1_35_is_stricter() {
        let (old, new) = (Version::new(1, 34, 3), Version::new(1, 35, 0));
        for (version, flag, config, needs) in [
            (old, None, json!({}), false),
            (old, None, json!({"failCgroupV1": true}), true),
            (new, None, json!({}), true),
            (new, None, json!({"failCgroupV1": false}), false),
            (new, Some(false), json!({"failCgroupV1": true}), false),
            (new, Some(true), json!({"failCgroupV1": false}), true),
        ] {
            assert_eq!(kubelet_needs_cgroup_v2(version, flag, &config), needs, "{version} {flag:?} {config}");
        }
    }

    #[test]
    fn only_a_newer_minor_gets_a_warning() {
        for (version, warns) in [("1.31.0", false), ("1.37.9", false), ("1.38.0", true), ("2.0.0", true)] {
            assert_eq!(warning(version.parse().unwrap()).is_some(), warns, "{version}");
        }
    }
}
