//! What the release 0.1.0 wrote. `snapshots.json` is restic's listing of three backups and a pin. That file and
//! `api-servers.json` have their tests beside the code that reads them.

use super::host_with;
use crate::{
    config::{Version, paths},
    host::File,
    node::{
        Intent, Lifecycle, Replay, Restoring, Stage, history,
        journal::{self, Journal, Outcome},
    },
    pki::{Key, Lineage, Phase},
    remote::parcel::Receipts,
    supply::{Package, append, bundle::Bundle},
};

const BACKUP: &str = "c1da287c83bd832c2475332f2a22ebbf8ad06a7213f77c30c8070bd5bc28eef6";

#[test]
fn a_journal_gives_the_same_intent_before_and_after_it_is_saved_in_the_new_format() {
    let restore = |replay| Intent::restore(Restoring { replay, keeps_keys: true, ..Restoring::of(BACKUP) });
    for (text, intent) in [
        (include_str!("journal-renew.json"), Intent::Renew),
        (include_str!("journal-restore-revision.json"), restore(Replay::ToRevision(482)).at(Stage::Placing)),
        (include_str!("journal-restore-snapshot.json"), restore(Replay::Nothing).at(Stage::Placing)),
    ] {
        let (_root, host) = host_with(&[(journal::PATH, text)]);
        assert_eq!(Lifecycle::read(&host).unwrap(), Lifecycle::Interrupted(intent.clone()));
        assert_eq!(host.require(journal::PATH).unwrap(), text.as_bytes());

        Journal::load(&host).unwrap().unwrap().save(&host).unwrap();
        let [old, new] = [text.into(), host.require(journal::PATH).unwrap()]
            .map(|json| serde_json::from_slice::<serde_json::Value>(&json).unwrap());
        assert_eq!(new["version"], 2);
        for field in ["operation", "config", "started", "outcome", "steps"] {
            assert_eq!(new[field], old[field], "{field}");
        }
        assert_eq!(Lifecycle::read(&host).unwrap(), Lifecycle::Interrupted(intent));
    }
}

#[test]
fn a_finished_journal_leaves_nothing_to_finish() {
    let journal = Journal::parse(include_bytes!("journal-bootstrap.json")).unwrap();
    assert_eq!((journal.outcome, journal.unfinished()), (Outcome::Done, None));
}

#[test]
fn the_record_of_a_rotation_says_what_was_rotated() {
    let files = [(paths::LINEAGE.into(), File::private(include_str!("rotation.json")))].into();
    let rotation = Lineage::among(&files).unwrap().rotation.unwrap();
    assert_eq!((rotation.phase, rotation.keys), (Phase::Finish, [Key::Encryption].into()));
}

#[test]
fn the_receipts_have_the_version_of_each_package() {
    let packages = Receipts::parse(include_bytes!("packages.json")).unwrap().packages;
    assert_eq!((packages.len(), &*packages[&Package::CniPlugins]), (8, "1.1.1"));
}

#[test]
fn an_entry_of_the_log_has_its_command_and_its_outcome() {
    let (_root, host) = host_with(&[(&format!("{}/1.json", history::DIR), include_str!("log.json"))]);
    let entry = history::read(&host, 1).unwrap().remove(0);
    assert_eq!((entry.command, entry.outcome), (format!("backup pin {BACKUP}"), history::Outcome::Done));
}

/// The files themselves are left empty: opening a bundle does not read them.
#[test]
fn the_index_of_a_bundle_names_its_files() {
    let (index, file) = (include_bytes!("bundle.json"), tempfile::NamedTempFile::new().unwrap());
    let mut archive = tar::Builder::new(file.as_file());
    append(&mut archive, "bundle.json", index.len() as u64, &index[..]).unwrap();
    for name in serde_json::from_slice::<serde_json::Value>(index).unwrap()["files"].as_object().unwrap().keys() {
        append(&mut archive, name, 0, &[][..]).unwrap();
    }
    archive.finish().unwrap();
    let bundle = Bundle::open(file.path()).unwrap();
    assert_eq!(bundle.kubernetes_version, Version::new(1, 33, 4));
    assert!(bundle.files["amd64/agent"].sha256.starts_with("24ffb64a"));
}
