//! Takes a backup whenever the stream needs a new base.

use std::time::Duration;

use anyhow::Result;
use jiff::SignedDuration;
use tokio::time::{Instant, sleep};

use super::{ROUND, access::Term, audit::Audit};
use crate::{
    backup::{self, stream::Writer},
    base::{clock, events, first_line, simulated},
    config::paths,
    etcd::streams::{Base, timeline},
    health::{Lack, Shortfall},
    node::Agent,
    services::support::run_agent,
};

const MAX_REVISIONS: i64 = 1_000_000;
const MAX_BYTES: u64 = 1 << 30;
/// Retention runs after a backup, and `status` wants one a day.
const MAX_AGE: SignedDuration = SignedDuration::from_hours(12);
/// If something keeps deleting segments, new streams must not follow each other without a pause.
const SHORTEST_STREAM: Duration = Duration::from_secs(15);
const PAUSE: Duration = Duration::from_secs(3);
const LONGEST_PAUSE: Duration = Duration::from_secs(120);

/// Why `last` no longer does, where `now` describes a backup that would be taken now.
fn why_due(last: Option<&Base>, now: &Base, bytes_since: u64) -> Option<&'static str> {
    let Some(last) = last else { return Some("first base of a stream") };
    [
        (now.kubernetes_version > last.kubernetes_version, "Kubernetes was upgraded"),
        (now.keys != last.keys, "a CA or an encryption key has changed"),
        (now.revision - last.revision > MAX_REVISIONS || bytes_since > MAX_BYTES, "a replay would take long"),
        (now.time.duration_since(last.time).abs() > MAX_AGE, "the last base is 12 hours old"),
    ]
    .into_iter()
    .find_map(|(holds, why)| holds.then_some(why))
}

async fn back_up(agent: &Agent, why: &str) -> Result<()> {
    simulated!(back_up(agent).await);
    run_agent(agent, &["backup", "--label", why]).await
}

/// Ends when segments are missing or damaged, so that a new stream must begin.
pub async fn keep_fresh(writer: &Writer<Term>) -> Shortfall {
    let (mut keeper, began, mut pause) = (Keeper::default(), Instant::now(), PAUSE);
    loop {
        match Box::pin(keeper.round(writer)).await {
            Ok(Next::Wait(wait)) => {
                pause = PAUSE;
                sleep(wait).await;
            }
            Ok(Next::NewStream(damage)) if began.elapsed() >= SHORTEST_STREAM => return damage,
            Ok(Next::NewStream(_)) => sleep(PAUSE).await,
            Err(error) => {
                events::warn(format!("the stream has got no new base: {}", first_line(&error)));
                pause = LONGEST_PAUSE.min(pause * 2);
                sleep(pause / 2).await;
            }
        }
    }
}

enum Next {
    Wait(Duration),
    NewStream(Shortfall),
}

#[derive(Default)]
struct Keeper {
    audit: Audit,
    /// Bases that were taken with no round between them that needed none.
    in_a_row: u32,
    /// The revision of the last base, and how much had been stored when it was first seen.
    counted_from: (i64, u64),
}

impl Keeper {
    async fn round(&mut self, writer: &Writer<Term>) -> Result<Next> {
        let (member, stream) = (writer.access.member(), &writer.stream);
        let session = &member.session;
        let last = member.store.get::<Base>(&timeline(member.cluster.id)).await?;
        let mut last = last.filter(|base| base.stream == stream.id && base.revision >= stream.after);
        if let Some(base) = &last {
            if is_catching_up(writer, base) {
                return Ok(Next::Wait(PAUSE / 6));
            }
            match self.audit.run(writer, base.revision).await? {
                Some(damage) if damage.lack == Lack::Segments => return Ok(Next::NewStream(damage)),
                Some(_) => last = None,
                None => {}
            }
        }
        writer.access.has_base.set(last.is_some());
        if let Some(last) = last.as_ref().filter(|last| last.revision != self.counted_from.0) {
            self.counted_from = (last.revision, writer.stored_bytes.get());
        }
        let files = backup::collect(session.host(), &session.settings.etcd.data_dir)?;
        let now = Base {
            stream: stream.id.clone(),
            revision: member.cluster.revision(),
            time: clock::now(),
            kubernetes_version: session.settings.kubernetes_version,
            keys: backup::keys_digest(&files)?,
        };
        let Some(why) = why_due(last.as_ref(), &now, writer.stored_bytes.get() - self.counted_from.1) else {
            self.in_a_row = 0;
            return Ok(Next::Wait(ROUND));
        };
        // An operation ends with a backup of its own.
        if member.store.lock_holder().await?.is_some() || session.host().is_locked(paths::STATE)? {
            return Ok(Next::Wait(PAUSE / 3));
        }
        events::note(format!("taking a backup: {why}"));
        back_up(&session.agent, why).await?;
        // Should a backup not help, they must not follow each other without a pause.
        self.in_a_row += 1;
        Ok(Next::Wait(LONGEST_PAUSE.min(PAUSE * (self.in_a_row - 1))))
    }
}

/// Segments that are still on their way would look like missing ones.
fn is_catching_up(writer: &Writer<Term>, base: &Base) -> bool {
    let needed = if writer.stream.is_batched { 0 } else { base.revision };
    writer.stored_revision.get() < Some(needed)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Version;

    #[test]
    fn a_base_is_due_when_the_last_one_would_restore_badly_or_slowly() {
        let (time, kubernetes_version) = (jiff::Timestamp::UNIX_EPOCH, Version::new(1, 33, 4));
        let last = || Base { stream: "a".into(), revision: 10, time, kubernetes_version, keys: "k".into() };
        for (now, bytes, expected) in [
            (Base { revision: MAX_REVISIONS, time: time + MAX_AGE, ..last() }, MAX_BYTES, None),
            (Base { kubernetes_version: Version::new(1, 33, 0), ..last() }, 0, None),
            (Base { kubernetes_version: Version::new(1, 34, 0), ..last() }, 0, Some("Kubernetes was upgraded")),
            (Base { keys: "new".into(), ..last() }, 0, Some("a CA or an encryption key has changed")),
            (Base { revision: MAX_REVISIONS + 11, ..last() }, 0, Some("a replay would take long")),
            (last(), MAX_BYTES + 1, Some("a replay would take long")),
            (Base { time: time - MAX_AGE * 2, ..last() }, 0, Some("the last base is 12 hours old")),
            (Base { time: time + MAX_AGE * 2, ..last() }, 0, Some("the last base is 12 hours old")),
        ] {
            assert_eq!(why_due(Some(&last()), &now, bytes), expected);
        }
        assert!(why_due(None, &last(), 0).is_some());
    }
}
