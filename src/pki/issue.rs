//! Issuing and renewing a control-plane host's own certificates.

use std::path::Path;

use anyhow::{Context, Result};
use jiff::Timestamp;
use rcgen::KeyPair;

use super::{
    Problem, State,
    authority::Authority,
    fitness::{Examiner, Held},
    kubeconfig::{self, Credentials, Kubeconfig},
    layout::{Ca, ETCD, consumers, content, key_of},
    leaves::{KUBELET_CLIENT_OF_API_SERVER, Leaf, leaves},
    lineage::Lineage,
    shared::found_aws_iam,
    sign::{Period, Profile, Usage, new_keys},
    x509::{Chain, Name, list, parse_key},
};
use crate::{
    config::{Role, Settings, paths},
    host::{File, FileSet},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// What is missing, broken, due or no longer fits the config.
    Unfit,
    /// Also the rest, as far as its CA's key is here.
    All,
    /// The same, but a fit certificate of etcd keeps its key, so that etcd takes it with no restart.
    NewVersion,
}

/// The files to write, each certificate with a new key unless the scope keeps it. All or nothing: a `Problem` with any CA stops the whole.
pub fn issue(settings: &Settings, files: &FileSet, scope: Scope, now: Timestamp) -> Result<FileSet> {
    if settings.node.role == Role::Worker {
        return Ok(FileSet::new());
    }
    let examiner = Examiner { settings, files, now };
    let authorities = Ca::ALL.map(|ca| Authority::load_valid(ca, files, now));
    let authorities = authorities.into_iter().collect::<Result<Vec<_>, _>>()?;
    let leaves = leaves(settings);

    let (mut wanted, mut keeping, mut unsigned) = (Vec::new(), Vec::new(), Vec::new());
    for authority in &authorities {
        for leaf in leaves.iter().filter(|leaf| leaf.ca == authority.ca) {
            if examiner.does_without(leaf, Some(authority)) {
                continue;
            }
            let (_, state) = examiner.examine(leaf, Some(authority));
            if authority.is_external() {
                unsigned.extend(state.needs_action().then(|| signing_order(leaf, &state)));
            } else if state.needs_action() || scope != Scope::Unfit {
                let keeps_key = scope == Scope::NewVersion && !state.needs_action() && consumers(&leaf.path) == [ETCD];
                let key = content(files, key_of(&leaf.path)).filter(|_| keeps_key).and_then(|key| parse_key(key).ok());
                match key {
                    Some(key) => keeping.push(((leaf, authority), key)),
                    None => wanted.push((leaf, authority)),
                }
            }
        }
    }
    if !unsigned.is_empty() {
        return Err(Problem::NeedsSigning(unsigned).into());
    }

    let mut issued = found_aws_iam(settings, files, now)?;
    if !wanted.iter().any(|(leaf, _)| leaf.is(paths::KUBELET_CONF)) {
        let cluster_ca = authorities.iter().find(|authority| authority.ca == Ca::Cluster);
        let pair = cluster_ca.and_then(|authority| pair_hidden_from_kubelet(files, authority));
        issued.extend(pair.map(|pair| (paths::KUBELET_CLIENT.into(), pair)));
    }
    let keys = new_keys(settings.certificates.key_algorithm, wanted.len())?;
    for ((leaf, authority), key) in wanted.into_iter().zip(keys) {
        let made = make(examiner, leaf, authority, &key);
        issued.extend(made.with_context(|| format!("cannot issue {}", leaf.path.display()))?);
    }
    for ((leaf, authority), key) in keeping {
        issued.extend(make(examiner, leaf, authority, &key)?.remove_entry(&leaf.path));
    }
    issued.retain(|path, file| files.get(path) != Some(file));
    Ok(issued)
}

/// The kubelet reads the pair in `kubelet.conf` only while it has no copy of its own. Returns that pair if the copy is
/// of another CA, or ends sooner and no signer in the cluster can renew it.
fn pair_hidden_from_kubelet(files: &FileSet, authority: &Authority) -> Option<File> {
    let Held { chain, key, .. } = Held::kubeconfig(files, Path::new(paths::KUBELET_CONF)).ok()?;
    let copy = Chain::parse(content(files, paths::KUBELET_CLIENT)?).ok()?;
    let ends_sooner = authority.is_external() && copy.first().not_after < chain.first().not_after;
    (ends_sooner || !authority.knows(&copy)).then(|| File::private([chain.pem().as_bytes(), &key].concat()))
}

fn kubelet_client_groups(files: &FileSet) -> Vec<String> {
    let chain = content(files, KUBELET_CLIENT_OF_API_SERVER).and_then(|text| Chain::parse(text).ok());
    chain.map(|chain| chain.first().groups.clone()).unwrap_or_default()
}

/// If `renewed` has a new certificate for the API server to show to kubelets, and that is in an admins' group: the same
/// with no group. It works only once its user is bound to `system:kubelet-api-admin`.
pub fn without_admin_group(settings: &Settings, old: &FileSet, renewed: &FileSet, now: Timestamp) -> Result<FileSet> {
    let [before, after] = [old, renewed].map(|files| content(files, KUBELET_CLIENT_OF_API_SERVER));
    if before == after || kubelet_client_groups(renewed).is_empty() {
        return Ok(FileSet::new());
    }
    let mut files = renewed.clone();
    files.remove(Path::new(KUBELET_CLIENT_OF_API_SERVER));
    issue(settings, &files, Scope::Unfit, now)
}

fn make(examiner: Examiner, leaf: &Leaf, authority: &Authority, key: &KeyPair) -> Result<FileSet> {
    let Examiner { settings, files, .. } = examiner;
    let mut profile = leaf.full_profile();
    // Names that were added by hand stay, unless the old certificate is of another CA or of the host's former address.
    let old = content(files, &leaf.path).and_then(|text| Chain::parse(text).ok());
    let is_own = |old: &Chain| authority.knows(old) && old.first().names.contains(&Name::ip(settings.node.address));
    if let Some(old) = old.filter(is_own) {
        profile.names.extend(old.first().names.difference(&leaf.retired_names).cloned());
    }
    if leaf.is(KUBELET_CLIENT_OF_API_SERVER) {
        // The cluster may let it into kubelets by nothing but its group.
        profile.groups = kubelet_client_groups(files);
    }
    let cert = chain(leaf, authority, &profile, key, examiner)?;
    let key = key.serialize_pem();
    let Some(default_server) = &leaf.server else {
        return Ok([(key_of(&leaf.path), File::private(key)), (leaf.path.clone(), File::public(cert))].into());
    };

    let mut made = FileSet::new();
    let credentials = if leaf.is(paths::KUBELET_CONF) {
        made.insert(paths::KUBELET_CLIENT.into(), File::private(cert + &key));
        Credentials::File(paths::KUBELET_CLIENT)
    } else {
        Credentials::Embedded { cert: &cert, key: &key }
    };
    let old = content(files, &leaf.path).and_then(|text| Kubeconfig::parse(text).ok());
    let kept_server = old.as_ref().map(Kubeconfig::server).filter(|server| examiner.is_own_server(server));
    let server = kept_server.map_or_else(|| default_server.url(), str::to_owned);
    let (ca, user) = (authority.bundle.pem(), &leaf.profile.common_name);
    let text = kubeconfig::render(&settings.cluster_name, &server, &ca, user, credentials)?;
    made.insert(leaf.path.clone(), File::private(text));
    Ok(made)
}

/// The certificate, followed by what lets peers verify it that know only an earlier CA.
fn chain(leaf: &Leaf, authority: &Authority, profile: &Profile, key: &KeyPair, examiner: Examiner) -> Result<String> {
    let Examiner { settings, files, now } = examiner;
    let period = Period::new(now, settings.certificates.validity);
    if leaf.is(KUBELET_CLIENT_OF_API_SERVER)
        && let Some(earlier) = Lineage::among(files)?.authority_of_late_kubelets()
        && let Some(chain) = authority.sign_together(&earlier, profile, key, period)?
    {
        return Ok(chain);
    }
    let mut chain = authority.sign(profile, key, period)?.pem();
    if leaf.ca == Ca::Cluster && profile.usage.serves() {
        chain += &Lineage::among(files)?.chain_of(|cross| authority.has_key_of(cross), now);
    }
    Ok(chain)
}

/// All that the keeper of an external CA must know about one file.
fn signing_order(leaf: &Leaf, state: &State) -> String {
    let profile = leaf.full_profile();
    let usage = match profile.usage {
        Usage::Both => "server and client",
        Usage::Server | Usage::ServersAuthority => "server",
        Usage::Client | Usage::Authority => "client",
    };
    let (path, ca, subject) = (leaf.path.display(), leaf.ca.cert().display(), profile.subject());
    let names = if profile.names.is_empty() { String::new() } else { format!("; SANs {}", list(&profile.names)) };
    let server = leaf.server.as_ref().map(|server| format!("; a kubeconfig for {}", server.url())).unwrap_or_default();
    format!("{path} ({state}): by {ca}, for {usage} authentication; subject {subject}{names}{server}")
}
