//! What is wrong with etcd's clusters, members and space.

use super::{Findings, list};
use crate::{
    etcd::{Cluster, Member},
    fleet::{refusals::explain_alarm, rivals::Verdict},
    health::facts::{Facts, Peer, Standing},
};

impl Findings {
    /// After a restore or `etcd recover`, hosts may come back with the data from before.
    pub(super) fn clusters(&mut self, facts: &Facts) {
        self.surveyed_clusters(facts);
        let is_reported = self.faults.iter().any(|fault| fault.kind == "two-clusters");
        if let Some((problem, remedy)) = facts.rivalry.as_ref().and_then(Verdict::explain).filter(|_| !is_reported) {
            self.fault("two-clusters", problem, remedy);
        }
    }

    fn surveyed_clusters(&mut self, facts: &Facts) {
        let Some(survey) = &facts.survey else { return };
        let Some((latest, older)) = survey.clusters.split_first() else {
            if facts.standing != Standing::Stopped {
                let remedy = "run `agent up` on each control-plane host; `agent restore` if their data is gone";
                self.fault("no-quorum", format!("no etcd member answers ({})", survey.silence()), remedy);
            }
            return;
        };
        let two = "two clusters answer behind one endpoint";
        match facts.cluster_id {
            Some(own) if own != latest.id && facts.cluster().is_some() => self.fault(
                "two-clusters",
                format!(
                    "{two}: this host belongs to etcd cluster {own:x}, from before a restore or recovery, and cannot reach the members \
                     of {:x} ({})",
                    latest.id,
                    latest.answering()
                ),
                "run `agent stop --lose-quorum` on every host of the old cluster, then `agent join` on each",
            ),
            // With its own cluster silent, nothing says which of the two is the later.
            Some(own) if own != latest.id => self.fault(
                "two-clusters",
                format!("{two}: this host's data is of {own:x}, and {:x} answers on {}", latest.id, latest.answering()),
                "if that is the cluster to keep, run `agent join` here",
            ),
            _ => {
                for old in older {
                    let hosts = old.answering();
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

    pub(super) fn members(&mut self, facts: &Facts, cluster: &Cluster) {
        // Repairing a superseded cluster would do harm.
        let latest = facts.survey.as_ref().and_then(|survey| survey.clusters.first());
        if facts.fence.is_some() || latest.is_some_and(|it| it.id != cluster.id) {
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
                "run `agent up` on the other hosts; if they are permanently lost, `agent etcd recover` on a survivor";
            return self.fault("no-quorum", format!("etcd has no quorum: {why}"), remedy);
        }
        if !cluster.members.iter().any(is_own) {
            self.fault("not-a-member", "this host is no longer a member of etcd", "run `agent join`");
        }
        self.absent_hosts(facts, cluster);
        for member in cluster.members.iter().filter(|member| !member.is_serving()) {
            let name = member.label();
            let handle = if member.name.is_empty() { format!("{:x}", member.id) } else { name.into() };
            let otherwise = format!("if it is permanently lost, `agent etcd remove {handle}`");
            if member.learner {
                let problem = format!("the etcd member {name} has not finished joining");
                self.fault("member", problem, format!("let `agent join` finish there, or run it again; {otherwise}"));
            } else if !is_own(member) {
                let problem = format!("the etcd member {name} is not serving");
                let is_explained =
                    |peer: &Peer| peer.name == name && peer.report.as_ref().is_ok_and(|it| !it.faults.is_empty());
                let remedy = match facts.peers.iter().any(is_explained) {
                    true => format!("repair the faults on {name} that are named above"),
                    false => format!("run `agent up` on its host; {otherwise}"),
                };
                self.fault("member", problem, remedy);
            } else if facts.standing != Standing::Stopped {
                let remedy =
                    "run `agent up`; if etcd keeps exiting, replace the member: `agent leave`, then `agent join`";
                self.fault("member", format!("this host's etcd member {name} is not serving"), remedy);
            }
        }
    }

    fn absent_hosts(&mut self, facts: &Facts, cluster: &Cluster) {
        const OR_UNLIST: &str = "If it is not meant to be one, remove it from `nodes` in the config";
        for (host, was_member) in facts.absent_hosts() {
            let (name, remedy) = (&host.name, format!("on {}: run `agent join`. {OR_UNLIST}", host.name));
            match was_member {
                true => self.fault(
                    "member-gone",
                    format!("{name} is in the config, and is no longer a member of etcd"),
                    remedy,
                ),
                false => self.warn("not-joined", format!("{name} is in the config, and has not joined yet"), remedy),
            }
        }
        let is_unlisted = |member: &&Member| {
            facts.listed.iter().all(|host| host.etcd_name != member.name && !member.hosts().contains(&host.etcd_host))
        };
        let names = list(cluster.voters().filter(is_unlisted).map(Member::label));
        if !names.is_empty() && !facts.listed.is_empty() {
            let remedy = "add them to `nodes` in the config, or run `agent leave` on their hosts";
            self.warn("not-listed", format!("members of etcd are not in the config: {names}"), remedy);
        }
    }

    pub(super) fn space(&mut self, facts: &Facts, cluster: &Cluster) {
        let mut alarms = Vec::from_iter(cluster.alarms().into_iter().map(|alarm| explain_alarm(cluster, alarm)));
        alarms.sort();
        alarms.dedup();
        alarms.into_iter().for_each(|(problem, remedy)| self.fault("alarm", problem, remedy));
        let size = cluster.largest_database();
        if let Some(quota) = facts.quota.filter(|quota| cluster.is_near(*quota) && !cluster.is_out_of_space()) {
            let problem = format!("etcd uses {} MiB of its quota of {} MiB", size >> 20, quota >> 20);
            self.warn("quota", problem, "run `agent etcd defrag`");
        }
    }
}
