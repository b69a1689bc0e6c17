//! The fakes have no TLS, so these rules compare the keys that each pod read as it started. The fake API server stores a
//! few Secrets with its real encryption key.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Context, Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use crypto_secretbox::{KeyInit, XSalsa20Poly1305, aead::Aead};
use serde_json::Value;

use super::world::{Phase, World};
use crate::{
    config::{paths, yaml},
    etcd::request::Stored,
    host::FileSet,
    kubeadm::static_pod::{API_SERVER, ETCD},
    pki::{self, Key, KeySet},
};

pub const SECRETS: &str = "/api/v1/namespaces/default/secrets/";
const STORED: &str = "/registry/secrets/default/";

pub fn content<'f>(files: &'f FileSet, name: &str) -> &'f [u8] {
    files.get(&Path::new(paths::PKI).join(name)).map_or(&[], |file| &file.content)
}

pub fn verifies(cert: &[u8], bundle: &[u8]) -> bool {
    let leaf = pem::parse(cert).unwrap();
    let (_, leaf) = x509_parser::parse_x509_certificate(leaf.contents()).unwrap();
    pem::parse_many(bundle).unwrap().iter().any(|ca| {
        let (_, ca) = x509_parser::parse_x509_certificate(ca.contents()).unwrap();
        leaf.issuer() == ca.subject() && leaf.verify_signature(Some(ca.public_key())).is_ok()
    })
}

pub fn token_keys(files: &FileSet, name: &str) -> Vec<String> {
    let only = files.clone().into_iter().filter(|(path, _)| path.ends_with(name)).collect();
    KeySet::of_host(&[Key::ServiceAccount].into(), &only, None).token_keys()
}

impl World {
    pub fn store_secret(&mut self, machine: usize, name: &str) {
        let Some(cluster) = self.ready_api(machine).filter(|it| self.clusters[it].takes_writes()) else { return };
        let config: Value =
            yaml::parse(content(&self.machines[machine].pods[API_SERVER].keys, "encryption-config.yaml")).unwrap();
        let key = &config["resources"][0]["providers"][0]["secretbox"]["keys"][0];
        let secret = BASE64_STANDARD.decode(key["secret"].as_str().unwrap()).unwrap();
        let (cipher, nonce) = (XSalsa20Poly1305::new_from_slice(&secret).unwrap(), [7; 24]);
        let body = cipher.encrypt(&nonce.into(), &b"k8s\0secret"[..]).unwrap();
        let prefix = format!("k8s:enc:secretbox:v1:{}:", key["name"].as_str().unwrap());
        let stored = Stored { value: [prefix.as_bytes(), &nonce, &body].concat(), lease: 0 };
        self.clusters.get_mut(&cluster).unwrap().commit(|log| drop(log.keys.insert(format!("{STORED}{name}"), stored)));
    }

    /// The keys of that pod on each host that is a running member of the current cluster.
    fn running_keys(&self, pod: &str) -> Vec<(&str, &FileSet)> {
        let members = self.machines.iter().filter(|it| it.member.is_some_and(|own| Some(own.cluster) == self.current));
        let pods =
            members.filter_map(|it| Some((&*it.name, it.pods.get(pod).filter(|pod| pod.phase == Phase::Running)?)));
        pods.map(|(name, pod)| (name, &*pod.keys)).collect()
    }

    pub fn check_keys(&mut self) -> Result<()> {
        let Some(cluster) = self.current.filter(|_| self.has_secrets) else { return Ok(()) };
        let pods = self.machines.iter().flat_map(|it| it.pods.values()).filter(|pod| pod.phase == Phase::Running);
        let pods = Vec::from_iter(pods.map(|pod| pod.id));
        if std::mem::replace(&mut self.compared_pods, pods) != self.compared_pods {
            self.compare_hosts()?;
        }
        let stored = self.clusters[&cluster].committed.keys.iter().filter(|(key, _)| key.starts_with(STORED));
        let prefix =
            |stored: &Stored| Vec::from_iter(stored.value.split(|byte| *byte == b':').take(5).flatten().copied());
        // One for each key.
        for (key, stored) in BTreeMap::from_iter(stored.map(|pair| (prefix(pair.1), pair))).into_values() {
            for (name, files) in self.running_keys(API_SERVER) {
                pki::decrypt_stored(content(files, "encryption-config.yaml"), key.as_bytes(), &stored.value)
                    .with_context(|| format!("{name} cannot read a Secret"))?;
            }
        }
        Ok(())
    }

    fn compare_hosts(&self) -> Result<()> {
        for (pod, cert, ca) in [(ETCD, "etcd/peer.crt", "etcd/ca.crt"), (API_SERVER, "apiserver.crt", "ca.crt")] {
            let all = self.running_keys(pod);
            for ((one, own), (other, theirs)) in all.iter().flat_map(|one| all.iter().map(move |other| (one, other))) {
                ensure!(verifies(content(own, cert), content(theirs, ca)), "{other} does not trust {cert} of {one}");
                let is_accepted = || token_keys(theirs, "sa.pub").contains(&token_keys(own, "sa.key")[0]);
                ensure!(pod == ETCD || is_accepted(), "{other} does not accept the tokens of {one}");
            }
        }
        Ok(())
    }
}
