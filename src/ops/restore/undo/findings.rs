//! Compares the restored objects with the last ones that the repository has.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    grants::revoked_rules,
    inventory::{Inventory, Item},
    keep::Carried,
    object::{Detail, Object},
    volumes,
};
use crate::archive::{
    Id,
    undo::{Count, Effect, Finding, Undo},
};

type Verdict = Option<(Effect, String)>;

/// One name at both moments.
struct Change<'a> {
    id: &'a Id,
    restored: Option<&'a Item>,
    now: Option<&'a Item>,
}

pub fn compare(restored: &Inventory, now: &Inventory) -> Undo {
    let ids = BTreeSet::from_iter(restored.0.keys().chain(now.0.keys()));
    // Leases change all the time, and are renewed within seconds.
    let changed = ids.into_iter().filter(|id| id.folder != "leases" && restored.differs(now, id));
    let changes = Vec::from_iter(changed.map(|id| Change { id, restored: restored.get(id), now: now.get(id) }));
    let find = |judge: fn(&Change) -> Verdict| {
        let finding = |it: &Change| judge(it).map(|(effect, detail)| Finding { id: it.id.clone(), effect, detail });
        changes.iter().filter_map(finding).collect()
    };
    Undo {
        volumes: volumes::findings(restored, now),
        jobs: find(work),
        pods: find(pod),
        access: find(access),
        secrets: find(secret),
        counts: counts(&changes),
        unchecked: unreadable(&changes),
        ..Undo::default()
    }
}

fn detail(item: Option<&Item>) -> Option<&Detail> {
    item?.object.as_ref().map(|object: &Object| &object.detail)
}

impl Change<'_> {
    fn is_same_life(&self) -> bool {
        self.restored.zip(self.now).is_some_and(|(restored, now)| restored.is_same_life(now))
    }

    fn is_readable(&self) -> bool {
        [self.restored, self.now].into_iter().flatten().all(|item| item.object.is_some())
    }

    fn has_owner(&self) -> bool {
        self.restored.and_then(|it| it.object.as_ref()).is_some_and(|it| !it.owners.is_empty())
    }
}

fn work(change: &Change) -> Verdict {
    use Detail::{CronJob, Custom, Job, Pod};
    let again = |text: &str| Some((Effect::RunsAgain, text.to_owned()));
    match (detail(change.restored), detail(change.now), change.is_same_life()) {
        (Some(Job { is_finished: false, .. }), Some(Job { is_finished: true, .. }), true) => {
            again("it finished later, and will run again")
        }
        (Some(Job { succeeded: then, is_finished: false }), Some(Job { succeeded: now, .. }), true) if now > then => {
            again(&format!("{} of its pods finished later, and will run again", now - then))
        }
        (Some(Job { is_finished: false, .. }), _, false) => {
            again("it had not finished, and was deleted later; it will run again")
        }
        (_, Some(Job { is_finished: true, .. }), false) => Some((
            Effect::Forgotten,
            "it was created and finished later; it will run again if whatever made it makes it again".into(),
        )),
        (Some(CronJob { last_run: then }), Some(CronJob { last_run: Some(now) }), true)
            if then.as_ref() != Some(now) =>
        {
            again(&format!("it forgets its run of {now}, and will start the latest one that it seems to have missed"))
        }
        (Some(Pod { is_finished: false, .. }), Some(Pod { is_finished: true, .. }), true) if !change.has_owner() => {
            again("it finished later, and may run again")
        }
        (Some(Custom { is_finished: false }), Some(Custom { is_finished: true }), true) => {
            again("it finished later, so its operator may do the work again")
        }
        _ => None,
    }
}

/// A static pod runs whatever the API server has.
fn pod(change: &Change) -> Verdict {
    match detail(change.now)? {
        Detail::Pod { is_finished: false, node: Some(node), is_mirror: false } if !change.is_same_life() => {
            Some((Effect::Ends, format!("it was created later, and runs on {node}")))
        }
        _ => None,
    }
}

fn access(change: &Change) -> Verdict {
    let returns = match (detail(change.restored)?, detail(change.now)) {
        (Detail::Binding(then), Some(Detail::Binding(now))) => then.revoked(Some(now)),
        (Detail::Binding(then), _) => then.revoked(None),
        (Detail::Role(then), Some(Detail::Role(now))) => revoked_rules(then, now),
        (Detail::Role(then), _) => revoked_rules(then, &[]),
        // Each namespace has an account `default`, which goes when the namespace does.
        _ if change.id.name == "default" && change.now.is_none() => None,
        _ if change.id.folder == "serviceaccounts" && !change.is_same_life() => {
            Some("it was deleted later; its old tokens work again".into())
        }
        _ => None,
    };
    returns.map(|text| (Effect::Returns, text))
}

fn secret(change: &Change) -> Verdict {
    change.restored.filter(|_| change.id.folder == "secrets")?;
    let text = match (detail(change.restored), detail(change.now)) {
        _ if change.now.is_none() => "it was deleted later",
        (Some(Detail::Secret { data: then }), Some(Detail::Secret { data: now })) if then == now => return None,
        (Some(_), Some(_)) => "its data was changed later",
        _ => "it was written later; it cannot be decrypted here, so its data may be the same",
    };
    Some((Effect::Returns, text.into()))
}

fn resource(id: &Id) -> String {
    id.definition().map_or(id.plural().into(), |definition| definition.name)
}

fn counts(changes: &[Change]) -> Vec<Count> {
    let mut counts = BTreeMap::<_, Count>::new();
    for change in changes {
        let count = counts.entry(resource(change.id)).or_default();
        match (change.restored, change.now) {
            (None, _) => count.removed += 1,
            (_, None) => count.returned += 1,
            _ => count.reverted += 1,
        }
    }
    counts.into_iter().map(|(resource, count)| Count { resource, ..count }).collect()
}

/// Secrets are named in their own list even then.
fn unreadable(changes: &[Change]) -> Vec<String> {
    let unread = changes.iter().filter(|it| !it.is_readable() && it.id.folder != "secrets");
    let kinds = BTreeSet::from_iter(unread.map(|it| resource(it.id)));
    kinds
        .into_iter()
        .map(|kind| format!("what has changed in {kind}, as they cannot be decrypted or read here"))
        .collect()
}

pub fn kept(carried: &Carried, now: &Inventory) -> Vec<Finding> {
    let finding = |(id, cause): (&Id, &Option<Id>)| {
        let (effect, text) = match now.get(id) {
            Some(_) => (Effect::Kept, "keeps its last state"),
            None => (Effect::StaysDeleted, "stays deleted"),
        };
        let cause = cause.as_ref().map(|it| format!(", with {}", it.arguments())).unwrap_or_default();
        Finding { id: id.clone(), effect, detail: format!("{text}{cause}") }
    };
    carried.iter().map(finding).collect()
}
