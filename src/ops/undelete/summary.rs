//! What is said at the end.

use super::{Action, Item};
use crate::{
    archive::{Id, Leftover, Life},
    backup::stream::Moment,
    base::clock,
};

const MOST_NAMES: usize = 8;

pub fn names<'a>(ids: impl IntoIterator<Item = &'a Id>) -> String {
    let mut names = Vec::from_iter(ids.into_iter().map(Id::to_string));
    let more = names.split_off(names.len().min(MOST_NAMES)).len();
    names.join(", ") + &if more > 0 { format!(" and {more} more") } else { String::new() }
}

/// What the user may have meant instead, each with the command that brings it back.
pub fn other_moments(target: &Id, left_out: &[Leftover], earlier_lives: &[Life]) -> Vec<String> {
    let command = |revision: i64| format!("`agent undelete {} --at {revision}`", target.arguments());
    let before = left_out.iter().map(|it| it.deleted.revision - 1).min().map(|revision| {
        format!(
            "Deleted separately before {target}, and not brought back: {}. To get those too, run {}.",
            names(left_out.iter().map(|it| &it.id)),
            command(revision)
        )
    });
    let life = |life: &Life| {
        let (age, command) = (clock::age(life.time), command(life.revision));
        format!("There was an earlier {target} until about {age} ago. For that one, run {command}.")
    };
    before.into_iter().chain(earlier_lives.iter().map(life)).collect()
}

/// Objects that are skipped or exist are no shortfall, so they are not counted against those that came back.
pub fn text(items: &[Item], is_dry_run: bool, moment: Moment) -> String {
    let count = |wanted: fn(&Item) -> bool| items.iter().filter(|item| wanted(item)).count();
    let (written, age) = (count(|item| item.action.writes()), clock::age(moment.time));
    let mut text = match (written, is_dry_run) {
        (0, _) if count(|item| item.action == Action::Gone) > 0 => "No object is back.".into(),
        (0, _) => "Nothing was changed.".into(),
        (1, true) => format!("Dry run: 1 object would come back as it was {age} ago."),
        (_, true) => format!("Dry run: {written} objects would come back as they were {age} ago."),
        (1, false) => format!("1 object is back as it was {age} ago."),
        (_, false) => format!("{written} objects are back as they were {age} ago."),
    };
    for (count, what) in [
        (count(|item| item.action == Action::Same), "There already"),
        (count(|item| item.action == Action::Skip), "Not needed, since controllers make them or their work is done"),
        (count(|item| item.action == Action::Differs), "Different now, and replaced only with --overwrite"),
        (count(|item| item.has_lost_data), "Claims and snapshots whose data is gone"),
        (
            count(|item| item.action == Action::Gone),
            "Deleted again at once; stop what deletes them, and run this again",
        ),
        (
            count(|item| item.action == Action::Blocked && !item.has_lost_data),
            "Not brought back; remove the cause, and run this again",
        ),
    ] {
        text.extend((count > 0).then(|| format!(" {what}: {count}.")));
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn success_reads_as_success_and_each_shortfall_is_counted() {
        use Action::*;
        let summary = |actions: &[Action]| {
            let item = |action: &Action| Item { action: *action, ..Item::new(Id::new("pods", "a", "b"), &().into()) };
            text(&Vec::from_iter(actions.iter().map(item)), false, Moment { revision: 1, time: clock::now() })
        };
        let good = summary(&[Create, Rebind, Skip, Skip, Same]);
        assert!(good.starts_with("2 objects are back") && !good.contains(" of ") && !good.contains("again"), "{good}");
        let bad = summary(&[Create, Gone, Blocked]);
        assert!(bad.starts_with("1 object is back") && bad.matches("run this again: 1.").count() == 2, "{bad}");
        assert!(summary(&[Gone]).starts_with("No object is back."));
    }
}
