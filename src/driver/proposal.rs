//! What an operation wants to do, after it has looked at the host and the cluster and has changed nothing.

use anyhow::Result;
use futures::future::LocalBoxFuture;

use super::{Plan, Report, Work};
use crate::node::{Intent, Wanted};

type Conclusion = Box<dyn for<'w> FnOnce(&'w Work, Result<Report>) -> LocalBoxFuture<'w, Result<Report>>>;

pub enum Proposal {
    /// There is nothing to do.
    Idle(Box<Report>),
    Change(Box<Change>),
}

pub struct Change {
    pub(super) plan: Plan,
    pub(super) work: Work,
    pub(super) record: Option<Record>,
    pub(super) question: Option<String>,
    /// Shown before the question.
    pub(super) details: Option<String>,
    /// What counts of the details, if not all does.
    gist: Option<Vec<String>>,
    pub(super) conclusion: Conclusion,
}

/// What goes into the journal besides the steps.
#[derive(Default)]
pub struct Record {
    /// `None` where the command says it all.
    pub intent: Option<Intent>,
    pub config: Option<Vec<u8>>,
}

impl Proposal {
    pub fn idle(operation: &'static str, why: impl Into<String>) -> Self {
        Self::Idle(Report::idle(operation, why).into())
    }

    /// For a plan that leaves something to finish if it is interrupted.
    pub fn journalled(plan: Plan, work: Work) -> Change {
        Change { record: Some(Record::default()), ..Self::unjournalled(plan, work) }
    }

    pub fn unjournalled(plan: Plan, work: Work) -> Change {
        let conclusion: Conclusion = Box::new(|_, result| Box::pin(async { result }));
        Change { plan, work, record: None, question: None, details: None, gist: None, conclusion }
    }
}

impl Change {
    /// For an operation that has more to record than its name, such as the backup being restored.
    pub fn intending(mut self, intent: Intent) -> Self {
        self.record.get_or_insert_default().intent = Some(intent);
        self
    }

    /// So that `up` finishes it with this config, whatever the file says by then.
    pub fn applying(mut self, wanted: &Wanted) -> Self {
        self.record.get_or_insert_default().config = Some(wanted.text().into());
        self
    }

    pub fn asking(self, question: Option<String>, details: Option<String>) -> Self {
        Self { question, details, ..self }
    }

    /// For details that keep changing while a cluster runs. The question is asked again only if this part of them has.
    pub fn with_gist(self, gist: Vec<String>) -> Self {
        Self { gist: Some(gist), ..self }
    }

    /// With the summary for a plan that has run, and the one for an empty plan.
    pub fn saying(self, done: impl Into<String>, nothing_to_do: impl Into<String>) -> Proposal {
        let (done, nothing_to_do) = (done.into(), nothing_to_do.into());
        self.concluding(async move |_, result| Ok(result?.saying(done, nothing_to_do)))
    }

    /// `conclude` gets the result, also of a dry run or a failure, while the cluster lock is still held.
    pub fn concluding(self, conclude: impl AsyncFnOnce(&Work, Result<Report>) -> Result<Report> + 'static) -> Proposal {
        let conclusion: Conclusion = Box::new(|work, result| Box::pin(async move { conclude(work, result).await }));
        Proposal::Change(Self { conclusion, ..self }.into())
    }

    /// All that the operator agrees to by answering the question.
    pub(super) fn terms(&self) -> Vec<String> {
        let steps = self.plan.steps().map(|step| &step.description);
        let details = self.gist.as_deref().unwrap_or(self.details.as_slice());
        self.question.iter().chain(details).chain(steps).cloned().collect()
    }
}
