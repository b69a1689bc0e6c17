//! Histories in which hosts repair themselves, beside damage, faults and the operator's own commands.
//!
//! Each history has a time in which the real service runs on every host. `agent repair` is also run on any host at any
//! moment, where the service would have waited.

use fastrand::Rng;

use super::{
    explore::{action, happening, outcome, search, seeds},
    history::{Action, block_on, cluster_of, play, run, transcript},
    world::{Fault, Happening, When, World, with},
};

const REPAIR: &str = "repair";
/// In which a damaged member must be replaced.
const HEALING_SECONDS: u64 = 180;

fn damage(chance: &mut Rng, machine: usize) -> Action {
    Action::Happen(if chance.bool() { Happening::DamageDatabase(machine) } else { Happening::AlterValue(machine) })
}

fn history(chance: &mut Rng, start: &World) -> Vec<Action> {
    let hosts = start.machines.len();
    let damaged = chance.usize(..hosts);
    let mut history = vec![damage(chance, damaged), Action::Wait(2)];
    for _ in 0..chance.usize(1..5) {
        let (other, when) = ((damaged + chance.usize(1..hosts)) % hosts, When::NthStep(chance.usize(1..14)));
        let line =
            chance.choice([REPAIR, "maintenance begin", "certs renew --all", "stop", "leave", "upgrade"]).unwrap();
        history.push(match chance.u8(..12) {
            0..2 => Action::Disturbed(damaged, REPAIR, When::Effect(chance.usize(1..60)), Fault::Kill),
            2..4 => Action::Disturbed(damaged, REPAIR, when, Fault::Happens(happening(chance, hosts))),
            4 => Action::Disturbed(damaged, REPAIR, when, Fault::SuspendFor(other, line)),
            5 => Action::Together([(damaged, REPAIR), (other, line)]),
            6 => damage(chance, other),
            7 => Action::Run(other, line),
            8 => action(chance, start),
            _ => Action::Run(damaged, REPAIR),
        });
    }
    let fault = match chance.u8(..4) {
        0 => None,
        1 => Some((When::Effect(chance.usize(1..60)), Fault::Kill)),
        _ => Some((When::NthStep(chance.usize(1..14)), Fault::Happens(happening(chance, hosts)))),
    };
    history.insert(chance.usize(2..4), Action::Unattended(chance.u64(35..100), fault));
    history
}

#[test]
fn seeded_histories_with_hosts_that_repair_themselves() {
    fn case(starts: &[World; 2], seed: usize) -> Option<(&World, Vec<Action>)> {
        let start = &starts[usize::from(seed % 5 == 4)];
        Some((start, history(&mut Rng::with_seed(seed as u64), start)))
    }
    search("repair", || [cluster_of(3, 3), cluster_of(5, 5)], case, seeds("SIM_REPAIR_SEEDS", "0..4"));
}

#[test]
fn a_repair_that_is_killed_is_finished_by_the_next_with_no_operator() {
    let start = cluster_of(3, 3);
    for (effect, cause) in
        (1..60).step_by(15).zip([Happening::DamageDatabase(1), Happening::AlterValue(1)].into_iter().cycle())
    {
        block_on(async {
            start.fork().enter();
            let before = with(|world| world.machines[1].member);
            let killed = Action::Disturbed(1, REPAIR, When::Effect(effect), Fault::Kill);
            play(&[Action::Happen(cause), Action::Wait(2), killed, Action::Wait(20), Action::Run(1, REPAIR)])
                .await
                .unwrap();
            let status = run(0, "status", None).await.unwrap();
            let is_new = with(|world| world.machines[1].member.is_some_and(|own| Some(own) != before));
            assert!(
                is_new && status.code == Some(0),
                "{cause:?} at {effect}: {}\n{}",
                status.json["faults"],
                transcript(false)
            );
        });
    }
}

#[test]
fn the_service_heals_one_damaged_member_in_time_and_leaves_two_alone() {
    let (start, kill) = (cluster_of(3, 3), Some((When::Effect(12), Fault::Kill)));
    for (causes, fault, replaced) in [
        (vec![Happening::DamageDatabase(1)], None, 1),
        (vec![Happening::AlterValue(0)], None, 1),
        (vec![Happening::DamageDatabase(2)], kill, 1),
        (vec![Happening::DamageDatabase(1), Happening::DamageDatabase(2)], None, 0),
    ] {
        block_on(async {
            start.fork().enter();
            let members = || with(|world| Vec::from_iter(world.machines.iter().map(|machine| machine.member)));
            let before = members();
            causes.iter().for_each(|cause| with(|world| world.happen(*cause)));
            play(&[Action::Unattended(HEALING_SECONDS, fault)]).await.unwrap();
            let new = members().into_iter().filter(|member| member.is_some() && !before.contains(member)).count();
            let is_healthy = run(0, "status", None).await.unwrap().code == Some(0);
            assert_eq!((new, is_healthy), (replaced, replaced == 1), "{causes:?}\n{}", transcript(false));
        });
    }
}

#[test]
fn no_other_member_goes_down_during_a_maintenance() {
    let start = cluster_of(3, 3);
    let begun = [Action::Run(1, "maintenance begin"), Action::Happen(Happening::Reboot(1)), Action::Run(1, "up")];
    block_on(async {
        start.fork().enter();
        play(&begun).await.unwrap();
        with(|world| world.happen(Happening::AlterValue(0)));
        for line in [REPAIR, "certs renew --all", "stop", "leave", "upgrade", "etcd defrag", "maintenance begin"] {
            let refused = run(0, line, None).await.unwrap();
            assert!(refused.code == Some(3) && refused.message.contains("in maintenance"), "{}", transcript(false));
        }
        for (machine, line) in [(1, "maintenance end"), (0, REPAIR)] {
            assert_eq!(run(machine, line, None).await.unwrap().code, Some(0), "{}", transcript(false));
        }
    });
    outcome(&start, &begun).unwrap();
}
