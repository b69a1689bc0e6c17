//! One host. The operator's own SSH config, agent and host-key policy apply, and nothing is ever asked.

use std::{
    ffi::OsString,
    io::{self, Write},
    path::Path,
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    process::Command,
};

use crate::{
    base::{operator, task},
    config::{ListedNode, remote::Ssh},
    host::process::{self, Run},
};

/// A login script may print something, so a script's own output follows this line.
pub(super) const BEGIN: &str = "-- controlplane-agent --";
const AS_ROOT: &str = r#"if [ "$(id -u)" = 0 ]; then exec "$@"; else exec sudo -n "$@"; fi"#;
const OPTIONS: [&str; 7] = [
    "BatchMode=yes",
    "ConnectTimeout=10",
    "ServerAliveInterval=5",
    "ServerAliveCountMax=4",
    "RequestTTY=no",
    "RemoteCommand=none",
    "ClearAllForwardings=yes",
];
const SSH_FAILED: i32 = 255;

#[derive(Clone, Debug)]
pub struct Remote {
    /// For messages.
    pub name: String,
    /// Those of ssh, up to the destination.
    arguments: Vec<OsString>,
}

#[derive(Debug, thiserror::Error)]
#[error("SSH has failed: {0}")]
pub struct Disconnected(String);

pub type Input = Box<dyn FnOnce(&mut dyn Write) -> io::Result<()> + Send>;

pub fn input(bytes: impl Into<Vec<u8>>) -> Input {
    let bytes = bytes.into();
    Box::new(move |to| to.write_all(&bytes))
}

fn ssh() -> Result<Command> {
    let mut ssh = process::command("ssh")?;
    ssh.envs(std::env::vars_os());
    Ok(ssh)
}

impl Remote {
    pub async fn of(node: &ListedNode, ssh_config: Option<&Path>) -> Result<Self> {
        Self::new(&node.key, &node.host, &node.ssh, ssh_config).await
    }

    #[cfg(test)]
    pub fn detached(name: &str) -> Self {
        Self { name: name.into(), arguments: Vec::new() }
    }

    pub async fn new(name: &str, address: &str, entry: &Ssh, ssh_config: Option<&Path>) -> Result<Self> {
        let mut arguments = Vec::<OsString>::new();
        let mut flag =
            |flag: &str, value: Option<OsString>| arguments.extend(value.into_iter().flat_map(|it| [flag.into(), it]));
        flag("-F", ssh_config.map(Into::into));
        flag("-l", entry.user.as_ref().map(|user| user.0.as_str().into()));
        flag("-p", entry.port.map(|port| port.to_string().into()));
        flag("-i", entry.identity_file.as_ref().map(|path| path.0.as_str().into()));
        OPTIONS.into_iter().for_each(|option| flag("-o", Some(option.into())));
        let destination = match &entry.host {
            Some(host) => &host.0,
            None if name == address || is_in_ssh_config(name, &arguments).await? => name,
            None => address,
        };
        arguments.extend(["--".into(), destination.into()]);
        Ok(Self { name: name.into(), arguments })
    }

    /// The command that runs a script of `sh` as root.
    pub(super) fn as_root(&self, script: &str, arguments: Vec<&str>, has_terminal: bool) -> Result<Command> {
        let operator = shlex::try_quote(&operator::name())?.into_owned();
        let script =
            format!("PATH={}; export {}={operator}; umask 077\n{script}", process::HOST_PATH, operator::VARIABLE);
        let words = ["sh", "-c", AS_ROOT, "sh", "sh", "-c", &script, "sh"].into_iter().chain(arguments);
        let mut command = ssh()?;
        // Of two values for one option, ssh takes the first.
        command.args(has_terminal.then_some(["-o", "RequestTTY=force", "-o", "LogLevel=ERROR"]).into_iter().flatten());
        command.args(&self.arguments).arg(shlex::try_join(words)?);
        Ok(command)
    }

    /// Runs a script of `sh` as root. Returns its exit code and stdout, and gives each line of stderr to `hear`, which says
    /// whether it has made sense of it. The others come back as the last part.
    pub(super) async fn exchange(
        &self,
        script: &str,
        arguments: &[&str],
        input: Input,
        mut hear: impl FnMut(&str) -> bool,
    ) -> Result<(i32, String, String)> {
        let (from, mut to) = io::pipe()?;
        let mut command = self.as_root(&format!("echo; echo '{BEGIN}'\n{script}"), arguments.into(), false)?;
        command.stdin(from).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().context("cannot start ssh")?;
        drop(command);
        // A script that fails before it has read everything says why itself.
        let writing =
            task::blocking(move || input(&mut to).err().filter(|error| error.kind() != io::ErrorKind::BrokenPipe));
        let (mut stdout, stderr) = child.stdout.take().zip(child.stderr.take()).context("ssh has no pipes")?;
        let (mut printed, mut complaints, mut lines) = (Vec::new(), String::new(), BufReader::new(stderr).split(b'\n'));
        let listening = async {
            while let Some(line) = lines.next_segment().await? {
                let line = String::from_utf8_lossy(&line);
                complaints.extend((!hear(&line)).then(|| format!("{}\n", line.trim_end())));
            }
            Ok(())
        };
        let (_, (), status) = tokio::try_join!(stdout.read_to_end(&mut printed), listening, child.wait())?;
        writing.await?.map_or(Ok(()), Err).context("cannot read what is to be sent")?;
        let (printed, complaints) = (String::from_utf8_lossy(&printed), process::tail(complaints.as_bytes(), 6));
        let own = printed.split_once(&format!("{BEGIN}\n")).map(|(_, own)| own);
        match failure(status.code(), own.is_some(), &complaints) {
            Some(error) => Err(error),
            None => Ok((status.code().unwrap_or(SSH_FAILED), own.unwrap_or_default().into(), complaints)),
        }
    }

    /// For a script that can be repeated. A server that is busy drops some new connections.
    pub async fn run(&self, script: &str, arguments: &[&str], input: impl Fn() -> Input) -> Result<String> {
        let mut tries = 0;
        loop {
            tries += 1;
            match self.exchange(script, arguments, input(), |_| false).await {
                Ok((0, printed, _)) => return Ok(printed),
                Ok((_, _, complaints)) => bail!("{complaints}"),
                Err(error) if tries < 4 && error.downcast_ref().is_some_and(Disconnected::was_dropped) => {
                    tokio::time::sleep(Duration::from_millis(300) * tries).await
                }
                Err(error) => return Err(error),
            }
        }
    }
}

/// Why a script has not run to its end, by the exit code of ssh. `None` if that is the script's own.
pub(super) fn failure(code: Option<i32>, has_begun: bool, complaints: &str) -> Option<anyhow::Error> {
    match (code.unwrap_or(SSH_FAILED), has_begun) {
        (SSH_FAILED, _) => Some(Disconnected(complaints.replace('\n', " ")).into()),
        (_, true) => None,
        (_, false) => Some(anyhow!(
            "cannot become root ({complaints}); log in as root, or as a user whose sudo needs neither a password nor a terminal"
        )),
    }
}

impl Disconnected {
    pub(super) fn was_dropped(&self) -> bool {
        ["closed by", "reset by", "Broken pipe"].iter().any(|sign| self.0.contains(sign))
    }
}

/// Whether that name is an alias, or has settings that no other name has.
async fn is_in_ssh_config(name: &str, arguments: &[OsString]) -> Result<bool> {
    const UNKNOWN: &str = "unknown.invalid";
    let settings = async |name: &str| {
        let printed = ssh()?.args(arguments).args(["-G", "--", name]).run(Duration::from_secs(10)).await?;
        let own = [format!("host {name}"), format!("hostname {name}")];
        let lines = String::from_utf8_lossy(&printed).lines().map(String::from).collect::<Vec<_>>();
        anyhow::Ok(Vec::from_iter(
            lines.into_iter().filter(|line| !own.contains(line) && !line.starts_with("controlpath ")),
        ))
    };
    let (own, usual) = tokio::try_join!(settings(name), settings(UNKNOWN))?;
    Ok(own != usual)
}
