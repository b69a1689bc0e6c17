//! From settings to kubeadm's input, the files that go with it, and the cluster's objects. Pure and deterministic.

mod api_server;
mod aws_iam;
mod cis;
mod documents;
mod flags;
mod konnectivity;
mod patches;
#[cfg(all(test, feature = "real-programs"))]
mod real_tests;
#[cfg(test)]
mod tests;

use anyhow::Result;
pub use cis::overridden as overridden_hardening;
pub use patches::core_dns_spread;
use serde_json::{Value, json};

use crate::{
    config::{Object, Role, Settings, paths, yaml},
    host::{File, FileSet},
};

const NAMESPACE: &str = "kube-system";

/// Everything that the settings put on this host, by its path there.
pub fn files(settings: &Settings) -> Result<FileSet> {
    let tuning = &settings.tuning;
    let mut files = FileSet::new();
    for (path, file) in &tuning.files {
        let mode = file.mode.as_ref().map_or(0o600, |mode| mode.0);
        files.insert(path.clone(), File { content: file.content.0.clone().into(), mode });
    }
    let sysctls: String = tuning.sysctls.iter().map(|(name, value)| format!("{name} = {value}\n")).collect();
    files.insert(paths::SYSCTLS.into(), File::public(sysctls));

    let mut objects = Vec::new();
    for (name, pod) in &tuning.static_pods {
        let frame = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "namespace": NAMESPACE}});
        objects.push((paths::manifest(name), merged(frame, pod)));
    }
    if settings.node.role == Role::ControlPlane {
        objects.extend(api_server::files(settings).into_iter().map(|(path, object)| (path.into(), object)));
        objects.extend(konnectivity::server(settings).map(|pod| (paths::manifest(konnectivity::SERVER), pod)));
        objects.extend(aws_iam::admin_kubeconfig(settings).map(|config| (paths::AWS_IAM_ADMIN_CONF.into(), config)));
    }
    for (path, object) in objects {
        files.insert(path.into(), document(&[object])?);
    }
    files.extend(patches::files(settings, &files)?);
    files.insert(paths::KUBEADM_CONFIG.into(), document(&documents::for_host(settings))?);
    files.insert(paths::KUBEADM_SHARED_CONFIG.into(), document(&documents::shared(settings))?);
    Ok(files)
}

/// The input of a worker's `kubeadm join --config`. It needs the patches of `files` on the host.
pub fn join_config(settings: &Settings, token: &str, ca_pins: &[String]) -> Result<File> {
    document(&[documents::join(settings, token, ca_pins)])
}

/// The cluster's objects that hold no secret, in the order in which to apply them.
pub fn objects(settings: &Settings) -> Vec<Value> {
    let mut objects = konnectivity::objects(settings);
    if settings.api_server.service_account.public_discovery {
        let everyone = json!({"kind": "Group", "apiGroup": RBAC, "name": "system:unauthenticated"});
        objects.push(binding("public-oidc-discovery", None, "system:service-account-issuer-discovery", everyone));
    }
    objects.extend(aws_iam::objects(settings));
    objects.extend(network_access(settings));
    objects
}

/// What the network's services read on a worker, as its kubelet.
pub fn network_access(settings: &Settings) -> Vec<Value> {
    let watch = |group: &str, resources: &[&str]| json!({"apiGroups": [group], "resources": resources, "verbs": ["list", "watch"]});
    let servers = json!({
        "apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "resourceNames": ["kubernetes"], "verbs": ["get"],
    });
    let general = [settings.routes_pods.then(|| watch("", &["nodes"])), settings.has_local_balancer.then_some(servers)];
    let of_policies = [watch("networking.k8s.io", &["networkpolicies"]), watch("", &["pods", "namespaces"])];
    let mut objects = grant_to_nodes("controlplane-agent:network", general.into_iter().flatten().collect());
    // A role of its own, since a host of 0.1.0 would write the other one again without these.
    objects.extend(grant_to_nodes(
        "controlplane-agent:network-policies",
        if settings.routes_pods { of_policies.into() } else { Vec::new() },
    ));
    objects
}

fn grant_to_nodes(name: &str, rules: Vec<Value>) -> Vec<Value> {
    if rules.is_empty() {
        return Vec::new();
    }
    let role =
        json!({"apiVersion": format!("{RBAC}/v1"), "kind": "ClusterRole", "metadata": {"name": name}, "rules": rules});
    vec![role, binding(name, None, name, json!({"kind": "Group", "apiGroup": RBAC, "name": "system:nodes"}))]
}

/// `objects`, after the Secrets that they mount. `pki` has the host's PKI files by their path.
pub fn objects_with_secrets(settings: &Settings, pki: &FileSet) -> Result<Vec<Value>> {
    let secret = settings.api_server.aws_iam.is_some().then(|| aws_iam::secret(pki)).transpose()?;
    Ok(secret.into_iter().chain(objects(settings)).collect())
}

const RBAC: &str = "rbac.authorization.k8s.io";

/// Binds a Role of the namespace, or without one a ClusterRole.
fn binding(name: &str, namespace: Option<&str>, role: &str, subject: Value) -> Value {
    let kind = if namespace.is_some() { "Role" } else { "ClusterRole" };
    json!({
        "apiVersion": format!("{RBAC}/v1"),
        "kind": format!("{kind}Binding"),
        "metadata": compact(json!({"name": name, "namespace": namespace})),
        "roleRef": {"apiGroup": RBAC, "kind": kind, "name": role},
        "subjects": [subject],
    })
}

/// A DaemonSet on the hosts' network, so that it runs before any pod network does.
fn daemon_set(name: &str, annotations: Value, mut pod: Value) -> Value {
    let labels = json!({"k8s-app": name});
    pod["hostNetwork"] = true.into();
    pod["priorityClassName"] = "system-node-critical".into();
    pod["tolerations"] = json!([{"operator": "Exists"}]);
    json!({
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": {"name": name, "namespace": NAMESPACE, "labels": labels},
        "spec": {
            "selector": {"matchLabels": labels},
            "template": {"metadata": compact(json!({"labels": labels, "annotations": annotations})), "spec": pod},
        },
    })
}

fn unprivileged(user: u32) -> Value {
    json!({
        "runAsUser": user,
        "allowPrivilegeEscalation": false,
        "readOnlyRootFilesystem": true,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    })
}

fn kubeconfig(name: &str, cluster: Value, user: Value) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": name, "cluster": compact(cluster)}],
        "users": [{"name": name, "user": compact(user)}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
        "current-context": name,
    })
}

/// Private, since flags, patches and URLs may hold secrets.
fn document(objects: &[Value]) -> Result<File> {
    Ok(File::private(objects.iter().map(yaml::to_string).collect::<Result<Vec<_>>>()?.join("---\n")))
}

fn merged(mut base: Value, over: &Object) -> Value {
    json_patch::merge(&mut base, &Value::Object(over.clone()));
    base
}

/// Without the keys whose value is null, at any depth of maps.
fn compact(object: Value) -> Value {
    let mut kept = json!({});
    json_patch::merge(&mut kept, &object);
    kept
}
