//! The two sides of a rotation: the keys that a host has, and those that replace them.

use std::{collections::BTreeSet, path::Path};

use anyhow::{Context, Result};
use jiff::Timestamp;

use super::{
    authority::Authority,
    crypto::{encryption_keys, sha256_hex},
    encryption::Encryption,
    layout::{Ca, SA_KEY, SA_PUB, content},
    lineage::{Key, KeySet, Sides},
    shared::fingerprints,
    sign::{Period, Profile, Usage, new_keys, sign},
    tokens::key_ids,
    x509::{Name, parse_key},
};
use crate::{
    base::{refuse, refuse_unless},
    config::{Settings, paths},
    host::FileSet,
};

/// Only in the new side, and no file of a host.
pub(super) const CROSS: &str = "cross.crt";

impl KeySet {
    /// `encryption` is the config that the host's API server reads, if any.
    pub fn of_host(keys: &BTreeSet<Key>, files: &FileSet, encryption: Option<&[u8]>) -> Self {
        let mut set = Self::default();
        for key in keys {
            let paths = match key.ca() {
                Some(ca) => vec![ca.cert().into(), ca.key()],
                None if *key == Key::Encryption => vec![paths::ENCRYPTION_CONFIG.into()],
                None => vec![SA_KEY.into(), SA_PUB.into()],
            };
            for path in paths {
                let text = if *key == Key::Encryption { encryption } else { content(files, &path) };
                set.0.extend(text.map(|text| (path, String::from_utf8_lossy(text).into())));
            }
        }
        set
    }

    /// The same on all hosts that have these keys, however their files are spelt.
    pub fn digest(&self) -> String {
        let encryption = self.get(paths::ENCRYPTION_CONFIG).and_then(|text| encryption_keys(text.as_bytes()));
        sha256_hex(serde_json::json!([fingerprints(&self.files()), encryption]).to_string().as_bytes())
    }

    pub fn has_encryption(&self) -> bool {
        self.get(paths::ENCRYPTION_CONFIG).is_some()
    }

    pub fn without_encryption(&self) -> Self {
        let mut others = self.clone();
        others.0.remove(Path::new(paths::ENCRYPTION_CONFIG));
        others
    }

    pub fn token_keys(&self) -> Vec<String> {
        let of_signer = self.get(SA_KEY).and_then(|key| parse_key(key.as_bytes()).ok()).map(|key| key.public_key_pem());
        let all = of_signer.as_deref().into_iter().chain(self.get(SA_PUB)).flat_map(key_ids);
        BTreeSet::from_iter(all).into_iter().collect()
    }

    pub fn encryption(&self) -> Result<Encryption> {
        Encryption::parse(self.get(paths::ENCRYPTION_CONFIG).map(str::as_bytes))
    }
}

impl Sides {
    /// `brought` has the operator's own CAs, by their usual paths. If only a KMS encrypts, the new side has no config.
    pub fn make(
        settings: &Settings,
        keys: &BTreeSet<Key>,
        old: KeySet,
        brought: &FileSet,
        id: &str,
        now: Timestamp,
    ) -> Result<Self> {
        let (mut new, files) = (KeySet::default(), old.files());
        let fresh = new_keys(settings.certificates.key_algorithm, keys.len())?;
        let period = Period::new(now, settings.certificates.ca_validity);
        require_brought(keys, &files, brought)?;
        for (key, fresh) in keys.iter().zip(fresh) {
            match key.ca() {
                Some(ca) if brought.contains_key(ca.cert()) => {
                    let own = Authority::load_valid(ca, brought, now).context("the new CA cannot be used")?;
                    let is_known = Authority::load(ca, &files)?.bundle.all().iter().any(|it| own.has_key_of(it));
                    refuse_unless!(!is_known, "the new {key} has a key that is in use; make it with a new key");
                    new.0.extend(KeySet::of_host(&[*key].into(), brought, None).0);
                }
                Some(ca) => {
                    // Clients choose among their CAs by the subject, so it must differ.
                    let profile = Profile::new(Usage::Authority, ca.common_name()).group(&format!("rotation {id}"));
                    let cert = sign(&profile.names([Name::new(ca.common_name())]), &fresh, period, None)?;
                    new.0.extend([(ca.cert().into(), cert.pem()), (ca.key(), fresh.serialize_pem())]);
                }
                None if *key == Key::ServiceAccount => {
                    new.0.extend([(SA_KEY.into(), fresh.serialize_pem()), (SA_PUB.into(), fresh.public_key_pem())]);
                }
                None => {
                    let config = old.encryption()?.with_new_key(&format!("key-{id}")).map(|it| it.text());
                    new.0.extend(config.transpose()?.map(|text| (paths::ENCRYPTION_CONFIG.into(), text)));
                }
            }
        }
        if keys.contains(&Key::Ca) {
            let signer = Authority::load_valid(Ca::Cluster, &files, now)?;
            let cross = signer.cross_sign(&Authority::load(Ca::Cluster, &new.files())?, now)?;
            new.0.extend(cross.map(|cert| (CROSS.into(), cert.pem())));
        }
        Ok(Self { old, new })
    }

    pub fn has_cross_certificate(&self) -> bool {
        self.new.get(CROSS).is_some()
    }
}

fn require_brought(keys: &BTreeSet<Key>, own: &FileSet, brought: &FileSet) -> Result<()> {
    let shown = |path: &Path| Path::new("DIR").join(path.strip_prefix(paths::PKI).unwrap_or(path));
    let mut lacking = String::new();
    for (key, ca) in Key::ALL.into_iter().filter_map(|key| Some((key, key.ca()?))) {
        let [cert, its_key] = [ca.cert(), &ca.key()].map(|path| shown(path).display().to_string());
        let (has_cert, has_key) = (brought.contains_key(ca.cert()), brought.contains_key(&ca.key()));
        refuse_unless!(
            keys.contains(&key) || !has_cert,
            "there is a {cert}, and `{key}` is not among the keys to rotate"
        );
        let is_external = !own.contains_key(&ca.key());
        lacking += &match (has_cert, has_key) {
            _ if !keys.contains(&key) => continue,
            (false, true) => format!("\n  {cert}: the certificate of {its_key}"),
            (true, false) if !is_external => {
                format!("\n  {its_key}: the cluster signs with this CA, so it needs the key")
            }
            (false, false) if is_external => {
                format!(
                    "\n  {cert}: the new CA's certificate, as the CA is external. Add {its_key} if the agent is to sign"
                )
            }
            _ => continue,
        };
    }
    if !lacking.is_empty() {
        refuse!("put these files in a folder, and pass it as --from DIR:{lacking}");
    }
    Ok(())
}
