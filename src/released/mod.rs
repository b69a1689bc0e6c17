//! Tests against files that a released build wrote on lab hosts. They are never edited: a new format adds a folder.

mod f718c52;

use std::path::Path;

use secrecy::ExposeSecret;
use serde::de::DeserializeOwned;
use tempfile::TempDir;

use crate::{
    base::versioned,
    cluster::ticket::Ticket,
    config::{Role, Settings, paths, sha256},
    etcd::records::{BackupRecord, HostRecord, RolloutRecord},
    host::{File, Host},
    node::{Intent, Lifecycle, Restoring, Stage, journal, rollback, state},
};

macro_rules! fixture {
    ($name:literal) => {
        include_str!(concat!("c4009f9/", $name))
    };
}

fn host_with(files: &[(&str, &str)]) -> (TempDir, Host) {
    let root = tempfile::tempdir().unwrap();
    let host = Host::open(root.path()).unwrap();
    for (path, text) in files {
        host.write(path, &File::private(*text)).unwrap();
    }
    (root, host)
}

/// The file is the output of `etcdctl get --prefix`.
fn record<R: DeserializeOwned>(name: &str) -> R {
    let value = fixture!("records.txt").lines().skip_while(|line| !line.ends_with(name)).nth(1).unwrap();
    versioned::read(name, value.as_bytes(), 1).unwrap()
}

#[test]
fn a_journal_gives_the_operation_and_how_far_it_came() {
    let restoring = Restoring::of("5b980146c98f90abc05c561d583daba3c8228840275b00aada6713110da4ba73");
    for (text, intent) in [
        (fixture!("journal-join.json"), Intent::Join),
        (fixture!("journal-restore.json"), Intent::restore(restoring).at(Stage::Placing)),
        (fixture!("journal-upgrade.json"), Intent::Upgrade { is_swapping: true }),
    ] {
        let (_root, host) = host_with(&[(journal::PATH, text)]);
        assert_eq!(Lifecycle::read(&host).unwrap(), Lifecycle::Interrupted(intent));
    }
}

#[test]
fn the_rollback_files_are_those_that_the_host_state_of_their_time_lists() {
    let (_root, host) = host_with(&[(rollback::PATH, fixture!("rollback.json")), (state::PATH, fixture!("host.json"))]);
    let (files, manifest) = (rollback::read(&host).unwrap().files, paths::manifest("kube-apiserver"));
    let saved = |path: &Path| files[path].as_ref().unwrap();
    let hash = sha256(&saved(manifest.as_ref()).content);
    assert_eq!(state::HostState::parse(saved(state::PATH.as_ref())).unwrap().files[Path::new(&manifest)], hash);
    assert_ne!(state::HostState::load(&host).unwrap().files[Path::new(&manifest)], hash);
}

/// If this fails after a config key was added, every host would show drift. Skip the key while it has its default.
#[test]
fn the_same_config_has_the_same_digest() {
    let settings = Settings::for_tests(fixture!("agent.yaml"), "cp1");
    assert_eq!(record::<HostRecord>("hosts/cp1"), HostRecord::of(&settings));
    assert!(RolloutRecord::of(&settings, Some(record("rollouts/current"))).finished);
}

#[test]
fn the_records_of_a_backup_and_its_drill_name_it() {
    for name in ["backups/last", "backups/drill"] {
        assert!(record::<BackupRecord>(name).id.starts_with("e6a41263"));
    }
}

#[test]
fn a_ticket_has_its_role_token_and_key() {
    let ticket = Ticket::parse(fixture!("ticket.yaml").as_bytes()).unwrap();
    assert_eq!((ticket.role, ticket.token.expose_secret()), (Role::ControlPlane, "1ba4b5.5cc8d8565ad806d9"));
    assert!(ticket.certificate_key.unwrap().expose_secret().starts_with("2e1297ca"));
}
