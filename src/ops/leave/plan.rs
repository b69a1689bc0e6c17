//! Whether a host may stop, leave or be erased, and the steps.

use anyhow::Result;

use super::erase::erase;
use crate::{
    base::{Refusal, refuse_unless},
    driver::{Plan, Recovery, Step},
    etcd::{Cluster, Member, data::Data},
    fleet::{Disruption, Quorum, refusals},
    node::{Intent, Local},
    steps,
};

/// What the operator has said may be lost.
#[derive(Clone, Copy, Debug, Default)]
pub struct Accepting {
    pub lost_quorum: bool,
    pub lost_data: bool,
}

#[derive(Clone, Debug)]
pub struct Facts {
    pub local: Local,
    /// `None` on a host that has no credentials for etcd.
    pub quorum: Option<Quorum>,
    pub own: Option<Member>,
    pub is_own_member_down: bool,
    pub node: String,
}

const LOSE_QUORUM: &str = "start the other members first, or pass --lose-quorum";

/// For a member that goes down without being removed.
fn guard_quorum(facts: &Facts, accepting: Accepting) -> Result<Disruption, Refusal> {
    match (&facts.quorum, &facts.own) {
        (Some(Quorum::Held(cluster)), Some(own)) if !own.learner && !facts.is_own_member_down => {
            if cluster.survives_stopping(own.id) {
                return Ok(Disruption::Stop);
            }
            refuse_unless!(accepting.lost_quorum, refusals::would_lose_quorum(own.label(), LOSE_QUORUM));
        }
        (Some(quorum), _) if quorum.may_depend_on_this_host() => refuse_unless!(
            accepting.lost_quorum,
            "cannot tell whether the cluster has quorum: its members are slow or unreachable. It may need this member; {LOSE_QUORUM}"
        ),
        _ => {}
    }
    Ok(Disruption::Accepted)
}

pub fn stop(facts: &Facts, accepting: Accepting) -> Result<Plan, Refusal> {
    let disruption = guard_quorum(facts, accepting)?;
    let guarded = facts.own.as_ref().filter(|_| disruption == Disruption::Stop);
    Ok(Plan::new("stop")
        .then(guarded.map(|own| steps::hand_over(own.into())))
        .then(guarded.map(|own| steps::confirm_safe(own, disruption)))
        .then((facts.local.started || !facts.is_own_member_down).then(|| steps::park(disruption))))
}

fn last_copy() -> Refusal {
    Refusal::new(
        "this host may hold the last copy of the cluster's data; take a backup, then use `agent reset --yes --lose-data`",
    )
}

/// The cluster, if another member is seen to serve its data.
fn served_elsewhere(facts: &Facts) -> Result<&Cluster, Refusal> {
    let cluster = facts.quorum.as_ref().ok_or_else(refusals::not_installed)?.held()?;
    let is_other = |member: &Member| facts.own.as_ref().is_none_or(|own| own.id != member.id);
    if cluster.members.iter().any(|member| is_other(member) && cluster.is_corrupt(member.id)) {
        refusals::alarm(cluster)
            .filter(|_| facts.own.as_ref().is_none_or(|own| !cluster.is_corrupt(own.id)))
            .map_or(Ok(()), Err)?;
    }
    refuse_unless!(cluster.serving().any(|member| is_other(member) && !cluster.is_corrupt(member.id)), last_copy());
    Ok(cluster)
}

fn has_nothing_to_leave(facts: &Facts) -> bool {
    facts.local.is_blank()
        && facts.own.is_none()
        && !matches!(facts.local.intent(), Some(Intent::Leave | Intent::Reset))
}

pub fn leave(operation: &'static str, facts: &Facts, accepting: Accepting) -> Result<Plan, Refusal> {
    let mut plan = Plan::new(operation);
    if has_nothing_to_leave(facts) {
        return Ok(plan);
    }
    let cluster = served_elsewhere(facts)?;
    if let Some(own) = &facts.own {
        let safe = cluster.survives_removing(own.id);
        refuse_unless!(safe || accepting.lost_quorum, refusals::would_lose_quorum(own.label(), LOSE_QUORUM));
        // The API server drains while its etcd still serves, and that etcd votes until it is removed.
        plan = plan
            .then([steps::hand_over(own.into())])
            .then([steps::drain_api()])
            .then([steps::remove_member(own.into(), !safe)]);
    }
    Ok(plan
        .then([steps::park(Disruption::Accepted)])
        .then([end_pods()])
        .then([steps::delete_node(facts.node.clone())])
        .then([steps::set_data_aside()])
        .then([steps::remove_manifests()]))
}

pub fn reset(facts: &Facts, accepting: Accepting) -> Result<Plan, Refusal> {
    let local = &facts.local;
    local.require_data_in_sight()?;
    // An interrupted restore or recovery may have set the only copy aside.
    let has_data =
        local.data != Data::None || matches!(local.intent(), Some(Intent::Restore { .. } | Intent::Recover { .. }));
    let plan = if served_elsewhere(facts).is_ok() || (has_nothing_to_leave(facts) && !has_data) {
        leave("reset", facts, accepting)?
    } else {
        refuse_unless!(accepting.lost_data || !has_data, last_copy());
        let is_alone = facts.quorum.as_ref().and_then(Quorum::cluster).is_some_and(|it| it.voters().count() == 1);
        let disruption = if is_alone { Disruption::Accepted } else { guard_quorum(facts, accepting)? };
        Plan::new("reset").then([steps::park(disruption)])
    };
    Ok(plan.then([steps::unlock()]).then([erase()]))
}

/// A member that serves keeps its Node: that host is alive, and may be running pods.
pub fn remove(cluster: &Cluster, member: &Member, node: Option<String>) -> Result<Plan, Refusal> {
    refuse_unless!(
        cluster.survives_removing(member.id),
        refusals::would_lose_quorum(member.label(), "remove the dead members first")
    );
    Ok(Plan::new("etcd remove")
        .then(member.is_leader().then(|| steps::hand_over(member.into())))
        .then([steps::remove_member(member.into(), false)])
        .then(node.filter(|_| member.status.is_none()).map(steps::delete_node)))
}

/// Once the Node is gone their controllers start them elsewhere, and a kubelet with no API server never hears of it.
fn end_pods() -> Step {
    Step::new("end-pods", "end the pods of this host", Recovery::Keep, async |work| {
        work.session.runtime().await?.remove_all().await
    })
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::etcd::members::quorum;

    /// Of the first member.
    fn facts(states: &str) -> Facts {
        let quorum = Quorum::sketch(states);
        let own = quorum.cluster().and_then(|cluster| cluster.member(1)).cloned();
        Facts {
            local: Local::member(1, 1),
            own,
            quorum: Some(quorum),
            is_own_member_down: states.starts_with('r'),
            node: "cp1".into(),
        }
    }

    #[test]
    fn quorum_and_the_last_copy_go_only_by_their_own_flags() {
        let none = Accepting::default();
        let (quorum, data) = (Accepting { lost_quorum: true, ..none }, Accepting { lost_data: true, ..none });
        for (states, accepting, expected) in [
            ("Lss", none, "stop leave reset"),
            ("Ls", none, "leave reset"),
            ("Lsd", none, ""),
            ("Lsd", data, ""),
            ("Lsd", quorum, "stop leave reset"),
            ("L", none, ""),
            ("L", quorum, "stop"),
            ("L", data, "reset"),
            ("arr", none, "stop"),
            ("arr", data, "stop reset"),
            ("rdd", data, "stop reset"),
            // A member that is slow, this one or another, drops no guard.
            ("dL", none, "leave reset"),
            ("Ld", data, ""),
            ("d", none, ""),
            ("add", data, ""),
            ("add", Accepting { lost_quorum: true, ..data }, "stop reset"),
        ] {
            let facts = facts(states);
            let plans = [stop(&facts, accepting), leave("leave", &facts, accepting), reset(&facts, accepting)];
            let allowed = Vec::from_iter(plans.into_iter().flatten().map(|plan| plan.operation));
            assert_eq!(allowed.join(" "), expected, "{states} {accepting:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), cases: 5000, ..Default::default() })]

        #[test]
        fn no_plan_without_a_flag_costs_quorum(states in "[sssr]{1,7}[xy]?", which in 0..4) {
            let (facts, mut cluster) = (facts(&states), Cluster::sketch(&states));
            let is_quorate = |cluster: &Cluster| cluster.serving().count() >= quorum(cluster.voters().count());
            let plan = match which {
                0 => stop(&facts, Accepting::default()),
                1 => leave("leave", &facts, Accepting::default()),
                2 => reset(&facts, Accepting::default()),
                _ => remove(&cluster, &cluster.members[0], None),
            };
            let (true, Ok(plan)) = (is_quorate(&cluster), plan) else { return Ok(()) };
            for step in plan.steps() {
                match step.name {
                    "remove-member" => cluster.members.retain(|member| member.id != 1),
                    "stop" => cluster.members.iter_mut().filter(|it| it.id == 1).for_each(|own| own.status = None),
                    _ => {}
                }
                prop_assert!(is_quorate(&cluster), "after {step:?}");
            }
        }
    }
}
