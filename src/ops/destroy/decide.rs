//! Whether the cluster may be destroyed, and in which steps.

use std::collections::BTreeSet;

use crate::{
    base::{Refusal, refuse, refuse_unless},
    pki,
    remote::Standing,
};

pub struct Facts {
    pub cluster: String,
    /// Without its credentials.
    pub repository: Option<String>,
    pub hosts: Vec<Host>,
    /// One of each host that has a control plane, also a stopped one.
    pub views: Vec<View>,
}

pub struct Host {
    pub name: String,
    /// By the config.
    pub is_control_plane: bool,
    /// The error says why the host cannot be looked at.
    pub holding: Result<Holding, String>,
}

#[derive(Default)]
pub struct Holding {
    pub standing: Standing,
    /// By the host's own config.
    pub cluster: Option<String>,
    pub ca: Option<Vec<u8>>,
    pub has_data: bool,
    /// An earlier run has stopped it after the last backup, and its data has not changed since.
    pub is_stopped_after_backup: bool,
    pub needs_reset: bool,
    /// Of a cluster, or of the agent.
    pub has_remains: bool,
    pub is_busy: bool,
    pub endangered_repository: Option<String>,
}

/// From `agent status` on one host.
#[derive(Default)]
pub struct View {
    pub host: String,
    pub etcd_cluster: Option<String>,
    pub has_quorum: bool,
    pub is_restorable: bool,
    pub backup_fault: Option<String>,
    /// Of those that serve.
    pub unlisted_members: Vec<String>,
    pub unlisted_nodes: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Backup,
    DisableUnits,
    Stop,
    Reset,
    Uninstall,
}

impl Action {
    pub fn name(self) -> &'static str {
        match self {
            Self::Backup => "backup",
            Self::DisableUnits => "disable-units",
            Self::Stop => "stop",
            Self::Reset => "reset",
            Self::Uninstall => "uninstall",
        }
    }
}

pub struct Stage {
    pub action: Action,
    pub hosts: Vec<String>,
}

pub struct Decision {
    /// This run or an interrupted one takes a last backup.
    pub is_backed_up: bool,
    /// The last has every host that any of them has.
    pub stages: Vec<Stage>,
    /// Workers that cannot be reached.
    pub left: Vec<String>,
    pub warnings: Vec<String>,
    pub question: String,
    pub summary: String,
}

impl Facts {
    fn holdings(&self) -> impl Iterator<Item = (&str, &Holding)> {
        self.hosts.iter().filter_map(|host| Some((host.name.as_str(), host.holding.as_ref().ok()?)))
    }

    fn those(&self, has: impl Fn(&Holding) -> bool) -> Vec<String> {
        self.holdings().filter(|(_, holding)| has(holding)).map(|(name, _)| name.into()).collect()
    }

    /// Whether an interrupted run has stopped so many members after its backup that no write can have followed.
    fn has_ended_with_backup(&self) -> bool {
        let stopped = self.those(|it| it.is_stopped_after_backup).len();
        let control_planes = self.hosts.iter().filter(|host| host.is_control_plane).count();
        let is_silent = !self.views.iter().any(|view| view.has_quorum);
        is_silent && stopped > 0 && (stopped == self.those(|it| it.has_data).len() || 2 * stopped >= control_planes)
    }

    /// The CA of the first host that has a config of this cluster.
    fn ca(&self) -> Option<&[u8]> {
        let own = self.holdings().filter(|(_, holding)| holding.cluster.as_ref() == Some(&self.cluster));
        own.filter(|(_, holding)| holding.standing != Standing::Blank).find_map(|(_, holding)| holding.ca.as_deref())
    }
}

pub fn decide(facts: &Facts, accepts_lost_data: bool) -> Result<Decision, Refusal> {
    let problem = |host: &Host| Some(format!("\n  {}: {}", host.name, check(facts, host).err()?));
    let problems = String::from_iter(facts.hosts.iter().filter_map(problem));
    refuse_unless!(problems.is_empty(), "nothing was changed:{problems}");
    let members = names(facts.views.iter().flat_map(|view| &view.unlisted_members));
    refuse_unless!(
        members.is_empty(),
        "the cluster has control-plane hosts that the config does not list, and they would keep its data: {members}. Add \
         them to `nodes`"
    );

    let has_data = facts.holdings().any(|(_, holding)| holding.has_data);
    let backed_up_by = match current_backup(facts) {
        _ if accepts_lost_data || !has_data || facts.has_ended_with_backup() => None,
        Ok(host) => Some(host.to_owned()),
        Err(why) => refuse!("there is no current backup: {why}. To destroy the cluster all the same, pass --lose-data"),
    };
    let is_backed_up = backed_up_by.is_some() || facts.has_ended_with_backup();
    let stages = [
        (Action::Backup, Vec::from_iter(backed_up_by)),
        (Action::DisableUnits, facts.those(|it| it.needs_reset)),
        (Action::Stop, facts.those(|it| it.standing == Standing::ControlPlane)),
        (Action::Reset, facts.those(|it| it.needs_reset)),
        (Action::Uninstall, facts.those(|it| it.has_remains || it.needs_reset)),
    ];
    let stages = stages.into_iter().filter(|(_, hosts)| !hosts.is_empty());
    Ok(Decision {
        is_backed_up,
        stages: stages.map(|(action, hosts)| Stage { action, hosts }).collect(),
        left: facts.hosts.iter().filter(|host| host.holding.is_err()).map(|host| host.name.clone()).collect(),
        warnings: warnings(facts),
        question: question(facts, has_data && !is_backed_up),
        summary: match &facts.repository {
            Some(repository) => format!("{} is destroyed. Its backups stay in {repository}.", facts.cluster),
            None => format!("{} is destroyed.", facts.cluster),
        },
    })
}

fn names<'a>(names: impl Iterator<Item = &'a String>) -> String {
    Vec::from_iter(BTreeSet::from_iter(names.map(String::as_str))).join(", ")
}

fn check(facts: &Facts, host: &Host) -> Result<(), Refusal> {
    let holding = match &host.holding {
        Ok(holding) => holding,
        Err(_) if !host.is_control_plane => return Ok(()),
        Err(why) => refuse!("{why}. If it is permanently lost, remove it from `nodes`"),
    };
    if let Some(other) = holding.cluster.as_ref().filter(|other| **other != facts.cluster) {
        refuse!("it is in the cluster `{other}`, and this config is of `{}`", facts.cluster);
    }
    let shares_ca = facts.ca().zip(holding.ca.as_deref()).map(|(own, its)| own == its || pki::share_a_ca(own, its));
    if holding.standing != Standing::Blank || holding.cluster.is_none() {
        refuse_unless!(shares_ca != Some(false), "it has another CA than the other hosts, so it is in another cluster");
    }
    refuse_unless!(
        !holding.needs_reset || holding.cluster.is_some() || shares_ca == Some(true) || is_only_unfinished(holding),
        "it has no config, so nothing shows that it is in this cluster; if it is, run `agent reset` there"
    );
    refuse_unless!(!holding.is_busy, "it is still doing what an `apply` has started; `agent jobs` lists that");
    if let Some(folder) = &holding.endangered_repository {
        refuse!("the repository {folder} is in a folder that would be deleted; move it elsewhere first");
    }
    Ok(())
}

/// It has an unfinished operation or a rehearsal, but neither data nor keys.
fn is_only_unfinished(holding: &Holding) -> bool {
    holding.standing == Standing::Blank && holding.ca.is_none() && !holding.has_data
}

/// The host that has seen that a restore would give the cluster as it is now, or else why none has.
fn current_backup(facts: &Facts) -> Result<&str, String> {
    if BTreeSet::from_iter(facts.views.iter().filter_map(|view| view.etcd_cluster.as_ref())).len() > 1 {
        return Err("the hosts have the data of two clusters, and a restore gives only one".into());
    }
    let mut serving = facts.views.iter().filter(|view| view.has_quorum);
    match (serving.clone().find(|view| view.is_restorable), serving.next()) {
        (Some(view), _) => Ok(&view.host),
        _ if facts.repository.is_none() => Err("the config names no repository".into()),
        (None, Some(View { backup_fault: Some(fault), .. })) => Err(fault.clone()),
        (None, Some(_)) => Err("no host has found one in the repository; run `agent backup`".into()),
        (None, None) => Err("the cluster does not serve, so its data cannot be compared with the repository; see \
                             `agent status --all`"
            .into()),
    }
}

fn warnings(facts: &Facts) -> Vec<String> {
    let unreachable = |host: &Host| Some(format!("{} is left as it is: {}", host.name, host.holding.as_ref().err()?));
    let mut warnings = Vec::from_iter(facts.hosts.iter().filter_map(unreachable));
    let nodes = names(facts.views.iter().flat_map(|view| &view.unlisted_nodes));
    if !nodes.is_empty() {
        warnings.push(format!("Nodes that the config does not list are left as they are: {nodes}"));
    }
    warnings
}

fn question(facts: &Facts, loses_data: bool) -> String {
    let mut question = format!("This destroys the cluster `{}`, and ends all its workloads.", facts.cluster);
    if loses_data {
        question += " Whatever is in no backup is lost for ever.";
    }
    if facts.repository.is_some() {
        question += " It also deletes the repository's password from the hosts: no backup opens without your own copy.";
    }
    question
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `cp1`, `cp2` and `w6`, with a current backup.
    fn healthy() -> Facts {
        let host = |name: &str| {
            let is_control_plane = name.starts_with("cp");
            let holding = Holding {
                standing: if is_control_plane { Standing::ControlPlane } else { Standing::Worker },
                cluster: Some("lab".into()),
                ca: Some(b"ca".into()),
                has_data: is_control_plane,
                needs_reset: true,
                has_remains: true,
                ..Holding::default()
            };
            Host { name: name.into(), is_control_plane, holding: Ok(holding) }
        };
        let view = |host: &str| View {
            host: host.into(),
            etcd_cluster: Some("1".into()),
            has_quorum: true,
            is_restorable: true,
            ..View::default()
        };
        let (hosts, views) = (["cp1", "cp2", "w6"].map(host).into(), ["cp1", "cp2"].map(view).into());
        Facts { cluster: "lab".into(), repository: Some("/repo".into()), hosts, views }
    }

    fn holding(facts: &mut Facts, index: usize) -> &mut Holding {
        facts.hosts[index].holding.as_mut().unwrap()
    }

    fn outcome(facts: &Facts, accepts_lost_data: bool) -> String {
        let stage = |stage: &Stage| format!("{} {}", stage.action.name(), stage.hosts.join("+"));
        match decide(facts, accepts_lost_data) {
            Ok(decision) => format!("[{}]", Vec::from_iter(decision.stages.iter().map(stage)).join(", ")),
            Err(refusal) => refusal.to_string(),
        }
    }

    const ALL: &str = "disable-units cp1+cp2+w6, stop cp1+cp2, reset cp1+cp2+w6, uninstall cp1+cp2+w6]";
    type Change = fn(&mut Facts);

    #[test]
    fn data_without_a_current_backup_goes_only_by_its_flag() {
        assert_eq!(outcome(&healthy(), false), format!("[backup cp1, {ALL}"));
        let cases: [(Change, &str); 4] = [
            (|it| it.views.iter_mut().for_each(|view| view.is_restorable = false), "run `agent backup`"),
            (|it| it.views.iter_mut().for_each(|view| view.has_quorum = false), "does not serve"),
            (|it| it.views[1].etcd_cluster = Some("2".into()), "two clusters"),
            (|it| (it.repository, it.views) = (None, Vec::new()), "names no repository"),
        ];
        for (change, expected) in cases {
            let mut facts = healthy();
            change(&mut facts);
            let said = outcome(&facts, false);
            assert!(said.contains(expected) && said.contains("--lose-data"), "{said}");
            assert_eq!(outcome(&facts, true), format!("[{ALL}"));
        }
    }

    #[test]
    fn an_interrupted_run_goes_on_only_if_no_write_can_have_followed_its_backup() {
        // For each control-plane host: stopped by that run (s), with other data (d), or blank (-).
        for (hosts, goes_on) in
            [("sss", true), ("ssd", true), ("s--", true), ("sdd", false), ("sd-", false), ("d--", false)]
        {
            let host = |(state, number): (char, u8)| {
                let holding = Holding {
                    cluster: Some("lab".into()),
                    has_data: state != '-',
                    needs_reset: state != '-',
                    is_stopped_after_backup: state == 's',
                    ..Holding::default()
                };
                Host { name: format!("cp{number}"), is_control_plane: true, holding: Ok(holding) }
            };
            let facts = Facts { hosts: hosts.chars().zip(1..).map(host).collect(), views: Vec::new(), ..healthy() };
            assert_eq!(decide(&facts, false).is_ok_and(|it| it.is_backed_up), goes_on, "{hosts}");
        }
    }

    #[test]
    fn no_flag_destroys_another_cluster_or_the_repository() {
        let cases: [(Change, &str); 7] = [
            (|it| holding(it, 2).cluster = Some("prod".into()), "w6: it is in the cluster `prod`"),
            (|it| holding(it, 1).ca = Some(b"other".into()), "cp2: it has another CA"),
            (|it| (0..3).for_each(|index| holding(it, index).cluster = None), "cp1: it has no config"),
            (|it| holding(it, 0).endangered_repository = Some("/var/lib/etcd/r".into()), "would be deleted"),
            (|it| holding(it, 0).is_busy = true, "`agent jobs`"),
            (|it| it.hosts[1].holding = Err("SSH has failed".into()), "cp2: SSH has failed"),
            (|it| it.views[0].unlisted_members.push("cp3".into()), "would keep its data: cp3"),
        ];
        for (change, expected) in cases {
            let mut facts = healthy();
            change(&mut facts);
            assert!(outcome(&facts, true).contains(expected), "{}", outcome(&facts, true));
        }
    }

    #[test]
    fn a_dead_worker_is_left_and_a_later_run_does_only_the_rest() {
        let mut facts = healthy();
        facts.hosts[2].holding = Err("SSH has failed".into());
        assert_eq!(decide(&facts, false).unwrap().left, ["w6"]);
        assert!(!outcome(&facts, false).contains("w6"));

        let mut facts = Facts { views: Vec::new(), ..healthy() };
        *holding(&mut facts, 0) = Holding::default();
        *holding(&mut facts, 1) = Holding { has_remains: true, ..Holding::default() };
        assert_eq!(outcome(&facts, false), "[disable-units w6, reset w6, uninstall cp2+w6]");
    }
}
