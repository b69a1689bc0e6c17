//! Results on stdout, as text or JSON.

use std::{io::Write, process::ExitCode};

use anyhow::Result;
use serde::Serialize;
use serde_json::{Value, json};

use super::progress::{Output, say};
use crate::{
    backup::{Entry, stream::Window, timeline::Extent},
    base::clock,
    config::yaml,
    driver::Report,
    etcd::{Cluster, Member},
    node::history,
    ops::{
        backup::{Streamed, Verified},
        log::Listing,
    },
    pki,
};

/// One result in both forms.
pub struct Shown {
    pub json: Value,
    text: String,
    pub code: u8,
}

impl Shown {
    pub fn new(value: &impl Serialize, text: String) -> Result<Self> {
        Ok(Self { json: serde_json::to_value(value)?, text, code: 0 })
    }

    /// For a check that found a fault.
    pub fn failing_if(self, fault: bool) -> Self {
        Self { code: fault.into(), ..self }
    }

    pub fn print(self, output: Output) -> ExitCode {
        let text = if output == Output::Json { format!("{:#}", self.json) } else { self.text };
        match if text.is_empty() { Ok(()) } else { writeln!(std::io::stdout(), "{}", text.trim_end()) } {
            Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
                say(&format!("error: cannot write the result: {error}"));
                ExitCode::FAILURE
            }
            _ => ExitCode::from(self.code),
        }
    }
}

pub fn failure(error: &anyhow::Error, code: u8, output: Output) {
    let message = format!("{error:#}");
    match output {
        Output::Text => say(&format!("{}: {message}", if code == 3 { "refused" } else { "error" })),
        Output::Json => {
            say(&json!({"event": "error", "message": message}).to_string());
            Shown { json: json!({"error": message, "exitCode": code}), text: String::new(), code }.print(output);
        }
    }
}

/// Columns as wide as their widest cell.
pub fn table<const N: usize>(head: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = [head.map(String::from)].into_iter().chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line =
        |row: &[String; N]| row.iter().zip(widths).map(|(cell, width)| format!("{cell:<width$}  ")).collect::<String>();
    rows.iter().map(|row| line(row).trim_end().to_owned() + "\n").collect()
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

pub fn mebibytes(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}

pub fn report(report: &Report) -> Result<Shown> {
    let steps = report.steps.iter().zip(1..).map(|(step, n)| format!("{n:>2}. {}\n", step.description));
    let plan = if report.dry_run { steps.collect() } else { String::new() };
    let undo = report.undo.as_ref().filter(|_| report.dry_run).map(|undo| format!("{undo}\n\n")).unwrap_or_default();
    Shown::new(report, format!("{}{undo}{plan}{}", report.diff, report.summary))
}

pub fn lines<T: Serialize>(items: &[T], line: impl Fn(&T) -> String) -> Result<Shown> {
    Shown::new(&items, items.iter().map(|item| line(item) + "\n").collect())
}

/// Something that is YAML by nature.
pub fn document(text: String) -> Result<Shown> {
    Shown::new(&yaml::parse::<Value>(text.as_bytes())?, text)
}

pub fn windows(windows: &[Window]) -> Result<Shown> {
    let row = |Window { timeline, from, to, .. }: &Window| {
        let revisions = format!("{} to {}", from.revision, to.revision);
        [format!("{:.3}", from.time), format!("{:.3}", to.time), revisions, or_dash(timeline.as_ref())]
    };
    let text = match windows {
        [] => "No stream can be restored; `backup.continuous: true` in the config starts one.".into(),
        _ => table(["ANY MOMENT FROM", "TO", "REVISIONS", "TIMELINE"], windows.iter().map(row)),
    };
    Shown::new(&windows, text)
}

pub fn timelines(timelines: &[Extent]) -> Result<Shown> {
    let is_fork = timelines.iter().filter(|extent| extent.is_current).count() > 1;
    let row = |Extent { timeline, last, is_current, .. }: &Extent| {
        let state = match (is_current, is_fork) {
            (false, _) => "replaced",
            (true, false) => "current",
            (true, true) => "FORK",
        };
        let origin = timeline.origin.as_ref();
        let left = origin.and_then(|it| Some(format!("{} at revision {}", it.parent.as_ref()?, it.revision)));
        [timeline.id.clone(), state.into(), format!("{:.0}", last.time), or_dash(origin), or_dash(left)]
    };
    Shown::new(&timelines, table(["TIMELINE", "STATE", "LAST SEEN", "BEGUN BY", "FROM"], timelines.iter().map(row)))
}

pub fn backups(entries: &[Entry], streamed: &Streamed) -> Result<Shown> {
    let row = |entry: &Entry| {
        let note = match entry {
            Entry { superseded: true, .. } => "superseded".into(),
            Entry { legacy: true, .. } => "by KubeZero".into(),
            Entry { reason, .. } => or_dash(*reason),
        };
        let note = if entry.pins.is_empty() { note } else { note + ", pinned" };
        let time = entry.time.strftime("%FT%TZ").to_string();
        [
            entry.short_id().into(),
            time,
            clock::age(entry.time),
            or_dash(entry.kubernetes_version),
            or_dash(entry.bytes.map(mebibytes)),
            note,
            entry.label.clone().unwrap_or_default(),
        ]
    };
    let mut text = table(["ID", "TIME", "AGE", "KUBERNETES", "SIZE", "KIND", "LABEL"], entries.iter().map(row));
    if !streamed.windows.is_empty() {
        text += &format!("\n{}", windows(&streamed.windows)?.text);
    }
    if streamed.timelines.len() > 1 {
        text += &format!("\n{}", timelines(&streamed.timelines)?.text);
    }
    Shown::new(
        &entries,
        if entries.is_empty() { "This cluster has no backup yet; `agent backup` takes one.".into() } else { text },
    )
}

pub fn log(listing: &Listing) -> Result<Shown> {
    let row = |entry: &history::Entry| {
        let outcome = json!(entry.outcome).as_str().unwrap_or_default().to_owned();
        let (time, took) = (entry.time.strftime("%FT%TZ").to_string(), entry.seconds.map(|it| format!("{it:.0} s")));
        let cells = [
            time,
            entry.node.clone(),
            entry.user.clone(),
            entry.command.clone(),
            outcome,
            or_dash(took),
            entry.message.clone(),
        ];
        cells.map(|cell| cell.replace(char::is_control, " "))
    };
    let text = match listing.entries.is_empty() {
        true => "No command is on record.\n".into(),
        false => {
            table(["TIME", "HOST", "USER", "COMMAND", "RESULT", "TOOK", "MESSAGE"], listing.entries.iter().map(row))
        }
    };
    Shown::new(listing, listing.unchecked.iter().fold(text, |text, what| format!("{text}not checked: {what}\n")))
}

pub fn drill(verified: &Verified) -> Result<Shown> {
    let Verified { id, time, drill, seconds, stream } = verified;
    let counts = table(["KIND", "COUNT"], drill.kinds.iter().map(|(kind, count)| [kind.clone(), count.to_string()]));
    let proof = format!("its hashes, revision {} and PKI are good, and {}", drill.revision, drill.secret);
    let mut replayed = String::new();
    if let Some((earlier, keys)) = stream.as_ref().and_then(|it| it.compared_with.as_ref().zip(it.equal_keys)) {
        replayed += &format!(" The stream leads to it from backup {earlier:.8}, with all {keys} keys equal.");
    }
    if let Some(moment) = stream.as_ref().and_then(|it| it.reached) {
        replayed += &format!(" The stream restores up to {moment}.");
    }
    Shown::new(
        verified,
        format!(
            "{counts}Backup {id:.8}, {} old, restores: {proof}.{replayed} That took {seconds:.1} s.",
            clock::age(*time)
        ),
    )
}

pub fn certificates(reports: &[pki::Report]) -> Result<Shown> {
    let row = |report: &pki::Report| {
        let expires = or_dash(report.expires.map(|time| time.strftime("%F %RZ")));
        [report.path.display().to_string(), expires, report.issuer.clone(), report.state.to_string()]
    };
    let due = reports.iter().any(|report| report.state.needs_action());
    let advice = if due { "`agent certs renew` renews what is due." } else { "" };
    Ok(Shown::new(&reports, table(["CERTIFICATE", "EXPIRES", "ISSUER", "STATE"], reports.iter().map(row)) + advice)?
        .failing_if(due))
}

pub fn member_state(member: &Member) -> &'static str {
    match (&member.status, member.learner) {
        (None, _) => "silent",
        (Some(_), true) => "learning",
        (Some(status), _) if !status.serving => "no quorum",
        (Some(status), _) if status.leader => "leader",
        (Some(_), _) => "follower",
    }
}

pub fn members(cluster: &Cluster) -> Result<Shown> {
    let object = |member: &Member| {
        let status = member.status.as_ref();
        json!({
            "name": member.name, "id": format!("{:x}", member.id), "peerUrls": member.peer_urls, "learner": member.learner,
            "leader": member.is_leader(), "serving": member.is_serving(), "version": status.map(|status| status.version),
            "bytes": status.map(|status| status.size), "alarms": status.map(|status| &status.alarms),
        })
    };
    let row = |member: &Member| {
        let (version, size) = member.status.as_ref().map(|status| (status.version, mebibytes(status.size))).unzip();
        [
            member.label().into(),
            format!("{:x}", member.id),
            member_state(member).into(),
            or_dash(version),
            or_dash(size),
            member.peer_urls.join(","),
        ]
    };
    let text = table(["MEMBER", "ID", "STATE", "VERSION", "SIZE", "PEER URL"], cluster.members.iter().map(row));
    Shown::new(&Vec::from_iter(cluster.members.iter().map(object)), text)
}
