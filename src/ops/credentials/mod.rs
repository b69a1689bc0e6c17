//! `certs check`, `kubeconfig` and `ticket`.

use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::json;

use crate::{
    backup,
    base::{Usage, clock, events, refuse_unless, within},
    cluster::{objects::FOR_TICKETS, ticket::Ticket},
    config::{Role, paths, yaml},
    fleet::{Session, kubeconfigs::IssuedKubeconfig, refusals},
    host::File,
    node::{Agent, Applied, target::inheritable},
    pki,
};

const RECORDING: Duration = Duration::from_secs(5);

pub fn check(agent: &Agent) -> Result<Vec<pki::Report>> {
    let session = Session::open(agent)?;
    refuse_unless!(!session.credentials.is_empty(), refusals::not_installed());
    Ok(pki::inspect(&session.settings, &session.credentials, clock::now()))
}

/// By default an admin whose rights end when the binding `kubeadm:cluster-admins` is deleted.
pub async fn kubeconfig(
    agent: &Agent,
    user: Option<String>,
    mut groups: Vec<String>,
    ttl: Option<Duration>,
) -> Result<String> {
    let session = Session::on_control_plane(agent, "kubeconfig")?;
    let (Session { settings, credentials, .. }, now) = (&session, clock::now());
    if user.is_none() && groups.is_empty() {
        groups.push("kubeadm:cluster-admins".into());
    }
    let user = user.unwrap_or_else(|| format!("{}-admin", settings.cluster_name));
    let text =
        pki::kubeconfig(settings, credentials, &user, &groups, ttl.unwrap_or(settings.certificates.validity), now)?;
    // It may be needed to repair a cluster whose etcd takes no writes.
    let recording = session.record_kubeconfig(pki::Issued::of(&text, credentials, now)?);
    if !agent.options.dry_run
        && let Err(error) = within(RECORDING, recording).await
    {
        events::warn(format!("`agent kubeconfig --list` may not show this one: {error:#}"));
    }
    Ok(text)
}

pub async fn issued_kubeconfigs(agent: &Agent) -> Result<Vec<IssuedKubeconfig>> {
    Session::on_control_plane(agent, "kubeconfig")?.issued_kubeconfigs().await
}

/// `secret` is the namespace and name of a Secret to store it in.
pub async fn ticket(agent: &Agent, role: Role, ttl: Duration, secret: Option<(String, String)>) -> Result<Ticket> {
    anyhow::ensure!(
        !agent.options.dry_run,
        Usage("a ticket is of no use unless the cluster knows it; drop --dry-run".into())
    );
    let session = Session::on_control_plane(agent, "ticket")?;
    let mut shared = inheritable(&backup::collect(&agent.host, &session.settings.etcd.data_dir)?);
    shared.insert(paths::CONFIG.into(), File::private(Applied::read(agent)?.for_other_hosts()?.text()));
    let api = session.api().await?;
    for binding in api.missing(&FOR_TICKETS).await? {
        events::warn(format!(
            "{binding} is missing, so a host may be unable to join by this ticket; `kubeadm init phase bootstrap-token \
             --config {}` grants that access again",
            paths::KUBEADM_SHARED_CONFIG
        ));
    }
    let ticket = Ticket::issue(&api, &session.settings, role, ttl, &shared).await?;
    if let Some((namespace, name)) = secret {
        let metadata = json!({"namespace": namespace, "name": name});
        let data =
            json!({"ticket": base64::Engine::encode(&base64::prelude::BASE64_STANDARD, yaml::to_string(&ticket)?)});
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data});
        api.apply(&secret).await.with_context(|| format!("cannot store the ticket in {namespace}/{name}"))?;
    }
    Ok(ticket)
}
