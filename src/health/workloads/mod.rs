//! The promise that workloads work: on each node kube-proxy and the pod network run, and a pod reaches another node's
//! pod, a Service and DNS. It holds for any network plugin.

mod look;
mod pods;
mod probes;

use jiff::{SignedDuration, Timestamp};

use self::pods::{Duty, PodFacts, State};
use super::facts::{Finding, Health, Workloads};
use crate::{
    base::{first_line, simulated},
    cluster::nodes::NodeFacts,
    fleet::Session,
};

/// For this long after a node, an API server or one of the network's pods has started, a failed probe is no fault yet.
const START: SignedDuration = SignedDuration::from_secs(40);

#[derive(Debug, Default)]
struct Probe {
    target: String,
    health: Health,
}

#[derive(Debug, Default)]
struct NodeSeen {
    name: String,
    ready_since: Option<Timestamp>,
    /// The host does not answer, although its Node still says Ready.
    is_silent: bool,
    /// Those of kube-proxy and of the network plugin.
    pods: Vec<PodFacts>,
    kube_proxy: Health,
    /// `None` if it has no pod to probe.
    reached: Option<Probe>,
    /// It has pods, and NetworkPolicies may forbid a probe of each.
    is_guarded: bool,
}

#[derive(Debug, Default)]
struct Seen {
    now: Timestamp,
    /// Where the probes have come from.
    source: String,
    expects_kube_proxy: bool,
    api_server_since: Option<Timestamp>,
    /// Those that are Ready.
    nodes: Vec<NodeSeen>,
    left_out: usize,
    /// `None` where they are not looked at.
    dns_pods: Option<Vec<PodFacts>>,
    service: Option<Probe>,
    dns: Vec<Probe>,
    has_plugin_policies: bool,
}

impl Seen {
    fn has_failed_probe(&self) -> bool {
        let mut probes = self.nodes.iter().flat_map(|node| &node.reached).chain(&self.service).chain(&self.dns);
        probes.any(|probe| probe.health.is_healthy() == Some(false))
    }

    fn is_starting(&self) -> bool {
        let pods = self.nodes.iter().flat_map(|node| &node.pods).chain(self.dns_pods.iter().flatten());
        let times = pods.map(|pod| pod.since).chain(self.nodes.iter().map(|node| node.ready_since));
        times.chain([self.api_server_since]).flatten().any(|time| self.now.duration_since(time).abs() < START)
    }
}

impl Workloads {
    pub async fn look(session: &Session, nodes: &[NodeFacts]) -> Self {
        simulated!(nothing_to_find());
        match look::look(session, nodes).await {
            Ok(seen) => Judge::of(&seen),
            Err(error) => {
                Self { unchecked: vec![format!("whether workloads work: {}", first_line(&error))], ..Self::default() }
            }
        }
    }
}

struct Judge<'a> {
    seen: &'a Seen,
    found: Workloads,
}

impl Judge<'_> {
    /// Causes come first, and a cause hides its effects.
    fn of(seen: &Seen) -> Workloads {
        let mut judge = Judge { seen, found: Workloads::default() };
        let (silent, nodes): (Vec<_>, Vec<_>) = seen.nodes.iter().partition(|node| node.is_silent);
        nodes.iter().for_each(|node| judge.daemons(node));
        if judge.is_clear() {
            nodes.iter().for_each(|node| judge.pod_network(node));
        }
        if judge.is_clear() {
            judge.service();
        }
        judge.dns(silent.is_empty());
        let unchecked = &mut judge.found.unchecked;
        unchecked.extend(silent.iter().map(|node| format!("workloads on {}: it does not answer", node.name)));
        let guarded = nodes.iter().filter(|node| node.is_guarded);
        unchecked.extend(guarded.map(|node| format!("the pods on {}: NetworkPolicies may forbid a probe", node.name)));
        if seen.left_out > 0 {
            unchecked.push(format!("workloads on {} more nodes; `agent status --all` checks each", seen.left_out));
        }
        judge.found
    }

    fn is_clear(&self) -> bool {
        self.found.faults.is_empty() && self.found.starting.is_empty()
    }

    fn fault(&mut self, problem: String, remedy: impl Into<String>) {
        self.found.faults.push(Finding { kind: "workloads".into(), problem, remedy: remedy.into() });
    }

    fn fault_unless_starting(&mut self, problem: String, remedy: impl Into<String>) {
        if self.seen.is_starting() { self.found.starting.push(problem) } else { self.fault(problem, remedy) }
    }

    fn failed_probe(&mut self, problem: String, remedy: &str) {
        match self.seen.has_plugin_policies {
            true => self
                .found
                .unchecked
                .push(format!("workloads, since the network plugin's policies may be why {problem}")),
            false => self.fault_unless_starting(problem, remedy),
        }
    }

    /// Returns whether it is ready.
    fn pod(&mut self, title: &str, pod: &PodFacts) -> bool {
        let place = pod.node.as_ref().map_or("has no node".into(), |node| format!("does not work on {node}"));
        let remedy =
            format!("`kubectl -n {0} describe pod {1}` and `kubectl -n {0} logs {1}` say why", pod.namespace, pod.name);
        match &pod.state {
            State::Failing(why) => self.fault(format!("{title} {place}: {why}"), remedy),
            State::Unready(why) => self.fault_unless_starting(format!("{title} {place}: {why}"), remedy),
            State::Ready | State::Ending => {}
        }
        pod.state == State::Ready
    }

    fn daemons(&mut self, node: &NodeSeen) {
        let of = |duty| node.pods.iter().filter(move |pod| pod.duty == duty && pod.state != State::Ending);
        of(Duty::NetworkPlugin).for_each(|pod| _ = self.pod(&format!("the network plugin's pod {pod}"), pod));
        if !self.seen.expects_kube_proxy {
            return;
        }
        let Some(pod) = of(Duty::KubeProxy).next() else {
            let remedy = "`kubectl -n kube-system describe daemonset kube-proxy` says why. If something else serves the \
                          Services, set `kubeProxy: {enabled: false}`";
            return self.fault_unless_starting(format!("kube-proxy has no pod on {}", node.name), remedy);
        };
        if let (true, Health::Unhealthy(why)) = (self.pod("kube-proxy", pod), &node.kube_proxy) {
            let remedy = format!("read `kubectl -n kube-system logs {}`; deleting that pod starts it again", pod.name);
            self.fault_unless_starting(format!("kube-proxy does not work on {}: {why}", node.name), remedy);
        }
    }

    fn pod_network(&mut self, node: &NodeSeen) {
        if let Some(Probe { target, health: Health::Unhealthy(why) }) = &node.reached {
            let remedy = "run `agent status` on both hosts. Then check their routes, that they forward packets \
                          (net.ipv4.ip_forward and the firewall's FORWARD chain), and that the network between them \
                          lets the pods' addresses pass";
            self.failed_probe(format!("{} does not reach {target} on {}: {why}", self.seen.source, node.name), remedy);
        }
    }

    fn service(&mut self) {
        if let Some(Probe { target, health: Health::Unhealthy(why) }) = &self.seen.service {
            let remedy =
                "read kube-proxy's log on that host, and check that its firewall lets pods reach the API servers";
            self.failed_probe(format!("{} does not reach {target}: {why}", self.seen.source), remedy);
        }
    }

    /// `may_probe` is false while a server may be on a host that has just gone.
    fn dns(&mut self, may_probe: bool) {
        let is_network_clear = self.is_clear();
        if let Some(pods) = &self.seen.dns_pods {
            let has_ready = pods.iter().any(|pod| pod.state == State::Ready);
            // A replica that waits for a host of its own does no harm.
            let matters = |pod: &&PodFacts| {
                matches!(pod.state, State::Failing(_)) || (is_network_clear && (pod.node.is_some() || !has_ready))
            };
            pods.iter().filter(matters).for_each(|pod| _ = self.pod("CoreDNS", pod));
            if !has_ready && self.is_clear() && !self.seen.nodes.is_empty() {
                let remedy = "`kubectl -n kube-system describe deployment coredns` says why. If something else serves DNS, \
                              set `coreDNS: {enabled: false}`";
                self.fault_unless_starting("CoreDNS has no pod on a Ready node".into(), remedy);
            }
        }
        let failed = self.seen.dns.iter().find(|probe| probe.health.is_healthy() == Some(false));
        if let Some(Probe { target, health: Health::Unhealthy(why) }) = failed.filter(|_| may_probe && self.is_clear())
        {
            let remedy =
                "`kubectl -n kube-system logs -l k8s-app=kube-dns` may say why; deleting those pods starts them again";
            self.failed_probe(format!("CoreDNS does not answer {} at {target}: {why}", self.seen.source), remedy);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn healthy() -> Seen {
        let pod = |duty, node: &str| PodFacts { duty, node: Some(node.into()), ..PodFacts::default() };
        let probe = || Probe { target: "it".into(), health: Health::Healthy };
        let node = |name: &str| NodeSeen {
            name: name.into(),
            pods: vec![pod(Duty::KubeProxy, name), pod(Duty::NetworkPlugin, name)],
            reached: Some(probe()),
            ..NodeSeen::default()
        };
        Seen {
            source: "cp1".into(),
            expects_kube_proxy: true,
            nodes: vec![node("cp1"), node("w1")],
            dns_pods: Some(vec![pod(Duty::Dns, "cp1"), pod(Duty::Dns, "w1")]),
            service: Some(probe()),
            dns: vec![probe()],
            ..Seen::default()
        }
    }

    fn down() -> Health {
        Health::Unhealthy("down".into())
    }

    fn fail_all_probes(seen: &mut Seen) {
        let probes = seen.nodes[1].reached.iter_mut().chain(&mut seen.service).chain(&mut seen.dns);
        probes.for_each(|probe| probe.health = down());
    }

    type Change = fn(&mut Seen);

    #[test]
    fn each_cause_is_named_once_and_a_start_excuses_only_what_may_still_come() {
        let unready = |seen: &mut Seen| seen.dns_pods.as_mut().unwrap()[1].state = State::Unready("slow".into());
        let cases: [(&[Change], &str); 13] = [
            (&[], ""),
            (&[|it| it.nodes[1].pods.clear(), fail_all_probes], "fault: kube-proxy has no pod on w1"),
            (&[|it| it.nodes[1].pods.clear(), |it| it.expects_kube_proxy = false], ""),
            (&[|it| it.nodes[1].kube_proxy = down()], "fault: kube-proxy does not work on w1"),
            (&[|it| it.nodes[1].kube_proxy = down(), |it| it.api_server_since = Some(it.now)], "starting: kube-proxy"),
            (
                &[
                    |it| it.nodes[1].pods[1].state = State::Failing("crash".into()),
                    |it| it.api_server_since = Some(it.now),
                ],
                "fault: the network plugin's pod",
            ),
            (&[fail_all_probes], "fault: cp1 does not reach it on w1"),
            (&[|it| it.service.as_mut().unwrap().health = down()], "fault: cp1 does not reach it: down"),
            (&[|it| it.dns[0].health = down()], "fault: CoreDNS does not answer"),
            (&[|it| it.dns[0].health = down(), |it| it.has_plugin_policies = true], "unchecked: workloads, since"),
            (&[unready], "fault: CoreDNS does not work on w1"),
            (&[unready, |it| it.dns_pods.as_mut().unwrap()[1].node = None], ""),
            (&[|it| it.nodes[1].is_silent = true, |it| it.nodes[1].pods.clear()], "unchecked: workloads on w1"),
        ];
        for (changes, expected) in cases {
            let mut seen = healthy();
            changes.iter().for_each(|change| change(&mut seen));
            let Workloads { faults, starting, unchecked } = Judge::of(&seen);
            let mut said = Vec::from_iter(faults.iter().map(|it| format!("fault: {}", it.problem)));
            said.extend(starting.iter().map(|it| format!("starting: {it}")));
            said.extend(unchecked.iter().map(|it| format!("unchecked: {it}")));
            assert_eq!(said.len(), usize::from(!expected.is_empty()), "{expected}: {said:?}");
            assert!(said.iter().all(|it| it.starts_with(expected)), "{expected}: {said:?}");
        }
    }
}
