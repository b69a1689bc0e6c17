//! Which secrets each host is to get, and where they come from.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Context, Result, ensure};

use super::machine::{Machine, repository_secrets, secret_paths};
use crate::{
    backup::plain_location,
    base::{Usage, refuse, refuse_unless},
    config::{Config, Password, Role, Version, sha256},
    remote::input,
    supply::registry::Login,
};

/// Contents by their paths on a host.
#[derive(Clone, Default)]
pub struct Secrets(BTreeMap<String, Vec<u8>>);

impl Secrets {
    /// Those of `--secret`.
    pub fn read(given: &[(String, PathBuf)], config: &Config, version: Version) -> Result<Self> {
        let mut named = Vec::from_iter(config.downloads().login_files());
        if let Some(node) = config.nodes().iter().find(|node| node.role == Role::ControlPlane) {
            named.extend(repository_secrets(&config.settings_of(node, version)?));
        }
        let mut secrets = Self::default();
        for (path, file) in given {
            let keys = "backup.passwordFile, backup.environmentFile or a registry's loginFile";
            ensure!(named.contains(path), Usage(format!("--secret names {path}, which is not {keys} in the config")));
            let content = std::fs::read(file).with_context(|| Usage(format!("cannot read {}", file.display())))?;
            if config.downloads().login_files().any(|it| it == *path) {
                Login::parse(path, &content)?;
            }
            secrets.0.insert(path.clone(), content);
        }
        Ok(secrets)
    }

    /// The paths of those that the host lacks, or has with another content than the given one.
    pub fn due_on(&self, host: &Machine, config: &Config) -> Vec<String> {
        let is_due = |path: &String| match (host.facts.checksums.get(path), self.0.get(path)) {
            (Some(own), Some(given)) => *own != sha256(given),
            (own, _) => own.is_none(),
        };
        secret_paths(&host.settings, config).into_iter().filter(is_due).collect()
    }

    /// With those that were not given, from hosts that have them.
    pub async fn completed(&self, hosts: &[Machine], config: &Config) -> Result<Self> {
        let mut all = self.clone();
        for host in hosts.iter().filter(|host| host.is_selected) {
            require_old_repository_to_open(host, config)?;
            for path in &host.needs.secrets {
                if all.0.contains_key(path) {
                    continue;
                }
                let Some(holder) = hosts.iter().find(|host| host.facts.checksums.contains_key(path)) else {
                    refuse!("{} lacks {path}, which the config names; send it with --secret {path}=FILE", host.name())
                };
                all.0.insert(path.clone(), holder.remote.run(r#"cat "$1""#, &[path], || input("")).await?.into());
            }
        }
        Ok(all)
    }

    pub fn get(&self, path: &str) -> Option<&Vec<u8>> {
        self.0.get(path)
    }

    pub fn due_for(&self, host: &Machine) -> BTreeMap<String, Vec<u8>> {
        self.0.clone().into_iter().filter(|(path, _)| host.needs.secrets.contains(path)).collect()
    }
}

/// The host's may be the only copy of the password of the repository that has all the backups.
fn require_old_repository_to_open(host: &Machine, config: &Config) -> Result<()> {
    let Some((old, new)) = host.applied.as_ref().and_then(|it| it.backup()).zip(config.backup()) else { return Ok(()) };
    let Some(Password::File(path)) = &old.password else { return Ok(()) };
    let is_replaced = host.facts.has(path) && host.needs.secrets.iter().any(|own| path.as_os_str() == own.as_str());
    refuse_unless!(
        !is_replaced || plain_location(&old.repository) == plain_location(&new.repository),
        "{} has the password of the repository that is used now, and would be lost; give the new repository another \
         backup.passwordFile",
        path.display()
    );
    Ok(())
}
