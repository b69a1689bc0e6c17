//! Keeps the kubelet from deleting a bundle's images when the disk fills, since the host could not pull them again.

use std::{path::Path, time::Duration};

use anyhow::Result;

use crate::host::{Host, process::Run};

const PINNED: &str = "io.cri-containerd.pinned";
/// Tells our pins from those of containerd and of the owner.
const OURS: &str = "controlplane-agent/pinned";

/// Pins these images, and frees those of earlier bundles.
pub async fn pin_only(host: &Host, socket: &Path, images: &[String]) -> Result<()> {
    let ctr = async |arguments: &[&str]| {
        let mut ctr = host.command("ctr")?;
        ctr.arg("--address").arg(socket).args(["-n", "k8s.io", "images"]).args(arguments);
        anyhow::Ok(String::from_utf8(ctr.run(Duration::from_secs(60)).await?)?)
    };
    let before = ctr(&["list", "--quiet", &format!("labels.\"{OURS}\"")]).await?;
    for image in images.iter().filter(|image| !before.lines().any(|pinned| pinned == *image)) {
        ctr(&["label", image, &format!("{PINNED}=pinned"), &format!("{OURS}=true")]).await?;
    }
    for image in before.lines().filter(|pinned| !images.iter().any(|image| image == pinned)) {
        // An empty value removes a label.
        ctr(&["label", image, &format!("{PINNED}="), &format!("{OURS}=")]).await?;
    }
    Ok(())
}
