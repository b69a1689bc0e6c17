//! `--kubeconfig-out`.

use std::{io::Write, path::Path};

use anyhow::{Context, Result};
use serde_json::Value;

use super::rollout::Rollout;
use crate::{
    base::{Usage, clock, refuse_unless},
    config::{Config, paths, yaml},
    pki,
    remote::input,
};

/// It may be the operator's only key to other clusters.
pub fn check(path: &Path, config: &Config) -> Result<()> {
    draft(path).with_context(|| Usage(format!("cannot write to the folder of {}", path.display())))?;
    let Some(text) = std::fs::read(path).ok().filter(|text| !text.is_empty()) else { return Ok(()) };
    let own: Value = yaml::parse(&text).unwrap_or_default();
    let is_single = |list: &str| own[list].as_array().is_some_and(|entries| entries.len() == 1);
    refuse_unless!(
        is_single("clusters") && is_single("users") && own["clusters"][0]["name"] == config.cluster_name(),
        "{} has more than a kubeconfig of `{}`, which would be lost; name another file",
        path.display(),
        config.cluster_name()
    );
    Ok(())
}

/// Only its owner can read it.
fn draft(path: &Path) -> std::io::Result<tempfile::NamedTempFile> {
    tempfile::NamedTempFile::new_in(std::path::absolute(path)?.parent().unwrap_or(path))
}

/// Each new kubeconfig is one more that only a rotation revokes, so the file stays while it is good.
pub async fn refresh(path: &Path, rollout: &Rollout<'_>) -> Result<()> {
    let helper = rollout.helper.get();
    let bundle: Vec<u8> = helper.remote.run(r#"cat "$1""#, &[paths::CA_CERT], || input("")).await?.into();
    let (user, server) = (format!("{}-admin", helper.settings.cluster_name), helper.settings.endpoint.url());
    if std::fs::read(path).is_ok_and(|own| pki::is_current_kubeconfig(&own, &user, &server, &bundle, clock::now())) {
        return Ok(());
    }
    write(path, &rollout.ask_helper(&["kubeconfig"]).await?)
}

fn write(path: &Path, kubeconfig: &Value) -> Result<()> {
    let mut file = draft(path)?;
    file.write_all(yaml::to_string(kubeconfig)?.as_bytes())?;
    file.persist(path).map(drop).with_context(|| format!("cannot write {}", path.display()))
}
