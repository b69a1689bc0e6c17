use std::{fs, process::Command};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;
use crate::{config::yaml, host::Host, pki::layout::Ca};

/// A host root in a temporary folder, where the programs run.
struct Scratch(TempDir);

impl Scratch {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn host(&self) -> Host {
        Host::open(self.0.path()).unwrap()
    }

    fn put(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), content).unwrap();
    }

    fn get(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.path().join(name)).unwrap()
    }

    fn attempt(&self, program: &str, arguments: &str) -> Result<String, String> {
        let output = Command::new(program).args(arguments.split(' ')).current_dir(&self.0).output().expect(program);
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        if output.status.success() { Ok(text) } else { Err(text) }
    }

    fn openssl(&self, arguments: &str) -> String {
        self.attempt("openssl", arguments).unwrap_or_else(|error| panic!("openssl {arguments}: {error}"))
    }

    /// Has OpenSSL accept each certificate for its purposes and names, and refuse it for any other purpose.
    fn verify(&self, settings: &Settings, files: &FileSet) {
        for leaf in leaves::leaves(settings) {
            self.put("trusted.pem", &files[leaf.ca.cert()].content);
            self.put("leaf.pem", cert(files, leaf.path.to_str().unwrap()).pem());
            let name = match leaf.profile.names.last() {
                Some(x509::Name::Ip(address)) => format!(" -verify_ip {address}"),
                Some(name) => format!(" -verify_hostname {name}"),
                None => String::new(),
            };
            let usage = leaf.profile.usage;
            for (purpose, expected) in [("sslserver", usage.serves()), ("sslclient", usage.connects())] {
                let arguments = format!("verify -x509_strict -trusted trusted.pem -purpose {purpose}{name} leaf.pem");
                let outcome = self.attempt("openssl", &arguments);
                assert_eq!(outcome.is_ok(), expected, "{:?} for {purpose}: {outcome:?}", leaf.path);
            }
        }
    }

    /// kubeadm's certs and kubeconfig phases for `CONFIG`'s first host, which touch only the folders given.
    fn kubeadm(&self, kubeadm: &str, version: &str) {
        let folder = self.host().locate(paths::KUBERNETES).unwrap();
        let init = json!({"apiVersion": "kubeadm.k8s.io/v1beta4", "kind": "InitConfiguration",
            "localAPIEndpoint": {"advertiseAddress": "192.0.2.11"},
            "nodeRegistration": {"name": "cp1", "criSocket": "unix:///nonexistent.sock"}});
        let cluster = json!({"apiVersion": "kubeadm.k8s.io/v1beta4", "kind": "ClusterConfiguration",
            "kubernetesVersion": version, "clusterName": "demo", "controlPlaneEndpoint": "api.demo.test:6443",
            "certificatesDir": folder.join("pki")});
        self.put("kubeadm.yaml", [init, cluster].map(|it| yaml::to_string(&it).unwrap()).join("---\n"));
        for phase in ["certs all".to_owned(), format!("kubeconfig all --kubeconfig-dir {}", folder.display())] {
            self.attempt(kubeadm, &format!("init phase {phase} --config kubeadm.yaml")).unwrap();
        }
    }
}

const CA_EXTENSIONS: &str = "-addext basicConstraints=critical,CA:TRUE -addext keyUsage=critical,keyCertSign";

fn supplied(cert: &[u8], key: &[u8]) -> FileSet {
    Ca::ALL.iter().flat_map(|ca| [(ca.cert().into(), File::public(cert)), (ca.key(), File::private(key))]).collect()
}

/// Each kubeadm that the lab has, with its version.
fn kubeadms() -> Vec<(String, String)> {
    let lab = std::env::var("LAB_DIR").unwrap_or("/var/tmp/cplab".into());
    let folders = fs::read_dir(format!("{lab}/k8s")).unwrap().map(|entry| entry.unwrap());
    let found: Vec<_> = folders
        .map(|it| (format!("{}/bin/kubeadm", it.path().display()), format!("v{}", it.file_name().display())))
        .collect();
    assert!(!found.is_empty());
    found
}

#[test]
fn openssl_verifies_every_kind_with_every_key_algorithm() {
    use KeyAlgorithm::*;
    for algorithm in [Rsa2048, Rsa3072, Rsa4096, EcdsaP256] {
        let mut settings = settings();
        settings.certificates.key_algorithm = algorithm;
        Scratch::new().verify(&settings, &complete(&settings, FileSet::new(), Timestamp::now()));
    }
}

#[test]
fn openssl_verifies_what_is_not_kept_on_the_host_and_the_authenticators_certificate() {
    let (settings, scratch, now) = (with_aws_iam(), Scratch::new(), Timestamp::now());
    let mut files = complete(&settings, FileSet::new(), now);
    let text = kubeconfig(&settings, &files, "ada", &["dev".into(), "ops".into()], DAY, now).unwrap();
    files.insert(at("ada.conf"), File::private(text));
    let pem = |name| cert(&files, name).pem().into_bytes();
    let (api, etcd) = (api_identity(&files, now).unwrap(), etcd_identity(&files, now).unwrap());
    for (ca, cert, purpose) in [
        (api.ca, api.cert, "sslclient"),
        (etcd.ca, etcd.cert, "sslclient"),
        (pem(paths::CA_CERT), pem("ada.conf"), "sslclient"),
        (pem(paths::AWS_IAM_CERT), pem(paths::AWS_IAM_CERT), "sslserver -verify_hostname localhost"),
    ] {
        scratch.put("ca.pem", ca);
        scratch.put("leaf.pem", cert);
        scratch.openssl(&format!("verify -trusted ca.pem -purpose {purpose} leaf.pem"));
    }
}

#[test]
fn a_supplied_ca_signs_whatever_the_format_of_its_key() {
    for (generate, header) in [
        ("genrsa -traditional -out ca.key 2048", "BEGIN RSA PRIVATE KEY"),
        ("genpkey -algorithm RSA -out ca.key", "BEGIN PRIVATE KEY"),
        ("ecparam -name prime256v1 -genkey -out ca.key", "BEGIN EC PARAMETERS"),
        ("ecparam -name secp384r1 -genkey -noout -out ca.key", "BEGIN EC PRIVATE KEY"),
        ("genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out ca.key", "BEGIN PRIVATE KEY"),
        ("genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-521 -out ca.key", "BEGIN PRIVATE KEY"),
    ] {
        let scratch = Scratch::new();
        scratch.openssl(generate);
        assert!(String::from_utf8(scratch.get("ca.key")).unwrap().contains(header), "{generate}");
        scratch.openssl(&format!(
            "req -x509 -key ca.key -subj /DC=test/DC=corp/O=a+OU=b/CN=ca {CA_EXTENSIONS} -out ca.crt"
        ));
        let files = complete(&settings(), supplied(&scratch.get("ca.crt"), &scratch.get("ca.key")), Timestamp::now());
        assert_eq!(files[Ca::Cluster.cert()].content, scratch.get("ca.crt"));
        scratch.verify(&settings(), &files);
        assert_settled(&settings(), &files, Timestamp::now());
    }
}

#[test]
fn an_intermediate_signs_no_further_than_its_root_lasts() {
    let scratch = Scratch::new();
    let new_ca = format!("req -x509 -newkey rsa:2048 -noenc {CA_EXTENSIONS}");
    scratch.openssl(&format!("{new_ca} -subj /CN=root -days 10 -keyout root.key -out root.crt"));
    scratch
        .openssl(&format!("{new_ca} -subj /CN=sub -days 90 -CA root.crt -CAkey root.key -keyout ca.key -out ca.crt"));
    let bundle = [scratch.get("ca.crt"), scratch.get("root.crt")].concat();
    let now = Timestamp::now();
    let files = complete(&settings(), supplied(&bundle, &scratch.get("ca.key")), now);
    scratch.verify(&settings(), &files);
    assert!(cert(&files, "pki/apiserver.crt").not_after <= now + DAY * 10);

    // An external root, with the intermediate behind the certificate in the leaf's file.
    let mut external = without(&files, &["pki/front-proxy-ca.key"]);
    external.insert(at("pki/front-proxy-ca.crt"), File::public(scratch.get("root.crt")));
    assert!(faults(&settings(), &external, now)[0].contains("not signed by"));
    external.get_mut(&at("pki/front-proxy-client.crt")).unwrap().content.extend(scratch.get("ca.crt"));
    assert_settled(&settings(), &external, now);
}

#[test]
fn what_kubeadm_issues_fits_the_default_config_and_says_the_same() {
    let mut settings = Settings::for_tests(CONFIG, "cp1");
    settings.api_server.verify_kubelets = false;
    for (kubeadm, version) in kubeadms() {
        let scratch = Scratch::new();
        scratch.kubeadm(&kubeadm, &version);
        let (theirs, now) = (read(&scratch.host()).unwrap(), Timestamp::now());
        assert_settled(&settings, &theirs, now);
        assert!(is_issued_by(&theirs[&at("admin.conf")].content, &theirs));
        let ours = issue(&settings, &theirs, Scope::All, now).unwrap();
        for leaf in leaves::leaves(&settings) {
            let says = |files| {
                let cert = cert(files, leaf.path.to_str().unwrap());
                (cert.subject, cert.names, cert.for_servers, cert.for_clients)
            };
            assert_eq!(says(&ours), says(&theirs), "{version}");
        }
    }
}

#[test]
fn kubeadm_accepts_what_the_agent_issues() {
    let settings = Settings::for_tests(CONFIG, "cp1");
    let files = complete(&settings, FileSet::new(), Timestamp::now());
    for (kubeadm, version) in kubeadms() {
        let scratch = Scratch::new();
        scratch.host().write_all(&files).unwrap();
        scratch.kubeadm(&kubeadm, &version);
        assert_eq!(read(&scratch.host()).unwrap(), files, "{version}");
    }
}

#[test]
fn the_pin_is_the_hash_that_openssl_gives() {
    let (scratch, ca) = (Scratch::new(), cert(&cluster(&settings()), "pki/ca.crt").pem());
    scratch.put("ca.crt", &ca);
    scratch.openssl("x509 -in ca.crt -pubkey -noout -out ca.pub");
    scratch.openssl("pkey -pubin -in ca.pub -outform der -out ca.der");
    assert_eq!(ca_pin(ca.as_bytes()).unwrap(), format!("sha256:{}", &scratch.openssl("sha256 -r ca.der")[..64]));
}

#[test]
fn an_aescbc_value_opens_with_its_own_key_only() {
    let [own, other] =
        [(); 2].map(|()| crypto::new_encryption_config().unwrap().replace("secretbox", "aescbc").into_bytes());
    let config: Value = yaml::parse(&own).unwrap();
    let secret = config["resources"][0]["providers"][0]["aescbc"]["keys"][0]["secret"].as_str().unwrap();
    let (scratch, key, iv) = (Scratch::new(), hex::encode(BASE64_STANDARD.decode(secret).unwrap()), random_hex(16));
    scratch.put("plain", "k8s\0a Secret of more than one block");
    scratch.openssl(&format!("enc -aes-256-cbc -K {key} -iv {iv} -in plain -out sealed"));
    let value = [b"k8s:enc:aescbc:v1:key1:".to_vec(), hex::decode(iv).unwrap(), scratch.get("sealed")].concat();
    assert_eq!(decrypt_stored(&own, b"/a", &value).unwrap(), Some(scratch.get("plain")));
    assert!(decrypt_stored(&other, b"/a", &value).is_err());
}
