//! A backup from before a rotation: it brings its own keys back, unless today's are to be kept.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::decide::WantedKeys;
use crate::{
    backup::{self, Contents, Entry},
    base::{clock, events, retry},
    config::paths,
    driver::{Recovery, Step, Work},
    fleet::{
        Catalog,
        rotation::{NAME, Progress},
    },
    host::{FileSet, Staging},
    kubeadm::static_pod::{API_SERVER, StaticPod},
    pki::{self, Key, Lineage, Phase, Rotation},
};

pub const OTHER_KEYS: &str = "the cluster's keys have been rotated since this backup, which brings its own back. Retired \
     credentials work again, and those issued since do not, so workers must join again. With --keep-keys the data is \
     restored under today's keys";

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
        catalog: &Catalog,
        entry: &Entry,
        contents: &Contents,
        staging: &Staging,
    ) -> Result<Self> {
        let today = Box::pin(of_today(catalog, entry, contents, staging));
        Ok(match wanted {
            WantedKeys::AsAgreed => Self::OfBackup,
            WantedKeys::OfToday => today.await?.map_or(Self::OfBackup, Self::OfToday),
            WantedKeys::OfBackup => match today.await {
                Ok(Some(_)) => Self::Retired,
                Ok(None) => Self::OfBackup,
                // The newest backup may be the damaged one that this restore avoids.
                Err(error) => {
                    events::warn(format!("{OTHER_KEYS} ({error:#})"));
                    Self::OfBackup
                }
            },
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

/// The shared files of the newest backup, made to open this one's data. `None` if the two have the same keys, or are of
/// one rotation that simply goes on.
async fn of_today(catalog: &Catalog, entry: &Entry, contents: &Contents, staging: &Staging) -> Result<Option<FileSet>> {
    let newest = catalog.readable()?.swap_remove(0);
    if newest.rotation == entry.rotation || newest.uid() != entry.uid() {
        return Ok(None);
    }
    let today =
        catalog.repository.fetch_files(&newest, staging.path()).await.context("cannot read today's keys")?.files;
    let [then, now] = [&contents.files, &today].map(Lineage::among);
    let (then, now, older, todays) = (then?, now?, encryption(&contents.files)?, encryption(&today)?.1);
    let id = |lineage: &Lineage| lineage.rotation.as_ref().map(|it| it.id.clone());
    let is_same = pki::fingerprints(&contents.files) == pki::fingerprints(&today)
        && older.1.and_then(pki::encryption_keys) == todays.and_then(pki::encryption_keys);
    if is_same || (id(&then) == id(&now) && now.sides.is_some() && then.sides.is_some()) {
        return Ok(None);
    }
    let mut rotation = Rotation {
        id: format!("restore-{}", entry.short_id()),
        keys: Key::ALL.into(),
        phase: Phase::Finish,
        started: clock::now(),
        cluster_uid: entry.uid().unwrap_or_default().into(),
        old_token_keys: pki::KeySet::of_host(&[Key::ServiceAccount].into(), &contents.files, None).token_keys(),
        new_token_keys: pki::KeySet::of_host(&[Key::ServiceAccount].into(), &today, None).token_keys(),
        keeps_encryption_keys: older.1.is_some(),
    };
    rotation.old_token_keys.retain(|id| !rotation.new_token_keys.contains(id));
    let path = if older.1.is_some() { &*older.0 } else { Path::new(paths::ENCRYPTION_CONFIG) };
    pki::keys_for_older_data((&today, todays), (path, older.1), rotation).map(Some)
}

/// The restored data has the record of an earlier rotation, or none. With this one, `rotate` publishes today's keys.
pub fn record_rotation() -> Step {
    Step::new(
        "record-rotation",
        "record that today's keys are kept",
        Recovery::Keep,
        async |Work { session, .. }| {
            let Some(rotation) = Lineage::among(&pki::read(session.host())?)?.rotation else { return Ok(()) };
            events::note("the data has its old encryption key until `agent rotate encryption` and `finish`");
            let progress = Progress::new(rotation);
            retry("etcd to accept the record", async || session.store().await?.put(NAME, &progress).await).await
        },
    )
}
