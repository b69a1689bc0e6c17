//! Asks the hosts whether they can take the config, before anything is installed on any of them.

use std::{cell::RefCell, collections::BTreeMap};

use anyhow::Result;
use futures::{StreamExt, future::join_all, stream};

use super::{
    hosts::{Machine, agent_path},
    needs::Needs,
    stock::Stock,
};
use crate::{
    base::{Refusal, refuse_unless},
    config::{Config, Endpoint},
    node::{
        fixed,
        inspection::{self, Installation, Objection, Purpose},
    },
    remote::{
        PARALLEL, Remote, Standing,
        parcel::SCRATCH,
        questions::{Inspect, TryRepository},
    },
    supply::{self, Arch, Blob},
};

/// The hosts that have programs in their scratch folder, each with whether the agent is among them.
#[derive(Default)]
pub struct Scratch(RefCell<BTreeMap<String, (Remote, bool)>>);

impl Scratch {
    fn note(&self, host: &Machine, has_agent: bool) {
        self.0.borrow_mut().entry(host.name().into()).or_insert((host.remote.clone(), false)).1 |= has_agent;
    }

    fn has_agent(&self, host: &Machine) -> bool {
        self.0.borrow().get(host.name()).is_some_and(|(_, has_agent)| *has_agent)
    }

    /// A host that cannot be reached keeps its folder until the next run.
    pub async fn clear(self) {
        let clear = async |(remote, _): (Remote, bool)| _ = remote.clear_scratch().await;
        stream::iter(self.0.into_inner().into_values()).for_each_concurrent(PARALLEL, clear).await;
    }
}

pub struct Trial<'a> {
    pub config: &'a Config,
    pub hosts: &'a [Machine],
    pub needs: &'a [Needs],
    pub builds: &'a BTreeMap<Arch, Blob>,
    /// The first host of a new cluster.
    pub founder: Option<usize>,
    pub has_bundle: bool,
    pub scratch: &'a Scratch,
}

impl Trial<'_> {
    fn build(&self, host: &Machine) -> &Blob {
        &self.builds[&host.facts.arch.unwrap_or(Arch::OWN)]
    }

    /// The path of this build on the host.
    async fn agent_on(&self, index: usize) -> Result<String> {
        let (host, staged) = (&self.hosts[index], format!("{SCRATCH}/agent"));
        if !self.needs[index].agent {
            return Ok(host.agent().into());
        }
        if !self.scratch.has_agent(host) {
            self.scratch.note(host, false);
            host.remote.put_agent(&staged, self.build(host)).await?;
            self.scratch.note(host, true);
        }
        Ok(staged)
    }

    pub async fn install_agent(&self, host: &Machine) -> Result<()> {
        match self.scratch.has_agent(host) {
            true => host.remote.install_agent_from_scratch(agent_path(&host.facts)).await,
            false => host.remote.put_agent(agent_path(&host.facts), self.build(host)).await,
        }
    }

    /// `None` for a host whose needs do not change.
    fn purpose(&self, index: usize) -> Result<Option<Purpose>> {
        let host = &self.hosts[index];
        if host.facts.standing == Standing::Blank {
            return Ok(Some(if self.founder == Some(index) { Purpose::Found } else { Purpose::Join }));
        }
        let applied =
            host.facts.applied.as_ref().filter(|text| **text != self.config.text()).and_then(|_| host.applied());
        let entry = applied.as_ref().and_then(|it| Some((it, it.nodes().iter().find(|node| node.key == host.name())?)));
        let Some((applied, node)) = entry else { return Ok(None) };
        let old = applied.settings_of(node, host.settings.kubernetes_version)?;
        fixed::check_virtual_ip(&old, &host.settings)?;
        Ok(inspection::changes_network(&old, &host.settings).then_some(Purpose::Change))
    }

    fn installation(&self, host: &Machine) -> Installation {
        let (downloads, image) =
            (self.config.downloads(), supply::registry::full_name(&supply::pause_image(&host.settings)));
        let origin = image.split('/').next().unwrap_or_default();
        let listed = downloads.registries.iter().find(|(name, _)| name.0 == origin).map(|(_, registry)| registry);
        let mirror = listed.map_or(downloads.registry_mirror.as_ref(), |registry| registry.mirror.as_ref());
        let url =
            mirror.map_or(format!("https://{origin}"), |url| url.0.clone()).parse::<http::Uri>().unwrap_or_default();
        let is_secure = url.scheme_str() == Some("https");
        let server = url.host().map(|it| {
            Endpoint::new(it.trim_matches(['[', ']']), url.port_u16().unwrap_or(if is_secure { 443 } else { 80 }))
        });
        Installation {
            registry: server.filter(|_| !self.has_bundle).map(|server| server.to_string()),
            needs_public_cas: is_secure && downloads.registries.values().all(|registry| registry.ca.is_none()),
        }
    }

    async fn objections(&self, index: usize) -> Result<Vec<Objection>> {
        let (host, Some(purpose)) = (&self.hosts[index], self.purpose(index)?) else { return Ok(Vec::new()) };
        let installation = (purpose != Purpose::Change).then(|| self.installation(host));
        let request = Inspect { config: self.config.text().into(), purpose, installation };
        host.remote.consult(&self.agent_on(index).await?, "inspect", &request).await
    }

    /// The refusal has every host's findings.
    pub async fn inspect(&self) -> Result<(), Refusal> {
        let answers = stream::iter(0..self.hosts.len()).map(|index| self.objections(index)).buffered(PARALLEL / 2);
        let (mut problems, mut advice) = (String::new(), String::new());
        for (host, answer) in self.hosts.iter().zip(answers.collect::<Vec<_>>().await) {
            let found = match answer {
                Ok(objections) => Vec::from_iter(objections.iter().map(ToString::to_string)),
                Err(error) => {
                    problems += &format!("\n  {}: {error:#}", host.name());
                    continue;
                }
            };
            for objection in found {
                problems += &format!("\n  {}: {objection}", host.name());
                advice = format!("\n{}", inspection::HOW_TO_SKIP);
            }
        }
        refuse_unless!(problems.is_empty(), "nothing was changed:{problems}{advice}");
        Ok(())
    }

    /// Each control-plane host that is new to the repository opens it. The first creates it, if the cluster has none yet.
    pub async fn try_repository(&self, stock: &Stock) -> Result<(), Refusal> {
        let is_new_to_it = |index: &usize| {
            let host = &self.hosts[*index];
            let location = |config: &Config| config.backup().map(|backup| backup.repository);
            host.is_control_plane()
                && host.settings.backup.is_some()
                && host.applied().as_ref().and_then(location) != location(self.config)
        };
        let hosts = Vec::from_iter((0..self.hosts.len()).filter(is_new_to_it));
        let is_unused = hosts.len() == self.hosts.iter().filter(|host| host.is_control_plane()).count();
        let (creator, others) = hosts.split_at(usize::from(is_unused).min(hosts.len()));
        for (group, creates) in [(creator, true), (others, false)] {
            let answers = join_all(group.iter().map(|index| self.open_repository(*index, stock, creates))).await;
            let problem = |(index, answer): (&usize, Result<()>)| {
                Some(format!("\n  {}: {:#}", self.hosts[*index].name(), answer.err()?))
            };
            let problems = String::from_iter(group.iter().zip(answers).filter_map(problem));
            refuse_unless!(
                problems.is_empty(),
                "no host was changed, since the backup repository cannot be used:{problems}"
            );
        }
        Ok(())
    }

    async fn open_repository(&self, index: usize, stock: &Stock, creates: bool) -> Result<()> {
        let (host, needs) = (&self.hosts[index], &self.needs[index]);
        if let Some(restic) = stock.restic(needs) {
            self.scratch.note(host, false);
            host.remote.put_restic_in_scratch(restic).await?;
        }
        let (config, secrets) = (self.config.text().into(), stock.secrets_for(needs));
        let request = TryRepository { config, secrets, creates, is_for_new_cluster: self.founder.is_some() };
        let failure: Option<String> =
            host.remote.consult(&self.agent_on(index).await?, "try-repository", &request).await?;
        failure.map_or(Ok(()), |why| Err(anyhow::Error::msg(why)))
    }
}
