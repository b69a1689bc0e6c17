//! Taking a host out: `stop`, `leave`, `reset`, and `etcd remove` for one that cannot do it itself.

use anyhow::Result;

use super::{
    Agent, Refusal, Report, Usage,
    local::Local,
    refusal::require,
    session::Session,
    steps::{Step, Work},
};
use crate::{
    config::{Config, Role},
    engine::Plan,
    etcd::{Cluster, Member, data::Data, records::HostRecord},
    pki,
};

/// What the operator has said may be lost.
#[derive(Clone, Copy, Debug, Default)]
pub struct Accepting {
    pub lost_quorum: bool,
    pub lost_data: bool,
}

#[derive(Clone, Debug)]
struct Facts {
    local: Local,
    /// That of the host's data, or else one that still lists the host.
    cluster: Option<Cluster>,
    own: Option<Member>,
    node: String,
}

const LOSE_QUORUM: &str = "bring the other members back first, or pass --lose-quorum";

async fn observe(session: &Session<'_>, operation: &str) -> Result<Facts> {
    let local = session.local()?;
    let mut cluster = None;
    if session.settings.node.role == Role::ControlPlane && session.has_credentials() {
        session.discover().await;
        cluster = session.lock_if_quorate(operation).await?;
    }
    let own = cluster.as_ref().and_then(|cluster| match local.owner() {
        Some(owner) => cluster.member(owner.member),
        // Without data, a namesake that answers is somebody else.
        None => session.own_member(cluster).filter(|member| member.pulse.is_none()),
    });
    Ok(Facts { own: own.cloned(), local, cluster, node: session.settings.node.name.clone() })
}

async fn run(session: &Session<'_>, plan: &Plan<Step>) -> Result<Report> {
    Work::new(session, &session.host().stage()?, None).run(plan, None).await
}

pub async fn stop(agent: &Agent, accepting: Accepting) -> Result<Report> {
    agent.claim_host()?;
    let session = Session::on_control_plane(agent, "stop")?;
    let plan = plan_stop(&observe(&session, "stop").await?, accepting)?;
    // What is parked says all that `up` needs, and the journal may be telling of something unfinished.
    let report = Work::new(&session, &agent.host.stage()?, None).run_unjournalled(&plan).await?;
    Ok(report.saying("The control plane is stopped until `agent up`.", "The control plane is stopped already."))
}

fn plan_stop(facts: &Facts, accepting: Accepting) -> Result<Plan<Step>, Refusal> {
    let mut plan = Plan::new("stop");
    let own = facts.own.as_ref().filter(|own| own.pulse.is_some() && !own.learner);
    if let Some((cluster, own)) = facts.cluster.as_ref().filter(|cluster| cluster.has_quorum()).zip(own) {
        if cluster.survives_stopping(own.id) {
            plan = plan
                .then([Step::HandOver(own.into())])
                .then((!cluster.is_out_of_space()).then(|| Step::ConfirmSafe(own.into())));
        } else {
            require(accepting.lost_quorum, || Refusal::WouldLoseQuorum {
                member: own.label().into(),
                remedy: LOSE_QUORUM,
            })?;
        }
    }
    Ok(plan.then((facts.local.started || own.is_some()).then_some(Step::Park)))
}

pub async fn leave(agent: &Agent, accepting: Accepting) -> Result<Report> {
    agent.claim_host()?;
    let session = Session::on_control_plane(agent, "leave")?;
    let plan = plan_leave("leave", &observe(&session, "leave").await?, accepting)?;
    let done = format!("{} has left the cluster; its data is set aside.", session.settings.node.name);
    Ok(run(&session, &plan).await?.saying(done, "This host is no member."))
}

fn plan_leave(operation: &'static str, facts: &Facts, accepting: Accepting) -> Result<Plan<Step>, Refusal> {
    let (local, mut plan) = (&facts.local, Plan::new(operation));
    if local.is_blank() && facts.own.is_none() && !local.is_resuming(operation) {
        return Ok(plan);
    }
    let cluster =
        facts.cluster.as_ref().ok_or_else(|| Refusal::NoCluster("neither this host's member nor another".into()))?;
    require(cluster.has_quorum(), || Refusal::NoQuorum(cluster.ailing()))?;
    if let Some(own) = &facts.own {
        require(cluster.serving().any(|other| other.id != own.id), || Refusal::LastCopy)?;
        let safe = cluster.survives_removing(own.id);
        require(safe || accepting.lost_quorum, || Refusal::WouldLoseQuorum {
            member: own.label().into(),
            remedy: LOSE_QUORUM,
        })?;
        // The API server drains while its etcd still serves, and that etcd votes until it is removed.
        plan = plan
            .then([Step::HandOver(own.into())])
            .then([Step::ParkAllButEtcd])
            .then([Step::RemoveMember { who: own.into(), regardless: !safe }]);
    }
    Ok(plan
        .then([Step::Park])
        .then([Step::EndPods])
        .then([Step::DeleteNode(facts.node.clone())])
        .then([Step::SetDataAside])
        .then([Step::RemoveManifests]))
}

pub async fn reset(agent: &Agent, accepting: Accepting) -> Result<Report> {
    agent.claim_host()?;
    // A worker that joined by ticket has no config, and needs none for this.
    let config = agent.config_if_any()?.map_or_else(|| Config::minimal("kubernetes", "localhost"), Ok)?;
    let session = Session::new(agent, agent.current_settings(&config)?, pki::read(&agent.host)?)?;
    let facts = observe(&session, "reset").await?;
    facts.local.require_volume()?;
    let plan = plan_reset(&facts, accepting)?;
    agent.confirm("This deletes the host's etcd data and keys, with all that was set aside.".into())?;
    Ok(run(&session, &plan).await?.saying("This host is blank.", ""))
}

fn plan_reset(facts: &Facts, accepting: Accepting) -> Result<Plan<Step>, Refusal> {
    let local = &facts.local;
    let plan = match plan_leave("reset", facts, accepting) {
        Ok(plan) => plan,
        Err(refusal @ Refusal::WouldLoseQuorum { .. }) => return Err(refusal),
        // Nobody else is seen to have the data.
        Err(_) => {
            require(accepting.lost_data || local.data == Data::None, || Refusal::LastCopy)?;
            Plan::new("reset").then([Step::Park])
        }
    };
    Ok(plan.then([Step::Unlock]).then([Step::Erase]))
}

pub async fn remove(agent: &Agent, name: &str) -> Result<Report> {
    agent.claim_host()?;
    let session = Session::on_control_plane(agent, "etcd remove")?;
    let cluster = session.quorate_cluster().await?;
    session.commit_to(&cluster);
    session.lock(&cluster, "etcd remove").await?;
    let cluster = session.quorate_cluster().await?;
    let is_meant = |member: &&Member| member.label() == name || format!("{:x}", member.id) == name;
    let labels = Vec::from_iter(cluster.members.iter().map(Member::label)).join(", ");
    let member = cluster
        .members
        .iter()
        .find(is_meant)
        .ok_or_else(|| Usage(format!("there is no member `{name}`; there are {labels}")))?;
    let record: Option<HostRecord> = session.etcd()?.store(&cluster).get(&member.name).await?;
    let plan = plan_remove(&cluster, member, record.map(|record| record.node))?;
    let report = Work::new(&session, &agent.host.stage()?, None).run_unjournalled(&plan).await?;
    Ok(report.saying(format!("{name} is no longer a member."), ""))
}

/// A member that serves keeps its Node: that host is alive, and may be running pods.
fn plan_remove(cluster: &Cluster, member: &Member, node: Option<String>) -> Result<Plan<Step>, Refusal> {
    let remedy = "remove the dead members first";
    require(cluster.survives_removing(member.id), || Refusal::WouldLoseQuorum {
        member: member.label().into(),
        remedy,
    })?;
    Ok(Plan::new("etcd remove")
        .then(member.is_leader().then(|| Step::HandOver(member.into())))
        .then([Step::RemoveMember { who: member.into(), regardless: false }])
        .then(node.filter(|_| member.pulse.is_none()).map(Step::DeleteNode)))
}

pub async fn members(agent: &Agent) -> Result<Cluster> {
    let session = Session::on_control_plane(agent, "etcd members")?;
    session.discover().await;
    session.cluster().await
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::etcd::members::quorum;

    /// Of the first member.
    fn facts(states: &str) -> Facts {
        let cluster = Cluster::sketch(states);
        Facts {
            local: Local::member(1, 1),
            own: cluster.member(1).cloned(),
            cluster: Some(cluster),
            node: "cp1".into(),
        }
    }

    #[test]
    fn quorum_and_the_last_copy_go_only_by_their_own_flags() {
        let none = Accepting::default();
        let (quorum, data) = (Accepting { lost_quorum: true, ..none }, Accepting { lost_data: true, ..none });
        for (states, accepting, stop, leave, reset) in [
            ("Lss", none, true, true, true),
            ("Ls", none, false, true, true),
            ("Lsd", none, false, false, false),
            ("Lsd", data, false, false, false),
            ("Lsd", quorum, true, true, true),
            ("L", none, false, false, false),
            ("L", quorum, true, false, false),
            ("L", data, false, false, true),
            ("add", none, true, false, false),
            ("add", data, true, false, true),
        ] {
            let facts = facts(states);
            let allowed =
                [plan_stop(&facts, accepting), plan_leave("leave", &facts, accepting), plan_reset(&facts, accepting)];
            assert_eq!(allowed.map(|plan| plan.is_ok()), [stop, leave, reset], "{states} {accepting:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), cases: 5000, ..Default::default() })]

        #[test]
        fn no_plan_without_a_flag_costs_quorum_and_replanning_is_empty(states in "[sssd]{1,7}[xy]?", which in 0..4) {
            let mut facts = facts(&states);
            let mut cluster = facts.cluster.clone().unwrap();
            let is_quorate = |cluster: &Cluster| cluster.serving().count() >= quorum(cluster.voters().count());
            let plan = |facts: &Facts| match which {
                0 => plan_stop(facts, Accepting::default()),
                1 => plan_leave("leave", facts, Accepting::default()),
                2 => plan_reset(facts, Accepting::default()),
                _ => plan_remove(facts.cluster.as_ref().unwrap(), facts.own.as_ref().unwrap(), None),
            };
            let (true, Ok(steps)) = (is_quorate(&cluster), plan(&facts)) else { return Ok(()) };
            for step in steps.steps() {
                match step {
                    Step::RemoveMember { who, .. } => cluster.members.retain(|member| member.id != who.id),
                    Step::Park => {
                        cluster.members.iter_mut().filter(|member| member.id == 1).for_each(|own| own.pulse = None);
                        facts.local.started = false;
                    }
                    Step::SetDataAside => facts.local = Local::blank(),
                    _ => {}
                }
                prop_assert!(is_quorate(&cluster), "after {step}");
            }
            (facts.own, facts.cluster) = (cluster.member(1).cloned(), Some(cluster));
            prop_assert!(which > 1 || plan(&facts).unwrap().is_empty());
        }
    }
}
