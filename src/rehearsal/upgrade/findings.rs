//! What the rehearsal of an upgrade has found.

use std::{cell::RefCell, collections::BTreeSet};

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Concern {
    /// A program does not start, or does not stay up.
    Start,
    UnreadObjects,
    /// Of an API that the new version removes.
    Callers,
    /// That a write of the starting API server needs.
    Webhooks,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    pub concern: Concern,
    pub text: String,
}

/// Several parts of the rehearsal add to them side by side.
#[derive(Default)]
pub struct Findings {
    all: RefCell<Vec<Finding>>,
    subjects: RefCell<BTreeSet<(Concern, String)>>,
}

impl Findings {
    pub fn add(&self, concern: Concern, text: String) {
        self.all.borrow_mut().push(Finding { concern, text });
    }

    /// Returns whether it is the first about that subject.
    pub fn add_once(&self, concern: Concern, subject: &str, text: String) -> bool {
        let is_new = self.subjects.borrow_mut().insert((concern, subject.into()));
        self.all.borrow_mut().extend(is_new.then_some(Finding { concern, text }));
        is_new
    }

    pub fn take(&self) -> Vec<Finding> {
        self.all.take()
    }
}
