//! `top`: its arguments and its output.

use anyhow::Result;
use clap::Args;

use super::{
    show::{Shown, table},
    time,
};
use crate::{
    node::Agent,
    ops::top::{self, Request, Row, Usage, User, WritesSince},
};

#[derive(Args)]
pub struct Top {
    /// Count the writes from then on, in the continuous backup: 1h, '10m ago' or a time [default: those since etcd's last
    /// compaction]
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// How many of the largest rows each table has, and how many of the most written
    #[arg(long, value_name = "COUNT", default_value = "10", value_parser = clap::value_parser!(u32).range(1..))]
    limit: u32,
}

impl Top {
    pub async fn run(self, agent: &Agent) -> Result<Shown> {
        let read = |text: &str| {
            time::read(&agent.host, "--since", text)
                .or_else(|error| time::read(&agent.host, "--since", &format!("{text} ago")).map_err(|_| error))
        };
        let since = self.since.as_deref().map(read).transpose()?;
        let found = top::run(agent, Request { since, limit: self.limit as usize }).await?;
        Shown::new(&found, text(&found))
    }
}

fn size(bytes: u64) -> String {
    let unit = [(30, "GiB"), (20, "MiB"), (10, "KiB")].into_iter().find(|(bits, _)| bytes >> bits > 0);
    unit.map_or(format!("{bytes} B"), |(bits, name)| format!("{:.1} {name}", bytes as f64 / f64::from(1 << bits)))
}

fn rows(title: &str, rows: &[Row]) -> String {
    let row = |Row { name, usage: it }: &Row| {
        [
            name.clone(),
            it.keys.to_string(),
            size(it.bytes),
            size(it.old_bytes),
            it.writes.to_string(),
            size(it.written_bytes),
        ]
    };
    table([title, "KEYS", "SIZE", "OLD REVISIONS", "WRITES", "WRITTEN"], rows.iter().map(row))
}

fn summary(top: &top::Top) -> String {
    let Usage { keys, bytes, old_bytes, writes, written_bytes } = top.total;
    let since = match top.writes_since {
        WritesSince::Revision(0) => "the cluster began".into(),
        WritesSince::Revision(number) => format!("etcd's last compaction, at revision {number}"),
        WritesSince::Time(time) => format!("{time:.0}"),
    };
    let mut text = format!(
        "Read from {}, at revision {}.\nThe database has {} of a quota of {}: {} in {keys} keys, {} of old revisions, and {} \
         of free space and overhead.\n{writes} writes of {} since {since}.\n",
        top.source,
        top.revision,
        size(top.database_bytes),
        size(top.quota_bytes),
        size(bytes),
        size(old_bytes),
        size(top.database_bytes.saturating_sub(bytes + old_bytes)),
        size(written_bytes),
    );
    if top.is_out_of_space == Some(true) {
        text += "etcd has the alarm NOSPACE. Stop the writer. `agent etcd defrag` then frees the old revisions and the free \
                 space, and clears the alarm if the keys fit.\n";
    }
    text
}

fn text(top: &top::Top) -> String {
    let user = |User { name, requests, resource }: &User| [name.clone(), requests.to_string(), resource.clone()];
    let users = match &top.users[..] {
        [] => format!("The audit logs have no write since {:.0}.\n", top.users_since),
        users => {
            let title = format!("USER, IN THE AUDIT LOGS SINCE {:.0}", top.users_since);
            table([&title, "WRITES", "MOSTLY"], users.iter().map(user))
        }
    };
    let unchecked = top.unchecked.iter().map(|what| format!("Not checked: {what}.\n")).collect();
    let tables =
        [("KIND", &top.kinds), ("NAMESPACE", &top.namespaces), ("WRITER", &top.writers), ("OBJECT", &top.objects)];
    let tables = tables.map(|(title, of_table)| rows(title, of_table)).join("\n");
    [summary(top), tables, users, unchecked].join("\n")
}
