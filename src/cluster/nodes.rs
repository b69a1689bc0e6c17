//! Node objects: reading them, draining one, and removing those of hosts that are gone.

use std::{net::IpAddr, time::Duration};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use k8s_openapi::api::{coordination::v1::Lease, core::v1::Node};
use serde_json::{Value, json};

use super::Api;
use crate::{base::wait_for, config::Version};

pub const NODES: &str = "/api/v1/nodes";
pub(super) const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";

/// The annotation of a cordon that is the agent's own.
pub(super) const CORDONED: &str = "controlplane-agent/cordoned";

pub(super) fn path(name: &str) -> String {
    format!("{NODES}/{name}")
}

fn lease_path(name: &str) -> String {
    format!("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{name}")
}

/// The label that says where a Node stands in its maintenance. A kubelet may set it on its own Node.
const TURN: &str = "controlplane-agent/maintenance";

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Turn {
    /// It needs a reboot, and waits.
    Requested,
    Granted,
    Begun,
}

/// The part of a Node that the agent decides by.
#[derive(Clone, Debug, serde::Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeFacts {
    pub name: String,
    pub control_plane: bool,
    pub ready: bool,
    pub cordoned: bool,
    #[serde(rename = "maintenance")]
    pub turn: Option<Turn>,
    pub kubelet_version: Option<Version>,
    pub addresses: Vec<IpAddr>,
    /// Its kubelet has stopped reporting.
    #[serde(skip)]
    pub is_silent: bool,
    #[serde(skip)]
    pub provider_id: Option<String>,
    #[serde(skip)]
    pub ready_since: Option<Timestamp>,
}

impl From<Node> for NodeFacts {
    fn from(node: Node) -> Self {
        let status = node.status.unwrap_or_default();
        let internal = status.addresses.into_iter().flatten().filter(|address| address.type_ == "InternalIP");
        let is_silent = status.conditions.iter().flatten().any(|c| c.type_ == "Ready" && c.status == "Unknown");
        let ready = status.conditions.into_iter().flatten().find(|c| c.type_ == "Ready" && c.status == "True");
        let turn =
            node.metadata.labels.as_ref().and_then(|labels| serde_json::from_value(json!(labels.get(TURN)?)).ok());
        Self {
            turn,
            is_silent,
            name: node.metadata.name.unwrap_or_default(),
            control_plane: node.metadata.labels.is_some_and(|labels| labels.contains_key(CONTROL_PLANE)),
            ready: ready.is_some(),
            cordoned: node.spec.as_ref().is_some_and(|spec| spec.unschedulable == Some(true)),
            ready_since: ready.and_then(|condition| condition.last_transition_time).map(|time| time.0),
            kubelet_version: status.node_info.and_then(|info| info.kubelet_version.parse().ok()),
            addresses: internal.filter_map(|address| address.address.parse().ok()).collect(),
            provider_id: node.spec.and_then(|spec| spec.provider_id),
        }
    }
}

impl Api {
    pub async fn nodes(&self) -> Result<Vec<NodeFacts>> {
        self.list_parts::<Node, _>(NODES, NodeFacts::from).await
    }

    pub async fn control_plane_nodes(&self) -> Result<Vec<NodeFacts>> {
        self.list_parts::<Node, _>(&format!("{NODES}?labelSelector={CONTROL_PLANE}"), NodeFacts::from).await
    }

    pub async fn nodes_with_turns(&self) -> Result<Vec<NodeFacts>> {
        self.list_parts::<Node, _>(&format!("{NODES}?labelSelector={TURN}"), NodeFacts::from).await
    }

    pub async fn set_turn(&self, name: &str, turn: Option<Turn>) -> Result<()> {
        self.merge(&path(name), &json!({"metadata": {"labels": {TURN: turn}}})).await.map(drop)
    }

    /// Every Node's name and addresses, and whether it is of the control plane.
    pub async fn node_addresses(&self) -> Result<Vec<Node>> {
        self.list_parts(NODES, |node: Node| {
            let role = node.metadata.labels.and_then(|mut labels| labels.remove_entry(CONTROL_PLANE));
            let mut slim = Node::default();
            (slim.metadata.name, slim.metadata.labels) = (node.metadata.name, role.map(|role| [role].into()));
            slim.status.get_or_insert_default().addresses = node.status.and_then(|status| status.addresses);
            slim
        })
        .await
    }

    pub async fn node(&self, name: &str) -> Result<Option<NodeFacts>> {
        Ok(self.get::<Node>(&path(name)).await?.map(NodeFacts::from))
    }

    /// When the Node's kubelet last gave a sign of life.
    pub async fn last_heard(&self, name: &str) -> Result<Option<Timestamp>> {
        let lease = self.get::<Lease>(&lease_path(name)).await?;
        let renewed = lease.and_then(|lease| lease.spec?.renew_time).map(|time| time.0);
        let conditions = self.get::<Node>(&path(name)).await?.and_then(|node| node.status?.conditions);
        let reported = conditions.into_iter().flatten().filter_map(|c| c.last_heartbeat_time).map(|time| time.0).max();
        Ok(renewed.max(reported))
    }

    async fn pods_on(&self, node: &str) -> Result<Vec<Value>> {
        self.list(&format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{node}")).await
    }

    /// With its mirror pods, from which stock kubeadm would go on reading a member that is no more.
    pub async fn delete_node(&self, name: &str) -> Result<()> {
        for pod in self.pods_on(name).await?.iter().filter(|pod| is_mirror(pod)) {
            self.delete(&format!("{}?gracePeriodSeconds=0", pod_path(pod))).await?;
        }
        self.delete(&lease_path(name)).await?;
        self.delete(&path(name)).await
    }

    /// Whether admission lets this Node be written. It changes nothing.
    pub async fn try_writing_node(&self, name: &str) -> Result<()> {
        match self.node(name).await? {
            Some(_) => self.merge(&format!("{}?dryRun=All", path(name)), &json!({})).await?,
            None => self.create(&format!("{NODES}?dryRun=All"), &json!({"metadata": {"name": name}})).await?,
        };
        Ok(())
    }

    /// Remembers on the Node that the cordon is the agent's, so that an operator's own is never lifted.
    pub async fn cordon(&self, name: &str, cordoned: bool) -> Result<()> {
        let node: Value = self.get(&path(name)).await?.context("the Node is not registered")?;
        let due = match cordoned {
            true => node["spec"]["unschedulable"] != true,
            false => node["metadata"]["annotations"].get(CORDONED).is_some(),
        };
        let patch = json!({"metadata": {"annotations": {CORDONED: cordoned.then_some("true")}}, "spec": {"unschedulable": cordoned}});
        if due { self.merge(&path(name), &patch).await.map(drop) } else { Ok(()) }
    }

    /// Evicts every pod but static ones, those of DaemonSets and `own_pod`, as fast as disruption budgets allow.
    pub async fn drain(&self, name: &str, own_pod: Option<&str>, limit: Duration) -> Result<()> {
        wait_for(&format!("the pods of {name} to leave"), limit, async || {
            let mut pods = self.pods_on(name).await?;
            pods.retain(|pod| {
                let mut owners = pod["metadata"]["ownerReferences"].as_array().into_iter().flatten();
                let ended = matches!(pod["status"]["phase"].as_str(), Some("Succeeded" | "Failed"));
                !(is_mirror(pod)
                    || ended
                    || owners.any(|o| o["kind"] == "DaemonSet")
                    || pod["metadata"]["name"].as_str() == own_pod)
            });
            let mut evictions = Vec::new();
            for pod in pods.iter().filter(|pod| pod["metadata"]["deletionTimestamp"].is_null()) {
                let metadata = json!({"name": pod["metadata"]["name"], "namespace": pod["metadata"]["namespace"]});
                let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": metadata});
                evictions.push(self.create(&format!("{}/eviction", pod_path(pod)), &eviction).await);
            }
            evictions.into_iter().collect::<Result<Vec<_>>>()?;
            ensure!(pods.is_empty(), "{} still there", pods.len());
            Ok(())
        })
        .await
    }
}

fn is_mirror(pod: &Value) -> bool {
    pod["metadata"]["annotations"].get("kubernetes.io/config.mirror").is_some()
}

fn pod_path(pod: &Value) -> String {
    let text = |key: &str| pod["metadata"][key].as_str().unwrap_or_default();
    format!("/api/v1/namespaces/{}/pods/{}", text("namespace"), text("name"))
}
