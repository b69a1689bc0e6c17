//! Histories that once went wrong. Each must keep every rule, and end with the exit code that is given.

use super::{
    explore::outcome,
    history::{
        Action::{self, *},
        block_on, cluster_of, play, run, transcript,
    },
    world::{
        Edit::*,
        Fault::*,
        Happening::{self, *},
        When, with,
    },
};
use crate::base::events::State;

fn edit(edit: super::world::Edit) -> Action {
    Happen(Happening::Edit(edit))
}

fn killed(machine: usize, line: &'static str, step: &'static str, state: State) -> Action {
    Disturbed(machine, line, When::Step(step, state), Kill)
}

fn check(members: usize, history: &[Action], code: u8) {
    let start = cluster_of(members, members);
    if let Err((violation, transcript)) = outcome(&start, history) {
        panic!("{violation}\n{transcript}");
    }
    block_on(async {
        start.fork().enter();
        play(history).await.unwrap();
    });
    let ending = with(|world| world.runs.last().unwrap().log.last().unwrap().clone());
    assert!(ending.starts_with(&format!("exit {code}")), "{}", transcript(false));
}

#[test]
fn an_abandoned_restore_does_not_block_an_upgrade() {
    check(1, &[killed(0, "restore --replace", "stop", State::Done), Run(0, "up"), edit(Flags), Run(0, "upgrade")], 0);
}

#[test]
fn a_restore_after_an_abandoned_one_does_not_take_the_old_backup() {
    let abandoned = killed(0, "restore --replace", "stop", State::Started);
    check(1, &[abandoned, Run(0, "up"), Run(0, "backup"), Run(0, "restore --replace")], 0);
    check(1, &[abandoned, Run(0, "backup"), Run(0, "restore --replace")], 3);
}

#[test]
fn up_finishes_an_operation_with_the_config_that_it_had() {
    check(1, &[killed(0, "restore --replace", "swap", State::Started), edit(BadFlag), Run(0, "up")], 0);
    check(3, &[edit(Flags), killed(1, "upgrade", "swap", State::Done), edit(BadFlag), Run(1, "up")], 0);
}

#[test]
fn a_backup_after_half_a_swap_holds_the_config_that_ran() {
    let start = cluster_of(1, 1);
    for effect in 8..24 {
        let killed = Disturbed(0, "upgrade", When::Effect(effect), Kill);
        outcome(&start, &[edit(BadFlag), killed, Wait(2), Run(0, "backup")]).unwrap();
    }
}

#[test]
fn a_host_that_has_left_takes_no_backup() {
    check(2, &[Run(1, "leave"), Run(1, "backup")], 3);
}

#[test]
fn a_backup_holds_no_config_that_never_ran() {
    check(1, &[edit(BadFlag), Run(0, "backup")], 0);
    check(1, &[edit(BadFlag), killed(0, "upgrade", "swap", State::Done), Wait(5), Run(0, "backup")], 0);
}

#[test]
fn backups_go_on_without_a_quorum_and_from_a_stopped_host() {
    check(3, &[Happen(Off(1)), Happen(Off(2)), Run(0, "backup")], 0);
    check(3, &[Run(0, "stop"), Run(0, "backup")], 0);
}

#[test]
fn the_advice_replaces_a_damaged_member() {
    check(3, &[Happen(DamageDatabase(2)), Run(2, "up")], 3);
}

#[test]
fn recover_refuses_damaged_data_before_it_stops_the_host() {
    check(1, &[Happen(DamageDatabase(0)), Run(0, "etcd recover")], 3);
}

#[test]
fn an_edited_data_folder_does_not_hide_the_last_copy_from_reset() {
    check(1, &[edit(DataDir), Run(0, "reset"), Run(0, "reset")], 3);
}

#[test]
fn a_run_that_has_lost_its_lock_stops_no_member() {
    let suspended = Disturbed(2, "stop", When::Step("stop", State::Started), SuspendFor(1, "stop"));
    check(3, &[suspended, Run(0, "backup")], 0);
}

#[test]
fn recover_looks_again_after_its_question() {
    check(3, &[Happen(Cut(1)), Happen(Cut(2)), Disturbed(0, "etcd recover", When::Asking, Happens(Recovery))], 3);
}

#[test]
fn recover_starts_what_was_running() {
    check(2, &[edit(BadFlag), Happen(Off(1)), Run(0, "etcd recover")], 0);
}

#[test]
fn recover_sends_the_operator_to_the_member_that_still_runs() {
    check(2, &[Happen(DamageDatabase(0)), Run(0, "etcd recover")], 3);
    check(3, &[Run(0, "etcd remove cp2"), Happen(LoseDisk(0)), Run(1, "etcd recover")], 3);
}

#[test]
fn a_killed_recovery_is_given_up_or_finished() {
    check(2, &[Happen(Cut(1)), killed(0, "etcd recover", "stop", State::Done), Happen(Recovery), Run(0, "up")], 0);
    check(2, &[Happen(Off(1)), killed(0, "etcd recover", "set-data-aside", State::Done), Run(0, "up")], 0);
}

#[test]
fn a_renewal_keeps_the_endpoint_in_use() {
    check(1, &[edit(Endpoint), Run(0, "upgrade"), Run(0, "certs renew")], 0);
}

#[test]
fn placed_data_that_was_damaged_is_replaced_when_asked() {
    let restore = [killed(0, "restore --replace", "swap", State::Done), Happen(DamageDatabase(0))];
    check(1, &[&restore[..], &[Run(0, "up")]].concat(), 3);
    check(1, &[&restore[..], &[Run(0, "restore --replace")]].concat(), 0);
    let recover = killed(0, "etcd recover", "swap", State::Done);
    check(2, &[Happen(LoseDisk(1)), recover, Happen(DamageDatabase(0)), Run(0, "etcd recover")], 3);
}

#[test]
fn a_restore_sees_members_that_come_back_while_it_prepares() {
    for step in ["apply-sysctls", "unpack-snapshot", "confirm-alone"] {
        let restore = Disturbed(0, "restore --replace", When::Step(step, State::Started), Happens(Recovery));
        check(3, &[Happen(Cut(1)), Happen(Cut(2)), restore], 1);
        assert!(transcript(false).contains("confirm-alone] exit 1 etcd still answers"), "{}", transcript(false));
    }
    check(3, &[Happen(Cut(1)), Run(0, "restore --replace")], 3);
}

#[test]
fn up_finishes_a_run_that_was_killed_among_its_keys() {
    let effects = if std::env::var_os("SIM_EVERY").is_some() { 1..90 } else { 44..49 };
    for (start, machine, line) in
        [(cluster_of(1, 1), 0, "restore"), (cluster_of(2, 3), 2, "join"), (cluster_of(0, 1), 0, "bootstrap")]
    {
        for effect in effects.clone() {
            let kill = Disturbed(machine, line, When::Effect(effect), Kill);
            let refusal = block_on(async {
                start.fork().enter();
                play(&[Happen(LoseDisk(machine)), kill, Wait(2)]).await.unwrap();
                let is_in_swap = with(|world| world.runs.last().unwrap().steps.contains(&"swap"));
                let up = run(machine, "up", None).await.unwrap();
                (is_in_swap && up.code != Some(0)).then_some(up.message)
            });
            assert_eq!(refusal, None, "{line}, effect {effect}: {}", transcript(false));
        }
    }
}

#[test]
fn a_restore_may_move_the_endpoint() {
    check(1, &[edit(Endpoint), Run(0, "restore --replace")], 0);
}

#[test]
fn hosts_join_a_restore_of_any_backup_from_after_the_endpoint_has_moved() {
    let (restore, join) = (Run(0, "restore --replace"), Run(1, "join"));
    let moved = [Run(1, "leave"), Run(0, "backup"), edit(Endpoint)];
    check(2, &[&moved[..], &[restore, restore, join]].concat(), 0);
    let unpublished = killed(0, "restore --replace", "publish", State::Started);
    check(2, &[&moved[..], &[unpublished, Wait(20), Run(0, "backup"), Happen(LoseDisk(0)), restore, join]].concat(), 0);
}

#[test]
fn a_backup_from_the_middle_of_a_rollout_restores_with_records_that_fit_its_files() {
    let has_the_new_flag = || {
        let path = "/api/v1/namespaces/kube-system/configmaps/kubeadm-config";
        with(|world| world.object(world.current.unwrap(), path)).unwrap().to_string().contains("max-wals")
    };
    let unpublished = killed(0, "upgrade", "publish", State::Started);
    let new_files_old_records = vec![edit(Flags), unpublished, Wait(20), Run(0, "backup")];
    let old_files_new_records = vec![edit(Flags), Run(1, "upgrade"), Run(0, "backup")];
    let start = cluster_of(2, 2);
    for (history, are_files_new) in [(new_files_old_records, true), (old_files_new_records, false)] {
        block_on(async {
            start.fork().enter();
            play(&history).await.unwrap();
            assert_ne!(has_the_new_flag(), are_files_new, "{}", transcript(false));
            // The restore gets the backup's own config, so only the rollout's record shows the difference.
            with(|world| {
                world.edits.retain(|edit| are_files_new || *edit != Flags);
                world.write_configs();
            });
            play(&[Happen(LoseDisk(0)), Happen(LoseDisk(1)), Run(0, "restore")]).await.unwrap();
            assert_eq!(has_the_new_flag(), are_files_new, "{}", transcript(false));
        });
    }
}

#[test]
fn files_that_a_killed_restore_wrote_and_did_not_record_are_no_lasting_fault() {
    let start = cluster_of(1, 1);
    for effect in 45..55 {
        let restore = Disturbed(0, "restore --replace", When::Effect(effect), Kill);
        outcome(&start, &[restore, Disturbed(0, "reset --lose-data", When::Effect(8), Kill)]).unwrap();
    }
}

#[test]
fn a_backup_with_an_unreadable_rollout_record_restores() {
    let start = cluster_of(1, 1);
    block_on(async {
        start.fork().enter();
        with(|world| {
            let cluster = world.current.unwrap();
            let key =
                world.clusters[&cluster].committed.keys.keys().find(|key| key.ends_with("rollouts/current")).cloned();
            world.store(cluster, &key.unwrap(), &serde_json::json!({"version": 1}));
        });
        play(&[Run(0, "backup"), Run(0, "restore --replace")]).await.unwrap();
    });
    let endings = with(|world| Vec::from_iter(world.runs.iter().map(|run| run.log.last().unwrap().clone())));
    assert!(endings.iter().rev().take(2).all(|ending| ending.starts_with("exit 0")), "{}", transcript(false));
}

#[test]
fn a_rollback_goes_back_one_change() {
    let killed_late = killed(0, "upgrade", "swap", State::Done);
    check(
        1,
        &[
            edit(Version),
            killed_late,
            Wait(5),
            Run(0, "backup"),
            Run(0, "restore --replace"),
            edit(BadFlag),
            Run(0, "upgrade"),
        ],
        1,
    );
}

#[test]
fn a_stall_does_not_let_stop_take_the_quorum() {
    check(2, &[Happen(Stall(1)), Run(1, "stop")], 3);
    check(2, &[Happen(Stall(0)), Run(1, "stop")], 3);
}

#[test]
fn a_stall_does_not_let_reset_erase_a_voter() {
    check(2, &[Happen(Stall(0)), Run(1, "reset --yes --lose-data")], 0);
    check(2, &[Happen(Cut(0)), Run(1, "reset --yes --lose-data")], 3);
}

/// cp2 is cut off, recovers alone, and is stopped. The other two have gone on all the while.
const RECOVERED_BY_MISTAKE: [Action; 5] =
    [Happen(Cut(1)), Run(1, "etcd recover"), Run(1, "stop --lose-quorum"), Happen(Recovery), Wait(10)];

#[test]
fn a_stopped_host_with_the_later_data_names_the_hosts_to_stop() {
    for line in ["up", "join"] {
        check(3, &[&RECOVERED_BY_MISTAKE[..], &[Run(1, line)]].concat(), 3);
        assert!(transcript(false).contains("than the cluster that answers on cp1, cp3"), "{}", transcript(false));
    }
}

#[test]
fn the_runbook_keeps_the_older_of_two_clusters() {
    let stop = |machine| Run(machine, "stop --lose-quorum");
    let runbook = [stop(2), stop(0), Run(0, "etcd recover"), Run(2, "join"), Run(1, "join")];
    check(3, &[&RECOVERED_BY_MISTAKE[..], &runbook].concat(), 0);
}
