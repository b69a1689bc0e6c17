//! What runs beside a history's commands: the service of each host, and the clients.

use std::{convert::Infallible, panic::AssertUnwindSafe, task::Poll, time::Duration};

use futures::{FutureExt, future::select_all};
use tokio::time::sleep;

use super::{
    edge::{Edge, Killed},
    history::{parse, process},
    world::{Edit, World, with},
};
use crate::{config::paths, health::Watch, host::Host, services::repairer};

const RESTART: Duration = Duration::from_secs(5);
/// More often than once within the bound of the continuous backup.
const WRITE_EVERY: Duration = Duration::from_millis(900);

/// As the host's init system runs it: until it is killed or the power goes, and then again.
async fn service(machine: usize, serve: &impl AsyncFn(Edge, Host)) -> Infallible {
    loop {
        let own = with(|world| world.machines[machine].clone());
        if !own.is_on || !own.path(paths::APPLIED_CONFIG).exists() {
            sleep(Duration::from_secs(1)).await;
            continue;
        }
        let edge = Edge(with(|world| world.begin_run(machine, "serve", None)));
        let mut running = Box::pin(AssertUnwindSafe(edge.scope(serve(edge, own.host))).catch_unwind());
        let has_power = || with(|world| world.machines[machine].power_cuts == own.power_cuts);
        let ended =
            std::future::poll_fn(
                |context| if has_power() { running.poll_unpin(context).map(Some) } else { Poll::Ready(None) },
            );
        if let Some(Err(panic)) = ended.await {
            assert!(panic.is::<Killed>(), "`agent serve` has panicked");
        }
        drop(running);
        sleep(RESTART).await;
    }
}

/// Runs `agent serve` on every host that has a control plane, until `work` ends.
pub async fn with_services<T>(work: impl Future<Output = T>) -> T {
    on_every_host(async |edge, host| drop(process(edge, host, "serve").await), work).await
}

/// The same with the repairing service alone.
pub async fn with_repairers<T>(work: impl Future<Output = T>) -> T {
    let serve = async |edge, host| match repairer::serve(&parse(edge, host, "serve").0).await {};
    let result = on_every_host(serve, work).await;
    // No service keeps its findings up to date from now on.
    with(|world| world.machines.iter().for_each(|machine| drop(std::fs::remove_file(machine.path(Watch::PATH)))));
    result
}

async fn on_every_host<T>(serve: impl AsyncFn(Edge, Host), work: impl Future<Output = T>) -> T {
    let services = (0..with(|world| world.machines.len())).map(|machine| Box::pin(service(machine, &serve)));
    tokio::select! {
        biased;
        result = Box::pin(work) => result,
        (never, ..) = select_all(services) => match never {},
    }
}

/// Clients keep writing to every cluster that takes it, until `work` ends.
async fn with_clients<T>(work: impl Future<Output = T>) -> T {
    let mut work = Box::pin(work);
    loop {
        tokio::select! {
            biased;
            result = &mut work => return result,
            () = sleep(WRITE_EVERY) => with(World::write),
        }
    }
}

/// With clients, and with the services where they stream. They take most of a history's time.
pub async fn in_operation<T>(work: impl Future<Output = T>) -> T {
    match with(|world| world.edits.contains(&Edit::Continuous)) {
        true => with_services(with_clients(work)).await,
        false => with_clients(work).await,
    }
}
