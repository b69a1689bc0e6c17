use k8s_openapi::api::core::v1::Node;
use rcgen::{BasicConstraints, CertificateParams, CustomExtension, DnType, IsCa, KeyPair, SanType};
use serde_json::{Value, json};

use super::*;

/// What a kubelet sends, and what it wrote on its Node.
struct Attempt {
    params: CertificateParams,
    spec: Value,
    node: String,
    addresses: Vec<String>,
    tamper: fn(&mut Vec<u8>),
}

impl Attempt {
    fn new(node: &str, names: &[&str]) -> Self {
        let addresses: Vec<_> = names.iter().map(|name| name.to_string()).collect();
        let user = format!("system:node:{node}");
        let mut params = CertificateParams::new(addresses.clone()).unwrap();
        params.distinguished_name.push(DnType::CommonName, &user);
        params.distinguished_name.push(DnType::OrganizationName, "system:nodes");
        let spec = json!({"signerName": csr::SIGNER, "username": user, "usages": ["digital signature", "server auth"],
            "groups": ["system:nodes", "system:authenticated"]});
        Self { params, spec, node: node.into(), addresses, tamper: |_| () }
    }

    fn judge(mut self) -> Result<(), String> {
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        let mut der = self.params.serialize_request(&key).unwrap().der().to_vec();
        (self.tamper)(&mut der);
        let text = pem::encode(&pem::Pem::new("CERTIFICATE REQUEST", der));
        self.spec["request"] = json!(k8s_openapi::ByteString(text.into()));
        let nodes = [
            node(&self.node, &self.addresses, json!({})),
            node("w2", &["192.0.2.22".into(), "W2.corp.test".into()], json!({})),
            node("cp9", &["192.0.2.19".into()], json!({"node-role.kubernetes.io/control-plane": ""})),
        ];
        let mut settings = settings();
        settings.node.dns_names.push("cp1.demo.test".into());
        let request = serde_json::from_value(json!({"metadata": {}, "spec": self.spec})).unwrap();
        csr::judge(&request, &nodes, &settings).map_err(|rejection| rejection.to_string())
    }
}

fn node(name: &str, addresses: &[String], labels: Value) -> Node {
    let addresses: Vec<_> = addresses.iter().map(|it| json!({"type": "InternalIP", "address": it})).collect();
    let node = json!({"metadata": {"name": name, "labels": labels}, "status": {"addresses": addresses}});
    serde_json::from_value(node).unwrap()
}

fn honest() -> Attempt {
    Attempt::new("w1", &["w1", "W1.demo.test", "192.0.2.21", "2001:db8::21"])
}

#[test]
fn honest_requests_pass() {
    assert_eq!(honest().judge(), Ok(()));
    assert_eq!(Attempt::new("w3", &["w3", "192.0.2.23"]).judge(), Ok(()));
    assert_eq!(Attempt::new("unlisted", &["unlisted", "192.0.2.30"]).judge(), Ok(()));
    let mut with_rsa_usages = honest();
    with_rsa_usages.spec["usages"] = json!(["key encipherment", "digital signature", "server auth"]);
    assert_eq!(with_rsa_usages.judge(), Ok(()));
}

#[test]
fn a_name_of_another_is_refused_though_the_kubelet_wrote_it_on_its_node() {
    let cases: [(&[&str], &str); 11] = [
        (&["api.demo.test", "API.Demo.Test.", "lb.demo.test", "x.api.demo.test"], "the API servers"),
        (&["198.51.100.1", "::ffff:198.51.100.1", "10.96.0.1"], "the API servers"),
        (&["kubernetes", "kubernetes.default", "kubernetes.default.svc.other"], "the API servers"),
        (&["cp2", "cp2.demo.test", "192.0.2.12", "cp1", "192.0.2.11", "cp9", "192.0.2.19"], "the API server on cp"),
        (&["w2", "w2.corp.test.", "192.0.2.22", "::ffff:192.0.2.22"], "the node w2"),
        (&["w3", "w3.demo.test", "192.0.2.23"], "the node w3"),
        (&["vault.ops.svc", "vault.ops.SVC.", "vault.ops.svc.cluster.local", "cluster.local"], "Services"),
        (&["10.96.0.10", "::ffff:10.100.0.1"], "the Service subnet"),
        (&["localhost", "a.localhost", "127.0.0.53", "::1", "::ffff:127.0.0.1", "0.0.0.0", "::"], "loopback"),
        (&["tunnel.demo.test"], "Konnectivity"),
        (&["*.demo.test", "*", "a..b", "api.demo.test\0.w1", "10.96.0.1.", "2130706433"], "not a plain host name"),
    ];
    for (names, reason) in cases {
        for name in names {
            let rejection = Attempt::new("w1", &["w1", name]).judge().expect_err(name);
            assert!(rejection.contains(reason), "{name}: {rejection}");
        }
    }
    assert!(Attempt::new("cp2", &["192.0.2.12"]).judge().unwrap_err().contains("the API server on cp2"));
}

#[test]
fn a_request_that_is_not_just_what_a_kubelet_sends_is_refused() {
    type Change = fn(&mut Attempt);
    let cases: [(Change, &str); 17] = [
        (|a| a.spec["signerName"] = json!("kubernetes.io/kube-apiserver-client"), "signer"),
        (|a| a.spec["username"] = json!("system:bootstrap:abcdef"), "not a node"),
        (|a| a.spec["username"] = json!("system:node:w2"), "subject"),
        (|a| a.spec["groups"] = json!(["system:authenticated"]), "not in system:nodes"),
        (|a| a.spec["usages"] = json!(["digital signature", "server auth", "client auth"]), "usages"),
        (|a| a.spec["usages"] = json!(["digital signature"]), "usages"),
        (|a| a.params.distinguished_name.push(DnType::OrganizationName, "system:masters"), "subject"),
        (|a| a.params.distinguished_name.push(DnType::CustomDnType(vec![2, 5, 4, 10]), "system:masters"), "subject"),
        (|a| a.params.distinguished_name.push(DnType::OrganizationalUnitName, "x"), "subject"),
        (|a| a.params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained), "a CA"),
        (|a| a.params.custom_extensions.push(CustomExtension::from_oid_content(&[1, 2, 3], vec![5, 0])), "extension"),
        (|a| a.params.subject_alt_names.push(SanType::URI("spiffe://a".try_into().unwrap())), "no DNS name"),
        (|a| a.params.subject_alt_names.clear(), "no SAN"),
        (|a| a.addresses.truncate(3), "2001:db8::21, which is not among"),
        (|a| a.node = "w7".into(), "no Node"),
        (|a| a.tamper = |der| *der.last_mut().unwrap() ^= 1, "signature"),
        (|a| a.tamper = |der| der.truncate(40), "not one PEM"),
    ];
    for (change, reason) in cases {
        let mut attempt = honest();
        change(&mut attempt);
        let rejection = attempt.judge().expect_err(reason);
        assert!(rejection.contains(reason), "{reason}: {rejection}");
    }
}
