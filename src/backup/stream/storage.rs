//! Where a cluster's segments are: `stream/CLUSTER/STREAM/SEGMENT` in the repository. restic ignores that folder.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{Read, Write},
    time::Duration,
};

use anyhow::{Context, Error, Result, bail, ensure};

pub use super::objects::{Listed, Stamp};
use super::{
    batches::Batches,
    index::Index,
    location::{CONFIG, Location, Presence},
    objects::{self, Bucket, Folder, OldVersions},
    segment::Name,
    sftp::Sftp,
};
use crate::{
    backup::{Fault, Repository, fault::Growth},
    base::{secrets, simulated, within},
    pki,
};

const REQUEST: Duration = Duration::from_secs(30);
/// For a run of restic, which may wait out a prune, and for deleting many files.
const LONG_REQUEST: Duration = Duration::from_secs(600);
const GLANCE: Duration = Duration::from_secs(3);
/// The folder with one file for each of restic's snapshots.
const SNAPSHOTS: &str = "snapshots";

/// How many revisions before the present one are listed first, in the search for the newest segment.
const RECENT_REVISIONS: [i64; 2] = [2_000, 100_000];

pub struct Storage {
    backend: Backend,
    folder: String,
}

enum Backend {
    Folder(Folder),
    S3(Box<Bucket>),
    Sftp(Box<Sftp>),
    Batches(Box<Batches>),
}

macro_rules! on_backend {
    ($storage:expr, $limit:expr, $($call:tt)+) => {
        match &$storage.backend {
            Backend::Folder(backend) => within($limit, Box::pin(backend.$($call)+)).await,
            Backend::S3(backend) => within($limit, Box::pin(backend.$($call)+)).await,
            Backend::Sftp(backend) => within($limit, Box::pin(backend.$($call)+)).await,
            Backend::Batches(backend) => within(LONG_REQUEST, Box::pin(backend.$($call)+)).await,
        }
        .map_err(explained)
    };
}

/// With the same advice as for restic's failures. The libraries repeat their causes, so one message is enough.
fn explained(error: Error) -> Error {
    if error.is::<Fault>() {
        return error;
    }
    let (fault, mut text) = (Fault::from_message(&format!("{error:#}")), error.to_string());
    if !text.contains(&error.root_cause().to_string()) {
        text += &format!(": {}", error.root_cause());
    }
    let error = Error::msg(secrets::scrub(&text.replace('\n', " ")).to_string());
    fault.into_iter().fold(error, Error::context)
}

pub(in crate::backup) fn is_id(name: &str) -> bool {
    name.chars().all(|letter| letter.is_ascii_hexdigit())
}

impl Repository {
    fn location(&self) -> Location {
        let environment = &self.restic.environment;
        environment.folder.clone().map_or_else(|| Location::parse(&environment.location), Location::Folder)
    }

    /// Whether its location or its credentials leave the writing of segments to restic.
    pub fn needs_batches(&self) -> bool {
        simulated!(needs_batches());
        match self.location() {
            Location::Folder(_) | Location::Sftp { .. } => false,
            Location::S3 { .. } => objects::is_left_to_restic(&self.restic.environment),
            Location::Other => true,
        }
    }

    /// Whether this host can store segments that way.
    pub async fn probe(&self, cluster: &str, is_batched: bool) -> Result<()> {
        Storage::open(self, cluster, is_batched).await?.probe().await
    }

    /// How the agent's own client fails, if restic can store a segment and that client cannot.
    ///
    /// The client is tried before and after restic, so an outage that begins or ends meanwhile does not count.
    pub async fn failure_that_restic_avoids(&self, cluster: &str) -> Option<Error> {
        let first = self.probe(cluster, false).await.err()?;
        if matches!(first.downcast_ref(), Some(Fault::Full)) || self.is_missing_folder() {
            return None;
        }
        self.probe(cluster, true).await.ok()?;
        self.probe(cluster, false).await.err()
    }

    /// For a stream that begins now.
    pub async fn starts_in_batches(&self, cluster: &str) -> bool {
        simulated!(needs_batches());
        self.needs_batches() || Box::pin(self.failure_that_restic_avoids(cluster)).await.is_some()
    }

    /// The hash of its file `config`. `None` if the agent's own client cannot read that soon.
    pub async fn fingerprint(&self) -> Option<String> {
        Some(pki::sha256_hex(&self.glance_at(CONFIG).await?))
    }

    /// A file, if the agent's own client can read it soon.
    pub async fn glance_at(&self, path: &str) -> Option<Vec<u8>> {
        if self.needs_batches() {
            return None;
        }
        let read = async { Storage::open(self, "", false).await?.read(path).await };
        within(GLANCE, Box::pin(read)).await.ok()?
    }

    /// Where this process finds it, if it is a folder.
    pub fn folder(&self) -> Option<&std::path::Path> {
        self.restic.environment.folder.as_deref()
    }
}

impl Storage {
    pub async fn open(repository: &Repository, cluster: &str, is_batched: bool) -> Result<Self> {
        ensure!(!repository.restic.is_left, Fault::Left);
        simulated!(storage(repository, cluster).await);
        if is_batched {
            return Ok(Self::in_batches(repository, cluster));
        }
        Self::connect(repository, cluster, Presence::Required).await
    }

    /// With the agent's own client.
    pub(in crate::backup) async fn connect(repository: &Repository, cluster: &str, presence: Presence) -> Result<Self> {
        let environment = &repository.restic.environment;
        let connect = async {
            Ok(match repository.location() {
                Location::Folder(folder) => Backend::Folder(Folder::open(&folder, presence).await?),
                Location::S3 { endpoint, bucket, prefix } => {
                    Backend::S3(Bucket::open(environment, endpoint, bucket, &prefix, presence).await?.into())
                }
                Location::Sftp { user, host, port, folder } => {
                    let login =
                        [("-l", user), ("-p", port)].into_iter().filter_map(|(flag, it)| Some([flag.into(), it?]));
                    Backend::Sftp(
                        Sftp::connect(environment, login.flatten().collect(), &host, folder.into(), presence)
                            .await?
                            .into(),
                    )
                }
                Location::Other => bail!(
                    "its segments are files beside restic's own, so name the repository as a folder, by sftp: or by s3:"
                ),
            })
        };
        let backend = within(REQUEST, Box::pin(connect)).await.map_err(explained)?;
        Ok(Self { backend, ..Self::in_batches(repository, cluster) })
    }

    pub fn in_batches(repository: &Repository, cluster: &str) -> Self {
        Self { backend: Backend::Batches(Batches::new(repository.clone()).into()), folder: format!("stream/{cluster}") }
    }

    /// How many segments to fetch at once. Each run of restic takes much memory.
    pub fn parallelism(&self) -> usize {
        if matches!(self.backend, Backend::Batches(_)) { 2 } else { 8 }
    }

    pub fn path(&self, stream: &str, name: &Name) -> String {
        format!("{}/{stream}/{name}", self.folder)
    }

    /// The file is whole and durable, or absent.
    pub async fn put(&self, stream: &str, name: &Name, content: Vec<u8>) -> Result<()> {
        self.write(&self.path(stream, name), content).await
    }

    pub(in crate::backup) async fn write(&self, path: &str, content: Vec<u8>) -> Result<()> {
        simulated!(put_file(path, content).await);
        on_backend!(self, REQUEST, put(path, content))
    }

    fn probe_path(&self) -> String {
        format!("{}/probe.tmp", self.folder)
    }

    /// Whether this host can write and list there.
    pub async fn probe(&self) -> Result<()> {
        self.write(&self.probe_path(), vec![0; 64 << 10]).await?;
        let listed = self.streams().await;
        // Credentials that may not delete can still stream.
        _ = self.remove(&[self.probe_path()]).await;
        listed.map(drop)
    }

    /// Writes a file and deletes it, to see whether that frees its space. Fails if it cannot be written.
    pub async fn growth(&self) -> Result<Option<Growth>> {
        let path = self.probe_path();
        let old_versions = match &self.backend {
            Backend::S3(bucket) => within(REQUEST, Box::pin(bucket.old_versions(&path))).await.map_err(explained)?,
            Backend::Folder(_) | Backend::Sftp(_) => self.write(&path, vec![0]).await.map(|()| OldVersions::NotKept)?,
            // restic locks every other host out while it deletes, so only the merges of segments tell.
            Backend::Batches(_) => return Ok(None),
        };
        Ok(match (self.remove(&[path]).await, old_versions) {
            (Err(error), _) if matches!(error.downcast_ref(), Some(Fault::Unreachable)) => return Err(error),
            (Err(error), _) => Some(Growth::DeleteFails(error.root_cause().to_string())),
            (Ok(()), OldVersions::Stay) => Some(Growth::OldVersionsStay),
            (Ok(()), OldVersions::RulesUnreadable) => Some(Growth::OldVersionsMayStay),
            (Ok(()), OldVersions::NotKept | OldVersions::Expire) => None,
        })
    }

    pub async fn get(&self, stream: &str, name: &Name) -> Result<Option<Vec<u8>>> {
        self.read(&self.path(stream, name)).await
    }

    pub(in crate::backup) async fn read(&self, path: &str) -> Result<Option<Vec<u8>>> {
        simulated!(get_file(path).await);
        on_backend!(self, REQUEST, get(path)).with_context(|| format!("cannot read {path}"))
    }

    /// Piece by piece. Returns whether there is such a file.
    pub(in crate::backup) async fn download(&self, path: &str, sink: &mut impl Write) -> Result<bool> {
        let found = match &self.backend {
            Backend::Folder(backend) => within(LONG_REQUEST, Box::pin(backend.download(path, sink))).await,
            Backend::S3(backend) => within(LONG_REQUEST, Box::pin(backend.download(path, sink))).await,
            Backend::Sftp(backend) => within(LONG_REQUEST, Box::pin(backend.download(path, sink))).await,
            Backend::Batches(_) => bail!("restic gives no files of its own away"),
        };
        found.map_err(explained).with_context(|| format!("cannot read {path}"))
    }

    /// For a file that is not there yet. Only a folder takes it piece by piece.
    pub(in crate::backup) async fn upload(
        &self,
        path: &str,
        size: u64,
        mut content: impl Read + Send + 'static,
    ) -> Result<()> {
        if let Backend::Folder(folder) = &self.backend {
            return within(LONG_REQUEST, folder.upload(path, content)).await.map_err(explained);
        }
        let mut whole = Vec::with_capacity(size.try_into()?);
        content.read_to_end(&mut whole)?;
        on_backend!(self, LONG_REQUEST, put(path, whole))
    }

    /// With `after`, the names that sort before it may be left out. It takes as long as the server keeps answering.
    pub(in crate::backup) async fn list(&self, folder: &str, after: Option<&str>) -> Result<Listed> {
        simulated!(list_files(folder).await);
        let listed = match &self.backend {
            Backend::Folder(backend) => Box::pin(backend.list(folder)).await,
            Backend::S3(backend) => Box::pin(backend.list(folder, after)).await,
            Backend::Sftp(backend) => Box::pin(backend.list(folder)).await,
            Backend::Batches(backend) => Box::pin(backend.list(folder)).await,
        };
        listed.map_err(explained).with_context(|| format!("cannot list {folder}"))
    }

    /// Their IDs.
    pub async fn streams(&self) -> Result<Vec<String>> {
        Ok(self.list(&self.folder, None).await?.into_keys().filter(|name| is_id(name)).collect())
    }

    pub async fn index(&self, stream: &str) -> Result<Index> {
        Ok(self.stamps(stream).await?.into_keys().collect())
    }

    /// The stream's segments, from one listing.
    pub async fn stamps(&self, stream: &str) -> Result<BTreeMap<Name, Stamp>> {
        self.stamps_from(stream, 0).await
    }

    /// At least the segments that begin at `revision` or later. On S3 the others cost no request.
    pub async fn stamps_from(&self, stream: &str, revision: i64) -> Result<BTreeMap<Name, Stamp>> {
        let after = (revision > 0).then(|| format!("{revision:019}"));
        let files = self.list(&format!("{}/{stream}", self.folder), after.as_deref()).await?;
        Ok(files.into_iter().filter_map(|(name, stamp)| Some((name.parse().ok()?, stamp))).collect())
    }

    /// The segment from which a writer goes on. If it is close to the revision `near`, few names are listed.
    pub async fn newest(&self, stream: &str, near: i64) -> Result<Option<Name>> {
        let recent = RECENT_REVISIONS.iter().map(|count| near - count).filter(|revision| *revision > 0);
        for revision in recent.chain([0]) {
            if let Some(name) = self.stamps_from(stream, revision).await?.into_keys().max_by_key(|name| name.last) {
                return Ok(Some(name));
            }
        }
        Ok(None)
    }

    /// The IDs of all restic snapshots in the repository, without a run of restic. `None` for batches.
    pub async fn snapshot_files(&self) -> Result<Option<BTreeSet<String>>> {
        simulated!(snapshot_files().await);
        self.restic_files(SNAPSHOTS).await
    }

    /// The IDs of the files in one of restic's own folders. `None` for batches.
    pub async fn restic_files(&self, folder: &str) -> Result<Option<BTreeSet<String>>> {
        if matches!(self.backend, Backend::Batches(_)) {
            return Ok(None);
        }
        // A file that restic is still writing has a suffix.
        Ok(Some(self.list(folder, None).await?.into_keys().filter(|name| is_id(name)).collect()))
    }

    pub async fn delete(&self, stream: &str, names: &[Name]) -> Result<()> {
        for names in names.chunks(1000) {
            self.remove(&Vec::from_iter(names.iter().map(|name| self.path(stream, name)))).await?;
        }
        Ok(())
    }

    pub(in crate::backup) async fn remove(&self, paths: &[String]) -> Result<()> {
        simulated!(delete_files(paths).await);
        on_backend!(self, LONG_REQUEST, delete(paths))
    }
}
