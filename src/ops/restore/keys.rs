//! A backup from before a rotation: its data gets today's keys, unless its own are asked for.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};

use super::decide::WantedKeys;
use crate::{
    backup::{self, Contents, Entry, catalog},
    base::{Refusal, clock, events, retry},
    config::paths,
    driver::{Recovery, Step, Work},
    fleet::{
        Catalog,
        rotation::{NAME, Progress},
    },
    host::{FileSet, Host, Staging},
    kubeadm::static_pod::{API_SERVER, StaticPod},
    pki::{self, Key, KeySet, Lineage, Phase, Rotation},
};

pub const OTHER_KEYS: &str = "the cluster's keys have been rotated since this backup, and --old-keys brings its own back. \
     Retired credentials work again, and those issued since do not, so workers must join again";

/// The keys that the restored cluster gets.
pub enum Keys {
    OfBackup,
    /// The backup's, although the cluster has rotated them since.
    Retired,
    OfToday(FileSet),
}

impl Keys {
    pub async fn find(
        wanted: WantedKeys,
        host: &Host,
        catalog: &Catalog,
        entry: &Entry,
        contents: &Contents,
        staging: &Staging,
    ) -> Result<Self> {
        let today = Box::pin(async {
            let Some(today) = later_files(host, catalog, entry, staging).await? else { return Ok(None) };
            for_older_data(&today, entry, contents)
        });
        Ok(match wanted {
            WantedKeys::AsAgreed => Self::OfBackup,
            WantedKeys::OfToday => today.await?.map_or(Self::OfBackup, Self::OfToday),
            WantedKeys::OfBackup if matches!(today.await, Ok(None)) => Self::OfBackup,
            WantedKeys::OfBackup => Self::Retired,
        })
    }

    pub fn of_today(&self) -> Option<&FileSet> {
        if let Self::OfToday(files) = self { Some(files) } else { None }
    }
}

fn encryption(files: &FileSet) -> Result<(PathBuf, Option<&[u8]>)> {
    let path = backup::encryption_config_path(files)?;
    let is_off = StaticPod::among(files, API_SERVER).is_ok_and(|pod| pod.flag("encryption-provider-config").is_none());
    let text = files.get(&path).filter(|_| !is_off).map(|file| file.content.as_slice());
    Ok((path, text))
}

/// Newest first. A timeline that is named may have been replaced long ago, and then its keys are not today's.
fn backups_of_today<'c>(catalog: &'c Catalog, entry: &Entry) -> Vec<&'c Entry> {
    let follows_current = catalog.followed_extent().is_some_and(|it| it.is_current);
    let counts = |it: &&Entry| match follows_current {
        true => !it.superseded,
        false => it.timeline.as_ref().and_then(|id| catalog.timelines.get(id)).is_some_and(|it| it.is_current),
    };
    catalog::ranked(catalog.entries.iter().filter(|it| it.uid() == entry.uid()).filter(counts))
}

/// This host's keys, if they are of a rotation that the repository has not seen: it may be a copy, or one that was left.
fn unseen_files(host: &Host, catalog: &Catalog, newest: &Entry) -> Result<Option<FileSet>> {
    let Ok(mut files) = pki::read(host) else { return Ok(None) };
    let Some(own) = Lineage::among(&files).ok().and_then(|it| it.rotation) else { return Ok(None) };
    let is_seen = catalog.entries.iter().filter_map(|it| it.rotation.as_ref()).any(|it| it.starts_with(&own.id));
    if is_seen || Some(&*own.cluster_uid) != newest.uid() || own.started < newest.time {
        return Ok(None);
    }
    files.extend(host.read_tree(paths::manifest(API_SERVER))?);
    files.extend(host.read_tree(backup::encryption_config_path(&files)?)?);
    Ok(Some(files))
}

/// Today's files, or `None` if no rotation has moved on since that backup.
async fn later_files(host: &Host, catalog: &Catalog, entry: &Entry, staging: &Staging) -> Result<Option<FileSet>> {
    let backups = backups_of_today(catalog, entry);
    let Some(newest) = backups.first() else { return Ok(None) };
    if let Some(own) = unseen_files(host, catalog, newest)? {
        return Ok(Some(own));
    }
    if newest.rotation == entry.rotation {
        return Ok(None);
    }
    let mut failure = anyhow!("no backup has them");
    // The newest may be the damaged one that this restore avoids.
    for backup in backups.iter().filter(|it| it.rotation == newest.rotation).take(5) {
        match catalog.repository.fetch_files(backup, staging.path()).await {
            Ok(contents) => return Ok(Some(contents.files)),
            Err(error) => failure = error,
        }
    }
    let problem = format!("the keys have been rotated since this backup, and today's cannot be read ({failure:#})");
    Err(Refusal::new(format!("{problem}; pass --old-keys to bring the retired ones back")).into())
}

/// Today's shared files, made to open the backup's data. `None` if the two have the same keys, or are of one rotation
/// that simply goes on.
fn for_older_data(today: &FileSet, entry: &Entry, contents: &Contents) -> Result<Option<FileSet>> {
    let (then, now) = (Lineage::among(&contents.files)?, Lineage::among(today)?);
    let (older, todays) = (encryption(&contents.files)?, encryption(today)?.1);
    let sides = |key: Key| {
        [KeySet::of_host(&[key].into(), &contents.files, older.1), KeySet::of_host(&[key].into(), today, todays)]
    };
    let differs = |key: &Key| matches!(sides(*key), [old, new] if old.digest() != new.digest());
    let under_way = |it: &Lineage| {
        it.rotation.as_ref().filter(|own| it.sides.is_some() && !own.phase.is_last()).map(|own| own.id.clone())
    };
    let [old_token_keys, new_token_keys] = sides(Key::ServiceAccount).map(|side| side.token_keys());
    let rotation = Rotation {
        id: format!("{}{}", Rotation::OF_RESTORE, pki::random_hex(4)),
        keys: Key::ALL.into_iter().filter(differs).collect(),
        phase: Phase::Finish,
        started: clock::now(),
        cluster_uid: entry.uid().unwrap_or_default().into(),
        old_token_keys: old_token_keys.into_iter().filter(|id| !new_token_keys.contains(id)).collect(),
        new_token_keys,
        keeps_encryption_keys: older.1.is_some(),
    };
    if rotation.keys.is_empty() || under_way(&then).is_some_and(|id| Some(id) == under_way(&now)) {
        return Ok(None);
    }
    let path = if older.1.is_some() { &*older.0 } else { Path::new(paths::ENCRYPTION_CONFIG) };
    pki::keys_for_older_data((today, todays), (path, older.1), rotation).map(Some)
}

/// The restored data has the record of an earlier rotation, or none. With this one, `rotate` publishes today's keys.
pub fn record_rotation() -> Step {
    Step::new(
        "record-rotation",
        "record that today's keys are kept",
        Recovery::Keep,
        async |Work { session, .. }| {
            let Some(rotation) = Lineage::among(&pki::read(session.host())?)?.rotation else { return Ok(()) };
            if rotation.has(Key::Encryption) {
                events::note("the data stays encrypted as it was until `agent rotate encryption` and `finish`");
            }
            let progress = Progress::new(rotation);
            retry("etcd to accept the record", async || session.store().await?.put(NAME, &progress).await).await
        },
    )
}
