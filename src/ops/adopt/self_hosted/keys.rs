//! The keys of a self-hosted control plane, under kubeadm's names.

use std::path::{Path, PathBuf};

use anyhow::Result;
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use super::hosted::Hosted;
use crate::{
    base::clock,
    cluster::Api,
    config::{Settings, paths, yaml},
    host::{File, FileSet, Host},
    kubeadm::static_pod::{API_SERVER, CONTROLLER_MANAGER},
    ops::adopt::observe::{SYSTEM, cannot_adopt},
    pki,
};

/// Carries a new front-proxy CA from the first host to the others.
const SHARED: &str = "controlplane-agent-front-proxy-ca";
const FRONT_PROXY_CA: [&str; 2] = ["front-proxy-ca.crt", "front-proxy-ca.key"];

/// Of two for one file, the later wins.
const NAMED_BY: [(&str, &str, &str); 14] = [
    (API_SERVER, "client-ca-file", "ca.crt"),
    (CONTROLLER_MANAGER, "cluster-signing-key-file", "ca.key"),
    (CONTROLLER_MANAGER, "service-account-private-key-file", "sa.key"),
    (API_SERVER, "service-account-signing-key-file", "sa.key"),
    (API_SERVER, "service-account-key-file", "sa.pub"),
    (API_SERVER, "requestheader-client-ca-file", "front-proxy-ca.crt"),
    (API_SERVER, "proxy-client-cert-file", "front-proxy-client.crt"),
    (API_SERVER, "proxy-client-key-file", "front-proxy-client.key"),
    (API_SERVER, "tls-cert-file", "apiserver.crt"),
    (API_SERVER, "tls-private-key-file", "apiserver.key"),
    (API_SERVER, "kubelet-client-certificate", "apiserver-kubelet-client.crt"),
    (API_SERVER, "kubelet-client-key", "apiserver-kubelet-client.key"),
    (API_SERVER, "etcd-certfile", "apiserver-etcd-client.crt"),
    (API_SERVER, "etcd-keyfile", "apiserver-etcd-client.key"),
];

fn in_pki(name: &str) -> PathBuf {
    Path::new(paths::PKI).join(name)
}

pub fn shared_secret() -> String {
    format!("{SYSTEM}/secrets/{SHARED}")
}

/// The host's own, with the CA of `admin.conf` if it has none yet.
pub fn of_host(host: &Host) -> Result<FileSet> {
    let mut files = pki::read(host)?;
    let admin = files.get(Path::new(paths::ADMIN_CONF)).and_then(|file| yaml::parse::<Value>(&file.content).ok());
    let ca = admin
        .and_then(|it| pki::decode_base64(it["clusters"][0]["cluster"]["certificate-authority-data"].as_str()?).ok());
    if let Some(ca) = ca {
        files.entry(paths::CA_CERT.into()).or_insert(File::public(ca));
    }
    Ok(files)
}

/// The cluster's keys win over the host's. A certificate that the host has already may be in use, and stays.
pub fn take(host: &Host, hosted: &[Hosted], files: &mut FileSet) -> Result<()> {
    for (component, flag, name) in NAMED_BY {
        let Some(hosted) = hosted.iter().find(|hosted| hosted.component == component) else { continue };
        let path = in_pki(name);
        if let Some(file) = hosted.file(host, flag)?.filter(|_| pki::is_shared(&path) || !files.contains_key(&path)) {
            files.insert(path, if name.ends_with(".crt") { File::public(file.content) } else { file });
        }
    }
    if let Some(api_server) = hosted.iter().find(|hosted| hosted.component == API_SERVER) {
        let pin = |file: Option<&File>| pki::ca_pin(&file?.content).ok();
        if pin(api_server.file(host, "etcd-cafile")?.as_ref()) != pin(files.get(Path::new(paths::ETCD_CA_CERT))) {
            return Err(cannot_adopt(format!(
                "its API server trusts another etcd than that of {}",
                paths::ETCD_CA_CERT
            )));
        }
        if !api_server.flags.contains_key("service-cluster-ip-range") {
            return Err(cannot_adopt("its API server has no --service-cluster-ip-range; add that first"));
        }
    }
    match ["sa.key", "sa.pub"].into_iter().find(|name| !files.contains_key(&in_pki(name))) {
        Some(name) => Err(cannot_adopt(format!(
            "no flag names the service accounts' {name}, so their tokens would become invalid"
        ))),
        None => Ok(()),
    }
}

/// Adds the one that another host has made, or else makes one. Returns the Secret that must then be created.
pub async fn front_proxy_ca(api: &Api, settings: &Settings, files: &mut FileSet) -> Result<Option<Value>> {
    if let Some(secret) = api.get::<Value>(&shared_secret()).await? {
        for name in FRONT_PROXY_CA {
            let content = BASE64_STANDARD.decode(secret["data"][name].as_str().unwrap_or_default())?;
            files.insert(
                in_pki(name),
                if name.ends_with(".crt") { File::public(content) } else { File::private(content) },
            );
        }
        return Ok(None);
    }
    if files.contains_key(&in_pki(FRONT_PROXY_CA[0])) {
        return Ok(None);
    }
    let mut made = pki::found(settings, files, clock::now())?;
    made.retain(|path, _| FRONT_PROXY_CA.map(in_pki).contains(path));
    let encoded = |name| Some((name, BASE64_STANDARD.encode(&made.get(&in_pki(name))?.content)));
    let data: Value = FRONT_PROXY_CA.into_iter().filter_map(encoded).collect();
    files.extend(made);
    Ok(Some(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": SHARED}, "data": data})))
}
