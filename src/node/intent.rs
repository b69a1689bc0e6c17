//! The operation that a host is in the middle of, and how far it has come. The journal stores it as it is here.

use serde::{Deserialize, Serialize};

use crate::{backup::timeline::Timeline, base::events::State};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Intent {
    /// `has_run`: its control plane has served.
    Bootstrap {
        has_run: bool,
    },
    Join,
    /// A bootstrap or a join that has set the host up. Only its backup and its add-ons are left.
    Addons {
        after: String,
    },
    Restore {
        restoring: Restoring,
        stage: Stage,
        /// The one that begins, without its ID. Version 0.1.0 has planned none.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        timeline: Option<Timeline>,
    },
    Recover {
        stage: Stage,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        timeline: Option<Timeline>,
    },
    /// `is_swapping`: the files are not proven yet, so the control plane may be down.
    Upgrade {
        is_swapping: bool,
    },
    Leave,
    Reset,
    Renew,
    /// Any other operation. Only it can finish its own work.
    Other(String),
}

/// How far the replacement of a host's etcd data is.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Stage {
    /// The old data is untouched.
    Preparing,
    /// The old data may have been set aside.
    SettingAside,
    /// The old data is aside, so any data in its place is the new.
    Placing,
    /// The files for the new data are on the host too.
    Starting,
}

/// What a restore brings back. Two runs are the same restore if this is equal.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Restoring {
    pub backup: String,
    pub replay: Replay,
    /// The revision that the replay has reached. The end of a stream can move between two runs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reached: Option<i64>,
    pub keeps_keys: bool,
    /// The selectors of `--keep`, sorted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub keep: Vec<String>,
}

/// How far the stream is replayed on the backup. Never to a time, which could mean another revision later.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Replay {
    Nothing,
    ToEnd,
    ToRevision(i64),
}

impl Restoring {
    /// What follows `agent restore` to mean this.
    pub fn arguments(&self) -> String {
        let keep = self.keep.iter().map(|it| format!(" --keep {}", shlex::try_quote(it).unwrap_or_default()));
        self.moment_arguments() + &String::from_iter(keep)
    }

    fn moment_arguments(&self) -> String {
        match self.replay {
            Replay::Nothing => format!("--snapshot {:.8}", self.backup),
            Replay::ToEnd => String::new(),
            Replay::ToRevision(number) => format!("--revision {number}"),
        }
    }

    pub fn describe(&self) -> String {
        let moment = self.moment_arguments().replace("--snapshot", "backup").replace("--", "");
        if self.keep.is_empty() { moment } else { format!("{moment} that keeps {}", self.keep.join(", ")) }
    }
}

/// A point in a plan that changes what a later command must do. A step carries it, and the journal applies it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Milestone {
    SettingDataAside,
    PlacingData,
    FilesInPlace,
    ControlPlaneRuns,
    /// Only the backup and the add-ons are left.
    HostIsSetUp,
    Swapping,
    SwapIsProven,
}

impl Milestone {
    /// A danger counts from the start of its step, and an achievement from the end.
    pub fn counts_at(self) -> State {
        match self {
            Self::SettingDataAside | Self::PlacingData | Self::Swapping => State::Started,
            Self::FilesInPlace | Self::ControlPlaneRuns | Self::HostIsSetUp | Self::SwapIsProven => State::Done,
        }
    }
}

impl Intent {
    /// A restore that has changed nothing yet.
    pub fn restore(restoring: Restoring) -> Self {
        Self::Restore { restoring, stage: Stage::Preparing, timeline: None }
    }

    /// A recovery that has changed nothing yet.
    pub fn recover() -> Self {
        Self::Recover { stage: Stage::Preparing, timeline: None }
    }

    pub fn timeline(&self) -> Option<&Timeline> {
        match self {
            Self::Restore { timeline, .. } | Self::Recover { timeline, .. } => timeline.as_ref(),
            _ => None,
        }
    }

    /// Operations share steps, so a milestone that means nothing to this one is ignored.
    pub fn reach(&mut self, milestone: Milestone) {
        use Milestone::*;
        match (&mut *self, milestone) {
            (Self::Restore { stage, .. } | Self::Recover { stage, .. }, SettingDataAside) => {
                *stage = Stage::SettingAside
            }
            (Self::Restore { stage, .. } | Self::Recover { stage, .. }, PlacingData) => *stage = Stage::Placing,
            (Self::Restore { stage, .. } | Self::Recover { stage, .. }, FilesInPlace) => *stage = Stage::Starting,
            (Self::Bootstrap { has_run }, ControlPlaneRuns) => *has_run = true,
            (Self::Bootstrap { .. } | Self::Join, HostIsSetUp) => *self = Self::Addons { after: self.command().into() },
            (Self::Upgrade { is_swapping }, Swapping) => *is_swapping = true,
            (Self::Upgrade { is_swapping }, SwapIsProven) => *is_swapping = false,
            _ => {}
        }
    }

    /// This run's intent, with the progress of an interrupted run of the same work. `None` if that was other work.
    ///
    /// All but the progress is this run's own. An operation that wants to keep a value reads it from the earlier intent.
    pub fn continuing(mut self, earlier: &Self) -> Option<Self> {
        match (&mut self, earlier) {
            (Self::Restore { restoring, .. }, Self::Restore { restoring: other, .. }) if restoring != other => {
                return None;
            }
            (Self::Restore { stage, .. }, Self::Restore { stage: reached, .. })
            | (Self::Recover { stage, .. }, Self::Recover { stage: reached, .. }) => *stage = *reached,
            (own, _) => return (own.command() == earlier.command()).then(|| earlier.clone()),
        }
        Some(self)
    }

    /// As it is typed after `agent`.
    pub fn command(&self) -> &str {
        match self {
            Self::Bootstrap { .. } => "bootstrap",
            Self::Join => "join",
            Self::Restore { .. } => "restore",
            Self::Recover { .. } => "etcd recover",
            Self::Upgrade { .. } => "upgrade",
            Self::Leave => "leave",
            Self::Reset => "reset",
            Self::Renew => "certs renew",
            Self::Addons { after: name } | Self::Other(name) => name,
        }
    }

    /// The ways out of this state.
    pub fn remedy(&self) -> String {
        let again = format!("run `agent {}` again", self.command());
        match self {
            Self::Restore { restoring, stage, .. } => {
                let which = format!(" {}", restoring.arguments()).trim_end().to_owned();
                match stage {
                    Stage::Preparing => format!(
                        "run `agent up` to continue with the data that the host has, or `agent restore --replace{which}`"
                    ),
                    _ => format!("run `agent restore{which}`, or `agent up`"),
                }
            }
            Self::Recover { stage: Stage::Preparing, .. } => {
                format!("{again}, or `agent up` if the other members are back")
            }
            Self::Addons { .. } => "run `agent addons`".into(),
            Self::Leave | Self::Reset => format!("{again}, or `agent join` to stay in the cluster"),
            Self::Other(name) if name == "adopt" => "run `agent adopt --self-hosted` again".into(),
            _ => again,
        }
    }
}

#[cfg(test)]
impl Restoring {
    /// That backup as it is, with its own keys.
    pub fn of(backup: &str) -> Self {
        Self { backup: backup.into(), replay: Replay::Nothing, reached: None, keeps_keys: false, keep: Vec::new() }
    }
}

#[cfg(test)]
impl Intent {
    /// This restore or recovery, at that stage.
    pub fn at(mut self, reached: Stage) -> Self {
        if let Self::Restore { stage, .. } | Self::Recover { stage, .. } = &mut self {
            *stage = reached;
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use super::{Milestone::*, *};

    fn restore(backup: &str) -> Intent {
        Intent::restore(Restoring::of(backup))
    }

    #[test]
    fn a_milestone_moves_only_the_operation_that_it_is_about() {
        let (new, upgrade) = (Intent::Bootstrap { has_run: false }, |is_swapping| Intent::Upgrade { is_swapping });
        for (mut intent, milestones, expected) in [
            (restore("a"), &[SettingDataAside, PlacingData][..], restore("a").at(Stage::Placing)),
            (restore("a"), &[FilesInPlace, ControlPlaneRuns], restore("a").at(Stage::Starting)),
            // A rerun has found the placed data damaged.
            (Intent::recover(), &[FilesInPlace, SettingDataAside], Intent::recover().at(Stage::SettingAside)),
            (new.clone(), &[FilesInPlace], new.clone()),
            (new.clone(), &[ControlPlaneRuns], Intent::Bootstrap { has_run: true }),
            (new, &[HostIsSetUp], Intent::Addons { after: "bootstrap".into() }),
            (Intent::Join, &[SettingDataAside, ControlPlaneRuns], Intent::Join),
            (Intent::Join, &[HostIsSetUp], Intent::Addons { after: "join".into() }),
            (upgrade(false), &[Swapping], upgrade(true)),
            (upgrade(false), &[Swapping, SwapIsProven], upgrade(false)),
        ] {
            milestones.iter().for_each(|milestone| intent.reach(*milestone));
            assert_eq!(intent, expected, "{milestones:?}");
        }
    }

    #[test]
    fn a_rerun_inherits_the_progress_of_the_same_work_only() {
        let placing = restore("a").at(Stage::Placing);
        let with_keys = Intent::restore(Restoring { keeps_keys: true, ..Restoring::of("a") });
        for (own, earlier, inherits) in [
            (restore("a"), placing.clone(), true),
            (restore("b"), placing.clone(), false),
            (with_keys, placing.clone(), false),
            (Intent::restore(Restoring { keep: vec!["ns/shop".into()], ..Restoring::of("a") }), placing.clone(), false),
            (Intent::recover(), placing, false),
            (Intent::recover(), Intent::recover().at(Stage::Starting), true),
            (Intent::Bootstrap { has_run: false }, Intent::Bootstrap { has_run: true }, true),
            (Intent::Other("adopt".into()), Intent::Other("rotate".into()), false),
        ] {
            assert_eq!(own.continuing(&earlier), inherits.then_some(earlier));
        }
    }
}
