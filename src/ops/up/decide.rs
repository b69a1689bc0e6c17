//! What `up` does about what it finds, and why.

use std::time::Duration;

use anyhow::Result;

use crate::{
    base::{Refusal, refuse, refuse_unless},
    config::Recovery,
    etcd::{
        Cluster,
        data::{Data, Owner},
        members::quorum,
    },
    fleet::{BackupState, refusals},
    node::{Intent, Lifecycle, Local, Stage},
};

#[derive(Clone, Debug)]
pub struct Facts {
    pub local: Local,
    /// Whether this is the first control-plane host under `nodes`: the only one that may found a cluster.
    pub is_first: bool,
    pub has_ticket: bool,
    /// What a host with data and credentials sees, the latest first.
    pub clusters: Vec<Cluster>,
    /// Of this host's data, if no member of its cluster answers.
    pub revision_on_disk: Option<i64>,
    /// What a host without them sees.
    pub outside: Outside,
    pub backups: BackupState,
    pub quiet_for: Duration,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Outside {
    pub api: bool,
    pub etcd: bool,
    /// Listed control-plane hosts that are up and refuse connections to etcd, counting this one.
    pub without_etcd: usize,
    pub listed: usize,
}

impl Outside {
    /// Silence proves nothing: a living cluster has a majority, so only a majority without etcd rules one out.
    pub fn rules_out_a_cluster(&self) -> bool {
        !self.api && !self.etcd && self.without_etcd >= quorum(self.listed)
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
    local.require_data_in_sight()?;
    if let Some((intent, decision)) = interrupted(facts)? {
        return because(decision, format!("`agent {}` was interrupted here, so it is resumed", intent.command()));
    }
    if local.lifecycle == Lifecycle::Left {
        return because(Decision::StayOut, "this host has left the cluster");
    }
    match local.data {
        Data::Of(owner) if local.started || local.parked => with_data(facts, owner),
        _ => without_data(facts, recovery),
    }
}

/// This needs only the local facts. Such a host may have only some of its keys, so it cannot ask a cluster.
pub fn resumes_install(facts: &Facts) -> bool {
    matches!(interrupted(facts), Ok(Some((Intent::Bootstrap { .. } | Intent::Join | Intent::Restore { .. }, _))))
}

/// Resumes a bootstrap or a restore only if it has written etcd data. Otherwise `up` checks again that no cluster exists.
fn interrupted(Facts { local, clusters, .. }: &Facts) -> Result<Option<(&Intent, Decision)>, Refusal> {
    let Some(intent) = local.intent() else { return Ok(None) };
    let was_removed = |owner: Owner| {
        clusters.iter().any(|it| it.id == owner.cluster && it.has_quorum() && it.member(owner.member).is_none())
    };
    let is_member = local.owner().is_some_and(|owner| !was_removed(owner));
    let decision = match intent {
        Intent::Bootstrap { .. } if local.data != Data::None => Decision::Bootstrap,
        Intent::Addons { after } if is_member && !local.parked && after == "join" => Decision::Join,
        Intent::Addons { .. } if is_member && !local.parked => Decision::Bootstrap,
        Intent::Restore { .. } if local.has_placed_data() => Decision::Restore,
        Intent::Recover { stage, .. }
            if local.has_placed_data() || (local.data == Data::None && *stage >= Stage::SettingAside) =>
        {
            Decision::Recover
        }
        Intent::Join if !local.is_blank() => Decision::Join,
        Intent::Upgrade { .. } if is_member && !local.parked => Decision::Upgrade,
        Intent::Leave => Decision::Leave,
        Intent::Reset => {
            refuse!(refusals::cannot_tell(format!("`agent reset` was interrupted here; {}", intent.remedy())))
        }
        _ => return Ok(None),
    };
    Ok(Some((intent, decision)))
}

fn with_data(facts: &Facts, owner: Owner) -> Verdict {
    let at = |cluster: &Cluster| cluster.statuses().next().map(|status| status.url.clone()).unwrap_or_default();
    let (own, other): (Vec<_>, Vec<_>) = facts.clusters.iter().partition(|cluster| cluster.id == owner.cluster);
    let own = own.first().filter(|cluster| cluster.has_quorum());
    if let Some(other) = other.first() {
        refuse_unless!(
            facts.revision_on_disk.is_none_or(|own| own <= other.revision()),
            refusals::data_is_later(other)
        );
        let is_latest = own.is_some_and(|own| own.revision() > other.revision());
        refuse_unless!(
            is_latest,
            "two clusters answer behind one endpoint: this host's data is of {:x}, and {:x} answers at {}. \
             Run `agent stop --lose-quorum` and then `agent join` on the hosts from before the restore",
            owner.cluster,
            other.id,
            at(other)
        );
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
    let Facts { outside, backups, local, .. } = facts;
    if outside.api {
        return match backups {
            _ if facts.has_ticket => because(Decision::Join, "the cluster answers, so this host joins by its ticket"),
            BackupState::Backups(_) => because(Decision::Join, "the cluster answers, so this host joins"),
            BackupState::NotConfigured => {
                Err(refusals::cannot_tell("the cluster answers, but joining needs backup.repository or --ticket"))
            }
            BackupState::Unknown(why) => {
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
        return because(
            Decision::Wait,
            "no cluster answers, and only the first control-plane host under `nodes` may create one",
        );
    }
    if !outside.rules_out_a_cluster() {
        let Outside { without_etcd, listed, .. } = outside;
        return because(
            Decision::Wait,
            format!(
                "only {without_etcd} of {listed} hosts are known to run no etcd, so a cluster may be running on the others"
            ),
        );
    }
    let never_ran = local.is_blank() || local.intent() == Some(&Intent::Bootstrap { has_run: false });
    match backups {
        BackupState::Empty if never_ran => {
            because(Decision::Bootstrap, "there is no cluster and no backup of one, so this host bootstraps")
        }
        BackupState::Empty => Err(refusals::cannot_tell("this host has lost its data, and there is no backup")),
        BackupState::Backups(_) if !recovery.auto_restore => {
            refuse!("the cluster is gone and has backups; run `agent restore` on one host, or set recovery.autoRestore")
        }
        BackupState::Backups(_) if facts.quiet_for >= recovery.restore_grace => {
            because(Decision::Restore, "no member has answered and no backup has arrived, so this host restores")
        }
        BackupState::Backups(_) => {
            because(Decision::Wait, "the cluster seems gone; it is restored if nothing answers during the grace period")
        }
        BackupState::NotConfigured => Err(refusals::cannot_tell(
            "without backup.repository, `up` cannot tell whether the cluster is new or lost; use `agent bootstrap`",
        )),
        BackupState::NoRepository => {
            because(Decision::Wait, "the repository is not there; if this cluster is new, run `agent backup init`")
        }
        BackupState::Unknown(why) => because(Decision::Wait, format!("the repository cannot be read: {why}")),
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::{Decision::*, *};

    const GRACE: Duration = Duration::from_secs(60);

    fn decision(facts: &Facts, auto_restore: bool) -> Option<Decision> {
        let recovery =
            Recovery { auto_restore, restore_grace: GRACE, patience: GRACE, evict_after: None, repairs_itself: true };
        decide(facts, &recovery).ok().map(|(decision, _)| decision)
    }

    fn restore(stage: Stage) -> Intent {
        Intent::restore(crate::node::Restoring::of("ab12")).at(stage)
    }

    fn blank(backups: BackupState) -> Facts {
        let outside = Outside { without_etcd: 2, listed: 3, ..Outside::default() };
        Facts {
            local: Local::blank(),
            is_first: true,
            has_ticket: false,
            clusters: Vec::new(),
            revision_on_disk: None,
            outside,
            backups,
            quiet_for: GRACE,
        }
    }

    #[test]
    fn each_finding_has_its_answer() {
        let backups = || blank(BackupState::Backups("a".into()));
        let seeing = |outside| Facts { outside, ..backups() };
        let member = |local, clusters| Facts { local, clusters, ..backups() };
        let other = || Cluster { id: 2, ..Cluster::sketch("L") };
        for (facts, auto_restore, expected) in [
            (blank(BackupState::Empty), false, Some(Bootstrap)),
            (Facts { is_first: false, ..blank(BackupState::Empty) }, false, Some(Wait)),
            (blank(BackupState::NoRepository), true, Some(Wait)),
            (blank(BackupState::Unknown("locked".into())), true, Some(Wait)),
            (backups(), false, None),
            (backups(), true, Some(Restore)),
            (Facts { quiet_for: GRACE / 2, ..backups() }, true, Some(Wait)),
            (seeing(Outside { without_etcd: 1, listed: 3, ..Outside::default() }), true, Some(Wait)),
            (seeing(Outside { etcd: true, ..backups().outside }), true, Some(Wait)),
            (seeing(Outside { api: true, ..backups().outside }), true, Some(Join)),
            (member(Local { missing_volume: Some("/data".into()), ..Local::blank() }, vec![]), true, None),
            (member(Local::member(1, 1), vec![Cluster::sketch("Lss")]), true, Some(Start)),
            (member(Local::member(1, 1), vec![]), true, Some(Start)),
            (member(Local::member(1, 9), vec![Cluster::sketch("Lss")]), true, Some(Join)),
            (member(Local::member(1, 1), vec![other()]), true, None),
            (
                member(Local::member(1, 1).interrupted(Intent::Upgrade { is_swapping: true }), vec![]),
                true,
                Some(Upgrade),
            ),
            (member(Local::member(1, 1).interrupted(restore(Stage::Placing)), vec![]), false, Some(Restore)),
            (member(Local::member(1, 1).interrupted(restore(Stage::Preparing)), vec![]), false, Some(Start)),
            (
                member(Local::member(1, 1).interrupted(Intent::recover().at(Stage::Preparing)), vec![]),
                false,
                Some(Start),
            ),
            (member(Local::blank().interrupted(Intent::recover().at(Stage::Placing)), vec![]), false, Some(Recover)),
            (
                member(
                    Local::member(1, 9).interrupted(Intent::Upgrade { is_swapping: true }),
                    vec![Cluster::sketch("Lss")],
                ),
                true,
                Some(Join),
            ),
        ] {
            assert_eq!(decision(&facts, auto_restore), expected, "{facts:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), cases: 5000, ..Default::default() })]

        /// Each other host runs etcd or not, and is in sight or not.
        #[test]
        fn no_cluster_is_founded_while_a_majority_runs_etcd(
            others in prop::collection::vec(any::<(bool, bool)>(), 0..7), backups: bool, interrupted in 0usize..3,
        ) {
            let seen = |runs| others.iter().filter(|host| **host == (runs, true)).count();
            let outside = Outside { api: false, etcd: seen(true) > 0, without_etcd: seen(false) + 1, listed: others.len() + 1 };
            let backups = if backups { BackupState::Backups("a".into()) } else { BackupState::Empty };
            let intent = [Intent::Bootstrap { has_run: false }, restore(Stage::Placing), Intent::Renew][interrupted].clone();
            let facts = Facts { outside, local: Local::blank().interrupted(intent), ..blank(backups) };
            let alive = others.iter().filter(|(runs, _)| *runs).count() >= quorum(outside.listed);
            prop_assert!(!alive || !matches!(decision(&facts, true), Some(Bootstrap | Restore)));
        }
    }
}
