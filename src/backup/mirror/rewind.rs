//! What a person can do to a mirror: take it back to an earlier time, or let it go on after an alarm.

use anyhow::Result;
use jiff::Timestamp;

use super::{
    expiry::ASIDE,
    ledger::{self, Alarm, Ledger, SNAPSHOTS},
    link::{Mirror, Received},
};
use crate::{
    backup::{Repository, stream::Storage},
    base::{clock, refuse_unless},
    pki,
};

/// It ends a mirror that is running.
async fn replace(storage: &Storage, mut ledger: Ledger) -> Result<()> {
    ledger.run = pki::random_hex(8);
    storage.write(ledger::PATH, serde_json::to_vec(&ledger)?).await
}

async fn shift(storage: &Storage, from: &str, to: &str) -> Result<()> {
    let Some(file) = Received::from(storage, from).await? else { return Ok(()) };
    if Received::from(storage, to).await?.is_none() {
        file.store(storage, to).await?;
    }
    storage.remove(&[from.into()]).await
}

impl Mirror {
    /// Sets aside every key, index and snapshot that was seen after `time`, and brings back those seen before it. Data
    /// that no index names does no harm. Returns how many snapshots are aside.
    pub async fn rewind(target: &Repository, time: Timestamp) -> Result<usize> {
        let (mut ledger, storage) = (Self::read(target).await?, Storage::open(target, "", false).await?);
        let snapshots = || ledger.files.iter().filter(|(path, _)| path.starts_with(SNAPSHOTS)).map(|(_, it)| it.seen);
        let later = snapshots().filter(|seen| *seen > time).count();
        refuse_unless!(
            later < snapshots().count(),
            "the mirror has no backup that it had at {time:.0}; name a later time"
        );
        let own = || Alarm::new(clock::now(), "it was taken back with --as-of".into());
        ledger.alarm = Some(Alarm { as_of: Some(time), ..ledger.alarm.take().unwrap_or_else(own) });
        replace(&storage, ledger.clone()).await?;
        for (path, receipt) in ledger.files.iter().filter(|(path, _)| !path.starts_with("data/")) {
            let aside = format!("{ASIDE}{path}");
            match receipt.seen > time {
                true => shift(&storage, path, &aside).await?,
                false => shift(&storage, &aside, path).await?,
            }
        }
        Ok(later)
    }

    /// Takes the source as it is now for the truth. Nothing is removed. Returns the alarm that is over.
    pub async fn accept(target: &Repository) -> Result<Option<Alarm>> {
        let mut ledger = Self::read(target).await?;
        let Some(alarm) = ledger.alarm.take() else { return Ok(None) };
        // The next survey finds those that the source still has, and can then miss none.
        ledger.files.values_mut().for_each(|receipt| receipt.gone = receipt.gone.or(Some(clock::now())));
        ledger.most_snapshots = 0;
        for sighting in ledger.streams.values_mut().flat_map(|streams| streams.0.values_mut()) {
            sighting.is_accepted = true;
            sighting.appeared = sighting.grew;
        }
        replace(&Storage::open(target, "", false).await?, ledger).await.map(|()| Some(alarm))
    }
}
