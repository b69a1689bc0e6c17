//! Whether this host may upgrade now, and its part of the rollout.

use std::path::Path;

use anyhow::Result;

use super::{
    course::Course,
    encryption::{self, Note},
    gate,
    objects::Objects,
    own_steps, rehearsal, stored_versions,
};
use crate::{
    backup::Reason,
    base::{Refusal, refuse, refuse_unless},
    cluster::marks::Marks,
    config::{Version, paths},
    driver::Plan,
    etcd::{Member, versions},
    fleet::{Disruption, Quorum, Rollout, outage, refusals},
    host::services::KUBELET,
    kubeadm::static_pod::{API_SERVER, CORE, ETCD, StaticPod},
    node::{changes::Changes, fixed::check_step},
    pki, steps,
};

#[derive(Clone, Debug)]
pub struct Facts {
    pub quorum: Quorum,
    pub own: Option<Member>,
    /// `None` without a quorum.
    pub peers: Option<Peers>,
    pub installed: Version,
    pub wanted: Version,
    /// The programs that are to run as `wanted`.
    pub trial: Option<Version>,
    pub course: Course,
    pub rehearsal: Rehearsal,
    pub checks_promises: bool,
    /// This host's, now and as wanted, where the images' tags tell.
    pub etcd: Option<(Version, Version)>,
    /// If a swap was interrupted, the new one may never have run.
    pub etcd_before_swap: Option<Version>,
    /// The oldest that starts on its data.
    pub etcd_floor: Option<Version>,
    /// Looked for only on the way from 3.5 to 3.6.
    pub has_v2_data: bool,
    /// Looked for only on the way from 3.6 to 3.7.
    pub has_v2_requests: bool,
    pub missing_image: Option<Refusal>,
    pub changes: Changes,
    pub pods: Vec<String>,
    /// A swap was interrupted, so this host's own control plane may be down.
    pub resuming: bool,
    /// Its control plane is down for a manifest that is missing or was edited, and the upgrade writes that again.
    pub repairs: bool,
    pub encryption: Option<Note>,
    /// Some earlier run did not get to its end.
    pub unfinished: bool,
    pub has_repository: bool,
    pub drain: bool,
    pub has_virtual_ip: bool,
    pub addons: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Rehearsal {
    NotDue,
    Due,
    /// With the reason.
    Impossible(String),
}

#[derive(Clone, Debug, Default)]
pub struct Peers {
    pub rollout: Rollout,
    /// Of the other API servers.
    pub versions: Vec<Version>,
    pub unready: Vec<String>,
    pub kubelets: Vec<(String, Version)>,
    pub has_api: bool,
    pub objects: Objects,
}

impl Facts {
    pub fn headline(&self) -> String {
        let etcd = self.etcd.map(|(from, to)| format!(", etcd {from} to {to}")).unwrap_or_default();
        match (self.trial, self.course) {
            (Some(programs), _) => format!("a trial: Kubernetes {programs} runs as {}{etcd}", self.wanted),
            (None, Course::Back) => format!("back from the trial to Kubernetes {}{etcd}", self.wanted),
            (None, _) => format!("Kubernetes {} to {}{etcd}", self.installed, self.wanted),
        }
    }

    pub fn finishes_rollout(&self) -> bool {
        self.peers.as_ref().is_some_and(|peers| peers.rollout.is_done_elsewhere)
    }

    pub fn outage(&self) -> Option<&'static str> {
        outage(self.quorum.cluster()?, self.changes.restarts(ETCD), self.changes.restarts(API_SERVER))
    }

    /// No backup can be taken until then, since the manifest names the files that belong in one.
    fn replaces_unreadable_manifest(&self) -> bool {
        let previous = CORE.iter().filter_map(|name| self.changes.previous.get(Path::new(&paths::manifest(name))));
        self.installed == self.wanted && previous.map(StaticPod::parse).any(|pod| pod.is_err())
    }

    /// Whether this host's own control plane being down is no reason to refuse.
    pub fn may_be_down(&self) -> bool {
        self.resuming || self.repairs
    }
}

pub fn check(facts: &Facts) -> Result<(), Refusal> {
    if let Some(((from, to), floor)) = facts.etcd.zip(facts.etcd_floor) {
        refuse_unless!(to >= floor, refusals::other_etcd(from, to, from.max(floor)));
    }
    if let Some((from, to)) = facts.etcd.filter(|(from, to)| facts.trial.is_some() && from.minor != to.minor) {
        refuse!(
            "etcd stays on its minor during a trial, and would go from {from} to {to}; set `{}`",
            versions::config_line(from)
        );
    }
    let (cluster, peers) = match (facts.quorum.held(), &facts.peers) {
        (Ok(cluster), Some(peers)) => (cluster, peers),
        (Err(refusal), _) if !facts.may_be_down() => return Err(refusal),
        // Finishing may be what brings the quorum back. The swap checks again before it stops etcd.
        _ => return Ok(()),
    };
    let Some(own) = &facts.own else { refuse!("this host is no longer a member of etcd; use `agent join`") };
    let mut down = cluster.unhealthy_members();
    down.retain(|label| !(facts.may_be_down() && label == own.label()));
    if down.is_empty() && !facts.changes.restart.is_empty() && !facts.may_be_down() {
        down.extend(peers.unready.iter().cloned());
    }
    refuse_unless!(down.is_empty(), refusals::not_serving(&down));

    if let Some(&oldest) = peers.versions.iter().min() {
        check_step(oldest.min(facts.wanted), facts.wanted, false)?;
    }
    if let Some(newer) =
        peers.versions.iter().find(|it| it.minor > facts.wanted.minor && facts.course != Course::SameMinors)
    {
        refuse!(
            "another host has finished its upgrade to {newer}, so there is no trial and no way back any more; set \
             `kubernetesVersion: {newer}`, without `trial`"
        );
    }
    if let Some((node, kubelet)) = peers.kubelets.iter().find(|(_, kubelet)| kubelet.minor + 3 < facts.wanted.minor) {
        refuse!(
            "the kubelet {kubelet} of {node} does not fit an API server {}: it may be three minors older, and never newer",
            facts.wanted
        );
    }
    let Some((from, to)) = facts.etcd else { return Ok(()) };
    refuse_unless!(to >= from || facts.resuming, refusals::other_etcd(from, to, from));
    refuse_unless!(
        !facts.has_v2_data,
        "etcd's v2 store on this host has data, and etcd 3.6 does not start with that. Copy out what you need and \
         delete those keys through the v2 API, then upgrade every host once with `etcd: {{extraArgs: \
         {{snapshot-count: 1}}}}` on etcd 3.5, and remove that flag again"
    );
    // A round takes etcd's next stop, unless a role or a node sets its own image.
    let oldest = cluster.statuses().map(|it| it.version).min().unwrap_or(from);
    if let Some(stop) = versions::stop_between(oldest, to).or(facts.has_v2_requests.then_some(from)) {
        refuse!(
            "etcd cannot go from {oldest} to {to} before every member has run {stop}; set etcd.imageTag only at the top \
             of the config, and upgrade the other hosts first"
        );
    }
    Ok(())
}

pub fn plan(facts: &Facts) -> Result<Plan, Refusal> {
    check(facts)?;
    let Peers { rollout, versions, objects, .. } = facts.peers.clone().unwrap_or_default();
    let mut plan = Plan::new("upgrade").then(facts.encryption.map(encryption::record));
    let swaps = !facts.changes.is_empty() || facts.resuming;
    if swaps {
        facts.missing_image.clone().map_or(Ok(()), Err)?;
        plan = swap(plan, facts, &rollout);
    } else {
        plan = plan.then(steps::record_files(&facts.changes));
    }
    let own_part = swaps || facts.unfinished || !rollout.is_done_here || objects.need_repair;
    if own_part {
        let relabel =
            own_steps::relabel(objects.earlier_marks.unwrap_or_else(Marks::usual)).with_effects(&objects.of_marking);
        plan = plan
            .then((objects.need_repair || facts.repairs).then(steps::repair_node))
            .then([steps::uncordon()])
            .then([steps::root_kubeconfig(), steps::service(), relabel, steps::record_host()])
            .then((facts.has_virtual_ip && facts.peers.is_some()).then(steps::await_virtual_ip));
    }
    if facts.peers.is_none() {
        // Nothing is known of the rollout; the next run, with a quorum again, does the cluster's part.
        return Ok(plan);
    }
    let reached = versions.into_iter().chain([facts.wanted]).min().unwrap_or(facts.installed);
    if !rollout.record.published || objects.need_repair {
        plan =
            plan.then([steps::publish().with_effects(&objects.of_publishing)]).then([steps::progress(reached, false)]);
    }
    if rollout.is_done_elsewhere && (!rollout.record.finished || own_part) {
        plan = steps::then_addons(
            plan.then([steps::core_addons().with_effects(&objects.of_core_addons)]),
            &facts.addons,
            false,
        )
        .then(facts.trial.is_none().then(stored_versions::migrate))
        .then(facts.has_repository.then(|| steps::take_backup(Reason::AfterUpgrade)))
        .then([steps::progress(reached, true)]);
    } else if rollout.is_done_elsewhere {
        // An add-on's files can change with no change to the config.
        plan = steps::then_addons(plan, &facts.addons, false);
    }
    Ok(plan)
}

fn swap(plan: Plan, facts: &Facts, rollout: &Rollout) -> Plan {
    let changes = &facts.changes;
    let disturbs = !changes.restart.is_empty();
    let backs_up =
        disturbs && !rollout.has_fresh_backup() && !facts.may_be_down() && !facts.replaces_unreadable_manifest();
    let backup = if facts.has_repository { steps::take_backup(Reason::BeforeUpgrade) } else { steps::local_snapshot() };
    // Pods that start prove that the kubelet runs, but not that a new one can register.
    let kubelet_in_doubt = changes.restarts(KUBELET) && (changes.components || changes.restart.len() == 1);
    let stopping = facts.own.as_ref().filter(|own| own.is_serving() && disturbs);
    let binds = !facts.resuming && changes.files.contains_key(Path::new(pki::KUBELET_CLIENT_OF_API_SERVER));
    let disruption = if facts.may_be_down() { Disruption::Repair } else { Disruption::Restart };
    let restarted = facts.pods.iter().filter(|pod| changes.restarts(pod) || facts.resuming);
    let checks = [
        facts.checks_promises.then(|| gate::check_promises(backs_up)),
        (facts.rehearsal == Rehearsal::Due).then(rehearsal::step),
    ];
    plan.then(checks.into_iter().flatten())
        .then([steps::pull_images(), steps::apply_sysctls()].into_iter().chain(backs_up.then_some(backup)))
        .then(binds.then(|| steps::bind_kubelet_client(true)))
        .then(backs_up.then(own_steps::note_backed_up))
        .then((facts.drain && changes.restarts(KUBELET)).then(steps::drain))
        .then(stopping.filter(|_| changes.restarts(ETCD)).map(|own| steps::hand_over(own.into())))
        .then(stopping.map(|own| steps::confirm_safe(own, Disruption::Restart)))
        .then([own_steps::save_rollback(changes.clone())])
        .then([steps::swap(changes.clone(), disruption)])
        .then([steps::await_pods(&facts.pods)].into_iter().chain(kubelet_in_doubt.then(steps::await_kubelet)))
        .then((disturbs || facts.resuming).then(|| steps::confirm_stable(restarted, facts.finishes_rollout())))
        .then([own_steps::commit()])
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::{super::etcd_stop::Stop, *};
    use crate::{
        etcd::{Cluster, records::RolloutRecord},
        host::File,
    };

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
            quorum: Quorum::sketch(states),
            missing_image: None,
            installed: v("1.33.4"),
            wanted: v("1.34.3"),
            trial: None,
            course: Course::Forward,
            rehearsal: Rehearsal::Due,
            checks_promises: true,
            etcd_before_swap: None,
            etcd: Some((v("3.5.16"), v("3.5.16"))),
            etcd_floor: Some(v("3.5.0")),
            has_v2_data: false,
            has_v2_requests: false,
            changes,
            pods: Vec::new(),
            resuming: false,
            repairs: false,
            encryption: None,
            unfinished: false,
            has_repository: true,
            drain: false,
            has_virtual_ip: false,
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
                Facts { quorum: Quorum::sketch("Lsd"), ..with_peers(|it| it.unready.push("its API".into())) },
                "cp3 is not",
            ),
            (with_peers(|peers| peers.versions.push(v("1.32.3"))), "`kubernetesVersion: v1.33.0`"),
            (with_peers(|peers| peers.kubelets.push(("w6".into(), v("1.30.0")))), "kubelet v1.30.0 of w6"),
            (etcd("3.6.5"), "before every member has run v3.5.32"),
            (Facts { trial: Some(v("1.35.4")), ..etcd("3.6.5") }, "etcd stays on its minor"),
            (Facts { course: Course::Back, ..with_peers(|it| it.versions.push(v("1.35.4"))) }, "no way back"),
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
            (Facts { has_v2_requests: true, ..facts("Lss") }, "before every member has run"),
            (etcd("3.5.15"), "`etcd: {imageTag: 3.5.16-0}`"),
        ] {
            let said = plan(&facts).unwrap_err().to_string();
            assert!(said.contains(refusal), "{said}");
        }
        assert!(check_step(v("1.33.4"), v("1.33.3"), false).is_err());
    }

    #[test]
    fn a_round_holds_etcd_at_its_next_stop() {
        // The sketch's members run 3.5.16.
        let alone = |own, goal| Facts { etcd: Some((v(own), v(goal))), quorum: Quorum::sketch("d"), ..facts("d") };
        for (facts, stop) in [
            (facts("Lss"), None),
            (Facts { etcd: Some((v("3.5.16"), v("3.7.0"))), ..facts("Lss") }, Some("3.5.32")),
            (Facts { etcd: Some((v("3.5.33"), v("3.6.5"))), ..facts("Lss") }, Some("3.5.33")),
            (alone("3.5.32", "3.6.5"), None),
            (Facts { etcd_before_swap: Some(v("3.5.16")), ..alone("3.5.32", "3.6.5") }, Some("3.5.32")),
            (alone("3.5.32", "3.7.0"), Some("3.6.11")),
            (Facts { has_v2_requests: true, ..alone("3.6.12", "3.7.0") }, Some("3.6.12")),
            (Facts { has_v2_data: true, ..alone("3.5.16", "3.6.5") }, None),
        ] {
            assert_eq!(Stop::next(&facts).map(|it| it.version), stop.map(v), "{:?}", facts.etcd);
        }
    }

    #[test]
    fn a_restart_on_one_or_two_hosts_is_called_an_outage() {
        for (states, restart, expected) in [
            ("L", API_SERVER, true),
            ("L", KUBELET, false),
            ("Ls", ETCD, true),
            ("Ls", API_SERVER, false),
            ("Lss", ETCD, false),
        ] {
            let changes = Changes { restart: [restart.into()].into(), ..Changes::default() };
            assert_eq!(Facts { changes, ..facts(states) }.outage().is_some(), expected, "{states} {restart}");
        }
    }

    #[test]
    fn the_first_host_backs_up_and_publishes_and_the_last_finishes() {
        let begun = RolloutRecord { backed_up: Some(Timestamp::now()), published: true, ..Default::default() };
        let has = |facts: &Facts| {
            let steps = plan(facts).unwrap().outline();
            ["backup-before", "swap", "publish", "finish-rollout"].map(|step| steps.contains(step))
        };
        assert_eq!(has(&facts("Lss")), [true, true, true, false]);
        assert_eq!(has(&with_peers(|peers| peers.rollout.record = begun.clone())), [false, true, false, false]);
        assert_eq!(
            has(&with_peers(|peers| (peers.rollout.record, peers.rollout.is_done_elsewhere) = (begun.clone(), true))),
            [false, true, false, true]
        );
        assert_eq!(has(&Facts { resuming: true, ..facts("d") }), [false, true, false, false]);

        let finished = RolloutRecord { finished: true, ..begun };
        let done = with_peers(|peers| {
            peers.rollout = Rollout { record: finished, is_done_here: true, is_done_elsewhere: true }
        });
        assert!(plan(&Facts { changes: Changes::default(), ..done }).unwrap().is_empty());
    }
}
