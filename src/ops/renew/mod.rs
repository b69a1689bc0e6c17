//! `certs renew`: reissue what is due, and restart just what reads it. It needs no API server.

mod extend;

use std::{collections::BTreeSet, path::Path};

use anyhow::{Result, ensure};
use futures::future::try_join_all;

use crate::{
    base::{Refusal, clock, events, refuse_unless, wait_for},
    config::{Role, paths},
    driver::{Plan, Proposal, Recovery, Report, Step, Work, drive},
    fleet::{Disruption, Session, may_restart, outage, refusals},
    host::FileSet,
    kubeadm::static_pod::{API_SERVER, CORE, ETCD},
    node::{Admission, Agent, Applied, Command, changes::Changes, identity},
    pki, steps,
};

pub async fn run(agent: &Agent, scope: pki::Scope) -> Result<Report> {
    drive(agent, Command::Renew, async |admission| propose(agent, scope, FileSet::new(), admission).await).await
}

/// It needs no cluster, so it also works once a CA has expired.
pub async fn extend_ca(agent: &Agent) -> Result<Report> {
    let mut report = drive(agent, Command::Renew, async |admission| {
        let extended = extend::choose(agent).await?;
        let scope = if extended.is_empty() { pki::Scope::Unfit } else { pki::Scope::All };
        propose(agent, scope, extended, admission).await
    })
    .await?;
    let has_extended = !report.steps.is_empty();
    let told =
        drive(agent, Command::Unjournalled, async |_| extend::propose_publishing(agent, has_extended).await).await?;
    report.changed |= told.changed;
    report.steps.extend(told.steps);
    Ok(report.saying(told.summary, "The CAs last as long as certificates.caValidity already."))
}

/// `extended` are CAs with a later end.
async fn propose(agent: &Agent, scope: pki::Scope, extended: FileSet, admission: Admission) -> Result<Proposal> {
    let (host, applied) = (&agent.host, Applied::read(agent)?);
    let mut session = Session::new(agent, applied.settings(agent)?, pki::read(host)?)?;
    if session.settings.node.role == Role::Worker {
        return Ok(Proposal::idle("renew", "A worker's kubelet renews its own certificates."));
    }
    session.require_control_plane("certs renew")?;
    let (resumes, now) = (admission == Admission::Resume, clock::now());
    let old = session.credentials.clone();
    session.credentials.extend(extended.clone());
    let mut issued = pki::issue(&session.settings, &session.credentials, scope, now)?;
    issued.extend(extended);
    if issued.is_empty() && !resumes {
        return Ok(Proposal::idle("renew", "No certificate is due."));
    }
    applied.require_intact()?;
    identity::require_address(&session.settings)?;
    session.credentials.extend(issued.clone());
    let mut narrowed = pki::without_admin_group(&session.settings, &old, &session.credentials, now)?;
    // The role binding needs an API server that takes it, and a renewal must work without one.
    let can_bind =
        async || anyhow::Ok(session.is_api_ready().await && session.api().await?.takes_kubelet_client().await);
    if !narrowed.is_empty() && !can_bind().await? {
        narrowed.clear();
    }
    session.credentials.extend(narrowed.clone());
    issued.extend(narrowed.clone());
    host.keep_modes(issued.iter_mut())?;
    let changes = Changes::between(host, issued.into_iter().map(|(path, file)| (path, Some(file))).collect())?;

    let quorum = session.lock_if_held("renew").await?;
    let is_unusable = |report: &pki::Report| {
        report.path.starts_with(Path::new(paths::PKI).join("etcd"))
            && report.state.needs_action()
            && report.state != pki::State::Due
    };
    refuse_unless!(
        !(changes.restarts(ETCD) && quorum.may_depend_on_this_host())
            || pki::inspect(&session.settings, &old, now).iter().any(is_unusable),
        Refusal::temporary(
            "cannot tell whether the cluster has quorum, and a renewal restarts etcd. Try again when `agent status` \
             shows a quorum, or first run `agent stop --lose-quorum`"
        )
    );
    let cluster = quorum.held().ok();
    let serving = cluster.and_then(|cluster| session.own_member(cluster).filter(|own| own.is_serving()));
    let stopping = serving.filter(|_| changes.restarts(ETCD));
    if let Some((cluster, own)) = cluster.zip(stopping) {
        session.require_no_maintenance_elsewhere(cluster).await?;
        refuse_unless!(may_restart(cluster, own.id), refusals::not_serving(&cluster.unhealthy_members()));
    }
    let disruption = match (serving, cluster) {
        (Some(_), _) => Disruption::Restart,
        (None, Some(_)) => Disruption::Repair,
        (None, None) => Disruption::Accepted,
    };
    let outage = cluster.and_then(|cluster| outage(cluster, changes.restarts(ETCD), changes.restarts(API_SERVER)));
    outage.into_iter().for_each(events::warn);
    let local = session.local()?;
    let checkable = local.started && !local.parked && (cluster.is_some() || resumes);
    let pods = BTreeSet::from_iter(changes.restart.iter().cloned().chain(CORE.map(String::from)));
    let plan = Plan::new("renew")
        .then((!narrowed.is_empty()).then(|| steps::bind_kubelet_client(true)))
        .then(stopping.map(|own| steps::hand_over(own.into())))
        .then(stopping.map(|own| steps::confirm_safe(own, disruption)))
        .then([steps::swap(changes, disruption)])
        .then([steps::root_kubeconfig()])
        .then([steps::await_pods(pods), check_served()].into_iter().filter(|_| checkable));
    let propose = if checkable || resumes { Proposal::journalled } else { Proposal::unjournalled };
    Ok(propose(plan, Work::new(session)?).concluding(async move |_, result| {
        let report = result?;
        if !checkable && report.changed {
            events::note(
                "the cluster did not serve, so the new certificates were not checked in use; `agent up` waits for it",
            );
        }
        Ok(report.saying("The certificates are renewed.", ""))
    }))
}

fn check_served() -> Step {
    Step::new(
        "check-served",
        "check that the new certificates are served",
        Recovery::Keep,
        async move |Work { session, .. }| {
            let served = pki::served(&session.settings, &pki::read(session.host())?);
            let check = async |(name, server, certificate): &(&str, _, Vec<u8>)| {
                wait_for(&format!("{name} to serve its new certificate"), steps::START, async || {
                    ensure!(pki::presented(server).await? == *certificate, "it serves another one");
                    Ok(())
                })
                .await
            };
            try_join_all(served.iter().map(check)).await.map(drop)
        },
    )
}
