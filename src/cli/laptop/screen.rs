//! Shows what a host prints, as if the command ran here.

use std::{
    cell::RefCell,
    io::{self, Write},
};

use anyhow::{Context, Result};
use serde_json::Value;

use super::remedies::{Remedies, in_json};
use crate::{
    base::events::{self, Event},
    cli::progress::{Output, Progress},
    ops::forward::{Files, Line},
};

#[derive(Default)]
pub struct HeldBack {
    /// It must not speak of a file before that is written here.
    result: Vec<String>,
    failure: Option<io::Error>,
}

pub struct Screen<'a> {
    pub progress: &'a Progress,
    pub output: Output,
    pub remedies: Remedies,
    pub host: String,
    pub files: &'a Files,
    /// Then stdout is passed on as it is.
    pub prints_data: bool,
    pub held_back: RefCell<HeldBack>,
}

impl Screen<'_> {
    fn with_own_paths(&self, text: &str) -> String {
        self.files.names().iter().fold(text.to_owned(), |text, (on_host, here)| text.replace(on_host, here))
    }

    pub fn reword(&self, text: &str) -> String {
        self.remedies.reword(&self.with_own_paths(text), Some(&self.host))
    }

    pub fn print(&self, line: Line) {
        match line {
            Line::Stderr(line) => self.print_progress(&line),
            Line::Stdout(line) => {
                let change = |text: &str| if self.prints_data { self.with_own_paths(text) } else { self.reword(text) };
                let line = if self.output == Output::Json { in_json(&line, change) } else { change(&line) };
                match self.files.expects_any() {
                    true => self.held_back.borrow_mut().result.push(line),
                    false => self.print_result(&line),
                }
            }
        }
    }

    fn print_progress(&self, line: &str) {
        if !line.starts_with('{') {
            return self.progress.say(&self.reword(line));
        }
        let line = in_json(line, |text| self.reword(text));
        match serde_json::from_str(&line).ok().as_ref().and_then(event).filter(|_| self.output == Output::Text) {
            Some(event) => events::emit(event),
            None => self.progress.say(&line),
        }
    }

    fn print_result(&self, line: &str) {
        self.progress.finish();
        let failure = writeln!(io::stdout(), "{line}").err().filter(|it| it.kind() != io::ErrorKind::BrokenPipe);
        let earlier = &mut self.held_back.borrow_mut().failure;
        *earlier = earlier.take().or(failure);
    }

    pub fn finish(self) -> Result<()> {
        let result = std::mem::take(&mut self.held_back.borrow_mut().result);
        result.iter().for_each(|line| self.print_result(line));
        self.held_back.into_inner().failure.map_or(Ok(()), Err).context("cannot write the result")
    }
}

fn event(json: &Value) -> Option<Event> {
    let text = |key: &str| json[key].as_str().map(String::from);
    Some(match json["event"].as_str()? {
        "step" => Event::Step {
            step: text("step")?.leak(),
            state: serde_json::from_value(json["state"].clone()).ok()?,
            description: text("description")?,
            seconds: json["seconds"].as_f64(),
        },
        "waiting" => Event::Waiting { what: text("what")?, seen: text("seen")? },
        "progress" => Event::Progress {
            message: text("message")?,
            done: json["done"].as_u64()?,
            total: json["total"].as_u64()?,
            seconds_left: json["secondsLeft"].as_u64()?,
        },
        "warning" => Event::Warning { message: text("message")? },
        _ => Event::Note { message: text("message")? },
    })
}
