//! `render`: what this host would get, written into a folder. Needs neither root nor a cluster.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::{
    base::events,
    config::{paths, yaml},
    host::{File, Host},
    kubeadm::{minor, render},
    node::{Agent, Wanted},
};

/// kubeadm's input goes at the top, and every other file under `files` at its path on the host.
pub async fn run(agent: &Agent, out: &Path) -> Result<Vec<PathBuf>> {
    let config = Wanted::to_inspect(agent)?;
    let version = agent.founding_version(&config).await.unwrap_or_else(|_| {
        events::warn(format!(
            "the config has no kubernetesVersion and there is no kubeadm; rendering for {}",
            minor::NEWEST_TESTED
        ));
        minor::NEWEST_TESTED
    });
    minor::warning(version).into_iter().for_each(events::warn);
    let settings = agent.settings(&config, version)?;
    if !settings.node.listed && !config.nodes().is_empty() {
        events::warn(format!("{} is not under `nodes`; name one that is with --node", settings.node.name));
    }
    let place = |path: &Path| match path.strip_prefix(paths::KUBEADM_INPUT) {
        Ok(name) => name.to_owned(),
        Err(_) => Path::new("files").join(path.strip_prefix("/").unwrap_or(path)),
    };
    let mut files: Vec<_> = render::files(&settings)?.into_iter().map(|(path, file)| (place(&path), file)).collect();
    let objects = render::objects(&settings).iter().map(yaml::to_string).collect::<Result<Vec<_>>>()?;
    files.extend((!objects.is_empty()).then(|| ("objects.yaml".into(), File::public(objects.join("---\n")))));
    if !agent.options.dry_run {
        std::fs::create_dir_all(out).with_context(|| format!("cannot create {}", out.display()))?;
        let folder = Host::open(out)?;
        files.iter().try_for_each(|(path, file)| folder.write(path, file).map(drop))?;
    }
    Ok(files.into_iter().map(|(path, _)| out.join(path)).collect())
}
