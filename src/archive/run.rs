//! Which deletions before that of a Namespace or a CRD are part of it.
//!
//! Helm, Flux and people delete the objects first and what contains them last. The stream has no record of that intent,
//! so it is told from the pauses between the deletions, and from whether somebody worked there in a pause.

use std::collections::BTreeMap;

use jiff::SignedDuration;

use super::{Id, kinds::CLAIMS};
use crate::backup::stream::Moment;

/// A pause that never ends a run.
const SHORT_PAUSE: SignedDuration = SignedDuration::from_secs(15);
/// A pause that ends a run only if somebody has written something in it.
const LONG_PAUSE: SignedDuration = SignedDuration::from_mins(2);

/// One change of an object in the Namespace, or of the CRD's kind.
#[derive(Clone, Debug)]
pub struct Change {
    pub id: Id,
    pub moment: Moment,
    pub step: Step,
    /// False also where that is not known, as for a deletion.
    pub is_owned: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Created {
        by_person: bool,
    },
    Changed {
        by_person: bool,
    },
    /// Its deletion has begun.
    Going,
    Gone,
}

/// What the Namespace or the CRD still held when its own deletion began.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Remains {
    Workloads,
    /// Such as claims, which Helm does not delete.
    Leftovers,
    Nothing,
}

#[derive(Debug, Default, PartialEq)]
pub struct Run {
    /// Each object that went in the run, with the last revision at which it was whole.
    pub versions: BTreeMap<Id, i64>,
    /// The last revision before the first of its deletions.
    pub start: Option<i64>,
    /// Newest first.
    pub left_out: Vec<Leftover>,
}

/// An object that was deleted some time before the run, and does not come back with it.
#[derive(Debug, PartialEq)]
pub struct Leftover {
    pub id: Id,
    /// When its deletion began.
    pub deleted: Moment,
}

/// The end of one life of a name.
#[derive(Clone, Debug)]
struct End {
    id: Id,
    began: Moment,
    /// `None` while a finalizer holds it.
    finished: Option<Moment>,
    is_owned: bool,
    /// Whether a person has made the next object of that name, if there is one.
    successor_by_person: Option<bool>,
}

pub fn is_workload(id: &Id) -> bool {
    matches!(&*id.folder, "deployments" | "statefulsets" | "daemonsets" | "cronjobs")
}

/// Objects of these kinds come and go all the time, so they say nothing of what a person is doing.
pub fn is_transient(id: &Id) -> bool {
    let kinds = [
        "pods",
        "jobs",
        "replicasets",
        "controllerrevisions",
        "services/endpoints",
        "endpointslices",
        "leases",
        "events",
    ];
    kinds.contains(&&*id.folder)
}

impl End {
    /// Whether the run can go on from it to earlier deletions.
    fn is_link(&self) -> bool {
        !self.is_owned && !is_transient(&self.id)
    }

    /// A controller that misses one of these makes a blank one, which must not be taken for the real one.
    fn outranks_successor(&self) -> bool {
        let holds_data = matches!(&*self.id.folder, "secrets" | "serviceaccounts" | CLAIMS);
        self.successor_by_person.is_none_or(|by_person| !by_person && holds_data)
    }
}

/// The one that finished last comes first. `changes` are oldest first.
fn ends(changes: &[Change], last: Moment) -> Vec<End> {
    let (mut ends, mut latest, mut owned) = (Vec::<End>::new(), BTreeMap::<&Id, usize>::new(), BTreeMap::new());
    for Change { id, moment, step, is_owned } in changes {
        let is_owned = *is_owned || (*step == Step::Gone && owned.get(id) == Some(&true));
        owned.insert(id, is_owned);
        let finished = (*step == Step::Gone).then_some(*moment);
        match (step, latest.get(id).map(|index| &mut ends[*index])) {
            (Step::Going | Step::Gone, Some(end)) if end.finished.is_none() => end.finished = finished,
            (Step::Going | Step::Gone, _) => {
                latest.insert(id, ends.len());
                ends.push(End { id: id.clone(), began: *moment, finished, is_owned, successor_by_person: None });
            }
            (Step::Created { by_person }, Some(end)) => end.successor_by_person = Some(*by_person),
            // Helm has rolled back a release that it had uninstalled.
            (Step::Changed { .. }, Some(end)) if end.finished.is_none() => {
                (end.finished, end.successor_by_person) = (Some(*moment), Some(true));
            }
            _ => {}
        }
    }
    ends.sort_by_key(|end| std::cmp::Reverse(end.finished.unwrap_or(last).revision));
    ends
}

/// The run that leads up to `last`, which is the last moment of the Namespace or the CRD. `changes` are oldest first.
pub fn find(changes: &[Change], last: Moment, remains: Remains) -> Run {
    let ends = ends(changes, last);
    let is_work = |it: &&Change| {
        matches!(it.step, Step::Created { by_person: true } | Step::Changed { by_person: true })
            && !is_transient(&it.id)
    };
    let work = Vec::from_iter(changes.iter().filter(is_work).map(|it| it.moment.revision));
    let has_work_between =
        |from: Moment, to: Moment| work.iter().any(|revision| (from.revision + 1..=to.revision).contains(revision));
    // Nobody asks for a Namespace as it was after its application had gone, however long it stood so.
    let emptied_at = ends.iter().position(|end| match remains {
        Remains::Workloads => false,
        Remains::Leftovers => end.is_link() && is_workload(&end.id) && !has_work_between(end.began, last),
        Remains::Nothing => end.is_link(),
    });
    let (mut reach, mut length) = (last, 0);
    for (index, end) in ends.iter().enumerate() {
        let finished = end.finished.unwrap_or(last);
        let pause = reach.time.duration_since(finished.time);
        let is_close = pause <= SHORT_PAUSE || (pause <= LONG_PAUSE && !has_work_between(finished, reach));
        if !is_close && emptied_at.is_none_or(|emptied_at| index > emptied_at) {
            break;
        }
        length += 1;
        if end.is_link() && end.began.revision < reach.revision {
            reach = end.began;
        }
    }
    let (inside, before) = ends.split_at(length);
    let versions = versions(inside);
    let left_out = before.iter().filter(|end| end.is_link() && end.successor_by_person.is_none());
    Run {
        start: inside.iter().filter(|end| end.is_link()).map(|end| end.began.revision - 1).min(),
        left_out: left_out.map(|end| Leftover { id: end.id.clone(), deleted: end.began }).collect(),
        versions,
    }
}

/// Where a name has had several lives, the latest counts, unless a controller has only filled a hole with it.
fn versions(newest_first: &[End]) -> BTreeMap<Id, i64> {
    let (mut versions, mut settled) = (BTreeMap::new(), Vec::new());
    for end in newest_first {
        if end.outranks_successor() && !settled.contains(&&end.id) {
            versions.insert(end.id.clone(), end.began.revision - 1);
        } else {
            settled.push(&end.id);
        }
    }
    versions
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each word is `SECOND`, a sign, and `FOLDER/NAME`; the second is also the revision. `+` and `~` create and change
    /// as a person, `*` creates as a controller, `@` creates an owned object, `!` begins a deletion and `-` ends it.
    fn changes(story: &str) -> Vec<Change> {
        let change = |word: &str| {
            let (second, rest) = word.split_at(word.find(|c: char| !c.is_ascii_digit()).unwrap());
            let (second, (sign, name)) = (second.parse().unwrap(), rest.split_at(1));
            let step = match sign {
                "+" | "*" | "@" => Step::Created { by_person: sign == "+" },
                "~" => Step::Changed { by_person: true },
                "!" => Step::Going,
                _ => Step::Gone,
            };
            let (folder, name) = name.split_once('/').unwrap();
            let (id, moment) = (Id::new(folder, "shop", name), Moment::labelled(second, second * 1000));
            Change { id, moment, step, is_owned: sign == "@" }
        };
        story.split_whitespace().map(change).collect()
    }

    #[test]
    fn a_run_ends_at_a_long_pause_or_where_somebody_has_worked() {
        use Remains::*;
        for (story, remains, expected, left_out) in [
            ("", Nothing, "", ""),
            ("990-secrets/a 995-deployments/b", Nothing, "b@994 a@989", ""),
            ("700-secrets/a 800-secrets/b 900-secrets/c", Workloads, "a@699 b@799 c@899", ""),
            ("700-secrets/a 900-secrets/b", Workloads, "b@899", "a"),
            ("900-secrets/a 950~configmaps/b", Workloads, "", "a"),
            ("990-secrets/a 995~configmaps/b", Workloads, "a@989", ""),
            // What is made in the run and goes in it comes back too.
            ("985-secrets/a 990+secrets/b 995-secrets/b", Nothing, "a@984 b@994", ""),
            // A slow finalizer, and one that still holds.
            ("500-secrets/a 510!tills/b 950-tills/b", Workloads, "a@499 b@509", ""),
            ("510!persistentvolumeclaims/a 520!persistentvolumeclaims/a", Workloads, "a@509", ""),
            // Pods and owned objects that come and go join no pauses.
            ("700-secrets/a 800-pods/b 900-pods/c", Workloads, "c@899", "a"),
            ("700-secrets/a 790@tills/b 800-tills/b 890@tills/c 900-tills/c", Workloads, "c@899", "a"),
            // The application had gone long before.
            ("100-secrets/a 400-secrets/b 410-secrets/c", Nothing, "b@399 c@409", "a"),
            ("400-secrets/a 410-deployments/b 600-secrets/c", Leftovers, "b@409 a@399 c@599", ""),
            ("400-secrets/a", Leftovers, "", "a"),
            ("410-deployments/b 600+secrets/c", Leftovers, "", "b"),
            // Several lives of one name.
            ("990-secrets/a 991*secrets/a", Workloads, "a@989", ""),
            ("990-secrets/a 991*secrets/a 992-secrets/a", Workloads, "a@989", ""),
            ("990-secrets/a 991+secrets/a", Workloads, "", ""),
            ("990-secrets/a 991+secrets/a 992-secrets/a", Workloads, "a@991", ""),
            ("990-configmaps/a 991*configmaps/a", Workloads, "", ""),
            ("990!secrets/a 991~secrets/a", Workloads, "", ""),
        ] {
            let run = find(&changes(story), Moment::labelled(1000, 1_000_000), remains);
            let versions = run.versions.iter().map(|(id, revision)| format!("{}@{revision}", id.name));
            let left = Vec::from_iter(run.left_out.iter().map(|it| &*it.id.name)).join(" ");
            assert_eq!((&*Vec::from_iter(versions).join(" "), &*left), (expected, left_out), "{story}");
        }
    }
}
