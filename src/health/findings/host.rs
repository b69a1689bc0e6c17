//! What is wrong on this host itself.

use super::{Findings, is_settled, list};
use crate::{
    config::paths,
    fleet::Fence,
    health::{
        components::RUNTIME,
        facts::{Component, Facts, Health, PartState, Standing},
    },
    host::services::KUBELET,
    node::{identity, rehearsal},
    pki::State,
    supply::versions,
};

pub const END_MAINTENANCE: &str = "when the work is done, run `agent maintenance end`";
const COPY: &str = "copy it from another control-plane host, or from a backup";
pub const RESTART: &str = "run `agent certs renew --all`, which restarts the control plane";
/// etcd allocates its next log file, of 64 MB, in one piece, and exits if it cannot.
const ROOM_FOR_ETCD: u64 = 80 << 20;

impl Findings {
    pub(super) fn on_disk(&mut self, facts: &Facts) {
        self.lifecycle(facts);
        self.disks(facts);
        self.identity(facts);
        self.certificates(facts);
        if is_settled(facts) {
            self.files(facts);
        }
    }

    fn lifecycle(&mut self, facts: &Facts) {
        if let Some(error) = &facts.config_error {
            let problem = format!("the config cannot be used: {error}");
            self.fault("config", problem, "correct it until `agent config check` passes");
        }
        for error in &facts.unreadable {
            self.fault("unreadable", error, "do what that message says, or else repair or replace that file");
        }
        if let Some(volume) = &facts.missing_volume {
            let problem = format!("etcd's volume is not mounted at {}", volume.display());
            self.fault("volume", problem, "mount it, then run `agent up`");
        }
        if let Some(operation) = &facts.operation {
            let command = format!("`agent {}`", operation.command);
            let step = operation.step.as_ref().map(|step| format!(" at step {step}")).unwrap_or_default();
            match operation.running {
                true => {
                    self.warn("running", format!("{command} is running{step}"), "`agent status --wait` waits for it")
                }
                false => self.fault("interrupted", format!("{command} was interrupted{step}"), &operation.remedy),
            }
        }
        if let Some(fence) = &facts.fence {
            return self.fault("fenced", fence.problem(), Fence::REMEDY);
        }
        match facts.standing {
            Standing::Rehearsal => self.rehearsal(facts),
            Standing::Blank => self.fault("blank", "this host is not part of a cluster", "run `agent up`"),
            Standing::Stopped if facts.maintenance.is_some() => {
                self.fault("stopped", "this host's control plane is stopped for maintenance", END_MAINTENANCE)
            }
            Standing::Stopped => self.fault("stopped", "this host's control plane is stopped", "run `agent up`"),
            Standing::Left => {
                self.fault("left", "this host has left its cluster", "run `agent join`, or `agent reset`")
            }
            Standing::ControlPlane | Standing::Worker => {}
        }
    }

    /// It is a fault, since "Healthy." would say that this host serves a cluster.
    fn rehearsal(&mut self, facts: &Facts) {
        let problem = match &facts.rehearsal {
            Some(it) => format!(
                "this host holds a rehearsal of {} as it was at {:.0}, and is not part of a cluster",
                it.cluster, it.time
            ),
            None => {
                "this host holds a rehearsal that did not finish: it still runs, was interrupted or has failed".into()
            }
        };
        self.fault("rehearsal", problem, rehearsal::WAY_OUT);
    }

    fn certificates(&mut self, facts: &Facts) {
        const RENEW: &str = "run `agent certs renew`";
        const EXTEND_EACH: &str = "run `agent certs extend-ca` on each control-plane host";
        const EXTEND: &str = "`agent certs extend-ca` extends its validity, and `agent rotate all` replaces it";
        let those = |wanted: &dyn Fn(bool, &State) -> bool| {
            let reports = facts.certificates.iter().filter(|report| wanted(report.is_ca, &report.state));
            Some(list(reports.map(|report| report.path.to_string_lossy()))).filter(|paths| !paths.is_empty())
        };
        if let Some(paths) = those(&|ca, state| ca && *state == State::Expired) {
            self.fault("ca", format!("a CA has expired: {paths}"), EXTEND_EACH);
        } else if let Some(paths) = those(&|_, state| *state == State::Expired) {
            self.fault("certificate", format!("certificates have expired: {paths}"), RENEW);
        }
        for report in facts.certificates.iter().filter(|r| matches!(r.state, State::Misfit(_) | State::Broken(_))) {
            let problem = format!("{}: {}", report.path.display(), report.state);
            match report.is_ca {
                true => self.fault("ca", problem, format!("{COPY}, with its key; then {RESTART}")),
                false => self.fault("certificate", problem, RENEW),
            }
        }
        if let Some(paths) = those(&|_, state| *state == State::Due) {
            self.warn("certificate", format!("certificates are due: {paths}"), RENEW);
        }
        if let Some(paths) = those(&|_, state| *state == State::CaEndsSoon) {
            self.warn("ca", format!("a CA ends within a year: {paths}"), EXTEND);
        }
    }

    fn disks(&mut self, facts: &Facts) {
        for disk in &facts.disks {
            let (path, free) = (disk.path.display(), disk.free_bytes >> 20);
            let least = if facts.etcd_devices.contains(&disk.device) {
                ROOM_FOR_ETCD
            } else {
                ROOM_FOR_ETCD.min(disk.bytes / 20)
            };
            let remedy = format!("delete files on the disk of {path} or enlarge it, then run `agent up`");
            if disk.free_bytes < least {
                self.fault("disk", format!("the disk of {path} is full: {free} MiB are free"), &remedy);
            } else if disk.free_bytes < (disk.bytes / 10).min(10 << 30) {
                self.warn("disk", format!("the disk of {path} is nearly full: {free} MiB are free"), &remedy);
            }
            let inodes = format!("the disk of {path} has {} of {} inodes free", disk.free_inodes, disk.inodes);
            if disk.free_inodes < (disk.inodes / 20).min(100) {
                self.fault("disk", inodes, remedy);
            } else if disk.free_inodes < disk.inodes / 20 {
                self.warn("disk", inodes, remedy);
            }
        }
    }

    fn identity(&mut self, facts: &Facts) {
        if let Some(address) = facts.lost_address {
            self.fault("address", identity::address_is_gone(address), identity::NEW_ADDRESS);
        }
        if let Some(hostname) = &facts.new_hostname {
            let problem =
                format!("the host name is now {hostname}, and at its next start the kubelet would take that name");
            self.warn("name", problem, format!("run `agent upgrade`, which keeps the name {}", facts.node));
        }
        if !facts.unlisted_names.is_empty() {
            let names = list(&facts.unlisted_names);
            let problem =
                format!("the API server's certificate names {names}, which a new or restored host would lack");
            self.warn("certificate", problem, "add that to apiServer.extraSANs, then run `agent upgrade`");
        }
    }

    fn files(&mut self, facts: &Facts) {
        for path in facts.missing_inputs.iter().filter(|path| !facts.edited.contains(path)) {
            let problem = format!("{} is missing, and the control plane cannot start without it", path.display());
            self.fault("missing-file", problem, format!("{COPY}; then run `agent up`"));
        }
        if !facts.edited.is_empty() {
            let paths = list(facts.edited.iter().map(|path| path.to_string_lossy()));
            let remedy = "run `agent upgrade`, which shows the difference and asks before it writes them again. To keep \
                          an edit, put it in the config first";
            self.fault("edited", format!("files differ from what the agent wrote: {paths}"), remedy);
        }
        if let Some(damage) = facts.damaged_data.as_ref().filter(|_| facts.missing_volume.is_none()) {
            let remedy = "if the other members have quorum, run `agent leave`, then `agent join`; on the only member, \
                          `agent restore --replace`";
            self.fault("data", damage, remedy);
        }
        let Some(watch) = &facts.watch else { return };
        if watch.differing_member.is_some() {
            self.fault("data", "etcd's data on this host differs from that of all other members", "run `agent repair`");
        }
        if watch.are_members_split {
            let remedy = "nothing shows which is right. Compare them with `etcdctl get --consistency=s`, and replace \
                          the wrong ones by `agent leave` and `agent join`; or restore a backup from before";
            self.fault("diverged", "the members of etcd have different data", remedy);
        }
    }

    /// It comes last, since it counts only beside a fault.
    pub(super) fn self_repair(&mut self, facts: &Facts) {
        let why = facts.watch.as_ref().and_then(|it| it.needs_person.as_ref()).filter(|_| !self.faults.is_empty());
        if let Some(why) = why {
            self.warn(
                "self-repair",
                format!("this host does not repair itself: {why}"),
                "follow the remedies of the faults",
            );
        }
    }

    pub(super) fn components(&mut self, facts: &Facts) {
        for component in &facts.components {
            let remedy = match (component.name.as_str(), &facts.runtime_start) {
                (RUNTIME, Some(start)) => format!("run `{start}`, then `agent up`"),
                (RUNTIME | KUBELET, _) => "run `agent up`".into(),
                (name, _) if facts.edited.contains(&paths::manifest(name).into()) && is_settled(facts) => {
                    "run `agent upgrade`, which writes its manifest again".into()
                }
                _ => RESTART_COMPONENT.into(),
            };
            self.component(component, "", &remedy);
        }
        self.runtime_version(facts);
        // An operation starts and restarts them.
        if facts.operation.is_none() {
            facts.parts.iter().for_each(|part| self.part(part));
        }
    }

    fn runtime_version(&mut self, facts: &Facts) {
        let Some(((name, version), kubernetes)) = facts.runtime.as_ref().zip(facts.version) else { return };
        let today = facts.now.to_zoned(jiff::tz::TimeZone::UTC).date();
        let reasons = Vec::from_iter(
            versions::outdated(name, &version.to_string(), kubernetes, today).iter().map(ToString::to_string),
        );
        if !reasons.is_empty() {
            let remedy = "`agent apply` upgrades a runtime that it has installed, unless downloads.containerd names a \
                          version; upgrade any other with the host's packages";
            self.warn("runtime", format!("{name} {version} {}", reasons.join(", and ")), remedy);
        }
    }

    /// The other parts' troubles show in what they fail to do, and have their own findings.
    fn part(&mut self, PartState { part, runs, troubles }: &PartState) {
        let name = part.service();
        let problem = format!("the service {name} is not running");
        match (runs, part.is_of_network()) {
            (false, true) => self.fault("service", problem, "run `agent up`"),
            (false, false) => self.warn("service", problem, "run `agent up`"),
            (true, true) => {
                let remedy = format!("correct that, and it recovers by itself; the log of the service {name} has more");
                troubles.iter().for_each(|trouble| self.fault("network", trouble, &remedy));
            }
            (true, false) => {
                let unheard = troubles.iter().filter(|it| it.starts_with("cannot notify"));
                unheard.for_each(|it| self.warn("notify", it, "check the receiver, and `notify` in the config"));
            }
        }
    }

    /// `place` is empty for this host.
    pub(super) fn component(&mut self, component: &Component, place: &str, remedy: &str) {
        let (name, restarts) = (&component.name, component.restarts.unwrap_or(0));
        let count = if restarts > 0 { format!(" (restarts: {restarts})") } else { String::new() };
        match &component.health {
            Health::Unhealthy(why) => {
                self.fault("component", format!("{name}{place} is not healthy: {why}{count}"), remedy)
            }
            _ if component.has_just_crashed => self.warn(
                "restarts",
                format!("{name}{place} has crashed in the last 10 minutes{count}"),
                "if it happens again, `agent support-bundle` on that host has its log",
            ),
            _ => {}
        }
    }
}

pub const RESTART_COMPONENT: &str = "run `agent up`, which restarts it, and shows its log if it stays down";
