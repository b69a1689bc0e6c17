//! Konnectivity: a server beside each API server, and on each node an agent that dials all of them.

use serde_json::{Value, json};

use super::{NAMESPACE, RBAC, binding, daemon_set, unprivileged};
use crate::config::{KONNECTIVITY_SERVICE_OFFSET, Konnectivity, Settings, paths};

pub const SERVER: &str = "konnectivity-server";
const AGENT: &str = "konnectivity-agent";
/// The server's user, and the audience of the agents' tokens.
const SERVER_USER: &str = "system:konnectivity-server";
/// The servers delete leases, so theirs lie apart from those of the control plane in kube-system.
const LEASE_NAMESPACE: &str = "konnectivity-leases";
pub const SOCKET_DIR: &str = "/run/konnectivity";
const TOKEN_DIR: &str = "/var/run/secrets/konnectivity";

fn socket() -> String {
    format!("{SOCKET_DIR}/server.socket")
}

pub fn egress_selector(settings: &Settings) -> Option<Value> {
    settings.konnectivity.as_ref()?;
    let connection = json!({"proxyProtocol": "GRPC", "transport": {"uds": {"udsName": socket()}}});
    Some(json!({
        "apiVersion": "apiserver.k8s.io/v1beta1",
        "kind": "EgressSelectorConfiguration",
        "egressSelections": [{"name": "cluster", "connection": connection}],
    }))
}

/// No probe asks `/readyz`: a server fails that until an agent has reached it, which takes the Service.
fn container(settings: &Settings, name: &str, image: String, health_port: u16, user: u32) -> Value {
    json!({
        "name": name,
        "image": image,
        "imagePullPolicy": settings.tuning.pull_policy,
        "resources": {"requests": {"cpu": "10m", "memory": "32Mi"}},
        "securityContext": unprivileged(user),
        "livenessProbe": {
            "httpGet": {"host": "127.0.0.1", "port": health_port, "path": "/healthz"},
            "initialDelaySeconds": 15,
            "timeoutSeconds": 15,
            "failureThreshold": 8,
        },
    })
}

pub fn server(settings: &Settings) -> Option<Value> {
    let Konnectivity { version, endpoint, image_repository } = settings.konnectivity.as_ref()?;
    // Root, as the owner of its key.
    let mut container = container(settings, SERVER, format!("{image_repository}/proxy-server:{version}"), 8092, 0);
    container["args"] = json!([
        "--mode=grpc",
        format!("--uds-name={}", socket()),
        "--server-port=0",
        format!("--agent-port={}", endpoint.port),
        "--health-bind-address=127.0.0.1",
        format!("--cluster-cert={}", paths::KONNECTIVITY_CERT),
        format!("--cluster-key={}", paths::KONNECTIVITY_KEY),
        format!("--kubeconfig={}", paths::KONNECTIVITY_CONF),
        format!("--agent-namespace={NAMESPACE}"),
        format!("--agent-service-account={AGENT}"),
        format!("--authentication-audience={SERVER_USER}"),
        format!("--server-id={}", settings.node.name),
        "--enable-lease-controller",
        format!("--lease-namespace={LEASE_NAMESPACE}"),
        "--keepalive-time=1m",
        "--v=1",
    ]);
    // The Service needs the mirror pod, which a kubelet that started before its API server tries again only after 60 to
    // 90 s, or when a probe's result changes. The delay puts that change after the API server's start.
    container["readinessProbe"] =
        json!({"httpGet": container["livenessProbe"]["httpGet"], "initialDelaySeconds": 20, "periodSeconds": 2});
    let mounts = [
        ("socket", SOCKET_DIR, "DirectoryOrCreate"),
        ("kubeconfig", paths::KONNECTIVITY_CONF, "File"),
        ("cert", paths::KONNECTIVITY_CERT, "File"),
        ("key", paths::KONNECTIVITY_KEY, "File"),
    ];
    container["volumeMounts"] =
        json!(mounts.map(|(name, path, kind)| json!({"name": name, "mountPath": path, "readOnly": kind == "File"})));
    Some(json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": SERVER, "namespace": NAMESPACE, "labels": {"k8s-app": SERVER}},
        "spec": {
            "hostNetwork": true,
            "priorityClassName": "system-node-critical",
            "containers": [container],
            "volumes": mounts.map(|(name, path, kind)| json!({"name": name, "hostPath": {"path": path, "type": kind}})),
        },
    }))
}

pub fn objects(settings: &Settings) -> Vec<Value> {
    let Some(konnectivity) = &settings.konnectivity else { return vec![] };
    let server = json!({"kind": "User", "apiGroup": RBAC, "name": SERVER_USER});
    let agent = json!({"kind": "ServiceAccount", "name": AGENT, "namespace": NAMESPACE});
    let on_leases = |name: &str, verbs: &[&str]| {
        json!({
            "apiVersion": format!("{RBAC}/v1"),
            "kind": "Role",
            "metadata": {"name": name, "namespace": LEASE_NAMESPACE},
            "rules": [{"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": verbs}],
        })
    };
    let port = konnectivity.endpoint.port;
    vec![
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": LEASE_NAMESPACE}}),
        json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": AGENT, "namespace": NAMESPACE}}),
        binding(SERVER_USER, None, "system:auth-delegator", server.clone()),
        on_leases(SERVER, &["get", "list", "create", "update", "delete"]),
        binding(SERVER, Some(LEASE_NAMESPACE), SERVER, server),
        on_leases(AGENT, &["list", "watch"]),
        binding(AGENT, Some(LEASE_NAMESPACE), AGENT, agent),
        json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"name": SERVER, "namespace": NAMESPACE},
            "spec": {
                "clusterIP": settings.networking.service_address(KONNECTIVITY_SERVICE_OFFSET),
                "selector": {"k8s-app": SERVER},
                "ports": [{"name": "agents", "protocol": "TCP", "port": port, "targetPort": port}],
            },
        }),
        agents(settings, konnectivity),
    ]
}

fn agents(settings: &Settings, Konnectivity { version, endpoint, image_repository }: &Konnectivity) -> Value {
    let mut container = container(settings, AGENT, format!("{image_repository}/proxy-agent:{version}"), 8093, 65532);
    container["args"] = json!([
        format!("--proxy-server-host={}", endpoint.host),
        format!("--proxy-server-port={}", endpoint.port),
        "--ca-cert=/var/run/secrets/kubernetes.io/serviceaccount/ca.crt",
        format!("--service-account-token-path={TOKEN_DIR}/token"),
        "--health-server-host=127.0.0.1",
        "--count-server-leases",
        format!("--lease-namespace={LEASE_NAMESPACE}"),
        "--keepalive-time=1m",
        "--v=1",
    ]);
    // The leases are read through the endpoint, which works without kube-proxy too.
    container["env"] = json!([
        {"name": "KUBERNETES_SERVICE_HOST", "value": settings.endpoint.host},
        {"name": "KUBERNETES_SERVICE_PORT", "value": settings.endpoint.port.to_string()},
    ]);
    container["volumeMounts"] = json!([{"name": "token", "mountPath": TOKEN_DIR, "readOnly": true}]);
    let token = json!({"serviceAccountToken": {"path": "token", "audience": SERVER_USER}});
    let pod = json!({
        "serviceAccountName": AGENT,
        "nodeSelector": {"kubernetes.io/os": "linux"},
        "containers": [container],
        "volumes": [{"name": "token", "projected": {"sources": [token]}}],
    });
    daemon_set(AGENT, Value::Null, pod)
}
