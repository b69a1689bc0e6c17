//! Whether this host repairs itself, and how.

use crate::{
    etcd::{Cluster, hashes::Comparison},
    node::repairs::{MOST_TRIES, Remedy, Repairs},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Own {
    Member,
    Worker,
    /// An earlier repair has not finished.
    BeingReplaced,
    /// Stopped, fenced, in maintenance, in another operation or in no cluster: it is as somebody wants it.
    NotOurs,
}

#[derive(Clone, Debug)]
pub struct Facts {
    pub own: Own,
    /// Why etcd cannot open this host's data.
    pub damage: Option<String>,
    pub is_etcd_exiting: bool,
    /// What `up` would repair.
    pub down: Option<String>,
    pub obstacle: Option<String>,
    /// No other control-plane host is known.
    pub is_alone: bool,
    /// If it has quorum.
    pub cluster: Option<Cluster>,
    pub member: Option<u64>,
    pub hashes: Comparison,
    pub quota: Option<u64>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Need {
    Nothing,
    Repair {
        remedy: Remedy,
        cause: String,
    },
    /// It changes nothing.
    Person {
        cause: String,
        why: String,
    },
}

impl Need {
    pub fn remedy(&self) -> Option<Remedy> {
        if let Self::Repair { remedy, .. } = self { Some(*remedy) } else { None }
    }
}

pub fn decide(facts: &Facts, repairs: &Repairs) -> Need {
    let Some((remedy, cause)) = trouble(facts) else {
        let (cause, why) = ("the members of etcd have different data".into(), "nothing shows which is right".into());
        return if facts.hashes == Comparison::Split { Need::Person { cause, why } } else { Need::Nothing };
    };
    let has_given_up = (repairs.recent_tries(remedy) >= MOST_TRIES).then(|| {
        format!(
            "this host has already made {MOST_TRIES} repair attempts in the last {} hours",
            remedy.period().as_secs() / 3600
        )
    });
    let against = match remedy {
        Remedy::ReplaceMember => against_replacing(facts),
        Remedy::Start => against_starting(facts),
        Remedy::Defragment => facts.cluster.as_ref().and_then(|cluster| not_serving(cluster, None)),
    };
    match facts.obstacle.clone().or(against).or(has_given_up) {
        Some(why) => Need::Person { cause, why },
        None => Need::Repair { remedy, cause },
    }
}

fn trouble(facts: &Facts) -> Option<(Remedy, String)> {
    let replace = |cause: &str| Some((Remedy::ReplaceMember, cause.into()));
    let start = || facts.down.clone().map(|cause| (Remedy::Start, cause));
    match (facts.own, &facts.damage, &facts.hashes) {
        (Own::NotOurs, ..) => None,
        (Own::Worker, ..) => start(),
        (Own::BeingReplaced, ..) if facts.member.is_none() || facts.damage.is_some() || !is_voter(facts) => {
            replace("the replacement of this host's etcd member has not finished")
        }
        (_, Some(damage), _) => replace(damage),
        (.., Comparison::OneDiffers(odd)) if Some(*odd) == facts.member => {
            replace("etcd's data on this host differs from that of all other members")
        }
        (Own::BeingReplaced, ..) => Some((Remedy::Start, "a repair of this host has not finished".into())),
        (Own::Member, ..) => lack_of_space(facts).or_else(start),
    }
}

fn is_voter(facts: &Facts) -> bool {
    facts.cluster.as_ref().zip(facts.member).and_then(|(cluster, id)| cluster.member(id)).is_some_and(|it| !it.learner)
}

/// The leader's host sees to it for all.
fn lack_of_space(facts: &Facts) -> Option<(Remedy, String)> {
    let (cluster, quota) = facts.cluster.as_ref().zip(facts.quota)?;
    let is_due = cluster.member(facts.member?)?.is_leader() && cluster.is_near(quota);
    let cause = format!("etcd uses {} MiB of its quota of {} MiB", cluster.largest_database() >> 20, quota >> 20);
    is_due.then_some((Remedy::Defragment, cause))
}

fn not_serving(cluster: &Cluster, except: Option<u64>) -> Option<String> {
    let other = cluster.members.iter().find(|member| Some(member.id) != except && !member.is_serving())?;
    Some(format!("the member {} is not serving either", other.label()))
}

const WAS_REMOVED: &str = "this host has been removed from etcd";

fn against_replacing(facts: &Facts) -> Option<String> {
    let Some(cluster) = &facts.cluster else { return Some("the other members have no quorum without this one".into()) };
    let others_agree =
        facts.hashes == Comparison::Same || facts.member.map(Comparison::OneDiffers).as_ref() == Some(&facts.hashes);
    let others = cluster.serving().filter(|member| Some(member.id) != facts.member).count();
    match () {
        _ if facts.member.is_none() && facts.own == Own::Member => Some(WAS_REMOVED.into()),
        _ if others < 2 => Some("fewer than two other members serve".into()),
        _ if cluster.has_alarm() => Some("etcd has raised an alarm".into()),
        _ if !others_agree => Some("the other members' data is not known to be the same".into()),
        _ => not_serving(cluster, facts.member),
    }
}

fn against_starting(facts: &Facts) -> Option<String> {
    match &facts.cluster {
        _ if facts.own == Own::Worker => None,
        Some(_) if facts.member.is_none() => Some(WAS_REMOVED.into()),
        Some(cluster) if cluster.has_corruption() => Some("etcd has raised the alarm CORRUPT".into()),
        _ if facts.is_etcd_exiting => Some("etcd keeps exiting, and nothing shows that its data is damaged".into()),
        // `up` would wait for a quorum, and keep the operator off this host meanwhile.
        None if !facts.is_alone => Some("etcd has no quorum".into()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::{Remedy::*, *};
    use crate::{base::clock, node::repairs::Attempt};

    /// Of the first member.
    fn facts(states: &str) -> Facts {
        Facts {
            own: Own::Member,
            damage: None,
            is_etcd_exiting: false,
            down: None,
            obstacle: None,
            is_alone: states.len() == 1,
            cluster: Some(Cluster::sketch(states)).filter(Cluster::has_quorum),
            member: Some(1),
            hashes: Comparison::Same,
            quota: Some(1000),
        }
    }

    fn exiting(states: &str) -> Facts {
        Facts { is_etcd_exiting: true, down: Some("etcd".into()), ..facts(states) }
    }

    fn damaged(states: &str) -> Facts {
        Facts { damage: Some("a page".into()), ..exiting(states) }
    }

    fn full(states: &str) -> Facts {
        let mut facts = facts(states);
        facts.cluster.as_mut().unwrap().members[1].status.as_mut().unwrap().size = 900;
        facts
    }

    #[test]
    fn only_one_damaged_member_among_sound_ones_is_replaced() {
        let hashed = |hashes, facts| Facts { hashes, ..facts };
        for (facts, expected) in [
            (facts("Lss"), Ok(None)),
            (damaged("dLs"), Ok(Some(ReplaceMember))),
            (hashed(Comparison::OneDiffers(1), facts("Lss")), Ok(Some(ReplaceMember))),
            (hashed(Comparison::OneDiffers(2), facts("Lss")), Ok(None)),
            (hashed(Comparison::Split, facts("Lss")), Err("which is right")),
            (hashed(Comparison::Split, damaged("dLs")), Err("not known to be the same")),
            (hashed(Comparison::Unknown, damaged("dLs")), Err("not known to be the same")),
            (hashed(Comparison::OneDiffers(2), damaged("dLsss")), Err("not known to be the same")),
            (damaged("dLssd"), Err("cp5 is not serving")),
            (damaged("dda"), Err("no quorum")),
            (damaged("d"), Err("no quorum")),
            (Facts { obstacle: Some("the disk is full".into()), ..damaged("dLs") }, Err("full")),
            (Facts { member: None, ..damaged("Ls") }, Err("removed")),
            (Facts { own: Own::BeingReplaced, member: None, ..facts("Ls") }, Ok(Some(ReplaceMember))),
            (Facts { own: Own::BeingReplaced, ..facts("yLs") }, Ok(Some(ReplaceMember))),
            (Facts { own: Own::BeingReplaced, ..facts("sLs") }, Ok(Some(Start))),
            (Facts { own: Own::NotOurs, ..damaged("dLs") }, Ok(None)),
            (exiting("dLs"), Err("nothing shows")),
            (Facts { down: Some("kubelet".into()), ..facts("sLs") }, Ok(Some(Start))),
            (Facts { down: Some("kubelet".into()), ..facts("add") }, Err("no quorum")),
            (full("Lss"), Ok(Some(Defragment))),
            (Facts { down: Some("kube-scheduler".into()), ..full("Lss") }, Ok(Some(Defragment))),
            (full("sLs"), Ok(None)),
            (full("Lsd"), Err("cp3 is not serving")),
        ] {
            match (decide(&facts, &Repairs::default()), expected) {
                (Need::Person { why, .. }, expected) => {
                    assert!(expected.is_err_and(|it| why.contains(it)), "{why}: {facts:?}")
                }
                (need, expected) => assert_eq!(Ok(need.remedy()), expected, "{facts:?}"),
            }
        }
    }

    #[test]
    fn it_gives_up_after_three_tries_in_a_day() {
        for (hours_ago, tries_again) in [(&[1, 2][..], true), (&[1, 2, 3], false), (&[1, 2, 25], true)] {
            let mut repairs = Repairs::default();
            for hours in hours_ago {
                let time = clock::now() - std::time::Duration::from_hours(*hours);
                repairs.attempts.push(Attempt { time, remedy: ReplaceMember, cause: String::new(), result: None });
            }
            assert_eq!(decide(&damaged("dLs"), &repairs).remedy().is_some(), tries_again, "{hours_ago:?}");
        }
    }
}
