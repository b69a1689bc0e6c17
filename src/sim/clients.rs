//! Which clients the fake servers accept. They go by the keys that their pods read as they started, so only in a world
//! that has Secrets do they refuse any.

use serde_json::{Value, json};

use super::{
    keys::{content, token_keys, verifies},
    world::World,
};
use crate::kubeadm::static_pod::{API_SERVER, ETCD};

pub const TOKEN_REVIEWS: &str = "/apis/authentication.k8s.io/v1/tokenreviews";

/// Its certificate, if it shows one, and the headers that it adds.
pub type Client<'a> = (Option<&'a [u8]>, &'a [(&'a str, &'a str)]);

fn is_for_clients(cert: &pem::Pem) -> bool {
    let (_, cert) = x509_parser::parse_x509_certificate(cert.contents()).unwrap();
    cert.extended_key_usage().unwrap().is_none_or(|usage| usage.value.client_auth)
}

impl World {
    fn trusts(&mut self, machine: usize, pod: &str, ca: &str, chain: &[u8]) -> bool {
        let Some(pod) = self.machines[machine].pods.get(pod).filter(|pod| !pod.keys.is_empty()) else { return true };
        let is_trusted = || {
            let each = pem::parse_many(chain).unwrap();
            each.iter()
                .filter(|cert| is_for_clients(cert))
                .any(|cert| verifies(pem::encode(cert).as_bytes(), content(&pod.keys, ca)))
        };
        *self.checked_clients.entry((pod.id, ca.into(), chain.into())).or_insert_with(is_trusted)
    }

    pub fn etcd_accepts(&mut self, machine: usize, chain: &[u8]) -> bool {
        self.trusts(machine, ETCD, "etcd/ca.crt", chain)
    }

    /// A front proxy names its user in a header, and has a CA of its own.
    pub fn api_server_accepts(&mut self, machine: usize, (chain, headers): Client) -> bool {
        let is_proxy = headers.iter().any(|(name, _)| *name == "x-remote-user");
        let ca = if is_proxy { "front-proxy-ca.crt" } else { "ca.crt" };
        chain.is_none_or(|chain| self.trusts(machine, API_SERVER, ca, chain))
    }

    /// A token here is the name of the key that has signed it.
    pub fn sign_token(&self, machine: usize) -> Value {
        let key = token_keys(&self.machines[machine].pods[API_SERVER].keys, "sa.key").into_iter().next();
        json!({"status": {"token": key.unwrap_or("unsigned".into())}})
    }

    pub fn review_token(&self, machine: usize, review: &Value) -> Value {
        let accepted = token_keys(&self.machines[machine].pods[API_SERVER].keys, "sa.pub");
        json!({"status": {"authenticated": accepted.iter().any(|key| review["spec"]["token"] == *key)}})
    }
}
