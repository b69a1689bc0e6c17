//! Which host sends, and which alerts are open.

use std::collections::{BTreeMap, BTreeSet};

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
    /// Those that another host is known to have. A sender can die before one is copied, and must hand it over when it returns.
    #[serde(default)]
    shared: BTreeSet<String>,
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
        let is_shared = |subject: &&String| {
            self.shared.contains(*subject) || others.iter().any(|other| other.open.contains_key(*subject))
        };
        self.shared = self.open.keys().filter(is_shared).cloned().collect();
        if self.is_sender {
            others.iter().filter(|other| !other.is_sender).for_each(|other| self.adopt(other.unshared()));
        }
        let sender = others.iter().filter(|it| it.is_sender).min_by_key(|it| &it.node);
        match sender {
            Some(sender) if !self.is_sender => self.copy(sender),
            Some(sender) if sender.node < self.node => {
                self.is_sender = self.open.keys().any(|subject| !sender.open.contains_key(subject));
            }
            Some(sender) => self.adopt(sender.open.iter()),
            None if !self.is_sender && may_begin && others.iter().all(|it| !it.is_able || it.node > self.node) => {
                self.is_sender = true;
                others.iter().for_each(|other| self.adopt(other.open.iter()));
            }
            None => {}
        }
    }

    fn unshared(&self) -> impl Iterator<Item = (&String, &Alert)> {
        self.open.iter().filter(|(subject, _)| !self.shared.contains(*subject))
    }

    fn copy(&mut self, sender: &Board) {
        self.open.retain(|subject, _| !self.shared.contains(subject));
        self.open.extend(sender.open.clone());
        self.shared = sender.open.keys().cloned().collect();
    }

    fn adopt<'a>(&mut self, alerts: impl Iterator<Item = (&'a String, &'a Alert)>) {
        for (subject, alert) in alerts {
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

    #[test]
    fn a_sender_that_returns_hands_over_only_the_alerts_that_nobody_has_copied() {
        let mut boards: [Board; 3] = Default::default();
        settle(&mut boards, &[0, 1, 2]);
        boards[0].open.insert("copied".into(), Alert::default());
        settle(&mut boards, &[0, 1, 2]);
        boards[0].open.insert("not copied".into(), Alert::default());

        boards[0].step_down();
        assert_eq!(settle(&mut boards, &[1, 2]), [1]);
        boards[1].open.remove("copied");
        assert_eq!(settle(&mut boards, &[0, 1, 2]), [1]);
        assert!(boards.iter().all(|it| it.open.keys().eq(["not copied"])), "{boards:?}");

        boards[1].open.clear();
        settle(&mut boards, &[0, 1, 2]);
        assert!(boards.iter().all(|it| it.open.is_empty()), "{boards:?}");
    }
}
