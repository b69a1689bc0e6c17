//! What steps have at hand while a plan runs.

use std::{
    cell::{Cell, RefCell},
    path::PathBuf,
};

use anyhow::{Context, Result};
use jiff::Timestamp;

use crate::{
    backup::Repository,
    base::clock,
    fleet::{Catalog, Session},
    host::{File, Staging},
    node::target::Target,
};

pub struct Work {
    pub session: Session,
    pub staging: Staging,
    target: Option<Target>,
    pub began: Timestamp,
    /// A step has started whose work stays on the host or must be undone.
    pub has_begun: Cell<bool>,
    /// Once a step has taken a backup: its ID, and the repository with that backup first.
    pub backup: RefCell<Option<String>>,
    pub catalog: RefCell<Option<Catalog>>,
}

impl Work {
    pub fn new(session: Session) -> Result<Self> {
        Self::with_room(session, 0)
    }

    /// For a plan that stages that much, and runs no program of the host on it.
    pub fn with_room(session: Session, bytes: u64) -> Result<Self> {
        let staging = session.host().stage_with_room(bytes)?;
        Ok(Self {
            session,
            staging,
            target: None,
            began: clock::now(),
            has_begun: false.into(),
            backup: RefCell::default(),
            catalog: RefCell::default(),
        })
    }

    /// For a plan that puts files on the host. `staging` holds the target's input.
    pub fn toward(session: Session, staging: Staging, target: Target) -> Self {
        Self {
            session,
            staging,
            target: Some(target),
            began: clock::now(),
            has_begun: false.into(),
            backup: RefCell::default(),
            catalog: RefCell::default(),
        }
    }

    pub fn target(&self) -> Result<&Target> {
        self.target.as_ref().context("this step needs the host's files to have been prepared")
    }

    pub async fn repository(&self) -> Result<Option<Repository>> {
        Repository::open(self.session.host(), self.session.settings.backup.as_ref()).await
    }

    /// For this host's own API server: the endpoint may not lead anywhere yet. Returns its path on the host.
    pub fn kubeconfig(&self) -> Result<PathBuf> {
        let (session, path) = (&self.session, self.staging.host_path()?.join("kubeconfig"));
        let text = crate::cluster::Credentials::Certificate(session.api_identity()?)
            .kubeconfig(&session.settings.local_api())?;
        session.host().write(&path, &File::private(text))?;
        Ok(path)
    }
}
