//! An operation's way to its cluster: settings, credentials, and where to ask.

use std::{
    cell::{Cell, OnceCell, RefCell},
    collections::BTreeSet,
    path::Path,
    rc::Rc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use futures::future::{join_all, select_ok};
use jiff::Timestamp;

use super::{
    Agent, Refusal,
    local::{self, Local},
    refusal::require,
};
use crate::{
    cluster::{Api, Credentials},
    config::{ETCD_CLIENT_PORT, ETCD_PEER_PORT, Endpoint, Role, Settings, Version, paths},
    engine::within,
    etcd::{Cluster, Etcd, Member, Store, Survey, data, members::url_host, snapshot},
    host::{
        FileSet, Host, Runtime,
        network::{self, Port},
    },
    kubeadm::static_pod::ETCD,
    pki,
};

/// Long enough for every other host to upgrade, with slow image pulls.
const QUEUE: Duration = Duration::from_secs(3600);
pub const PROBE: Duration = Duration::from_millis(1500);

pub struct Session<'a> {
    pub agent: &'a Agent,
    pub settings: Settings,
    /// The PKI that the operation goes by, which may not be on the host yet.
    pub credentials: FileSet,
    /// Names and addresses at which a member or an API server may be.
    hosts: RefCell<BTreeSet<String>>,
    cluster_id: Cell<Option<u64>>,
    etcd: OnceCell<Etcd>,
    api_identity: OnceCell<pki::Identity>,
}

impl<'a> Session<'a> {
    pub fn new(agent: &'a Agent, settings: Settings, credentials: FileSet) -> Result<Self> {
        let mut hosts = listed_hosts(&settings);
        hosts.insert(settings.node.etcd_host.clone());
        // The peers at the time of joining: on a host whose config lists none, all that is known without asking.
        let etcd = local::pod(&agent.host, ETCD)?;
        let peers = etcd.as_ref().and_then(|pod| pod.flag("initial-cluster")).unwrap_or_default();
        hosts.extend(peers.split(',').filter_map(|peer| url_host(peer.split_once('=')?.1)));
        let (hosts, cluster_id) = (RefCell::new(hosts), Cell::default());
        Ok(Self {
            agent,
            settings,
            credentials,
            hosts,
            cluster_id,
            etcd: OnceCell::new(),
            api_identity: OnceCell::new(),
        })
    }

    /// With the host's own config and credentials.
    pub fn open(agent: &'a Agent) -> Result<Self> {
        Self::new(agent, agent.current_settings(&agent.config()?)?, pki::read(&agent.host)?)
    }

    /// The same, for an operation that needs this host to be part of a control plane.
    pub fn on_control_plane(agent: &'a Agent, operation: &'static str) -> Result<Self> {
        let session = Self::open(agent)?;
        require(session.settings.node.role == Role::ControlPlane, || Refusal::NotControlPlane(operation))?;
        require(session.has_credentials(), || Refusal::NotInstalled)?;
        Ok(session)
    }

    pub fn has_credentials(&self) -> bool {
        self.credentials.contains_key(Path::new(paths::ETCD_CA_CERT))
    }

    pub fn host(&self) -> &Host {
        &self.agent.host
    }

    pub fn local(&self) -> Result<Local> {
        Local::observe(self.host(), &self.settings)
    }

    /// The oldest etcd that starts on this host's data, if that can be read.
    pub fn etcd_floor(&self) -> Option<Version> {
        snapshot::cluster_version(self.host().locate(data::database(&self.settings.etcd.data_dir)).ok()?).ok()
    }

    /// The etcd that serves this host's data, by its image's tag or else by the data.
    pub fn etcd_version(&self) -> Result<Option<Version>> {
        Ok(local::pod(self.host(), ETCD)?.and_then(|pod| pod.version()).max(self.etcd_floor()))
    }

    pub async fn runtime(&self) -> Result<Runtime> {
        self.host().runtime(&self.settings.node.cri_socket, &self.settings.node.name).await
    }

    pub fn also_ask(&self, hosts: impl IntoIterator<Item = String>) {
        self.hosts.borrow_mut().extend(hosts);
    }

    /// Every known host but this one.
    pub fn other_hosts(&self) -> Vec<String> {
        let own = &self.settings.node;
        let is_own = |host: &String| {
            *host == own.etcd_host || own.dns_names.contains(host) || host.parse().is_ok_and(network::is_own_address)
        };
        self.hosts.borrow().iter().filter(|host| !is_own(host)).cloned().collect()
    }

    pub fn etcd(&self) -> Result<&Etcd> {
        if let Some(etcd) = self.etcd.get() {
            return Ok(etcd);
        }
        let identity = pki::etcd_identity(&self.credentials, Timestamp::now())?;
        Ok(self.etcd.get_or_init(|| Etcd::new(&identity)))
    }

    pub fn api_identity(&self) -> Result<&pki::Identity> {
        if let Some(identity) = self.api_identity.get() {
            return Ok(identity);
        }
        let identity = pki::api_identity(&self.credentials, Timestamp::now())?;
        Ok(self.api_identity.get_or_init(|| identity))
    }

    pub async fn api_at(&self, server: &Endpoint) -> Result<Api> {
        Api::new(server, &Credentials::Certificate(self.api_identity()?)).await
    }

    /// This host's own API server; on a worker, the endpoint.
    pub async fn api(&self) -> Result<Api> {
        match self.settings.node.role {
            Role::ControlPlane => self.api_at(&self.settings.local_api()).await,
            Role::Worker => self.api_at(&self.settings.endpoint).await,
        }
    }

    pub async fn is_api_ready(&self) -> bool {
        within(PROBE, async { self.api().await?.ready().await }).await.is_ok()
    }

    /// The first of these API servers to say that it is ready.
    async fn first_ready(&self, servers: Vec<Endpoint>) -> Result<Api> {
        let ready = async |server: Endpoint| {
            let api = self.api_at(&server).await?;
            within(PROBE * 2, api.ready()).await.map(|()| api)
        };
        anyhow::ensure!(!servers.is_empty(), "no other API server is known");
        Ok(select_ok(servers.into_iter().map(|server| Box::pin(ready(server)))).await?.0)
    }

    /// Whichever API server answers. With two clusters about, use [`Self::api_of`].
    pub async fn any_api(&self) -> Result<Api> {
        let direct =
            self.hosts.borrow().iter().map(|host| Endpoint::new(host, self.settings.api_server.port)).collect();
        self.first_ready([direct, vec![self.settings.endpoint.clone()]].concat()).await
    }

    /// An API server beside one of these members, and so surely of their cluster.
    pub async fn api_of(&self, members: impl Iterator<Item = &Member>) -> Result<Api> {
        let mut hosts: Vec<_> = members.flat_map(Member::hosts).collect();
        // An API server's certificate need not name the host in its member's URLs, but it has its address.
        for host in hosts.clone().into_iter().filter(|host| host.parse::<std::net::IpAddr>().is_err()) {
            let addresses = within(PROBE, tokio::net::lookup_host((host, 0))).await;
            hosts.extend(addresses.into_iter().flatten().map(|address| address.ip().to_string()));
        }
        self.first_ready(hosts.iter().map(|host| Endpoint::new(host, self.settings.api_server.port)).collect()).await
    }

    /// Of the API servers that are ready.
    pub async fn api_versions(&self, cluster: &Cluster) -> Vec<Version> {
        let version = async |member| self.api_of([member].into_iter()).await?.version().await;
        join_all(cluster.serving().map(version)).await.into_iter().flatten().collect()
    }

    /// Learns of control-plane hosts that neither the config nor the disk names, if an API server can tell.
    pub async fn discover(&self) {
        let Ok(api) = self.any_api().await else { return };
        let nodes = api.nodes().await.into_iter().flatten().filter(|node| node.control_plane);
        self.also_ask(nodes.filter_map(|node| node.addresses.first().map(ToString::to_string)));
    }

    pub async fn survey(&self) -> Result<Survey> {
        let seeds: Vec<_> =
            self.hosts.borrow().iter().map(|host| Endpoint::new(host, ETCD_CLIENT_PORT).url()).collect();
        let survey = self.etcd()?.survey(seeds).await;
        self.also_ask(survey.clusters.iter().flat_map(|cluster| &cluster.members).flat_map(Member::hosts));
        Ok(survey)
    }

    /// From now on `cluster` means this one, whatever else answers. Hosts that are not its members are no longer
    /// asked: a dead one would slow every look.
    pub fn commit_to(&self, cluster: &Cluster) {
        self.cluster_id.set(Some(cluster.id));
        self.hosts.replace(cluster.members.iter().flat_map(Member::hosts).collect());
        self.also_ask([self.settings.node.etcd_host.clone()]);
    }

    /// The new cluster that this host is about to start alone.
    pub fn commit_to_own(&self) {
        self.cluster_id.set(None);
        self.hosts.replace([self.settings.node.etcd_host.clone()].into());
    }

    /// The cluster that was committed to, else that of the host's data, else the latest that has this host.
    pub fn own_cluster<'s>(&self, survey: &'s Survey) -> Result<Option<&'s Cluster>> {
        let id = match self.cluster_id.get() {
            Some(id) => Some(id),
            None => self.local()?.owner().map(|owner| owner.cluster),
        };
        Ok(match id {
            Some(id) => survey.cluster(id),
            None => {
                survey.clusters.iter().find(|cluster| self.own_member(cluster).is_some()).or(survey.clusters.first())
            }
        })
    }

    /// A fresh look at it.
    pub async fn cluster(&self) -> Result<Cluster> {
        // A member that serves knows all the others, which spares the wait for listed hosts that do not exist.
        if self.cluster_id.get().is_none() {
            let near = self.etcd()?.survey([self.settings.etcd_client_url()]).await;
            if let Some(cluster) = self.own_cluster(&near)?.filter(|cluster| cluster.has_quorum()) {
                return Ok(cluster.clone());
            }
        }
        let survey = self.survey().await?;
        Ok(self.own_cluster(&survey)?.ok_or_else(|| Refusal::NoCluster(survey.silence()))?.clone())
    }

    /// The same, refusing when it cannot take a write.
    pub async fn quorate_cluster(&self) -> Result<Cluster> {
        let cluster = self.cluster().await?;
        require(cluster.has_quorum(), || Refusal::NoQuorum(cluster.ailing()))?;
        Ok(cluster)
    }

    pub async fn store(&self) -> Result<Store> {
        Ok(self.etcd()?.store(&self.quorate_cluster().await?))
    }

    pub fn own_member<'c>(&self, cluster: &'c Cluster) -> Option<&'c Member> {
        let peer_url = self.settings.etcd_peer_url();
        cluster.members.iter().find(|member| member.matches(&self.settings.node.etcd_name, &peer_url))
    }

    /// Queues for the cluster's lock. What was observed before it may be stale afterwards. A dry run takes none.
    pub async fn lock(&self, cluster: &Cluster, operation: &str) -> Result<()> {
        let own = format!(" on {} ({})", self.settings.node.name, self.settings.node.address);
        // With the host to ourselves, a holder here is a killed run, unless it is one that needs no host lock.
        let is_dead = |holder: &str| self.agent.holds_host() && holder.ends_with(&own) && !holder.starts_with("backup");
        self.lock_unless(cluster, &format!("{operation}{own}"), is_dead).await
    }

    pub async fn lock_unless(&self, cluster: &Cluster, holder: &str, is_dead: impl Fn(&str) -> bool) -> Result<()> {
        if self.agent.options.dry_run || self.holds_lock() {
            return Ok(());
        }
        anyhow::ensure!(
            !cluster.is_out_of_space(),
            "etcd is over its quota and takes no lock; run `agent etcd defrag` first"
        );
        let lock = self.etcd()?.store(cluster).lock(holder, QUEUE, is_dead).await?;
        self.agent.cluster_lock.replace(Some(Rc::new(lock)));
        Ok(())
    }

    pub fn holds_lock(&self) -> bool {
        self.agent.cluster_lock.borrow().is_some()
    }

    /// Takes the lock if the cluster can give one, and returns the cluster as it is then.
    pub async fn lock_if_quorate(&self, operation: &str) -> Result<Option<Cluster>> {
        let cluster = match self.cluster().await {
            Err(error) if error.is::<Refusal>() => return Ok(None),
            found => found?,
        };
        // Over its quota etcd grants no lease, and stopping may be the way to a restore.
        if !cluster.has_quorum() || (cluster.is_out_of_space() && operation == "stop") {
            return Ok(Some(cluster));
        }
        self.commit_to(&cluster);
        self.lock(&cluster, operation).await?;
        self.cluster().await.map(Some)
    }

    pub async fn confirm_lock(&self) -> Result<()> {
        let lock = self.agent.cluster_lock.borrow().clone();
        lock.ok_or_else(|| anyhow!("the cluster lock is not held"))?.confirm().await.context("nothing was stopped")
    }
}

fn listed_hosts(settings: &Settings) -> BTreeSet<String> {
    settings.control_planes().map(|node| node.etcd_host.clone()).collect()
}

/// Whether a host runs etcd, which needs no credentials to tell.
pub async fn etcd_port(host: &str) -> Port {
    let ports = [ETCD_CLIENT_PORT, ETCD_PEER_PORT].map(|port| Endpoint::new(host, port));
    let found = join_all(ports.iter().map(|port| network::probe(port, PROBE))).await;
    [Port::Open, Port::Silent].into_iter().find(|state| found.contains(state)).unwrap_or(Port::Closed)
}

/// A load balancer accepts connections with nothing behind it, so only a TLS handshake counts.
pub async fn api_answers(server: &Endpoint) -> bool {
    within(PROBE, pki::presented(server)).await.is_ok()
}

/// The first of these hosts that runs etcd.
pub async fn answering(hosts: &[String]) -> Option<String> {
    let ports = join_all(hosts.iter().map(|host| etcd_port(host))).await;
    hosts.iter().zip(ports).find(|(_, port)| *port == Port::Open).map(|(host, _)| host.clone())
}
