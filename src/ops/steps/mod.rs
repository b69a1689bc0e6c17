//! The steps that operations are made of. This file says what each is; the others beside it do the work.

mod cluster;
mod control_plane;
mod data;
mod host;
mod membership;
pub mod rollback;
mod work;

use std::fmt;

pub use control_plane::await_pods;
pub use host::JOIN_CONFIG;
pub use membership::can_be_spared;
pub use work::Work;

use super::changes::Changes;
use crate::{
    backup::Reason,
    cluster::Api,
    config::Version,
    engine::{self, Recovery},
    etcd::Member,
};

/// A member, as a plan names it.
#[derive(Clone, Debug, PartialEq)]
pub struct Who {
    pub id: u64,
    pub label: String,
}

impl From<&Member> for Who {
    fn from(member: &Member) -> Self {
        Self { id: member.id, label: member.label().into() }
    }
}

#[derive(Clone, Debug)]
pub enum Step {
    // The host
    InstallComponents,
    ApplySysctls,
    /// With `in_use`, what a control plane leaves on a host is no obstacle.
    Preflight {
        in_use: bool,
    },
    PullImages,
    WriteFiles(Changes),
    RootKubeconfig,
    Approver,
    JoinWorker {
        in_use: bool,
        by_ticket: Api,
    },
    AwaitKubelet,
    RestartKubelet,
    /// Once the Node is gone their controllers start them elsewhere, and a kubelet with no API server never hears of it.
    EndPods,
    Erase,

    // Its control plane
    /// Stops what the changes restart, writes them, and starts it again.
    Swap(Changes),
    AwaitPods(Vec<String>),
    /// For a member that starts among peers which may come much later.
    AwaitQuorum,
    CheckServed,
    Park,
    ParkAllButEtcd,
    Unpark,
    RemoveManifests,
    SaveRollback(Changes),
    RollBack,
    Commit,

    // Its etcd data
    PrepareData,
    SetDataAside,
    ReplayData,
    UnpackSnapshot {
        highest_revision: i64,
    },
    PlaceData,

    // The members
    /// Takes the lock of a cluster that this host has just started, whoever held it in the snapshot.
    SeizeLock,
    ConfirmSafe(Who),
    HandOver(Who),
    RemoveMember {
        who: Who,
        regardless: bool,
    },
    AddLearner,
    Promote,
    AbandonJoin,
    Unlock,
    Compact,
    Defragment(Who),
    Disarm,

    // The cluster
    DeleteNode(String),
    ForgetLostHosts,
    MarkNode,
    Relabel,
    Publish,
    CoreAddons,
    SpreadDns {
        joining: bool,
    },
    BindKubeletClient,
    Addon {
        name: String,
        only_missing: bool,
    },
    RecordHost,
    /// Tells the other hosts and the workers how far the rollout is.
    Progress {
        reached: Version,
        finished: bool,
    },
    Drain,
    Uncordon,

    // Backups
    Backup(Reason),
    LocalSnapshot,
    NoteBackedUp,
    Retain,
}

impl Step {
    fn words(&self) -> (&'static str, String) {
        let fixed = |name, text: &str| (name, text.to_owned());
        match self {
            Self::InstallComponents => fixed("install-components", "install the components"),
            Self::ApplySysctls => fixed("apply-sysctls", "apply the sysctls"),
            Self::Preflight { .. } => fixed("preflight", "run kubeadm's preflight checks"),
            Self::PullImages => fixed("pull-images", "fetch the images"),
            Self::WriteFiles(changes) => ("write-files", format!("write {} files", changes.files.len())),
            Self::RootKubeconfig => fixed("root-kubeconfig", "give root a kubeconfig"),
            Self::Approver => fixed("approver", "set up the approver of kubelet certificates"),
            Self::JoinWorker { .. } => fixed("join-worker", "join as a worker"),
            Self::AwaitKubelet => fixed("await-kubelet", "wait for the kubelet to report"),
            Self::RestartKubelet => fixed("restart-kubelet", "restart the kubelet, which registers the Node"),
            Self::ParkAllButEtcd => fixed("drain-api", "drain and stop the API server"),
            Self::Relabel => fixed("relabel", "bring the Nodes' labels and taints up to date"),
            Self::BindKubeletClient => fixed("bind-kubelet-client", "let the API servers use the kubelet API"),
            Self::SpreadDns { .. } => fixed("spread-dns", "fit CoreDNS to the number of hosts, where enabled"),
            Self::Addon { name, only_missing: false } => ("addon", format!("apply the add-on {name}")),
            Self::Addon { name, only_missing: true } => ("addon", format!("apply the add-on {name}, if it is missing")),
            Self::EndPods => fixed("end-pods", "end the pods of this host"),
            Self::Erase => fixed("erase", "delete this host's keys, data and settings"),
            Self::Swap(changes) if changes.restart.is_empty() => {
                ("swap", format!("write {} files", changes.files.len()))
            }
            Self::Swap(changes) => {
                let verb = if changes.previous.is_empty() { "start" } else { "restart" };
                let names = Vec::from_iter(changes.restart.iter().map(|name| name.trim_start_matches("kube-")));
                ("swap", format!("write {} files and {verb} {}", changes.files.len(), names.join(", ")))
            }
            Self::AwaitPods(_) => fixed("await-pods", "wait for the control plane"),
            Self::AwaitQuorum => fixed("await-quorum", "wait for enough peers"),
            Self::CheckServed => fixed("check-served", "check that the new certificates are served"),
            Self::Park => fixed("stop", "stop the control plane"),
            Self::Unpark => fixed("start", "start the control plane"),
            Self::RemoveManifests => fixed("remove-manifests", "remove the manifests"),
            Self::SaveRollback(_) => fixed("save-rollback", "keep the way back"),
            Self::RollBack => fixed("roll-back", "roll back"),
            Self::Commit => fixed("commit", "drop the way back"),
            Self::PrepareData => fixed("prepare-data", "make etcd's folder"),
            Self::SetDataAside => fixed("set-data-aside", "set the old etcd data aside"),
            Self::ReplayData => fixed("replay-data", "take a snapshot from a copy of this member's data"),
            Self::UnpackSnapshot { .. } => fixed("unpack-snapshot", "turn the snapshot into a new cluster's data"),
            Self::PlaceData => fixed("place-data", "put that data in place"),
            Self::SeizeLock => fixed("lock", "take the cluster lock"),
            Self::ConfirmSafe(who) => ("confirm-safe", format!("check again that {} can be spared", who.label)),
            Self::HandOver(who) => ("hand-over", format!("hand over etcd's leadership if {} has it", who.label)),
            Self::RemoveMember { who, .. } => ("remove-member", format!("remove the member {}", who.label)),
            Self::AddLearner => fixed("add-learner", "add this host as a learner"),
            Self::Promote => fixed("promote", "let it catch up, and make it a voter"),
            Self::AbandonJoin => fixed("abandon-join", "take the learner out again"),
            Self::Unlock => fixed("unlock", "release the cluster lock"),
            Self::Compact => fixed("compact", "compact etcd's history"),
            Self::Defragment(who) => ("defragment", format!("defragment {}", who.label)),
            Self::Disarm => fixed("disarm", "clear the NOSPACE alarm"),
            Self::DeleteNode(name) => ("delete-node", format!("delete the Node {name}")),
            Self::ForgetLostHosts => fixed("forget-lost-hosts", "drop the records of hosts that are gone"),
            Self::MarkNode => fixed("mark-node", "wait for the Node, and mark it"),
            Self::Publish => fixed("publish", "write kubeadm's records to the cluster"),
            Self::CoreAddons => fixed("core-addons", "apply kube-proxy, CoreDNS and the like, where enabled"),
            Self::RecordHost => fixed("record-host", "record this host's version"),
            Self::Progress { finished: true, .. } => fixed("finish-rollout", "record that every host is up to date"),
            Self::Progress { .. } => fixed("note-rollout", "record that the rollout has begun"),
            Self::Drain => fixed("drain", "evict this host's pods"),
            Self::Uncordon => fixed("uncordon", "let pods back onto this host"),
            Self::Backup(Reason::BeforeUpgrade) => fixed("backup-before", "take a backup, and check it"),
            Self::Backup(_) => fixed("backup", "take a backup"),
            Self::LocalSnapshot => fixed("local-snapshot", "save a snapshot on this host, as there is no repository"),
            Self::NoteBackedUp => fixed("note-backup", "record the backup for the other hosts"),
            Self::Retain => fixed("retain", "forget the backups that have expired"),
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.words().1)
    }
}

impl engine::Step for Step {
    fn name(&self) -> &'static str {
        self.words().0
    }

    fn recovery(&self) -> Recovery<Self> {
        match self {
            Self::AddLearner => Recovery::Undo(Self::AbandonJoin),
            Self::SaveRollback(_) => Recovery::Undo(Self::RollBack),
            Self::Drain => Recovery::Undo(Self::Uncordon),
            Self::Promote | Self::Commit | Self::PlaceData | Self::Erase => Recovery::NoReturn,
            Self::InstallComponents
            | Self::ApplySysctls
            | Self::Preflight { .. }
            | Self::PullImages
            | Self::BindKubeletClient
            | Self::UnpackSnapshot { .. }
            | Self::ConfirmSafe(_)
            | Self::HandOver(_)
            | Self::Backup(_)
            | Self::LocalSnapshot
            | Self::NoteBackedUp
            | Self::Addon { .. } => Recovery::Harmless,
            _ => Recovery::Keep,
        }
    }
}

/// The names of a plan's steps, for tests.
#[cfg(test)]
pub fn outline(plan: &engine::Plan<Step>) -> String {
    plan.steps().map(engine::Step::name).collect::<Vec<_>>().join(" ")
}
