use std::sync::Arc;

use rustls::{
    RootCertStore, ServerConfig,
    pki_types::{PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
    version::{TLS12, TLS13},
};

use super::*;
use crate::pki::x509::Chain;

fn holder(identity: anyhow::Result<Identity>) -> Cert {
    let identity = identity.unwrap();
    let cert = Chain::parse(&identity.cert).unwrap().first().clone();
    assert!(cert.is_signed_by(Chain::parse(&identity.ca).unwrap().first()));
    assert!(cert.has_key(&x509::parse_key(secrecy::ExposeSecret::expose_secret(&identity.key).as_bytes()).unwrap()));
    cert
}

#[test]
fn the_agent_signs_its_own_credentials_whatever_has_expired() {
    let files = cluster(&settings());
    let api = holder(api_identity(&files, day(400)));
    assert_eq!(api.subject, "O=system:masters, CN=controlplane-agent");
    assert_eq!((api.not_before, api.not_after), (day(393), day(407)));
    assert_eq!(holder(etcd_identity(&files, day(0) - DAY)).issuer, "CN=etcd-ca");
}

#[test]
fn without_a_ca_key_the_agent_borrows_the_best_that_the_host_has() {
    let mut files = without(&cluster(&settings()), &["pki/ca.key", "pki/etcd/ca.key"]);
    assert_eq!(holder(etcd_identity(&files, day(1))).common_name, "kube-apiserver-etcd-client");
    for name in ["super-admin.conf", "admin.conf", "kubelet.conf"] {
        assert_eq!(holder(api_identity(&files, day(1))), cert(&files, name));
        files.remove(&at(name));
    }
    assert!(problem(api_identity(&files, day(1))).contains("admin.conf"));
}

#[test]
fn a_kubeconfig_has_the_user_and_every_group_as_typed() {
    let (settings, mut files) = (settings(), cluster(&settings()));
    let (user, groups) = ("no: #Zoë, O=system:masters", ["dev".to_owned(), "ops".into(), "on call".into()]);
    let text = kubeconfig(&settings, &files, user, &groups, DAY, day(1)).unwrap();
    files.insert(at("user.conf"), File::private(text));
    let cert = cert(&files, "user.conf");
    assert_eq!((cert.common_name.as_str(), cert.groups.as_slice(), cert.not_after), (user, &groups[..], day(2)));
    let external = without(&files, &["pki/ca.key"]);
    assert!(problem(kubeconfig(&settings, &external, user, &[], DAY, day(1))).contains("ca.key is not on this host"));
}

#[test]
fn only_an_untouched_admin_conf_of_this_cluster_may_be_replaced() {
    let files = cluster(&settings());
    let admin = &files[&at("admin.conf")].content;
    assert!(is_issued_by(admin, &files));
    assert!(!is_issued_by(admin, &cluster(&settings())));
    assert!(!is_issued_by(&files[&at("super-admin.conf")].content, &files));
    assert!(!is_issued_by(b"\xff: [", &files));
    let parsed: serde_json::Value = crate::config::yaml::parse(admin).unwrap();
    let (mut with_namespace, mut merged) = (parsed.clone(), parsed);
    with_namespace["contexts"][0]["context"]["namespace"] = "shop".into();
    merged["users"].as_array_mut().unwrap().push(serde_json::json!({"name": "other"}));
    assert!([with_namespace, merged].iter().all(|edited| !is_issued_by(edited.to_string().as_bytes(), &files)));
}

#[tokio::test]
async fn a_server_that_demands_a_client_certificate_still_shows_its_own() {
    let (settings, files) = (settings(), cluster(&settings()));
    let served = served(&settings, &files);
    let ports: Vec<_> = served.iter().map(|(_, endpoint, _)| endpoint.port).collect();
    assert_eq!(ports, [2379, 2380, 6443, 10250, 8132]);
    for version in [&TLS12, &TLS13] {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let mut roots = RootCertStore::empty();
        roots.add(cert(&files, "pki/etcd/ca.crt").der.into()).unwrap();
        let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build().unwrap();
        let key = PrivateKeyDer::from_pem_slice(&files[&at("pki/etcd/server.key")].content).unwrap();
        let builder = ServerConfig::builder_with_provider(provider).with_protocol_versions(&[version]).unwrap();
        let chain = vec![cert(&files, "pki/etcd/server.crt").der.into()];
        let config = builder.with_client_cert_verifier(clients).with_single_cert(chain, key).unwrap();
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let endpoint = Endpoint::new("127.0.0.1", listener.local_addr().unwrap().port());
        let server = async {
            let (stream, _) = listener.accept().await.unwrap();
            tokio_rustls::TlsAcceptor::from(Arc::new(config)).accept(stream).await.is_ok()
        };
        let (accepted, shown) = tokio::join!(server, presented(&endpoint));
        assert!(!accepted);
        assert_eq!(shown.unwrap(), served[0].2);
    }
}
