//! The arguments of `rotate`.

use std::{collections::BTreeSet, path::PathBuf};

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};

use super::show::{self, Shown};
use crate::{
    base::Usage,
    node::Agent,
    ops::{self, rotate::Request},
    pki::Key,
};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Word {
    /// The five below
    All,
    /// The cluster's CA, with every certificate and kubeconfig under it
    Ca,
    EtcdCa,
    FrontProxyCa,
    /// The key that signs pods' tokens
    ServiceAccount,
    /// The key of Secrets at rest; it turns encryption on if there is none
    Encryption,
    /// List what still depends on the old keys
    Status,
    /// Drop the old keys, and prove that they no longer work
    Finish,
    /// Go back to the old keys
    Abort,
}

#[derive(Args)]
pub struct Rotate {
    /// The keys to replace, or what to do with the rotation. With none, this host catches up with the one under way
    #[arg(value_name = "WHAT")]
    words: Vec<Word>,
    /// Take new CAs from this folder, under kubeadm's names such as ca.crt and ca.key
    #[arg(long, value_name = "DIR")]
    from: Option<PathBuf>,
    /// For finish and abort after a leak: go on, and list what breaks
    #[arg(long)]
    now: bool,
    /// Do this host's part, and do not wait for the others
    #[arg(long)]
    no_wait: bool,
}

impl Word {
    fn keys(self) -> &'static [Key] {
        match self {
            Self::All => &Key::ALL,
            Self::Ca => &[Key::Ca],
            Self::EtcdCa => &[Key::EtcdCa],
            Self::FrontProxyCa => &[Key::FrontProxyCa],
            Self::ServiceAccount => &[Key::ServiceAccount],
            Self::Encryption => &[Key::Encryption],
            Self::Status | Self::Finish | Self::Abort => &[],
        }
    }

    pub fn text(self) -> String {
        self.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
    }
}

/// `None` for `status`.
pub fn request(words: &[Word], from: Option<PathBuf>, now: bool) -> Result<Option<Request>> {
    let usage = |text: &str| Usage(text.into());
    let keys = BTreeSet::from_iter(words.iter().flat_map(|word| word.keys()).copied());
    ensure!(
        !now || matches!(words, [Word::Finish | Word::Abort]),
        usage("--now is for `rotate finish` and `rotate abort`")
    );
    ensure!(
        from.is_none() || !keys.is_empty(),
        usage("--from needs the CAs to rotate, as in `agent rotate ca --from DIR`")
    );
    Ok(Some(match words {
        [] => Request::Continue,
        [Word::Status] => return Ok(None),
        [Word::Finish] => Request::Finish { now },
        [Word::Abort] => Request::Abort { now },
        _ => {
            ensure!(
                words.iter().all(|word| !word.keys().is_empty()),
                usage("`status`, `finish` and `abort` each stand alone")
            );
            Request::Begin { keys, is_all: words.contains(&Word::All), from }
        }
    }))
}

impl Rotate {
    pub fn only_reads(&self) -> bool {
        self.words == [Word::Status]
    }

    pub async fn run(self, agent: &Agent) -> Result<Shown> {
        match request(&self.words, self.from, self.now)? {
            Some(request) => show::report(&ops::rotate::run(agent, request, !self.no_wait).await?),
            None => ops::rotate::status(agent).await.and_then(|status| Shown::new(&status, status.text())),
        }
    }
}
