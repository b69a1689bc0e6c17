//! Which of a cluster's backups may go.

use std::collections::BTreeSet;

use jiff::SignedDuration;

use super::{Entry, FORMAT, Reason, catalog};
use crate::config::{GivenCounts, Keep};

/// Each host backs up before its own upgrade, and only the first of those is from before all of them.
const ONE_UPGRADE: SignedDuration = SignedDuration::from_hours(24);

/// The config's counts, with the defaults for those that it leaves out. `days` is `RESTIC_RETENTION`, the default of `daily`.
pub fn policy(configured: Option<GivenCounts>, days: &str) -> anyhow::Result<Keep> {
    let (mut counts, days) = (configured.unwrap_or_default(), days.trim());
    if counts.daily.is_none() && !days.is_empty() {
        let Ok(daily) = days.parse() else { anyhow::bail!("RESTIC_RETENTION is `{days}`; set it to a number of days") };
        counts.daily = Some(daily);
    }
    Ok(counts.or(Keep::DEFAULT))
}

/// The IDs to forget, among one cluster's backups with `superseded` set. With no count set, all are kept.
pub fn expired(entries: &[Entry], keep: Keep) -> Vec<String> {
    let ranked = catalog::ranked(entries.iter().filter(|entry| !entry.legacy && entry.format <= FORMAT));
    let known = || ranked.iter().copied();
    let Some(newest) = known().find(|entry| !entry.superseded).filter(|_| keep != Keep::default()) else {
        return Vec::new();
    };
    let own: Vec<_> = known().filter(|entry| entry.uid() == newest.uid()).collect();
    let (superseded, current): (Vec<&Entry>, Vec<&Entry>) = own.iter().partition(|entry| entry.superseded);

    // Superseded backups are thinned apart from the others and not dropped: they may hold the only copy of some
    // writes.
    let kept = [&current, &superseded].into_iter().flat_map(|line| in_buckets(line, keep).chain(landmarks(line)));
    let kept: BTreeSet<_> = kept.map(|entry| &entry.id).collect();
    own.iter()
        .filter(|entry| entry.pins.is_empty() && !kept.contains(&entry.id))
        .map(|entry| entry.id.clone())
        .collect()
}

/// As restic does it: the newest backup in each of the last so many hours, days, weeks and months that have one. But
/// `line` is in the order of revisions, so a clock that jumps makes no backup look old.
fn in_buckets<'a>(line: &[&'a Entry], keep: Keep) -> impl Iterator<Item = &'a Entry> {
    let mut kept: Vec<_> = line.iter().copied().take(keep.last as usize).collect();
    for (count, period) in [(keep.hourly, "%F %H"), (keep.daily, "%F"), (keep.weekly, "%G %V"), (keep.monthly, "%Y %m")]
    {
        let mut seen = BTreeSet::new();
        let newest_of_each = line.iter().filter(|entry| seen.insert(entry.time.strftime(period).to_string()));
        kept.extend(newest_of_each.take(count as usize));
    }
    kept.into_iter()
}

/// The newest, the last from before the latest restore, and those before the last upgrade.
fn landmarks<'a>(line: &[&'a Entry]) -> Vec<&'a Entry> {
    let Some(&newest) = line.first() else { return Vec::new() };
    let before_restore = line.iter().copied().find(|entry| entry.timeline != newest.timeline);
    let before_upgrades = || line.iter().copied().filter(|entry| entry.reason == Some(Reason::BeforeUpgrade));
    let last_upgrade = before_upgrades().next().map(|entry| entry.time);
    let before_last_upgrade = before_upgrades()
        .filter(|entry| last_upgrade.is_some_and(|last| last.duration_since(entry.time) < ONE_UPGRADE));
    [newest].into_iter().chain(before_restore).chain(before_last_upgrade).collect()
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::backup::catalog::{
        Choice,
        tests::{after, entry, histories, legacy},
    };

    const HOUR: i64 = 60;
    const DAY: i64 = 24 * HOUR;
    const NONE: Keep = Keep { last: 0, hourly: 0, daily: 0, weekly: 0, monthly: 0 };

    fn survivors(entries: &[Entry], keep: Keep) -> Vec<Entry> {
        let mut entries = catalog::of_cluster(entries, "lab");
        let expired = expired(&entries, keep);
        entries.retain(|entry| !expired.contains(&entry.id));
        entries
    }

    fn kept(entries: &[Entry], keep: Keep) -> String {
        survivors(entries, keep).iter().rev().map(|entry| entry.id.as_str()).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn restic_retention_counts_days_unless_the_config_has_counts() {
        assert_eq!(policy(None, "").unwrap(), Keep { last: 3, hourly: 24, daily: 7, ..NONE });
        assert_eq!(policy(None, "14\n").unwrap(), Keep { last: 3, hourly: 24, daily: 14, ..NONE });
        for (given, days, expected) in [
            ("{}", "", Keep::DEFAULT),
            ("{monthly: 12}", "", Keep { monthly: 12, ..Keep::DEFAULT }),
            ("{monthly: 12}", "30", Keep { monthly: 12, daily: 30, ..Keep::DEFAULT }),
            ("{daily: 2, hourly: 0}", "30", Keep { last: 3, daily: 2, ..NONE }),
        ] {
            let config = format!("clusterName: a\nendpoint: a\nbackup: {{repository: r, keep: {given}}}");
            let backup = crate::config::Settings::for_tests(&config, "cp1").backup.unwrap();
            assert_eq!(policy(backup.keep, days).unwrap(), expected, "{given}");
        }
        assert!(policy(None, "2w").is_err());
    }

    #[test]
    fn buckets() {
        let times = [("a", -2 * DAY), ("b", -HOUR), ("c", 0), ("d", DAY), ("e", DAY + HOUR), ("f", DAY + HOUR + 5)];
        let entries = times.map(|(id, minute)| entry(id, minute, "e", 10 * DAY + minute));
        for (keep, expected) in [
            (NONE, "a b c d e f"),
            (Keep { last: 2, ..NONE }, "e f"),
            (Keep { hourly: 3, ..NONE }, "c d f"),
            (Keep { daily: 3, ..NONE }, "b c f"),
            (Keep { weekly: 5, ..NONE }, "b f"),
            (Keep { monthly: 5, ..NONE }, "a f"),
            (Keep { last: 2, monthly: 2, ..NONE }, "a e f"),
        ] {
            assert_eq!(kept(&entries, keep), expected, "{keep:?}");
        }
    }

    #[test]
    fn the_backups_from_before_the_last_upgrade_survive() {
        let before = |id, minute| Entry { reason: Some(Reason::BeforeUpgrade), ..entry(id, minute, "e", minute) };
        let entries = [
            before("former", 1),
            before("cp1", 9 * DAY),
            entry("between", 9 * DAY + 1, "e", 9 * DAY + 1),
            before("cp2", 9 * DAY + 2),
            entry("after", 9 * DAY + 3, "e", 9 * DAY + 3),
        ];
        assert_eq!(kept(&entries, Keep { hourly: 1, ..NONE }), "cp1 cp2 after");
    }

    #[test]
    fn a_host_from_before_a_restore_pushes_nothing_out() {
        let entries = [
            entry("a1", 1, "old", 1),
            entry("a2", 2, "old", 2),
            entry("b1", 3, "new", 100),
            after("old", 2, entry("b2", 4, "new", 101)),
            entry("a3", 5, "old", 3),
            entry("a4", 6, "old", 4),
        ];
        assert_eq!(kept(&entries, Keep { last: 1, ..NONE }), "a2 b2 a4");
    }

    #[test]
    fn a_clock_that_is_set_back_makes_no_backup_expire() {
        let times = [("a", 9 * DAY), ("b", 9 * DAY + 1), ("c", 0), ("d", 1), ("e", HOUR)];
        let entries = Vec::from_iter(times.iter().zip(1..).map(|((id, minute), n)| entry(id, *minute, "e", n)));
        assert_eq!(kept(&entries, Keep { last: 3, ..NONE }), "c d e");
        assert_eq!(kept(&entries, Keep { hourly: 2, ..NONE }), "d e");
    }

    #[test]
    fn what_is_not_surely_ours_stays() {
        let entries = [
            legacy("kubezero", 0),
            Entry { ca_pin: Some("another".into()), ..entry("namesake", 1, "x", 1) },
            Entry { format: FORMAT + 1, ..entry("newer", 2, "e", 2) },
            entry("old", 3, "e", 3),
            entry("new", 4, "e", 4),
        ];
        assert_eq!(kept(&entries, Keep { last: 1, ..NONE }), "kubezero namesake newer new");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn what_a_restore_would_take_and_what_is_not_ours_survives(
            entries in histories(),
            [last, hourly, daily, weekly, monthly] in prop::array::uniform5(0..3u32),
        ) {
            let left = survivors(&entries, Keep { last, hourly, daily, weekly, monthly });
            let best = |entries: &[Entry]| catalog::choose(entries, &Choice::Newest).unwrap().remove(0).id;
            let stays = |id: &String| left.iter().any(|entry| entry.id == *id);
            prop_assert!(stays(&best(&entries)));
            let last_upgrade = catalog::ranked(entries.iter()).into_iter().find(|it| it.reason == Some(Reason::BeforeUpgrade));
            let foreign = entries.iter().filter(|entry| entry.legacy || entry.format > FORMAT);
            prop_assert!(foreign.chain(last_upgrade).all(|entry| stays(&entry.id)));
        }
    }
}
