//! What a restore will undo, as its report has it.

use std::fmt;

use serde::Serialize;

use super::Id;
use crate::backup::stream::Moment;

/// The most lines of one list in the text. Volumes are all listed.
const LINES: usize = 40;

#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Undo {
    /// The last moment that the repository has. `None` if nothing after the restored one could be read.
    pub compared_with: Option<Moment>,
    pub volumes: Vec<Finding>,
    pub jobs: Vec<Finding>,
    pub pods: Vec<Finding>,
    pub access: Vec<Finding>,
    pub secrets: Vec<Finding>,
    /// Of all objects that go back, by kind.
    pub counts: Vec<Count>,
    /// What `--keep` carries forward.
    pub kept: Vec<Finding>,
    pub unchecked: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    #[serde(flatten)]
    pub id: Id,
    pub effect: Effect,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Effect {
    /// The volume's data stays, and no object points to it.
    Orphaned,
    /// The object points to data that may be gone, or is another claim's.
    Dangling,
    /// The restore sets the volume's reclaim policy to Retain.
    Retained,
    /// The restore reserves the volume for the claim that has used it.
    Reserved,
    RunsAgain,
    /// The record of finished work is lost.
    Forgotten,
    Ends,
    Returns,
    Kept,
    StaysDeleted,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Count {
    pub resource: String,
    /// Created later.
    pub removed: usize,
    /// Deleted later.
    pub returned: usize,
    /// Changed or replaced later.
    pub reverted: usize,
}

impl Undo {
    fn harms(&self) -> [(&'static str, &[Finding], usize); 5] {
        [
            ("Volumes", &self.volumes, usize::MAX),
            ("Work that may run again", &self.jobs, LINES),
            ("Pods that will end", &self.pods, LINES),
            ("Revoked access that will return", &self.access, LINES),
            ("Old Secrets that will return", &self.secrets, LINES),
        ]
    }

    pub fn has_harms(&self) -> bool {
        self.harms().iter().any(|(_, findings, _)| !findings.is_empty())
    }

    pub fn retained(&self) -> impl Iterator<Item = &Finding> {
        self.volumes.iter().filter(|it| it.effect == Effect::Retained)
    }
}

fn list(f: &mut fmt::Formatter, (title, findings, most): (&str, &[Finding], usize)) -> fmt::Result {
    if !findings.is_empty() {
        write!(f, "\n{title} ({}):", findings.len())?;
    }
    for Finding { id, detail, .. } in findings.iter().take(most) {
        write!(f, "\n  {}: {detail}", id.arguments())?;
    }
    match findings.len().saturating_sub(most) {
        0 => Ok(()),
        more => write!(f, "\n  and {more} more; --dry-run --output json lists all"),
    }
}

impl fmt::Display for Undo {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.compared_with {
            Some(last) => write!(
                f,
                "This restore undoes {} up to {last}, where the repository ends. Any later change is lost too.",
                if self.counts.is_empty() { "no change to an object" } else { "these changes" }
            )?,
            None => write!(f, "What this restore undoes is not known.")?,
        }
        self.harms().into_iter().try_for_each(|harms| list(f, harms))?;
        if !self.counts.is_empty() {
            write!(f, "\nAll objects that go back:")?;
        }
        for Count { resource, removed, returned, reverted } in &self.counts {
            let parts = [(removed, "removed"), (returned, "brought back"), (reverted, "reverted")];
            let parts = parts.iter().filter(|(count, _)| **count > 0).map(|(count, word)| format!("{count} {word}"));
            write!(f, "\n  {resource}: {}", Vec::from_iter(parts).join(", "))?;
        }
        list(f, ("Carried forward by --keep", &self.kept, LINES))?;
        self.unchecked.iter().try_for_each(|what| write!(f, "\nNot checked: {what}."))
    }
}
