//! The errors that have an exit code of their own.

/// Why the agent does not go on: the evidence and a remedy.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    message: String,
    /// Other hosts that are starting at the same time may remove the cause, so `up` tries again.
    pub is_temporary: bool,
}

impl Refusal {
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), is_temporary: false }
    }

    pub fn temporary(message: impl Into<String>) -> Self {
        Self { message: message.into(), is_temporary: true }
    }
}

/// Like `bail!`, for a [`Refusal`].
macro_rules! refuse {
    ($format:literal $($arguments:tt)*) => {
        return Err($crate::base::Refusal::new(format!($format $($arguments)*)).into())
    };
    ($refusal:expr) => {
        return Err($refusal.into())
    };
}

/// Like `ensure!`, for a [`Refusal`].
macro_rules! refuse_unless {
    ($condition:expr, $($refusal:tt)+) => {
        if !$condition {
            $crate::base::refuse!($($refusal)+);
        }
    };
}
pub(crate) use {refuse, refuse_unless};

/// A mistake in the command line, or a config that is not there.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(pub String);

/// For a record or an Event. Later lines hold logs.
pub fn first_line(error: &anyhow::Error) -> String {
    format!("{error:#}").lines().next().unwrap_or_default().into()
}
