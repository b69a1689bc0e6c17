//! All that went when an object was deleted, as it was before.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use jiff::SignedDuration;

use super::{
    Archive, Id, Place, State,
    encoding::Encoding,
    family::Family,
    head::{Head, Marks},
    run::{self, Change, Leftover, Remains, Run, Step},
    search::Living,
};
use crate::{
    backup::stream::{Damage, Moment},
    base::events,
    etcd::{snapshot::keys::KeyValue, watch::Revision},
};

/// How far before its end a run of deletions is looked for.
const LOOK_BACK: SignedDuration = SignedDuration::from_mins(15);
/// Each costs a download.
const OLDER_BACKUPS: usize = 3;

pub struct Deletion {
    /// It has at least `ids` and their CRDs.
    pub state: State,
    /// The named object, what it contains and what those own. Also its Namespace, and the volumes and the snapshot
    /// contents that are named by any of them.
    pub ids: BTreeSet<Id>,
    /// Those of `ids` that were deleted just before the Namespace or the CRD that contained them.
    pub went_first: BTreeSet<Id>,
    pub left_out: Vec<Leftover>,
}

impl Deletion {
    fn of(Family { state, ids }: Family, run: Run) -> Self {
        let went_first = run.versions.into_keys().filter(|id| ids.contains(id)).collect();
        Self { state, ids, went_first, left_out: run.left_out }
    }
}

/// Kubernetes puts these into every namespace.
fn is_furniture(id: &Id) -> bool {
    matches!((&*id.folder, &*id.name), ("serviceaccounts", "default") | ("configmaps", "kube-root-ca.crt"))
}

fn remains(target: &Id, ids: &BTreeSet<Id>) -> Remains {
    let own =
        Vec::from_iter(ids.iter().filter(|id| target.contains(id) && !is_furniture(id) && !run::is_transient(id)));
    match own.iter().copied().any(run::is_workload) {
        true => Remains::Workloads,
        false if own.is_empty() => Remains::Nothing,
        false => Remains::Leftovers,
    }
}

fn change(id: Id, stored: &KeyValue, encoding: &Encoding, moment: Moment) -> Change {
    let plain = encoding.plain(stored).unwrap_or_default();
    let (head, marks) = (Head::parse(&plain).unwrap_or_default(), Marks::parse(&plain).unwrap_or_default());
    let step = match stored.version {
        0 => Step::Gone,
        _ if head.is_terminating() || marks.is_uninstalled_release() => Step::Going,
        1 => Step::Created { by_person: marks.is_written_by_person() },
        _ => Step::Changed { by_person: marks.is_written_by_person() },
    };
    Change { id, moment, step, is_owned: !head.owner_references.is_empty() }
}

impl Archive {
    /// The object with all that belongs to it, exactly at that place.
    pub async fn as_of(&self, place: &Place, target: &Id) -> Result<Deletion> {
        Ok(Deletion::of(Box::pin(self.family(place, target, &BTreeMap::new())).await?, Run::default()))
    }

    /// `None` if the repository has no version of it, or only those of the living object.
    pub async fn deletion(&self, target: &Id, living: Option<&Living>) -> Result<Option<Deletion>> {
        let Some(place) = Box::pin(self.before_deletion(target, living)).await? else { return Ok(None) };
        let last = self.as_of(&place, target).await?;
        let remains = remains(target, &last.ids);
        if !target.is_container() {
            return Ok(Some(last));
        }
        let run = Box::pin(self.run_before(target, &place, remains)).await?;
        Ok(Some(match run.versions.is_empty() {
            true if remains == Remains::Nothing => Box::pin(self.before_it_was_emptied(target, last)).await?,
            true => Deletion { left_out: run.left_out, ..last },
            false => Deletion::of(Box::pin(self.family(&place, target, &run.versions)).await?, run),
        }))
    }

    pub(super) async fn run_before(&self, target: &Id, place: &Place, remains: Remains) -> Result<Run> {
        // What has stood empty is followed back to its last deletion, however long ago that was.
        let (mut changes, mut end) = (Vec::new(), Some(place.moment.time).filter(|_| remains != Remains::Nothing));
        let visit = |encoding: &Encoding, revision: Revision| {
            let moment = Moment::labelled(revision.number, revision.time);
            for stored in revision.changes.iter().rev() {
                match encoding.id(&stored.key) {
                    Some(id) if id == *target && stored.version == 1 => return false,
                    Some(id) if target.contains(&id) && !matches!(&*id.folder, "events" | "leases") => {
                        end = end.or((stored.is_deletion() && !run::is_transient(&id)).then_some(moment.time));
                        changes.push(change(id, stored, encoding, moment));
                    }
                    _ => {}
                }
            }
            end.is_none_or(|end| end.duration_since(moment.time) <= LOOK_BACK)
        };
        match self.read_back_from(self.span_at(place)?, place.moment.revision, visit).await {
            Err(error) if error.is::<Damage>() => {
                events::warn(format!("what was deleted before {target} may be missing: {error}"))
            }
            other => _ = other?,
        }
        changes.reverse();
        Ok(run::find(&changes, place.moment, remains))
    }

    /// Where no stream has the deletions, a backup may have been taken between them and that of the container.
    async fn before_it_was_emptied(&self, target: &Id, empty: Deletion) -> Result<Deletion> {
        let created = empty.state.get(target)?.map_or(0, |stored| stored.create_revision);
        let during_its_life = created..empty.state.place.moment.revision;
        let older = self.spans.iter().filter(|span| !span.is_continued && during_its_life.contains(&span.end.revision));
        for span in older.take(OLDER_BACKUPS) {
            let found = self.as_of(&span.at(span.end), target).await?;
            if remains(target, &found.ids) != Remains::Nothing {
                events::note(format!("{target} is empty in {}, so an older backup is used", empty.state.place));
                return Ok(found);
            }
        }
        Ok(empty)
    }
}
