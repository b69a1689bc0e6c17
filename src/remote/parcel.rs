//! What `apply` sends to the agent on a host: a tar stream of a list, and then the content of each item in its order.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::BufWriter,
    path::PathBuf,
    sync::{Arc, LazyLock},
};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Remote, input, ssh::Input};
use crate::{
    base::versioned,
    node::delivered,
    pki,
    supply::{Blob, Package, append},
};

/// Where programs wait while a host is only looked at. The services and the CNI plugins run from /opt too.
pub const SCRATCH: &str = "/opt/controlplane-agent.new";
/// This run's folder in there. Others may be planning at the same time.
pub static OWN_SCRATCH: LazyLock<String> = LazyLock::new(|| format!("{SCRATCH}/{}", pki::random_hex(6)));

/// Also what a run that was killed has left a day ago.
const CLEAR_SCRATCH: &str =
    r#"rm -rf "$1"; find "${1%/*}" -mindepth 1 -maxdepth 1 -mtime +0 -exec rm -rf {} +; rmdir "${1%/*}"; true"#;

/// It needs no agent on the host. Its arguments are the path, the checksum, and a word with which the program only answers.
const PUT_PROGRAM: &str = r#"umask 022; fail() { rm -f "$path.new"; echo "$1" >&2; exit 1; }; path=$1
{ mkdir -p "${1%/*}" && cat >"$1.new" && chmod 755 "$1.new"; } || fail "cannot write $1; that disk must be writable, and have room"
[ "$(sha256sum <"$1.new")" = "$2  -" ] || fail "$1 was damaged on its way"
[ -x "$1.new" ] || fail "the disk of ${1%/*} is mounted with noexec; mount it with the option exec, also in /etc/fstab"
"$1.new" "$3" >/dev/null || fail "this build of ${1##*/} does not run there; install the agent as its README says, which gives a static one"
sync "$1.new" && mv "$1.new" "$1""#;

const INSTALL_AGENT: &str = r#"umask 022; mkdir -p "${2%/*}" && cp "$1/agent" "$2.new" && chmod 755 "$2.new" || exit 1
[ -x "$2.new" ] || { rm "$2.new"; echo "the disk of ${2%/*} is mounted with noexec; mount it with the option exec" >&2; exit 1; }
sync "$2.new" && mv "$2.new" "$2""#;

#[derive(Default, Serialize, Deserialize)]
pub struct Receipts {
    version: u32,
    pub packages: BTreeMap<Package, String>,
}

impl Receipts {
    pub const PATH: &str = "/var/lib/controlplane-agent/packages.json";
    const FORMAT: u32 = 1;

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        Ok(versioned::read(Self::PATH, bytes, Self::FORMAT).map_err(|error| error.with_remedy("delete that file"))?)
    }

    pub fn encode(packages: BTreeMap<Package, String>) -> Result<Vec<u8>> {
        Ok(serde_json::to_vec(&Self { version: Self::FORMAT, packages })?)
    }
}

/// The container runtime, runc and the CNI plugins that are to replace those of a node.
#[derive(Default, Serialize, Deserialize)]
pub struct NewRuntime {
    pub packages: BTreeMap<Package, String>,
    /// Where each program is to be installed, by the path at which it waits.
    pub programs: BTreeMap<PathBuf, PathBuf>,
}

impl NewRuntime {
    pub fn path(name: &str) -> String {
        delivered::path(&format!("{}/{name}", delivered::RUNTIME))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Order {
    Write {
        path: PathBuf,
        mode: u32,
    },
    /// Fetches the images of that entry of the host's config, while the host waits for its turn.
    Pull {
        node: String,
    },
    StartRuntime,
    /// Removes every other file below the folder.
    KeepOnly {
        folder: PathBuf,
        files: BTreeSet<PathBuf>,
    },
    /// So that it reads the repository's new secrets.
    RestartStreamer,
    /// Gives containerd the host's proxy, if there is one, with the hosts and subnets that need none.
    UseProxy {
        direct: Vec<String>,
    },
    /// Makes `sudo agent` work where sudo's PATH lacks the agent's folder.
    LinkForSudo {
        agent: PathBuf,
    },
    Import {
        socket: PathBuf,
    },
    /// Keeps the kubelet from deleting these images, and no longer those of an earlier bundle.
    Pin {
        socket: PathBuf,
        images: Vec<String>,
    },
    /// Gives containerd the mirrors, CAs and logins of the config at that path.
    ConfigureRegistries {
        config: PathBuf,
    },
}

#[derive(Clone)]
enum Content {
    /// It may be a secret, so it stays in memory.
    Small(Vec<u8>),
    Large(Blob),
}

#[derive(Clone, Default)]
pub struct Parcel(Vec<(Order, Content)>);

impl Parcel {
    pub fn text(&mut self, path: impl Into<PathBuf>, mode: u32, content: impl Into<Vec<u8>>) {
        self.0.push((Order::Write { path: path.into(), mode }, Content::Small(content.into())));
    }

    pub fn add(&mut self, order: Order, blob: Option<Blob>) {
        self.0.push((order, blob.map_or(Content::Small(Vec::new()), Content::Large)));
    }

    fn stream(self: Arc<Self>) -> Input {
        Box::new(move |to| {
            let list = serde_json::to_vec(&Vec::from_iter(self.0.iter().map(|(order, _)| order)))?;
            let mut archive = tar::Builder::new(BufWriter::with_capacity(256 << 10, to));
            for content in [&Content::Small(list)].into_iter().chain(self.0.iter().map(|(_, content)| content)) {
                match content {
                    Content::Small(bytes) => append(&mut archive, "item", bytes.len() as u64, &bytes[..])?,
                    Content::Large(blob) => blob.append_to(&mut archive, "item")?,
                }
            }
            std::io::Write::flush(&mut archive.into_inner()?)
        })
    }
}

impl Remote {
    async fn put_program(&self, path: &str, program: &Blob, harmless_word: &str) -> Result<()> {
        let content = || -> Input {
            let mut reader = std::io::BufReader::with_capacity(256 << 10, program.reader());
            Box::new(move |to| std::io::copy(&mut reader, to).map(drop))
        };
        self.run(PUT_PROGRAM, &[path, &program.sha256, harmless_word], content).await.map(drop)
    }

    pub async fn put_agent(&self, path: &str, agent: &Blob) -> Result<()> {
        self.put_program(path, agent, "--version").await
    }

    /// For restic and kubeadm.
    pub async fn put_in_scratch(&self, name: &str, program: &Blob) -> Result<()> {
        self.put_program(&format!("{}/{name}", *OWN_SCRATCH), program, "version").await
    }

    pub async fn install_agent_from_scratch(&self, path: &str) -> Result<()> {
        self.run(INSTALL_AGENT, &[&OWN_SCRATCH, path], || input("")).await.map(drop)
    }

    pub async fn clear_scratch(&self) -> Result<()> {
        self.run(CLEAR_SCRATCH, &[&OWN_SCRATCH], || input("")).await.map(drop)
    }

    pub async fn send(&self, agent: &str, parcel: Parcel) -> Result<()> {
        let parcel = Arc::new(parcel);
        self.run(r#"umask 022; exec "$1" remote receive"#, &[agent], || parcel.clone().stream()).await.map(drop)
    }
}
