//! A component that runs as a DaemonSet: its flags, and the files that its pods see.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use crate::{
    cluster::Api,
    host::{File, FileSet, Host},
    kubeadm::{
        spelling::{self, Flags},
        static_pod::StaticPod,
    },
    ops::adopt::{describe::name_of, fit, fit::items, observe::SYSTEM, observe::cannot_adopt},
};

/// Where the content of Secrets and ConfigMaps goes that kubeadm has no place for.
const FILES: &str = "/etc/kubernetes/self-hosted";
/// Each host has its own, which kubeadm fills in.
const OWN_ADDRESS: [&str; 2] = ["advertise-address", "bind-address"];

pub struct Hosted {
    pub component: &'static str,
    pub daemon_set: String,
    pub flags: Flags,
    /// Its template.
    pod: Value,
    /// From Secrets and ConfigMaps, by their paths in the container.
    files: FileSet,
}

/// bootkube names it after the component, and kubeadm's self-hosting put a prefix before that.
pub fn daemon_set<'a>(all: &'a [Value], component: &str) -> Option<&'a Value> {
    all.iter().find(|set| name_of(set).trim_start_matches("self-hosted-") == component)
}

/// The files of a volume, by their paths in it.
async fn volume_files(api: &Api, volume: &Value) -> Result<FileSet> {
    let mut files = FileSet::new();
    for source in items(&volume["projected"]["sources"]).chain([volume]) {
        for (kind, resource) in [("secret", "secrets"), ("configMap", "configmaps")] {
            let source = &source[kind];
            let Some(name) = source["secretName"].as_str().or(source["name"].as_str()) else { continue };
            let object: Value = api.get(&format!("{SYSTEM}/{resource}/{name}")).await?.unwrap_or_default();
            for (field, encoded) in [("data", kind == "secret"), ("binaryData", true)] {
                for (key, text) in object[field].as_object().into_iter().flatten() {
                    let text = text.as_str().unwrap_or_default();
                    let file = File::private(if encoded { BASE64_STANDARD.decode(text)? } else { text.into() });
                    let chosen = items(&source["items"]).filter(|item| item["key"] == **key);
                    let whole = source["items"].is_null().then_some(key.as_str());
                    let paths = chosen.filter_map(|item| item["path"].as_str()).chain(whole);
                    files.extend(paths.map(|path| (path.into(), file.clone())));
                }
            }
        }
    }
    Ok(files)
}

fn path_of(value: &Value) -> &Path {
    Path::new(value.as_str().unwrap_or_default())
}

/// Unlike `join`, it adds no slash for an empty rest.
fn below(dir: &Path, rest: &Path) -> PathBuf {
    dir.components().chain(rest.components()).collect()
}

impl Hosted {
    pub async fn read(api: &Api, component: &'static str, set: &Value) -> Result<Self> {
        let (name, pod) = (name_of(set), set["spec"]["template"].clone());
        let cannot = |what: &str| cannot_adopt(format!("the DaemonSet {name} {what}; change that first"));
        let [main] = pod["spec"]["containers"].as_array().map_or(&[][..], Vec::as_slice) else {
            return Err(cannot("has more than one container"));
        };
        let words = items(&main["command"]).chain(items(&main["args"])).filter_map(Value::as_str);
        let flags = spelling::flags(words.skip_while(|word| !word.starts_with("--"))).filter(|it| !it.is_empty());
        let mut flags = flags.ok_or_else(|| cannot("does not list its flags one by one"))?;
        let has_variable = |values: &[String]| values.iter().any(|value| value.contains("$("));
        flags.retain(|name, values| !(OWN_ADDRESS.contains(&name.as_str()) && has_variable(values)));
        if let Some((flag, _)) = flags.iter().find(|(_, values)| has_variable(values)) {
            return Err(cannot(&format!("takes --{flag} from a variable")));
        }
        let mut hosted = Self { component, daemon_set: name.into(), flags, files: FileSet::new(), pod: pod.clone() };
        for mount in items(&main["volumeMounts"]) {
            for (path, file) in volume_files(api, hosted.volume(mount)).await? {
                if let Ok(rest) = path.strip_prefix(path_of(&mount["subPath"])) {
                    hosted.files.insert(below(path_of(&mount["mountPath"]), rest), file);
                }
            }
        }
        Ok(hosted)
    }

    fn main(&self) -> &Value {
        &self.pod["spec"]["containers"][0]
    }

    pub fn image(&self) -> &str {
        self.main()["image"].as_str().unwrap_or_default()
    }

    fn volume(&self, mount: &Value) -> &Value {
        items(&self.pod["spec"]["volumes"]).find(|volume| volume["name"] == mount["name"]).unwrap_or(&Value::Null)
    }

    /// The innermost mount that holds a path.
    fn mount_of(&self, path: &str) -> Option<&Value> {
        let mounts = items(&self.main()["volumeMounts"]);
        let holding = mounts.filter(|mount| Path::new(path).starts_with(path_of(&mount["mountPath"])));
        holding.max_by_key(|mount| path_of(&mount["mountPath"]))
    }

    /// The files that a flag names, one after the other.
    pub fn file(&self, host: &Host, flag: &str) -> Result<Option<File>> {
        let Some(paths) = self.flags.get(flag) else { return Ok(None) };
        let mut contents = Vec::new();
        for path in paths {
            let on_host = self.mount_of(path).and_then(|mount| {
                let rest = Path::new(path).strip_prefix(path_of(&mount["mountPath"])).ok()?;
                let source = Path::new(self.volume(mount)["hostPath"]["path"].as_str()?);
                Some(below(&below(source, path_of(&mount["subPath"])), rest))
            });
            let file = on_host.map_or(Ok(self.files.get(Path::new(path)).cloned()), |path| host.read(path))?;
            contents.push(file.with_context(|| format!("no volume of {} has {path}", self.daemon_set))?.content);
        }
        Ok(Some(File::private(contents.join(&b'\n'))))
    }

    /// Enough of a manifest to describe the cluster by.
    pub fn as_static_pod(&self) -> StaticPod {
        let words =
            self.flags.iter().flat_map(|(name, values)| values.iter().map(move |value| format!("--{name}={value}")));
        let container = json!({"name": self.component, "image": self.image(), "command": Vec::from_iter(words)});
        StaticPod(json!({"spec": {"containers": [container]}}))
    }

    /// Flags in which it differs from kubeadm's pod, but not those for the keys and kubeconfigs that kubeadm lays out.
    fn own_flags(&self, made: &Flags) -> Flags {
        let is_kubeadms = |name: &String| {
            name == "requestheader-allowed-names"
                || made.get(name).is_some_and(|values| values.iter().all(|value| value.starts_with("/etc/kubernetes/")))
                    && (name.ends_with("kubeconfig")
                        || made[name].iter().all(|it| it.starts_with("/etc/kubernetes/pki/")))
        };
        self.flags
            .iter()
            .filter(|(name, _)| !is_kubeadms(name))
            .map(|(name, values)| (name.clone(), values.clone()))
            .collect()
    }

    /// Its section of the config, given the pod that kubeadm makes so far, and the files that this needs on the host.
    pub fn section(&self, made: &StaticPod) -> Result<(Value, FileSet)> {
        let made_flags = fit::pod_flags(&made.0).unwrap_or_default();
        let own = self.own_flags(&made_flags);
        let (mut mounts, mut volumes, mut files) = (Vec::new(), Vec::new(), FileSet::new());
        for mount in items(&self.main()["volumeMounts"]) {
            let is_named = own
                .values()
                .flatten()
                .flat_map(|it| it.split([',', ':']))
                .any(|path| self.mount_of(path) == Some(mount));
            let (volume, at) = (self.volume(mount), path_of(&mount["mountPath"]));
            let name = format!("self-hosted-{}", mounts.len());
            let source = match volume["hostPath"]["path"].as_str() {
                Some(path) => below(Path::new(path), path_of(&mount["subPath"])),
                None if is_named => Path::new(FILES).join(self.component).join(mounts.len().to_string()),
                None => continue,
            };
            let inside = self.files.iter().filter_map(|(path, file)| Some((path.strip_prefix(at).ok()?, file)));
            files.extend(
                inside
                    .filter(|_| volume["hostPath"].is_null())
                    .map(|(rest, file)| (below(&source, rest), file.clone())),
            );
            let shadowed =
                items(&made.0["spec"]["containers"][0]["volumeMounts"]).find(|it| path_of(&it["mountPath"]) == at);
            if is_named && volume["hostPath"].is_null() && shadowed.is_some_and(|it| it["name"] != name) {
                return Err(cannot_adopt(format!(
                    "{} has a volume at {}, which kubeadm needs; move it",
                    self.daemon_set,
                    at.display()
                )));
            }
            mounts.push(json!({"name": name, "mountPath": at, "readOnly": mount["readOnly"]}));
            volumes.push(json!({"name": name, "hostPath": {"path": source, "type": volume["hostPath"]["type"]}}));
        }
        let found = json!({"spec": {"containers": [{"volumeMounts": mounts}], "volumes": volumes}});
        let known: Flags = made_flags.into_iter().filter(|(name, _)| own.contains_key(name)).collect();
        let mut section = json!({
            "extraArgs": fit::changed_flags(self.component, &known, &own),
            "extraVolumes": fit::new_volumes(&made.0, &found),
        });
        if let Some(keys) = section.as_object_mut() {
            keys.retain(|_, value| *value != json!({}) && *value != json!([]));
        }
        Ok((section, files))
    }

    /// What the static pod has or lacks that nobody asked for, by name.
    pub fn departures(&self, made: &StaticPod) -> Vec<String> {
        let gained =
            fit::pod_flags(&made.0).unwrap_or_default().into_keys().filter(|name| !self.flags.contains_key(name));
        let variables = items(&self.main()["env"]).filter(|variable| variable["valueFrom"]["fieldRef"].is_null());
        let lost = variables
            .map(|variable| &variable["name"])
            .chain(items(&self.pod["spec"]["initContainers"]).map(|it| &it["name"]));
        let gained = gained.filter(|name| !OWN_ADDRESS.contains(&name.as_str()) || name == "bind-address");
        gained.map(|name| format!("with --{name}")).chain(lost.map(|name| format!("without {name}"))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kubeadm_lays_out_the_keys_and_other_files_keep_their_place_in_the_container() {
        let hosted = Hosted {
            component: "kube-apiserver",
            daemon_set: "kube-apiserver".into(),
            flags: spelling::flags(["--tls-cert-file=/keys/a.crt", "--policy=/conf/p", "--v=2", "--same=1"]).unwrap(),
            pod: json!({"spec": {
                "containers": [{"volumeMounts": [{"name": "keys", "mountPath": "/keys"}, {"name": "conf", "mountPath": "/conf"}]}],
                "volumes": [{"name": "keys", "secret": {}}, {"name": "conf", "configMap": {}}],
            }}),
            files: ["/keys/a.crt", "/conf/p"].map(|path| (path.into(), File::private(path))).into(),
        };
        let command = ["kube-apiserver", "--tls-cert-file=/etc/kubernetes/pki/apiserver.crt", "--same=1", "--more=1"];
        let made = StaticPod(json!({"spec": {"containers": [{"command": command}]}}));
        let (section, files) = hosted.section(&made).unwrap();
        let source = format!("{FILES}/kube-apiserver/0");
        let volume = json!({"name": "self-hosted-0", "hostPath": source, "mountPath": "/conf"});
        assert_eq!(section, json!({"extraArgs": {"policy": "/conf/p", "v": "2"}, "extraVolumes": [volume]}));
        assert_eq!(Vec::from_iter(files.keys()), [&Path::new(&source).join("p")]);
        assert_eq!(hosted.departures(&made), ["with --more"]);
    }
}
