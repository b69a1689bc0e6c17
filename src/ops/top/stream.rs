//! The writes of a longer time than etcd remembers, from the continuous backup.

use anyhow::Result;
use jiff::Timestamp;

use super::tally::{More, Tally, Usage};
use crate::{
    archive::{Archive, Which, outline::Opener},
    backup::stream::{Damage, Moment},
    base::refuse_unless,
    node::Agent,
};

/// Adds the writes from that time on. Returns what the stream lacks of them.
pub async fn read(agent: &Agent, opener: &Opener, since: Timestamp, tally: &mut Tally) -> Result<Vec<String>> {
    let (archive, mut unchecked) = (Archive::open(agent, &Which::default()).await?, Vec::new());
    refuse_unless!(
        archive.spans[0].base.stream.is_some(),
        "--since needs `backup.continuous: true`; without --since, the writes since etcd's last compaction are counted"
    );
    unchecked.extend(archive.spans[0].gap.as_ref().map(|gap| format!("the latest writes: {gap}")));
    for (index, span) in archive.spans.iter().enumerate() {
        let first = archive.first_segment_since(span, since).map_or(i64::MAX, |segment| *segment.start());
        let reading = archive.read_backwards(&span.base, first..=span.end.revision, |_, revision| {
            if Moment::labelled(revision.number, revision.time).time >= since {
                revision
                    .changes
                    .iter()
                    .for_each(|change| tally.add(opener, change, Usage::of_write(change), More::MayFollow));
            }
            true
        });
        if let Err(error) = reading.await {
            unchecked.push(format!("some writes after {:.0}: {}", span.base.time, error.downcast::<Damage>()?));
        }
        if span.base.time <= since {
            break;
        }
        if !archive.spans.get(index + 1).is_some_and(|older| older.is_continued) {
            unchecked.push(format!("the writes before {:.0}, where this stream begins", span.base.time));
            break;
        }
    }
    Ok(unchecked)
}
