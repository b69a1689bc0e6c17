//! The images that Kubernetes itself needs.

use std::{path::Path, time::Duration};

use anyhow::Result;
use tokio::process::Command;

use crate::{
    config::{Settings, paths},
    host::process::Run,
    kubeadm::{render, static_pod::CORE},
};

/// Of the pods' sandbox, in the config that containerd gets.
pub fn pause_image(settings: &Settings) -> String {
    format!("{}/pause:3.10", settings.images.kubernetes_repository.as_deref().unwrap_or("registry.k8s.io"))
}

pub async fn kubeadm_images(mut kubeadm: Command, settings: &Settings, scratch: &Path) -> Result<Vec<String>> {
    let input = scratch.join("kubeadm.yaml");
    std::fs::write(&input, &render::files(settings)?[Path::new(paths::KUBEADM_SHARED_CONFIG)].content)?;
    let listed = kubeadm.args(["config", "images", "list", "--config"]).arg(input).run(Duration::from_secs(60)).await?;
    Ok(String::from_utf8(listed)?.lines().map(String::from).chain([pause_image(settings)]).collect())
}

pub fn is_for_workers(image: &str) -> bool {
    !CORE.iter().any(|name| image.contains(&format!("/{name}:")))
}
