//! The two searches: every kill followed by every command, and long histories from seeds.
//!
//! `cargo test` runs a seeded sample of each. `SIM_SEEDS=0..100000` and `SIM_EVERY=1` widen them.

use std::{
    collections::HashSet,
    ops::Range,
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering},
    },
};

use anyhow::{Context, Result};
use fastrand::Rng;

use super::{
    background::in_operation,
    history::{Action, block_on, cluster_of, play, transcript},
    operator::{end_rotation, heal},
    restorable::check_promises,
    rotation::{self, with_secrets},
    world::{Edit, Fault, Happening, When, World, with},
};

pub const COMMANDS: [&str; 15] = [
    "up",
    "bootstrap",
    "join",
    "restore",
    "restore --replace",
    "etcd recover",
    "upgrade",
    "backup",
    "certs renew --all",
    "stop",
    "leave",
    "reset",
    "reset --lose-data",
    "addons",
    "etcd remove cp2",
];
const MOST_FAILURES: usize = 8;
const DEFAULT_SEEDS: &str = "0..12";
const DEFAULT_EVERY: usize = 900;

/// Plays a history and the repair after it. The error has the violation and the transcript.
pub fn outcome(start: &World, history: &[Action]) -> Result<(), (String, String)> {
    outcome_among(start, history, &mut Repaired::new())
}

/// Each start and history whose repair has passed.
type Repaired = HashSet<(*const World, String)>;

/// A last command that changes nothing leaves the state that the history had without it. That is repaired only once.
fn outcome_among(start: &World, history: &[Action], repaired: &mut Repaired) -> Result<(), (String, String)> {
    block_on(async {
        start.fork().enter();
        let playing = async {
            play(history).await?;
            let state = match history {
                [before @ .., Action::Run(..)] if with(|world| world.runs.last().is_some_and(|it| !it.has_changed)) => {
                    before
                }
                all => all,
            };
            let state = (std::ptr::from_ref(start), format!("{state:?}"));
            if !repaired.contains(&state) {
                heal().await.context("while following the remedies")?;
                end_rotation().await.context("while ending the rotation")?;
                repaired.insert(state);
            }
            anyhow::Ok(())
        };
        let played = if start.has_clients { in_operation(playing).await } else { playing.await };
        let result = async {
            played?;
            check_promises().await
        }
        .await;
        result.map_err(|error| (format!("{error:#}"), transcript(std::env::var_os("SIM_EVENTS").is_some())))
    })
}

/// Leaves out actions for as long as a rule is still broken.
fn shortest(start: &World, mut history: Vec<Action>) -> Vec<Action> {
    for index in (0..history.len()).rev() {
        let without = [&history[..index], &history[index + 1..]].concat();
        if outcome(start, &without).is_err() {
            history = without;
        }
    }
    history
}

/// Those that the variable names, as in `0..100`.
pub fn seeds(variable: &str, default: &str) -> Range<usize> {
    let text = std::env::var(variable).unwrap_or(default.into());
    let range = text.split_once("..").and_then(|(first, end)| Some(first.parse().ok()?..end.parse().ok()?));
    range.unwrap_or_else(|| panic!("{variable} is a range such as 0..100"))
}

/// Runs numbered cases on every core, and reports the first few that fail, each at its shortest.
pub fn search<C>(
    name: &str,
    prepare: impl Fn() -> C + Sync,
    case: impl Fn(&C, usize) -> Option<(&World, Vec<Action>)> + Sync,
    numbers: impl Iterator<Item = usize> + Send,
) {
    let first = std::env::var("SIM_FROM").map_or(0, |first| first.parse().expect("SIM_FROM is a number"));
    let (numbers, done) = (Mutex::new(numbers.filter(|number| *number >= first)), AtomicUsize::new(0));
    let failures = Mutex::new(Vec::new());
    let work = || {
        let (prepared, mut repaired) = (prepare(), Repaired::new());
        while failures.lock().unwrap().len() < MOST_FAILURES {
            let Some(number) = numbers.lock().unwrap().next() else { break };
            let Some((start, history)) = case(&prepared, number) else { break };
            if done.fetch_add(1, Ordering::Relaxed) % 200 == 199 {
                println!("{name}: at {number}, with {} failures", failures.lock().unwrap().len());
            }
            if let Err((violation, _)) = outcome_among(start, &history, &mut repaired) {
                println!("{name} {number} fails: {violation}");
                let history = shortest(start, history);
                let (violation, transcript) = outcome(start, &history).err().unwrap_or_default();
                let report = format!(
                    "{name} {number}, on {} hosts: {violation}\n{history:?}\n{transcript}",
                    start.machines.len()
                );
                println!("{report}");
                failures.lock().unwrap().push(number);
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });
    let failures = failures.into_inner().unwrap();
    println!("{name}: {} histories", done.into_inner());
    assert!(failures.is_empty(), "these have failed: {failures:?}");
}

/// An operation, and a cluster in which it has work to do.
struct Operation {
    start: World,
    /// What makes it due.
    setup: Vec<Action>,
    machine: usize,
    line: &'static str,
    effects: usize,
}

fn operations() -> Vec<Operation> {
    let (none, one, two, three) = (cluster_of(0, 1), cluster_of(1, 1), cluster_of(2, 3), cluster_of(3, 3));
    let (edit, off) = (|edit| Action::Happen(Happening::Edit(edit)), |machine| Action::Happen(Happening::Off(machine)));
    let operations = [
        (&none, vec![], 0, "bootstrap"),
        (&two, vec![], 2, "join"),
        (&one, vec![Action::Happen(Happening::LoseDisk(0))], 0, "restore"),
        (&one, vec![], 0, "restore --replace"),
        (&three, vec![off(1), off(2)], 0, "etcd recover"),
        (&one, vec![edit(Edit::Version), edit(Edit::Flags)], 0, "upgrade"),
        (&three, vec![edit(Edit::Version), edit(Edit::Flags)], 1, "upgrade"),
        (&three, vec![edit(Edit::BadFlag), edit(Edit::Flags)], 1, "upgrade"),
        (&three, vec![], 1, "certs renew --all"),
        (&three, vec![], 1, "backup"),
        (&three, vec![], 0, "stop"),
        (&three, vec![Action::Run(1, "stop")], 1, "up"),
        (&three, vec![], 0, "leave"),
        (&three, vec![], 1, "reset"),
        (&one, vec![], 0, "reset --lose-data"),
        (&three, vec![off(1)], 0, "etcd remove cp2"),
        (&three, vec![], 0, "etcd defrag"),
        (&three, vec![Action::Happen(Happening::NoSpace(1))], 0, "etcd defrag"),
        (&three, vec![Action::Happen(Happening::Corruption(1))], 1, "leave"),
        (&one, vec![Action::Happen(Happening::Corruption(0)), Action::Run(0, "backup")], 0, "restore --replace"),
    ];
    let measure = |(start, setup, machine, line): (&World, Vec<Action>, usize, &'static str)| {
        let effects = block_on(async {
            start.fork().enter();
            play(&[&setup[..], &[Action::Run(machine, line)]].concat()).await.unwrap();
            with(|world| world.runs.last().unwrap().effects)
        });
        assert!(effects > 1, "`agent {line}` has nothing to do: {}", transcript(true));
        Operation { start: start.clone(), setup, machine, line, effects }
    };
    operations.map(measure).into()
}

/// The cases are numbered through the operations, their effects, the next commands and the two configs.
fn pair(operations: &[Operation], number: usize) -> Option<(&World, Vec<Action>)> {
    let (is_edited, next) = (number % 2 == 1, COMMANDS[number / 2 % COMMANDS.len()]);
    let mut kills =
        operations.iter().flat_map(|operation| (1..=operation.effects).map(move |effect| (operation, effect)));
    let (Operation { start, setup, machine, line, .. }, effect) = kills.nth(number / 2 / COMMANDS.len())?;
    let mut history = [&setup[..], &[Action::Disturbed(*machine, line, When::Effect(effect), Fault::Kill)]].concat();
    history.extend(is_edited.then_some(Action::Happen(Happening::Edit(Edit::BadFlag))));
    history.extend([Action::Wait(2), Action::Run(*machine, next)]);
    Some((start, history))
}

#[test]
fn every_operation_killed_at_every_effect_and_followed_by_every_command() {
    let every = std::env::var("SIM_EVERY").map_or(DEFAULT_EVERY, |every| every.parse().expect("SIM_EVERY is a number"));
    let mut chance = Rng::with_seed(every as u64);
    let numbers = (0..).map(move |block| block * every + chance.usize(..every));
    search("pair", operations, |operations, number| pair(operations, number), numbers);
}

pub fn happening(chance: &mut Rng, hosts: usize) -> Happening {
    let machine = chance.usize(..hosts);
    match chance.u8(..24) {
        0..2 => Happening::Off(machine),
        2..4 => Happening::Reboot(machine),
        4..6 => Happening::Cut(machine),
        6..9 => Happening::Recovery,
        9..12 => Happening::Stall(machine),
        12 => Happening::FillDisk(machine),
        13..15 => Happening::LoseLease,
        15 => Happening::LoseDisk(machine),
        16 => Happening::DamageDatabase(machine),
        17..19 => Happening::NoSpace(machine),
        19..21 => Happening::Corruption(machine),
        _ => Happening::Edit(chance.choice([Edit::Flags, Edit::Version, Edit::BadFlag, Edit::Endpoint]).unwrap()),
    }
}

pub fn action(chance: &mut Rng, start: &World) -> Action {
    let hosts = start.machines.len();
    let command = |chance: &mut Rng| {
        let lines = match start.has_secrets && chance.bool() {
            true => rotation::COMMANDS.to_vec(),
            false => [&COMMANDS[..], &["stop --lose-quorum", "upgrade", "up", "join", "stop", "etcd defrag"]].concat(),
        };
        (chance.usize(..hosts), chance.choice(lines).unwrap())
    };
    let ((machine, line), (other, other_line)) = (command(chance), command(chance));
    let is_elsewhere = other != machine;
    match chance.u8(..20) {
        0..5 => Action::Happen(happening(chance, hosts)),
        5..8 => Action::Disturbed(machine, line, When::Effect(chance.usize(1..50)), Fault::Kill),
        8..12 => Action::Disturbed(
            machine,
            line,
            When::NthStep(chance.usize(1..10)),
            Fault::Happens(happening(chance, hosts)),
        ),
        12 => Action::Disturbed(machine, line, When::Asking, Fault::Happens(happening(chance, hosts))),
        13 if is_elsewhere => {
            Action::Disturbed(machine, line, When::NthStep(chance.usize(1..8)), Fault::SuspendFor(other, other_line))
        }
        14 if is_elsewhere => Action::Together([(machine, line), (other, other_line)]),
        15 => Action::Wait(chance.u64(1..30)),
        _ => Action::Run(machine, line),
    }
}

#[test]
fn seeded_histories_with_stalls_partitions_reboots_alarms_and_rotations() {
    const STARTS: [fn() -> World; 7] = [
        || cluster_of(3, 3),
        || cluster_of(2, 3),
        || with_secrets(3),
        || cluster_of(5, 5),
        || cluster_of(1, 1),
        || with_secrets(1),
        rotation::half_switched,
    ];
    fn case(starts: &[World; STARTS.len()], seed: usize) -> Option<(&World, Vec<Action>)> {
        let (start, mut chance) = (&starts[seed % starts.len()], Rng::with_seed(seed as u64));
        Some((start, (0..chance.usize(4..12)).map(|_| action(&mut chance, start)).collect()))
    }
    search("seed", || STARTS.map(|start| start()), case, seeds("SIM_SEEDS", DEFAULT_SEEDS));
}
