//! What `up` does about what it finds, and why.

use std::time::Duration;

use crate::{
    config::Recovery,
    etcd::{
        Cluster,
        data::{Data, Owner},
        members::quorum,
    },
    ops::{Refusal, backup::Shelf, local::Local, refusal::require},
};

#[derive(Clone, Debug)]
pub struct Facts {
    pub local: Local,
    /// Whether this is the first control-plane host under `nodes`: the only one that may found a cluster.
    pub is_first: bool,
    pub has_ticket: bool,
    /// What a host with data and credentials sees, the latest first.
    pub clusters: Vec<Cluster>,
    /// What a host without them sees.
    pub outside: Outside,
    pub shelf: Shelf,
    pub quiet_for: Duration,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Outside {
    pub api: bool,
    pub etcd: bool,
    /// Listed control-plane hosts that are up and refuse connections to etcd, counting this one.
    pub vacant: usize,
    pub listed: usize,
}

impl Outside {
    /// Silence proves nothing: a living cluster has a majority, so only a majority without etcd rules one out.
    pub fn is_deserted(&self) -> bool {
        !self.api && !self.etcd && self.vacant >= quorum(self.listed)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Decision {
    Start,
    Join,
    Bootstrap,
    Restore,
    Recover,
    Upgrade,
    Leave,
    StayOut,
    Wait,
}

type Verdict = Result<(Decision, String), Refusal>;

fn because(decision: Decision, why: impl Into<String>) -> Verdict {
    Ok((decision, why.into()))
}

pub fn decide(facts: &Facts, recovery: &Recovery) -> Verdict {
    let local = &facts.local;
    local.require_volume()?;
    if let Some((operation, decision)) = interrupted(local)? {
        return because(decision, format!("`agent {operation}` was interrupted here, so it goes on"));
    }
    if local.has_left() {
        return because(Decision::StayOut, "this host has left the cluster");
    }
    match local.data {
        Data::Of(owner) if local.started || local.parked => with_data(facts, owner),
        _ => without_data(facts, recovery),
    }
}

/// One that founds a cluster goes on only once it has its data: until then the host must earn that right afresh.
fn interrupted(local: &Local) -> Result<Option<(&str, Decision)>, Refusal> {
    let Some(operation) = local.unfinished() else { return Ok(None) };
    let decision = match operation {
        "bootstrap" if local.data != Data::None => Decision::Bootstrap,
        "restore" if local.has_placed_data() => Decision::Restore,
        "recover" if local.has_placed_data() => Decision::Recover,
        "join" if !local.is_blank() => Decision::Join,
        "upgrade" if !local.parked => Decision::Upgrade,
        "leave" => Decision::Leave,
        "reset" | "recover" => {
            return Err(Refusal::CannotTell(format!(
                "an `agent {}` was interrupted here; run it again",
                operation.replace("recover", "etcd recover")
            )));
        }
        _ => return Ok(None),
    };
    Ok(Some((operation, decision)))
}

fn with_data(facts: &Facts, owner: Owner) -> Verdict {
    let at = |cluster: &Cluster| cluster.pulses().next().map(|pulse| pulse.url.clone()).unwrap_or_default();
    let (own, other): (Vec<_>, Vec<_>) = facts.clusters.iter().partition(|cluster| cluster.id == owner.cluster);
    let own = own.first().filter(|cluster| cluster.has_quorum());
    if let Some(other) = other.first() {
        let is_latest = own.is_some_and(|own| own.revision() > other.revision());
        require(is_latest, || Refusal::TwoClusters { own: owner.cluster, other: other.id, at: at(other) })?;
        return because(
            Decision::Start,
            format!("this host is a member, but a cluster from before the restore answers at {}", at(other)),
        );
    }
    match own.map(|cluster| cluster.member(owner.member)) {
        Some(Some(member)) if member.learner => because(Decision::Join, "this host is still a learner"),
        Some(Some(member)) if member.is_serving() => because(Decision::Start, "this host is a serving member"),
        Some(Some(_)) => because(Decision::Start, "this host is a member and has its data, so it starts"),
        Some(None) => {
            because(Decision::Join, "the cluster answers, and this host has been removed from it, so it joins")
        }
        None => {
            because(Decision::Start, "this host has data and no cluster serves, so it starts and waits for its peers")
        }
    }
}

fn without_data(facts: &Facts, recovery: &Recovery) -> Verdict {
    let Facts { outside, shelf, local, .. } = facts;
    if outside.api {
        return match shelf {
            _ if facts.has_ticket => because(Decision::Join, "the cluster answers, so this host joins by its ticket"),
            Shelf::Backups(_) => because(Decision::Join, "the cluster answers, so this host joins"),
            Shelf::NotConfigured => {
                Err(Refusal::CannotTell("the cluster answers, but joining needs backup.repository or --ticket".into()))
            }
            Shelf::Unknown(why) => {
                because(Decision::Wait, format!("the cluster answers, but its backups cannot be read: {why}"))
            }
            _ => because(Decision::Wait, "the cluster answers, and has no backup to join from yet"),
        };
    }
    if local.data != Data::None {
        return because(
            Decision::Wait,
            "no cluster answers, and this host has etcd data that it cannot start by itself",
        );
    }
    if outside.etcd {
        return because(Decision::Wait, "etcd runs on another host, but no API server answers yet");
    }
    if !facts.is_first || facts.has_ticket {
        return because(Decision::Wait, "no cluster answers, and it is not for this host to found one");
    }
    if !outside.is_deserted() {
        let Outside { vacant, listed, .. } = outside;
        return because(
            Decision::Wait,
            format!("only {vacant} of {listed} hosts are seen without etcd, so a cluster may be alive out of sight"),
        );
    }
    let never_ran = local.is_blank() || (local.is_resuming("bootstrap") && !local.has_done("await-pods"));
    match shelf {
        Shelf::Empty if never_ran => {
            because(Decision::Bootstrap, "there is no cluster and no backup of one, so this host bootstraps")
        }
        Shelf::Empty => Err(Refusal::CannotTell("this host has lost its data, and there is no backup".into())),
        Shelf::Backups(_) if !recovery.auto_restore => Err(Refusal::RestoreNotAllowed),
        Shelf::Backups(_) if facts.quiet_for >= recovery.restore_grace => {
            because(Decision::Restore, "no member has answered and no backup has arrived, so this host restores")
        }
        Shelf::Backups(_) => {
            because(Decision::Wait, "the cluster seems gone; it is restored if that holds through the grace period")
        }
        Shelf::NotConfigured => Err(Refusal::CannotTell(
            "with no backup.repository, a new cluster looks like a lost one; use `agent bootstrap`".into(),
        )),
        Shelf::NoRepository => {
            because(Decision::Wait, "the repository is not there; if this cluster is new, run `agent backup init`")
        }
        Shelf::Unknown(why) => because(Decision::Wait, format!("the repository cannot be read: {why}")),
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::{Decision::*, *};

    const GRACE: Duration = Duration::from_secs(60);

    fn decision(facts: &Facts, auto_restore: bool) -> Option<Decision> {
        let recovery = Recovery { auto_restore, restore_grace: GRACE, patience: GRACE, evict_after: None };
        decide(facts, &recovery).ok().map(|(decision, _)| decision)
    }

    fn blank(shelf: Shelf) -> Facts {
        let outside = Outside { vacant: 2, listed: 3, ..Outside::default() };
        Facts {
            local: Local::blank(),
            is_first: true,
            has_ticket: false,
            clusters: Vec::new(),
            outside,
            shelf,
            quiet_for: GRACE,
        }
    }

    #[test]
    fn each_finding_has_its_answer() {
        let backups = || blank(Shelf::Backups("a".into()));
        let seeing = |outside| Facts { outside, ..backups() };
        let member = |local, clusters| Facts { local, clusters, ..backups() };
        let other = || Cluster { id: 2, ..Cluster::sketch("L") };
        for (facts, auto_restore, expected) in [
            (blank(Shelf::Empty), false, Some(Bootstrap)),
            (Facts { is_first: false, ..blank(Shelf::Empty) }, false, Some(Wait)),
            (blank(Shelf::NoRepository), true, Some(Wait)),
            (blank(Shelf::Unknown("locked".into())), true, Some(Wait)),
            (backups(), false, None),
            (backups(), true, Some(Restore)),
            (Facts { quiet_for: GRACE / 2, ..backups() }, true, Some(Wait)),
            (seeing(Outside { vacant: 1, listed: 3, ..Outside::default() }), true, Some(Wait)),
            (seeing(Outside { etcd: true, ..backups().outside }), true, Some(Wait)),
            (seeing(Outside { api: true, ..backups().outside }), true, Some(Join)),
            (member(Local { missing_volume: Some("/data".into()), ..Local::blank() }, vec![]), true, None),
            (member(Local::member(1, 1), vec![Cluster::sketch("Lss")]), true, Some(Start)),
            (member(Local::member(1, 1), vec![]), true, Some(Start)),
            (member(Local::member(1, 9), vec![Cluster::sketch("Lss")]), true, Some(Join)),
            (member(Local::member(1, 1), vec![other()]), true, None),
            (member(Local::member(1, 1).interrupted("upgrade", &[]), vec![]), true, Some(Upgrade)),
            (member(Local::member(1, 1).interrupted("restore", &["place-data"]), vec![]), false, Some(Restore)),
        ] {
            assert_eq!(decision(&facts, auto_restore), expected, "{facts:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), cases: 5000, ..Default::default() })]

        /// Each other host runs etcd or not, and is in sight or not.
        #[test]
        fn no_cluster_is_founded_while_a_majority_runs_etcd(
            others in prop::collection::vec(any::<(bool, bool)>(), 0..7), backups: bool, interrupted in "bootstrap|restore|",
        ) {
            let seen = |runs| others.iter().filter(|host| **host == (runs, true)).count();
            let outside = Outside { api: false, etcd: seen(true) > 0, vacant: seen(false) + 1, listed: others.len() + 1 };
            let shelf = if backups { Shelf::Backups("a".into()) } else { Shelf::Empty };
            let facts = Facts { outside, local: Local::blank().interrupted(&interrupted, &[]), ..blank(shelf) };
            let alive = others.iter().filter(|(runs, _)| *runs).count() >= quorum(outside.listed);
            prop_assert!(!alive || !matches!(decision(&facts, true), Some(Bootstrap | Restore)));
        }
    }
}
