//! From NetworkPolicies to the rules of one node. Each node filters what its own pods send and receive.

use std::collections::BTreeMap;

use ipnet::IpNet;
use k8s_openapi::{
    api::networking::v1::{IPBlock, NetworkPolicyPeer, NetworkPolicyPort},
    apimachinery::pkg::{apis::meta::v1::LabelSelector, util::intstr::IntOrString},
};
use kube::core::{Selector, SelectorExt};

use super::{
    cache::Objects,
    objects::{Allowance, Labels, Namespace, Pod, Policy, protocol_number},
};
use crate::host::{
    nftables::{Chain, End, Family, Hook, Match, Rule, Table, Verdict},
    pod_traffic::POLICY_TABLE,
};

pub struct Cluster<'a> {
    pub policies: &'a Objects<Policy>,
    pub pods: &'a Objects<Pod>,
    pub namespaces: &'a Objects<Namespace>,
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Ingress,
    Egress,
}

impl Direction {
    fn name(self) -> &'static str {
        if self == Self::Ingress { "ingress" } else { "egress" }
    }

    /// The end at which the node's own pod is, and the peer's.
    fn ends(self) -> (End, End) {
        if self == Self::Ingress { (End::Destination, End::Source) } else { (End::Source, End::Destination) }
    }

    fn of(self, policy: &Policy) -> Option<&Vec<Allowance>> {
        if self == Self::Ingress { policy.ingress.as_ref() } else { policy.egress.as_ref() }
    }
}

fn matcher(selector: &LabelSelector) -> impl Fn(&Labels) -> bool + use<> {
    let selector = Selector::try_from(selector.clone()).ok();
    move |labels| selector.as_ref().is_some_and(|selector| selector.matches(labels))
}

fn addresses<'a>(pods: impl IntoIterator<Item = &'a Pod>) -> Vec<IpNet> {
    pods.into_iter().flat_map(|pod| &pod.addresses).map(|address| IpNet::from(*address)).collect()
}

/// What is left of a subnet without the holes.
fn without(subnet: IpNet, holes: &[IpNet]) -> Vec<IpNet> {
    let inside = Vec::from_iter(holes.iter().copied().filter(|hole| subnet.contains(hole)));
    match subnet.subnets(subnet.prefix_len() + 1) {
        _ if holes.iter().any(|hole| hole.contains(&subnet)) => Vec::new(),
        Ok(halves) if !inside.is_empty() => halves.flat_map(|half| without(half, &inside)).collect(),
        _ => vec![subnet],
    }
}

fn subnets_of(block: &IPBlock) -> Vec<IpNet> {
    let parse = |text: &String| text.parse::<IpNet>().map(|it| it.trunc());
    let holes: Result<Vec<_>, _> = block.except.iter().flatten().map(parse).collect();
    // A block that cannot be read allows nothing.
    parse(&block.cidr).and_then(|subnet| Ok(without(subnet, &holes?))).unwrap_or_default()
}

impl Cluster<'_> {
    fn peer_addresses(&self, policy: &Policy, peer: &NetworkPolicyPeer) -> Vec<IpNet> {
        if let Some(block) = &peer.ip_block {
            return subnets_of(block);
        }
        let is_pod = matcher(&peer.pod_selector.clone().unwrap_or_default());
        let of_namespaces = peer.namespace_selector.as_ref().map(matcher);
        let is_in_scope = |pod: &Pod| match &of_namespaces {
            Some(is_meant) => self.namespaces.get(&pod.namespace).is_some_and(|namespace| is_meant(&namespace.0)),
            None => pod.namespace == policy.namespace,
        };
        addresses(self.pods.values().filter(|pod| is_in_scope(pod) && is_pod(&pod.labels)))
    }
}

struct Compiler<'a> {
    cluster: &'a Cluster<'a>,
    own_pods: Vec<&'a Pod>,
    /// That of the node's pods.
    subnet: IpNet,
    table: Table,
}

impl<'a> Compiler<'a> {
    fn among(&mut self, end: End, subnets: Vec<IpNet>) -> Match {
        Match::InSet(end, self.table.add_set(subnets))
    }

    fn chain(&mut self, direction: Direction) -> Chain {
        let (own_end, mut isolated) = (direction.ends().0, vec![false; self.own_pods.len()]);
        let mut rules = vec![Rule(vec![Match::Established], Verdict::Accept)];
        for policy in self.cluster.policies.values() {
            let Some(allowances) = direction.of(policy) else { continue };
            let (is_selected, mut selected) = (matcher(&policy.selector), Vec::new());
            for (pod, is_isolated) in self.own_pods.iter().zip(&mut isolated) {
                if pod.namespace == policy.namespace && is_selected(&pod.labels) {
                    *is_isolated = true;
                    selected.push(*pod);
                }
            }
            for allowance in allowances.iter().filter(|_| !selected.is_empty()) {
                rules.extend(self.allow(direction, policy, allowance, &selected));
            }
        }
        let (closed, open): (Vec<_>, Vec<_>) = self.own_pods.iter().copied().zip(isolated).partition(|(_, it)| *it);
        let [closed, open] = [closed, open].map(|pods| Vec::from_iter(pods.into_iter().map(|(pod, _)| pod)));
        // A pod may always reach itself, also through a Service.
        for own in addresses(closed.iter().copied()).into_iter().filter(|it| self.subnet.contains(it)) {
            rules.push(Rule(vec![Match::In(End::Source, own), Match::In(End::Destination, own)], Verdict::Accept));
        }
        // A pod runs before its address is known. So an unknown address is closed, unless it can only be an open pod's.
        let is_starting = |pod: &&Pod| pod.addresses.is_empty();
        let dropped = match open.iter().any(is_starting) && !closed.iter().any(is_starting) {
            true => addresses(closed),
            false => without(self.subnet, &addresses(open)),
        };
        rules.push(Rule(vec![self.among(own_end, dropped)], Verdict::Drop));
        Chain { name: direction.name(), hook: Hook::Forward, rules }
    }

    fn allow(
        &mut self,
        direction: Direction,
        policy: &Policy,
        allowance: &Allowance,
        selected: &[&'a Pod],
    ) -> Vec<Rule> {
        let (own_end, peer_end) = direction.ends();
        let mut ends = vec![self.among(own_end, addresses(selected.iter().copied()))];
        if !allowance.peers.is_empty() {
            let peers = allowance.peers.iter().flat_map(|peer| self.cluster.peer_addresses(policy, peer)).collect();
            ends.push(self.among(peer_end, peers));
        }
        let receivers = match direction {
            Direction::Ingress => selected.to_vec(),
            Direction::Egress => self.cluster.pods.values().collect(),
        };
        let mut ways = Vec::from_iter(allowance.ports.is_empty().then(Vec::new));
        allowance.ports.iter().for_each(|port| ways.extend(self.ways_to(port, &receivers)));
        ways.into_iter().map(|way| Rule([ends.clone(), way].concat(), Verdict::Accept)).collect()
    }

    /// A port's name may stand for another number in each pod that receives.
    fn ways_to(&mut self, port: &NetworkPolicyPort, receivers: &[&Pod]) -> Vec<Vec<Match>> {
        let protocol = protocol_number(port.protocol.as_deref());
        let name = match &port.port {
            None => return vec![vec![Match::Protocol(protocol)]],
            Some(IntOrString::Int(first)) => {
                let bounds = u16::try_from(*first).ok().zip(u16::try_from(port.end_port.unwrap_or(*first)).ok());
                return Vec::from_iter(
                    bounds.map(|(first, last)| vec![Match::Protocol(protocol), Match::Port(first..=last)]),
                );
            }
            Some(IntOrString::String(name)) => name,
        };
        let mut by_number = BTreeMap::<u16, Vec<&Pod>>::new();
        for pod in receivers {
            for port in pod.ports.iter().filter(|it| it.name == *name && it.protocol == protocol) {
                by_number.entry(port.number).or_default().push(pod);
            }
        }
        let way = |(number, pods)| {
            vec![self.among(End::Destination, addresses(pods)), Match::Protocol(protocol), Match::Port(number..=number)]
        };
        by_number.into_iter().map(way).collect()
    }
}

pub fn no_table(subnet: IpNet) -> Table {
    Table::empty(POLICY_TABLE, Family::of(subnet.addr()))
}

/// `subnet` is that of the pods of `node`.
pub fn table(cluster: &Cluster, node: &str, subnet: IpNet) -> Table {
    let own_pods = cluster.pods.values().filter(|pod| pod.node.as_deref() == Some(node)).collect();
    let mut compiler = Compiler { cluster, own_pods, subnet, table: no_table(subnet) };
    let chains = [Direction::Egress, Direction::Ingress].map(|direction| compiler.chain(direction)).into();
    Table { chains, ..compiler.table }
}

/// For a node that knows that there are policies, and not yet which.
pub fn closed_table(subnet: IpNet) -> Table {
    let refuse = |end| Rule(vec![Match::In(end, subnet)], Verdict::Drop);
    let rules = vec![Rule(vec![Match::Established], Verdict::Accept), refuse(End::Source), refuse(End::Destination)];
    Table { chains: vec![Chain { name: "starting", hook: Hook::Forward, rules }], ..no_table(subnet) }
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use k8s_openapi::api::networking::v1::NetworkPolicy;
    use proptest::prelude::*;

    use super::{super::objects::NamedPort, *};
    use crate::config::yaml;

    const SUBNET: &str = "10.244.1.0/24";

    /// On the node `own` if its address is in [`SUBNET`] or still to come.
    fn pod(namespace: &str, app: &str, address: &str, http: u16) -> (String, Pod) {
        let node = if address.starts_with("10.244.2") { "other" } else { "own" };
        let pod = Pod {
            namespace: namespace.into(),
            labels: [("app".into(), app.into())].into(),
            node: Some(node.into()),
            addresses: address.parse().into_iter().collect(),
            ports: vec![NamedPort { name: "http".into(), protocol: 6, number: http }],
        };
        (format!("{namespace}/{app}{address}"), pod)
    }

    fn table_for(spec: &str, starting: Option<&str>) -> Table {
        let text = format!(
            "{{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {{namespace: a}}, spec: {spec}}}"
        );
        let policies = [(String::new(), yaml::parse::<NetworkPolicy>(text.as_bytes()).unwrap().into())].into();
        let mut pods = Objects::from([
            pod("a", "db", "10.244.1.2", 80),
            pod("a", "db", "10.244.1.3", 81),
            pod("b", "db", "10.244.1.4", 80),
            pod("a", "web", "10.244.2.2", 82),
            pod("b", "web", "10.244.2.3", 83),
        ]);
        pods.extend(starting.map(|app| pod("a", app, "", 80)));
        let namespaces = ["a", "b"].map(|name| (name.into(), Namespace([("team".into(), name.into())].into()))).into();
        table(&Cluster { policies: &policies, pods: &pods, namespaces: &namespaces }, "own", SUBNET.parse().unwrap())
    }

    /// `packet` is as in `1.2>2.3:80`, for a new TCP connection within 10.244.0.0/16.
    fn passes(table: &Table, packet: &str) -> bool {
        let [from, to, port] = packet.split(['>', ':']).collect::<Vec<_>>()[..] else { panic!("{packet}") };
        let at = |end| format!("10.244.{}", if end == End::Source { from } else { to }).parse::<IpAddr>().unwrap();
        let holds = |condition: &Match| match condition {
            Match::In(end, subnet) => subnet.contains(&at(*end)),
            Match::InSet(end, index) => table.sets[*index].iter().any(|subnet| subnet.contains(&at(*end))),
            Match::Protocol(protocol) => *protocol == 6,
            Match::Port(ports) => ports.contains(&port.parse().unwrap()),
            _ => false,
        };
        let verdict = |chain: &Chain| chain.rules.iter().find(|rule| rule.0.iter().all(holds)).map(|rule| rule.1);
        table.chains.iter().all(|chain| verdict(chain) != Some(Verdict::Drop))
    }

    #[test]
    fn a_policy_allows_what_it_says_and_no_more() {
        let ingress = |rules: &str| {
            format!("{{podSelector: {{matchLabels: {{app: db}}}}, policyTypes: [Ingress], ingress: [{rules}]}}")
        };
        let egress = |rules: &str| format!("{{podSelector: {{}}, policyTypes: [Egress], egress: [{rules}]}}");
        for (spec, allowed, denied) in [
            (ingress(""), "2.2>1.4:80 1.2>2.2:80 1.2>1.2:80", "2.2>1.2:80 1.3>1.2:80"),
            (ingress("{}"), "2.3>1.2:1 9.9>1.3:9", ""),
            (ingress("{from: [{podSelector: {matchLabels: {app: web}}}]}"), "2.2>1.2:80", "2.3>1.2:80"),
            (ingress("{from: [{namespaceSelector: {matchLabels: {team: b}}}]}"), "2.3>1.2:80 1.4>1.2:80", "2.2>1.2:80"),
            (
                ingress(
                    "{from: [{namespaceSelector: {}, podSelector: {matchExpressions: [{key: app, operator: NotIn, values: [db]}]}}]}",
                ),
                "2.2>1.2:80 2.3>1.2:80",
                "1.4>1.2:80 9.9>1.2:80",
            ),
            (ingress("{from: [{podSelector: {matchLabels: {app: none}}}]}"), "", "2.2>1.2:80"),
            (
                ingress("{from: [{ipBlock: {cidr: 10.244.2.0/24, except: [10.244.2.3/32]}}]}"),
                "2.2>1.2:80",
                "2.3>1.2:80",
            ),
            (ingress("{ports: [{port: http}]}"), "2.2>1.2:80 2.2>1.3:81", "2.2>1.2:81 2.2>1.3:80"),
            (
                ingress("{ports: [{port: 90, endPort: 92}, {port: 80, protocol: UDP}]}"),
                "2.2>1.2:92",
                "2.2>1.2:93 2.2>1.2:80",
            ),
            (egress(""), "1.4>2.2:80 2.2>1.2:80", "1.2>2.2:80 1.2>9.9:80"),
            (egress("{ports: [{port: http}]}"), "1.2>2.2:82 1.2>2.3:83", "1.2>2.2:83 1.2>9.9:80"),
        ] {
            let table = table_for(&spec, None);
            allowed.split_whitespace().for_each(|it| assert!(passes(&table, it), "{spec} denies {it}"));
            denied.split_whitespace().for_each(|it| assert!(!passes(&table, it), "{spec} allows {it}"));
        }
    }

    #[test]
    fn an_unknown_address_is_open_only_if_it_must_be_an_open_pods() {
        let spec = "{podSelector: {matchLabels: {app: db}}, policyTypes: [Egress]}";
        for (starting, expected) in [(None, false), (Some("db"), false), (Some("web"), true)] {
            assert_eq!(passes(&table_for(spec, starting), "1.9>2.2:80"), expected, "{starting:?}");
        }
    }

    proptest! {
        #[test]
        fn a_block_has_exactly_the_addresses_outside_its_holes(holes in prop::collection::vec((any::<u8>(), 23..=32_u8), 0..5)) {
            let subnet = |(last, length): &(u8, u8)| IpNet::new([10, 244, 1, *last].into(), *length).unwrap().trunc();
            let holes = Vec::from_iter(holes.iter().map(subnet));
            let left = without(SUBNET.parse().unwrap(), &holes);
            for address in (0..=255).map(|last| IpAddr::from([10, 244, 1, last])) {
                let has = |subnets: &[IpNet]| subnets.iter().any(|it| it.contains(&address));
                prop_assert_ne!(has(&left), has(&holes));
            }
        }
    }
}
