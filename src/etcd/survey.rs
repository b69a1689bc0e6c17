//! Asks every address that may have a member, and sorts the answers into clusters.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::Result;
use etcd_client::{Client, GetOptions};
use futures::future::join_all;

use super::{Cluster, Etcd, Member, MemberStatus};
use crate::{
    base::simulated,
    config::{ETCD_CLIENT_PORT, Endpoint},
};

/// For one member's linearizable read.
pub const PATIENCE: Duration = Duration::from_millis(1500);

#[derive(Clone, Debug, Default)]
pub struct Survey {
    /// Highest revision first. A restore raises the revision, so that is the latest line of the cluster.
    pub clusters: Vec<Cluster>,
    /// Why an address gave no answer.
    pub silent: BTreeMap<String, String>,
}

/// One member's answer.
pub struct Sighting {
    pub cluster: u64,
    pub member: Member,
    /// Its view of the members; a learner has none to give.
    pub roster: Vec<Member>,
}

impl Survey {
    fn of(sightings: &[Sighting], silent: BTreeMap<String, String>) -> Self {
        let ids: BTreeSet<_> = sightings.iter().map(|sighting| sighting.cluster).collect();
        let mut clusters: Vec<_> = ids.into_iter().map(|id| assemble(id, sightings)).collect();
        clusters.sort_by_key(|cluster| -cluster.revision());
        Self { clusters, silent }
    }

    pub fn cluster(&self, id: u64) -> Option<&Cluster> {
        self.clusters.iter().find(|cluster| cluster.id == id)
    }

    pub fn silence(&self) -> String {
        self.silent.iter().map(|(url, why)| format!("{url}: {why}")).collect::<Vec<_>>().join("; ")
    }
}

impl Etcd {
    /// Starts from `seeds` and goes on to every member that they name. Changes nothing.
    pub async fn survey(&self, seeds: impl IntoIterator<Item = String>) -> Survey {
        self.survey_within(seeds, PATIENCE).await
    }

    pub async fn survey_within(&self, seeds: impl IntoIterator<Item = String>, patience: Duration) -> Survey {
        let mut asked = BTreeSet::new();
        let mut next: BTreeSet<_> = seeds.into_iter().collect();
        let (mut sightings, mut silent) = (Vec::new(), BTreeMap::new());
        while !next.is_empty() {
            self.sight_all(&next, patience, &mut sightings, &mut silent).await;
            asked.append(&mut next);
            let named = sightings.iter().flat_map(|sighting| &sighting.roster).flat_map(where_to_ask);
            next = named.filter(|url| !asked.contains(url)).collect();
        }
        Survey::of(&sightings, silent)
    }

    /// Asks no other member than these, so that a dead one costs no time.
    pub async fn survey_only(&self, urls: BTreeSet<String>) -> Survey {
        let (mut sightings, mut silent) = (Vec::new(), BTreeMap::new());
        self.sight_all(&urls, PATIENCE, &mut sightings, &mut silent).await;
        Survey::of(&sightings, silent)
    }

    async fn sight_all(
        &self,
        urls: &BTreeSet<String>,
        patience: Duration,
        sightings: &mut Vec<Sighting>,
        silent: &mut BTreeMap<String, String>,
    ) {
        for (url, sighting) in urls.iter().zip(join_all(urls.iter().map(|url| self.sight(url, patience))).await) {
            match sighting {
                Ok(sighting) => sightings.push(sighting),
                Err(error) => drop(silent.insert(url.clone(), format!("{error:#}"))),
            }
        }
    }

    async fn sight(&self, url: &str, patience: Duration) -> Result<Sighting> {
        simulated!(sight(url, patience).await);
        let look = |mut client: Client| async move {
            // The read comes first: the member list is not linearizable, but after a read it is as fresh as that.
            let read = client.get("health", Some(GetOptions::new().with_count_only()));
            let serving = matches!(tokio::time::timeout(patience, read).await, Ok(Ok(_)));
            let status = client.status().await?;
            let roster = if status.is_learner() { Vec::new() } else { client.member_list().await?.members().to_vec() };
            Ok((serving, status, roster))
        };
        let (serving, status, roster) = self.ask(url, patience + Duration::from_millis(700), look).await?;
        let header = status.header().ok_or_else(|| anyhow::anyhow!("the answer has no header"))?;
        let own = MemberStatus {
            url: url.into(),
            serving,
            leader: status.leader() == header.member_id(),
            version: status.version().parse().map_err(anyhow::Error::msg)?,
            storage_version: status.storage_version().parse().ok(),
            revision: header.revision(),
            raft_index: status.raft_index(),
            size: status.db_size().unsigned_abs(),
            size_in_use: status.raft_used_db_size().unsigned_abs(),
            alarms: status.errors().iter().filter(|error| error.contains("alarm")).cloned().collect(),
        };
        let roster = roster.iter().map(|member| Member {
            id: member.id(),
            name: member.name().into(),
            peer_urls: member.peer_urls().to_vec(),
            client_urls: member.client_urls().to_vec(),
            learner: member.is_learner(),
            status: None,
        });
        let member = Member {
            id: header.member_id(),
            name: String::new(),
            peer_urls: Vec::new(),
            client_urls: vec![url.into()],
            learner: status.is_learner(),
            status: Some(own),
        };
        Ok(Sighting { cluster: header.cluster_id(), member, roster: roster.collect() })
    }
}

/// A member that has not published its client URLs yet is looked for on the host of its peer URL.
fn where_to_ask(member: &Member) -> Vec<String> {
    let guess = |host| Endpoint::new(host, ETCD_CLIENT_PORT).url();
    if member.client_urls.is_empty() {
        member.hosts().into_iter().map(guess).collect()
    } else {
        member.client_urls.clone()
    }
}

/// The roster of the most current member, with each one's own answer.
fn assemble(id: u64, sightings: &[Sighting]) -> Cluster {
    let own: Vec<_> = sightings.iter().filter(|sighting| sighting.cluster == id).collect();
    let rank = |s: &&&Sighting| (s.member.is_serving(), s.member.status.as_ref().map(|status| status.raft_index));
    let mut members = match own.iter().filter(|sighting| !sighting.roster.is_empty()).max_by_key(rank) {
        Some(best) => best.roster.clone(),
        None => own.iter().map(|sighting| sighting.member.clone()).collect(),
    };
    for member in &mut members {
        member.status = own.iter().find(|s| s.member.id == member.id).and_then(|s| s.member.status.clone());
    }
    members.sort_by(|a, b| a.name.cmp(&b.name));
    Cluster { id, members }
}
