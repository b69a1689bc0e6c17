//! `certs approve`: approve kubelets' valid requests for serving certificates.

use std::{collections::BTreeSet, convert::Infallible, time::Duration};

use anyhow::Result;
use futures::StreamExt;
use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
use kube::api::WatchParams;
use serde::Serialize;
use serde_json::json;

use crate::{
    base::{events, within},
    cluster::Api,
    fleet::Session,
    node::Agent,
    pki::csr,
    steps,
};

const REQUESTS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Verdict {
    pub name: String,
    pub requester: String,
    pub approved: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

impl std::fmt::Display for Verdict {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match &self.reason {
            None => write!(f, "approved {} of {}", self.name, self.requester),
            Some(reason) => write!(f, "left {} of {}: {reason}", self.name, self.requester),
        }
    }
}

pub async fn once(agent: &Agent) -> Result<Vec<Verdict>> {
    let session = Session::on_control_plane(agent, "certs approve")?;
    Ok(round(&session, &session.api().await?).await?.0)
}

/// Also returns the resource version from which to watch for more.
async fn round(session: &Session, api: &Api) -> Result<(Vec<Verdict>, String)> {
    let requests = kube::Api::<CertificateSigningRequest>::all(api.client());
    let list = requests.list(&kube::api::ListParams::default().fields(&selector())).await?;
    let is_pending =
        |request: &&CertificateSigningRequest| request.status.iter().all(|s| s.conditions.iter().all(Vec::is_empty));
    let pending: Vec<_> = list.items.iter().filter(is_pending).collect();
    let nodes = if pending.is_empty() { Vec::new() } else { api.node_addresses().await? };
    let mut verdicts = Vec::new();
    for request in pending {
        let name = request.metadata.name.clone().unwrap_or_default();
        let reason = csr::judge(request, &nodes, &session.settings).err().map(|rejection| rejection.to_string());
        if reason.is_none() && !session.agent.options.dry_run {
            // The one moment at which a control-plane host hears of a new worker.
            let node = request.spec.username.as_deref().and_then(|user| user.strip_prefix("system:node:"));
            steps::mark_workers(session, api, node).await?;
            let condition = json!({"type": "Approved", "status": "True", "reason": "ControlPlaneAgent", "message": "It names only the addresses of its Node"});
            // The UID ties the approval to the request that was judged, should another take its name meanwhile.
            let patch = json!({"metadata": {"uid": request.metadata.uid}, "status": {"conditions": [condition]}});
            api.merge(&format!("{REQUESTS}/{name}/approval"), &patch).await?;
        }
        verdicts.push(Verdict {
            name,
            requester: request.spec.username.clone().unwrap_or_default(),
            approved: reason.is_none(),
            reason,
        });
    }
    Ok((verdicts, list.metadata.resource_version.unwrap_or_default()))
}

fn selector() -> String {
    format!("spec.signerName={}", csr::SIGNER)
}

/// Reads the config and the PKI anew each round, so it follows upgrades and renewals.
pub async fn watch(agent: &Agent) -> Result<Infallible> {
    Session::on_control_plane(agent, "certs approve")?;
    let mut said = BTreeSet::new();
    loop {
        let watching = async {
            let session = Session::on_control_plane(agent, "certs approve")?;
            let api = session.api().await?;
            let (verdicts, version) = round(&session, &api).await?;
            let news = BTreeSet::from_iter(verdicts.iter().map(Verdict::to_string));
            news.difference(&said).for_each(events::note);
            // A request can come before its Node has addresses, so one that has just been left gets a second look soon.
            let seconds = if news.difference(&said).next().is_some() {
                2
            } else if news.is_empty() {
                240
            } else {
                15
            };
            let requests = kube::Api::<CertificateSigningRequest>::all(api.client());
            let changes = requests
                .watch(&WatchParams::default().fields(&selector()).timeout(seconds).disable_bookmarks(), &version)
                .await?;
            Box::pin(changes).next().await;
            anyhow::Ok(news)
        };
        match within(Duration::from_secs(300), watching).await {
            Ok(news) => said = news,
            Err(error) => {
                let trouble = format!("cannot look at the requests: {}", error.root_cause());
                if said.insert(trouble.clone()) {
                    events::warn(trouble);
                }
                tokio::time::sleep(Duration::from_secs(2)).await;
            }
        }
    }
}
