use std::{fmt::Debug, time::Duration};

use serde_json::{Value, json};

use super::*;
use crate::fuzz;

const HEAD: &str = "clusterName: c\nendpoint: api.test\n";
pub const EVERY_KEY: &str = include_str!("every-key.yaml");
const VERSION: Version = Version::new(1, 33, 4);

fn parse(rest: &str) -> Result<Config, ConfigError> {
    Config::parse("agent.yaml", format!("{HEAD}{rest}").as_bytes())
}

fn settings(rest: &str, hostname: &str) -> Settings {
    Settings::for_tests(&format!("{HEAD}{rest}"), hostname)
}

fn host(hostname: &str) -> Identity {
    Identity { hostname: hostname.into(), ipv4: "192.0.2.10".parse().ok(), ..Identity::default() }
}

#[test]
fn a_name_and_an_endpoint_get_a_careful_operators_defaults() {
    let config = Config::minimal("no", "[fd00::1]:443").unwrap();
    let settings = config.settings(&host("CP1"), VERSION).unwrap();
    assert_eq!((config.cluster_name(), config.kubernetes_version()), ("no", None));
    assert_eq!(settings.endpoint.url(), "https://[fd00::1]:443");
    assert_eq!((&*settings.node.name, settings.node.role, settings.node.listed), ("cp1", Role::ControlPlane, false));
    let api = &settings.api_server;
    assert!(api.encrypt_secrets && api.verify_kubelets && api.audit.enabled && !settings.profiling);
    assert_eq!(api.drain, Duration::from_secs(2));
    assert!(!settings.recovery.auto_restore && settings.recovery.evict_after.is_none());
}

#[test]
fn a_mistake_is_named_with_its_line() {
    // The text follows HEAD, so it starts on line 3.
    let cases = [
        ("netwroking: {}", ":3: netwroking: unknown key; did you mean `networking`?"),
        ("node: {}", ":3: node: unknown key; did you mean `nodes`?"),
        ("etcd:\n  imagetag: x", ":4: etcd.imagetag: unknown key; did you mean `imageTag`?"),
        ("etcd:\n  zzz:", ":4: etcd.zzz: unknown key; expected one of imageRepository,"),
        ("nodes:\n  a:\n    adress: x", ":5: nodes.a.adress: unknown key; did you mean `address`?"),
        ("nodes:\n  a:\n    address: 10.0.0.256", ":5: nodes.a.address: expected an IP address"),
        ("nodes:\n  a:\n    role: master", ":5: nodes.a.role: expected one of"),
        ("nodes:\n  a:\n    apiServer: {port: 1}", ":5: nodes.a.apiServer.port: this is one setting for the whole"),
        ("nodes:\n  a:\n    kubelet:\n      confg: {}", ":6: kubelet.confg: unknown key; did you mean `config`?"),
        ("nodes:\n  a: {address: 10.0.0.1}\n  b: {address: 10.0.0.1}", ":5: nodes.b.address: `10.0.0.1` is also"),
        ("nodes:\n  a:\n  b: {name: A}", ":5: nodes.b.name: `a` is also that of nodes.a"),
        ("nodes: [a]", ":3: nodes: expected `key: value` pairs, found a list"),
        ("roles:\n  workers: {}", ":4: roles.workers: unknown role; did you mean `worker`?"),
        ("roles:\n  worker:\n    domain: a.b", ":5: roles.worker.domain: this is one setting"),
        ("kubernetesVersion: 1.30", ":3: kubernetesVersion: `1.30` is not a full version"),
        ("kubernetesVersion: v1.30.9", ":3: kubernetesVersion: `v1.30.9` is too old"),
        ("future: 1\nversion: 2", ":4: version: this agent reads version 1, not 2"),
        ("apiServer: {port: 70000}", ":3: apiServer.port: expected a port from 1 to 65535, found `70000`"),
        ("apiServer: {drainTime: 5}", ":3: apiServer.drainTime: expected a duration"),
        ("apiServer:\n  extraArgs: {--v: 2}", ":4: apiServer.extraArgs.--v: expected a flag's name without"),
        ("apiServer:\n  extraArgs: {v: }", ":4: apiServer.extraArgs.v: expected a value or a list, found nothing"),
        ("apiServer:\n  extraArgs: {encryption-provider-config: /x}", "set apiServer.encryptSecrets to false"),
        ("etcd:\n  extraArgs:\n    initial-cluster: x", ":5: etcd.extraArgs.initial-cluster: the agent owns"),
        ("etcd: {volume: /data}", ":3: etcd.volume: does not hold etcd.dataDir"),
        ("coreDNS: {enabled: maybe}", ":3: coreDNS.enabled: expected true or false, found `maybe`"),
        ("images: {repository: a}\netcd: {imageRepository: b}", ":4: etcd.imageRepository: images.repository already"),
        ("images: {tag: v1.33.4}\ncoreDNS: {imageTag: b}", ":4: coreDNS.imageTag: images.tag already"),
        ("kubernetesVersion: 1.33.4\nkubernetes: {imageTag: v1.32.1-x}", ":4: kubernetes.imageTag: v1.32.1-x is not"),
        ("networking: {podSubnet: 10.0.0.0/8}", ":3: networking.podSubnet: 10.0.0.0/8 overlaps"),
        ("networking: {podSubnet: 'fd00::/56'}", ":3: networking.podSubnet: is IPv6 but networking.serviceSubnet"),
        ("networking: {serviceSubnet: 10.96.0.0/29}", ":3: networking.serviceSubnet: 10.96.0.0/29 is too small"),
        ("patches:\n- {target: etcd, patch: {}}\n- {target: etcd, patch: []}", ":5: patches[1].patch: expected"),
        ("kubernetesVersion: v1.36.3\npatches:\n- {target: kubeproxydaemonset, patch: {}}", "from 1.37 on"),
        ("patches:\n- {target: etcd, type: json, patch: [{op: no}]}", ":4: patches[0].patch: expected a list of JSON"),
        ("components:\n- {name: a, path: /a}", ":4: components[0]: `sha256` is required"),
        ("files:\n  /etc/kubernetes/pki/ca.key: {content: x}", ":4: files./etc/kubernetes/pki/ca.key: the agent"),
        ("files:\n  /a/../b: {content: x}", ":4: files./a/../b: expected an absolute path"),
        ("staticPods:\n  etcd: {}", ":4: staticPods.etcd: the agent makes this pod"),
        ("labels: {a: b c}", ":3: labels.a: expected up to 63"),
        ("kubelet:\n  config: {a: 1.30}", ":4: kubelet.config.a: `1.30` is ambiguous"),
        ("backup: {repository: r, keep: {last: 0, hourly: 0, daily: 0}}", ":3: backup.keep: would keep nothing"),
        ("rebootWindow: {from: 02:00, to: 03:00, days: []}", ":3: rebootWindow.days: is empty"),
        ("konnectivity: {enabled: true, port: 443}", ":3: konnectivity.port: the server takes only"),
        ("domain:\u{a0}a\nprofiling: true", ":3: not valid YAML; this line has a non-breaking space"),
        ("clusterName: d", ":3: `clusterName` is given twice"),
        ("---\ndomain: a", ":4: a second document"),
        ("etcd:\n\tdataDir: /a", ":4: not valid YAML"),
        ("domain: !env X", ":3: YAML tags are not supported"),
        ("labels: &a {b: *a}", ":3: an alias is used inside its own anchor"),
    ];
    let wrong: Vec<_> = cases
        .iter()
        .map(|(text, expected)| (expected, parse(text).map_or_else(|error| error.to_string(), |_| "accepted".into())))
        .filter(|(expected, found)| !(found.starts_with("agent.yaml:") && found.contains(**expected)))
        .collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
    assert!(Config::parse("f", b"").unwrap_err().to_string().contains("clusterName: "));
    assert!(Config::parse("f", b"a: b\nc: \xff").unwrap_err().to_string().starts_with("f:2: is not UTF-8"));
}

#[test]
fn a_secret_is_never_repeated() {
    let inline = parse("backup: {repository: r, password: hunter2}").unwrap_err().to_string();
    assert!(inline.contains("passwordFile") && !inline.contains("hunter2"), "{inline}");
    assert!(!parse("files: {/a: hunter2}").unwrap_err().to_string().contains("hunter2"));
    let file = "files: {/a: {content: hunter2}}";
    assert!(!format!("{:?} {:?}", parse(file), settings(file, "a")).contains("hunter2"));
}

#[test]
fn ipv6_services_with_an_ipv4_address_name_both_fields() {
    let services = "networking: {serviceSubnet: 'fd00:96::/112'}\n";
    let listed = parse(&format!("{services}nodes: {{a: {{address: 10.0.0.1}}}}")).unwrap_err().to_string();
    let detected = parse(services).unwrap().settings(&host("a"), VERSION).unwrap_err().to_string();
    for error in [listed, detected] {
        assert!(error.contains("nodes.a.address") && error.contains("networking.serviceSubnet"), "{error}");
    }
    let only = settings(&format!("{services}konnectivity: {{enabled: true}}"), "a");
    assert_eq!((only.etcd_peer_url(), only.node.second_address), ("https://[2001:db8::10]:2380".into(), None));
    assert_eq!(only.konnectivity.unwrap().endpoint.to_string(), "[fd00:96::b]:8132");
}

#[test]
fn spelling_does_not_change_the_result() {
    let clean = "clusterName: c\nendpoint: api.test:6443\nkubernetesVersion: v1.33.4\nprofiling: true\n\
        recovery: {patience: 90s}\nfiles:\n  /a:\n    content: |\n      x\n      y\n\
        nodes:\n  a: {labels: {v: '1.30', z: a}}\n  b: {labels: {v: '1.30', z: b}}\n";
    let digest = |text: &str, hostname| Settings::for_tests(text, hostname).shared_digest();
    let variants = [
        format!("\u{feff}{clean}"),
        clean.replace('\n', "\r\n"),
        format!("# comment\n---\n{clean}etcd:\n  # dataDir: /x\nversion: 1\n---\n"),
        clean.replace("'1.30'", "1.30").replace("v1.33", "1.33").replace(":6443", "").replace("90s", "1m30s"),
        clean.replace("true", "'Yes'"),
        clean.replace("{v: '1.30', z: a}", "&l {z: a, v: 1.30}").replace("{v: '1.30', z: b}", "{<<: *l, z: b}"),
    ];
    for variant in &variants {
        assert_eq!(digest(variant, "b"), digest(clean, "a"), "{variant}");
    }
    for (from, to) in [("1.30", "1.3"), ("1.33.4", "1.33.5"), ("1.33.4", "1.33.4-eks-1"), ("  b:", "  c:")] {
        assert_ne!(digest(&clean.replace(from, to), "a"), digest(clean, "a"), "{to}");
    }
}

#[test]
fn flags_keep_their_spelling_and_objects_read_as_in_kubernetes() {
    let text = "kubelet:\n  extraArgs: {a: 1.30, b: 010, c: no, d: [1e3, '']}\n  \
        config: {a: 0644, b: no, c: 'no', d: 0.9, e: -3, f: 1.2.3, g: 0, y: 10m}";
    let tuning = settings(text, "a").tuning;
    assert_eq!(json!(tuning.kubelet_args), json!({"a": ["1.30"], "b": ["010"], "c": ["no"], "d": ["1e3", ""]}));
    let expected = json!({"a": 420, "b": false, "c": "no", "d": 0.9, "e": -3, "f": "1.2.3", "g": 0, "y": "10m"});
    assert_eq!(json!(tuning.kubelet_config), expected);
}

#[test]
fn written_text_is_quoted_where_yaml_1_1_would_misread_it() {
    for text in ["no", "on", "y", "N", "0123", "1e3", "1.30", "~", "12:30", "", "null", "0x1f", "1_000", "2026-01-02"] {
        let written = yaml::to_string(&json!({text: text})).unwrap().replace('\'', "\"");
        assert_eq!(written, format!("\"{text}\": \"{text}\"\n"));
    }
}

#[test]
fn layers_go_cluster_then_role_then_node() {
    let sha = "0".repeat(64);
    let text = format!(
        "labels: {{a: cluster, b: cluster, c: cluster}}
patches: [{{target: etcd, patch: {{n: 1}}}}]
kubelet: {{config: {{list: [1], map: {{a: 1}}}}}}
components: [{{name: x, file: /x, path: /x, sha256: '{sha}'}}, {{name: y, file: /y, path: /y, sha256: '{sha}'}}]
roles:
  controlPlane: {{labels: {{b: role, c: role}}, patches: [{{target: etcd, patch: {{n: 2}}}}]}}
  worker: {{labels: {{b: worker}}}}
nodes:
  z:
    labels: {{c: node}}
    taints: []
    patches: [{{target: etcd, patch: {{n: 3}}}}]
    kubelet: {{config: {{list: [2], map: {{b: 2}}}}}}
    components: [{{name: x, url: 'https://a.test/x', path: /z, sha256: '{sha}'}}]
  w: {{role: worker}}
  a:
"
    );
    let cases = [
        ("z", ["cluster", "role", "node"], json!([1, 2, 3]), 0),
        ("a", ["cluster", "role", "role"], json!([1, 2]), 1),
        ("unlisted", ["cluster", "role", "role"], json!([1, 2]), 1),
        ("w", ["cluster", "worker", "cluster"], json!([1]), 0),
    ];
    for (hostname, labels, patches, taints) in cases {
        let Settings { node, tuning, shared_tuning, nodes, .. } = settings(&text, hostname);
        assert_eq!(node.labels.values().collect::<Vec<_>>(), labels, "{hostname}");
        assert_eq!(tuning.patches.iter().map(|it| it.patch["n"].clone()).collect::<Value>(), patches, "{hostname}");
        assert_eq!((node.taints.len(), shared_tuning.patches.len()), (taints, 2), "{hostname}");
        assert_eq!(nodes.iter().map(|node| &*node.name).collect::<String>(), "zwa");
    }
    let tuning = settings(&text, "z").tuning;
    assert_eq!(json!(tuning.kubelet_config), json!({"list": [2], "map": {"a": 1, "b": 2}}));
    assert_eq!(json!(tuning.components.iter().map(|it| &it.path).collect::<Vec<_>>()), json!(["/z", "/y"]));
}

#[test]
fn a_host_finds_its_entry() {
    let nodes = "nodes: {cp1: , cp10: {name: ten}, w.example.org: {role: worker}}\n";
    let cases = [
        ("", "CP1", None, Some("cp1")),
        ("", "cp1.other.org", None, Some("cp1")),
        ("", "cp10", None, Some("ten")),
        ("", "cp100", None, None),
        ("", "ip_10", Some("cp1"), Some("cp1")),
        ("domain: example.org", "cp1.example.org", None, Some("cp1")),
        ("domain: example.org", "cp1.other.org", None, None),
        ("domain: example.org", "w", None, Some("w.example.org")),
    ];
    for (domain, hostname, node, expected) in cases {
        let who = Identity { node: node.map(String::from), ..host(hostname) };
        let found = parse(&format!("{nodes}{domain}")).unwrap().settings(&who, VERSION).unwrap().node;
        assert_eq!(found.listed.then_some(&*found.name), expected, "{hostname}");
    }
    let error = |who| parse(nodes).unwrap().settings(&who, VERSION).unwrap_err().to_string();
    assert!(error(Identity { node: Some("cp11".into()), ..host("x") }).contains("did you mean `cp1`?"));
    assert!(error(Identity { role: Some(Role::Worker), ..host("cp1") }).contains("listed as control-plane"));
}

#[test]
fn endpoints_and_durations_parse() {
    let endpoints = [
        ("API.test", Some("api.test:6443")),
        ("https://api.test:8443/", Some("api.test:8443")),
        ("https://api.test", Some("api.test:443")),
        ("10.0.0.1:1", Some("10.0.0.1:1")),
        ("[fd00::1]", Some("[fd00::1]:6443")),
        ("fd00::1", Some("[fd00::1]:6443")),
        ("fd00::1:6443", None),
        ("10.0.0.256", None),
        ("api.test:0", None),
        ("http://api.test", None),
        ("", None),
    ];
    for (text, expected) in endpoints {
        assert_eq!(text.parse::<Endpoint>().ok().map(|it| it.to_string()).as_deref(), expected, "{text}");
    }
    let valid = [("90s", 90), ("1h30m", 5_400), ("365d", 31_536_000), ("0s", 0)];
    for (text, seconds) in valid {
        assert_eq!(parse_duration(text), Ok(Duration::from_secs(seconds)));
    }
    for text in ["", "5", "-1s", "1.5h", "5ms", "1y", "é", "18446744073709551615d"] {
        assert!(parse_duration(text).is_err(), "{text}");
    }
}

#[test]
fn bombs_are_refused() {
    let laughs: String = (1..40).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}, *a{0}]\n", n - 1)).collect();
    let chain: String = (1..100).map(|n| format!("a{n}: &a{n} [*a{}]\n", n - 1)).collect();
    let cases = [
        ("#".repeat(MAX_BYTES), "larger than 1 MiB"),
        (format!("a0: &a0 x\n{laughs}"), "aliases expand"),
        (format!("a: &a {}\nb: [{}]", "x".repeat(500_000), "*a,".repeat(100)), "aliases expand"),
        (format!("a0: &a0 x\n{chain}"), "levels deep"),
        (format!("a:\n{}x", "- ".repeat(200)), "levels deep"),
        (format!("a: {}", "[".repeat(100_000)), "agent.yaml:3"),
    ];
    for (text, expected) in cases {
        let error = parse(&text).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn no_edit_of_a_valid_file_panics() {
    fuzz::text(EVERY_KEY, |bytes| {
        if let Err(error) = Config::parse("f", bytes).and_then(|config| config.settings(&host("cp1"), VERSION)) {
            assert!(error.to_string().starts_with("f:"));
        }
    });
}

#[test]
fn a_mangled_value_is_refused_or_reads_the_same_when_written_again() {
    fn check<T: PartialEq + Debug>(
        original: &str,
        parse: impl Fn(&str) -> Result<T, String>,
        write: impl Fn(&T) -> String,
    ) {
        fuzz::text(original, |bytes| {
            if let Ok(value) = parse(&String::from_utf8_lossy(bytes)) {
                assert_eq!(parse(&write(&value)), Ok(value));
            }
        });
    }
    check("1d2h30m", values::parse_duration, |duration| format!("{}s", duration.as_secs()));
    check("v1.33.4-eks-1", str::parse::<Version>, ToString::to_string);
    for endpoint in ["https://api.example.org:6443/", "[fd00::1]:6443"] {
        check(endpoint, str::parse::<Endpoint>, ToString::to_string);
    }
}

/// The dotted path of each key; a map's own names are `NAME`, and a list's items add nothing.
fn schema_keys(schema: &Value, path: &str, keys: &mut Vec<String>) {
    for (key, inner) in schema["properties"].as_object().into_iter().flatten() {
        keys.push(format!("{path}{key}"));
        schema_keys(inner, &format!("{path}{key}."), keys);
    }
    for inner in schema["anyOf"].as_array().into_iter().flatten().chain(schema.get("items")) {
        schema_keys(inner, path, keys);
    }
    if let Some(inner) = schema.get("additionalProperties") {
        schema_keys(inner, &format!("{path}NAME."), keys);
    }
}

#[test]
fn every_key_is_documented_and_in_the_test_file() {
    let mut keys = Vec::new();
    schema_keys(&schema(), "", &mut keys);
    // Add-ons have a page and a test of their own.
    keys.retain(|key| !key.starts_with("addons"));
    for key in ["nodes.NAME.providerID", "roles.worker.etcd.volume", "backup.keep.daily", "patches.type"] {
        assert!(keys.iter().any(|known| known == key), "{key}");
    }
    let reference = include_str!("../../docs/config.md");
    // These two exclude keys that the file has, and have tests of their own.
    let exclusive = ["tag", "awsIam"];
    for key in &keys {
        let last = key.rsplit('.').next().unwrap();
        let is_documented = ["`", "."]
            .iter()
            .any(|before| ["`", "."].iter().any(|after| reference.contains(&format!("{before}{last}{after}"))));
        assert!(is_documented, "docs/config.md lacks {key}");
        let is_exclusive = key.split('.').any(|part| exclusive.contains(&part)) || last == "passwordCommand";
        assert!(is_exclusive || EVERY_KEY.contains(&format!("{last}:")), "every-key.yaml lacks {key}");
    }
}

#[test]
fn a_password_command_is_a_list_or_one_line() {
    for command in ["[get, a b]", "get 'a b'"] {
        let backup =
            parse(&format!("backup:\n  repository: r\n  passwordCommand: {command}")).unwrap().backup().unwrap();
        assert!(matches!(backup.password, Some(Password::Command(words)) if words == ["get", "a b"]));
        assert_eq!(backup.keep, None);
    }
}
