//! The ways to write one and the same pod or command line.

use std::collections::BTreeMap;

use serde_json::{Value, json};

/// Each flag's values, in their order.
pub type Flags = BTreeMap<String, Vec<String>>;

/// `None` unless all words are long flags and their values. Kubernetes' programs take no other arguments, so a word
/// after a bare flag is its value.
pub fn flags<'a>(words: impl IntoIterator<Item = &'a str>) -> Option<Flags> {
    let (mut flags, mut words) = (Flags::new(), words.into_iter().peekable());
    while let Some(word) = words.next() {
        let word = word.strip_prefix("--").filter(|rest| !rest.is_empty())?;
        let spaced = || (word, words.next_if(|next| !next.starts_with('-')).unwrap_or("true"));
        let (name, value) = word.split_once('=').unwrap_or_else(spaced);
        flags.entry(name.into()).or_default().push(value.into());
    }
    Some(flags)
}

/// The program and the flags of a container, unless a shell or a wrapper is in the way.
pub fn command_line(container: &Value) -> Option<(&str, Flags)> {
    let words = ["command", "args"].into_iter().flat_map(|key| container[key].as_array().into_iter().flatten());
    let words: Vec<_> = words.map(Value::as_str).collect::<Option<_>>()?;
    Some((container["command"][0].as_str()?, flags(words.into_iter().skip(1))?))
}

/// Sorts what has no order and leaves out what is the default, so that a manifest which was edited by hand equals the
/// one that kubeadm makes from the same flags and volumes.
pub fn normalize(pod: &mut Value) {
    let Some(spec) = pod.get_mut("spec").filter(|spec| spec.is_object()) else { return };
    for volume in sorted(spec, "volumes", "name") {
        if let Some(host_path) = volume.get_mut("hostPath").and_then(Value::as_object_mut) {
            host_path.retain(|_, value| value != "");
        }
    }
    let Some(main) = spec.pointer_mut("/containers/0") else { return };
    for mount in sorted(main, "volumeMounts", "mountPath").iter_mut().filter_map(Value::as_object_mut) {
        mount.retain(|_, value| value != false);
    }
    number_probe_port(main);
    if let Some((program, flags)) = command_line(main) {
        let words = flags.iter().flat_map(|(name, values)| values.iter().map(move |value| format!("--{name}={value}")));
        main["command"] = [program.to_owned()].into_iter().chain(words).collect();
        main.as_object_mut().map(|container| container.remove("args"));
    }
}

/// From 1.34 on, kubeadm gives the port of the probes a name.
fn number_probe_port(container: &mut Value) {
    let Some([port]) = container["ports"].as_array().map(Vec::as_slice) else { return };
    let number = port["containerPort"].clone();
    if *port != json!({"name": "probe-port", "containerPort": number, "protocol": "TCP"}) {
        return;
    }
    container.as_object_mut().map(|container| container.remove("ports"));
    for probe in ["livenessProbe", "readinessProbe", "startupProbe"] {
        if let Some(port) = container.pointer_mut(&format!("/{probe}/httpGet/port")).filter(|it| *it == "probe-port") {
            *port = number.clone();
        }
    }
}

fn sorted<'a>(object: &'a mut Value, list: &str, key: &str) -> &'a mut [Value] {
    let items = object.get_mut(list).and_then(Value::as_array_mut).map(Vec::as_mut_slice).unwrap_or_default();
    items.sort_by_key(|item| item[key].as_str().map(String::from));
    items
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_means_the_same_becomes_equal() {
        let pod = |line: &str| {
            let mut pod = json!({"spec": {"containers": [{"command": Vec::from_iter(line.split(' '))}]}});
            normalize(&mut pod);
            pod
        };
        for (one, other, same) in [
            ("etcd --b=1 --a=x=y", "etcd --a x=y --b=1", true),
            ("etcd --a --b=1", "etcd --b=1 --a=true", true),
            ("etcd --a=1 --a=2", "etcd --a=2 --a=1", false),
            ("etcd --a=", "etcd --a", false),
            ("wrap --a=1 etcd --b=2", "wrap --b=2 etcd --a=1", false),
            ("wrap --a=1 -- --b=2", "wrap --b=2 -- --a=1", false),
        ] {
            assert_eq!(pod(one) == pod(other), same, "{one} | {other}");
        }
    }

    #[test]
    fn a_name_for_the_port_of_a_probe_is_no_difference() {
        let pod = |container: Value| {
            let mut pod = json!({"spec": {"containers": [container]}});
            normalize(&mut pod);
            pod
        };
        let named = |number: u16| {
            let ports = json!([{"name": "probe-port", "containerPort": number, "protocol": "TCP"}]);
            pod(json!({"ports": ports, "livenessProbe": {"httpGet": {"port": "probe-port"}}}))
        };
        let numbered = pod(json!({"livenessProbe": {"httpGet": {"port": 2381}}}));
        assert!(named(2381) == numbered && named(2382) != numbered);
    }

    #[test]
    fn normalizing_any_command_line_keeps_its_meaning() {
        crate::fuzz::text("etcd --b=1 --a x=y --c --b=2", |bytes| {
            let line = String::from_utf8_lossy(bytes);
            let before = json!({"spec": {"containers": [{"command": Vec::from_iter(line.split(' '))}]}});
            let mut after = before.clone();
            normalize(&mut after);
            assert_eq!(command_line(&after["spec"]["containers"][0]), command_line(&before["spec"]["containers"][0]));
        });
    }
}
