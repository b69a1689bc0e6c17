//! `support-bundle`: what somebody else needs to see of a host, in one archive, without its secrets.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use flate2::{Compression, write::GzEncoder};
use futures::future::join_all;
use serde_json::{Value, json};

use crate::{
    backup::Repository,
    base::{clock, secrets::Secrets, within},
    config::{Config, paths, yaml},
    driver::Report,
    fleet::Diagnosis,
    health::Status,
    host::{File, Host, output, services::KUBELET},
    kubeadm::static_pod::StaticPod,
    node::{Agent, Wanted, journal, running::is_core},
    pki,
};

const LOG_LINES: usize = 2000;
const LIMIT: Duration = Duration::from_secs(15);
const DEFAULT_CRI_SOCKET: &str = "/run/containerd/containerd.sock";

/// Nothing is scrubbed until all has been read, as any part may teach a secret that another repeats.
#[derive(Default)]
struct Bundle {
    documents: BTreeMap<String, Value>,
    texts: BTreeMap<String, String>,
    secrets: Secrets,
}

pub async fn run(agent: &Agent, out: Option<PathBuf>) -> Result<Report> {
    let now = clock::now();
    let name = format!("support-{}-{}", agent.host.hostname()?.replace('/', "_"), now.strftime("%Y%m%dT%H%M%SZ"));
    let out = out.unwrap_or_else(|| format!("{name}.tar.gz").into());
    let files = Box::pin(gather(agent)).await.into_files()?;
    if agent.options.dry_run {
        let summary =
            format!("Dry run: {} would hold {}.", out.display(), Vec::from_iter(files.into_keys()).join(", "));
        return Ok(Report { dry_run: true, ..Report::idle("support-bundle", summary) });
    }
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
    for (path, text) in &files {
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o600);
        header.set_mtime(now.as_second().unsigned_abs());
        archive.append_data(&mut header, Path::new(&name).join(path), text.as_bytes())?;
    }
    output::write(&out, &File::private(archive.into_inner()?.finish()?))?;
    let summary = format!("The bundle is in {}. Read its logs before you pass it on.", out.display());
    Ok(Report { changed: true, ..Report::idle("support-bundle", summary) })
}

async fn gather(agent: &Agent) -> Bundle {
    let (host, mut bundle) = (&agent.host, Bundle::default());
    bundle.texts.insert("version.txt".into(), format!("agent {}", crate::base::VERSION));
    let pods = bundle.add_manifests(host);
    let config = bundle.add_config(agent);
    let stored = host.require(journal::PATH).and_then(|text| Ok(serde_json::from_slice(&text)?));
    bundle.add_document("journal.json", stored);
    let learned = bundle.learn_credentials(host, config.as_ref()).await;
    bundle.noting("the secrets to look for in the logs", learned);

    let (status, logs) =
        tokio::join!(async { anyhow::Ok(Status::look(&Diagnosis::find(agent)?).await) }, Box::pin(logs(agent, &pods)));
    if let Some(status) = bundle.noting("status.json", status) {
        bundle.add_document("status.json", Ok(status.json()));
        bundle.add_document("certificates.json", Ok(json!(status.facts.certificates)));
    }
    for (name, log) in logs {
        let path = format!("logs/{name}.log");
        let log = bundle.noting(&path, log);
        bundle.texts.extend(log.map(|log| (path, log)));
    }
    bundle
}

/// Of the host's services, and of these static pods, which are given by their file's name and their own.
async fn logs(agent: &Agent, pods: &BTreeMap<String, String>) -> Vec<(String, Result<String>)> {
    let host = &agent.host;
    let runtime = within(LIMIT, async {
        match Diagnosis::find(agent) {
            Ok(diagnosis) => diagnosis.session.runtime().await,
            Err(_) => host.runtime(Path::new(DEFAULT_CRI_SOCKET), &host.hostname()?).await,
        }
    })
    .await;
    let service = async |name: &str| (name.to_owned(), async { host.services()?.log(name, LOG_LINES).await }.await);
    let pod = async |(file, name): (&String, &String)| {
        let log = match &runtime {
            Ok(runtime) => within(LIMIT, runtime.log(name, LOG_LINES)).await,
            Err(error) => Err(anyhow::anyhow!("{error:#}")),
        };
        (format!("pods/{file}"), log)
    };
    let (services, pods) = tokio::join!(join_all([KUBELET, "containerd"].map(service)), join_all(pods.iter().map(pod)));
    services.into_iter().chain(pods).collect()
}

impl Bundle {
    /// A bundle is for broken hosts, so what cannot be had is listed and the rest goes on.
    fn noting<T>(&mut self, what: &str, result: Result<T>) -> Option<T> {
        let note = |error| *self.texts.entry("missing.txt".into()).or_default() += &format!("{what}: {error:#}\n");
        result.map_err(note).ok()
    }

    fn add_document(&mut self, name: &str, document: Result<Value>) {
        let document = self.noting(name, document);
        self.documents.extend(document.map(|document| (name.into(), document)));
    }

    /// Returns the pods' names by their files'.
    fn add_manifests(&mut self, host: &Host) -> BTreeMap<String, String> {
        let mut pods = BTreeMap::new();
        for (dir, folder) in [(paths::MANIFESTS, "manifests"), (paths::PARKED, "manifests.stopped")] {
            for (path, file) in self.noting(folder, host.read_tree(dir)).unwrap_or_default() {
                let stem = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
                let name = format!("{folder}/{}", path.file_name().unwrap_or_default().display());
                // The parser's error could quote the file, and in what is no pod nothing says where a secret is.
                let pod = StaticPod::parse(&file).ok().filter(|pod| pod.0["kind"] == "Pod");
                let Some(mut pod) = self.noting(&name, pod.context("it is not a valid Pod")) else { continue };
                pods.insert(stem.clone(), pod.name().to_owned());
                self.secrets.take_from(&mut pod.0, is_core(&stem));
                self.documents.insert(name, pod.0);
            }
        }
        pods
    }

    fn add_config(&mut self, agent: &Agent) -> Option<Config> {
        let text = match &agent.options.config {
            Some(path) => std::fs::read(path).ok(),
            None => agent.host.require(paths::CONFIG).ok(),
        };
        let mut document = text.and_then(|text| yaml::parse::<Value>(&text).ok());
        document.iter_mut().for_each(|document| self.secrets.take_from(document, false));
        // Under a misspelt key a secret would go unnoticed, so a broken config stays out.
        let config = self.noting("agent.yaml", Wanted::read(agent))?;
        self.add_document("agent.yaml", document.context("it cannot be read as plain YAML"));
        Some(Config::clone(&config))
    }

    /// Neither keys nor restic's credentials go into a bundle, but a log might repeat them.
    async fn learn_credentials(&mut self, host: &Host, config: Option<&Config>) -> Result<()> {
        for (path, file) in pki::read(host)? {
            if path.extension().is_some_and(|extension| extension == "key") {
                self.secrets.learn(&String::from_utf8_lossy(&file.content));
            } else if path == Path::new(paths::ENCRYPTION_CONFIG) {
                self.secrets.take_from(&mut yaml::parse(&file.content).unwrap_or_default(), false);
            }
        }
        let repository = within(LIMIT, Repository::open(host, config.and_then(Config::backup).as_ref())).await?;
        for (name, value) in repository.iter().flat_map(Repository::environment) {
            match name == "RESTIC_PASSWORD_FILE" {
                true => self.secrets.learn(&String::from_utf8_lossy(&std::fs::read(value)?)),
                false => self.secrets.learn_variable(&name.to_string_lossy(), &value.to_string_lossy()),
            }
        }
        Ok(())
    }

    fn into_files(self) -> Result<BTreeMap<String, String>> {
        let Self { documents, texts, secrets } = self;
        let mut files: BTreeMap<_, _> =
            texts.into_iter().map(|(name, text)| (name, secrets.scrub(text.trim_end()) + "\n")).collect();
        for (name, mut document) in documents {
            secrets.scrub_document(&mut document);
            let text = if name.ends_with(".json") { format!("{document:#}\n") } else { yaml::to_string(&document)? };
            files.insert(name, text);
        }
        Ok(files)
    }
}

#[cfg(test)]
mod tests {
    use std::{io::Read, os::unix::fs::PermissionsExt};

    use super::*;

    #[tokio::test]
    async fn a_broken_host_gives_a_private_archive_that_lists_what_it_lacks_and_holds_no_secret() {
        let root = tempfile::tempdir().unwrap();
        let host = Host::open(root.path()).unwrap();
        let pod = "{kind: Pod, metadata: {name: own}, spec: {containers: [{env: [{name: A, value: hunter2}]}]}}";
        for (path, text) in [
            (paths::CONFIG, "clusterName: lab\nendpoint: localhost:1\nfiles: {/a: {contents: hunter3}}"),
            (&paths::manifest("own"), pod),
            (&paths::manifest("torn"), "{hunter4: ["),
        ] {
            host.write(path, &File::private(text)).unwrap();
        }
        let out = root.path().join("bundle.tar.gz");
        let agent = Agent::unattended(host);
        run(&agent, Some(out.clone())).await.unwrap();
        assert_eq!(out.metadata().unwrap().permissions().mode() & 0o777, 0o600);

        let mut files = BTreeMap::<_, String>::new();
        let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(std::fs::File::open(out).unwrap()));
        for mut entry in archive.entries().unwrap().map(Result::unwrap) {
            let name = entry.path().unwrap().to_str().unwrap().split_once('/').unwrap().1.to_owned();
            entry.read_to_string(files.entry(name).or_default()).unwrap();
        }
        assert!(files["manifests/own.yaml"].contains("(hidden)") && files["status.json"].contains("unknown key"));
        assert!(["agent.yaml", "torn.yaml", "kubelet.log"].iter().all(|name| files["missing.txt"].contains(name)));
        assert!(files.values().all(|text| !text.contains("hunter")), "{files:#?}");
        assert!(run(&agent, Some(root.path().into())).await.err().unwrap().is::<crate::base::Usage>());
    }
}
