//! Every reason for which the agent will not go on, each with its evidence and a remedy.

use std::path::PathBuf;

use crate::config::Version;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("another agent is at work on this host; wait for it to end")]
    Busy,
    #[error("{0} Pass --yes to go on.")]
    Unanswered(String),
    #[error("nothing is mounted at {}, where the config expects etcd's volume; mount it first", .0.display())]
    VolumeMissing(PathBuf),
    #[error("this host is a worker in the config, and {0} is for control-plane hosts")]
    NotControlPlane(&'static str),
    #[error("this host has no control plane; use `agent up`, or `agent bootstrap`, `join` or `restore`")]
    NotInstalled,
    #[error("{0} is not an address of this host; correct its entry under `nodes`, or name the right one with --node")]
    ForeignAddress(std::net::IpAddr),
    #[error("this host's control plane is stopped; start it with `agent up` first")]
    Stopped,
    #[error("an `agent {0}` was interrupted here; run it again first, or `agent up`")]
    Unfinished(String),
    #[error(
        "kubeadm {found} does not fit Kubernetes {wanted}; name one of the same minor with --kubeadm or under `components`"
    )]
    KubeadmMisfit { found: Version, wanted: Version },
    #[error(
        "the control plane would lack {}. Join by `agent ticket --role control-plane` or from a backup that has \
         them, put them on this host, or turn off the setting that needs them", paths(.0)
    )]
    MissingFiles(Vec<PathBuf>),
    #[error("{} defines the pod {pod} a second time, and the kubelet may run that one; move it out of the folder", .path.display())]
    StrayManifest { path: PathBuf, pod: String },
    #[error("{program} {version} has no --{flag} and would not start; {remedy}")]
    UnknownFlag { program: &'static str, version: Version, flag: String, remedy: String },
    #[error(
        "this host has cgroup v1, on which the kubelet {0} would not start; boot it with cgroup v2, or set \
         `kubelet: {{config: {{failCgroupV1: false}}}}`. The agent then passes over kubeadm's check of this, as \
         `ignorePreflightErrors: [SystemVerification]` would"
    )]
    OldCgroups(Version),
    #[error(
        "etcd's v2 store on this host has data, and etcd 3.6 does not start with that. Copy out what you need and \
         delete those keys through the v2 API, then upgrade every host once with `etcd: {{extraArgs: \
         {{snapshot-count: 1}}}}` on etcd 3.5, and remove that flag again"
    )]
    V2Data,
    #[error(
        "etcd cannot go from {from} straight to {to}. First upgrade every host with `{line}`; kubernetesVersion can \
         rise in that same round. Then remove that line, and upgrade every host again"
    )]
    EtcdStop { from: Version, to: Version, line: String },
    #[error("the image {0} is not on this host and images.pullPolicy is Never; import it first")]
    MissingImage(String),
    #[error("{} has {} MiB free and {} MiB are needed; make room first", .path.display(), .free >> 20, .needed >> 20)]
    NoRoom { path: PathBuf, free: u64, needed: u64 },

    #[error("a cluster answers already, at {0}; use `agent join`")]
    ClusterExists(String),
    #[error(
        "the repository has backups of `{0}`; use `agent join` if that cluster lives and `agent restore` if not. \
         A new cluster needs another clusterName or repository"
    )]
    BackupsExist(String),
    #[error("cannot tell whether this cluster has backups: {0}")]
    RepositoryUnknown(String),
    #[error("{gap}{}", .readable.as_ref().map(|id| format!(". To use the newest readable one, pass --snapshot {id}")).unwrap_or_default())]
    IncompleteListing { gap: String, readable: Option<String> },
    #[error(
        "the repository has backups of another cluster named `{0}`, with another CA; use another repository for this one"
    )]
    NameTaken(String),
    #[error(
        "this host has been a member of a cluster; `agent up` starts it, `agent status` says what ails it, and `agent reset` blanks it"
    )]
    NotBlank,
    #[error("this host has etcd data; pass --replace to set it aside, or use `agent etcd recover` to go on from it")]
    HasData,
    #[error("this host has no whole etcd data; use `agent restore`")]
    NoData,
    #[error("etcd still answers at {0}; run `agent stop --lose-quorum` there first, or use `agent join` here")]
    MemberAnswers(String),
    #[error("{0} has fresher data; run `agent etcd recover` there")]
    FresherMember(String),
    #[error(
        "the cluster has quorum, so there is nothing to recover; remove dead members with `agent etcd remove NAME`"
    )]
    HasQuorum,

    #[error("no cluster answers ({0}); check the network, or use `agent restore` if it is gone")]
    NoCluster(String),
    #[error(
        "the cluster has no quorum: {} not serving. Start them, or if they are gone for good run \
         `agent etcd recover` on a survivor", list(.0)
    )]
    NoQuorum(Vec<String>),
    #[error("{} not serving; bring that back first, or take it out with `agent etcd remove NAME`", list(.0))]
    Ailing(Vec<String>),
    #[error("without {member} the cluster would have no quorum; {remedy}")]
    WouldLoseQuorum { member: String, remedy: &'static str },
    #[error(
        "this host may hold the last copy of the cluster's data; take a backup, then use `agent reset --yes --lose-data`"
    )]
    LastCopy,
    #[error(
        "`{0}` is alive in the cluster under this host's name or address; rename this host, or run `agent leave` on that one"
    )]
    Namesake(String),
    #[error("the learner {0} is still catching up, and etcd takes one at a time; try again once it has joined")]
    LearnerSyncing(String),
    #[error(
        "this host's data is of another cluster ({0:x}), which still has quorum; if that one is not wanted, run \
         `agent stop --lose-quorum` on its hosts first"
    )]
    OtherClusterAlive(u64),
    #[error(
        "this host's data is from a later restore than the cluster that answers; stop that cluster's hosts, and use `agent up` here"
    )]
    OwnDataIsNewer,
    #[error(
        "two clusters stand behind one endpoint: this host's data is of {own:x}, and {other:x} answers at {at}. \
         Run `agent stop --lose-quorum` and then `agent join` on the hosts from before the restore"
    )]
    TwoClusters { own: u64, other: u64, at: String },
    #[error("this host's clock is {0} s off the cluster's; set the clock first")]
    Clock(i64),
    #[error("the cluster runs {what} {running} and this host would run {own}; set `{line}` in the config")]
    VersionMisfit { what: &'static str, running: Version, own: Version, line: String },
    #[error(
        "{setting} is `{running}` in the cluster and `{wanted}` by the config, and cannot change on a live cluster; set it back"
    )]
    Fixed { setting: &'static str, running: String, wanted: String },

    #[error(
        "{what} {from} cannot go back to {to}; set the version back, or use `agent restore` with a backup from before"
    )]
    Downgrade { what: &'static str, from: Version, to: Version },
    #[error("{why}; first upgrade every host with `{line}`")]
    StepFirst { why: String, line: String },
    #[error(
        "the kubelet {kubelet} of {node} does not fit an API server {server}: it may be three minors older, and never newer"
    )]
    KubeletSkew { node: String, kubelet: Version, server: Version },
    #[error("the upgrade failed on {node}: {reason}\nMend that, then run `agent upgrade` again")]
    PeerFailed { node: String, reason: String },
    #[error("this cluster was not made by the agent; run `agent adopt` first")]
    NotAdopted,
    #[error("cannot adopt this cluster: {0}")]
    CannotAdopt(String),

    #[error("this host is not under `nodes` in the config; say what it is with --role, or which entry with --node")]
    UnknownHost,
    #[error("the cluster is gone and has backups; run `agent restore` on one host, or set recovery.autoRestore")]
    RestoreNotAllowed,
    #[error("cannot tell what this host should do: {0}")]
    CannotTell(String),
}

fn list(members: &[String]) -> String {
    format!("{} {}", members.join(", "), if members.len() == 1 { "is" } else { "are" })
}

fn paths(paths: &[PathBuf]) -> String {
    paths.iter().map(|path| path.display().to_string()).collect::<Vec<_>>().join(", ")
}

/// `Err(refusal)` unless the condition holds.
pub fn require(condition: bool, refusal: impl FnOnce() -> Refusal) -> Result<(), Refusal> {
    if condition { Ok(()) } else { Err(refusal()) }
}
