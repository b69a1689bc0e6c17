//! From the faults that all hosts report to their causes. Every control-plane host reports the whole cluster, and one
//! broken host fails many checks. No fault is dropped: each is a cause, or is listed under one.

use std::sync::LazyLock;

use regex::Regex;
use serde::Serialize;
use serde_json::Value;

use super::facts::Finding;
use crate::config::ListedNode;

/// The kinds of fault that keep a host from serving, the most basic first.
const STOPPING: [&str; 13] = [
    "unreachable",
    "fenced",
    "volume",
    "disk",
    "address",
    "interrupted",
    "data",
    "ca",
    "certificate",
    "missing-file",
    "left",
    "stopped",
    "blank",
];
/// Those that a host shows once it does not serve. If it has none of the above, the first of these is the cause.
const SYMPTOMS: [&str; 8] =
    ["not-a-member", "member-gone", "edited", "component", "service", "member", "node", "network"];
/// Others that are about the host that reports them.
const OWN: [&str; 4] = ["config", "unreadable", "drift", "rehearsal"];
/// Those that every host shows while the cluster does not serve.
const OF_OUTAGE: [&str; 7] = ["endpoint", "component", "member", "node", "network", "stream", "restorable"];
/// Each host words these in its own way.
const ONE_OF_A_KIND: [&str; 6] = ["diverged", "no-quorum", "endpoint", "stream", "restorable", "fork"];

/// One host, with what it has reported.
pub struct Witness {
    name: String,
    /// By which the others may speak of it.
    aliases: [String; 2],
    is_control_plane: bool,
    sees_quorum: bool,
    faults: Vec<Finding>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Cause {
    /// `None` for one of the whole cluster.
    pub host: Option<String>,
    #[serde(flatten)]
    pub finding: Finding,
    /// The problems that follow from it.
    pub effects: Vec<String>,
    /// The host whose remedy this is.
    #[serde(skip)]
    pub reporter: Option<String>,
}

impl Witness {
    pub fn new(node: &ListedNode, is_control_plane: bool, status: &Result<Value, String>) -> Self {
        let faults = match status {
            Ok(status) => serde_json::from_value(status["faults"].clone()).unwrap_or_default(),
            Err(why) => vec![unreachable(why)],
        };
        Self {
            name: node.key.clone(),
            aliases: [node.name.clone(), node.etcd_name.clone()],
            is_control_plane,
            sees_quorum: status.as_ref().is_ok_and(|status| status["etcd"]["hasQuorum"] == true),
            faults,
        }
    }

    /// A control-plane host, by the names of its Node and its member. It reports nothing if `status` is null.
    pub fn of_member(node: &str, member: &str, status: &Value) -> Self {
        Self {
            name: node.into(),
            aliases: [node.into(), member.into()],
            is_control_plane: true,
            sees_quorum: status["etcd"]["hasQuorum"] == true,
            faults: serde_json::from_value(status["faults"].clone()).unwrap_or_default(),
        }
    }

    fn is_named_in(&self, text: &str) -> bool {
        let mut words = text.split([' ', ',', ':']);
        words.any(|word| self.aliases.iter().any(|alias| alias == word))
    }
}

fn unreachable(why: &str) -> Finding {
    let remedy = match why.contains("`agent apply`") {
        true => "run `agent apply`",
        false => {
            "start the host, or repair SSH to it. If it is permanently lost, remove it from `nodes` and run \
             `agent apply --prune`"
        }
    };
    Finding { kind: "unreachable".into(), problem: why.into(), remedy: remedy.into() }
}

/// For the hosts whose config is not the one on this machine.
pub fn other_config(hosts: &[&str], of: usize) -> Option<Cause> {
    let names = match hosts.len() {
        0 => return None,
        count if count == of && of > 1 => "every host".into(),
        count @ 6.. => format!("{} and {} more", hosts[..5].join(", "), count - 5),
        _ => hosts.join(", "),
    };
    let finding = Finding {
        kind: "local-config".into(),
        problem: format!("the config here differs from the one on {names}"),
        remedy: "`agent apply --dry-run` shows the difference, and `agent apply` applies it".into(),
    };
    Some(Cause { host: None, finding, effects: Vec::new(), reporter: None })
}

impl Cause {
    pub fn headline(&self) -> String {
        let problem = &self.finding.problem;
        self.host.as_ref().map_or(problem.clone(), |host| format!("{host}: {problem}"))
    }

    fn kind(&self) -> &str {
        &self.finding.kind
    }

    /// The lower, the more basic. `None` for a fault that has nothing to do with whether its host serves.
    fn depth(&self) -> Option<(usize, bool)> {
        let depth = STOPPING.iter().chain(&SYMPTOMS).position(|kind| *kind == self.kind())?;
        self.host.as_ref().map(|_| (depth, self.reporter != self.host))
    }

    fn is_same_as(&self, other: &Self) -> bool {
        static DURATION: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r"\b[\d.]+ ?(m?s|min|h)\b").expect("it is valid"));
        let timeless = |cause: &Self| DURATION.replace_all(&cause.finding.problem, "").into_owned();
        (self.kind(), &self.host) == (other.kind(), &other.host)
            && (ONE_OF_A_KIND.contains(&self.kind()) || timeless(self) == timeless(other))
    }

    fn absorb(&mut self, effect: Cause) {
        self.effects.push(effect.headline());
        self.effects.extend(effect.effects);
    }
}

/// Finds out which host a fault is about.
fn attribute(fault: &Finding, reporter: &Witness, all: &[Witness]) -> Cause {
    let (mut finding, kind) = (fault.clone(), fault.kind.as_str());
    // A host repeats what the others report of themselves, after their names.
    let repeated = fault.problem.split_once(": ").and_then(|(name, problem)| {
        let host = all.iter().find(|host| host.aliases.iter().any(|alias| alias == name))?;
        Some((host, problem)).filter(|_| fault.remedy.starts_with(&format!("on {name}: ")))
    });
    let subject = fault.problem.split(" is not healthy").next().unwrap_or_default();
    let host = match kind {
        "diverged" => None,
        _ if repeated.is_some() => repeated.map(|(host, _)| host),
        "member" | "member-gone" | "node" => all.iter().find(|host| host.is_named_in(subject)),
        "component" => all.iter().find(|host| host.is_named_in(subject)).or(Some(reporter)),
        _ if STOPPING.iter().chain(&SYMPTOMS).chain(&OWN).any(|own| *own == kind) => Some(reporter),
        _ => None,
    };
    if let Some((_, problem)) = repeated {
        finding.problem = problem.into();
    }
    if kind == "blank" {
        finding.remedy = "run `agent apply`".into();
    }
    Cause { host: host.map(|host| host.name.clone()), finding, effects: vec![], reporter: Some(reporter.name.clone()) }
}

fn distinct(witnesses: &[Witness]) -> Vec<Cause> {
    let mut all = Vec::new();
    for witness in witnesses {
        all.extend(witness.faults.iter().map(|fault| (!witness.sees_quorum, attribute(fault, witness, witnesses))));
    }
    // A host's own word on itself counts most, and then that of a host that sees the cluster.
    all.sort_by_key(|(is_cut_off, fault)| (fault.host.is_none() || fault.reporter != fault.host, *is_cut_off));
    let mut kept = Vec::<Cause>::new();
    for (_, fault) in all {
        if !kept.iter().any(|known| known.is_same_as(&fault)) {
            kept.push(fault);
        }
    }
    kept
}

/// Moves the faults that `follows` selects under the one at that index.
fn fold(faults: &mut Vec<Cause>, index: usize, follows: impl Fn(&Cause) -> bool) {
    let mut cause = faults.remove(index);
    faults.extract_if(.., |fault| follows(fault)).for_each(|effect| cause.absorb(effect));
    faults.insert(index.min(faults.len()), cause);
}

fn deepest(faults: &[Cause], host: &str) -> Option<usize> {
    let own = faults.iter().enumerate().filter(|(_, fault)| fault.host.as_deref() == Some(host));
    own.filter_map(|(index, fault)| Some((fault.depth()?, index))).min().map(|(_, index)| index)
}

pub fn find(witnesses: &[Witness]) -> Vec<Cause> {
    let (mut faults, has_quorum) = (distinct(witnesses), witnesses.iter().any(|witness| witness.sees_quorum));
    let is_single = witnesses.iter().filter(|witness| witness.is_control_plane).count() == 1;
    for Witness { name, is_control_plane, .. } in witnesses {
        let Some(index) = deepest(&faults, name) else { continue };
        let is_stopping = STOPPING.contains(&faults[index].kind());
        // The only control-plane host takes the whole cluster with it.
        let stops_cluster = *is_control_plane && is_single && !has_quorum;
        fold(&mut faults, index, |fault| match &fault.host {
            Some(host) if host == name => {
                SYMPTOMS.contains(&fault.kind()) && !(is_stopping && fault.kind() == "edited")
            }
            None if fault.kind() == "no-quorum" => {
                stops_cluster || (has_quorum && fault.reporter.as_ref() == Some(name))
            }
            _ => stops_cluster && OF_OUTAGE.contains(&fault.kind()),
        });
    }
    if let Some(index) = faults.iter().position(|fault| fault.kind() == "no-quorum").filter(|_| !has_quorum) {
        let silence = faults[index].finding.problem.clone();
        // A member that is silent has a cause of its own. The others only wait for it.
        let is_silent = |fault: &Cause| {
            witnesses.iter().any(|host| fault.host.as_ref() == Some(&host.name) && host.is_named_in(&silence))
        };
        fold(&mut faults, index, |fault| OF_OUTAGE.contains(&fault.kind()) && !is_silent(fault));
    }
    faults.sort_by_key(|fault| fault.depth().map_or(STOPPING.len(), |(depth, _)| depth));
    faults
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each line is `REPORTER KIND PROBLEM`. The hosts are cp1 to cp`planes`, and w6.
    fn causes(planes: usize, with_quorum: &str, lines: &[&str]) -> Vec<String> {
        let witness = |name: String| {
            let fault = |line: &&str| {
                let (kind, problem) = line.strip_prefix(&format!("{name} "))?.split_once(' ')?;
                let remedy = problem.split_once(": ").map_or(String::new(), |(name, _)| format!("on {name}: repair"));
                Some(Finding { kind: kind.into(), problem: problem.into(), remedy })
            };
            Witness {
                aliases: [name.clone(), name.clone()],
                is_control_plane: name.starts_with("cp"),
                sees_quorum: with_quorum.contains(&name),
                faults: lines.iter().filter_map(fault).collect(),
                name,
            }
        };
        let witnesses = Vec::from_iter((1..=planes).map(|n| format!("cp{n}")).chain(["w6".into()]).map(witness));
        let shown = |it: &Cause| format!("{} {} +{}", it.host.as_deref().unwrap_or("-"), it.kind(), it.effects.len());
        find(&witnesses).iter().map(shown).collect()
    }

    #[test]
    fn a_damaged_member_is_one_cause() {
        let lines = [
            "cp1 data cp2: its database is damaged",
            "cp1 component cp2: etcd is not healthy: it has exited (restarts: 2)",
            "cp1 member the etcd member cp2 is not serving",
            "cp2 data its database is damaged",
            "cp2 member this host's etcd member cp2 is not serving",
            "cp2 component etcd is not healthy: it has exited (restarts: 3)",
            "cp2 component kube-apiserver is not healthy: no answer from cp1",
            "cp3 data cp2: its database is damaged",
            "cp3 member the etcd member cp2 is not serving",
            "cp3 node the Node cp2 is not Ready",
        ];
        assert_eq!(causes(3, "cp1 cp2 cp3", &lines), ["cp2 data +6"]);
    }

    #[test]
    fn faults_with_causes_of_their_own_stay_apart() {
        let lines = [
            "cp1 component kube-scheduler on cp3 is not healthy: no answer",
            "cp1 backup the last backup is 30 h old",
            "cp1 drift the config has changed",
            "cp2 backup the last backup is 31 h old",
            "cp2 disk the disk is full",
            "cp2 certificate certificates have expired",
            "cp3 unreachable SSH has failed",
            "w6 component kubelet is not healthy: stopped",
            "w6 node the Node w6 is not Ready",
        ];
        let expected = [
            "cp3 unreachable +1",
            "cp2 disk +0",
            "cp2 certificate +0",
            "cp1 drift +0",
            "- backup +0",
            "w6 component +1",
        ];
        assert_eq!(causes(3, "cp1 cp2", &lines), expected);
    }

    #[test]
    fn an_outage_is_shown_with_the_hosts_that_cause_it() {
        let lines = [
            "cp1 no-quorum etcd has no quorum: no answer from cp2, cp3",
            "cp1 component kube-apiserver is not healthy: not ready",
            "cp1 endpoint the endpoint is not ready: a",
            "cp2 unreachable SSH has failed",
            "cp3 component etcd is not healthy: it has exited",
            "w6 endpoint the endpoint is not ready: b",
        ];
        assert_eq!(causes(3, "", &lines), ["cp2 unreachable +0", "- no-quorum +2", "cp3 component +0"]);
        let lines = ["cp1 stopped it is stopped", "cp1 no-quorum no member answers", "w6 endpoint it is not ready"];
        assert_eq!(causes(1, "", &lines), ["cp1 stopped +2"]);
    }
}
