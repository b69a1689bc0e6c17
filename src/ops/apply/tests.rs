use super::{
    hosts::{Etcd, Machine, Member, Node, View, check, require_one_cluster},
    needs::Needs,
    plan::{Choices, plan},
};
use crate::{
    config::{Config, Version},
    remote::{Facts, Remote, Standing},
    supply::{Arch, Package},
};

const NODES: &str = "nodes: {cp1: {}, cp2: {}, cp3: {}, w1: {role: worker}, w2: {role: worker}}";

fn text(version: &str, more: &str) -> String {
    format!("clusterName: lab\nvirtualIP: 192.0.2.9\nkubernetesVersion: {version}\n{NODES}\n{more}")
}

/// A healthy cluster of 1.33.4, and the config that is to be applied to it.
struct Fleet {
    config: Config,
    hosts: Vec<Machine>,
    view: View,
    prunes: bool,
}

impl Fleet {
    fn new(version: &str, more: &str) -> Self {
        let (config, old) = (Config::parse("", text(version, more).as_bytes()).unwrap(), Some(Version::new(1, 33, 4)));
        let machine = |node: &crate::config::ListedNode| {
            let facts = Facts {
                standing: if node.name.starts_with("cp") { Standing::ControlPlane } else { Standing::Worker },
                arch: Some(Arch::OWN),
                applied: Some(text("1.33.4", "").into()),
                kubelet: old,
                kubeadm: old,
                paths: ["/run/systemd/system", crate::node::state::PATH].map(String::from).into(),
                ..Facts::default()
            };
            Machine {
                remote: Remote::detached(&node.key),
                settings: config.settings_of(node, version.parse().unwrap()).unwrap(),
                facts,
            }
        };
        let members = ["cp1", "cp2", "cp3"].map(|name| Member { name: name.into(), serving: true }).into();
        let nodes = config
            .nodes()
            .iter()
            .map(|node| Node { name: node.name.clone(), ready: true, ..Node::default() })
            .collect();
        let view = View {
            etcd: Some(Etcd { cluster_id: None, has_quorum: true, members }),
            nodes: Some(nodes),
            ..View::default()
        };
        Self { hosts: config.nodes().iter().map(machine).collect(), config, view, prunes: false }
    }

    fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    fn etcd(&mut self) -> &mut Etcd {
        self.view.etcd.as_mut().unwrap()
    }

    fn wiped(mut self, indexes: &[usize]) -> Self {
        for &index in indexes {
            let facts = &mut self.hosts[index].facts;
            *facts = Facts { arch: facts.arch, paths: ["/run/systemd/system".into()].into(), ..Facts::default() };
            self.etcd().members.get_mut(index).into_iter().for_each(|member| member.serving = false);
        }
        match self.etcd().members.iter().filter(|member| member.serving).count() {
            0 => self.view = View::default(),
            serving => self.etcd().has_quorum = serving > 1,
        }
        self
    }

    fn outline(&self) -> String {
        let choices = Choices { prunes: self.prunes, workers_at_once: 1 };
        let stages = check(&self.hosts, &self.config)
            .and_then(|()| plan(&self.hosts, &vec![Needs::default(); 5], &self.view, &self.config, &choices));
        let stage = |stage: &super::plan::Stage| {
            let tasks =
                stage.tasks.iter().map(|(index, task)| format!("{} {}", task.name(), self.hosts[*index].name()));
            Vec::from_iter(tasks).join(if stage.at_once == 1 { ", " } else { " & " })
        };
        stages.map_or_else(
            |refusal| format!("refused: {refusal}"),
            |stages| Vec::from_iter(stages.iter().map(stage)).join(", ") + ".",
        )
    }
}

#[test]
fn each_fleet_gets_only_what_differs_in_a_safe_order_or_is_refused() {
    let (same, newer) = (|| Fleet::new("1.33.4", ""), || Fleet::new("1.34.3", ""));
    let interrupted =
        |index: usize, name: &'static str| move |it: &mut Fleet| it.hosts[index].facts.unfinished = Some(name.into());
    let stranger = |serving| move |it: &mut Fleet| it.etcd().members.push(Member { name: "old".into(), serving });
    let everybody = "upgrade cp1, upgrade cp2, upgrade cp3, upgrade w1, upgrade w2.";
    for (fleet, expected) in [
        (same(), "."),
        (Fleet::new("v1.33.4", "# a comment\nssh: {user: me}\ndownloads: {runc: 1.4.0}"), "."),
        (Fleet::new("1.33.4", "profiling: true"), everybody),
        (Fleet::new("1.33.4", "addons: [{name: a, kustomize: /a}]"), "addons cp1, addons cp2, addons cp3."),
        (newer(), everybody),
        (same().with(|it| _ = it.hosts[3].facts.unserved.insert("/usr/local/bin/agent".into())), "up w1."),
        (newer().with(interrupted(1, "upgrade")), "upgrade cp2, upgrade cp1, upgrade cp3, upgrade w1, upgrade w2."),
        (same().wiped(&[0, 1, 2, 3, 4]), "bootstrap cp1, join cp2 & join cp3 & join w1 & join w2."),
        (
            same().wiped(&[1, 2, 3, 4]).with(interrupted(0, "bootstrap")).with(|it| it.view = View::default()),
            "bootstrap cp1, join cp2 &",
        ),
        (same().wiped(&[0, 4]), "join cp1, join w2."),
        (
            same().wiped(&[2]).with(|it| it.hosts[2].facts.paths.extend([crate::node::rehearsal::DIR.into()])),
            "refused: nothing was changed:\n  cp3: it holds a rehearsal; run `agent reset` there",
        ),
        (same().with(interrupted(2, "join")), "join cp3."),
        (same().with(|it| it.hosts[1].facts.standing = Standing::Stopped), "up cp2."),
        (same().with(|it| it.view = View::default()), "up cp1 & up cp2 & up cp3."),
        (
            newer().wiped(&[2]).with(|it| drop(it.etcd().members.pop())),
            "upgrade cp1, upgrade cp2, upgrade w1, upgrade w2, join cp3.",
        ),
        (same().with(stranger(true)), "."),
        (same().wiped(&[4]).with(stranger(true)).with(|it| it.prunes = true), "join w2, remove cp1."),
        (newer().with(stranger(false)).with(|it| it.prunes = true), "remove cp1, upgrade cp1"),
        (newer().with(stranger(false)), "refused: old is a member"),
        (newer().wiped(&[0]), "refused: cp1 must be replaced"),
        (same().wiped(&[0, 1]), "refused: etcd has no quorum"),
        (same().wiped(&[0, 1, 2]), "refused: every control-plane host is blank"),
        (
            same().with(|it| it.hosts[3].facts.standing = Standing::Stopped),
            "refused: nothing was changed:\n  w1: it has a control",
        ),
        (
            same().with(|it| it.hosts[0].facts.paths.retain(|it| it.starts_with("/run"))),
            "refused: nothing was changed:\n  cp1: its control",
        ),
        (same().with(|it| it.hosts[2].facts.clock_seconds = 31), "refused: nothing was changed:\n  cp3: its clock"),
    ] {
        assert!(fleet.outline().starts_with(expected), "expected {expected}, found {}", fleet.outline());
    }
}

#[test]
fn hosts_of_two_clusters_are_refused_whether_or_not_they_see_each_other() {
    use serde_json::json;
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
        let fleet = Fleet::new("1.33.4", "").with(|it| it.hosts[1].facts.unfinished = unfinished.map(String::from));
        let views = [running("a"), second.clone()].map(|view| serde_json::from_value(view).unwrap());
        let refusal = require_one_cluster(&Vec::from_iter(fleet.hosts.iter().zip(views))).err();
        let last_line = refusal.map(|it| it.to_string().lines().last().unwrap().trim().to_owned());
        assert_eq!(last_line.as_deref(), expected, "{second}");
    }
}

#[test]
fn what_a_host_has_is_kept_unless_it_must_follow_the_version() {
    let lacks = |fleet: Fleet, index: usize| {
        let releases = Needs::of(&fleet.hosts[index], &fleet.config, "", None).releases;
        Vec::from_iter(releases.iter().map(|release| release.package.program())).join(" ")
    };
    let own = |it: &mut Fleet| {
        it.hosts[0].facts.programs = ["containerd", "kubectl", "etcdutl"].map(|it| (it.into(), it.into())).into()
    };
    let ours = |it: &mut Fleet| it.hosts[0].facts.receipts = [(Package::Etcd, "3.5.32".into())].into();
    assert_eq!(lacks(Fleet::new("1.33.4", "").wiped(&[3]), 3), "runc host-local containerd kubeadm kubelet");
    assert_eq!(lacks(Fleet::new("1.33.4", "backup: {repository: /a}").with(own).with(ours), 0), "restic");
    assert_eq!(lacks(Fleet::new("1.34.3", "").with(own), 0), "kubeadm kubelet");
    assert_eq!(lacks(Fleet::new("1.34.3", "").with(own).with(ours), 0), "kubeadm kubelet etcdutl");
}
