//! Pods, namespaces and NetworkPolicies, with only what decides who may reach whom.

use std::{collections::BTreeMap, net::IpAddr};

use k8s_openapi::{
    api::{
        core::v1 as core,
        networking::v1::{NetworkPolicy, NetworkPolicyPeer, NetworkPolicyPort},
    },
    apimachinery::pkg::apis::meta::v1::LabelSelector,
};

pub type Labels = BTreeMap<String, String>;

#[derive(PartialEq)]
pub struct Namespace(pub Labels);

impl From<core::Namespace> for Namespace {
    fn from(namespace: core::Namespace) -> Self {
        Self(namespace.metadata.labels.unwrap_or_default())
    }
}

#[derive(PartialEq)]
pub struct NamedPort {
    pub name: String,
    pub protocol: u8,
    pub number: u16,
}

/// One that has ended, or is on its host's network, is on no node and has no address.
#[derive(Default, PartialEq)]
pub struct Pod {
    pub namespace: String,
    pub labels: Labels,
    pub node: Option<String>,
    pub addresses: Vec<IpAddr>,
    pub ports: Vec<NamedPort>,
}

pub fn protocol_number(name: Option<&str>) -> u8 {
    match name {
        Some("UDP") => 17,
        Some("SCTP") => 132,
        _ => 6,
    }
}

impl From<core::Pod> for Pod {
    fn from(pod: core::Pod) -> Self {
        let (spec, status) = (pod.spec.unwrap_or_default(), pod.status.unwrap_or_default());
        if spec.host_network == Some(true) || matches!(status.phase.as_deref(), Some("Succeeded" | "Failed")) {
            return Self::default();
        }
        let containers = spec.containers.into_iter().chain(spec.init_containers.into_iter().flatten());
        let named = |port: core::ContainerPort| {
            let (protocol, number) = (protocol_number(port.protocol.as_deref()), port.container_port.try_into().ok()?);
            Some(NamedPort { name: port.name?, protocol, number })
        };
        Self {
            namespace: pod.metadata.namespace.unwrap_or_default(),
            labels: pod.metadata.labels.unwrap_or_default(),
            node: spec.node_name,
            addresses: status.pod_ips.into_iter().flatten().filter_map(|it| it.ip.parse().ok()).collect(),
            ports: containers.flat_map(|container| container.ports).flatten().filter_map(named).collect(),
        }
    }
}

/// No peers means any, and so do no ports.
#[derive(PartialEq)]
pub struct Allowance {
    pub peers: Vec<NetworkPolicyPeer>,
    pub ports: Vec<NetworkPolicyPort>,
}

#[derive(PartialEq)]
pub struct Policy {
    pub namespace: String,
    pub selector: LabelSelector,
    /// `None` for a direction that the policy leaves open.
    pub ingress: Option<Vec<Allowance>>,
    pub egress: Option<Vec<Allowance>>,
}

impl From<NetworkPolicy> for Policy {
    fn from(policy: NetworkPolicy) -> Self {
        let spec = policy.spec.unwrap_or_default();
        // The API server always fills these in.
        let covers = |direction: &str| spec.policy_types.iter().flatten().any(|it| it == direction);
        let allowance = |peers: Option<_>, ports: Option<_>| Allowance {
            peers: peers.unwrap_or_default(),
            ports: ports.unwrap_or_default(),
        };
        let ingress = spec.ingress.into_iter().flatten().map(|rule| allowance(rule.from, rule.ports));
        let egress = spec.egress.into_iter().flatten().map(|rule| allowance(rule.to, rule.ports));
        Self {
            namespace: policy.metadata.namespace.unwrap_or_default(),
            selector: spec.pod_selector.unwrap_or_default(),
            ingress: covers("Ingress").then(|| ingress.collect()),
            egress: covers("Egress").then(|| egress.collect()),
        }
    }
}
