//! The steps of a restore, its question and its last words.

use jiff::Timestamp;

use super::{
    Request, keys,
    undo::{self, Outcome},
};
use crate::{
    archive::undo::Undo,
    backup::{stream::Moment, timeline::Timeline},
    base::{clock, events},
    driver::{Proposal, Report, Work},
    fleet::Session,
    host::Staging,
    node::{Intent, Local, Restoring, Stage, Wanted, target::Target},
    steps::{self, Install, Origin},
};

pub struct Prepared {
    pub session: Session,
    pub staging: Staging,
    pub target: Target,
    pub install: Install,
    pub local: Local,
    /// As the operator wrote it.
    pub config: Wanted,
    pub restoring: Restoring,
    pub origin: Origin,
    pub source: Source,
    /// The one that begins. `None` if version 0.1.0 has put the data in place.
    pub timeline: Option<Timeline>,
    /// kubeadm's records in the data are of another config.
    pub is_other_config: bool,
    pub brings_retired_keys: bool,
    /// `None` if the restore undoes nothing, or its data is in place already.
    pub outcome: Option<Outcome>,
}

/// Where this run has taken the cluster's files from.
pub enum Source {
    /// `time` is when the cluster had the data.
    Backup {
        moment: Option<Moment>,
        time: Option<Timestamp>,
    },
    Host,
}

pub fn plan(prepared: Prepared, request: &Request) -> Proposal {
    let Prepared { session, staging, target, install, local, config, restoring, origin, source, timeline, .. } =
        prepared;
    let mut plan =
        steps::lone_member_plan("restore", &local, install, origin, timeline.clone(), prepared.is_other_config);
    if restoring.keeps_keys {
        plan = plan.before_last(keys::record_rotation());
    }
    let (outcome, is_dry_run) = (prepared.outcome, session.agent.options.dry_run);
    let is_grave = outcome.as_ref().is_some_and(|it| it.is_grave);
    let mut warnings = Vec::from_iter(prepared.brings_retired_keys.then(|| keys::OTHER_KEYS.to_owned()));
    let gist = warnings.iter().cloned().chain(outcome.iter().flat_map(|it| gist(&it.undo))).collect();
    // A dry run prints it with the steps.
    if let Some(text) =
        outcome.as_ref().filter(|_| !is_dry_run || request.others_will_stop).map(|it| it.undo.to_string())
    {
        if is_grave { warnings.push(text) } else { events::note(text) }
    }
    let question = (is_grave && request.goes_back()).then(|| "The restore undoes all this.".to_owned());
    let cluster = session.settings.cluster_name.clone();
    let change = Proposal::journalled(plan, Work::toward(session, staging, target))
        .intending(Intent::Restore { restoring: restoring.clone(), stage: Stage::Preparing, timeline })
        .applying(&config)
        .asking(question, Some(warnings.join("\n")).filter(|it| !it.is_empty()))
        .with_gist(gist);
    let Source::Backup { moment, time } = source else {
        return change.saying("The interrupted restore is finished.", "");
    };
    change.concluding(async move |work, result| {
        let (report, (undo, expected)) = (result?, outcome.map(|it| (Box::new(it.undo), it.expected)).unzip());
        if report.changed {
            undo::confirm(&work.session, &expected.unwrap_or_default()).await?;
        }
        let when = time.map(|time| format!(" as it was {} ago", clock::age(time))).unwrap_or_default();
        let done = format!(
            "{cluster} is back{when}.{} Other hosts can `agent join` now.",
            undo.as_deref().map(amendments).unwrap_or_default()
        );
        Ok(Report { backup: Some(restoring.backup), moment, undo, ..report.saying(done, "") })
    })
}

/// Pods, Jobs and Secrets come and go while a cluster runs, so a question about each of them might never end.
fn gist(undo: &Undo) -> Vec<String> {
    undo.volumes.iter().chain(&undo.access).map(|it| format!("{}: {}", it.id.arguments(), it.detail)).collect()
}

fn amendments(undo: &Undo) -> String {
    let mut text = match undo.kept.len() {
        0 => String::new(),
        1 => " 1 object was carried forward.".into(),
        count => format!(" {count} objects were carried forward."),
    };
    let retained = Vec::from_iter(undo.retained().map(|it| &*it.id.name));
    if !retained.is_empty() {
        text += &format!(" These volumes have the reclaim policy Retain until you change it: {}.", retained.join(", "));
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_new_data_is_ready_before_anything_stops() {
        let origin = Origin::Backup { highest_revision: 0 };
        let plan = steps::lone_member_plan("restore", &Local::member(1, 1), Install::default(), origin, None, false);
        assert!(plan.outline().contains("unpack-snapshot confirm-alone stop set-data-aside place-data swap"));
    }
}
