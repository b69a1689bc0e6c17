//! Whether the kernel, the disks and the host's own settings let a node run, now and after a reboot.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Result;
use nix::sys::statvfs::{FsFlags, statvfs};

use super::Inspector;
use crate::{
    config::{ETCD_CLIENT_PORT, ETCD_PEER_PORT, Role, paths},
    host::process::Run,
    node::{kubelet, parts::PROGRAM_DIR},
    pki::KUBELET_PORT,
};

const CONTROLLERS: [&str; 4] = ["cpu", "cpuset", "memory", "pids"];
const MODULES: &str = "/lib/modules";
/// A file in an earlier folder hides one of the same name in a later one.
const SYSCTL_DIRS: [&str; 3] = ["/etc/sysctl.d", "/usr/local/lib/sysctl.d", "/usr/lib/sysctl.d"];
/// kubeadm's own limits.
const LEAST_PROCESSORS: usize = 2;
const LEAST_MEMORY_MIB: u64 = 1700;
/// For the programs and the first images.
const LEAST_DISK_MIB: u64 = 1536;

/// The kernel has two names for IPv4 forwarding.
fn canonical(sysctl: &str) -> String {
    sysctl.trim().replace('/', ".").replace("net.ipv4.conf.all.forwarding", "net.ipv4.ip_forward")
}

/// The number of the first line of an fstab that turns swap on at boot.
fn swap_line(fstab: &str) -> Option<usize> {
    let is_swap = |line: &str| match Vec::from_iter(line.split_whitespace())[..] {
        [device, _, "swap", options, ..] => !device.starts_with('#') && options.split(',').all(|it| it != "noauto"),
        _ => false,
    };
    fstab.lines().position(is_swap).map(|index| index + 1)
}

/// The number of the last line that sets a sysctl, with its value.
fn last_setting<'a>(file: &'a str, name: &str) -> Option<(usize, &'a str)> {
    let setting = |(index, line): (usize, &'a str)| {
        let (key, value) = line.trim().trim_start_matches('-').split_once('=')?;
        (canonical(key) == canonical(name)).then(|| (index + 1, value.trim()))
    };
    file.lines().enumerate().filter_map(setting).last()
}

impl Inspector<'_> {
    pub(super) async fn system(&mut self) -> Result<()> {
        self.modules().await?;
        self.cgroups()?;
        self.swap()?;
        self.folders()?;
        self.sysctls()
    }

    async fn has_module(&self, name: &str) -> Result<bool> {
        let is_loadable =
            self.host.command("modprobe")?.args(["--dry-run", name]).capture(Duration::from_secs(30)).await?;
        Ok(is_loadable.status.success() || self.host.exists(format!("/sys/module/{name}"))?)
    }

    async fn modules(&mut self) -> Result<()> {
        // Without a list of the kernel's modules, as in a container, nothing can be told.
        let list = format!("{MODULES}/{}/modules.dep", self.text("/proc/sys/kernel/osrelease")?.trim());
        if self.host.find_program("modprobe").is_none() || !self.host.exists(list)? {
            return Ok(());
        }
        let mode = self.settings.kube_proxy_config.get("mode").and_then(|mode| mode.as_str()).unwrap_or_default();
        let of_kube_proxy: &[&str] = match mode {
            _ if !self.settings.shared_tuning.kube_proxy => &[],
            "nftables" => &["nf_conntrack", "nf_tables"],
            "ipvs" => &["nf_conntrack", "ip_vs", "xt_conntrack"],
            _ => &["nf_conntrack", "xt_conntrack", "xt_comment"],
        };
        let of_routed: &[&str] = if self.settings.routes_pods { &["veth", "nf_tables", "nft_masq"] } else { &[] };
        let mut missing = Vec::new();
        for name in ["overlay"].iter().chain(of_kube_proxy).chain(of_routed) {
            missing.extend((!self.has_module(name).await?).then_some(*name));
        }
        if !missing.is_empty() {
            let mut remedy =
                "install the package with the running kernel's other modules, such as kernel-modules-extra".to_owned();
            if missing.iter().all(|name| name.starts_with("xt_")) {
                remedy += ", or set `kubeProxy: {config: {mode: nftables}}`";
            }
            self.object("KernelModules", format!("the kernel lacks the modules {}", missing.join(", ")), remedy);
        }
        Ok(())
    }

    fn cgroups(&mut self) -> Result<()> {
        let Some(enabled) = self.host.read("/sys/fs/cgroup/cgroup.controllers")? else { return Ok(()) };
        let enabled = String::from_utf8_lossy(&enabled.content);
        let missing =
            Vec::from_iter(CONTROLLERS.into_iter().filter(|name| !enabled.split_whitespace().any(|it| it == *name)));
        if let Some(first) = missing.first() {
            let remedy = format!(
                "add `cgroup_enable={first}` to the kernel's command line and reboot, or delegate it to this container"
            );
            self.object(
                "Cgroups",
                format!("the kubelet needs the cgroup controllers {}, which are off", missing.join(", ")),
                remedy,
            );
        }
        Ok(())
    }

    fn swap(&mut self) -> Result<()> {
        let tuning = &self.settings.tuning;
        let swaps = self.text("/proc/swaps")?;
        let areas = Vec::from_iter(swaps.lines().skip(1).filter_map(|line| line.split_whitespace().next()));
        let is_allowed = tuning.kubelet_config.get("failSwapOn") == Some(&false.into())
            || tuning.kubelet_args.keys().any(|flag| flag.0 == "fail-swap-on")
            || kubelet::has_own_flag(self.host, "fail-swap-on")?;
        if is_allowed {
            return Ok(());
        }
        if !areas.is_empty() {
            let remedy =
                "run `swapoff -a` and take it out of /etc/fstab, or set `kubelet: {config: {failSwapOn: false}}`";
            self.object(
                "Swap",
                format!("the host swaps to {}, and the kubelet would not start", areas.join(", ")),
                remedy,
            );
        } else if let Some(line) = swap_line(&self.text("/etc/fstab")?)
            && !self.overrides_swap_units()?
        {
            let problem = "at the next boot swap would be on again, and the kubelet would not start";
            self.object("Swap", problem, format!("delete line {line} of /etc/fstab"));
        }
        Ok(())
    }

    /// Masking them is another way to keep swap off.
    fn overrides_swap_units(&self) -> Result<bool> {
        let units = self.host.list("/etc/systemd/system")?;
        Ok(units.iter().any(|unit| unit.ends_with("swap.target") || unit.extension().is_some_and(|it| it == "swap")))
    }

    fn folders(&mut self) -> Result<()> {
        let is_control_plane = self.settings.node.role == Role::ControlPlane;
        let data = [paths::KUBERNETES, paths::KUBELET_DIR, "/var/log/pods"].map(Path::new);
        let data = data.into_iter().chain(is_control_plane.then_some(&*self.settings.etcd.data_dir));
        let programs = [PROGRAM_DIR, paths::STATE].map(|path| (Path::new(path), true));
        // kube-proxy mounts it, so the runtime creates it if it is missing.
        let lacks_modules = self.settings.shared_tuning.kube_proxy && !self.host.exists(MODULES)?;
        if lacks_modules && statvfs(&self.host.locate("/lib")?).is_ok_and(|it| it.flags().contains(FsFlags::ST_RDONLY))
        {
            let problem = format!("kube-proxy needs the folder {MODULES}, and /lib is read-only");
            self.object("Folders", problem, "create that folder in the host's image; it may be empty");
        }
        let mut unfit = BTreeMap::new();
        for (path, has_programs) in data.map(|path| (path, false)).chain(programs) {
            let existing = path.ancestors().find(|dir| self.host.exists(dir).unwrap_or(false)).unwrap_or(path);
            let flags = statvfs(&self.host.locate(existing)?)?.flags();
            if flags.contains(FsFlags::ST_RDONLY) {
                unfit.insert(existing, ("read-only", "rw"));
            } else if has_programs && flags.contains(FsFlags::ST_NOEXEC) {
                unfit.insert(existing, ("mounted with noexec", "exec"));
            }
        }
        for (path, (state, option)) in unfit {
            let remedy = format!("mount it with the option {option}, also in /etc/fstab");
            self.object("Folders", format!("{} is {state}", path.display()), remedy);
        }
        Ok(())
    }

    /// At boot a file that comes after the agent's own wins.
    fn sysctls(&mut self) -> Result<()> {
        let mut by_name = BTreeMap::new();
        for dir in SYSCTL_DIRS.iter().rev() {
            let files = self.host.list(dir)?.into_iter().filter(|path| path.extension().is_some_and(|it| it == "conf"));
            by_name.extend(files.map(|path| (path.file_name().map(PathBuf::from), path)));
        }
        let own = Path::new(paths::SYSCTLS).file_name().map(PathBuf::from);
        let later = by_name.into_iter().filter(|(name, _)| *name > own).map(|(_, path)| path);
        for path in later.collect::<Vec<_>>().into_iter().chain(["/etc/sysctl.conf".into()]) {
            // Debian links that file into the folder.
            if path != Path::new("/etc/sysctl.conf") && self.host.is_same(&path, "/etc/sysctl.conf")? {
                continue;
            }
            let text = self.text(&path)?;
            for (name, wanted) in &self.settings.tuning.sysctls {
                if let Some((line, value)) =
                    last_setting(&text, name).filter(|(_, it)| !it.split_whitespace().eq(wanted.split_whitespace()))
                {
                    let problem =
                        format!("at the next boot {name} would be {value} again, and Kubernetes needs {wanted}");
                    self.object("Sysctls", problem, format!("delete line {line} of {}", path.display()));
                }
            }
        }
        Ok(())
    }

    pub(super) fn room_for_kubernetes(&mut self) -> Result<()> {
        let (settings, is_control_plane) = (self.settings, self.settings.node.role == Role::ControlPlane);
        let of_control_plane = [settings.api_server.port, ETCD_CLIENT_PORT, ETCD_PEER_PORT, 10257, 10259];
        // A host that has been a node may still run its kubelet.
        if !self.host.exists(paths::KUBELET_CONF)? {
            let ports = of_control_plane.into_iter().chain(settings.status_port).filter(|_| is_control_plane);
            ports.chain([KUBELET_PORT]).for_each(|port| self.require_free_port(port));
        }
        let processors = self.text("/proc/cpuinfo")?.lines().filter(|line| line.starts_with("processor")).count();
        if is_control_plane && processors < LEAST_PROCESSORS {
            self.object(
                "NumCPU",
                format!("the host has {processors} processor"),
                format!("give it {LEAST_PROCESSORS}"),
            );
        }
        let memory = self.text("/proc/meminfo")?.split_whitespace().nth(1).and_then(|it| it.parse::<u64>().ok());
        if let Some(memory) = memory.map(|kib| kib >> 10).filter(|mib| is_control_plane && *mib < LEAST_MEMORY_MIB) {
            self.object(
                "Mem",
                format!("the host has {memory} MiB of memory"),
                format!("give it {LEAST_MEMORY_MIB} MiB"),
            );
        }
        let free = self.host.free_space("/var/lib")? >> 20;
        if free < LEAST_DISK_MIB {
            self.object(
                "Space",
                format!("the disk of /var/lib has {free} MiB free"),
                format!("make {LEAST_DISK_MIB} MiB free"),
            );
        }
        let config = serde_json::Value::Object(settings.tuning.kubelet_config.clone());
        if kubelet::has_cgroup_v1(self.host)?
            && !kubelet::has_own_flag(self.host, "fail-cgroupv1")?
            && !settings.tuning.kubelet_args.keys().any(|flag| flag.0 == "fail-cgroupv1")
            && crate::kubeadm::minor::kubelet_needs_cgroup_v2(settings.kubernetes_version, None, &config)
        {
            let problem =
                format!("the host has cgroup v1, on which the kubelet {} would not start", settings.kubernetes_version);
            self.object(
                "Cgroups",
                problem,
                "boot it with cgroup v2, or set `kubelet: {config: {failCgroupV1: false}}`",
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_line_that_sets_a_sysctl_counts() {
        let file = "# net.ipv4.ip_forward=1\nnet.ipv4.ip_forward = 1\r\n -net/ipv4/ip_forward=0\nnet.ipv4.ip_forward_use_pmtu=1";
        assert_eq!(last_setting(file, "net.ipv4.ip_forward"), Some((3, "0")));
        assert_eq!(last_setting(file, "vm.swappiness"), None);
        assert_eq!(last_setting("net.ipv4.conf.all.forwarding = 0", "net.ipv4.ip_forward"), Some((1, "0")));
    }

    #[test]
    fn only_swap_that_is_turned_on_at_boot_counts() {
        for (line, expected) in [
            ("/swap.img\tnone\tswap\tsw\t0\t0\r", Some(2)),
            ("UUID=1f swap swap defaults", Some(2)),
            ("#/swap.img none swap sw 0 0", None),
            ("# none swap sw", None),
            ("/swap.img none swap sw,noauto 0 0", None),
            ("/dev/sdb /swap ext4 defaults 0 0", None),
        ] {
            assert_eq!(swap_line(&format!("/dev/sda / ext4 rw 0 1\n{line}\n")), expected, "{line}");
        }
    }
}
