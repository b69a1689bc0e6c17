//! Who has sent the writes. An object names only the program, and the audit logs name the user.

use std::{cmp::Reverse, collections::BTreeMap};

use futures::future::join_all;
use serde::Serialize;

use crate::{
    base::first_line,
    etcd::Cluster,
    fleet::{Session, peers},
    node::audit::{self, Query},
};

#[derive(Debug, Serialize)]
pub struct User {
    pub name: String,
    pub requests: u64,
    /// What it has written most often.
    pub resource: String,
}

/// The busiest first, with whose logs could not be read.
pub async fn count(session: &Session, cluster: Option<&Cluster>, query: &Query) -> (Vec<User>, Vec<String>) {
    let own = cluster.and_then(|cluster| session.own_member(cluster)).map(|own| own.id);
    let others = cluster.iter().flat_map(|cluster| &cluster.members).filter(|member| Some(member.id) != own);
    let (hosts, path) = (Vec::from_iter(others.filter_map(|it| it.hosts().into_iter().next())), peers::writes(query));
    let answers = join_all(hosts.iter().map(|host| session.ask_peer::<peers::Writes>(host, &path))).await;
    let logs =
        answers.into_iter().map(|answer| answer.map(|it| it.writes)).chain([audit::writes(session.host(), query)]);
    let (mut counts, mut unchecked) = (BTreeMap::<String, BTreeMap<String, u64>>::new(), Vec::new());
    for (host, log) in hosts.iter().chain([&session.settings.node.name]).zip(logs) {
        let log = log.inspect_err(|error| unchecked.push(format!("the audit log of {host}: {}", first_line(error))));
        for write in log.into_iter().flatten() {
            *counts.entry(write.user).or_default().entry(write.object.resource).or_default() += 1;
        }
    }
    let user = |(name, resources): (String, BTreeMap<String, u64>)| {
        let requests = resources.values().sum();
        let (resource, _) = resources.into_iter().max_by_key(|(_, count)| *count).unwrap_or_default();
        User { name, requests, resource }
    };
    let mut users = Vec::from_iter(counts.into_iter().map(user));
    users.sort_by_key(|user| Reverse(user.requests));
    (users, unchecked)
}
