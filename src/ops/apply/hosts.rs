//! The fleet as it is, and what stops a run before it has changed anything.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    time::Duration,
};

use anyhow::Result;
use futures::future::try_join_all;
use serde::Deserialize;
use serde_json::Value;

use crate::{
    base::{Refusal, events, refuse, refuse_unless, wait_for},
    config::{Config, Password, Role, Settings, Version},
    pki,
    remote::{self, Facts, Remote, Standing},
};

pub const AGENT: &str = "/usr/local/bin/agent";
/// On a host whose /usr is read-only.
const OPT_AGENT: &str = "/opt/bin/agent";
/// Where the packages put it.
const PACKAGED_AGENT: &str = "/usr/bin/agent";
/// A join refuses a larger difference.
const CLOCK_SECONDS: i64 = 30;

pub struct Machine {
    pub remote: Remote,
    pub settings: Settings,
    pub facts: Facts,
}

/// The cluster, by `agent status` on one of its hosts. An earlier release may lack a field.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct View {
    pub etcd: Option<Etcd>,
    pub data_cluster_id: Option<String>,
    pub nodes: Option<Vec<Node>>,
    pub faults: Vec<Value>,
    pub warnings: Vec<Value>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Etcd {
    pub cluster_id: Option<String>,
    pub has_quorum: bool,
    pub members: Vec<Member>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Member {
    pub name: String,
    pub serving: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Node {
    pub name: String,
    pub ready: bool,
    pub addresses: Vec<String>,
}

impl View {
    fn cluster_id(&self) -> Option<&str> {
        self.data_cluster_id.as_deref().or(self.etcd.as_ref().and_then(|etcd| etcd.cluster_id.as_deref()))
    }

    pub fn has_quorum(&self) -> bool {
        self.etcd.as_ref().is_some_and(|etcd| etcd.has_quorum)
    }

    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.etcd.iter().flat_map(|etcd| &etcd.members)
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.iter().flatten().find(|node| node.name == name)
    }
}

/// Where `apply` installs the agent.
pub fn agent_path(facts: &Facts) -> &'static str {
    if facts.has_read_only_usr { OPT_AGENT } else { AGENT }
}

impl Machine {
    pub fn name(&self) -> &str {
        &self.remote.name
    }

    pub fn is_control_plane(&self) -> bool {
        self.settings.node.role == Role::ControlPlane
    }

    /// The one that the host has now.
    pub fn agent(&self) -> &'static str {
        let own = agent_path(&self.facts);
        if !self.facts.agents.contains_key(own) && self.facts.agents.contains_key(PACKAGED_AGENT) {
            PACKAGED_AGENT
        } else {
            own
        }
    }

    /// Where a program is, or else where it is to be installed.
    pub fn path_of(&self, name: &str) -> String {
        let folder = agent_path(&self.facts).trim_end_matches("/agent");
        let own =
            self.facts.programs.get(name).filter(|path| !(self.facts.has_read_only_usr && path.starts_with("/usr/")));
        own.cloned().unwrap_or(format!("{folder}/{name}"))
    }

    /// The config that it was last brought to.
    pub fn applied(&self) -> Option<Config> {
        Config::parse("", self.facts.applied.as_ref().filter(|_| self.facts.standing != Standing::Blank)?).ok()
    }

    /// The files that its config names for the repository and for registries.
    pub fn secrets(settings: &Settings, config: &Config) -> Vec<String> {
        let logins = BTreeSet::from_iter(config.downloads().login_files());
        Self::repository_secrets(settings).into_iter().chain(logins).collect()
    }

    fn repository_secrets(settings: &Settings) -> Vec<String> {
        let Some(backup) = settings.backup.as_ref().filter(|_| settings.node.role == Role::ControlPlane) else {
            return Vec::new();
        };
        let password = if let Some(Password::File(path)) = &backup.password { Some(path) } else { None };
        password.into_iter().chain(&backup.environment_file).map(|path| path.to_string_lossy().into()).collect()
    }
}

/// Waits for work that an earlier run has left going.
pub async fn look(
    config: &Config,
    version: Version,
    ssh_config: Option<&Path>,
    may_wait: bool,
) -> Result<Vec<Machine>> {
    let mut all = look_once(config, version, ssh_config).await?;
    while let Some(busy) = all.iter().find(|host| host.facts.is_busy) {
        refuse_unless!(may_wait, "{} is still doing what an earlier `apply` has started; wait for that", busy.name());
        events::note(format!("{} is still doing what an earlier `apply` has started", busy.name()));
        wait_for(busy.name(), Duration::from_secs(3600), async || {
            tokio::time::sleep(Duration::from_secs(1)).await;
            anyhow::ensure!(!busy.remote.look(&busy.settings, &[]).await?.is_busy, "it is at work");
            Ok(())
        })
        .await?;
        all = look_once(config, version, ssh_config).await?;
    }
    Ok(all)
}

async fn look_once(config: &Config, version: Version, ssh_config: Option<&Path>) -> Result<Vec<Machine>> {
    let looks = remote::each(config, ssh_config, async |node, remote| {
        let settings = config.settings_of(node, version)?;
        Ok(Machine { facts: remote.look(&settings, &Machine::secrets(&settings, config)).await?, remote, settings })
    });
    let (mut hosts, mut failures) = (Vec::new(), String::new());
    for (node, look) in config.nodes().iter().zip(looks.await) {
        match look {
            Ok(host) => hosts.push(host),
            Err(error) => failures += &format!("\n  {}: {error:#}", node.key),
        }
    }
    refuse_unless!(failures.is_empty(), "nothing was changed, since not every host can be used:{failures}");
    Ok(hosts)
}

/// What each host with a control plane says, also a stopped one.
pub async fn views(hosts: &[Machine]) -> Result<Vec<(&Machine, View)>> {
    let has_data = |host: &&Machine| matches!(host.facts.standing, Standing::ControlPlane | Standing::Stopped);
    let asked = Vec::from_iter(hosts.iter().filter(has_data).filter(|host| !host.facts.agents.is_empty()));
    let answers = try_join_all(asked.iter().map(async |host| host.remote.ask(&[host.agent(), "status"]).await)).await?;
    let views = answers.into_iter().map(|answer| serde_json::from_value(answer.json).ok());
    Ok(asked.into_iter().zip(views).filter_map(|(host, view)| Some((host, view?))).collect())
}

/// From the first running host that sees a quorum and the Nodes, or else from the last that answers.
pub fn best_view(views: &[(&Machine, View)]) -> View {
    let mut running = views.iter().filter(|(host, _)| host.facts.standing == Standing::ControlPlane).map(|it| &it.1);
    let complete = running.clone().find(|view| view.has_quorum() && view.nodes.is_some());
    complete.or(running.next_back()).cloned().unwrap_or_default()
}

/// Refuses also if the old hosts are stopped: only the operator can say which data is to be set aside.
pub fn require_one_cluster(views: &[(&Machine, View)]) -> Result<(), Refusal> {
    let mut problems = String::new();
    let mut hosts_by_cluster = BTreeMap::<_, Vec<_>>::new();
    // A host that is joining has been told already to give up its old data.
    for (host, view) in views.iter().filter(|(host, _)| host.facts.unfinished.as_deref() != Some("join")) {
        if let Some(fault) = view.faults.iter().find(|it| it["kind"] == "fenced" || it["kind"] == "two-clusters") {
            let [problem, remedy] = ["problem", "remedy"].map(|key| fault[key].as_str().unwrap_or_default());
            problems += &format!("\n  {}: {problem}; {remedy}", host.name());
        }
        if let Some(id) = view.cluster_id() {
            hosts_by_cluster.entry(id).or_default().push(host.name());
        }
    }
    // The two may be unable to reach each other.
    if problems.is_empty() && hosts_by_cluster.len() > 1 {
        let line = |(id, hosts): (&&str, &Vec<&str>)| {
            format!("\n  {}: the data is of the etcd cluster {id}", hosts.join(", "))
        };
        problems = hosts_by_cluster.iter().map(line).collect();
    }
    refuse_unless!(
        problems.is_empty(),
        "nothing was changed, since the hosts are of two clusters; follow \"Two clusters\" in docs/runbooks.md:{problems}"
    );
    Ok(())
}

pub fn check(hosts: &[Machine], config: &Config) -> Result<(), Refusal> {
    let mut problems = String::new();
    for host in hosts {
        problems.extend(check_one(host, config).err().map(|problem| format!("\n  {}: {problem}", host.name())));
    }
    let ca = |host: &Machine| {
        host.facts.ca.clone().filter(|ca| host.facts.standing != Standing::Blank && pki::ca_pin(ca).is_ok())
    };
    let first = hosts.iter().filter(|host| host.is_control_plane()).find_map(|host| Some((host, ca(host)?)));
    if let Some((first, own)) = first {
        for other in hosts.iter().filter(|host| ca(host).is_some_and(|ca| !pki::share_a_ca(&ca, &own))) {
            let remedy = "if that is not wanted, run `agent reset` there";
            problems += &format!("\n  {}: it is in another cluster than {}; {remedy}", other.name(), first.name());
        }
    }
    let clocks = BTreeSet::from_iter(hosts.iter().map(|host| (host.facts.clock_seconds, host.name())));
    if let Some(((slow, behind), (fast, ahead))) = clocks.first().zip(clocks.last()) {
        let text = format!("its clock is {} s ahead of that of {behind}; set both by NTP", fast.saturating_sub(*slow));
        match fast.saturating_sub(*slow) {
            ..=2 => {}
            3..=CLOCK_SECONDS => events::warn(format!("{ahead}: {text}")),
            _ => problems += &format!("\n  {ahead}: {text}"),
        }
    }
    refuse_unless!(problems.is_empty(), "nothing was changed:{problems}");
    Ok(())
}

fn check_one(host: &Machine, config: &Config) -> Result<(), Refusal> {
    let facts = &host.facts;
    refuse_unless!(facts.arch.is_some(), "its processor is neither x86-64 nor arm64");
    refuse_unless!(
        facts.has("/run/systemd/system"),
        "it does not run systemd, which `apply` needs; run `agent up` there"
    );
    refuse_unless!(
        facts.standing != Standing::Blank || !facts.has(crate::node::rehearsal::DIR),
        "it holds a rehearsal; run `agent reset` there first, or take it out of `nodes`"
    );
    match (facts.standing, host.is_control_plane()) {
        (Standing::Worker, true) => {
            refuse!("it is a worker, and is listed as a control plane; run `agent reset` there first")
        }
        (Standing::ControlPlane | Standing::Stopped, false) => {
            refuse!("it has a control plane or etcd's data, and is listed as a worker; run `agent reset` there first")
        }
        (Standing::ControlPlane, true) if !facts.is_managed() && facts.unfinished.is_none() => {
            refuse!("its control plane was not made by the agent; copy the agent there, and run `agent adopt`")
        }
        _ => {}
    }
    if let Some(other) = host.applied().filter(|applied| applied.cluster_name() != config.cluster_name()) {
        refuse!("it is in the cluster `{}`, and this config is of `{}`", other.cluster_name(), config.cluster_name());
    }
    if facts.standing == Standing::Blank && !facts.firewalls.is_empty() {
        let (name, firewalls) = (host.name(), facts.firewalls.join(", "));
        events::warn(format!(
            "{name}: a firewall is on ({firewalls}), and its ports are left as they are; docs/commands.md lists those to open"
        ));
    }
    Ok(())
}
