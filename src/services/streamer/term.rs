//! One host's time as the streamer.

use std::{convert::Infallible, time::Duration};

use anyhow::Result;
use tokio::time::{Instant, sleep, timeout};

use super::{Member, POLL, ROUND, access::Term, bases, upkeep};
use crate::{
    backup::{plain_location, stream::Writer},
    base::{clock, events},
    etcd::{
        request::{Reply, Request},
        streams::{Progress, RENEW_EVERY, Stream, timeline},
        watch::Broken,
    },
    node::backup_settings,
};

/// A failure that is over sooner is not reported.
const GRACE_SECONDS: i64 = 5;
const OTHER_REPOSITORY: &str = "the config names another repository";

#[derive(Debug, thiserror::Error)]
#[error("the segments must take another route")]
struct OtherRoute;

/// Returns why it has ended.
pub(super) async fn run(member: Member, lease: i64) -> Result<String> {
    let (store, cluster, repository) = (member.store.clone(), member.cluster.id, member.repository().await?);
    let name = timeline(cluster);
    let mut stream = member.session.current_stream(&member.cluster, &repository).await?;
    // Only now, since a move records what it leaves before it begins its stream.
    member.session.require_not_left(&member.cluster, &repository).await?;
    let mut is_batched = stream.is_batched || repository.needs_batches();
    let earlier: Option<Progress> = store.get(&name).await?;
    let mut behind_since = earlier.map_or_else(clock::now, |it| it.behind_since.unwrap_or(it.time));
    let mut term = Term::new(member, lease, repository);
    loop {
        if stream.is_batched == is_batched {
            events::note(format!("this host streams to {}", term.repository));
            let mut writer = Writer::new(term, stream, cluster, behind_since);
            // Then a restore elsewhere sees within seconds that this cluster lives.
            if !is_batched && !writer.access.repository.charges_for_requests() {
                writer.cadence.heartbeat = writer.cadence.write;
            }
            let ended = tokio::select! {
                biased;
                broken = Box::pin(writer.run()) => Err(broken),
                why = Box::pin(renew(&writer.access)) => Ok(why),
                why = Box::pin(follow_changes(&writer)) => Ok(why),
                () = Box::pin(upkeep::await_better_route(&writer)) => Err(OtherRoute.into()),
                never = Box::pin(upkeep::watch_growth(&writer)) => match never {},
                never = Box::pin(report(&writer)) => match never {},
                damage = Box::pin(bases::keep_fresh(&writer)) => Err(damage.into()),
            };
            let finishing = timeout(Duration::from_secs(30), writer.finish());
            tokio::select! {
                biased;
                _ = finishing => {}
                _ = renew(&writer.access) => {}
            }
            match ended {
                Ok(OTHER_REPOSITORY) => {
                    Box::pin(begin_elsewhere(&writer.access)).await?;
                    return Ok(OTHER_REPOSITORY.into());
                }
                Ok(why) => return Ok(why.into()),
                Err(broken)
                    if broken.downcast_ref() == Some(&Broken::Replaced)
                        && store.get::<Stream>(&name).await?.as_ref() != Some(&writer.stream) =>
                {
                    return Ok("a new stream has begun".into());
                }
                Err(ended) if ended.is::<OtherRoute>() => {
                    is_batched = !is_batched;
                    let by = if is_batched { "restic" } else { "the agent's own client" };
                    events::warn(format!("a new stream begins, which {by} writes"));
                }
                Err(broken) if broken.downcast_ref() == Some(&Broken::Diverged) => {
                    events::warn("etcd has gone back to older data than the repository has, so a new timeline begins");
                    let member = writer.access.member();
                    member.session.leave_timeline(&member.store.clone().for_streamer(lease), &member.cluster).await?;
                }
                Err(broken) => events::warn(format!("the stream has a gap, so a new one begins: {broken:#}")),
            }
            behind_since = writer.behind_since().unwrap_or_else(clock::now);
            term = Term { has_base: false.into(), route_caveat: None.into(), ..writer.access };
        }
        let member = term.member();
        stream = Stream::new(member.session.quorate_cluster().await?.revision(), is_batched);
        member.store.clone().for_streamer(lease).put(&name, &stream).await?;
    }
}

/// The old repository has the key of the present stream, so the new one gets another.
async fn begin_elsewhere(term: &Term) -> Result<()> {
    let Some(now) = Member::look(&term.member().session.agent).await? else { return Ok(()) };
    let repository = now.repository().await?;
    now.session.require_not_left(&now.cluster, &repository).await?;
    let stream = Stream::new(now.cluster.revision(), repository.needs_batches());
    now.store.for_streamer(term.lease).put(&timeline(now.cluster.id), &stream).await
}

/// While etcd is silent the term goes on: what was received must still be stored.
async fn renew(term: &Term) -> &'static str {
    while !matches!(term.member().store.call(Request::RenewLease(term.lease)).await, Ok(Reply::Rejected)) {
        sleep(RENEW_EVERY).await;
    }
    "its lease has ended"
}

async fn follow_changes(writer: &Writer<Term>) -> &'static str {
    loop {
        sleep(ROUND).await;
        let before = writer.access.member();
        _ = backup_settings::note_wanted(&before.session.agent);
        let now = match Member::look(&before.session.agent).await {
            Ok(Some(now)) => now,
            Ok(None) => return "it is not a member, or backup.continuous is off",
            Err(_) => continue,
        };
        if now.cluster.id != before.cluster.id {
            return "the cluster has been restored";
        }
        let place = |it: &Member| it.session.settings.backup.as_ref().map(|it| plain_location(&it.repository));
        if place(&now) != place(&before) {
            return OTHER_REPOSITORY;
        }
        if now.session.settings.backup != before.session.settings.backup {
            return "the settings under `backup` have changed";
        }
        if now.store.get::<Stream>(&timeline(now.cluster.id)).await.is_ok_and(|it| it.as_ref() != Some(&writer.stream))
        {
            return "a new stream has begun";
        }
        _ = now.note_progress().await;
        writer.access.member.replace(now.into());
    }
}

/// At once when something changes for `status`, and else each round.
async fn report(writer: &Writer<Term>) -> Infallible {
    let mut last: Option<([bool; 5], Instant)> = None;
    loop {
        let (member, time, bound_seconds) = (writer.access.member(), clock::now(), writer.cadence.bound_seconds);
        let trouble = writer.trouble.borrow().clone();
        let progress = Progress {
            node: member.session.settings.node.name.clone(),
            time,
            stored_revision: writer.stored_revision.get(),
            behind_since: writer.behind_since(),
            bound_seconds,
            trouble: trouble.filter(|it| time.duration_since(it.0).as_secs() >= GRACE_SECONDS).map(|it| it.1),
            has_base: writer.access.has_base.get(),
            shortfall: writer.access.shortfall.borrow().clone(),
            caveats: upkeep::caveats(writer),
        };
        let is_behind = progress.lag_seconds() > bound_seconds as f64;
        let state = [
            progress.trouble.is_some(),
            progress.has_base,
            progress.stored_revision.is_some(),
            is_behind,
            progress.shortfall.is_some(),
        ];
        if last.is_none_or(|(said, when)| said != state || when.elapsed() >= if is_behind { ROUND / 5 } else { ROUND })
        {
            if let Some(trouble) = progress.trouble.as_ref().filter(|_| last.is_none_or(|(said, _)| !said[0])) {
                events::warn(format!("segments are not being stored: {trouble}"));
            }
            let store = member.store.clone().for_streamer(writer.access.lease);
            _ = store.put(&timeline(member.cluster.id), &progress).await;
            last = Some((state, Instant::now()));
        }
        sleep(POLL).await;
    }
}
