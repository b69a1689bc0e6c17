//! The ends of a rotation that show that the dropped keys are refused: on this host, and in the whole cluster.

use std::time::Duration;

use anyhow::{Result, bail};
use tokio::time::Instant;

use super::dependents;
use crate::{
    base::{clock, events, retry},
    driver::{Recovery, Step, Work},
    etcd::Member,
    fleet::{
        Session,
        rotation::{NAME, Probes, Progress},
    },
    health::{Depth, Dropped, OldCredentials},
    pki::Lineage,
};

/// For a server that is just starting.
const STARTING: Duration = Duration::from_secs(3);
/// For a pod to get a new token, and for its watch to come back.
const PODS: Duration = Duration::from_secs(180);

pub fn prove(lineage: Lineage, progress: Progress, own: Member) -> Step {
    let description = "check that credentials of the dropped keys are refused";
    Step::new("prove-refused", description, Recovery::Keep, async move |Work { session, .. }| {
        // They outlast the keys, so that `status` can try them again.
        let probes = Probes { rotation: progress.rotation.id.clone(), probes: lineage.probes(clock::now())? };
        retry("etcd to accept the record", async || session.store().await?.put(NAME, &probes).await).await?;
        let dropped = Dropped::new(&progress, Some(&probes), Depth::Full);
        let answers = async || {
            let trials = dropped.try_control_plane(session, &own).await;
            trials.into_iter().map(|it| Ok((it.key, it.is_accepted?))).collect::<Result<Vec<_>>>()
        };
        for (key, is_accepted) in retry("this host's servers to answer", answers).await? {
            if is_accepted {
                bail!(
                    "this host still accepts a credential of the dropped {key}. Find the flag or the file that names that \
                     key in the manifests, remove it, and run `agent rotate`"
                );
            }
            events::note(format!("a credential of the dropped {key} is refused"));
        }
        Ok(())
    })
}

/// The promise of `finish` and `abort`. It fails unless the rotation has ended and every server refuses the dropped keys.
pub async fn require_dead(session: &Session) -> Result<()> {
    let cluster = session.held_cluster().await?;
    let Some(progress) = Progress::read(session, &cluster).await? else { return Ok(()) };
    let mut found = OldCredentials::check(session, &cluster, Depth::Full).await?;
    let began = Instant::now();
    while !found.are_dead() && began.elapsed() < if found.has_pod_behind { PODS } else { STARTING } {
        tokio::time::sleep(STARTING).await;
        found = OldCredentials::check(session, &cluster, Depth::Full).await?;
    }
    if !progress.has_ended() {
        bail!("{}{}", dependents::summary(session, None).await?, found.listing());
    }
    if !found.are_dead() {
        bail!("the dropped keys may still give access. Correct this, and run the command again:{}", found.listing());
    }
    if !found.unreached.is_empty() {
        let names = dependents::first_few(&found.unreached);
        events::warn(format!(
            "these servers have the new keys, but this host cannot reach them to test the old ones: {names}"
        ));
    }
    Ok(())
}
