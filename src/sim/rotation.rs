//! Each run of a rotation is killed at each step, and followed by each command or by the loss of a host.
//!
//! `cargo test` plays a seeded sample. `SIM_EVERY=1` plays all, and `SIM_EFFECTS=1` kills after each effect instead.

use fastrand::Rng;

use super::{
    explore::{self, outcome, search},
    history::{Action, block_on, cluster_of, play, run, transcript, wait},
    world::{Fault, Happening, When, World, with},
};
use crate::{config::paths, pki};

const DEFAULT_EVERY: usize = 1200;
const GO_ON: &str = "rotate --no-wait";
const BEGIN: &str = "rotate all --no-wait";
const FINISH: &str = "rotate finish --no-wait";
const ABORT: &str = "rotate abort --no-wait";
/// For the seeded histories. Going on is the most common.
pub const COMMANDS: [&str; 7] = [BEGIN, BEGIN, GO_ON, GO_ON, GO_ON, FINISH, ABORT];
/// The second and the third host ask for the new keys, and the first seals them.
const UNTIL_HALF_SWITCHED: [(usize, &str); 7] =
    [(0, BEGIN), (1, GO_ON), (2, GO_ON), (0, GO_ON), (1, GO_ON), (2, GO_ON), (0, GO_ON)];

/// A run, and the world just before it.
struct Turn {
    start: World,
    machine: usize,
    line: &'static str,
    moments: Vec<When>,
}

pub fn with_secrets(hosts: usize) -> World {
    let start = cluster_of(hosts, hosts);
    block_on(async {
        start.fork().enter();
        with(|world| world.has_secrets = true);
        // The pods read their keys as they start.
        (0..hosts).for_each(|machine| with(|world| world.happen(Happening::Reboot(machine))));
        wait(30).await;
        with(|world| world.store_secret(0, "written-once"));
        play(&[Action::Run(0, "backup")]).await.unwrap();
        World::leave()
    })
}

/// Returns the world after them too.
fn turns(mut start: World, runs: &[(usize, &'static str)]) -> (Vec<Turn>, World) {
    let mut turns = Vec::new();
    for &(machine, line) in runs {
        let (run, after) = block_on(async {
            start.fork().enter();
            play(&[Action::Run(machine, line)]).await.unwrap_or_else(|error| panic!("{error:#}\n{}", transcript(true)));
            let run = with(|world| world.runs[0].clone());
            assert!(run.effects > 0 && run.log.last().unwrap().starts_with("exit 0"), "{}", transcript(true));
            (run, World::leave())
        });
        let moments = match std::env::var_os("SIM_EFFECTS") {
            Some(_) => (1..=run.effects).map(When::Effect).collect(),
            None => (1..=run.steps.len()).map(When::NthStep).collect(),
        };
        turns.push(Turn { start: std::mem::replace(&mut start, after), machine, line, moments });
    }
    (turns, start)
}

/// One of three hosts uses the new keys.
pub fn half_switched() -> World {
    turns(with_secrets(3), &UNTIL_HALF_SWITCHED).1
}

fn all_turns() -> Vec<Turn> {
    let (alone, switched_alone) = turns(with_secrets(1), &[(0, BEGIN)]);
    let (first, half_switched) = turns(with_secrets(3), &UNTIL_HALF_SWITCHED);
    let rest = [(1, GO_ON), (0, GO_ON), (2, GO_ON), (0, FINISH), (1, GO_ON), (2, GO_ON)];
    let back = [(2, ABORT), (0, GO_ON), (1, GO_ON), (0, GO_ON), (2, GO_ON), (1, ABORT), (0, GO_ON), (2, GO_ON)];
    let ends = [
        (&half_switched, &rest[..]),
        (&half_switched, &back),
        (&switched_alone, &[(0, FINISH)]),
        (&switched_alone, &[(0, ABORT)]),
    ];
    alone
        .into_iter()
        .chain(first)
        .chain(ends.into_iter().flat_map(|(start, runs)| turns(start.clone(), runs).0))
        .collect()
}

fn sequels(turn: &Turn) -> Vec<Action> {
    let (own, other) = (turn.machine, (turn.machine + 1) % turn.start.machines.len());
    let commands =
        explore::COMMANDS.into_iter().chain([BEGIN, FINISH, ABORT, "rotate finish --now --no-wait", "certs extend-ca"]);
    let elsewhere = [GO_ON, ABORT, FINISH].map(|line| Action::Run(other, line));
    let losses = [Happening::LoseDisk(own), Happening::LoseDisk(other), Happening::Reboot(own)].map(Action::Happen);
    commands.map(|line| Action::Run(own, line)).chain(elsewhere).chain(losses).collect()
}

#[test]
fn a_rotation_killed_at_every_step_and_followed_by_every_command_or_a_lost_host() {
    let every = std::env::var("SIM_EVERY").map_or(DEFAULT_EVERY, |every| every.parse().expect("SIM_EVERY is a number"));
    let mut chance = Rng::with_seed(every as u64);
    fn case(turns: &[Turn], number: usize) -> Option<(&World, Vec<Action>)> {
        let count = sequels(&turns[0]).len();
        let (turn, when) =
            turns.iter().flat_map(|turn| turn.moments.iter().map(move |when| (turn, *when))).nth(number / count)?;
        let killed = Action::Disturbed(turn.machine, turn.line, when, Fault::Kill);
        Some((&turn.start, vec![killed, Action::Wait(2), sequels(turn)[number % count]]))
    }
    search(
        "rotation",
        all_turns,
        |turns, number| case(turns, number),
        (0..).map(move |block| block * every + chance.usize(..every)),
    );
}

fn ca(world: &World) -> Vec<u8> {
    world.machines[0].host.require(paths::CA_CERT).unwrap()
}

fn passes(start: &World, history: &[Action]) {
    outcome(start, history).unwrap_or_else(|(violation, transcript)| panic!("{violation}\n{transcript}"));
}

#[test]
fn an_older_backup_gets_todays_keys_unless_its_own_are_asked_for() {
    let start = with_secrets(1);
    let first = start.backups.iter().flatten().last().unwrap().listed["id"].as_str().unwrap().to_owned();
    let (old, (_, finished)) = (ca(&start), turns(start.clone(), &[(0, BEGIN), (0, FINISH)]));
    for (flag, expected) in [("", ca(&finished)), (" --old-keys", old)] {
        let line = format!("restore --replace --snapshot {first}{flag}").leak();
        let killed =
            Action::Disturbed(0, line, When::Step("await-pods", crate::base::events::State::Started), Fault::Kill);
        let (run, lost) = (Action::Run(0, line), Action::Happen(Happening::LoseDisk(0)));
        for history in [&[run][..], &[killed, Action::Run(0, "up")], &[run, run], &[run, lost, run]] {
            passes(&finished, history);
            assert!(with(|world| ca(world)) == expected, "{}", transcript(false));
            assert_eq!(transcript(true).contains("Retired credentials work again"), !flag.is_empty());
        }
    }
}

#[test]
fn no_key_from_before_opens_what_etcd_holds_of_a_rotation() {
    let start = with_secrets(3);
    let stolen = pki::sealing_key(&pki::read(&start.machines[0].host).unwrap()).unwrap();
    let (_, sealed) = turns(start, &UNTIL_HALF_SWITCHED[..4]);
    let record = &sealed.clusters[&sealed.current.unwrap()].committed.keys["/controlplane-agent/rotations/current"];
    let record: serde_json::Value = serde_json::from_slice(&record.value).unwrap();
    assert_eq!((&record["version"], &record["sealedKeys"]), (&2.into(), &serde_json::Value::Null));
    let parcels =
        Vec::from_iter(record["handover"]["sealed"].as_object().unwrap().values().filter_map(|it| it.as_str()));
    assert_eq!(parcels.len(), 3);
    for bytes in parcels.iter().map(|text| hex::decode(text).unwrap()) {
        assert!(pki::unseal(&stolen, &bytes).is_err() && pki::unseal(&stolen, &bytes[32..]).is_err());
    }
    let own = pki::OneTimeKey::load(&sealed.machines[1].host, record["rotation"]["id"].as_str().unwrap());
    let own = own.unwrap().unwrap();
    assert_eq!(parcels.iter().filter(|text| own.open(text).is_ok()).count(), 1);
}

#[test]
fn a_rotation_whose_only_copy_of_the_new_keys_is_lost_can_be_aborted() {
    let (_, begun) = turns(with_secrets(3), &UNTIL_HALF_SWITCHED[..2]);
    let lost = [Action::Happen(Happening::LoseDisk(0)), Action::Wait(60), Action::Run(1, "etcd remove cp1")];
    passes(&begun, &[&lost[..], &[Action::Run(1, GO_ON)]].concat());
    assert!(transcript(true).contains("the only host that had the new keys is gone"), "{}", transcript(true));
}

#[test]
fn finish_fails_and_status_has_a_fault_while_a_host_takes_an_old_key() {
    let (_, switched) = turns(half_switched(), &[(1, GO_ON), (0, GO_ON), (2, GO_ON)]);
    block_on(async {
        switched.fork().enter();
        let finish = run(0, "rotate finish --now", None).await.unwrap();
        assert!(finish.code == Some(1) && finish.message.contains("etcd on cp2 accepts"), "{}", finish.message);
        let faults = run(0, "status", None).await.unwrap().json["faults"].to_string();
        assert!(faults.contains("the API server on cp3 accepts a credential of the dropped ca"), "{faults}");
        for machine in [1, 2, 0, 1] {
            run(machine, GO_ON, None).await.unwrap();
        }
        let finish = run(0, "rotate finish", None).await.unwrap();
        assert!(finish.json["summary"].to_string().contains("no longer work"), "{}", transcript(true));
        assert_eq!(run(0, "status", None).await.unwrap().json["faults"], serde_json::json!([]));
    });
}

#[test]
fn the_end_of_a_rotation_sees_a_credential_of_each_dropped_key_refused() {
    let (_, finished) = turns(with_secrets(1), &[(0, BEGIN), (0, FINISH)]);
    let log = &finished.runs[0].log;
    let refusals = log.iter().filter(|event| event.contains("a credential of the dropped"));
    // The three CAs and the key for tokens.
    assert_eq!(refusals.count(), 4, "{log:#?}");
}

#[test]
fn the_answer_to_a_leak_goes_on_after_a_kill_and_rotates_once() {
    const LEAKED: &str = "rotate --leaked --keep-repository";
    let start = with_secrets(1);
    for step in ["begin-rotation", "swap", "review-audit-log", "renew-stream"] {
        block_on(async {
            start.fork().enter();
            run(0, LEAKED, Some((When::Step(step, crate::base::events::State::Done), Fault::Kill))).await.unwrap();
            wait(20).await;
            let rerun = run(0, LEAKED, None).await.unwrap();
            assert!(rerun.json["summary"].to_string().contains("no longer work"), "{}", transcript(true));
            assert!(!rerun.json["steps"].to_string().contains("begin-rotation"), "{step}");
            assert!(!pki::share_a_ca(&ca(&start), &with(|world| ca(world))));
        });
    }
}
