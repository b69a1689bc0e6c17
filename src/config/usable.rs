//! Mistakes with which a config cannot work. They do not fail its parsing, since a backup or a host may hold such a
//! config from an earlier release, and must still open.

use std::{collections::HashMap, net::IpAddr, path::Path};

use itertools::Itertools;

use super::{
    BALANCER_PORT, Config, ConfigError, ETCD_CLIENT_PORT, ETCD_PEER_PORT, ListedNode, Role, Version,
    error::{Fault, require},
    file::File,
    paths,
    values::{OLDEST_ETCDUTL, OLDEST_RESTIC},
};

const FIXED_PORTS: [(u16, &str); 6] = [
    (ETCD_CLIENT_PORT, "etcd"),
    (ETCD_PEER_PORT, "etcd"),
    (2381, "etcd's metrics"),
    (10250, "the kubelet"),
    (10257, "the controller manager"),
    (10259, "the scheduler"),
];
const BACKENDS: [&str; 9] = ["local", "sftp", "rest", "s3", "swift", "b2", "azure", "gs", "rclone"];

impl Config {
    pub fn check_usable(&self) -> Result<(), ConfigError> {
        self.first_mistake().map_err(|fault| fault.locate(&self.tree).in_file(&self.name))
    }

    fn first_mistake(&self) -> Result<(), Fault> {
        let is_unspecified = self.endpoint.host.parse().is_ok_and(|address: IpAddr| address.is_unspecified());
        require!(!is_unspecified, ["endpoint"], "no client can connect to that; give an address or a name");
        backup(&self.layers.cluster)?;
        tool_versions(&self.layers.cluster)?;
        ssh_targets(&self.nodes)?;
        let own_files = self.layers.nodes.iter().zip(&self.nodes).filter(|(_, node)| node.role == Role::ControlPlane);
        let usual = &self.layers.control_plane;
        let files = Vec::from_iter(own_files.map(|(entry, _)| entry.file.as_deref().unwrap_or(usual)));
        metrics_addresses(&files)?;
        for file in files.into_iter().chain([usual]) {
            ports(file)?;
            volumes(file)?;
            quota(file)?;
        }
        Ok(())
    }
}

fn tool_versions(file: &File) -> Result<(), Fault> {
    let downloads = &file.downloads;
    for (key, tag, oldest) in [("restic", &downloads.restic, OLDEST_RESTIC), ("etcd", &downloads.etcd, OLDEST_ETCDUTL)]
    {
        let version = tag.as_ref().and_then(|tag| tag.0.parse::<Version>().ok());
        let is_usable = version.is_none_or(|version| version >= oldest);
        require!(is_usable, ["downloads", key], "is too old for backups and restores; use {oldest} or later");
    }
    Ok(())
}

/// A jump server may choose the machine by the user's name or key, so those are part of the target.
fn ssh_targets(nodes: &[ListedNode]) -> Result<(), Fault> {
    let mut taken = HashMap::new();
    for ListedNode { key, host, ssh, .. } in nodes {
        let host = ssh.host.as_ref().map_or(host, |host| &host.0);
        let login = (ssh.user.as_ref().map(|user| &user.0), ssh.identity_file.as_ref().map(|path| &path.0));
        if let Some(other) = taken.insert((host, ssh.port, login), key) {
            let message = format!("SSH reaches it at {host}, as it does {other}; give each node a machine of its own");
            return Err(Fault::at(&["nodes", key], message));
        }
    }
    Ok(())
}

fn ports(file: &File) -> Result<(), Fault> {
    let mut taken = HashMap::from(FIXED_PORTS.map(|(port, user)| (port, user.to_owned())));
    taken.extend(file.local_balancer.then(|| (BALANCER_PORT, "the local balancer".into())));
    let chosen: [(&[&str], _); 4] = [
        (&["apiServer", "port"], Some(file.api_server.port)),
        (&["statusPort"], file.status_port.0),
        (&["konnectivity", "port"], file.konnectivity.enabled.then_some(file.konnectivity.port)),
        (&["metricsAddress"], file.metrics_address.as_ref().map(|address| address.0.port())),
    ];
    for (key, port) in chosen.into_iter().filter_map(|(key, port)| Some((key, port?))) {
        if let Some(user) = taken.insert(port, key.join(".")) {
            return Err(Fault::at(key, format!("{port} is also the port of {user}; choose another")));
        }
    }
    Ok(())
}

fn metrics_addresses(hosts: &[&File]) -> Result<(), Fault> {
    let addresses = hosts.iter().filter_map(|file| Some(file.metrics_address.as_ref()?.0.ip()));
    let shared = addresses.filter(|address| !address.is_unspecified() && !address.is_loopback()).duplicates().next();
    require!(shared.is_none(), ["metricsAddress"], "only one host can have that address; use 0.0.0.0 or [::]");
    Ok(())
}

fn volumes(file: &File) -> Result<(), Fault> {
    for (section, volumes) in [
        ("apiServer", &file.api_server.extra_volumes),
        ("controllerManager", &file.controller_manager.extra_volumes),
        ("scheduler", &file.scheduler.extra_volumes),
        ("etcd", &file.etcd.extra_volumes),
    ] {
        // A later volume replaces an earlier one of its name.
        let mounts = volumes.iter().rev().unique_by(|volume| &volume.name.0).map(|volume| volume.mounted_at());
        if let Some(path) = mounts.duplicates().next() {
            let message = format!("two volumes are mounted at {}; change one's mountPath", path.display());
            return Err(Fault::at(&[section, "extraVolumes"], message));
        }
    }
    Ok(())
}

fn quota(file: &File) -> Result<(), Fault> {
    let flag = "quota-backend-bytes";
    let mut values = file.etcd.extra_args.iter().filter(|(name, _)| name.0 == flag).flat_map(|(_, values)| &values.0);
    require!(
        values.all(|value| value.0.parse::<i64>().is_ok()),
        ["etcd", "extraArgs", flag],
        "etcd takes only a number of bytes, such as 8589934592 for 8 GiB"
    );
    Ok(())
}

fn backup(file: &File) -> Result<(), Fault> {
    let Some(backup) = &file.backup else { return Ok(()) };
    let location = &backup.repository.0;
    let backend = location.split_once(':').map(|(backend, _)| backend).filter(|_| !location.starts_with(['/', '.']));
    require!(
        backend.is_none_or(|backend| BACKENDS.contains(&backend)),
        ["backup", "repository"],
        "restic has no such backend; give an absolute path, or begin with one of {}, as in s3:https://HOST/BUCKET",
        BACKENDS.map(|backend| format!("{backend}:")).join(" ")
    );
    require!(
        backup.password_file.as_ref().is_none_or(|path| path.0 != Path::new(paths::CONFIG)),
        ["backup", "passwordFile"],
        "is the config itself, so each edit would change the password; use a file of its own"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_config_that_cannot_work_still_parses_and_its_mistake_is_named() {
        let two = "nodes: {a: {}, b: {}}";
        let volumes = |second| format!("scheduler: {{extraVolumes: [{{name: a, hostPath: /a}}, {second}]}}");
        for (text, expected) in [
            ("endpoint: 0.0.0.0", Some(":2: endpoint: no client")),
            ("statusPort: 6443", Some(":2: statusPort: 6443 is also the port of apiServer.port")),
            ("apiServer: {port: 2379}", Some("port of etcd")),
            ("apiServer: {port: 7445}", None),
            ("apiServer: {port: 7445}\nlocalBalancer: true", Some("the local balancer")),
            ("konnectivity: {enabled: true, port: 9480}", Some("konnectivity.port: 9480")),
            ("konnectivity: {enabled: true, port: 9480}\nstatusPort: off", None),
            ("metricsAddress: 0.0.0.0:2381", Some("etcd's metrics")),
            (&format!("metricsAddress: 0.0.0.0:9479\n{two}"), None),
            (&format!("metricsAddress: 192.0.2.1:9479\n{two}"), Some("only one host")),
            ("metricsAddress: 192.0.2.1:9479\nnodes: {a: {}, b: {role: worker}}", None),
            (&volumes("{name: b, hostPath: /b, mountPath: /a}"), Some("two volumes are mounted at /a")),
            (&volumes("{name: b, hostPath: /a, mountPath: /b}"), None),
            ("nodes: {a: {etcd: {extraArgs: {quota-backend-bytes: 8Gi}}}}", Some("number of bytes")),
            ("etcd: {extraArgs: {quota-backend-bytes: 8589934592}}", None),
            ("downloads: {restic: 0.16.4}", Some("downloads.restic: is too old")),
            ("downloads: {etcd: v3.5.9}", Some("use v3.5.10 or later")),
            ("downloads: {restic: 0.17.1, etcd: 3.5.10}", None),
            ("nodes: {a: {ssh: root@h}, b: {ssh: root@h}}", Some("nodes.b: SSH reaches it at h, as it does a")),
            ("nodes: {a: {address: 192.0.2.1}, b: {ssh: 192.0.2.1}}", Some("at 192.0.2.1")),
            ("nodes: {a: {ssh: 'h:2201'}, b: {ssh: 'h:2202'}}", None),
            ("nodes: {a: {ssh: a@jump}, b: {ssh: b@jump}}", None),
            ("backup: {repository: 'https://s3.test/b'}", Some("no such backend")),
            ("backup: {repository: 's3:https://s3.test/b'}", None),
            ("backup: {repository: '/mnt/a:b'}", None),
            ("backup: {repository: /r, passwordFile: /etc/kubernetes/agent.yaml}", Some("the config itself")),
        ] {
            let endpoint = if text.starts_with("endpoint") { "" } else { "endpoint: api.test" };
            let config = Config::parse("agent.yaml", format!("clusterName: c\n{text}\n{endpoint}").as_bytes()).unwrap();
            let found = config.check_usable().err().map(|error| error.to_string());
            assert_eq!(found.is_some(), expected.is_some(), "{text}: {found:?}");
            assert!(found.as_ref().zip(expected).is_none_or(|(found, it)| found.contains(it)), "{text}: {found:?}");
        }
    }
}
