//! Writes one stream: receives etcd's revisions, stores them as segments, and merges the small ones.
//!
//! Only committed revisions arrive, and a segment never changes. So two writers at once store some revisions twice, and
//! do no harm.

use std::{
    cell::{Cell, RefCell},
    convert::Infallible,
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

use super::{
    Damage, Reader, Storage,
    buffer::{Batch, Buffer, Cadence, SEGMENT_BYTES},
    segment::{self, Chain, Name},
};
use crate::{
    base::{clock, first_line},
    etcd::{
        Etcd,
        streams::Stream,
        watch::{Broken, Revision},
    },
};

const RETRY: Duration = Duration::from_millis(250);
/// etcd holds the events of a watcher that does not read, so a full buffer ends the watch after this long.
const BACKPRESSURE: Duration = Duration::from_secs(1);

/// How a writer reaches both ends. It asks again after each failure, since members and credentials change.
pub trait Access {
    /// With their client URLs, the best first.
    fn members(&self) -> (Etcd, Vec<String>);
    async fn storage(&self) -> Result<Storage>;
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

pub struct Writer<A> {
    pub access: A,
    pub stream: Stream,
    pub cadence: Cadence,
    cluster: u64,
    storage: Mutex<Option<Rc<Storage>>>,
    buffer: RefCell<Buffer>,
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
            more_is_due: Notify::new(),
            has_room: Notify::new(),
            is_live: false.into(),
            not_live_since: behind_since.into(),
            trouble: RefCell::default(),
            stored_revision: Cell::default(),
            stored_bytes: Cell::default(),
        }
    }

    /// Writes since then may be missing from the repository.
    pub fn behind_since(&self) -> Option<Timestamp> {
        let buffer = self.buffer.borrow();
        let unwatched = (!self.is_live.get() || buffer.has_late()).then(|| self.not_live_since.get());
        let waiting = buffer.oldest_urgent().and_then(|time| Timestamp::from_millisecond(time).ok());
        unwatched.into_iter().chain(waiting).chain(self.trouble.borrow().as_ref().map(|(since, _)| *since)).min()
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

    /// Stores what is still in the buffer, unless that fails.
    pub async fn finish(&self) {
        while !self.buffer.borrow().is_empty() && self.store_next().await.is_ok() {}
    }

    async fn storage(&self) -> Result<Rc<Storage>> {
        let mut open = self.storage.lock().await;
        let storage = match open.take() {
            Some(storage) => storage,
            None => self.access.storage().await?.into(),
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
        let index = storage.index(&self.stream.id).await?;
        let Some(name) = index.newest().copied() else { return Ok(Head { number: self.stream.after, chain: None }) };
        let reader = Reader { storage, stream: self.stream.clone(), index };
        let segment = reader.segment(&name).await?.context("the newest segment has just been merged")?;
        self.stored_revision.set(Some(name.last));
        Ok(Head {
            number: name.last,
            chain: Some((segment.chain_before(name.last), segment.chain_before(name.last + 1))),
        })
    }

    async fn receive(&self, mut head: Head) -> Broken {
        let mut failures = 0;
        loop {
            self.await_room().await;
            let ((etcd, urls), before) = (self.access.members(), head.number);
            // The last revision comes once more, to prove that etcd's history is still the stored one.
            let first = head.number + i64::from(head.chain.is_none());
            let mut watch = etcd.watch(&urls[failures % urls.len()], self.cluster, first);
            let following = async {
                while timeout(BACKPRESSURE, self.await_room()).await.is_ok() {
                    watch.next().await?.into_iter().try_for_each(|revision| self.accept(&mut head, revision))?;
                }
                anyhow::Ok(())
            };
            let ended = following.await;
            if self.is_live.replace(false) && !self.buffer.borrow().has_late() {
                self.not_live_since.set(clock::now());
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

    async fn await_room(&self) {
        while self.buffer.borrow().is_full() {
            self.has_room.notified().await;
        }
    }

    fn accept(&self, head: &mut Head, mut revision: Revision) -> Result<(), Broken> {
        let (before_head, before) = head.chain.unwrap_or_default();
        if revision.number == head.number {
            return if segment::link(&before_head, &revision) == before { Ok(()) } else { Err(Broken::Diverged) };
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

    async fn store(&self, mut stored: mpsc::Sender<Batch>) -> Infallible {
        let mut last = None;
        loop {
            let due = self.buffer.borrow().due(last, &self.cadence);
            match due {
                None => self.more_is_due.notified().await,
                Some(due) if due > Instant::now() => drop(timeout_at(due, self.more_is_due.notified()).await),
                Some(_) => {
                    last = Some(Instant::now());
                    match self.store_next().await {
                        // A merge that is slow leaves some segments as they are.
                        Ok(batch) if batch.bytes.len() < SEGMENT_BYTES / 4 => drop(stored.try_send(batch)),
                        Ok(_) => {}
                        Err(_) => self.pause().await,
                    }
                }
            }
        }
    }

    async fn store_next(&self) -> Result<Batch> {
        let batch = self.buffer.borrow().next_batch().context("there is nothing to store")?;
        self.with_storage(async |storage| self.put(storage, &batch).await).await?;
        self.buffer.borrow_mut().drop_stored(batch.name.last);
        self.has_room.notify_one();
        self.stored_revision.set(Some(batch.name.last));
        self.stored_bytes.update(|bytes| bytes + batch.bytes.len() as u64);
        Ok(batch)
    }

    async fn put(&self, storage: &Storage, batch: &Batch) -> Result<()> {
        self.access.check_room()?;
        let file = segment::seal(&self.stream, &batch.name, &batch.chain_before, &batch.bytes)?;
        storage.put(&self.stream.id, &batch.name, file).await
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
        self.put(storage, whole).await?;
        let reader = Reader { storage, stream: self.stream.clone(), index: Default::default() };
        ensure!(reader.segment(&whole.name).await?.is_some(), "the merged segment cannot be read back");
        storage.delete(&self.stream.id, parts).await
    }
}
