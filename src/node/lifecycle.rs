//! What state this host is in, and which commands may run in that state.

use anyhow::Result;

use super::{
    Intent, Stage,
    journal::{Journal, Outcome},
    rehearsal, rollback, running,
};
use crate::{
    base::{Refusal, versioned::Unreadable},
    config::paths,
    host::Host,
};

#[derive(Clone, Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "a run has only one")]
pub enum Lifecycle {
    /// It has no control plane: it is new, or a worker.
    Blank,
    Member,
    /// By `agent stop`.
    Stopped,
    /// By `agent leave`.
    Left,
    /// It is a spare host that holds the data of `restore --rehearse`, or a part of it.
    Rehearsal,
    Interrupted(Intent),
    /// The journal cannot be read, so the host may be in the middle of anything.
    Unreadable(Unreadable),
}

impl Lifecycle {
    pub fn read(host: &Host) -> Result<Self> {
        let journal = match Journal::load(host) {
            Ok(journal) => journal,
            Err(error) => return error.downcast().map(Self::Unreadable),
        };
        let intent = match &journal {
            Some(journal) => journal.unfinished().cloned(),
            // A damaged journal was deleted. Beside any other journal, rollback files are left over and mean nothing.
            None => host.exists(rollback::PATH)?.then_some(Intent::Upgrade { is_swapping: true }),
        };
        Ok(match intent {
            Some(intent) => Self::Interrupted(intent),
            None if running::is_parked(host)? => Self::Stopped,
            None if running::is_started(host)? => Self::Member,
            // A host that another program has made a node of a cluster is that first.
            None if host.exists(rehearsal::DIR)? && !host.exists(paths::KUBELET_CONF)? => Self::Rehearsal,
            None if journal.is_some_and(|it| it.intent == Intent::Leave && it.outcome == Outcome::Done) => Self::Left,
            None => Self::Blank,
        })
    }

    pub fn intent(&self) -> Option<&Intent> {
        if let Self::Interrupted(intent) = self { Some(intent) } else { None }
    }

    /// For a journal that cannot be read.
    pub fn refusal(unreadable: &Unreadable) -> Refusal {
        unreadable.clone().with_remedy("delete that file, then run `agent up` and follow `agent status`")
    }
}

/// What a command does to this host.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Command {
    /// It reads the host, which may be mounted read-only, and takes no lock on it.
    Backup,
    /// It leaves nothing for a later command to finish, so it is valid in every state and keeps the journal.
    Unjournalled,
    /// Starts the control plane on the data that the host has.
    Start,
    Addons,
    Renew,
    Bootstrap,
    Join,
    Restore,
    /// It has no journal: its folder says that the host holds a rehearsal.
    Rehearse,
    Recover,
    Upgrade,
    Leave,
    Reset,
    /// Any other operation with a journal, by its name there.
    Other(&'static str),
}

impl Command {
    /// What its journal begins with. `None` if it has no journal, or if only the operation can say what it is about.
    pub fn intent(self) -> Option<Intent> {
        match self {
            Self::Backup | Self::Unjournalled | Self::Start | Self::Addons | Self::Restore | Self::Rehearse => None,
            Self::Renew => Some(Intent::Renew),
            Self::Bootstrap => Some(Intent::Bootstrap { has_run: false }),
            Self::Join => Some(Intent::Join),
            Self::Recover => Some(Intent::recover()),
            Self::Upgrade => Some(Intent::Upgrade { is_swapping: false }),
            Self::Leave => Some(Intent::Leave),
            Self::Reset => Some(Intent::Reset),
            Self::Other(name) => Some(Intent::Other(name.into())),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Admission {
    /// Nothing is unfinished.
    GoOn,
    /// It finishes the interrupted operation, and continues its journal.
    Resume,
    /// It takes the place of the interrupted operation.
    Supersede,
    /// It runs, and the interrupted operation stays to be finished.
    Beside,
}

/// Each operation then checks the host and the cluster for itself.
pub fn admit(lifecycle: &Lifecycle, command: Command) -> Result<Admission, Refusal> {
    use Admission::*;
    use Command as C;

    let intent = match (lifecycle, command) {
        (Lifecycle::Interrupted(intent), _) => intent,
        (Lifecycle::Rehearsal, C::Rehearse | C::Reset) => return Ok(GoOn),
        (Lifecycle::Rehearsal, _) => return Err(rehearsal::refusal()),
        (Lifecycle::Member | Lifecycle::Stopped, C::Rehearse) => {
            return Err(rehearsal::not_spare("has a control plane"));
        }
        (Lifecycle::Unreadable(_), C::Backup | C::Unjournalled | C::Start | C::Addons | C::Renew) => return Ok(Beside),
        (Lifecycle::Unreadable(Unreadable::Damaged { .. }), C::Restore | C::Recover | C::Reset) => {
            return Ok(Supersede);
        }
        (Lifecycle::Unreadable(unreadable), _) => return Err(Lifecycle::refusal(unreadable)),
        (Lifecycle::Blank | Lifecycle::Member | Lifecycle::Stopped | Lifecycle::Left, _) => return Ok(GoOn),
    };
    let admission = match (intent, command) {
        (_, C::Backup | C::Unjournalled) => Some(Beside),
        (_, C::Rehearse) => None,

        (Intent::Bootstrap { .. }, C::Bootstrap)
        | (Intent::Join, C::Join)
        | (Intent::Addons { .. }, C::Addons)
        | (Intent::Restore { .. }, C::Restore)
        | (Intent::Recover { .. }, C::Recover)
        | (Intent::Upgrade { .. }, C::Upgrade)
        | (Intent::Leave, C::Leave)
        | (Intent::Reset, C::Reset)
        | (Intent::Renew, C::Renew) => Some(Resume),
        (Intent::Other(own), C::Other(name)) if own == name => Some(Resume),

        // A timer must renew in every state.
        (_, C::Addons | C::Renew) => Some(Beside),
        // These replace or remove what the interrupted operation was working on.
        (_, C::Restore | C::Reset | C::Join | C::Leave) => Some(Supersede),

        // The host still has the data and the files from before, so the operation can be given up.
        (
            Intent::Restore { stage: Stage::Preparing | Stage::SettingAside, .. }
            | Intent::Recover { stage: Stage::Preparing | Stage::SettingAside, .. }
            | Intent::Leave
            | Intent::Reset,
            C::Start,
        ) => Some(Supersede),
        (Intent::Restore { .. } | Intent::Recover { .. }, C::Start) => None,
        (_, C::Start) => Some(Beside),

        // The host has files that do not belong to its data, or has not got them all.
        (Intent::Restore { stage: Stage::Placing, .. } | Intent::Bootstrap { .. }, C::Recover) => None,
        (_, C::Recover) => Some(Supersede),

        // `bootstrap` goes on only if the host is blank.
        (Intent::Reset, C::Bootstrap) => None,
        (_, C::Bootstrap) | (Intent::Addons { .. }, C::Upgrade | C::Other(_)) => Some(Supersede),
        (_, C::Upgrade | C::Other(_)) => None,
    };
    admission.ok_or_else(|| {
        Refusal::new(format!("`agent {}` was interrupted here; first {}", intent.command(), intent.remedy()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const COMMANDS: [Command; 13] = {
        use Command::*;
        [
            Backup,
            Unjournalled,
            Start,
            Addons,
            Renew,
            Bootstrap,
            Join,
            Restore,
            Recover,
            Upgrade,
            Leave,
            Reset,
            Other("adopt"),
        ]
    };

    /// A letter for each of `COMMANDS`: go on, resume, supersede, beside, or `-` for a refusal.
    fn row(lifecycle: &Lifecycle) -> String {
        let letter = |command| match admit(lifecycle, command) {
            Ok(admission) => format!("{admission:?}").remove(0),
            Err(refusal) => {
                assert!(refusal.to_string().contains("agent"), "no way out is named: {refusal}");
                '-'
            }
        };
        COMMANDS.into_iter().map(letter).collect()
    }

    #[test]
    fn every_state_admits_backups_and_renewals_and_a_command_that_ends_it() {
        let restore = |stage| Intent::restore(crate::node::Restoring::of("0123456789")).at(stage);
        for (intent, expected) in [
            (Intent::Bootstrap { has_run: true }, "BBBBBRSS--SS-"),
            (Intent::Join, "BBBBBSRSS-SS-"),
            (Intent::Addons { after: "join".into() }, "BBBRBSSSSSSSS"),
            (restore(Stage::Preparing), "BBSBBSSRS-SS-"),
            (restore(Stage::Placing), "BB-BBSSR--SS-"),
            (Intent::recover().at(Stage::SettingAside), "BBSBBSSSR-SS-"),
            (Intent::recover().at(Stage::Starting), "BB-BBSSSR-SS-"),
            (Intent::Upgrade { is_swapping: true }, "BBBBBSSSSRSS-"),
            (Intent::Leave, "BBSBBSSSS-RS-"),
            (Intent::Reset, "BBSBB-SSS-SR-"),
            (Intent::Renew, "BBBBRSSSS-SS-"),
            (Intent::Other("adopt".into()), "BBBBBSSSS-SSR"),
        ] {
            assert_eq!(row(&Lifecycle::Interrupted(intent.clone())), expected, "{intent:?}");
        }
        assert_eq!(row(&Lifecycle::Stopped), "GGGGGGGGGGGGG");
    }

    #[test]
    fn a_rehearsal_runs_only_on_a_spare_host_and_only_a_reset_ends_it() {
        assert_eq!(row(&Lifecycle::Rehearsal), "-----------G-");
        for (lifecycle, is_admitted) in [
            (Lifecycle::Blank, true),
            (Lifecycle::Rehearsal, true),
            (Lifecycle::Member, false),
            (Lifecycle::Stopped, false),
            (Lifecycle::Interrupted(Intent::Join), false),
            (Lifecycle::Unreadable(Unreadable::Damaged { name: "journal".into(), cause: "empty".into() }), false),
        ] {
            assert_eq!(admit(&lifecycle, Command::Rehearse).is_ok(), is_admitted, "{lifecycle:?}");
        }
    }

    #[test]
    fn a_journal_that_cannot_be_read_is_a_state_and_a_newer_one_is_never_replaced() {
        for (journal, expected) in [("", "BBBBB--SS--S-"), ("{\"version\": 99}", "BBBBB--------")] {
            let root = tempfile::tempdir().unwrap();
            let host = Host::open(root.path()).unwrap();
            host.write(crate::node::journal::PATH, &crate::host::File::private(journal)).unwrap();
            assert_eq!(row(&Lifecycle::read(&host).unwrap()), expected);
        }
    }
}
