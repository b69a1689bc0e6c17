//! An operation's connection to its cluster: settings, credentials, and where to ask.

use std::{
    cell::{Cell, OnceCell, RefCell},
    collections::BTreeSet,
    path::Path,
    time::Duration,
};

use anyhow::Result;
use futures::future::{join_all, select_ok};

use super::{
    fence::Fence,
    lookout::Lookout,
    probes::{PROBE, answering},
    refusals,
};
use crate::{
    base::{Refusal, clock, refuse_unless, within},
    cluster::{Api, Credentials},
    config::{ETCD_CLIENT_PORT, Endpoint, Role, Settings, Version, paths},
    etcd::{Cluster, Etcd, Member, Store, Survey, data, members::url_host, snapshot, survey},
    host::{FileSet, Host, Runtime, network},
    kubeadm::static_pod::ETCD,
    node::{Agent, Applied, Local, running},
    pki,
};

pub struct Session {
    pub agent: Agent,
    pub settings: Settings,
    /// The PKI that the operation goes by, which may not be on the host yet.
    pub credentials: FileSet,
    /// Names and addresses at which a member or an API server may be.
    hosts: RefCell<BTreeSet<String>>,
    cluster_id: Cell<Option<u64>>,
    lookout: Cell<Option<Lookout>>,
    etcd: OnceCell<Etcd>,
    api_identity: OnceCell<pki::Identity>,
}

impl Session {
    pub fn new(agent: &Agent, settings: Settings, credentials: FileSet) -> Result<Self> {
        let mut hosts = BTreeSet::from_iter(settings.control_planes().map(|node| node.etcd_host.clone()));
        hosts.insert(settings.node.etcd_host.clone());
        // The peers at the time of joining: on a host whose config lists none, all that is known without asking.
        let etcd = running::pod(&agent.host, ETCD)?;
        let peers = etcd.as_ref().and_then(|pod| pod.flag("initial-cluster")).unwrap_or_default();
        hosts.extend(peers.split(',').filter_map(|peer| url_host(peer.split_once('=')?.1)));
        // The config of a fenced host need not list its successor.
        hosts.extend(Fence::stored(&agent.host).ok().flatten().into_iter().flat_map(|fence| fence.hosts));
        let (hosts, cluster_id) = (RefCell::new(hosts), Cell::default());
        Ok(Self {
            agent: agent.clone(),
            settings,
            credentials,
            hosts,
            cluster_id,
            lookout: Cell::default(),
            etcd: OnceCell::new(),
            api_identity: OnceCell::new(),
        })
    }

    /// With the config that is in force, and the host's own credentials.
    pub fn open(agent: &Agent) -> Result<Self> {
        Self::new(agent, Applied::read(agent)?.settings(agent)?, pki::read(&agent.host)?)
    }

    /// The same, for an operation that needs this host to be part of a control plane.
    pub fn on_control_plane(agent: &Agent, operation: &str) -> Result<Self> {
        let session = Self::open(agent)?;
        session.require_control_plane(operation)?;
        Ok(session)
    }

    pub fn require_control_plane(&self, operation: &str) -> Result<(), Refusal> {
        refuse_unless!(self.settings.node.role == Role::ControlPlane, refusals::not_control_plane(operation));
        refuse_unless!(self.has_credentials(), refusals::not_installed());
        Ok(())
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

    /// A record that cannot be read counts as none here, so that it blocks no way out. `status` reports it.
    pub fn is_fenced(&self) -> Result<bool> {
        Ok(Fence::in_force(self.host(), &self.local()?).is_ok_and(|fence| fence.is_some()))
    }

    /// The oldest etcd that starts on this host's data, if that can be read.
    pub fn etcd_floor(&self) -> Option<Version> {
        snapshot::cluster_version(self.host().locate(data::database(&self.settings.etcd.data_dir)).ok()?).ok()
    }

    /// A database that cannot be read counts as older than any cluster.
    pub fn revision_on_disk(&self) -> Result<i64> {
        Ok(snapshot::revision(self.host().locate(data::database(&self.settings.etcd.data_dir))?).unwrap_or(0))
    }

    /// The etcd that serves this host's data, by its image's tag or else by the data.
    pub fn etcd_version(&self) -> Result<Option<Version>> {
        Ok(running::pod(self.host(), ETCD)?.and_then(|pod| pod.version()).max(self.etcd_floor()))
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

    /// Another host that runs etcd, if it answers at once. `other_etcd` must follow before any change.
    pub async fn glance_for_other_etcd(&self, begun: Option<Lookout>) -> Option<String> {
        if self.agent.options.dry_run {
            return self.other_etcd().await;
        }
        let hosts = self.other_hosts();
        self.lookout.set(Some(Lookout::resume(begun, &hosts)));
        Lookout::glance(&hosts).await
    }

    /// The first other host that runs etcd.
    pub async fn other_etcd(&self) -> Option<String> {
        match self.lookout.take() {
            Some(lookout) => lookout.confirm(&self.other_hosts()).await,
            None => answering(&self.other_hosts()).await,
        }
    }

    pub fn etcd(&self) -> Result<&Etcd> {
        if let Some(etcd) = self.etcd.get() {
            return Ok(etcd);
        }
        let identity = pki::etcd_identity(&self.credentials, clock::now())?;
        Ok(self.etcd.get_or_init(|| Etcd::new(&identity)))
    }

    pub fn api_identity(&self) -> Result<&pki::Identity> {
        if let Some(identity) = self.api_identity.get() {
            return Ok(identity);
        }
        let identity = pki::api_identity(&self.credentials, clock::now())?;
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

    /// Whichever API server answers. Where there may be two clusters, use [`Self::api_of`].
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
        let nodes = api.control_plane_nodes().await.into_iter().flatten();
        self.also_ask(nodes.filter_map(|node| node.addresses.first().map(ToString::to_string)));
    }

    pub async fn survey(&self) -> Result<Survey> {
        self.survey_within(survey::PATIENCE).await
    }

    async fn survey_within(&self, patience: Duration) -> Result<Survey> {
        let seeds: Vec<_> =
            self.hosts.borrow().iter().map(|host| Endpoint::new(host, ETCD_CLIENT_PORT).url()).collect();
        let survey = self.etcd()?.survey_within(seeds, patience).await;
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

    pub fn own_member<'c>(&self, cluster: &'c Cluster) -> Option<&'c Member> {
        let peer_url = self.settings.etcd_peer_url();
        cluster.members.iter().find(|member| member.matches(&self.settings.node.etcd_name, &peer_url))
    }

    /// A fresh look at this host's cluster. The error says why nothing of it has answered.
    pub(super) async fn look(&self, patience: Duration) -> Result<Result<Cluster, String>> {
        // A member that serves knows all the others, which saves the wait for listed hosts that do not exist.
        if self.cluster_id.get().is_none() {
            let near = self.etcd()?.survey([self.settings.etcd_client_url()]).await;
            if let Some(cluster) = self.own_cluster(&near)?.filter(|cluster| cluster.has_quorum()) {
                return Ok(Ok(cluster.clone()));
            }
        }
        let survey = self.survey_within(patience).await?;
        Ok(self.own_cluster(&survey)?.cloned().ok_or_else(|| survey.silence()))
    }

    /// One quick look. A member that is slow appears not to serve, so no guard may be dropped because of it.
    pub async fn cluster(&self) -> Result<Cluster> {
        Ok(self.look(survey::PATIENCE).await?.map_err(refusals::no_cluster)?)
    }

    /// The same, failing unless the cluster is seen to have quorum. For a wait, which looks again.
    pub async fn quorate_cluster(&self) -> Result<Cluster> {
        let cluster = self.cluster().await?;
        refuse_unless!(cluster.has_quorum(), refusals::no_quorum(&cluster));
        Ok(cluster)
    }

    /// While this run holds the cluster lock, a record is written only if it still does.
    pub async fn store(&self) -> Result<Store> {
        let store = self.etcd()?.store(&self.quorate_cluster().await?);
        Ok(match self.agent.cluster_lock() {
            Some(lock) => lock.fence(store),
            None => store,
        })
    }
}
