//! `addons`: apply the config's add-ons, in their order.

use anyhow::{Context, Result};

use crate::{
    backup::Reason,
    base::refuse_unless,
    driver::{Plan, Proposal, Report, Work, drive},
    fleet::Session,
    kubeadm::static_pod::CORE,
    node::{Admission, Agent, Applied, Command, Wanted, journal::Outcome},
    steps,
};

pub async fn run(agent: &Agent) -> Result<Report> {
    finish(agent, "addons", false).await
}

/// Also ends a bootstrap or a join of which only the add-ons are left, under that operation's name.
pub async fn finish(agent: &Agent, operation: &'static str, back_up: bool) -> Result<Report> {
    drive(agent, Command::Addons, async |admission| {
        let (wanted, mut session) = (Wanted::read(agent)?, Session::on_control_plane(agent, operation)?);
        session.settings.addons = agent.current_settings(&wanted)?.addons;
        let (resumes, local) = (admission == Admission::Resume, session.local()?);
        refuse_unless!(!local.parked, "this host's control plane is stopped; start it with `agent up` first");
        if !resumes {
            session.api().await?.ready().await.context("this host's API server is not ready; see `agent status`")?;
        }
        let names = steps::addon_names(&session);
        let plan = Plan::new(operation)
            .then(resumes.then(|| steps::await_pods(CORE)))
            .then(back_up.then(|| steps::take_backup(Reason::Regular)))
            .then(session.settings.shared_tuning.core_dns.then(|| steps::spread_dns(false)));
        let plan = steps::then_addons(plan, &names, operation == "join")
            .then(resumes.then(|| steps::close_journal(Outcome::Done)));
        Ok(Proposal::unjournalled(plan, Work::new(session)?).concluding(async move |Work { session, .. }, result| {
            let report = result?.saying("The add-ons are applied.", "The config has no add-ons.");
            if !report.dry_run && !session.agent.options.skip_addons {
                Applied::read(&session.agent)?.record_addons(session.host(), &wanted)?;
            }
            Ok(report)
        }))
    })
    .await
}
