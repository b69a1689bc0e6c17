//! A later end for a CA, with the same key and subject. All that it has signed stays valid, and so does its pin.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::Result;
use jiff::Timestamp;

use super::{
    authority::Authority,
    layout::Ca,
    sign::{DAY, Period},
    x509::Chain,
};
use crate::{
    config::Settings,
    host::{File, FileSet},
};

/// Bundles in PEM, by path.
pub type Extended = BTreeMap<PathBuf, String>;

/// Those of another host's that are this host's CAs with a later end.
pub fn later_authorities(files: &FileSet, offered: &Extended) -> FileSet {
    let later = |ca: Ca| {
        let (own, text) = (Authority::load(ca, files).ok()?, offered.get(ca.cert())?);
        let theirs = Chain::parse(text.as_bytes()).ok()?;
        let names = |chain: &Chain| {
            Vec::from_iter(chain.all().iter().map(|it| (it.public_key.clone(), it.subject_der.clone())))
        };
        let is_later = theirs.all().iter().any(|cert| own.has_key_of(cert) && cert.not_after > own.ends);
        (is_later && names(&theirs) == names(&own.bundle)).then(|| (ca.cert().into(), File::public(text.as_str())))
    };
    Ca::ALL.into_iter().filter_map(later).collect()
}

/// The CAs that would gain more than a day, and those that only their issuer can extend.
pub fn extend_authorities(settings: &Settings, files: &FileSet, now: Timestamp) -> Result<(FileSet, Vec<PathBuf>)> {
    let (period, mut extended, mut foreign) =
        (Period::new(now, settings.certificates.ca_validity), FileSet::new(), Vec::new());
    for ca in Ca::ALL {
        let authority = Authority::load(ca, files)?;
        if period.until.duration_since(authority.ends).as_secs() <= DAY.as_secs().cast_signed() {
            continue;
        }
        match authority.extended(period.until)? {
            Some(bundle) => drop(extended.insert(ca.cert().into(), File::public(bundle))),
            None => foreign.push(ca.cert().into()),
        }
    }
    Ok((extended, foreign))
}

pub fn authorities(files: &FileSet) -> Extended {
    let text = |ca: Ca| Some((ca.cert().into(), String::from_utf8_lossy(&files.get(ca.cert())?.content).into()));
    Ca::ALL.into_iter().filter_map(text).collect()
}
