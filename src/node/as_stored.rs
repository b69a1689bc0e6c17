//! A config, adjusted to what a cluster's data already is. A restore or a join changes nothing about the data.

use anyhow::Result;
use serde_json::{Value, json};

use super::{Agent, Wanted};
use crate::base::events;

/// For data whose Secrets are not encrypted.
pub fn without_encryption(agent: &Agent, config: Wanted) -> Result<Wanted> {
    if !agent.current_settings(&config)?.api_server.encrypt_secrets {
        return Ok(config);
    }
    events::warn(
        "this cluster's Secrets are not encrypted, so apiServer.encryptSecrets stays off for now; `agent upgrade` on \
         each control-plane host turns it on",
    );
    config.adjusted(&json!({"apiServer": {"encryptSecrets": false}}))
}

/// For a backup without manifests, of which only kubeadm's own record tells how it ran.
pub fn as_uploaded(agent: &Agent, mut config: Wanted, uploaded: &Value) -> Result<Wanted> {
    let settings = agent.current_settings(&config)?;
    let joined = |subnets: &[ipnet::IpNet]| Vec::from_iter(subnets.iter().map(ToString::to_string)).join(",");
    let mut networking = json!({});
    for (key, own) in [
        ("podSubnet", joined(&settings.networking.pod_subnets)),
        ("serviceSubnet", joined(&settings.networking.service_subnets)),
        ("dnsDomain", settings.networking.dns_domain),
    ] {
        if let Some(stored) = uploaded["networking"][key].as_str().filter(|it| !it.is_empty() && *it != own) {
            events::warn(format!(
                "networking.{key} is {stored} in the backup, and is restored with that value; put it in the config"
            ));
            networking[key] = stored.into();
        }
    }
    if networking != json!({}) {
        config = config.adjusted(&json!({"networking": networking}))?;
    }
    Ok(config)
}
