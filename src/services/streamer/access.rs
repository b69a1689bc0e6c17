//! How the streamer reaches etcd and the repository during its term.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
};

use anyhow::{Result, ensure};

use super::Member;
use crate::{
    backup::{
        Fault, Repository,
        stream::{Access, Storage},
    },
    etcd::Etcd,
    host::Disk,
};

/// A repository on etcd's own disk must leave this much of it.
const ETCD_ROOM: u64 = 512 << 20;

pub struct Term {
    pub(super) member: RefCell<Rc<Member>>,
    pub lease: i64,
    pub repository: Repository,
    pub has_base: Cell<bool>,
    /// What the last audit has found, and the streamer cannot repair.
    pub shortfall: RefCell<Option<String>>,
}

impl Term {
    pub(super) fn member(&self) -> Rc<Member> {
        self.member.borrow().clone()
    }
}

impl Access for Term {
    fn members(&self) -> (Etcd, Vec<String>) {
        let member = self.member();
        member.store.members_from(&member.session.settings.etcd_client_url())
    }

    async fn storage(&self) -> Result<Storage> {
        let (member, is_batched) = (self.member(), self.repository.needs_batches());
        Storage::open(&member.repository().await?, &member.session.settings.cluster_name, is_batched).await
    }

    fn check_room(&self) -> Result<()> {
        let (Some(folder), session) = (self.repository.folder(), &self.member().session) else { return Ok(()) };
        if let Ok(disk) = session.host().disk(&session.settings.etcd.data_dir)
            && disk.usable_bytes() < ETCD_ROOM
        {
            ensure!(Disk::at(folder)?.device != disk.device, Fault::Full);
        }
        Ok(())
    }
}
