//! What is wrong with a config, and where.

use std::fmt;

use serde::de;

#[derive(Debug, thiserror::Error)]
#[error("{file}{fault}")]
pub struct ConfigError {
    file: String,
    fault: Fault,
}

/// A mistake, before it is known which file it is in.
#[derive(Debug, thiserror::Error)]
pub(super) struct Fault {
    /// Keys and `[index]`es, from the top.
    pub path: Vec<String>,
    pub line: Option<usize>,
    message: String,
}

impl Fault {
    pub fn at(path: &[&str], message: impl Into<String>) -> Self {
        Self { path: path.iter().map(|&key| key.into()).collect(), line: None, message: message.into() }
    }

    pub fn on_line(line: usize, message: impl Into<String>) -> Self {
        Self { line: Some(line), ..Self::at(&[], message) }
    }

    pub fn under(mut self, path: &[&str]) -> Self {
        self.path.splice(..0, path.iter().map(|&key| key.into()));
        self
    }

    pub fn in_file(self, file: &str) -> ConfigError {
        ConfigError { file: file.into(), fault: self }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if let Some(line) = self.line {
            write!(f, ":{line}")?;
        }
        if !self.path.is_empty() {
            write!(f, ": {}", self.path.join(".").replace(".[", "["))?;
        }
        write!(f, ": {}", self.message)
    }
}

/// Returns a `Fault` at a path unless the condition holds.
macro_rules! require {
    ($condition:expr, $path:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::config::error::Fault::at(&$path, format!($($message)+)));
        }
    };
}
pub(super) use require;

/// The nearest of the choices, or all of them when none is near.
pub(super) fn suggest(found: &str, choices: &[&str]) -> String {
    match nearest(found, choices) {
        Some(nearest) => format!("did you mean `{nearest}`?"),
        None if choices.is_empty() => "there are none".into(),
        None => format!("expected one of {}", choices.join(", ")),
    }
}

/// The choice that was probably meant.
pub fn nearest<'a>(found: &str, choices: &[&'a str]) -> Option<&'a str> {
    let found = found.to_lowercase();
    let scored = choices.iter().map(|choice| (strsim::jaro_winkler(&found, &choice.to_lowercase()), *choice));
    scored.max_by(|a, b| a.0.total_cmp(&b.0)).filter(|(score, _)| *score > 0.8).map(|(_, choice)| choice)
}

impl de::Error for Fault {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self::at(&[], message.to_string())
    }

    fn unknown_field(key: &str, keys: &'static [&'static str]) -> Self {
        Self::custom(format!("unknown key; {}", suggest(key, keys)))
    }

    fn unknown_variant(value: &str, values: &'static [&'static str]) -> Self {
        Self::custom(format!("expected one of {}, found `{value}`", values.join(", ")))
    }

    fn missing_field(key: &'static str) -> Self {
        Self::custom(format!("`{key}` is required"))
    }
}
