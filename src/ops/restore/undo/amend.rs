//! Writes the kept objects and the protected volumes into the snapshot, before any controller can see it.

use std::{collections::BTreeSet, path::Path};

use anyhow::{Context, Result};

use super::{Decided, inventory::Values};
use crate::{
    archive::{Id, outline},
    base::{refuse, refuse_unless},
    etcd::snapshot::{self, keys::KeyValue, rewrite::Rewrite},
    host::FileSet,
    kubeadm::static_pod::API_SERVER,
    node::target::Target,
    pki,
};

/// The encryption config that the restored API server will have. `None` if it will have none.
pub fn encryption(target: &Target) -> Result<Option<Vec<u8>>> {
    if target.pod(API_SERVER)?.flag("encryption-provider-config").is_none() {
        return Ok(None);
    }
    let path = crate::backup::encryption_config_path(&target.files)?;
    let find = |files: &FileSet| files.get(&path).map(|file| file.content.clone());
    Ok(find(&target.files).or(find(&target.material)))
}

/// The new value of each key that changes, without its revision.
pub fn changes(
    decided: &Decided,
    then: &Values,
    now: Option<&Values>,
    encryption: Option<&[u8]>,
) -> Result<Vec<KeyValue>> {
    let carried = BTreeSet::from_iter(decided.carried.keys());
    let protected = decided.protections.iter().map(|it| &it.finding.id);
    let mut changes = then.get(&carried.iter().copied().chain(protected).collect())?;
    for (_, stored) in changes.iter_mut().filter(|(id, _)| carried.contains(id)) {
        *stored = KeyValue { key: std::mem::take(&mut stored.key), ..KeyValue::default() };
    }
    for (id, stored) in now.map(|now| now.get(&carried)).transpose()?.into_iter().flatten() {
        require_readable(&id, &stored, encryption)?;
        changes.insert(id, stored);
    }
    for protection in &decided.protections {
        let id = &protection.finding.id;
        let stored = changes.get_mut(id).with_context(|| format!("{id} is not stored"))?;
        let edit = |plain: &[u8]| outline::patched(plain, &protection.patch);
        stored.value = pki::edit_stored(encryption.unwrap_or_default(), &stored.key, &stored.value, edit)
            .with_context(|| format!("cannot protect {id}"))?;
    }
    Ok(changes.into_values().collect())
}

/// One value that the API server cannot decrypt makes every list of its kind fail.
fn require_readable(id: &Id, stored: &KeyValue, encryption: Option<&[u8]>) -> Result<()> {
    let Some(rest) = stored.value.strip_prefix(b"k8s:enc:") else { return Ok(()) };
    let problem = "is encrypted with a key that the restored cluster will not have. Drop --old-keys if you have passed it. \
                   Otherwise keep less, and bring it back afterwards with `agent undelete --at`";
    match encryption.map(|config| (config, pki::decrypt_stored(config, &stored.key, &stored.value))) {
        Some((_, Ok(Some(_)))) => {}
        Some((config, Ok(None))) => refuse_unless!(pki::has_kms_of(config, rest), "{} {problem}", id.arguments()),
        _ => refuse!("{} {problem}", id.arguments()),
    }
    Ok(())
}

/// They become one revision above `highest`, so that no client can have seen it with other content.
pub fn write(snapshot: &Path, mut changes: Vec<KeyValue>, highest: i64) -> Result<()> {
    let (revision, result) = (snapshot::revision(snapshot)?.max(highest) + 1, snapshot.with_extension("amended"));
    changes.iter_mut().for_each(|change| change.mod_revision = revision);
    let mut rewrite = Rewrite::start(snapshot, revision, &result)?;
    rewrite.add(revision, &changes, &[])?;
    rewrite.finish()?;
    Ok(std::fs::rename(result, snapshot)?)
}
