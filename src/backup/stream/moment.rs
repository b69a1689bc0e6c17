//! A point in a cluster's history, and the ways to ask for one.

use std::fmt;

use jiff::Timestamp;
use serde::Serialize;

use super::segment::Name;
use crate::backup::Entry;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Goal {
    Latest,
    Time(Timestamp),
    Revision(i64),
}

/// Revisions put moments in order. The time is only a label, from a clock that may have jumped.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Moment {
    pub revision: i64,
    pub time: Timestamp,
}

impl Moment {
    pub fn of(backup: &Entry) -> Self {
        Self { revision: backup.revision.unwrap_or(0), time: backup.time }
    }

    pub fn labelled(revision: i64, milliseconds: i64) -> Self {
        Self { revision, time: Timestamp::from_millisecond(milliseconds).unwrap_or_default() }
    }

    pub fn at_start(segment: &Name) -> Self {
        Self::labelled(segment.first, segment.from)
    }

    pub fn at_end(segment: &Name) -> Self {
        Self::labelled(segment.last, segment.to)
    }
}

impl fmt::Display for Moment {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:.3} (revision {})", self.time, self.revision)
    }
}
