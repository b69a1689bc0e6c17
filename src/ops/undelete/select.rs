//! Decodes the stored objects, and keeps those that belong to what was named.

use std::collections::BTreeSet;

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};

use super::{Action, Item, Request, finished, rules};
use crate::{
    archive::{
        Archive, Decoder, Deletion, Id, Node, Release,
        kinds::{SNAPSHOT_CONTENTS, VOLUMES},
        with_dependents,
    },
    base::{refuse, refuse_unless},
};

pub struct Selection {
    pub decoder: Decoder,
    pub items: Vec<Item>,
    /// The stored volumes and snapshot contents, which come back only where an item needs them.
    pub storage: BTreeSet<Id>,
}

pub async fn decode(archive: &Archive, deletion: &Deletion, target: &Id, request: &Request) -> Result<Selection> {
    // Work may have gone on to its end. Without --at, a later status of a custom resource only tells of the deletion.
    let may_finish = |id: &&Id| finished::can_finish(id) && (request.at.is_some() || id.definition().is_none());
    let may_finish = deletion.ids.iter().filter(may_finish);
    let (later, changed) = archive.last_versions(&deletion.state, may_finish.cloned().collect()).await?;
    let batches = [(&deletion.state, deletion.ids.clone()), (&later, changed.clone())];
    let [Some(decoder), of_later] = Box::pin(archive.decoders(batches, Release::Running)).await? else {
        refuse!("{} is not stored", target.arguments())
    };
    let is_storage = |id: &Id| matches!(&*id.folder, VOLUMES | SNAPSHOT_CONTENTS) && !is_inside(target, id);
    let (storage, ids): (BTreeSet<_>, _) = deletion.ids.iter().cloned().partition(is_storage);
    let mut items = items(&decoder, ids, target, request.selector.as_deref()).await?;
    if let Some(of_later) = of_later {
        for item in items.iter_mut().filter(|item| item.action == Action::Create && changed.contains(&item.id)) {
            rules::learn_outcome(item, &of_later.stored(&item.id).await?);
        }
    }
    rules::skip_dependents(&mut items);
    if let Some(named) = items.iter().find(|item| item.id == *target && item.action == Action::Skip) {
        refuse!("{} does not come back: {}. `agent history show {0}` prints it", target.arguments(), named.reason);
    }
    Ok(Selection { decoder, items, storage })
}

fn is_inside(target: &Id, id: &Id) -> bool {
    id == target || target.contains(id)
}

async fn items(decoder: &Decoder, ids: BTreeSet<Id>, target: &Id, selector: Option<&str>) -> Result<Vec<Item>> {
    let read = async |id: Id| read(decoder, id, target, selector).await;
    let (nodes, items): (Vec<_>, Vec<_>) = stream::iter(ids).map(read).buffered(8).try_collect().await?;
    let taken = with_dependents(nodes.iter());
    refuse_unless!(taken.contains(&true), "nothing in {target} had the labels `{}` then", selector.unwrap_or_default());
    let has_contents = items.iter().any(|item: &Item| target.contains(&item.id));
    let is_needed = |item: &Item| item.id.contains(target) || (item.id == *target && has_contents);
    let mut items =
        Vec::from_iter(items.into_iter().zip(taken).filter(|(it, taken)| *taken || is_needed(it)).map(|it| it.0));
    rules::leave_replica_sets(&mut items);
    Ok(items)
}

async fn read(decoder: &Decoder, id: Id, target: &Id, selector: Option<&str>) -> Result<(Node, Item)> {
    let object = match decoder.stored(&id).await {
        Ok(object) => object,
        Err(error) => {
            let mut item = Item::new(id, &Default::default());
            item.set(Action::Blocked, format!("{error:#}"));
            return Ok((Node { is_root: true, ..Node::default() }, item));
        }
    };
    let is_root = match selector {
        Some(selector) if is_inside(target, &id) => decoder.matches(&id, selector).await?,
        _ => is_inside(target, &id),
    };
    let mut item = Item::new(id, &object);
    if let Some(reason) = rules::why_skipped(&item.id, &object, item.id == *target) {
        item.set(Action::Skip, reason);
    }
    let account = object["metadata"]["annotations"]["kubernetes.io/service-account.uid"].as_str();
    let owners = item.outline.owners.iter().cloned().chain(account.map(String::from)).collect();
    Ok((Node { is_root, uid: item.outline.uid.clone(), owners }, item))
}
