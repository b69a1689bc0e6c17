//! Events on stderr: spinners and a progress bar on a terminal, plain lines otherwise, or JSON lines.

use std::{
    collections::HashMap,
    io::{IsTerminal, Write},
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle};

use crate::{
    base::{
        events::{self, Event, State},
        time_left,
    },
    remote::relay::Question,
};

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Output {
    #[default]
    Text,
    Json,
}

/// Between two lines of progress in a log.
const LOG_INTERVAL: Duration = Duration::from_secs(10);
/// The key of the progress bar in `running`. Steps have their descriptions.
const BAR: &str = "";

#[derive(Clone)]
pub struct Progress {
    output: Output,
    terminal: Option<MultiProgress>,
    running: Arc<Mutex<HashMap<String, ProgressBar>>>,
    progress_logged: Arc<Mutex<Option<Instant>>>,
}

/// A closed stderr must not stop an operation half-way.
pub fn say(line: &str) {
    let _ = writeln!(std::io::stderr(), "{line}");
}

impl Progress {
    pub fn start(output: Output) -> Self {
        let live = output == Output::Text && std::io::stderr().is_terminal();
        let terminal = live.then(MultiProgress::new).filter(|bars| !bars.is_hidden());
        let progress = Self { output, terminal, running: Arc::default(), progress_logged: Arc::default() };
        let sink = progress.clone();
        events::subscribe(move |event| sink.show(event));
        progress
    }

    fn show(&self, event: Event) {
        if self.output == Output::Json {
            return say(&serde_json::to_string(&event).unwrap_or_default());
        }
        match &self.terminal {
            Some(bars) => self.draw(bars, &event),
            None => self.log(&event),
        }
    }

    fn log(&self, event: &Event) {
        if let Event::Progress { .. } = event {
            let mut logged = self.progress_logged.lock().unwrap_or_else(PoisonError::into_inner);
            if logged.is_some_and(|time| time.elapsed() < LOG_INTERVAL) {
                return;
            }
            *logged = Some(Instant::now());
        }
        say(&plain(event));
    }

    fn draw(&self, bars: &MultiProgress, event: &Event) {
        let mut running = self.running.lock().unwrap_or_else(PoisonError::into_inner);
        running.remove(BAR).inspect(|bar| bars.remove(bar));
        match event {
            Event::Progress { message, done, total, seconds_left } => {
                // A new one each time, since a bar that is changed field by field is drawn half-changed.
                let bar = bars.add(progress_bar(message, *done, *total, *seconds_left));
                bar.force_draw();
                running.insert(BAR.into(), bar);
            }
            Event::Step { state: State::Started, description, .. } => {
                let style = ProgressStyle::with_template("{spinner:.cyan} {prefix} {elapsed:.dim} {wide_msg:.dim}");
                let bar =
                    ProgressBar::new_spinner().with_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()));
                let bar = bars.add(bar.with_prefix(description.clone()));
                bar.enable_steady_tick(Duration::from_millis(100));
                running.insert(description.clone(), bar);
            }
            Event::Step { state, description, seconds, .. } => {
                running.remove(description).inspect(|bar| bars.remove(bar));
                let mark = if *state == State::Done { '✓' } else { '✗' };
                bars.suspend(|| say(&format!("{mark} {:>5.1} s  {description}", seconds.unwrap_or_default())));
            }
            Event::Waiting { what, seen } if !running.is_empty() => {
                running.values().for_each(|bar| bar.set_message(format!("{what}: {seen}")));
            }
            other => bars.suspend(|| say(&format!("  {}", plain(other)))),
        }
    }

    /// A line that is no event.
    pub fn say(&self, line: &str) {
        match &self.terminal {
            Some(bars) => bars.suspend(|| say(line)),
            None => say(line),
        }
    }

    /// Steps that a failure or a signal cut short would otherwise spin on.
    pub fn finish(&self) {
        self.running.lock().unwrap_or_else(PoisonError::into_inner).drain().for_each(|(_, bar)| bar.finish_and_clear());
    }

    pub fn ask(question: &str) -> bool {
        let _ = write!(std::io::stderr(), "{question} Continue? [y/N] ");
        reads_yes()
    }

    /// For a command that is typed on another machine.
    pub fn ask_through_relay(question: &str) -> bool {
        say(&serde_json::to_string(&Question { question: question.into() }).unwrap_or_default());
        reads_yes()
    }
}

/// It has two lines, so that a narrow terminal does not cut off the time left.
fn progress_bar(message: &str, done: u64, total: u64, seconds_left: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("  {wide_msg}\n  {bar:20.cyan/dim} {prefix}");
    let left = time_left(seconds_left);
    ProgressBar::with_draw_target(Some(total), ProgressDrawTarget::hidden())
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
        .with_position(done)
        .with_message(message.trim_end_matches(&format!(", {left}")).to_owned())
        .with_prefix(left)
}

fn reads_yes() -> bool {
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer).is_ok() && ["y", "yes"].contains(&answer.trim().to_lowercase().as_str())
}

fn plain(event: &Event) -> String {
    match event {
        Event::Step { state: State::Started, description, .. } => format!("start: {description}"),
        Event::Step { state, description, seconds, .. } => {
            format!(
                "{}: {description} ({:.1} s)",
                if *state == State::Done { "done" } else { "failed" },
                seconds.unwrap_or_default()
            )
        }
        Event::Waiting { what, seen } => format!("waiting for {what}: {seen}"),
        Event::Note { message } | Event::Progress { message, .. } => message.clone(),
        Event::Warning { message } => format!("warning: {message}"),
    }
}

#[cfg(test)]
mod tests {
    use indicatif::InMemoryTerm;

    use super::*;

    #[test]
    fn the_bar_shows_its_latest_state_with_the_time_left_at_any_width() {
        let what = "cp1: downloading the backup: 95.06 MiB of 154.22 MiB";
        for columns in [44, 60, 80, 120] {
            let screen = InMemoryTerm::new(10, columns);
            let bars = MultiProgress::with_draw_target(ProgressDrawTarget::term_like(Box::new(screen.clone())));
            let progress = Progress {
                output: Output::Text,
                terminal: Some(bars),
                running: Arc::default(),
                progress_logged: Arc::default(),
            };
            for (done, seconds_left, bar) in
                [(25, 600, "█████░░░░░░░░░░░░░░░ about 10 min left"), (50, 8, "██████████░░░░░░░░░░ about 8 s left")]
            {
                let message = format!("{what}, {}", time_left(seconds_left));
                progress.show(Event::Progress { message, done, total: 100, seconds_left });
                let label = &what[..what.len().min(usize::from(columns) - 2)];
                assert_eq!(screen.contents(), format!("  {}\n  {bar}", label.trim_end()), "{columns} columns");
            }
            progress.finish();
            assert_eq!(screen.contents(), "");
        }
    }
}
