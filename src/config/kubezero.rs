//! KubeZero's config files, in their old and new layouts, as ours.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::{
    Config, ConfigError, Content, Keep,
    error::{Fault, require},
    paths, read_tree,
    tree::{Kind, Tree, boolean},
};

/// The newer first.
pub const FILES: [&str; 2] = ["/etc/kubernetes/kubeadm-values.yaml", "/etc/kubernetes/kubezero.yaml"];
const VARIABLES_FILE: &str = "/etc/kubernetes/backup.env";
const IAM_IMAGE: &str = "public.ecr.aws/zero-downtime/aws-iam-authenticator:v0.5.11";

/// Why a key, and all below it, has no counterpart.
const REASONS: [(&str, &str); 7] = [
    ("highAvailable", "leaders are always elected, and CoreDNS follows the number of hosts"),
    ("global.highAvailable", "leaders are always elected, and CoreDNS follows the number of hosts"),
    ("global.platform", "set `cloudProvider: external` if a cloud controller runs"),
    ("etcd.state", "the agent joins members by itself"),
    ("etcd.initialCluster", "the agent joins members by itself"),
    ("network", "it is for a Helm chart; list that under `addons`"),
    ("addons", "it is for a Helm chart; list that under `addons`"),
];

/// What the file does not say.
#[derive(Default)]
pub struct Site {
    /// Given where the file is known to be this host's own.
    pub hostname: Option<String>,
    pub has_crio: bool,
}

pub struct Import {
    pub config: Config,
    /// Keys that were not carried over, and what is left to do. Never a value.
    pub notes: Vec<String>,
}

/// A config to keep. It holds no password, and the notes say where that goes.
pub fn import(name: &str, bytes: &[u8], site: &Site) -> anyhow::Result<Import> {
    let (mut keys, mut source) = convert(name, bytes, site)?;
    for (variable, (key, _)) in &source.variables {
        keys["backup"]["environmentFile"] = VARIABLES_FILE.into();
        source.notes.push(format!("{key}: not printed; put it in {VARIABLES_FILE} as {variable}=..."));
    }
    Ok(Import { config: compose(name, keys)?, notes: source.notes })
}

/// A config for one run, with the backup job's password and variables in memory.
pub fn read(name: &str, bytes: &[u8], site: &Site) -> anyhow::Result<Config> {
    let (keys, source) = convert(name, bytes, site)?;
    let variables = source.variables.into_iter().map(|(variable, (_, value))| (variable, Content(value)));
    Ok(Config { kubezero: Some(variables.collect()), ..compose(name, keys)? })
}

fn compose(name: &str, keys: Value) -> anyhow::Result<Config> {
    Config::compose(&format!("{name} (as `agent config import` converts it)"), keys)
}

fn convert(name: &str, bytes: &[u8], site: &Site) -> Result<(Value, Source), ConfigError> {
    let tree = read_tree(bytes).map_err(|fault| fault.in_file(name))?;
    let mut source = Source { rest: as_text(&tree), notes: Vec::new(), variables: BTreeMap::new() };
    let keys = source.keys(site).map_err(|fault| fault.locate(&tree).in_file(name))?;
    let mut left = Vec::new();
    leaves(&source.rest, "", &mut left);
    source.notes.extend(left.iter().map(|key| {
        let reason = REASONS.iter().find(|(known, _)| format!("{key}.").starts_with(&format!("{known}.")));
        format!("{key}: not carried over{}", reason.map(|(_, why)| format!("; {why}")).unwrap_or_default())
    }));
    Ok((keys, source))
}

/// Every scalar as it was typed.
fn as_text(tree: &Tree) -> Value {
    match &tree.kind {
        Kind::Empty => Value::Null,
        Kind::Scalar { text, .. } => json!(**text),
        Kind::List(items) => items.iter().map(as_text).collect(),
        Kind::Map(entries) => entries.iter().map(|(key, value)| (&**key, as_text(value))).collect(),
    }
}

fn leaves(value: &Value, path: &str, found: &mut Vec<String>) {
    match value {
        Value::Null => {}
        Value::Object(map) => {
            map.iter().for_each(|(key, value)| leaves(value, format!("{path}.{key}").trim_start_matches('.'), found))
        }
        _ => found.push(path.into()),
    }
}

fn fault(key: &str, expected: &str) -> Fault {
    Fault::at(&Vec::from_iter(key.split('.')), format!("expected {expected}"))
}

struct Source {
    /// What has not been taken yet.
    rest: Value,
    notes: Vec<String>,
    /// For restic, each with the key that it came from.
    variables: BTreeMap<String, (String, String)>,
}

impl Source {
    fn slot(&mut self, key: &str) -> Option<&mut Value> {
        key.split('.').try_fold(&mut self.rest, |value, step| value.get_mut(step))
    }

    fn take(&mut self, key: &str) -> Value {
        self.slot(key).map(Value::take).unwrap_or_default()
    }

    fn text(&mut self, key: &str) -> Result<Option<String>, Fault> {
        match self.take(key) {
            Value::Null => Ok(None),
            Value::String(text) => Ok(Some(text).filter(|text| !text.is_empty())),
            _ => Err(fault(key, "a single value")),
        }
    }

    fn switch(&mut self, key: &str) -> Result<Option<bool>, Fault> {
        self.text(key)?.map(|text| boolean(&text).ok_or_else(|| fault(key, "true or false"))).transpose()
    }

    /// A list, or one value with commas.
    fn list(&mut self, key: &str) -> Result<Vec<String>, Fault> {
        let items = match self.take(key) {
            Value::Null => Vec::new(),
            Value::Array(items) => items,
            one => vec![one],
        };
        let texts = items.iter().map(|item| item.as_str().ok_or_else(|| fault(key, "a list of values")));
        let texts = texts.collect::<Result<Vec<_>, _>>()?;
        Ok(texts
            .iter()
            .flat_map(|text| text.split(','))
            .map(str::trim)
            .filter(|it| !it.is_empty())
            .map(String::from)
            .collect())
    }

    /// A map, or a list of `name` and `value`. An item that has something else, such as `valueFrom`, is noted.
    fn pairs(&mut self, key: &str) -> Result<Vec<(String, String)>, Fault> {
        let items = match self.take(key) {
            Value::Null => Vec::new(),
            Value::Array(items) => items,
            Value::Object(map) => map.iter().map(|(name, value)| json!({"name": name, "value": value})).collect(),
            _ => return Err(fault(key, "a map, or a list of `name` and `value`")),
        };
        let mut pairs = Vec::new();
        for item in items {
            let name = item["name"].as_str().ok_or_else(|| fault(key, "a `name` in each item"))?;
            match item["value"].as_str() {
                Some(value) => pairs.push((name.into(), value.into())),
                None => self.notes.push(format!("{key}.{name}: not carried over; it has no plain value")),
            }
        }
        Ok(pairs)
    }

    fn flags(&mut self, key: &str) -> Result<Value, Fault> {
        let mut flags = Map::new();
        for (name, value) in self.pairs(key)? {
            let values = match flags.remove(&name) {
                None => value.into(),
                Some(Value::Array(earlier)) => earlier.into_iter().chain([value.into()]).collect(),
                Some(earlier) => json!([earlier, value]),
            };
            flags.insert(name, values);
        }
        Ok(flags.into())
    }

    fn keys(&mut self, site: &Site) -> Result<Value, Fault> {
        let name = self.text("global.clusterName")?.map_or_else(|| self.text("clusterName"), |name| Ok(Some(name)))?;
        let endpoint = self.text("api.endpoint")?;
        require!(name.is_some() && endpoint.is_some(), [], "a KubeZero config has a clusterName and an api.endpoint");
        let systemd = self.switch("systemd")?;
        let kubelet = json!({
            "protectKernelDefaults": self.switch("protectKernelDefaults")?,
            "resolvConf": (systemd == Some(true)).then_some("/run/systemd/resolve/resolv.conf"),
            "cgroupDriver": (systemd == Some(false)).then_some("cgroupfs"),
        });
        let kubelet = kubelet.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
        Ok(json!({
            "version": 1,
            "clusterName": name,
            "endpoint": endpoint,
            "domain": self.text("domain")?,
            // Fixed in KubeZero.
            "networking": {"podSubnet": "10.244.0.0/16"},
            "criSocket": site.has_crio.then_some("/var/run/crio/crio.sock"),
            "featureGates": self.list("featureGates")?.into_iter().map(|gate| (gate, true)).collect::<Value>(),
            "apiServer": self.api_server()?,
            "etcd": {"imageTag": self.text("etcd.imageTag")?, "extraArgs": self.flags("etcd.extraArgs")?},
            "kubelet": {"config": kubelet.map(|(key, value)| (key, value.clone())).collect::<Value>()},
            "certificates": {"approver": false},
            "backup": self.backup()?,
            "nodes": self.nodes(site)?,
        }))
    }

    fn api_server(&mut self) -> Result<Value, Fault> {
        let mut flags = self.flags("api.extraArgs")?;
        for (key, flag) in [("api.etcdServers", "etcd-servers"), ("api.runtimeConfig", "runtime-config")] {
            if flags.get(flag).is_none() {
                flags[flag] = json!(self.text(key)?);
            }
        }
        let (issuer, audiences) = (self.text("api.serviceAccountIssuer")?, self.list("api.apiAudiences")?);
        let falco = json!({"url": "http://falco-control-plane-k8saudit-webhook:9765/k8s-audit"});
        let mut api = json!({
            "port": self.text("api.listenPort")?.filter(|port| port != "6443"),
            // Its backups have no key for the one, and its kubelets sign their own certificates.
            "encryptSecrets": false,
            "verifyKubelets": false,
            "serviceAccount": {
                "publicDiscovery": issuer.is_some().then_some(true),
                "issuer": issuer,
                "audiences": Some(audiences).filter(|audiences| !audiences.is_empty()),
            },
            "audit": {"webhook": (self.switch("api.falco.enabled")? == Some(true)).then_some(falco)},
            "extraArgs": flags,
        });
        let has_roles = self.slot("api.awsIamAuth").is_some_and(|value| value.is_object());
        if self.switch(if has_roles { "api.awsIamAuth.enabled" } else { "api.awsIamAuth" })? != Some(true) {
            return Ok(api);
        }
        let (admin, worker) = (self.text("api.awsIamAuth.kubeAdminRole")?, self.text("api.awsIamAuth.workerNodeRole")?);
        if let Some(worker) = worker {
            let groups = ["system:bootstrappers", "system:nodes"];
            let role = json!({"arn": worker, "username": "system:node:{{EC2PrivateDNSName}}", "groups": groups});
            api["awsIam"] = json!({"image": IAM_IMAGE, "adminRole": admin, "roles": [role]});
            self.notes.push("api.awsIamAuth: add any other IAMIdentityMapping to apiServer.awsIam.roles".into());
        } else {
            // The mappings are in the cluster, so an authenticator of ours would lock the workers out.
            api["tokenWebhook"] = json!({"url": "https://localhost:21362/authenticate", "caFile": paths::AWS_IAM_CERT});
            self.notes.push(
                "api.awsIamAuth: the cluster's own authenticator stays; a new cluster needs apiServer.awsIam".into(),
            );
            self.notes.extend(admin.map(|_| "api.awsIamAuth.kubeAdminRole: not carried over".into()));
        }
        Ok(api)
    }

    fn nodes(&mut self, site: &Site) -> Result<Value, Fault> {
        let name = self.text("nodeName")?;
        let labels = self.list("nodeLabels")?.into_iter().map(|label| {
            let (key, value) = label.split_once('=').unwrap_or((&label, ""));
            (key.to_owned(), value.to_owned())
        });
        let (labels, member) = (labels.collect::<Value>(), self.text("etcd.nodeName")?);
        let key = site.hostname.clone().or(name.clone()).or(member.clone());
        let Some(key) = key else {
            self.notes
                .extend((labels != json!({})).then(|| "nodeLabels: not carried over; there is no nodeName".into()));
            return Ok(Value::Null);
        };
        Ok(json!({&key: {
            "role": "control-plane",
            "name": name.filter(|name| *name != key),
            "address": self.text("listenAddress")?.filter(|address| address != "0.0.0.0"),
            "providerID": self.text("providerID")?,
            "etcdName": member,
            "etcdHost": member,
            "labels": labels,
        }}))
    }

    fn backup(&mut self) -> Result<Value, Fault> {
        let key = |name: &str| format!("addons.clusterBackup.{name}");
        let Some(mut repository) = self.text(&key("repository"))? else { return Ok(Value::Null) };
        // Join and restore use the repository also where the job is off.
        self.switch(&key("enabled"))?;
        if let Some((front, rest)) = repository.split_once("://")
            && let Some((login, place)) = rest.rsplit_once('@')
            && let Some((user, password)) = login.split_once(':')
        {
            for (variable, value) in [("RESTIC_REST_USERNAME", user), ("RESTIC_REST_PASSWORD", password)] {
                self.variables.insert(variable.into(), (format!("the login in {}", key("repository")), value.into()));
            }
            repository = format!("{front}://{place}");
        }
        if let Some(password) = self.text(&key("password"))? {
            self.variables.insert("RESTIC_PASSWORD".into(), (key("password"), password));
        }
        let mut keep = Value::Null;
        for (name, value) in self.pairs(&key("extraEnv"))? {
            if name == "RESTIC_RETENTION" {
                let days: u32 = value.parse().map_err(|_| fault(&key("extraEnv"), "RESTIC_RETENTION in days"))?;
                keep = json!({"last": Keep::DEFAULT.last, "hourly": Keep::DEFAULT.hourly, "daily": days});
            } else {
                self.variables.insert(name.clone(), (key(&format!("extraEnv.{name}")), value));
            }
        }
        Ok(json!({"repository": repository, "keep": keep}))
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::config::Settings;

    pub const OLD: &str = include_str!("../../examples/kubezero-1.22.yaml");
    pub const NEW: &str = include_str!("../../examples/kubezero-1.35.yaml");

    /// Our config for the host `cp1`, and the notes.
    pub fn imported(text: &str) -> (String, String) {
        let site = Site { hostname: Some("cp1".into()), has_crio: false };
        let Import { config, notes } = import("k.yaml", text.as_bytes(), &site).unwrap();
        (String::from_utf8(config.text().into()).unwrap(), notes.join("\n"))
    }

    #[test]
    fn both_layouts_give_the_hosts_settings() {
        for (text, cluster, address, letter) in
            [(OLD, "larch", "192.0.2.11", 'a'), (NEW, "rowan", "198.51.100.12", 'b')]
        {
            let settings = Settings::for_tests(&imported(text).0, "cp1");
            assert_eq!(settings.cluster_name, format!("{cluster}-prod"));
            assert_eq!(settings.node.name, format!("ctl-{letter}.{cluster}.example.org"));
            assert_eq!(settings.node.address.to_string(), address);
            assert_eq!(settings.etcd_peer_url(), format!("https://etcd-{letter}.{cluster}.example.org:2380"));
            assert_eq!(json!(settings.tuning.api_server.extra_args)["event-ttl"], json!(["2h"]));
            assert_eq!(json!(settings.tuning.etcd.extra_args), json!({"snapshot-count": ["5000"]}));
            assert_eq!(settings.api_server.aws_iam.is_some(), settings.api_server.token_webhook.is_none());
        }
    }

    #[test]
    fn what_is_not_carried_over_is_named_and_no_password_is_printed() {
        let text = OLD.replace("s3:https://", "rest:https://me:hunter2@") + "later: {key: hunter2}\n";
        let (config, notes) = imported(&text);
        for key in ["later.key", "api.oidcEndpoint", "etcd.state", "network.calico.enabled", "clusterBackup.password"] {
            assert!(notes.contains(&format!("{key}: not ")), "{key} in {notes}");
        }
        assert!(!["hunter2", "sample-only"].iter().any(|secret| config.contains(secret) || notes.contains(secret)));

        let backup = read("k.yaml", text.as_bytes(), &Site::default()).unwrap().backup().unwrap();
        assert_eq!(backup.variables["RESTIC_PASSWORD"].0, "sample-only-not-a-secret");
        assert_eq!(backup.keep.unwrap().or(Keep::default()), Keep { daily: 14, ..Keep::DEFAULT });
    }

    #[test]
    fn a_file_as_people_save_it_gives_the_same_config_or_names_its_line() {
        let quoted = format!("\u{feff}{}", OLD.replace(": true", ": \"true\"").replace('\n', "\r\n"));
        assert_eq!(imported(&quoted), imported(OLD));
        for (text, message) in [
            (OLD.replace("systemd: false", "systemd: maybe"), "k.yaml:12: systemd: expected true or false"),
            ("- a".into(), "a KubeZero config has a clusterName"),
        ] {
            let error = read("k.yaml", text.as_bytes(), &Site::default()).unwrap_err().to_string();
            assert!(error.contains(message), "{error}");
        }
    }

    #[test]
    fn a_mangled_file_gives_a_valid_config_or_an_error_that_names_it() {
        for original in [OLD, NEW] {
            crate::fuzz::text(original, |bytes| match import("k.yaml", bytes, &Site::default()) {
                Ok(import) => assert!(Config::parse("agent.yaml", import.config.text()).is_ok()),
                Err(error) => assert!(format!("{error:#}").contains("k.yaml"), "{error:#}"),
            });
        }
    }
}
