//! Where the decoder gets its `etcd` and its `kube-apiserver`: most hosts have them only in containers.

use std::{
    fs,
    io::{self, BufRead, BufReader, Read},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};

use super::{Archive, State};
use crate::{
    base::{Refusal, events, task},
    config::Version,
    host::process::{self, Run},
    kubeadm::static_pod::{API_SERVER, ETCD, StaticPod},
};

/// Which API server is best. An older one than the backup's would drop the fields that it does not know.
#[derive(Clone, Copy, PartialEq)]
pub enum Release {
    /// It fills in the same defaults as at the time.
    OfBackup,
    /// It gives the API versions that the cluster serves today.
    Running,
}

impl Archive {
    pub(super) async fn etcd_program(&self, state: &State, dir: &Path) -> Result<PathBuf> {
        match process::find(ETCD) {
            Some(path) => Ok(path),
            None => match self.running(ETCD).await {
                Some(path) => Ok(path),
                None => self.unpack(state, ETCD, dir, true).await.map_err(|why| missing(ETCD, why)),
            },
        }
    }

    /// With whether it is of the backup's minor.
    pub(super) async fn api_server_program(
        &self,
        state: &State,
        release: Release,
        dir: &Path,
    ) -> Result<(PathBuf, bool)> {
        let minor = state.place.base.kubernetes_version.map_or(0, |version| version.minor);
        let on_path = [format!("{API_SERVER}-1.{minor}"), API_SERVER.into()].map(process::find);
        let mut newer = None;
        for path in [self.running(API_SERVER).await].into_iter().chain(on_path).flatten() {
            match process::version(process::command(&path)?.arg("--version")).await {
                Ok(Version { minor: own, .. }) if own == minor => return Ok((path, true)),
                Ok(Version { minor: own, .. }) if own > minor => newer = newer.or(Some((path, false))),
                _ => {}
            }
            if let Some(newer) = newer.take_if(|_| release == Release::Running) {
                return Ok(newer);
            }
        }
        match self.unpack(state, API_SERVER, dir, newer.is_none()).await {
            Ok(path) => Ok((path, true)),
            Err(why) => newer.ok_or_else(|| missing(&format!("{API_SERVER} 1.{minor} or later"), why)),
        }
    }

    async fn running(&self, pod: &str) -> Option<PathBuf> {
        self.session.runtime().await.ok()?.program(pod).await.ok()?
    }

    /// From the image that the backup's manifest names. The CRI cannot read an image, so this needs containerd's `ctr`.
    async fn unpack(&self, state: &State, name: &'static str, dir: &Path, may_pull: bool) -> Result<PathBuf> {
        let pod = StaticPod::among(&state.contents.files, name)?;
        let (image, runtime) = (pod.images().next().context("it has no image")?, self.session.runtime().await?);
        if may_pull && !runtime.has_image(image).await? {
            events::note(format!("pulling {image}"));
            runtime.pull(image).await?;
        }
        let (archive, program) = (self.staging.path().join("image.tar"), dir.join(name));
        let mut ctr = self.session.host().command("ctr")?;
        ctr.arg("--address").arg(&self.session.settings.node.cri_socket).args(["-n", "k8s.io", "images", "export"]);
        ctr.arg(self.staging.host_path()?.join("image.tar")).arg(image).run(Duration::from_secs(300)).await?;
        task::blocking(move || {
            let found = extract(&archive, name, &program);
            fs::remove_file(archive)?;
            found?.then_some(program).with_context(|| format!("its image has no {name}"))
        })
        .await?
    }
}

fn missing(program: &str, why: anyhow::Error) -> anyhow::Error {
    Refusal::new(format!(
        "reading objects needs {program}, which is not on PATH, does not run here, and cannot be taken from the backup's \
         image ({why:#}). Put it on PATH"
    ))
    .into()
}

/// Looks through each blob of an OCI archive, since only the layers are tar files.
fn extract(archive: &Path, name: &str, to: &Path) -> Result<bool> {
    for blob in tar::Archive::new(fs::File::open(archive)?).entries_with_seek()? {
        let mut blob = BufReader::new(blob?);
        let layer: Box<dyn Read> = match blob.fill_buf()? {
            [0x1f, 0x8b, ..] => Box::new(flate2::bufread::GzDecoder::new(blob)),
            [0x28, 0xb5, ..] => Box::new(zstd::Decoder::with_buffer(blob)?),
            _ => Box::new(blob),
        };
        for mut file in tar::Archive::new(layer).entries()?.map_while(Result::ok) {
            if file.header().entry_type().is_file() && file.path()?.ends_with(Path::new("bin").join(name)) {
                io::copy(&mut file, &mut fs::OpenOptions::new().write(true).create_new(true).mode(0o700).open(to)?)?;
                return Ok(true);
            }
        }
    }
    Ok(false)
}
