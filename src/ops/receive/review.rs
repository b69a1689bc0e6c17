//! Whether this host is as the config says, by what runs and what is on its disk now.

use std::path::Path;

use anyhow::Result;
use futures::future::join_all;

use crate::{
    addons,
    base::{Refusal, first_line},
    config::{Addon, Config, Role, paths},
    driver::Work,
    fleet::{Diagnosis, Session},
    health,
    host::{Host, services::KUBELET},
    node::{Agent, Wanted, identity, running, state::HostState},
    remote::questions::{Delivery, Obstacle, Preview, Review, ReviewHost},
    steps,
    supply::config_files,
};

/// `preview` is that of `upgrade`.
pub async fn review(agent: &Agent, preview: impl AsyncFn(&Wanted, Delivery) -> Result<Preview>) -> Result<Review> {
    let request: ReviewHost = serde_json::from_reader(std::io::stdin())?;
    let (host, wanted) = (&agent.host, Wanted::given(Config::parse("the config", request.config.as_bytes())?));
    let mut review = Review {
        node_name: identity::registered_name(host)?,
        files_digest: config_files::digest(&host.read_tree(paths::CONFIG_FILES)?),
        ..Review::default()
    };
    if running::is_parked(host)? {
        review.down.push("the control plane is stopped".into());
        return Ok(review);
    }
    // A host with no config of its own is about to get this one.
    let Ok(mut session) = Session::open(agent) else {
        review.upgrade = Some(preview(&wanted, request.delivery).await.map_err(obstacle));
        return Ok(review);
    };
    review.down = what_is_down(&session).await?;
    review.has_service_due = steps::is_service_due(host, &session.settings).await?;
    if request.is_upgrade_due || may_have_edits(host)? {
        review.upgrade = Some(preview(&wanted, request.delivery).await.map_err(obstacle));
    }
    if session.settings.node.role == Role::Worker {
        let faults = health::report(&Diagnosis::find(agent)?).await.faults;
        review.faults = faults.iter().map(|fault| format!("{}; {}", fault.problem, fault.remedy)).collect();
    } else if request.compares_addons && session.is_api_ready().await {
        session.settings.addons = agent.current_settings(&wanted)?.addons;
        review.addons = differing_addons(&Work::new(session)?).await?;
    }
    Ok(review)
}

fn obstacle(error: anyhow::Error) -> Obstacle {
    let may_pass = error.downcast_ref::<Refusal>().is_none_or(|refusal| refusal.is_temporary);
    Obstacle { message: format!("{error:#}"), may_pass }
}

/// A worker that version 0.1.0 has joined has no record of its kubelet's files.
fn may_have_edits(host: &Host) -> Result<bool> {
    let is_recorded = HostState::load(host)?.files.contains_key(Path::new(paths::KUBELET_CONFIG));
    Ok(!is_recorded || !health::edited(host, true)?.is_empty())
}

async fn what_is_down(session: &Session) -> Result<Vec<String>> {
    let (host, mut down) = (session.host(), Vec::new());
    if !host.services()?.is_running(KUBELET).await? {
        down.push("the kubelet is stopped".into());
    }
    down.extend(steps::changed_sysctl(session).map(|name| format!("the sysctl {name} was changed")));
    if session.settings.node.role == Role::ControlPlane {
        let failing = health::failing_pods(session).await;
        if failing.is_empty() && steps::is_node_whole(session).await.is_ok_and(|is_whole| !is_whole) {
            down.push("its Node is missing or has lost its role".into());
        }
        down.extend(failing.iter().map(|name| format!("{name} is not healthy")));
    }
    Ok(down)
}

/// One that cannot be compared counts as different, and applying it shows why.
async fn differing_addons(work: &Work) -> Result<Vec<String>> {
    let (host, settings) = (work.session.host(), &work.session.settings);
    let (api, kubeconfig) = (&work.session.api().await?, &host.locate(work.kubeconfig()?)?);
    let context = addons::Context { host, api, kubeconfig, scratch: work.staging.path(), settings };
    let compare = async |addon: &Addon| {
        let difference = addons::difference(&context, addon).await.unwrap_or_else(|error| Some(first_line(&error)));
        difference.map(|difference| format!("{}: {difference}", addon.name))
    };
    Ok(join_all(settings.addons.iter().map(compare)).await.into_iter().flatten().collect())
}
