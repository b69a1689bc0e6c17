//! The two ends of a mirror, and the way of one file from the source to it.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    io::{self, Seek, Write},
};

use anyhow::{Context, Result, ensure};
use aws_lc_rs::digest;
use tempfile::SpooledTempFile;
use tokio::sync::Mutex;

use super::ledger::{self, Alarm, Ledger};
use crate::{
    backup::{
        Fault, Repository,
        stream::{
            Stamp, Storage,
            location::{CONFIG, Presence},
            segment::MAX_BYTES,
        },
    },
    base::{clock, refuse, refuse_unless},
    host::Disk,
    pki,
};

/// A larger file waits in a temporary one while it is checked.
const IN_MEMORY: usize = 128 << 10;
/// Left free in a folder, so that a source that sends without end cannot keep the ledger from being saved.
const RESERVE: u64 = 256 << 20;

pub struct Mirror {
    pub target: Repository,
    pub(super) ledger: RefCell<Ledger>,
    /// Held while the ledger is saved.
    saving: Mutex<()>,
    /// The damaged files as they were listed, so that each is read only once.
    rejected: RefCell<BTreeMap<String, Stamp>>,
}

#[derive(Debug, thiserror::Error)]
#[error("another run of `agent backup mirror` has taken this mirror over")]
pub struct TakenOver;

pub(super) struct Link {
    pub source: Storage,
    pub target: Storage,
}

/// A file on its way.
pub(super) struct Received {
    file: SpooledTempFile,
    hash: digest::Context,
    pub start: Vec<u8>,
    pub size: u64,
}

pub(super) enum Arrival {
    Stored,
    /// It was listed, and is gone.
    Vanished,
    Rejected,
}

impl Write for Received {
    fn write(&mut self, piece: &[u8]) -> io::Result<usize> {
        self.size += piece.len() as u64;
        if self.size > MAX_BYTES as u64 {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.start.extend(piece.iter().take(8usize.saturating_sub(self.start.len())));
        self.hash.update(piece);
        self.file.write_all(piece).map(|()| piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl Received {
    pub fn empty() -> Self {
        let (file, hash) = (tempfile::spooled_tempfile(IN_MEMORY), digest::Context::new(&digest::SHA256));
        Self { file, hash, start: Vec::new(), size: 0 }
    }

    pub async fn from(storage: &Storage, path: &str) -> Result<Option<Self>> {
        let mut received = Self::empty();
        Ok(storage.download(path, &mut received).await?.then_some(received))
    }

    pub fn sha256(&self) -> String {
        hex::encode(self.hash.clone().finish())
    }

    pub async fn store(mut self, storage: &Storage, path: &str) -> Result<()> {
        self.file.rewind()?;
        storage.upload(path, self.size, self.file).await.with_context(|| format!("cannot store {path}"))
    }
}

impl Mirror {
    /// Begins one at an empty place, or goes on with the one that is there.
    pub async fn open(source: &Repository, target: Repository) -> Result<Self> {
        let storage =
            Storage::connect(&target, "", Presence::Optional).await.with_context(|| format!("cannot open {target}"))?;
        let ledger = match Ledger::load(&storage).await? {
            Some(ledger) => ledger,
            None => Self::begin(source, &target, &storage).await?,
        };
        Self::take_over(target, &storage, ledger).await
    }

    /// It changes nothing.
    pub async fn read(target: &Repository) -> Result<Ledger> {
        let ledger = match Storage::open(target, "", false).await {
            Err(error) if error.downcast_ref() == Some(&Fault::NoRepository) => None,
            storage => Ledger::load(&storage?).await?,
        };
        let Some(ledger) = ledger else { refuse!("there is no mirror at {target}; check --to and its mounts") };
        Ok(ledger)
    }

    async fn take_over(target: Repository, storage: &Storage, mut ledger: Ledger) -> Result<Self> {
        if ledger.alarm.is_none() {
            (ledger.run, ledger.saved) = (pki::random_hex(8), clock::now());
            storage.write(ledger::PATH, serde_json::to_vec(&ledger)?).await?;
        }
        Ok(Self { target, ledger: ledger.into(), saving: Mutex::default(), rejected: RefCell::default() })
    }

    async fn begin(source: &Repository, target: &Repository, storage: &Storage) -> Result<Ledger> {
        let from = Storage::open(source, "", false).await.with_context(|| format!("cannot open {source}"))?;
        let config = Received::from(&from, CONFIG).await?.ok_or(Fault::NoRepository)?;
        let (own, ledger) = (Received::from(storage, CONFIG).await?, Ledger::new(config.sha256()));
        // A run that was killed has left the config alone.
        refuse_unless!(
            own.as_ref().is_none_or(|own| own.sha256() == ledger.source)
                && storage.list("keys", None).await?.is_empty(),
            "{target} already holds a repository that is not a mirror; pass an empty location to --to"
        );
        if own.is_none() {
            config.store(storage, CONFIG).await?;
        }
        Ok(ledger)
    }

    pub fn ledger(&self) -> Ledger {
        self.ledger.borrow().clone()
    }

    pub(super) async fn open_target(&self) -> Result<Storage> {
        Storage::open(&self.target, "", false).await.with_context(|| format!("cannot open {}", self.target))
    }

    pub(super) async fn link(&self, source: &Repository) -> Result<Link> {
        let source = match Storage::open(source, "", false).await {
            Err(error) if matches!(error.downcast_ref(), Some(Fault::NoRepository | Fault::NoBucket)) => {
                return Err(Alarm::new(clock::now(), "the source repository has disappeared".into()).into());
            }
            opened => opened.with_context(|| format!("cannot open {source}"))?,
        };
        let link = Link { source, target: self.open_target().await? };
        self.require_same_source(&link).await.map(|()| link)
    }

    pub(super) async fn require_same_source(&self, link: &Link) -> Result<()> {
        let problem = match Received::from(&link.source, CONFIG).await? {
            Some(config) if config.sha256() == self.ledger.borrow().source => return Ok(()),
            Some(_) => {
                "the source is another repository than it was, with another master key, and so needs another mirror"
            }
            None => "the source repository has disappeared",
        };
        Err(Alarm::new(clock::now(), problem.into()).into())
    }

    pub(super) async fn save(&self, target: &Storage) -> Result<()> {
        let _turn = self.saving.lock().await;
        let stored = Ledger::load(target).await?.map(|stored| stored.run);
        ensure!(stored.is_none_or(|run| run == self.ledger.borrow().run), TakenOver);
        self.ledger.borrow_mut().saved = clock::now();
        let text = serde_json::to_vec(&*self.ledger.borrow())?;
        target.write(ledger::PATH, text).await
    }

    pub(super) fn is_rejected(&self, path: &str, stamp: &Stamp) -> bool {
        self.rejected.borrow().get(path) == Some(stamp)
    }

    /// Forgets the damaged files under `folder` that the source has no longer.
    pub(super) fn keep_rejected(&self, folder: &str, is_listed: impl Fn(&str) -> bool) {
        let stays = |path: &String| !path.starts_with(folder) || is_listed(path);
        self.rejected.borrow_mut().retain(|path, _| stays(path));
        self.ledger.borrow_mut().damaged.retain(stays);
    }

    /// For a file that the mirror does not have.
    pub(super) async fn copy(
        &self,
        link: &Link,
        (path, stamp): (&str, &Stamp),
        is_sound: impl Fn(&Received) -> bool,
    ) -> Result<Arrival> {
        if self.is_rejected(path, stamp) {
            return Ok(Arrival::Rejected);
        }
        if matches!(stamp, Stamp::File { size, .. } if *size <= MAX_BYTES as u64) {
            let Some(received) = Received::from(&link.source, path).await? else { return Ok(Arrival::Vanished) };
            if is_sound(&received) {
                if let Some(folder) = self.target.folder() {
                    ensure!(Disk::at(folder)?.usable_bytes() > received.size + RESERVE, "the mirror's disk is full");
                }
                received.store(&link.target, path).await?;
                self.ledger.borrow_mut().damaged.remove(path);
                return Ok(Arrival::Stored);
            }
        }
        self.rejected.borrow_mut().insert(path.into(), stamp.clone());
        self.ledger.borrow_mut().damaged.insert(path.into());
        Ok(Arrival::Rejected)
    }
}
