//! A restic repository, which may hold the backups of several clusters and snapshots that are not ours.
//!
//! Each method is one run of restic unless it meets a lock, as every run pays for deriving the key. Reading takes no
//! lock, so it works on a read-only repository and during a prune.

use std::{
    collections::BTreeSet,
    ffi::OsString,
    fmt, fs,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use serde::Deserialize;

use super::{
    Contents, Entry, FORMAT, Fault, Left, Manifest, SNAPSHOT_FILE, entry,
    environment::Environment,
    format::{self, FILES_DIR, KUBEZERO_DIR, KUBEZERO_SNAPSHOT_FILE, MANIFEST_FILE},
    listing::{self, Listing},
    locks,
    restic::{Output, RETRY_PATIENCE, Restic, Work},
};
use crate::{
    base::task,
    config::{self, Version},
    etcd::snapshot,
    host::Host,
};

/// A backup waits out another host's prune.
const UPLOAD_LOCK_PATIENCE: Duration = Duration::from_secs(300);
/// Tidying can be left to the next backup.
const TIDY_LOCK_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Repository {
    pub(super) host: Host,
    pub(super) restic: Restic,
    pub(super) lock_patience: Duration,
}

/// The location, without credentials.
impl fmt::Display for Repository {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.restic.environment.shown())
    }
}

impl fmt::Debug for Repository {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Repository({self})")
    }
}

impl Repository {
    /// `None` when neither the config nor restic's variables name one. It runs the password command, but not restic.
    pub async fn open(host: &Host, config: Option<&config::Backup>) -> Result<Option<Self>> {
        let inherited: Vec<_> = std::env::vars_os().collect();
        let Some(environment) = Environment::resolve(host, config, inherited).await? else { return Ok(None) };
        let mut repository = Self::new(host, environment);
        repository.restic.is_left = repository.is_among(&Left::known_to(host)?);
        Ok(Some(repository))
    }

    /// Also without a password, and also if the cluster has left it.
    pub async fn open_blind(host: &Host, config: &config::Backup) -> Result<Option<Self>> {
        let inherited: Vec<_> = std::env::vars_os().collect();
        Ok(Environment::resolve_blind(host, Some(config), inherited).await?.map(|it| Self::new(host, it)))
    }

    fn new(host: &Host, environment: Environment) -> Self {
        let restic =
            Restic { environment, retry_patience: RETRY_PATIENCE, version: Default::default(), is_left: false };
        Self { host: host.clone(), restic, lock_patience: UPLOAD_LOCK_PATIENCE }
    }

    pub fn plain_location(&self) -> String {
        super::plain_location(&self.restic.environment.location)
    }

    /// By its location alone.
    pub fn is_among(&self, left: &BTreeSet<Left>) -> bool {
        left.iter().any(|it| it.location == self.plain_location())
    }

    pub fn has_password(&self) -> bool {
        self.restic.environment.has_password()
    }

    /// What makes a plain `restic` use this repository. It may hold the password.
    pub fn environment(&self) -> Vec<(OsString, OsString)> {
        self.restic.environment.variables.iter().map(|(name, value)| (name.into(), value.clone())).collect()
    }

    /// What restic would find out only after a second of retries.
    pub fn is_missing_folder(&self) -> bool {
        self.restic
            .environment
            .folder
            .as_ref()
            .is_some_and(|folder| matches!(folder.join("config").try_exists(), Ok(false)))
    }

    /// As cheap, and it says nothing of the password.
    pub fn is_folder_without_backups(&self) -> bool {
        let snapshots = self.restic.environment.folder.as_ref().and_then(|it| it.join("snapshots").read_dir().ok());
        snapshots.is_some_and(|mut files| files.next().is_none())
    }

    pub async fn list(&self) -> Result<Listing> {
        listing::read(&self.restic).await
    }

    /// Stores a staged folder, and returns the backup's ID.
    pub async fn upload(&self, dir: impl AsRef<Path>, manifest: &Manifest) -> Result<String> {
        #[derive(Deserialize)]
        struct Summary {
            snapshot_id: String,
            total_files_processed: usize,
        }
        let host = format!("--host={}", manifest.cluster);
        let time = format!("--time={}", manifest.time.strftime("%Y-%m-%d %H:%M:%S%.f"));
        let tags = format!("--tag={}", entry::tags(manifest).join(","));
        // `--force` spares the search for a parent snapshot, from which nothing could be reused unread.
        let options = ["backup", "--json", "--quiet", "--force", &host, &time, &tags];
        let arguments = [&options[..], &[MANIFEST_FILE, SNAPSHOT_FILE, FILES_DIR]].concat();
        let output = self.locking(&arguments, Work::Background(Some(dir.as_ref())), self.lock_patience).await?;

        let mut lines = output.stdout.split(|byte| *byte == b'\n');
        let summary: Summary =
            lines.find_map(|line| serde_json::from_slice(line).ok()).context("restic named no new snapshot")?;
        let (stored, staged) = (summary.total_files_processed, entry::file_count(manifest));
        if stored < staged || output.incomplete.is_some() {
            // Only tidiness: no listing shows a snapshot that lacks a file.
            _ = self.forget(&[summary.snapshot_id]).await;
            let cause = output.incomplete.unwrap_or_else(|| "the other files were deleted meanwhile".into());
            bail!("the backup is incomplete: restic stored {stored} of its {staged} files: {cause}");
        }
        Ok(summary.snapshot_id)
    }

    /// All but the snapshot, checked. The files pass through a private folder, and nothing stays there.
    pub async fn fetch_files(&self, entry: &Entry, scratch: impl AsRef<Path>) -> Result<Contents> {
        let exclude = format!("--exclude=/{}", snapshot_file(entry));
        let folder = self.download(entry, scratch.as_ref(), &[&exclude]).await?;
        read(entry, folder.path()).map_err(|error| damaged(entry, error))
    }

    /// KubeZero's backups have none.
    pub async fn fetch_manifest(&self, entry: &Entry) -> Result<Option<Manifest>> {
        Ok(self.fetch_files(entry, self.host.stage()?.path()).await?.manifest)
    }

    /// The whole backup, checked. Only the snapshot stays in the private folder, as `SNAPSHOT_FILE`.
    pub async fn fetch(&self, entry: &Entry, dir: impl AsRef<Path>) -> Result<Contents> {
        let folder = self.download(entry, dir.as_ref(), &[]).await?;
        let snapshot = folder.path().join(snapshot_file(entry));
        let (checked, root, path) = (entry.clone(), folder.path().to_owned(), snapshot.clone());
        let contents = task::blocking(move || with_snapshot(read(&checked, &root)?, &path)).await?;
        let contents = contents.map_err(|error| damaged(entry, error))?;
        fs::rename(snapshot, dir.as_ref().join(SNAPSHOT_FILE)).context("cannot move the fetched snapshot")?;
        Ok(contents)
    }

    /// `scratch` is an empty folder.
    pub async fn pin(&self, backup: &Entry, scratch: &Path) -> Result<()> {
        fs::write(scratch.join("pin"), &backup.id).context("cannot stage the pin")?;
        let (host, tag) = (format!("--host={}", backup.cluster), format!("--tag={}={}", entry::PIN_TAG, backup.id));
        let time = format!("--time={}", backup.time.strftime("%Y-%m-%d %H:%M:%S%.f"));
        let arguments = ["backup", "--quiet", "--force", &host, &time, &tag, "pin"];
        self.locking(&arguments, Work::Background(Some(scratch)), self.lock_patience).await.map(drop)
    }

    /// The same, giving up soon on a backend that keeps failing.
    pub fn impatient(mut self) -> Self {
        self.restic.retry_patience = Duration::from_secs(1);
        self
    }

    /// Whether it is there and the password opens it.
    pub async fn check(&self) -> Result<()> {
        self.clone().impatient().restic.run(&["cat", "config", "--no-lock"], Work::Quick).await.map(drop)
    }

    /// Whether the credentials may write and delete too. It makes a lock, and removes it.
    pub async fn check_writable(&self) -> Result<()> {
        self.clone().impatient().locking(&["cat", "config"], Work::Quick, self.tidy_patience()).await.map(drop)
    }

    /// Whether every file that its backups need is there with its size. Their content is not read. A prune that runs
    /// meanwhile can make the answer false.
    pub async fn has_every_file(&self) -> bool {
        self.restic.run(&["check", "--no-lock", "--quiet"], Work::Quick).await.is_ok()
    }

    /// Object storage bills each request, so an idle cluster must make few.
    pub fn charges_for_requests(&self) -> bool {
        self.restic.environment.location.starts_with("s3:")
    }

    /// False for a cloud's storage with no credentials in sight: only the backup's own pod or service may have them.
    pub fn has_credentials(&self) -> bool {
        self.restic.environment.has_credentials()
    }

    /// Drops backups from the list; `prune` frees their space.
    pub async fn forget(&self, ids: &[String]) -> Result<()> {
        if ids.is_empty() {
            return Ok(());
        }
        let arguments: Vec<_> = ["forget", "--quiet"].into_iter().chain(ids.iter().map(String::as_str)).collect();
        self.tidy(&arguments).await
    }

    pub async fn prune(&self) -> Result<()> {
        self.tidy(&["prune", "--quiet"]).await
    }

    async fn tidy(&self, arguments: &[&str]) -> Result<()> {
        self.locking(arguments, Work::Background(None), self.tidy_patience()).await.map(drop)
    }

    pub(super) fn tidy_patience(&self) -> Duration {
        self.lock_patience.min(TIDY_LOCK_PATIENCE)
    }

    /// Runs a command that takes a lock, clearing stale locks and waiting for live ones.
    pub(super) async fn locking(&self, arguments: &[&str], work: Work<'_>, patience: Duration) -> Result<Output> {
        let start = Instant::now();
        let mut wait = None;
        loop {
            let retry = format!("--retry-lock={}s", wait.unwrap_or(0));
            let result = self.restic.run(&[arguments, &[&retry]].concat(), work).await;
            let locked = result.as_ref().is_err_and(|error| error.downcast_ref() == Some(&Fault::Locked));
            if !locked || wait.is_some() && start.elapsed() >= patience {
                return result;
            }
            let cleared = locks::clear_stale(&self.host, &self.restic).await?;
            wait = Some(if cleared { 0 } else { patience.saturating_sub(start.elapsed()).as_secs().min(30) });
        }
    }

    async fn download(&self, entry: &Entry, dir: &Path, options: &[&str]) -> Result<tempfile::TempDir> {
        if entry.format > FORMAT {
            let error = anyhow!("backup {} has format {}, and this agent {FORMAT}", entry.short_id(), entry.format);
            return Err(error.context(Fault::NewerFormat));
        }
        let mut private = tempfile::Builder::new();
        let folder = private.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700)).tempdir_in(dir);
        let folder = folder.with_context(|| format!("cannot create a folder in {}", dir.display()))?;
        let source = if entry.legacy { format!("{}:{KUBEZERO_DIR}", entry.id) } else { entry.id.clone() };
        let target = format!("--target={}", folder.path().display());
        let mut arguments = [&["restore", &source, &target, "--no-lock", "--quiet"], options].concat();
        // A container may not set or remove a label such as SELinux's, and the agent needs none.
        if self.restic.version().await? >= Version::new(0, 18, 0) {
            // JSON gives the progress. Earlier versions' complaints about attributes are only known as text.
            arguments.extend(["--exclude-xattr=*", "--json"]);
        }
        self.restic.run(&arguments, Work::Download).await?;
        Ok(folder)
    }
}

fn snapshot_file(entry: &Entry) -> &'static str {
    if entry.legacy { KUBEZERO_SNAPSHOT_FILE } else { SNAPSHOT_FILE }
}

fn read(entry: &Entry, folder: &Path) -> Result<Contents> {
    if entry.legacy { format::read_kubezero(folder) } else { format::read(folder) }
}

fn with_snapshot(contents: Contents, path: &Path) -> Result<Contents> {
    let digest = snapshot::check(path)?;
    let revision = snapshot::revision(path)?;
    if let Some(manifest) = &contents.manifest {
        ensure!(digest == manifest.snapshot, "its etcd snapshot is not the one that its manifest records");
        ensure!(revision == manifest.revision, "its snapshot has revision {revision}, not {}", manifest.revision);
    }
    Ok(contents)
}

fn damaged(entry: &Entry, error: Error) -> Error {
    let error = error.context(format!("backup {}", entry.short_id()));
    if error.is::<Fault>() { error } else { error.context(Fault::Damaged) }
}
