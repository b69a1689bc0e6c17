//! The settings that a cluster, or a member of it, keeps for life.

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use super::{running, target::Target};
use crate::{
    base::{Refusal, refuse_unless},
    config::{Endpoint, Settings, Version, paths, yaml},
    host::{FileSet, Host},
    kubeadm::static_pod::{API_SERVER, CONTROLLER_MANAGER, ETCD, StaticPod},
    pki::Lineage,
};

const ENCRYPTION: &str = "encryption at rest (apiServer.encryptSecrets)";

/// Setting, pod and flag. Those of the first kind are the data's, so they bind a restore as well.
const OF_THE_DATA: [(&str, &str, &str); 3] = [
    (ENCRYPTION, API_SERVER, "encryption-provider-config"),
    ("networking.serviceSubnet", API_SERVER, "service-cluster-ip-range"),
    ("networking.podSubnet", CONTROLLER_MANAGER, "cluster-cidr"),
];
const OF_THE_MEMBER: [(&str, &str, &str); 5] = [
    ("the etcd member's name", ETCD, "name"),
    ("the etcd member's URL", ETCD, "initial-advertise-peer-urls"),
    ("etcd.dataDir", ETCD, "data-dir"),
    ("wal-dir under etcd.extraArgs", ETCD, "wal-dir"),
    ("the node's address", API_SERVER, "advertise-address"),
];

fn unchanged(setting: &'static str, running: Option<&str>, wanted: Option<&str>) -> Result<(), Refusal> {
    let text = |value: Option<&str>| value.unwrap_or("unset").to_owned();
    refuse_unless!(
        running == wanted,
        "{setting} is `{}` in the cluster and `{}` by the config, and cannot change on a live cluster; set it back",
        text(running),
        text(wanted)
    );
    Ok(())
}

/// A rotation has done that since those files were written.
fn is_turned_on(running: Option<&str>, wanted: Option<&str>) -> bool {
    (running, wanted) == (None, Some(paths::ENCRYPTION_CONFIG))
}

fn same_flags(
    flags: &[(&'static str, &str, &str)],
    running: impl Fn(&str) -> Result<Option<StaticPod>>,
    target: &Target,
) -> Result<()> {
    for (setting, pod, flag) in flags {
        if let Some(old) = running(pod)? {
            let new = target.pod(pod)?;
            if !(*setting == ENCRYPTION && is_turned_on(old.flag(flag), new.flag(flag))) {
                unchanged(setting, old.flag(flag), new.flag(flag))?;
            }
        }
    }
    Ok(())
}

/// Against the manifests with which the data was last served.
pub fn check_data(running: impl Fn(&str) -> Result<Option<StaticPod>>, target: &Target) -> Result<()> {
    same_flags(&OF_THE_DATA, running, target)
}

/// Against the manifests of this very member.
pub fn check_member(running: impl Fn(&str) -> Result<Option<StaticPod>>, target: &Target) -> Result<()> {
    same_flags(&[&OF_THE_DATA[..], &OF_THE_MEMBER].concat(), running, target)
}

/// An interrupted upgrade may be taken back by setting the old version again.
pub fn check_step(from: Version, to: Version, resuming: bool) -> Result<(), Refusal> {
    refuse_unless!(to >= from || resuming, downgrade("Kubernetes", from, to));
    let why = format!("Kubernetes goes one minor at a time, and the cluster runs {from}");
    refuse_unless!(to.minor <= from.minor + 1, step_first(why, Version::new(from.major, from.minor + 1, 0)));
    Ok(())
}

pub fn downgrade(what: &str, from: Version, to: Version) -> Refusal {
    Refusal::new(format!(
        "{what} {from} cannot go back to {to}; set the version back, or use `agent restore` with a backup from before"
    ))
}

pub fn step_first(why: String, version: Version) -> Refusal {
    Refusal::new(format!("{why}; first upgrade every host with `kubernetesVersion: {version}`"))
}

/// Workers and kubeconfigs go on dialling the old address. It stays served while the certificates name it.
pub fn check_virtual_ip(old: &Settings, new: &Settings) -> Result<(), Refusal> {
    let Some(earlier) = old.virtual_ip.filter(|_| new.virtual_ip.is_some()) else { return Ok(()) };
    refuse_unless!(
        new.extra_addresses().any(|address| address == earlier),
        "the cluster's clients use the virtual IP {earlier}; add it to apiServer.extraSANs, so that it stays served until \
         they have moved to the new one"
    );
    Ok(())
}

/// What kubeadm uploads, out of a host's files.
pub fn uploads(files: &FileSet) -> Vec<Value> {
    let shared = files.get(Path::new(paths::KUBEADM_SHARED_CONFIG));
    let mut documents: Vec<Value> = shared.and_then(|file| yaml::parse_all(&file.content).ok()).unwrap_or_default();
    documents.retain(|document| document["kind"] != "InitConfiguration");
    documents
}

pub fn cluster_configuration(files: &FileSet) -> Option<Value> {
    uploads(files).into_iter().find(|document| document["kind"] == "ClusterConfiguration")
}

/// Against the ClusterConfiguration that the cluster holds.
pub fn check_cluster(uploaded: &Value, target: &Target) -> Result<()> {
    Ok(compare(uploaded, &cluster_configuration(&target.files).context("no ClusterConfiguration was rendered")?)?)
}

/// The API server's, in a ClusterConfiguration. Before v1beta4 they were a map.
fn arguments<'v>(config: &'v Value, name: &str) -> Vec<&'v str> {
    let all = &config["apiServer"]["extraArgs"];
    let listed = all.as_array().into_iter().flatten().filter(|argument| argument["name"] == name);
    listed.map(|argument| &argument["value"]).chain(all.get(name)).filter_map(Value::as_str).collect()
}

pub fn is_encrypted(uploaded: &Value) -> bool {
    !arguments(uploaded, "encryption-provider-config").is_empty()
}

/// Whether this host's API server has never encrypted. One whose flag was removed by hand has.
pub fn awaits_encryption(host: &Host, credentials: &FileSet) -> Result<bool> {
    if running::pod(host, API_SERVER)?.is_none_or(|pod| pod.flag("encryption-provider-config").is_some()) {
        return Ok(false);
    }
    let written = cluster_configuration(&host.read_tree(paths::KUBEADM_SHARED_CONFIG)?);
    let had_flag = written.is_some_and(|it| is_encrypted(&it)) || Lineage::among(credentials)?.encrypts;
    Ok(!(had_flag && credentials.contains_key(Path::new(paths::ENCRYPTION_CONFIG))))
}

fn compare(uploaded: &Value, own: &Value) -> Result<(), Refusal> {
    for (setting, pointer) in [
        ("networking.serviceSubnet", "/networking/serviceSubnet"),
        ("networking.podSubnet", "/networking/podSubnet"),
        ("networking.dnsDomain", "/networking/dnsDomain"),
    ] {
        let [running, wanted] = [uploaded, own].map(|config| config.pointer(pointer).and_then(Value::as_str));
        unchanged(setting, running, wanted)?;
    }
    let [running, wanted] = [uploaded, own].map(|config| arguments(config, "encryption-provider-config").pop());
    if !is_turned_on(running, wanted) {
        unchanged(ENCRYPTION, running, wanted)?;
    }

    // Workers go on dialling the old endpoint, so a new one is safe only while the certificates still name the old.
    let [running, wanted] = [uploaded, own].map(|config| config["controlPlaneEndpoint"].as_str());
    let [old, new] = [running, wanted].map(|text| text.and_then(|text| text.parse::<Endpoint>().ok()));
    let mut names = own["apiServer"]["certSANs"].as_array().into_iter().flatten();
    if old.is_some_and(|old| Some(&old) != new.as_ref() && !names.any(|name| *name == old.host)) {
        unchanged("endpoint (unless the old one is under apiServer.extraSANs)", running, wanted)?;
    }

    // Pods hold tokens of the old issuer, so it must stay among those accepted.
    let issuers = |config: &Value| match arguments(config, "service-account-issuer") {
        none if none.is_empty() => {
            vec![format!(
                "https://kubernetes.default.svc.{}",
                config["networking"]["dnsDomain"].as_str().unwrap_or_default()
            )]
        }
        some => some.into_iter().map(String::from).collect(),
    };
    let (running, wanted) = (issuers(uploaded), issuers(own));
    if !wanted.contains(&running[0]) {
        unchanged("the service-account issuer", Some(&running[0]), Some(&wanted[0]))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_a_live_cluster_depends_on_cannot_change() {
        let running = json!({"controlPlaneEndpoint": "api:6443", "networking": {"dnsDomain": "cluster.local"}});
        let flag = |name, value| json!({"apiServer": {"extraArgs": [{"name": name, "value": value}]}});
        for (change, allowed) in [
            (flag("event-ttl", "2h"), true),
            (flag("encryption-provider-config", "/key"), false),
            (flag("encryption-provider-config", paths::ENCRYPTION_CONFIG), true),
            (flag("service-account-issuer", "https://other"), false),
            (flag("service-account-issuer", "https://kubernetes.default.svc.cluster.local"), true),
            (json!({"networking": {"podSubnet": "10.0.0.0/8"}}), false),
            (json!({"controlPlaneEndpoint": "api"}), true),
            (json!({"controlPlaneEndpoint": "new:6443"}), false),
            (json!({"controlPlaneEndpoint": "new:6443", "apiServer": {"certSANs": ["api"]}}), true),
        ] {
            let mut own = running.clone();
            json_patch::merge(&mut own, &change);
            assert_eq!(compare(&running, &own).is_ok(), allowed, "{change}");
        }
    }
}
