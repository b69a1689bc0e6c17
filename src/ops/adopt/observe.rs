//! Reads what the cluster and this host have recorded. Changes nothing.

use std::fmt::Display;

use anyhow::{Context, Result};
use serde_json::Value;

use super::{
    describe::{Records, addresses, name_of},
    fit::kubelet_flags,
};
use crate::{
    base::{Refusal, clock},
    cluster::{Api, Credentials},
    config::{Endpoint, paths, yaml},
    etcd::Etcd,
    fleet::refusals,
    host::{FileSet, Host, network},
    kubeadm::static_pod::{API_SERVER, CORE, ETCD, StaticPod},
    node::Agent,
    pki,
};

pub const SYSTEM: &str = "/api/v1/namespaces/kube-system";
pub const SYSTEM_APPS: &str = "/apis/apps/v1/namespaces/kube-system";

pub fn cannot_adopt(why: impl Display) -> anyhow::Error {
    Refusal::new(format!("cannot adopt this cluster: {why}")).into()
}

/// Where `admin.conf` leads.
pub fn admin_server(host: &Host) -> Result<Endpoint> {
    let unusable = || format!("cannot find the cluster by {}; put an admin's kubeconfig there", paths::ADMIN_CONF);
    let kubeconfig: Value =
        yaml::parse(&host.require(paths::ADMIN_CONF).with_context(unusable)?).ok().with_context(unusable)?;
    kubeconfig["clusters"][0]["cluster"]["server"].as_str().and_then(|url| url.parse().ok()).with_context(unusable)
}

/// This host's API server, if it has one that is ready, or else the one in `admin.conf`.
pub async fn connect(host: &Host, credentials: &FileSet) -> Result<Api> {
    let identity = pki::api_identity(credentials, clock::now())?;
    let own = StaticPod::on_host(host, API_SERVER)?
        .and_then(|pod| Some(Endpoint::new(pod.flag("advertise-address")?, pod.flag("secure-port")?.parse().ok()?)));
    if let Some(own) = own {
        let api = Api::new(&own, &Credentials::Certificate(&identity)).await?;
        if api.ready().await.is_ok() {
            return Ok(api);
        }
    }
    Api::new(&admin_server(host)?, &Credentials::Certificate(&identity)).await
}

async fn document(api: &Api, name: &str, key: &str) -> Result<Option<Value>> {
    let map: Option<Value> = api.get(&format!("{SYSTEM}/configmaps/{name}")).await?;
    let text = map.as_ref().and_then(|map| map["data"][key].as_str());
    text.map(|text| yaml::parse(text.as_bytes()))
        .transpose()
        .with_context(|| format!("cannot read the ConfigMap {name}"))
}

/// A Node without the parts that are large and of no use here.
fn without_bulk(mut node: Value) -> Value {
    for pointer in ["/metadata/managedFields", "/status/images", "/status/conditions"] {
        node.pointer_mut(pointer).map(Value::take);
    }
    node
}

/// With no selector: an API server refuses one while it fills its cache, as it does for a while after etcd was replaced.
async fn control_plane_pods(api: &Api) -> Result<Vec<Value>> {
    let if_in_tier = |pod: Value| (pod["metadata"]["labels"]["tier"] == "control-plane").then_some(pod);
    Ok(api.list_parts(&format!("{SYSTEM}/pods"), if_in_tier).await?.into_iter().flatten().collect())
}

/// The agent would otherwise renew, rotate and restore a file that the pod does not read.
pub fn require_credentials_in_place(host: &Host, pod: &StaticPod) -> Result<()> {
    for (named, mounted) in pod.mounted_inputs() {
        let is_kubeconfig =
            named.parent() == Some(paths::KUBERNETES.as_ref()) && named.extension().is_some_and(|it| it == "conf");
        if (named.starts_with(paths::PKI) || is_kubeconfig) && !host.is_same(&named, &mounted)? {
            let (named, mounted) = (named.display(), mounted.display());
            return Err(cannot_adopt(format!(
                "a volume of the pod {} mounts {mounted} at {named}, and the agent would renew only the host's own {named}. \
                 Move the file there, and correct the volume's hostPath",
                pod.name()
            )));
        }
    }
    Ok(())
}

/// Without a `kubeadm-config`, that record is null.
pub async fn records(agent: &Agent, api: &Api, credentials: &FileSet) -> Result<Records> {
    let host = &agent.host;
    let exists = async |path: &str| anyhow::Ok(api.get::<Value>(&format!("{SYSTEM_APPS}/{path}")).await?.is_some());
    let (kubeadm, kubelet, kube_proxy, has_kube_proxy, has_core_dns, nodes, mirrors) = tokio::try_join!(
        document(api, "kubeadm-config", "ClusterConfiguration"),
        document(api, "kubelet-config", "kubelet"),
        document(api, "kube-proxy", "config.conf"),
        exists("daemonsets/kube-proxy"),
        exists("deployments/coredns"),
        api.list_parts(crate::cluster::nodes::NODES, without_bulk),
        control_plane_pods(api),
    )?;
    let kubeadm = kubeadm.unwrap_or_default();
    let Some(etcd) = StaticPod::on_host(host, ETCD)? else {
        return Err(cannot_adopt("etcd is not a static pod of this host, and the agent manages no external etcd"));
    };

    let flags = host.read(paths::KUBELET_FLAGS)?.map(|file| kubelet_flags(&file)).unwrap_or_default();
    let flag = |name: &str| flags.get(name)?.last().cloned();
    let named = flag("hostname-override").map_or_else(|| host.hostname(), Ok)?.to_lowercase();
    let by_address = || nodes.iter().find(|node| addresses(node).any(network::is_own_address));
    let own = nodes.iter().find(|node| name_of(node) == named).or_else(by_address);
    let own =
        own.ok_or_else(|| cannot_adopt(format!("no Node has this host's name, {named}, or one of its addresses")))?;
    let own = name_of(own).to_owned();

    let mut pods = Vec::new();
    for name in CORE {
        pods.extend(StaticPod::on_host(host, name)?.map(|pod| (own.clone(), pod)));
    }
    let placed = |pod: Value| Some((pod["spec"]["nodeName"].as_str()?.to_owned(), StaticPod(pod)));
    pods.extend(mirrors.into_iter().filter_map(placed).filter(|(node, _)| *node != own));

    let urls = etcd.flag("advertise-client-urls").unwrap_or_default().split(',').map(String::from);
    let survey = Etcd::new(&pki::etcd_identity(credentials, clock::now())?).survey(urls).await;
    let members = survey.clusters.first().ok_or_else(|| refusals::no_cluster(survey.silence()))?.members.clone();

    let own_kubelet: Option<Value> = host.read(paths::KUBELET_CONFIG)?.and_then(|file| yaml::parse(&file.content).ok());
    let socket = own_kubelet.as_ref().and_then(|config| config["containerRuntimeEndpoint"].as_str());
    Ok(Records {
        cri_socket: flag("container-runtime-endpoint").or(socket.filter(|it| !it.is_empty()).map(String::from)),
        kubelet: kubelet.or(own_kubelet).unwrap_or_default(),
        // One that kubeadm did not make is not the agent's to replace.
        kube_proxy: kube_proxy.filter(|_| has_kube_proxy && !kubeadm.is_null() && kubeadm["proxy"]["disabled"] != true),
        has_core_dns: has_core_dns && !kubeadm.is_null(),
        kubeadm,
        nodes,
        pods,
        members,
        own,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn credentials_must_be_mounted_from_where_the_agent_keeps_them() {
        let root = tempfile::tempdir().unwrap();
        let host = Host::open(root.path()).unwrap();
        for (named, mount, on_host, is_accepted) in [
            ("/etc/kubernetes/pki/etcd/server.crt", "/etc/kubernetes/pki/etcd", "/etc/kubernetes/pki/etcd", true),
            ("/etc/kubernetes/pki/etcd/server.crt", "/etc/kubernetes/pki/etcd", "/srv/etcd-pki", false),
            ("/etc/kubernetes/scheduler.conf", "/etc/kubernetes/scheduler.conf", "/srv/scheduler.conf", false),
            ("/etc/kubernetes/audit/policy.yaml", "/etc/kubernetes/audit", "/srv/audit", true),
        ] {
            let pod = StaticPod(json!({"spec": {
                "containers": [{"command": ["a", format!("--file={named}")], "volumeMounts": [{"name": "v", "mountPath": mount}]}],
                "volumes": [{"name": "v", "hostPath": {"path": on_host}}],
            }}));
            let refusal = require_credentials_in_place(&host, &pod).err().map(|error| error.to_string());
            assert_eq!(refusal.map(|text| text.contains(on_host)), (!is_accepted).then_some(true), "{on_host}");
        }
    }
}
