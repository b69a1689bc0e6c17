//! Which host runs the command.

use std::{path::Path, time::Duration};

use anyhow::{Result, anyhow, ensure};
use futures::{StreamExt, stream::FuturesUnordered};
use tokio::time::{Instant, timeout_at};

use crate::{
    base::{Refusal, Usage, events},
    config::{Config, ListedNode, Role},
    remote::{
        Remote,
        relay::{Connection, Greeting},
    },
};

/// Once one host is healthy, those before it in the config have this long to answer. So the choice is the same each time,
/// and a dead host costs no more than this.
const GRACE: Duration = Duration::from_millis(300);

/// The hosts of one config, and how to reach them.
#[derive(Clone, Copy)]
pub struct Hosts<'a> {
    pub config: &'a Config,
    pub ssh_config: Option<&'a Path>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Needs {
    HealthyHost,
    /// A command that only reads must also work in an outage.
    AnyAnswer,
}

pub struct Chosen {
    pub remote: Remote,
    pub connection: Connection,
    pub greeting: Greeting,
}

/// The best comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Healthy,
    Unhealthy,
    WithoutControlPlane,
    Unusable,
}

impl Rank {
    fn of(answer: &Result<Chosen>) -> Self {
        match answer.as_ref().map(|chosen| &chosen.greeting) {
            Ok(Greeting { role: Some(Role::ControlPlane), trouble: None, .. }) => Self::Healthy,
            Ok(Greeting { role: Some(Role::ControlPlane), .. }) => Self::Unhealthy,
            Ok(_) => Self::WithoutControlPlane,
            Err(_) => Self::Unusable,
        }
    }
}

/// `None` among the ranks is a host that has not answered yet.
fn best(ranks: &[Option<Rank>], needs: Needs) -> Option<usize> {
    let worst = if needs == Needs::HealthyHost { Rank::Healthy } else { Rank::WithoutControlPlane };
    let answered = ranks.iter().enumerate().filter_map(|(index, rank)| Some(((*rank)?, index)));
    answered.min().filter(|(rank, _)| *rank <= worst).map(|(_, index)| index)
}

impl Needs {
    /// Exit 3 is for a change that was not made. A command that reads has failed.
    fn unmet(self, message: String) -> anyhow::Error {
        if self == Self::HealthyHost { Refusal::new(message).into() } else { anyhow!(message) }
    }
}

impl Hosts<'_> {
    pub fn entry(&self, name: &str) -> Option<&ListedNode> {
        let nodes = self.config.nodes();
        let by_key = nodes.iter().find(|node| node.key.eq_ignore_ascii_case(name));
        by_key.or_else(|| nodes.iter().find(|node| node.name == name || node.host == name))
    }

    /// A host that is not listed is reached by that name, with the config's top-level `ssh`.
    pub async fn remote(&self, name: &str) -> Result<Remote> {
        let is_name = !name.is_empty() && !name.starts_with('-') && !name.contains(char::is_whitespace);
        ensure!(is_name, Usage(format!("--on `{name}` is not a host; the config lists {}", self.names())));
        match self.entry(name) {
            Some(node) => Remote::of(node, self.ssh_config).await,
            None => Remote::new(name, name, self.config.default_ssh(), self.ssh_config).await,
        }
    }

    pub fn names(&self) -> String {
        let names = Vec::from_iter(self.config.nodes().iter().map(|node| node.key.as_str()));
        match names.split_at_checked(8) {
            Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
            _ => names.join(", "),
        }
    }

    async fn connect(&self, remote: Remote, checks_health: bool) -> Result<Chosen> {
        let (connection, greeting) = remote.connect(checks_health).await?;
        let own = self.config.cluster_name();
        match greeting.cluster.as_deref().filter(|cluster| *cluster != own) {
            Some(other) => Err(anyhow!("it is in the cluster `{other}`, and this config is of `{own}`")),
            None => Ok(Chosen { remote, connection, greeting }),
        }
    }

    /// That host, whatever its health.
    pub async fn named(&self, name: &str, needs: Needs) -> Result<Chosen> {
        self.connect(self.remote(name).await?, false).await.map_err(|error| {
            let hint = self.entry(name).is_none().then(|| format!(". The config lists only {}", self.names()));
            needs.unmet(format!("cannot run this on {name}: {error:#}{}", hint.unwrap_or_default()))
        })
    }

    /// The first healthy control-plane host of the config. All are asked at once.
    pub async fn any(&self, needs: Needs) -> Result<Chosen> {
        let nodes = Vec::from_iter(self.config.nodes().iter().filter(|node| node.role == Role::ControlPlane));
        ensure!(!nodes.is_empty(), Usage("the config lists no control-plane host; name a host with --on".into()));
        let mut answers = self.ask_until_one_is_healthy(&nodes).await;
        let ranks = Vec::from_iter(answers.iter().map(|answer| answer.as_ref().map(Rank::of)));
        let trouble = |(node, answer): (&&ListedNode, &Option<Result<Chosen>>)| match answer.as_ref()? {
            Ok(chosen) => Some(format!("\n  {}: {}", node.key, chosen.greeting.trouble.as_ref()?)),
            Err(error) => Some(format!("\n  {}: {error:#}", node.key)),
        };
        let troubles = String::from_iter(nodes.iter().zip(&answers).filter_map(trouble));
        let Some(Ok(chosen)) = best(&ranks, needs).and_then(|index| answers[index].take()) else {
            let way_out = match ranks.iter().all(|rank| *rank == Some(Rank::Unusable)) {
                true => "If the hosts are lost, see docs/runbooks.md. To run this on this machine, add --here",
                false => "See `agent status --all`. To run this all the same, name a host with --on",
            };
            return Err(needs.unmet(format!("no control-plane host is healthy:{troubles}\n{way_out}")));
        };
        if chosen.greeting.trouble.is_some() {
            events::warn(format!("no control-plane host is healthy:{troubles}"));
        }
        Ok(chosen)
    }

    async fn ask_until_one_is_healthy(&self, nodes: &[&ListedNode]) -> Vec<Option<Result<Chosen>>> {
        let ask = async |(index, node): (usize, &&ListedNode)| {
            (index, async { self.connect(Remote::of(node, self.ssh_config).await?, true).await }.await)
        };
        let mut asking = FuturesUnordered::from_iter(nodes.iter().enumerate().map(ask));
        let (mut answers, mut deadline) = (Vec::from_iter(nodes.iter().map(|_| None)), None);
        loop {
            let next = match deadline {
                Some(deadline) => timeout_at(deadline, asking.next()).await.ok().flatten(),
                None => asking.next().await,
            };
            let Some((index, answer)) = next else { return answers };
            answers[index] = Some(answer);
            match answers.iter().position(|answer| answer.as_ref().map(Rank::of) == Some(Rank::Healthy)) {
                Some(first) if answers[..first].iter().all(Option::is_some) => return answers,
                Some(_) => deadline = deadline.or(Some(Instant::now() + GRACE)),
                None => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_goes_only_to_a_healthy_host_and_a_question_to_the_best_that_answers() {
        // Healthy, unhealthy, blank, dead, and no answer yet.
        for (states, for_change, for_question) in [
            ("HHH", Some(0), Some(0)),
            ("?HH", Some(1), Some(1)),
            ("udH", Some(2), Some(2)),
            ("buu", None, Some(1)),
            ("dbb", None, Some(1)),
            ("ddd", None, None),
        ] {
            let rank = |state| match state {
                'H' => Some(Rank::Healthy),
                'u' => Some(Rank::Unhealthy),
                'b' => Some(Rank::WithoutControlPlane),
                'd' => Some(Rank::Unusable),
                _ => None,
            };
            let ranks = Vec::from_iter(states.chars().map(rank));
            assert_eq!(best(&ranks, Needs::HealthyHost), for_change, "{states}");
            assert_eq!(best(&ranks, Needs::AnyAnswer), for_question, "{states}");
        }
    }
}
