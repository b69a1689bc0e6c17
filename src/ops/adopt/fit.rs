//! What to add to a config so that kubeadm makes the file that a host has. Pure.

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use crate::{
    config::{Volume, paths, yaml},
    host::File,
    kubeadm::{
        spelling::{self, Flags},
        static_pod::{API_SERVER, CONTROLLER_MANAGER, ETCD, SCHEDULER},
    },
    node::running::pod_name,
};

pub const SECTIONS: [(&str, &str); 4] =
    [(API_SERVER, "apiServer"), (CONTROLLER_MANAGER, "controllerManager"), (SCHEDULER, "scheduler"), (ETCD, "etcd")];

/// The lists that a strategic patch merges, and by which key.
const MERGED: [(&str, &str); 7] = [
    ("containers", "name"),
    ("initContainers", "name"),
    ("env", "name"),
    ("volumes", "name"),
    ("volumeMounts", "mountPath"),
    ("ports", "containerPort"),
    ("hostAliases", "ip"),
];

/// Flags that follow from other keys of the config, by component.
const OWNED_FLAGS: &[(&str, &[&str])] = &[
    (API_SERVER, &["secure-port", "advertise-address", "service-cluster-ip-range"]),
    (ETCD, &["name", "data-dir", "initial-advertise-peer-urls", "force-new-cluster"]),
    (ETCD, &["initial-cluster", "initial-cluster-state", "initial-cluster-token"]),
    ("kubelet", &["hostname-override", "pod-infra-container-image"]),
];

pub fn is_owned(component: &str, flag: &str) -> bool {
    OWNED_FLAGS.iter().any(|(name, flags)| *name == component && flags.contains(&flag))
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Flags, volumes and settings come first, because they outlast a version. Patches take what is left after those.
#[derive(Clone, Copy, PartialEq)]
pub enum Means {
    Settings,
    Patches,
}

/// Adds to `layer` what turns `made` into `found`.
pub fn add(layer: &mut Value, means: Means, path: &Path, made: &File, found: &File) -> Result<()> {
    let parse = |file: &File| {
        let mut data: Value = yaml::parse_foreign(&file.content)?.pop().context("it is empty")?;
        spelling::normalize(&mut data);
        anyhow::Ok(data)
    };
    let both = || anyhow::Ok((parse(made)?, parse(found).with_context(|| format!("cannot read {}", path.display()))?));
    let pod = SECTIONS.iter().find(|(name, _)| pod_name(path).as_deref() == Some(name));
    let mut put = |section: &str, key: &str, value: Value| {
        if value != json!({}) && value != json!([]) {
            layer[section][key] = value;
        }
    };
    let patches = match (pod, path.to_str(), means) {
        (Some((name, section)), _, Means::Settings) => {
            let (made, found) = both()?;
            if let Some((made, found)) = pod_flags(&made).zip(pod_flags(&found)) {
                put(section, "extraArgs", changed_flags(name, &made, &found));
            }
            put(section, "extraVolumes", new_volumes(&made, &found).into());
            return Ok(());
        }
        (Some((name, _)), _, Means::Patches) => {
            let (as_generated, (made, found)) = (yaml::parse(&made.content)?, both()?);
            pod_patches(name, &as_generated, made, found)
        }
        (_, Some(paths::KUBELET_FLAGS), Means::Settings) => {
            put("kubelet", "extraArgs", changed_flags("kubelet", &kubelet_flags(made), &kubelet_flags(found)));
            return Ok(());
        }
        (_, Some(paths::KUBELET_CONFIG), Means::Settings) => {
            let (made, found) = both()?;
            put("kubelet", "config", set_values(&made, &found).into());
            return Ok(());
        }
        (_, Some(paths::KUBELET_CONFIG), Means::Patches) => {
            let (made, found) = both()?;
            let patch = difference(&made, &found, &[]);
            Vec::from_iter(
                patch.map(|patch| json!({"target": "kubeletconfiguration", "type": "merge", "patch": patch})),
            )
        }
        _ => return Ok(()),
    };
    if !patches.is_empty() {
        layer["patches"] = items(&layer["patches"]).cloned().chain(patches).collect();
    }
    Ok(())
}

pub fn pod_flags(pod: &Value) -> Option<Flags> {
    spelling::command_line(&pod["spec"]["containers"][0]).map(|(_, flags)| flags)
}

pub fn kubelet_flags(file: &File) -> Flags {
    let text = String::from_utf8_lossy(&file.content);
    let line = text.lines().filter_map(|line| line.trim().strip_prefix("KUBELET_KUBEADM_ARGS=")).next_back();
    spelling::flags(line.unwrap_or_default().trim_matches(['"', '\'']).split_whitespace()).unwrap_or_default()
}

pub fn one_or_many(values: &[String]) -> Value {
    if let [one] = values { json!(one) } else { json!(values) }
}

/// A flag that the host lacks gets `[]`, which drops it if it comes from the config or the agent.
pub fn changed_flags(component: &str, made: &Flags, found: &Flags) -> Value {
    let differs = |name: &&String| made.get(*name) != found.get(*name) && !is_owned(component, name);
    let names = made.keys().chain(found.keys()).filter(differs);
    names.map(|name| (name, one_or_many(found.get(name).map_or(&[], Vec::as_slice)))).collect()
}

/// The host paths that `found` mounts and `made` does not, as far as `extraVolumes` can say them.
pub fn new_volumes(made: &Value, found: &Value) -> Vec<Value> {
    let mounts = |pod: &Value| pod["spec"]["containers"][0]["volumeMounts"].clone();
    let (known, mut taken) = (mounts(made), Vec::<Value>::new());
    for mount in items(&mounts(found)) {
        let clashes = |it: &Value| it["name"] == mount["name"] || it["mountPath"] == mount["mountPath"];
        let is_new = !items(&known).chain(&taken).any(clashes);
        let volume = items(&found["spec"]["volumes"]).find(|volume| volume["name"] == mount["name"]);
        let source = volume.map_or(&Value::Null, |volume| &volume["hostPath"]);
        let mut entry = json!({"name": mount["name"], "hostPath": source["path"], "mountPath": mount["mountPath"]});
        json_patch::merge(&mut entry, &json!({"readOnly": mount["readOnly"], "pathType": source["type"]}));
        if is_new && mount.get("subPath").is_none() && serde_json::from_value::<Volume>(entry.clone()).is_ok() {
            taken.push(entry);
        }
    }
    taken
}

/// Never an image, which would stay behind in every upgrade; and a whole command only where it is not just flags.
fn pod_patches(name: &str, as_generated: &Value, mut made: Value, mut found: Value) -> Vec<Value> {
    let flags = pod_flags(&made).zip(pod_flags(&found));
    for pod in [&mut made, &mut found] {
        pod.as_object_mut().map(|pod| pod.remove("status"));
        pod.get_mut("metadata").and_then(Value::as_object_mut).map(|metadata| metadata.remove("creationTimestamp"));
        if let Some(main) = pod.pointer_mut("/spec/containers/0").and_then(Value::as_object_mut) {
            main.retain(|key, _| key != "image" && !(key == "command" && flags.is_some()));
        }
    }
    // kubeadm has no way to leave out one of its own flags. The test makes a later kubeadm, which has another flag in
    // that place, fail before anything changes.
    let is_dropped = |flag: &str| flags.as_ref().is_some_and(|(_, found)| !found.contains_key(flag));
    let words = items(&as_generated["spec"]["containers"][0]["command"]).filter_map(Value::as_str);
    // The agent adds these two after kubeadm has applied the patches.
    let words: Vec<_> = words.filter(|word| !word.starts_with("--initial-cluster-")).collect();
    let mut operations = Vec::new();
    for (index, word) in words.iter().enumerate().rev() {
        let flag = word.strip_prefix("--").and_then(|word| word.split('=').next());
        if flag.is_some_and(|flag| is_dropped(flag) && !is_owned(name, flag)) {
            let path = format!("/spec/containers/0/command/{index}");
            operations
                .extend([json!({"op": "test", "path": path, "value": word}), json!({"op": "remove", "path": path})]);
        }
    }
    let removal = (!operations.is_empty()).then(|| json!({"target": name, "type": "json", "patch": operations}));
    let rest = difference(&made, &found, &MERGED).map(|patch| json!({"target": name, "patch": patch}));
    removal.into_iter().chain(rest).collect()
}

/// A merge patch from one value to the other; a strategic one, given the lists that merge.
fn difference(from: &Value, to: &Value, merged: &[(&str, &str)]) -> Option<Value> {
    let Some((old, new)) = from.as_object().zip(to.as_object()) else { return (from != to).then(|| to.clone()) };
    let mut patch: Map<_, _> =
        old.keys().filter(|key| !new.contains_key(*key)).map(|key| (key.clone(), Value::Null)).collect();
    for (key, value) in new.iter().filter(|(key, value)| from[*key] != **value) {
        let change = match merged.iter().find(|(list, _)| list == key) {
            Some((_, id)) if from[key].is_array() && value.is_array() => {
                Some(list_difference(&from[key], value, id, !key.starts_with("volume"), merged))
            }
            _ => difference(&from[key], value, merged),
        };
        patch.extend(change.map(|change| (key.clone(), change)));
    }
    (!patch.is_empty()).then(|| patch.into())
}

/// The result takes the patch's order, so where that counts the unchanged items are named too.
fn list_difference(from: &Value, to: &Value, id: &str, ordered: bool, merged: &[(&str, &str)]) -> Value {
    let changed = items(to).filter_map(|item| {
        let old = items(from).find(|old| old[id] == item[id]).unwrap_or(&Value::Null);
        let mut change = difference(old, item, merged).or(ordered.then(|| json!({})))?;
        change.as_object_mut()?.insert(id.into(), item[id].clone());
        Some(change)
    });
    let removed = items(from).filter(|old| !items(to).any(|item| item[id] == old[id]));
    changed.chain(removed.map(|old| json!({id: old[id], "$patch": "delete"}))).collect()
}

/// What `to` sets and `from` does not, down through maps. Removals are left out.
pub fn set_values(from: &Value, to: &Value) -> Map<String, Value> {
    let changed = to.as_object().into_iter().flatten().filter(|(key, value)| from[*key] != **value && !value.is_null());
    let narrowed = changed.filter_map(|(key, value)| match from[key].is_object() && value.is_object() {
        true => {
            Some(set_values(&from[key], value)).filter(|inner| !inner.is_empty()).map(|it| (key.clone(), it.into()))
        }
        false => Some((key.clone(), value.clone())),
    });
    narrowed.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layer(means: Means, edit: impl FnOnce(&mut Value)) -> Value {
        let made = json!({"spec": {
            "containers": [{
                "name": "etcd", "image": "etcd:1", "command": ["etcd", "--a=1", "--b=2", "--name=x"],
                "volumeMounts": [{"name": "data", "mountPath": "/data"}],
            }],
            "volumes": [{"name": "data", "hostPath": {"path": "/data"}}],
        }});
        let (mut found, mut layer) = (made.clone(), json!({}));
        edit(&mut found["spec"]);
        let [made, found] = [made, found].map(|pod| File::private(pod.to_string()));
        add(&mut layer, means, paths::manifest(ETCD).as_ref(), &made, &found).unwrap();
        layer
    }

    #[test]
    fn flags_and_host_paths_become_settings() {
        let layer = layer(Means::Settings, |spec| {
            spec["containers"][0]["command"] = json!(["etcd", "--c", "x", "--c=y", "--a=3", "--name=y"]);
            spec["containers"][0]["volumeMounts"] =
                json!([{"name": "wal", "mountPath": "/w", "readOnly": true}, {"name": "tmp", "mountPath": "/t"}]);
            spec["volumes"] = json!([{"name": "wal", "hostPath": {"path": "/wal"}}, {"name": "tmp", "emptyDir": {}}]);
        });
        let volume = json!({"name": "wal", "hostPath": "/wal", "mountPath": "/w", "readOnly": true});
        let args = json!({"a": "3", "b": [], "c": ["x", "y"]});
        assert_eq!(layer, json!({"etcd": {"extraArgs": args, "extraVolumes": [volume]}}));
    }

    #[test]
    fn the_rest_becomes_patches_that_pin_neither_the_image_nor_the_command() {
        assert_eq!(layer(Means::Patches, |spec| spec["containers"][0]["image"] = "etcd:2".into()), json!({}));
        let layer = layer(Means::Patches, |spec| {
            spec["containers"][0]["command"] = json!(["etcd", "--b=2", "--name=x"]);
            spec["containers"].as_array_mut().unwrap().push(json!({"name": "side", "image": "side"}));
            spec["volumes"] = json!([]);
        });
        let path = "/spec/containers/0/command/1";
        let removal = json!([{"op": "test", "path": path, "value": "--a=1"}, {"op": "remove", "path": path}]);
        let rest = json!({"spec": {
            "containers": [{"name": "etcd"}, {"name": "side", "image": "side"}],
            "volumes": [{"name": "data", "$patch": "delete"}],
        }});
        assert_eq!((&layer["patches"][0]["patch"], &layer["patches"][1]["patch"]), (&removal, &rest));
    }
}
