//! `debug-shell`: kubectl, etcdctl and restic with no flags. Whatever cannot be set up is a warning.

mod rehearsal;

use std::{
    collections::BTreeMap,
    env,
    ffi::OsString,
    fs,
    os::unix::{fs::OpenOptionsExt, process::ExitStatusExt},
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use tokio::{
    process::Command,
    signal::unix::{SignalKind, signal},
};

use crate::{
    backup::Repository,
    base::{Usage, events, signals, within},
    cluster::Credentials,
    config::{Role, paths},
    fleet::{Diagnosis, Session},
    host::{Host, Staging, process},
    node::{Agent, Lifecycle, Wanted},
    rehearsal::{Access, with_access},
};

const SHELL: &str = "command -v bash >/dev/null && exec bash; exec sh";
/// The shell finds the program, since with `--host` it is not this process's file system that has it.
const COMMAND: &str = r#"exec "$@""#;

/// Paths are as this process sees them.
type Variables = BTreeMap<OsString, OsString>;

/// Returns the exit code of the shell or the command. It minds signals itself.
pub async fn run(agent: &Agent, on_host: bool, words: &[OsString]) -> Result<u8> {
    ensure!(!agent.options.dry_run, Usage("a shell can change anything; drop --dry-run".into()));
    if Lifecycle::read(&agent.host).is_ok_and(|lifecycle| lifecycle == Lifecycle::Rehearsal) {
        let open = async |access| open(agent, on_host, words, Cluster::Rehearsal(access)).await;
        return Box::pin(with_access(&agent.host, open)).await;
    }
    open(agent, on_host, words, Cluster::Own).await
}

/// What kubectl and etcdctl talk to.
enum Cluster {
    Own,
    Rehearsal(Result<Access>),
}

async fn open(agent: &Agent, on_host: bool, words: &[OsString], cluster: Cluster) -> Result<u8> {
    let (host, is_rehearsal) = (&agent.host, matches!(cluster, Cluster::Rehearsal(_)));
    let (staging, enters_host) = (host.stage(), on_host && !host.is_own_root());
    let mut variables = tokio::select! {
        variables = Box::pin(variables(agent, &staging, cluster)) => variables,
        stopped = signals::termination() => return Err(stopped),
    };
    let mut command = process::command("/bin/sh")?;
    command.args(["-c", if words.is_empty() { SHELL } else { COMMAND }, "debug-shell"]).args(words);
    if enters_host {
        host.enter(&mut command)?;
        variables = as_seen_from(host, &host.way_back()?, variables)?;
    } else if words.is_empty() {
        for tool in ["kubectl", "etcdctl", "restic"].into_iter().filter(|tool| which::which(tool).is_err()) {
            events::warn(format!("{tool} is not on PATH"));
        }
    }
    if is_rehearsal {
        let staging = staging.as_ref().map_err(|error| anyhow::anyhow!("{error:#}"))?;
        let folder = if enters_host { staging.host_path()? } else { staging.path() };
        rehearsal::guard_restic(&mut variables, staging, folder)?;
    }
    attend(command.envs(variables).stdin(Stdio::inherit())).await
}

async fn attend(command: &mut Command) -> Result<u8> {
    // The terminal sends Ctrl-C and Ctrl-\ to the child too, and they are meant for it alone.
    let _caught = (signal(SignalKind::interrupt())?, signal(SignalKind::quit())?);
    let (mut terminate, mut hangup) = (signal(SignalKind::terminate())?, signal(SignalKind::hangup())?);
    let mut child = command.spawn().context("cannot start the shell")?;
    let status = tokio::select! {
        status = child.wait() => status?,
        _ = terminate.recv() => bail!("the shell was ended by SIGTERM"),
        _ = hangup.recv() => bail!("the shell was ended by SIGHUP"),
    };
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    Ok(code.and_then(|code| code.try_into().ok()).unwrap_or(1))
}

fn or_warn<T>(what: &str, result: Result<T>) -> Option<T> {
    result.map_err(|error| events::warn(format!("{what}: {error:#}"))).ok()
}

async fn variables(agent: &Agent, staging: &Result<Staging>, cluster: Cluster) -> Variables {
    let mut variables: Variables = env::vars_os().collect();
    variables.entry("PATH".into()).or_insert(process::HOST_PATH.into());
    match cluster {
        Cluster::Own => point_at_own_cluster(&mut variables, agent, staging).await,
        Cluster::Rehearsal(access) => rehearsal::point_at(&mut variables, access),
    }
    if let Some(restic) = or_warn("restic is not set up", restic(agent).await) {
        // An inherited password of another form would win over the config's.
        variables.retain(|name, _| !name.as_encoded_bytes().starts_with(b"RESTIC_"));
        variables.extend(restic);
    }
    variables
}

async fn point_at_own_cluster(variables: &mut Variables, agent: &Agent, staging: &Result<Staging>) {
    let host = &agent.host;
    let diagnosis = or_warn("cannot read the host's cluster settings", Diagnosis::find(agent));
    if let Some(error) = diagnosis.as_ref().and_then(|diagnosis| diagnosis.config_error.as_ref()) {
        events::warn(format!("using the host's manifests, because the config cannot be used: {error}"));
    }
    let session = diagnosis.as_ref().map(|diagnosis| &diagnosis.session);
    let own = match session {
        Some(session) => kubeconfig(session, staging).await,
        None => Err(anyhow::anyhow!("its API server is not known")),
    };
    let kubeconfig = own.or_else(|error| existing(host, paths::ADMIN_CONF).map_err(|_| error));
    variables.extend(or_warn("kubectl is not set up", kubeconfig).map(|path| ("KUBECONFIG".into(), path.into())));
    variables.extend(or_warn("etcdctl is not set up", etcdctl(host, session)).unwrap_or_default());
}

fn existing(host: &Host, path: &str) -> Result<PathBuf> {
    ensure!(host.exists(path)?, "the host has no {path}");
    host.locate(path)
}

/// For this host's API server, which needs no load balancer, unless only the endpoint is ready.
async fn kubeconfig(session: &Session, staging: &Result<Staging>) -> Result<PathBuf> {
    let (settings, identity) = (&session.settings, session.api_identity()?);
    let endpoint_ready = async { session.api_at(&settings.endpoint).await?.ready().await };
    let by_endpoint = settings.node.role == Role::Worker
        || (!session.is_api_ready().await && within(Duration::from_secs(1), endpoint_ready).await.is_ok());
    let server = if by_endpoint { settings.endpoint.clone() } else { settings.local_api() };
    let path = staging.as_ref().map_err(|error| anyhow::anyhow!("{error:#}"))?.path().join("kubeconfig");
    let mut file = fs::OpenOptions::new().write(true).create_new(true).mode(0o600).open(&path)?;
    std::io::Write::write_all(&mut file, Credentials::Certificate(identity).kubeconfig(&server)?.as_bytes())?;
    Ok(path)
}

fn etcdctl(host: &Host, session: Option<&Session>) -> Result<Variables> {
    let client = |extension| existing(host, &format!("{}/etcd/healthcheck-client.{extension}", paths::PKI));
    let url = session.map_or("https://127.0.0.1:2379".into(), |session| session.settings.etcd_client_url());
    Ok(Variables::from([
        ("ETCDCTL_CACERT".into(), existing(host, paths::ETCD_CA_CERT)?.into()),
        ("ETCDCTL_CERT".into(), client("crt")?.into()),
        ("ETCDCTL_KEY".into(), client("key")?.into()),
        ("ETCDCTL_ENDPOINTS".into(), url.into()),
    ]))
}

async fn restic(agent: &Agent) -> Result<Vec<(OsString, OsString)>> {
    let backup = Wanted::if_any(agent).ok().flatten().and_then(|config| config.backup());
    let repository = within(Duration::from_secs(15), Repository::open(&agent.host, backup.as_ref())).await?;
    Ok(repository.context("neither a valid config nor RESTIC_REPOSITORY names a repository")?.environment())
}

/// The host's files lose the host root's prefix. The container's own, tools included, are reached by `way_back`.
fn as_seen_from(host: &Host, way_back: &Path, mut variables: Variables) -> Result<Variables> {
    let back = |path: &Path| Some(way_back.join(path.strip_prefix("/").ok()?));
    variables.remove(&OsString::from("HOSTFS"));
    for (name, value) in &mut variables {
        let path = Path::new(value);
        let is_ours = name == "KUBECONFIG" || (name.as_encoded_bytes().ends_with(b"_FILE") && path.is_file());
        if name == "PATH" {
            let tools = env::split_paths(path).filter_map(|dir| back(&dir));
            *value = env::join_paths(env::split_paths(process::HOST_PATH).chain(tools))?;
        } else if name != "RESTIC_PASSWORD"
            && let Ok(inside) = path.strip_prefix(host.root())
        {
            *value = Path::new("/").join(inside).into();
        } else if is_ours && let Some(reachable) = back(path) {
            *value = reachable.into();
        }
    }
    Ok(variables)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::File;

    #[test]
    fn on_the_host_paths_are_the_hosts_and_the_containers_tools_come_last() {
        let root = tempfile::tempdir().unwrap();
        let host = Host::open(root.path()).unwrap();
        let inside = host.root().join("repo").display().to_string();
        let tools = format!("{}:/proc/7/root/tools", process::HOST_PATH);
        for (name, value, seen) in [
            ("RESTIC_REPOSITORY", &*inside, "/repo"),
            ("RESTIC_REPOSITORY", "s3:https://backup.test/lab", "s3:https://backup.test/lab"),
            ("RESTIC_PASSWORD", &inside, &inside),
            ("KUBECONFIG", "/own/kubeconfig", "/proc/7/root/own/kubeconfig"),
            ("PATH", "/tools:relative", &tools),
        ] {
            let variables = as_seen_from(&host, Path::new("/proc/7/root"), [(name.into(), value.into())].into());
            assert_eq!(variables.unwrap(), [(name.into(), seen.into())].into());
        }
    }

    #[tokio::test]
    async fn a_command_runs_on_a_blank_host_with_a_broken_config_and_gives_its_exit_code() {
        let root = tempfile::tempdir().unwrap();
        let host = Host::open(root.path()).unwrap();
        host.write(paths::CONFIG, &File::private("[:")).unwrap();
        let agent = Agent::unattended(host);
        for (words, code) in [
            (&["test", "a $b", "=", "a $b"][..], 0),
            (&["sh", "-c", "exit 7"], 7),
            (&["sh", "-c", "kill -TERM $$"], 143),
            (&["/no/such/program"], 127),
        ] {
            let words: Vec<_> = words.iter().map(OsString::from).collect();
            assert_eq!(run(&agent, false, &words).await.unwrap(), code, "{words:?}");
        }
    }
}
