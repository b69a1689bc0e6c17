//! What is still wrong when every host has the config.

use std::collections::BTreeSet;

use super::inventory::Inventory;
use crate::health::Finding;

#[derive(Default)]
pub struct Faults {
    /// Each with its remedy. `apply` does not exit 0 with one.
    pub standing: Vec<String>,
    /// Of hosts that this run leaves out, and of a cluster whose owner has yet to install a pod network.
    pub excused: Vec<String>,
}

impl Faults {
    pub fn of(inventory: &Inventory) -> Self {
        let left_out = inventory.hosts.iter().filter(|host| !host.is_selected).map(|host| host.name());
        let left_out = BTreeSet::from_iter(left_out.chain(inventory.unseen.iter().map(|host| host.name.as_str())));
        let (mut faults, mut known) = (Self::default(), BTreeSet::new());
        for host in inventory.selected() {
            faults.standing.extend(host.review.faults.iter().map(|fault| format!("{}: {fault}", host.name())));
            // Every control-plane host reports the faults of the whole cluster.
            let found = host.view.iter().flat_map(|view| &view.faults).filter(|fault| known.insert(&fault.problem));
            for Finding { kind, problem, remedy } in found {
                let mut words = problem.split(|c: char| !(c.is_alphanumeric() || "-.".contains(c)));
                let awaits_network = kind == "node" && problem.ends_with("not Ready") && !host.settings.routes_pods;
                let is_excused = awaits_network || words.any(|word| left_out.contains(word));
                let list = if is_excused { &mut faults.excused } else { &mut faults.standing };
                list.push(format!("{}: {problem}; {remedy}", host.name()));
            }
            if host.has_data() && host.view.is_none() {
                faults.standing.push(format!("{}: `agent status` gives no answer there", host.name()));
            }
        }
        faults
    }
}
