//! Whether a cluster still lives, as far as the repository can show it: its stream keeps growing.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use tokio::time::{Instant, sleep};

use super::Catalog;
use crate::{
    backup::{
        Entry,
        stream::{Cadence, Moment, Streams},
    },
    base::{clock, events},
};

/// The controllers renew their leases every 2 s, so even an idle cluster has new revisions in this time.
const SHORTEST_WATCH: Duration = Duration::from_millis(3500);
/// How long the streamer of version 0.1.0 keeps such renewals back. A batched stream is not watched for longer either.
const LONGEST_HEARTBEAT: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(500);

pub struct Watched {
    /// Only if they have grown, as when a streamer that has lost its cluster stores the rest of its buffer.
    pub streams: Option<Streams>,
    /// The latest moment of a stream that keeps growing.
    pub life: Option<Moment>,
}

/// The newest moment of each stream.
type Heads = BTreeMap<String, Moment>;

impl Catalog {
    /// Call it after the streams have been listed. It writes nothing. `own` is the timeline of the cluster that runs on
    /// this host, which is known to live.
    pub async fn watch_for_life(&self, own: Option<&str>) -> Result<Watched> {
        let mut heads = self.heads(&self.streams, own);
        let mut watched = Watched { streams: None, life: None };
        let Some(patience) = heads.iter().map(|(id, head)| self.patience(id, *head)).max() else { return Ok(watched) };
        if patience > SHORTEST_WATCH * 2 {
            events::note(format!(
                "the stream was written just now; watching for {} s whether it goes on",
                patience.as_secs()
            ));
        }
        let mut end = Instant::now() + patience;
        while Instant::now() < end {
            sleep(POLL.min(end.duration_since(Instant::now()))).await;
            let streams = Streams::list(&self.repository, &self.entries).await?;
            let earlier = std::mem::replace(&mut heads, self.heads(&streams, own));
            let is_further =
                |(id, head): &(&String, &Moment)| earlier.get(*id).is_none_or(|it| it.revision < head.revision);
            let Some((id, head)) = heads.iter().find(is_further) else { continue };
            if watched.streams.replace(streams).is_some() || self.base_of(id).is_some_and(Entry::is_batched) {
                watched.life = Some(*head);
                break;
            }
            end = Instant::now() + self.longest_silence(id);
        }
        Ok(watched)
    }

    /// Beside a living cluster, a stream without a base is that cluster's own new one.
    fn heads(&self, streams: &Streams, own: Option<&str>) -> Heads {
        let is_watched = |id: &str| match self.base_of(id).and_then(|base| self.timelines.get(base.timeline.as_ref()?))
        {
            Some(extent) => extent.is_current && Some(extent.id()) != own,
            None => own.is_none(),
        };
        let watched = streams.indexes.iter().filter(|(id, _)| is_watched(id));
        watched.filter_map(|(id, index)| Some((id.clone(), Moment::at_end(index.newest()?)))).collect()
    }

    /// From one segment of a living cluster to the next.
    fn longest_silence(&self, stream: &str) -> Duration {
        match self.base_of(stream) {
            Some(base) if base.is_batched() || base.timeline_record.is_none() => LONGEST_HEARTBEAT + SHORTEST_WATCH * 2,
            _ if self.repository.charges_for_requests() => Cadence::of(false).heartbeat + SHORTEST_WATCH * 2,
            _ => SHORTEST_WATCH,
        }
    }

    /// The silence that has passed already counts, but this host's clock may be wrong, so some watch is always kept.
    fn patience(&self, stream: &str, head: Moment) -> Duration {
        let passed = Duration::try_from(clock::now().duration_since(head.time)).unwrap_or_default();
        self.longest_silence(stream).saturating_sub(passed).max(SHORTEST_WATCH)
    }
}
