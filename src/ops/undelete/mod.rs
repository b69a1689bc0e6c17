//! `undelete`: bring objects back from the repository, through the live API.

mod existing;
mod fields;
mod item;
mod live;
mod owners;
mod plan;
mod rules;
mod select;
mod volumes;
mod write;

use std::{cell::RefCell, collections::BTreeMap, rc::Rc};

use anyhow::{Context, Result};
use serde::Serialize;

pub use self::item::{Action, Item};
use self::{live::Live, write::Writer};
use crate::{
    archive::{Archive, Asked, Release, Which},
    backup::stream::{Goal, Moment},
    base::{Usage, clock, events, refuse, refuse_unless},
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
    /// In the order in which they are made.
    pub objects: Vec<Item>,
}

pub async fn run(agent: &Agent, request: Request) -> Result<Undeleted> {
    if !request.asked.has_name() {
        return Err(Usage("name what to bring back, as in namespace/shop or deploy/web".into()).into());
    }
    let objects = Rc::new(RefCell::new(Vec::new()));
    let report = drive(agent, Command::Unjournalled, async |_| propose(agent, &request, objects.clone()).await).await?;
    Ok(Undeleted { report, objects: objects.take() })
}

async fn propose(agent: &Agent, request: &Request, result: Rc<RefCell<Vec<Item>>>) -> Result<Proposal> {
    let session = Session::on_control_plane(agent, "undelete")?;
    let live = Live::connect(&session).await?;
    live.check_selector(request.selector.as_deref()).await?;
    let archive = Box::pin(Archive::open(agent, &Which::default())).await?;
    let target = archive.scope(&request.asked).await?.object().context("no object is named")?;
    let state = match request.at {
        Some(goal) => archive.state(&archive.place(goal).await?).await?,
        None => {
            let living = live.living(&target).await?;
            match (Box::pin(archive.before_deletion(&target, living.as_ref())).await?, living) {
                (Some(state), _) => state,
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
    events::note(format!("taking {target} from {}", state.place));
    let ids = select::candidates(&state, &target)?;
    refuse_unless!(
        ids.contains(&target),
        "{} is not in {}. Without --at, the last moment before its deletion is taken",
        target.arguments(),
        state.place
    );
    let decoder = Box::pin(archive.decoder(&state, ids.clone(), Release::Running)).await?;
    let (items, volumes) = select::items(&decoder, ids, &target, request.selector.as_deref()).await?;
    let place = state.place.clone();
    drop(state);

    let writer = Rc::new(Writer::new(live, decoder, request, archive));
    let items = Box::pin(plan::make(&writer, items, volumes, &target, !agent.options.dry_run)).await?;
    if let Some(first) = items.iter().find(|item| item.action == Action::Blocked)
        && !items.iter().any(|item| item.action.writes())
        && !agent.options.dry_run
    {
        refuse!("{} cannot come back: {}", first.id.arguments(), first.reason);
    }
    let plan = steps(&writer, &items);
    writer.items.replace(items);
    Ok(Proposal::unjournalled(plan, Work::new(session)?).concluding(async move |_, report| {
        let (report, items) = (report?, writer.items.take());
        let summary = summary(&items, report.dry_run, place.moment);
        let changed = report.changed && items.iter().any(|item| item.action.writes());
        result.replace(items);
        Ok(Report { summary, changed, backup: Some(place.base.id), moment: Some(place.moment), ..report })
    }))
}

fn steps(writer: &Rc<Writer>, items: &[Item]) -> Plan {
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
    let (writer, description) =
        (writer.clone(), "try again what a webhook has stopped, and link objects to their owners");
    let last = Step::new("owners", description, Recovery::Keep, async move |_| writer.finish().await);
    let last = (!plan.is_empty()).then_some(last);
    plan.then(last)
}

fn summary(items: &[Item], is_dry_run: bool, moment: Moment) -> String {
    let count = |wanted: fn(&Item) -> bool| items.iter().filter(|item| wanted(item)).count();
    let (written, age) = (count(|item| item.action.writes()), clock::age(moment.time));
    let mut text = match (written, is_dry_run) {
        (0, _) => "Nothing was changed.".into(),
        (_, true) => format!("Dry run: {written} of {} objects would come back as they were {age} ago.", items.len()),
        (_, false) => format!("{written} of {} objects are back as they were {age} ago.", items.len()),
    };
    for (count, what) in [
        (count(|item| item.action == Action::Differs), "Different now, and replaced only with --overwrite"),
        (count(|item| item.has_lost_data), "Claims whose data is gone"),
        (count(|item| item.action == Action::Blocked), "Not brought back; remove the cause, and run this again"),
    ] {
        text.extend((count > 0).then(|| format!(" {what}: {count}.")));
    }
    text
}
