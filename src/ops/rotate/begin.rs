//! Beginning a rotation: the new keys are made, and recorded in etcd.

use std::{collections::BTreeSet, path::Path};

use anyhow::{Context, Result};

use super::manifests;
use crate::{
    backup::Reason,
    base::{Usage, clock, events, refuse, refuse_unless, retry},
    config::paths,
    driver::{Plan, Proposal, Recovery, Step, Work},
    etcd::{
        Cluster,
        records::{CLUSTER, ClusterRecord, ENCRYPTION, EncryptionRecord},
    },
    fleet::{
        Session, outage, refusals,
        rotation::{NAME, OPERATION, Progress, is_interrupted},
    },
    host::{File, FileSet},
    node::Agent,
    pki::{self, Key, Lineage, Phase, Rotation, Sides},
    steps,
};

const LARGEST_FILE: u64 = 1 << 20;

pub async fn propose(agent: &Agent, asked: &BTreeSet<Key>, is_all: bool, from: Option<&Path>) -> Result<Proposal> {
    let session = Session::on_control_plane(agent, OPERATION)?;
    let brought = from.map(read_authorities).transpose()?.unwrap_or_default();
    let is_under_way = async |cluster: &Cluster| match Progress::read(&session, cluster).await? {
        Some(progress) => is_same_rotation(&progress, cluster, asked, is_all),
        None => Ok(false),
    };
    // Going on may be what brings the quorum back.
    if is_interrupted(&session)? || is_under_way(&session.held_cluster().await?).await? {
        return Ok(Proposal::idle(OPERATION, ""));
    }
    let cluster = session.lock_if_held(OPERATION).await?.held()?.clone();
    if is_under_way(&cluster).await? {
        return Ok(Proposal::idle(OPERATION, ""));
    }
    refuse_unless!(cluster.unhealthy_members().is_empty(), refusals::not_serving(&cluster.unhealthy_members()));
    let store = session.etcd()?.store(&cluster);
    refuse_unless!(
        store.get::<EncryptionRecord>(ENCRYPTION).await?.is_none_or(|record| record.is_finished),
        "encryption at rest is being turned on; first run `agent upgrade` on each control-plane host"
    );
    pki::check_authorities(&session.credentials, clock::now())?;
    manifests::require_usual_files(&session, asked)?;

    let (now, mut keys) = (clock::now(), asked.clone());
    let id = format!("{}-{}", now.strftime("%Y%m%d"), pki::random_hex(3));
    let mut sides = Sides::make(&session.settings, &keys, manifests::own_keys(&session, &keys)?, &brought, &id, now)?;
    if keys.contains(&Key::Encryption) && !sides.has_new_encryption() {
        const KMS: &str = "only a KMS encrypts here, and its keys are rotated in the KMS";
        refuse_unless!(is_all, "{KMS}; leave `encryption` out");
        events::note(KMS);
        keys.remove(&Key::Encryption);
        sides.old = manifests::own_keys(&session, &keys)?;
    }
    let turns_on = keys.contains(&Key::Encryption) && sides.old.encryption()?.is_off();
    let cluster_uid = match (store.get::<ClusterRecord>(CLUSTER).await?, Lineage::among(&session.credentials)?.rotation)
    {
        (Some(known), _) => known.uid,
        (None, Some(earlier)) => earlier.cluster_uid,
        (None, None) => pki::ca_pin(&session.host().require(paths::CA_CERT)?)?,
    };
    let rotation = Rotation {
        id,
        phase: Phase::Trust,
        started: now,
        cluster_uid,
        old_token_keys: sides.old.token_keys(),
        new_token_keys: sides.new.token_keys(),
        keeps_encryption_keys: false,
        keys,
    };
    let sealed = pki::seal(&pki::sealing_key(&session.credentials)?, &serde_json::to_vec(&sides.new)?)?;
    let question = (rotation.has(Key::Ca) && !sides.has_cross_certificate()).then(|| {
        "The old CA cannot sign the new one, so every pod must be restarted and every kubeconfig replaced before the \
         servers can use it. The rotation pauses for that."
            .to_owned()
    });
    outage(&cluster, rotation.has(Key::EtcdCa), true).into_iter().for_each(events::warn);
    let description = format!("make new keys for {}, and store them sealed for the other hosts", rotation.names());
    let work = Work::new(session)?;
    let progress = Progress {
        sealed_keys: Some(hex::encode(sealed)),
        old_keys_digest: sides.old.digest(),
        has_repository: work.repository().await?.is_some(),
        ..Progress::new(rotation)
    };
    let backup = if progress.has_repository { steps::take_backup(Reason::Regular) } else { steps::local_snapshot() };
    let effects = Vec::from_iter(turns_on.then(|| "turns encryption at rest on".into()));
    let plan = Plan::new(OPERATION).then([backup]).then([record(progress, description).with_effects(&effects)]);
    Ok(Proposal::unjournalled(plan, work).asking(question, None).saying("", ""))
}

/// Refuses if another is still under way.
fn is_same_rotation(progress: &Progress, cluster: &Cluster, asked: &BTreeSet<Key>, is_all: bool) -> Result<bool> {
    let rotation = &progress.rotation;
    if let Some(late) = progress.late_members(cluster).first().filter(|_| rotation.phase.is_last()) {
        refuse!("{} has not ended the last rotation; first run `agent rotate` there", late.label());
    }
    if progress.has_ended() {
        return Ok(false);
    }
    // `all` leaves out a KMS.
    let is_covered = asked.iter().all(|key| rotation.has(*key) || (is_all && *key == Key::Encryption));
    let way_out = match rotation.phase {
        Phase::Trust | Phase::Switch if is_covered => return Ok(true),
        Phase::Trust | Phase::Switch => "`agent rotate finish` or `agent rotate abort`",
        Phase::Revert => "`agent rotate abort`",
        Phase::Finish | Phase::Withdraw => "`agent rotate`",
    };
    refuse!("a rotation of {} is under way; first end it with {way_out}", rotation.names())
}

/// By the paths that they get on a host.
fn read_authorities(dir: &Path) -> Result<FileSet> {
    const NAMES: [&str; 6] =
        ["ca.crt", "ca.key", "etcd/ca.crt", "etcd/ca.key", "front-proxy-ca.crt", "front-proxy-ca.key"];
    let mut files = FileSet::new();
    for (name, path) in NAMES.map(|name| (name, dir.join(name))).into_iter().filter(|(_, path)| path.is_file()) {
        anyhow::ensure!(path.metadata()?.len() <= LARGEST_FILE, Usage(format!("{} is over 1 MiB", path.display())));
        let content = std::fs::read(&path).with_context(|| Usage(format!("cannot read {}", path.display())))?;
        files.insert(Path::new(paths::PKI).join(name), File::private(content));
    }
    anyhow::ensure!(!files.is_empty(), Usage(format!("{} has none of {}", dir.display(), NAMES.join(", "))));
    Ok(files)
}

fn record(progress: Progress, description: String) -> Step {
    Step::new("begin-rotation", description, Recovery::Keep, async move |Work { session, .. }| {
        let mut progress = progress.clone();
        if progress.rotation.has(Key::ServiceAccount) {
            let token = retry("an API server to sign a token", async || session.any_api().await?.proof_token().await);
            progress.proof_token = Some(token.await?);
        }
        let store = session.store().await?;
        store.get_or_put(CLUSTER, &ClusterRecord { uid: progress.rotation.cluster_uid.clone() }).await?;
        store.put(NAME, &progress).await
    })
}
