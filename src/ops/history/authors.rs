//! Who made each change. An audit log has no revisions, so its requests are matched by object, verb and time.

use std::collections::{BTreeSet, HashMap};

use futures::future::join_all;
use jiff::SignedDuration;

use super::{Change, Verb};
use crate::{
    archive::{Id, Scope, kinds::NAMESPACES},
    base::task,
    etcd::pace::BATCH,
    fleet::{Session, peers},
    node::audit::{self, Query, Write},
};

/// How far the time of a revision may be from that of its request.
const SLACK: SignedDuration = SignedDuration::from_secs(1);
/// How long before an object is gone its deletion may have been asked for.
const TERMINATION: SignedDuration = SignedDuration::from_mins(10);
const NAMESPACE_CONTROLLER: &str = "system:serviceaccount:kube-system:namespace-controller";

/// `changes` are oldest first. Returns whose logs could not be read.
pub async fn fill_in(session: &Session, scope: &Scope, changes: &mut [Change]) -> Vec<String> {
    let Some((first, last)) = changes.first().zip(changes.last()).filter(|_| session.has_credentials()) else {
        return Vec::new();
    };
    let resources = BTreeSet::from_iter(changes.iter().map(|it| it.id.plural()).chain([NAMESPACES]));
    let namespaces = BTreeSet::from_iter(changes.iter().map(|it| it.id.home().unwrap_or(it.id.clone()).name));
    let query = Query {
        from: first.time - SLACK,
        to: last.time + SLACK * 60,
        deletions_from: first.time - TERMINATION,
        resources: resources.into_iter().map(String::from).collect(),
        names: namespaces.into_iter().filter(|_| scope.name.is_some() || scope.namespace.is_some()).collect(),
    };
    let (host, own_query) = (session.host().clone(), query.clone());
    let own = task::blocking(move || audit::writes(&host, &own_query));
    let cluster = session.cluster().await.ok();
    let members = cluster.iter().flat_map(|cluster| {
        cluster.members.iter().filter(|it| session.own_member(cluster).is_none_or(|own| own.id != it.id))
    });
    let (hosts, path) = (Vec::from_iter(members.filter_map(|it| it.hosts().into_iter().next())), peers::writes(&query));
    let answers = join_all(hosts.iter().map(|host| session.ask_peer::<peers::Writes>(host, &path))).await;
    let answers = answers.into_iter().map(|answer| answer.map(|it| it.writes));
    let own = own.await.unwrap_or_else(|error| Err(error.into()));
    let (mut writes, mut unchecked) = (Vec::new(), Vec::new());
    for (host, answer) in hosts.iter().chain([&session.settings.node.name]).zip(answers.chain([own])) {
        match answer {
            Ok(found) => writes.extend(found),
            Err(error) => unchecked.push(format!("the audit log of {host}: {error:#}")),
        }
    }
    attribute(changes, writes);
    unchecked
}

fn attribute(changes: &mut [Change], mut writes: Vec<Write>) {
    writes.sort_by_key(|write| write.ended);
    let mut requests = Requests::default();
    for write in &writes {
        let object = &write.object;
        requests
            .0
            .entry([&object.resource, &object.namespace, &object.name].map(String::clone))
            .or_default()
            .push(write);
    }
    for change in changes {
        let write = match change.change {
            Verb::Created => requests.take_nearest(change, audit::Verb::Create),
            Verb::Changed => requests.take_nearest(change, audit::Verb::Update),
            Verb::Deleting | Verb::Deleted => requests.deletion(&change.id, change),
        };
        change.user = write.map(|write| match change.id.home().and_then(|home| requests.deletion(&home, change)) {
            Some(cause) if write.user == NAMESPACE_CONTROLLER => format!("{} (deleted the namespace)", cause.user),
            _ => write.user.clone(),
        });
    }
}

/// By resource, namespace and name, oldest first.
#[derive(Default)]
struct Requests<'a>(HashMap<[String; 3], Vec<&'a Write>>);

fn key(id: &Id, name: &str) -> [String; 3] {
    [id.plural(), &id.namespace, name].map(String::from)
}

fn is_of_group(write: &Write, id: &Id) -> bool {
    id.definition().is_none() || id.group() == Some(&write.object.api_group)
}

impl<'a> Requests<'a> {
    /// A request makes one change, so it is used once.
    fn take_nearest(&mut self, change: &Change, verb: audit::Verb) -> Option<&'a Write> {
        let fits = |it: &Write| {
            it.verb == verb
                && is_of_group(it, &change.id)
                && (it.began - SLACK..=it.ended + SLACK).contains(&change.time)
        };
        [&*change.id.name, ""].into_iter().find_map(|name| {
            let writes = self.0.get_mut(&key(&change.id, name))?;
            let candidates = writes.iter().enumerate().filter(|(_, write)| fits(write));
            // The revisions of a batch share one time, so among its requests the oldest comes first.
            let batch = change.time - BATCH..=change.time;
            let distance = |it: &Write| it.ended.duration_since(it.ended.clamp(*batch.start(), *batch.end())).abs();
            let (index, _) = candidates.min_by_key(|(_, write)| distance(write))?;
            Some(writes.remove(index))
        })
    }

    /// The request that began it. A kubelet or a controller may have repeated it.
    fn deletion(&self, id: &Id, change: &Change) -> Option<&'a Write> {
        let recent = |name: &str| {
            let all = self.0.get(&key(id, name)).into_iter().flatten().copied().filter(|it| is_of_group(it, id));
            all.filter(|it| {
                it.verb == audit::Verb::Delete && (it.began - SLACK..=it.ended + TERMINATION).contains(&change.time)
            })
        };
        let is_pod = id.folder == "pods";
        let named = recent(&id.name).filter(|it| !is_pod || !it.user.starts_with("system:node:"));
        // Another object of that name may have been deleted before, and may be after.
        let distance = |it: &&Write| it.began.duration_since(change.time).abs();
        named.chain(recent("")).min_by_key(distance).or(recent(&id.name).min_by_key(distance))
    }
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;

    #[test]
    fn each_change_goes_to_the_request_that_made_it() {
        use audit::Verb::*;
        let at = |milliseconds| Timestamp::from_millisecond(milliseconds).unwrap();
        let writes = [
            (1000, "ci", Create, "pods", "shop", ""),
            (2000, "first", Update, "pods", "shop", "web"),
            (2100, "second", Update, "pods", "shop", "web"),
            (5000, "user", Update, "pods", "shop", "web"),
            (5015, "controller", Update, "pods", "shop", "web"),
            (9000, "admin", Delete, "pods", "shop", "web"),
            (39_000, "system:node:w6", Delete, "pods", "shop", "web"),
            (50_000, "intern", Delete, "namespaces", "", "shop"),
            (55_000, NAMESPACE_CONTROLLER, Delete, "secrets", "shop", ""),
        ];
        let writes = writes.map(|(time, user, verb, resource, namespace, name)| {
            let mut object = audit::Object::default();
            (object.resource, object.namespace, object.name) = (resource.into(), namespace.into(), name.into());
            Write { began: at(time - 5), ended: at(time), user: user.into(), verb, object }
        });
        let expected = [
            (1001, Verb::Created, "pods", Some("ci")),
            (2003, Verb::Changed, "pods", Some("first")),
            (2102, Verb::Changed, "pods", Some("second")),
            (2200, Verb::Changed, "pods", None),
            (5020, Verb::Changed, "pods", Some("user")),
            (5020, Verb::Changed, "pods", Some("controller")),
            (9001, Verb::Deleting, "pods", Some("admin")),
            (39_001, Verb::Deleted, "pods", Some("admin")),
            (55_001, Verb::Deleted, "secrets", Some("intern (deleted the namespace)")),
            (55_002, Verb::Deleted, "configmaps", None),
        ];
        let mut changes = expected.map(|(time, change, folder, _)| Change {
            time: at(time),
            revision: time,
            change,
            id: Id::new(folder, "shop", "web"),
            user: None,
        });
        attribute(&mut changes, writes.into());
        assert_eq!(changes.each_ref().map(|change| change.user.as_deref()), expected.map(|row| row.3));
    }
}
