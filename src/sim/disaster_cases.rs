//! Histories of the search for disasters that once went wrong.

use super::{
    disasters::{PLAIN, STREAMING, Start},
    explore::outcome,
    history::Action::{self, *},
    losses::Loss,
    world::{Edit, Happening::*, with},
};

/// On one member. Returns the exit code of each run of that command.
fn exit_codes(edits: &'static [Edit], history: &[Action], command: &str) -> Vec<Option<u8>> {
    if let Err((violation, transcript)) = outcome(&Start { members: 1, edits }.world(), history) {
        panic!("{violation}\n{transcript}");
    }
    with(|world| world.runs.iter().filter(|run| run.line.starts_with(command)).map(|run| run.exit_code).collect())
}

#[test]
fn a_failed_backup_counts_until_the_next_good_one_whatever_the_clock_says() {
    for seconds in [-3600, 3600] {
        let failure = [Happen(SetClock(0, seconds)), Happen(RepositoryDown), Run(0, "backup"), Happen(Recovery)];
        let history = [&failure[..], &[Run(0, "status"), Run(0, "backup"), Run(0, "status")]].concat();
        assert_eq!(exit_codes(PLAIN, &history, "status")[..2], [Some(1), Some(0)], "{seconds} s");
    }
}

#[test]
fn a_time_just_after_a_gap_is_not_taken_for_the_quiet_end_of_the_stream() {
    let history = [Wait(8), Happen(Lose(Loss::Segment(2))), Happen(LoseDisk(0)), RestoreMoment(0, 99)];
    assert_eq!(exit_codes(STREAMING, &history, "restore --at"), [Some(3)]);
}

#[test]
fn the_stream_stays_whole_while_nothing_disturbs_it() {
    let history = [Wait(15), Run(0, "backup"), Wait(15), Run(0, "status")];
    assert_eq!(exit_codes(STREAMING, &history, "status")[0], Some(0));
    let streams = with(|world| {
        std::collections::BTreeSet::from_iter(world.ledger.segments.keys().map(|it| super::ledger::stream_of(it))).len()
    });
    assert_eq!(streams, 1);
}
