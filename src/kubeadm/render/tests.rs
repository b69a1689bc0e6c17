use std::path::Path;

use super::*;
use crate::config::tests::EVERY_KEY;

pub const MINIMAL: &str = "clusterName: c\nendpoint: api.test\n";
/// Every default of the agent's own, switched off.
pub const STOCK: &str = "clusterName: kubernetes\nendpoint: api.test\nprofiling: true\netcd: {dataGuard: false}
apiServer: {audit: {enabled: false}, gracefulShutdown: false, encryptSecrets: false, verifyKubelets: false}\n";
pub const KUBE_VIP: &str = include_str!("../../../examples/kube-vip.yaml");

fn rendered(config: &str, hostname: &str) -> FileSet {
    files(&Settings::for_tests(config, hostname)).unwrap()
}

pub fn read(files: &FileSet, path: impl AsRef<Path>) -> Vec<Value> {
    yaml::parse_all(&files[path.as_ref()].content).unwrap()
}

fn flag<'a>(args: &'a Value, name: &str) -> Option<&'a str> {
    args.as_array()?.iter().find(|arg| arg["name"] == name)?["value"].as_str()
}

#[test]
fn the_shared_documents_are_the_same_on_every_host() {
    let shared = |hostname| read(&rendered(EVERY_KEY, hostname), paths::KUBEADM_SHARED_CONFIG).split_off(1);
    for hostname in ["cp2", "w1", "unlisted"] {
        assert_eq!(shared(hostname), shared("cp1"), "{hostname}");
    }
    assert_eq!((&shared("cp1")[1]["maxPods"], &shared("cp1")[1]["serverTLSBootstrap"]), (&json!(200), &json!(true)));
}

#[test]
fn a_control_plane_gets_its_own_settings() {
    let files = rendered(EVERY_KEY, "cp1");
    let [init, cluster, kubelet, _] = &read(&files, paths::KUBEADM_CONFIG)[..] else { panic!("four documents") };
    let args = &init["nodeRegistration"]["kubeletExtraArgs"];
    assert_eq!(flag(args, "node-ip"), Some("192.0.2.11,2001:db8::11"));
    assert_eq!(flag(args, "node-labels"), Some("example.org/tier=no,topology.kubernetes.io/zone=a"));
    assert_eq!(flag(&cluster["apiServer"]["extraArgs"], "v"), Some("4"));
    assert_eq!(flag(&cluster["apiServer"]["extraArgs"], "audit-log-maxage"), None);
    assert_eq!(cluster["dns"]["imageRepository"], "registry.k8s.io/coredns");
    assert_eq!((&kubelet["maxPods"], kubelet.get("serverTLSBootstrap")), (&json!(50), None));
    assert_eq!(files[Path::new("/etc/motd")], File::public("hello\n"));
    assert_eq!(read(&files, paths::manifest("helper"))[0]["metadata"]["name"], "helper");
}

#[test]
fn a_worker_gets_its_kubelet_config_as_a_patch_and_no_control_plane_file() {
    let files = rendered(EVERY_KEY, "w1");
    let patch = read(&files, format!("{}/kubeletconfiguration00000+merge.yaml", paths::KUBEADM_PATCHES)).remove(0);
    assert_eq!((&patch["maxPods"], &patch["serverTLSBootstrap"]), (&json!(250), &json!(true)));
    assert!(!files.keys().any(|path| path.starts_with(paths::MANIFESTS) || path.starts_with(paths::API_SERVER_FILES)));
}

#[test]
fn the_default_audit_policy_logs_no_body() {
    let policy = read(&rendered(MINIMAL, "a"), paths::AUDIT_POLICY).remove(0);
    let rules = policy["rules"].as_array().unwrap();
    assert!(rules.iter().all(|rule| rule["level"] == "None" || rule["level"] == "Metadata"));
    assert_eq!(rules.last(), Some(&json!({"level": "Metadata"})));
}

#[test]
fn a_changed_policy_changes_the_api_servers_patch() {
    let patch = |config: &str| {
        read(&rendered(config, "a"), format!("{}/kube-apiserver00001+strategic.yaml", paths::KUBEADM_PATCHES))
    };
    assert_ne!(
        patch(MINIMAL),
        patch(&format!("{MINIMAL}apiServer: {{audit: {{policy: {{rules: [{{level: None}}]}}}}}}"))
    );
}

#[test]
fn one_repository_and_tag_serve_all_images() {
    let config = format!("{MINIMAL}images: {{repository: r.test/k8s, tag: v1.32.3-own}}");
    let cluster = read(&rendered(&config, "a"), paths::KUBEADM_CONFIG).remove(1);
    assert_eq!(cluster["imageRepository"], "r.test/k8s");
    for tag in [&cluster["kubernetesVersion"], &cluster["etcd"]["local"]["imageTag"], &cluster["dns"]["imageTag"]] {
        assert_eq!(tag, "v1.32.3-own");
    }
}

#[test]
fn konnectivity_agents_dial_the_service_that_selects_the_servers() {
    let settings = Settings::for_tests(&format!("{MINIMAL}konnectivity: {{enabled: true}}"), "a");
    let objects = objects(&settings);
    let spec = |kind: &str| &objects.iter().find(|object| object["kind"] == kind).unwrap()["spec"];
    let server = read(&files(&settings).unwrap(), paths::manifest("konnectivity-server")).remove(0);
    assert_eq!(spec("Service")["clusterIP"], "10.96.0.11");
    assert_eq!(spec("Service")["selector"], server["metadata"]["labels"]);
    assert_eq!(spec("DaemonSet")["template"]["spec"]["containers"][0]["args"][0], "--proxy-server-host=10.96.0.11");
    serde_json::from_value::<k8s_openapi::api::core::v1::Pod>(server).unwrap();
    assert!(super::objects(&Settings::for_tests(MINIMAL, "a")).is_empty());
}

#[test]
fn aws_iam_brings_its_webhook_secret_and_mappings() {
    let iam = "apiServer:\n  awsIam: {image: iam, adminRole: admin, roles: [{arn: node, username: n, groups: g}]}";
    let settings = Settings::for_tests(&format!("{MINIMAL}{iam}"), "a");
    let files = files(&settings).unwrap();
    assert_eq!(
        read(&files, paths::TOKEN_WEBHOOK)[0]["clusters"][0]["cluster"]["certificate-authority"],
        paths::AWS_IAM_CERT
    );
    let exec = &read(&files, paths::AWS_IAM_ADMIN_CONF)[0]["users"][0]["user"]["exec"];
    assert_eq!(exec["args"], json!(["token", "--cluster-id", "c", "--role", "admin"]));

    assert!(objects_with_secrets(&settings, &files).unwrap_err().to_string().contains(paths::AWS_IAM_CERT));
    let pki = [paths::AWS_IAM_CERT, paths::AWS_IAM_KEY].map(|path| (path.into(), File::private("x"))).into();
    let objects = objects_with_secrets(&settings, &pki).unwrap();
    assert_eq!(objects[0]["data"], json!({"cert.pem": "eA==", "key.pem": "eA=="}));
    let config: Value = yaml::parse(objects[1]["data"]["config.yaml"].as_str().unwrap().as_bytes()).unwrap();
    assert_eq!(config["server"]["mapRoles"][1], json!({"roleARN": "node", "username": "n", "groups": ["g"]}));
}

#[test]
fn the_kube_vip_example_announces_the_endpoint() {
    let settings = Settings::for_tests(KUBE_VIP, "cp1");
    let pod = read(&files(&settings).unwrap(), paths::manifest("kube-vip")).remove(0);
    assert_eq!(flag(&pod["spec"]["containers"][0]["env"], "address"), Some(&*settings.endpoint.host));
    serde_json::from_value::<k8s_openapi::api::core::v1::Pod>(pod).unwrap();
}

#[test]
fn with_the_defaults_off_nothing_is_added_to_kubeadms() {
    let files = rendered(STOCK, "a");
    let cluster = read(&files, paths::KUBEADM_CONFIG).remove(1);
    for component in ["/apiServer", "/controllerManager", "/scheduler", "/etcd/local"] {
        assert_eq!(cluster.pointer(component).unwrap()["extraArgs"], json!([]), "{component}");
    }
    assert_eq!(cluster["apiServer"]["extraVolumes"], json!([]));
    assert_eq!(files.keys().filter(|path| path.starts_with(paths::KUBEADM_PATCHES)).count(), 2, "README and CoreDNS");
}
