//! Configs that the agent writes itself: a new one from data, or an operator's with more in it.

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

    /// The key under `nodes` of the entry for this Node.
    pub fn entry_key(&self, node: &str) -> Option<&str> {
        let index = self.nodes.iter().position(|listed| listed.name == node)?;
        Some(&self.layers.nodes[index].key)
    }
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
