//! Which hosts are in maintenance.

use std::time::Duration;

use super::{Findings, host::END_MAINTENANCE};
use crate::{base::clock, cluster::nodes::Turn, health::facts::Facts};

/// A permit that is forgotten would keep the other hosts from renewing their certificates.
const LONGEST: Duration = Duration::from_hours(12);

impl Findings {
    pub(super) fn maintenance(&mut self, facts: &Facts) {
        let permits = facts.records.as_ref().map_or(&[][..], |records| &records.permits);
        for permit in permits {
            let (node, age) = (&permit.node, clock::age(permit.since));
            let problem = format!("{node} has been in maintenance for {age}, so no other member may go down");
            let remedy = format!("on {node}: {END_MAINTENANCE}");
            match facts.now > permit.since + LONGEST {
                true => self.fault("maintenance", problem, remedy),
                false => self.warn("maintenance", problem, remedy),
            }
        }
        let marked = facts.nodes.iter().flatten().filter(|node| node.turn == Some(Turn::Begun)).map(|node| &node.name);
        for node in marked.filter(|node| permits.iter().all(|permit| permit.node != **node)) {
            self.warn("maintenance", format!("{node} is in maintenance"), format!("on {node}: {END_MAINTENANCE}"));
        }
    }
}
