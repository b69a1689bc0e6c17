//! Takes a backup whenever the stream needs a new base.

use std::{convert::Infallible, time::Duration};

use anyhow::Result;
use jiff::SignedDuration;
use tokio::time::{Instant, sleep};

use super::{Member, access::Term};
use crate::{
    backup::{
        self, Choice, catalog,
        stream::{Goal, Streams, Writer, windows},
    },
    base::{clock, events, first_line, simulated},
    config::paths,
    etcd::streams::{Base, Stream, timeline},
    node::Agent,
    services::support::run_agent,
};

const MAX_REVISIONS: i64 = 1_000_000;
const MAX_BYTES: u64 = 1 << 30;
/// Retention runs after a backup, and `status` wants one a day.
const MAX_AGE: SignedDuration = SignedDuration::from_hours(12);
/// How often the repository itself is asked whether the base and all that follows it are still there.
const CHECK_EVERY: Duration = Duration::from_hours(1);
const PAUSE: Duration = Duration::from_secs(3);
const LONGEST_PAUSE: Duration = Duration::from_secs(120);

/// Why `last` no longer does, where `now` describes a backup that would be taken now.
fn why_due(last: Option<&Base>, now: &Base, bytes_since: u64) -> Option<&'static str> {
    let Some(last) = last else { return Some("the stream has no base") };
    [
        (now.kubernetes_version > last.kubernetes_version, "Kubernetes was upgraded"),
        (now.keys != last.keys, "a CA or an encryption key has changed"),
        (now.revision - last.revision > MAX_REVISIONS || bytes_since > MAX_BYTES, "a replay would take long"),
        (now.time.duration_since(last.time) > MAX_AGE, "the last base is 12 hours old"),
    ]
    .into_iter()
    .find_map(|(holds, why)| holds.then_some(why))
}

async fn is_restorable(member: &Member, stream: &Stream) -> Result<bool> {
    let repository = member.repository().await?;
    let mut entries = catalog::of_cluster(&repository.list().await?.entries, &member.session.settings.cluster_name);
    entries.retain(|entry| entry.stream.as_ref().is_some_and(|of| of.id == stream.id));
    entries.iter_mut().for_each(|entry| entry.superseded = false);
    let newest = catalog::choose(&entries, &Choice::Newest)?.remove(0);
    let streams = Streams::list(&repository, &entries).await?;
    Ok(windows::bases(&entries, &newest, &streams.indexes, Goal::Latest).is_ok())
}

async fn back_up(agent: &Agent, why: &str) -> Result<()> {
    simulated!(back_up(agent).await);
    run_agent(agent, &["backup", "--label", why]).await
}

pub async fn keep_fresh(writer: &Writer<Term>) -> Infallible {
    let (mut pause, mut checked, mut in_a_row) = (PAUSE, None::<Instant>, 0);
    // The revision of the last base, and how much had been stored when it was first seen.
    let mut counted_from = (0, 0);
    loop {
        let member = writer.access.member();
        let (session, stream) = (&member.session, &writer.stream);
        let round = async {
            let last = member.store.get::<Base>(&timeline(member.cluster.id)).await?;
            let mut last = last.filter(|base| base.stream == stream.id && base.revision >= stream.after);
            if last.is_some() && checked.is_none_or(|when| when.elapsed() > CHECK_EVERY) {
                checked = is_restorable(&member, stream).await.unwrap_or(false).then(Instant::now);
            }
            last = last.filter(|_| checked.is_some());
            writer.access.has_base.set(last.is_some());
            if let Some(last) = last.as_ref().filter(|last| last.revision != counted_from.0) {
                counted_from = (last.revision, writer.stored_bytes.get());
            }
            let files = backup::collect(session.host(), &session.settings.etcd.data_dir)?;
            let now = Base {
                stream: stream.id.clone(),
                revision: member.cluster.revision(),
                time: clock::now(),
                kubernetes_version: session.settings.kubernetes_version,
                keys: backup::keys_digest(&files)?,
            };
            let Some(why) = why_due(last.as_ref(), &now, writer.stored_bytes.get() - counted_from.1) else {
                in_a_row = 0;
                return Ok(PAUSE * 4);
            };
            // An operation ends with a backup of its own.
            if member.store.lock_holder().await?.is_some() || session.host().is_locked(paths::STATE)? {
                return Ok(PAUSE / 3);
            }
            events::note(format!("taking a backup: {why}"));
            back_up(&session.agent, why).await?;
            // Should a backup not help, they must not follow each other without a pause.
            in_a_row += 1;
            anyhow::Ok(LONGEST_PAUSE.min(PAUSE * (in_a_row - 1)))
        };
        let wait = match Box::pin(round).await {
            Ok(wait) => {
                pause = PAUSE;
                wait
            }
            Err(error) => {
                events::warn(format!("the stream has got no new base: {}", first_line(&error)));
                pause = LONGEST_PAUSE.min(pause * 2);
                pause / 2
            }
        };
        sleep(wait).await;
    }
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
            (Base { time: time + MAX_AGE * 2, ..last() }, 0, Some("the last base is 12 hours old")),
        ] {
            assert_eq!(why_due(Some(&last()), &now, bytes), expected);
        }
        assert!(why_due(None, &last(), 0).is_some());
    }
}
