//! What an operation will do, as data: `--dry-run` prints the very value that runs.

use std::rc::Rc;

use anyhow::Result;
use futures::future::LocalBoxFuture;

use super::Work;
use crate::node::Milestone;

type Action = dyn for<'w> Fn(&'w Work) -> LocalBoxFuture<'w, Result<()>>;

/// One thing to do. It first looks whether its work is done, so it can be run again after a kill.
#[derive(Clone)]
pub struct Step {
    /// Stable, for the journal and for programs.
    pub name: &'static str,
    pub description: String,
    pub recovery: Recovery,
    pub(super) milestone: Option<Milestone>,
    action: Rc<Action>,
}

/// What becomes of a step's work when the operation fails.
#[derive(Clone)]
pub enum Recovery {
    /// It changes nothing outside staging.
    Check,
    /// It refuses only before its change, and the change needs no finishing, as with a backup.
    Harmless,
    /// It stays, and a rerun goes on from it.
    Keep,
    /// This step takes it back.
    Undo(Box<Step>),
    /// Once it is done, nothing before it is undone: the only way on is to run the command again.
    NoReturn,
}

impl Step {
    pub fn new(
        name: &'static str,
        description: impl Into<String>,
        recovery: Recovery,
        action: impl AsyncFn(&Work) -> Result<()> + 'static,
    ) -> Self {
        let shared = Rc::new(action);
        let action: Rc<Action> = Rc::new(move |work| {
            let action = shared.clone();
            Box::pin(async move { action(work).await })
        });
        Self { name, description: description.into(), recovery, milestone: None, action }
    }

    /// With this step the journal's intent reaches that milestone.
    pub fn marking(self, milestone: Milestone) -> Self {
        Self { milestone: Some(milestone), ..self }
    }

    /// So that the plan says what the owner might not expect of this step.
    pub fn with_effects(mut self, effects: &[String]) -> Self {
        if !effects.is_empty() {
            self.description += &format!("; this {}", effects.join("; it "));
        }
        self
    }

    pub async fn perform(&self, work: &Work) -> Result<()> {
        (self.action)(work).await
    }
}

impl std::fmt::Debug for Step {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.description)
    }
}

#[derive(Debug)]
pub struct Plan {
    pub operation: &'static str,
    /// Stages run in order; the steps of one run side by side.
    pub stages: Vec<Vec<Step>>,
}

impl Plan {
    pub fn new(operation: &'static str) -> Self {
        Self { operation, stages: Vec::new() }
    }

    /// Adds a stage, unless it is empty.
    pub fn then(mut self, steps: impl IntoIterator<Item = Step>) -> Self {
        let stage: Vec<Step> = steps.into_iter().collect();
        if !stage.is_empty() {
            self.stages.push(stage);
        }
        self
    }

    pub fn before_last(mut self, step: Step) -> Self {
        self.stages.insert(self.stages.len().saturating_sub(1), vec![step]);
        self
    }

    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.stages.iter().flatten()
    }

    pub fn is_empty(&self) -> bool {
        self.stages.is_empty()
    }

    /// The names of its steps.
    #[cfg(test)]
    pub fn outline(&self) -> String {
        Vec::from_iter(self.steps().map(|step| step.name)).join(" ")
    }
}
