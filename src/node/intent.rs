//! The operation that a host is in the middle of. This is the only place that reads meaning into a journal's steps.

use super::journal::{Journal, Outcome};
use crate::{backup::stream::Goal, base::events::State};

#[derive(Clone, Debug, PartialEq)]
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
    /// `backup` is the text of a [`Restoring`].
    Restore {
        backup: Option<String>,
        stage: Stage,
    },
    Recover {
        stage: Stage,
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
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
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

/// What a restore is about, as its journal has it: `ID`, `ID@latest` or `ID@REVISION`, and `+keys` after any of them.
#[derive(Clone, Debug, PartialEq)]
pub struct Restoring {
    pub backup: String,
    /// Never a time, which could mean another revision later.
    pub goal: Option<Goal>,
    pub keeps_keys: bool,
}

const KEEPS_KEYS: &str = "+keys";

impl Restoring {
    pub fn parse(subject: &str) -> Self {
        let (keeps_keys, subject) = (subject.ends_with(KEEPS_KEYS), subject.trim_end_matches(KEEPS_KEYS));
        let (backup, goal) = subject.split_once('@').unzip();
        let goal = goal.map(|goal| goal.parse().map_or(Goal::Latest, Goal::Revision));
        Self { backup: backup.unwrap_or(subject).into(), goal, keeps_keys }
    }

    /// What follows `agent restore` to mean this.
    pub fn arguments(&self) -> String {
        match self.goal {
            None => format!("--snapshot {:.8}", self.backup),
            Some(Goal::Revision(number)) => format!("--revision {number}"),
            Some(_) => String::new(),
        }
    }

    pub fn describe(&self) -> String {
        self.arguments().replace("--snapshot", "backup").replace("--", "")
    }
}

impl std::fmt::Display for Restoring {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self.goal {
            None => f.write_str(&self.backup),
            Some(Goal::Revision(number)) => write!(f, "{}@{number}", self.backup),
            Some(_) => write!(f, "{}@latest", self.backup),
        }?;
        f.write_str(if self.keeps_keys { KEEPS_KEYS } else { "" })
    }
}

const LAST_OF_BOOTSTRAP: [&str; 5] = ["mark-node", "publish", "core-addons", "record-host", "finish-rollout"];

impl Intent {
    pub fn of(journal: &Journal) -> Option<Self> {
        let entries = || journal.steps.iter().map(|entry| (entry.step.as_str(), entry.state));
        let is_done = |step| entries().any(|entry| entry == (step, State::Done));
        // A rerun continues the journal, so the latest entry counts.
        let stage = entries().fold(Stage::Preparing, |stage, entry| match entry {
            ("set-data-aside", State::Started) => Stage::SettingAside,
            ("place-data", State::Started) => Stage::Placing,
            ("swap", State::Done) => Stage::Starting,
            _ => stage,
        });
        let is_swapping = entries().fold(false, |is_swapping, entry| match entry {
            ("save-rollback", State::Started) => true,
            ("commit", State::Done) => false,
            _ => is_swapping,
        });
        let addons = || Self::Addons { after: journal.operation.clone() };
        (journal.outcome == Outcome::Unfinished).then(|| match journal.operation.as_str() {
            "bootstrap" if LAST_OF_BOOTSTRAP.into_iter().all(is_done) => addons(),
            "bootstrap" => Self::Bootstrap { has_run: is_done("await-pods") },
            "join" if is_done("spread-dns") => addons(),
            "join" => Self::Join,
            "restore" => Self::Restore { backup: journal.subject.clone(), stage },
            "recover" => Self::Recover { stage },
            "upgrade" => Self::Upgrade { is_swapping },
            "leave" => Self::Leave,
            "reset" => Self::Reset,
            "renew" => Self::Renew,
            other => Self::Other(other.into()),
        })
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
            Self::Restore { backup: Some(subject), stage } => {
                let which = format!(" {}", Restoring::parse(subject).arguments()).trim_end().to_owned();
                match stage {
                    Stage::Preparing => format!(
                        "run `agent up` to continue with the data that the host has, or `agent restore --replace{which}`"
                    ),
                    _ => format!("run `agent restore{which}`, or `agent up`"),
                }
            }
            Self::Recover { stage: Stage::Preparing } => {
                format!("{again}, or `agent up` if the other members are back")
            }
            Self::Addons { .. } => "run `agent addons`".into(),
            Self::Leave | Self::Reset => format!("{again}, or `agent join` to stay in the cluster"),
            Self::Other(name) if name == "adopt" => "run `agent adopt --self-hosted` again".into(),
            _ => again,
        }
    }
}
