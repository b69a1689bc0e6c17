//! The arguments of `rotate`, and the list of kubeconfigs.

use std::{collections::BTreeSet, path::PathBuf};

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};

use super::{
    show::{self, Shown},
    time,
};
use crate::{
    base::Usage,
    fleet::{kubeconfigs::IssuedKubeconfig, rotation::Purpose},
    node::Agent,
    ops::{
        self,
        rotate::{Begin, Leak, Request},
    },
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
    #[command(flatten)]
    leak: AfterLeak,
    /// Do not wait for what still depends on a key: go on, and list what breaks
    #[arg(long)]
    now: bool,
    /// Do this host's part, and do not wait for the others
    #[arg(long, conflicts_with = "leaked")]
    no_wait: bool,
}

#[derive(Args)]
pub struct AfterLeak {
    /// After a stolen disk, backup or ticket: move to the new repository that the config names, replace and drop every
    /// key, and list what the old credentials have created
    #[arg(long)]
    leaked: bool,
    /// With --leaked: when the leak may have begun [default: 7d ago]
    #[arg(long, value_name = "TIME", requires = "leaked")]
    since: Option<String>,
    /// With --leaked: the repository and its password are newer than the leak, so do not move
    #[arg(long, requires = "leaked")]
    keep_repository: bool,
    /// With --leaked: copy no backup from the old repository
    #[arg(long, requires = "leaked", conflicts_with = "keep_repository")]
    without_history: bool,
}

impl AfterLeak {
    /// `None` without --leaked.
    pub fn request(&self, agent: &Agent, words: &[Word], from: Option<PathBuf>, now: bool) -> Result<Option<Leak>> {
        if !self.leaked {
            return Ok(None);
        }
        ensure!(
            matches!(words, [] | [Word::All]),
            Usage("--leaked replaces every key and finishes; name nothing else".into())
        );
        let since = time::read(&agent.host, "--since", self.since.as_deref().unwrap_or("7d ago"))?;
        Ok(Some(Leak {
            since,
            from,
            now,
            keeps_repository: self.keep_repository,
            without_history: self.without_history,
        }))
    }
}

/// The same request as arguments for another host.
pub fn arguments_of(leak: &Leak) -> Vec<String> {
    let switches = [(leak.keeps_repository, "--keep-repository"), (leak.without_history, "--without-history")];
    let switches = switches.into_iter().filter(|(is_set, _)| *is_set).map(|(_, flag)| flag.into());
    ["--leaked".into(), format!("--since={:.0}", leak.since)].into_iter().chain(switches).collect()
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
    ensure!(!now || words != [Word::Status], usage("`rotate status` changes nothing; drop --now"));
    ensure!(
        from.is_none() || !keys.is_empty(),
        usage("--from needs the CAs to rotate, as in `agent rotate ca --from DIR`")
    );
    Ok(Some(match words {
        [] => Request::Continue { now },
        [Word::Status] => return Ok(None),
        [Word::Finish] => Request::Finish { now },
        [Word::Abort] => Request::Abort { now },
        _ => {
            ensure!(
                words.iter().all(|word| !word.keys().is_empty()),
                usage("`status`, `finish` and `abort` each stand alone")
            );
            Request::Begin {
                begin: Begin { keys, is_all: words.contains(&Word::All), from, purpose: Purpose::Planned },
                now,
            }
        }
    }))
}

impl Rotate {
    pub fn only_reads(&self) -> bool {
        self.words == [Word::Status]
    }

    /// Otherwise it is for the whole cluster, on whichever host it runs.
    pub fn is_one_hosts_part(&self) -> bool {
        self.no_wait || (self.words.is_empty() && !self.leak.leaked)
    }

    pub async fn run(self, agent: &Agent) -> Result<Shown> {
        if let Some(leak) = self.leak.request(agent, &self.words, self.from.clone(), self.now)? {
            let done = Box::pin(ops::rotate::after_leak(agent, leak)).await?;
            return match done.review {
                Some(_) => Shown::new(&done, done.report.summary.clone()),
                None => show::report(&done.report),
            };
        }
        match request(&self.words, self.from, self.now)? {
            Some(request) => show::report(&ops::rotate::run(agent, request, !self.no_wait).await?),
            None => ops::rotate::status(agent).await.and_then(|status| Shown::new(&status, status.text())),
        }
    }
}

pub fn kubeconfigs(all: &[IssuedKubeconfig]) -> Result<Shown> {
    let row = |IssuedKubeconfig { certificate: it, node }: &IssuedKubeconfig| {
        let [issued, expires] = [it.issued, it.expires].map(|time| format!("{time:.0}"));
        [it.user.clone(), it.groups.join(","), issued, expires, node.clone(), it.fingerprint.chars().take(16).collect()]
    };
    Shown::new(&all, show::table(["USER", "GROUPS", "ISSUED", "EXPIRES", "ON", "FINGERPRINT"], all.iter().map(row)))
}
