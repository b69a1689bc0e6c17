//! The cluster, by `agent status` on its control-plane hosts.

use serde::Deserialize;

use crate::health::Finding;

/// An earlier release may lack a field.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct View {
    pub etcd: Option<Etcd>,
    pub data_cluster_id: Option<String>,
    pub nodes: Option<Vec<Node>>,
    /// The workers could not be listed, so `nodes` has only the control plane.
    pub lacks_workers: bool,
    pub faults: Vec<Finding>,
    pub warnings: Vec<Finding>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Etcd {
    pub cluster_id: Option<String>,
    pub has_quorum: bool,
    pub members: Vec<Member>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Member {
    pub name: String,
    pub serving: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Node {
    pub name: String,
    pub ready: bool,
    pub addresses: Vec<String>,
}

impl View {
    pub fn has_every_node(&self) -> bool {
        self.nodes.is_some() && !self.lacks_workers
    }

    /// Of the host's own data.
    pub fn cluster_id(&self) -> Option<&str> {
        self.data_cluster_id.as_deref().or(self.etcd.as_ref().and_then(|etcd| etcd.cluster_id.as_deref()))
    }

    pub fn has_quorum(&self) -> bool {
        self.etcd.as_ref().is_some_and(|etcd| etcd.has_quorum)
    }

    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.etcd.iter().flat_map(|etcd| &etcd.members)
    }

    pub fn member(&self, name: &str) -> Option<&Member> {
        self.members().find(|member| member.name == name)
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.iter().flatten().find(|node| node.name == name)
    }

    pub fn fault(&self, kinds: &[&str]) -> Option<&Finding> {
        self.faults.iter().find(|fault| kinds.contains(&fault.kind.as_str()))
    }
}
