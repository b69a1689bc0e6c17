//! The steps that take a cluster from one repository to another. Each can be run again.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result, bail, ensure};

use super::renew_stream_key;
use crate::{
    backup::{
        Fault, Left, Repository,
        history::{History, Witness},
        plain_location,
        timeline::Timeline,
    },
    base::{Usage, clock, events, first_line, refuse, refuse_unless, wait_for},
    config::{self, Password},
    driver::{Recovery, Step, Work},
    etcd::{
        Cluster,
        records::{CLUSTER, ClusterRecord},
        streams::timeline,
    },
    fleet::{self, Catalog, Session},
    health::{Expected, Restorable},
    node::backup_settings,
};

/// For the new stream to catch up.
const SETTLING: Duration = Duration::from_secs(30);

/// The old repository. What is left out is taken from the config that this host had before.
#[derive(Clone, Default)]
pub struct MoveRequest {
    pub from: Option<String>,
    pub password_file: Option<PathBuf>,
    pub environment_file: Option<PathBuf>,
    /// Somebody else may have its password, and may have written to it.
    pub is_stolen: bool,
    pub without_history: bool,
}

#[derive(Clone)]
pub struct RepositoryMove {
    /// It may have no password.
    pub old: Repository,
    /// The one that the config names.
    pub new: Repository,
    left: Left,
    request: MoveRequest,
}

fn old_settings(session: &Session, new: &Repository, request: &MoveRequest) -> Result<config::Backup> {
    let earlier = backup_settings::before(session.host(), &new.plain_location())?;
    let mut settings = match (&request.from, earlier) {
        (None, Some(earlier)) => earlier,
        (Some(from), Some(earlier)) if plain_location(from) == plain_location(&earlier.repository) => {
            config::Backup { repository: from.clone(), ..earlier }
        }
        (Some(from), _) => {
            config::Backup { repository: from.clone(), ..session.settings.backup.clone().unwrap_or_default() }
        }
        (None, None) => bail!(Usage(format!(
            "this host knows of no repository before {new}. Name the new repository and its password under `backup` in \
             the config first. If you have, pass the old one as --from"
        ))),
    };
    settings.password = request.password_file.clone().map(Password::File).or(settings.password);
    settings.environment_file = request.environment_file.clone().or(settings.environment_file);
    Ok(settings)
}

impl RepositoryMove {
    /// It changes nothing. `cluster` has quorum.
    pub async fn observe(session: &Session, cluster: &Cluster, request: &MoveRequest) -> Result<Self> {
        let host = session.host();
        let new = Repository::open(host, session.settings.backup.as_ref()).await?.ok_or_else(fleet::no_repository)?;
        session.require_writable(cluster, &new).await?;
        let old = Repository::open_blind(host, &old_settings(session, &new, request)?).await;
        let old =
            old.context("cannot open the old repository; see --from-password-file and --from-environment-file")?;
        let old = old.context("--from names no repository")?;
        refuse_unless!(
            old.plain_location() != new.plain_location(),
            "the config still names {old}; name the new repository under `backup` first"
        );
        // A thief may have destroyed it, which must not keep the cluster from leaving.
        if !request.without_history
            && !request.is_stolen
            && let Err(error) = old.check().await
        {
            refuse!(
                "cannot read the history in {old}: {}. Pass --from-password-file or --from-environment-file if they \
                 have changed, or --without-history if it is lost",
                first_line(&error)
            );
        }
        let left = Left { location: old.plain_location(), fingerprint: old.fingerprint().await };
        let moving = Self { old, new, left, request: request.clone() };
        moving.require_new_keys().await?;
        Ok(moving)
    }

    async fn require_new_keys(&self) -> Result<()> {
        let Self { old, new, .. } = self;
        if self.request.is_stolen {
            refuse_unless!(
                old.with_password_of(new).impatient().check().await.is_err(),
                "the new password opens the stolen repository, so the thief has it; give {new} a new password"
            );
        }
        let id = match new.id().await {
            Err(error) if matches!(error.downcast_ref(), Some(Fault::NoRepository | Fault::NoBucket)) => return Ok(()),
            id => id?,
        };
        let is_same_file = self.left.fingerprint.is_some() && new.fingerprint().await == self.left.fingerprint;
        refuse_unless!(
            !is_same_file && old.clone().impatient().id().await.ok() != Some(id),
            "{new} is {old} or a copy of its files, so it has the same master key; name an empty place in the config"
        );
        if self.request.is_stolen && old.check().await.is_ok() {
            refuse_unless!(
                new.with_password_of(old).check().await.is_err(),
                "the stolen password opens {new} too; name an empty place in the config"
            );
        }
        Ok(())
    }

    fn step(
        &self,
        name: &'static str,
        description: String,
        action: impl AsyncFn(&Self, &Work) -> Result<()> + 'static,
    ) -> Step {
        let own = self.clone();
        Step::new(name, description, Recovery::Keep, async move |work| Box::pin(action(&own, work)).await)
    }

    /// One after the other. After them the new repository can restore the cluster, and the old one gets nothing more.
    pub fn leave(&self) -> Vec<Step> {
        let Self { old, new, .. } = self;
        vec![
            self.step("create-repository", format!("create {new} unless it exists"), Self::create),
            self.step("leave-repository", format!("tell every host never to use {old} again"), Self::record),
            renew_stream_key(Some(old.clone())),
            self.step("mark-repository", "mark the old repository as left".into(), Self::mark),
        ]
    }

    /// One after the other, at any time after [`Self::leave`].
    pub fn take_history(&self) -> Vec<Step> {
        let copy = self.step("copy-history", "copy the backups, their pins and the streams".into(), Self::copy);
        let check =
            self.step("check-repository", "check that the new repository restores this cluster".into(), Self::check);
        Some(copy).filter(|_| !self.request.without_history).into_iter().chain([check]).collect()
    }

    /// What would fail the first backup must show while the old repository can still be used.
    async fn create(&self, work: &Work) -> Result<()> {
        self.new.init().await?;
        let mut catalog = Catalog::of_cluster(self.new.clone(), &work.session.settings.cluster_name).await?;
        catalog.list_streams().await?;
        catalog.require_writable()?;
        let own = work.session.store().await?.get::<ClusterRecord>(CLUSTER).await?;
        ensure!(
            own.zip(catalog.timelines.uid).is_none_or(|(own, stored)| own.uid == stored),
            "{} has another cluster of this name; name another repository in the config",
            self.new
        );
        // A later run needs the old settings, also after the next edit.
        backup_settings::note_wanted(&work.session.agent)
    }

    async fn record(&self, Work { session, .. }: &Work) -> Result<()> {
        let (cluster, store) = (session.quorate_cluster().await?, session.store().await?);
        let mut own = match session.recorded_timeline(&cluster).await? {
            Some(own) => own,
            None => self.infer_timeline(session, &cluster).await,
        };
        own.left.insert(self.left.clone());
        store.put(&timeline(cluster.id), &own).await?;
        Left::remember(session.host(), &own.left)
    }

    /// A cluster whose backups are all by version 0.1.0 has no record, and only the old repository knows its past.
    async fn infer_timeline(&self, session: &Session, cluster: &Cluster) -> Timeline {
        let Ok(mut catalog) = Catalog::of_cluster(self.old.clone(), &session.settings.cluster_name).await else {
            return Timeline::new(timeline(cluster.id));
        };
        _ = catalog.list_streams().await;
        Timeline { left: Default::default(), ..catalog.follow_living(cluster, None) }
    }

    /// The old credentials may have been withdrawn already.
    async fn mark(&self, work: &Work) -> Result<()> {
        let (old, cluster) = (self.old.clone().impatient(), &work.session.settings.cluster_name);
        let marking = async {
            if old.list().await?.left_by.contains_key(cluster) {
                return Ok(());
            }
            old.mark_as_left(cluster, &self.left, tempfile::tempdir_in(work.staging.path())?.path()).await
        };
        if let Err(error) = marking.await {
            events::warn(format!(
                "cannot mark the old repository, so a blank host that is given its location would restore from it: {}",
                first_line(&error)
            ));
        }
        Ok(())
    }

    async fn copy(&self, Work { session, .. }: &Work) -> Result<()> {
        let witness = if self.request.is_stolen { Some(self.witness(session).await?) } else { None };
        let history = History { old: &self.old, new: &self.new, cluster: &session.settings.cluster_name, witness };
        let copied = history.copy().await.context(
            "the cluster has moved, but not all of its history; run `agent backup move` again, with --from-password-file \
             if the old password is elsewhere now, or with --without-history to skip the remaining backups",
        )?;
        events::note(format!("{} backups and {} segments were copied", copied.backups, copied.segments));
        Ok(())
    }

    async fn witness(&self, session: &Session) -> Result<Witness> {
        let (cluster, store) = (session.quorate_cluster().await?, session.store().await?);
        let newest = Catalog::of_cluster(self.new.clone(), &session.settings.cluster_name).await?.readable()?.remove(0);
        Ok(Witness {
            uid: store.get::<ClusterRecord>(CLUSTER).await?.map(|it| it.uid),
            timeline: session.recorded_timeline(&cluster).await?.context("the timeline has no record")?,
            // An equal revision could win by its time.
            revision: newest.revision.unwrap_or_default() - 1,
            time: newest.time.min(clock::now()),
        })
    }

    async fn check(&self, Work { session, .. }: &Work) -> Result<()> {
        let restores = async || {
            let expected = Expected::read(session, &session.quorate_cluster().await?).await?;
            let mut catalog = Catalog::of_cluster(self.new.clone(), &session.settings.cluster_name).await?;
            catalog.list_streams().await?;
            let mut restorable = Box::pin(Restorable::look(session, &expected, &mut catalog)).await?;
            if restorable.shortfall.is_none() {
                restorable.fetch_bases(session, &catalog).await?;
            }
            Ok(restorable.shortfall.map_or(Ok(()), Err)?)
        };
        wait_for("the new repository to restore this cluster", SETTLING, restores).await
    }
}
