//! aws-iam-authenticator, as the token webhook on each control-plane host's loopback.

use std::path::Path;

use anyhow::{Context, Result};
use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};

use super::{NAMESPACE, daemon_set, kubeconfig, unprivileged};
use crate::{
    config::{
        AwsIam, Settings, Webhook, paths, sha256,
        values::{HostPath, Url},
    },
    host::FileSet,
};

const NAME: &str = "aws-iam-authenticator";
const SECRET: &str = "aws-iam-certs";

fn cluster_id<'a>(settings: &'a Settings, iam: &'a AwsIam) -> &'a str {
    iam.cluster_id.as_ref().map_or(&settings.cluster_name, |id| &id.0)
}

pub fn webhook() -> Webhook {
    Webhook {
        url: Url("https://localhost:21362/authenticate".into()),
        ca_file: Some(HostPath(paths::AWS_IAM_CERT.into())),
        cert_file: None,
        key_file: None,
    }
}

pub fn admin_kubeconfig(settings: &Settings) -> Option<Value> {
    let iam = settings.api_server.aws_iam.as_ref()?;
    let mut args = vec!["token", "--cluster-id", cluster_id(settings, iam)];
    args.extend(iam.admin_role.iter().flat_map(|role| ["--role", &role.0]));
    let exec = json!({"apiVersion": "client.authentication.k8s.io/v1beta1", "command": NAME, "args": args});
    let cluster = json!({"server": settings.endpoint.url(), "certificate-authority": paths::CA_CERT});
    Some(kubeconfig(&settings.cluster_name, cluster, json!({"exec": exec})))
}

pub fn secret(pki: &FileSet) -> Result<Value> {
    let encoded = |path: &str| {
        let file =
            pki.get(Path::new(path)).with_context(|| format!("apiServer.awsIam needs {path}, which is missing"))?;
        anyhow::Ok(STANDARD.encode(&file.content))
    };
    Ok(json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": SECRET, "namespace": NAMESPACE},
        "data": {"cert.pem": encoded(paths::AWS_IAM_CERT)?, "key.pem": encoded(paths::AWS_IAM_KEY)?},
    }))
}

pub fn objects(settings: &Settings) -> Vec<Value> {
    let Some(iam) = &settings.api_server.aws_iam else { return vec![] };
    let admin = iam.admin_role.iter().map(
        |arn| json!({"roleARN": arn, "username": "aws-admin:{{SessionName}}", "groups": ["kubeadm:cluster-admins"]}),
    );
    let others = iam.roles.iter().map(|it| json!({"roleARN": it.arn, "username": it.username, "groups": it.groups}));
    let roles: Value = admin.chain(others).collect();
    // JSON is YAML too.
    let config = format!("{:#}\n", json!({"clusterID": cluster_id(settings, iam), "server": {"mapRoles": roles}}));
    let pod = json!({
        "nodeSelector": {"node-role.kubernetes.io/control-plane": ""},
        "automountServiceAccountToken": false,
        "containers": [{
            "name": NAME,
            "image": iam.image,
            "imagePullPolicy": settings.tuning.pull_policy,
            "args": [
                "server",
                "--backend-mode=MountedFile",
                "--config=/etc/aws-iam-authenticator/config.yaml",
                "--state-dir=/var/aws-iam-authenticator",
                "--kubeconfig-pregenerated=true",
            ],
            "resources": {"requests": {"cpu": "10m", "memory": "32Mi"}},
            "securityContext": unprivileged(65532),
            "volumeMounts": [
                {"name": "config", "mountPath": "/etc/aws-iam-authenticator", "readOnly": true},
                {"name": "state", "mountPath": "/var/aws-iam-authenticator", "readOnly": true},
            ],
        }],
        "volumes": [{"name": "config", "configMap": {"name": NAME}}, {"name": "state", "secret": {"secretName": SECRET}}],
    });
    vec![
        json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": NAME, "namespace": NAMESPACE},
            "data": {"config.yaml": config},
        }),
        // It reads the mappings only as it starts, so new ones have to roll its pods.
        daemon_set(NAME, json!({"controlplane-agent/config": sha256(config.as_bytes())}), pod),
    ]
}
