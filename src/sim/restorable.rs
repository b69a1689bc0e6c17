//! The rule that "healthy" means "restorable".
//!
//! Each time `status` says healthy, the repository is copied. After the history a blank host runs a plain `restore` on
//! each copy, and the ledger tells whether the data that it gets is recent enough.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use anyhow::{Result, bail, ensure};
use jiff::{SignedDuration, Timestamp};

use super::{
    history::run,
    ledger::{Ledger, WriteId},
    world::{Edit, Fault, Run, StoredBackup, When, World, with},
};

/// The writes at risk with a continuous backup, as the manual states it.
const BOUND: SignedDuration = SignedDuration::from_secs(1);
/// Hosts that are asked one after the other, with nothing in between, make one promise.
const SAME_PROMISE: SignedDuration = SignedDuration::from_secs(2);

/// What a healthy `status` has promised.
#[derive(Clone)]
pub struct Promise {
    host: String,
    time: Timestamp,
    cluster: u64,
    /// A restore must bring back the first, and nothing that is not among the writes up to the second.
    oldest_allowed: WriteId,
    latest: WriteId,
    edits: BTreeSet<Edit>,
    backups: Option<Vec<Rc<StoredBackup>>>,
    segments: BTreeMap<String, Rc<Vec<u8>>>,
}

impl World {
    /// After a run that has exited 0.
    pub fn note_promises(&mut self, run: &Run) {
        if let Some(file) = run.stored_backup.as_ref().map(|id| &self.ledger.backups[id]) {
            let raft = self.clusters.get_mut(&file.cluster).unwrap();
            // A cluster that takes no write cannot remember this backup, and so cannot miss it later.
            if raft.takes_writes() {
                raft.last_backup = Some(file.last_write);
            }
        }
        let promise = (run.line == "status").then(|| self.promise_of(run)).flatten();
        self.promises.extend(promise.filter(|new| self.promises.last().is_none_or(|last| self.differ(last, new))));
    }

    fn differ(&self, earlier: &Promise, later: &Promise) -> bool {
        earlier.cluster != later.cluster
            || self.disturbed >= earlier.time
            || later.time.duration_since(earlier.time) > SAME_PROMISE
            || self.runs.iter().any(|run| run.has_changed && run.began >= earlier.time)
    }

    /// `None` for a new cluster that has not taken a backup yet.
    fn promise_of(&self, status: &Run) -> Option<Promise> {
        let machine = &self.machines[status.machine];
        let cluster = machine.member?.cluster;
        let (raft, own_backups) = (&self.clusters[&cluster], self.present_backups());
        let latest = raft.committed.last_write();
        let stored = own_backups.filter(|(_, file)| file.cluster == cluster).map(|(_, file)| file.last_write);
        let streamed = self.edits.contains(&Edit::Continuous).then(|| self.ledger.as_of(latest, status.began - BOUND));
        Some(Promise {
            host: machine.name.clone(),
            time: self.now(),
            cluster,
            oldest_allowed: stored.chain(raft.last_backup).chain(raft.restored_write).chain(streamed).max()?,
            latest,
            edits: self.edits.iter().copied().filter(|edit| *edit != Edit::BadFlag).collect(),
            backups: self.backups.clone(),
            segments: self.segments.clone(),
        })
    }
}

impl Promise {
    /// The last write in the data that `restore` hands to etcd. It is killed then, since the rest changes no data.
    async fn restore_on_a_blank_host(&self) -> Result<WriteId> {
        let mut world = World::at(self.time, 1);
        (world.edits, world.backups, world.segments) =
            (self.edits.clone(), self.backups.clone(), self.segments.clone());
        world.write_configs();
        world.enter();
        let outcome = run(0, "restore", Some((When::Unpacked, Fault::Kill))).await?;
        match with(|world| world.clusters.values().next().and_then(|raft| raft.restored_write)) {
            Some(restored) => Ok(restored),
            None => bail!("a blank host cannot restore it: {}", outcome.message),
        }
    }

    async fn check(&self, ledger: &Ledger) -> Result<()> {
        let restored = self.restore_on_a_blank_host().await?;
        ensure!(
            ledger.includes(self.latest, restored),
            "a blank host restores another history, which ends with {}",
            ledger.describe(restored)
        );
        ensure!(
            ledger.includes(restored, self.oldest_allowed),
            "a blank host restores only {}, and so loses {}",
            ledger.describe(restored),
            ledger.describe(self.oldest_allowed)
        );
        Ok(())
    }
}

/// At the end of a history, when no process of it runs any more.
pub async fn check_promises() -> Result<()> {
    let mut world = World::leave();
    let mut result = Ok(());
    for promise in std::mem::take(&mut world.promises) {
        let Promise { host, time, cluster, .. } = &promise;
        if let Err(error) = promise.check(&world.ledger).await {
            result =
                Err(error.context(format!("`status` on {host} has called cluster {cluster:x} healthy at {time:.3}")));
            break;
        }
    }
    world.enter();
    result
}
