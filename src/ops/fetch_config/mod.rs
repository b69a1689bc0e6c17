//! `config fetch`: the config and the files beside it, from a backup. It needs only the repository and its password.

use std::{
    collections::BTreeMap,
    path::{Component, Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

use crate::{
    backup::{Choice, Repository, catalog},
    base::{Usage, clock, refuse_unless},
    config::{Backup, paths},
    driver::Report,
    fleet::Catalog,
    host::{File, FileSet, output},
    node::Agent,
};

const CONFIG: &str = "agent.yaml";
/// Where a host keeps the files that were beside the config.
const BESIDE: &str = "/etc/kubernetes/agent/files";

pub struct Request {
    /// What it leaves out comes from restic's variables.
    pub repository: Backup,
    pub cluster: Option<String>,
    pub timeline: Option<String>,
    pub choice: Choice,
    pub folder: PathBuf,
}

pub async fn run(agent: &Agent, request: Request) -> Result<Report> {
    let repository = Repository::open(&agent.host, Some(&request.repository)).await?;
    let missing = Usage("name the repository with --repository or RESTIC_REPOSITORY".into());
    let mut catalog = catalog_of(repository.ok_or(missing)?, request.cluster.as_deref()).await?;
    if !matches!(request.choice, Choice::Id(_)) {
        catalog.list_streams().await?;
        catalog.follow_one(request.timeline.as_deref())?;
    }
    let entry = catalog.choose(&request.choice)?.into_iter().next().context("the repository has no backup")?;
    let contents = catalog.repository.fetch_files(&entry, agent.host.stage()?.path()).await?;
    let files = of_operator(&contents.files).with_context(|| format!("cannot use backup {}", entry.short_id()))?;
    let new = not_there_yet(&request.folder, &files)?;
    let dry_run = agent.options.dry_run;
    for (path, file) in new.iter().filter(|_| !dry_run) {
        output::write(path, file)?;
    }
    let names = Vec::from_iter(files.keys().map(|path| path.to_string_lossy())).join(", ");
    let (verb, folder) = (if dry_run { "would have" } else { "has" }, request.folder.display());
    let (id, age) = (entry.short_id(), clock::age(entry.time));
    let summary = format!("The folder {folder} {verb} {names}, from backup {id} of {}, {age} old.", entry.cluster);
    let changed = !dry_run && !new.is_empty();
    Ok(Report { dry_run, changed, backup: Some(entry.id.clone()), ..Report::idle("config fetch", summary) })
}

async fn catalog_of(repository: Repository, named: Option<&str>) -> Result<Catalog> {
    let listing = repository.list().await?;
    let clusters = catalog::clusters(&listing.entries);
    let is_clear =
        named.map_or(clusters.len() < 2, |named| clusters.is_empty() || clusters.iter().any(|it| it == named));
    ensure!(is_clear, Usage(format!("the repository has {}; name one with --cluster", clusters.join(" and "))));
    Ok(Catalog::new(repository, &listing, named.or(clusters.first().map(String::as_str)).unwrap_or_default()))
}

/// By their paths relative to the config's folder. They may hold secrets.
fn of_operator(stored: &FileSet) -> Result<BTreeMap<PathBuf, File>> {
    let config = stored.get(Path::new(paths::CONFIG)).context("it has no config of the agent")?;
    let mut files = BTreeMap::new();
    for (path, file) in stored {
        let Ok(relative) = path.strip_prefix(BESIDE) else { continue };
        let is_inside = relative.components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(is_inside, "its file {} would be outside the folder", relative.display());
        files.insert(relative.into(), File::private(file.content.clone()));
    }
    files.insert(CONFIG.into(), File::private(config.content.clone()));
    Ok(files)
}

/// A file of the operator's is never replaced, since it may be newer than the backup.
fn not_there_yet(folder: &Path, files: &BTreeMap<PathBuf, File>) -> Result<Vec<(PathBuf, File)>> {
    let mut new = Vec::new();
    for (path, file) in files.iter().map(|(path, file)| (folder.join(path), file)) {
        if path.symlink_metadata().is_err() {
            new.push((path, file.clone()));
            continue;
        }
        refuse_unless!(
            std::fs::read(&path).is_ok_and(|own| own == file.content),
            "{} exists and differs from the backup's; name an empty folder with --out",
            path.display()
        );
    }
    Ok(new)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stored(paths: &[&str]) -> FileSet {
        paths.iter().map(|path| (path.into(), File::public(*path))).collect()
    }

    #[test]
    fn the_config_and_its_files_come_back_and_no_key_does() {
        let chart = "/etc/kubernetes/agent/files/charts/web/Chart.yaml";
        let files = of_operator(&stored(&[paths::CONFIG, paths::CA_KEY, paths::APPLIED_CONFIG, chart])).unwrap();
        assert_eq!(Vec::from_iter(files.keys()), ["agent.yaml", "charts/web/Chart.yaml"].map(Path::new));
        assert!(of_operator(&stored(&[chart])).is_err());
        assert!(of_operator(&stored(&[paths::CONFIG, "/etc/kubernetes/agent/files/../../x"])).is_err());

        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join(CONFIG), paths::CONFIG).unwrap();
        assert_eq!(not_there_yet(folder.path(), &files).unwrap().len(), 1);
        std::fs::write(folder.path().join(CONFIG), "edited").unwrap();
        assert!(not_there_yet(folder.path(), &files).is_err());
    }
}
