//! Gives each VolumeSnapshot its old content, or says that the data is gone.
//!
//! The snapshot controller finds a content by the snapshot's UID. With a new UID and its old claim as the source, a
//! snapshot would be taken of today's volume. So it always comes back as one of an existing content, or not at all.

use std::collections::BTreeSet;

use anyhow::Result;
use serde_json::{Value, json};

use super::{Action, Item, fields::content_release, json::text, write::Writer};
use crate::archive::{
    Head, Id,
    kinds::{SNAPSHOT_CONTENTS, SNAPSHOTS},
};

#[derive(Debug, PartialEq)]
enum Fate {
    /// The content exists, and must forget the old snapshot's UID.
    Rebind,
    /// This content is to be made. One that the controller has made cannot be given to another snapshot.
    Import(Value),
    Lost(String),
}

fn name_of_import(content: &str) -> String {
    format!("{content}-undeleted")
}

fn fate(snapshot: &Id, live: Option<&Value>, stored: Option<&Value>) -> Fate {
    let Some(content) = live.or(stored).filter(|content| content["spec"]["deletionPolicy"] == "Retain") else {
        return Fate::Lost("was deleted with it".into());
    };
    let (spec, name) = (&content["spec"], text(&content["metadata"]["name"]));
    let [namespace, holder] = ["namespace", "name"].map(|key| text(&spec["volumeSnapshotRef"][key]));
    let imported = spec["source"]["snapshotHandle"].as_str();
    let is_usable = live.is_some_and(|live| !Head::of(live).is_terminating());
    match imported.or(content["status"]["snapshotHandle"].as_str()) {
        _ if (namespace, holder) != (&snapshot.namespace, &snapshot.name) => {
            Fate::Lost(format!("now belongs to {namespace}/{holder}"))
        }
        Some(handle) if !is_usable || imported.is_none() => {
            let name = if imported.is_some() && live.is_none() { name.into() } else { name_of_import(name) };
            let mut import = json!({"apiVersion": content["apiVersion"], "kind": content["kind"], "spec": spec});
            import["metadata"] = json!({"name": name, "annotations": content["metadata"]["annotations"]});
            import["spec"]["source"] = json!({"snapshotHandle": handle});
            json_patch::merge(&mut import, &content_release());
            Fate::Import(import)
        }
        _ if is_usable => Fate::Rebind,
        _ => Fate::Lost("names no data".into()),
    }
}

fn lose(snapshot: &mut Item, why: &str) {
    snapshot.set(Action::Blocked, format!("the data is gone: {why}. A new snapshot would have today's data"));
    snapshot.has_lost_data = true;
}

fn point_to(snapshot: &mut Item, content: &str) {
    snapshot.amend("/spec/source", json!({"volumeSnapshotContentName": content}));
    snapshot.amend("/status", Value::Null);
    (snapshot.outline.has_status, snapshot.outline.is_finished) = (false, false);
}

pub async fn plan(writer: &Writer, items: &mut Vec<Item>, storage: &BTreeSet<Id>) -> Result<()> {
    let mut contents = Vec::new();
    for item in items.iter_mut() {
        match item.action {
            Action::Create if item.id.plural() == "volumegroupsnapshots" => {
                item.set(Action::Skip, "it would be taken again, of today's volumes")
            }
            Action::Create if item.id.folder == SNAPSHOTS => contents.extend(bind(writer, item, storage).await?),
            Action::Differs | Action::Overwrite | Action::Finish if item.id.folder == SNAPSHOTS => {
                recognise(writer, item).await?
            }
            _ => {}
        }
    }
    items.extend(contents);
    Ok(())
}

/// Returns its content, if that needs a change.
async fn bind(writer: &Writer, snapshot: &mut Item, storage: &BTreeSet<Id>) -> Result<Option<Item>> {
    let object = writer.stored(snapshot).await?;
    let Some(name) = object["status"]["boundVolumeSnapshotContentName"].as_str() else {
        if object["spec"]["source"]["volumeSnapshotContentName"].is_null() {
            lose(snapshot, "it had no content");
        }
        return Ok(None);
    };
    let (id, version) = (Id::new(SNAPSHOT_CONTENTS, "", name), snapshot.outline.api_version.clone());
    let live = writer.live.get(&id, &version).await?;
    let stored = if storage.contains(&id) { Some(writer.decoder.stored(&id).await?) } else { None };
    let (mut content, is_needed) = match fate(&snapshot.id, live.as_ref(), stored.as_ref()) {
        Fate::Lost(why) => {
            lose(snapshot, &format!("its content {name} {why}"));
            return Ok(None);
        }
        Fate::Rebind => {
            let mut content = Item::new(id, &live.unwrap_or_default());
            content.set(Action::Rebind, format!("to {}", snapshot.id));
            (content, true)
        }
        Fate::Import(import) => {
            let mut content = Item::new(Id::new(SNAPSHOT_CONTENTS, "", text(&import["metadata"]["name"])), &import);
            content.remark(&format!("it gives the data of {name} to {}", snapshot.id));
            match writer.live.get(&content.id, &version).await? {
                None => {
                    content.outline.whole = Some(import);
                    (content, true)
                }
                Some(made) => {
                    content.set(Action::Rebind, format!("to {}", snapshot.id));
                    (content, made["spec"]["volumeSnapshotRef"]["uid"].is_string())
                }
            }
        }
    };
    point_to(snapshot, &content.id.name);
    content.outline.api_version = version;
    Ok(is_needed.then_some(content))
}

/// One that an earlier run has brought back has another source than the stored one, and is the same all the same.
async fn recognise(writer: &Writer, snapshot: &mut Item) -> Result<()> {
    let live = writer.live.get(&snapshot.id, &snapshot.outline.api_version).await?.unwrap_or_default();
    let then = text(&writer.stored(snapshot).await?["status"]["boundVolumeSnapshotContentName"]).to_owned();
    let now = text(&live["spec"]["source"]["volumeSnapshotContentName"]);
    if !now.is_empty() && (now == then || now == name_of_import(&then)) {
        point_to(snapshot, now);
        writer.compare(snapshot, &live, &writer.stored(snapshot).await?)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snapshot_gets_its_old_data_or_does_not_come_back() {
        let content = |policy: &str, holder: &str, source: &str| {
            let holder = json!({"namespace": "shop", "name": holder, "uid": "old"});
            let spec = json!({"deletionPolicy": policy, "volumeSnapshotRef": holder, "source": {source: "h"}});
            Some(json!({"metadata": {"name": "c"}, "spec": spec, "status": {"snapshotHandle": "h"}}))
        };
        let (taken, imported) =
            (content("Retain", "night", "volumeHandle"), content("Retain", "night", "snapshotHandle"));
        for (live, stored, expected) in [
            (&taken, &taken, "c-undeleted"),
            (&None, &taken, "c-undeleted"),
            (&None, &imported, "c"),
            (&imported, &imported, "rebind"),
            (&None, &content("Delete", "night", "volumeHandle"), "was deleted with it"),
            (&None, &None, "was deleted with it"),
            (&content("Retain", "other", "snapshotHandle"), &imported, "now belongs to shop/other"),
        ] {
            let found = match fate(&Id::new(SNAPSHOTS, "shop", "night"), live.as_ref(), stored.as_ref()) {
                Fate::Rebind => "rebind".into(),
                Fate::Lost(why) => why,
                Fate::Import(import) => {
                    assert_eq!(import["spec"]["source"], json!({"snapshotHandle": "h"}));
                    assert_eq!(import["spec"]["volumeSnapshotRef"], json!({"namespace": "shop", "name": "night"}));
                    text(&import["metadata"]["name"]).into()
                }
            };
            assert_eq!(found, expected, "{live:?}");
        }
    }
}
