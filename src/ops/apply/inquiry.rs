//! Asks the hosts what the config would mean for them, before anything is installed on any of them.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
};

use anyhow::Result;
use futures::{StreamExt, future::join_all, stream};

use super::{
    checks::{Remarks, UNCHANGED},
    inventory::Inventory,
    machine::{Machine, agent_path, repository_secrets},
    secrets::Secrets,
    stock::Stock,
};
use crate::{
    base::{Refusal, events},
    config::{Config, Endpoint, Version},
    node::{
        inspection::{self, Installation, Objection, Purpose},
        risks::Risk,
    },
    remote::{
        PARALLEL, Remote, Standing, input,
        parcel::OWN_SCRATCH,
        questions::{
            Consulted, Delivery, IfMissing, Inspect, RestorePoint, Review, ReviewHost, TriedRepository, TryRepository,
            Verdict, WantedBackups,
        },
    },
    supply::{self, Arch, Cache, Package, Release, registry},
};

/// The hosts that have programs in their scratch folder, each with their names.
#[derive(Default)]
pub struct Scratch(RefCell<BTreeMap<String, (Remote, BTreeSet<&'static str>)>>);

impl Scratch {
    fn has(&self, host: &Machine, program: &str) -> bool {
        self.0.borrow().get(host.name()).is_some_and(|(_, programs)| programs.contains(program))
    }

    async fn fill(&self, host: &Machine, program: &'static str, put: impl Future<Output = Result<()>>) -> Result<()> {
        if !self.has(host, program) {
            self.0.borrow_mut().entry(host.name().into()).or_insert((host.remote.clone(), BTreeSet::new()));
            put.await?;
            self.0.borrow_mut().entry(host.name().into()).and_modify(|(_, programs)| _ = programs.insert(program));
        }
        Ok(())
    }

    /// A host that cannot be reached keeps its folder for now.
    pub async fn clear(&self) {
        let clear = async |(remote, _): (Remote, _)| _ = remote.clear_scratch().await;
        stream::iter(self.0.take().into_values()).for_each_concurrent(PARALLEL, clear).await;
    }
}

pub struct Inquiry<'a> {
    pub config: &'a Config,
    pub stock: &'a Stock<'a>,
    pub scratch: &'a Scratch,
    /// The cluster's after the last rollout.
    pub last_version: Version,
    pub accepted_risks: &'a [Risk],
}

impl Inquiry<'_> {
    fn config_text(&self) -> String {
        String::from_utf8_lossy(self.config.text()).into()
    }

    /// The path of this build on the host.
    pub async fn agent_on(&self, host: &Machine) -> Result<String> {
        if !host.needs.agent {
            return Ok(host.agent().into());
        }
        let staged = format!("{}/agent", *OWN_SCRATCH);
        self.scratch.fill(host, "agent", host.remote.put_agent(&staged, &self.stock.agent(host)?)).await?;
        Ok(staged)
    }

    async fn lend(&self, host: &Machine, release: &Release) -> Result<()> {
        let name = release.package.program();
        let Some((_, program)) = self.stock.programs(release)?.into_iter().find(|(own, _)| own == name) else {
            return Ok(());
        };
        self.scratch.fill(host, name, host.remote.put_in_scratch(name, &program)).await
    }

    pub async fn install_agent(&self, host: &Machine) -> Result<()> {
        match self.scratch.has(host, "agent") {
            true => host.remote.install_agent_from_scratch(agent_path(&host.facts)).await,
            false => host.remote.put_agent(agent_path(&host.facts), &self.stock.agent(host)?).await,
        }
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
            registry: server.filter(|_| self.stock.bundle.is_none()).map(|server| server.to_string()),
            needs_public_cas: is_secure && downloads.registries.values().all(|registry| registry.ca.is_none()),
        }
    }

    async fn inspect(&self, host: &Machine, purpose: Purpose) -> Result<Consulted<Vec<Objection>>> {
        let request = Inspect { config: self.config_text(), purpose, installation: self.installation(host) };
        host.remote.consult(&self.agent_on(host).await?, "inspect", &request).await
    }

    async fn review(&self, host: &Machine, compares_addons: bool) -> Result<Consulted<Review>> {
        if let Some(kubeadm) = other_kubeadm(host) {
            self.lend(host, kubeadm).await?;
        }
        let delivery = Delivery {
            version: host.settings.kubernetes_version,
            last_version: self.last_version,
            has_kubelet: host.needs.release(Package::Kubelet).is_some(),
            has_images: !host.needs.images.is_empty(),
        };
        let request =
            ReviewHost { config: self.config_text(), is_upgrade_due: host.is_behind(), delivery, compares_addons };
        let mut consulted: Consulted<Review> =
            host.remote.consult(&self.agent_on(host).await?, "review", &request).await?;
        if let Some(Ok(preview)) = &mut consulted.answer.upgrade
            && self.accepted_risks.contains(&Risk::NoRehearsal)
        {
            (preview.rehearses, preview.cannot_rehearse) = (false, None);
        }
        Ok(consulted)
    }

    /// A blank host is inspected, and any other is reviewed. The refusal has every host's findings.
    pub async fn ask_all(&self, hosts: &[Machine], warnings: &mut Remarks) -> Result<Vec<Review>> {
        let selected = hosts.iter().filter(|host| host.is_selected);
        self.stock.fetch(selected.clone().filter_map(|host| Some((host, other_kubeadm(host)?)))).await?;
        let is_founding = hosts.iter().all(Machine::is_blank);
        let first = selected.clone().find(|host| host.is_control_plane()).map(Machine::name);
        let judge = selected.clone().find(|host| host.facts.standing == Standing::ControlPlane).map(Machine::name);
        let ask = async |host: &Machine| {
            let purpose = if is_founding && Some(host.name()) == first { Purpose::Found } else { Purpose::Join };
            Ok(match (host.is_selected, host.is_blank()) {
                (false, _) => Answer::default(),
                (true, true) => self.inspect(host, purpose).await?.into(),
                (true, false) => self.review(host, Some(host.name()) == judge).await?.into(),
            })
        };
        let answers: Vec<Result<Answer>> = stream::iter(hosts).map(ask).buffered(PARALLEL / 2).collect().await;
        let (mut problems, mut reviews, mut advice) = (Remarks::default(), Vec::new(), String::new());
        for (host, answer) in hosts.iter().zip(answers) {
            let answer =
                answer.inspect_err(|error| problems.add(host.name(), format!("{error:#}"))).unwrap_or_default();
            for objection in answer.objections {
                problems.add(host.name(), objection);
                advice = format!("\n{}", inspection::HOW_TO_SKIP);
            }
            answer.warnings.iter().for_each(|warning| warnings.add(host.name(), warning));
            reviews.push(answer.review);
        }
        problems.refuse_any(UNCHANGED).map_err(|refusal| Refusal::new(format!("{refusal}{advice}")))?;
        Ok(reviews)
    }

    /// Each control-plane host that is new to the repository, or gets new secrets for it, opens it. `if_missing` counts
    /// only for a repository that no host uses yet. Returns the version of Kubernetes in the backup that is wanted.
    pub async fn try_repository(
        &self,
        inventory: &Inventory,
        secrets: &Secrets,
        if_missing: IfMissing,
        backups: WantedBackups,
    ) -> Result<Option<Version>> {
        let location = |config: &Config| config.backup().map(|backup| backup.repository);
        let is_new_to_it = |host: &Machine| host.applied.as_deref().and_then(location) != location(self.config);
        let gets_secret =
            |host: &Machine| repository_secrets(&host.settings).iter().any(|it| host.needs.secrets.contains(it));
        let hosts = inventory.control_planes().filter(|host| host.is_selected && host.settings.backup.is_some());
        let hosts = Vec::from_iter(hosts.filter(|host| is_new_to_it(host) || gets_secret(host)));
        self.stock.fetch(hosts.iter().filter_map(|host| Some((*host, host.needs.release(Package::Restic)?)))).await?;
        let if_missing = if inventory.control_planes().all(is_new_to_it) { if_missing } else { IfMissing::Fail };
        // A folder may be each host's own, and then its first backup creates it.
        let (creator, others) = hosts.split_at(usize::from(if_missing == IfMissing::Create).min(hosts.len()));
        let of_others = if hosts.iter().all(|host| is_new_to_it(host)) { IfMissing::Pass } else { if_missing };
        let mut version = None;
        for (group, if_missing) in [(creator, if_missing), (others, of_others)] {
            let request = |host| TryRepository {
                config: self.config_text(),
                secrets: secrets.due_for(host),
                if_missing,
                backups: backups.clone(),
            };
            let answers = join_all(group.iter().map(|host| self.open_repository(host, request(host)))).await;
            let mut problems = Remarks::default();
            for (host, answer) in group.iter().zip(answers) {
                match answer {
                    Ok(found) => version = version.or(found),
                    Err(error) => problems.add(host.name(), format!("{error:#}")),
                }
            }
            problems.refuse_any("no host was changed, since the backup repository cannot be used")?;
        }
        Ok(version)
    }

    async fn open_repository(&self, host: &Machine, request: TryRepository) -> Result<Option<Version>> {
        if let Some(restic) = host.needs.release(Package::Restic) {
            self.lend(host, restic).await?;
        }
        let tried: TriedRepository =
            host.remote.consult(&self.agent_on(host).await?, "try-repository", &request).await?.answer;
        tried.map_err(anyhow::Error::msg)
    }

    /// A login replaces another only after the pause image was pulled with it, where its registry serves that image.
    pub async fn try_logins(&self, inventory: &Inventory, secrets: &Secrets, warnings: &mut Remarks) -> Result<()> {
        let downloads = self.config.downloads();
        for path in BTreeSet::from_iter(downloads.login_files()) {
            let replaces = |host: &&Machine| host.facts.has(&path) && host.needs.secrets.contains(&path);
            let Some((host, login)) = inventory.selected().find(replaces).zip(secrets.get(&path)) else { continue };
            // Only the server of this login gets a request.
            let servers =
                registry::Servers::new(downloads, |own| Ok(if own == path { login.clone() } else { b"-:-".into() }))?;
            let image = registry::full_name(&supply::pause_image(&host.settings));
            let origin = image.split('/').next().unwrap_or_default();
            let server = servers.mirror_of(origin)?.map_or_else(|| servers.origin_of(origin), Ok)?;
            if server.login.is_none_or(|own| own.user == "-") {
                warnings.add(
                    host.name(),
                    format!("the new login in {path} cannot be tried, as no image of its registry is known"),
                );
                continue;
            }
            let folder = tempfile::tempdir()?;
            let pulled = registry::pull(
                &image,
                host.facts.arch.unwrap_or(Arch::OWN),
                &servers,
                &Cache::at(folder.path().into())?,
            )
            .await;
            pulled.map_err(|error| {
                Refusal::new(format!("{UNCHANGED}, since the new login for {path} does not work: {error:#}"))
            })?;
        }
        Ok(())
    }

    /// Returns its path on the host.
    async fn lend_config(&self, host: &Machine) -> Result<String> {
        let config = format!("{}/agent.yaml", *OWN_SCRATCH);
        let put = async {
            let script = r#"mkdir -p "${1%/*}" && cat >"$1""#;
            host.remote.run(script, &[&config], || input(self.config.text())).await.map(drop)
        };
        self.scratch.fill(host, "agent.yaml", put).await?;
        Ok(config)
    }

    /// After the host's review, which has lent it the config's kubeadm.
    pub async fn rehearse(&self, host: &Machine) -> Result<Verdict> {
        let (agent, config) = (self.agent_on(host).await?, self.lend_config(host).await?);
        let kubeadm = self.scratch.has(host, "kubeadm").then(|| format!("--kubeadm={}/kubeadm", *OWN_SCRATCH));
        let words = [&agent, "remote", "rehearse", "--node", host.name(), "--config", &config];
        let answer = host.remote.perform(&Vec::from_iter(words.into_iter().chain(kubeadm.as_deref())), b"").await?;
        Ok(serde_json::from_value(answer)?)
    }

    /// The host's own dry run, which says what the restore would undo. Returns its report.
    pub async fn preview_restore(
        &self,
        host: &Machine,
        point: &RestorePoint,
        keep: &[String],
    ) -> Result<serde_json::Value> {
        let config = self.lend_config(host).await?;
        let (agent, point) = (self.agent_on(host).await?, serde_json::to_string(point)?);
        events::note(format!("{}: finding out what the restore would undo", host.name()));
        let words =
            [&agent, "remote", "preview-restore", &point, "--node", host.name(), "--config", &config, "--dry-run"];
        host.remote.perform(&Vec::from_iter(words.into_iter().chain(keep.iter().map(String::as_str))), b"").await
    }
}

/// The one with which a host previews its upgrade, if its own is of another minor.
fn other_kubeadm(host: &Machine) -> Option<&Release> {
    let has_minor = host.facts.kubeadm.is_some_and(|own| own.minor == host.settings.kubernetes_version.minor);
    host.needs.release(Package::Kubeadm).filter(|_| !host.is_blank() && !has_minor)
}

#[derive(Default)]
struct Answer {
    objections: Vec<Objection>,
    review: Review,
    warnings: Vec<String>,
}

impl From<Consulted<Vec<Objection>>> for Answer {
    fn from(Consulted { answer, warnings }: Consulted<Vec<Objection>>) -> Self {
        Self { objections: answer, warnings, ..Self::default() }
    }
}

impl From<Consulted<Review>> for Answer {
    fn from(Consulted { answer, warnings }: Consulted<Review>) -> Self {
        Self { review: answer, warnings, ..Self::default() }
    }
}
