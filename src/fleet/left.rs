//! Keeping every host away from a repository that the cluster has left, and from a mirror.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use super::Session;
use crate::{
    backup::{Fault, Left, Repository, mirror::ledger, timeline::Timeline},
    etcd::Cluster,
    node::Agent,
};

impl Session {
    /// All that this host and that record know of. The host remembers them, if it can be written.
    pub fn left_repositories(&self, recorded: Option<&Timeline>) -> Result<BTreeSet<Left>> {
        let mut left = Left::known_to(self.host())?;
        left.extend(recorded.into_iter().flat_map(|own| &own.left).cloned());
        if !self.agent.options.dry_run {
            _ = Left::remember(self.host(), &left);
        }
        Ok(left)
    }

    /// `cluster` has quorum.
    pub async fn require_not_left(&self, cluster: &Cluster, repository: &Repository) -> Result<()> {
        self.require_not_left_by(self.recorded_timeline(cluster).await?.as_ref(), repository).await
    }

    pub async fn require_not_left_by(&self, recorded: Option<&Timeline>, repository: &Repository) -> Result<()> {
        let left = self.left_repositories(recorded)?;
        ensure!(!repository.is_among(&left), Fault::Left);
        // It may have another name here, or be a copy with the same master key.
        if left.iter().any(|it| it.fingerprint.is_some())
            && let Some(own) = Box::pin(repository.fingerprint()).await
        {
            ensure!(left.iter().all(|it| it.fingerprint.as_ref() != Some(&own)), Fault::Left);
        }
        Ok(())
    }

    /// For a writer that does not list the repository first.
    pub async fn require_writable(&self, cluster: &Cluster, repository: &Repository) -> Result<()> {
        self.require_not_left(cluster, repository).await?;
        require_no_mirror(repository).await
    }
}

async fn require_no_mirror(repository: &Repository) -> Result<()> {
    ensure!(Box::pin(repository.glance_at(ledger::PATH)).await.is_none(), Fault::Mirror);
    Ok(())
}

/// For a command that also runs where there is no cluster.
pub async fn require_writable(agent: &Agent, repository: &Repository) -> Result<()> {
    if let Ok(session) = Session::on_control_plane(agent, "backup")
        && let Ok(cluster) = session.quorate_cluster().await
    {
        session.require_not_left(&cluster, repository).await?;
    }
    require_no_mirror(repository).await
}
