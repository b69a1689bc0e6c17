//! The list of a repository's backups, with the snapshots that restic could not read.
//!
//! Up to 0.19 restic leaves such a snapshot out, warns, and exits 0. Later it fails the whole listing.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use super::{
    Entry,
    entry::Snapshot,
    left::{Left, MARKER_TAG},
    restic::{Restic, Work},
};

#[derive(Clone, Debug, Default)]
pub struct Listing {
    /// Every cluster's backups, in no order.
    pub entries: Vec<Entry>,
    /// The IDs of the snapshots that cannot be read. Each may be the newest backup of any cluster.
    pub unreadable: Vec<String>,
    /// The clusters that have left this repository, each with its marker's ID and what it called the repository.
    pub left_by: BTreeMap<String, (String, Left)>,
}

impl Listing {
    /// What to tell the operator when the list is not complete.
    pub fn gap(&self) -> Option<String> {
        let files = Vec::from_iter(self.unreadable.iter().map(|id| format!("snapshots/{id}"))).join(", ");
        (!files.is_empty()).then(|| {
            format!(
                "the list of backups is incomplete: restic cannot read {files} in the repository. Replace each such \
                 file from a copy, or delete it, which loses that backup"
            )
        })
    }
}

fn listing(snapshots: &[Snapshot], unreadable: Vec<String>) -> Listing {
    let pins = Vec::from_iter(snapshots.iter().filter_map(|snapshot| Some((snapshot.pinned()?, &snapshot.id))));
    let with_pins = |entry: Entry| Entry {
        pins: pins.iter().filter(|(pinned, _)| *pinned == entry.id).map(|(_, pin)| pin.to_string()).collect(),
        ..entry
    };
    let marker =
        |it: &Snapshot| Some((it.hostname.clone(), (it.id.clone(), Left::from_tag(&it.tag::<String>(MARKER_TAG)?)?)));
    Listing {
        entries: snapshots.iter().filter_map(Snapshot::entry).map(with_pins).collect(),
        unreadable,
        left_by: snapshots.iter().filter_map(marker).collect(),
    }
}

pub(super) async fn read(restic: &Restic) -> Result<Listing> {
    match snapshots(restic, &[]).await {
        Ok((snapshots, false)) => return Ok(listing(&snapshots, Vec::new())),
        Err(error) if !format!("{error:#}").contains("failed to load snapshot") => return Err(error),
        _ => {}
    }

    // The files' names tell what is missing, whatever words restic has used.
    let names = restic.run(&["list", "snapshots", "--no-lock"], Work::Quick).await?.stdout;
    let mut ids = Vec::from_iter(String::from_utf8_lossy(&names).split_whitespace().map(String::from));
    let mut to_read = ids.clone();
    let read = loop {
        if to_read.is_empty() {
            break Vec::new();
        }
        let error = match snapshots(restic, &to_read).await {
            Ok((read, _)) => break read,
            Err(error) => error,
        };
        let (said, before) = (format!("{error:#}"), to_read.len());
        to_read.retain(|id| !said.contains(id.get(..8).unwrap_or(id)));
        if to_read.len() == before {
            return Err(error);
        }
    };
    ids.retain(|id| read.iter().all(|snapshot| snapshot.id != *id));
    Ok(listing(&read, ids))
}

/// Those with these IDs, or all; and whether restic warned of anything.
async fn snapshots(restic: &Restic, ids: &[String]) -> Result<(Vec<Snapshot>, bool)> {
    let arguments = ["snapshots", "--json", "--no-lock"].into_iter().chain(ids.iter().map(String::as_str));
    let output = restic.run(&Vec::from_iter(arguments), Work::Quick).await?;
    let snapshots: Option<_> =
        serde_json::from_slice(&output.stdout).context("cannot understand restic's list of snapshots")?;
    Ok((snapshots.unwrap_or_default(), output.warned))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pin_of_the_released_build_marks_its_backup_and_is_no_backup_itself() {
        let snapshots: Vec<Snapshot> =
            serde_json::from_str(include_str!("../released/f718c52/snapshots.json")).unwrap();
        let entries = listing(&snapshots, Vec::new()).entries;
        let pins = Vec::from_iter(entries.iter().map(|entry| (entry.short_id(), entry.pins.len())));
        assert_eq!(pins, [("f010883b", 0), ("fe0c2ab7", 0), ("c1da287c", 1)]);
    }
}
