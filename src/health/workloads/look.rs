//! Gathers what [`Seen`] has.

use std::{collections::BTreeSet, time::Duration};

use anyhow::Result;
use futures::{FutureExt, StreamExt, TryStreamExt, future::join_all, stream};
use k8s_openapi::api::core::v1::Pod;
use serde_json::Value;

use super::{
    NodeSeen, Probe, Seen,
    pods::{Duty, PodFacts, State},
    probes::Source,
};
use crate::{
    base::{clock, within},
    cluster::{self, Api, escape, nodes::NodeFacts},
    config::{Endpoint, Role},
    fleet::{Session, peers::KNOCK},
    health::facts::Health,
    host::network::{self, Port},
    kubeadm::static_pod::API_SERVER,
    pki::{self, KUBELET_PORT},
};

/// Of a larger cluster, each look takes another sample.
const MOST_NODES: usize = 32;
const REQUEST: Duration = Duration::from_millis(2500);
const KUBE_PROXY_PORT: u16 = 10256;
const DNS_PODS: &str = "/api/v1/namespaces/kube-system/pods?labelSelector=k8s-app%3Dkube-dns";
/// Any of these may forbid a probe.
const PLUGIN_POLICIES: [&str; 6] = [
    "cilium.io/v2/ciliumnetworkpolicies",
    "cilium.io/v2/ciliumclusterwidenetworkpolicies",
    "crd.projectcalico.org/v1/networkpolicies",
    "crd.projectcalico.org/v1/globalnetworkpolicies",
    "policy.networking.k8s.io/v1alpha1/adminnetworkpolicies",
    "policy.networking.k8s.io/v1alpha2/clusternetworkpolicies",
];

fn sample<'a>(nodes: &'a [NodeFacts], own: &str) -> Vec<&'a NodeFacts> {
    let mut ready = Vec::from_iter(nodes.iter().filter(|node| node.ready));
    if ready.len() > MOST_NODES {
        ready.sort_by_cached_key(|node| (node.name != own, pki::random(4)));
        ready.truncate(MOST_NODES);
    }
    ready
}

/// The API server has an index by node only in its cache.
async fn pods_on(api: &Api, node: &str) -> Result<Vec<PodFacts>> {
    let path = format!("/api/v1/pods?resourceVersion=0&fieldSelector=spec.nodeName%3D{}", escape(node));
    api.list_parts::<Pod, _>(&path, PodFacts::from).await
}

/// A kubelet may not be allowed to read them, and then `None` says that any pod may have a policy.
async fn namespaces_with_policies(api: &Api) -> Option<BTreeSet<String>> {
    let namespace = |policy: Value| policy["metadata"]["namespace"].as_str().unwrap_or_default().to_owned();
    api.list_parts("/apis/networking.k8s.io/v1/networkpolicies", namespace).await.ok().map(BTreeSet::from_iter)
}

async fn has_plugin_policies(api: &Api) -> bool {
    let has_any = async |kind: &str| {
        let page = api.get::<Value>(&format!("/apis/{kind}?limit=1")).await;
        page.is_ok_and(|page| page.is_some_and(|page| page["items"].get(0).is_some()))
    };
    join_all(PLUGIN_POLICIES.map(has_any)).await.contains(&true)
}

pub async fn look(session: &Session, nodes: &[NodeFacts]) -> Result<Seen> {
    let (settings, api) = (&session.settings, session.api().await?.with_limit(REQUEST));
    let (own, tuning) = (&settings.node.name, &settings.shared_tuning);
    let sampled = sample(nodes, own);
    let listing = stream::iter(&sampled).map(|node| pods_on(&api, &node.name)).buffered(8).try_collect::<Vec<_>>();
    let dns_pods = async {
        match tuning.core_dns && settings.node.role == Role::ControlPlane {
            true => api.list_parts::<Pod, _>(DNS_PODS, PodFacts::from).await.map(Some),
            false => Ok(None),
        }
    };
    let api_server = within(REQUEST, async { session.runtime().await?.container(API_SERVER).await });
    let (pods, dns_pods, guarded, api_server) =
        tokio::join!(listing, dns_pods, namespaces_with_policies(&api), api_server);
    let (pods, mut dns_pods, api_server) = (pods?, dns_pods?, api_server.ok().flatten());
    let is_on_ready_node = |pod: &PodFacts| nodes.iter().any(|it| it.ready && Some(&it.name) == pod.node.as_ref());
    dns_pods.iter_mut().for_each(|pods| pods.retain(|pod| pod.node.is_none() || is_on_ready_node(pod)));

    let is_open = |pod: &&PodFacts| {
        let is_unguarded = guarded.as_ref().is_some_and(|guarded| !guarded.contains(&pod.namespace));
        pod.state == State::Ready && !pod.addresses.is_empty() && is_unguarded
    };
    let own_pod = pods.iter().flatten().filter(is_open).find(|pod| pod.node.as_ref() == Some(own));
    let from_pod = match own_pod {
        Some(pod) => within(REQUEST, Source::pod(session, pod)).await.ok(),
        None => None,
    };
    let (is_from_pod, source) = (from_pod.is_some(), from_pod.unwrap_or_else(|| Source::host(session)));
    let is_other = |pod: &&PodFacts| own_pod.is_none_or(|own| own.uid != pod.uid);
    let of_nodes = sampled.iter().zip(&pods).map(|(node, pods)| {
        let targets = Vec::from_iter(pods.iter().filter(is_open).filter(is_other).take(2));
        let has_pods = pods.iter().any(|pod| pod.state == State::Ready && !pod.addresses.is_empty());
        let is_guarded = has_pods && !pods.iter().any(|pod| is_open(&pod));
        look_at_node(session, &source, node, pods, targets).map(move |seen| NodeSeen { is_guarded, ..seen })
    });
    // A policy in kube-system may keep the DNS servers from all but some pods.
    let may_ask_dns = tuning.core_dns && guarded.as_ref().is_none_or(|guarded| !guarded.contains("kube-system"));
    let (nodes_seen, service, dns) = tokio::join!(
        join_all(of_nodes),
        probe_service(session, &source, is_from_pod || tuning.kube_proxy),
        probe_dns(
            session,
            &source,
            may_ask_dns,
            is_from_pod || tuning.kube_proxy,
            dns_pods.as_deref().unwrap_or_default()
        ),
    );
    let mut seen = Seen {
        now: clock::now(),
        source: source.name,
        expects_kube_proxy: tuning.kube_proxy,
        left_out: nodes.iter().filter(|node| node.ready).count() - sampled.len(),
        api_server_since: api_server.map(|container| container.created),
        nodes: nodes_seen,
        dns_pods,
        service,
        dns,
        has_plugin_policies: false,
    };
    if seen.has_failed_probe() {
        seen.has_plugin_policies = has_plugin_policies(&api).await;
    }
    let system_pods = seen.nodes.iter_mut().flat_map(|node| &mut node.pods).chain(seen.dns_pods.iter_mut().flatten());
    join_all(system_pods.map(|pod| add_last_words(&api, pod))).await;
    Ok(seen)
}

async fn look_at_node(
    session: &Session,
    source: &Source,
    node: &NodeFacts,
    pods: &[PodFacts],
    targets: Vec<&PodFacts>,
) -> NodeSeen {
    let address = node.addresses.first().map_or(node.name.clone(), ToString::to_string);
    let reach = async |pod: &&PodFacts| {
        let reached = join_all(pod.addresses.iter().map(|address| source.reach(*address))).await;
        Probe { target: format!("the pod {pod}"), health: Health::of(reached.into_iter().collect::<Result<()>>()) }
    };
    let kubelet = Endpoint::new(&address, KUBELET_PORT);
    let (kubelet, kube_proxy, mut reached) = tokio::join!(
        network::probe(&kubelet, KNOCK * 3),
        ask_kube_proxy(session, &address),
        join_all(targets.iter().map(reach))
    );
    // A pod may have just ended, or filter its own traffic.
    reached.sort_by_key(|probe| probe.health != Health::Healthy);
    NodeSeen {
        name: node.name.clone(),
        ready_since: node.ready_since,
        is_silent: kubelet == Port::Silent,
        pods: pods.iter().filter(|pod| matches!(pod.duty, Duty::KubeProxy | Duty::NetworkPlugin)).cloned().collect(),
        kube_proxy,
        reached: reached.into_iter().next(),
        is_guarded: false,
    }
}

/// Its pod has no probe, so only this shows that it hangs or cannot write its rules.
async fn ask_kube_proxy(session: &Session, address: &str) -> Health {
    let settings = &session.settings;
    if !settings.shared_tuning.kube_proxy || settings.kube_proxy_config.contains_key("healthzBindAddress") {
        return Health::Unknown;
    }
    let server = Endpoint::new(address, KUBE_PROXY_PORT);
    match network::probe(&server, KNOCK).await {
        Port::Open => Health::of(within(REQUEST, cluster::probe(&format!("http://{server}"), "/livez")).await),
        Port::Closed => Health::Unhealthy(format!("nothing listens at {server}")),
        // A firewall may close that port.
        Port::Silent => Health::Unknown,
    }
}

/// What replaces kube-proxy may serve only pods.
async fn probe_service(session: &Session, source: &Source, has_services: bool) -> Option<Probe> {
    let address = session.settings.networking.service_address(1).filter(|_| has_services)?;
    let health = Health::of(source.connect((address, 443).into()).await);
    Some(Probe { target: format!("the Service kubernetes ({address})"), health })
}

/// Each server, and then their Service.
async fn probe_dns(
    session: &Session,
    source: &Source,
    may_ask: bool,
    has_services: bool,
    pods: &[PodFacts],
) -> Vec<Probe> {
    let networking = &session.settings.networking;
    let Some(expected) = networking.service_address(1).filter(|_| may_ask) else { return Vec::new() };
    let name = format!("kubernetes.default.svc.{}", networking.dns_domain);
    let ready = pods.iter().filter(|pod| pod.state == State::Ready).take(MOST_NODES);
    let servers =
        ready.filter_map(|pod| Some((format!("the pod {pod} on {}", pod.node.as_ref()?), *pod.addresses.first()?)));
    let service = networking.service_address(10).filter(|_| has_services).map(|it| (format!("its Service ({it})"), it));
    let ask =
        async |(target, address)| Probe { target, health: Health::of(source.resolve(address, &name, expected).await) };
    join_all(servers.chain(service).map(ask)).await
}

async fn add_last_words(api: &Api, pod: &mut PodFacts) {
    let path = format!("/api/v1/namespaces/{}/pods/{}/log?tailLines=1&limitBytes=400", pod.namespace, pod.name);
    if let State::Failing(reason) = &mut pod.state
        && let Ok(line) = within(REQUEST / 2, api.text(&path)).await
        && !line.trim().is_empty()
    {
        *reason += &format!("; its last log line is: {}", line.trim());
    }
}
