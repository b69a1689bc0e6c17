//! Which operation each host runs, and in which order: first repairs, then upgrades, then additions, then removals.

use std::collections::HashMap;

use super::{
    hosts::{Machine, View},
    needs::{Needs, replaces_runtime},
};
use crate::{
    base::{Refusal, refuse, refuse_unless},
    config::{Config, Version},
    remote::Standing,
};

/// Joining workers disturbs nobody.
const JOINS_AT_ONCE: usize = 16;

#[derive(Clone, Debug, PartialEq)]
pub enum Task {
    Bootstrap,
    Join,
    /// Finishes what was interrupted, starts what is down, and gives the service the new agent.
    Up,
    Upgrade {
        drains: bool,
    },
    /// Replaces the container runtime, runc or the CNI plugins.
    Runtime,
    Addons,
    Backup,
    /// A Node or a member that is not in the config.
    Remove(String),
}

/// Its tasks run on their hosts, so many at a time.
#[derive(Debug)]
pub struct Stage {
    pub tasks: Vec<(usize, Task)>,
    pub at_once: usize,
}

pub struct Choices {
    pub prunes: bool,
    pub workers_at_once: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Drift {
    None,
    Addons,
    Settings,
    Minor,
}

/// Parsing a config of 200 hosts takes a while, and most hosts have the same.
fn drifts(hosts: &[Machine], config: &Config, version: Version) -> Vec<Drift> {
    let mut known = HashMap::new();
    let compare = |text: &Option<Vec<u8>>| match text
        .as_ref()
        .map(|text| (text == config.text(), Config::parse("", text)))
    {
        Some((true, _)) => Drift::None,
        Some((_, Ok(own))) if own.kubernetes_version().is_some_and(|own| own.minor != version.minor) => Drift::Minor,
        Some((_, Ok(own)))
            if own.kubernetes_version() == Some(version)
                && own.digest(version) == config.digest(version)
                // The digest does not tell a count of 0 under `keep` from one that is left out.
                && own.backup() == config.backup() =>
        {
            if own.has_addons_of(config) {
                Drift::None
            } else {
                Drift::Addons
            }
        }
        _ => Drift::Settings,
    };
    hosts.iter().map(|host| *known.entry(&host.facts.applied).or_insert_with(|| compare(&host.facts.applied))).collect()
}

/// The names of Nodes and members that the config lacks.
pub fn strangers(hosts: &[Machine], view: &View) -> Vec<String> {
    let is_listed =
        |name: &&String| hosts.iter().any(|it| [&it.settings.node.name, &it.settings.node.etcd_name].contains(name));
    let nodes = view.nodes.iter().flatten().map(|node| &node.name);
    let members = view.members().map(|member| &member.name).filter(|name| view.node(name).is_none());
    nodes.chain(members).filter(|name| !is_listed(name)).cloned().collect()
}

pub fn plan(
    hosts: &[Machine],
    needs: &[Needs],
    view: &View,
    config: &Config,
    choices: &Choices,
) -> Result<Vec<Stage>, Refusal> {
    let (control_planes, workers): (Vec<_>, Vec<_>) =
        (0..hosts.len()).partition(|index| hosts[*index].is_control_plane());
    let Some(&first) = control_planes.first() else { refuse!("the config has no control-plane host under `nodes`") };
    let version = hosts[first].settings.kubernetes_version;
    let (standing, drifts) = (|index: usize| hosts[index].facts.standing, drifts(hosts, config, version));
    let unfinished = |index: usize| hosts[index].facts.unfinished.as_deref();
    let member = |index: usize| view.members().find(|member| member.name == hosts[index].settings.node.etcd_name);
    let is_new = |index: usize| standing(index) == Standing::Blank || unfinished(index) == Some("join");
    // An earlier run may have sent it, and stopped before the services got it.
    let has_new_agent = |index: usize| needs[index].agent || hosts[index].facts.unserved.contains(hosts[index].agent());
    let mut stages = Vec::new();
    let mut stage = |among: &[usize], at_once: usize, task: &dyn Fn(usize) -> Option<Task>| {
        let tasks = Vec::from_iter(among.iter().filter_map(|index| Some((*index, task(*index)?))));
        stages.extend((!tasks.is_empty()).then_some(Stage { tasks, at_once }));
    };

    let founder = control_planes
        .iter()
        .copied()
        .find(|index| unfinished(*index) == Some("bootstrap") && standing(*index) != Standing::Blank);
    let founder = founder.or(control_planes.iter().all(|index| standing(*index) == Standing::Blank).then_some(first));
    if let Some(orphan) =
        workers.iter().find(|index| standing(**index) != Standing::Blank).filter(|_| founder.is_some_and(is_new))
    {
        refuse!(
            "every control-plane host is blank, and {} is a worker of a cluster. To bring that cluster back, run `agent restore` \
             on {}, and then this again. For a new one, run `agent reset` on each worker first",
            hosts[*orphan].name(),
            hosts[first].name()
        );
    }
    stage(founder.as_slice(), 1, &|_| Some(Task::Bootstrap));
    let settled =
        Vec::from_iter(control_planes.iter().copied().filter(|index| !is_new(*index) && Some(*index) != founder));
    let needs_start = |index: usize| {
        unfinished(index).is_some()
            || standing(index) == Standing::Stopped
            || !member(index).is_some_and(|member| member.serving)
    };
    if founder.is_none() && !view.has_quorum() {
        let voters = view.members().count().max(1);
        refuse_unless!(
            settled.len() > voters / 2,
            "etcd has no quorum, and too few hosts have their data. Run `agent etcd recover` on one that has, or else \
             `agent restore`, and then this again"
        );
    }
    // Members that are down can only get their quorum together.
    stage(&settled, settled.len(), &|index| {
        (needs_start(index) && unfinished(index) != Some("upgrade")).then_some(Task::Up)
    });
    let upgrade = |index: usize| {
        let facts = &hosts[index].facts;
        let has_own = |name| hosts[index].settings.tuning.components.iter().any(|own| own.path.ends_with(name));
        let is_stale = |name, own: Option<Version>| own != Some(version) && !has_own(name);
        let is_encrypting =
            hosts[index].is_control_plane() && view.warnings.iter().any(|it| it["kind"] == "encryption");
        let is_due = matches!(drifts[index], Drift::Settings | Drift::Minor)
            || unfinished(index) == Some("upgrade")
            || is_encrypting;
        let drains = !hosts[index].is_control_plane() && facts.kubelet != Some(version);
        (is_due || is_stale("kubelet", facts.kubelet) || is_stale("kubeadm", facts.kubeadm))
            .then_some(Task::Upgrade { drains })
    };
    stage(&settled, 1, &|index| upgrade(index).filter(|_| unfinished(index) == Some("upgrade")));

    // A dead member blocks every join and upgrade.
    let helper = founder.or(settled.first().copied()).unwrap_or(first);
    let is_dead_member = |name: &String| view.members().any(|member| member.name == *name && !member.serving);
    let (dead, others): (Vec<_>, Vec<_>) = strangers(hosts, view).into_iter().partition(is_dead_member);
    let is_changing = control_planes.iter().any(|index| is_new(*index) || upgrade(*index).is_some());
    if let Some(name) = dead.first().filter(|_| !choices.prunes && is_changing) {
        refuse!("{name} is a member of etcd that does not answer, and is not in the config; --prune removes it");
    }
    dead.into_iter()
        .filter(|_| choices.prunes)
        .for_each(|name| stage(&[helper], 1, &|_| Some(Task::Remove(name.clone()))));
    let is_replaced = |index: usize| is_new(index) && member(index).is_some() && Some(index) != founder;
    if let Some(index) = control_planes
        .iter()
        .find(|index| is_replaced(**index))
        .filter(|_| settled.iter().all(|it| drifts[*it] == Drift::Minor) && !settled.is_empty())
    {
        refuse!(
            "{} must be replaced before an upgrade; apply the config with the running kubernetesVersion first",
            hosts[*index].name()
        );
    }
    stage(&control_planes, 1, &|index| is_replaced(index).then_some(Task::Join));

    // Before Kubernetes, whose next minor may need it.
    let runtime = |index: usize| {
        needs[index].releases.iter().any(|it| replaces_runtime(&hosts[index], it)).then_some(Task::Runtime)
    };
    stage(&settled, 1, &|index| {
        (has_new_agent(index) && upgrade(index).is_none() && !needs_start(index)).then_some(Task::Up)
    });
    stage(&settled, 1, &runtime);
    stage(&settled, 1, &|index| upgrade(index).filter(|_| unfinished(index) != Some("upgrade")));
    stage(&settled, 1, &|index| (drifts[index] == Drift::Addons && upgrade(index).is_none()).then_some(Task::Addons));
    let joined = Vec::from_iter(workers.iter().copied().filter(|index| !is_new(*index)));
    let is_lost = |index: usize| view.nodes.is_some() && view.node(&hosts[index].settings.node.name).is_none();
    stage(&joined, JOINS_AT_ONCE, &|index| {
        (is_lost(index) || (has_new_agent(index) && upgrade(index).is_none())).then_some(Task::Up)
    });
    stage(&joined, choices.workers_at_once, &runtime);
    stage(&joined, choices.workers_at_once, &upgrade);

    // The cluster lock lets one control plane join at a time.
    stage(&[control_planes.clone(), workers].concat(), JOINS_AT_ONCE, &|index| match Some(index) == founder {
        true => hosts[index].settings.backup.is_some().then_some(Task::Backup),
        false => (is_new(index) && !is_replaced(index)).then_some(Task::Join),
    });
    others
        .into_iter()
        .filter(|_| choices.prunes)
        .for_each(|name| stage(&[helper], 1, &|_| Some(Task::Remove(name.clone()))));
    Ok(stages)
}

impl Task {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Bootstrap => "bootstrap",
            Self::Join => "join",
            Self::Up => "up",
            Self::Upgrade { .. } => "upgrade",
            Self::Runtime => "runtime",
            Self::Addons => "addons",
            Self::Backup => "backup",
            Self::Remove(_) => "remove",
        }
    }

    pub fn describe(&self, host: &Machine) -> String {
        let what = match self {
            Self::Bootstrap => format!("make the new cluster {}", host.settings.cluster_name),
            Self::Join => format!("join as a {}", if host.is_control_plane() { "control plane" } else { "worker" }),
            Self::Up => "start what is down or out of date, and finish what was interrupted".into(),
            Self::Upgrade { drains } => {
                format!(
                    "{}upgrade to this config, with {}",
                    if *drains { "drain, and " } else { "" },
                    host.settings.kubernetes_version
                )
            }
            Self::Runtime => format!(
                "{}upgrade the container runtime's programs",
                if host.is_control_plane() { "" } else { "drain if needed, and " }
            ),
            Self::Addons => "apply the add-ons".into(),
            Self::Backup => "take the first backup".into(),
            Self::Remove(name) => return format!("{name}: drain it, and remove it from the cluster"),
        };
        format!("{}: {what}", host.name())
    }
}
