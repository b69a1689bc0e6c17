//! Watches this host, and runs `agent repair` when a need has lasted.

use std::{convert::Infallible, time::Duration};

use anyhow::Result;
use tokio::time::{Instant, sleep};

use super::support::{Trouble, is_host_busy, run_agent_outside};
use crate::{
    etcd::hashes::Comparison,
    fleet::Diagnosis,
    health::{
        Watch,
        repair::{Look, Need},
    },
    host::File,
    node::{Agent, repairs::Remedy},
};

const INTERVAL: Duration = Duration::from_secs(10);
const HASH_INTERVAL: Duration = Duration::from_secs(60);
/// With a large database, the pause between two comparisons is this many times as long as one.
const HASH_PAUSES: u32 = 30;
const MOST_HASH_PAUSE: Duration = Duration::from_mins(10);

/// For how long a need must have lasted. What is only down may be about to start, or have been stopped for a moment.
fn patience(remedy: Remedy) -> Duration {
    Duration::from_secs(if remedy == Remedy::Start { 90 } else { 20 })
}

struct Repairer<'a> {
    agent: &'a Agent,
    hashes: Comparison,
    next_comparison: Instant,
    /// The remedy that every look since that time has asked for.
    wanted: Option<(Remedy, Instant)>,
    watch: Watch,
}

pub async fn serve(agent: &Agent) -> Infallible {
    let watch = Watch { version: Watch::FORMAT, ..Watch::default() };
    let mut repairer =
        Repairer { agent, hashes: Comparison::Unknown, next_comparison: Instant::now(), wanted: None, watch };
    let mut trouble = Trouble::default();
    loop {
        sleep(INTERVAL).await;
        trouble.report("self-repair has failed", Box::pin(repairer.round()).await);
    }
}

impl Repairer<'_> {
    async fn round(&mut self) -> Result<()> {
        if is_host_busy(self.agent) {
            self.wanted = None;
            return Ok(());
        }
        let diagnosis = Diagnosis::find(self.agent)?;
        let is_on = diagnosis.session.settings.recovery.repairs_itself;
        let need = self.look(&diagnosis, is_on).await?;
        let earlier = self.wanted.take();
        let Some(remedy) = need.remedy().filter(|_| is_on) else { return Ok(()) };
        let since = earlier.filter(|(earlier, _)| *earlier == remedy).map_or_else(Instant::now, |(_, since)| since);
        if since.elapsed() < patience(remedy) {
            self.wanted = Some((remedy, since));
            return Ok(());
        }
        self.next_comparison = Instant::now();
        run_agent_outside(self.agent, "agent-repair", &["repair"]).await
    }

    /// It also tells `status` what it has found.
    async fn look(&mut self, diagnosis: &Diagnosis, is_on: bool) -> Result<Need> {
        let began = Instant::now();
        let compares = began >= self.next_comparison;
        let look = Look::take(diagnosis, (!compares).then(|| self.hashes.clone())).await?;
        // A difference counts for `status` once it has shown at two revisions, and until the members are seen to agree.
        let is_certain = look.hashes == Comparison::Same || (compares && look.hashes == self.hashes);
        if compares {
            let is_settled = is_certain && look.hashes != Comparison::Unknown;
            let pause = if is_settled { HASH_INTERVAL } else { Duration::ZERO };
            (self.hashes, self.next_comparison) =
                (look.hashes.clone(), began + pause.max(began.elapsed() * HASH_PAUSES).min(MOST_HASH_PAUSE));
        }
        let mut watch = self.watch.clone();
        if is_certain && look.hashes != Comparison::Unknown {
            watch.differing_member = look.member.filter(|own| look.hashes == Comparison::OneDiffers(*own));
            watch.are_members_split = look.hashes == Comparison::Split;
        }
        watch.needs_person = match &look.need {
            Need::Person { why, .. } if is_on => Some(why.clone()),
            _ => None,
        };
        if watch != self.watch {
            self.agent.host.write(Watch::PATH, &File::public(serde_json::to_vec(&watch)?))?;
            self.watch = watch;
        }
        Ok(look.need)
    }
}
