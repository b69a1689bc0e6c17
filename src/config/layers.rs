//! Cluster, then role, then node: which keys layer, how they merge, and the schema that follows from it.

use std::sync::LazyLock;

use schemars::{JsonSchema, generate::SchemaSettings};
use serde_json::{Value, json};

use super::{
    Role, check,
    error::{Fault, require, suggest},
    file::{self, Entry, FORMAT, File},
    tree::Tree,
    values::DnsName,
};

/// What a role or a node may set. All else is the whole cluster's.
const LAYERED: &[&str] = &[
    "labels",
    "taints",
    "criSocket",
    "patches",
    "files",
    "staticPods",
    "sysctls",
    "ignorePreflightErrors",
    "components",
    "kubelet",
    "controllerManager",
    "scheduler",
    "apiServer.extraArgs",
    "apiServer.extraVolumes",
    "etcd.extraArgs",
    "etcd.extraVolumes",
    "etcd.volume",
];

/// The lists that a layer adds to.
pub const ADDING: &[&str] = &[
    "patches",
    "ignorePreflightErrors",
    "components",
    "apiServer.extraVolumes",
    "controllerManager.extraVolumes",
    "scheduler.extraVolumes",
    "etcd.extraVolumes",
];

const NODE_KEYS: &[&str] = &["name", "role", "address", "providerID", "etcdName", "etcdHost", "ssh"];
const ROLE_KEYS: &[&str] = &["controlPlane", "control-plane", "worker"];

/// The file as each kind of host sees it.
#[derive(Clone, serde::Serialize)]
pub struct Layers {
    pub cluster: File,
    pub control_plane: File,
    pub worker: File,
    pub nodes: Vec<Entry>,
}

impl Layers {
    pub fn read(tree: &Tree) -> Result<Self, Fault> {
        // First, since a newer format would otherwise be reported as unknown keys.
        let format = tree.split(&["version"])?.0.read::<File>()?.version;
        require!(format == FORMAT, ["version"], "this agent reads version {FORMAT}, not {format}; use a newer agent");

        static TOP_LEVEL: LazyLock<Vec<String>> = LazyLock::new(|| keys(&schema()));
        for (key, _) in tree.entries()? {
            let known: Vec<_> = TOP_LEVEL.iter().map(String::as_str).collect();
            require!(known.contains(&&**key), [key], "unknown key; {}", suggest(key, &known));
        }
        let (_, cluster) = tree.split(&["roles", "nodes"])?;
        let section = |key| tree.get(key).map_or(Ok(&[][..]), Tree::entries).map_err(|fault| fault.under(&[key]));

        let (mut control_plane, mut worker) = (cluster.clone(), cluster.clone());
        for (key, layer) in section("roles")? {
            let unknown = |_| Fault::at(&["roles", key], format!("unknown role; {}", suggest(key, ROLE_KEYS)));
            let role =
                if key.parse::<Role>().map_err(unknown)? == Role::Worker { &mut worker } else { &mut control_plane };
            check_keys(layer, &[]).map_err(|fault| fault.under(&["roles", key]))?;
            *role = role.overlaid(layer, ADDING);
        }
        let mut layers = Self {
            cluster: file(&cluster)?,
            control_plane: file(&control_plane)?,
            worker: file(&worker)?,
            nodes: vec![],
        };

        for (key, entry) in section("nodes")? {
            let placed = |fault: Fault| fault.under(&["nodes", key]);
            let hostname = DnsName::try_from(key.to_string()).map_err(|why| placed(Fault::at(&[], why)))?.0;
            check_keys(entry, NODE_KEYS).map_err(placed)?;
            let (own, layer) = entry.split(NODE_KEYS)?;
            let node: file::Node = own.read().map_err(placed)?;
            let role = if node.role == Role::Worker { &worker } else { &control_plane };
            let has_layer = !layer.entries()?.is_empty();
            let file = has_layer.then(|| file(&role.overlaid(&layer, ADDING)).map(Box::new)).transpose()?;
            layers.nodes.push(Entry { key: key.to_string(), hostname, node, file });
        }
        Ok(layers)
    }

    pub fn of_role(&self, role: Role) -> &File {
        if role == Role::Worker { &self.worker } else { &self.control_plane }
    }
}

fn file(tree: &Tree) -> Result<File, Fault> {
    let file = tree.read()?;
    check::file(&file).map_err(|fault| fault.locate(tree))?;
    Ok(file)
}

/// Refuses the keys of a layer that are neither its `own` nor in `LAYERED`.
fn check_keys(layer: &Tree, own: &[&str]) -> Result<(), Fault> {
    let refuse = |path: &[&str], key: &str, choices: &[&str]| {
        let pointer: String = path.iter().map(|key| format!("/properties/{key}")).collect();
        match schema().pointer(&pointer) {
            Some(_) => Fault::at(path, "this is one setting for the whole cluster; move it to the top level"),
            None => Fault::at(path, format!("unknown key; {}", suggest(key, choices))),
        }
    };
    let mut sections: Vec<_> = own.iter().chain(LAYERED).filter_map(|path| path.split('.').next()).collect();
    sections.dedup();
    for (key, value) in layer.entries()? {
        if !sections.contains(&&**key) {
            return Err(refuse(&[key], key, &sections));
        }
        let inner = layered_under(key);
        if !inner.is_empty() {
            let entries = value.entries().map_err(|fault| fault.under(&[key]))?;
            if let Some((name, _)) = entries.iter().find(|(name, _)| !inner.contains(&&**name)) {
                return Err(refuse(&[key, name], name, &inner));
            }
        }
    }
    Ok(())
}

/// The keys that layer in a section of which only some do.
fn layered_under(section: &str) -> Vec<&'static str> {
    LAYERED.iter().filter_map(|path| path.strip_prefix(section)?.strip_prefix('.')).collect()
}

fn keys(schema: &Value) -> Vec<String> {
    schema["properties"].as_object().into_iter().flat_map(|properties| properties.keys().cloned()).collect()
}

fn schema_of<T: JsonSchema>() -> Value {
    // Defaults would show as they are held, not as they are written.
    let without_default = schemars::transform::RecursiveTransform(|schema: &mut schemars::Schema| {
        schema.remove("default");
    });
    let settings = SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true);
    settings.with_transform(without_default).into_generator().into_root_schema_for::<T>().to_value()
}

/// The JSON Schema of the file, for editors.
pub fn schema() -> Value {
    let mut schema = schema_of::<File>();
    let closed = || json!({"type": ["object", "null"], "additionalProperties": false, "properties": {}});
    let mut layer = closed();
    for path in LAYERED {
        let (mut from, mut to) = (&schema, &mut layer);
        for key in path.split('.') {
            if to.is_null() {
                *to = closed();
            }
            (from, to) = (&from["properties"][key], &mut to["properties"][key]);
        }
        *to = from.clone();
    }
    let (mut node, own) = (layer.clone(), schema_of::<file::Node>());
    for key in keys(&own) {
        node["properties"][&key] = own["properties"][&key].clone();
    }
    let mut roles = closed();
    roles["description"] = "Settings for all hosts of a role.".into();
    roles["properties"] = json!({"controlPlane": layer, "worker": layer});
    schema["properties"]["roles"] = roles;
    schema["properties"]["nodes"] =
        json!({"description": "The hosts, by host name.", "type": ["object", "null"], "additionalProperties": node});
    schema["title"] = "controlplane-agent config".into();
    schema["required"] = json!(["clusterName"]);
    schema["anyOf"] = json!([{"required": ["endpoint"]}, {"required": ["virtualIP"]}]);
    schema
}
