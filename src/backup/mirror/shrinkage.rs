//! Whether the source has lost more of restic's files than its own retention would remove.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};

use super::ledger::{Alarm, Ledger, Receipt, SNAPSHOTS};

/// Younger snapshots go in bulk: the last few backups, and the segments that restic writes and the streamer merges.
const SETTLED: SignedDuration = SignedDuration::from_hours(1);
/// With fewer, one backup more or less is half of them.
const ENOUGH_TO_COUNT: usize = 4;
/// A prune replaces its index files before it deletes data.
const ONE_PRUNE: SignedDuration = SignedDuration::from_hours(24);

impl Ledger {
    fn in_folder<'a>(&'a self, folder: &'a str) -> impl Iterator<Item = (&'a String, &'a Receipt)> {
        self.files.iter().filter(move |(path, _)| path.starts_with(folder))
    }

    /// How many files of that folder the source had at the last look, and how many of those it has still.
    fn survivors(&self, folder: &str, listed: &BTreeSet<&str>) -> (usize, usize) {
        let before = Vec::from_iter(self.in_folder(folder).filter(|(_, receipt)| receipt.gone.is_none()));
        (before.len(), before.iter().filter(|(path, _)| listed.contains(path.as_str())).count())
    }

    fn loss(&self, listed: &BTreeSet<&str>, now: Timestamp) -> Option<String> {
        let count = |folder: &str| listed.iter().filter(|path| path.starts_with(folder)).count();
        let is_emptied = |folder: &&str| count(folder) == 0 && self.survivors(folder, listed).0 > 0;
        if let Some(folder) = [SNAPSHOTS, "keys/", "index/", "data/"].into_iter().find(is_emptied) {
            return Some(format!("the source's folder {folder} has been emptied"));
        }
        if let (before @ 2.., 0) = self.survivors(SNAPSHOTS, listed) {
            return Some(format!("all {before} snapshots of the source have been replaced at once"));
        }
        let (most, snapshots) = (self.most_snapshots, count(SNAPSHOTS));
        if most >= ENOUGH_TO_COUNT && snapshots * 2 < most {
            return Some(format!("the source has shrunk from {most} snapshots to {snapshots}"));
        }
        let is_replaced = |(path, receipt): (&String, &Receipt)| {
            receipt.gone.map_or(!listed.contains(path.as_str()), |gone| now.duration_since(gone) < ONE_PRUNE)
        };
        let (before, left) = self.survivors("data/", listed);
        (left * 2 < before && !self.in_folder("index/").any(is_replaced))
            .then(|| format!("{} of the source's {before} data files are gone, and not by a prune", before - left))
    }

    /// Notes which files the source has now, unless it has shrunk.
    pub(super) fn note_files(&mut self, listed: &BTreeSet<&str>, now: Timestamp) -> Result<(), Alarm> {
        if let Some(problem) = self.loss(listed, now) {
            return Err(Alarm::new(now, problem));
        }
        for (path, receipt) in &mut self.files {
            receipt.gone = receipt.gone.or(Some(now)).filter(|_| !listed.contains(path.as_str()));
        }
        for path in listed {
            self.files.entry((*path).into()).or_insert(Receipt { seen: now, gone: None });
        }
        let is_settled = |it: &Receipt| it.gone.is_none() && now.duration_since(it.seen) > SETTLED;
        self.most_snapshots =
            self.most_snapshots.max(self.in_folder(SNAPSHOTS).filter(|(_, it)| is_settled(it)).count());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backup::catalog::tests::at;

    /// Each look is two hours after the last. A file is the first letter of its folder, and a name.
    fn alarm_after(looks: &[&str]) -> Option<String> {
        let path = |word: &str| {
            let folder = [SNAPSHOTS, "keys/", "index/", "data/"].into_iter().find(|it| it[..1] == word[..1]).unwrap();
            format!("{folder}{word}")
        };
        let mut ledger = Ledger::default();
        looks.iter().zip(0..).find_map(|(look, count)| {
            let paths = Vec::from_iter(look.split_whitespace().map(path));
            ledger.note_files(&paths.iter().map(String::as_str).collect(), at(count * 120)).err().map(|it| it.problem)
        })
    }

    #[test]
    fn retention_and_prunes_pass_and_erasing_does_not() {
        let full = "k i d1 d2 d3 s1 s2 s3 s4 s5";
        for (looks, expected) in [
            (vec!["k", "k i d s1", "k i d s2"], None),
            (vec![full, full, "k i d1 d2 d3 s3 s4 s5 s6"], None),
            (vec![full, "k2 i2 d4 s1 s2 s3 s4 s5"], None),
            (vec![full, "k i2 d1 d2 d3 s1 s2 s3 s4 s5", "k i2 d3 s1 s2 s3 s4 s5"], None),
            (vec![full, "k i d1 d2 d3 s5"], None),
            (vec![full, ""], Some("snapshots/ has been emptied")),
            (vec![full, "i d1 d2 d3 s1 s2 s3 s4 s5"], Some("keys/ has been emptied")),
            (vec![full, "k i d1 d2 d3 s6 s7 s8 s9"], Some("all 5 snapshots")),
            (vec![full, full, "k i d1 d2 d3 s3 s4 s5", "k i d1 d2 d3 s4 s5"], Some("from 5 snapshots to 2")),
            (vec![full, "k i d1 s1 s2 s3 s4 s5"], Some("not by a prune")),
        ] {
            match (alarm_after(&looks), expected) {
                (Some(found), Some(expected)) => assert!(found.contains(expected), "{looks:?}: {found}"),
                (found, expected) => assert_eq!(found.as_deref(), expected, "{looks:?}"),
            }
        }
    }
}
