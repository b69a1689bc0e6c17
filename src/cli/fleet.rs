//! `bundle` and `status --all`, which run on the operator's machine: their arguments and their output.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use serde_json::{Value, json};

use super::show::{Shown, table};
use crate::{driver::Report, node::Agent, ops, supply::Arch};

#[derive(Args)]
pub struct SshConfig {
    /// In place of ~/.ssh/config
    #[arg(long, value_name = "FILE")]
    pub ssh_config: Option<PathBuf>,
}

#[derive(Args)]
pub struct Bundle {
    /// [default: CLUSTER-VERSION.tar]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// The hosts' processors; may be repeated
    #[arg(long, value_delimiter = ',', default_values_t = [Arch::OWN])]
    arch: Vec<Arch>,
    /// Read FILE in place of PATH, a registry's loginFile
    #[arg(long, value_name = "PATH=FILE", value_parser = parse_secret)]
    secret: Vec<(String, PathBuf)>,
}

pub fn parse_secret(text: &str) -> Result<(String, PathBuf), String> {
    let parts = text.split_once('=').filter(|(path, _)| path.starts_with('/'));
    let expected = "expected PATH=FILE, as in /etc/kubernetes/backup-password=./password";
    parts.map(|(path, file)| (path.into(), file.into())).ok_or(expected.into())
}

impl Bundle {
    pub async fn run(self, agent: &Agent) -> Result<Report> {
        ops::bundle::run(agent, ops::bundle::Request { out: self.out, architectures: self.arch, secrets: self.secret })
            .await
    }
}

pub fn status(hosts: Vec<(String, Result<Value>)>) -> Result<Shown> {
    let entry = |(host, answer): (String, Result<Value>)| match answer {
        Ok(status) => json!({"host": host, "status": status}),
        Err(error) => json!({"host": host, "error": format!("{error:#}")}),
    };
    let hosts = Vec::from_iter(hosts.into_iter().map(entry));
    let text = |value: &Value| value.as_str().unwrap_or("-").to_owned();
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let row = |host: &Value| {
        let status = &host["status"];
        let nodes = hosts.iter().flat_map(|other| list(&other["status"]["nodes"]));
        let node = nodes
            .into_iter()
            .find(|node| node["name"] == *status.get("node").unwrap_or(&host["host"]))
            .unwrap_or_default();
        let ready = node["ready"].as_bool().map_or("-", |ready| if ready { "Ready" } else { "NotReady" });
        let faults = status["faults"].as_array().map_or("unreachable".into(), |faults| faults.len().to_string());
        [text(&host["host"]), text(&status["state"]), text(&node["kubeletVersion"]), ready.into(), faults]
    };
    let (mut shown, mut said) =
        (table(["HOST", "STATE", "KUBELET", "NODE", "FAULTS"], hosts.iter().map(row)), Vec::new());
    for host in &hosts {
        shown.extend(host["error"].as_str().map(|error| format!("FAULT on {}: {error}\n", text(&host["host"]))));
        // Every control-plane host reports the faults of the whole cluster.
        for fault in list(&host["status"]["faults"]) {
            if !said.contains(&fault) {
                shown += &format!(
                    "FAULT on {}: {}\n  -> {}\n",
                    text(&host["host"]),
                    text(&fault["problem"]),
                    text(&fault["remedy"])
                );
                said.push(fault);
            }
        }
    }
    let is_healthy = hosts.iter().all(|host| host["status"]["healthy"] == true);
    shown += if is_healthy { "Healthy." } else { "Not healthy." };
    Ok(Shown::new(&json!({"healthy": is_healthy, "hosts": hosts}), shown)?.failing_if(!is_healthy))
}
