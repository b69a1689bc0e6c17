//! A kubelet's part: it takes over what the control plane has published, and its pods get new tokens.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result, ensure};

use crate::{
    base::{clock, refuse, retry, wait_for},
    cluster::{Api, Credentials, answered},
    config::{Role, paths},
    driver::{Plan, Proposal, Recovery, Step, Work},
    fleet::{
        Disruption, Session,
        rotation::{NodePart, OPERATION, node_part, old_plugin_tokens},
    },
    host::{Host, services::KUBELET},
    node::changes::Changes,
    pki::{self, NodeTrust},
    steps,
};

/// A kubelet that has started writes every token anew, as it gets to each pod.
const REMOUNT: Duration = Duration::from_secs(150);

pub async fn propose(session: Session) -> Result<Proposal> {
    let is_worker = session.settings.node.role == Role::Worker;
    let look = async || match node_part(&session, &session.api().await?).await {
        Err(error) if is_worker && is_locked_out(&error) => Ok(Err(error)),
        other => other.map(Ok),
    };
    let plan = match retry("the API server to show the cluster's keys", look).await? {
        Ok(Some(NodePart::Follow(trust))) => Plan::new(OPERATION)
            .then([renew_kubelet(trust.clone())])
            .then((!trust.unused_token_keys.is_empty()).then(|| renew_tokens(trust.clone())))
            .then([report(trust)]),
        Ok(Some(NodePart::Report(trust))) => Plan::new(OPERATION).then([report(trust)]),
        Ok(None) => return Ok(Proposal::idle(OPERATION, "")),
        Err(error) => refuse!(
            "the cluster no longer accepts this worker's credentials ({error:#}); run `agent reset`, and join it with a new ticket"
        ),
    };
    Ok(Proposal::unjournalled(plan, Work::new(session)?).saying("", ""))
}

fn is_locked_out(error: &anyhow::Error) -> bool {
    answered(error, http::StatusCode::UNAUTHORIZED) || error.to_string().contains("UnknownIssuer")
}

/// Any mix of the old files and the new ones works, so it needs no journal.
fn renew_kubelet(trust: NodeTrust) -> Step {
    let description = "update the kubelet's CAs, and issue its certificates from the current CA";
    Step::new("renew-kubelet", description, Recovery::Keep, async move |Work { session, .. }| {
        let (settings, api) = (&session.settings, session.api().await?);
        let (is_worker, mut all) = (settings.node.role == Role::Worker, session.credentials.clone());
        // A control-plane host has got the rest with its own part.
        let mut files = if is_worker { trust.worker_files(settings, &all)? } else { Default::default() };
        all.extend(files.clone());
        for renewal in trust.renewals(settings, &all, !is_worker && settings.api_server.verify_kubelets)? {
            files.insert(renewal.path.into(), trust.renewed(&renewal, &api.request_certificate(&renewal).await?)?);
        }
        session.host().keep_modes(files.iter_mut())?;
        all.extend(files.clone());
        let changes =
            Changes::between(session.host(), files.into_iter().map(|(path, file)| (path, Some(file))).collect())?;
        if changes.is_empty() {
            return Ok(());
        }
        if is_worker {
            let identity = pki::api_identity(&all, clock::now())?;
            let new = Api::new(&settings.endpoint, &Credentials::Certificate(&identity)).await?;
            retry("the API server to take the new credentials", async || new.node(&settings.node.name).await).await?;
        }
        steps::swap_files(session, &changes, Disruption::Accepted, async || Ok(())).await?;
        steps::wait_for_kubelet(session).await
    })
}

/// The UIDs of the pods that have a token of an unused key.
fn pods_with_old_tokens(host: &Host, unused_keys: &[String]) -> Result<Vec<String>> {
    let mut found = Vec::new();
    for pod in host.list(Path::new(paths::KUBELET_DIR).join("pods"))? {
        if !host.locate(&pod)?.is_dir() {
            continue;
        }
        let files = host.read_tree(pod.join("volumes/kubernetes.io~projected"))?;
        let mut ids = files.values().filter_map(|file| pki::key_id_of_token(&file.content));
        if ids.any(|id| unused_keys.contains(&id)) {
            found.push(pod.file_name().context("it has no name")?.to_string_lossy().into());
        }
    }
    Ok(found)
}

/// A kubelet keeps tokens only in its memory. By itself it would renew them after up to a day.
fn renew_tokens(trust: NodeTrust) -> Step {
    let description = "have the kubelet give its pods new tokens";
    Step::new("renew-tokens", description, Recovery::Keep, async move |Work { session, .. }| {
        let renewed = async || {
            let late = pods_with_old_tokens(session.host(), &trust.unused_token_keys)?;
            ensure!(late.is_empty(), "the pods with these UIDs have old ones: {}", late.join(", "));
            Ok(())
        };
        // It may have just been restarted.
        if wait_for("new tokens", Duration::from_secs(4), renewed).await.is_err() {
            session.host().services()?.restart(KUBELET).await?;
        }
        wait_for("the pods to get new tokens", REMOUNT, renewed).await
    })
}

fn report(trust: NodeTrust) -> Step {
    Step::new("report-trust", "record on the Node that it has followed", Recovery::Keep, async move |work| {
        let session = &work.session;
        retry("the API server to mark the Node", async || {
            let old_tokens = old_plugin_tokens(session.host(), &trust);
            session.api().await?.report_trust(&session.settings.node.name, &trust, &old_tokens).await
        })
        .await
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_that_cannot_be_read_do_not_count_as_renewed() {
        let root = tempfile::tempdir().unwrap();
        let host = Host::open(root.path()).unwrap();
        host.make_private_dir("/var/lib/kubelet/pods/ended").unwrap();
        assert!(pods_with_old_tokens(&host, &[]).unwrap().is_empty());
        host.ensure_link("/var/lib/kubelet/pods/broken/volumes/kubernetes.io~projected/a/token", "token").unwrap();
        assert!(pods_with_old_tokens(&host, &[]).is_err());
    }
}
