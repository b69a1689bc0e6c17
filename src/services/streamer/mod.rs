//! The continuous backup. Every control-plane host stands by, and the one that holds a lease in etcd streams.

mod access;
mod audit;
mod bases;
mod term;
mod upkeep;

use std::{convert::Infallible, time::Duration};

use anyhow::Result;
use tokio::time::{Instant, sleep};

use super::{
    fence::{self, Gate},
    support::Trouble,
};
use crate::{
    backup::{Left, Repository},
    base::{clock, events},
    etcd::{
        Cluster, Store,
        records::{FAILED_STREAM, Failure},
        request::Request,
        streams::{Progress, Stream, timeline},
    },
    fleet::{self, Session},
    host::process,
    node::{Agent, backup_settings, streamed::Streamed},
};

const POLL: Duration = Duration::from_millis(500);
/// The config, the members and the credentials are read again this often.
const ROUND: Duration = Duration::from_secs(10);
/// A streamer that cannot write for this long gives way to a host that can.
const TROUBLE_SECONDS: i64 = 15;

/// This host as a member of a cluster with quorum, at one moment.
struct Member {
    session: Session,
    cluster: Cluster,
    store: Store,
}

impl Member {
    /// `None` if this host is not to stream.
    async fn look(agent: &Agent) -> Result<Option<Self>> {
        let session = Session::on_control_plane(agent, "serve")?;
        if !session.settings.has_continuous_backup() {
            return Ok(None);
        }
        let cluster = session.quorate_cluster().await?;
        let store = session.etcd()?.store(&cluster);
        Ok(session.own_member(&cluster).is_some().then_some(Self { session, cluster, store }))
    }

    async fn repository(&self) -> Result<Repository> {
        // A streamer also takes the bases.
        process::command("restic")?;
        let opened = Repository::open(self.session.host(), self.session.settings.backup.as_ref()).await?;
        Ok(opened.ok_or_else(fleet::no_repository)?)
    }

    async fn writable_repository(&self) -> Result<Repository> {
        let repository = self.repository().await?;
        Box::pin(self.session.require_writable(&self.cluster, &repository)).await?;
        Ok(repository)
    }

    async fn is_better_than_the_streamer(&self) -> Result<bool> {
        let progress: Option<Progress> = self.store.get(&timeline(self.cluster.id)).await?;
        let is_stuck = |it: &Progress| {
            it.trouble.is_some()
                && it.behind_since.is_some_and(|since| it.time.duration_since(since).as_secs() > TROUBLE_SECONDS)
        };
        if !progress.is_some_and(|it| is_stuck(&it) && it.node != self.session.settings.node.name) {
            return Ok(false);
        }
        let (repository, cluster) = (self.writable_repository().await?, &self.session.settings.cluster_name);
        let stream: Option<Stream> = self.store.get(&timeline(self.cluster.id)).await?;
        let is_batched = repository.needs_batches() || stream.is_some_and(|stream| stream.is_batched);
        Ok(Box::pin(repository.probe(cluster, is_batched)).await.is_ok())
    }

    /// Leaves on this host's disk how far the stream is stored, and which repositories the cluster has left.
    async fn note_progress(&self) -> Result<()> {
        let (host, name) = (self.session.host(), timeline(self.cluster.id));
        let Some(revision) = self.store.get::<Progress>(&name).await?.and_then(|it| it.stored_revision) else {
            return Ok(());
        };
        let recorded = self.session.recorded_timeline(&self.cluster).await?;
        recorded.as_ref().map_or(Ok(()), |own| Left::remember(host, &own.left))?;
        let own = recorded.map_or(name, |own| own.id);
        let streamed = Streamed::new(own, revision);
        if Streamed::load(host).ok().flatten().as_ref() != Some(&streamed) {
            streamed.save(host)?;
        }
        Ok(())
    }

    /// Stands by for one round, and returns a lease if this host is to stream now. `is_fresh` says that a lease in this
    /// host's name is that of a process that has ended.
    async fn stand_by(&self, is_fresh: bool) -> Result<Option<i64>> {
        let (node, began) = (&self.session.settings.node.name, Instant::now());
        if let Some((holder, lease)) = self.store.streamer().await?
            && ((is_fresh && holder == *node) || self.is_better_than_the_streamer().await?)
        {
            self.store.call(Request::RevokeLease(lease)).await?;
        }
        while self.store.streamer().await?.is_some() {
            if began.elapsed() > ROUND {
                return Ok(None);
            }
            sleep(POLL * 2).await;
        }
        if let Err(error) = self.writable_repository().await {
            _ = self.store.put(FAILED_STREAM, &Failure::of(&self.session.settings, &error)).await;
            sleep(ROUND).await;
            return Err(error);
        }
        self.store.become_streamer(node).await
    }
}

/// As a process of its own. It asks the cluster nothing while the config has no continuous backup.
pub async fn serve_alone(agent: &Agent) -> Infallible {
    while !Session::open(agent).is_ok_and(|session| session.settings.has_continuous_backup()) {
        _ = backup_settings::note_wanted(agent);
        sleep(ROUND / 4).await;
    }
    let gate = Gate::default();
    tokio::select! {
        never = fence::watch(agent, &gate) => never,
        never = gate.run(|| serve(agent)) => never,
    }
}

pub async fn serve(agent: &Agent) -> Infallible {
    let (mut trouble, mut is_fresh) = (Trouble::default(), true);
    loop {
        let round = async {
            // The host may be read-only to this process.
            _ = backup_settings::note_wanted(agent);
            let Some(member) = Member::look(agent).await? else {
                sleep(ROUND / 4).await;
                return Ok(());
            };
            _ = member.note_progress().await;
            let lease = member.stand_by(is_fresh).await?;
            is_fresh = false;
            if let Some(lease) = lease {
                let (store, began) = (member.store.clone(), clock::now());
                let ended = Box::pin(term::run(member, lease)).await;
                _ = store.call(Request::RevokeLease(lease)).await;
                events::note(format!("this host has stopped streaming after {}: {}", clock::age(began), ended?));
            }
            anyhow::Ok(())
        };
        match Box::pin(round).await {
            Ok(()) => trouble.clear(),
            Err(error) => {
                trouble.say("this host cannot stream", &error);
                sleep(POLL).await;
            }
        }
    }
}
