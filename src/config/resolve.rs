//! From the file's sections to the settings' own.

use std::{collections::BTreeMap, net::Ipv4Addr, time::Duration};

use ipnet::{IpNet, Ipv4Net};

use super::{
    addons::{self, Addon},
    error::{Fault, require},
    etcd_mounts::on_host,
    file::File,
    parts::*,
    settings::*,
    values::{Release, Repository, San, Subnets, Text},
    version::Version,
};

const DEFAULT_SERVICES: IpNet = IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::new(10, 96, 0, 0), 12));
const DEFAULT_PODS: IpNet = IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::new(10, 244, 0, 0), 16));
const UPSTREAM: &str = "registry.k8s.io";
/// The next after the DNS Service's, in the band that Kubernetes leaves for fixed addresses.
pub const KONNECTIVITY_SERVICE_OFFSET: usize = 11;

pub fn addons(file: &File) -> Result<Vec<Addon>, Fault> {
    addons::resolve(&file.addons, !networking(file).pod_subnets.is_empty())
}

pub fn networking(file: &File) -> Networking {
    let flat = |list: &List<Subnets>| list.0.iter().flat_map(|subnets| subnets.0.clone()).collect::<Vec<_>>();
    let services = flat(&file.networking.service_subnet);
    let mut pod_subnets = flat(&file.networking.pod_subnet);
    if pod_subnets.is_empty() && services.iter().all(|it| it.addr().is_ipv4()) && file.pod_network.is_some() {
        pod_subnets.push(DEFAULT_PODS);
    }
    Networking {
        pod_subnets,
        service_subnets: if services.is_empty() { vec![DEFAULT_SERVICES] } else { services },
        dns_domain: file.networking.dns_domain.0.clone(),
    }
}

/// The version that the file asks for, and its images' tag. kubeadm takes the one from the other.
pub fn release(file: &File) -> Result<Option<(Version, String)>, Fault> {
    let stated = file.kubernetes_version.clone().map(|release| release.0);
    let (at, tag) = match (&file.images.tag, &file.kubernetes.image_tag) {
        (Some(tag), _) => (["images", "tag"], tag),
        (_, Some(tag)) => (["kubernetes", "imageTag"], tag),
        _ => return Ok(stated),
    };
    let (version, tag) = Release::try_from(tag.0.clone()).map_err(|why| Fault::at(&at, why))?.0;
    if let Some((stated, spelt)) = stated {
        require!(stated == version && tag.starts_with(&spelt), at, "{tag} is not kubernetesVersion, {spelt}");
    }
    Ok(Some((version, tag)))
}

pub fn images(file: &File, version: Version) -> Result<Images, Fault> {
    let repository = |own: &Option<Repository>| own.as_ref().or(file.images.repository.as_ref()).map(|it| it.0.clone());
    // kubeadm would look for etcd and CoreDNS in the repository of Kubernetes.
    let unmoved = |upstream: String| file.kubernetes.image_repository.is_some().then_some(upstream);
    let own = |own: &Option<Repository>| own.as_ref().map(|repository| repository.0.clone());
    let tag = release(file)?.filter(|(stated, _)| *stated == version).map(|(_, tag)| tag);
    Ok(Images {
        kubernetes_tag: tag.unwrap_or_else(|| version.to_string()),
        kubernetes_repository: repository(&file.kubernetes.image_repository),
        etcd_repository: own(&file.etcd.image_repository).or(unmoved(UPSTREAM.into())),
        core_dns_repository: own(&file.core_dns.image_repository).or(unmoved(format!("{UPSTREAM}/coredns"))),
        core_dns_tag: file.core_dns.image_tag.as_ref().or(file.images.tag.as_ref()).map(|tag| tag.0.clone()),
    })
}

/// A later item takes the place of an earlier one with its name.
fn by_name<T: Clone>(items: &[T], name: impl Fn(&T) -> &str) -> Vec<T> {
    let mut kept: Vec<T> = Vec::new();
    for item in items {
        match kept.iter_mut().find(|earlier| name(earlier) == name(item)) {
            Some(earlier) => *earlier = item.clone(),
            None => kept.push(item.clone()),
        }
    }
    kept
}

pub fn tuning(file: &File) -> Tuning {
    let process = |args: &Args, volumes: &[Volume]| Process {
        extra_args: args.clone(),
        extra_volumes: by_name(volumes, |volume| &volume.name.0),
    };
    let component = |it: super::file::Component| {
        let source = it.url.map(|url| Source::Url(url.0)).or(it.file.map(|file| Source::File(file.0)))?;
        Some(Component { name: it.name.0, source, sha256: it.sha256.0, path: it.path.0, archive: it.archive })
    };
    let forwarding = networking(file).service_subnets.into_iter().map(|subnet| match subnet {
        IpNet::V4(_) => ("net.ipv4.ip_forward".into(), "1".into()),
        IpNet::V6(_) => ("net.ipv6.conf.all.forwarding".into(), "1".into()),
    });
    let mut sysctls: BTreeMap<String, String> = forwarding.collect();
    sysctls.extend(file.sysctls.iter().map(|(name, value)| (name.0.clone(), value.0.clone())));
    Tuning {
        components: by_name(&file.components, |it| &it.name.0).into_iter().filter_map(component).collect(),
        sysctls,
        ignore_preflight_errors: by_name(&file.ignore_preflight_errors, |it| &it.0)
            .into_iter()
            .map(|it| it.0)
            .collect(),
        pull_policy: file.images.pull_policy,
        kube_proxy: file.kube_proxy.enabled,
        core_dns: file.core_dns.enabled,
        api_server: process(&file.api_server.extra_args, &file.api_server.extra_volumes),
        controller_manager: process(&file.controller_manager.extra_args, &file.controller_manager.extra_volumes),
        scheduler: process(&file.scheduler.extra_args, &file.scheduler.extra_volumes),
        etcd: process(&file.etcd.extra_args, &file.etcd.extra_volumes),
        kubelet_args: file.kubelet.extra_args.clone(),
        kubelet_config: file.kubelet.config.clone(),
        patches: file.patches.clone(),
        files: file.files.iter().map(|(path, file)| (path.0.clone(), file.clone())).collect(),
        static_pods: file.static_pods.iter().map(|(name, pod)| (name.0.clone(), pod.clone())).collect(),
    }
}

pub fn etcd(file: &File) -> Etcd {
    let in_pod = &file.etcd.data_dir.0;
    let wal_dir = file.etcd.extra_args.iter().find(|(flag, _)| flag.0 == "wal-dir").and_then(|(_, it)| it.0.last());
    let names = |list: &List<San>| list.0.iter().map(|name| name.0.clone()).collect();
    Etcd {
        data_dir: on_host(file, in_pod).unwrap_or(in_pod.clone()),
        data_dir_in_pod: in_pod.clone(),
        wal_dir: wal_dir.and_then(|dir| on_host(file, dir.0.as_ref())),
        server_sans: names(&file.etcd.server_sans),
        peer_sans: names(&file.etcd.peer_sans),
        volume: file.etcd.volume.clone().map(|volume| volume.0),
        image_tag: file.etcd.image_tag.as_ref().or(file.images.tag.as_ref()).map(|tag| tag.0.clone()),
        data_guard: file.etcd.data_guard,
    }
}

pub fn api_server(file: &File) -> ApiServer {
    let api = file.api_server.clone();
    let own =
        [file.virtual_ip.as_ref().map(|address| address.0), file.local_balancer.then(|| Ipv4Addr::LOCALHOST.into())];
    let mut extra_sans = Vec::from_iter(api.extra_sans.0.into_iter().map(|san| san.0));
    for address in own.into_iter().flatten().map(|address| address.to_string()) {
        extra_sans.extend((!extra_sans.contains(&address)).then_some(address));
    }
    ApiServer {
        port: api.port,
        extra_sans,
        drain: if api.graceful_shutdown { api.drain_time.0 } else { Duration::ZERO },
        encrypt_secrets: api.encrypt_secrets,
        awaits_encryption: false,
        verify_kubelets: api.verify_kubelets,
        aws_iam: api.aws_iam,
        graceful_shutdown: api.graceful_shutdown,
        audit: api.audit,
        admission: api.admission,
        service_account: api.service_account,
        token_webhook: api.token_webhook,
    }
}

pub fn certificates(File { certificates, .. }: &File) -> Certificates {
    Certificates {
        directory: certificates.directory.0.clone(),
        key_algorithm: certificates.key_algorithm,
        validity: certificates.validity.0,
        ca_validity: certificates.ca_validity.0,
        approver: certificates.approver,
    }
}

pub fn konnectivity(file: &File) -> Option<Konnectivity> {
    let own = Some(file.konnectivity.clone()).filter(|konnectivity| konnectivity.enabled)?;
    let service = networking(file).service_address(KONNECTIVITY_SERVICE_OFFSET).map(|address| address.to_string());
    let registry = file.images.repository.as_ref().map_or(UPSTREAM, |repository| &repository.0);
    Some(Konnectivity {
        version: format!("v{}", own.version.0.trim_start_matches('v')),
        endpoint: Endpoint::new(own.host.map(|host| host.0).or(service)?, own.port),
        image_repository: own.image_repository.map_or_else(|| format!("{registry}/kas-network-proxy"), |it| it.0),
    })
}

/// A single value is split into words as a shell would, but no shell runs it. Empty if that fails.
pub fn command(words: &List<Text>) -> Vec<String> {
    match &words.0[..] {
        [line] => shlex::split(&line.0).unwrap_or_default(),
        words => words.iter().map(|word| word.0.clone()).collect(),
    }
}

pub fn backup(file: &File) -> Option<Backup> {
    let backup = file.backup.clone()?;
    let password_command = backup.password_command.map(|words| Password::Command(command(&words)));
    Some(Backup {
        repository: backup.repository.0,
        password: backup.password_file.map(|file| Password::File(file.0)).or(password_command),
        environment_file: backup.environment_file.map(|file| file.0),
        variables: BTreeMap::new(),
        keep: backup.keep,
        is_continuous: backup.continuous == Some(true),
        keep_stream: backup.keep_stream.map(|span| span.0),
    })
}

pub fn recovery(File { recovery, .. }: &File) -> Recovery {
    Recovery {
        auto_restore: recovery.auto_restore,
        restore_grace: recovery.restore_grace.0,
        patience: recovery.patience.0,
        evict_after: recovery.evict_after.0,
        repairs_itself: recovery.self_repair.unwrap_or(true),
    }
}
