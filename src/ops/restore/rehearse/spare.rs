//! Whether this host is a spare one. `admit` has refused a member already.

use anyhow::Result;

use crate::{
    base::{Refusal, refuse_unless},
    config::{Config, paths},
    etcd::data::Data,
    node::{Agent, Local, rehearsal},
};

#[derive(Default)]
pub struct Facts {
    has_kubelet: bool,
    has_data: bool,
    /// With them, other commands of the agent would reach the cluster from here.
    has_keys: bool,
    is_in_use: bool,
}

pub fn observe(agent: &Agent, config: Option<&Config>) -> Result<Facts> {
    let (host, defaults) = (&agent.host, Config::minimal("kubernetes", "localhost")?);
    let has_data = |config| anyhow::Ok(Local::observe(host, &agent.current_settings(config)?)?.data != Data::None);
    Ok(Facts {
        has_kubelet: host.exists(paths::KUBELET_CONF)? || host.exists(paths::BOOTSTRAP_KUBELET_CONF)?,
        // The defaults are for IPv4, which the host need not have.
        has_data: config.map_or(Ok(false), has_data)? || has_data(&defaults).unwrap_or(false),
        has_keys: host.exists(paths::CA_CERT)? || host.exists(paths::ETCD_CA_CERT)?,
        is_in_use: host.is_locked(rehearsal::DIR)?,
    })
}

pub fn check(facts: &Facts) -> Result<(), Refusal> {
    refuse_unless!(!facts.has_data, rehearsal::not_spare("has etcd data"));
    refuse_unless!(!facts.has_kubelet, rehearsal::not_spare("is a node of a cluster"));
    refuse_unless!(!facts.has_keys, rehearsal::not_spare(&format!("has a cluster's CA in {}", paths::PKI)));
    refuse_unless!(!facts.is_in_use, rehearsal::in_use());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::{File, Host};

    #[test]
    fn a_host_with_any_part_of_a_cluster_is_not_spare() {
        let config =
            "{clusterName: lab, endpoint: api.test, etcd: {dataDir: /data/etcd}, nodes: {cp4: {address: 10.0.0.4}}}";
        let config = Config::parse("agent.yaml", config.as_bytes()).unwrap();
        for (file, expected) in [
            (paths::CONFIG, None),
            ("/var/lib/etcd/aside-1/member/snap/db", None),
            ("/data/etcd/member/snap/db", Some("has etcd data")),
            (paths::KUBELET_CONF, Some("is a node")),
            (paths::BOOTSTRAP_KUBELET_CONF, Some("is a node")),
            (paths::ETCD_CA_CERT, Some("CA")),
        ] {
            let root = tempfile::tempdir().unwrap();
            let host = Host::open(root.path()).unwrap();
            host.write("/etc/hostname", &File::public("cp4")).unwrap();
            host.write(file, &File::private("x")).unwrap();
            let said = check(&observe(&Agent::unattended(host), Some(&config)).unwrap()).err().map(|it| it.to_string());
            assert_eq!(said.is_some(), expected.is_some(), "{file}: {said:?}");
            assert!(said.unwrap_or_default().contains(expected.unwrap_or_default()), "{file}");
        }
    }
}
