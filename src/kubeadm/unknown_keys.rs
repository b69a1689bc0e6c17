//! Keys under `kubelet.config` and `kubeProxy.config` that kubeadm does not know. It only warns, and leaves them out.

use std::sync::LazyLock;

use regex::Regex;

use crate::config::{Object, nearest};

/// Only for suggestions: kubeadm decides what is unknown. A line for each kind, with the names of its keys at any depth.
const KEYS: &str = include_str!("config-keys.txt");

/// A warning for each key that kubeadm has complained of on stderr.
pub fn warnings(stderr: &str) -> Vec<String> {
    static FIELD: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#"unknown field \\?"([^"\\]+)"#).expect("a valid pattern"));
    let mut warnings = Vec::new();
    for (kind, section) in [("KubeletConfiguration", "kubelet"), ("KubeProxyConfiguration", "kubeProxy")] {
        let known =
            Vec::from_iter(KEYS.lines().filter_map(|line| line.strip_prefix(kind)).flat_map(str::split_whitespace));
        for field in stderr.lines().filter(|line| line.contains(kind)).flat_map(|line| FIELD.captures_iter(line)) {
            let (path, key) = (&field[1], field[1].rsplit('.').next().unwrap_or_default());
            let remedy = match nearest(key, &known) {
                Some(same) if same == key => "check its place, and whether this Kubernetes has it".into(),
                Some(other) => format!("did you mean `{other}`?"),
                None => "correct it or remove it".into(),
            };
            warnings.push(format!("{section}.config.{path} is unknown to kubeadm and has no effect; {remedy}"));
        }
    }
    warnings
}

/// The same without kubeadm, for `config check`. Only the top level is judged: deeper keys may be the operator's own.
pub fn suspected(kubelet_config: &Object) -> Vec<String> {
    let known = KEYS.lines().filter_map(|line| line.strip_prefix("KubeletConfiguration"));
    let known = Vec::from_iter(known.flat_map(str::split_whitespace).chain(["apiVersion", "kind"]));
    let warning = |key: &String| {
        let remedy = nearest(key, &known).map_or("check its spelling".into(), |it| format!("did you mean `{it}`?"));
        format!("kubelet.config.{key} is not a known setting of the kubelet; {remedy}")
    };
    kubelet_config.keys().filter(|key| !known.contains(&key.as_str())).map(warning).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_unknown_key_is_named_with_the_nearest_known_one() {
        let stderr = r#"W strict.go:55] Kind:"KubeletConfiguration"}: unknown field "maxPod", unknown field "zzz"
            W strict.go:55] Kind:"KubeProxyConfiguration"}: strict decoding error: unknown field "conntrack.maxpercore""#;
        let remedies = Vec::from_iter(
            warnings(stderr).into_iter().map(|it| it.replace(" is unknown to kubeadm and has no effect", "")),
        );
        assert_eq!(
            remedies,
            [
                "kubelet.config.maxPod; did you mean `maxPods`?",
                "kubelet.config.zzz; correct it or remove it",
                "kubeProxy.config.conntrack.maxpercore; did you mean `maxPerCore`?",
            ]
        );
    }
}
