//! The proof that a member's data is as `destroy` has left it after the last backup, for a run that was interrupted.

use anyhow::Result;

use crate::{
    config::Settings,
    remote::{Remote, input, parcel::SCRATCH},
};

/// Takes the note's path and etcd's folder from the arguments. etcd writes to its log whenever it starts.
const PRELUDE: &str = r#"note=$1 data=$2; shift 2; state() { stat -c '%n %s %y' "$data"/member/wal/*.wal; }"#;

fn note() -> String {
    format!("{SCRATCH}/stopped")
}

/// One job stops the member and writes the note, so that a lost connection cannot come between them.
pub async fn perform(remote: &Remote, settings: &Settings, stop: &[&str]) -> Result<()> {
    let script = format!(r#"{PRELUDE}; "$@" && state >"$note""#);
    let (note, data) = (note(), settings.etcd.data_dir.to_string_lossy());
    remote.perform(&[&["sh", "-c", &script, "sh", &note, &data], stop].concat(), b"").await.map(drop)
}

pub async fn holds(remote: &Remote, settings: &Settings) -> Result<bool> {
    let script = format!(r#"{PRELUDE}; if [ -s "$note" ] && [ "$(state)" = "$(cat "$note")" ]; then echo same; fi"#);
    let said = remote.run(&script, &[&note(), &settings.etcd.data_dir.to_string_lossy()], || input("")).await?;
    Ok(said.trim() == "same")
}
