//! The refusals that several operations share.

use std::fmt::Display;

use crate::{
    base::Refusal,
    config::Version,
    etcd::{Cluster, Member, members::Alarm, versions},
};

fn are(members: &[String]) -> String {
    format!("{} {}", members.join(", "), if members.len() == 1 { "is" } else { "are" })
}

pub fn no_cluster(why: impl Display) -> Refusal {
    Refusal::temporary(format!(
        "no cluster answers ({why}); check the network and run `agent up` on its hosts, or use `agent restore` if it is gone"
    ))
}

pub fn no_quorum(cluster: &Cluster) -> Refusal {
    Refusal::temporary(format!(
        "the cluster has no quorum: {} not serving. Start them with `agent up`, or if they are permanently lost run \
         `agent etcd recover` on a survivor",
        are(&cluster.unhealthy_members())
    ))
}

pub fn not_serving(members: &[String]) -> Refusal {
    Refusal::temporary(format!(
        "{} not serving; start it first with `agent up` on its host, or remove it with `agent etcd remove NAME`",
        are(members)
    ))
}

/// What an alarm of etcd means, and what to do about it.
pub fn explain_alarm(cluster: &Cluster, alarm: Alarm) -> (String, String) {
    const DISARM: &str = "`agent debug-shell -- etcdctl alarm disarm`";
    if !alarm.is_corruption {
        let problem = "etcd is over its quota (alarm NOSPACE) and rejects writes";
        return (problem.into(), "run `agent etcd defrag`".into());
    }
    let (which, remedy) = match cluster.member(alarm.member).map(Member::label) {
        Some(name) if cluster.voters().count() > 1 => {
            (format!("the member {name}"), format!("on {name}: run `agent leave`, then `agent join`"))
        }
        Some(_) => ("its only member".into(), "run `agent restore --replace`".into()),
        None if alarm.member != 0 => ("a member that has been removed".into(), format!("run {DISARM}")),
        None => (
            "an unknown member".into(),
            format!(
                "`agent debug-shell -- etcdctl endpoint hashkv --cluster` shows which member differs. Run `agent leave` \
                 on its host, then {DISARM} on another, then `agent join`"
            ),
        ),
    };
    (format!("etcd has raised the alarm CORRUPT for {which}, and rejects writes"), remedy)
}

pub fn alarm(cluster: &Cluster) -> Option<Refusal> {
    let (problem, remedy) = explain_alarm(cluster, cluster.alarms().pop_last()?);
    Some(Refusal::new(format!("{problem}; {remedy}")))
}

pub fn would_lose_quorum(member: &str, remedy: &str) -> Refusal {
    Refusal::new(format!("without {member} the cluster would have no quorum; {remedy}"))
}

pub fn member_answers(at: &str) -> Refusal {
    Refusal::temporary(format!(
        "etcd still answers at {at}; use `agent join` here, or first run `agent stop --lose-quorum` there"
    ))
}

/// The later data wins, as it does among backups.
pub fn data_is_later(other: &Cluster) -> Refusal {
    Refusal::new(format!(
        "this host's data is from a later restore or recovery than the cluster that answers on {}; run \
         `agent stop --lose-quorum` there, and then `agent up` here. To keep that cluster's data instead, follow \
         \"Two clusters\" in docs/runbooks.md",
        other.answering()
    ))
}

pub fn not_control_plane(operation: &str) -> Refusal {
    Refusal::new(format!("this host is a worker in the config, and {operation} is for control-plane hosts"))
}

pub fn not_installed() -> Refusal {
    Refusal::new("this host has no control plane; use `agent up`, or `agent bootstrap`, `join` or `restore`")
}

pub fn not_blank() -> Refusal {
    Refusal::new(
        "this host has been a member of a cluster; `agent up` starts it, `agent status` says what is wrong with it, \
         and `agent reset` erases it",
    )
}

pub fn cannot_tell(why: impl Display) -> Refusal {
    Refusal::new(format!("cannot tell what this host should do: {why}"))
}

pub fn other_kubernetes(running: Version, own: Version) -> Refusal {
    Refusal::new(format!(
        "the cluster runs Kubernetes {running} and this host would run {own}; set `kubernetesVersion: {running}` in the config"
    ))
}

/// `fitting` is the version to set.
pub fn other_etcd(running: Version, own: Version, fitting: Version) -> Refusal {
    let line = versions::config_line(fitting);
    Refusal::new(format!("the cluster runs etcd {running} and this host would run {own}; set `{line}` in the config"))
}
