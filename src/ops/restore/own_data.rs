//! Whether this host's own etcd has come further than the repository.

use anyhow::Result;

use crate::{
    archive::outline::Opener,
    config::paths,
    etcd::{data, snapshot::keys, streams::timeline},
    fleet::{Catalog, Diagnosis, Session},
    host::FileSet,
    node::Agent,
};

/// It waits for writes that are on their way into the stream. Returns why some are missing there, if they are.
pub async fn lag(agent: &Agent, catalog: &mut Catalog) -> Result<Option<String>> {
    if !agent.host.exists(paths::CA_CERT)? {
        return Ok(None);
    }
    let Diagnosis { session, .. } = Diagnosis::find(agent)?;
    let own = session.local()?.owner().map(|owner| timeline(owner.cluster));
    let newest = catalog.entries.iter().find(|entry| own.is_some() && entry.timeline == own);
    let is_followed =
        catalog.followed_extent().is_some_and(|it| it.is_current && Some(&it.timeline.id) == own.as_ref());
    let Some(is_batched) = newest.filter(|it| is_followed && it.stream.is_some()).map(|it| it.is_batched()) else {
        return Ok(None);
    };
    if session.is_own_member_down().await {
        return later_on_disk(&session, catalog.stored_revision());
    }
    let cluster = session.cluster().await?;
    // That needs no remedy, since the other hosts are stopped for a restore.
    if !cluster.has_quorum() {
        return Ok(Some("cannot compare it with this host's etcd, which has no quorum".into()));
    }
    session.stream_lag(&cluster, catalog, is_batched).await
}

fn later_on_disk(session: &Session, stored: i64) -> Result<Option<String>> {
    let (host, mut count) = (session.host(), 0);
    let opener = Opener::new(host, &FileSet::new())?;
    keys::changes(&host.locate(data::database(&session.settings.etcd.data_dir))?, |_, change| {
        let is_later = change.mod_revision > stored;
        let counts = opener.id(&change.key).is_some_and(|id| !matches!(&*id.folder, "leases" | "events"));
        count += usize::from(is_later && counts);
        Ok(is_later)
    })?;
    Ok((count > 0).then(|| format!("this host's etcd data has {count} later changes of objects")))
}
