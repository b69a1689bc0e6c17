//! One host. The operator's own SSH config, agent and host-key policy apply, and nothing is ever asked.

use std::{
    ffi::OsString,
    io::{self, Write},
    path::Path,
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    process::Command,
};

use crate::{
    base::task,
    config::{ListedNode, remote::Ssh},
    host::process::{self, Run},
};

/// A login script may print something, so a script's own output follows this line.
const BEGIN: &str = "-- controlplane-agent --";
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

    /// Runs a script of `sh` as root. Returns its exit code and stdout, and gives each line of stderr to `hear`, which says
    /// whether it has made sense of it. The others come back as the last part.
    pub(super) async fn exchange(
        &self,
        script: &str,
        arguments: &[&str],
        input: Input,
        mut hear: impl FnMut(&str) -> bool,
    ) -> Result<(i32, String, String)> {
        let script = format!("PATH={}; umask 077; echo; echo '{BEGIN}'\n{script}", process::HOST_PATH);
        let words = ["sh", "-c", AS_ROOT, "sh", "sh", "-c", &script, "sh"].into_iter().chain(arguments.iter().copied());
        let (from, mut to) = io::pipe()?;
        let mut command = ssh()?;
        command
            .args(&self.arguments)
            .arg(shlex::try_join(words)?)
            .stdin(from)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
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
        match (status.code().unwrap_or(SSH_FAILED), printed.split_once(&format!("{BEGIN}\n"))) {
            (SSH_FAILED, _) => bail!(Disconnected(complaints.replace('\n', " "))),
            (code, Some((_, own))) => Ok((code, own.into(), complaints)),
            (_, None) => {
                bail!("cannot become root ({complaints}); log in as root, or as a user whose sudo asks no password")
            }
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

impl Disconnected {
    fn was_dropped(&self) -> bool {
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
