//! The rules that tie one key to another.

use std::{collections::HashMap, net::IpAddr, path::Path};

use ipnet::IpNet;
use serde_json::Value;

use super::{
    Args, Keep, ListedNode, Networking, PatchKind, PatchTarget, Role, Version, Webhook,
    error::{Fault, require},
    file::{Entry, File},
    paths, resolve,
};

/// Server and agent both need `--lease-namespace`.
const OLDEST_KONNECTIVITY: Version = Version::new(0, 32, 0);

/// Flags whose value the agent must know, and the key that sets each.
const OWNED_FLAGS: &[(&str, &str, &str)] = &[
    ("etcd", "initial-cluster", "remove it"),
    ("etcd", "initial-cluster-state", "remove it"),
    ("etcd", "initial-cluster-token", "remove it"),
    ("etcd", "force-new-cluster", "run `agent etcd recover`"),
    ("etcd", "name", "set nodes.NAME.etcdName"),
    ("etcd", "initial-advertise-peer-urls", "set nodes.NAME.etcdHost"),
    ("etcd", "data-dir", "set etcd.dataDir"),
    ("apiServer", "secure-port", "set apiServer.port"),
    ("apiServer", "advertise-address", "set nodes.NAME.address"),
    ("apiServer", "service-cluster-ip-range", "set networking.serviceSubnet"),
    ("kubelet", "hostname-override", "set nodes.NAME.name"),
];

const OWNED_PATHS: &[&str] = &[
    paths::CONFIG,
    paths::PKI,
    paths::MANIFESTS,
    paths::KUBEADM_INPUT,
    paths::STATE,
    paths::ADMIN_CONF,
    paths::SUPER_ADMIN_CONF,
    paths::KUBELET_CONF,
    "/etc/kubernetes/controller-manager.conf",
    "/etc/kubernetes/scheduler.conf",
    paths::KONNECTIVITY_CONF,
    paths::AWS_IAM_ADMIN_CONF,
    paths::KUBELET_CONFIG,
    paths::AUDIT_POLICY,
    paths::AUDIT_WEBHOOK,
    paths::TOKEN_WEBHOOK,
    paths::ADMISSION_CONFIG,
    paths::EGRESS_SELECTOR,
    paths::SYSCTLS,
];

const OWNED_PODS: &[&str] =
    &["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "konnectivity-server"];

fn downloads(file: &File) -> Result<(), Fault> {
    let containerd = file.downloads.containerd.as_ref().and_then(|tag| tag.0.parse::<super::Version>().ok());
    let can_log_in = containerd.is_none_or(|version| (version.major, version.minor) >= (2, 1));
    require!(
        can_log_in || file.downloads.login_files().next().is_none(),
        ["downloads", "containerd"],
        "a registry's loginFile needs containerd 2.1 or later"
    );
    Ok(())
}

fn unattended(file: &File) -> Result<(), Fault> {
    if let Some(window) = &file.reboot_window {
        require!(window.from != window.to, ["rebootWindow", "to"], "must differ from `from`");
        let has_no_day = window.days.as_ref().is_some_and(|days| days.is_empty());
        require!(!has_no_day, ["rebootWindow", "days"], "is empty; leave it out for every day, or remove rebootWindow");
        window.zone().map_err(|why| Fault::at(&["rebootWindow", "timeZone"], why.to_string()))?;
    }
    if let Some(notify) = &file.notify {
        let is_empty = notify.alertmanager.is_empty() && notify.webhook.is_empty() && notify.heartbeat.is_empty();
        require!(!is_empty, ["notify"], "names nobody; set `alertmanager`, `webhook` or `heartbeat`");
        require!(
            file.status_port.0.is_some(),
            ["notify"],
            "needs statusPort, where the hosts agree which of them sends"
        );
    }
    Ok(())
}

pub fn file(file: &File) -> Result<(), Fault> {
    networking(&resolve::networking(file))?;
    images(file)?;
    flags(file)?;
    api_server(file)?;
    host_contents(file)?;
    backup(file)?;
    downloads(file)?;
    unattended(file)?;
    resolve::addons(file)?;
    if let Some(volume) = &file.etcd.volume {
        let data = &file.etcd.data_dir.0;
        let holds = data.starts_with(&volume.0) || resolve::etcd(file).data_dir.starts_with(&volume.0);
        require!(holds, ["etcd", "volume"], "does not hold etcd.dataDir, {}", data.display());
    }
    let certificates = &file.certificates;
    let (directory, usual) = (&certificates.directory.0, Path::new(paths::PKI));
    require!(
        directory == usual || !(directory.starts_with(usual) || usual.starts_with(directory)),
        ["certificates", "directory"],
        "must be a folder of its own, neither inside {} nor above it",
        paths::PKI
    );
    for (key, span) in [("validity", &certificates.validity), ("caValidity", &certificates.ca_validity)] {
        require!(!span.0.is_zero(), ["certificates", key], "must be more than zero");
    }
    let evicts_at_once = file.recovery.evict_after.0.is_some_and(|span| span.is_zero());
    require!(!evicts_at_once, ["recovery", "evictAfter"], "must be more than zero, or `off`");
    if file.konnectivity.enabled {
        let at = ["konnectivity", "version"];
        let version: Version = file.konnectivity.version.0.parse().map_err(|why: String| Fault::at(&at, why))?;
        require!(version >= OLDEST_KONNECTIVITY, at, "is too old; use {OLDEST_KONNECTIVITY} or later");
        let is_accepted = (1025..=49151).contains(&file.konnectivity.port);
        require!(is_accepted, ["konnectivity", "port"], "the server takes only a port from 1025 to 49151");
    }
    Ok(())
}

/// The virtual IP and the pod network.
pub fn own_network(file: &File, nodes: &[ListedNode], networking: &Networking) -> Result<(), Fault> {
    let has_subnet = file.pod_network.is_none() || !networking.pod_subnets.is_empty();
    require!(has_subnet, ["podNetwork"], "with IPv6 it needs networking.podSubnet, such as fd00:244::/56");
    let Some(address) = file.virtual_ip.as_ref().map(|address| address.0) else { return Ok(()) };
    if let Some(node) = nodes.iter().find(|node| node.host == address.to_string()) {
        require!(false, ["virtualIP"], "is the address of {}; choose a free one in the hosts' subnet", node.name);
    }
    if let Some(subnet) =
        networking.pod_subnets.iter().chain(&networking.service_subnets).find(|it| it.contains(&address))
    {
        require!(
            false,
            ["virtualIP"],
            "is in {subnet}, which is for pods or Services; choose one in the hosts' subnet"
        );
    }
    let (port, elsewhere) = (file.api_server.port, |(host, port): &(String, u16)| {
        *host == address.to_string() && *port != file.api_server.port
    });
    let is_served = !file.endpoint.as_ref().is_some_and(|endpoint| elsewhere(&endpoint.0));
    require!(is_served, ["endpoint"], "the virtual IP is served at apiServer.port, {port}; leave `endpoint` out");
    Ok(())
}

fn family(address: IpAddr) -> &'static str {
    if address.is_ipv4() { "IPv4" } else { "IPv6" }
}

fn networking(Networking { pod_subnets: pods, service_subnets: services, .. }: &Networking) -> Result<(), Fault> {
    let families = |subnets: &[IpNet]| subnets.iter().map(|subnet| family(subnet.addr())).collect::<Vec<_>>();
    for (key, subnets) in [("podSubnet", pods), ("serviceSubnet", services)] {
        let is_one_each = matches!(families(subnets)[..], [] | [_] | ["IPv4", "IPv6"] | ["IPv6", "IPv4"]);
        require!(is_one_each, ["networking", key], "expected one subnet, or one IPv4 and one IPv6");
    }
    let at = ["networking", "podSubnet"];
    for service in services {
        let has_room = service.max_prefix_len() - service.prefix_len() >= 4;
        require!(has_room, ["networking", "serviceSubnet"], "{service} is too small; it needs 16 addresses or more");
        for pod in pods {
            require!(
                !pod.contains(service) && !service.contains(pod),
                at,
                "{pod} overlaps networking.serviceSubnet, {service}"
            );
        }
    }
    let (pods, services) = (families(pods), families(services));
    require!(
        pods.is_empty() || services.iter().all(|family| pods.contains(family)),
        at,
        "is {} but networking.serviceSubnet is {}; pods need every family that Services have",
        pods.join(" and "),
        services.join(" and ")
    );
    Ok(())
}

fn images(file: &File) -> Result<(), Fault> {
    let each = [
        ("kubernetes", &file.kubernetes.image_repository, &file.kubernetes.image_tag),
        ("etcd", &file.etcd.image_repository, &file.etcd.image_tag),
        ("coreDNS", &file.core_dns.image_repository, &file.core_dns.image_tag),
    ];
    for (section, repository, tag) in each {
        let twice = repository.is_some() && file.images.repository.is_some();
        require!(!twice, [section, "imageRepository"], "images.repository already sets this for all; keep one of them");
        let twice = tag.is_some() && file.images.tag.is_some();
        require!(!twice, [section, "imageTag"], "images.tag already sets this for all; keep one of them");
    }
    resolve::release(file).map(drop)
}

fn flags(file: &File) -> Result<(), Fault> {
    let has = |args: &Args, flag| args.keys().any(|name| name.0 == flag);
    for &(section, flag, remedy) in OWNED_FLAGS {
        let args = match section {
            "etcd" => &file.etcd.extra_args,
            "apiServer" => &file.api_server.extra_args,
            _ => &file.kubelet.extra_args,
        };
        require!(!has(args, flag), [section, "extraArgs", flag], "the agent owns this flag; {remedy}");
    }
    let flag = "encryption-provider-config";
    require!(
        !(file.api_server.encrypt_secrets && has(&file.api_server.extra_args, flag)),
        ["apiServer", "extraArgs", flag],
        "to use a file of your own, set apiServer.encryptSecrets to false"
    );
    for (flag, values) in &file.kubelet.extra_args {
        let splits = values.0.iter().any(|value| value.0.contains(|c: char| c.is_whitespace() || c == '"'));
        require!(
            !splits,
            ["kubelet", "extraArgs", &flag.0],
            "kubeadm cannot pass spaces or quotes; use kubelet.config"
        );
    }
    Ok(())
}

fn api_server(file: &File) -> Result<(), Fault> {
    let api = &file.api_server;
    let both = api.aws_iam.is_some() && api.token_webhook.is_some();
    require!(!both, ["apiServer", "awsIam"], "takes the place of apiServer.tokenWebhook; keep one of them");
    let is_unused = !api.audit.enabled && (api.audit.policy.is_some() || api.audit.webhook.is_some());
    require!(!is_unused, ["apiServer", "audit", "enabled"], "must be true for a policy or a webhook to work");
    if let Some(policy) = &api.audit.policy {
        let has_rules = policy.get("rules").and_then(Value::as_array).is_some_and(|rules| !rules.is_empty());
        require!(has_rules, ["apiServer", "audit", "policy"], "expected a list of `rules`");
    }
    let is_half =
        |hook: &Option<Webhook>| hook.as_ref().is_some_and(|it| it.cert_file.is_some() != it.key_file.is_some());
    require!(!is_half(&api.token_webhook), ["apiServer", "tokenWebhook"], "give both certFile and keyFile, or neither");
    require!(
        !is_half(&api.audit.webhook),
        ["apiServer", "audit", "webhook"],
        "give both certFile and keyFile, or neither"
    );
    let is_https = api.service_account.issuer.as_ref().is_none_or(|url| url.0.starts_with("https://"));
    require!(is_https, ["apiServer", "serviceAccount", "issuer"], "expected an https:// URL");
    Ok(())
}

fn host_contents(file: &File) -> Result<(), Fault> {
    for path in file.files.keys().map(|path| &path.0) {
        let mut owned = OWNED_PATHS.iter().map(Path::new).chain([&*file.etcd.data_dir.0]);
        if let Some(owned) = owned.find(|owned| path.starts_with(owned) || owned.starts_with(path)) {
            let message = format!("the agent manages {}; choose another path", owned.display());
            return Err(Fault::at(&["files", &path.to_string_lossy()], message));
        }
    }
    for (name, pod) in &file.static_pods {
        let at = ["staticPods", &name.0];
        require!(
            !OWNED_PODS.contains(&&*name.0),
            at,
            "the agent makes this pod; change it with `patches` or use another name"
        );
        let containers = pod.get("spec").and_then(|spec| spec["containers"].as_array());
        require!(containers.is_some_and(|list| !list.is_empty()), at, "expected a Pod with `spec.containers`");
    }
    for (index, patch) in file.patches.iter().enumerate() {
        let is_unknown = patch.target == PatchTarget::KubeProxy
            && resolve::release(file)?.is_some_and(|(version, _)| version < Version::new(1, 37, 0));
        require!(
            !is_unknown,
            ["patches", &format!("[{index}]"), "target"],
            "kubeadm has this target from 1.37 on; remove the patch, or raise kubernetesVersion"
        );
        let at = ["patches", &format!("[{index}]"), "patch"];
        if patch.kind == PatchKind::Json {
            let invalid = |why| Fault::at(&at, format!("expected a list of JSON Patch operations: {why}"));
            serde_json::from_value::<json_patch::Patch>(patch.patch.clone()).map_err(invalid)?;
        } else {
            require!(
                patch.patch.is_object(),
                at,
                "expected `key: value` pairs; a list of operations needs `type: json`"
            );
        }
    }
    for (index, component) in file.components.iter().enumerate() {
        let has_one_source = component.url.is_some() != component.file.is_some();
        require!(has_one_source, ["components", &format!("[{index}]")], "give either `url` or `file`");
    }
    Ok(())
}

fn backup(file: &File) -> Result<(), Fault> {
    let Some(backup) = &file.backup else { return Ok(()) };
    if let Some(command) = &backup.password_command {
        let at = ["backup", "passwordCommand"];
        require!(backup.password_file.is_none(), at, "takes the place of backup.passwordFile; keep one of them");
        require!(!resolve::command(command).is_empty(), at, "expected a program and its arguments, with quotes closed");
    }
    let keep = backup.keep.unwrap_or_default().or(Keep::DEFAULT);
    require!(keep != Keep::default(), ["backup", "keep"], "would keep nothing; give a count above zero");
    Ok(())
}

/// No two entries may claim one name or address, and each address must suit the Services.
pub fn nodes(entries: &[Entry], listed: &[ListedNode], networking: &Networking) -> Result<(), Fault> {
    let mut claims = HashMap::new();
    for (entry, node) in entries.iter().zip(listed) {
        let addresses: Vec<_> = entry.node.address.0.iter().map(|address| address.0).collect();
        self::addresses(&addresses, networking).map_err(|fault| fault.under(&["nodes", &entry.key, "address"]))?;

        let mut own = vec![("name", entry.hostname.clone()), ("name", node.name.clone())];
        own.extend(addresses.iter().map(|address| ("address", address.to_string())));
        if node.role == Role::ControlPlane {
            own.extend([("etcdName", node.etcd_name.clone()), ("etcdHost", node.etcd_host.clone())]);
        }
        for (key, value) in own {
            let first = *claims.entry((key, value.clone())).or_insert(&entry.key);
            require!(first == &entry.key, ["nodes", &entry.key, key], "`{value}` is also that of nodes.{first}");
        }
    }
    Ok(())
}

fn addresses(addresses: &[IpAddr], networking: &Networking) -> Result<(), Fault> {
    let families: Vec<_> = addresses.iter().map(|address| family(*address)).collect();
    let is_one_each = matches!(families[..], [] | [_] | ["IPv4", "IPv6"] | ["IPv6", "IPv4"]);
    require!(is_one_each, [], "expected one address, or one IPv4 and one IPv6");
    if let (Some(address), Some(primary)) = (addresses.first(), networking.service_subnets.first()) {
        let wanted = family(primary.addr());
        require!(
            families.contains(&wanted),
            [],
            "{address} is {} but networking.serviceSubnet, {primary}, is {wanted}; they must be of one family",
            family(*address)
        );
    }
    for address in addresses {
        let is_service = networking.service_subnets.iter().any(|subnet| subnet.contains(address));
        require!(!is_service, [], "{address} lies in networking.serviceSubnet; choose another subnet");
    }
    Ok(())
}
