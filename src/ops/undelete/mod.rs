//! `undelete`: bring objects back from the repository, through the live API.

mod check;
mod delivery;
mod existing;
mod fields;
mod finished;
mod gitops;
mod item;
mod json;
mod live;
mod owners;
mod plan;
mod rules;
mod select;
mod services;
mod snapshots;
mod status;
mod summary;
mod taken;
mod volumes;
mod write;

use std::{cell::RefCell, collections::BTreeMap, rc::Rc, time::Duration};

use anyhow::{Context, Result};
use serde::Serialize;

pub use self::item::{Action, Item};
use self::{live::Live, select::Selection, write::Writer};
use crate::{
    archive::{Archive, Asked, Deletion, Id, Life, Which},
    backup::stream::Goal,
    base::{Usage, events, refuse, refuse_unless},
    driver::{Plan, Proposal, Recovery, Report, Step, Work, drive},
    fleet::Session,
    node::{Agent, Command},
};

pub struct Request {
    pub asked: Asked,
    pub at: Option<Goal>,
    pub selector: Option<String>,
    pub overwrite: bool,
    pub shows_secrets: bool,
}

#[derive(Serialize)]
pub struct Undeleted {
    #[serde(flatten)]
    pub report: Report,
    #[serde(flatten)]
    pub outcome: Outcome,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Outcome {
    /// In the order in which they are made.
    pub objects: Vec<Item>,
    /// Of the named object, the latest first.
    pub earlier_lives: Vec<Life>,
    /// What else the user may have meant, and what may undo the work.
    pub notes: Vec<String>,
}

pub async fn run(agent: &Agent, request: Request) -> Result<Undeleted> {
    if !request.asked.has_name() {
        return Err(Usage("name what to bring back, as in namespace/shop or deploy/web".into()).into());
    }
    let outcome = Rc::new(RefCell::default());
    let report = drive(agent, Command::Unjournalled, async |_| propose(agent, &request, outcome.clone()).await).await?;
    Ok(Undeleted { report, outcome: outcome.take() })
}

async fn propose(agent: &Agent, request: &Request, outcome: Rc<RefCell<Outcome>>) -> Result<Proposal> {
    let (session, which) = (Session::on_control_plane(agent, "undelete")?, Which::default());
    let (live, archive) = tokio::join!(Box::pin(Live::connect(&session)), Box::pin(Archive::open(agent, &which)));
    let live = live?;
    live.check_selector(request.selector.as_deref()).await?;
    let archive = archive?;
    let target = archive.scope(&request.asked).await?.object().context("no object is named")?;
    let deletion = Box::pin(find(&archive, &live, &target, request.at)).await?;
    let (selection, earlier_lives) = tokio::join!(
        Box::pin(select::decode(&archive, &deletion, &target, request)),
        Box::pin(earlier_lives(&archive, &deletion, &target, request.at))
    );
    let Selection { decoder, items, storage } = selection?;
    let mut notes = summary::other_moments(&target, &deletion.left_out, &earlier_lives);
    let place = deletion.state.place.clone();
    drop(deletion);

    let writer = Rc::new(Writer::new(live, decoder, request, archive));
    let subject = plan::Subject { target: &target, storage, moment: place.moment };
    let items = Box::pin(plan::make(&writer, items, &subject, !agent.options.dry_run)).await?;
    if let Some(first) = items.iter().find(|item| item.action == Action::Blocked)
        && !items.iter().any(|item| item.action.writes())
        && !agent.options.dry_run
    {
        refuse!("{} cannot come back: {}", first.id.arguments(), first.reason);
    }
    let plan = steps(&writer, &items, check::turn(&items));
    writer.items.replace(items);
    Ok(Proposal::unjournalled(plan, Work::new(session)?).concluding(async move |_, report| {
        let (report, objects) = (report?, writer.items.take());
        notes.extend(gitops::notes(&writer.live, &objects).await);
        let summary = summary::text(&objects, report.dry_run, place.moment);
        let changed = report.changed && objects.iter().any(|item| item.action.writes() || item.action == Action::Gone);
        outcome.replace(Outcome { objects, earlier_lives, notes });
        Ok(Report { summary, changed, backup: Some(place.base.id), moment: Some(place.moment), ..report })
    }))
}

async fn find(archive: &Archive, live: &Live, target: &Id, at: Option<Goal>) -> Result<Deletion> {
    let deletion = match at {
        Some(goal) => archive.as_of(&archive.place(goal).await?, target).await?,
        None => {
            let living = live.living(target).await?;
            match (Box::pin(archive.deletion(target, living.as_ref())).await?, living) {
                (Some(deletion), _) => deletion,
                (None, Some(_)) => refuse!(
                    "{} exists, and the repository has no deleted one. To take it, or what it contains, from an earlier \
                     moment, pass --at TIME; `agent history {0}` lists the changes",
                    target.arguments()
                ),
                (None, None) => refuse!(
                    "no backup has {}. Check the name and the namespace; `agent history --deleted` lists what was deleted",
                    target.arguments()
                ),
            }
        }
    };
    events::note(format!("taking {target} from {}", deletion.state.place));
    refuse_unless!(
        deletion.ids.contains(target),
        "{} is not in {}. Without --at, the agent uses the last moment before its deletion",
        target.arguments(),
        deletion.state.place
    );
    if !deletion.went_first.is_empty() {
        events::note(format!("also taking what was deleted just before it: {}", summary::names(&deletion.went_first)));
    }
    Ok(deletion)
}

/// Whoever names a moment has chosen the life already.
async fn earlier_lives(archive: &Archive, deletion: &Deletion, target: &Id, at: Option<Goal>) -> Vec<Life> {
    if at.is_some() {
        return Vec::new();
    }
    archive.earlier_lives(&deletion.state, target).await.unwrap_or_else(|error| {
        events::warn(format!("cannot tell whether there was an earlier {target}: {error:#}"));
        Vec::new()
    })
}

fn steps(writer: &Rc<Writer>, items: &[Item], turn: Duration) -> Plan {
    let mut stages = BTreeMap::<usize, Vec<usize>>::new();
    for (index, item) in items.iter().enumerate().filter(|(_, item)| item.action.writes()) {
        stages.entry(item.rank).or_default().push(index);
    }
    let plan = stages.into_values().fold(Plan::new("undelete"), |plan, indexes| {
        let mut counts = BTreeMap::<&str, usize>::new();
        indexes.iter().for_each(|index| *counts.entry(items[*index].id.plural()).or_default() += 1);
        let counts = Vec::from_iter(counts.into_iter().map(|(plural, count)| format!("{plural} ({count})")));
        let (description, writer) = (format!("bring back {}", counts.join(", ")), writer.clone());
        plan.then([Step::new("objects", description, Recovery::Keep, async move |_| writer.write_all(&indexes).await)])
    });
    if plan.is_empty() {
        return plan;
    }
    let (linker, description) =
        (writer.clone(), "retry the objects that a webhook blocked, and link objects to their owners");
    let link = Step::new("owners", description, Recovery::Keep, async move |_| linker.finish().await);
    let (checker, description) = (writer.clone(), "check that the objects stay");
    let check = Step::new("check", description, Recovery::Check, async move |_| {
        check::read_again(&checker, turn).await;
        Ok(())
    });
    plan.then([link]).then([check])
}
