use super::*;

const CA_KEYS: [&str; 3] = ["pki/ca.key", "pki/front-proxy-ca.key", "pki/etcd/ca.key"];

#[test]
fn founding_makes_just_the_shared_files_and_only_once() {
    let settings = with_aws_iam();
    let shared = found(&settings, &FileSet::new(), day(0)).unwrap();
    assert!(shared.keys().all(|path| is_shared(path) && !is_leaf(path)));
    assert_eq!(shared.len(), 11);

    let files = complete(&settings, shared.clone(), day(0));
    assert_eq!(found(&settings, &files, day(1)).unwrap(), FileSet::new());
    for (path, file) in &files {
        assert_eq!(is_shared(path), shared.contains_key(path), "{path:?}");
        let is_public = layout::has_extension(path, "crt") || layout::has_extension(path, "pub");
        assert_eq!(file.mode, if is_public { 0o644 } else { 0o600 }, "{path:?}");
    }
}

#[test]
fn a_run_that_was_killed_after_the_keys_keeps_them() {
    let shared = found(&settings(), &FileSet::new(), day(0)).unwrap();
    let keys = without(&shared, &["pki/ca.crt", "pki/etcd/ca.crt", "pki/sa.pub"]);
    let rest = found(&settings(), &keys, day(0)).unwrap();
    assert_eq!(file_names(&rest), ["ca.crt", "ca.crt", "sa.pub"]);
    assert_eq!(rest[&at("pki/sa.pub")], shared[&at("pki/sa.pub")]);
    let pin = |files: &FileSet| ca_pin(&files[&at("pki/ca.crt")].content).unwrap();
    assert_eq!(pin(&rest), pin(&shared));
    assert!(problem(found(&settings(), &without(&shared, &["pki/sa.key"]), day(0))).contains("sa.key is missing"));
}

#[test]
fn a_bad_ca_is_named_and_nothing_is_issued() {
    let (settings, files) = (settings(), cluster(&settings()));
    let copy = |name| files[&at(name)].clone();
    let locked = "-----BEGIN ENCRYPTED PRIVATE KEY-----\nAAAA\n-----END ENCRYPTED PRIVATE KEY-----\n";
    let cases = [
        (vec![("pki/ca.key", copy("pki/sa.key"))], "pki/ca.key is not the key of /etc/kubernetes/pki/ca.crt"),
        (vec![("pki/etcd/ca.crt", File::public(""))], "etcd/ca.crt cannot be used: it holds no PEM certificate"),
        (vec![("pki/front-proxy-ca.key", File::private("junk"))], "front-proxy-ca.key cannot be used"),
        (vec![("pki/ca.key", File::private(locked))], "ca.key cannot be used: the key has a passphrase"),
        (vec![("pki/ca.crt", copy("pki/apiserver.crt")), ("pki/ca.key", copy("pki/apiserver.key"))], "not a CA"),
    ];
    for (changes, expected) in cases {
        let mut files = files.clone();
        files.extend(changes.into_iter().map(|(name, file)| (at(name), file)));
        assert!(problem(issue(&settings, &files, Scope::All, day(0))).contains(expected), "{expected}");
        assert!(problem(found(&settings, &files, day(0))).contains(expected), "{expected}");
        assert!(faults(&settings, &files, day(0))[0].contains(expected), "{expected}");
    }
    assert!(problem(issue(&settings, &files, Scope::Unfit, day(4000))).contains("pki/ca.crt expired"));
}

#[test]
fn a_clock_may_be_minutes_behind_but_not_hours() {
    let (settings, files) = (settings(), cluster(&settings()));
    assert_settled(&settings, &files, day(0) - Duration::from_mins(2));
    assert!(problem(check_authorities(&files, day(0) - Duration::from_hours(3))).contains("clock"));
}

#[test]
fn an_external_ca_works_while_its_certificates_fit() {
    let (settings, files) = (settings(), without(&cluster(&settings()), &CA_KEYS));
    assert_settled(&settings, &files, day(1));
    assert_eq!(found(&settings, &files, day(1)).unwrap(), FileSet::new());
    assert_eq!(issue(&settings, &files, Scope::All, day(1)).unwrap(), FileSet::new());
}

#[test]
fn an_external_ca_is_told_what_to_sign() {
    let settings = settings();
    let files = without(&cluster(&settings), &["pki/ca.key", "pki/apiserver.crt", "scheduler.conf"]);
    assert_eq!(found(&settings, &files, day(1)).unwrap(), FileSet::new());
    let message = problem(issue(&settings, &files, Scope::Unfit, day(1)));
    let [_, api_server, scheduler] = message.lines().collect::<Vec<_>>()[..] else { panic!("{message}") };
    for expected in ["pki/apiserver.crt", "CN=kube-apiserver", "api.demo.test", "10.96.0.1", "192.0.2.11"] {
        assert!(api_server.contains(expected), "{api_server}");
    }
    assert!(scheduler.contains("scheduler.conf") && scheduler.contains("CN=system:kube-scheduler"), "{scheduler}");
}

#[test]
fn a_kubelet_conf_that_an_external_ca_has_signed_replaces_the_kubelets_own_copy() {
    let (settings, copy) = (settings(), Path::new(paths::KUBELET_CLIENT));
    let first = cluster(&settings);
    let mut renewed = first.clone();
    renewed.extend(issue(&settings, &first, Scope::All, day(1)).unwrap());
    let of_another_ca = cluster(&settings);
    for (brought, used, is_replaced) in
        [(&renewed, &first, true), (&of_another_ca, &first, true), (&first, &renewed, false), (&first, &first, false)]
    {
        let mut files = without(brought, &CA_KEYS);
        let (cert, key) = (cert(&files, "kubelet.conf").pem(), str::from_utf8(&brought[copy].content).unwrap());
        let embedded = kubeconfig::Credentials::Embedded { cert: &cert, key: &key[cert.len()..] };
        let ca = str::from_utf8(&brought[&at("pki/ca.crt")].content).unwrap();
        let text = kubeconfig::render("demo", &settings.endpoint.url(), ca, "kubelet", embedded).unwrap();
        files.extend([(at("kubelet.conf"), File::private(text)), (copy.into(), used[copy].clone())]);

        let issued = issue(&settings, &files, Scope::Unfit, day(2)).unwrap();
        assert_eq!(issued, FileSet::from_iter(is_replaced.then(|| (copy.into(), brought[copy].clone()))));
        files.extend(issued);
        assert_settled(&settings, &files, day(2));
    }
}

#[test]
fn the_key_picks_its_certificate_from_a_bundle_as_an_editor_saves_it() {
    let (settings, mut files) = (settings(), cluster(&settings()));
    let (other, own) = (cert(&cluster(&settings), "pki/ca.crt").pem(), cert(&files, "pki/ca.crt").pem());
    let bundle = format!("\u{feff}{other}\n# the new one\n{own}").replace('\n', "\r\n");
    files.insert(at("pki/ca.crt"), File::public(bundle));
    assert_settled(&settings, &files, day(1));
    files.extend(issue(&settings, &files, Scope::All, day(1)).unwrap());
    assert_settled(&settings, &files, day(1));
}
