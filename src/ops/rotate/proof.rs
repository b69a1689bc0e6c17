//! Showing that this host's servers refuse a credential of each dropped key, on new connections.

use anyhow::{Result, bail, ensure};
use http::StatusCode;

use crate::{
    base::{clock, events, retry},
    cluster::{Api, Credentials, answered},
    driver::{Recovery, Step, Work},
    etcd::{Etcd, lock, request::Request},
    fleet::Session,
    pki::{Identity, Key, Lineage, Phase},
};

/// What a front proxy adds to say who its user is.
const AS_PROXY: &[(&str, &str)] = &[("x-remote-user", "rotation-proof"), ("x-remote-group", "system:masters")];
const PRIVATE: &str = "/api/v1/namespaces/kube-system";

pub fn prove(lineage: Lineage, old_token: Option<String>) -> Step {
    let description = "check that credentials of the dropped keys are refused";
    Step::new("prove-refused", description, Recovery::Keep, async move |Work { session, .. }| {
        let Some(rotation) = &lineage.rotation else { return Ok(()) };
        for key in &rotation.keys {
            let token = old_token.as_deref().filter(|_| *key == Key::ServiceAccount && rotation.phase == Phase::Finish);
            let identity = lineage.unused_identity(*key, &session.credentials, clock::now());
            let check = async || is_accepted(session, *key, identity.as_ref(), token).await;
            match retry("this host's servers to answer", check).await? {
                Some(true) => bail!(
                    "this host still accepts a credential of the dropped {key}. Find the flag or the file that names that \
                     key in the manifests, remove it, and run `agent rotate`"
                ),
                Some(false) => events::note(format!("a credential of the dropped {key} is refused")),
                None => {}
            }
        }
        Ok(())
    })
}

/// `None` if there is no credential to try. Each refusal counts only beside a request that succeeds.
async fn is_accepted(
    session: &Session,
    key: Key,
    identity: Option<&Identity>,
    token: Option<&str>,
) -> Result<Option<bool>> {
    let (settings, own) = (&session.settings, session.api().await?);
    match (identity, token) {
        (Some(identity), _) if key == Key::EtcdCa => {
            let (url, read) = (settings.etcd_client_url(), Request::Get(lock::KEY.into()));
            let answer = Etcd::new(identity).call(&url, &read).await;
            session.etcd()?.call(&url, &read).await?;
            Ok(Some(answer.is_ok()))
        }
        (Some(identity), _) => {
            let api = Api::new(&settings.local_api(), &Credentials::Certificate(identity)).await?;
            let answer = api.with_headers(if key == Key::FrontProxyCa { AS_PROXY } else { &[] }).text(PRIVATE).await;
            own.text(PRIVATE).await?;
            let is_refusal =
                |error| answered(error, StatusCode::UNAUTHORIZED) || answered(error, StatusCode::FORBIDDEN);
            ensure!(answer.as_ref().err().is_none_or(is_refusal), "it has neither accepted nor refused");
            Ok(Some(answer.is_ok()))
        }
        (None, Some(token)) => own.accepts_proof_token(token).await.map(Some),
        (None, None) => Ok(None),
    }
}
