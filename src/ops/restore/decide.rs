//! The decisions of a restore. Each is a pure function.

use super::Request;
use crate::{
    base::{Refusal, refuse_unless},
    etcd::data::Data,
    node::{Intent, Local, Restoring, Stage},
};

#[derive(Debug)]
pub struct Facts {
    /// The operation that did not finish on this host, of whatever kind.
    pub interrupted: Option<Intent>,
    /// `None` on a host with no config, where only the backup can say where etcd's data belongs.
    pub local: Option<Local>,
    /// The IDs of the cluster's backups.
    pub backups: Vec<String>,
}

#[derive(Debug, PartialEq)]
pub enum Decision {
    FromBackup(Resume),
    /// The host has the data and the files of an interrupted restore, and retention has removed its backup since.
    FromHost(Restoring),
}

/// What this run does about an earlier restore that did not finish.
#[derive(Debug, PartialEq)]
pub enum Resume {
    Nothing,
    /// Its data is not in place, or `--replace` allows other data to take that place.
    StartAgain(Restoring),
    /// Its data is in place, so only the control plane is left to start.
    Finish(Restoring),
}

pub fn decide(facts: &Facts, request: &Request) -> Decision {
    let Some(Intent::Restore { restoring, stage, .. }) = facts.interrupted.clone() else {
        return Decision::FromBackup(Resume::Nothing);
    };
    let has_files = stage == Stage::Starting;
    let has_data = facts.local.as_ref().map_or(has_files, Local::has_placed_data);
    if request.replace || !has_data {
        Decision::FromBackup(Resume::StartAgain(restoring))
    } else if has_files && facts.local.is_some() && !facts.backups.contains(&restoring.backup) {
        Decision::FromHost(restoring)
    } else {
        Decision::FromBackup(Resume::Finish(restoring))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WantedKeys {
    /// The backup's, with a warning if they have been rotated since.
    OfBackup,
    OfToday,
    /// The backup's, which the operator agreed to in the interrupted run.
    AsAgreed,
}

impl Resume {
    pub fn interrupted(&self) -> Option<&Restoring> {
        match self {
            Self::Nothing => None,
            Self::StartAgain(restoring) | Self::Finish(restoring) => Some(restoring),
        }
    }

    /// Once the data is in place, the choice of the interrupted run stands.
    pub fn keys(&self, backup: &str, request: &Request) -> WantedKeys {
        match self {
            Self::Finish(earlier) if earlier.backup == backup && earlier.keeps_keys => WantedKeys::OfToday,
            Self::Finish(earlier) if earlier.backup == backup => WantedKeys::AsAgreed,
            _ if request.old_keys => WantedKeys::OfBackup,
            _ => WantedKeys::OfToday,
        }
    }

    /// How this run relates to the interrupted one, if `is_meant` tells what this run restores.
    pub fn attempt(&self, is_meant: impl Fn(&Restoring) -> bool) -> Attempt {
        if self.interrupted().is_some_and(is_meant) { Attempt::Rerun } else { Attempt::First }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Attempt {
    First,
    /// This very restore was interrupted here.
    Rerun,
}

/// What the host has in the place of etcd's data.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HostData {
    /// Nothing, or data that the operator has allowed to be set aside.
    Replaceable,
    /// What an interrupted run of this very restore has put there.
    Placed,
}

pub fn host_data(local: &Local, attempt: Attempt, request: &Request) -> Result<HostData, Refusal> {
    local.require_data_in_sight()?;
    if attempt == Attempt::Rerun && local.has_placed_data() {
        return Ok(HostData::Placed);
    }
    refuse_unless!(
        request.replace || local.data == Data::None,
        "this host has etcd data; pass --replace to set it aside, or use `agent etcd recover` to keep using it"
    );
    Ok(HostData::Replaceable)
}

#[cfg(test)]
mod tests {
    use super::{Attempt::*, Decision::*, HostData::*, Resume::*, Stage::*, *};

    fn earlier() -> Restoring {
        Restoring::of("a")
    }

    fn restore(stage: Stage) -> Intent {
        Intent::restore(earlier()).at(stage)
    }

    #[test]
    fn an_interrupted_restore_is_finished_only_if_its_data_is_in_place() {
        let (blank, data, no_config) = (Some(Local::blank()), Some(Local::member(1, 1)), None);
        let (plain, replace) = (Request::default(), Request { replace: true, ..Request::default() });
        for (interrupted, local, backups, request, expected) in [
            (None, &blank, "a", &plain, FromBackup(Nothing)),
            (Some(Intent::recover().at(Starting)), &data, "a", &plain, FromBackup(Nothing)),
            (Some(restore(Preparing)), &data, "a", &plain, FromBackup(StartAgain(earlier()))),
            (Some(restore(SettingAside)), &data, "a", &plain, FromBackup(StartAgain(earlier()))),
            (Some(restore(Placing)), &blank, "a", &plain, FromBackup(StartAgain(earlier()))),
            (Some(restore(Placing)), &data, "a", &plain, FromBackup(Finish(earlier()))),
            (Some(restore(Placing)), &data, "a", &replace, FromBackup(StartAgain(earlier()))),
            (Some(restore(Placing)), &data, "b", &plain, FromBackup(Finish(earlier()))),
            (Some(restore(Placing)), &no_config, "a", &plain, FromBackup(StartAgain(earlier()))),
            (Some(restore(Starting)), &blank, "b", &plain, FromBackup(StartAgain(earlier()))),
            (Some(restore(Starting)), &data, "a", &plain, FromBackup(Finish(earlier()))),
            (Some(restore(Starting)), &data, "b", &plain, FromHost(earlier())),
            (Some(restore(Starting)), &data, "b", &replace, FromBackup(StartAgain(earlier()))),
            (Some(restore(Starting)), &no_config, "b", &plain, FromBackup(Finish(earlier()))),
        ] {
            let local = local.clone().map(|local| interrupted.iter().cloned().fold(local, Local::interrupted));
            let facts = Facts { interrupted, local, backups: vec![backups.into()] };
            assert_eq!(decide(&facts, request), expected, "{facts:?}");
        }
    }

    #[test]
    fn old_keys_come_back_only_when_asked_for() {
        let kept = || Restoring { keeps_keys: true, ..earlier() };
        for (resume, backup, old_keys, expected) in [
            (Nothing, "a", false, WantedKeys::OfToday),
            (Nothing, "a", true, WantedKeys::OfBackup),
            (StartAgain(earlier()), "a", false, WantedKeys::OfToday),
            (StartAgain(kept()), "a", true, WantedKeys::OfBackup),
            (Finish(kept()), "a", true, WantedKeys::OfToday),
            (Finish(earlier()), "a", false, WantedKeys::AsAgreed),
            (Finish(earlier()), "b", false, WantedKeys::OfToday),
        ] {
            assert_eq!(resume.keys(backup, &Request { old_keys, ..Request::default() }), expected, "{resume:?}");
        }
    }

    #[test]
    fn data_is_replaced_only_when_asked_and_an_interrupted_restore_keeps_its_own() {
        let member = || Local::member(1, 1);
        for (local, attempt, replace, expected) in [
            (Local::blank(), First, false, Some(Replaceable)),
            (member(), First, false, None),
            (member(), First, true, Some(Replaceable)),
            (member().interrupted(restore(SettingAside)), Rerun, false, None),
            (member().interrupted(restore(Placing)), Rerun, true, Some(Placed)),
            (member().interrupted(restore(Placing)), First, false, None),
            (Local::blank().interrupted(restore(Placing)), Rerun, false, Some(Replaceable)),
            (Local { other_data_dir: Some("/old".into()), ..member() }, First, true, None),
        ] {
            assert_eq!(
                host_data(&local, attempt, &Request { replace, ..Request::default() }).ok(),
                expected,
                "{local:?}"
            );
        }
    }
}
