//! Beginning a rotation: the new keys are made, and recorded in etcd.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use super::{manifests, repository::Moving};
use crate::{
    backup::Reason,
    base::{Usage, clock, events, refuse, refuse_unless, retry},
    config::paths,
    driver::{Plan, Proposal, Recovery, Step, Work},
    etcd::{
        Cluster,
        records::{CLUSTER, ClusterRecord, ENCRYPTION, EncryptionRecord},
        streams::{Stream, timeline},
    },
    fleet::{
        Session, outage, refusals,
        rotation::{Handover, NAME, OPERATION, Progress, Purpose, Start, id_of, is_interrupted},
    },
    host::{File, FileSet},
    node::Agent,
    pki::{self, Key, Lineage, OneTimeKey, Phase, Rotation, Sides},
    steps,
};

const LARGEST_FILE: u64 = 1 << 20;

pub struct Begin {
    pub keys: BTreeSet<Key>,
    /// `all` leaves out a KMS.
    pub is_all: bool,
    /// A folder with the operator's own CAs.
    pub from: Option<PathBuf>,
    pub purpose: Purpose,
}

pub async fn propose(agent: &Agent, request: &Begin) -> Result<Proposal> {
    let (asked, is_all, from) = (&request.keys, request.is_all, request.from.as_deref());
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
    let Some(own) = session.own_member(&cluster).map(id_of) else {
        refuse!("this host is not a member of etcd; use `agent join`")
    };
    pki::check_authorities(&session.credentials, clock::now())?;
    manifests::require_usual_files(&session, asked)?;

    let (now, mut keys) = (clock::now(), asked.clone());
    let id = format!("{}-{}", now.strftime("%Y%m%d"), pki::random_hex(3));
    let mut sides = Sides::make(&session.settings, &keys, manifests::own_keys(&session, &keys)?, &brought, &id, now)?;
    if keys.contains(&Key::Encryption) && !sides.new.has_encryption() {
        const KMS: &str = "only a KMS encrypts here, and its keys are rotated in the KMS";
        refuse_unless!(is_all, "{KMS}; leave `encryption` out");
        events::note(KMS);
        keys.remove(&Key::Encryption);
        sides.old = manifests::own_keys(&session, &keys)?;
    }
    let turns_on = keys.contains(&Key::Encryption) && sides.old.encryption()?.is_off();
    let start = Start {
        purpose: request.purpose,
        bootstrap_tokens: BTreeSet::new(),
        stream: store.get::<Stream>(&timeline(cluster.id)).await?.map(|stream| stream.id),
        has_mixed_encryption: keys.contains(&Key::Encryption)
            && has_mixed_encryption(store.get(ENCRYPTION).await?, &sides)?,
    };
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
    let one_time_key = OneTimeKey::new(&rotation.id)?;
    let sealed = pki::seal_to(&one_time_key.public_key()?, &serde_json::to_vec(&sides.new)?)?;
    let question = (rotation.has(Key::Ca) && !sides.has_cross_certificate()).then(|| {
        "The old CA cannot sign the new one, so every pod must be restarted and every kubeconfig replaced before the \
         servers can use it. The rotation pauses for that."
            .to_owned()
    });
    outage(&cluster, rotation.has(Key::EtcdCa), true).into_iter().for_each(events::warn);
    let description = format!("make new keys for {}", rotation.names());
    let work = Work::new(session)?;
    let progress = Progress {
        handover: Some(Handover { sealed: [(own, sealed)].into(), ..Handover::default() }),
        old_keys_digest: if start.has_mixed_encryption { sides.old.without_encryption() } else { sides.old }.digest(),
        start: Some(start),
        has_repository: work.repository().await?.is_some(),
        ..Progress::new(rotation)
    };
    let backup = if progress.has_repository { steps::take_backup(Reason::Regular) } else { steps::local_snapshot() };
    let effects = Vec::from_iter(turns_on.then(|| "turns encryption at rest on".into()));
    let plan =
        Plan::new(OPERATION).then([backup]).then([record(progress, one_time_key, description).with_effects(&effects)]);
    Ok(Proposal::unjournalled(plan, work).asking(question, None).saying("", ""))
}

/// Whether version 0.1.0 was turning encryption on. Until any host writes with its key, a host needs no copy of it.
fn has_mixed_encryption(record: Option<EncryptionRecord>, sides: &Sides) -> Result<bool> {
    let Some(record) = record.filter(|it| !it.sealed_key.is_empty()) else { return Ok(false) };
    refuse_unless!(
        record.writers.is_empty() || sides.old.has_encryption(),
        "other hosts encrypt with a key that this one lacks; run `agent leave`, and then `agent join`"
    );
    Ok(!record.is_finished || sides.old.encryption()?.is_off())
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

fn record(progress: Progress, one_time_key: OneTimeKey, description: String) -> Step {
    Step::new("begin-rotation", description, Recovery::Keep, async move |Work { session, .. }| {
        let mut progress = progress.clone();
        if progress.rotation.has(Key::ServiceAccount) {
            let token = retry("an API server to sign a token", async || session.any_api().await?.proof_token().await);
            progress.proof_token = Some(token.await?);
        }
        if progress.rotation.has(Key::Ca) {
            let tokens = retry("an API server to list the bootstrap tokens", async || {
                let api = session.any_api().await?;
                // Once the new CA signs, a stolen one would get a node's certificate of it.
                if progress.is_after_leak() {
                    api.delete_uploaded_keys().await?;
                    api.delete_bootstrap_tokens(|_| true).await?;
                }
                api.bootstrap_tokens().await
            });
            let uids = BTreeSet::from_iter(tokens.await?.into_iter().map(|token| token.uid));
            progress.start.iter_mut().for_each(|start| start.bootstrap_tokens.clone_from(&uids));
        }
        one_time_key.save(session.host())?;
        let store = session.store().await?;
        store.get_or_put(CLUSTER, &ClusterRecord { uid: progress.rotation.cluster_uid.clone() }).await?;
        store.put(NAME, &progress).await?;
        if progress.is_after_leak() { store.delete::<Moving>(NAME).await } else { Ok(()) }
    })
}
