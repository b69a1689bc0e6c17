//! Proof that a backup restores: its snapshot is served by a throwaway etcd and read back. Nothing live is touched.

use std::{collections::BTreeMap, fmt, path::Path};

use anyhow::{Context, Result, ensure};
use etcd_client::{Client, GetOptions};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::Value;

use super::{Contents, Fault, SNAPSHOT_FILE, collect};
use crate::{
    config::{paths, yaml},
    etcd::{
        snapshot::{self, Restore},
        throwaway::Throwaway,
        tools::Job,
    },
    host::FileSet,
    pki,
};

const PAGE: i64 = 5000;
const SECRETS: &str = "/registry/secrets/";

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Drill {
    pub revision: i64,
    /// Objects by resource, as in `pods` or `widgets.example.com`.
    pub kinds: BTreeMap<String, u64>,
    pub secret: Secret,
}

/// What came of reading the most recently written Secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Secret {
    Decrypted,
    NotEncrypted,
    /// By a provider, such as KMS, that only the API server can open.
    Unchecked,
    None,
}

impl fmt::Display for Secret {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Decrypted => "a Secret decrypts with the backup's key",
            Self::NotEncrypted => "Secrets are stored without encryption",
            Self::Unchecked => "Secrets were not checked: their encryption provider cannot be opened offline",
            Self::None => "there is no Secret to decrypt",
        })
    }
}

/// `scratch` is the private folder that `contents` was fetched into. It needs room for one more copy of the snapshot.
pub async fn run(scratch: impl AsRef<Path>, contents: &Contents, now: Timestamp) -> Result<Drill> {
    check_pki(contents, now).context("the backup's PKI is not usable")?;
    let snapshot = scratch.as_ref().join(SNAPSHOT_FILE);
    let revision = snapshot::revision(&snapshot)?;

    let dir = tempfile::tempdir_in(&scratch).context("cannot create a folder for the drill")?;
    let mut etcd = Throwaway::prepare(Job::Read.find(snapshot::cluster_version(&snapshot).ok()).await?, dir.path())?;
    let (data_dir, peer_url) = (&etcd.data_dir(), &etcd.peer_url());
    let restore = Restore { snapshot: &snapshot, data_dir, name: Throwaway::NAME, peer_url, bump: 0, may_move: false };
    snapshot::restore(&restore).await?;
    let drill = read_back(&mut etcd.start(&[]).await?, &contents.files).await;
    etcd.stop().await?;

    let drill = drill?;
    if drill.revision != revision {
        return Err(anyhow::anyhow!("etcd serves revision {}, not {revision}", drill.revision).context(Fault::Damaged));
    }
    Ok(drill)
}

/// What the drill checks of the keys, without starting an etcd. `files` are those that the restored host will have.
pub fn check_keys(snapshot: &Path, contents: &Contents, files: &FileSet, now: Timestamp) -> Result<()> {
    check_pki(contents, now).context("the backup's PKI is not usable")?;
    let secret = snapshot::last_written(snapshot, SECRETS)?;
    secret.map_or(Ok(()), |secret| open_secret(files, &secret.key, &secret.value).map(drop))
}

/// The ClusterConfiguration that kubeadm had uploaded, read from the snapshot without starting an etcd.
pub fn kubeadm_config(snapshot: &Path) -> Result<Option<Value>> {
    #[derive(prost::Message)]
    struct Envelope {
        #[prost(message, optional, tag = "2")]
        object: Option<ConfigMap>,
    }
    #[derive(Clone, PartialEq, prost::Message)]
    struct ConfigMap {
        #[prost(btree_map = "string, string", tag = "2")]
        data: BTreeMap<String, String>,
    }
    let stored = snapshot::last_written(snapshot, "/registry/configmaps/kube-system/kubeadm-config")?;
    let envelope = stored.and_then(|it| <Envelope as prost::Message>::decode(it.value.strip_prefix(b"k8s\0")?).ok());
    Ok(envelope.and_then(|it| yaml::parse(it.object?.data.get("ClusterConfiguration")?.as_bytes()).ok()))
}

fn check_pki(contents: &Contents, now: Timestamp) -> Result<()> {
    let require = |path: &Path| contents.files.get(path).with_context(|| format!("it lacks {}", path.display()));
    for name in ["etcd/ca.crt", "front-proxy-ca.crt", "sa.key", "sa.pub"] {
        require(&Path::new(paths::PKI).join(name))?;
    }
    let pin = pki::ca_pin(&require(Path::new(paths::CA_CERT))?.content)?;
    ensure!(contents.manifest.iter().all(|manifest| manifest.ca_pin == pin), "its CA is not the one in its manifest");
    pki::check_authorities(&contents.files, now)
}

async fn read_back(client: &mut Client, files: &FileSet) -> Result<Drill> {
    let mut drill = Drill { revision: 0, kinds: BTreeMap::new(), secret: Secret::None };
    let mut newest_secret = None;
    let mut from = vec![0];
    loop {
        let options = GetOptions::new().with_from_key().with_keys_only().with_limit(PAGE);
        let page = client.get(from, Some(options)).await.context("cannot read the restored keys")?;
        drill.revision = page.header().map_or(0, |header| header.revision());
        for pair in page.kvs() {
            *drill.kinds.entry(kind(&String::from_utf8_lossy(pair.key()))).or_default() += 1;
            if pair.key().starts_with(SECRETS.as_bytes()) {
                newest_secret = newest_secret.max(Some((pair.mod_revision(), pair.key().to_vec())));
            }
        }
        match page.kvs().last() {
            Some(last) if page.more() => from = [last.key(), &[0]].concat(),
            _ => break,
        }
    }
    // The newest, as it shows the key that is in use.
    if let Some((_, key)) = newest_secret {
        let found = client.get(key.clone(), None).await.context("cannot read a restored Secret")?;
        let value = found.kvs().first().context("a restored Secret is missing")?.value();
        drill.secret = open_secret(files, &key, value)?;
    }
    Ok(drill)
}

fn open_secret(files: &FileSet, key: &[u8], value: &[u8]) -> Result<Secret> {
    if !value.starts_with(b"k8s:enc:") {
        return Ok(Secret::NotEncrypted);
    }
    let path = collect::encryption_config_path(files)?;
    let config =
        files.get(&path).with_context(|| format!("Secrets are encrypted, and the backup lacks {}", path.display()))?;
    let plain = pki::decrypt_stored(&config.content, key, value).context("the backup's Secrets do not decrypt")?;
    Ok(if plain.is_some() { Secret::Decrypted } else { Secret::Unchecked })
}

fn kind(key: &str) -> String {
    let parts: Vec<_> = key.splitn(5, '/').collect();
    match parts[..] {
        ["", "registry", "minions", ..] => "nodes".into(),
        ["", "registry", "services", "endpoints", ..] => "endpoints".into(),
        ["", "registry", group, resource, _] if group.contains('.') => format!("{resource}.{group}"),
        ["", "registry", resource, ..] => resource.into(),
        _ => "other".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_counted_under_kubectls_names() {
        for (key, expected) in [
            ("/registry/pods/default/web", "pods"),
            ("/registry/minions/cp1", "nodes"),
            ("/registry/services/specs/default/web", "services"),
            ("/registry/services/endpoints/default/web", "endpoints"),
            ("/registry/example.com/widgets/default/one", "widgets.example.com"),
            ("compact_rev_key", "other"),
        ] {
            assert_eq!(kind(key), expected);
        }
    }
}
