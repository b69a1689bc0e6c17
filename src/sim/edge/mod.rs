//! What the agent's calls to the outside reach under the simulator. `simulated!` marks each such call.

mod network;
mod programs;
mod rehearsal;
mod runtime;
mod servers;
mod stream;

use std::{
    io,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Result;
use jiff::Timestamp;
use tokio::{task::JoinHandle, time::sleep};

use super::world::{Fault, Happening, When, World, with};
use crate::{
    base::events::{Event, State},
    config::paths,
    host::{Disk, Host},
};

const LATENCY: Duration = Duration::from_millis(1);

/// One process of the agent, by its place in `World::runs`.
#[derive(Clone, Copy)]
pub struct Edge(pub usize);

/// The payload of the unwinding that ends a process where it stands.
pub struct Killed;

tokio::task_local! {
    static EDGE: Edge;
}

impl Edge {
    pub fn current() -> Option<Self> {
        EDGE.try_with(|edge| *edge).ok()
    }

    pub async fn scope<F: Future>(self, process: F) -> F::Output {
        EDGE.scope(self, process).await
    }

    pub(super) fn with<T>(self, look: impl FnOnce(&mut World, usize) -> T) -> T {
        with(|world| look(world, world.runs[self.0].machine))
    }

    /// Every request takes a moment, in which the world goes on.
    pub(super) async fn request<T>(self, serve: impl FnOnce(&mut World, usize) -> T) -> T {
        sleep(LATENCY).await;
        while with(|world| world.runs[self.0].is_suspended) {
            sleep(Duration::from_secs(1)).await;
        }
        with(World::advance);
        self.with(serve)
    }

    /// Strikes if this is the moment of the run's fault.
    pub fn pass(self, moment: When) {
        let is_killed = self.with(|world, own| match world.runs[self.0].fault.take_if(|(when, _)| *when == moment) {
            None => false,
            Some((_, Fault::Kill)) => true,
            Some(suspension @ (_, Fault::SuspendFor(..))) => {
                (world.runs[self.0].is_suspended, world.runs[self.0].fault) = (true, Some(suspension));
                false
            }
            Some((_, Fault::Happens(happening))) => {
                world.happen(happening);
                [Happening::Off(own), Happening::Reboot(own), Happening::LoseDisk(own)].contains(&happening)
            }
        });
        if is_killed {
            std::panic::resume_unwind(Box::new(Killed));
        }
    }

    /// After each call that has had an effect. Taking the lock is one, and is no change that an operator would see.
    pub(super) fn effect(self, is_change: bool) {
        let count = with(|world| {
            let run = &mut world.runs[self.0];
            run.has_changed |= is_change;
            run.effects += 1;
            run.effects
        });
        self.pass(When::Effect(count));
    }

    // The process

    pub fn now(self) -> Timestamp {
        self.with(|world, own| world.clock(own))
    }

    pub fn spawn(self, work: impl Future<Output = ()> + Send + 'static) -> JoinHandle<()> {
        tokio::spawn(EDGE.scope(self, work))
    }

    /// On this thread, so that the order of events follows from the seed alone.
    pub fn blocking<T: Send + 'static>(self, work: impl FnOnce() -> T) -> JoinHandle<T> {
        tokio::spawn(std::future::ready(work()))
    }

    /// The fake etcdutl needs every key.
    pub fn can_move_snapshot(self) -> bool {
        false
    }

    pub fn event(self, event: Event) {
        with(|world| world.runs[self.0].log.push(serde_json::to_string(&event).unwrap()));
        let Event::Step { step, state, .. } = event else { return };
        if state == State::Started {
            let count = with(|world| {
                world.write();
                world.check_step(self.0, step);
                world.runs[self.0].steps.push(step);
                world.runs[self.0].steps.len()
            });
            self.pass(When::NthStep(count));
        }
        self.pass(When::Step(step, state));
    }

    // The disk

    /// Only the kubelet's folder has links, and looking for others would take a third of the time.
    pub fn locate(self, host: &Host, path: &Path) -> Result<PathBuf> {
        if path.starts_with("/var/lib/kubelet/pki") {
            return Ok(safe_path::scoped_join(host.root(), path)?);
        }
        Ok(host.root().join(path.strip_prefix("/").unwrap_or(path)).components().collect())
    }

    pub fn sync_content(self) -> io::Result<()> {
        self.with(
            |world, own| if world.machines[own].is_disk_full { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) },
        )
    }

    pub fn sync_parent(self, path: &Path) -> io::Result<()> {
        let is_scratch = self.with(|world, own| {
            let (machine, state) = (&mut world.machines[own], Path::new(paths::STATE));
            // A kill can come between the two syncs of a move.
            if [paths::MANIFESTS, paths::PARKED, paths::PARKED_OTHERS]
                .iter()
                .any(|dir| path.starts_with(machine.path(dir)))
            {
                machine.manifests = None;
            }
            path == machine.path(state)
                || ["staging", "kubelet-guard"].iter().any(|dir| path.starts_with(machine.path(state.join(dir))))
        });
        if !is_scratch {
            self.effect(true);
        }
        Ok(())
    }

    pub fn disk(self) -> Result<Disk> {
        let free_bytes = self.with(|world, own| if world.machines[own].is_disk_full { 0 } else { 1 << 40 });
        Ok(Disk { bytes: 1 << 40, free_bytes, ..Disk::default() })
    }

    pub fn adjust_reserve(self) -> Result<()> {
        Ok(())
    }
}
