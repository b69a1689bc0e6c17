//! What an operation will do, as data: `--dry-run` prints the very value that runs.

use std::fmt::Display;

/// One thing to do. It first looks whether its work is done, so it can be run again after a kill.
pub trait Step: Display + Sized {
    /// Stable, for the journal and for programs.
    fn name(&self) -> &'static str;

    fn recovery(&self) -> Recovery<Self>;
}

/// What becomes of a step's work when the operation fails.
pub enum Recovery<S> {
    /// It only checks or prepares. An operation that gets no further than such steps leaves nothing unfinished.
    Harmless,
    /// It stays, and a rerun goes on from it.
    Keep,
    /// This step takes it back.
    Undo(S),
    /// Once it is done, nothing before it is undone: the only way on is to run the command again.
    NoReturn,
}

#[derive(Debug)]
pub struct Plan<S> {
    pub operation: &'static str,
    /// Stages run in order; the steps of one run side by side.
    pub stages: Vec<Vec<S>>,
}

impl<S> Plan<S> {
    pub fn new(operation: &'static str) -> Self {
        Self { operation, stages: Vec::new() }
    }

    /// Adds a stage, unless it is empty.
    pub fn then(mut self, steps: impl IntoIterator<Item = S>) -> Self {
        let stage: Vec<S> = steps.into_iter().collect();
        if !stage.is_empty() {
            self.stages.push(stage);
        }
        self
    }

    pub fn steps(&self) -> impl Iterator<Item = &S> {
        self.stages.iter().flatten()
    }

    pub fn is_empty(&self) -> bool {
        self.stages.is_empty()
    }
}
