//! Where a cluster's segments are: `stream/CLUSTER/STREAM/SEGMENT` in the repository. restic ignores that folder.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::{Context, Error, Result, bail, ensure};

use super::{
    batches::Batches,
    index::Index,
    location::Location,
    objects::{Objects, can_log_in_to_s3},
    segment::Name,
    sftp::Sftp,
};
use crate::{
    backup::{Fault, Repository},
    base::{secrets, simulated, within},
};

const REQUEST: Duration = Duration::from_secs(30);
/// For a run of restic, which may wait out a prune, and for deleting many files.
const LONG_REQUEST: Duration = Duration::from_secs(600);
/// A file that every restic repository has.
const CONFIG: &str = "config";
/// The folder with one file for each of restic's snapshots.
const SNAPSHOTS: &str = "snapshots";

/// What a listing tells of a file's content. It changes when the file is altered.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stamp {
    /// `modified` is in nanoseconds, though most servers tell only the second.
    File {
        size: u64,
        modified: i64,
    },
    /// The ID of the restic snapshot that holds it.
    Snapshot(String),
    Folder,
}

/// The files and folders in a folder, by name.
pub type Listed = BTreeMap<String, Stamp>;

pub struct Storage {
    backend: Backend,
    folder: String,
}

enum Backend {
    Objects(Objects),
    Sftp(Box<Sftp>),
    Batches(Box<Batches>),
}

macro_rules! on_backend {
    ($storage:expr, $limit:expr, $($call:tt)+) => {
        match &$storage.backend {
            Backend::Objects(backend) => within($limit, Box::pin(backend.$($call)+)).await,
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

fn is_id(name: &str) -> bool {
    name.chars().all(|letter| letter.is_ascii_hexdigit())
}

impl Repository {
    fn location(&self) -> Location {
        let environment = &self.restic.environment;
        match environment.folder.clone().map_or_else(|| Location::parse(&environment.location), Location::Folder) {
            Location::S3 { .. } if !can_log_in_to_s3(environment) => Location::Other,
            location => location,
        }
    }

    /// Whether segments can reach it only through restic.
    pub fn needs_batches(&self) -> bool {
        simulated!(needs_batches());
        self.location() == Location::Other
    }

    /// Where this process finds it, if it is a folder.
    pub fn folder(&self) -> Option<&std::path::Path> {
        self.restic.environment.folder.as_deref()
    }
}

impl Storage {
    pub async fn open(repository: &Repository, cluster: &str, is_batched: bool) -> Result<Self> {
        simulated!(storage(repository, cluster).await);
        if is_batched {
            return Ok(Self::in_batches(repository, cluster));
        }
        let environment = &repository.restic.environment;
        let connect = async {
            let backend = match repository.location() {
                Location::Folder(folder) => Backend::Objects(Objects::folder(&folder)?),
                Location::S3 { endpoint, bucket, prefix } => {
                    Backend::Objects(Objects::s3(environment, endpoint, &bucket, prefix).await?)
                }
                Location::Sftp { user, host, port, folder } => {
                    let login =
                        [("-l", user), ("-p", port)].into_iter().filter_map(|(flag, it)| Some([flag.into(), it?]));
                    Backend::Sftp(
                        Sftp::connect(environment, login.flatten().collect(), &host, folder.into()).await?.into(),
                    )
                }
                Location::Other => bail!(
                    "its segments are files beside restic's own, so name the repository as a folder, by sftp:, or by s3: \
                     with AWS_ACCESS_KEY_ID"
                ),
            };
            let is_there = match &backend {
                Backend::Objects(objects) => objects.exists(CONFIG).await?,
                Backend::Sftp(sftp) => sftp.exists(CONFIG).await?,
                Backend::Batches(_) => true,
            };
            ensure!(is_there, Fault::NoRepository);
            Ok(backend)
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

    async fn write(&self, path: &str, content: Vec<u8>) -> Result<()> {
        simulated!(put_file(path, content).await);
        if let Backend::Objects(objects @ Objects { is_folder: true, .. }) = &self.backend {
            // Once a mount is gone, its folder is on the host's own disk.
            ensure!(within(REQUEST, objects.exists(CONFIG)).await?, Fault::NoRepository);
        }
        on_backend!(self, REQUEST, put(path, content))
    }

    /// Whether this host can write there.
    pub async fn probe(&self) -> Result<()> {
        let path = format!("{}/probe.tmp", self.folder);
        self.write(&path, vec![0; 64 << 10]).await?;
        // Credentials that may not delete can still stream.
        _ = self.remove(&[path]).await;
        Ok(())
    }

    pub async fn get(&self, stream: &str, name: &Name) -> Result<Option<Vec<u8>>> {
        let path = self.path(stream, name);
        simulated!(get_file(&path).await);
        on_backend!(self, REQUEST, get(&path)).with_context(|| format!("cannot read {path}"))
    }

    async fn list(&self, folder: &str) -> Result<Listed> {
        simulated!(list_files(folder).await);
        on_backend!(self, REQUEST * 4, list(folder)).with_context(|| format!("cannot list {folder}"))
    }

    /// Their IDs.
    pub async fn streams(&self) -> Result<Vec<String>> {
        Ok(self.list(&self.folder).await?.into_keys().filter(|name| is_id(name)).collect())
    }

    pub async fn index(&self, stream: &str) -> Result<Index> {
        Ok(self.stamps(stream).await?.into_keys().collect())
    }

    /// The stream's segments, from one listing.
    pub async fn stamps(&self, stream: &str) -> Result<BTreeMap<Name, Stamp>> {
        let files = self.list(&format!("{}/{stream}", self.folder)).await?;
        Ok(files.into_iter().filter_map(|(name, stamp)| Some((name.parse().ok()?, stamp))).collect())
    }

    /// The IDs of all restic snapshots in the repository, without a run of restic. `None` for batches.
    #[allow(dead_code)]
    pub async fn snapshot_files(&self) -> Result<Option<BTreeSet<String>>> {
        simulated!(snapshot_files().await);
        if matches!(self.backend, Backend::Batches(_)) {
            return Ok(None);
        }
        // A file that restic is still writing has a suffix.
        Ok(Some(self.list(SNAPSHOTS).await?.into_keys().filter(|name| is_id(name)).collect()))
    }

    pub async fn delete(&self, stream: &str, names: &[Name]) -> Result<()> {
        for names in names.chunks(1000) {
            self.remove(&Vec::from_iter(names.iter().map(|name| self.path(stream, name)))).await?;
        }
        Ok(())
    }

    async fn remove(&self, paths: &[String]) -> Result<()> {
        simulated!(delete_files(paths).await);
        on_backend!(self, LONG_REQUEST, delete(paths))
    }
}
