//! A cluster as a whole: a request goes to the first voter that answers it.

use anyhow::{Context, Result, anyhow, bail};

use super::{
    Cluster, Etcd,
    request::{Condition, Reply, Request, Stored},
};

#[derive(Clone)]
pub struct Store {
    pub(super) etcd: Etcd,
    pub(super) urls: Vec<String>,
    /// What must hold for a record to be written.
    pub(super) fence: Option<Condition>,
}

impl Etcd {
    pub fn store(&self, cluster: &Cluster) -> Store {
        let mut members: Vec<_> = cluster.voters().collect();
        members.sort_by_key(|member| !member.is_serving());
        let urls = members.iter().filter_map(|m| m.status.as_ref().map(|p| &p.url).or(m.client_urls.first()));
        Store { etcd: self.clone(), urls: urls.cloned().collect(), fence: None }
    }

    /// Through one member alone, on one connection.
    pub fn store_at(&self, url: String) -> Store {
        Store { etcd: Self { kept: Some(Default::default()), ..self.clone() }, urls: vec![url], fence: None }
    }
}

impl Store {
    /// Only for requests that may be repeated.
    pub async fn call(&self, request: Request) -> Result<Reply> {
        let mut first_error = None;
        for url in &self.urls {
            match self.etcd.call(url, &request).await {
                Ok(reply) => return Ok(reply),
                Err(error) => first_error.get_or_insert(error),
            };
        }
        Err(first_error.unwrap_or_else(|| anyhow!("no etcd member is known")))
    }

    pub(super) async fn value(&self, key: &str) -> Result<Option<Stored>> {
        match self.call(Request::Get(key.into())).await? {
            Reply::Value(stored) => Ok(stored),
            other => bail!("etcd answered a read with {other:?}"),
        }
    }

    pub async fn roles(&self) -> Result<Vec<String>> {
        let Reply::Roles(roles) = self.call(Request::ListRoles).await? else { bail!("etcd listed no roles") };
        Ok(roles)
    }

    /// Gives `visit` each key in a folder, with the start of its value.
    pub async fn scan(&self, folder: &str, mut visit: impl FnMut(&str, &[u8])) -> Result<()> {
        const MOST: i64 = 512;
        // `0` is the character after `/`.
        let (mut from, end, mut limit) = (format!("{folder}/"), format!("{folder}0"), MOST);
        loop {
            match self.call(Request::Page { from: from.clone(), end: end.clone(), limit }).await {
                Ok(Reply::Page(pairs)) => {
                    let Some((last, _)) = pairs.last() else { return Ok(()) };
                    pairs.iter().for_each(|(key, value)| visit(key, value));
                    (from, limit) = (format!("{last}\0"), MOST.min(limit + limit / 4 + 1));
                }
                // The values may be too large for one answer.
                Err(_) if limit > 1 => limit = (limit / 8).max(1),
                other => bail!("etcd answered a scan with {:?}", other?),
            }
        }
    }

    /// The same cluster without asking this member, which is about to go.
    pub fn without(mut self, urls: &[String]) -> Self {
        self.urls.retain(|url| !urls.contains(url));
        self
    }

    pub async fn compact(&self, revision: i64) -> Result<()> {
        let url = self.urls.first().context("no etcd member is known")?;
        match self.etcd.call(url, &Request::Compact(revision)).await {
            Err(error) if error.to_string().contains("has been compacted") => Ok(()),
            other => other.map(drop),
        }
    }
}
