//! The settings, the keys and the files that this host gets from a backup. Nothing here contacts another host.

use std::path::Path;

use anyhow::Result;

use super::{download::Download, source};
use crate::{
    backup::Contents,
    base::{Refusal, clock, events, refuse_unless},
    config::{Config, Role, paths},
    etcd::members::url_host,
    fleet::{Session, refusals},
    node::{
        Agent, config_among, kubelet,
        target::{Target, inherit},
    },
    pki, steps,
};

pub async fn session(agent: &Agent, config: &Config, download: &Download) -> Result<Session> {
    let (Download { entry, contents, .. }, today) = (download, download.keys.of_today());
    pki::check_authorities(today.unwrap_or(&contents.files), clock::now())?;
    let wanted = match entry.legacy {
        true => agent.founding_version(config).await.ok(),
        false => entry.kubernetes_version.map(|own| config.version_after(own)).or(config.kubernetes_version()),
    };
    let settings = agent.settings(config, source::version(wanted, entry)?)?;
    refuse_unless!(settings.node.role == Role::ControlPlane, refusals::not_control_plane("restore"));
    let mut credentials = inherit(agent, &contents.files)?;
    credentials.extend(today.cloned().into_iter().flatten());
    let is_own = contents.manifest.as_ref().is_some_and(|manifest| manifest.host == settings.node.name);
    // This host's own have the names and servers that were set by hand. With an external CA nothing can be issued, so
    // another host's are worth a try.
    if is_own || !credentials.contains_key(Path::new(paths::CA_KEY)) {
        for (path, file) in contents.files.iter().filter(|(path, _)| pki::is_leaf(path)) {
            credentials.entry(path.clone()).or_insert_with(|| file.clone());
        }
    }
    let session = Session::new(agent, settings, credentials)?;
    let members = contents.manifest.iter().flat_map(|manifest| &manifest.members);
    session.also_ask(members.flat_map(|member| &member.peer_urls).filter_map(|url| url_host(url)));
    Ok(session)
}

/// The config's `components` may have moved on to a newer Kubernetes than the backup's. Then those of the backup's own
/// config are used.
pub async fn target(session: &Session, Download { staging, contents, .. }: &Download) -> Result<Target> {
    let etcd_image = etcd_image(contents);
    let (agent, version) = (&session.agent, session.settings.kubernetes_version);
    let by_config = steps::lone_member(session, staging, etcd_image).await;
    let fits = match &by_config {
        Ok(target) => kubelet::version(&agent.host, target, version).await?.is_none_or(|it| it.minor <= version.minor),
        Err(error) => !error.is::<Refusal>(),
    };
    let earlier = config_among(&contents.files).and_then(|config| agent.settings(&config, version));
    let components = earlier.map(|settings| settings.tuning.components).unwrap_or_default();
    if fits || components.is_empty() {
        return by_config;
    }
    let mut settings = session.settings.clone();
    settings.tuning.components = components;
    let by_backup =
        steps::lone_member(&Session::new(agent, settings, session.credentials.clone())?, staging, etcd_image).await;
    if by_backup.is_ok() {
        events::note(format!(
            "the kubeadm or the kubelet here is not for {version}, so the backup's components are used"
        ));
    }
    by_backup.map_err(|error| by_config.err().unwrap_or(error))
}

fn etcd_image(contents: &Contents) -> Option<&str> {
    contents.manifest.as_ref()?.etcd_image.as_deref()
}
