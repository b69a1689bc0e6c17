//! `--kubeconfig-out`.

use std::{io::Write, path::Path};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::{
    base::{Usage, refuse_unless},
    config::{Config, yaml},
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

pub fn write(path: &Path, kubeconfig: &Value) -> Result<()> {
    let mut file = draft(path)?;
    file.write_all(yaml::to_string(kubeconfig)?.as_bytes())?;
    file.persist(path).map(drop).with_context(|| format!("cannot write {}", path.display()))
}
