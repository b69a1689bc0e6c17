//! An upgrade leaves encryption at rest off, and notes that it is wanted. A rotation turns it on after the last host.

use anyhow::Result;

use crate::{
    driver::{Recovery, Step, Work},
    etcd::{
        Cluster,
        records::{ENCRYPTION, EncryptionRecord},
    },
    fleet::Session,
};

/// What the record in etcd must say of the config.
#[derive(Clone, Copy, Debug)]
pub enum Note {
    Wanted,
    NoLongerWanted,
}

pub async fn due_note(session: &Session, cluster: &Cluster) -> Result<Option<Note>> {
    let (api, store) = (&session.settings.api_server, session.etcd()?.store(cluster));
    if api.encrypt_secrets {
        return Ok(api.awaits_encryption.then_some(Note::Wanted));
    }
    let record: Option<EncryptionRecord> = store.get(ENCRYPTION).await?;
    Ok(record.is_some_and(|it| it.sealed_key.is_empty()).then_some(Note::NoLongerWanted))
}

/// It comes before this host counts as upgraded, which would let a host with version 0.1.0 write with its own key.
pub fn record(note: Note) -> Step {
    let description = match note {
        Note::Wanted => "record that encryption is to be turned on, by a rotation after the last host",
        Note::NoLongerWanted => "record that encryption stays off",
    };
    Step::new("note-encryption", description, Recovery::Harmless, async move |Work { session, .. }| {
        let store = session.store().await?;
        match note {
            Note::Wanted => {
                store.put(ENCRYPTION, &store.get::<EncryptionRecord>(ENCRYPTION).await?.unwrap_or_default()).await
            }
            Note::NoLongerWanted => store.delete::<EncryptionRecord>(ENCRYPTION).await,
        }
    })
}
