//! `--rotate` and `--leaked`. Each host follows by itself, unless it has no service; then it is told to.

use anyhow::Result;
use serde_json::Value;

use super::rollout::{Rollout, run_steps};
use crate::{base::events, remote::PARALLEL};

/// `--leaked` and `abort` each stop twice for hosts that have no service.
const ROUNDS: usize = 3;

impl Rollout<'_> {
    async fn run_rotate(&self, index: usize, words: &[&str]) -> Result<Value> {
        let mut all = [&[self.program(index), "rotate"], words].concat();
        all.extend(self.agent.options.yes.then_some("--yes"));
        self.hosts[index].remote.perform(&all, b"").await
    }

    /// Returns whether any host had not followed.
    async fn make_hosts_follow(&self) -> Result<bool> {
        let mut was_late = false;
        for is_control_plane in [true, false] {
            let status = self.ask_helper(&["rotate", "status"]).await?;
            let mut dependents = status["dependents"].as_array().into_iter().flatten();
            if dependents.any(|it| it["kind"] == "host" || it["kind"] == "kubelet") {
                let hosts =
                    self.hosts.iter().enumerate().filter(|(_, host)| host.is_control_plane() == is_control_plane);
                let steps =
                    hosts.map(|(index, host)| ("rotate", format!("{}: follow the rotation", host.name()), index));
                run_steps(steps, PARALLEL / 2, async |index| self.run_rotate(index, &[]).await.map(drop)).await?;
                was_late = true;
            }
        }
        Ok(was_late)
    }

    /// `words` follow `agent rotate`. That command has the last word, since it checks its own result.
    pub async fn rotate(&self, words: &[String]) -> Result<Value> {
        let words = Vec::from_iter(words.iter().map(String::as_str));
        let mut answer = self.run_rotate(self.helper.get(), &words).await;
        for _ in 0..ROUNDS {
            if !self.make_hosts_follow().await? {
                break;
            }
            match &answer {
                Ok(_) if words.contains(&"--leaked") => break,
                Ok(_) => return self.ask_helper(&["rotate", "status"]).await,
                Err(error) => events::note(format!("trying again, as more hosts have followed since: {error:#}")),
            }
            answer = self.run_rotate(self.helper.get(), &words).await;
        }
        answer
    }
}
