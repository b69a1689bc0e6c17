//! The journal's format 1 had no intent: it follows from the names that the steps had then.

use jiff::Timestamp;
use serde::Deserialize;

use super::{Entry, FORMAT, Journal, Outcome, PATH};
use crate::{
    base::{
        events::State,
        versioned::{self, Unreadable},
    },
    node::{Intent, Milestone, Replay, Restoring},
};

#[derive(Deserialize)]
struct Version1 {
    operation: String,
    /// Of a restore: `ID`, `ID@latest` or `ID@REVISION`, and `+keys` after any of them.
    subject: Option<String>,
    config: Option<String>,
    started: Timestamp,
    outcome: Outcome,
    steps: Vec<Entry>,
}

/// They could end in any order.
const LAST_OF_BOOTSTRAP: [&str; 5] = ["mark-node", "publish", "core-addons", "record-host", "finish-rollout"];

pub fn migrate(json: &[u8]) -> Result<Journal, Unreadable> {
    let Version1 { operation, subject, config, started, outcome, steps } = versioned::read(PATH, json, 1)?;
    let damaged = || Unreadable::Damaged { name: PATH.into(), cause: "it does not say what is restored".into() };
    let mut intent = match operation.as_str() {
        "bootstrap" => Intent::Bootstrap { has_run: false },
        "join" => Intent::Join,
        "restore" => Intent::restore(subject.as_deref().and_then(restoring).ok_or_else(damaged)?),
        "recover" => Intent::recover(),
        "upgrade" => Intent::Upgrade { is_swapping: false },
        "leave" => Intent::Leave,
        "reset" => Intent::Reset,
        "renew" => Intent::Renew,
        other => Intent::Other(other.into()),
    };
    steps.iter().filter_map(milestone).for_each(|milestone| intent.reach(milestone));
    let is_done = |step| steps.iter().any(|entry| entry.step == step && entry.state == State::Done);
    let last_steps: &[&str] = if intent == Intent::Join { &["spread-dns"] } else { &LAST_OF_BOOTSTRAP };
    if last_steps.iter().copied().all(is_done) {
        intent.reach(Milestone::HostIsSetUp);
    }
    Ok(Journal { version: FORMAT, operation, intent, config, started, outcome, steps })
}

fn milestone(entry: &Entry) -> Option<Milestone> {
    let milestone = match entry.step.as_str() {
        "set-data-aside" => Milestone::SettingDataAside,
        "place-data" => Milestone::PlacingData,
        "swap" => Milestone::FilesInPlace,
        "await-pods" => Milestone::ControlPlaneRuns,
        "save-rollback" => Milestone::Swapping,
        "commit" => Milestone::SwapIsProven,
        _ => return None,
    };
    (milestone.counts_at() == entry.state).then_some(milestone)
}

fn restoring(subject: &str) -> Option<Restoring> {
    let without_keys = subject.strip_suffix("+keys");
    let rest = without_keys.unwrap_or(subject);
    let (backup, replay) = match rest.split_once('@') {
        None => (rest, Replay::Nothing),
        Some((backup, "latest")) => (backup, Replay::ToEnd),
        Some((backup, number)) => (backup, Replay::ToRevision(number.parse().ok()?)),
    };
    Some(Restoring {
        backup: backup.into(),
        replay,
        reached: None,
        keeps_keys: without_keys.is_some(),
        keep: Vec::new(),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::node::Stage;

    /// A step has only started, unless its name ends with a full stop.
    fn intent(operation: &str, subject: Option<&str>, steps: &str) -> Result<Intent, Unreadable> {
        let time = "2026-01-01T00:00:00Z";
        let steps = Vec::from_iter(steps.split_whitespace().flat_map(|word| {
            let states = if word.ends_with('.') { &["started", "done"][..] } else { &["started"] };
            states.iter().map(move |state| json!({"step": word.trim_end_matches('.'), "state": state, "time": time}))
        }));
        let journal = json!({"version": 1, "operation": operation, "subject": subject, "started": time,
            "outcome": "unfinished", "steps": steps});
        Ok(Journal::parse(journal.to_string().as_bytes())?.intent)
    }

    #[test]
    fn the_steps_say_how_far_each_operation_came() {
        let addons = |after: &str| Intent::Addons { after: after.into() };
        for (operation, steps, expected) in [
            ("bootstrap", "swap. await-pods", Intent::Bootstrap { has_run: false }),
            ("bootstrap", "await-pods. finish-rollout. publish", Intent::Bootstrap { has_run: true }),
            ("bootstrap", "finish-rollout. mark-node. publish. core-addons. record-host.", addons("bootstrap")),
            ("join", "set-data-aside. swap. spread-dns", Intent::Join),
            ("join", "spread-dns. addon", addons("join")),
            ("recover", "stop. replay-data", Intent::recover()),
            ("recover", "set-data-aside. place-data. swap", Intent::recover().at(Stage::Placing)),
            ("recover", "place-data. swap.", Intent::recover().at(Stage::Starting)),
            ("recover", "place-data. swap. set-data-aside", Intent::recover().at(Stage::SettingAside)),
            ("upgrade", "save-rollback. swap. commit", Intent::Upgrade { is_swapping: true }),
            ("upgrade", "save-rollback. commit.", Intent::Upgrade { is_swapping: false }),
            ("leave", "set-data-aside.", Intent::Leave),
            ("reset", "", Intent::Reset),
            ("renew", "swap.", Intent::Renew),
            ("rotate", "swap.", Intent::Other("rotate".into())),
        ] {
            assert_eq!(intent(operation, None, steps), Ok(expected), "{operation}: {steps}");
        }
    }

    #[test]
    fn the_subject_says_what_is_restored() {
        for (subject, replay, keeps_keys) in [
            ("ab12", Replay::Nothing, false),
            ("ab12+keys", Replay::Nothing, true),
            ("ab12@latest", Replay::ToEnd, false),
            ("ab12@4711+keys", Replay::ToRevision(4711), true),
        ] {
            let expected = Intent::restore(Restoring { replay, keeps_keys, ..Restoring::of("ab12") });
            assert_eq!(intent("restore", Some(subject), ""), Ok(expected));
        }
        for subject in [None, Some("ab12@soon")] {
            assert!(matches!(intent("restore", subject, ""), Err(Unreadable::Damaged { .. })));
        }
    }
}
