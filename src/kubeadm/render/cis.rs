//! What `hardening: cis` adds to the agent's own flags and settings. The numbers are those of the CIS Kubernetes
//! Benchmark 1.12. The operator's own values win over these.

use serde_json::{Value, json};

use super::flags::Flags;
use crate::config::{Hardening, Object, PullPolicy, Role, Settings, Tuning, paths};

/// Those that 1.2.29 and 4.2.12 both allow.
const CIPHERS: [&str; 6] = [
    "TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256",
    "TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384",
    "TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305",
    "TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256",
    "TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384",
    "TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305",
];
const RATE_LIMIT: &str = "EventRateLimit";

fn is_on(settings: &Settings) -> bool {
    settings.hardening == Some(Hardening::Cis)
}

pub fn api_server(settings: &Settings, flags: &mut Flags) {
    if !is_on(settings) {
        return;
    }
    // With no registry to pull from, AlwaysPullImages would start no pod at all.
    let pulls = (settings.tuning.pull_policy != PullPolicy::Never).then_some("AlwaysPullImages");
    let plugins = ["NodeRestriction", "DenyServiceExternalIPs", RATE_LIMIT].into_iter().chain(pulls);
    flags.set_list("enable-admission-plugins", plugins);
    flags.set_list("tls-cipher-suites", CIPHERS);
    flags.set("service-account-extend-token-expiration", false);
    if settings.api_server.audit.enabled {
        flags.set("audit-log-maxbackup", 10);
    }
}

/// The operator's admission config, with a rate limit for events unless it has one.
pub fn admission(settings: &Settings) -> Option<Object> {
    let own = settings.api_server.admission.clone();
    if !is_on(settings) {
        return own;
    }
    let mut admission = own.unwrap_or_default();
    if let Some(plugins) = admission.entry("plugins").or_insert(json!([])).as_array_mut()
        && plugins.iter().all(|plugin| plugin["name"] != RATE_LIMIT)
    {
        let configuration = json!({
            "apiVersion": "eventratelimit.admission.k8s.io/v1alpha1", "kind": "Configuration",
            "limits": [{"type": "Namespace", "qps": 50, "burst": 100}],
        });
        plugins.push(json!({"name": RATE_LIMIT, "configuration": configuration}));
    }
    Some(admission)
}

pub fn controller_manager(settings: &Settings, flags: &mut Flags) {
    if is_on(settings) {
        flags.set("terminated-pod-gc-threshold", 1000);
    }
}

/// `is_issued` says that the agent issues this kubelet's serving certificate.
pub fn kubelet(settings: &Settings, config: &mut Value, is_issued: bool) {
    if !is_on(settings) {
        return;
    }
    let mut own = json!({
        "tlsCipherSuites": CIPHERS, "podPidsLimit": 4096, "seccompDefault": true,
        "streamingConnectionIdleTimeout": "4h",
    });
    if is_issued {
        own["tlsCertFile"] = paths::KUBELET_SERVING_CERT.into();
        own["tlsPrivateKeyFile"] = paths::KUBELET_SERVING_KEY.into();
    }
    json_patch::merge(config, &own);
}

/// A warning for each setting of the operator's that turns one of the benchmark's controls off.
pub fn overridden(settings: &Settings) -> Vec<String> {
    if !is_on(settings) || settings.node.role == Role::Worker {
        return Vec::new();
    }
    let (api, Tuning { api_server, .. }) = (&settings.api_server, &settings.tuning);
    let plugins = api_server.extra_args.iter().find(|(flag, _)| flag.0 == "enable-admission-plugins");
    let lacks = |plugin| plugins.is_some_and(|(_, values)| values.0.iter().all(|value| !value.0.contains(plugin)));
    [
        (settings.profiling, "profiling is true", "1.2.15"),
        (!api.audit.enabled, "apiServer.audit.enabled is false", "1.2.16"),
        (!api.verify_kubelets, "apiServer.verifyKubelets is false", "1.2.5"),
        (
            !api.encrypt_secrets && api_server.extra_args.keys().all(|flag| flag.0 != "encryption-provider-config"),
            "apiServer.encryptSecrets is false",
            "1.2.27",
        ),
        (lacks("NodeRestriction"), "enable-admission-plugins lacks NodeRestriction", "1.2.14"),
        (lacks(RATE_LIMIT), "enable-admission-plugins lacks EventRateLimit", "1.2.9"),
    ]
    .into_iter()
    .filter(|(applies, ..)| *applies)
    .map(|(_, setting, check)| format!("{setting}, so CIS check {check} fails in spite of `hardening: cis`"))
    .collect()
}
