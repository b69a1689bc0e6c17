//! Which operation each host runs, and in which order: first repairs, then upgrades, then additions, then removals.

use super::{
    checks::{Remarks, UNCHANGED},
    inventory::Inventory,
    machine::{Drift, Machine},
    needs::replaces_runtime,
    task::{Stage, Task},
    witnesses,
};
use crate::{
    base::{Refusal, refuse, refuse_unless},
    config::{Config, Role},
    remote::{Standing, questions::RestorePoint},
};

/// Joining or starting workers disturbs nobody.
const JOINS_AT_ONCE: usize = 16;

#[derive(Clone, Default)]
pub struct Choices {
    pub prunes: bool,
    /// By default a tenth.
    pub workers_at_once: Option<usize>,
    pub restore: Option<RestorePoint>,
    /// An earlier round of this run has changed the cluster, so a fault of its backups may be about to pass.
    pub is_repeat: bool,
}

pub struct Planner<'a> {
    inventory: &'a Inventory,
    config: &'a Config,
    choices: &'a Choices,
    stages: Vec<Stage<'a>>,
}

pub fn plan<'a>(inventory: &'a Inventory, config: &'a Config, choices: &'a Choices) -> Result<Vec<Stage<'a>>, Refusal> {
    refuse_unless!(inventory.control_planes().next().is_some(), "no control-plane host under `nodes` can be used");
    let mut planner = Planner { inventory, config, choices, stages: Vec::new() };
    planner.require_same_names()?;
    match &choices.restore {
        Some(point) => planner.restore(point)?,
        None => planner.converge()?,
    }
    Ok(planner.stages)
}

impl<'a> Planner<'a> {
    fn converge(&mut self) -> Result<(), Refusal> {
        witnesses::require_one_cluster(&self.inventory.hosts)?;
        let founder = self.founder()?;
        let members = self.selected(|host| host.is_control_plane() && !host.is_new() && !is_same(host, founder));
        let workers = self.selected(|host| !host.is_control_plane() && !host.is_new());
        let helper = founder.unwrap_or_else(|| self.helper());
        let (dead, living) = self.unlisted_nodes();

        self.add(founder, 1, Task::Bootstrap);
        if founder.is_none() {
            self.require_enough_data()?;
        }
        self.repair_members(&members);
        self.remove_dead_members(helper, dead, &members)?;
        let replaced = self.replace_lost_members(founder, &members)?;
        self.require_upgrades_to_begin()?;
        self.update_members(&members);
        self.update_addons(&members);
        self.update_workers(&workers)?;
        self.join_new_hosts(founder, &replaced);
        self.remove(helper, living);
        self.back_up(helper, founder);
        Ok(())
    }

    fn selected(&self, is_meant: impl Fn(&Machine) -> bool) -> Vec<&'a Machine> {
        self.inventory.selected().filter(|host| is_meant(host)).collect()
    }

    fn add(&mut self, hosts: impl IntoIterator<Item = &'a Machine>, at_once: usize, task: Task) {
        self.add_tasks(hosts.into_iter().map(|host| (host, task.clone())).collect(), at_once);
    }

    fn add_tasks(&mut self, tasks: Vec<(&'a Machine, Task)>, at_once: usize) {
        self.stages.extend((!tasks.is_empty()).then_some(Stage { tasks, at_once }));
    }

    fn helper(&self) -> &'a Machine {
        helper(self.inventory).expect("a plan has a control-plane host")
    }

    /// Its kubelet would get another Node's identity, and `--prune` would take the host for the one that was removed.
    fn require_same_names(&self) -> Result<(), Refusal> {
        let mut problems = Remarks::default();
        for host in self.inventory.selected() {
            if let Some(own) = host.review.node_name.as_ref().filter(|own| **own != host.settings.node.name) {
                let remedy = "set that name back under `nodes`; or to rename the host, run `agent reset` there first";
                problems.add(host.name(), format!("this host is the Node {own}; {remedy}"));
            }
        }
        problems.refuse_any(UNCHANGED)
    }

    /// The host that makes a new cluster, or goes on with that.
    fn founder(&self) -> Result<Option<&'a Machine>, Refusal> {
        let control_planes = self.inventory.control_planes();
        let interrupted = control_planes.clone().find(|host| host.is_interrupted_in("bootstrap") && !host.is_blank());
        if interrupted.is_some() || !control_planes.clone().all(Machine::is_blank) {
            return Ok(interrupted.filter(|host| host.is_selected));
        }
        if let Some(orphan) = self.inventory.hosts.iter().find(|host| !host.is_blank()) {
            refuse!(
                "every control-plane host is blank, and {} is a worker of a cluster. To bring that cluster back, pass \
                 --restore. For a new one, run `agent reset` on each worker first",
                orphan.name()
            );
        }
        if let Some(unseen) = self.inventory.unseen.iter().find(|host| host.role == Role::ControlPlane) {
            refuse!(
                "{} cannot be seen, and may have a cluster; to make a new one without it, take it out of `nodes`",
                unseen.name
            );
        }
        let founder = control_planes.into_iter().find(|host| host.is_selected);
        refuse_unless!(founder.is_some(), "there is no cluster yet, and --limit or --skip leave no host to make it");
        Ok(founder)
    }

    fn require_enough_data(&self) -> Result<(), Refusal> {
        let with_data = self.inventory.control_planes().filter(|host| !host.is_new()).count();
        refuse_unless!(
            self.inventory.view.has_quorum() || with_data > self.inventory.view.members().count().max(1) / 2,
            "etcd has no quorum, and too few hosts have their data. Run `agent etcd recover` on one that has, and then \
             this again; or else pass --restore"
        );
        Ok(())
    }

    fn is_down(&self, host: &Machine) -> bool {
        host.facts.unfinished.is_some() || !self.inventory.is_serving(host)
    }

    fn repair_members(&mut self, members: &[&'a Machine]) {
        let (upgrading, others): (Vec<_>, Vec<_>) =
            members.iter().copied().partition(|it| it.is_interrupted_in("upgrade"));
        let down = Vec::from_iter(others.into_iter().filter(|host| self.is_down(host)));
        // Members that are down can only get their quorum together.
        self.add(down, members.len(), Task::Up);
        self.add(upgrading, 1, Task::Upgrade { drains: false });
    }

    /// Those that are members of etcd and do not serve, and the others.
    fn unlisted_nodes(&self) -> (Vec<String>, Vec<String>) {
        let is_dead = |name: &String| self.inventory.view.member(name).is_some_and(|member| !member.serving);
        self.inventory.unlisted_nodes(self.config).into_iter().partition(is_dead)
    }

    /// A dead member blocks every join and upgrade.
    fn remove_dead_members(
        &mut self,
        helper: &'a Machine,
        dead: Vec<String>,
        members: &[&Machine],
    ) -> Result<(), Refusal> {
        let is_changing = members.iter().any(|host| self.needs_upgrade(host))
            || self.inventory.selected().any(|host| host.is_control_plane() && host.is_new());
        if let Some(name) = dead.first().filter(|_| is_changing && !self.choices.prunes) {
            refuse!("{name} is a member of etcd that does not answer, and is not in the config; --prune removes it");
        }
        self.remove(helper, dead);
        Ok(())
    }

    fn remove(&mut self, helper: &'a Machine, names: Vec<String>) {
        if self.choices.prunes {
            self.add_tasks(names.into_iter().map(|name| (helper, Task::Remove(name))).collect(), 1);
        }
    }

    /// Returns those hosts: they are blank, and etcd still has their members.
    fn replace_lost_members(
        &mut self,
        founder: Option<&Machine>,
        members: &[&Machine],
    ) -> Result<Vec<&'a Machine>, Refusal> {
        let is_member = |host: &Machine| self.inventory.view.member(&host.settings.node.etcd_name).is_some();
        let lost = self.selected(|it| it.is_control_plane() && it.is_new() && is_member(it) && !is_same(it, founder));
        let is_before_minor = !members.is_empty() && members.iter().all(|host| host.drift == Drift::Minor);
        if let Some(host) = lost.first().filter(|_| is_before_minor) {
            refuse!(
                "{} must be replaced before an upgrade; apply the config with the running kubernetesVersion first",
                host.name()
            );
        }
        self.add(lost.clone(), 1, Task::Join);
        Ok(lost)
    }

    fn needs_upgrade(&self, host: &Machine) -> bool {
        let has_edits =
            host.review.upgrade.as_ref().is_some_and(|it| it.as_ref().map_or(true, |preview| preview.has_changes));
        let lacks_objects = host.view.as_ref().is_some_and(|view| view.fault(&["object"]).is_some());
        let is_encrypting =
            host.is_control_plane() && self.inventory.view.warnings.iter().any(|it| it.kind == "encryption");
        host.is_behind() || has_edits || lacks_objects || is_encrypting
    }

    /// What a host has refused counts, unless a repair or a delivery that comes first may remove the cause.
    fn require_upgrades_to_begin(&self) -> Result<(), Refusal> {
        let repairs_cluster = !self.stages.is_empty()
            || self.inventory.selected().any(|host| host.is_control_plane() && !host.review.down.is_empty());
        let mut problems = Remarks::default();
        for host in self.inventory.selected() {
            let Some(Err(obstacle)) = &host.review.upgrade else { continue };
            let is_repaired = repairs_cluster || !host.review.down.is_empty() || host.needs.completes_host();
            if !(obstacle.may_pass && is_repaired) {
                problems.add(host.name(), &obstacle.message);
            }
        }
        problems.refuse_any(UNCHANGED)
    }

    /// An upgrade gives the services the new agent too.
    fn needs_start(&self, host: &Machine) -> bool {
        let has_old_certificate = host.view.as_ref().is_some_and(|view| view.fault(&["certificate"]).is_some());
        let has_old_services = (host.needs.agent || host.review.has_service_due) && !self.needs_upgrade(host);
        !host.review.down.is_empty() || has_old_certificate || has_old_services
    }

    fn update_members(&mut self, members: &[&'a Machine]) {
        let those =
            |is_meant: &dyn Fn(&Machine) -> bool| Vec::from_iter(members.iter().copied().filter(|it| is_meant(it)));
        let starting = those(&|host| !self.is_down(host) && self.needs_start(host));
        let mut upgrading = those(&|host| self.needs_upgrade(host) && !host.is_interrupted_in("upgrade"));
        // The first one holds the rehearsal.
        upgrading.sort_by_key(|host| host.preview().is_some_and(|preview| preview.cannot_rehearse.is_some()));
        self.add(starting, 1, Task::Up);
        // Before Kubernetes, whose next minor may need it.
        self.add(those(&needs_runtime), 1, Task::Runtime);
        self.add(upgrading, 1, Task::Upgrade { drains: false });
    }

    /// On every member, since some entries are for each host itself. An upgrade applies them too.
    fn update_addons(&mut self, members: &[&'a Machine]) {
        let cluster_differs = members.iter().any(|host| !host.review.addons.is_empty());
        let differs = |host: &Machine| cluster_differs || host.drift == Drift::Addons || host.needs.files;
        let hosts = Vec::from_iter(members.iter().copied().filter(|host| differs(host) && !self.needs_upgrade(host)));
        self.add(hosts, 1, Task::Addons);
    }

    fn update_workers(&mut self, workers: &[&'a Machine]) -> Result<(), Refusal> {
        self.require_control_plane_first()?;
        let view = &self.inventory.view;
        let is_forgotten = |host: &Machine| view.has_every_node() && view.node(&host.settings.node.name).is_none();
        let starting =
            Vec::from_iter(workers.iter().copied().filter(|host| is_forgotten(host) || self.needs_start(host)));
        let upgrades = workers.iter().filter(|host| self.needs_upgrade(host)).map(|host| {
            (*host, Task::Upgrade { drains: host.facts.kubelet != Some(host.settings.kubernetes_version) })
        });
        let (upgrades, at_once) =
            (upgrades.collect(), self.choices.workers_at_once.unwrap_or((workers.len() / 10).max(1)));
        self.add(starting, JOINS_AT_ONCE, Task::Up);
        self.add(workers.iter().copied().filter(|host| needs_runtime(host)), at_once, Task::Runtime);
        self.add_tasks(upgrades, at_once);
        Ok(())
    }

    /// No kubelet may be newer than an API server.
    fn require_control_plane_first(&self) -> Result<(), Refusal> {
        let left_behind = self.inventory.control_planes().find(|host| !host.is_selected && host.drift == Drift::Minor);
        let ahead =
            self.inventory.selected().find(|it| it.is_new() || (!it.is_control_plane() && it.drift == Drift::Minor));
        if let Some((left_behind, ahead)) = left_behind.zip(ahead) {
            refuse!(
                "{} would be a minor ahead of {}; upgrade every control-plane host first",
                ahead.name(),
                left_behind.name()
            );
        }
        Ok(())
    }

    /// The cluster lock lets one control plane join at a time.
    fn join_new_hosts(&mut self, founder: Option<&'a Machine>, joined: &[&Machine]) {
        let is_joining = |host: &Machine| {
            host.is_new() && !is_same(host, founder) && !joined.iter().any(|it| is_same(host, Some(it)))
        };
        let mut hosts = self.selected(is_joining);
        hosts.sort_by_key(|host| !host.is_control_plane());
        let first_backup = founder.filter(|host| host.settings.backup.is_some()).map(|host| (host, Task::Backup));
        let joins = hosts.into_iter().map(|host| (host, Task::Join));
        self.add_tasks(first_backup.into_iter().chain(joins).collect(), JOINS_AT_ONCE);
    }

    /// So that the repository has the new files, or what `status` misses there.
    fn back_up(&mut self, helper: &'a Machine, founder: Option<&Machine>) {
        let is_lacking = !self.choices.is_repeat && self.inventory.view.fault(&["backup", "restorable"]).is_some();
        // New settings may name another repository, and an upgrade ends with a backup.
        let is_due = (is_lacking || helper.needs.files) && !self.needs_upgrade(helper);
        if is_due && founder.is_none() && helper.settings.backup.is_some() {
            self.add([helper], 1, Task::Backup);
        }
    }

    fn restore(&mut self, point: &RestorePoint) -> Result<(), Refusal> {
        let inventory = self.inventory;
        let interrupted = inventory.control_planes().find(|host| host.is_interrupted_in("restore"));
        if *point == RestorePoint::Latest && interrupted.is_none() && inventory.view.has_quorum() {
            return self.finish_restore();
        }
        if let Some(host) =
            self.with_data_from_before().first().filter(|_| interrupted.is_none() && inventory.view.has_quorum())
        {
            refuse!(
                "an earlier restore is done and serves, but {} has not joined it. `agent apply --restore` with no moment \
                 finishes that; a second restore would undo what was written since",
                host.name()
            );
        }
        self.require_every_member()?;
        let with_data = self.selected(Machine::has_data);
        if let Some(host) = with_data.first().filter(|_| *point == RestorePoint::Latest && interrupted.is_none()) {
            refuse!(
                "{} still has etcd's data, which may be newer than the repository's. Run `agent apply` or `agent etcd \
                 recover` to use it, or name a moment with --at or --snapshot to set it aside",
                host.name()
            );
        }
        let first = interrupted.unwrap_or_else(|| self.helper());
        let others = self.selected(|host| host.is_control_plane() && !is_same(host, Some(first)));
        // So that the present can be restored too.
        self.add((inventory.view.has_quorum() && interrupted.is_none()).then_some(first), 1, Task::Backup);
        let running = others.iter().copied().filter(|host| host.facts.standing == Standing::ControlPlane);
        self.add(running, others.len().max(1), Task::Stop);
        self.add([first], 1, Task::Restore(point.clone()));
        self.add(others, 1, Task::Join);
        let (new, joined) =
            self.selected(|host| !host.is_control_plane()).into_iter().partition::<Vec<_>, _>(|it| it.is_new());
        self.add(joined, JOINS_AT_ONCE, Task::Up);
        self.add(new, JOINS_AT_ONCE, Task::Join);
        Ok(())
    }

    /// A member that kept running would leave the restore refused, and the cluster stopped.
    fn require_every_member(&self) -> Result<(), Refusal> {
        let is_ours = |name: &str| self.inventory.selected().any(|host| host.settings.node.etcd_name == name);
        if let Some(other) = self.inventory.view.members().find(|member| member.serving && !is_ours(&member.name)) {
            refuse!(
                "the member {} serves, and this run cannot stop it; list it under `nodes`, and do not skip it",
                other.name
            );
        }
        refuse_unless!(self.helper().is_selected, "--limit or --skip leave no control-plane host to restore on");
        Ok(())
    }

    /// Hosts that are stopped with the data of another cluster than the living one.
    fn with_data_from_before(&self) -> Vec<&'a Machine> {
        let living = self.inventory.view.cluster_id();
        let is_stale = |host: &Machine| {
            host.facts.standing == Standing::Stopped
                && host.view.as_ref().is_some_and(|view| view.cluster_id() != living)
        };
        self.selected(is_stale)
    }

    /// The cluster lives. An earlier run may have restored it, and left hosts stopped with their old data.
    fn finish_restore(&mut self) -> Result<(), Refusal> {
        let stale = self.with_data_from_before();
        refuse_unless!(
            !stale.is_empty(),
            "the cluster lives. To take it back, name a moment with --at or --snapshot; to bring its hosts to the config, \
             drop --restore"
        );
        self.add(stale, 1, Task::Join);
        Ok(())
    }
}

/// The control-plane host that acts for the cluster: one that serves, and if possible one that this run brings up to date.
pub fn helper(inventory: &Inventory) -> Option<&Machine> {
    inventory.control_planes().min_by_key(|host| (!inventory.is_serving(host), !host.is_selected, !host.has_data()))
}

fn is_same(host: &Machine, other: Option<&Machine>) -> bool {
    other.is_some_and(|other| other.name() == host.name())
}

fn needs_runtime(host: &Machine) -> bool {
    host.needs.releases.iter().any(|release| replaces_runtime(host, release))
}
