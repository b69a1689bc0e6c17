//! The steps of a restore, its question and its last words.

use jiff::Timestamp;

use super::keys;
use crate::{
    backup::{stream::Moment, timeline::Timeline},
    base::clock,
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

pub fn plan(prepared: Prepared) -> Proposal {
    let Prepared { session, staging, target, install, local, config, restoring, origin, source, timeline, .. } =
        prepared;
    let mut plan =
        steps::lone_member_plan("restore", &local, install, origin, timeline.clone(), prepared.is_other_config);
    if restoring.keeps_keys {
        plan = plan.before_last(keys::record_rotation());
    }
    let warning = prepared.brings_retired_keys.then(|| keys::OTHER_KEYS.to_owned());
    let cluster = session.settings.cluster_name.clone();
    let change = Proposal::journalled(plan, Work::toward(session, staging, target))
        .intending(Intent::Restore { restoring: restoring.clone(), stage: Stage::Preparing, timeline })
        .applying(&config)
        .asking(None, warning);
    let Source::Backup { moment, time } = source else {
        return change.saying("The interrupted restore is finished.", "");
    };
    change.concluding(async move |_, result| {
        let when = time.map(|time| format!(" as it was {} ago", clock::age(time))).unwrap_or_default();
        let done = format!("{cluster} is back{when}. Other hosts can `agent join` now.");
        Ok(Report { backup: Some(restoring.backup), moment, ..result?.saying(done, "") })
    })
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
