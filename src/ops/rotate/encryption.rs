//! Turning encryption at rest on, once `upgrade` has brought every host to a config that asks for it.

use anyhow::{Result, ensure};

use super::{Begin, Run, dependents, manifests, open};
use crate::{
    base::events,
    config::Role,
    driver::Report,
    etcd::records::{ENCRYPTION, EncryptionRecord},
    fleet::{
        Rollout, Session,
        rotation::{Progress, Purpose},
    },
    node::Agent,
    pki::Key,
};

#[derive(Debug, PartialEq)]
enum Next {
    Nothing,
    Wait(&'static str),
    Rotate,
}

#[derive(Clone, Copy)]
struct Facts {
    is_pending: bool,
    is_rolled_out: bool,
    /// The purpose of the rotation that is under way.
    rotation: Option<Purpose>,
}

fn decide(facts: Facts) -> Next {
    match facts.rotation {
        Some(Purpose::TurnOnEncryption) => Next::Rotate,
        _ if !facts.is_pending => Next::Nothing,
        Some(_) => Next::Wait("end the rotation that is under way, and run `agent upgrade` again"),
        None if !facts.is_rolled_out => Next::Wait("it is turned on when the last control-plane host has this config"),
        None => Next::Rotate,
    }
}

async fn observe(session: &Session) -> Result<Facts> {
    let cluster = session.held_cluster().await?;
    let record: Option<EncryptionRecord> = session.etcd()?.store(&cluster).get(ENCRYPTION).await?;
    let is_off = manifests::own_keys(session, &[Key::Encryption].into())?.encryption()?.is_off();
    let rollout = Rollout::read(session, &cluster).await?;
    let progress = Progress::read(session, &cluster).await?.filter(|it| !it.has_ended());
    Ok(Facts {
        is_pending: record.is_some_and(|it| !it.is_finished || is_off),
        is_rolled_out: rollout.is_done_here && rollout.is_done_elsewhere,
        rotation: progress.map(|it| it.purpose()),
    })
}

/// The report is idle if there is nothing to do yet.
pub async fn turn_on_encryption(agent: &Agent) -> Result<Report> {
    let mut run = Run::new(agent, true);
    let session = open(agent)?;
    if agent.options.dry_run
        || session.settings.node.role == Role::Worker
        || !session.settings.api_server.encrypt_secrets
    {
        return Ok(run.report);
    }
    // An upgrade may have repaired this host without bringing the quorum back.
    let Ok(store) = session.store().await else { return Ok(run.report) };
    if store.get::<EncryptionRecord>(ENCRYPTION).await?.is_none() {
        return Ok(run.report);
    }
    let facts = observe(&session).await?;
    match decide(facts) {
        Next::Nothing => {}
        Next::Wait(what) => events::note(format!("Secrets are not encrypted yet: {what}")),
        Next::Rotate => {
            let keys = [Key::Encryption].into();
            if facts.rotation.is_none() {
                run.begin(&Begin { keys, is_all: false, from: None, purpose: Purpose::TurnOnEncryption }).await?;
            }
            run.follow().await?;
            let session = open(agent)?;
            ensure!(
                observe(&session).await?.rotation.is_none(),
                "not every Secret is encrypted yet. {}",
                dependents::summary(&session, None).await?
            );
        }
    }
    Ok(run.report)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_host_begins_and_any_host_goes_on() {
        let pending = Facts { is_pending: true, is_rolled_out: true, rotation: None };
        assert_eq!(decide(pending), Next::Rotate);
        assert_eq!(decide(Facts { is_pending: false, ..pending }), Next::Nothing);
        assert!(matches!(decide(Facts { is_rolled_out: false, ..pending }), Next::Wait(_)));
        assert!(matches!(decide(Facts { rotation: Some(Purpose::Planned), ..pending }), Next::Wait(_)));
        let own = Some(Purpose::TurnOnEncryption);
        assert_eq!(decide(Facts { is_pending: false, is_rolled_out: false, rotation: own }), Next::Rotate);
    }
}
