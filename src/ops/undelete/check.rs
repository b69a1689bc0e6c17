//! Ends the work with the check of its promise.

use std::time::Duration;

use super::{Action, Item, delivery::Tool, write::Writer};
use crate::health::{self, Absence, Written};

/// Controllers watch, so they act within milliseconds. This leaves room for a chain of several.
const TURN: Duration = Duration::from_secs(3);
/// For one object that nothing is known to manage.
const SHORT_TURN: Duration = Duration::from_millis(500);

/// How long the controllers get before the objects are read again.
pub fn turn(items: &[Item]) -> Duration {
    let is_managed = |item: &Item| {
        let is_delivered = item.outline.delivery.as_ref().is_some_and(|it| it.tool != Tool::PerhapsApplication);
        is_delivered || !item.outline.owners.is_empty()
    };
    match items {
        [only] if !is_managed(only) => SHORT_TURN,
        _ => TURN,
    }
}

pub async fn read_again(writer: &Writer, turn: Duration) {
    let written = |item: &Item| Written {
        path: item.id.path(&item.outline.api_version),
        uid: item.live_uid.clone().unwrap_or_default(),
    };
    let objects = Vec::from_iter(writer.items.borrow().iter().filter(|item| item.action.writes()).map(written));
    let absences = health::absences(&writer.live.api, &objects, turn).await;
    for (item, absence) in writer.items.borrow_mut().iter_mut().filter(|item| item.action.writes()).zip(absences) {
        match absence {
            Some(unchecked @ Absence::Unchecked(_)) => item.set(Action::Blocked, unchecked.to_string()),
            Some(absence) => {
                item.set(Action::Gone, format!("{absence}; `agent history {}` says who", item.id.arguments()))
            }
            None => {}
        }
    }
}
