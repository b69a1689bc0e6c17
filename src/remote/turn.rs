//! One `apply` at a time. It holds a file lock on a control-plane host for as long as it is heard there.

use std::{
    sync::mpsc::{self, RecvTimeoutError},
    time::Duration,
};

use anyhow::Result;
use tokio::sync::oneshot;

use super::{Remote, ssh::Input};

/// `facts.sh` reads that file.
const HOLD: &str = r#"mkdir -p /run/controlplane-agent; exec 9>>/run/controlplane-agent/apply; flock -w 2 9 || exit 9
echo "$1" >/run/controlplane-agent/apply; echo held >&2
while [ -n "$(timeout 30 head -c 1)" ]; do :; done"#;
const TAKEN: i32 = 9;
const HEARTBEAT: Duration = Duration::from_secs(5);

/// The turn ends when this is dropped, and also when the process or its connection ends.
pub struct Turn {
    _alive: mpsc::Sender<()>,
}

impl Remote {
    /// `None` if somebody else has it.
    pub async fn take_turn(&self, who: String) -> Result<Option<Turn>> {
        let ((alive, until_dropped), (say_held, held)) = (mpsc::channel(), oneshot::channel());
        let heartbeat: Input = Box::new(move |to| {
            while until_dropped.recv_timeout(HEARTBEAT) == Err(RecvTimeoutError::Timeout) {
                to.write_all(b".")?;
            }
            Ok(())
        });
        let (remote, mut say_held) = (self.clone(), Some(say_held));
        let hear = move |line: &str| line == "held" && say_held.take().is_some_and(|say| say.send(()).is_ok());
        let holding = tokio::spawn(async move { remote.exchange(HOLD, &[&who], heartbeat, hear).await });
        if held.await.is_ok() {
            return Ok(Some(Turn { _alive: alive }));
        }
        match holding.await?? {
            (TAKEN, ..) => Ok(None),
            (_, _, complaints) => anyhow::bail!("cannot keep another `apply` off {}: {complaints}", self.name),
        }
    }
}
