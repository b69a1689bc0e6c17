//! Makes a spare host fit for a rehearsal. It gets the programs that it lacks, and is lent the config and the repository's
//! secrets for as long as the command runs.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Context, Result};
use futures::future::{select_ok, try_join_all};
use serde_json::json;

use super::{Files, Hosts};
use crate::{
    base::{Refusal, Usage, events, refuse, refuse_unless, task},
    config::{Config, Password, Role, Settings, Version, paths},
    remote::{
        Facts, Remote, Standing, input,
        parcel::{Order, Parcel, Receipts},
    },
    supply::{self, Arch, Blob, Package, Release},
};

/// The config and the repository's secrets, by their paths on a control-plane host.
pub struct Loan {
    config: Config,
    secrets: BTreeMap<String, Vec<u8>>,
}

/// `given` are local files for the secrets that no control-plane host can give. A dry run installs nothing.
pub async fn prepare_rehearsal(
    hosts: Hosts<'_>,
    spare: &Remote,
    given: &[(String, PathBuf)],
    is_dry_run: bool,
) -> Result<Loan> {
    let (config, name) = (hosts.config, &spare.name);
    let version = config.kubernetes_version().ok_or(Usage("the config needs a kubernetesVersion".into()))?;
    let first = config.nodes().iter().find(|node| node.role == Role::ControlPlane);
    let first = first.ok_or(Usage("the config lists no control-plane host".into()))?;
    let settings = config.settings_of(first, version_of_backups(hosts, version).await)?;
    let facts = spare.look(&settings, &[]).await.map_err(|error| Refusal::new(format!("{name}: {error:#}")))?;
    refuse_unless!(
        facts.standing == Standing::Blank && facts.ca.is_none(),
        "{name} is part of a cluster; a rehearsal needs a spare host"
    );
    let Some(arch) = facts.arch else { refuse!("the processor of {name} is neither x86-64 nor arm64") };
    let secrets = fetch_secrets(hosts, repository_secrets(config)?.into_values(), given).await?;

    let releases = Vec::from_iter(lacking(&facts, &settings).map(|it| it.release(&settings, config.downloads(), arch)));
    if is_dry_run {
        refuse_unless!(
            releases.is_empty() && !facts.agents.is_empty(),
            "{name} lacks the programs that plan a rehearsal, and a dry run installs none; drop --dry-run"
        );
    } else {
        let installation = Installation { hosts, spare, facts: &facts, settings: &settings, arch };
        Box::pin(installation.install(&releases, given)).await.with_context(|| format!("cannot prepare {name}"))?;
    }
    Ok(Loan { config: config.clone(), secrets })
}

/// The key `trial` alone does not show whether a trial runs, so a host is asked. If none answers, one is assumed.
async fn version_of_backups(hosts: Hosts<'_>, stated: Version) -> Version {
    let config = hosts.config;
    if !config.asks_for_trial() {
        return stated;
    }
    let ask = async |node| {
        let facts = Remote::of(node, hosts.ssh_config).await?.look(&config.settings_of(node, stated)?, &[]).await?;
        facts.kubernetes.context("it has no control plane")
    };
    let nodes = config.nodes().iter().filter(|node| node.role == Role::ControlPlane);
    match select_ok(nodes.map(|node| Box::pin(ask(node)))).await {
        Ok((running, _)) => config.version_after(running),
        Err(_) => supply::route::release_on_the_way(config, stated.minor - 1),
    }
}

impl Loan {
    /// Returns the path of the config on the host.
    pub fn lend(mut self, files: &mut Files) -> Result<String> {
        let mut keys = BTreeMap::new();
        for (key, path) in repository_secrets(&self.config)? {
            keys.insert(key, files.send_content(&path, self.secrets.remove(&path).unwrap_or_default()));
        }
        Ok(files.send_content("agent.yaml", self.config.overlaid(&json!({"backup": keys}))?.text()))
    }
}

/// Their paths, by their keys under `backup`.
fn repository_secrets(config: &Config) -> Result<BTreeMap<&'static str, String>> {
    let backup = config.backup().ok_or(Usage("the config names no repository; set backup.repository".into()))?;
    let password = if let Some(Password::File(path)) = backup.password { Some(path) } else { None };
    let files = [("passwordFile", password), ("environmentFile", backup.environment_file)];
    Ok(files.into_iter().filter_map(|(key, path)| Some((key, path?.to_string_lossy().into()))).collect())
}

async fn fetch_secrets(
    hosts: Hosts<'_>,
    paths: impl Iterator<Item = String>,
    given: &[(String, PathBuf)],
) -> Result<BTreeMap<String, Vec<u8>>> {
    let fetch = async |path: String| {
        let content = match given.iter().find(|(own, _)| *own == path) {
            Some((_, file)) => std::fs::read(file).context(Usage(format!("cannot read {}", file.display())))?,
            None => read_on_control_plane(hosts, &path).await?,
        };
        anyhow::Ok((path, content))
    };
    Ok(try_join_all(paths.map(fetch)).await?.into_iter().collect())
}

async fn read_on_control_plane(hosts: Hosts<'_>, path: &str) -> Result<Vec<u8>> {
    let read = async |node| Remote::of(node, hosts.ssh_config).await?.run(r#"cat "$1""#, &[path], || input("")).await;
    let nodes = hosts.config.nodes().iter().filter(|node| node.role == Role::ControlPlane);
    match select_ok(nodes.map(|node| Box::pin(read(node)))).await {
        Ok((content, _)) => Ok(content.into()),
        Err(error) => refuse!("no control-plane host can give {path} ({error:#}); pass --secret {path}=FILE"),
    }
}

/// A rehearsal starts no container, so it needs no kubelet and no network plugins. containerd comes with runc, so that
/// `apply` finds a whole runtime if the host becomes a node later.
fn lacking(facts: &Facts, settings: &Settings) -> impl Iterator<Item = Package> {
    let has_runtime = facts.has(&settings.node.cri_socket) || facts.programs.contains_key("containerd");
    let is_of_minor = |version: Version| version.minor == settings.kubernetes_version.minor;
    let packages =
        [Package::Runc, Package::Containerd, Package::Kubeadm, Package::Kubectl, Package::Restic, Package::Etcd];
    packages.into_iter().filter(move |package| match package {
        Package::Runc | Package::Containerd if has_runtime => false,
        Package::Kubeadm => !facts.kubeadm.is_some_and(is_of_minor),
        _ => !facts.programs.contains_key(package.program()),
    })
}

struct Installation<'a> {
    hosts: Hosts<'a>,
    spare: &'a Remote,
    facts: &'a Facts,
    settings: &'a Settings,
    arch: Arch,
}

impl Installation<'_> {
    fn path_of(&self, program: &str) -> String {
        format!("{}/{program}", if self.facts.has_read_only_usr { "/opt/bin" } else { "/usr/local/bin" })
    }

    async fn download(&self, release: &Release) -> Result<Vec<(String, Blob)>> {
        events::note(format!("{}: installing {release}", self.spare.name));
        let (release, mirror) = (release.clone(), self.hosts.config.downloads().mirror.clone());
        let own = release.package.program();
        let mut programs = task::blocking(move || release.download(mirror.as_ref())).await??;
        // The next look takes a package's own program as the sign of the whole package.
        programs.sort_by_key(|(name, _)| name == own);
        Ok(programs)
    }

    async fn install(&self, releases: &[Release], given: &[(String, PathBuf)]) -> Result<()> {
        let programs = try_join_all(releases.iter().map(|release| self.download(release))).await?;
        let mut receipts = self.facts.receipts.clone();
        receipts.extend(releases.iter().map(|release| (release.package, release.version.clone())));
        let (mut parcel, owns_runtime) = (Parcel::default(), receipts.contains_key(&Package::Containerd));
        parcel.text(Receipts::PATH, 0o600, Receipts::encode(receipts)?);
        if owns_runtime {
            self.configure_runtime(&mut parcel, given).await?;
        }
        for (name, blob) in programs.into_iter().flatten() {
            parcel.add(Order::Write { path: self.path_of(&name).into(), mode: 0o755 }, Some(blob));
        }
        if !self.facts.has(&self.settings.node.cri_socket) {
            parcel.add(Order::StartRuntime, None);
        }
        let (agent, build) = (self.path_of("agent"), supply::agent_for(self.arch)?);
        if self.facts.agents.get(&agent) != Some(&build.sha256) {
            self.spare.put_agent(&agent, &build).await?;
        }
        let sent = self.spare.send(&agent, parcel).await;
        self.spare.run(r#"rm -f "$1""#, &[&Self::config_path()], || input("")).await?;
        sent
    }

    /// Only until containerd is configured.
    fn config_path() -> String {
        format!("{}/spare.yaml", paths::STATE)
    }

    /// With the unit and the config that `apply` gives it.
    async fn configure_runtime(&self, parcel: &mut Parcel, given: &[(String, PathBuf)]) -> Result<()> {
        const CONFIG: &str = "/etc/containerd/config.toml";
        if !self.facts.units.contains("containerd.service") {
            let unit = include_str!("../apply/containerd.service");
            let unit = unit.replace("/usr/local/bin/containerd", &self.path_of("containerd"));
            parcel.text("/etc/systemd/system/containerd.service", 0o644, unit);
            parcel.add(Order::UseProxy { direct: vec!["localhost".into(), "127.0.0.1".into()] }, None);
        }
        if !self.facts.has(CONFIG) {
            let text = include_str!("../apply/containerd.toml")
                .replace("\"PAUSE\"", &json!(supply::pause_image(self.settings)).to_string())
                .replace("\"SOCKET\"", &json!(self.settings.node.cri_socket).to_string());
            parcel.text(CONFIG, 0o644, text);
        }
        for (path, login) in fetch_secrets(self.hosts, self.hosts.config.downloads().login_files(), given).await? {
            parcel.text(path, 0o600, login);
        }
        parcel.text(Self::config_path(), 0o600, self.hosts.config.text());
        parcel.add(Order::ConfigureRegistries { config: Self::config_path().into() }, None);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spare_host_keeps_the_programs_that_it_has() {
        let settings = Settings::for_tests("clusterName: a\nendpoint: a", "cp1");
        let lacks = |facts: &Facts| Vec::from_iter(lacking(facts, &settings).map(Package::program)).join(" ");
        let mut facts = Facts::default();
        assert_eq!(lacks(&facts), "runc containerd kubeadm kubectl restic etcdutl");
        facts.programs.extend(["containerd", "restic", "kubeadm"].map(|name| (name.into(), String::new())));
        facts.kubeadm = Some(Version::new(1, 20, 0));
        assert_eq!(lacks(&facts), "kubeadm kubectl etcdutl");
        facts.kubeadm = Some(settings.kubernetes_version);
        assert_eq!(lacks(&facts), "kubectl etcdutl");
    }
}
