//! `backup rotate-password`: the new password is added, each host takes it, and the last one removes the old.

use std::{
    collections::BTreeSet,
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::{
    backup::Repository,
    base::{Usage, clock, events, refuse, refuse_unless},
    config::{Password, paths},
    driver::{Plan, Proposal, Recovery, Report, Step, Work, drive},
    etcd::records::Record,
    fleet::{self, Session},
    host::File,
    node::{Agent, Command},
};

const OPERATION: &str = "backup rotate-password";
const NAME: &str = "current";
const LONGEST: u64 = 4096;
const NOT_PROTECTED: &str = "a new password does not help after a leak: restic keeps its master key, so the old password and one old key \
     file open every backup in this repository, also later ones. After a leak, run `agent backup move --stolen`";

/// By the IDs of restic's keys, which are no secret.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Change {
    old_keys: BTreeSet<String>,
    /// Empty until it has been added.
    new_key: String,
    /// The members whose hosts use it.
    hosts: BTreeSet<String>,
}

impl Record for Change {
    const KIND: &str = "passwords";
}

pub async fn rotate_password(agent: &Agent, file: &Path) -> Result<Report> {
    let mut password = Vec::new();
    let read = std::fs::File::open(file).and_then(|file| file.take(LONGEST + 1).read_to_end(&mut password));
    read.with_context(|| Usage(format!("cannot read {}", file.display())))?;
    let is_usable = !password.trim_ascii().is_empty() && password.len() as u64 <= LONGEST;
    ensure!(is_usable, Usage(format!("{} must hold a password of at most {LONGEST} bytes", file.display())));
    drive(agent, Command::Unjournalled, async |_| propose(agent, &password).await).await
}

/// The repository as the config opens it, and as the new password does.
async fn repositories(work: &Work) -> Result<(Repository, Repository)> {
    let own = work.repository().await?.ok_or_else(fleet::no_repository)?;
    Ok((own.clone(), own.with_password(&work.staging.path().join("password"))))
}

async fn propose(agent: &Agent, password: &[u8]) -> Result<Proposal> {
    let session = Session::on_control_plane(agent, OPERATION)?;
    let cluster = session.lock_if_held("rotate-password").await?.held()?.clone();
    let work = Work::new(session)?;
    std::fs::write(work.staging.path().join("password"), password)?;
    let (session, (own, new)) = (&work.session, repositories(&work).await?);
    session.require_writable(&cluster, &own).await?;
    let (own_key, new_keys) = (own.keys().await?.map(|(id, _)| id), new.keys().await?);
    refuse_unless!(own_key.is_some() || new_keys.is_some(), "neither this host's password nor the new one opens {own}");

    let mut change: Change = session.store().await?.get(NAME).await?.unwrap_or_default();
    let new_key = new_keys.as_ref().map(|(id, _)| id.clone());
    if new_key.as_ref() != Some(&change.new_key) {
        // An earlier change may not have reached every host, and its password is an old one now.
        change.old_keys.extend(Some(std::mem::take(&mut change.new_key)).filter(|id| !id.is_empty()));
        change.hosts.clear();
    }
    change.old_keys.extend(own_key.clone());
    change
        .old_keys
        .retain(|id| Some(id) != new_key.as_ref() && new_keys.as_ref().is_none_or(|(_, all)| all.contains(id)));
    if change.old_keys.is_empty() && own_key == new_key {
        return Ok(Proposal::idle(
            OPERATION,
            "The repository has this password already, and there is no old password to remove.",
        ));
    }
    let is_in_use = own_key.is_some() && own_key == new_key;
    let path = match session.settings.backup.as_ref().and_then(|backup| backup.password.as_ref()) {
        Some(Password::File(path)) if !is_in_use => Some(path.clone()),
        _ => None,
    };
    let Some(member) = session.own_member(&cluster) else { refuse!("this host is not a member of etcd") };
    change.hosts.extend((is_in_use || path.is_some()).then(|| member.name.clone()));
    let late = Vec::from_iter(cluster.members.iter().map(|it| it.name.clone()).filter(|it| !change.hosts.contains(it)));
    let done = match () {
        _ if late.is_empty() => "The repository has the new password. Its master key is the same, so after a leak run `agent backup move --stolen`.".into(),
        _ if is_in_use || path.is_some() => format!("This host uses the new password. Run this on {} too; the last host removes the old password.", late.join(", ")),
        _ => "The repository takes both passwords. Put the new one where this host gets its password, and run this again.".into(),
    };
    events::warn(NOT_PROTECTED);
    let plan = Plan::new(OPERATION)
        .then([add(change.clone())])
        .then(path.map(|path| replace_file(path, password.into())))
        .then([report(change.hosts)])
        .then(late.is_empty().then(|| remove(change.old_keys)));
    Ok(Proposal::unjournalled(plan, work).saying(done, ""))
}

/// The old key is on record before any host loses its password.
fn add(change: Change) -> Step {
    Step::new("add-password", "let the new password open the repository", Recovery::Keep, async move |work| {
        let (own, new) = repositories(work).await?;
        if new.keys().await?.is_none() {
            own.add_password(&work.staging.path().join("password")).await?;
        }
        let (new_key, _) = new.keys().await?.context("the new password does not open the repository")?;
        let mut change = Change { new_key, ..change.clone() };
        change.hosts.remove(&work.session.settings.node.etcd_name);
        work.session.store().await?.put(NAME, &change).await
    })
}

fn replace_file(path: PathBuf, password: Vec<u8>) -> Step {
    Step::new("replace-password", format!("write it to {}", path.display()), Recovery::Keep, async move |work| {
        let (host, aside) = (work.session.host(), format!("{}/aside/{}", paths::STATE, clock::stamp()));
        // Copies of the repository still need the old one.
        host.make_private_dir(&aside)?;
        host.write(format!("{aside}/backup-password"), &File::private(host.require(&path)?))?;
        events::note(format!("the old password is kept in {aside}"));
        let mut file = File::private(password.as_slice());
        host.keep_modes([(&path, &mut file)].into_iter())?;
        host.write(&path, &file).map(drop)
    })
}

fn report(hosts: BTreeSet<String>) -> Step {
    Step::new("record-password", "record which hosts use it", Recovery::Keep, async move |work| {
        let store = work.session.store().await?;
        let change: Change = store.get(NAME).await?.context("the record is gone")?;
        store.put(NAME, &Change { hosts: hosts.clone(), ..change }).await
    })
}

fn remove(old_keys: BTreeSet<String>) -> Step {
    Step::new("remove-password", "remove the old password from the repository", Recovery::Keep, async move |work| {
        let (_, new) = repositories(work).await?;
        let (own, all) = new.keys().await?.context("the new password does not open the repository")?;
        for id in all.iter().filter(|id| **id != own && old_keys.contains(*id)) {
            new.remove_key(id).await?;
        }
        match all.iter().filter(|id| **id != own && !old_keys.contains(*id)).count() {
            0 => {}
            others => {
                events::warn(format!("{others} other passwords open the repository too; `restic key list` shows them"))
            }
        }
        Ok(())
    })
}
