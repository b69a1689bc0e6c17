//! What a changing command did, or with `--dry-run` would do.

use serde::Serialize;

use super::Plan;
use crate::{archive::undo::Undo, backup::stream::Moment, node::rehearsal::Rehearsal};

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub operation: &'static str,
    pub dry_run: bool,
    pub changed: bool,
    pub summary: String,
    pub steps: Vec<PlannedStep>,
    /// The backup that was taken or restored.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backup: Option<String>,
    /// What a restore has replayed the stream to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub moment: Option<Moment>,
    /// What a restore undoes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub undo: Option<Box<Undo>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rehearsal: Option<Box<Rehearsal>>,
    /// Of the host's files, with secrets hidden.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub diff: String,
}

#[derive(Clone, Debug, Serialize)]
pub struct PlannedStep {
    pub name: &'static str,
    pub description: String,
}

impl Report {
    pub fn of(plan: &Plan, dry_run: bool) -> Self {
        let steps =
            plan.steps().map(|step| PlannedStep { name: step.name, description: step.description.clone() }).collect();
        Self { changed: !dry_run && !plan.is_empty(), dry_run, steps, ..Self::idle(plan.operation, "") }
    }

    pub fn idle(operation: &'static str, why: impl Into<String>) -> Self {
        let summary = why.into();
        Self {
            operation,
            dry_run: false,
            changed: false,
            summary,
            steps: Vec::new(),
            backup: None,
            moment: None,
            undo: None,
            rehearsal: None,
            diff: String::new(),
        }
    }

    /// With the steps of an operation that has run after it.
    pub fn followed_by(mut self, next: Self) -> Self {
        self.changed |= next.changed;
        self.steps.extend(next.steps);
        self
    }

    /// `done` is said only of a plan that has run.
    pub fn saying(self, done: impl Into<String>, nothing_to_do: impl Into<String>) -> Self {
        let summary = match (self.steps.is_empty(), self.dry_run) {
            (true, _) => nothing_to_do.into(),
            (false, true) => "Dry run: nothing was changed.".into(),
            (false, false) => done.into(),
        };
        Self { summary, ..self }
    }
}
