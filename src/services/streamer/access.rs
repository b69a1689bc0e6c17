//! How the streamer reaches etcd and the repository during its term.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
};

use anyhow::{Result, ensure};

use super::Member;
use crate::{
    backup::{
        Fault, Growth, Repository,
        stream::{Access, ETCD_ROOM, Storage},
    },
    etcd::{Etcd, streams::Caveat},
    host::{Disk, Host},
};

pub struct Term {
    pub(super) member: RefCell<Rc<Member>>,
    pub lease: i64,
    pub repository: Repository,
    pub has_base: Cell<bool>,
    /// What the last audit has found, and the streamer cannot repair.
    pub shortfall: RefCell<Option<String>>,
    pub growth: RefCell<Option<Growth>>,
    /// Why restic writes segments that the agent could be expected to write itself.
    pub route_caveat: RefCell<Option<Caveat>>,
}

impl Term {
    pub(super) fn new(member: Member, lease: i64, repository: Repository) -> Self {
        Self {
            member: Rc::new(member).into(),
            lease,
            repository,
            has_base: Cell::default(),
            shortfall: RefCell::default(),
            growth: RefCell::default(),
            route_caveat: RefCell::default(),
        }
    }

    pub(super) fn member(&self) -> Rc<Member> {
        self.member.borrow().clone()
    }
}

impl Access for Term {
    fn members(&self) -> (Etcd, Vec<String>) {
        let member = self.member();
        member.store.members_from(&member.session.settings.etcd_client_url())
    }

    fn revision(&self) -> i64 {
        self.member().cluster.revision()
    }

    fn host(&self) -> Host {
        self.member().session.host().clone()
    }

    async fn storage(&self, is_batched: bool) -> Result<Storage> {
        let member = self.member();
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
