//! Which host sends, and which alerts are open.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::alerts::Alert;
use crate::fleet::peers;

/// What a host shows the others at its status port.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Board {
    version: u32,
    node: String,
    /// It is a control-plane host of this cluster, and has looked for a sender since it started.
    is_able: bool,
    pub is_sender: bool,
    /// By their subjects.
    pub open: BTreeMap<String, Alert>,
}

impl Board {
    pub fn step_down(&mut self) {
        (self.version, self.is_able, self.is_sender) = (peers::FORMAT, false, false);
    }

    /// A sender stays one. After a partition there are two, and the later name gives way once the other has its alerts.
    pub fn agree(&mut self, node: &str, is_able: bool, others: &[Board]) {
        // In its first round it only shows itself, so that hosts which start together see each other.
        let may_begin = std::mem::replace(&mut self.is_able, is_able) && is_able;
        node.clone_into(&mut self.node);
        self.is_sender &= is_able;
        let sender = others.iter().filter(|it| it.is_sender).min_by_key(|it| &it.node);
        match sender {
            Some(sender) if !self.is_sender => self.open.clone_from(&sender.open),
            Some(sender) if sender.node < self.node => {
                self.is_sender = self.open.keys().any(|subject| !sender.open.contains_key(subject));
            }
            Some(sender) => self.adopt(sender),
            None if !self.is_sender && may_begin && others.iter().all(|it| !it.is_able || it.node > self.node) => {
                self.is_sender = true;
                others.iter().for_each(|other| self.adopt(other));
            }
            None => {}
        }
    }

    fn adopt(&mut self, other: &Board) {
        for (subject, alert) in &other.open {
            self.open.entry(subject.clone()).or_insert_with(|| alert.clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each of `hosts` hears the others among them, for some rounds. Returns the senders.
    fn settle(boards: &mut [Board; 3], hosts: &[usize]) -> Vec<usize> {
        for own in hosts.iter().rev().cycle().take(4 * hosts.len()) {
            let others = Vec::from_iter(hosts.iter().filter(|it| *it != own).map(|it| boards[*it].clone()));
            boards[*own].agree(&format!("cp{own}"), true, &others);
        }
        hosts.iter().copied().filter(|it| boards[*it].is_sender).collect()
    }

    #[test]
    fn one_host_sends_and_no_open_alert_is_lost_with_it_or_in_a_partition() {
        let mut boards: [Board; 3] = Default::default();
        assert_eq!(settle(&mut boards, &[0, 1, 2]), [0]);
        boards[0].open.insert("first".into(), Alert::default());
        settle(&mut boards, &[0, 1, 2]);

        assert_eq!((settle(&mut boards, &[1, 2]), settle(&mut boards, &[0])), (vec![1], vec![0]));
        boards[1].open.insert("second".into(), Alert::default());
        assert_eq!(settle(&mut boards, &[0, 1, 2]), [0]);
        assert!(boards.iter().all(|it| it.open.keys().eq(["first", "second"])));

        boards[0].step_down();
        assert_eq!(settle(&mut boards, &[1, 2]), [1]);
        assert_eq!(settle(&mut boards, &[0, 1, 2]), [1]);
    }
}
