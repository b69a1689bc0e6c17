//! The objects that an upgrade writes again, and whether their owner has deleted or edited them.

use std::fmt;

use anyhow::Result;
use futures::future::try_join_all;
use serde_json::Value;

use super::Api;
use crate::config::Tuning;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Object<'a> {
    kind: &'a str,
    namespace: &'a str,
    name: &'a str,
}

const fn system(kind: &'static str, name: &'static str) -> Object<'static> {
    Object { kind, namespace: "kube-system", name }
}

const fn global(kind: &'static str, name: &'static str) -> Object<'static> {
    Object { kind, namespace: "", name }
}

pub const KUBEADM_CONFIG: Object = system("ConfigMap", "kubeadm-config");
const KUBELET_CONFIG: Object = system("ConfigMap", "kubelet-config");
const CLUSTER_INFO: Object = Object { kind: "ConfigMap", namespace: "kube-public", name: "cluster-info" };
const KUBE_PROXY_CONFIG: Object = system("ConfigMap", "kube-proxy");
/// Without it kube-proxy stays ready, and never learns of a new Service.
const NODE_PROXIER: Object = global("ClusterRoleBinding", "kubeadm:node-proxier");
const COREFILE: Object = system("ConfigMap", "coredns");

/// What the steps `publish` and `note-rollout` write.
pub const PUBLISHED: [Object; 9] = [
    KUBEADM_CONFIG,
    KUBELET_CONFIG,
    system("Role", "kubeadm:nodes-kubeadm-config"),
    system("RoleBinding", "kubeadm:nodes-kubeadm-config"),
    system("Role", "kubeadm:kubelet-config"),
    system("RoleBinding", "kubeadm:kubelet-config"),
    system("Role", "controlplane-agent"),
    system("RoleBinding", "controlplane-agent"),
    global("ClusterRoleBinding", "kubeadm:apiserver-kubelet-client"),
];
const KUBE_PROXY: [Object; 5] = [
    KUBE_PROXY_CONFIG,
    system("DaemonSet", "kube-proxy"),
    system("Role", "kube-proxy"),
    system("RoleBinding", "kube-proxy"),
    NODE_PROXIER,
];
const CORE_DNS: [Object; 3] = [
    system("Deployment", "coredns"),
    global("ClusterRole", "system:coredns"),
    global("ClusterRoleBinding", "system:coredns"),
];

/// Only a bootstrap writes these. Owners delete them to take access away.
pub const ADMINS: Object = global("ClusterRoleBinding", "kubeadm:cluster-admins");
pub const FOR_TICKETS: [Object; 3] = [
    global("ClusterRoleBinding", "kubeadm:kubelet-bootstrap"),
    global("ClusterRoleBinding", "kubeadm:node-autoapprove-bootstrap"),
    Object { kind: "RoleBinding", namespace: "kube-public", name: "kubeadm:bootstrap-signer-clusterinfo" },
];

/// What the step `core-addons` writes, besides the config's own objects.
pub fn of_core_addons(tuning: &Tuning) -> Vec<Object<'static>> {
    let kube_proxy = KUBE_PROXY.into_iter().filter(|_| tuning.kube_proxy);
    kube_proxy.chain(CORE_DNS.into_iter().filter(|_| tuning.core_dns)).collect()
}

/// Those that every cluster with these settings must have.
pub fn required(tuning: &Tuning) -> Vec<Object<'static>> {
    let of_proxy = [KUBE_PROXY_CONFIG, NODE_PROXIER].into_iter().filter(|_| tuning.kube_proxy);
    [KUBEADM_CONFIG, KUBELET_CONFIG, CLUSTER_INFO]
        .into_iter()
        .chain(of_proxy)
        .chain(tuning.core_dns.then_some(COREFILE))
        .collect()
}

impl<'a> Object<'a> {
    /// `None` for anything but a role or a binding.
    pub fn granting(object: &'a Value) -> Option<Self> {
        let (kind, metadata) = (object["kind"].as_str().filter(|kind| kind.contains("Role"))?, &object["metadata"]);
        Some(Self { kind, namespace: metadata["namespace"].as_str().unwrap_or(""), name: metadata["name"].as_str()? })
    }

    fn path(&self) -> String {
        let group = match self.kind {
            "ConfigMap" => "api/v1",
            "DaemonSet" | "Deployment" => "apis/apps/v1",
            _ => "apis/rbac.authorization.k8s.io/v1",
        };
        let scope = if self.namespace.is_empty() { String::new() } else { format!("/namespaces/{}", self.namespace) };
        format!("/{group}{scope}/{}s/{}", self.kind.to_lowercase(), self.name)
    }
}

impl fmt::Display for Object<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "the {} {}", self.kind, self.name)
    }
}

/// By the API server's record of who has written which field.
fn is_edited(object: &Value) -> bool {
    let is_by_hand = |entry: &Value| {
        let manager = entry["manager"].as_str().unwrap_or_default();
        // A client that does not name itself is `unknown`, and so are this agent's plain updates.
        let is_known = ["kubeadm", "controlplane-agent", "unknown", "kubectl-rollout"].contains(&manager);
        let fields = entry["fieldsV1"].as_object();
        !is_known && entry["subresource"].is_null() && fields.is_some_and(|it| it.keys().any(|key| key != "f:metadata"))
    };
    let is_emptied = match object["kind"].as_str() {
        Some("RoleBinding" | "ClusterRoleBinding") => object["subjects"].is_null(),
        Some("Role" | "ClusterRole") => object["rules"].is_null(),
        _ => false,
    };
    is_emptied || object["metadata"]["managedFields"].as_array().into_iter().flatten().any(is_by_hand)
}

impl Api {
    async fn each(&self, objects: &[Object<'_>]) -> Result<Vec<Option<Value>>> {
        try_join_all(objects.iter().map(async |object| self.get(&object.path()).await)).await
    }

    pub async fn missing(&self, objects: &[Object<'_>]) -> Result<Vec<String>> {
        let found = objects.iter().zip(self.each(objects).await?);
        Ok(found.filter(|(_, found)| found.is_none()).map(|(object, _)| object.to_string()).collect())
    }

    /// Whether admission lets these be written. It changes nothing.
    pub async fn try_writing(&self, objects: &[Object<'_>]) -> Result<()> {
        for (object, _) in objects.iter().zip(self.each(objects).await?).filter(|(_, found)| found.is_some()) {
            self.merge(&format!("{}?dryRun=All", object.path()), &serde_json::json!({})).await?;
        }
        Ok(())
    }

    /// For each that is not as kubeadm or the agent left it, what writing it would do.
    pub async fn effects_of_writing(&self, objects: &[Object<'_>]) -> Result<Vec<String>> {
        let effect = |(object, found): (&Object, Option<Value>)| match found {
            None => Some(format!("creates {object}, which is missing")),
            Some(found) => is_edited(&found).then(|| format!("replaces {object}, which was edited by hand")),
        };
        Ok(objects.iter().zip(self.each(objects).await?).filter_map(effect).collect())
    }
}
