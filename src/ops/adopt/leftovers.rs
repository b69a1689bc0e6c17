//! The settings of the cluster's `kubeadm-config` that the agent's config does not have. Pure.

use serde_json::{Value, json};

use super::fit::{is_owned, items};
use crate::{
    config::parse_duration,
    kubeadm::static_pod::{API_SERVER, CONTROLLER_MANAGER, ETCD, SCHEDULER},
};

/// Each pod's section of kubeadm's ClusterConfiguration.
const SECTIONS: [(&str, &str); 4] = [
    (API_SERVER, "apiServer"),
    (CONTROLLER_MANAGER, "controllerManager"),
    (SCHEDULER, "scheduler"),
    (ETCD, "etcd.local"),
];

/// No settings, or ones for which `adopt` asks what runs, since the record may be out of date.
const OBSERVED: [&str; 6] =
    ["apiVersion", "kind", "kubernetesVersion", "controlPlaneEndpoint", "certificatesDir", "etcd.local.dataDir"];

fn at<'a>(document: &'a Value, path: &str) -> &'a Value {
    path.split('.').fold(document, |value, key| &value[key])
}

/// kubeadm's `extraEnvs` as patches, which is how the config gives a pod variables.
pub fn variables_as_patches(kubeadm: &Value) -> Vec<Value> {
    let patch = |(pod, section): (&str, &str)| {
        let variables = at(kubeadm, section)["extraEnvs"].as_array().filter(|list| !list.is_empty())?;
        Some(json!({"target": pod, "patch": {"spec": {"containers": [{"name": pod, "env": variables}]}}}))
    };
    SECTIONS.into_iter().filter_map(patch).collect()
}

/// What the agent would upload in place of the cluster's ClusterConfiguration, and the patches that every host gets.
pub struct Ours<'a> {
    pub kubeadm: &'a Value,
    pub patches: &'a Value,
}

impl Ours<'_> {
    /// The names of what `theirs` sets and this lacks, or sets otherwise. No values: one may be a secret.
    pub fn lacks(&self, theirs: &Value) -> Vec<String> {
        let mut names = Vec::new();
        self.compare("", theirs, &mut names);
        names.dedup();
        names
    }

    fn compare(&self, path: &str, theirs: &Value, names: &mut Vec<String>) {
        let (section, key) = path.rsplit_once('.').unwrap_or(("", path));
        let pod = SECTIONS.iter().find(|(_, own)| *own == section).map_or("", |(pod, _)| pod);
        match theirs {
            _ if OBSERVED.contains(&path) => {}
            // Before v1beta4 the flags were a map.
            Value::Object(flags) if key == "extraArgs" => {
                let listed = flags.iter().map(|(name, value)| json!({"name": name, "value": value}));
                self.compare(path, &listed.collect(), names);
            }
            Value::Object(map) => {
                for (inner, value) in map {
                    self.compare(format!("{path}.{inner}").trim_start_matches('.'), value, names);
                }
            }
            Value::Array(list) => {
                for item in list.iter().filter(|item| !self.has_item(path, key, pod, item)) {
                    names.push(item["name"].as_str().map_or(path.into(), |name| format!("{path}.{name}")));
                }
            }
            value if !self.has_value(path, value) => names.push(path.into()),
            _ => {}
        }
    }

    fn has_item(&self, path: &str, key: &str, pod: &str, item: &Value) -> bool {
        let mut ours = items(at(self.kubeadm, path));
        match key {
            "extraEnvs" => {
                let patches = items(self.patches).filter(|patch| patch["target"] == pod);
                let containers = patches.flat_map(|patch| items(&patch["patch"]["spec"]["containers"]));
                containers.flat_map(|container| items(&container["env"])).any(|variable| variable == item)
            }
            "extraArgs" if is_owned(pod, item["name"].as_str().unwrap_or_default()) => true,
            _ => ours.any(|own| is_within(item, own)),
        }
    }

    fn has_value(&self, path: &str, value: &Value) -> bool {
        let ours = at(self.kubeadm, path);
        let days = |value: &Value| Some(parse_duration(value.as_str()?).ok()?.as_secs().div_ceil(86_400));
        match path {
            "certificateValidityPeriod" | "caCertificateValidityPeriod" => days(value) == days(ours),
            "featureGates.PublicKeysECDSA" => (*value == true) == (self.kubeadm["encryptionAlgorithm"] == "ECDSA-P256"),
            // That gate comes before this key.
            "encryptionAlgorithm" => *value == "RSA-2048" || value == ours,
            "imageRepository" if ours.is_null() => *value == "registry.k8s.io",
            "apiServer.timeoutForControlPlane" => *value == "4m0s",
            "dns.type" => *value == "CoreDNS",
            // A gate that is turned off is a setting too.
            _ if path.starts_with("featureGates.") => false,
            _ => is_within(value, ours),
        }
    }
}

/// Whether `whole` has all that `part` sets. An empty value sets nothing.
fn is_within(part: &Value, whole: &Value) -> bool {
    match part {
        Value::Object(map) => map.iter().all(|(key, value)| is_within(value, &whole[key])),
        Value::String(text) if text.is_empty() => true,
        Value::String(text) => {
            whole.as_str().is_some_and(|own| own.trim_end_matches('/').eq_ignore_ascii_case(text.trim_end_matches('/')))
        }
        Value::Null | Value::Bool(false) => true,
        _ => part == whole,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        config::{Config, Settings},
        kubeadm::render,
        node::fixed,
        ops::adopt::describe::Records,
    };

    /// Through the config that `adopt` writes, and back to kubeadm's.
    fn leftovers(edit: Value) -> Vec<String> {
        let mut kubeadm = json!({
            "apiVersion": "kubeadm.k8s.io/v1beta4", "kind": "ClusterConfiguration", "clusterName": "kubernetes",
            "kubernetesVersion": "v1.33.4", "controlPlaneEndpoint": "api.test:6443", "imageRepository": "registry.k8s.io",
            "certificatesDir": "/etc/kubernetes/pki", "encryptionAlgorithm": "RSA-2048",
            "certificateValidityPeriod": "8760h0m0s", "caCertificateValidityPeriod": "87600h0m0s",
            "networking": {"dnsDomain": "cluster.local", "serviceSubnet": "10.96.0.0/12"},
            "apiServer": {}, "controllerManager": {}, "scheduler": {}, "dns": {}, "proxy": {},
            "etcd": {"local": {"dataDir": "/var/lib/etcd"}},
        });
        json_patch::merge(&mut kubeadm, &edit);
        let records = Records { kubeadm: kubeadm.clone(), ..Records::default() };
        let config = Config::compose("agent.yaml", records.config()).unwrap();
        let settings = Settings::for_tests(std::str::from_utf8(config.text()).unwrap(), "a");
        let ours = fixed::cluster_configuration(&render::files(&settings).unwrap()).unwrap();
        Ours { kubeadm: &ours, patches: &json!(settings.shared_tuning.patches) }.lacks(&kubeadm)
    }

    #[test]
    fn every_setting_of_kubeadm_is_carried_over() {
        let process = json!({
            "extraArgs": [{"name": "v", "value": "2"}],
            "extraEnvs": [{"name": "GOGC", "value": "50"}],
            "extraVolumes": [{"name": "a", "hostPath": "/a", "mountPath": "/b", "readOnly": true, "pathType": "File"}],
        });
        let mut all = json!({
            "apiServer": process, "controllerManager": process, "scheduler": process,
            "etcd": {"local": {
                "extraArgs": {"quota-backend-bytes": "1", "name": "a"}, "extraEnvs": process["extraEnvs"], "imageTag": "3.5.16-0",
                "imageRepository": "etcd.test", "serverCertSANs": ["a.test"], "peerCertSANs": ["b.test"],
            }},
            "dns": {"disabled": true, "imageRepository": "dns.test", "imageTag": "v1"},
            "proxy": {"disabled": true},
            "networking": {"dnsDomain": "own.test", "podSubnet": "10.1.0.0/16"},
            "clusterName": "prod", "certificateValidityPeriod": "100h0m0s", "featureGates": {"PublicKeysECDSA": true},
        });
        all["apiServer"]["certSANs"] = json!(["API.test", "192.0.2.1"]);
        assert_eq!(leftovers(json!({})), [""; 0]);
        assert_eq!(leftovers(all), [""; 0]);
    }

    #[test]
    fn any_other_is_named() {
        let edit = json!({
            "featureGates": {"RootlessControlPlane": true, "WaitForAllControlPlaneComponents": false},
            "apiServer": {"timeoutForControlPlane": "9m0s"},
            "scheduler": {"ofALaterKubeadm": [{"name": "a", "value": "secret"}]},
        });
        let expected = [
            "apiServer.timeoutForControlPlane",
            "featureGates.RootlessControlPlane",
            "featureGates.WaitForAllControlPlaneComponents",
            "scheduler.ofALaterKubeadm.a",
        ];
        let mut found = leftovers(edit);
        found.sort();
        assert_eq!(found, expected);
    }
}
