//! Whether this host may upgrade now, and its part of the rollout.

use std::{path::Path, time::Duration};

use jiff::Timestamp;

use crate::{
    backup::Reason,
    config::Version,
    engine::Plan,
    etcd::{Cluster, Member, records::RolloutRecord, versions},
    host::services::KUBELET,
    kubeadm::static_pod::ETCD,
    ops::{Refusal, addons, changes::Changes, refusal::require, steps::Step},
    pki,
};

/// How long the backup from the start of a rollout serves the later hosts too.
const FRESH: Duration = Duration::from_hours(1);

#[derive(Clone, Debug)]
pub struct Facts {
    pub cluster: Option<Cluster>,
    pub own: Option<Member>,
    /// `None` without a quorum.
    pub peers: Option<Peers>,
    pub installed: Version,
    pub wanted: Version,
    /// This host's, now and as wanted, where the images' tags tell.
    pub etcd: Option<(Version, Version)>,
    /// The oldest that starts on its data.
    pub etcd_floor: Option<Version>,
    /// Looked for only on the way from 3.5 to 3.6.
    pub has_v2_data: bool,
    pub changes: Changes,
    pub pods: Vec<String>,
    /// A swap was interrupted, so this host's own control plane may be down.
    pub resuming: bool,
    /// Some earlier run did not get to its end.
    pub unfinished: bool,
    pub has_repository: bool,
    pub drain: bool,
    pub addons: Vec<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Peers {
    pub rollout: RolloutRecord,
    pub own_done: bool,
    pub others_done: bool,
    /// Of the other API servers.
    pub versions: Vec<Version>,
    pub unready: Vec<String>,
    pub kubelets: Vec<(String, Version)>,
}

impl Facts {
    pub fn finishes_rollout(&self) -> bool {
        self.peers.as_ref().is_some_and(|peers| peers.others_done)
    }
}

/// An interrupted upgrade may be taken back by setting the old version again.
pub fn check_step(from: Version, to: Version, resuming: bool) -> Result<(), Refusal> {
    require(to >= from || resuming, || Refusal::Downgrade { what: "Kubernetes", from, to })?;
    require(to.minor <= from.minor + 1, || Refusal::StepFirst {
        why: format!("Kubernetes goes one minor at a time, and the cluster runs {from}"),
        line: format!("kubernetesVersion: {}", Version::new(from.major, from.minor + 1, 0)),
    })
}

fn check(facts: &Facts) -> Result<(), Refusal> {
    if let Some(((from, to), floor)) = facts.etcd.zip(facts.etcd_floor) {
        let line = versions::config_line(from.max(floor));
        require(to >= floor, || Refusal::VersionMisfit { what: "etcd", running: from, own: to, line })?;
    }
    let Some((cluster, peers)) = facts.cluster.as_ref().zip(facts.peers.as_ref()) else {
        // With no quorum there is nothing left to protect, and finishing may be what brings it back.
        let ailing = facts.cluster.as_ref().map_or(vec!["this host's etcd".into()], Cluster::ailing);
        return require(facts.resuming, || Refusal::NoQuorum(ailing));
    };
    let own = facts.own.as_ref().ok_or(Refusal::NotInstalled)?;
    let mut ailing = cluster.ailing();
    ailing.retain(|label| !(facts.resuming && label == own.label()));
    if ailing.is_empty() && !facts.changes.restart.is_empty() && !facts.resuming {
        ailing.extend(peers.unready.iter().cloned());
    }
    require(ailing.is_empty(), || Refusal::Ailing(ailing))?;

    if let Some(&oldest) = peers.versions.iter().min() {
        check_step(oldest.min(facts.wanted), facts.wanted, false)?;
    }
    if let Some((node, kubelet)) = peers.kubelets.iter().find(|(_, kubelet)| kubelet.minor + 3 < facts.wanted.minor) {
        return Err(Refusal::KubeletSkew { node: node.clone(), kubelet: *kubelet, server: facts.wanted });
    }
    let Some((from, to)) = facts.etcd else { return Ok(()) };
    let keep = || Refusal::VersionMisfit { what: "etcd", running: from, own: to, line: versions::config_line(from) };
    require(to >= from || facts.resuming, keep)?;
    let oldest = cluster.pulses().map(|pulse| pulse.version).min().unwrap_or(from);
    if let Some(stop) = versions::stop_between(oldest, to) {
        return Err(Refusal::EtcdStop { from: oldest, to, line: versions::config_line(stop) });
    }
    require(!facts.has_v2_data, || Refusal::V2Data)
}

pub fn plan(facts: &Facts) -> Result<Plan<Step>, Refusal> {
    check(facts)?;
    let peers = facts.peers.clone().unwrap_or_default();
    let mut plan = Plan::new("upgrade");
    let swaps = !facts.changes.is_empty() || facts.resuming;
    if swaps {
        plan = swap(plan, facts, &peers.rollout);
    }
    let own_part = swaps || facts.unfinished || !peers.own_done;
    if own_part {
        plan =
            plan.then([Step::Uncordon]).then([Step::RootKubeconfig, Step::Approver, Step::Relabel, Step::RecordHost]);
    }
    if facts.peers.is_none() {
        // Nothing is known of the rollout; the next run, with a quorum again, does the cluster's part.
        return Ok(plan);
    }
    let reached = peers.versions.iter().copied().chain([facts.wanted]).min().unwrap_or(facts.installed);
    if !peers.rollout.published {
        plan = plan.then([Step::Publish]).then([Step::Progress { reached, finished: false }]);
    }
    if peers.others_done && (!peers.rollout.finished || own_part) {
        plan = addons::append(plan.then([Step::CoreAddons]), &facts.addons, false)
            .then(facts.has_repository.then_some(Step::Backup(Reason::AfterUpgrade)))
            .then([Step::Progress { reached, finished: true }]);
    } else if peers.others_done {
        // An add-on's files can change with no change to the config.
        plan = addons::append(plan, &facts.addons, false);
    }
    Ok(plan)
}

fn swap(plan: Plan<Step>, facts: &Facts, rollout: &RolloutRecord) -> Plan<Step> {
    let changes = &facts.changes;
    let disturbs = !changes.restart.is_empty();
    let is_fresh = rollout.backed_up.is_some_and(|time| Timestamp::now() < time + FRESH) && !rollout.finished;
    let backs_up = disturbs && !is_fresh && !facts.resuming;
    let backup = if facts.has_repository { Step::Backup(Reason::BeforeUpgrade) } else { Step::LocalSnapshot };
    // Pods that start prove that the kubelet runs, but not that a new one can register.
    let kubelet_in_doubt = changes.restarts(KUBELET) && (changes.components || changes.restart.len() == 1);
    let stopping = facts.own.as_ref().filter(|own| own.is_serving() && disturbs);
    let binds = !facts.resuming && changes.files.contains_key(Path::new(pki::KUBELET_CLIENT_OF_API_SERVER));
    plan.then([Step::PullImages, Step::ApplySysctls].into_iter().chain(backs_up.then_some(backup)))
        .then(binds.then_some(Step::BindKubeletClient))
        .then(backs_up.then_some(Step::NoteBackedUp))
        .then((facts.drain && changes.restarts(KUBELET)).then_some(Step::Drain))
        .then(stopping.filter(|_| changes.restarts(ETCD)).map(|own| Step::HandOver(own.into())))
        .then(stopping.map(|own| Step::ConfirmSafe(own.into())))
        .then([Step::SaveRollback(changes.clone())])
        .then([Step::Swap(changes.clone())])
        .then([Step::AwaitPods(facts.pods.clone())].into_iter().chain(kubelet_in_doubt.then_some(Step::AwaitKubelet)))
        .then([Step::Commit])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{host::File, ops::steps::outline};

    fn v(text: &str) -> Version {
        text.parse().unwrap()
    }

    fn facts(states: &str) -> Facts {
        let cluster = Cluster::sketch(states);
        let changes = Changes {
            files: [("/a".into(), Some(File::public("")))].into(),
            restart: [ETCD.into()].into(),
            ..Default::default()
        };
        Facts {
            own: cluster.member(1).cloned(),
            peers: cluster.has_quorum().then(|| Peers { versions: vec![v("1.33.4")], ..Peers::default() }),
            cluster: Some(cluster),
            installed: v("1.33.4"),
            wanted: v("1.34.3"),
            etcd: Some((v("3.5.16"), v("3.5.16"))),
            etcd_floor: Some(v("3.5.0")),
            has_v2_data: false,
            changes,
            pods: Vec::new(),
            resuming: false,
            unfinished: false,
            has_repository: true,
            drain: false,
            addons: Vec::new(),
        }
    }

    fn with_peers(edit: impl FnOnce(&mut Peers)) -> Facts {
        let mut facts = facts("Lss");
        edit(facts.peers.as_mut().unwrap());
        facts
    }

    #[test]
    fn what_is_unsafe_is_refused_with_the_step_to_take_first() {
        let etcd = |to| Facts { etcd: Some((v("3.5.16"), v(to))), ..facts("Lss") };
        for (facts, refusal) in [
            (facts("Lsd"), "cp3 is not serving"),
            (facts("Lsy"), "cp3 is not serving"),
            (facts("add"), "no quorum"),
            (Facts { resuming: true, ..facts("dLd") }, "cp3 is not serving"),
            (with_peers(|peers| peers.unready.push("the API server of cp2".into())), "API server of cp2"),
            (
                Facts { cluster: facts("Lsd").cluster, ..with_peers(|it| it.unready.push("its API".into())) },
                "cp3 is not",
            ),
            (with_peers(|peers| peers.versions.push(v("1.32.3"))), "`kubernetesVersion: v1.33.0`"),
            (with_peers(|peers| peers.kubelets.push(("w6".into(), v("1.30.0")))), "kubelet v1.30.0 of w6"),
            (etcd("3.6.5"), "`etcd: {imageTag: 3.5.32-0}`"),
            (
                Facts {
                    resuming: true,
                    etcd: Some((v("3.6.5"), v("3.5.32"))),
                    etcd_floor: Some(v("3.6.0")),
                    ..facts("d")
                },
                "3.6.5-0",
            ),
            (Facts { has_v2_data: true, ..facts("Lss") }, "v2 store"),
            (etcd("3.5.15"), "`etcd: {imageTag: 3.5.16-0}`"),
        ] {
            let said = plan(&facts).unwrap_err().to_string();
            assert!(said.contains(refusal), "{said}");
        }
        assert!(check_step(v("1.33.4"), v("1.33.3"), false).is_err());
    }

    #[test]
    fn the_first_host_backs_up_and_publishes_and_the_last_finishes() {
        let begun = RolloutRecord { backed_up: Some(Timestamp::now()), published: true, ..Default::default() };
        let has = |facts: &Facts| {
            let steps = outline(&plan(facts).unwrap());
            ["backup-before", "swap", "publish", "finish-rollout"].map(|step| steps.contains(step))
        };
        assert_eq!(has(&facts("Lss")), [true, true, true, false]);
        assert_eq!(has(&with_peers(|peers| peers.rollout = begun.clone())), [false, true, false, false]);
        assert_eq!(
            has(&with_peers(|peers| (peers.rollout, peers.others_done) = (begun.clone(), true))),
            [false, true, false, true]
        );
        assert_eq!(has(&Facts { resuming: true, ..facts("d") }), [false, true, false, false]);

        let finished = RolloutRecord { finished: true, ..begun };
        let done = with_peers(|peers| (peers.rollout, peers.others_done, peers.own_done) = (finished, true, true));
        assert!(plan(&Facts { changes: Changes::default(), ..done }).unwrap().is_empty());
    }
}
