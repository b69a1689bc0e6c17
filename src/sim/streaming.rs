//! Seeded histories of the continuous backup: `agent serve` runs on three hosts while they fail, and then moments are
//! restored. `SIM_STREAM_SEEDS=0..1000` widens the search.

use std::{cell::RefCell, time::Duration};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use jiff::{SignedDuration, Timestamp};
use tokio::time::sleep;

use super::{
    background::with_services,
    explore::seeds,
    history::{block_on, cluster_of, run, transcript, wait},
    operator::heal,
    restorable::check_promises,
    world::{Edit, Fault, Happening, When, World, with},
};
use crate::etcd::streams::STREAMER;

const DEFAULT_SEEDS: &str = "0..3";
const HOSTS: usize = 3;

/// Each acknowledged write: its time, its cluster and its revision.
type Writes = RefCell<Vec<(Timestamp, u64, i64)>>;

async fn write_for(seconds: u64, writes: &Writes) {
    for _ in 0..seconds * 3 {
        sleep(Duration::from_millis(333)).await;
        with(|world| {
            world.write();
            let cluster = world.current.filter(|it| world.clusters[it].leader.is_some())?;
            writes.borrow_mut().push((world.now(), cluster, world.clusters[&cluster].committed.revision));
            Some(())
        });
    }
}

fn streamer(world: &World) -> Option<usize> {
    let name = &world.clusters[&world.current?].committed.keys.get(STREAMER)?.value;
    world.machines.iter().position(|machine| machine.name.as_bytes() == name)
}

/// Returns whether the stream may have a gap afterwards.
fn disturb(chance: &mut Rng) -> bool {
    with(|world| {
        let machine = streamer(world).filter(|_| chance.u8(..4) > 0).unwrap_or(chance.usize(..HOSTS));
        let happening = match chance.u8(..9) {
            0 => Happening::Off(machine),
            1 => Happening::Reboot(machine),
            2 => Happening::Cut(machine),
            3 => Happening::Stall(machine),
            4 => Happening::RepositoryDown,
            5 => Happening::Compaction,
            6 => Happening::Recovery,
            _ => {
                let run = world.runs.iter_mut().rfind(|run| run.machine == machine && run.line == "serve").unwrap();
                run.fault = Some((When::Effect(run.effects + chance.usize(1..6)), Fault::Kill));
                return false;
            }
        };
        world.happen(happening);
        happening == Happening::Compaction
    })
}

/// Destroys every disk and restores. Returns the revision that came back, or `None` for a refusal that names a gap.
async fn restore(arguments: &str, from: u64, chance: &mut Rng) -> Result<Option<i64>> {
    (0..HOSTS).for_each(|machine| with(|world| world.happen(Happening::LoseDisk(machine))));
    let line = format!("restore{arguments}");
    if chance.bool() {
        run(0, &line, Some((When::Effect(chance.usize(1..30)), Fault::Kill))).await?;
        wait(2).await;
    }
    let outcome = run(0, &line, None).await?;
    if outcome.code == Some(3) && outcome.message.contains("no backup or stream covers") {
        return Ok(None);
    }
    ensure!(outcome.code == Some(0) || outcome.message.contains("--replace"), "`{line}` fails: {}", outcome.message);
    with(|world| {
        let (old, new) = (&world.clusters[&from], &world.clusters[&world.current.context("no cluster runs")?]);
        let first = new.history.values().next().context("no history")?;
        ensure!(first.revision > old.committed.revision, "the revision has gone back");
        let mut same = old.history.values().rev().filter(|log| log.keys == first.keys).map(|log| log.revision);
        let said = outcome.json["moment"]["revision"].as_i64();
        let found = same.find(|revision| said.is_none_or(|said| said == *revision));
        found.map(Some).context("the restored keys are not those of the revision that it has named")
    })
}

async fn history(chance: &mut Rng) -> Result<()> {
    let (writes, mut may_have_gap) = (Writes::default(), false);
    write_for(8, &writes).await;
    let (calm, cluster) = (writes.borrow().len() - 1, with(|world| world.current.unwrap()));
    for _ in 0..chance.usize(1..5) {
        may_have_gap |= disturb(chance);
        write_for(chance.u64(1..25), &writes).await;
    }
    with(|world| {
        world.runs.iter_mut().for_each(|run| run.fault = None);
        world.happen(Happening::Recovery)
    });
    write_for(50, &writes).await;
    let status = run(1, "status", None).await?.json;
    ensure!(
        status["faults"].as_array().is_some_and(|all| all.iter().all(|it| it["kind"] == "drift"))
            && status["stream"]["hasBase"] == true,
        "the stream has not recovered: {status:#}"
    );

    let (lost_at, writes) = (with(|world| world.now()), writes.take());
    let latest = restore("", cluster, chance).await?.context("the latest moment is refused")?;
    let is_due = |time: &Timestamp| lost_at.duration_since(*time) > SignedDuration::from_secs(1);
    ensure!(
        writes.iter().all(|(time, _, revision)| !is_due(time) || *revision <= latest),
        "more than a second is lost"
    );

    // Back, and then forward again on the timeline that the first restore has left.
    let mut picks = [chance.usize(calm..writes.len() - 4), chance.usize(calm..writes.len() - 4)];
    picks.sort();
    let ((time, ..), (.., revision)) = (writes[picks[0]], writes[picks[1]]);
    let reached = restore(&format!(" --at {time}"), cluster, chance).await?;
    ensure!(reached.is_some() || may_have_gap, "a time is refused although the stream has no gap");
    ensure!(
        writes.iter().all(|write| write.0 <= time || Some(write.2) > reached),
        "a later write than {time} is restored"
    );
    let reached = restore(&format!(" --revision {revision}"), cluster, chance).await?;
    ensure!(reached >= Some(revision) || (reached.is_none() && may_have_gap), "revision {revision} is not restored");
    heal().await
}

#[test]
fn another_host_takes_over_with_no_gap_and_any_moment_is_restored() {
    let start = cluster_of(HOSTS, HOSTS);
    for seed in seeds("SIM_STREAM_SEEDS", DEFAULT_SEEDS) {
        let result = block_on(async {
            start.fork().enter();
            with(|world| world.happen(Happening::Edit(Edit::Continuous)));
            with_services(history(&mut Rng::with_seed(seed as u64))).await?;
            check_promises().await
        });
        if let Err(error) = result {
            panic!("seed {seed}: {error:#}\n{}", transcript(std::env::var_os("SIM_EVENTS").is_some()));
        }
    }
}
