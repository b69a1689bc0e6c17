//! Whether the container runtime that the host has already can run this cluster's pods.

use std::{path::Path, time::Duration};

use anyhow::Result;

use super::{Inspector, Installation};
use crate::{
    base::within,
    config::{Endpoint, PullPolicy, paths},
    host::{
        RuntimeSettings,
        network::{self, Port},
        proxy::Proxy,
    },
};

const CONFIG: &str = "/etc/containerd/config.toml";
const RESTART: &str = "then run `systemctl restart containerd`";
const CRI: &str = r#"plugins."io.containerd.grpc.v1.cri""#;
const ANSWER: Duration = Duration::from_secs(10);
const PLUGINS_OF_ROUTED: [&str; 3] = ["ptp", "host-local", "portmap"];
const PUBLIC_CAS: [&str; 3] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem"];

impl Inspector<'_> {
    /// `None` if the host has none.
    async fn runtime_settings(&self) -> Result<Option<RuntimeSettings>> {
        let node = &self.settings.node;
        match self.host.runtime(&node.cri_socket, &node.name).await {
            Ok(runtime) => within(ANSWER, runtime.settings()).await.map(Some),
            Err(_) if self.host.find_program("containerd").is_some() => self.host.containerd_settings().await.map(Some),
            Err(_) => Ok(None),
        }
    }

    pub(super) async fn runtime(&mut self) -> Result<()> {
        self.other_network_config()?;
        let runtime = match self.runtime_settings().await {
            Ok(None) => return self.leftover_config(),
            Ok(Some(runtime)) => runtime,
            Err(error) => {
                self.object(
                    "CRI",
                    format!("the container runtime does not work: {error:#}"),
                    format!("correct {CONFIG}, {RESTART}"),
                );
                return Ok(());
            }
        };
        if !runtime.has_cri {
            let remedy = format!(
                "{}, remove the CRI from disabled_plugins. With `version = 2` in its first line, also set \
                 `SystemdCgroup = true` under [{CRI}.containerd.runtimes.runc.options], \
                 `runtime_type = \"io.containerd.runc.v2\"` under [{CRI}.containerd.runtimes.runc], and \
                 `bin_dir = \"{}\"` under [{CRI}.cni]; {RESTART}. It must be containerd 1.6 or later",
                self.place_of("disabled_plugins")?,
                paths::CNI_PLUGINS
            );
            self.object("CRI", "containerd has its CRI turned off, as Docker's package leaves it", remedy);
            return Ok(());
        }
        self.cgroup_driver(&runtime)?;
        self.plugin_dir(&runtime)?;
        if runtime.has_selinux && self.text("/sys/fs/selinux/enforce")?.trim() == "1" {
            let remedy = format!("{}, set `enable_selinux = false`; {RESTART}", self.place_of("enable_selinux")?);
            self.object(
                "SELinux",
                "containerd confines pods by SELinux, so the control plane could not read its files",
                remedy,
            );
        }
        Ok(())
    }

    /// The containerd that `apply` installs would read it.
    fn leftover_config(&mut self) -> Result<()> {
        let disables_cri = |line: &str| line.trim_start().starts_with("disabled_plugins") && line.contains("cri");
        if self.text(CONFIG)?.lines().any(disables_cri) && self.host.find_program("crio").is_none() {
            let problem = "a containerd that was removed has left a config that turns the CRI off";
            self.object("CRI", problem, format!("delete {CONFIG}"));
        }
        Ok(())
    }

    fn place_of(&self, key: &str) -> Result<String> {
        let line = self.text(CONFIG)?.lines().position(|line| line.trim_start().starts_with(key));
        Ok(line.map_or(format!("in {CONFIG}"), |index| format!("in {CONFIG}, line {}", index + 1)))
    }

    fn cgroup_driver(&mut self, runtime: &RuntimeSettings) -> Result<()> {
        let tuning = &self.settings.tuning;
        let of_flag =
            tuning.kubelet_args.iter().find(|(flag, _)| flag.0 == "cgroup-driver").and_then(|(_, it)| it.0.last());
        let chosen =
            of_flag.map(|it| it.0.as_str()).or(tuning.kubelet_config.get("cgroupDriver").and_then(|it| it.as_str()));
        let is_systemd = chosen.unwrap_or("systemd") == "systemd";
        if !runtime.tells_cgroup_driver && runtime.has_systemd_cgroups == Some(!is_systemd) {
            let (own, other) = if is_systemd { ("systemd", "cgroupfs") } else { ("cgroupfs", "systemd") };
            let problem = format!(
                "the kubelet's cgroup driver is {own} and containerd's is {other}, so pods would keep restarting"
            );
            let remedy = format!(
                "{}, set `SystemdCgroup = {is_systemd}` under [{CRI}.containerd.runtimes.runc.options], and \
                 `runtime_type = \"io.containerd.runc.v2\"` under [{CRI}.containerd.runtimes.runc]; {RESTART}",
                self.place_of("SystemdCgroup")?
            );
            self.object("CgroupDriver", problem, remedy);
        }
        Ok(())
    }

    fn network_configs(&self) -> Result<Vec<std::path::PathBuf>> {
        let mut files = self.host.list("/etc/cni/net.d")?;
        files.retain(|path| path.extension().is_some_and(|it| it == "conf" || it == "conflist" || it == "json"));
        Ok(files)
    }

    /// The runtime uses the first by name.
    fn other_network_config(&mut self) -> Result<()> {
        let first = self.network_configs()?.into_iter().next().filter(|first| **first < *Path::new(paths::POD_NETWORK));
        if let Some(first) = first.filter(|_| self.settings.routes_pods) {
            let problem = format!("pods would get their network from {}, and not from `podNetwork`", first.display());
            self.object("PodNetwork", problem, "delete that file, which another network plugin has left");
        }
        Ok(())
    }

    /// The agent and most network plugins install into one folder.
    fn plugin_dir(&mut self, runtime: &RuntimeSettings) -> Result<()> {
        let dirs = &runtime.plugin_dirs;
        let has = |name: &&str| dirs.iter().any(|dir| self.host.exists(dir.join(name)).unwrap_or(false));
        let finds_plugins = match self.settings.routes_pods {
            true => PLUGINS_OF_ROUTED.iter().all(has),
            false => !self.network_configs()?.is_empty(),
        };
        if let Some(dir) =
            dirs.first().filter(|_| !finds_plugins && !dirs.iter().any(|it| it == Path::new(paths::CNI_PLUGINS)))
        {
            let problem = format!("containerd looks for network plugins in {}, so no pod would start", dir.display());
            let remedy = format!(
                "{}, set `bin_dir = \"{}\"` under [{CRI}.cni]; {RESTART}",
                self.place_of("bin_dir")?,
                paths::CNI_PLUGINS
            );
            self.object("CNIPlugins", problem, remedy);
        }
        Ok(())
    }

    /// A runtime that `apply` installs gets the host's proxy. One that is there may have mirrors of its own.
    pub(super) async fn registry(&mut self, installation: &Installation) -> Result<()> {
        let pulls = self.settings.tuning.pull_policy != PullPolicy::Never;
        let Some(registry) = installation.registry.as_ref().filter(|_| pulls) else { return Ok(()) };
        if installation.needs_public_cas && !PUBLIC_CAS.iter().any(|path| self.host.exists(path).unwrap_or(false)) {
            let problem = "the host has no CA certificates, so it cannot pull images over HTTPS";
            self.object("Registry", problem, "install the package ca-certificates");
        }
        let (registry, proxy) = (registry.parse::<Endpoint>().map_err(anyhow::Error::msg)?, Proxy::of(self.host)?);
        let has_runtime =
            self.host.find_program("containerd").is_some() || self.host.exists(&self.settings.node.cri_socket)?;
        let is_proxied = !has_runtime || self.host.services()?.has_proxy("containerd").await?;
        if (proxy.is_some() && is_proxied)
            || (proxy.is_none() && has_runtime)
            || network::probe(&registry, ANSWER / 2).await == Port::Open
        {
            return Ok(());
        }
        let remedy = match proxy {
            Some(_) => format!(
                "containerd does not use the proxy in {}; run `systemctl edit containerd`, add `EnvironmentFile={0}` under [Service], {RESTART}",
                Proxy::FILE
            ),
            None => format!("set https_proxy in {}, name a mirror in the config, or use `agent bundle`", Proxy::FILE),
        };
        self.object("Registry", format!("the host does not reach {registry}, which has the images"), remedy);
        Ok(())
    }
}
