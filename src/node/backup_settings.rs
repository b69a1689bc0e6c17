//! The last valid `backup` section of the operator's file, and the one that named the repository before.
//!
//! That section counts without being applied. So when the file gets a typo, the applied config may name a repository that
//! was given up long ago.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Agent, Wanted};
use crate::{
    backup::plain_location,
    base::versioned,
    config::{Backup, Config, paths},
    host::Host,
};

const PATH: &str = "/var/lib/controlplane-agent/backup-settings.json";
const FORMAT: u32 = 1;

/// Each is the text of a config that has no other section.
#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    last: String,
    previous: Option<String>,
}

fn load(host: &Host) -> Result<Option<Stored>> {
    let stored = host.read(PATH)?.map(|file| versioned::read(PATH, &file.content, FORMAT)).transpose();
    Ok(stored.map_err(|error| error.with_remedy("delete it"))?)
}

fn parse(text: &str) -> Result<Config> {
    Ok(Config::parse(PATH, text.as_bytes())?)
}

fn section(config: &Config) -> Result<String> {
    let alone = Config::minimal(config.cluster_name(), "localhost")?.with_keys_of(config, &["backup"])?;
    Ok(String::from_utf8_lossy(alone.text()).into())
}

fn applied(host: &Host) -> Result<Option<Config>> {
    Ok(host.read(paths::APPLIED_CONFIG)?.and_then(|copy| Config::parse(paths::APPLIED_CONFIG, &copy.content).ok()))
}

fn place(config: &Config) -> Option<String> {
    config.backup().map(|backup| plain_location(&backup.repository))
}

/// The applied config, for a host whose own file is not valid.
pub(super) fn with_last_valid(host: &Host, applied: Config) -> Result<Config> {
    match load(host)? {
        Some(stored) => applied.with_keys_of(&parse(&stored.last)?, &["backup"]),
        None => Ok(applied),
    }
}

/// The settings of the last repository that this host has used, other than the one at `location`.
pub fn before(host: &Host, location: &str) -> Result<Option<Backup>> {
    let texts = load(host)?.into_iter().flat_map(|stored| [Some(stored.last), stored.previous]).flatten();
    let configs = texts.map(|text| parse(&text)).collect::<Result<Vec<_>>>()?;
    let mut all = configs.into_iter().chain(applied(host)?).filter_map(|config| config.backup());
    Ok(all.find(|backup| plain_location(&backup.repository) != location))
}

/// A config that is named on the command line is not the host's own.
pub fn note_wanted(agent: &Agent) -> Result<()> {
    match Wanted::in_our_format(agent) {
        Ok(Some(config)) if agent.options.config.is_none() && !agent.options.dry_run => note(&agent.host, &config),
        _ => Ok(()),
    }
}

/// Call it before that text replaces the applied config.
pub fn note_applying(host: &Host, text: &[u8]) -> Result<()> {
    let Ok(new) = Config::parse(paths::APPLIED_CONFIG, text) else { return Ok(()) };
    match applied(host)? {
        Some(old) if old.backup() != new.backup() => note(host, &new),
        _ => Ok(()),
    }
}

fn note(host: &Host, config: &Config) -> Result<()> {
    let (last, previous) = match load(host)? {
        Some(stored) => (Some(parse(&stored.last)?), stored.previous),
        None => (applied(host)?, None),
    };
    let Some(last) = last.filter(|last| last.backup() != config.backup()) else { return Ok(()) };
    let has_moved = place(&last).is_some() && place(&last) != place(config);
    let previous = if has_moved { Some(section(&last)?) } else { previous };
    let stored = Stored { version: FORMAT, last: section(config)?, previous };
    host.write_from(PATH, serde_json::to_vec(&stored)?.as_slice(), 0o600)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{host::File, node::Applied};

    fn config(repository: &str) -> String {
        format!("clusterName: a\nendpoint: a\nbackup: {{repository: {repository}, passwordFile: {repository}.key}}\n")
    }

    #[test]
    fn a_typo_does_not_bring_an_earlier_repository_back() {
        let root = tempfile::tempdir().unwrap();
        let agent = Agent::unattended(Host::open(root.path()).unwrap());
        let (host, write) = (&agent.host, |path, text: String| agent.host.write(path, &File::private(text)).unwrap());
        let in_force = || Applied::read(&agent).unwrap().for_other_hosts().unwrap().backup().unwrap().repository;
        let previous = |location| before(host, location).unwrap().map(|it| it.repository);
        write(paths::APPLIED_CONFIG, config("/old"));
        assert_eq!((previous("/old"), previous("/new")), (None, Some("/old".into())));

        write(paths::CONFIG, config("/new"));
        note_wanted(&agent).unwrap();
        write(paths::CONFIG, config("/new") + "profilling: true\n");
        note_wanted(&agent).unwrap();
        assert_eq!(in_force(), "/new");

        note_applying(host, config("/third").as_bytes()).unwrap();
        write(paths::APPLIED_CONFIG, config("/third"));
        assert_eq!((in_force(), previous("/third")), ("/third".into(), Some("/new".into())));
    }
}
