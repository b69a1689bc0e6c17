//! `status --all`: what every host says of itself over SSH.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde::Deserialize;
use serde_json::Value;
use tokio::time::Instant;

use crate::{
    base::events::{self, Event},
    config::{Config, Role},
    health::causes::{self, Cause, Witness},
    node::{Agent, Wanted, jobs::Job},
    remote::{
        self, Remote, Selection, input,
        relay::{FIND_AGENT, configs_differ},
    },
};

/// Three lines in base64. An agent from before `jobs` gives an empty one for that.
const ASK: &str = r#"line() { base64 | tr -d '\n'; echo; }
cat /etc/kubernetes/agent.yaml 2>/dev/null | line
agent jobs --output=json 2>/dev/null | line
[ "$1" = jobs ] || agent status --output=json 2>/dev/null | line"#;

pub struct Fleet {
    pub config: Config,
    pub hosts: Vec<HostStatus>,
    pub causes: Vec<Cause>,
}

pub struct HostStatus {
    pub name: String,
    /// The error says why there is none.
    pub status: Result<Value, String>,
    pub jobs: Vec<Job>,
    has_other_config: bool,
}

struct Answer {
    config: Vec<u8>,
    jobs: Option<Vec<Job>>,
    status: Value,
}

async fn ask(remote: &Remote, subject: &str) -> Result<Answer> {
    #[derive(Deserialize)]
    struct Listing {
        jobs: Vec<Job>,
    }
    let printed = remote.run(&format!("{FIND_AGENT}\n{ASK}"), &[subject], || input("")).await?;
    let mut lines = printed.lines().map(|line| BASE64_STANDARD.decode(line).unwrap_or_default());
    let [config, jobs, status] = std::array::from_fn(|_| lines.next().unwrap_or_default());
    let jobs = serde_json::from_slice(&jobs).ok().map(|listing: Listing| listing.jobs);
    Ok(Answer { config, jobs, status: serde_json::from_slice(&status).unwrap_or_default() })
}

/// In the order of the config.
pub async fn jobs_of_fleet(agent: &Agent, config: &Config) -> Vec<Result<Vec<Job>>> {
    remote::each(config, agent.options.ssh_config.as_deref(), async |_, remote| {
        ask(&remote, "jobs").await?.jobs.context("its agent does not list jobs; `agent apply` updates it")
    })
    .await
}

impl Fleet {
    pub async fn look(agent: &Agent) -> Result<Self> {
        let (config, _) = Wanted::of_fleet(agent)?;
        let answers = remote::each(&config, agent.options.ssh_config.as_deref(), async |_, remote| {
            let answer = ask(&remote, "status").await?;
            if !answer.status["healthy"].is_boolean() {
                bail!("its agent has failed: {}", answer.status["error"].as_str().unwrap_or("it printed no status"));
            }
            Ok(answer)
        });
        let (mut hosts, mut witnesses) = (Vec::new(), Vec::new());
        for (node, answer) in config.nodes().iter().zip(answers.await) {
            let name = node.key.clone();
            let host = match answer {
                Ok(Answer { config: theirs, jobs, status }) => {
                    let has_other_config = status["state"] != "blank" && configs_differ(config.text(), &theirs);
                    HostStatus { name, status: Ok(status), jobs: jobs.unwrap_or_default(), has_other_config }
                }
                Err(why) => HostStatus { name, status: Err(format!("{why:#}")), jobs: vec![], has_other_config: false },
            };
            witnesses.push(Witness::new(node, node.role == Role::ControlPlane, &host.status));
            hosts.push(host);
        }
        let mut causes = causes::find(&witnesses);
        let behind = Vec::from_iter(hosts.iter().filter(|host| host.has_other_config).map(|host| host.name.as_str()));
        causes.extend(causes::other_config(&behind, hosts.len()));
        Ok(Self { config, hosts, causes })
    }

    /// Looks until all is well and no job is running, or for as long as `recovery.patience`.
    pub async fn wait(agent: &Agent) -> Result<Self> {
        Self::wait_for_some(agent, &Selection::default()).await
    }

    /// The faults of other hosts do not count.
    pub async fn require_healthy(agent: &Agent, selection: &Selection) -> Result<()> {
        match Self::wait_for_some(agent, selection).await?.causes.first() {
            Some(cause) => bail!("but the cluster has a fault: {}; see `agent status --all`", cause.headline()),
            None => Ok(()),
        }
    }

    async fn wait_for_some(agent: &Agent, selection: &Selection) -> Result<Self> {
        let (config, version) = Wanted::of_fleet(agent)?;
        let patience = config.settings_of(&config.nodes()[0], version)?.recovery.patience;
        let (began, mut said) = (Instant::now(), String::new());
        loop {
            let mut fleet = Self::look(agent).await?;
            let is_left_out =
                |name: &String| config.nodes().iter().any(|node| node.key == *name && !selection.has(node));
            fleet.causes.retain(|cause| !cause.host.as_ref().is_some_and(is_left_out));
            let Some(seen) = fleet.obstacle().filter(|_| began.elapsed() < patience) else { return Ok(fleet) };
            if seen != said {
                said.clone_from(&seen);
                events::emit(Event::Waiting { what: "healthy hosts".into(), seen });
            }
            tokio::time::sleep((began.elapsed() / 10).clamp(Duration::from_secs(1), Duration::from_secs(10))).await;
        }
    }

    fn obstacle(&self) -> Option<String> {
        let job = self.jobs().first().map(|(host, job)| format!("\"{}\" is running on {host}", job.command));
        let is_starting = self.statuses().any(|status| status["workloadsStarting"] == true);
        job.or(self.causes.first().map(Cause::headline)).or(is_starting.then(|| "the network is still starting".into()))
    }

    pub fn is_healthy(&self) -> bool {
        self.causes.is_empty() && self.statuses().all(|status| status["healthy"] == true)
    }

    fn statuses(&self) -> impl Iterator<Item = &Value> {
        self.hosts.iter().filter_map(|host| host.status.as_ref().ok())
    }

    pub fn jobs(&self) -> Vec<(&str, &Job)> {
        self.hosts.iter().flat_map(|host| host.jobs.iter().map(|job| (host.name.as_str(), job))).collect()
    }

    /// As the host that knows the most of them lists them.
    pub fn nodes(&self) -> &[Value] {
        let lists = self.statuses().filter_map(|status| status["nodes"].as_array());
        lists.max_by_key(|nodes| nodes.len()).map_or(&[], Vec::as_slice)
    }
}
