//! Turning encryption at rest on, in two rounds: every API server learns to read with the key, and only then does any
//! write with it. So a rollback of either round leaves every Secret readable.

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::{
    base::{events, refuse_unless, retry},
    config::paths,
    driver::{Recovery, Step, Work},
    etcd::{
        Cluster,
        records::{ENCRYPTION, EncryptionRecord},
    },
    fleet::{Rollout, Session, rotation::Progress},
    host::File,
    kubeadm::static_pod::API_SERVER,
    node::{running, target::Target},
    pki,
};

#[derive(Clone, Debug)]
pub enum Round {
    Read(EncryptionRecord),
    Write,
}

fn is_first_round(session: &Session) -> Result<bool> {
    let lacks_flag =
        running::pod(session.host(), API_SERVER)?.is_some_and(|it| it.flag("encryption-provider-config").is_none());
    Ok(session.settings.api_server.encrypt_secrets && lacks_flag)
}

fn give_key(target: &mut Target, key: &[u8], encrypts: bool) -> Result<()> {
    let text = pki::encryption_config(key, encrypts)?;
    target.material.entry(paths::ENCRYPTION_CONFIG.into()).or_insert(File::private("")).content = text.into();
    Ok(())
}

/// So that the host's files can be checked before the lock is taken. `choose` replaces this key.
pub fn give_provisional_key(session: &Session, target: &mut Target) -> Result<()> {
    let lacks_key = !target.material.contains_key(Path::new(paths::ENCRYPTION_CONFIG));
    if lacks_key && is_first_round(session)? { give_key(target, &pki::random(32), false) } else { Ok(()) }
}

/// Without a quorum there is no shared key to be had, unless an interrupted run has left it here.
pub fn require_given_key(session: &Session) -> Result<()> {
    let own = session.host().read(paths::ENCRYPTION_CONFIG)?.and_then(|file| pki::encryption_keys(&file.content));
    refuse_unless!(
        !is_first_round(session)? || own.is_some_and(|(_, writes)| writes.is_empty()),
        "encryption cannot be turned on while etcd has no quorum; follow `agent status` first, or set \
         apiServer.encryptSecrets to false"
    );
    Ok(())
}

/// Under the lock. Gives the target this host's encryption config, if a round is due here.
pub async fn choose(session: &Session, cluster: &Cluster, target: &mut Target) -> Result<Option<Round>> {
    if !session.settings.api_server.encrypt_secrets {
        return Ok(None);
    }
    let stored: Option<EncryptionRecord> = session.etcd()?.store(cluster).get(ENCRYPTION).await?;
    let is_first = is_first_round(session)?;
    if stored.is_none() && !is_first {
        return Ok(None);
    }
    let rotation = Progress::read(session, cluster).await?;
    refuse_unless!(
        !is_first || rotation.is_none_or(|it| it.has_ended()),
        "encryption cannot be turned on during a rotation; first end that, or set apiServer.encryptSecrets to false"
    );
    let seal = pki::sealing_key(&session.credentials)?;
    let new = || {
        anyhow::Ok(EncryptionRecord {
            sealed_key: hex::encode(pki::seal(&seal, &pki::random(32))?),
            ..Default::default()
        })
    };
    let record = stored.map_or_else(new, Ok)?;
    let key = || {
        let key = pki::unseal(&seal, &hex::decode(&record.sealed_key)?);
        key.context("this host's sa.key is not that of the host that made the encryption key; see `agent status`")
    };
    if is_first {
        give_key(target, &key()?, false)?;
        return Ok(Some(Round::Read(record)));
    }
    let own = target.material.get(Path::new(paths::ENCRYPTION_CONFIG)).map(|file| file.content.as_slice());
    if own.and_then(pki::encryption_keys).is_none_or(|(_, writes)| !writes.is_empty()) {
        return Ok((!record.is_finished).then_some(Round::Write));
    }
    let rollout = Rollout::read(session, cluster).await?;
    let is_as_given = own == Some(pki::encryption_config(&key()?, false)?.as_bytes());
    if !(is_as_given && rollout.is_done_here && rollout.is_done_elsewhere) {
        return Ok(None);
    }
    give_key(target, &key()?, true)?;
    Ok(Some(Round::Write))
}

pub fn share_key(record: EncryptionRecord) -> Step {
    let description = "store the new encryption key for the other hosts, sealed";
    Step::new("share-key", description, Recovery::Harmless, async move |Work { session, .. }| {
        session.confirm_lock().await?;
        session.store().await?.put(ENCRYPTION, &record).await
    })
}

/// After this host has begun to write with the key.
pub fn encrypt_stored() -> Step {
    let description = "encrypt the stored Secrets, once every API server writes with the key";
    Step::new("encrypt-secrets", description, Recovery::Keep, async |Work { session, .. }| {
        let (cluster, store) = (session.held_cluster().await?, session.store().await?);
        let mut record: EncryptionRecord =
            store.get(ENCRYPTION).await?.context("the encryption key's record is gone")?;
        if !record.writers.contains(&session.settings.node.etcd_name) {
            record.writers.push(session.settings.node.etcd_name.clone());
        }
        record.is_finished = cluster.members.iter().all(|member| record.writers.contains(&member.name));
        if record.is_finished {
            let api = session.api().await?;
            let path = |secret: Value| {
                let text = |key: &str| secret["metadata"][key].as_str().unwrap_or_default().to_owned();
                format!("/api/v1/namespaces/{}/secrets/{}", text("namespace"), text("name"))
            };
            for path in api.list_parts("/api/v1/secrets", path).await? {
                // The API server stores an object again if it was not under the first key, also with no change.
                let rewrite = async || match api.merge(&path, &json!({})).await {
                    Err(_) if api.get::<Value>(&path).await?.is_none() => Ok(()),
                    other => other.map(drop),
                };
                retry("the API server to store a Secret again", rewrite).await?;
            }
        } else {
            events::note("run `agent upgrade` once more on the other control-plane hosts, so that they encrypt too");
        }
        store.put(ENCRYPTION, &record).await
    })
}
