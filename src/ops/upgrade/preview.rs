//! What an upgrade would do on this host once `apply` has brought its programs, for the plan of the whole cluster.

use std::path::PathBuf;

use anyhow::Result;

use super::{
    Round,
    plan::{self, Rehearsal},
    worker,
};
use crate::{
    config::{Role, paths},
    fleet::{Session, outage},
    host::{Host, services::KUBELET},
    kubeadm::static_pod::{API_SERVER, ETCD},
    node::{Agent, Lifecycle, Wanted, changes::Changes, kubelet, target::Target},
    pki,
    remote::questions::{Delivery, Preview},
};

/// It refuses as the upgrade would. `agent` is that of a dry run.
pub async fn preview(agent: &Agent, config: &Wanted, delivery: Delivery) -> Result<Preview> {
    let settings = agent.settings(config, delivery.version)?;
    if settings.node.role == Role::Worker {
        let session = Session::new(agent, settings, pki::read(&agent.host)?)?;
        worker::check_version(&session, Lifecycle::read(&agent.host)?.intent().is_some()).await?;
        let (target, mut changes) = worker::prepare(&session, &agent.host.stage()?, config).await?;
        if !delivery.has_images {
            target.require_images(&agent.host, &session.settings).await?;
        }
        if delivery.has_kubelet {
            add_kubelet(&agent.host, &target, &mut changes, delivery)?;
        }
        return Ok(describe(&changes, worker::edited(&changes), None));
    }
    let Round { work, mut facts, .. } = Box::pin(Round::next(agent, config, false)).await?;
    if delivery.has_kubelet {
        add_kubelet(&agent.host, work.target()?, &mut facts.changes, delivery)?;
    }
    plan::check(&facts)?;
    facts.missing_image.filter(|_| !delivery.has_images).map_or(Ok(()), Err)?;
    let changes = &facts.changes;
    let outage = facts.quorum.cluster().and_then(|it| outage(it, changes.restarts(ETCD), changes.restarts(API_SERVER)));
    Ok(Preview {
        rehearses: facts.rehearsal == Rehearsal::Due,
        cannot_rehearse: if let Rehearsal::Impossible(why) = &facts.rehearsal { Some(why.clone()) } else { None },
        ..describe(changes, changes.edited.clone(), outage)
    })
}

fn add_kubelet(host: &Host, target: &Target, changes: &mut Changes, delivery: Delivery) -> Result<()> {
    changes.restart.extend(target.pod_names().into_iter().chain([KUBELET.into()]));
    kubelet::require_cgroups(host, target, delivery.last_version)?;
    kubelet::require_start(host, target, delivery.version)
}

fn describe(changes: &Changes, edited: Vec<PathBuf>, outage: Option<&str>) -> Preview {
    let mut diffs = changes.diffs();
    // The plan shows the config's own difference.
    diffs.retain(|path, _| !path.starts_with(paths::KUBEADM_INPUT) && !path.starts_with(paths::CONFIG));
    Preview {
        has_changes: !diffs.is_empty() || !changes.misrecorded.is_empty() || !edited.is_empty(),
        restarts: changes.restart.clone(),
        outage: outage.map(String::from),
        diffs,
        edited,
        ..Preview::default()
    }
}
