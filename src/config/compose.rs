//! Configs that the agent writes itself: a new one from data, or an operator's with more in it.

use std::collections::BTreeSet;

use anyhow::Result;
use serde_json::{Map, Value, json};

use super::{
    Config,
    layers::ADDING,
    tree::{Kind, Tree},
    yaml,
};

/// What a reader looks for first. Other keys follow in alphabetical order, and then the layers.
const FIRST: [&str; 6] = ["version", "clusterName", "kubernetesVersion", "endpoint", "domain", "networking"];
const LAST: [&str; 2] = ["roles", "nodes"];

impl Config {
    /// Keys with null or an empty map are left out. The result is checked as any file is.
    pub fn compose(name: &str, mut keys: Value) -> Result<Self> {
        prune(&mut keys);
        let mut keys: Vec<_> = keys.as_object().into_iter().flatten().collect();
        keys.sort_by_key(|(key, _)| {
            let among = |list: &[&str]| list.iter().position(|listed| listed == key);
            (among(&LAST), among(&FIRST).unwrap_or(FIRST.len()))
        });
        let sections = keys.iter().map(|(key, value)| yaml::to_string(&json!({*key: value})));
        Ok(Self::parse(name, sections.collect::<Result<String>>()?.as_bytes())?)
    }

    /// With `cluster` laid over the top level, and `layer` over the entry of a Node. Values stay as they were typed;
    /// comments are lost, and aliases are written out.
    pub fn extended(&self, cluster: &Value, node: &str, layer: &Value) -> Result<Self> {
        let key = self.entry_key(node).unwrap_or(node);
        let entry = self.tree.get("nodes").and_then(|nodes| nodes.get(key)).cloned().unwrap_or_default();
        let under = |key: &str, tree| Tree { line: 0, kind: Kind::Map([(key.into(), tree)].into()) };
        let nodes = under("nodes", under(key, entry.overlaid(&tree_of(layer)?, ADDING)));
        let mut text = String::new();
        write(&self.tree.overlaid(&tree_of(cluster)?, ADDING).overlaid(&nodes, &[]), "", &mut text);
        Ok(Self::parse(&self.name, text.trim_start().as_bytes())?)
    }

    /// With these keys laid over the top level.
    pub fn overlaid(&self, keys: &Value) -> Result<Self> {
        self.rewritten(&self.tree.overlaid(&tree_of(keys)?, &[]))
    }

    /// With `other`'s values for these top-level keys.
    pub fn with_keys_of(&self, other: &Self, keys: &[&str]) -> Result<Self> {
        let (_, kept) = self.tree.split(keys)?;
        self.rewritten(&kept.overlaid(&other.tree.split(keys)?.0, &[]))
    }

    /// With the entries of `nodes` that only `other` has.
    pub fn with_new_nodes_of(&self, other: &Self) -> Result<Self> {
        let own = Vec::from_iter(self.layers.nodes.iter().map(|entry| entry.key.as_str()));
        let (_, new) = other.tree.get("nodes").cloned().unwrap_or_default().split(&own)?;
        if new.entries()?.is_empty() {
            return Ok(self.clone());
        }
        self.rewritten(&self.tree.overlaid(&Tree { line: 0, kind: Kind::Map([("nodes".into(), new)].into()) }, &[]))
    }

    /// The text stays as it was typed, with its comments, unless a value differs.
    fn rewritten(&self, tree: &Tree) -> Result<Self> {
        let sections = |tree: &Tree| -> Result<BTreeSet<String>> {
            Ok(tree.entries()?.iter().map(|(key, value)| format!("{key}:{}", written(value))).collect())
        };
        if sections(tree)? == sections(&self.tree)? {
            return Ok(self.clone());
        }
        Ok(Self { kubezero: self.kubezero.clone(), ..Self::parse(&self.name, written(tree).trim_start().as_bytes())? })
    }

    /// The key under `nodes` of the entry for this Node.
    pub fn entry_key(&self, node: &str) -> Option<&str> {
        let index = self.nodes.iter().position(|listed| listed.name == node)?;
        Some(&self.layers.nodes[index].key)
    }
}

fn written(tree: &Tree) -> String {
    let mut text = String::new();
    write(tree, "", &mut text);
    text
}

fn tree_of(value: &Value) -> Result<Tree> {
    Ok(yaml::tree(&yaml::to_string(value)?)?)
}

/// In Kubernetes objects an empty map or a null means something, so lists and `config` are left as they are.
fn prune(value: &mut Value) {
    let Some(map) = value.as_object_mut() else { return };
    map.iter_mut().filter(|(key, _)| *key != "config").for_each(|(_, value)| prune(value));
    map.retain(|_, value| !(value.is_null() || value.as_object().is_some_and(Map::is_empty)));
}

/// Continues the line after `key:` or `-`.
fn write(tree: &Tree, indent: &str, text: &mut String) {
    let deeper = format!("{indent}  ");
    match &tree.kind {
        Kind::Empty => text.push('\n'),
        Kind::Scalar { text: typed, quoted } => *text += &format!(" {}\n", scalar(typed, *quoted)),
        Kind::List(items) if items.is_empty() => *text += " []\n",
        Kind::Map(entries) if entries.is_empty() => *text += " {}\n",
        Kind::List(items) => {
            text.push('\n');
            for item in items.iter() {
                *text += &format!("{indent}-");
                write(item, &deeper, text);
            }
        }
        Kind::Map(entries) => {
            let mut lead = if text.ends_with('-') { " ".into() } else { format!("\n{indent}") };
            for (key, value) in entries.iter() {
                let is_plain = key.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '/')
                    && key.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c));
                *text += &format!("{lead}{}:", scalar(key, !is_plain));
                write(value, &deeper, text);
                lead = indent.into();
            }
        }
    }
}

fn scalar(text: &str, quoted: bool) -> String {
    if quoted || text.contains('\n') { json!(text).to_string() } else { text.into() }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{Settings, tests::EVERY_KEY};

    fn settings(config: &Config) -> Settings {
        Settings::for_tests(std::str::from_utf8(config.text()).unwrap(), "cp1")
    }

    #[test]
    fn writing_a_config_out_again_changes_no_setting() {
        for text in [EVERY_KEY, include_str!("../../examples/kube-vip.yaml")] {
            let config = Config::parse("agent.yaml", text.as_bytes()).unwrap();
            let again = config.extended(&json!({}), &config.nodes[0].name, &json!({})).unwrap();
            assert_eq!(settings(&again).digest, settings(&config).digest);
        }
    }

    fn parsed(rest: &str) -> Config {
        Config::parse("agent.yaml", format!("clusterName: a\nendpoint: a.test\n{rest}").as_bytes()).unwrap()
    }

    #[test]
    fn named_keys_come_from_the_other_config_and_no_others() {
        let (old, new) = ("backup: {repository: /old, keep: {last: 9}}\n", "backup: {repository: /new}\n");
        for (own, other) in [(old, new), ("", new), (old, "")] {
            let merged = parsed(own).with_keys_of(&parsed(&format!("{other}domain: edited.test")), &["backup"]);
            assert_eq!(settings(&merged.unwrap()).digest, settings(&parsed(other)).digest, "{own} {other}");
        }
        let commented = parsed(&format!("# why\n{old}"));
        assert_eq!(commented.with_keys_of(&parsed(old), &["backup"]).unwrap().text(), commented.text());
    }

    #[test]
    fn new_nodes_are_added_last_and_known_ones_stay_as_they_are() {
        let own = parsed("nodes: {cp1: {address: 192.0.2.1}, cp2: {address: 192.0.2.2}}");
        let merged = own.with_new_nodes_of(&parsed("nodes: {cp3: {address: 192.0.2.3}, cp1: {address: 192.0.2.9}}"));
        let expected =
            parsed("nodes: {cp1: {address: 192.0.2.1}, cp2: {address: 192.0.2.2}, cp3: {address: 192.0.2.3}}");
        assert_eq!(settings(&merged.unwrap()).digest, settings(&expected).digest);
    }

    #[test]
    fn a_layer_adds_to_what_the_entry_has() {
        let config = Config::parse("agent.yaml", EVERY_KEY.as_bytes()).unwrap();
        let patch = json!({"target": "etcd", "patch": {"metadata": {"labels": {"a": "no", "b": null}}}});
        let layer = json!({"apiServer": {"extraArgs": {"c": "1.30"}}, "patches": [patch]});
        let (before, after) = (settings(&config), settings(&config.extended(&json!({}), "first", &layer).unwrap()));
        let args = json!(after.tuning.api_server.extra_args);
        assert_eq!((&args["c"], &args["v"]), (&json!(["1.30"]), &json!(["4"])));
        assert_eq!(after.tuning.patches.len(), before.tuning.patches.len() + 1);
        assert_eq!(after.tuning.patches.last().unwrap().patch, patch["patch"]);
    }
}
