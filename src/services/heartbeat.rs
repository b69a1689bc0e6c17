//! Shows the watchdog and `status` that a part still works, and notices a new build.

use std::{convert::Infallible, os::unix::process::CommandExt, path::Path, process::Command, time::Duration};

use anyhow::{Context, Result};
use tokio::time::sleep;

use super::support::lasting_troubles;
use crate::{
    base::events,
    host::services::{feed_watchdog, runtime_dir},
    node::parts::{Build, Heartbeat, PROGRAM, Part},
};

const INTERVAL: Duration = Duration::from_secs(1);
const OWN_PROGRAM: &str = "/proc/self/exe";

pub async fn serve(part: Part) -> Result<Infallible> {
    let (build, path) = (Build::of(Path::new(OWN_PROGRAM))?, part.heartbeat_path());
    std::fs::create_dir_all(runtime_dir(part.service())).context("this part must run as the host's service")?;
    let beat = || {
        feed_watchdog(part.service())?;
        let draft = format!("{path}.new");
        std::fs::write(&draft, serde_json::to_vec(&Heartbeat::now(build, lasting_troubles())?)?)?;
        anyhow::Ok(std::fs::rename(draft, &path)?)
    };
    loop {
        // A full /run is no reason to stop the work. `status` then reports that the part does not answer.
        _ = beat();
        sleep(INTERVAL).await;
    }
}

/// Ends when the installed program is no longer the one that runs.
pub async fn new_build() {
    let is_installed_copy = std::env::args_os().next().is_some_and(|name| name == PROGRAM);
    let differs = || anyhow::Ok(Build::of(Path::new(PROGRAM))? != Build::of(Path::new(OWN_PROGRAM))?);
    while !(is_installed_copy && differs().unwrap_or(false)) {
        sleep(INTERVAL / 4).await;
    }
}

/// Replaces this process by the installed build, with these variables. It returns only if that fails.
pub fn start_new_build(variables: &[(&str, String)]) -> anyhow::Error {
    events::note("starting the new build");
    let error = Command::new(PROGRAM).args(std::env::args_os().skip(1)).envs(variables.iter().cloned()).exec();
    anyhow::Error::from(error).context("cannot start the new build")
}
