//! The rehearsal's own copies of `etcd` and `kube-apiserver`: those of the images that a real restore would run.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result, ensure};

use crate::{
    backup::SNAPSHOT_FILE,
    base::{events, first_line},
    driver::{Recovery, Step, Work},
    etcd::{snapshot, tools::Job},
    host::process,
    kubeadm::static_pod::{API_SERVER, ETCD},
    node::rehearsal::DIR,
};

pub fn copy_programs() -> Step {
    Step::new("copy-programs", "copy etcd and kube-apiserver out of their images", Recovery::Keep, async |work| {
        copy(work, ETCD).await?;
        copy(work, API_SERVER).await
    })
}

async fn copy(work: &Work, name: &'static str) -> Result<()> {
    let (host, path, pod) = (work.session.host(), format!("{DIR}/{name}"), work.target()?.pod(name)?);
    let (image, socket) =
        (pod.images().next().context("its manifest has no image")?, &work.session.settings.node.cri_socket);
    let from_image = async {
        let program = host.program_of_image(socket, image, name, &work.staging, work.staging.path()).await?;
        process::version(process::command(&program)?.arg("--version")).await.map(|_| program)
    };
    let program = match from_image.await {
        Ok(program) => program,
        // Only containerd can export an image, and a program in one may need the image's libraries.
        Err(error) => {
            let why = format!("{name} cannot be taken from {image} ({})", first_line(&error));
            let program = on_path(work, name).await.with_context(|| format!("{why}, so it must be on PATH"))?;
            events::warn(format!("{why}, so {} is used", program.display()));
            program
        }
    };
    host.write_from(path, fs::File::open(program)?, 0o700)
}

async fn on_path(work: &Work, name: &str) -> Result<PathBuf> {
    if name == ETCD {
        return Job::Read.find(snapshot::cluster_version(work.staging.path().join(SNAPSHOT_FILE)).ok()).await;
    }
    let wanted = work.session.settings.kubernetes_version;
    let named = process::find(format!("{name}-1.{}", wanted.minor));
    let mut command = process::command(named.unwrap_or(name.into()))?;
    let found = process::version(command.arg("--version")).await?;
    ensure!(found.minor == wanted.minor, "the one on PATH is {found}, and the backup needs {wanted}");
    Ok(command.as_std().get_program().into())
}
