//! Where the decoder gets its `etcd` and its `kube-apiserver`: most hosts have them only in containers.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::{Archive, State};
use crate::{
    base::{Refusal, events},
    config::Version,
    host::process,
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
        // During a trial the program is newer than the cluster.
        let program = StaticPod::among(&state.contents.files, API_SERVER).ok().and_then(|pod| pod.version());
        let minor = program.or(state.place.base.kubernetes_version).map_or(0, |version| version.minor);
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

    /// From the image that the backup's manifest names.
    async fn unpack(&self, state: &State, name: &'static str, dir: &Path, may_pull: bool) -> Result<PathBuf> {
        let pod = StaticPod::among(&state.contents.files, name)?;
        let (image, runtime) = (pod.images().next().context("it has no image")?, self.session.runtime().await?);
        if may_pull && !runtime.has_image(image).await? {
            events::note(format!("pulling {image}"));
            runtime.pull(image).await?;
        }
        let socket = &self.session.settings.node.cri_socket;
        self.session.host().program_of_image(socket, image, name, &self.staging, dir).await
    }
}

fn missing(program: &str, why: anyhow::Error) -> anyhow::Error {
    Refusal::new(format!(
        "reading objects needs {program}, which is not on PATH, does not run here, and cannot be taken from the backup's \
         image ({why:#}). Put it on PATH"
    ))
    .into()
}
