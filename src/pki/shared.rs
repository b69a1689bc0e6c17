//! What all control-plane hosts have in common, and only the founding of a cluster makes.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use anyhow::Result;
use jiff::Timestamp;
use rcgen::KeyPair;

use super::{
    Problem,
    authority::check_authorities,
    crypto::{new_encryption_config, sha256_hex},
    layout::{Ca, SA_KEY, SA_PUB, content, key_of},
    sign::{DAY, Period, Profile, Usage, new_keys, sign},
    x509::{Chain, Name, parse_key},
};
use crate::{
    config::{Settings, paths},
    host::{File, FileSet},
};

/// The shared files that a new cluster still lacks. Nothing that is there is replaced: a CA without its key is an
/// external one, and a key without its certificate is what a killed run left.
pub fn found(settings: &Settings, files: &FileSet, now: Timestamp) -> Result<FileSet> {
    let lacks = |path: &str| !files.contains_key(Path::new(path));
    if lacks(SA_KEY) && !lacks(SA_PUB) {
        return Err(Problem::Missing(SA_KEY.into()).into());
    }
    let new_cas: Vec<_> = Ca::ALL.into_iter().filter(|ca| !files.contains_key(ca.cert())).collect();
    let key_paths = new_cas.iter().map(|ca| ca.key()).chain([SA_KEY.into()]);

    let mut all = files.clone();
    add_keys(settings, &mut all, key_paths)?;
    for ca in new_cas {
        let profile = Profile::new(Usage::Authority, ca.common_name()).names([Name::new(ca.common_name())]);
        add_self_signed(&mut all, ca.cert(), &profile, Period::new(now, settings.certificates.ca_validity))?;
    }
    check_authorities(&all, now)?;
    let public_key = load_key(&all, Path::new(SA_KEY))?.public_key_pem();
    all.entry(SA_PUB.into()).or_insert(File::public(public_key));
    if settings.api_server.encrypt_secrets && lacks(paths::ENCRYPTION_CONFIG) {
        all.insert(paths::ENCRYPTION_CONFIG.into(), File::private(new_encryption_config()?));
    }
    all.extend(found_aws_iam(settings, files, now)?);
    all.retain(|path, _| !files.contains_key(path));
    Ok(all)
}

/// What the config wants and the set lacks of aws-iam-authenticator's pair. The API server trusts that very
/// certificate, so it is made once and lasts.
pub fn found_aws_iam(settings: &Settings, files: &FileSet, now: Timestamp) -> Result<FileSet> {
    let cert = Path::new(paths::AWS_IAM_CERT);
    if settings.api_server.aws_iam.is_none() || files.contains_key(cert) {
        return Ok(FileSet::new());
    }
    let mut all = files.clone();
    add_keys(settings, &mut all, [key_of(cert)].into_iter())?;
    let profile = Profile::new(Usage::Server, "aws-iam-authenticator").names(["localhost", "127.0.0.1"].map(Name::new));
    add_self_signed(&mut all, cert, &profile, Period::new(now, DAY * 365 * 100))?;
    all.retain(|path, _| !files.contains_key(path));
    Ok(all)
}

/// Opens the new keys of a rotation that version 0.1.0 has begun.
pub fn sealing_key(files: &FileSet) -> Result<Vec<u8>> {
    let input = [b"controlplane-agent sealing key\0", load_key(files, Path::new(SA_KEY))?.serialized_der()].concat();
    Ok(hex::decode(sha256_hex(&input))?)
}

/// By path, a hash of the public part of each key that all control-plane hosts must share.
pub fn fingerprints(files: &FileSet) -> BTreeMap<PathBuf, String> {
    let of_ca = |ca: Ca| {
        let bundle = Chain::parse(content(files, ca.cert())?).ok()?;
        let keys = BTreeSet::from_iter(bundle.all().iter().map(|cert| cert.public_key.clone()));
        Some((ca.cert().to_owned(), sha256_hex(&Vec::from_iter(keys).concat())))
    };
    let private = load_key(files, Path::new(SA_KEY)).ok().map(|key| key.public_key_pem().into_bytes());
    let public = content(files, SA_PUB).map(<[u8]>::to_vec);
    let of_keys = |(path, text): (&str, Option<Vec<u8>>)| {
        let blocks = text.and_then(|text| pem::parse_many(text).ok()).unwrap_or_default();
        let keys = BTreeSet::from_iter(blocks.into_iter().map(pem::Pem::into_contents));
        (path.into(), sha256_hex(&Vec::from_iter(keys).concat()))
    };
    Ca::ALL.into_iter().filter_map(of_ca).chain([(SA_KEY, private), (SA_PUB, public)].map(of_keys)).collect()
}

fn add_keys(settings: &Settings, files: &mut FileSet, paths: impl Iterator<Item = PathBuf>) -> Result<()> {
    let missing: Vec<_> = paths.filter(|path| !files.contains_key(path)).collect();
    let keys = new_keys(settings.certificates.key_algorithm, missing.len())?;
    files.extend(missing.into_iter().zip(keys.iter().map(|key| File::private(key.serialize_pem()))));
    Ok(())
}

fn add_self_signed(files: &mut FileSet, path: &Path, profile: &Profile, period: Period) -> Result<()> {
    let cert = sign(profile, &load_key(files, &key_of(path))?, period, None)?;
    files.insert(path.to_owned(), File::public(cert.pem()));
    Ok(())
}

fn load_key(files: &FileSet, path: &Path) -> Result<KeyPair, Problem> {
    let text = content(files, path).ok_or_else(|| Problem::Missing(path.into()))?;
    parse_key(text).map_err(|error| Problem::unusable(path, error))
}
