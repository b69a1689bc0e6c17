//! What is rendered, given to the real kubeadm of each supported minor.

use std::{env, fs, path::PathBuf, process::Command};

use super::{tests::*, *};
use crate::{config::tests::EVERY_KEY, host::Host};

const VERSIONS: [&str; 4] = ["1.31.4", "1.32.3", "1.33.4", "1.34.3"];
const LAB: &str = include_str!("../../../examples/lab.yaml");

/// A scratch root with a host's rendered files. kubeadm enters it by chroot, which takes root.
struct Scratch {
    root: tempfile::TempDir,
    version: &'static str,
}

impl Scratch {
    fn new(config: &str, hostname: &str, version: &'static str) -> Self {
        let scratch = Self { root: tempfile::tempdir().unwrap(), version };
        let settings = Settings::for_tests(&config.replace("1.33.4", version).replace("1.37.2", version), hostname);
        let mut files = files(&settings).unwrap();
        let pin = format!("sha256:{}", "0".repeat(64));
        files.insert("/join.yaml".into(), join_config(&settings, "abcdef.0123456789abcdef", &[pin]).unwrap());
        Host::open(scratch.root.path()).unwrap().write_all(&files).unwrap();
        scratch
    }

    fn path(&self, path: &str) -> PathBuf {
        self.root.path().join(path.trim_start_matches('/'))
    }

    fn kubeadm(&self, args: &[&str], config: &str) {
        let lab = env::var("LAB_DIR").unwrap_or("/var/tmp/cplab".into());
        let mut command = Command::new(format!("{lab}/k8s/{}/bin/kubeadm", self.version));
        command.env_clear().env("KUBEADM_INIT_DRYRUN_DIR", "/out").arg("--rootfs").arg(self.root.path());
        let output = command.args(args).args(["--config", config]).output().unwrap();
        let complaints = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.success() && !complaints.contains("unknown field"),
            "{} {args:?}: {complaints}",
            self.version
        );
    }

    /// The files that kubeadm's phases make, by name.
    fn generate(&self) -> FileSet {
        let mut generated = FileSet::new();
        fs::create_dir(self.path("/out")).unwrap();
        for phase in [&["etcd", "local"][..], &["control-plane", "all"], &["kubelet-start"]] {
            self.kubeadm(&[&["init", "phase"], phase, &["--dry-run"]].concat(), paths::KUBEADM_CONFIG);
        }
        for entry in walkdir::WalkDir::new(self.path("/out")) {
            let entry = entry.unwrap();
            if entry.file_type().is_file() {
                generated.insert(entry.file_name().into(), File::public(fs::read(entry.path()).unwrap()));
            }
        }
        generated
    }
}

#[test]
fn kubeadm_validates_what_is_rendered() {
    let minimal = format!("{MINIMAL}kubernetesVersion: 1.33.4\n");
    let ipv6 = format!("{minimal}networking: {{podSubnet: 'fd00:1::/56', serviceSubnet: 'fd00:2::/112'}}");
    for version in VERSIONS {
        for config in [&minimal, &ipv6, LAB, KUBE_VIP, EVERY_KEY] {
            let scratch = Scratch::new(config, "cp1", version);
            for file in [paths::KUBEADM_CONFIG, paths::KUBEADM_SHARED_CONFIG] {
                scratch.kubeadm(&["config", "validate"], file);
            }
        }
        Scratch::new(EVERY_KEY, "w1", version).kubeadm(&["config", "validate"], "/join.yaml");
    }
}

#[test]
fn kubeadm_generates_manifests_with_the_flags_and_patches() {
    for version in VERSIONS {
        let generated = Scratch::new(EVERY_KEY, "cp1", version).generate();
        let object = |name: &str| read(&generated, format!("{name}.yaml")).remove(0);
        let has = |name: &str, flag: &str| {
            let command = object(name)["spec"]["containers"][0]["command"].clone();
            assert!(command.as_array().unwrap().contains(&json!(flag)), "{version}: no {flag} in {command}");
        };
        for value in ["no", "on", "0123", "1e3", "1.30", "~", "12:30", ""] {
            has("kube-apiserver", &format!("--a={value}"));
        }
        let long = Settings::for_tests(EVERY_KEY, "cp1").tuning.api_server.extra_args;
        has("kube-apiserver", &format!("--b={}", json!(long)["b"][0].as_str().unwrap()));
        has("kube-apiserver", "--shutdown-delay-duration=10s");
        has("kube-controller-manager", "--profiling=true");
        has("etcd", "--initial-cluster=etcd-a=https://etcd-a.example.org:2380");
        has("etcd", "--listen-peer-urls=https://192.0.2.11:2380");

        let api = object("kube-apiserver");
        let image = format!("registry.example.org/kubernetes/kube-apiserver:v{version}-eks-1");
        assert_eq!(api["spec"]["containers"][0]["image"], image);
        assert!(api["metadata"]["annotations"]["controlplane-agent/files"].is_string());
        assert_eq!(
            object("kube-scheduler")["metadata"]["labels"]["seen"],
            "role",
            "patches apply in their layers' order"
        );
        let guard = json!({"name": "etcd-data-guard", "hostPath": {"path": "/data/etcd/member", "type": "Directory"}});
        let volumes = object("etcd")["spec"]["volumes"].as_array().unwrap().clone();
        assert!(volumes.contains(&guard) && volumes.len() == 4, "{volumes:?}");
        assert_eq!((&object("config")["maxPods"], &object("config")["podPidsLimit"]), (&json!(50), &json!(4096)));

        let worker = read(&Scratch::new(EVERY_KEY, "w1", version).generate(), "config.yaml").remove(0);
        assert_eq!((&worker["maxPods"], &worker["serverTLSBootstrap"]), (&json!(250), &json!(true)));
    }
}

#[test]
fn kubeadm_takes_what_kubezeros_examples_stand_for() {
    use crate::config::kubezero::tests::{NEW, OLD, imported};
    for (example, version) in [(OLD, "1.31.4"), (NEW, "1.34.3")] {
        let scratch = Scratch::new(&format!("{}kubernetesVersion: 1.33.4\n", imported(example).0), "cp1", version);
        for file in [paths::KUBEADM_CONFIG, paths::KUBEADM_SHARED_CONFIG] {
            scratch.kubeadm(&["config", "validate"], file);
        }
        let api = read(&scratch.generate(), "kube-apiserver.yaml").remove(0).to_string();
        for flag in ["--event-ttl=2h", "--api-audiences=istio-ca,sts.amazonaws.com", paths::TOKEN_WEBHOOK] {
            assert!(api.contains(flag), "{version}: no {flag} in {api}");
        }
    }
}

#[tokio::test]
async fn a_ca_certificate_whose_key_is_yet_to_come_changes_no_manifest() {
    use crate::kubeadm::{Input, Kubeadm};
    let (scratch, settings) = (tempfile::tempdir().unwrap(), Settings::for_tests(LAB, "cp1"));
    let host = Host::open(scratch.path()).unwrap();
    let lab = env::var("LAB_DIR").unwrap_or("/var/tmp/cplab".into());
    let kubeadm = Kubeadm::open(&host, format!("{lab}/k8s/1.33.4/bin/kubeadm").as_ref()).await.unwrap();
    let input = Input::stage(&host, "/input".into(), &files(&settings).unwrap()).unwrap();
    let blank = kubeadm.generate(&input, Role::ControlPlane).await.unwrap();
    let pki = crate::pki::found(&settings, &FileSet::new(), jiff::Timestamp::now()).unwrap();
    host.write(paths::CA_CERT, &pki[&PathBuf::from(paths::CA_CERT)]).unwrap();
    assert!(kubeadm.generate(&input, Role::ControlPlane).await.is_err());
    assert_eq!(kubeadm.generate_without_pki(&input, Role::ControlPlane).await.unwrap(), blank);
}

#[test]
fn with_the_defaults_off_the_manifests_are_those_of_stock_kubeadm() {
    let ours = Scratch::new(STOCK, "cp1", "1.33.4");
    let stock = Scratch::new(STOCK, "cp1", "1.33.4");
    let input = "apiVersion: kubeadm.k8s.io/v1beta4\nkind: InitConfiguration\n\
        localAPIEndpoint: {advertiseAddress: 192.0.2.10}\nnodeRegistration: {name: cp1, criSocket: 'unix:///a'}\n---\n\
        apiVersion: kubeadm.k8s.io/v1beta4\nkind: ClusterConfiguration\n\
        kubernetesVersion: v1.33.4\ncontrolPlaneEndpoint: api.test:6443\n";
    fs::write(stock.path(paths::KUBEADM_CONFIG), input).unwrap();
    let (ours, stock) = (ours.generate(), stock.generate());
    for name in ["etcd.yaml", "kube-apiserver.yaml", "kube-controller-manager.yaml", "kube-scheduler.yaml"] {
        assert_eq!(read(&ours, name), read(&stock, name));
    }
}
