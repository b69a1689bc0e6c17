//! `certs extend-ca`: which CAs this host gets, and telling the other hosts and the nodes.

use std::path::Path;

use anyhow::Result;

use crate::{
    base::{clock, events, refuse_unless, retry},
    config::paths,
    driver::{Plan, Proposal, Recovery, Step, Work},
    fleet::{
        Session,
        rotation::{Extension, NAME},
    },
    host::{File, FileSet},
    node::Agent,
    pki::{self, Lineage},
    steps,
};

const OPERATION: &str = "certs extend-ca";

async fn offered(session: &Session) -> Result<Extension> {
    Ok(session.store().await?.get(NAME).await?.unwrap_or_default())
}

/// Those that another host has made, so that all hosts have the same; or else new ones.
pub async fn choose(agent: &Agent) -> Result<FileSet> {
    let session = Session::on_control_plane(agent, OPERATION)?;
    let mut files = session.credentials.clone();
    refuse_unless!(
        Lineage::among(&files)?.sides.is_none(),
        "a rotation is under way; first end it with `agent rotate finish` or `agent rotate abort`"
    );
    let mut chosen = pki::later_authorities(&files, &offered(&session).await.unwrap_or_default().authorities);
    if chosen.is_empty() {
        let foreign;
        (chosen, foreign) = pki::extend_authorities(&session.settings, &files, clock::now())?;
        for path in foreign {
            events::warn(format!(
                "{} is external or has an issuer, so only its keeper can extend it. Put the new certificate, with the same \
                 key, in its place on each control-plane host, and run `agent certs renew --all`",
                path.display()
            ));
        }
    }
    files.extend(chosen.clone());
    let signing = pki::signing_certificate(&files)
        .filter(|_| !chosen.is_empty() && files.contains_key(Path::new(paths::SIGNING_CERT)));
    chosen.extend(signing.map(|text| (paths::SIGNING_CERT.into(), File::public(text))));
    Ok(chosen)
}

pub async fn propose_publishing(agent: &Agent, has_extended: bool) -> Result<Proposal> {
    let session = Session::on_control_plane(agent, OPERATION)?;
    let Ok(known) = offered(&session).await else {
        let text = "This host's CAs are extended. No cluster answers, so run this on each control-plane host, and then here again.";
        return Ok(Proposal::idle(OPERATION, text));
    };
    let own = Extension { authorities: pki::authorities(&session.credentials) };
    let (api, ca) = (session.api().await?, session.host().require(paths::CA_CERT)?);
    // An earlier run may have found no cluster to tell, and the API server may still be starting.
    let is_due = has_extended || !retry("the API server to show its CA", async || api.advertises(&ca).await).await?;
    let is_news = is_due && own.authorities != known.authorities;
    let record = Step::new("offer-cas", "record the CAs for the other hosts", Recovery::Keep, async move |work| {
        retry("etcd to accept the record", async || work.session.store().await?.put(NAME, &own).await).await
    });
    let plan = Plan::new(OPERATION).then(is_news.then(|| steps::publish_keys(true))).then(is_news.then_some(record));
    let done = "The CAs are extended. The other hosts follow by themselves; without the service, run this on each \
                control-plane host and `agent up` on each worker. Kubeconfigs and running pods, also kube-proxy and \
                CoreDNS, keep the old certificate. Replace them before it expires, or now if it has.";
    Ok(Proposal::unjournalled(plan, Work::new(session)?).saying(done, "This host's CAs are extended."))
}
