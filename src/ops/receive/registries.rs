//! The mirrors, CAs and logins of `downloads`, as containerd's `hosts.toml` files.
//!
//! containerd reads them at each pull, so a change restarts nothing.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde_json::json;

use crate::{
    config::remote::Downloads,
    host::{File, FileSet, Host},
    supply::registry::{Server, Servers},
};

const FOLDER: &str = "/etc/containerd/certs.d";
/// Stands for every registry that has no folder.
const DEFAULT: &str = "_default";
const HOSTS: &str = "hosts.toml";
const MARK: &str = "# Written by `agent apply` from `downloads` in the config. It replaces any edit.\n";
const CAPABILITIES: &str = "capabilities = [\"pull\", \"resolve\"]\n";
const ORIGIN_CA: &str = "agent-origin-ca.pem";
const MIRROR_CA: &str = "agent-mirror-ca.pem";

/// Writes the files of the config's registries, and removes those of the registries that it no longer has.
pub fn configure(host: &Host, downloads: &Downloads) -> Result<()> {
    let mut files = render(&Servers::new(downloads, |path| host.require(path))?)?;
    let mut stale = Vec::new();
    for folder in host.list(FOLDER)? {
        let hosts = folder.join(HOSTS);
        let Ok(Some(found)) = host.read(&hosts) else { continue };
        if is_ours(&found.content) {
            stale.extend([HOSTS, ORIGIN_CA, MIRROR_CA].map(|name| folder.join(name)));
            continue;
        }
        ensure!(
            folder.ends_with(DEFAULT) || !files.contains_key(&hosts),
            "{} was not written by the agent; remove it, or take that registry out of downloads.registries",
            hosts.display()
        );
        files.retain(|path, _| !path.starts_with(&folder));
    }
    // A CA comes before the file that names it.
    files.iter().try_for_each(|(path, file)| host.write(path, file).map(drop))?;
    for path in stale.iter().filter(|path| !files.contains_key(*path)) {
        host.remove(path)?;
    }
    // An empty folder would hide the default one.
    for folder in stale.iter().filter_map(|path| path.parent()) {
        if host.list(folder)?.is_empty() {
            host.remove(folder)?;
        }
    }
    Ok(())
}

/// Release 0.1.0 wrote one mirror, without the mark.
fn is_ours(content: &[u8]) -> bool {
    let text = String::from_utf8_lossy(content);
    let is_unmarked =
        text.split_once('\n').is_some_and(|(first, rest)| first.starts_with("[host.") && rest == CAPABILITIES);
    text.starts_with(MARK) || is_unmarked
}

fn render(servers: &Servers) -> Result<FileSet> {
    let mut files = FileSet::new();
    if let Some(mirror) = servers.default_mirror()? {
        add_registry(&mut files, DEFAULT, None, Some(mirror));
    }
    for name in servers.listed() {
        add_registry(&mut files, name, Some(servers.origin_of(name)?), servers.mirror_of(name)?);
    }
    Ok(files)
}

/// containerd tries the mirror, and then the origin.
fn add_registry(files: &mut FileSet, name: &str, origin: Option<Server>, mirror: Option<Server>) {
    let (folder, mut text) = (Path::new(FOLDER).join(name), MARK.to_owned());
    // A JSON string is a TOML string too.
    if let Some(origin) = origin {
        text += &format!("server = {}\n{}", json!(origin.url()), settings(files, &origin, folder.join(ORIGIN_CA)));
    }
    if let Some(mirror) = mirror {
        text += &format!("\n[host.{}]\n{}", json!(mirror.url()), settings(files, &mirror, folder.join(MIRROR_CA)));
    }
    files.insert(folder.join(HOSTS), File::private(text));
}

/// The keys of one server. Its CA becomes a file at `ca_path`.
fn settings(files: &mut FileSet, server: &Server, ca_path: PathBuf) -> String {
    let mut text = CAPABILITIES.to_owned();
    if !server.prefix.is_empty() {
        text += "override_path = true\n";
    }
    if let Some(ca) = &server.ca {
        text += &format!("ca = {}\n", json!(ca_path));
        files.insert(ca_path, File::public(ca.as_str()));
    }
    // From 2.1, containerd also sends this header when it asks for a token.
    if let Some(login) = &server.login {
        text += &format!("header = {{ Authorization = {} }}\n", json!(login.basic()));
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;

    fn apply(host: &Host, downloads: &str) -> Result<Vec<String>> {
        let config =
            Config::parse("agent.yaml", format!("clusterName: a\nendpoint: a\ndownloads: {downloads}").as_bytes())?;
        configure(host, config.downloads())?;
        Ok(host.list(FOLDER)?.iter().map(|folder| folder.file_name().unwrap().display().to_string()).collect())
    }

    #[test]
    fn the_files_follow_the_config_and_the_owners_are_kept() {
        let root = tempfile::tempdir().unwrap();
        let host = Host::open(root.path()).unwrap();
        let path = |name: &str| format!("{FOLDER}/{name}/{HOSTS}");
        let text = |name: &str| String::from_utf8(host.require(path(name)).unwrap()).unwrap();
        host.write("/login", &File::private("me:password\n")).unwrap();
        host.write(path("own.test"), &File::public("server = \"https://own.test\"\n")).unwrap();
        host.write(path(DEFAULT), &File::private(format!("[host.\"http://old.test\"]\n{CAPABILITIES}"))).unwrap();

        let both = "{registryMirror: 'http://new.test', registries: \
            {docker.io: {mirror: 'https://cache.test/v2/hub'}, cache.test: {loginFile: /login}}}";
        assert_eq!(apply(&host, both).unwrap(), [DEFAULT, "cache.test", "docker.io", "own.test"]);
        assert!(text(DEFAULT).contains("new.test"));
        let hub = text("docker.io");
        let (origin, mirror) = hub.split_once("[host.\"https://cache.test/v2/hub\"]").unwrap();
        assert!(origin.contains("registry-1.docker.io") && !origin.contains("Authorization"));
        assert!(mirror.contains("override_path = true") && mirror.contains("\"Basic bWU6cGFzc3dvcmQ=\""));
        assert_eq!(host.read(path("docker.io")).unwrap().unwrap().mode, 0o600);

        let error = apply(&host, "{registries: {own.test: {loginFile: /login}}}").unwrap_err();
        assert!(error.to_string().contains("own.test/hosts.toml was not written by the agent"));
        assert_eq!(apply(&host, "{}").unwrap(), ["own.test"]);

        host.write(path(DEFAULT), &File::public("server = \"https://own.test\"\n")).unwrap();
        apply(&host, both).unwrap();
        assert_eq!(text(DEFAULT), text("own.test"));
    }
}
