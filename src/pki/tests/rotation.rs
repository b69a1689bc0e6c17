use std::collections::BTreeSet;

use super::{
    super::{encryption::Encryption, x509::Chain},
    *,
};

fn begin(settings: &Settings, files: &FileSet, brought: &FileSet, id: &str) -> anyhow::Result<Lineage> {
    let (keys, encryption) = (BTreeSet::from(Key::ALL), files.get(Path::new(paths::ENCRYPTION_CONFIG)));
    let old = KeySet::of_host(&keys, files, encryption.map(|file| file.content.as_slice()));
    let sides = Sides::make(settings, &keys, old, brought, id, day(1))?;
    let rotation = Rotation {
        id: id.into(),
        keys,
        phase: Phase::Trust,
        started: day(1),
        cluster_uid: String::new(),
        old_token_keys: sides.old.token_keys(),
        new_token_keys: sides.new.token_keys(),
        keeps_encryption_keys: false,
    };
    Ok(Lineage::among(files)?.beginning(rotation, sides))
}

fn through(settings: &Settings, files: &FileSet, lineage: &Lineage, phases: &[Phase]) -> FileSet {
    phases.iter().fold(files.clone(), |files, phase| {
        let mut lineage = lineage.clone();
        lineage.rotation.as_mut().unwrap().phase = *phase;
        let edits = |files| lineage.edits(settings, files, paths::ENCRYPTION_CONFIG.as_ref(), day(1)).unwrap();
        let mut after = edited(&files, &edits(&files));
        assert_eq!(edited(&after, &edits(&after)), after, "a second run of {phase} changes something");
        after.insert(paths::LINEAGE.into(), if phase.is_last() { lineage.ended() } else { lineage }.to_file().unwrap());
        assert_settled(settings, &after, day(1));
        after
    })
}

/// As rustls does, with the chain in the server's file.
fn is_trusted(server: &FileSet, client: &FileSet) -> bool {
    use rustls::{
        client::danger::ServerCertVerifier,
        pki_types::{CertificateDer, UnixTime},
    };
    let ders = |files: &FileSet, name| {
        Vec::from_iter(
            Chain::parse(&files[&at(name)].content)
                .unwrap()
                .all()
                .iter()
                .map(|it| CertificateDer::from(it.der.clone())),
        )
    };
    let (chain, mut roots) = (ders(server, "pki/apiserver.crt"), rustls::RootCertStore::empty());
    roots.add_parsable_certificates(ders(client, "pki/ca.crt"));
    let provider = rustls::crypto::aws_lc_rs::default_provider().into();
    let verifier = rustls::client::WebPkiServerVerifier::builder_with_provider(roots.into(), provider).build().unwrap();
    let now = UnixTime::since_unix_epoch(Duration::from_secs(day(2).as_second().unsigned_abs()));
    verifier.verify_server_cert(&chain[0], &chain[1..], &"kubernetes".try_into().unwrap(), &[], now).is_ok()
}

const FORWARD: [Phase; 3] = [Phase::Trust, Phase::Switch, Phase::Finish];

#[test]
fn a_client_that_knows_only_the_first_ca_verifies_the_server_through_three_rotations() {
    let settings = settings();
    let first = cluster(&settings);
    let mut files = first.clone();
    for round in 1..=4 {
        let before = files.clone();
        files = through(
            &settings,
            &files,
            &begin(&settings, &files, &FileSet::new(), &round.to_string()).unwrap(),
            &FORWARD,
        );
        assert_eq!(is_trusted(&files, &first), round <= 3);
        assert!(is_trusted(&files, &files) && is_trusted(&files, &before) && !is_trusted(&before, &files));
        let is_new = |(path, file): (&std::path::PathBuf, &File)| files[path] != *file;
        assert!(before.iter().all(is_new), "a file has stayed as it was");
    }
}

#[test]
fn an_abort_brings_back_the_old_keys_and_certificates_of_them() {
    let settings = settings();
    let files = without(&cluster(&settings), &["super-admin.conf"]);
    let lineage = begin(&settings, &files, &FileSet::new(), "1").unwrap();
    let after = through(&settings, &files, &lineage, &[Phase::Trust, Phase::Switch, Phase::Revert, Phase::Withdraw]);
    assert!(files.iter().filter(|(path, _)| is_shared(path)).all(|(path, file)| after[path] == *file));
    assert_eq!(Chain::parse(&after[&at("pki/apiserver.crt")].content).unwrap().all().len(), 1);
    assert!(lineage.leftovers(&after).is_empty() && !after.contains_key(&at("super-admin.conf")));
}

#[test]
fn a_certificate_that_the_agent_does_not_issue_is_named() {
    let settings = settings();
    let mut files = cluster(&settings);
    files.insert(at("pki/calico.crt"), files[&at("pki/apiserver-etcd-client.crt")].clone());
    files.insert(at("ci.conf"), files[&at("admin.conf")].clone());
    let mut lineage = begin(&settings, &files, &FileSet::new(), "1").unwrap();
    let switched = through(&settings, &files, &lineage, &FORWARD[..2]);
    lineage.rotation.as_mut().unwrap().phase = Phase::Switch;
    assert_eq!(lineage.leftovers(&switched), [at("ci.conf"), at("pki/calico.crt")]);
}

#[test]
fn the_operators_own_ca_is_used_and_what_it_lacks_is_named() {
    let settings = settings();
    let (files, theirs) = (cluster(&settings), cluster(&settings));
    let only =
        |files: &FileSet, names: &[&str]| names.iter().map(|name| (at(name), files[&at(name)].clone())).collect();
    let own: FileSet = only(&theirs, &["pki/ca.crt", "pki/ca.key"]);
    let after = through(&settings, &files, &begin(&settings, &files, &own, "1").unwrap(), &FORWARD);
    assert!(is_trusted(&after, &theirs) && is_trusted(&after, &files));

    let external = without(&files, &["pki/etcd/ca.key"]);
    for (files, brought, named) in [
        (&files, only(&theirs, &["pki/ca.crt"]), "DIR/ca.key"),
        (&files, only(&theirs, &["pki/ca.key"]), "DIR/ca.crt"),
        (&files, only(&files, &["pki/ca.crt", "pki/ca.key"]), "a key that is in use"),
        (&external, FileSet::new(), "DIR/etcd/ca.crt"),
    ] {
        let error = begin(&settings, files, &brought, "1").err().unwrap().to_string();
        assert!(error.contains(named), "{error}");
    }

    let mut lineage = begin(&settings, &external, &only(&theirs, &["pki/etcd/ca.crt"]), "1").unwrap();
    let trusting = through(&settings, &external, &lineage, &FORWARD[..1]);
    lineage.rotation.as_mut().unwrap().phase = Phase::Switch;
    let needed = problem(lineage.edits(&settings, &trusting, paths::ENCRYPTION_CONFIG.as_ref(), day(1)));
    assert!(needed.contains("etcd/peer.crt") && !needed.contains("pki/apiserver.crt"), "{needed}");
}

#[test]
fn an_extended_ca_keeps_its_pin_and_all_that_it_has_signed() {
    let settings = settings();
    let files = cluster(&settings);
    assert_eq!(extend_authorities(&settings, &files, day(1)).unwrap().0, FileSet::new());
    for now in [day(2), day(4000)] {
        let (extended, foreign) = extend_authorities(&settings, &without(&files, &["pki/etcd/ca.key"]), now).unwrap();
        assert_eq!(
            (file_names(&extended), foreign),
            (vec!["ca.crt", "front-proxy-ca.crt"], vec![at("pki/etcd/ca.crt")])
        );
        assert_eq!(later_authorities(&files, &authorities(&extended)), extended);
        assert_eq!(later_authorities(&cluster(&settings), &authorities(&extended)), FileSet::new());
        assert_eq!(fingerprints(&extended)[&at("pki/ca.crt")], fingerprints(&files)[&at("pki/ca.crt")]);
        assert!(is_trusted(&files, &extended));
        check_authorities(&extended, now + DAY * 3000).unwrap();
    }
}

#[test]
fn each_kind_of_encryption_config_gets_the_new_key_where_it_has_one_of_its_own() {
    let key = |kind: &str| format!("{{{kind}: {{keys: [{{name: old, secret: c2VjcmV0}}]}}}}");
    let entry = |resources: &str, providers: &str| format!("{{resources: [{resources}], providers: [{providers}]}}");
    let (plain, kms) = ("{identity: {}}", "{kms: {name: vault}}");
    let outline = |config: &Encryption| {
        let config: serde_json::Value = crate::config::yaml::parse(config.text().unwrap().as_bytes()).unwrap();
        let provider = |it: &serde_json::Value| {
            let (kind, own) = it.as_object().unwrap().iter().next().unwrap();
            format!("{kind}{}", own["keys"][0]["name"].as_str().map(|name| format!(":{name}")).unwrap_or_default())
        };
        let of = |entry: &serde_json::Value| {
            Vec::from_iter(entry["providers"].as_array().unwrap().iter().map(provider)).join(" ")
        };
        Vec::from_iter(config["resources"].as_array().unwrap().iter().map(of)).join("; ")
    };
    for (entries, trusting, finished) in [
        (vec![], "identity secretbox:new", "secretbox:new identity"),
        (vec![entry("secrets", &key("secretbox"))], "secretbox:old secretbox:new", "secretbox:new"),
        (
            vec![entry("secrets", &format!("{plain}, {}", key("aesgcm")))],
            "identity aesgcm:old secretbox:new",
            "secretbox:new identity",
        ),
        (
            vec![entry("secrets", kms), entry("configmaps", &key("aesgcm"))],
            "kms; aesgcm:old aesgcm:new",
            "kms; aesgcm:new",
        ),
        (
            vec![entry("events", plain), entry("'*.*'", &key("aescbc"))],
            "identity; aescbc:old aescbc:new",
            "identity; aescbc:new",
        ),
    ] {
        let old = Encryption::parse(Some(format!("resources: [{}]", entries.join(", ")).as_bytes())).unwrap();
        let new = old.with_new_key("new").unwrap();
        assert_eq!((outline(&old.also_reading(&new)), outline(&new)), (trusting.into(), finished.into()));
    }
    let only_kms = format!("resources: [{}]", entry("secrets", &format!("{kms}, {plain}")));
    assert!(Encryption::parse(Some(only_kms.as_bytes())).unwrap().with_new_key("new").is_none());
}

/// As a server with these CAs does.
fn accepts_client(bundle: &[u8], chain: &[u8]) -> bool {
    use rustls::pki_types::{CertificateDer, UnixTime, pem::PemObject};
    let ders = |text| Vec::from_iter(CertificateDer::pem_slice_iter(text).flatten());
    let (chain, mut roots) = (ders(chain), rustls::RootCertStore::empty());
    roots.add_parsable_certificates(ders(bundle));
    let provider = rustls::crypto::aws_lc_rs::default_provider().into();
    let verifier = rustls::server::WebPkiClientVerifier::builder_with_provider(roots.into(), provider).build().unwrap();
    let now = UnixTime::since_unix_epoch(Duration::from_secs(day(2).as_second().unsigned_abs()));
    verifier.verify_client_cert(&chain[0], &chain[1..], now).is_ok()
}

#[test]
fn the_old_ca_admits_the_api_server_at_kubelets_and_no_other_client_of_the_new_one() {
    let settings = settings();
    let files = cluster(&settings);
    let lineage = begin(&settings, &files, &FileSet::new(), "1").unwrap();
    let switched = through(&settings, &files, &lineage, &FORWARD[..2]);
    let (old, both) = (&files[&at("pki/ca.crt")].content, &switched[&at("pki/ca.crt")].content);
    let new = Chain::parse(both).unwrap().first().pem().into_bytes();
    let at_kubelets = &switched[&at("pki/apiserver-kubelet-client.crt")].content;
    assert!(accepts_client(old, at_kubelets) && accepts_client(&new, at_kubelets));

    let probe = lineage.probes(day(1)).unwrap()[&Key::Ca].identity().cert;
    assert_eq!(Chain::parse(&probe).unwrap().all().len(), 2, "it lacks the cross certificate");
    assert!(accepts_client(&new, &probe) && !accepts_client(old, &[probe, at_kubelets.clone()].concat()));

    let aborted = through(&settings, &switched, &lineage, &[Phase::Revert, Phase::Withdraw]);
    assert!(!Lineage::among(&aborted).unwrap().admits_withdrawn_ca(&aborted, day(2)));
    assert_eq!(Chain::parse(&aborted[&at("pki/apiserver-kubelet-client.crt")].content).unwrap().all().len(), 1);
}

#[test]
fn a_cross_certificate_that_admits_the_clients_of_a_withdrawn_ca_is_found_until_its_signer_is_replaced() {
    use super::super::{authority::Authority, layout::Ca, sign};
    let settings = settings();
    let (mut files, key) = (cluster(&settings), sign::new_key(settings.certificates.key_algorithm).unwrap());
    let (profile, period) =
        (sign::Profile::new(sign::Usage::Authority, "withdrawn"), sign::Period::new(day(1), DAY * 9));
    let cross = Authority::load(Ca::Cluster, &files).unwrap().sign(&profile, &key, period).unwrap();
    let lineage = Lineage { cross_certificates: cross.pem(), ..Lineage::default() };
    assert!(lineage.admits_withdrawn_ca(&files, day(2)) && !lineage.admits_withdrawn_ca(&files, day(20)));
    files.insert(paths::LINEAGE.into(), lineage.to_file().unwrap());
    let after = through(&settings, &files, &begin(&settings, &files, &FileSet::new(), "1").unwrap(), &FORWARD);
    assert!(!Lineage::among(&after).unwrap().admits_withdrawn_ca(&after, day(2)));
}

#[test]
fn a_kubeconfig_is_current_until_its_last_third_or_a_change_of_the_cas() {
    let settings = settings();
    let files = cluster(&settings);
    let text = kubeconfig(&settings, &files, "ada", &[], DAY * 30, day(1)).unwrap();
    let trusting = through(&settings, &files, &begin(&settings, &files, &FileSet::new(), "1").unwrap(), &FORWARD[..1]);
    let (own, other) = (settings.endpoint.url(), "https://other:6443");
    for (user, server, hosts, now, expected) in [
        ("ada", &*own, &files, day(20), true),
        ("ada", &own, &files, day(22), false),
        ("bob", &own, &files, day(2), false),
        ("ada", other, &files, day(2), false),
        ("ada", &own, &trusting, day(2), false),
    ] {
        let bundle = &hosts[&at("pki/ca.crt")].content;
        assert_eq!(
            is_current_kubeconfig(text.as_bytes(), user, server, bundle, now),
            expected,
            "{user} {server} {now}"
        );
    }
}
