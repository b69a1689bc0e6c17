//! The operator's end of a command while it runs on a host.

use anyhow::{Result, bail};
use base64::{Engine, prelude::BASE64_STANDARD};
use futures::{
    FutureExt,
    future::{Fuse, LocalBoxFuture},
};

use super::{Chosen, Files};
use crate::{
    base::{events, signals},
    host::File,
    node::Agent,
    remote::relay::{FromHost, Request, ToHost},
};

pub enum Line {
    Stdout(String),
    Stderr(String),
}

/// Returns the command's exit code. `reword` makes a question fit for this machine.
pub async fn converse(
    agent: &Agent,
    Chosen { remote, mut connection, .. }: Chosen,
    request: Request,
    files: &Files,
    reword: impl Fn(&str) -> String,
    mut print: impl FnMut(Line),
) -> Result<u8> {
    let (host, outlives_connection) = (&remote.name, request.outlives_connection);
    let mut interruptions = signals::Interruptions::listen()?;
    connection.send(&ToHost::Run(files.add_to(request))).await?;
    agent.note_change();
    let (mut answer, mut is_stopping) = (Fuse::<LocalBoxFuture<bool>>::terminated(), false);
    loop {
        tokio::select! {
            message = connection.receive() => match message {
                Some(FromHost::Stdout(line)) => print(Line::Stdout(line)),
                Some(FromHost::Stderr(line)) => print(Line::Stderr(line)),
                Some(FromHost::Question(question)) => {
                    let question = format!("On {host}: {}", reword(&question));
                    answer = async move { agent.ask(&question).await.is_ok() }.boxed_local().fuse();
                }
                Some(FromHost::Output { path, mode, base64 }) => {
                    files.receive(&path, File { mode, ..File::private(BASE64_STANDARD.decode(base64)?) })?;
                }
                Some(FromHost::Exit(code)) => return Ok(code),
                None => break,
            },
            is_yes = &mut answer => connection.send(&ToHost::Answer(is_yes)).await?,
            () = interruptions.next() => {
                if std::mem::replace(&mut is_stopping, true) {
                    bail!("{host} has not confirmed that the command has stopped; `agent jobs` lists what still runs");
                }
                events::note(format!("stopping the command on {host}"));
                connection.send(&ToHost::Stop).await?;
            }
        }
    }
    let cause = connection.cause_of_end().await;
    if outlives_connection {
        bail!(
            "the connection to {host} was lost ({cause}), which does not stop the command. `agent jobs` shows whether it \
             still runs, and `agent log` how it has ended"
        );
    }
    bail!("the connection to {host} was lost ({cause}); run the command again")
}
