//! Which members make way for a joining host, and its steps.

use std::collections::BTreeMap;

use crate::{
    engine::Plan,
    etcd::{Cluster, Member},
    ops::{
        Refusal,
        install::Install,
        local::Local,
        refusal::require,
        steps::{Step, Who},
    },
};

#[derive(Clone, Debug)]
pub struct Joiner {
    pub name: String,
    pub peer_url: String,
    pub node: String,
}

#[derive(Clone, Debug)]
pub struct Facts {
    pub joiner: Joiner,
    pub local: Local,
    /// Silent learners and namesakes in it have been silent for a while.
    pub cluster: Cluster,
    pub has_node: bool,
    /// By the config's leave, with each one's Node.
    pub evictable: BTreeMap<u64, String>,
}

#[derive(Debug, PartialEq)]
pub enum Course {
    /// Its data is a voter's.
    ComeBack,
    /// Its data is a learner's, from an interrupted join.
    CatchUp,
    Afresh {
        making_way: Vec<Who>,
    },
}

pub fn decide(facts: &Facts) -> Result<Course, Refusal> {
    let Facts { joiner, local, cluster, .. } = facts;
    require(cluster.has_quorum(), || Refusal::NoQuorum(cluster.ailing()))?;
    let own = local.owner().filter(|owner| owner.cluster == cluster.id).and_then(|owner| cluster.member(owner.member));
    if let Some(own) = own.filter(|own| own.peer_urls.contains(&joiner.peer_url)) {
        return Ok(if own.learner { Course::CatchUp } else { Course::ComeBack });
    }

    let mut after = cluster.clone();
    let mut making_way = Vec::new();
    for member in &cluster.members {
        let is_predecessor =
            member.matches(&joiner.name, &joiner.peer_url) || own.is_some_and(|own| own.id == member.id);
        let label = || member.label().to_owned();
        if is_predecessor {
            require(member.pulse.is_none(), || Refusal::Namesake(label()))?;
        } else if member.learner {
            require(member.pulse.is_none(), || Refusal::LearnerSyncing(label()))?;
        } else if member.pulse.is_some() || !facts.evictable.contains_key(&member.id) {
            continue;
        }
        let remedy = "bring the other members back first";
        require(after.survives_removing(member.id), || Refusal::WouldLoseQuorum { member: label(), remedy })?;
        after.members.retain(|other| other.id != member.id);
        making_way.push(Who::from(member));
    }
    // etcd takes no learner while a voter is out of touch.
    require(after.ailing().is_empty(), || Refusal::Ailing(after.ailing()))?;
    Ok(Course::Afresh { making_way })
}

impl Course {
    /// The members that etcd will find when it first starts here.
    pub fn initial_cluster(&self, facts: &Facts) -> Option<String> {
        let going = match self {
            Self::Afresh { making_way } => making_way.as_slice(),
            _ if facts.local.started || facts.local.parked => return None,
            _ => &[],
        };
        let stays =
            |m: &&Member| !going.iter().any(|who| who.id == m.id) && !m.peer_urls.contains(&facts.joiner.peer_url);
        let others = facts
            .cluster
            .members
            .iter()
            .filter(stays)
            .flat_map(|m| m.peer_urls.iter().map(|url| format!("{}={url}", m.name)));
        Some(Vec::from_iter(others.chain([format!("{}={}", facts.joiner.name, facts.joiner.peer_url)])).join(","))
    }

    pub fn plan(&self, facts: &Facts, install: &Install) -> Plan<Step> {
        let local = &facts.local;
        let mut plan = install.prepare(Plan::new("join"), !local.is_blank(), Some(Step::BindKubeletClient));
        let mut install = install.clone();
        if let Self::Afresh { making_way } = self {
            if !local.is_blank() {
                plan = plan.then([Step::Park]).then([Step::RemoveManifests]).then([Step::SetDataAside]);
                install = install.after_parking();
            }
            for who in making_way {
                let node = facts.evictable.get(&who.id).filter(|node| **node != facts.joiner.node);
                // The member first: while its Node stands, a rerun can still tell how long it has been dead.
                plan = plan
                    .then([Step::RemoveMember { who: who.clone(), regardless: false }])
                    .then(node.cloned().map(Step::DeleteNode));
            }
            plan = plan
                .then(facts.has_node.then(|| Step::DeleteNode(facts.joiner.node.clone())))
                .then([Step::PrepareData]);
        } else if local.parked {
            plan = plan.then([Step::RemoveManifests]);
            install = install.after_parking();
        }
        plan = match self {
            Self::ComeBack => plan.then([install.start()]),
            _ => plan.then([Step::AddLearner]).then([install.start()]).then([Step::Promote]),
        };
        let plan = plan
            .then([Step::Unlock])
            .then(install.meanwhile())
            .then([Step::MarkNode, Step::RecordHost])
            .then([Step::SpreadDns { joining: true }]);
        install.addons(plan, true)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::etcd::members::quorum;

    fn facts(states: &str, name: &str, address: u64, local: Local) -> Facts {
        let joiner =
            Joiner { name: name.into(), peer_url: format!("https://10.0.0.{address}:2380"), node: name.into() };
        Facts { joiner, local, cluster: Cluster::sketch(states), has_node: false, evictable: BTreeMap::new() }
    }

    #[test]
    fn only_the_exact_dead_predecessor_and_dead_learners_make_way() {
        let afresh = |ids: &[u64]| {
            Ok(Course::Afresh { making_way: ids.iter().map(|&id| Who { id, label: format!("cp{id}") }).collect() })
        };
        let blank = Local::blank;
        for (facts, expected) in [
            (facts("L", "cp2", 2, blank()), afresh(&[])),
            (facts("dLssssssss", "cp1", 1, blank()), afresh(&[1])),
            (facts("dLs", "cp1", 9, blank()), afresh(&[1])),
            (facts("dLs", "new", 1, blank()), afresh(&[1])),
            (facts("Lx", "cp3", 3, blank()), afresh(&[2])),
            (facts("Ls", "cp3", 3, Local::member(1, 3)), afresh(&[])),
            (facts("Lsd", "cp3", 3, Local::member(2, 3)), afresh(&[3])),
            (facts("Lsd", "cp3", 3, Local::member(1, 3)), Ok(Course::ComeBack)),
            (facts("Ly", "cp2", 2, Local::member(1, 2)), Ok(Course::CatchUp)),
            (facts("Lss", "cp2", 9, blank()), Err(Refusal::Namesake("cp2".into()))),
            (facts("Ly", "cp3", 3, blank()), Err(Refusal::LearnerSyncing("cp2".into()))),
            (facts("Lds", "cp4", 4, blank()), Err(Refusal::Ailing(vec!["cp2".into()]))),
            (Facts { evictable: [(2, "cp2".into())].into(), ..facts("Lds", "cp4", 4, blank()) }, afresh(&[2])),
            (facts("ad", "cp2", 2, blank()), Err(Refusal::NoQuorum(vec!["cp1".into(), "cp2".into()]))),
        ] {
            assert_eq!(decide(&facts), expected, "{facts:?}");
        }
    }

    /// Does to a model of the cluster what a step does to the real one.
    fn play(step: &Step, facts: &mut Facts) {
        let members = &mut facts.cluster.members;
        let own = members.iter().position(|member| member.peer_urls.contains(&facts.joiner.peer_url));
        match (step, own) {
            (Step::RemoveMember { who, .. }, _) => members.retain(|member| member.id != who.id),
            (Step::AddLearner, None) => {
                let (name, peer_urls) = (facts.joiner.name.clone(), vec![facts.joiner.peer_url.clone()]);
                let id = members.iter().map(|member| member.id).max().unwrap().max(50) + 1;
                members.push(Member { id, name, peer_urls, ..Cluster::sketch("x").members.remove(0) });
            }
            (Step::SetDataAside, _) => facts.local = Local::blank(),
            (Step::Swap(_), Some(own)) => {
                facts.local = Local::member(facts.cluster.id, members[own].id);
                members[own].pulse = Cluster::sketch("s").members.remove(0).pulse;
            }
            (Step::Promote, Some(own)) => members[own].learner = false,
            _ => {}
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), cases: 5000, ..Default::default() })]

        #[test]
        fn no_join_costs_quorum_wherever_it_is_killed_and_replanning_changes_no_member(
            states in "[sssd]{0,4}L[sssd]{0,2}[xy]?", name in 1u64..9, address in 1u64..9, data in 0u64..3,
            evict: bool, killed_at in 0usize..20,
        ) {
            let local = if data == 0 { Local::blank() } else { Local::member(data, address) };
            let mut facts = facts(&states, &format!("cp{name}"), address, local);
            let is_quorate = |cluster: &Cluster| cluster.serving().count() >= quorum(cluster.voters().count());
            if evict {
                facts.evictable = facts.cluster.members.iter().map(|member| (member.id, member.name.clone())).collect();
            }
            let alive = Vec::from_iter(facts.cluster.serving().map(|member| member.id));
            if !is_quorate(&facts.cluster) || decide(&facts).is_err() {
                return Ok(());
            }
            for steps in [killed_at, usize::MAX] {
                let plan = decide(&facts).unwrap().plan(&facts, &Install::default());
                for step in plan.steps().take(steps) {
                    play(step, &mut facts);
                    prop_assert!(is_quorate(&facts.cluster), "after {step}");
                    prop_assert!(alive.iter().all(|&id| facts.cluster.member(id).is_some()), "after {step}");
                }
            }
            prop_assert_eq!(decide(&facts), Ok(Course::ComeBack));
        }
    }
}
