//! The API server's flags, the files that they name, and the mounts that bring those in.

use std::path::Path;

use serde_json::{Value, json};

use super::{
    aws_iam, cis,
    flags::{Flags, go_duration},
    konnectivity, kubeconfig, merged,
};
use crate::config::{
    PathType, Settings, Tuning, Volume, Webhook, paths,
    values::{HostPath, ObjectName},
};

pub fn flags(settings: &Settings) -> Flags {
    let api = &settings.api_server;
    let mut flags = Flags::control_plane(settings);
    for (flag, path, _) in named_files(settings) {
        flags.set(flag, path);
    }
    if api.graceful_shutdown {
        flags.set("shutdown-delay-duration", go_duration(api.drain));
        // Without this the server waits for open watches until it is killed.
        flags.set("shutdown-send-retry-after", true);
    }
    if api.encrypt_secrets && !api.awaits_encryption {
        flags.set("encryption-provider-config", paths::ENCRYPTION_CONFIG);
    }
    if api.verify_kubelets {
        flags.set("kubelet-certificate-authority", paths::CA_CERT);
    }
    if api.audit.enabled {
        flags.set("audit-log-path", format!("{}/audit.log", paths::AUDIT_LOGS));
        flags.set("audit-log-maxsize", 100);
        flags.set("audit-log-maxbackup", 5);
        flags.set("audit-log-maxage", 30);
    }
    if api.token_webhook.is_some() {
        flags.set("authentication-token-webhook-version", "v1");
    }
    if let Some(issuer) = &api.service_account.issuer {
        flags.set("service-account-issuer", &issuer.0);
        flags.set("service-account-jwks-uri", format!("{}/openid/v1/jwks", issuer.0.trim_end_matches('/')));
    }
    flags.set_list("api-audiences", api.service_account.audiences.0.iter().map(|audience| &audience.0));
    cis::api_server(settings, &mut flags);
    flags
}

pub fn files(settings: &Settings) -> Vec<(&'static str, Value)> {
    named_files(settings).map(|(_, path, content)| (path, content)).collect()
}

/// Each file that the settings call for: its flag, its path and its content.
fn named_files(settings: &Settings) -> impl Iterator<Item = (&'static str, &'static str, Value)> {
    let api = &settings.api_server;
    let policy = api.audit.enabled.then(|| match &api.audit.policy {
        Some(policy) => merged(json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy"}), policy),
        None => default_audit_policy(),
    });
    let frame = json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "AdmissionConfiguration"});
    let admission = cis::admission(settings).map(|admission| merged(frame, &admission));
    let token_webhook = api.token_webhook.clone().or_else(|| api.aws_iam.is_some().then(aws_iam::webhook));
    let files = [
        ("audit-policy-file", paths::AUDIT_POLICY, policy),
        ("audit-webhook-config-file", paths::AUDIT_WEBHOOK, api.audit.webhook.as_ref().map(webhook)),
        ("admission-control-config-file", paths::ADMISSION_CONFIG, admission),
        ("authentication-token-webhook-config-file", paths::TOKEN_WEBHOOK, token_webhook.as_ref().map(webhook)),
        ("egress-selector-config-file", paths::EGRESS_SELECTOR, konnectivity::egress_selector(settings)),
    ];
    files.into_iter().filter_map(|(flag, path, content)| Some((flag, path, content?)))
}

fn webhook(hook: &Webhook) -> Value {
    let cluster = json!({"server": hook.url, "certificate-authority": hook.ca_file});
    kubeconfig("webhook", cluster, json!({"client-certificate": hook.cert_file, "client-key": hook.key_file}))
}

/// Who did what, never with a body, and without the control plane's own steady traffic.
fn default_audit_policy() -> Value {
    let reads = ["get", "list", "watch"];
    json!({
        "apiVersion": "audit.k8s.io/v1",
        "kind": "Policy",
        "omitStages": ["RequestReceived"],
        "rules": [
            {"level": "None", "nonResourceURLs": ["/healthz*", "/livez*", "/readyz*", "/version", "/metrics"]},
            {
                "level": "None",
                "resources": [
                    {"group": "coordination.k8s.io", "resources": ["leases"]},
                    {"group": "", "resources": ["events"]},
                    {"group": "events.k8s.io", "resources": ["events"]},
                ],
            },
            {
                "level": "None",
                "verbs": reads,
                "users": ["system:apiserver", "system:kube-controller-manager", "system:kube-scheduler"],
            },
            {"level": "Metadata", "resources": [{"group": "", "resources": ["secrets"]}]},
            {"level": "None", "verbs": reads, "userGroups": ["system:nodes", "system:serviceaccounts:kube-system"]},
            {"level": "Metadata"},
        ],
    })
}

pub fn volumes(settings: &Settings, tuning: &Tuning) -> Vec<Volume> {
    let api = &settings.api_server;
    let mut volumes: Vec<Volume> = Vec::new();
    let mut mount = |name: &str, path: &Path, read_only, path_type| {
        // kubeadm mounts the PKI folder itself.
        if !path.starts_with(paths::PKI) && !volumes.iter().any(|volume| path.starts_with(volume.mounted_at())) {
            let (name, host_path) = (ObjectName(name.into()), HostPath(path.into()));
            volumes.push(Volume { name, host_path, mount_path: None, read_only, path_type: Some(path_type) });
        }
    };
    if named_files(settings).next().is_some() || tuning.files.keys().any(|it| it.starts_with(paths::API_SERVER_FILES)) {
        mount("apiserver-files", paths::API_SERVER_FILES.as_ref(), true, PathType::DirectoryOrCreate);
    }
    if api.audit.enabled {
        mount("audit-logs", paths::AUDIT_LOGS.as_ref(), false, PathType::DirectoryOrCreate);
    }
    if settings.konnectivity.is_some() {
        mount("konnectivity-socket", konnectivity::SOCKET_DIR.as_ref(), false, PathType::DirectoryOrCreate);
    }
    for (purpose, hook) in [("token", &api.token_webhook), ("audit", &api.audit.webhook)] {
        let Some(hook) = hook else { continue };
        for (part, file) in [("ca", &hook.ca_file), ("cert", &hook.cert_file), ("key", &hook.key_file)] {
            if let Some(file) = file {
                mount(&format!("{purpose}-webhook-{part}"), &file.0, true, PathType::File);
            }
        }
    }
    let (real, hooks) = (&settings.certificates.directory, api.token_webhook.is_some() || api.audit.webhook.is_some());
    // The agent's own flags name the usual folder, and kubeadm mounts only the real one.
    if real != Path::new(paths::PKI) && (api.encrypt_secrets || api.verify_kubelets || api.aws_iam.is_some() || hooks) {
        volumes.push(Volume {
            name: ObjectName("usual-pki".into()),
            host_path: HostPath(real.clone()),
            mount_path: Some(HostPath(paths::PKI.into())),
            read_only: true,
            path_type: Some(PathType::Directory),
        });
    }
    volumes
}
