//! A trial, the way back, a second trial and its finish, with each host killed at each step.

use anyhow::{Result, ensure};

use super::{
    history::{block_on, cluster_of, run, transcript, wait},
    operator::heal,
    world::{Edit, Fault, Happening, When, World, with},
};
use crate::node::running;

struct Stage {
    edits: &'static [Edit],
    program: &'static str,
    runs_as: &'static str,
}

const TRIAL: Stage = Stage { edits: &[Edit::NextMinor, Edit::Trial], program: "v1.34.3", runs_as: "v1.33.4" };
const BACK: Stage = Stage { edits: &[], program: "v1.33.4", runs_as: "v1.33.4" };
const FINISH: Stage = Stage { edits: &[Edit::NextMinor], program: "v1.34.3", runs_as: "v1.34.3" };

async fn succeed(machine: usize, line: &str) -> Result<serde_json::Value> {
    let outcome = run(machine, line, None).await?;
    ensure!(outcome.code == Some(0), "`agent {line}` fails: {}", outcome.message);
    Ok(outcome.json)
}

impl Stage {
    /// Returns whether the kill came before the end of that host's upgrade.
    async fn play(&self, kill: Option<(usize, usize)>) -> Result<bool> {
        let hosts = with(|world| {
            world.edits = self.edits.iter().copied().collect();
            world.write_configs();
            world.machines.len()
        });
        let mut is_killed = false;
        for machine in 0..hosts {
            if let Some((_, step)) = kill.filter(|(victim, _)| *victim == machine) {
                is_killed = run(machine, "upgrade", Some((When::NthStep(step), Fault::Kill))).await?.code.is_none();
                wait(20).await;
                if step.is_multiple_of(2) {
                    succeed(machine, "up").await?;
                }
            }
            succeed(machine, "upgrade").await?;
        }
        self.check().await?;
        Ok(is_killed)
    }

    async fn check(&self) -> Result<()> {
        heal().await?;
        for host in with(|world| Vec::from_iter(world.machines.iter().map(|machine| machine.host.clone()))) {
            let runs_as = running::version(&host)?.expect("it has a control plane");
            let program = running::trial_programs(&host)?.unwrap_or(runs_as);
            ensure!(
                [program, runs_as].map(String::from) == [self.program, self.runs_as],
                "{program} runs as {runs_as}"
            );
        }
        let shows_trial = !succeed(0, "status").await?["trial"].is_null();
        ensure!(shows_trial == (self.program != self.runs_as), "`status` is wrong about the trial");
        Ok(())
    }
}

/// Returns the result and the world afterwards.
fn from<T>(start: &World, history: impl Future<Output = Result<T>>) -> (T, World) {
    block_on(async {
        start.fork().enter();
        let result = history.await.unwrap_or_else(|error| panic!("{error:#}\n{}", transcript(false)));
        (result, World::leave())
    })
}

#[test]
fn each_stage_ends_as_it_should_after_a_kill_at_any_step() {
    let (sizes, stride) = if std::env::var_os("SIM_EVERY").is_some() { (&[1, 3][..], 1) } else { (&[3][..], 7) };
    for &hosts in sizes {
        let mut start = cluster_of(hosts, hosts);
        for (number, stage) in [TRIAL, BACK, TRIAL, FINISH].iter().enumerate() {
            for victim in (0..hosts).filter(|victim| stride == 1 || *victim == number % hosts) {
                let steps = (1 + (number + victim) % stride..).step_by(stride);
                let kills = steps.take_while(|step| from(&start, stage.play(Some((victim, *step)))).0).count();
                assert!(kills * stride > 6, "stage {number} has only {kills} kills on cp{}", victim + 1);
            }
            start = from(&start, stage.play(None)).1;
        }
    }
}

#[test]
fn a_cluster_in_a_trial_is_renewed_rebuilt_and_restored_and_can_still_go_back() {
    from(&cluster_of(3, 3), async {
        TRIAL.play(None).await?;
        succeed(1, "certs renew --all").await?;
        with(|world| world.happen(Happening::LoseDisk(2)));
        with(|world| world.happen(Happening::Recovery));
        succeed(2, "join").await?;
        TRIAL.check().await?;
        succeed(0, "backup").await?;
        (0..3).for_each(|machine| with(|world| world.happen(Happening::LoseDisk(machine))));
        with(|world| world.happen(Happening::Recovery));
        succeed(0, "restore --take-over").await?;
        succeed(1, "join").await?;
        succeed(2, "join").await?;
        TRIAL.check().await?;
        BACK.play(None).await
    });
}
