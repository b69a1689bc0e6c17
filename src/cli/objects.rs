//! The commands about Kubernetes objects, `history` and `undelete`: their arguments and their output.

use anyhow::Result;
use clap::{Args, Subcommand};
use serde_json::json;

use super::{
    show::{Shown, or_dash, table},
    time,
};
use crate::{
    archive::{Asked, Id, Which},
    backup::stream::Goal,
    config::yaml,
    node::Agent,
    ops::{
        history::{self, Change, Comparison, Listing},
        undelete::{self, Item, Outcome, Undeleted},
    },
};

#[derive(Args)]
pub struct OfCluster {
    /// Whose backups, where there is no config and several clusters share the repository
    #[arg(long, value_name = "NAME")]
    pub cluster: Option<String>,
}

#[derive(Args)]
pub struct OfTimeline {
    #[command(flatten)]
    pub of: OfCluster,
    /// That timeline of `agent backup list --timelines`, by its ID or the start of it
    #[arg(long, value_name = "ID")]
    pub timeline: Option<String>,
}

#[derive(Args)]
pub struct Objects {
    /// As kubectl takes it: deploy/web, tills.lab.test/one, or only a kind
    #[arg(value_name = "KIND/NAME", num_args = 1..=2)]
    words: Vec<String>,
    /// [default: all, but `default` to read one named object]
    #[arg(long, short, value_name = "NAME")]
    namespace: Option<String>,
}

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct History {
    #[command(subcommand)]
    command: Option<Reading>,
    #[command(flatten)]
    objects: Objects,
    /// Only changes from then on: 2026-03-01T12:00:00Z, local time as in 13:00:30, '10m ago' or 10m
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// Only deletions
    #[arg(long)]
    deleted: bool,
    /// How many of the latest changes
    #[arg(long, value_name = "COUNT", default_value = "1000")]
    limit: usize,
    #[command(flatten)]
    of: OfTimeline,
}

#[derive(Subcommand)]
enum Reading {
    /// Print objects as they were, in YAML; this needs only the repository
    #[command(after_help = "Example: agent history show configmap/prices -n shop --at '10m ago'")]
    #[command(mut_arg("words", |words| words.required(true)))]
    Show {
        #[command(flatten)]
        source: Source,
        /// A time, or a revision that `history` has listed [default: the last version]
        #[arg(long, alias = "revision", value_name = "TIME")]
        at: Option<String>,
    },
    /// Compare the objects of two moments; this needs only the repository
    #[command(after_help = "Example: agent history diff namespace/shop --from '1h ago'")]
    Diff {
        #[command(flatten)]
        source: Source,
        /// A time, or a revision
        #[arg(long, value_name = "TIME")]
        from: String,
        /// [default: the last moment that is stored]
        #[arg(long, value_name = "TIME")]
        to: Option<String>,
    },
}

#[derive(Args)]
struct Source {
    #[command(flatten)]
    objects: Objects,
    /// Print the values of Secrets; `agent log` records that
    #[arg(long)]
    show_secrets: bool,
    #[command(flatten)]
    of: OfTimeline,
}

#[derive(Args)]
#[command(mut_arg("words", |words| words.required(true).help("As kubectl takes it: namespace/shop, deploy/web or crd/tills.lab.test")))]
#[command(mut_arg("namespace", |namespace| namespace.help("[default: default]")))]
pub struct Undelete {
    #[command(flatten)]
    objects: Objects,
    /// A time, or a revision that `history` has listed [default: the last moment before the deletion began]
    #[arg(long, alias = "revision", value_name = "TIME")]
    at: Option<String>,
    /// Only the objects with these labels, and what they own
    #[arg(long, short = 'l')]
    selector: Option<String>,
    /// Also replace objects that exist and differ
    #[arg(long)]
    overwrite: bool,
    /// Print the values of Secrets in the differences
    #[arg(long)]
    show_secrets: bool,
}

impl Objects {
    fn asked(self) -> Result<Asked> {
        Ok(Asked::parse(&self.words, self.namespace)?)
    }

    fn in_backups(self, OfTimeline { of, timeline }: OfTimeline) -> Result<history::Request> {
        Ok(history::Request { asked: self.asked()?, which: Which { cluster: of.cluster, timeline } })
    }
}

fn moment(agent: &Agent, flag: &str, text: Option<String>) -> Result<Option<Goal>> {
    text.map(|text| time::moment(&agent.host, flag, &text)).transpose()
}

impl History {
    pub fn shows_secrets(&self) -> bool {
        matches!(&self.command, Some(Reading::Show { source, .. } | Reading::Diff { source, .. }) if source.show_secrets)
    }

    pub async fn run(self, agent: &Agent) -> Result<Shown> {
        match self.command {
            None => {
                // kubectl's own --since takes a duration.
                let since = |text: String| {
                    time::read(&agent.host, "--since", &text)
                        .or_else(|error| time::read(&agent.host, "", &(text + " ago")).or(Err(error)))
                };
                let (since, only_deleted, limit) = (self.since.map(since).transpose()?, self.deleted, self.limit);
                let filter = history::Filter { since, only_deleted, limit };
                listing(&history::list(agent, self.objects.in_backups(self.of)?, filter).await?)
            }
            Some(Reading::Show { source: Source { objects, show_secrets, of }, at }) => {
                let object =
                    history::show(agent, objects.in_backups(of)?, moment(agent, "--at", at)?, show_secrets).await?;
                Shown::new(&object, yaml::to_string(&object)?)
            }
            Some(Reading::Diff { source: Source { objects, show_secrets, of }, from, to }) => {
                let moments =
                    [time::moment(&agent.host, "--from", &from)?, moment(agent, "--to", to)?.unwrap_or(Goal::Latest)];
                comparison(&history::diff(agent, objects.in_backups(of)?, moments, show_secrets).await?)
            }
        }
    }
}

impl Undelete {
    pub async fn run(self, agent: &Agent) -> Result<Shown> {
        let Self { objects, at, selector, overwrite, show_secrets: shows_secrets } = self;
        let (asked, at) = (objects.asked()?, moment(agent, "--at", at)?);
        undeleted(&undelete::run(agent, undelete::Request { asked, at, selector, overwrite, shows_secrets }).await?)
    }
}

fn word(value: impl serde::Serialize) -> String {
    json!(value).as_str().unwrap_or_default().into()
}

fn place(id: &Id) -> [String; 2] {
    [or_dash(id.home().map(|home| home.name)), id.to_string()]
}

/// Names come from the cluster's users.
fn printable<const N: usize>(cells: [String; N]) -> [String; N] {
    cells.map(|cell| cell.replace(char::is_control, " "))
}

fn listing(listing: &Listing) -> Result<Shown> {
    let row = |Change { time, revision, change, id, user }: &Change| {
        let [namespace, object] = place(id);
        printable([format!("{time:.3}"), revision.to_string(), word(change), namespace, object, or_dash(user.as_ref())])
    };
    let mut text = match listing.changes.is_empty() {
        true => "The stream has no such change.
"
        .into(),
        false => table(["TIME", "REVISION", "CHANGE", "NAMESPACE", "OBJECT", "BY"], listing.changes.iter().map(row)),
    };
    text.extend(listing.is_cut.then_some(
        "There are older changes; raise --limit to see them.
",
    ));
    text.extend(listing.unchecked.iter().map(|what| {
        format!(
            "not checked: {what}
"
        )
    }));
    Shown::new(listing, text)
}

fn comparison(comparison: &Comparison) -> Result<Shown> {
    let text = String::from_iter(comparison.objects.iter().map(|object| &*object.diff));
    Shown::new(comparison, if text.is_empty() { "Nothing differs.".into() } else { text })
}

fn undeleted(result: &Undeleted) -> Result<Shown> {
    let row = |item: &Item| {
        let [namespace, object] = place(&item.id);
        printable([word(item.action), namespace, object, item.reason.clone()])
    };
    let Outcome { objects, notes, .. } = &result.outcome;
    let notes = String::from_iter(notes.iter().map(|note| note.replace(char::is_control, " ") + "\n"));
    let diffs = String::from_iter(objects.iter().map(|item| &*item.diff));
    let text = table(["ACTION", "NAMESPACE", "OBJECT", "NOTE"], objects.iter().map(row))
        + &diffs
        + &notes
        + &result.report.summary;
    Ok(Shown::new(result, text)?.failing_if(!result.report.dry_run && objects.iter().any(Item::is_incomplete)))
}
