//! Whether a second cluster runs: hosts from before a restore or a recovery, or the cluster that has replaced this one.
//!
//! Only the network is asked. If the repository counted, a copy on a spare host could stop production.

mod addresses;
mod verdict;
mod witness;

use std::{collections::BTreeSet, path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use futures::future::{join_all, try_join};

pub use self::verdict::{Own, Rival, Verdict};
use self::{addresses::Addresses, witness::Witness};
use super::{Session, peers::KNOCK};
use crate::{
    base::within,
    config::{ETCD_CLIENT_PORT, Endpoint, Role, paths},
    etcd::{
        Cluster, Member, Survey, data,
        members::url_host,
        records::{CLUSTER, ClusterRecord},
        snapshot,
    },
    host::network::{self, Port},
    node::{Intent, Local},
    pki,
};

/// For a read or a write of one record.
const RECORD: Duration = Duration::from_secs(2);

/// What one look has found.
pub struct Outlook {
    pub own: Own,
    pub verdict: Verdict,
    survey: Survey,
}

/// `None` on a host that has no etcd member. A silent host delays it by `KNOCK` at most.
pub async fn look(session: &Session) -> Result<Option<Outlook>> {
    if session.settings.node.role != Role::ControlPlane || !session.has_credentials() {
        return Ok(None);
    }
    let mut hosts = BTreeSet::from_iter(session.other_hosts());
    let (remembered, mut running, mut witnesses) = tokio::join!(
        Box::pin(remembered_hosts(session, &hosts)),
        running_etcd(&hosts),
        Box::pin(ask_api_servers(session, shared_addresses(session)))
    );
    running.extend(remembered);
    let mut survey = ask_members(session, &running).await?;
    let Some(own) = own_cluster(session, &survey).await? else { return Ok(None) };

    // The members and the API servers may name hosts that this one has never heard of.
    hosts.extend(running.iter().cloned().chain([session.settings.node.etcd_host.clone()]));
    let mut named = BTreeSet::from_iter(survey.clusters.iter().flat_map(|it| &it.members).flat_map(Member::hosts));
    for witness in witnesses.iter().filter(|it| verdict::is_far_from(&own, it.revision)) {
        named.extend(witness.hosts().await);
    }
    let more = running_etcd(&(&named - &hosts)).await;
    if !more.is_empty() {
        running.extend(more);
        survey = ask_members(session, &running).await?;
    }
    let Some(own) = own_cluster(session, &survey).await? else { return Ok(None) };

    // An etcd that accepts the connection and gives no answer may have a newer CA.
    let refusing = survey.silent.keys().filter_map(|url| url_host(url)).filter(|host| running.contains(host));
    let port = session.settings.api_server.port;
    witnesses.extend(ask_api_servers(session, refusing.map(|host| Endpoint::new(host, port)).collect()).await);

    let mut rivals = Vec::new();
    for cluster in survey.clusters.iter().filter(|cluster| cluster.id != own.id) {
        match is_unrelated(session, cluster).await {
            // An API server that has answered may be that cluster's.
            Ok(true) => witnesses.clear(),
            Ok(false) => rivals.push(rival_of(cluster)),
            // A cluster that cannot be read fences no host, and still counts as a second one.
            Err(_) => {
                witnesses.clear();
                rivals.push(Rival { has_quorum: false, ..rival_of(cluster) });
            }
        }
    }
    let is_explained = |it: &Witness| rivals.iter().any(|rival| rival.has_quorum && rival.revision >= it.revision);
    witnesses.retain(|witness| !is_explained(witness));
    rivals.extend(witnesses.iter().map(rival_behind));
    Ok(Some(Outlook { verdict: verdict::judge(&own, rivals), own, survey }))
}

impl Outlook {
    /// Records this host's address in its own cluster, and in an older one, which may have no other way to find it.
    pub async fn publish_address(&self, session: &Session) -> Result<()> {
        let with_quorum = |id| self.survey.cluster(id).filter(|it| it.has_quorum() && !it.has_alarm());
        let Some(own) = with_quorum(self.own.id) else { return Ok(()) };
        let (etcd, settings) = (session.etcd()?, &session.settings);
        within(RECORD, Addresses::add_to_own(&etcd.store(own), settings)).await?;
        if let Verdict::Predecessor(older) = &self.verdict
            && let Some(older) = older.id.and_then(with_quorum)
        {
            within(RECORD, Addresses::add_to_older(&etcd.store(older), settings)).await?;
        }
        Ok(())
    }
}

async fn accepts(server: &Endpoint) -> bool {
    network::probe(server, KNOCK).await == Port::Open
}

async fn running_etcd(hosts: &BTreeSet<String>) -> BTreeSet<String> {
    let knock = async |host: &String| accepts(&Endpoint::new(host, ETCD_CLIENT_PORT)).await.then(|| host.clone());
    join_all(hosts.iter().map(knock)).await.into_iter().flatten().collect()
}

/// Through this host's member, and so only while that is in touch with a quorum.
async fn own_addresses(session: &Session) -> Result<Option<Addresses>> {
    let store = session.etcd()?.store_at(session.settings.etcd_client_url());
    within(RECORD / 2, Addresses::read(&store)).await
}

pub async fn is_own_member_serving(session: &Session) -> bool {
    own_addresses(session).await.is_ok()
}

/// The hosts in this cluster's record that run etcd, without those that are asked anyway.
async fn remembered_hosts(session: &Session, asked: &BTreeSet<String>) -> BTreeSet<String> {
    let settings = &session.settings;
    let hosts = own_addresses(session).await.ok().flatten().map(|it| it.hosts_for(settings)).unwrap_or_default();
    let is_new = |host: &String| !asked.contains(host) && *host != settings.node.etcd_host;
    running_etcd(&hosts.into_iter().filter(is_new).collect()).await
}

async fn ask_members(session: &Session, others: &BTreeSet<String>) -> Result<Survey> {
    let urls = others.iter().map(|host| Endpoint::new(host, ETCD_CLIENT_PORT).url());
    Ok(session.etcd()?.survey_only(urls.chain([session.settings.etcd_client_url()]).collect()).await)
}

/// The addresses at which either cluster may answer.
fn shared_addresses(session: &Session) -> Vec<Endpoint> {
    let settings = &session.settings;
    let virtual_ip = settings.virtual_ip.map(|address| Endpoint::new(address, settings.api_server.port));
    virtual_ip.filter(|it| *it != settings.endpoint).into_iter().chain([settings.endpoint.clone()]).collect()
}

async fn ask_api_servers(session: &Session, servers: Vec<Endpoint>) -> Vec<Witness> {
    let ask = async |server| if accepts(&server).await { Witness::ask(session, server).await.ok() } else { None };
    join_all(servers.into_iter().map(|server| Box::pin(ask(server)))).await.into_iter().flatten().collect()
}

async fn own_cluster(session: &Session, survey: &Survey) -> Result<Option<Own>> {
    let (local, own_url) = (session.local()?, session.settings.etcd_client_url());
    // A pod may not have etcd's folder mounted.
    let answering_here = survey.clusters.iter().find(|cluster| cluster.statuses().any(|it| it.url == own_url));
    let Some(id) = local.owner().map(|owner| owner.cluster).or(answering_here.map(|it| it.id)) else { return Ok(None) };
    let cluster = survey.cluster(id);
    let has_quorum = cluster.is_some_and(Cluster::has_quorum);
    let revision = match cluster {
        Some(cluster) if has_quorum => Some(cluster.revision()),
        _ if may_lack_data(&local) => None,
        Some(cluster) if answering_here.is_some() => Some(cluster.revision()),
        // The database of a running etcd changes while it is read.
        _ if session.is_own_member_down().await => revision_on_disk(session).ok(),
        _ => None,
    };
    Ok(Some(Own { id, revision, has_quorum }))
}

/// A member that is still joining has a revision far below that of its cluster.
fn may_lack_data(local: &Local) -> bool {
    local.intent() == Some(&Intent::Join)
}

fn revision_on_disk(session: &Session) -> Result<i64> {
    snapshot::revision(session.host().locate(data::database(&session.settings.etcd.data_dir))?)
}

/// Only an etcd with this host's CA answers at all, but an owner may give several clusters one CA.
async fn is_unrelated(session: &Session, cluster: &Cluster) -> Result<bool> {
    ensure!(cluster.has_quorum(), "it has no quorum");
    let store = session.etcd()?.store(cluster);
    let records = try_join(store.get::<ClusterRecord>(CLUSTER), Addresses::read(&store));
    let (record, addresses) = within(RECORD, records).await?;
    let ca = session.credentials.get(Path::new(paths::CA_CERT)).context("this host has no CA")?;
    let mut own_uids = pki::ca_pins(&ca.content)?;
    own_uids.extend(pki::Lineage::among(&session.credentials)?.rotation.map(|rotation| rotation.cluster_uid));
    Ok(record.is_some_and(|record| !own_uids.contains(&record.uid))
        || addresses.is_some_and(|it| it.cluster_name != session.settings.cluster_name))
}

fn rival_of(cluster: &Cluster) -> Rival {
    Rival {
        id: Some(cluster.id),
        revision: cluster.revision(),
        has_quorum: cluster.has_quorum(),
        names: cluster.answering(),
        hosts: cluster.members.iter().flat_map(Member::hosts).collect(),
    }
}

fn rival_behind(Witness { server, revision, .. }: &Witness) -> Rival {
    Rival {
        id: None,
        revision: *revision,
        has_quorum: true,
        names: server.host.clone(),
        hosts: vec![server.host.clone()],
    }
}
