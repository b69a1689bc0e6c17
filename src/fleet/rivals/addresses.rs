//! Where this cluster's control plane has run. The record is in every backup, so a restored cluster knows the hosts
//! that it replaces. It also adds its own hosts to their record, and so they find it wherever it runs.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::{
    config::Settings,
    etcd::{Store, records::Record},
};

const NAME: &str = "known";
/// Each is tried at every look, and an autoscaled cluster gets new ones without end.
const MOST: usize = 32;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Addresses {
    pub cluster_name: String,
    endpoint: String,
    /// The oldest first.
    hosts: Vec<String>,
}

impl Record for Addresses {
    const KIND: &str = "addresses";
}

impl Addresses {
    pub async fn read(store: &Store) -> Result<Option<Self>> {
        store.get(NAME).await
    }

    /// A copy that was restored behind another endpoint takes no client away, so it does not look for the original.
    fn fits(&self, settings: &Settings) -> bool {
        self.cluster_name == settings.cluster_name && self.endpoint == settings.endpoint.to_string()
    }

    pub fn hosts_for(&self, settings: &Settings) -> Vec<String> {
        if self.fits(settings) { self.hosts.clone() } else { Vec::new() }
    }

    fn with(mut self, host: &str) -> Self {
        if !self.hosts.iter().any(|known| known == host) {
            self.hosts.push(host.into());
            self.hosts.drain(..self.hosts.len().saturating_sub(MOST));
        }
        self
    }

    /// Adds this host to its own cluster's record.
    pub async fn add_to_own(store: &Store, settings: &Settings) -> Result<()> {
        let stored = Self::read(store).await?;
        let (cluster_name, endpoint) = (settings.cluster_name.clone(), settings.endpoint.to_string());
        let known = stored.clone().filter(|it| it.fits(settings));
        let wanted = known.unwrap_or(Self { cluster_name, endpoint, hosts: Vec::new() });
        wanted.with(&settings.node.etcd_host).replace(store, stored).await
    }

    /// Adds this host to an older cluster's record. Its hosts then look here, and decide for themselves.
    pub async fn add_to_older(store: &Store, settings: &Settings) -> Result<()> {
        let Some(stored) = Self::read(store).await?.filter(|it| it.fits(settings)) else { return Ok(()) };
        stored.clone().with(&settings.node.etcd_host).replace(store, Some(stored)).await
    }

    /// If another host has written first, the next look tries again.
    async fn replace(self, store: &Store, stored: Option<Self>) -> Result<()> {
        if stored.as_ref() != Some(&self) {
            store.replace(NAME, stored.as_ref(), &self).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_host_is_kept_once_and_the_oldest_are_dropped() {
        let all = (0..40).chain(35..40).fold(Addresses::default(), |known, number| known.with(&number.to_string()));
        assert_eq!(all.hosts, Vec::from_iter((8..40).map(|number| number.to_string())));
    }
}
