//! Watches how the segments are stored: whether another route would be better, and whether deleting them frees space.

use std::{convert::Infallible, time::Duration};

use anyhow::Result;
use tokio::time::sleep;

use super::access::Term;
use crate::{
    backup::{
        Growth,
        stream::{Access, Writer},
    },
    base::{clock, first_line},
    etcd::streams::Caveat,
};

/// Long enough for a host that can write directly to take over first.
const TROUBLE_SECONDS: i64 = 30;
const AFTER_OUTAGE: Duration = Duration::from_secs(60);
const DIRECT_PROBES_EVERY: Duration = Duration::from_secs(300);
/// Each change of route begins a new stream, so a server that works only now and then must not cause one.
const DIRECT_PROBES_IN_A_ROW: u32 = 3;
/// A look costs four requests, so it is frequent only while there is something to correct.
const GROWTH_EVERY: Duration = Duration::from_hours(3);
const GROWTH_AGAIN: Duration = Duration::from_secs(1200);

/// Returns once the stream should take the other route.
pub async fn await_better_route(writer: &Writer<Term>) {
    match (writer.stream.is_batched, writer.access.repository.needs_batches()) {
        (false, _) => await_failure_that_restic_avoids(writer).await,
        (true, false) => await_working_client(&writer.access).await,
        (true, true) => std::future::pending().await,
    }
}

async fn await_failure_that_restic_avoids(writer: &Writer<Term>) {
    let failing_since = || writer.trouble.borrow().as_ref().map(|(since, _)| *since);
    loop {
        sleep(Duration::from_secs(1)).await;
        let Some(since) =
            failing_since().filter(|since| clock::now().duration_since(*since).as_secs() > TROUBLE_SECONDS)
        else {
            continue;
        };
        let member = writer.access.member();
        // restic would fill etcd's disk, which the writer refuses to do.
        if writer.access.check_room().is_ok()
            && let Ok(repository) = member.repository().await
            && repository.failure_that_restic_avoids(&member.session.settings.cluster_name).await.is_some()
            && failing_since() == Some(since)
        {
            return;
        }
        sleep(AFTER_OUTAGE).await;
    }
}

async fn await_working_client(term: &Term) {
    let mut in_a_row = 0;
    loop {
        let probed = probe_directly(term).await;
        in_a_row = if probed.is_ok() { in_a_row + 1 } else { 0 };
        if in_a_row == DIRECT_PROBES_IN_A_ROW {
            return;
        }
        let why = probed.err().map_or("it works again, and is tried for a while".into(), |error| first_line(&error));
        term.route_caveat.replace(Some(Caveat {
            problem: format!("restic writes the segments, so up to 60 s of writes are at risk. The agent's own client has failed: {why}"),
            remedy: "correct that; the stream then returns to that client within 15 minutes".into(),
        }));
        sleep(DIRECT_PROBES_EVERY).await;
    }
}

async fn probe_directly(term: &Term) -> Result<()> {
    term.storage(false).await?.probe().await
}

pub async fn watch_growth(writer: &Writer<Term>) -> Infallible {
    loop {
        let look = async { writer.access.storage(writer.stream.is_batched).await?.growth().await };
        let pause = match look.await {
            Ok(growth) => {
                let pause = if growth.is_some() { GROWTH_AGAIN } else { GROWTH_EVERY };
                writer.access.growth.replace(growth);
                pause
            }
            // The writer reports a repository that fails.
            Err(_) => AFTER_OUTAGE,
        };
        sleep(pause).await;
    }
}

/// For `status`.
pub fn caveats(writer: &Writer<Term>) -> Vec<Caveat> {
    let growth =
        writer.delete_trouble.borrow().clone().map(Growth::DeleteFails).or(writer.access.growth.borrow().clone());
    let growth = growth.map(|growth| Caveat { problem: growth.to_string(), remedy: growth.remedy().into() });
    writer.access.route_caveat.borrow().clone().into_iter().chain(growth).collect()
}
