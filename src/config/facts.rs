//! `${name}` in the values of add-ons. It is replaced in parsed values, so a fact never becomes YAML syntax.

use serde_json::Value;

use super::error::{Fault, suggest};

#[derive(Clone, Copy)]
pub enum Fact {
    ClusterName,
    KubernetesVersion,
    ApiHost,
    ApiPort,
    PodSubnet,
    ServiceSubnet,
    DnsDomain,
    Nodes,
    Replicas,
}

const NAMES: [(&str, Fact); 9] = [
    ("clusterName", Fact::ClusterName),
    ("kubernetesVersion", Fact::KubernetesVersion),
    ("apiHost", Fact::ApiHost),
    ("apiPort", Fact::ApiPort),
    ("podSubnet", Fact::PodSubnet),
    ("serviceSubnet", Fact::ServiceSubnet),
    ("dnsDomain", Fact::DnsDomain),
    ("nodes", Fact::Nodes),
    ("replicas", Fact::Replicas),
];
const ESCAPE: &str = "To keep `${` as it is, write `$${`";

type Lookup<'a> = &'a dyn Fn(Fact) -> Result<Value, String>;

pub fn fill(template: &Value, lookup: Lookup) -> anyhow::Result<Value> {
    Ok(fill_at(template, lookup)?)
}

pub(super) fn fill_at(template: &Value, lookup: Lookup) -> Result<Value, Fault> {
    let inner = |key: &str, value| fill_at(value, lookup).map_err(|fault| fault.under(&[key]));
    match template {
        Value::String(text) => fill_text(text, lookup).map_err(|why| Fault::at(&[], why)),
        Value::Array(items) => items.iter().enumerate().map(|(at, item)| inner(&format!("[{at}]"), item)).collect(),
        Value::Object(map) => map.iter().map(|(key, value)| Ok((key.clone(), inner(key, value)?))).collect(),
        other => Ok(other.clone()),
    }
}

fn fill_text(text: &str, lookup: Lookup) -> Result<Value, String> {
    let (mut filled, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once("${") {
        filled.push_str(before);
        if before.ends_with('$') {
            filled.push('{');
            rest = after;
            continue;
        }
        let (reference, after) = after.split_once('}').ok_or(format!("`${{` is not closed. {ESCAPE}"))?;
        let name = reference.strip_suffix(":text").unwrap_or(reference);
        // The text may be part of a password, so the message does not repeat it.
        let unknown = || format!("unknown fact; {} {ESCAPE}", sentence(suggest(name, &NAMES.map(|(name, _)| name))));
        let (_, fact) = NAMES.iter().find(|(known, _)| *known == name).ok_or_else(unknown)?;
        match lookup(*fact)? {
            value if text == format!("${{{name}}}") => return Ok(value),
            Value::String(value) => filled.push_str(&value),
            value => filled.push_str(&value.to_string()),
        }
        rest = after;
    }
    Ok(Value::String(filled + rest))
}

fn sentence(text: String) -> String {
    if text.ends_with('?') { text } else { text + "." }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};
    use serde_json::json;

    use super::*;

    fn filled(text: &str) -> Result<Value, String> {
        fill_text(text, &|fact| Ok(if matches!(fact, Fact::ApiPort) { json!(6443) } else { json!("a: ${nodes}") }))
    }

    #[test]
    fn a_fact_alone_keeps_its_type_and_none_is_read_twice() {
        for (text, wanted) in [
            ("${apiPort}", json!(6443)),
            ("${apiPort:text}", json!("6443")),
            ("${apiPort}${apiPort}", json!("64436443")),
            ("é${apiHost}:${apiPort}/", json!("éa: ${nodes}:6443/")),
            ("$${apiPort} $1 $$ {}", json!("${apiPort} $1 $$ {}")),
        ] {
            assert_eq!(filled(text), Ok(wanted));
        }
        for text in ["${", "${}", "${HOME}", "${apiPort:json}"] {
            assert!(filled(text).unwrap_err().ends_with(ESCAPE), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn any_text_can_be_escaped(text in "([$}{é]|nodes){0,12}") {
            prop_assert_eq!(filled(&text.replace("${", "$${")), Ok(json!(text)));
        }
    }
}
