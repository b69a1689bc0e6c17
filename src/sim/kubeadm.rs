//! The fake kubeadm. Its manifests have only what the agent and the other fakes read.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::world::{Edit, Machine, World};
use crate::{
    cluster::records::CLUSTER_INFO,
    config::{ETCD_CLIENT_PORT, ETCD_PEER_PORT, Endpoint, paths, yaml},
    kubeadm::static_pod::{self, API_SERVER, ETCD, StaticPod},
};

fn manifest(name: &str, tag: &str, flags: &[(&str, String)], extra: &Value, probe: (&str, u16), volume: &str) -> Value {
    let mut flags = BTreeMap::from_iter(flags.iter().map(|(name, value)| (*name, value.as_str())));
    let extra = extra["extraArgs"].as_array().into_iter().flatten();
    flags.extend(extra.filter_map(|flag| flag["name"].as_str().zip(flag["value"].as_str())));
    let command =
        Vec::from_iter([name.into()].into_iter().chain(flags.iter().map(|(name, value)| format!("--{name}={value}"))));
    let folders = [("files", paths::KUBERNETES), ("own", volume)];
    let container = json!({
        "name": name, "image": format!("registry.k8s.io/{name}:{tag}"), "command": command,
        "readinessProbe": {"httpGet": {"host": probe.0, "port": probe.1, "path": "/readyz"}},
        "volumeMounts": folders.map(|(name, path)| json!({"name": name, "mountPath": path})),
    });
    let volumes = folders.map(|(name, path)| json!({"name": name, "hostPath": {"path": path}}));
    let spec = json!({"hostNetwork": true, "containers": [container], "volumes": volumes});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "namespace": "kube-system"}, "spec": spec})
}

fn manifests(init: &Value, cluster: &Value) -> [Value; 4] {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let (address, name) =
        (text(&init["localAPIEndpoint"]["advertiseAddress"]), text(&init["nodeRegistration"]["name"]));
    let (version, etcd) = (text(&cluster["kubernetesVersion"]), &cluster["etcd"]["local"]);
    let (url, key) = (|port| Endpoint::new(&address, port).url(), |file| format!("{}/{file}", paths::PKI));
    let etcd_flags = [
        ("name", name.clone()),
        ("data-dir", text(&etcd["dataDir"])),
        ("advertise-client-urls", url(ETCD_CLIENT_PORT)),
        ("initial-advertise-peer-urls", url(ETCD_PEER_PORT)),
        ("initial-cluster", format!("{name}={}", url(ETCD_PEER_PORT))),
        ("cert-file", key("etcd/server.crt")),
        ("peer-cert-file", key("etcd/peer.crt")),
    ];
    let api_flags = [
        ("advertise-address", address.clone()),
        ("secure-port", "6443".into()),
        ("service-cluster-ip-range", text(&cluster["networking"]["serviceSubnet"])),
        ("tls-cert-file", key("apiserver.crt")),
    ];
    let client = |name, section: &str, file, port| {
        let kubeconfig = [("kubeconfig", format!("{}/{file}.conf", paths::KUBERNETES))];
        manifest(name, &version, &kubeconfig, &cluster[section], (&address, port), "/none")
    };
    [
        manifest(ETCD, &text(&etcd["imageTag"]), &etcd_flags, etcd, (&address, 2381), &text(&etcd["dataDir"])),
        manifest(API_SERVER, &version, &api_flags, &cluster["apiServer"], (&address, 6443), "/none"),
        client(static_pod::CONTROLLER_MANAGER, "controllerManager", "controller-manager", 10257),
        client(static_pod::SCHEDULER, "scheduler", "scheduler", 10259),
    ]
}

/// The InitConfiguration and the ClusterConfiguration that `--config` names.
fn config(machine: &Machine, words: &[String]) -> Result<[Value; 2]> {
    let path = words.iter().skip_while(|word| *word != "--config").nth(1).context("no --config")?;
    let documents: Vec<Value> = yaml::parse_all(&machine.host.require(path)?)?;
    Ok(["InitConfiguration", "ClusterConfiguration"]
        .map(|kind| documents.iter().find(|it| it["kind"] == kind).cloned().unwrap_or_default()))
}

impl World {
    /// `out` is the folder of a dry run. Returns its stdout.
    pub fn kubeadm(&mut self, index: usize, words: &[String], out: Option<&Path>) -> Result<String> {
        let machine = &self.machines[index];
        match (words.get(2).map_or("", String::as_str), out) {
            ("", _) if self.edits.contains(&Edit::NextMinor) && !self.edits.contains(&Edit::Trial) => {
                return Ok("v1.34.3".into());
            }
            ("", _) => return Ok("v1.33.4".into()),
            ("control-plane", Some(out)) => {
                let [init, cluster] = config(machine, words)?;
                for pod in manifests(&init, &cluster).map(StaticPod) {
                    machine.put(out.join(format!("{}.yaml", pod.name())), pod.0.to_string());
                }
            }
            ("kubelet-start", Some(out)) => machine.put(out.join("config.yaml"), "kind: KubeletConfiguration"),
            ("etcd" | "preflight", _) => {}
            (phase, _) => {
                let cluster = self.ready_api(index).context("the API server is not ready")?;
                self.clusters.get_mut(&cluster).unwrap().admit_write()?;
                if phase == "bootstrap-token" {
                    self.store(cluster, CLUSTER_INFO, &json!({"data": {}}));
                } else if words[3] == "kubeadm" {
                    let [_, uploaded] = config(machine, words)?;
                    let map = json!({"data": {"ClusterConfiguration": uploaded.to_string()}});
                    self.store(cluster, "/api/v1/namespaces/kube-system/configmaps/kubeadm-config", &map);
                } else {
                    if words[3] == "kube-proxy" {
                        let binding = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/kubeadm:node-proxier";
                        self.store(cluster, binding, &json!({"subjects": []}));
                    }
                    let name = if phase == "addon" { words[3].clone() } else { format!("{}-config", words[3]) };
                    self.store(cluster, &format!("/api/v1/namespaces/kube-system/configmaps/{name}"), &json!({}));
                }
            }
        }
        Ok(String::new())
    }
}
