//! From facts to faults and warnings, each with its remedy.

use jiff::SignedDuration;
use serde::Serialize;

use super::{
    facts::{Facts, Health, Standing},
    observe::RUNTIME,
};
use crate::{
    etcd::{Cluster, Member, records::Failure},
    host::services::KUBELET,
    pki::State,
};

/// A daily backup that runs late is not overdue yet.
const OVERDUE: SignedDuration = SignedDuration::from_hours(26);

#[derive(Debug, Serialize)]
pub struct Finding {
    /// For programs; the other two are for people.
    pub kind: &'static str,
    pub problem: String,
    pub remedy: String,
}

#[derive(Default)]
pub struct Findings {
    pub faults: Vec<Finding>,
    pub warnings: Vec<Finding>,
}

pub fn judge(facts: &Facts) -> Findings {
    let mut found = Findings::default();
    found.host(facts);
    found.certificates(facts);
    found.clusters(facts);
    if let Some(cluster) = facts.cluster() {
        found.members(facts, cluster);
        found.space(facts, cluster);
    }
    found.components(facts);
    found.nodes(facts);
    // Half-way through an operation, or with its manifests put away, a host is bound to differ.
    if facts.operation.is_none() && matches!(facts.standing, Standing::ControlPlane | Standing::Worker) {
        found.drift(facts);
    }
    found.backups(facts);
    found
}

fn list<T: AsRef<str>>(items: impl IntoIterator<Item = T>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.as_ref().to_owned()).collect();
    match items.split_at_checked(5) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => items.join(", "),
    }
}

fn answering(cluster: &Cluster) -> String {
    list(cluster.members.iter().filter(|member| member.status.is_some()).map(Member::label))
}

impl Findings {
    fn fault(&mut self, kind: &'static str, problem: impl Into<String>, remedy: impl Into<String>) {
        self.faults.push(Finding { kind, problem: problem.into(), remedy: remedy.into() });
    }

    fn warn(&mut self, kind: &'static str, problem: impl Into<String>, remedy: impl Into<String>) {
        self.warnings.push(Finding { kind, problem: problem.into(), remedy: remedy.into() });
    }

    fn host(&mut self, facts: &Facts) {
        if let Some(error) = &facts.config_error {
            let problem = format!("the config cannot be used: {error}");
            self.fault("config", problem, "correct it until `agent config check` passes");
        }
        for error in &facts.unreadable {
            self.fault(
                "unreadable",
                error,
                "do as that says, or else repair or replace that file; `agent debug-shell` opens a shell",
            );
        }
        if let Some(volume) = &facts.missing_volume {
            let problem = format!("etcd's volume is not mounted at {}", volume.display());
            self.fault("volume", problem, "mount it, then run `agent up`");
        }
        if let Some(operation) = &facts.operation {
            let command = format!("`agent {}`", operation.command);
            let step = operation.step.as_ref().map(|step| format!(" at step {step}")).unwrap_or_default();
            match operation.running {
                true => {
                    self.warn("running", format!("{command} is running{step}"), "`agent status --wait` waits for it")
                }
                false => self.fault("interrupted", format!("{command} was interrupted{step}"), &operation.remedy),
            }
        }
        match facts.standing {
            Standing::Blank => self.fault("blank", "this host is not part of a cluster", "run `agent up`"),
            Standing::Stopped => self.fault("stopped", "this host's control plane is stopped", "run `agent up`"),
            Standing::Left => {
                self.fault("left", "this host has left its cluster", "run `agent join`, or `agent reset`")
            }
            Standing::ControlPlane | Standing::Worker => {}
        }
    }

    fn certificates(&mut self, facts: &Facts) {
        const RENEW: &str = "run `agent certs renew`";
        const NEW_CA: &str = "the agent does not replace a CA; `agent certs check` shows the dates";
        let those = |wanted: &dyn Fn(bool, &State) -> bool| {
            let reports = facts.certificates.iter().filter(|report| wanted(report.is_ca, &report.state));
            Some(list(reports.map(|report| report.path.to_string_lossy()))).filter(|paths| !paths.is_empty())
        };
        if let Some(paths) = those(&|ca, state| ca && *state == State::Expired) {
            self.fault("ca", format!("a CA has expired: {paths}"), NEW_CA);
        }
        if let Some(paths) = those(&|ca, state| !ca && *state == State::Expired) {
            self.fault("certificate", format!("certificates have expired: {paths}"), RENEW);
        }
        for report in facts.certificates.iter().filter(|r| matches!(r.state, State::Misfit(_) | State::Broken(_))) {
            let problem = format!("{}: {}", report.path.display(), report.state);
            match report.is_ca {
                true => self.fault("ca", problem, "copy it from another host, or from a backup"),
                false => self.fault("certificate", problem, RENEW),
            }
        }
        if let Some(paths) = those(&|_, state| *state == State::Due) {
            self.warn("certificate", format!("certificates are due: {paths}"), RENEW);
        }
        if let Some(paths) = those(&|_, state| *state == State::CaEndsSoon) {
            self.warn("ca", format!("a CA ends within a year: {paths}"), NEW_CA);
        }
    }

    /// After a restore or `etcd recover`, hosts may come back with the data from before.
    fn clusters(&mut self, facts: &Facts) {
        let Some(survey) = &facts.survey else { return };
        let Some((latest, older)) = survey.clusters.split_first() else {
            if facts.standing != Standing::Stopped {
                let remedy = "run `agent up` on each control-plane host; `agent restore` if their data is gone";
                self.fault("no-quorum", format!("no etcd member answers ({})", survey.silence()), remedy);
            }
            return;
        };
        let two = "two clusters stand behind one endpoint";
        match facts.cluster_id {
            Some(own) if own != latest.id && facts.cluster().is_some() => self.fault(
                "two-clusters",
                format!(
                    "{two}: this host is of {own:x}, from before a restore or recovery, and cannot reach the members \
                     of {:x} ({})",
                    latest.id,
                    answering(latest)
                ),
                "run `agent stop --lose-quorum` on every host of the old cluster, then `agent join` on each",
            ),
            // With its own cluster silent, nothing says which of the two is the later.
            Some(own) if own != latest.id => self.fault(
                "two-clusters",
                format!("{two}: this host's data is of {own:x}, and {:x} answers on {}", latest.id, answering(latest)),
                "if that is the cluster to keep, run `agent join` here",
            ),
            _ => {
                for old in older {
                    let hosts = answering(old);
                    let problem = format!(
                        "{two}: {:x}, from before a restore or recovery, still runs on {hosts} and cannot reach this \
                         cluster's members",
                        old.id
                    );
                    let remedy =
                        format!("on {hosts}: run `agent stop --lose-quorum` on all, then `agent join` on each");
                    self.fault("two-clusters", problem, remedy);
                }
            }
        }
    }

    fn members(&mut self, facts: &Facts, cluster: &Cluster) {
        // Repairing a superseded cluster would do harm.
        if facts.survey.as_ref().and_then(|survey| survey.clusters.first()).is_some_and(|it| it.id != cluster.id) {
            return;
        }
        let is_own = |member: &Member| member.matches(&facts.member.0, &facts.member.1);
        if !cluster.has_quorum() {
            let silent = list(cluster.members.iter().filter(|member| member.status.is_none()).map(Member::label));
            let why = if silent.is_empty() {
                "its members have no leader".into()
            } else {
                format!("no answer from {silent}")
            };
            let remedy =
                "run `agent up` on the other hosts; if they are gone for good, `agent etcd recover` on a survivor";
            return self.fault("no-quorum", format!("etcd has no quorum: {why}"), remedy);
        }
        if !cluster.members.iter().any(is_own) {
            self.fault("not-a-member", "this host is no longer a member of etcd", "run `agent join`");
        }
        for member in cluster.members.iter().filter(|member| !member.is_serving()) {
            let name = member.label();
            let handle = if member.name.is_empty() { format!("{:x}", member.id) } else { name.into() };
            let otherwise = format!("if it is gone for good, `agent etcd remove {handle}`");
            if member.learner {
                let problem = format!("the etcd member {name} has not finished joining");
                self.fault("member", problem, format!("let `agent join` finish there, or run it again; {otherwise}"));
            } else if !is_own(member) {
                let problem = format!("the etcd member {name} is not serving");
                self.fault("member", problem, format!("run `agent up` on its host; {otherwise}"));
            } else if facts.standing != Standing::Stopped {
                let remedy =
                    "run `agent up`; if etcd keeps exiting, replace the member: `agent leave`, then `agent join`";
                self.fault("member", format!("this host's etcd member {name} is not serving"), remedy);
            }
        }
    }

    fn space(&mut self, facts: &Facts, cluster: &Cluster) {
        let size = cluster.statuses().map(|status| status.size).max().unwrap_or(0);
        if cluster.is_out_of_space() {
            self.fault("alarm", "etcd is over its quota and takes no writes", "run `agent etcd defrag`");
        } else if let Some(quota) = facts.quota.filter(|quota| size > quota / 5 * 4) {
            let problem = format!("etcd uses {} MiB of its quota of {} MiB", size >> 20, quota >> 20);
            self.warn("quota", problem, "run `agent etcd defrag`");
        }
        if let Some(alarm) =
            cluster.statuses().flat_map(|status| &status.alarms).find(|alarm| !alarm.contains("NOSPACE"))
        {
            let remedy = "replace that member by `agent leave` and `agent join` on its host, then run \
                          `agent debug-shell -- etcdctl alarm disarm`";
            self.fault("alarm", format!("etcd has raised an alarm: {}", alarm.trim()), remedy);
        }
    }

    fn components(&mut self, facts: &Facts) {
        for (name, health) in &facts.components {
            let Health::Unhealthy(why) = health else { continue };
            let remedy = match name.as_str() {
                RUNTIME => "start its service, then run `agent up`",
                KUBELET => "run `agent up`",
                _ => "run `agent up`; if it stays down, `agent support-bundle` has its log",
            };
            self.fault("component", format!("{name} is not healthy: {why}"), remedy);
        }
        if let Health::Unhealthy(why) = &facts.endpoint {
            let remedy = "check the load balancer and its name, and `agent status` on the control-plane hosts";
            self.fault("endpoint", format!("the cluster's endpoint is not ready: {why}"), remedy);
        }
    }

    fn nodes(&mut self, facts: &Facts) {
        let Some(nodes) = &facts.nodes else { return };
        if let Some(why) = &facts.workers_error {
            self.warn("node", format!("cannot list the workers' Nodes: {why}"), "`kubectl get nodes` lists them");
        }
        if nodes.iter().all(|node| node.name != facts.node) {
            let remedy = "restart the kubelet, which registers it; then run `agent upgrade` for its labels";
            self.fault("node", format!("the Node {} is not registered", facts.node), remedy);
        }
        let (vital, workers): (Vec<_>, Vec<_>) =
            nodes.iter().filter(|node| !node.ready).partition(|node| node.control_plane || node.name == facts.node);
        for node in vital {
            let remedy =
                format!("`kubectl describe node {}` says why; a new cluster needs a network add-on", node.name);
            self.fault("node", format!("the Node {} is not Ready", node.name), remedy);
        }
        if !workers.is_empty() {
            let names = list(workers.iter().map(|node| &node.name));
            self.warn("node", format!("workers are not Ready: {names}"), "run `agent status` there");
        }
    }

    fn drift(&mut self, facts: &Facts) {
        const UPGRADE: &str = "`agent upgrade --dry-run` shows the difference, and `agent upgrade` applies the config";
        if !facts.edited.is_empty() {
            let paths = list(facts.edited.iter().map(|path| path.to_string_lossy()));
            self.fault("edited", format!("files differ from what the agent wrote: {paths}"), UPGRADE);
        }
        if facts.is_at_config() == Some(false) {
            self.fault("drift", "the config has changed since it was applied to this host", UPGRADE);
        }
        let Some((records, digest)) = facts.records.as_ref().zip(facts.digest.as_ref()) else { return };
        let rollout = records.rollout.as_ref().filter(|rollout| rollout.config_digest == *digest && !rollout.finished);
        if let Some(failure) = rollout.and_then(|rollout| rollout.failure.as_ref()) {
            let problem = format!("the upgrade failed on {}: {}", failure.node, failure.reason);
            self.fault("upgrade", problem, format!("correct that, then run `agent upgrade` on {}", failure.node));
        }
        let differing =
            records.hosts.iter().filter(|(name, host)| **name != facts.member.0 && host.config_digest != *digest);
        let names = list(differing.map(|(_, host)| &host.node));
        if !names.is_empty() {
            let remedy = "give every host the same config, and run `agent upgrade` on each";
            self.warn("hosts-differ", format!("other hosts are not at this host's config: {names}"), remedy);
        }
    }

    fn backups(&mut self, facts: &Facts) {
        let Some(records) = &facts.records else { return };
        let is_latest = |failed: &&Failure| records.drill.as_ref().is_none_or(|passed| passed.time < failed.time);
        if let Some(failed) = records.failed_drill.as_ref().filter(is_latest) {
            let problem = format!("the last drill failed on {}: {}", failed.node, failed.reason);
            self.fault("drill", problem, "run `agent backup`, then `agent backup verify`");
        }
        match records.backup.as_ref().map(|backup| facts.now.duration_since(backup.time)) {
            Some(age) if age > OVERDUE => {
                let problem = format!("the last backup is {} h old", age.as_hours());
                self.fault("backup", problem, "run `agent backup`, and look at its timer or CronJob");
            }
            Some(_) => {}
            None if facts.has_repository => self.warn("backup", "no backup is on record", "run `agent backup`"),
            None => {
                let remedy = "set backup.repository in the config, then run `agent backup`";
                self.warn("backup", "no backup is on record, and the config names no repository", remedy);
            }
        }
    }
}
