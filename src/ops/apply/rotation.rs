//! `--rotate` and `--leaked`. Each host follows by itself, unless it has no service; then it is told to.

use anyhow::Result;
use serde_json::Value;

use super::{
    machine::Machine,
    rollout::{Rollout, run_steps},
};
use crate::{base::events, remote::PARALLEL};

/// `--leaked` and `abort` each stop twice for hosts that have no service.
const ROUNDS: usize = 3;

impl Rollout<'_> {
    async fn run_rotate(&self, host: &Machine, words: &[&str]) -> Result<Value> {
        let mut all = [&[host.program(), "rotate"], words].concat();
        all.extend(self.is_agreed.then_some("--yes"));
        host.remote.perform(&all, b"").await
    }

    /// Returns whether any host had not followed.
    async fn make_hosts_follow(&self) -> Result<bool> {
        let mut was_late = false;
        for is_control_plane in [true, false] {
            let status = self.ask_helper(&["rotate", "status"]).await?;
            let mut dependents = status["dependents"].as_array().into_iter().flatten();
            if dependents.any(|it| it["kind"] == "host" || it["kind"] == "kubelet") {
                let hosts = self.inventory.selected().filter(|host| host.is_control_plane() == is_control_plane);
                let steps = hosts.map(|host| ("rotate", format!("{}: follow the rotation", host.name()), host));
                run_steps(steps, PARALLEL / 2, async |host| self.run_rotate(host, &[]).await.map(drop)).await?;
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
