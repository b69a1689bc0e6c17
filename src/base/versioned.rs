//! Stored JSON with a `version`.

use anyhow::Result;
use serde::{Deserialize, de::DeserializeOwned};

use super::Refusal;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Unreadable {
    #[error("{name} has format {found}, and this agent knows {known}; use a newer agent")]
    Newer { name: String, found: u32, known: u32 },
    #[error("{name} is damaged ({cause})")]
    Damaged { name: String, cause: String },
}

impl Unreadable {
    /// `remedy` is for a damaged file. One from a newer agent must stay as it is.
    pub fn with_remedy(self, remedy: &str) -> Refusal {
        Refusal::new(match self {
            Self::Newer { .. } => self.to_string(),
            Self::Damaged { .. } => format!("{self}; {remedy}"),
        })
    }
}

/// Refuses a newer format before it looks at anything else.
pub fn read<T: DeserializeOwned>(name: &str, json: &[u8], known: u32) -> Result<T, Unreadable> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    let damaged = |error: serde_json::Error| Unreadable::Damaged { name: name.into(), cause: error.to_string() };
    let Versioned { version } = serde_json::from_slice(json).map_err(damaged)?;
    if version > known {
        return Err(Unreadable::Newer { name: name.into(), found: version, known });
    }
    serde_json::from_slice(json).map_err(damaged)
}
