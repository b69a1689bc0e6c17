//! Objects as text, without the values of Secrets.

use anyhow::Result;
use serde_json::Value;

use crate::config::yaml;

/// It is not base64, so kubectl refuses a Secret that has it.
const HIDDEN: &str = "(hidden)";
const CHANGED: &str = "(hidden, changed)";

/// The annotations that only ever hold a name. Any other may be a packed copy of the Secret.
const SHOWN: [&str; 8] = [
    "kubernetes.io/service-account.name",
    "kubernetes.io/service-account.uid",
    "meta.helm.sh/release-name",
    "meta.helm.sh/release-namespace",
    "cert-manager.io/certificate-name",
    "cert-manager.io/issuer-group",
    "cert-manager.io/issuer-kind",
    "cert-manager.io/issuer-name",
];

/// Marks the values that differ from those in `earlier`.
pub fn hide(object: &mut Value, earlier: Option<&Value>) {
    if object["kind"] != "Secret" || object["apiVersion"] != "v1" {
        return;
    }
    for pointer in ["/data", "/metadata/annotations"] {
        let entries = object.pointer_mut(pointer).and_then(Value::as_object_mut).into_iter().flatten();
        for (key, value) in entries.filter(|(key, _)| pointer == "/data" || !SHOWN.contains(&key.as_str())) {
            let before = earlier.and_then(|earlier| earlier.pointer(pointer)?.get(key));
            *value = if before.is_some_and(|before| before != value) { CHANGED } else { HIDDEN }.into();
        }
    }
}

/// A unified diff of YAML. `labels` name both sides.
pub fn diff(sides: [Option<Value>; 2], labels: [&str; 2], shows_secrets: bool) -> Result<String> {
    let [mut before, mut after] = sides;
    if !shows_secrets {
        after.iter_mut().for_each(|after| hide(after, before.as_ref()));
        before.iter_mut().for_each(|before| hide(before, None));
    }
    let text = |side: Option<Value>| side.map_or(Ok(String::new()), |object| yaml::to_string(&object));
    let (before, after) = (text(before)?, text(after)?);
    Ok(similar::TextDiff::from_lines(&before, &after).unified_diff().header(labels[0], labels[1]).to_string())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_diff_says_which_value_of_a_secret_has_changed_and_shows_none() {
        let secret = |password: &str| {
            let annotations = json!({"packed": format!("H4sI{password}"), "meta.helm.sh/release-name": "shop"});
            let data = json!({"password": password, "user": "c2FtZQ=="});
            Some(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"annotations": annotations}, "data": data}))
        };
        let text = diff([secret("b2xk"), secret("bmV3")], ["a", "b"], false).unwrap();
        assert!(text.lines().any(|line| line.starts_with("+  password:") && line.contains(CHANGED)), "{text}");
        assert!(
            text.contains("release-name: shop") && ["b2xk", "bmV3", "c2FtZQ"].iter().all(|it| !text.contains(it)),
            "{text}"
        );
        assert!(diff([None, secret("bmV3")], ["a", "b"], true).unwrap().contains("+  password: bmV3"));
        assert_eq!(diff([secret("b2xk"), secret("b2xk")], ["a", "b"], false).unwrap(), "");
    }
}
