//! The programs that the agent runs.

use std::{
    ffi::OsStr,
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::{Command, ExitStatus, Output},
};

use anyhow::{Context, Result, bail, ensure};

use super::Edge;
use crate::{
    backup::restic,
    sim::{
        history::run,
        world::{When, World, with},
    },
};

impl Edge {
    pub fn find(self, program: &OsStr) -> Option<PathBuf> {
        Some(program.into())
    }

    pub async fn run(self, command: &Command) -> Result<Output> {
        let program = Path::new(command.get_program()).file_name().unwrap_or_default().to_string_lossy();
        let words = Vec::from_iter(command.get_args().map(|word| word.to_string_lossy().into_owned()));
        let out = command
            .get_envs()
            .find(|(name, _)| *name == "KUBEADM_INIT_DRYRUN_DIR")
            .and_then(|(_, dir)| dir.map(Path::new));
        let verb = words.first().map_or("", String::as_str);
        let serve = |world: &mut World, own| match (&*program, verb) {
            ("kubeadm", _) => world.kubeadm(own, &words, out),
            ("kubelet", _) => Ok("Kubernetes v1.33.4".into()),
            ("restic", "version") => Ok("restic 0.18.0".into()),
            (_, "version" | "--version") => Ok("etcd 3.5.16".into()),
            ("systemctl", verb) => world.systemctl(own, verb).then(String::new).context("inactive"),
            ("systemd-run", _) => {
                world.machines[own].has_guard = true;
                Ok(String::new())
            }
            ("journalctl", _) => Ok(String::new()),
            (_, "snapshot") if world.machines[own].is_disk_full => bail!("no space left on device"),
            (_, "snapshot") => world.unpack(self.0, &words).map(|()| String::new()),
            _ => panic!("{program} is not simulated"),
        };
        let result = self.request(serve).await;
        if matches!(verb, "start" | "stop" | "restart" | "snapshot") || words.iter().any(|word| word == "--kubeconfig")
        {
            self.effect(true);
        }
        if verb == "snapshot" && result.is_ok() {
            self.pass(When::Unpacked);
        }
        Ok(match result {
            Ok(stdout) => Output { status: ExitStatus::default(), stdout: stdout.into(), stderr: Vec::new() },
            Err(error) => {
                Output { status: ExitStatus::from_raw(1 << 8), stdout: Vec::new(), stderr: error.to_string().into() }
            }
        })
    }

    pub(in crate::sim) fn changed_repository(self) {
        with(|world| {
            if world.runs[self.0].is_rehearsal() {
                world.violate("a rehearsal has changed the repository".into());
            }
        });
        self.effect(true);
    }

    pub async fn restic(self, words: &[&str], work: restic::Work<'_>) -> Result<restic::Output> {
        let dir = if let restic::Work::Background(dir) = work { dir } else { None };
        let serve = |world: &mut World, own: usize| {
            world.reach_repository(own)?;
            world.restic(words, dir)
        };
        let stdout = self.request(serve).await?.into();
        if words[0] == "backup" {
            with(|world| world.note_backup(self.0));
        }
        if matches!(words[0], "init" | "backup" | "forget") {
            self.changed_repository();
        }
        Ok(restic::Output { stdout, incomplete: None, warned: false })
    }

    /// A command that a service starts on its own host.
    pub async fn run_agent(self, words: &[&str]) -> Result<()> {
        let (machine, fault) = self.with(|world, own| (own, world.next_service_fault.take()));
        let outcome = Box::pin(run(machine, &words.join(" "), fault)).await;
        let outcome = outcome.inspect_err(|violation| with(|world| world.violate(format!("{violation:#}"))))?;
        ensure!(outcome.code == Some(0), "{}", outcome.message);
        Ok(())
    }
}
