//! Takes this host through a rotation, or to a CA's extension, that was begun on another.

use std::{convert::Infallible, time::Duration};

use anyhow::Result;
use tokio::time::{Instant, sleep};

use super::support::{Trouble, is_host_busy, keys_change, run_agent};
use crate::{
    base::events,
    config::Role,
    fleet::{
        Diagnosis, Session,
        rotation::{self, Extension, NAME, Progress},
    },
    node::Agent,
    pki,
};

/// A read of one key, on a connection that is kept.
const ETCD_POLL: Duration = Duration::from_secs(1);
/// Thousands of workers may be asking.
const API_POLL: Duration = Duration::from_secs(10);
const ROUND: Duration = Duration::from_secs(600);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

/// Returns the command that has something to do, or `None` when the round is over.
async fn await_work(session: &Session) -> Result<Option<&'static [&'static str]>> {
    const ROTATE: &[&str] = &["rotate", "--no-wait"];
    let (began, api) = (Instant::now(), session.api().await?);
    let is_worker = session.settings.node.role == Role::Worker;
    let store = if is_worker { None } else { Some(session.etcd()?.store_at(session.settings.etcd_client_url())) };
    let (mut seen, mut next_look) = (None, began);
    while began.elapsed() < ROUND && !rotation::is_interrupted(session)? {
        let is_time = Instant::now() >= next_look;
        let mut is_due = false;
        if let Some(store) = &store {
            let progress: Option<Progress> = store.get(NAME).await?;
            // Asking every member costs more, so it is done only when the record has changed.
            is_due = (progress != seen || (is_time && progress.as_ref().is_some_and(|it| !it.has_ended())))
                && rotation::is_due(session).await?;
            seen = progress;
            let offered = if is_time { store.get::<Extension>(NAME).await? } else { None };
            if offered.is_some_and(|it| !pki::later_authorities(&session.credentials, &it.authorities).is_empty()) {
                return Ok(Some(&["certs", "extend-ca"]));
            }
        }
        if is_due || (is_time && rotation::node_part(session, &api).await?.is_some()) {
            return Ok(Some(ROTATE));
        }
        next_look = if is_time { Instant::now() + API_POLL } else { next_look };
        sleep(if is_worker { API_POLL } else { ETCD_POLL }).await;
    }
    Ok(rotation::is_interrupted(session)?.then_some(ROTATE))
}

pub async fn serve(agent: &Agent) -> Infallible {
    let (mut trouble, mut pause) = (Trouble::default(), ETCD_POLL);
    loop {
        let look = async {
            tokio::select! {
                () = keys_change(agent) => Ok(None),
                work = async { await_work(&Diagnosis::find(agent)?.session).await } => work,
            }
        };
        // A cluster that does not answer is reported by `status`, and another agent on the host may be doing this work.
        let work = Box::pin(look).await.ok().flatten().filter(|_| !is_host_busy(agent));
        if let Some(words) = work {
            events::note(format!("running `agent {}`", words.join(" ")));
            let result = run_agent(agent, words).await;
            pause = if result.is_ok() { ETCD_POLL } else { LONGEST_PAUSE.min(pause * 2) };
            trouble.report("key rotation failed on this host", result);
        }
        sleep(if work.is_some() { pause } else { ETCD_POLL * 2 }).await;
    }
}
