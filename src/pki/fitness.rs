//! Whether a certificate that the host has is still the one that it should have.

use std::{fmt, path::Path};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde::Serialize;

use super::{
    authority::Authority,
    kubeconfig::Kubeconfig,
    layout::{content, key_of},
    leaves::{Leaf, MASTERS},
    sign::BACKDATE,
    x509::{Cert, Chain, Name, list, parse_key},
};
use crate::{
    config::{Endpoint, Settings, paths},
    host::FileSet,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "state", content = "reason", rename_all = "camelCase")]
pub enum State {
    Ok,
    /// Within a year. A warning only.
    CaEndsSoon,
    Due,
    Expired,
    Misfit(String),
    Broken(String),
}

impl State {
    pub fn needs_action(&self) -> bool {
        !matches!(self, Self::Ok | Self::CaEndsSoon)
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Ok => f.pad("ok"),
            Self::CaEndsSoon => f.pad("CA ends within a year"),
            Self::Due => f.pad("due"),
            Self::Expired => f.pad("expired"),
            Self::Misfit(reason) => f.pad(&format!("does not fit: {reason}")),
            Self::Broken(reason) => f.pad(&format!("broken: {reason}")),
        }
    }
}

/// The share of its lifetime that a certificate has left when it becomes due.
#[derive(Clone, Copy)]
pub enum Margin {
    Third = 3,
    /// A kubelet rotates its own with 30% to 10% left.
    Twelfth = 12,
}

/// What the time alone says. A certificate that lasts as long as its CA is never due, as a new one would gain nothing.
pub fn by_time(cert: &Cert, margin: Margin, ca_ends: Option<Timestamp>, now: Timestamp) -> State {
    // Counting the backdating would make a certificate of a few minutes due as soon as it is issued.
    let lifetime = cert.not_after.duration_since(cert.not_before).unsigned_abs().saturating_sub(BACKDATE);
    let left = cert.not_after.duration_since(now);
    if !left.is_positive() {
        State::Expired
    } else if now < cert.not_before {
        State::Misfit(format!("it is not valid before {}; check this host's clock", cert.not_before))
    } else if left.unsigned_abs() < lifetime / margin as u32 && ca_ends.is_none_or(|end| cert.not_after < end) {
        State::Due
    } else {
        State::Ok
    }
}

/// A certificate on the host whose key is there too.
pub struct Held {
    pub chain: Chain,
    pub key: Vec<u8>,
    pub kubeconfig: Option<Kubeconfig>,
}

impl Held {
    pub fn pair(files: &FileSet, path: &Path) -> Result<Self> {
        let chain = Chain::parse(content(files, path).context("it is missing")?)?;
        let key = content(files, key_of(path)).context("its key is missing")?;
        Self { chain, key: key.to_vec(), kubeconfig: None }.matched()
    }

    pub fn kubeconfig(files: &FileSet, path: &Path) -> Result<Self> {
        let kubeconfig = Kubeconfig::parse(content(files, path).context("it is missing")?)?;
        let (chain, key) = (Chain::parse(&kubeconfig.cert(files)?)?, kubeconfig.key(files)?);
        Self { chain, key, kubeconfig: Some(kubeconfig) }.matched()
    }

    fn matched(self) -> Result<Self> {
        let key = parse_key(&self.key).context("its key is unreadable")?;
        ensure!(self.chain.first().has_key(&key), "its key does not match");
        Ok(self)
    }
}

/// One moment of one host.
#[derive(Clone, Copy)]
pub struct Examiner<'a> {
    pub settings: &'a Settings,
    pub files: &'a FileSet,
    pub now: Timestamp,
}

impl Examiner<'_> {
    /// Without an authority, all but the issuer is judged.
    pub fn examine(&self, leaf: &Leaf, authority: Option<&Authority>) -> (Option<Cert>, State) {
        let load = if leaf.server.is_some() { Held::kubeconfig } else { Held::pair };
        let held = match load(self.files, &leaf.path) {
            Ok(held) => held,
            Err(error) => return (None, State::Broken(format!("{error:#}"))),
        };
        let cert = held.chain.first();
        let rotates =
            held.kubeconfig.as_ref().and_then(Kubeconfig::cert_file) == Some(Path::new(paths::KUBELET_CLIENT));
        let margin = if rotates { Margin::Twelfth } else { Margin::Third };
        let by_time = by_time(cert, margin, authority.map(|authority| authority.ends), self.now);
        let state = match self.check_links(&held, authority).and_then(|()| check_profile(cert, leaf)) {
            Err(reason) if by_time != State::Expired => State::Misfit(reason.to_string()),
            _ => by_time,
        };
        (Some(cert.clone()), state)
    }

    /// kubeadm gives `super-admin.conf` to the first host only, and advises locking it away. So a host that has been
    /// set up for this CA is complete without it.
    pub fn does_without(&self, leaf: &Leaf, authority: Option<&Authority>) -> bool {
        leaf.is(paths::SUPER_ADMIN_CONF)
            && !leaf.is_in(self.files)
            && content(self.files, paths::KUBELET_CLIENT)
                .and_then(|text| Chain::parse(text).ok())
                .is_some_and(|chain| authority.is_none_or(|authority| authority.knows(&chain)))
    }

    /// Whether a kubeconfig's URL leads to this cluster. Its owner may have chosen loopback, or any name of the API.
    pub fn is_own_server(&self, url: &str) -> bool {
        let Ok(uri) = url.parse::<http::Uri>() else { return false };
        let (settings, host) = (self.settings, uri.host().unwrap_or_default().trim_matches(['[', ']']));
        let server = Endpoint::new(host.to_ascii_lowercase(), uri.port_u16().unwrap_or(443));
        let is_loopback = host == "localhost" || host.parse().is_ok_and(|it: std::net::IpAddr| it.is_loopback());
        let mut other_names = settings.api_server.extra_sans.iter().chain(&settings.node.dns_names);
        let is_chosen = server.host != settings.endpoint.host
            && settings.retired.endpoint.as_ref() != Some(&server)
            && (is_loopback || other_names.any(|name| Name::new(name).covers(&Name::new(host))));
        uri.scheme_str() == Some("https")
            && (is_chosen || [&settings.endpoint, &settings.local_api()].contains(&&server))
    }

    fn check_links(&self, held: &Held, authority: Option<&Authority>) -> Result<()> {
        if let Some(authority) = authority {
            let path = authority.ca.cert().display();
            ensure!(authority.issued(&held.chain), "it is not signed by {path}");
            if let Some(kubeconfig) = &held.kubeconfig {
                let trusted = Chain::parse(&kubeconfig.ca(self.files)?).context("its CA is unreadable")?;
                ensure!(trusted.all().iter().any(|ca| authority.bundle.all().contains(ca)), "it does not trust {path}");
            }
        }
        if let Some(server) = held.kubeconfig.as_ref().map(Kubeconfig::server) {
            ensure!(
                self.is_own_server(server),
                "its server {server} is neither the endpoint, nor this host, nor under apiServer.extraSANs"
            );
        }
        Ok(())
    }
}

fn check_profile(cert: &Cert, leaf: &Leaf) -> Result<()> {
    let wanted = &leaf.profile;
    // Nobody reads the subject of a server. Before 1.29 kubeadm used system:masters, which can do all that its
    // successor can.
    let in_groups = wanted.groups.iter().all(|group| cert.groups.contains(group))
        || cert.groups.iter().any(|group| group == MASTERS);
    let subject_fits = wanted.usage.serves() || (cert.common_name == wanted.common_name && in_groups);
    ensure!(subject_fits, "its subject should be {}", wanted.subject());
    ensure!(cert.for_servers || !wanted.usage.serves(), "it is not for server authentication");
    ensure!(cert.for_clients || !wanted.usage.connects(), "it is not for client authentication");

    let lacking: Vec<_> = wanted.names.iter().filter(|name| !cert.names.iter().any(|has| has.covers(name))).collect();
    ensure!(lacking.is_empty(), "it lacks {}", list(lacking));
    let retired: Vec<_> = cert.names.intersection(&leaf.retired_names).collect();
    ensure!(retired.is_empty(), "it names {}, which the config no longer does", list(retired));
    Ok(())
}
