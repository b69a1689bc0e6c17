//! The arguments that name a backup, and the commands under `backup`.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use jiff::Timestamp;

use crate::cli::{
    mirror::Mirror,
    objects::{OfCluster, OfTimeline},
    repository::OldRepository,
};

#[derive(Args)]
pub struct WhichBackup {
    /// Exactly that backup, by its ID or the start of it
    #[arg(long, value_name = "ID")]
    pub snapshot: Option<String>,
    /// The newest backup from before this time, with its zone
    #[arg(long, value_name = "TIME", conflicts_with = "snapshot", value_parser = parse_time)]
    pub before: Option<Timestamp>,
    #[command(flatten)]
    pub history: OfTimeline,
}

#[derive(Subcommand)]
pub enum Backup {
    /// Create the repository
    #[command(after_help = "Example: agent backup init")]
    Init,
    /// List this cluster's backups, newest first, and the windows in which any moment can be restored
    #[command(after_help = "Example: agent backup list --output json")]
    List {
        /// Only the windows, also in JSON
        #[arg(long)]
        windows: bool,
        /// Only the timelines, also in JSON
        #[arg(long, conflicts_with = "windows")]
        timelines: bool,
        #[command(flatten)]
        of: OfCluster,
    },
    /// Prove that a backup restores, touching nothing live
    #[command(after_help = "Example: agent backup verify --snapshot 4f2a9c1e")]
    Verify(WhichBackup),
    /// After a fork, make this cluster's timeline the one that a restore takes
    #[command(after_help = "Example: agent backup settle")]
    Settle,
    /// Keep a backup, whatever the retention says
    #[command(after_help = "Example: agent backup pin 4f2a9c1e")]
    Pin(OneBackup),
    /// Leave a pinned backup to the retention again
    #[command(after_help = "Example: agent backup unpin 4f2a9c1e")]
    Unpin(OneBackup),
    /// Go to the repository that the config now names, with the history of the old one
    #[command(after_help = "Example: agent backup move --stolen")]
    Move {
        #[command(flatten)]
        old: OldRepository,
        /// Somebody else may have the old password, or may have written to the old repository
        #[arg(long)]
        stolen: bool,
    },
    /// On another machine, keep a copy of the repository that the cluster cannot erase
    #[command(after_help = "Example: agent backup mirror --from s3:https://s3.example.com/backups --to /srv/mirror")]
    Mirror(Box<Mirror>),
    /// Change the repository's password, on each control-plane host; after a leak use `move`
    #[command(after_help = "Example: agent backup rotate-password --new-password-file /root/new-password")]
    RotatePassword {
        /// A file that holds the new password
        #[arg(long, value_name = "FILE")]
        new_password_file: PathBuf,
    },
}

#[derive(Args)]
pub struct OneBackup {
    /// A backup's ID, or the start of it
    pub id: String,
    #[command(flatten)]
    pub of: OfCluster,
}

pub fn parse_label(text: &str) -> Result<String, String> {
    let is_one_line = (1..=200).contains(&text.trim().chars().count()) && !text.contains(char::is_control);
    is_one_line.then(|| text.into()).ok_or_else(|| "expected one line of 1 to 200 characters".into())
}

/// A time without a zone could be hours off, and so be the wrong backup.
fn parse_time(text: &str) -> Result<Timestamp, String> {
    text.parse()
        .map_err(|_| "expected a time with its zone, as in 2026-03-01T12:00:00Z or '2026-03-01 13:00+01:00'".into())
}
