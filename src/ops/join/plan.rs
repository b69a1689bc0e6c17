//! Which members are removed for a joining host, and its steps.

use std::collections::BTreeMap;

use anyhow::Result;

use super::learner;
use crate::{
    base::{Refusal, refuse_unless},
    driver::Plan,
    etcd::{Cluster, Member},
    fleet::{Disruption, refusals},
    node::{Local, Milestone},
    steps::{self, Install, MemberRef},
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
    /// The dead members that `recovery.evictAfter` allows to remove, with each one's Node.
    pub evictable: BTreeMap<u64, String>,
}

#[derive(Debug, PartialEq)]
pub enum Course {
    /// Its data is a voter's.
    ComeBack,
    /// Its data is a learner's, from an interrupted join.
    CatchUp,
    Afresh {
        to_remove: Vec<MemberRef>,
    },
}

pub fn name_is_taken(name: &str) -> Refusal {
    Refusal::new(format!(
        "`{name}` is a running member with this host's name or address; rename this host, or run `agent leave` on that one"
    ))
}

pub fn decide(facts: &Facts) -> Result<Course, Refusal> {
    let Facts { joiner, local, cluster, .. } = facts;
    refuse_unless!(cluster.has_quorum(), refusals::no_quorum(cluster));
    let own = local.owner().filter(|owner| owner.cluster == cluster.id).and_then(|owner| cluster.member(owner.member));
    if let Some(own) = own.filter(|own| own.peer_urls.contains(&joiner.peer_url)) {
        return Ok(if own.learner { Course::CatchUp } else { Course::ComeBack });
    }

    let mut after = cluster.clone();
    let mut to_remove = Vec::new();
    for member in &cluster.members {
        let is_predecessor =
            member.matches(&joiner.name, &joiner.peer_url) || own.is_some_and(|own| own.id == member.id);
        let label = member.label();
        if is_predecessor {
            refuse_unless!(member.status.is_none(), name_is_taken(label));
        } else if member.learner {
            let is_syncing = format!(
                "the learner {label} is still catching up, and etcd takes one at a time; try again once `agent join` has finished there"
            );
            refuse_unless!(member.status.is_none(), Refusal::temporary(is_syncing));
        } else if member.status.is_some() || !facts.evictable.contains_key(&member.id) {
            continue;
        }
        let remedy = "start the other members first";
        refuse_unless!(after.survives_removing(member.id), refusals::would_lose_quorum(label, remedy));
        after.members.retain(|other| other.id != member.id);
        to_remove.push(MemberRef::from(member));
    }
    // etcd takes no learner while a voter is out of touch.
    refuse_unless!(after.unhealthy_members().is_empty(), refusals::not_serving(&after.unhealthy_members()));
    Ok(Course::Afresh { to_remove })
}

impl Course {
    /// The members that etcd will find when it first starts here.
    pub fn initial_cluster(&self, facts: &Facts) -> Option<String> {
        let going = match self {
            Self::Afresh { to_remove } => to_remove.as_slice(),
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

    pub fn plan(&self, facts: &Facts, install: &Install) -> Plan {
        let local = &facts.local;
        let mut plan = install.prepare(Plan::new("join"), !local.is_blank(), Some(steps::bind_kubelet_client(false)));
        let mut install = install.clone();
        if let Self::Afresh { to_remove } = self {
            if !local.is_blank() {
                plan = plan
                    .then([steps::park(Disruption::Accepted)])
                    .then([steps::remove_manifests()])
                    .then([steps::set_data_aside()]);
                install = install.after_parking();
            }
            for who in to_remove {
                let node = facts.evictable.get(&who.id).filter(|node| **node != facts.joiner.node);
                // The member first: while its Node stands, a rerun can still tell how long it has been dead.
                plan =
                    plan.then([steps::remove_member(who.clone(), false)]).then(node.cloned().map(steps::delete_node));
            }
            plan = plan
                .then(facts.has_node.then(|| steps::delete_node(facts.joiner.node.clone())))
                .then([steps::prepare_data()]);
        } else if local.parked {
            plan = plan.then([steps::remove_manifests()]);
            install = install.after_parking();
        }
        plan = match self {
            Self::ComeBack => plan.then([install.start()]),
            _ => plan.then([learner::add_learner()]).then([install.start()]).then([learner::promote()]),
        };
        let plan = plan
            .then([steps::unlock()])
            .then(install.meanwhile())
            .then([steps::mark_node(), install.confirm_stable(), steps::record_host()])
            .then([steps::spread_dns(true).marking(Milestone::HostIsSetUp)]);
        install.addons(plan, true)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::{driver::Step, etcd::members::quorum};

    fn facts(states: &str, name: &str, address: u64, local: Local) -> Facts {
        let joiner =
            Joiner { name: name.into(), peer_url: format!("https://10.0.0.{address}:2380"), node: name.into() };
        Facts { joiner, local, cluster: Cluster::sketch(states), has_node: false, evictable: BTreeMap::new() }
    }

    #[test]
    fn only_the_exact_dead_predecessor_and_dead_learners_are_removed() {
        let afresh = |ids: &[u64]| {
            Ok(Course::Afresh { to_remove: ids.iter().map(|&id| MemberRef { id, label: format!("cp{id}") }).collect() })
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
            (facts("Lss", "cp2", 9, blank()), Err("`cp2` is a running member")),
            (facts("Ly", "cp3", 3, blank()), Err("the learner cp2")),
            (facts("Lds", "cp4", 4, blank()), Err("cp2 is not serving")),
            (Facts { evictable: [(2, "cp2".into())].into(), ..facts("Lds", "cp4", 4, blank()) }, afresh(&[2])),
            (facts("ad", "cp2", 2, blank()), Err("no quorum: cp1, cp2 are")),
        ] {
            match (decide(&facts), expected) {
                (Err(refusal), Err(part)) => assert!(refusal.to_string().contains(part), "{refusal}"),
                (found, expected) => assert_eq!(found.ok(), expected.ok(), "{facts:?}"),
            }
        }
    }

    /// Does to a model of the cluster what a step does to the real one.
    fn play(step: &Step, facts: &mut Facts) {
        let members = &mut facts.cluster.members;
        let own = members.iter().position(|member| member.peer_urls.contains(&facts.joiner.peer_url));
        match (step.name, own) {
            ("remove-member", _) => members.retain(|it| !step.description.ends_with(&format!(" {}", it.name))),
            ("add-learner", None) => {
                let (name, peer_urls) = (facts.joiner.name.clone(), vec![facts.joiner.peer_url.clone()]);
                let id = members.iter().map(|member| member.id).max().unwrap().max(50) + 1;
                members.push(Member { id, name, peer_urls, ..Cluster::sketch("x").members.remove(0) });
            }
            ("set-data-aside", _) => facts.local = Local::blank(),
            ("swap", Some(own)) => {
                facts.local = Local::member(facts.cluster.id, members[own].id);
                members[own].status = Cluster::sketch("s").members.remove(0).status;
            }
            ("promote", Some(own)) => members[own].learner = false,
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
                    prop_assert!(is_quorate(&facts.cluster), "after {step:?}");
                    prop_assert!(alive.iter().all(|&id| facts.cluster.member(id).is_some()), "after {step:?}");
                }
            }
            prop_assert_eq!(decide(&facts), Ok(Course::ComeBack));
        }
    }
}
