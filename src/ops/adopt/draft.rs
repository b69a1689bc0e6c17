//! A config in the making, checked at each turn against what the real kubeadm makes of it.

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{
    describe::{Records, image_parts, name_of},
    fit::{self, Means},
};
use crate::{
    base::{events, refuse, refuse_unless},
    config::{Config, Identity, Role, Settings, Version, paths, sha256, yaml},
    fleet::refusals,
    host::{FileSet, Staging},
    kubeadm::static_pod::{API_SERVER, ETCD},
    node::{Agent, Wanted, adopted::Edits, changes::Changes, state::HostState, target::Target},
    pki,
};

pub struct Draft {
    pub config: Config,
    pub settings: Settings,
    pub target: Target,
    /// Holds the target's input.
    pub staging: Staging,
}

pub struct Drafter<'a> {
    pub agent: &'a Agent,
    pub records: &'a Records,
    pub credentials: &'a FileSet,
}

impl Drafter<'_> {
    fn version(&self) -> Result<Version> {
        let version = self.records.pod(&self.records.own, API_SERVER).and_then(|pod| pod.version());
        version.context("the API server's image has no version in its tag; give it one")
    }

    pub fn settings(&self, config: &Config) -> Result<Settings> {
        let who = Identity { node: Some(self.records.own.clone()), ..self.agent.identity()? };
        let settings = config.settings(&who, self.version()?)?;
        refuse_unless!(settings.node.role == Role::ControlPlane, refusals::not_control_plane("adopt"));
        Ok(settings)
    }

    pub async fn draft(&self, config: Config) -> Result<Draft> {
        let (settings, staging) = (self.settings(&config)?, self.agent.host.stage()?);
        let target = Target::prepare(self.agent, &staging, &settings, self.credentials, pki::Scope::Unfit).await?;
        Ok(Draft { config, settings, target, staging })
    }

    /// The config that the host has or was given, with an entry for this host; or else one that describes the cluster.
    pub async fn base(&self) -> Result<Config> {
        let Some(mut config) = Wanted::in_our_format(self.agent)? else { return self.describe().await };
        let (running, own) = (self.version()?, &self.records.own);
        if let Some(wanted) = config.kubernetes_version().filter(|wanted| *wanted != running) {
            refuse!(refusals::other_kubernetes(running, wanted));
        }
        if config.entry_key(own).is_none() {
            let node = self.records.nodes.iter().find(|node| name_of(node) == own).context("the Node is gone")?;
            config = config.extended(&json!({}), own, &self.records.entry(node))?;
        }
        Ok(config)
    }

    async fn describe(&self) -> Result<Config> {
        let (records, mut keys) = (self.records, self.records.config());
        let compose = |keys: &Value| Config::compose("the config that describes the cluster", keys.clone());
        if !records.kubeadm["controlPlaneEndpoint"].is_string() {
            events::warn("the cluster has no controlPlaneEndpoint, so this host's address is the endpoint");
        }
        // A name that was added by hand would otherwise be missing on a restored or a new host.
        let settings = self.settings(&compose(&keys)?)?;
        for (section, key, listed, path) in [
            ("apiServer", "extraSANs", &settings.api_server.extra_sans, pki::API_SERVER_CERT),
            ("etcd", "serverSANs", &settings.etcd.server_sans, pki::ETCD_SERVER_CERT),
            ("etcd", "peerSANs", &settings.etcd.peer_sans, pki::ETCD_PEER_CERT),
        ] {
            // Names that only this host's etcd has would make the other hosts' certificates due.
            let is_shared = section == "apiServer" || records.control_planes().count() == 1;
            let unlisted = pki::unlisted_names(&settings, self.credentials, path).into_iter().filter(|_| is_shared);
            keys[section][key] =
                json!(Some(Vec::from_iter(listed.iter().cloned().chain(unlisted))).filter(|it| !it.is_empty()));
        }

        let stock = self.draft(compose(&keys)?).await?.target;
        let kubelet = stock.files.get(Path::new(paths::KUBELET_CONFIG)).context("kubeadm made no kubelet config")?;
        keys["kubelet"]["config"] = records.kubelet_config(&yaml::parse(&kubelet.content)?);
        let made = stock.pod(ETCD)?;
        if let Some((made, found)) = image_parts(&made).zip(records.pod(&records.own, ETCD).and_then(image_parts)) {
            for (key, made, found) in [("imageRepository", made.0, found.0), ("imageTag", made.1, found.1)] {
                if made != found {
                    keys["etcd"][key] = found.into();
                }
            }
        }
        compose(&keys)
    }

    /// Adds to this host's entry what its files have and the config lacks.
    pub async fn fitted(&self, config: Config) -> Result<Draft> {
        let host = &self.agent.host;
        let (recorded, edits) = (HostState::load(host)?.files, Edits::load(host)?);
        let mut draft = self.draft(config).await?;
        // Where a file is as it was recorded, it is the config that has changed, and that is for `upgrade`.
        let mut edited = Changes::toward(host, &draft.target)?.previous;
        edited.retain(|path, file| {
            recorded.get(path) != Some(&sha256(&file.content)) || edits.are_lost(path, file, &draft.settings)
        });
        for means in [Means::Settings, Means::Patches] {
            let mut layer = json!({});
            for (path, made) in &draft.target.files {
                edited.get(path).map_or(Ok(()), |found| fit::add(&mut layer, means, path, made, found))?;
            }
            if layer != json!({}) {
                events::note(format!("nodes.{} gets {}", self.records.own, outline(&layer).join(", ")));
                draft = self.draft(draft.config.extended(&json!({}), &self.records.own, &layer)?).await?;
            }
        }
        Ok(draft)
    }
}

/// Names only: a value may be a secret.
pub fn outline(layer: &Value) -> Vec<String> {
    let mut names = Vec::new();
    for (section, keys) in layer.as_object().into_iter().flatten() {
        let patches = keys.as_array().into_iter().flatten().filter_map(|patch| patch["target"].as_str());
        names.extend(patches.map(|target| format!("a patch of {target}")));
        for (key, value) in keys.as_object().into_iter().flatten() {
            let volumes = value.as_array().into_iter().flatten().filter_map(|volume| volume["name"].as_str());
            let inner = value.as_object().into_iter().flatten().map(|(name, _)| name.as_str());
            names.extend(volumes.chain(inner).map(|name| format!("{section}.{key}.{name}")));
        }
    }
    names
}
