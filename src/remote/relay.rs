//! How a command that is typed on the operator's machine runs on a host: lines of JSON, in both directions of one SSH
//! connection. The host greets, gets the command, and reports until that has ended.

use std::{collections::BTreeMap, process::Stdio, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdin, ChildStdout},
};

use super::{
    Remote,
    ssh::{BEGIN, Disconnected, failure},
};
use crate::{
    base::{signals, versioned, within},
    config::{Role, yaml},
};

pub const FORMAT: u32 = 1;
/// A command that has this variable prints its events and questions as JSON. The value is what the operator has typed.
pub const TYPED: &str = "AGENT_RELAYED";

/// Begins a script that runs `agent`. Where /usr is read-only, `apply` installs it in /opt/bin.
pub const FIND_AGENT: &str = r#"[ -w /usr/local/bin ] || PATH=/opt/bin:$PATH
command -v agent >/dev/null || { echo 'it has no agent; `agent apply` installs one' >&2; exit 1; }"#;
/// A host whose disk hangs may accept the connection and then say nothing.
const GREETING: Duration = Duration::from_secs(20);
const BAD_USAGE: i32 = 2;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Greeting {
    pub version: u32,
    pub release: String,
    /// A private folder for the command's files.
    pub folder: String,
    /// `None` while the host is in no cluster.
    pub role: Option<Role>,
    pub cluster: Option<String>,
    pub config: Option<String>,
    /// Why it is not a healthy control-plane host. It is looked for only on request.
    pub trouble: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Request {
    pub words: Vec<String>,
    pub variables: BTreeMap<String, String>,
    /// By their paths in the folder.
    pub inputs: BTreeMap<String, Vec<u8>>,
    /// The paths in the folder of the files to send back.
    pub outputs: Vec<String>,
    /// Whether the command goes on when the connection ends.
    pub outlives_connection: bool,
}

#[derive(Serialize, Deserialize)]
pub enum ToHost {
    Run(Request),
    Answer(bool),
    Stop,
}

#[derive(Serialize, Deserialize)]
pub enum FromHost {
    Stdout(String),
    Stderr(String),
    Question(String),
    Output { path: String, mode: u32, base64: String },
    Exit(u8),
}

/// A line on the stderr of a relayed command. The command then reads `y` or `n` from its stdin.
#[derive(Serialize, Deserialize)]
pub struct Question {
    pub question: String,
}

/// Whether two configs differ in more than comments, layout and the order of keys.
pub fn configs_differ(one: &[u8], other: &[u8]) -> bool {
    let read = |text| yaml::parse::<serde_json::Value>(text).ok();
    one != other && read(one).zip(read(other)).is_none_or(|(one, other)| one != other)
}

pub struct Connection {
    ssh: Child,
    to_host: ChildStdin,
    from_host: Lines<BufReader<ChildStdout>>,
}

impl Remote {
    /// A server that is busy drops some new connections, so those are tried again.
    pub async fn connect(&self, checks_health: bool) -> Result<(Connection, Greeting)> {
        let mut tries = 0;
        loop {
            tries += 1;
            match within(GREETING, self.connect_once(checks_health)).await {
                Err(error) if tries < 3 && error.downcast_ref().is_some_and(Disconnected::was_dropped) => {
                    tokio::time::sleep(Duration::from_millis(200) * tries).await
                }
                result => return result,
            }
        }
    }

    async fn connect_once(&self, checks_health: bool) -> Result<(Connection, Greeting)> {
        let script = format!("echo; echo '{BEGIN}'\n{FIND_AGENT}\numask 022; exec agent relay \"$@\"");
        let mut command = self.as_root(&script, Vec::from_iter(checks_health.then_some("--check-health")), false)?;
        // Ctrl-C must reach the command on the host, so it must not end the connection.
        signals::shield_from_interrupt(&mut command);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut ssh = command.spawn().context("cannot start ssh")?;
        let (to_host, from_host) = ssh.stdin.take().zip(ssh.stdout.take()).context("ssh has no pipes")?;
        let (mut from_host, mut line, mut is_root) = (BufReader::new(from_host), Vec::new(), false);
        while !is_root && from_host.read_until(b'\n', &mut line).await? > 0 {
            is_root = std::mem::take(&mut line).trim_ascii() == BEGIN.as_bytes();
        }
        let mut connection = Connection { ssh, to_host, from_host: from_host.lines() };
        let Some(greeting) = connection.from_host.next_line().await? else {
            let (code, complaints) = connection.end().await?;
            if is_root && code == Some(BAD_USAGE) {
                bail!("its agent is too old to take commands from another machine; `agent apply` updates it");
            }
            return Err(failure(code, is_root, &complaints).unwrap_or(anyhow!(complaints)));
        };
        Ok((connection, versioned::read("its agent's greeting", greeting.as_bytes(), FORMAT)?))
    }

    /// Runs the agent there with this process's own stdin, stdout and stderr. Returns its exit code.
    pub async fn attach(&self, words: &[String], has_terminal: bool) -> Result<u8> {
        let script = format!("{FIND_AGENT}\numask 022; exec agent \"$@\"");
        let mut ssh = self.as_root(&script, words.iter().map(String::as_str).collect(), has_terminal)?;
        let status = ssh.stdin(Stdio::inherit()).status().await.context("cannot start ssh")?;
        Ok(status.code().and_then(|code| code.try_into().ok()).unwrap_or(1))
    }
}

impl Connection {
    /// If the connection has ended, the next [`Self::receive`] says why.
    pub async fn send(&mut self, message: &ToHost) -> Result<()> {
        let line = serde_json::to_string(message)? + "\n";
        _ = self.to_host.write_all(line.as_bytes()).await;
        Ok(())
    }

    /// `None` once the connection has ended. No message is lost if this future is dropped.
    pub async fn receive(&mut self) -> Option<FromHost> {
        serde_json::from_str(&self.from_host.next_line().await.ok()??).ok()
    }

    /// Why it has ended.
    pub async fn cause_of_end(mut self) -> String {
        let said = within(Duration::from_secs(2), self.end()).await.map(|(_, said)| said.replace('\n', " "));
        said.ok().filter(|said| !said.is_empty()).unwrap_or("SSH gave no reason".into())
    }

    async fn end(&mut self) -> Result<(Option<i32>, String)> {
        let mut complaints = Vec::new();
        self.ssh.stderr.take().context("ssh has no pipes")?.read_to_end(&mut complaints).await?;
        Ok((self.ssh.wait().await?.code(), crate::host::process::tail(&complaints, 6)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn configs_differ_only_by_what_they_say() {
        for (other, expected) in
            [("# new\nb: [x]\na: 1\n", false), ("{a: 1, b: [x]}", false), ("a: 2\nb: [x]", true), ("a: [", true)]
        {
            assert_eq!(configs_differ(b"a: 1\nb:\n- x\n", other.as_bytes()), expected, "{other}");
        }
    }
}
