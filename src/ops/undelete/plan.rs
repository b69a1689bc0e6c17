//! Compares the stored objects with the cluster, and decides what becomes of each.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};

use super::{
    Action, Item,
    existing::going,
    rules, snapshots, status, taken, volumes,
    write::{PARALLEL, Writer},
};
use crate::{
    archive::{Head, Id, kinds::CRDS},
    backup::stream::Moment,
    base::wait_for,
};

/// A namespace with pods takes their grace period, and a little more.
const TERMINATION: Duration = Duration::from_secs(45);

pub struct Subject<'a> {
    pub target: &'a Id,
    /// The stored volumes and snapshot contents.
    pub storage: BTreeSet<Id>,
    pub moment: Moment,
}

pub async fn make(writer: &Writer, mut items: Vec<Item>, subject: &Subject<'_>, may_wait: bool) -> Result<Vec<Item>> {
    let Subject { target, storage, moment } = subject;
    if may_wait {
        await_deletion(writer, &items, target).await;
    }
    choose_versions(writer, &mut items).await?;
    compare(writer, &mut items, target).await?;
    // What merely contains the named object is made if it is missing, and else is not the subject.
    items.retain(|item| {
        !item.id.contains(target) || matches!(item.action, Action::Create | Action::Finish | Action::Blocked)
    });
    block_resources_of_blocked_crd(&mut items);
    block_tokens_without_account(writer, &mut items).await?;
    rules::leave_replica_sets_of_existing(&mut items);
    volumes::plan(writer, &mut items, storage).await?;
    snapshots::plan(writer, &mut items, storage).await?;
    adopt_orphans(&mut items);
    taken::plan(writer, &mut items, moment.time).await?;
    volumes::lose_data_of_blocked(&mut items);
    status::plan(writer, &mut items, target).await?;
    rules::put_in_order(&mut items);
    Ok(items)
}

/// One that the cluster serves, for each object.
async fn choose_versions(writer: &Writer, items: &mut [Item]) -> Result<()> {
    let defined = Vec::from_iter(items.iter().filter(|item| item.id.folder == CRDS).map(|it| it.id.clone()));
    let mut versions = HashMap::new();
    for item in items.iter_mut().filter(|item| item.action == Action::Create) {
        let key = (item.id.folder.clone(), item.outline.api_version.clone());
        if !versions.contains_key(&key) {
            versions.insert(key.clone(), writer.live.served_version(&item.id, &key.1).await?);
        }
        match &versions[&key] {
            Ok(version) => item.outline.api_version = version.clone(),
            Err(_) if defined.iter().any(|crd| crd.contains(&item.id)) => {}
            Err(reason) => item.set(Action::Blocked, reason),
        }
    }
    Ok(())
}

async fn compare(writer: &Writer, items: &mut [Item], target: &Id) -> Result<()> {
    let mut homes = HashMap::new();
    for home in BTreeSet::from_iter(items.iter().filter_map(|item| item.id.home())) {
        homes.insert(home.clone(), writer.live.get(&home, "v1").await?);
    }
    let will_make = |home: &Id| home == target || home.contains(target);
    let compare = async |item: &mut Item| {
        match item.id.home().map(|home| (&homes[&home], home)) {
            Some((None, home)) if will_make(&home) => {}
            Some((None, home)) => {
                item.set(Action::Blocked, format!("its namespace is gone; run `agent undelete {home}`"))
            }
            Some((Some(live), home)) if Head::of(live).is_terminating() => {
                item.set(Action::Blocked, going(&home, live))
            }
            _ => match writer.live.get(&item.id, &item.outline.api_version).await {
                Ok(Some(live)) => writer.compare(item, &live, &writer.stored(item).await?)?,
                Ok(None) => {}
                Err(error) => item.set(Action::Blocked, writer.complaint(error).await?),
            },
        }
        anyhow::Ok(())
    };
    let open = items.iter_mut().filter(|item| item.action == Action::Create);
    stream::iter(open).map(compare).buffer_unordered(PARALLEL).try_collect().await
}

fn block_resources_of_blocked_crd(items: &mut [Item]) {
    if let Some(crd) = items.iter().find(|it| it.action == Action::Blocked && it.id.folder == CRDS).cloned() {
        let resources = items.iter_mut().filter(|item| crd.id.contains(&item.id) && item.action.writes());
        resources.for_each(|item| item.set(Action::Blocked, &crd.reason));
    }
}

async fn block_tokens_without_account(writer: &Writer, items: &mut [Item]) -> Result<()> {
    let coming = BTreeSet::from_iter(items.iter().filter(|item| item.action.writes()).map(|item| item.id.clone()));
    for token in items.iter_mut().filter(|item| item.action == Action::Create) {
        let Some(account) = token.outline.account.clone().filter(|account| !coming.contains(account)) else { continue };
        if writer.live.get(&account, "v1").await?.is_none() {
            let remedy = format!("run `agent undelete {}`", account.arguments());
            token.set(Action::Blocked, format!("Kubernetes would delete it, since its account is gone; {remedy}"));
        }
    }
    Ok(())
}

fn adopt_orphans(items: &mut [Item]) {
    for index in 0..items.len() {
        if matches!(items[index].action, Action::Same | Action::Differs) && rules::is_orphan(&items[index], items) {
            items[index].set(Action::Finish, "the garbage collector would delete it, so it gets its new owner");
        }
    }
}

/// The operator may be faster than the deletion. What is still there afterwards is reported by the plan.
async fn await_deletion(writer: &Writer, items: &[Item], target: &Id) {
    let named = items.iter().filter(|item| item.id == *target || item.id.contains(target));
    let is_over = async || {
        for item in named.clone() {
            let live = writer.live.get(&item.id, &item.outline.api_version).await.ok().flatten();
            let live = live.filter(|live| Head::of(live).is_terminating());
            ensure!(live.is_none(), "{}", going(&item.id, &live.unwrap_or_default()));
        }
        Ok(())
    };
    _ = wait_for("the deletion to end", TERMINATION, is_over).await;
}
