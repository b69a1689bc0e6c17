//! `addons`: apply the config's add-ons, in their order.

use anyhow::{Context, Result};

use super::{
    Agent, Report,
    session::Session,
    steps::{Step, Work},
};
use crate::{addons, config::Settings, engine::Plan};

pub async fn run(agent: &Agent) -> Result<Report> {
    agent.claim_host()?;
    let session = Session::on_control_plane(agent, "addons")?;
    session.api().await?.ready().await.context("this host's API server is not ready; see `agent status`")?;
    let spread = session.settings.shared_tuning.core_dns.then_some(Step::SpreadDns { joining: false });
    let plan = append(Plan::new("addons").then(spread), &wanted(agent, &session.settings), false);
    let report = Work::new(&session, &agent.host.stage()?, None).run_unjournalled(&plan).await?;
    Ok(report.saying("The add-ons are applied.", "The config has no add-ons."))
}

pub(super) fn wanted(agent: &Agent, settings: &Settings) -> Vec<String> {
    settings.addons.iter().filter(|_| !agent.options.skip_addons).map(|addon| addon.name.clone()).collect()
}

pub(super) fn append(plan: Plan<Step>, names: &[String], only_missing: bool) -> Plan<Step> {
    names.iter().fold(plan, |plan, name| plan.then([Step::Addon { name: name.clone(), only_missing }]))
}

pub(super) async fn apply(work: &Work<'_>, name: &str, only_missing: bool) -> Result<()> {
    let (host, settings) = (work.session.host(), &work.session.settings);
    let addon = settings.addons.iter().find(|addon| addon.name == name).context("no such add-on")?;
    let (api, kubeconfig) = (&work.session.api().await?, &host.locate(work.kubeconfig()?)?);
    let context = addons::Context { host, api, kubeconfig, scratch: work.staging.path(), settings };
    if only_missing && addons::is_installed(&context, addon).await? {
        return Ok(());
    }
    addons::apply(&context, addon).await.context("the control plane is up; mend the add-on and run `agent addons`")
}
