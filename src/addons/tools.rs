//! How helm and kubectl are started.

use std::env;

use anyhow::Result;
use tokio::process::Command;

use super::Context;
use crate::host::process;

/// What downloads need.
const INHERITED: [&str; 8] =
    ["HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy", "SSL_CERT_FILE", "SSL_CERT_DIR"];
/// Where `helm registry login` leaves root's credentials.
const REGISTRY_LOGINS: &str = "/root/.config/helm/registry/config.json";

pub fn command(context: &Context, program: &str) -> Result<Command> {
    let mut command = process::command(program)?;
    command.envs(INHERITED.iter().filter_map(|name| Some((name, env::var_os(name)?))));
    // Kustomize looks for helm and git there.
    command.env("PATH", process::search_path());
    // A proxy is for downloads, not for the API server.
    let exempt = env::var("NO_PROXY").or(env::var("no_proxy")).unwrap_or_default();
    let own = format!("{},{}", context.settings.node.address, context.settings.endpoint.host);
    command.env("NO_PROXY", format!("{own},{exempt}"));
    command.env("HOME", context.scratch).env("TMPDIR", context.scratch).env("KUBECONFIG", context.kubeconfig);
    command.env("HELM_REGISTRY_CONFIG", context.host.locate(REGISTRY_LOGINS)?);
    // Helm takes a chart's name for a folder if the working directory has one of that name.
    command.current_dir(context.scratch);
    Ok(command)
}
