//! Writes one stream: receives etcd's revisions, stores them as segments, and merges the small ones.
//!
//! Only committed revisions arrive, and a segment never changes. So two writers at once store some revisions twice, and
//! do no harm.

mod spool;

use std::{
    cell::{Cell, RefCell},
    convert::Infallible,
    path::Path,
    rc::Rc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, channel::mpsc};
use jiff::Timestamp;
use tokio::{
    sync::{Mutex, Notify},
    time::{Instant, sleep, timeout, timeout_at},
};

pub use self::spool::ETCD_ROOM;
use self::spool::{Spool, Waiting};
use super::{
    Damage, Reader, Storage,
    buffer::{Batch, Buffer, Cadence, SEGMENT_BYTES},
    segment::{self, Chain, Name},
};
use crate::{
    base::{clock, first_line},
    etcd::{
        Etcd, backlog, records,
        streams::{Stream, timeline},
        watch::{Broken, FarBehind, Revision},
    },
    host::{Disk, Host, Staging},
};

const RETRY: Duration = Duration::from_millis(250);
/// etcd holds the events of a watcher that does not read, so a full spool ends the watch after this long.
const BACKPRESSURE: Duration = Duration::from_secs(1);
/// A longer backlog is read from a snapshot, since a watch that catches up on it would slow etcd.
const LONG_BACKLOG: i64 = 20_000;

/// How a writer reaches both ends. It asks again after each failure, since members and credentials change.
pub trait Access {
    /// With their client URLs, the best first.
    fn members(&self) -> (Etcd, Vec<String>);
    /// The cluster's revision, roughly.
    fn revision(&self) -> i64;
    /// On whose disk segments may wait.
    fn host(&self) -> Host;
    async fn storage(&self, is_batched: bool) -> Result<Storage>;
    /// Before each write.
    fn check_room(&self) -> Result<()>;
}

/// The last revision that was received.
#[derive(Clone, Copy)]
struct Head {
    number: i64,
    /// The chain before it and after it. `None` before the stream's first revision.
    chain: Option<(Chain, Chain)>,
}

impl Head {
    /// The last revision comes once more, to prove that etcd's history is still the stored one.
    fn next_wanted(&self) -> i64 {
        self.number + i64::from(self.chain.is_none())
    }
}

pub struct Writer<A> {
    pub access: A,
    pub stream: Stream,
    pub cadence: Cadence,
    cluster: u64,
    storage: Mutex<Option<Rc<Storage>>>,
    buffer: RefCell<Buffer>,
    /// What the buffer had no room for. It is older than all that the buffer holds.
    spool: RefCell<Spool>,
    more_is_due: Notify,
    has_room: Notify,
    /// Whether revisions arrive as they are written, and since when they last did not.
    is_live: Cell<bool>,
    not_live_since: Cell<Timestamp>,
    /// Since when the repository fails, and how.
    pub trouble: RefCell<Option<(Timestamp, String)>>,
    pub stored_revision: Cell<Option<i64>>,
    /// Before compression.
    pub stored_bytes: Cell<u64>,
    /// How the last merge failed to delete its parts.
    pub delete_trouble: RefCell<Option<String>>,
    pub long_backlog: i64,
}

impl<A: Access> Writer<A> {
    /// `behind_since` is how far an earlier writer is known to have come.
    pub fn new(access: A, stream: Stream, cluster: u64, behind_since: Timestamp) -> Self {
        Self {
            access,
            cadence: Cadence::of(stream.is_batched),
            stream,
            cluster,
            storage: Mutex::default(),
            buffer: RefCell::default(),
            spool: RefCell::default(),
            more_is_due: Notify::new(),
            has_room: Notify::new(),
            is_live: false.into(),
            not_live_since: behind_since.into(),
            trouble: RefCell::default(),
            stored_revision: Cell::default(),
            stored_bytes: Cell::default(),
            delete_trouble: RefCell::default(),
            long_backlog: LONG_BACKLOG,
        }
    }

    /// Writes since then may be missing from the repository.
    pub fn behind_since(&self) -> Option<Timestamp> {
        let failing = self.trouble.borrow().as_ref().map(|(since, _)| *since);
        [self.spool.borrow().behind_since(), self.buffer_behind_since(), failing].into_iter().flatten().min()
    }

    /// The same for the revisions that are in the buffer or have not arrived.
    fn buffer_behind_since(&self) -> Option<Timestamp> {
        let buffer = self.buffer.borrow();
        let unwatched = (!self.is_live.get() || buffer.has_late()).then(|| self.not_live_since.get());
        let waiting = buffer.oldest_urgent().and_then(|time| Timestamp::from_millisecond(time).ok());
        unwatched.into_iter().chain(waiting).min()
    }

    /// Ends only when this stream cannot be continued. Call [`Self::finish`] then, and after dropping it.
    pub async fn run(&self) -> anyhow::Error {
        let head = loop {
            match self.with_storage(async |storage| self.resume(storage).await).await {
                Ok(head) => break head,
                Err(error) if error.is::<Damage>() => return error,
                Err(_) => self.pause().await,
            }
        };
        let (stored, to_merge) = mpsc::channel(16);
        tokio::select! {
            biased;
            never = self.store(stored) => match never {},
            broken = self.receive(head) => broken.into(),
            never = self.merge(to_merge) => match never {},
        }
    }

    /// Stores what is still in the spool and the buffer, unless that fails.
    pub async fn finish(&self) {
        while !(self.spool.borrow().is_empty() && self.buffer.borrow().is_empty()) && self.store_next().await.is_ok() {}
    }

    async fn storage(&self) -> Result<Rc<Storage>> {
        let mut open = self.storage.lock().await;
        let storage = match open.take() {
            Some(storage) => storage,
            None => self.access.storage(self.stream.is_batched).await?.into(),
        };
        Ok(open.insert(storage).clone())
    }

    async fn with_storage<T>(&self, work: impl AsyncFnOnce(&Storage) -> Result<T>) -> Result<T> {
        let began = clock::now();
        let result = async { work(&*self.storage().await?).await }.await;
        let since = self.trouble.take().map_or(began, |(since, _)| since);
        if let Err(error) = &result {
            self.trouble.replace(Some((since, first_line(error))));
            self.storage.lock().await.take();
        }
        result
    }

    /// Briefly at first, since one lost request must not cost much of the second.
    async fn pause(&self) {
        let failing =
            self.trouble.borrow().as_ref().map(|(since, _)| clock::now().duration_since(*since).unsigned_abs());
        sleep((failing.unwrap_or_default() / 4).clamp(RETRY, Duration::from_secs(10))).await;
    }

    async fn resume(&self, storage: &Storage) -> Result<Head> {
        let newest = storage.newest(&self.stream.id, self.access.revision()).await?;
        let Some(name) = newest else { return Ok(Head { number: self.stream.after, chain: None }) };
        let reader = Reader { storage, stream: self.stream.clone(), index: Default::default() };
        let segment = reader.segment(&name).await?.context("the newest segment has just been merged")?;
        self.stored_revision.set(Some(name.last));
        Ok(Head {
            number: name.last,
            chain: Some((segment.chain_before(name.last), segment.chain_before(name.last + 1))),
        })
    }

    async fn receive(&self, mut head: Head) -> Broken {
        let (mut failures, mut last_backlog) = (0, None);
        loop {
            self.await_room().await;
            let ((etcd, urls), before) = (self.access.members(), head.number);
            let url = &urls[failures % urls.len()];
            let mut ended = self.follow(&etcd, url, &mut head, self.long_backlog).await;
            if let Some(behind) = ended.as_ref().err().and_then(|error| error.downcast_ref::<FarBehind>().copied()) {
                // On a very busy cluster, as much may be written as each snapshot makes up for.
                let is_gaining = last_backlog.replace(behind.revisions).is_none_or(|last| behind.revisions < last / 2);
                ended = match self.room_for_snapshot(behind).filter(|_| is_gaining) {
                    Some(folder) => self.catch_up(&etcd, url, &mut head, folder.path()).await,
                    None => self.follow(&etcd, url, &mut head, i64::MAX).await,
                };
            }
            let was_live = self.is_live.replace(false);
            if was_live && !self.buffer.borrow().has_late() {
                self.not_live_since.set(clock::now());
            }
            // The next backlog is then not due to the last snapshot's own duration.
            if was_live || self.trouble.borrow().is_some() {
                last_backlog = None;
            }
            let Err(error) = ended else { continue };
            tracing::debug!("the watch has ended: {error:#}");
            if let Some(broken) = error.downcast_ref() {
                return *broken;
            }
            failures += 1;
            if head.number == before && failures % urls.len() == 0 {
                sleep(RETRY).await;
            }
        }
    }

    /// Watches until there is no room for more.
    async fn follow(&self, etcd: &Etcd, url: &str, head: &mut Head, most_behind: i64) -> Result<()> {
        let mut watch = etcd.watch(url, self.cluster, head.next_wanted()).at_most_behind(most_behind);
        while timeout(BACKPRESSURE, self.await_room()).await.is_ok() {
            watch.next().await?.into_iter().try_for_each(|revision| self.accept(head, revision))?;
        }
        Ok(())
    }

    fn room_for_snapshot(&self, behind: FarBehind) -> Option<Staging> {
        let needed = behind.database_bytes + ETCD_ROOM;
        let folder = self.access.host().stage_with_room(needed).ok()?;
        (Disk::at(folder.path()).ok()?.usable_bytes() > needed).then_some(folder)
    }

    async fn catch_up(&self, etcd: &Etcd, url: &str, head: &mut Head, folder: &Path) -> Result<()> {
        let snapshot = folder.join("snapshot");
        Box::pin(etcd.save_snapshot(url, &snapshot)).await?;
        let first = head.next_wanted();
        let accept = async |revision| {
            self.await_room().await;
            Ok(self.accept(head, revision)?)
        };
        backlog::read(snapshot, first, accept).await
    }

    async fn await_room(&self) {
        while self.buffer.borrow().is_full() {
            if let Err(error) = self.move_to_spool() {
                tracing::debug!("revisions wait in etcd: {error:#}");
                self.has_room.notified().await;
            }
        }
    }

    /// The buffer's oldest segment. That keeps the watch going, so etcd has nothing to catch up on later.
    fn move_to_spool(&self) -> Result<()> {
        let batch = self.buffer.borrow().next_batch().context("there is nothing to store")?;
        let waiting =
            Waiting { name: batch.name, plain_bytes: batch.bytes.len(), behind_since: self.buffer_behind_since() };
        self.spool.borrow_mut().push(&self.access.host(), waiting, || self.seal(&batch))?;
        self.buffer.borrow_mut().drop_stored(batch.name.last);
        Ok(())
    }

    fn accept(&self, head: &mut Head, mut revision: Revision) -> Result<(), Broken> {
        let (before_head, before) = head.chain.unwrap_or_default();
        if revision.number == head.number {
            return if segment::link(&before_head, &revision) == before { Ok(()) } else { Err(Broken::Diverged) };
        }
        if self.is_replaced_by(&revision) {
            return Err(Broken::Replaced);
        }
        let after = segment::link(&before, &revision);
        revision.chain = after.into();
        *head = Head { number: revision.number, chain: Some((before, after)) };
        self.is_live.set(!revision.is_late);
        if self.buffer.borrow_mut().push(before, &revision) {
            self.more_is_due.notify_one();
        }
        Ok(())
    }

    /// Such a revision holds the next stream's key, which nobody may get from this one's.
    fn is_replaced_by(&self, revision: &Revision) -> bool {
        let name = timeline(self.cluster);
        let mut recorded = revision.changes.iter().filter_map(|change| records::in_pair::<Stream>(&name, change));
        recorded.any(|stream| stream.key != self.stream.key)
    }

    async fn store(&self, mut stored: mpsc::Sender<Batch>) -> Infallible {
        let mut last = None;
        loop {
            let spooled = (!self.spool.borrow().is_empty()).then(Instant::now);
            let due = spooled.or_else(|| self.buffer.borrow().due(last, &self.cadence));
            match due {
                None => self.more_is_due.notified().await,
                Some(due) if due > Instant::now() => drop(timeout_at(due, self.more_is_due.notified()).await),
                Some(_) => {
                    last = Some(Instant::now());
                    match self.store_next().await {
                        // A merge that is slow leaves some segments as they are.
                        Ok(Some(batch)) if batch.bytes.len() < SEGMENT_BYTES / 4 => drop(stored.try_send(batch)),
                        Ok(_) => {}
                        Err(_) => self.pause().await,
                    }
                }
            }
        }
    }

    /// Returns the segment if it came from the buffer.
    async fn store_next(&self) -> Result<Option<Batch>> {
        self.with_storage(async |storage| {
            let spooled = self.spool.borrow().oldest()?;
            if let Some((waiting, sealed)) = spooled {
                self.put(storage, &waiting.name, sealed).await?;
                self.note_stored(&waiting.name, waiting.plain_bytes);
                return Ok(None);
            }
            let batch = self.buffer.borrow().next_batch().context("there is nothing to store")?;
            self.put(storage, &batch.name, self.seal(&batch)?).await?;
            self.note_stored(&batch.name, batch.bytes.len());
            Ok(Some(batch))
        })
        .await
    }

    fn note_stored(&self, name: &Name, plain_bytes: usize) {
        // Its revisions may have moved to the spool while it was written.
        self.spool.borrow_mut().drop_stored(name.last);
        self.buffer.borrow_mut().drop_stored(name.last);
        self.has_room.notify_one();
        self.stored_revision.set(Some(name.last));
        self.stored_bytes.update(|bytes| bytes + plain_bytes as u64);
    }

    fn seal(&self, batch: &Batch) -> Result<Vec<u8>> {
        segment::seal(&self.stream, &batch.name, &batch.chain_before, &batch.bytes)
    }

    async fn put(&self, storage: &Storage, name: &Name, sealed: Vec<u8>) -> Result<()> {
        self.access.check_room()?;
        storage.put(&self.stream.id, name, sealed).await
    }

    /// Without this a busy day would leave 200,000 files to list and to fetch.
    async fn merge(&self, mut stored: mpsc::Receiver<Batch>) -> Infallible {
        let mut open: Option<(Batch, Vec<Name>, Instant)> = None;
        while let Some(next) = stored.next().await {
            if let Some((whole, parts, began)) = &mut open
                && next.name.first == whole.name.last + 1
                && whole.bytes.len() + next.bytes.len() <= SEGMENT_BYTES
                && began.elapsed() < self.cadence.merge
            {
                whole.append(&next);
                parts.push(next.name);
                continue;
            }
            let parts = vec![next.name];
            if let Some((whole, parts, _)) = open.replace((next, parts, Instant::now())).filter(|it| it.1.len() > 3)
                && let Err(error) = self.replace(&parts, &whole).await
            {
                tracing::warn!("{} segments were not merged: {error:#}", parts.len());
            }
        }
        std::future::pending().await
    }

    async fn replace(&self, parts: &[Name], whole: &Batch) -> Result<()> {
        let storage = &*self.storage().await?;
        self.put(storage, &whole.name, self.seal(whole)?).await?;
        let reader = Reader { storage, stream: self.stream.clone(), index: Default::default() };
        ensure!(reader.segment(&whole.name).await?.is_some(), "the merged segment cannot be read back");
        let deleted = storage.delete(&self.stream.id, parts).await;
        self.delete_trouble.replace(deleted.as_ref().err().map(|error| error.root_cause().to_string()));
        deleted
    }
}
