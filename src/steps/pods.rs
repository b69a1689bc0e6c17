//! Stopping the host's static pods, and keeping their manifests out of the kubelet's folder.

use std::{collections::BTreeSet, path::Path};

use anyhow::Result;

use super::shutdown::{Shutdown, address_holders};
pub use crate::node::running::own_pods;
use crate::{
    config::paths,
    driver::{Recovery, Step, Work},
    fleet::{Disruption, Fence, Session},
    host::{Host, services::KUBELET},
    kubeadm::static_pod::ETCD,
};

/// Before the kubelet is paused, so that a run that has lost its lock changes nothing.
pub(super) async fn confirm_lock_for(session: &Session, disruption: Disruption) -> Result<()> {
    let is_guarded = matches!(disruption, Disruption::Stop | Disruption::Restart) && session.holds_lock();
    if is_guarded { session.confirm_lock().await } else { Ok(()) }
}

pub fn park(disruption: Disruption) -> Step {
    Step::new("stop", "stop the control plane", Recovery::Keep, async move |Work { session, .. }| {
        park_pods(session, own_pods(session.host()), disruption).await
    })
}

pub fn drain_api() -> Step {
    Step::new("drain-api", "drain and stop the API server", Recovery::Keep, async |Work { session, .. }| {
        let mut names = own_pods(session.host());
        names.remove(ETCD);
        park_pods(session, names, Disruption::Stop).await
    })
}

pub async fn park_pods(session: &Session, names: BTreeSet<String>, disruption: Disruption) -> Result<()> {
    confirm_lock_for(session, disruption).await?;
    let (host, services) = (session.host(), session.host().services()?);
    let shutdown = Shutdown::of(session, &names).await?;
    let pause = if services.is_running(KUBELET).await? { Some(services.pause_kubelet().await?) } else { None };
    let park = |path: &Path, dir: &str| match path.file_name() {
        Some(name) if host.exists(path)? => {
            host.make_private_dir(dir).and_then(|_| host.rename(path, Path::new(dir).join(name)))
        }
        _ => Ok(()),
    };
    let park_own = |name: &str| park(paths::manifest(name).as_ref(), paths::PARKED);
    names.iter().filter(|name| *name != ETCD).try_for_each(|name| park_own(name))?;
    address_holders(host)?.iter().try_for_each(|(path, _)| park(path, paths::PARKED_OTHERS))?;
    shutdown.run(session, disruption, || park_own(ETCD)).await?;
    // No API server runs now, and the next one may be of another cluster.
    Fence::unblock_port(host).await?;
    if pause.is_some() {
        services.start(KUBELET).await?;
    }
    Ok(())
}

/// The kubelet has stopped already, and starts them again at the next boot.
pub async fn stop_for_shutdown(session: &Session) -> Result<()> {
    Shutdown::of(session, &own_pods(session.host())).await?.run(session, Disruption::Accepted, || Ok(())).await
}

/// Moves the manifests in `dir` back to where the kubelet runs them.
pub fn unpark_from(host: &Host, dir: &str) -> Result<()> {
    for path in host.list(dir)? {
        // One that is in place was written since, by an operation that did not get to its end.
        let place = Path::new(paths::MANIFESTS).join(path.strip_prefix(dir)?);
        if !host.exists(&place)? {
            host.rename(&path, place)?;
        }
    }
    host.remove(dir)
}

pub fn remove_manifests() -> Step {
    Step::new("remove-manifests", "remove the manifests", Recovery::Keep, async |work| {
        work.session.host().remove(paths::PARKED)
    })
}
