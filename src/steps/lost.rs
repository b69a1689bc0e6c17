//! Ending a process of the control plane that the container runtime no longer knows.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::members::hand_over;
use crate::{
    base::{events, wait_for},
    driver::{Recovery, Step, Work},
    fleet::{Disruption, Session},
    host::process::Run,
    kubeadm::static_pod::{CORE, ETCD},
    node::running,
};

const SHUTDOWN: Duration = Duration::from_secs(60);

/// Each with its pod's name. A process counts only with the very command line of this host's manifest.
pub async fn lost_processes(session: &Session) -> Result<Vec<(String, u32)>> {
    let mut commands = Vec::new();
    for name in CORE {
        let Some(pod) = running::pod(session.host(), name)? else { continue };
        let words = ["command", "args"]
            .map(|key| serde_json::from_value::<Vec<String>>(pod.0["spec"]["containers"][0][key].clone()));
        commands.push(Vec::from_iter(words.into_iter().flatten().flatten()));
    }
    session.runtime().await?.lost_processes(|words| !words.is_empty() && commands.iter().any(|own| own == words)).await
}

pub fn end_lost_containers() -> Step {
    let description = "end what the container runtime has lost track of, so that the kubelet can start it again";
    Step::new("end-lost-containers", description, Recovery::Keep, async |work| {
        for (program, pid) in lost_processes(&work.session).await? {
            events::note(format!("the container runtime has lost track of {program}, which restarts"));
            let name = program.rsplit('/').next().unwrap_or_default();
            if name == ETCD {
                prepare_to_stop_etcd(work).await?;
            }
            end(&work.session, name, pid).await?;
        }
        Ok(())
    })
}

async fn prepare_to_stop_etcd(work: &Work) -> Result<()> {
    let session = &work.session;
    let quorum = session.lock_if_held("repair").await?;
    if let Some(own) = quorum.held().ok().and_then(|cluster| session.own_member(cluster)) {
        hand_over(own.into()).perform(work).await?;
    }
    session.permit(Disruption::Repair).await.map(drop)
}

async fn end(session: &Session, pod: &str, pid: u32) -> Result<()> {
    let is_gone = async || {
        ensure!(lost_processes(session).await?.iter().all(|(_, own)| *own != pid), "it still runs");
        Ok(())
    };
    for signal in ["TERM", "KILL"] {
        // The host's own shell, since the number is one of the host's.
        session.host().command("sh")?.args(["-c", &format!("kill -{signal} {pid}")]).capture(SHUTDOWN).await?;
        if wait_for(&format!("{pod} to end"), SHUTDOWN, is_gone).await.is_ok() {
            // Its successor has failed meanwhile, and would wait out the kubelet's back-off.
            return session.runtime().await?.remove(pod).await;
        }
    }
    anyhow::bail!("the process {pid} of {pod} does not end; reboot this host")
}
