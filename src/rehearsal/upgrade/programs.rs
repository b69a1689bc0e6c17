//! The control plane's programs as children of the rehearsal.

use std::{cell::RefCell, fs, time::Duration};

use anyhow::{Context, Result, ensure};
use tokio::process::Child;

use super::{
    findings::{Concern, Findings},
    root::OWN,
};
use crate::{
    base::{Hopeless, wait_for},
    host::{memory, process},
    kubeadm::static_pod::StaticPod,
};

/// etcd and the API server each read every object as they start.
pub const START_LIMIT: Duration = Duration::from_secs(300);
/// The flags that list names, of which a release may have dropped some.
const LISTS: [&str; 5] =
    ["feature-gates", "enable-admission-plugins", "disable-admission-plugins", "runtime-config", "controllers"];

/// Dropping it kills them.
pub struct Programs {
    /// From this many bytes on, each collects its garbage early. Otherwise Go lets a heap grow to twice its content.
    soft_limit: u64,
    running: RefCell<Vec<(String, Child)>>,
}

impl Programs {
    pub fn for_database(size: u64) -> Self {
        Self { soft_limit: (512 << 20) + size, running: RefCell::default() }
    }

    /// Returns whether it has started. A name in its flags that it rejects is reported, and it is tried without that.
    pub async fn start(
        &self,
        mut pod: StaticPod,
        found: &Findings,
        has_started: impl AsyncFn() -> Result<()>,
    ) -> Result<bool> {
        let name = pod.name().to_owned();
        loop {
            self.spawn(&pod)?;
            let Err(error) = self.wait(&name, &has_started).await else { return Ok(true) };
            let complaint = self.complaint(&name).unwrap_or_else(|| format!("{error:#}"));
            self.running.borrow_mut().retain(|(own, _)| *own != name);
            match drop_rejected_name(&mut pod, &complaint) {
                Some((flag, rejected)) => {
                    // The same gates are given to every program.
                    let why = complaint.rsplit("flag: ").next().unwrap_or_default();
                    found.add_once(Concern::Start, &rejected, format!("{name} rejects {rejected} in --{flag} ({why})"));
                }
                None => {
                    found.add(Concern::Start, format!("{name} does not start: {complaint}"));
                    return Ok(false);
                }
            }
        }
    }

    fn spawn(&self, pod: &StaticPod) -> Result<()> {
        let (name, log) = (pod.name(), fs::File::create(log_path(pod.name()))?);
        let mut command = process::command(format!("{OWN}/{name}"))?;
        let variables = pod.0["spec"]["containers"][0]["env"].as_array().into_iter().flatten();
        command.envs(variables.filter_map(|variable| variable["name"].as_str().zip(variable["value"].as_str())));
        command.env("GOMEMLIMIT", self.soft_limit.to_string());
        // Ctrl-C at the terminal is not for it. Go's own resolver asks no daemon of the host to look a name up.
        command.process_group(0).env("GODEBUG", "netdns=go").stdout(log.try_clone()?).stderr(log);
        let child = command.args(pod.arguments()).spawn().with_context(|| format!("cannot run {name}"))?;
        child.id().map_or(Ok(()), memory::sacrifice)?;
        self.running.borrow_mut().push((name.into(), child));
        Ok(())
    }

    pub async fn wait(&self, name: &str, is_there: impl AsyncFn() -> Result<()>) -> Result<()> {
        wait_for(&format!("the rehearsal's {name}"), START_LIMIT, async || {
            ensure!(!self.has_ended(name), Hopeless("it has ended".into()));
            is_there().await
        })
        .await
    }

    fn has_ended(&self, name: &str) -> bool {
        let mut running = self.running.borrow_mut();
        running.iter_mut().any(|(own, child)| own == name && !matches!(child.try_wait(), Ok(None)))
    }

    /// `None` while it runs.
    pub fn complaint(&self, name: &str) -> Option<String> {
        self.has_ended(name).then(|| cause_in(&String::from_utf8_lossy(&fs::read(log_path(name)).unwrap_or_default())))
    }

    /// Of all that run, in bytes.
    pub fn memory(&self) -> u64 {
        self.running.borrow().iter().filter_map(|(_, child)| memory::of_process(child.id()?)).sum()
    }

    pub async fn stop(&self) {
        for (_, mut child) in self.running.take() {
            _ = child.kill().await;
        }
    }
}

fn log_path(name: &str) -> String {
    format!("{OWN}/{name}.log")
}

/// The line with which a Go program has given up. A stack trace or its usage may follow that.
fn cause_in(log: &str) -> String {
    let is_fatal = |line: &&str| {
        let is_of_klog = line.starts_with('F') && line.get(1..5).is_some_and(|day| day.parse::<u16>().is_ok());
        is_of_klog
            || ["Error: ", "panic: ", "flag provided but not"].iter().any(|start| line.starts_with(start))
            || ["\"command failed\"", "\"level\":\"fatal\""].iter().any(|words| line.contains(words))
    };
    let line = log.lines().find(is_fatal).or(log.lines().next_back()).unwrap_or("it has printed nothing");
    let is_of_klog = line.starts_with(['E', 'F', 'I', 'W']) && !line.starts_with("Error: ");
    line.split_once("] ").filter(|_| is_of_klog).map_or(line, |(_, message)| message).trim().into()
}

/// The complaint may repeat the whole flag before it names the culprit. Returns the flag and the name.
fn drop_rejected_name(pod: &mut StaticPod, complaint: &str) -> Option<(&'static str, String)> {
    let name_of = |item: &str| item.split('=').next().unwrap_or_default().trim().trim_start_matches('-').to_owned();
    let words = complaint.split(|c: char| !(c.is_alphanumeric() || "./-_".contains(c)));
    let lists = LISTS.map(|flag| (flag, pod.flag(flag).unwrap_or_default().to_owned()));
    let list_with = |word: &str| lists.iter().find(|(_, list)| list.split(',').any(|item| name_of(item) == word));
    let (word, (flag, list)) =
        words.rev().filter(|word| !word.is_empty()).find_map(|word| Some((word, list_with(word)?)))?;
    let rest = Vec::from_iter(list.split(',').filter(|item| name_of(item) != word)).join(",");
    let before = pod.arguments();
    pod.set_flag(flag, Some(rest.as_str()).filter(|rest| !rest.is_empty()));
    (pod.flag(flag) != Some(list) && pod.arguments() != before).then(|| (*flag, word.into()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_name_that_a_program_rejects_is_found_in_its_log_and_dropped() {
        let flags = [
            "--enable-admission-plugins=NodeRestriction,Gone",
            "--feature-gates=Old=true,New=false",
            "--runtime-config=g.io/v1alpha1=true",
        ];
        for (log, expected) in [
            (
                "Error: invalid argument \"Old=true,New=false\" for \"--feature-gates\" flag: unrecognized feature gate: Old\nUsage: New",
                Some(("feature-gates", "Old", Some("New=false"))),
            ),
            (
                "I0104 a] b\nE0104 06:00:00.0 1 run.go:72] \"command failed\" err=\"enable-admission-plugins plugin \\\"Gone\\\" is unknown\"",
                Some(("enable-admission-plugins", "Gone", Some("NodeRestriction"))),
            ),
            (
                "group version g.io/v1alpha1 that has not been registered",
                Some(("runtime-config", "g.io/v1alpha1", None)),
            ),
            ("F0104 06:00:00.0 1 hooks.go:204] PostStartHook failed\ngoroutine 1 Old", None),
            ("", None),
        ] {
            let command = [&["kube-apiserver"][..], &flags].concat();
            let mut pod = StaticPod(json!({"spec": {"containers": [{"command": command}]}}));
            let dropped = drop_rejected_name(&mut pod, &cause_in(log));
            assert_eq!(dropped.as_ref().map(|(flag, name)| (*flag, name.as_str(), pod.flag(flag))), expected, "{log}");
        }
    }
}
