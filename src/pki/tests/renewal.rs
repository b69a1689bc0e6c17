use proptest::prelude::*;

use super::*;

#[test]
fn everything_that_expired_is_renewed_and_no_shared_file_changes() {
    let (settings, mut files) = (settings(), cluster(&settings()));
    let reports = inspect(&settings, &files, day(400));
    assert_eq!(reports.len(), 19);
    assert!(reports.iter().all(|it| it.state == if it.is_ca { State::Ok } else { State::Expired }), "{reports:?}");
    let renewed = issue(&settings, &files, Scope::Unfit, day(400)).unwrap();
    assert!(renewed.contains_key(Path::new(paths::KUBELET_CLIENT)) && !renewed.keys().any(|path| is_shared(path)));
    let unread = renewed.keys().filter(|path| consumers(path).is_empty()).map(|path| path.to_str().unwrap());
    assert!(unread.into_iter().all(|path| path.ends_with("admin.conf") || path.contains("healthcheck-client")));
    files.extend(renewed);
    assert_settled(&settings, &files, day(400));
}

#[test]
fn a_new_version_renews_everything_and_only_a_fit_certificate_of_etcd_keeps_its_key() {
    let (settings, files) = (settings(), cluster(&settings()));
    let all = issue(&settings, &files, Scope::All, day(9)).unwrap();
    for (broken, kept) in
        [("", &["pki/etcd/peer.key", "pki/etcd/server.key"][..]), ("pki/etcd/peer.crt", &["pki/etcd/server.key"])]
    {
        let mut files = without(&files, &[broken]);
        let renewed = issue(&settings, &files, Scope::NewVersion, day(9)).unwrap();
        assert_eq!(file_names(&renewed), file_names(&without(&all, kept)));
        files.extend(renewed);
        assert_settled(&settings, &files, day(244));
    }
}

#[test]
fn a_third_of_the_lifetime_is_the_margin_but_the_kubelet_gets_its_own_turn_first() {
    let (settings, files) = (settings(), cluster(&settings()));
    let due = |number| issue(&settings, &files, Scope::Unfit, day(number)).unwrap();
    assert_eq!(due(243), FileSet::new());
    assert!(due(244).contains_key(&at("pki/apiserver.crt")));
    assert!(!due(329).contains_key(Path::new(paths::KUBELET_CLIENT)));
    assert!(due(340).contains_key(Path::new(paths::KUBELET_CLIENT)));
}

#[test]
fn only_what_no_longer_fits_is_issued() {
    type Change = fn(&mut Settings, &mut FileSet);
    let api_server = ["apiserver.crt", "apiserver.key"];
    let cases: [(Change, &[&str], &str); 8] = [
        (|s, _| s.api_server.extra_sans.push("New.Test".into()), &api_server, "lacks new.test"),
        (|s, _| s.retired.api_names.push(s.api_server.extra_sans.remove(0)), &api_server, "names lb.demo.test"),
        (|_, f| drop(f.insert(at("pki/apiserver.key"), f[&at("pki/sa.key")].clone())), &api_server, "does not match"),
        (|_, f| f.get_mut(&at("pki/apiserver.crt")).unwrap().content.truncate(200), &api_server, "broken"),
        (|_, f| drop(f.insert(at("scheduler.conf"), f[&at("admin.conf")].clone())), &["scheduler.conf"], "subject"),
        (|_, f| drop(f.remove(Path::new(paths::KUBELET_CLIENT))), &["kubelet-client-current.pem"], "missing"),
        (
            |s, _| s.endpoint.port = 443,
            &["admin.conf", "super-admin.conf"],
            "api.demo.test:6443 is neither the endpoint",
        ),
        (
            |s, f| drop(f.insert(at("admin.conf"), cluster(s)[&at("admin.conf")].clone())),
            &["admin.conf"],
            "not signed by /etc/kubernetes/pki/ca.crt",
        ),
    ];
    for (change, expected, reason) in cases {
        let (mut settings, mut files) = (settings(), cluster(&settings()));
        change(&mut settings, &mut files);
        let faults = faults(&settings, &files, day(1));
        assert!(faults[0].contains(reason), "{faults:?}");
        let issued = issue(&settings, &files, Scope::Unfit, day(1)).unwrap();
        assert_eq!(file_names(&issued), expected);
        files.extend(issued);
        assert_settled(&settings, &files, day(1));
    }
}

#[test]
fn a_name_that_the_config_never_had_outlasts_a_renewal_but_not_a_new_address() {
    let (mut settings, mut files) = (settings(), cluster(&settings()));
    let name = settings.api_server.extra_sans.remove(0);
    assert_settled(&settings, &files, day(1));
    files.extend(issue(&settings, &files, Scope::All, day(1)).unwrap());
    assert_eq!(crate::pki::unlisted_names(&settings, &files, crate::pki::API_SERVER_CERT), [name]);
    settings.node.address = "192.0.2.99".parse().unwrap();
    files.extend(issue(&settings, &files, Scope::Unfit, day(1)).unwrap());
    assert!(crate::pki::unlisted_names(&settings, &files, crate::pki::API_SERVER_CERT).is_empty());
}

#[test]
fn what_was_issued_under_a_clock_that_ran_ahead_is_issued_again() {
    let (settings, mut files) = (settings(), cluster(&settings()));
    files.extend(issue(&settings, &files, Scope::All, day(50)).unwrap());
    assert!(faults(&settings, &files, day(1))[0].contains("clock"));
    assert_settled(&settings, &complete(&settings, files, day(1)), day(1));
}

#[test]
fn a_renewed_kubeconfig_keeps_its_server_and_a_removed_super_admin_stays_away() {
    let (settings, mut files) = (settings(), without(&cluster(&settings()), &["super-admin.conf"]));
    let text = |files: &FileSet| String::from_utf8(files[&at("scheduler.conf")].content.clone()).unwrap();
    let edited = text(&files).replace("192.0.2.11", "api.demo.test");
    files.insert(at("scheduler.conf"), File::private(edited));
    assert_settled(&settings, &files, day(1));
    let renewed = issue(&settings, &files, Scope::All, day(1)).unwrap();
    assert!(text(&renewed).contains("https://api.demo.test:6443"));
    assert!(!renewed.contains_key(&at("super-admin.conf")));
    assert_ne!(cert(&renewed, "scheduler.conf").public_key, cert(&files, "scheduler.conf").public_key);
}

#[test]
fn the_last_year_of_a_ca_is_a_warning_and_nothing_is_renewed_in_vain() {
    let mut settings = settings();
    settings.certificates.ca_validity = DAY * 100;
    let files = cluster(&settings);
    assert_eq!(cert(&files, "admin.conf").not_after, day(100));
    assert_settled(&settings, &files, day(99));
    let report = serde_json::to_value(&inspect(&settings, &files, day(99))[0]).unwrap();
    let expected = serde_json::json!({"path": paths::CA_CERT, "subject": "CN=kubernetes", "issuer": "CN=kubernetes",
        "expires": "2030-04-11T00:00:00Z", "isCa": true, "state": "caEndsSoon"});
    assert_eq!(report, expected);
}

#[test]
fn a_worker_is_inspected_but_issues_nothing() {
    let (mut settings, all) = (settings(), cluster(&settings()));
    settings.node.role = Role::Worker;
    let names = [paths::CA_CERT, paths::KUBELET_CONF, paths::KUBELET_CLIENT];
    let mut files: FileSet = names.map(|name| (at(name), all[&at(name)].clone())).into();
    assert!(matches!(&faults(&settings, &files, day(1))[..], [fault] if fault.contains("certs approve")));
    files.insert(layout::KUBELET_SERVER.into(), all[&at(paths::KUBELET_SERVING_CERT)].clone());
    assert_settled(&settings, &files, day(300));
    assert_eq!(faults(&settings, &files, day(400)).len(), 3);
    assert_eq!(issue(&settings, &files, Scope::All, day(400)).unwrap(), FileSet::new());
}

#[test]
fn certificates_of_others_are_read_and_reported_but_left_alone() {
    let (settings, mut files) = (settings(), cluster(&settings()));
    files.insert(at("pki/webhook/tls.crt"), files[&at("pki/apiserver.crt")].clone());
    files.insert(at("backup.conf"), files[&at("admin.conf")].clone());
    files.insert(at("cloud.conf"), File::private("[Global]\nzone = a\n"));
    let root = tempfile::tempdir().unwrap();
    let host = crate::host::Host::open(root.path()).unwrap();
    host.write_all(&files).unwrap();
    host.write(paths::CONFIG, &File::private(CONFIG)).unwrap();
    assert_eq!(read(&host).unwrap(), files);
    let faults = faults(&settings, &complete(&settings, files, day(400)), day(400));
    assert_eq!(faults, ["/etc/kubernetes/backup.conf: expired", "/etc/kubernetes/pki/webhook/tls.crt: expired"]);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 32,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn issuing_settles_and_never_outlives_the_ca(
        validity in prop_oneof![60..900u64, 900..100_000_000u64],
        ca_validity in 60..400_000_000u64,
        percent_elapsed in 0..100u64,
        lost in prop::collection::vec(any::<bool>(), 40),
    ) {
        let mut settings = settings();
        settings.certificates.validity = Duration::from_secs(validity);
        settings.certificates.ca_validity = Duration::from_secs(ca_validity);
        let now = day(0) + Duration::from_secs(ca_validity * percent_elapsed / 100);
        let kept = cluster(&settings).into_iter().zip(lost).filter(|((path, _), lost)| is_shared(path) || !lost);
        let files = complete(&settings, kept.map(|(entry, _)| entry).collect(), now);
        assert_settled(&settings, &files, now);
        let ca_ends = day(0) + settings.certificates.ca_validity;
        prop_assert!(inspect(&settings, &files, now).iter().all(|report| report.expires.unwrap() <= ca_ends));
    }
}
