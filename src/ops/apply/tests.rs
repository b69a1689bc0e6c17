use serde_json::json;

use super::{
    checks::{Remarks, check},
    faults::Faults,
    inventory::{Inventory, Unseen, compare_configs},
    machine::Needs,
    machine::{Drift, Machine},
    outline::{Delivery, Outline},
    plan::{Choices, plan},
    task::Stage,
    view::{Etcd, Member, Node, View},
    witnesses::require_one_cluster,
};
use crate::{
    config::{Config, ListedNode, Role, Version},
    health::Finding,
    remote::{
        Facts, Remote, Standing,
        questions::{Obstacle, Preview, RestorePoint},
    },
    supply::{Arch, Package},
};

const NODES: &str = "nodes: {cp1: {}, cp2: {}, cp3: {}, w1: {role: worker}, w2: {role: worker}}";

fn text(version: &str, more: &str) -> String {
    format!("clusterName: lab\nvirtualIP: 192.0.2.9\nkubernetesVersion: {version}\n{NODES}\n{more}")
}

fn fault(kind: &str, problem: &str) -> Finding {
    Finding { kind: kind.into(), problem: problem.into(), remedy: "do this".into() }
}

/// A healthy cluster of 1.33.4, and the config that is to be applied to it.
struct Fleet {
    config: Config,
    inventory: Inventory,
    choices: Choices,
}

fn same() -> Fleet {
    Fleet::new("1.33.4", "")
}

fn newer() -> Fleet {
    Fleet::new("1.34.3", "")
}

impl Fleet {
    fn new(version: &str, more: &str) -> Self {
        let (config, old) = (Config::parse("", text(version, more).as_bytes()).unwrap(), Some(Version::new(1, 33, 4)));
        let version = version.parse().unwrap();
        let machine = |node: &ListedNode| Machine {
            remote: Remote::detached(&node.key),
            settings: config.settings_of(node, version).unwrap(),
            facts: Facts {
                standing: if node.name.starts_with("cp") { Standing::ControlPlane } else { Standing::Worker },
                arch: Some(Arch::OWN),
                applied: Some(text("1.33.4", "").into()),
                kubernetes: old.filter(|_| node.role == Role::ControlPlane),
                kubelet: old,
                kubeadm: old,
                paths: ["/run/systemd/system", crate::node::state::PATH].map(String::from).into(),
                ..Facts::default()
            },
            applied: None,
            drift: Drift::Settings,
            is_selected: true,
            needs: Needs::default(),
            review: Default::default(),
            view: None,
        };
        let mut hosts = Vec::from_iter(config.nodes().iter().map(machine));
        compare_configs(&mut hosts, &config, version);
        let members = ["cp1", "cp2", "cp3"].map(|name| Member { name: name.into(), serving: true }).into();
        let nodes = config.nodes().iter().map(|node| Node { name: node.name.clone(), ready: true, ..Node::default() });
        let etcd = Etcd { cluster_id: Some("a".into()), has_quorum: true, members };
        let view = View { etcd: Some(etcd), nodes: Some(nodes.collect()), ..View::default() };
        Self { inventory: Inventory { hosts, unseen: Vec::new(), view }, config, choices: Choices::default() }
    }

    fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    fn on(self, index: usize, change: impl FnOnce(&mut Machine)) -> Self {
        self.with(|it| change(&mut it.inventory.hosts[index]))
    }

    fn etcd(&mut self) -> &mut Etcd {
        self.inventory.view.etcd.as_mut().unwrap()
    }

    fn silent(self) -> Self {
        self.with(|it| it.inventory.view = View::default())
    }

    fn interrupted(self, index: usize, operation: &str) -> Self {
        self.on(index, |it| it.facts.unfinished = Some(operation.into()))
    }

    fn with_unlisted_member(self, serving: bool) -> Self {
        self.with(|it| it.etcd().members.push(Member { name: "old".into(), serving }))
    }

    fn pruning(self) -> Self {
        self.with(|it| it.choices.prunes = true)
    }

    fn restoring(self, point: RestorePoint) -> Self {
        self.with(|it| it.choices.restore = Some(point))
    }

    fn unseen(mut self, index: usize) -> Self {
        let host = self.inventory.hosts.remove(index);
        self.inventory.unseen.push(Unseen { name: host.name().into(), role: host.settings.node.role, failure: None });
        self
    }

    fn wiped(mut self, indexes: &[usize]) -> Self {
        for &index in indexes {
            let host = &mut self.inventory.hosts[index];
            host.facts =
                Facts { arch: host.facts.arch, paths: ["/run/systemd/system".into()].into(), ..Facts::default() };
            (host.applied, host.drift) = (None, Drift::Settings);
            self.etcd().members.get_mut(index).into_iter().for_each(|member| member.serving = false);
        }
        match self.etcd().members.iter().filter(|member| member.serving).count() {
            0 => self.silent(),
            serving => self.with(|it| it.etcd().has_quorum = serving > 1),
        }
    }

    fn outline(&self) -> String {
        let stages = check(&self.inventory.hosts, &self.config, &mut Remarks::default())
            .and_then(|()| plan(&self.inventory, &self.config, &self.choices));
        let stage = |stage: &Stage| {
            let tasks = stage.tasks.iter().map(|(host, task)| format!("{} {}", task.name(), host.name()));
            Vec::from_iter(tasks).join(if stage.at_once == 1 { ", " } else { " & " })
        };
        stages.map_or_else(
            |refusal| format!("refused: {refusal}").replace("nothing was changed:\n  ", ""),
            |stages| Vec::from_iter(stages.iter().map(stage)).join(", ") + ".",
        )
    }
}

fn assert_outlines(cases: impl IntoIterator<Item = (Fleet, &'static str)>) {
    for (fleet, expected) in cases {
        assert!(fleet.outline().starts_with(expected), "expected {expected}, found {}", fleet.outline());
    }
}

const EVERYBODY: &str = "upgrade cp1, upgrade cp2, upgrade cp3, upgrade w1, upgrade w2.";

#[test]
fn each_fleet_gets_only_what_differs_in_a_safe_order_or_is_refused() {
    assert_outlines([
        (same(), "."),
        (Fleet::new("v1.33.4", "# a comment\nssh: {user: me}\ndownloads: {runc: 1.4.0}"), "."),
        (Fleet::new("1.33.4", "profiling: true"), EVERYBODY),
        (Fleet::new("1.33.4", "addons: [{name: a, kustomize: ./a}]"), "addons cp1, addons cp2, addons cp3."),
        (Fleet::new("1.33.4", "addons: [{name: a, kustomize: /a}]"), "refused: cp1, cp2, cp3: it lacks /a"),
        (newer(), EVERYBODY),
        (Fleet::new("1.37.1", ""), "refused: cp1, cp2, cp3: Kubernetes goes one minor at a time"),
        (Fleet::new("1.32.3", ""), "refused: cp1, cp2, cp3: Kubernetes v1.33.4 cannot go back"),
        (
            Fleet::new("1.33.4", "podNetwork: routed\nnetworking: {podSubnet: 10.1.0.0/22}"),
            "refused: each node gets a /24",
        ),
        (newer().interrupted(1, "upgrade"), "upgrade cp2, upgrade cp1, upgrade cp3, upgrade w1, upgrade w2."),
        (same().wiped(&[0, 1, 2, 3, 4]), "bootstrap cp1, join cp2 & join cp3 & join w1 & join w2."),
        (same().wiped(&[1, 2, 3, 4]).interrupted(0, "bootstrap").silent(), "bootstrap cp1, join cp2 &"),
        (same().wiped(&[0, 4]), "join cp1, join w2."),
        (
            same().wiped(&[2]).on(2, |it| it.facts.paths.extend([crate::node::rehearsal::DIR.into()])),
            "refused: cp3: it holds a rehearsal; run `agent reset` there",
        ),
        (same().interrupted(2, "join"), "join cp3."),
        (same().on(1, |it| it.facts.standing = Standing::Stopped), "up cp2."),
        (same().silent(), "up cp1 & up cp2 & up cp3."),
        (
            newer().wiped(&[2]).with(|it| drop(it.etcd().members.pop())),
            "upgrade cp1, upgrade cp2, upgrade w1, upgrade w2, join cp3.",
        ),
        (same().with_unlisted_member(true), "."),
        (same().wiped(&[4]).with_unlisted_member(true).pruning(), "join w2, remove cp1."),
        (newer().with_unlisted_member(false).pruning(), "remove cp1, upgrade cp1"),
        (newer().with_unlisted_member(false), "refused: old is a member"),
        (newer().wiped(&[0]), "refused: cp1 must be replaced"),
        (same().wiped(&[0, 1]), "refused: etcd has no quorum"),
        (same().wiped(&[0, 1, 2]), "refused: every control-plane host is blank"),
        (same().on(3, |it| it.facts.standing = Standing::Stopped), "refused: w1: it has a control"),
        (same().on(0, |it| it.facts.paths.retain(|it| it.starts_with("/run"))), "refused: cp1: its control"),
        (same().on(2, |it| it.facts.clock_seconds = 31), "refused: cp3: its clock"),
    ]);
}

#[test]
fn what_a_host_reports_is_repaired_or_refused() {
    let obstacle =
        |may_pass| move |it: &mut Machine| it.review.upgrade = Some(Err(Obstacle { message: "no".into(), may_pass }));
    let preview = |has_changes| {
        move |it: &mut Machine| it.review.upgrade = Some(Ok(Preview { has_changes, ..Preview::default() }))
    };
    let stopped = |it: &mut Machine| it.facts.standing = Standing::Stopped;
    let without_workers = |is_unknown| {
        same().with(move |it| {
            it.inventory.view.nodes.iter_mut().for_each(|nodes| nodes.truncate(3));
            it.inventory.view.lacks_workers = is_unknown;
        })
    };
    assert_outlines([
        (without_workers(false), "up w1 & up w2."),
        (without_workers(true), "."),
        (same().on(3, |it| it.review.has_service_due = true), "up w1."),
        (newer().on(3, |it| it.review.has_service_due = true), EVERYBODY),
        (same().on(1, |it| it.review.down.push("the kubelet is stopped".into())), "up cp2."),
        (same().on(4, preview(true)), "upgrade w2."),
        (same().on(4, preview(false)), "."),
        (same().on(0, |it| it.review.addons.push("a: gone".into())), "addons cp1, addons cp2, addons cp3."),
        (
            same().on(0, |it| it.review.node_name = Some("old".into())).pruning(),
            "refused: cp1: this host is the Node old",
        ),
        (newer().on(1, obstacle(false)), "refused: cp2: no"),
        (newer().on(1, obstacle(true)), "refused: cp2: no"),
        (newer().on(1, obstacle(true)).on(2, stopped), "up cp3, upgrade cp1"),
        (newer().on(1, obstacle(false)).on(2, stopped), "refused: cp2: no"),
    ]);
}

#[test]
fn a_host_that_is_left_out_stops_only_what_is_unsafe_without_it() {
    let skipped = |it: &mut Machine| it.is_selected = false;
    assert_outlines([
        (newer().unseen(3).pruning(), "upgrade cp1, upgrade cp2, upgrade cp3, upgrade w2."),
        (Fleet::new("1.33.4", "profiling: true").on(0, skipped), "upgrade cp2, upgrade cp3, upgrade w1"),
        (newer().on(0, skipped), "refused: w1 would be a minor ahead of cp1"),
        (newer().on(0, skipped).unseen(4).unseen(3), "upgrade cp2, upgrade cp3."),
        (same().wiped(&[0, 1, 2, 3, 4]).unseen(4), "bootstrap cp1, join cp2 & join cp3 & join w1."),
        (same().wiped(&[0, 1, 2, 3, 4]).unseen(2), "refused: cp3 cannot be seen, and may have a cluster"),
    ]);
}

#[test]
fn a_restore_stops_every_member_first_and_never_buries_newer_data_unasked() {
    let (latest, named) = (|| RestorePoint::Latest, || RestorePoint::Snapshot("a".into()));
    let stale = |it: &mut Machine| {
        it.facts.standing = Standing::Stopped;
        it.view = Some(View { data_cluster_id: Some("old".into()), ..View::default() });
    };
    assert_outlines([
        (same().wiped(&[0, 1, 2, 4]).restoring(latest()), "restore cp1, join cp2, join cp3, up w1, join w2."),
        (same().restoring(named()), "backup cp1, stop cp2 & stop cp3, restore cp1, join cp2, join cp3, up w1 & up w2."),
        (same().restoring(latest()), "refused: the cluster lives"),
        (same().on(1, stale).restoring(latest()), "join cp2."),
        (same().on(1, stale).restoring(named()), "refused: an earlier restore is done"),
        (same().wiped(&[0, 1]).restoring(latest()), "refused: cp3 still has etcd's data"),
        (same().wiped(&[0, 1]).restoring(named()), "restore cp3, join cp1, join cp2"),
        (same().wiped(&[0, 2]).interrupted(1, "restore").restoring(latest()), "restore cp2, join cp1, join cp3"),
        (same().with_unlisted_member(true).restoring(named()), "refused: the member old serves"),
        (same().unseen(2).restoring(named()), "refused: the member cp3 serves"),
    ]);
}

#[test]
fn a_diff_is_shown_once_for_all_hosts_that_share_it_and_hides_secrets() {
    let mut fleet = Fleet::new("1.33.4", "profiling: true\nfiles: {/etc/a: {content: hunter2}}");
    for (host, flag) in fleet.inventory.hosts.iter_mut().zip(["a", "a", "b"]) {
        let diffs = [("/m".into(), format!("@@ -1 +1 @@\n {}\n+{flag}\n", host.name()))].into();
        host.review.upgrade = Some(Ok(Preview { diffs, ..Preview::default() }));
    }
    let stages = plan(&fleet.inventory, &fleet.config, &fleet.choices).unwrap();
    let deliveries = Delivery::all(&fleet.inventory, &stages, &fleet.config);
    let diffs = Outline::of(&deliveries, &stages, &fleet.config, &mut Remarks::default()).diffs;
    assert_eq!(Vec::from_iter(diffs.iter().map(|it| it.hosts.join(" "))), ["cp1 cp2 cp3 w1 w2", "cp1 cp2", "cp3"]);
    assert!(diffs[0].diff.contains("+profiling: true") && !diffs[0].diff.contains("hunter2"), "{}", diffs[0]);
}

#[test]
fn a_fault_stands_unless_it_is_of_a_host_that_was_left_out() {
    let view =
        View { faults: vec![fault("member", "cp3 is not serving"), fault("disk", "cp30 is full")], ..View::default() };
    let mut fleet = same().unseen(2);
    let control_planes = fleet.inventory.hosts.iter_mut().filter(|host| host.settings.node.role == Role::ControlPlane);
    control_planes.for_each(|host| host.view = Some(view.clone()));
    let Faults { standing, excused } = Faults::of(&fleet.inventory);
    assert_eq!(
        (standing, excused),
        (vec!["cp1: cp30 is full; do this".into()], vec!["cp1: cp3 is not serving; do this".into()])
    );
}

#[test]
fn hosts_of_two_clusters_are_refused_whether_or_not_they_see_each_other() {
    let running = |id| json!({"etcd": {"clusterId": id, "hasQuorum": true, "members": []}});
    let fault = |kind| json!({"faults": [{"kind": kind, "problem": "it says so", "remedy": "do this"}]});
    for (second, unfinished, expected) in [
        (running("a"), None, None),
        (json!({"dataClusterId": "a"}), None, None),
        (fault("stopped"), None, None),
        (running("b"), None, Some("cp2: the data is of the etcd cluster b")),
        (json!({"dataClusterId": "b"}), None, Some("cp2: the data is of the etcd cluster b")),
        (json!({"dataClusterId": "b"}), Some("join"), None),
        (fault("two-clusters"), None, Some("cp2: it says so; do this")),
        (fault("fenced"), None, Some("cp2: it says so; do this")),
    ] {
        let mut hosts = same().on(1, |it| it.facts.unfinished = unfinished.map(String::from)).inventory.hosts;
        for (host, view) in hosts.iter_mut().zip([running("a"), second.clone()]) {
            host.view = serde_json::from_value(view).unwrap();
        }
        let refusal = require_one_cluster(&hosts).err();
        let last_line = refusal.map(|it| it.to_string().lines().last().unwrap().trim().to_owned());
        assert_eq!(last_line.as_deref(), expected, "{second}");
    }
}

#[test]
fn what_a_host_has_is_kept_unless_it_must_follow_the_version() {
    let lacks = |fleet: Fleet, index: usize| {
        let releases = Needs::of(&fleet.inventory.hosts[index], &fleet.config, "", None).releases;
        Vec::from_iter(releases.iter().map(|release| release.package.program())).join(" ")
    };
    let own = |it: &mut Fleet| {
        it.inventory.hosts[0].facts.programs =
            ["containerd", "kubectl", "etcdutl"].map(|it| (it.into(), it.into())).into()
    };
    let ours = |it: &mut Fleet| it.inventory.hosts[0].facts.receipts = [(Package::Etcd, "3.5.32".into())].into();
    assert_eq!(lacks(Fleet::new("1.33.4", "").wiped(&[3]), 3), "runc host-local containerd kubeadm kubelet");
    assert_eq!(lacks(Fleet::new("1.33.4", "backup: {repository: /a}").with(own).with(ours), 0), "restic");
    assert_eq!(lacks(Fleet::new("1.34.3", "").with(own), 0), "kubeadm kubelet");
    assert_eq!(lacks(Fleet::new("1.34.3", "").with(own).with(ours), 0), "kubeadm kubelet etcdutl");
}
