//! `bootstrap`: make a new cluster on this host.

use anyhow::Result;

use crate::{
    backup::Reason,
    base::{Refusal, clock, refuse, refuse_unless, task},
    config::{Role, Version},
    driver::{Plan, Proposal, Report, Work, drive},
    etcd::data::Data,
    fleet::{
        BackupState, Session,
        probes::{answering, api_answers},
        refusals,
    },
    kubeadm::static_pod::SCHEDULER,
    node::{
        Admission, Agent, Command, Intent, Local, Milestone, Wanted, fixed,
        inspection::{self, Purpose},
        running,
        target::Target,
    },
    pki,
    steps::{self, Install},
};

#[derive(Clone, Debug)]
struct Facts {
    local: Local,
    /// Where something answers that would be this cluster.
    answering: Option<String>,
    backups: BackupState,
    cluster_name: String,
}

/// With `back_up` the other hosts find what they need to join as soon as this returns.
pub async fn run(agent: &Agent, back_up: bool) -> Result<Report> {
    drive(agent, Command::Bootstrap, async |admission| propose(agent, admission, back_up).await).await
}

async fn propose(agent: &Agent, admission: Admission, back_up: bool) -> Result<Proposal> {
    let config = Wanted::to_apply(agent, admission)?.ok_or_else(Wanted::missing)?;
    config.check_usable()?;
    let settings = agent.settings(&config, agent.founding_version(&config).await?)?;
    refuse_unless!(settings.node.role == Role::ControlPlane, refusals::not_control_plane("bootstrap"));
    let mut session = Session::new(agent, settings.clone(), pki::read(&agent.host)?)?;
    let local = session.local()?;
    if local.owner().is_some() && admission != Admission::Resume && session.is_api_ready().await {
        return Ok(Proposal::idle("bootstrap", format!("This host runs {} already.", settings.cluster_name)));
    }
    check_host(&local)?;

    // Looking around takes as long as making the keys, so both happen at once; no key reaches the disk before its turn.
    let staging = agent.host.stage()?;
    let prepare = async {
        let (mut credentials, for_keys) = (session.credentials.clone(), settings.clone());
        let found = move || {
            pki::found(&for_keys, &credentials, clock::now()).map(|new| credentials.extend(new)).map(|()| credentials)
        };
        let credentials = task::blocking(found).await??;
        Target::prepare(agent, &staging, &settings, &credentials, pki::Scope::Unfit).await
    };
    let (facts, target) = tokio::join!(observe(&session), prepare);
    let facts = facts?;
    check(&facts)?;
    let mut target = target?;
    target.keep_config(&agent.host, &config)?;
    if facts.local.data != Data::None && facts.local.intent() == Some(&Intent::Bootstrap { has_run: true }) {
        fixed::check_member(|name| running::pod(&agent.host, name), &target)?;
    }
    if !facts.local.started && !facts.local.parked {
        // Without a token of its own, a second cluster founded at this address would get the same ID.
        let own = format!("{}={}", settings.node.etcd_name, settings.etcd_peer_url());
        target.first_start(&own, "new", Some(&pki::random_hex(8)))?;
    }
    session.credentials = target.material.clone();
    session.commit_to_own();

    let inspecting = inspection::require_fit(&agent.host, &settings, Purpose::Found);
    let (install, ()) = tokio::try_join!(Install::observe(&session, &target), inspecting)?;
    let install = if facts.local.parked { install.after_parking() } else { install };
    let plan = plan(&facts.local, &install, settings.kubernetes_version, back_up);
    let change = Proposal::journalled(plan, Work::toward(session, staging, target)).applying(&config);
    Ok(change.saying(format!("{} is up, at {}.", settings.cluster_name, settings.endpoint.url()), ""))
}

async fn observe(session: &Session) -> Result<Facts> {
    let (settings, others) = (&session.settings, session.other_hosts());
    let (endpoint, member, backups) =
        tokio::join!(api_answers(&settings.endpoint), answering(&others), BackupState::read(session));
    Ok(Facts {
        // Read last: if this host's own earlier try is what answered, its data is there by now.
        local: session.local()?,
        answering: endpoint.then(|| settings.endpoint.to_string()).or(member),
        backups,
        cluster_name: settings.cluster_name.clone(),
    })
}

fn check_host(local: &Local) -> Result<(), Refusal> {
    local.require_data_in_sight()?;
    match local.intent() {
        _ if local.is_blank() => Ok(()),
        // Making it again would replace a cluster that has run by an empty one.
        Some(Intent::Bootstrap { has_run }) if !has_run || local.data != Data::None => Ok(()),
        _ => Err(refusals::not_blank()),
    }
}

fn check(facts: &Facts) -> Result<(), Refusal> {
    check_host(&facts.local)?;
    if facts.local.data != Data::None {
        return Ok(());
    }
    if let Some(at) = &facts.answering {
        refuse!(Refusal::temporary(format!("a cluster answers already, at {at}; use `agent join`")));
    }
    match &facts.backups {
        BackupState::NotConfigured | BackupState::NoRepository | BackupState::Empty => Ok(()),
        BackupState::Backups(_) => refuse!(
            "the repository has backups of `{}`; use `agent join` if that cluster runs and `agent restore` if not. \
             A new cluster needs another clusterName or repository",
            facts.cluster_name
        ),
        BackupState::Unknown(why) => {
            refuse!(Refusal::temporary(format!("cannot tell whether this cluster has backups: {why}")))
        }
    }
}

fn plan(local: &Local, install: &Install, version: Version, back_up: bool) -> Plan {
    let plan = install
        .prepare(Plan::new("bootstrap"), !local.is_blank(), None)
        .then([steps::prepare_data()])
        .then([install.start()])
        .then(install.meanwhile_without(&[SCHEDULER]).into_iter().chain(local.parked.then(steps::remove_manifests)))
        .then(install.await_virtual_ip().into_iter().chain([
            steps::await_scheduler(),
            steps::mark_node(),
            steps::publish_first(),
            steps::core_addons(),
            install.confirm_stable(),
            steps::record_host(),
        ]))
        // Once this is done a rerun only adds the add-ons, so every check must have passed.
        .then([steps::progress(version, true).marking(Milestone::HostIsSetUp)])
        .then(back_up.then(|| steps::take_backup(Reason::Regular)));
    install.addons(plan, false)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_blank_host_of_a_cluster_that_surely_does_not_exist_bootstraps() {
        let blank =
            Facts { local: Local::blank(), answering: None, backups: BackupState::Empty, cluster_name: "lab".into() };
        let on = |local| Facts { local, ..blank.clone() };
        let answered = |local| Facts { answering: Some("cp2".into()), ..on(local) };
        let with = |backups| Facts { backups, ..blank.clone() };
        let (begun, without_data) =
            (|has_run| Intent::Bootstrap { has_run }, || Local { started: true, ..Local::blank() });
        for (facts, refusal) in [
            (blank.clone(), ""),
            (with(BackupState::NoRepository), ""),
            (with(BackupState::Backups("a".into())), "has backups of `lab`"),
            (with(BackupState::Unknown("timeout".into())), "timeout"),
            (answered(Local::blank()), "at cp2"),
            (answered(Local::blank().interrupted(begun(false))), "at cp2"),
            (answered(Local::member(1, 1).interrupted(begun(false))), ""),
            (on(Local::member(1, 1)), "has been a member"),
            (on(Local::member(1, 1).interrupted(Intent::Join)), "has been a member"),
            (on(without_data()), "has been a member"),
            (on(without_data().interrupted(begun(true))), "has been a member"),
            (on(Local { missing_volume: Some("/data".into()), ..Local::blank() }), "nothing is mounted"),
        ] {
            let said = check(&facts).err().map(|it| it.to_string()).unwrap_or_default();
            assert!(said.contains(refusal) && said.is_empty() == refusal.is_empty(), "{facts:?}: {said}");
        }
    }
}
