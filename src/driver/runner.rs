//! Runs a plan: stage by stage, journalling each step, and undoing in reverse when one fails.

use std::cell::{Cell, RefCell};

use anyhow::Result;
use futures::future::try_join_all;
use tokio::time::Instant;
use tracing::Instrument;

use super::{Plan, Recovery, Report, Step, Work};
use crate::{
    base::events::{self, Event, State},
    host::{File, Host},
    node::{
        Wanted,
        journal::{Journal, Outcome},
        rollback,
    },
};

pub struct Recorder {
    pub journal: Journal,
    pub config: Option<Vec<u8>>,
    pub is_new_operation: bool,
    /// Until the first step that leaves something to finish, the last operation's journal stays on disk.
    pub is_on_disk: bool,
}

impl Recorder {
    fn save(&mut self, host: &Host) -> Result<()> {
        if !self.is_on_disk {
            // They would otherwise pass for this operation's, and take the host back to a state from long ago.
            if self.is_new_operation {
                rollback::discard(host)?;
            }
            if let Some(config) = &self.config {
                host.write(Wanted::OF_INTENT, &File::private(config.as_slice()))?;
            }
        }
        self.is_on_disk = true;
        self.journal.save(host)
    }
}

/// For a conclusion that has follow-up work, under the lock and the checks of its own operation.
pub async fn run_unjournalled(plan: &Plan, work: &Work) -> Result<Report> {
    let report = Report::of(plan, work.session.agent.options.dry_run);
    if report.changed {
        run(plan, work, None).await?;
    }
    Ok(report)
}

/// Dropping the future stops the steps where they are and ends their children; the journal then says "unfinished".
pub async fn run(plan: &Plan, work: &Work, recorder: Option<Recorder>) -> Result<()> {
    let runner = Runner { work, recorder: recorder.into(), undos: RefCell::default(), committed: Cell::new(false) };
    for stage in &plan.stages {
        // Nothing is undone either: that too would need the lock.
        work.session.agent.cluster_lock().map_or(Ok(()), |lock| lock.check())?;
        if let Err(error) = try_join_all(stage.iter().map(|step| runner.advance(step))).await {
            return Err(match runner.undo().await {
                true => error.context(format!("{} failed, and was rolled back", plan.operation)),
                false => error,
            });
        }
    }
    runner.close(Outcome::Done)
}

struct Runner<'a> {
    work: &'a Work,
    recorder: RefCell<Option<Recorder>>,
    undos: RefCell<Vec<Step>>,
    committed: Cell<bool>,
}

impl Runner<'_> {
    async fn advance(&self, step: &Step) -> Result<()> {
        let (agent, lasts) = (&self.work.session.agent, !matches!(step.recovery, Recovery::Check | Recovery::Harmless));
        if lasts {
            agent.note_change();
            self.work.has_begun.set(true);
        }
        self.record(step, State::Started, lasts)?;
        // Noted before the step runs: one that fails half-way needs its undo too.
        if let Recovery::Undo(undo) = &step.recovery {
            self.undos.borrow_mut().push(Step::clone(undo));
        }
        let result = self.perform(step).await;
        match step.recovery {
            Recovery::Harmless if result.is_ok() => agent.note_change(),
            Recovery::NoReturn if result.is_ok() => {
                self.undos.borrow_mut().clear();
                self.committed.set(true);
            }
            _ => {}
        }
        let recorded = self.record(step, if result.is_ok() { State::Done } else { State::Failed }, lasts);
        result.and(recorded)
    }

    async fn perform(&self, step: &Step) -> Result<()> {
        report_step(step.name, &step.description, step.perform(self.work)).await
    }

    /// Returns whether all is as it was. It does not depend on the journal: a full disk must not leave a learner behind.
    async fn undo(&self) -> bool {
        let undos = self.undos.take();
        for undo in undos.iter().rev() {
            if let Err(error) = self.perform(undo).await {
                events::warn(format!("could not {}: {error:#}", undo.description));
                return false;
            }
        }
        let undone = !undos.is_empty() && !self.committed.get();
        if undone && let Err(error) = self.close(Outcome::Undone) {
            events::warn(format!("{error:#}"));
        }
        undone
    }

    fn record(&self, step: &Step, state: State, lasts: bool) -> Result<()> {
        let mut recorder = self.recorder.borrow_mut();
        let Some(recorder) = recorder.as_mut() else { return Ok(()) };
        recorder.journal.record(step.name, state, step.milestone);
        if lasts || recorder.is_on_disk { recorder.save(self.work.session.host()) } else { Ok(()) }
    }

    fn close(&self, outcome: Outcome) -> Result<()> {
        let mut recorder = self.recorder.borrow_mut();
        let Some(recorder) = recorder.as_mut() else { return Ok(()) };
        recorder.journal.outcome = outcome;
        recorder.save(self.work.session.host())?;
        self.work.session.host().remove(Wanted::OF_INTENT)
    }
}

/// Does the work, with the events of its start and its end.
pub async fn report_step(step: &'static str, description: &str, work: impl Future<Output = Result<()>>) -> Result<()> {
    let report = |state, seconds| events::emit(Event::Step { step, state, description: description.into(), seconds });
    let start = Instant::now();
    report(State::Started, None);
    let result = work.instrument(tracing::info_span!("step", name = step)).await;
    let seconds = (start.elapsed().as_secs_f64() * 100.0).round() / 100.0;
    report(if result.is_ok() { State::Done } else { State::Failed }, Some(seconds));
    result
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use super::*;
    use crate::{
        config::Settings,
        fleet::Session,
        host::FileSet,
        node::{Agent, Intent},
    };

    #[tokio::test]
    async fn a_failure_undoes_in_reverse_until_the_point_of_no_return() {
        for (failing, expected, outcome) in [
            ("", "check add start commit finish", Some(Outcome::Done)),
            ("check", "check", None),
            ("add", "check add remove", Some(Outcome::Undone)),
            ("commit", "check add start commit stop remove", Some(Outcome::Undone)),
            ("finish", "check add start commit finish", Some(Outcome::Unfinished)),
        ] {
            let root = tempfile::tempdir().unwrap();
            let agent = Agent::unattended(Host::open(root.path()).unwrap());
            let settings = Settings::for_tests("{clusterName: lab, endpoint: api.test}", "cp1");
            let work = Work::new(Session::new(&agent, settings, FileSet::new()).unwrap()).unwrap();
            let performed = Rc::new(RefCell::new(Vec::new()));
            let step = |name: &'static str, recovery| {
                let performed = performed.clone();
                Step::new(name, name, recovery, async move |_| {
                    performed.borrow_mut().push(name);
                    anyhow::ensure!(name != failing);
                    Ok(())
                })
            };
            let undo = |name| Recovery::Undo(step(name, Recovery::Keep).into());
            let plan = Plan::new("test")
                .then([step("check", Recovery::Check)])
                .then([step("add", undo("remove"))])
                .then([step("start", undo("stop"))])
                .then([step("commit", Recovery::NoReturn)])
                .then([step("finish", Recovery::Keep)]);
            let journal = Journal::new("test", Intent::Other("test".into()));
            let recorder = Recorder { journal, config: None, is_new_operation: true, is_on_disk: false };
            assert_eq!(run(&plan, &work, Some(recorder)).await.is_ok(), failing.is_empty());
            assert_eq!(performed.take().join(" "), expected);
            assert_eq!(Journal::load(&agent.host).unwrap().map(|journal| journal.outcome), outcome);
            assert_eq!(agent.has_changed(), failing != "check");
        }
    }
}
