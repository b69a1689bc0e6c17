//! `bootstrap`: make a new cluster on this host.

use anyhow::Result;
use jiff::Timestamp;

use super::{
    Agent, Refusal, Report,
    backup::{Shelf, shelf},
    install::Install,
    local::Local,
    refusal::require,
    session::{Session, answering, api_answers},
    steps::{Step, Work},
    target::Target,
};
use crate::{
    backup::Reason,
    config::{Role, Version},
    engine::Plan,
    etcd::data::Data,
    pki,
};

#[derive(Clone, Debug)]
struct Facts {
    local: Local,
    /// Where something answers that would be this cluster.
    answering: Option<String>,
    shelf: Shelf,
    cluster_name: String,
}

/// With `back_up` the other hosts find what they need to join as soon as this returns.
pub async fn run(agent: &Agent, back_up: bool) -> Result<Report> {
    let config = agent.config()?;
    agent.claim_host()?;
    let settings = agent.settings(&config, agent.founding_version(&config).await?)?;
    require(settings.node.role == Role::ControlPlane, || Refusal::NotControlPlane("bootstrap"))?;
    let mut session = Session::new(agent, settings.clone(), pki::read(&agent.host)?)?;
    let local = session.local()?;
    if local.owner().is_some() && !local.is_resuming("bootstrap") && session.is_api_ready().await {
        return Ok(Report::idle("bootstrap", format!("This host runs {} already.", settings.cluster_name)));
    }
    check_host(&local)?;

    // Looking around takes as long as making the keys, so both happen at once; no key reaches the disk before its turn.
    let staging = agent.host.stage()?;
    let prepare = async {
        let (mut credentials, for_keys) = (session.credentials.clone(), settings.clone());
        let found = move || {
            pki::found(&for_keys, &credentials, Timestamp::now())
                .map(|new| credentials.extend(new))
                .map(|()| credentials)
        };
        let credentials = tokio::task::spawn_blocking(found).await??;
        Target::prepare(agent, &staging, &settings, &credentials, pki::Scope::Unfit).await
    };
    let (facts, target) = tokio::join!(observe(&session), prepare);
    let facts = facts?;
    check(&facts)?;
    let mut target = target?;
    target.keep_config(agent, &config)?;
    if !facts.local.started {
        // Without a token of its own, a second cluster founded at this address would get the same ID.
        let own = format!("{}={}", settings.node.etcd_name, settings.etcd_peer_url());
        target.first_start(&own, "new", Some(&pki::random_hex(8)))?;
    }
    session.credentials = target.material.clone();
    session.commit_to_own();

    let install = Install::observe(&session, &target).await?;
    let plan = plan(&facts.local, &install, settings.kubernetes_version, back_up);
    let report = Work::new(&session, &staging, Some(&target)).run(&plan, None).await?;
    Ok(report.saying(format!("{} is up, at {}.", settings.cluster_name, settings.endpoint.url()), ""))
}

async fn observe(session: &Session<'_>) -> Result<Facts> {
    let (settings, others) = (&session.settings, session.other_hosts());
    let (endpoint, member, shelf) = tokio::join!(api_answers(&settings.endpoint), answering(&others), shelf(session));
    Ok(Facts {
        // Read last: if this host's own earlier try is what answered, its data is there by now.
        local: session.local()?,
        answering: endpoint.then(|| settings.endpoint.to_string()).or(member),
        shelf,
        cluster_name: settings.cluster_name.clone(),
    })
}

fn check_host(local: &Local) -> Result<(), Refusal> {
    local.require_volume()?;
    require(local.is_blank() || (local.is_resuming("bootstrap") && !lost_its_data(local)), || Refusal::NotBlank)
}

/// The cluster did run, so making it again would replace it by an empty one.
fn lost_its_data(local: &Local) -> bool {
    local.data == Data::None && local.has_done("await-pods")
}

fn check(facts: &Facts) -> Result<(), Refusal> {
    check_host(&facts.local)?;
    if facts.local.data != Data::None {
        return Ok(());
    }
    if let Some(at) = &facts.answering {
        return Err(Refusal::ClusterExists(at.clone()));
    }
    match &facts.shelf {
        Shelf::NotConfigured | Shelf::NoRepository | Shelf::Empty => Ok(()),
        Shelf::Backups(_) => Err(Refusal::BackupsExist(facts.cluster_name.clone())),
        Shelf::Unknown(why) => Err(Refusal::RepositoryUnknown(why.clone())),
    }
}

fn plan(local: &Local, install: &Install, version: Version, back_up: bool) -> Plan<Step> {
    let plan = install
        .prepare(Plan::new("bootstrap"), !local.is_blank(), None)
        .then([Step::PrepareData])
        .then([install.start()])
        .then(install.meanwhile())
        .then([
            Step::MarkNode,
            Step::Publish,
            Step::CoreAddons,
            Step::RecordHost,
            Step::Progress { reached: version, finished: true },
        ])
        .then(back_up.then_some(Step::Backup(Reason::Regular)));
    install.addons(plan, false)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_blank_host_of_a_cluster_that_surely_does_not_exist_bootstraps() {
        let blank = Facts { local: Local::blank(), answering: None, shelf: Shelf::Empty, cluster_name: "lab".into() };
        let on = |local| Facts { local, ..blank.clone() };
        let answered = |local| Facts { answering: Some("cp2".into()), ..on(local) };
        let with = |shelf| Facts { shelf, ..blank.clone() };
        for (facts, expected) in [
            (blank.clone(), Ok(())),
            (with(Shelf::NoRepository), Ok(())),
            (with(Shelf::Backups("a".into())), Err(Refusal::BackupsExist("lab".into()))),
            (with(Shelf::Unknown("timeout".into())), Err(Refusal::RepositoryUnknown("timeout".into()))),
            (answered(Local::blank()), Err(Refusal::ClusterExists("cp2".into()))),
            (answered(Local::blank().interrupted("bootstrap", &[])), Err(Refusal::ClusterExists("cp2".into()))),
            (answered(Local::member(1, 1).interrupted("bootstrap", &["swap"])), Ok(())),
            (on(Local::member(1, 1)), Err(Refusal::NotBlank)),
            (on(Local::member(1, 1).interrupted("join", &[])), Err(Refusal::NotBlank)),
            (on(Local { started: true, ..Local::blank() }), Err(Refusal::NotBlank)),
            (
                on(Local { started: true, ..Local::blank() }.interrupted("bootstrap", &["await-pods"])),
                Err(Refusal::NotBlank),
            ),
            (
                on(Local { missing_volume: Some("/data".into()), ..Local::blank() }),
                Err(Refusal::VolumeMissing("/data".into())),
            ),
        ] {
            assert_eq!(check(&facts), expected, "{facts:?}");
        }
    }
}
