//! `certs renew`: reissue what is due, and restart just what reads it. It needs no API server.

use anyhow::Result;
use jiff::Timestamp;

use super::{
    Agent, Refusal, Report,
    changes::Changes,
    refusal::require,
    session::Session,
    steps::{Step, Work, can_be_spared},
};
use crate::{
    config::Role,
    engine::{Plan, events},
    etcd::Member,
    kubeadm::static_pod::{API_SERVER, CORE, ETCD},
    pki,
};

pub async fn run(agent: &Agent, scope: pki::Scope) -> Result<Report> {
    agent.claim_host()?;
    let mut session = Session::open(agent)?;
    if session.settings.node.role == Role::Worker {
        return Ok(Report::idle("renew", "A worker's kubelet renews its own certificates."));
    }
    require(session.has_credentials(), || Refusal::NotInstalled)?;
    let local = session.local()?;
    let resuming = local.is_resuming("renew");
    let mut issued = pki::issue(&session.settings, &session.credentials, scope, Timestamp::now())?;
    if issued.is_empty() && !resuming {
        return Ok(Report::idle("renew", "No certificate is due."));
    }
    let old = session.credentials.clone();
    session.credentials.extend(issued.clone());
    let mut narrowed = pki::without_admin_group(&session.settings, &old, &session.credentials, Timestamp::now())?;
    // The role binding needs an API server, and a renewal must work without one.
    if !narrowed.is_empty() && !session.is_api_ready().await {
        narrowed.clear();
    }
    session.credentials.extend(narrowed.clone());
    issued.extend(narrowed.clone());
    let changes = Changes::between(&agent.host, issued.into_iter().map(|(path, file)| (path, Some(file))).collect())?;

    let cluster = session.lock_if_quorate("renew").await?.filter(|cluster| cluster.has_quorum());
    // A member that does not serve is no loss to the cluster.
    let serving = cluster.as_ref().and_then(|cluster| session.own_member(cluster).filter(|own| own.is_serving()));
    if let Some((cluster, own)) = cluster.as_ref().zip(serving).filter(|_| changes.restarts(ETCD)) {
        require(can_be_spared(cluster, own.id), || Refusal::Ailing(cluster.ailing()))?;
    }
    let checkable = local.started && (cluster.is_some() || resuming);
    let plan = plan(changes, serving, checkable, !narrowed.is_empty());
    let staging = agent.host.stage()?;
    let work = Work::new(&session, &staging, None);
    // A timer must renew also on a host where something else is unfinished, without erasing the record of that.
    let report = if local.require_settled("renew").is_ok() && checkable {
        work.run(&plan, None).await?
    } else {
        work.run_unjournalled(&plan).await?
    };
    if !checkable && report.changed {
        events::note(
            "the cluster did not serve, so the new certificates were not checked in use; `agent up` waits for it",
        );
    }
    Ok(report.saying("The certificates are renewed.", ""))
}

fn plan(changes: Changes, serving: Option<&Member>, checkable: bool, binds: bool) -> Plan<Step> {
    let disturbed = serving.filter(|_| changes.restarts(API_SERVER));
    let pods = changes.restart.iter().cloned().chain(CORE.map(String::from)).collect::<std::collections::BTreeSet<_>>();
    let checks = [Step::AwaitPods(pods.into_iter().collect()), Step::CheckServed];
    let stopping = disturbed.filter(|_| changes.restarts(ETCD));
    Plan::new("renew")
        .then(binds.then_some(Step::BindKubeletClient))
        .then(stopping.map(|own| Step::HandOver(own.into())))
        .then(stopping.map(|own| Step::ConfirmSafe(own.into())))
        .then([Step::Swap(changes)])
        .then([Step::RootKubeconfig])
        .then(checks.into_iter().filter(|_| checkable))
}
