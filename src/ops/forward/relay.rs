//! The host's end: it runs the command as a child, and carries its output, its questions and its files.

use std::{
    fs,
    io::{self, Write},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::Path,
    process::Stdio,
};

use anyhow::{Context, Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde::Serialize;
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncWriteExt, BufReader},
    process::ChildStdin,
    sync::mpsc::{UnboundedReceiver, unbounded_channel},
};

use crate::{
    base::{first_line, signals},
    config::{Role, paths},
    fleet::Session,
    host::{File, Host, process},
    node::{Agent, Applied},
    pki,
    remote::relay::{FORMAT, FromHost, Greeting, Question, Request, ToHost},
};

pub async fn relay(agent: &Agent, checks_health: bool) -> Result<()> {
    // Inputs may be secrets, so they stay in memory if they can.
    let mut private = tempfile::Builder::new();
    private.prefix("agent-relay-").permissions(fs::Permissions::from_mode(0o700));
    let folder = private.tempdir_in("/run").or_else(|_| private.tempdir())?;
    signals::ignore_hangup();
    tell(&greeting(agent, folder.path(), checks_health).await?);
    let mut messages = listen();
    let Some(ToHost::Run(request)) = messages.recv().await else { return Ok(()) };
    let files = Host::open(folder.path())?;
    for (path, content) in &request.inputs {
        files.write(Path::new("/").join(path), &File::private(content.clone()))?;
    }
    let code = run(&request, messages).await?;
    for path in request.outputs {
        let located = files.locate(Path::new("/").join(&path))?;
        if located.is_file() {
            let (mode, base64) = (located.metadata()?.mode(), BASE64_STANDARD.encode(fs::read(located)?));
            tell(&FromHost::Output { path, mode, base64 });
        }
    }
    drop(folder);
    tell(&FromHost::Exit(code));
    Ok(())
}

/// A lost connection must not stop the command.
fn tell(message: &impl Serialize) {
    let _ = writeln!(io::stdout(), "{}", serde_json::to_string(message).unwrap_or_default());
}

/// It ends with the connection.
fn listen() -> UnboundedReceiver<ToHost> {
    let (sender, receiver) = unbounded_channel();
    std::thread::spawn(move || {
        let mut messages = io::stdin().lines().map_while(|line| serde_json::from_str(&line.ok()?).ok());
        messages.try_for_each(|message| sender.send(message).ok())
    });
    receiver
}

async fn greeting(agent: &Agent, folder: &Path, checks_health: bool) -> Result<Greeting> {
    let host = &agent.host;
    let role = match (host.exists(pki::API_SERVER_CERT)?, host.exists(paths::KUBELET_CONF)?) {
        (true, _) => Some(Role::ControlPlane),
        (false, true) => Some(Role::Worker),
        (false, false) => None,
    };
    let trouble = if checks_health { require_health(agent).await.err() } else { None };
    Ok(Greeting {
        version: FORMAT,
        release: env!("CARGO_PKG_VERSION").into(),
        folder: folder.to_string_lossy().into(),
        role,
        cluster: Applied::if_any(agent).ok().flatten().map(|applied| applied.cluster_name().into()),
        config: host.read(paths::CONFIG).ok().flatten().map(|file| String::from_utf8_lossy(&file.content).into()),
        trouble: trouble.as_ref().map(first_line),
    })
}

/// An API server is ready only while its etcd has quorum.
async fn require_health(agent: &Agent) -> Result<()> {
    ensure!(agent.host.exists(pki::API_SERVER_CERT)?, "it has no control plane");
    let session = Session::open(agent)?;
    ensure!(!session.is_fenced()?, "its data is from before a restore");
    ensure!(session.is_api_ready().await, "its API server is not ready");
    Ok(())
}

async fn run(request: &Request, messages: UnboundedReceiver<ToHost>) -> Result<u8> {
    let mut command = process::command(std::env::current_exe()?)?;
    command.args(&request.words).envs(std::env::vars_os()).envs(&request.variables);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().context("cannot start the agent")?;
    let (stdout, stderr) = child.stdout.take().zip(child.stderr.take()).context("the agent has no pipes")?;
    let id = Pid::from_raw(child.id().context("the agent has no ID")?.try_into()?);
    let question_or_line = |line: String| match serde_json::from_str(&line) {
        Ok(Question { question }) => FromHost::Question(question),
        Err(_) => FromHost::Stderr(line),
    };
    // The child is reaped only afterwards, so that no signal can reach another process with its ID.
    tokio::select! {
        _ = async { tokio::join!(pass_on(stdout, FromHost::Stdout), pass_on(stderr, question_or_line)) } => {}
        failed = obey(messages, child.stdin.take(), id, request.outlives_connection) => failed?,
    }
    Ok(child.wait().await?.code().and_then(|code| code.try_into().ok()).unwrap_or_else(|| {
        tell(&FromHost::Stderr("error: the command was killed on the host; run it again to continue".into()));
        1
    }))
}

async fn pass_on(stream: impl AsyncRead + Unpin, wrap: impl Fn(String) -> FromHost) {
    let mut lines = BufReader::new(stream).split(b'\n');
    while let Ok(Some(line)) = lines.next_segment().await {
        tell(&wrap(String::from_utf8_lossy(&line).into()));
    }
}

/// It returns only with an error. Once the connection has ended, the answer to every question is no.
async fn obey(
    mut messages: UnboundedReceiver<ToHost>,
    mut answers: Option<ChildStdin>,
    child: Pid,
    outlives_connection: bool,
) -> Result<()> {
    let (mut interruptions, mut is_connected) = (signals::Interruptions::listen()?, true);
    loop {
        let message = tokio::select! {
            message = messages.recv(), if is_connected => message,
            () = interruptions.next() => Some(ToHost::Stop),
        };
        match message {
            Some(ToHost::Answer(is_yes)) => {
                if let Some(answers) = &mut answers {
                    _ = answers.write_all(if is_yes { b"y\n" } else { b"n\n" }).await;
                }
            }
            None if outlives_connection => (answers, is_connected) = (None, false),
            None => {
                is_connected = false;
                _ = kill(child, Signal::SIGTERM);
            }
            Some(ToHost::Stop) => _ = kill(child, Signal::SIGTERM),
            Some(ToHost::Run(_)) => {}
        }
    }
}
