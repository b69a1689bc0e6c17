//! Runs a plan: stage by stage, journalling each step, and undoing in reverse when one fails.

use std::{
    cell::{Cell, RefCell},
    time::Instant,
};

use anyhow::{Error, Result};
use futures::future::try_join_all;
use tokio::signal::unix::{SignalKind, signal};

use super::{
    Plan, Recovery, Step,
    events::{Event, State, emit, warn},
    journal::{Journal, Outcome},
};
use crate::host::Host;

pub trait Performer<S> {
    async fn perform(&self, step: &S) -> Result<()>;
}

#[derive(Debug, thiserror::Error)]
#[error("stopped by a signal; run the command again to go on")]
pub struct Interrupted;

/// Completes on SIGTERM or SIGINT.
pub async fn termination() -> Error {
    match (signal(SignalKind::terminate()), signal(SignalKind::interrupt())) {
        (Ok(mut terminate), Ok(mut interrupt)) => {
            tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
            Interrupted.into()
        }
        (Err(error), _) | (_, Err(error)) => error.into(),
    }
}

/// Dropping the future stops the steps where they are and ends their children; the journal then says "unfinished".
/// Work that leaves the host as it is, such as a backup, has no journal.
pub async fn run<S: Step>(
    plan: &Plan<S>,
    performer: &impl Performer<S>,
    journal: Option<(&Host, Journal)>,
) -> Result<()> {
    let runner = Runner {
        performer,
        journal: RefCell::new(journal),
        undos: RefCell::default(),
        touched: Cell::new(false),
        committed: Cell::new(false),
    };
    for stage in &plan.stages {
        if let Err(error) = try_join_all(stage.iter().map(|step| runner.advance(step))).await {
            return Err(match runner.undo().await {
                true => error.context(format!("{} failed, and was rolled back", plan.operation)),
                false => error,
            });
        }
    }
    runner.close(Outcome::Done)
}

struct Runner<'a, S, P> {
    performer: &'a P,
    journal: RefCell<Option<(&'a Host, Journal)>>,
    undos: RefCell<Vec<S>>,
    /// Until then the journal stays in memory, and the last operation's stays on disk.
    touched: Cell<bool>,
    committed: Cell<bool>,
}

impl<S: Step, P: Performer<S>> Runner<'_, S, P> {
    async fn advance(&self, step: &S) -> Result<()> {
        self.touched.set(self.touched.get() || !matches!(step.recovery(), Recovery::Harmless));
        self.record(step, State::Started)?;
        // Noted before the step runs: one that fails half-way needs its undo too.
        if let Recovery::Undo(undo) = step.recovery() {
            self.undos.borrow_mut().push(undo);
        }
        let result = self.perform(step).await;
        if result.is_ok() && matches!(step.recovery(), Recovery::NoReturn) {
            self.undos.borrow_mut().clear();
            self.committed.set(true);
        }
        let recorded = self.record(step, if result.is_ok() { State::Done } else { State::Failed });
        result.and(recorded)
    }

    async fn perform(&self, step: &S) -> Result<()> {
        let report =
            |state, seconds| emit(Event::Step { step: step.name(), state, description: step.to_string(), seconds });
        let start = Instant::now();
        report(State::Started, None);
        let result = self.performer.perform(step).await;
        let seconds = (start.elapsed().as_secs_f64() * 100.0).round() / 100.0;
        report(if result.is_ok() { State::Done } else { State::Failed }, Some(seconds));
        result
    }

    /// Returns whether all is as it was. It does not depend on the journal: a full disk must not leave a learner behind.
    async fn undo(&self) -> bool {
        let undos = self.undos.take();
        for undo in undos.iter().rev() {
            if let Err(error) = self.perform(undo).await {
                warn(format!("could not {undo}: {error:#}"));
                return false;
            }
        }
        let undone = !undos.is_empty() && !self.committed.get();
        if undone && let Err(error) = self.close(Outcome::Undone) {
            warn(format!("{error:#}"));
        }
        undone
    }

    fn record(&self, step: &S, state: State) -> Result<()> {
        let mut journal = self.journal.borrow_mut();
        let Some((host, journal)) = journal.as_mut() else { return Ok(()) };
        journal.record(step.name(), state);
        if self.touched.get() { journal.save(host) } else { Ok(()) }
    }

    fn close(&self, outcome: Outcome) -> Result<()> {
        self.journal.borrow_mut().as_mut().map_or(Ok(()), |(host, journal)| journal.close(host, outcome))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Named(&'static str);

    impl std::fmt::Display for Named {
        fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
            f.write_str(self.0)
        }
    }

    impl Step for Named {
        fn name(&self) -> &'static str {
            self.0
        }

        fn recovery(&self) -> Recovery<Self> {
            match self.0 {
                "add" => Recovery::Undo(Named("remove")),
                "start" => Recovery::Undo(Named("stop")),
                "commit" => Recovery::NoReturn,
                "check" => Recovery::Harmless,
                _ => Recovery::Keep,
            }
        }
    }

    struct Recorder {
        failing: &'static str,
        performed: RefCell<Vec<&'static str>>,
    }

    impl Performer<Named> for Recorder {
        async fn perform(&self, step: &Named) -> Result<()> {
            self.performed.borrow_mut().push(step.0);
            anyhow::ensure!(step.0 != self.failing);
            Ok(())
        }
    }

    #[tokio::test]
    async fn a_failure_undoes_in_reverse_until_the_point_of_no_return() {
        for (failing, performed, outcome) in [
            ("", "check add start commit finish", Some(Outcome::Done)),
            ("check", "check", None),
            ("add", "check add remove", Some(Outcome::Undone)),
            ("commit", "check add start commit stop remove", Some(Outcome::Undone)),
            ("finish", "check add start commit finish", Some(Outcome::Unfinished)),
        ] {
            let root = tempfile::tempdir().unwrap();
            let host = Host::open(root.path()).unwrap();
            let plan = ["check", "add", "start", "commit", "finish"]
                .into_iter()
                .fold(Plan::new("test"), |p, s| p.then([Named(s)]));
            let recorder = Recorder { failing, performed: RefCell::default() };
            let result = run(&plan, &recorder, Some((&host, Journal::begin(&host, "test", None).unwrap()))).await;
            assert_eq!(result.is_ok(), failing.is_empty());
            assert_eq!(recorder.performed.take().join(" "), performed);
            assert_eq!(Journal::load(&host).unwrap().map(|journal| journal.outcome), outcome);
        }
    }
}
