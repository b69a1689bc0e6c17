//! What `apply` sends to the agent on a host: a tar stream of a list, and then the content of each item in its order.

use std::{collections::BTreeMap, io::BufWriter, path::PathBuf, sync::Arc};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Remote, ssh::Input};
use crate::{
    base::versioned,
    supply::{Blob, Package, append},
};

/// The agent goes first and by itself, since the host has nothing yet that could read a parcel.
const PUT_AGENT: &str = r#"umask 022; mkdir -p "${1%/*}" && cat >"$1.new" && chmod 755 "$1.new" || exit 1
[ "$(sha256sum <"$1.new")" = "$2  -" ] || { echo "the agent was damaged on its way" >&2; exit 1; }
"$1.new" --version >/dev/null || { rm "$1.new"; echo "this build of the agent does not run there; use a static one, as the README builds it" >&2; exit 1; }
sync "$1.new" && mv "$1.new" "$1""#;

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
    /// Starts containerd and loads the kernel's modules.
    StartRuntime,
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
    pub async fn put_agent(&self, path: &str, agent: &Blob) -> Result<()> {
        let content = || -> Input {
            let mut reader = std::io::BufReader::with_capacity(256 << 10, agent.reader());
            Box::new(move |to| std::io::copy(&mut reader, to).map(drop))
        };
        self.run(PUT_AGENT, &[path, &agent.sha256], content).await.map(drop)
    }

    pub async fn send(&self, agent: &str, parcel: Parcel) -> Result<()> {
        let parcel = Arc::new(parcel);
        self.run(r#"umask 022; exec "$1" remote receive"#, &[agent], || parcel.clone().stream()).await.map(drop)
    }
}
