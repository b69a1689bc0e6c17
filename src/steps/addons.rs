//! Applying the config's add-ons, in their order.

use anyhow::Context;

use crate::{
    driver::{Plan, Recovery, Step},
    fleet::Session,
};

pub fn addon_names(session: &Session) -> Vec<String> {
    let addons = session.settings.addons.iter().filter(|_| !session.agent.options.skip_addons);
    addons.map(|addon| addon.name.clone()).collect()
}

pub fn then_addons(plan: Plan, names: &[String], only_missing: bool) -> Plan {
    names.iter().fold(plan, |plan, name| plan.then([addon(name.clone(), only_missing)]))
}

fn addon(name: String, only_missing: bool) -> Step {
    Step::new(
        "addon",
        format!("apply the add-on {name}{}", if only_missing { ", if it is missing" } else { "" }),
        Recovery::Harmless,
        async move |work| {
            let (host, settings) = (work.session.host(), &work.session.settings);
            let addon = settings.addons.iter().find(|addon| addon.name == name).context("no such add-on")?;
            let (api, kubeconfig) = (&work.session.api().await?, &host.locate(work.kubeconfig()?)?);
            let context = crate::addons::Context { host, api, kubeconfig, scratch: work.staging.path(), settings };
            if only_missing && crate::addons::is_installed(&context, addon).await? {
                return Ok(());
            }
            crate::addons::apply(&context, addon)
                .await
                .context("the control plane is up; correct the add-on and run `agent addons`")
        },
    )
}
