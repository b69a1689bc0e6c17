//! Files on an SFTP server, through the system's ssh as restic does it, so the same keys and config apply.

use std::{
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use openssh_sftp_client::{Error, SftpOptions, error::SftpErrorKind, metadata::MetaData};
use tokio::{
    io::{AsyncReadExt, AsyncSeekExt},
    process::Child,
    time::timeout,
};

use super::{
    location::{CONFIG, Presence},
    objects::{Listed, Stamp},
};
use crate::{
    backup::{Fault, environment::Environment},
    base::within,
    host::process,
};

const OPTIONS: [&str; 3] = ["ConnectTimeout=10", "ServerAliveInterval=5", "ServerAliveCountMax=2"];
/// For the next names of a listing. A listing as a whole may take any time.
const NEXT_NAMES: Duration = Duration::from_secs(120);
const PIECE: u32 = 256 << 10;

pub struct Sftp {
    session: openssh_sftp_client::Sftp,
    root: PathBuf,
    _ssh: Child,
}

fn if_found<T>(result: Result<T, Error>) -> Result<Option<T>> {
    match result {
        Err(Error::SftpError(SftpErrorKind::NoSuchFile, _)) => Ok(None),
        result => Ok(Some(result?)),
    }
}

fn stamp(file: MetaData) -> Stamp {
    if file.file_type().is_some_and(|kind| kind.is_dir()) {
        return Stamp::Folder;
    }
    let seconds = file.modified().map_or(0, |time| i64::from(time.into_raw()));
    Stamp::File { size: file.len().unwrap_or_default(), modified: seconds * 1_000_000_000 }
}

impl Sftp {
    /// `login` has ssh's options for the user and the port.
    pub async fn connect(
        environment: &Environment,
        login: Vec<String>,
        host: &str,
        root: PathBuf,
        presence: Presence,
    ) -> Result<Self> {
        let on_restics_path = which::which_in("ssh", environment.variables.get("PATH"), "/");
        let mut ssh = process::command(on_restics_path.unwrap_or("ssh".into()))?;
        // An agent, a ProxyCommand or a program that gives the password may need any of them.
        ssh.envs(environment.variables.iter().filter(|(name, _)| !name.starts_with("RESTIC_")));
        if !environment.variables.contains_key("SSH_ASKPASS") {
            ssh.arg("-oBatchMode=yes");
        }
        ssh.args(OPTIONS.map(|option| format!("-o{option}"))).args(login).args(["-s", "--", host, "sftp"]);
        process::trace(ssh.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()));
        let mut ssh = ssh.spawn().context("cannot start ssh")?;
        let (input, output) = ssh.stdin.take().zip(ssh.stdout.take()).context("ssh has no pipes")?;
        match openssh_sftp_client::Sftp::new(input, output, SftpOptions::new()).await {
            Ok(session) => {
                let sftp = Self { session, root, _ssh: ssh };
                match presence {
                    Presence::Required => ensure!(sftp.exists(CONFIG).await?, Fault::NoRepository),
                    // It may exist. If it cannot be made, the first write fails.
                    Presence::Optional => _ = sftp.session.fs().create_dir(&sftp.root).await,
                }
                Ok(sftp)
            }
            Err(error) => {
                let (mut said, mut errors) = (Vec::new(), ssh.stderr.take().context("ssh has no pipes")?);
                _ = timeout(Duration::from_secs(1), errors.read_to_end(&mut said)).await;
                bail!("ssh to {host} gives no SFTP session ({error}): {}", process::tail(&said, 1))
            }
        }
    }

    async fn exists(&self, path: &str) -> Result<bool> {
        Ok(if_found(self.session.fs().metadata(self.root.join(path)).await)?.is_some())
    }

    pub async fn put(&self, path: &str, content: Vec<u8>) -> Result<()> {
        let (mut fs, whole) = (self.session.fs(), self.root.join(path));
        let draft = whole.with_extension(format!("{}.part", crate::pki::random_hex(4)));
        let mut file = match if_found(self.session.create(&draft).await)? {
            Some(file) => file,
            None => {
                let folders = Path::new(path).ancestors().skip(1).filter(|folder| *folder != Path::new(""));
                for folder in Vec::from_iter(folders).into_iter().rev() {
                    // It may exist. If it cannot be made, the next request fails.
                    _ = fs.create_dir(self.root.join(folder)).await;
                }
                self.session.create(&draft).await?
            }
        };
        let write = async {
            file.write_all(&content).await?;
            if self.session.support_fsync() {
                file.sync_all().await?;
            }
            file.close().await?;
            self.session.fs().rename(&draft, &whole).await
        };
        let written = write.await;
        if written.is_err() {
            _ = fs.remove_file(&draft).await;
            // Such a server replaces no file. One of that name has the same revisions, from an earlier attempt.
            if !self.session.support_posix_rename() && self.exists(path).await? {
                return Ok(());
            }
        }
        Ok(written?)
    }

    pub async fn get(&self, path: &str) -> Result<Option<Vec<u8>>> {
        Ok(if_found(self.session.fs().read(self.root.join(path)).await)?.map(Vec::from))
    }

    pub async fn download(&self, path: &str, sink: &mut impl std::io::Write) -> Result<bool> {
        let Some(mut file) = if_found(self.session.open(self.root.join(path)).await)? else { return Ok(false) };
        let mut offset = 0;
        while let Some(piece) = file.read(PIECE, Default::default()).await?.filter(|piece| !piece.is_empty()) {
            sink.write_all(&piece)?;
            // The library moves on by what was asked for, and a server may send less.
            offset += piece.len() as u64;
            file.seek(std::io::SeekFrom::Start(offset)).await?;
        }
        Ok(true)
    }

    pub async fn list(&self, folder: &str) -> Result<Listed> {
        let opened = within(NEXT_NAMES, async { if_found(self.session.fs().open_dir(self.root.join(folder)).await) });
        let mut listed = Listed::new();
        let Some(folder) = opened.await? else { return Ok(listed) };
        let mut entries = Box::pin(folder.read_dir());
        while let Some(entry) = within(NEXT_NAMES, entries.try_next()).await? {
            listed.insert(entry.filename().to_string_lossy().into_owned(), stamp(entry.metadata()));
        }
        listed.retain(|name, _| !name.starts_with('.'));
        Ok(listed)
    }

    pub async fn delete(&self, paths: &[String]) -> Result<()> {
        let delete =
            async |path: &String| if_found(self.session.fs().remove_file(self.root.join(path)).await).map(drop);
        stream::iter(paths).map(delete).buffered(8).try_collect().await
    }
}
