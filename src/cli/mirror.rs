//! `backup mirror`: its arguments, and its status as text.

use std::{path::PathBuf, time::Duration};

use anyhow::{Result, ensure};
use clap::Args;
use jiff::Timestamp;

use super::{
    repository::absolute,
    show::{self, Shown},
    time,
};
use crate::{
    backup::mirror::DEFAULT_KEEP,
    base::{Usage, clock},
    config::parse_duration,
    node::Agent,
    ops::backup::{End, MirrorRequest, MirrorStatus},
};

/// A stream needs its base, and gets a new one only every 12 hours.
const SHORTEST_KEEP: Duration = Duration::from_hours(24);

#[derive(Args)]
pub struct Mirror {
    /// The mirror: a folder, sftp: or s3:. It must be empty at first
    #[arg(long, value_name = "REPOSITORY", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    to: String,
    /// The cluster's repository [default: RESTIC_REPOSITORY]
    #[arg(long, value_name = "REPOSITORY")]
    from: Option<String>,
    /// The credentials of the cluster's repository, as NAME=value lines
    #[arg(long, value_name = "FILE")]
    from_environment_file: Option<PathBuf>,
    /// The credentials of the mirror
    #[arg(long, value_name = "FILE")]
    to_environment_file: Option<PathBuf>,
    /// The repository's password. With it, the agent verifies the mirror every day [default: by restic's variables]
    #[arg(long, value_name = "FILE")]
    password_file: Option<PathBuf>,
    /// How long a file stays after the source has dropped it [default: 14d]
    #[arg(long, value_name = "DURATION", value_parser = parse_keep)]
    keep: Option<Duration>,
    /// Copy what is there, and exit
    #[arg(long, group = "action")]
    once: bool,
    /// Say how far the mirror is, and exit 1 if it has a problem
    #[arg(long, group = "action")]
    status: bool,
    /// End an alarm whose cause was your own change
    #[arg(long, group = "action")]
    accept: bool,
    /// Stop the mirror, and set aside the backups that reached it after this time
    #[arg(long, group = "action", value_name = "TIME")]
    as_of: Option<String>,
}

fn parse_keep(text: &str) -> Result<Duration, String> {
    Some(parse_duration(text)?).filter(|keep| *keep >= SHORTEST_KEEP).ok_or("expected at least 1d".into())
}

impl Mirror {
    pub fn is_endless(&self) -> bool {
        !(self.once || self.status || self.accept || self.as_of.is_some())
    }

    pub async fn run(self, agent: &Agent) -> Result<Shown> {
        ensure!(!agent.options.dry_run, Usage("a mirror has no dry run; --status changes nothing".into()));
        let request = MirrorRequest {
            from: End { location: self.from, environment_file: absolute(&self.from_environment_file)? },
            to: End { location: Some(self.to), environment_file: absolute(&self.to_environment_file)? },
            password_file: absolute(&self.password_file)?,
            keep: self.keep.unwrap_or(DEFAULT_KEEP),
        };
        match self.as_of {
            Some(text) => show::report(&request.rewind(time::read(&agent.host, "--as-of", &text)?).await?),
            None if self.accept => show::report(&request.accept().await?),
            None if self.status => shown(&request.status().await?),
            None if self.once => shown(&Box::pin(request.once()).await?),
            None => match Box::pin(request.serve()).await? {},
        }
    }
}

fn shown(status: &MirrorStatus) -> Result<Shown> {
    let ago = |time: Option<Timestamp>| time.map_or("none".into(), |time| format!("{} ago", clock::age(time)));
    let mut lines =
        vec![format!("Last backup  {}", ago(status.last_backup)), format!("Last drill   {}", ago(status.last_drill))];
    for (cluster, stream) in &status.streams {
        lines.push(format!("Stream       {cluster}, at revision {} of {}", stream.revision, ago(Some(stream.grew))));
    }
    lines.extend(status.problems.iter().map(|problem| format!("FAULT: {problem}")));
    lines.push(
        if status.problems.is_empty() { "The mirror is up to date." } else { "The mirror needs attention." }.into(),
    );
    Ok(Shown::new(status, lines.join("\n"))?.failing_if(!status.problems.is_empty()))
}
