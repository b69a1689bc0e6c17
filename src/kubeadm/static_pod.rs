//! A static pod's manifest, kept untyped so that fields unknown to us survive an edit.

use anyhow::{Context, Result};
use serde_json::Value;

use crate::{
    config::{Endpoint, Version, paths, yaml},
    host::{File, FileSet, Host},
};

pub const ETCD: &str = "etcd";
pub const API_SERVER: &str = "kube-apiserver";
pub const CONTROLLER_MANAGER: &str = "kube-controller-manager";
pub const SCHEDULER: &str = "kube-scheduler";
/// In the order in which they stop: each before what it depends on.
pub const CORE: [&str; 4] = [SCHEDULER, CONTROLLER_MANAGER, API_SERVER, ETCD];

/// An annotation. The flag `emulated-version` has no patch release.
const RUNS_AS: &str = "controlplane-agent/runs-as";

#[derive(Clone, Debug, PartialEq)]
pub struct StaticPod(pub Value);

impl StaticPod {
    pub fn parse(file: &File) -> Result<Self> {
        yaml::parse(&file.content).map(Self)
    }

    pub fn on_host(host: &Host, name: &str) -> Result<Option<Self>> {
        let path = paths::manifest(name);
        host.read(&path)?
            .map(|file| Self::parse(&file).with_context(|| format!("{path} is not valid YAML")))
            .transpose()
    }

    pub fn among(files: &FileSet, name: &str) -> Result<Self> {
        let path = paths::manifest(name);
        Self::parse(files.get(std::path::Path::new(&path)).with_context(|| format!("there is no {path}"))?)
    }

    pub fn to_file(&self) -> Result<File> {
        yaml::to_string(&self.0).map(File::private)
    }

    pub fn name(&self) -> &str {
        self.0["metadata"]["name"].as_str().unwrap_or_default()
    }

    fn containers(&self) -> impl Iterator<Item = &Value> {
        ["containers", "initContainers"]
            .into_iter()
            .flat_map(|key| self.0["spec"][key].as_array().into_iter().flatten())
    }

    fn main(&self) -> &Value {
        &self.0["spec"]["containers"][0]
    }

    pub fn images(&self) -> impl Iterator<Item = &str> {
        self.containers().filter_map(|container| container["image"].as_str())
    }

    pub fn version(&self) -> Option<Version> {
        Version::of_image(self.images().next()?)
    }

    /// The release of Kubernetes that the cluster is at. During a trial the program is newer.
    pub fn runs_as(&self) -> Option<Version> {
        let emulated = self.0["metadata"]["annotations"][RUNS_AS].as_str();
        emulated.and_then(|version| version.parse().ok()).or_else(|| self.version())
    }

    /// Takes the image with that tag, and makes it emulate the present version.
    pub fn begin_trial(&mut self, tag: &str) -> Result<()> {
        let image = self.images().next().filter(|image| !image.contains('@'));
        let name = image.and_then(|image| Some(image.rsplit_once(':')?.0.to_owned()));
        let (name, version) =
            name.zip(self.version()).context("a patch sets its image by a digest or without a version")?;
        anyhow::ensure!(self.flag("emulated-version").is_none(), "the config gives it --emulated-version");
        self.set_image(&format!("{name}:{tag}"));
        self.set_flag("emulated-version", Some(&format!("{}.{}", version.major, version.minor)));
        self.0["metadata"]["annotations"][RUNS_AS] = version.to_string().into();
        Ok(())
    }

    /// The program's arguments.
    pub fn arguments(&self) -> Vec<String> {
        self.words().skip(1).map(String::from).collect()
    }

    fn words(&self) -> impl Iterator<Item = &str> {
        let lists = ["command", "args"].into_iter().filter_map(|key| self.main()[key].as_array());
        lists.flatten().filter_map(Value::as_str)
    }

    pub fn set_image(&mut self, image: &str) {
        if let Some(slot) = self.0.pointer_mut("/spec/containers/0/image") {
            *slot = image.into();
        }
    }

    /// The value of `--name=value` or `--name value`; the last one counts, as it does for the program.
    pub fn flag(&self, name: &str) -> Option<&str> {
        let words = Vec::from_iter(self.words());
        words.iter().enumerate().rev().find_map(|(index, word)| match word.strip_prefix("--")?.strip_prefix(name)? {
            "" => words.get(index + 1).copied().filter(|next| !next.starts_with('-')),
            rest => rest.strip_prefix('='),
        })
    }

    /// What an API server's keys begin with in etcd, without a slash at its end.
    pub fn etcd_prefix(&self) -> String {
        format!("/{}", self.flag("etcd-prefix").unwrap_or("registry").trim_matches('/')).trim_end_matches('/').into()
    }

    /// Sets or removes a flag, keeping kubeadm's alphabetical order.
    pub fn set_flag(&mut self, name: &str, value: Option<&str>) {
        let Some(command) = self.0.pointer_mut("/spec/containers/0/command").and_then(Value::as_array_mut) else {
            return;
        };
        let flag_name = |word: &Value| Some(word.as_str()?.strip_prefix("--")?.split('=').next()?.to_owned());
        command.retain(|word| flag_name(word).as_deref() != Some(name));
        if let Some(value) = value {
            let place = command.iter().position(|word| flag_name(word).is_some_and(|other| other.as_str() > name));
            command.insert(place.unwrap_or(command.len()), format!("--{name}={value}").into());
        }
    }

    /// The origin and path of the pod's own HTTP probe.
    pub fn probe(&self) -> Option<(String, String)> {
        let probes = ["readinessProbe", "startupProbe", "livenessProbe"];
        let get = probes.iter().map(|probe| &self.main()[probe]["httpGet"]).find(|get| get.is_object())?;
        let named =
            || self.main()["ports"].as_array()?.iter().find(|p| p["name"] == get["port"])?["containerPort"].as_u64();
        let port = u16::try_from(get["port"].as_u64().or_else(named)?).ok()?;
        let scheme = get["scheme"].as_str().unwrap_or("http").to_lowercase();
        let server = Endpoint::new(get["host"].as_str().unwrap_or("127.0.0.1"), port);
        (self.0["spec"]["hostNetwork"] == true)
            .then(|| (format!("{scheme}://{server}"), get["path"].as_str().unwrap_or("/").into()))
    }

    /// The user that its main container runs as and all its groups, unless that is root.
    pub fn user(&self) -> Option<(u32, Vec<u32>)> {
        let (pod, number) = (&self.0["spec"]["securityContext"], |value: &Value| u32::try_from(value.as_u64()?).ok());
        let id = |key| number(&self.main()["securityContext"][key]).or(number(&pod[key]));
        let more = pod["supplementalGroups"].as_array().into_iter().flatten().filter_map(number);
        let groups = more.chain([id("runAsGroup").unwrap_or(0)]).collect();
        id("runAsUser").filter(|user| *user != 0).map(|user| (user, groups))
    }

    /// Whether it could hold a virtual IP, as kube-vip and keepalived do.
    pub fn manages_addresses(&self) -> bool {
        let mut added =
            self.containers().filter_map(|c| c["securityContext"]["capabilities"]["add"].as_array()).flatten();
        self.0["spec"]["hostNetwork"] == true && added.any(|capability| capability == "NET_ADMIN")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn flags_are_edited_in_order_and_a_named_probe_port_is_found() {
        let mut pod = StaticPod(json!({"spec": {"hostNetwork": true, "containers": [{
            "command": ["etcd", "--initial-cluster=a", "--name=a"],
            "ports": [{"name": "probe-port", "containerPort": 2381}],
            "readinessProbe": {"httpGet": {"host": "::1", "path": "/readyz", "port": "probe-port", "scheme": "HTTP"}},
        }]}}));
        pod.set_flag("initial-cluster-state", Some("existing"));
        pod.set_flag("initial-cluster", Some("a=x,b=y"));
        let expected = json!(["etcd", "--initial-cluster=a=x,b=y", "--initial-cluster-state=existing", "--name=a"]);
        assert_eq!(pod.main()["command"], expected);
        assert_eq!(pod.flag("initial-cluster"), Some("a=x,b=y"));
        assert_eq!(pod.probe(), Some(("http://[::1]:2381".into(), "/readyz".into())));
    }
}
