//! What the hosts have, and whether the repository could bring it back.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use anyhow::Result;
use futures::future::join_all;
use serde_json::Value;

use super::{
    decide::{self, Holding, View},
    last_stop,
    uninstall::DELETED_FOLDERS,
};
use crate::{
    config::{Config, ListedNode, Password, Role, Settings, Version, paths},
    remote::{self, Facts, Remote, Standing, input, relay::FIND_AGENT},
};

/// What only the agent makes, besides what every look asks for.
pub const TRACES: [&str; 2] = [paths::STATE, remote::parcel::SCRATCH];
/// The packages put it there, so it is its owner's.
const PACKAGED_AGENT: &str = "/usr/bin/agent";

pub struct Machine {
    pub remote: Remote,
    pub settings: Settings,
    pub facts: Facts,
    /// The files that the config here, or the host's own, names for the repository and for registries.
    pub secrets: Vec<String>,
}

pub struct Observed {
    pub machines: BTreeMap<String, Machine>,
    pub facts: decide::Facts,
}

pub fn has_remains(facts: &Facts) -> bool {
    facts.standing != Standing::Blank
        || facts.config.is_some()
        || facts.ca.is_some()
        || TRACES.iter().any(|path| facts.has(path))
        || facts.agents.keys().any(|path| path != PACKAGED_AGENT)
}

pub async fn observe(config: &Config, version: Version, ssh_config: Option<&Path>) -> Result<Observed> {
    let looks = remote::each(config, ssh_config, async |node, remote| look(config, version, node, remote).await).await;
    let (mut machines, mut hosts) = (BTreeMap::new(), Vec::new());
    for (node, look) in config.nodes().iter().zip(looks) {
        let holding = look.map_err(|error| format!("{error:#}")).map(|(machine, holding)| {
            machines.insert(node.key.clone(), machine);
            holding
        });
        let (name, is_control_plane) = (node.key.clone(), node.role == Role::ControlPlane);
        hosts.push(decide::Host { name, is_control_plane, holding });
    }
    let with_data =
        machines.values().filter(|it| matches!(it.facts.standing, Standing::ControlPlane | Standing::Stopped));
    let views = join_all(with_data.map(async |machine| view(config, &machine.remote).await)).await;
    let repository = config.backup().map(|backup| crate::backup::plain_location(&backup.repository));
    Ok(Observed { machines, facts: decide::Facts { cluster: config.cluster_name().into(), repository, hosts, views } })
}

async fn look(config: &Config, version: Version, node: &ListedNode, remote: Remote) -> Result<(Machine, Holding)> {
    let settings = config.settings_of(node, version)?;
    let facts = remote.look(&settings, &TRACES.map(String::from)).await?;
    let own =
        Vec::from_iter([&facts.applied, &facts.config].into_iter().flatten().flat_map(|it| Config::parse("", it)));
    let configs = Vec::from_iter(own.iter().chain([config]));
    // The host's data is where its own config says.
    let own_settings = own.first().and_then(|own| own.settings_of(node, version).ok());
    let (settings, facts) = match own_settings.filter(|own| own.etcd.data_dir != settings.etcd.data_dir) {
        Some(own) => (own.clone(), remote.look(&own, &TRACES.map(String::from)).await?),
        None => (settings, facts),
    };
    let is_half_restored = facts.unfinished.as_ref().is_some_and(|it| it.contains("restore") || it.contains("recover"));
    let holding = Holding {
        standing: facts.standing,
        cluster: own.first().map(|own| own.cluster_name().into()),
        ca: facts.ca.clone(),
        has_data: is_half_restored || matches!(facts.standing, Standing::ControlPlane | Standing::Stopped),
        is_stopped_after_backup: facts.standing == Standing::Stopped && last_stop::holds(&remote, &settings).await?,
        needs_reset: facts.standing != Standing::Blank
            || facts.ca.is_some()
            || facts.unfinished.is_some()
            || facts.has(crate::node::rehearsal::DIR),
        has_remains: has_remains(&facts),
        is_busy: facts.is_busy,
        endangered_repository: endangered_repository(&remote, &settings, &configs).await?,
    };
    let secrets = BTreeSet::from_iter(configs.iter().flat_map(|config| secrets(config))).into_iter().collect();
    Ok((Machine { remote, settings, facts, secrets }, holding))
}

fn secrets(config: &Config) -> Vec<String> {
    let backup = config.backup().unwrap_or_default();
    let password = if let Some(Password::File(path)) = backup.password { Some(path) } else { None };
    let files = password.into_iter().chain(backup.environment_file).map(|path| path.to_string_lossy().into());
    files.chain(config.downloads().login_files()).collect()
}

/// A repository that is a folder of the host, below one that is about to be deleted. Links are followed.
async fn endangered_repository(remote: &Remote, settings: &Settings, configs: &[&Config]) -> Result<Option<String>> {
    const FIND: &str = r#"[ -d "$1" ] || exit 0; repository=$(realpath "$1"); shift
for folder; do case $repository/ in "$(realpath -m "$folder")"/*) echo "$repository"; exit 0 ;; esac; done"#;
    let locations = BTreeSet::from_iter(configs.iter().filter_map(|config| Some(config.backup()?.repository)));
    let data_dir = settings.etcd.data_dir.to_string_lossy();
    for folder in locations.iter().map(|it| it.trim().trim_start_matches("local:")).filter(|it| it.starts_with('/')) {
        let arguments = Vec::from_iter([folder, &data_dir].into_iter().chain(DELETED_FOLDERS));
        if let Some(found) = remote.run(FIND, &arguments, || input("")).await?.lines().next() {
            return Ok(Some(found.into()));
        }
    }
    Ok(None)
}

async fn view(config: &Config, remote: &Remote) -> View {
    let script = format!("{FIND_AGENT}\nexec agent \"$@\"");
    let status = remote.ask(&["sh", "-c", &script, "sh", "status"]).await.map(|answer| answer.json).unwrap_or_default();
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let unlisted = |items: Vec<Value>, name_of: fn(&ListedNode) -> &String| {
        let names = items.into_iter().filter_map(|item| item["name"].as_str().map(String::from));
        Vec::from_iter(names.filter(|name| config.nodes().iter().all(|node| name_of(node) != name)))
    };
    let serving = list(&status["etcd"]["members"]).into_iter().filter(|member| member["serving"] == true).collect();
    let is_of_backups = |fault: &Value| ["restorable", "repository", "fork"].iter().any(|kind| fault["kind"] == *kind);
    let fault = list(&status["faults"]).into_iter().find(is_of_backups);
    View {
        host: remote.name.clone(),
        etcd_cluster: status["dataClusterId"].as_str().map(String::from),
        has_quorum: status["etcd"]["hasQuorum"] == true && status["state"] == "control-plane",
        is_restorable: status["restorable"] == true,
        backup_fault: fault.and_then(|fault| fault["problem"].as_str().map(String::from)),
        unlisted_members: unlisted(serving, |node| &node.etcd_name),
        unlisted_nodes: unlisted(list(&status["nodes"]), |node| &node.name),
    }
}
