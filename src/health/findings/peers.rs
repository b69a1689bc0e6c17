//! What is wrong on the other control-plane hosts, and what differs between the hosts.

use std::{collections::BTreeSet, path::PathBuf};

use super::{
    Findings,
    host::{RESTART, RESTART_COMPONENT},
    list,
};
use crate::{
    base::clock,
    health::facts::{Facts, Finding, Health, Keys, Peer},
};

/// Certificates are backdated by 5 minutes, and leases last 15 s.
const CLOCK_SECONDS: i64 = 30;

/// The files in which two hosts differ so that one of them rejects what the other has made.
fn differences(one: &Keys, other: &Keys) -> BTreeSet<PathBuf> {
    let files = one.files.iter().filter(|(path, hash)| other.files.get(*path).is_some_and(|theirs| theirs != *hash));
    let encryption = one.encryption.as_ref().zip(other.encryption.as_ref()).and_then(|(one, other)| {
        let ((path, reads, writes), (_, their_reads, their_writes)) = (one, other);
        let fits =
            writes.iter().all(|key| their_reads.contains(key)) && their_writes.iter().all(|key| reads.contains(key));
        (!fits).then_some(path)
    });
    files.map(|(path, _)| path).chain(encryption).cloned().collect()
}

impl Findings {
    pub(super) fn peers(&mut self, facts: &Facts) {
        facts.peers.iter().for_each(|peer| self.peer(peer));
        self.faults.extend(facts.old_credentials.working.iter().cloned());
        self.unchecked.extend(facts.old_credentials.unproven.iter().map(|it| it.problem.clone()));
        // Hosts differ on purpose during a rotation, and copying a key would break it. Without a quorum, nobody can tell.
        if self.rotation(facts) || (facts.records.is_none() && facts.keys.is_rotating) {
            return;
        }
        let reported = facts.peers.iter().filter_map(|peer| Some((&peer.name, &peer.report.as_ref().ok()?.keys)));
        let hosts = Vec::from_iter([(&facts.node, &facts.keys)].into_iter().chain(reported));
        for path in BTreeSet::from_iter(hosts.iter().flat_map(|(_, keys)| differences(&facts.keys, keys))) {
            let agreeing = |keys: &Keys| {
                let same = hosts.iter().filter(|(_, other)| !differences(keys, other).contains(&path));
                Vec::from_iter(same.map(|(name, _)| *name))
            };
            let most = hosts.iter().rev().map(|(_, keys)| agreeing(keys)).max_by_key(Vec::len).unwrap_or_default();
            let odd = list(hosts.iter().map(|(name, _)| *name).filter(|name| !most.contains(name)));
            let (shown, has_majority) = (path.display(), most.len() * 2 > hosts.len());
            let remedy = match most.first().filter(|_| has_majority) {
                Some(good) => {
                    format!("on {odd}: keep a copy of {shown}, replace it with that of {good}, then {RESTART}")
                }
                None => format!(
                    "find the host on which it was changed. There keep a copy of it, replace it with another host's, then {RESTART}"
                ),
            };
            self.fault(
                "keys-differ",
                format!("the keys in {shown} on {odd} differ from those on {}", list(most)),
                remedy,
            );
        }
    }

    /// Returns whether one is under way.
    fn rotation(&mut self, facts: &Facts) -> bool {
        let Some((progress, cluster)) = facts.records.as_ref().and_then(|it| it.rotation.as_ref()).zip(facts.cluster())
        else {
            return false;
        };
        let (rotation, late) = (&progress.rotation, progress.awaited_members(cluster));
        let problem = format!(
            "the rotation of {}, begun {} ago, is not finished",
            rotation.names(),
            clock::age(rotation.started)
        );
        let remedy = match late.first() {
            Some(member) => format!("on {}: run `agent rotate`, if it does not follow by itself", member.label()),
            None if progress.has_ended() => return false,
            None => "`agent rotate status` says what is next".into(),
        };
        match rotation.phase.is_last() && !progress.is_settled {
            true if late.is_empty() => self.fault("old-credentials", problem, "run `agent rotate`"),
            true => self.fault("old-credentials", format!("{problem}, so dropped keys still work"), remedy),
            false => self.warn("rotation", problem, remedy),
        }
        true
    }

    fn peer(&mut self, Peer { name, report, components, clock_skew }: &Peer) {
        let there = |finding: &Finding| Finding {
            kind: finding.kind.clone(),
            problem: format!("{name}: {}", finding.problem),
            remedy: format!("on {name}: {}", finding.remedy),
        };
        match report {
            Ok(report) => {
                self.faults.extend(report.faults.iter().map(there));
                self.warnings.extend(report.warnings.iter().map(there));
            }
            Err(why) => {
                let unseen =
                    components.iter().filter(|it| it.health == Health::Unknown).map(|it| format!(", {}", it.name));
                self.unchecked.push(format!("the disks, files, keys{} of {name}: {why}", String::from_iter(unseen)));
                let remedy = format!("on {name}: {RESTART_COMPONENT}");
                components.iter().for_each(|component| self.component(component, &format!(" on {name}"), &remedy));
            }
        }
        if clock_skew.as_secs().abs() > CLOCK_SECONDS {
            let problem = format!("the clock of {name} differs from this host's by {} s", clock_skew.as_secs().abs());
            self.warn("clock", problem, "run a time service such as chrony on every host");
        }
    }
}
