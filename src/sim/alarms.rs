//! The fake etcd's alarms. They are replicated like keys, outlast the member that has raised them, and are in snapshots.

use std::rc::Rc;

use anyhow::{Result, bail};

use super::world::{Log, Raft, World};
use crate::{
    etcd::{members::Alarm, request::Request},
    node::running::DEFAULT_QUOTA,
};

const USUAL_SIZE: u64 = 1 << 20;

impl Log {
    pub fn is_corrupt(&self) -> bool {
        self.alarms.iter().any(|alarm| alarm.is_corruption)
    }

    /// As a member's status lists them.
    pub fn alarm_texts(&self) -> Vec<String> {
        let kind = |alarm: &Alarm| if alarm.is_corruption { "CORRUPT" } else { "NOSPACE" };
        self.alarms.iter().map(|alarm| format!("memberID:{} alarm:{} ", alarm.member, kind(alarm))).collect()
    }
}

impl Raft {
    pub fn takes_writes(&self) -> bool {
        self.leader.is_some() && self.committed.alarms.is_empty()
    }

    pub fn size_of(&self, member: u64) -> u64 {
        if self.oversized.contains(&member) { DEFAULT_QUOTA } else { USUAL_SIZE }
    }

    /// An alarm makes no revision.
    pub fn raise(&mut self, alarm: Alarm) {
        Rc::make_mut(&mut self.committed).alarms.insert(alarm);
    }

    pub fn disarm(&mut self, alarm: &Alarm) {
        Rc::make_mut(&mut self.committed).alarms.remove(alarm);
    }

    /// Defragmenting frees only what a compaction has dropped.
    pub fn defragment(&mut self, member: u64) {
        if self.compacted >= self.filled_at {
            self.oversized.remove(&member);
        }
    }

    /// Before a request that needs space. A member that is still over its quota raises the alarm again.
    pub fn admit_write(&mut self) -> Result<()> {
        self.admit_deletion()?;
        let oversized = self.voters().map(|peer| peer.id).find(|id| self.oversized.contains(id));
        if let Some(member) = oversized.filter(|_| self.committed.alarms.is_empty()) {
            self.raise(Alarm { member, is_corruption: false });
        }
        if !self.committed.alarms.is_empty() {
            bail!("etcdserver: mvcc: database space exceeded");
        }
        Ok(())
    }

    pub fn admit_deletion(&self) -> Result<()> {
        if self.committed.is_corrupt() {
            bail!("etcdserver: corrupt cluster");
        }
        Ok(())
    }

    pub fn admit(&mut self, request: &Request) -> Result<()> {
        match request {
            Request::Put { .. } | Request::GrantLease { .. } => self.admit_write(),
            Request::Delete(_) | Request::DeletePrefix(_) | Request::RevokeLease(_) | Request::Compact(_) => {
                self.admit_deletion()
            }
            _ => Ok(()),
        }
    }
}

impl World {
    /// The cluster of that host's member and that member, if it serves.
    fn raft_of(&mut self, machine: usize) -> Option<(&mut Raft, u64)> {
        let (cluster, own) = self.serving(machine).zip(self.machines[machine].member)?;
        Some((self.clusters.get_mut(&cluster)?, own.member))
    }

    /// Old revisions fill the quota of every member, and this host's is the first to notice.
    pub fn exceed_quota(&mut self, machine: usize) {
        if let Some((raft, member)) = self.raft_of(machine) {
            raft.oversized = raft.committed.peers.iter().map(|peer| peer.id).collect();
            raft.filled_at = raft.committed.revision;
            raft.raise(Alarm { member, is_corruption: false });
        }
    }

    /// `etcdctl alarm disarm`.
    pub fn disarm_all(&mut self, machine: usize) {
        if let Some((raft, _)) = self.raft_of(machine) {
            raft.committed.alarms.clone().iter().for_each(|alarm| raft.disarm(alarm));
        }
    }

    pub fn report_corruption(&mut self, machine: usize) {
        if let Some((raft, member)) = self.raft_of(machine) {
            raft.raise(Alarm { member, is_corruption: true });
        }
    }
}
