//! The objects that make a cluster a kubeadm cluster, where kubeadm's phases do not write them, and the agent's own.

use anyhow::{Context, Result};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use super::Api;
use crate::{
    base::clock,
    config::{Endpoint, Version, yaml},
};

pub const CLUSTER_INFO: &str = "/api/v1/namespaces/kube-public/configmaps/cluster-info";
const RBAC: &str = "rbac.authorization.k8s.io";
const PROGRESS: &str = "controlplane-agent";

/// How far the control plane is, for workers, which cannot ask etcd.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Progress {
    /// No API server is older.
    pub reached: Version,
    pub target: Version,
}

/// A Role in kube-system that lets one subject read one object, and its binding.
pub(super) fn reader(name: &str, resource: &str, subject: (&str, &str), owners: &[Value]) -> [Value; 2] {
    let metadata = json!({"name": name, "namespace": "kube-system", "ownerReferences": owners});
    let rule = json!({"apiGroups": [""], "resources": [resource], "resourceNames": [name], "verbs": ["get"]});
    [
        json!({"apiVersion": format!("{RBAC}/v1"), "kind": "Role", "metadata": metadata, "rules": [rule]}),
        json!({
            "apiVersion": format!("{RBAC}/v1"), "kind": "RoleBinding", "metadata": metadata,
            "roleRef": {"apiGroup": RBAC, "kind": "Role", "name": name},
            "subjects": [{"apiGroup": RBAC, "kind": subject.0, "name": subject.1}],
        }),
    ]
}

fn cluster_binding(name: &str, role: &str, subject: (&str, &str)) -> Value {
    json!({
        "apiVersion": format!("{RBAC}/v1"), "kind": "ClusterRoleBinding", "metadata": {"name": name},
        "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": role},
        "subjects": [{"apiGroup": RBAC, "kind": subject.0, "name": subject.1}],
    })
}

impl Api {
    /// Without this binding `admin.conf` can do nothing.
    pub async fn bind_admins(&self) -> Result<()> {
        let binding = cluster_binding("kubeadm:cluster-admins", "cluster-admin", ("Group", "kubeadm:cluster-admins"));
        self.apply(&binding).await.map(drop)
    }

    /// For logs, exec and port forwarding. Older releases of kubeadm make no such binding.
    pub async fn bind_kubelet_client(&self) -> Result<()> {
        self.create_kubelet_binding("").await
    }

    /// Whether `bind_kubelet_client` would get past admission. It changes nothing.
    pub async fn takes_kubelet_client(&self) -> bool {
        self.create_kubelet_binding("?dryRun=All").await.is_ok()
    }

    async fn create_kubelet_binding(&self, query: &str) -> Result<()> {
        let (name, user) = ("kubeadm:apiserver-kubelet-client", ("User", "kube-apiserver-kubelet-client"));
        let bindings = format!("/apis/{RBAC}/v1/clusterrolebindings");
        if self.get::<Value>(&format!("{bindings}/{name}")).await?.is_none() {
            self.create(&format!("{bindings}{query}"), &cluster_binding(name, "system:kubelet-api-admin", user))
                .await?;
        }
        Ok(())
    }

    /// kubeadm publishes the address that it was itself given, which was this host's and not the endpoint.
    pub async fn advertise(&self, endpoint: &Endpoint, ca: &[u8]) -> Result<()> {
        let cluster = json!({"server": endpoint.url(), "certificate-authority-data": BASE64_STANDARD.encode(ca)});
        let config = json!({"apiVersion": "v1", "kind": "Config", "clusters": [{"name": "", "cluster": cluster}]});
        let map = json!({"metadata": {"name": "cluster-info"}, "data": {"kubeconfig": yaml::to_string(&config)?}});
        match self.get::<Value>(CLUSTER_INFO).await? {
            Some(_) => self.merge(CLUSTER_INFO, &map).await.map(drop),
            None => self.create("/api/v1/namespaces/kube-public/configmaps", &map).await.map(drop),
        }
    }

    pub async fn advertises(&self, ca: &[u8]) -> Result<bool> {
        let info: Value = self.get(CLUSTER_INFO).await?.unwrap_or_default();
        Ok(info["data"]["kubeconfig"].as_str().is_some_and(|text| text.contains(&BASE64_STANDARD.encode(ca))))
    }

    /// The ClusterConfiguration that kubeadm uploaded, unless somebody has deleted it.
    pub async fn kubeadm_config(&self) -> Result<Option<Value>> {
        let map: Option<Value> = self.get("/api/v1/namespaces/kube-system/configmaps/kubeadm-config").await?;
        let text = map.as_ref().and_then(|map| map["data"]["ClusterConfiguration"].as_str());
        let parsed = text.map(|text| yaml::parse(text.as_bytes())).transpose();
        parsed.context("the ConfigMap kubeadm-config is not valid YAML; delete it, and `agent upgrade` writes it again")
    }

    /// The release that this server runs as. During a trial only kubeadm's record has its patch number.
    pub async fn version(&self) -> Result<Version> {
        let (program, minor) = self.versions().await?;
        if minor == program.minor {
            return Ok(program);
        }
        let config = self.kubeadm_config().await?.unwrap_or_default();
        let recorded = config["kubernetesVersion"].as_str().and_then(|text| text.parse::<Version>().ok());
        Ok(recorded.filter(|recorded| recorded.minor == minor).unwrap_or(Version::new(program.major, minor, 0)))
    }

    pub async fn publish_progress(&self, progress: Progress) -> Result<()> {
        let map = json!({
            "apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": PROGRESS, "namespace": "kube-system"},
            "data": {"reached": progress.reached, "target": progress.target},
        });
        for object in reader(PROGRESS, "configmaps", ("Group", "system:nodes"), &[]).iter().chain([&map]) {
            self.apply(object).await?;
        }
        Ok(())
    }

    pub async fn progress(&self) -> Result<Progress> {
        let map: Option<Value> = self.get(&format!("/api/v1/namespaces/kube-system/configmaps/{PROGRESS}")).await?;
        let map = map.context("no control-plane host has published its version")?;
        let version = |key: &str| serde_json::from_value(map["data"][key].clone());
        Ok(Progress { reached: version("reached")?, target: version("target")? })
    }

    /// An Event on this host's Node.
    pub async fn announce(&self, node: &str, reason: &str, message: &str, warning: bool) -> Result<()> {
        let now = clock::now().strftime("%FT%TZ").to_string();
        let event = json!({
            "apiVersion": "v1", "kind": "Event", "metadata": {"generateName": format!("{node}.")},
            "involvedObject": {"kind": "Node", "name": node, "uid": node},
            "reason": reason, "message": message, "type": if warning { "Warning" } else { "Normal" },
            "source": {"component": "controlplane-agent", "host": node},
            "firstTimestamp": now, "lastTimestamp": now, "count": 1,
        });
        self.create("/api/v1/namespaces/default/events", &event).await.map(drop)
    }
}
