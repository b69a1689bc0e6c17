//! Running a mirror: its tasks side by side, so that a large backup does not hold the segments up.

use std::{convert::Infallible, time::Duration};

use anyhow::Result;
use tokio::time::{Instant, sleep, sleep_until};

use super::{
    backups::Surveyed,
    ledger::{Alarm, Task},
    link::{Link, Mirror, TakenOver},
    segments::Positions,
};
use crate::{
    backup::Repository,
    base::{clock, events, first_line},
};

/// With the 0.4 s that a segment waits at the source, a restore from the mirror loses under 5 s.
const ROUND: Duration = Duration::from_secs(2);
const SAVE_EVERY: Duration = Duration::from_secs(60);
const TIDY_EVERY: Duration = Duration::from_secs(600);
const DRILL_EVERY: Duration = Duration::from_hours(24);
const DRILL_AGAIN: Duration = Duration::from_hours(1);

impl Task {
    fn failure(self) -> &'static str {
        match self {
            Self::Segments => "segments are not being copied",
            Self::Backups => "backups are not being copied",
            Self::Upkeep => "expired files are not being removed",
            Self::Drill => "the drill has failed, so nothing expires",
        }
    }
}

impl Mirror {
    /// Notes how a task has ended. It fails only if the mirror must stop.
    async fn conclude(&self, task: Task, result: Result<()>) -> Result<()> {
        let trouble = match result {
            Ok(()) => None,
            Err(error) if error.is::<TakenOver>() => return Err(error),
            Err(error) => match error.downcast::<Alarm>() {
                Ok(alarm) => return Err(self.raise(alarm).await.into()),
                Err(error) => Some(format!("{}: {}", task.failure(), first_line(&error))),
            },
        };
        let troubles = &mut self.ledger.borrow_mut().troubles;
        match trouble {
            Some(new) if troubles.insert(task, new.clone()).is_none() => events::warn(new),
            Some(_) => {}
            None => drop(troubles.remove(&task)),
        }
        Ok(())
    }

    async fn raise(&self, alarm: Alarm) -> Alarm {
        let alarm = self.ledger.borrow_mut().alarm.get_or_insert(alarm).clone();
        if let Err(error) = self.save_anew().await {
            events::warn(format!("cannot record the alarm in the mirror: {error:#}"));
        }
        alarm
    }

    async fn save_anew(&self) -> Result<()> {
        self.save(&self.open_target().await?).await
    }

    fn require_no_alarm(&self) -> Result<(), Alarm> {
        self.ledger.borrow().alarm.clone().map_or(Ok(()), Err)
    }

    /// After a failure it connects again, and forgets what it knew of both ends.
    async fn pull<State: Default>(
        &self,
        source: &Repository,
        task: Task,
        round: impl AsyncFn(&Link, &mut State) -> Result<()>,
    ) -> Result<Infallible> {
        loop {
            let rounds = async {
                let (link, mut state) = (self.link(source).await?, State::default());
                loop {
                    let next = Instant::now() + ROUND;
                    self.require_no_alarm()?;
                    round(&link, &mut state).await?;
                    self.conclude(task, Ok(())).await?;
                    sleep_until(next).await;
                }
            };
            self.conclude(task, Box::pin(rounds).await).await?;
            sleep(ROUND).await;
        }
    }

    async fn keep_saving(&self) -> Result<Infallible> {
        loop {
            sleep(SAVE_EVERY).await;
            // The other tasks report a mirror that cannot be written.
            if let Err(error) = self.save_anew().await {
                anyhow::ensure!(!error.is::<TakenOver>(), error);
            }
        }
    }

    async fn keep_tidy(&self, keep: Duration) -> Result<Infallible> {
        loop {
            sleep(TIDY_EVERY).await;
            self.conclude(Task::Upkeep, self.tidy(keep, clock::now()).await).await?;
        }
    }

    /// Returns whether it has passed.
    async fn drill_once(&self, drill: &impl AsyncFn() -> Result<()>) -> Result<bool> {
        let result = drill().await;
        let has_passed = result.is_ok();
        if has_passed {
            self.ledger.borrow_mut().last_drill = Some(clock::now());
        }
        self.conclude(Task::Drill, result).await.map(|()| has_passed)
    }

    async fn keep_drilling(&self, drill: Option<&impl AsyncFn() -> Result<()>>) -> Result<Infallible> {
        let Some(drill) = drill else {
            self.ledger.borrow_mut().troubles.remove(&Task::Drill);
            return std::future::pending().await;
        };
        // The first copy must be whole.
        while self.ledger.borrow().last_backup.is_none() {
            sleep(ROUND).await;
        }
        loop {
            sleep(SAVE_EVERY).await;
            sleep(if self.drill_once(drill).await? { DRILL_EVERY } else { DRILL_AGAIN }).await;
        }
    }

    /// Ends only with an alarm, or when another run takes over.
    pub async fn serve(
        &self,
        source: &Repository,
        keep: Duration,
        drill: Option<&impl AsyncFn() -> Result<()>>,
    ) -> Result<Infallible> {
        self.require_no_alarm()?;
        let segments = async |link: &Link, positions: &mut Positions| self.pull_segments(link, positions).await;
        let backups = async |link: &Link, surveyed: &mut Surveyed| self.pull_backups(link, surveyed).await;
        tokio::select! {
            ended = Box::pin(self.pull(source, Task::Segments, segments)) => ended,
            ended = Box::pin(self.pull(source, Task::Backups, backups)) => ended,
            ended = Box::pin(self.keep_saving()) => ended,
            ended = Box::pin(self.keep_tidy(keep)) => ended,
            ended = Box::pin(self.keep_drilling(drill)) => ended,
        }
    }

    /// Each task once. Backups come first, so that the segments reach them.
    pub async fn run_once(
        &self,
        source: &Repository,
        keep: Duration,
        drill: Option<&impl AsyncFn() -> Result<()>>,
    ) -> Result<()> {
        self.require_no_alarm()?;
        let backups = async { self.pull_backups(&self.link(source).await?, &mut Surveyed::default()).await };
        self.conclude(Task::Backups, Box::pin(backups).await).await?;
        let segments = async { self.pull_segments(&self.link(source).await?, &mut Positions::default()).await };
        self.conclude(Task::Segments, Box::pin(segments).await).await?;
        match drill {
            Some(drill) => _ = self.drill_once(drill).await?,
            None => self.conclude(Task::Drill, Ok(())).await?,
        }
        self.conclude(Task::Upkeep, Box::pin(self.tidy(keep, clock::now())).await).await?;
        self.save_anew().await
    }
}
