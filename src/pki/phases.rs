//! The files that a control-plane host has in each phase of a rotation.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use jiff::Timestamp;

use super::{
    authority::Authority,
    encryption::{Encryption, Outdated},
    issue::{Scope, issue},
    kubeconfig::Kubeconfig,
    layout::{Ca, SA_KEY, SA_PUB, content, has_extension, is_shared},
    leaves::leaves,
    lineage::{Key, KeySet, Lineage, Phase, Rotation, Sides},
    new_keys::CROSS,
    x509::Chain,
};
use crate::{
    config::{Settings, paths},
    host::{File, FileSet},
};

/// `None` removes the file.
pub type Edits = BTreeMap<PathBuf, Option<File>>;

impl Lineage {
    /// As this host first hears of a rotation.
    pub fn beginning(mut self, rotation: Rotation, sides: Sides) -> Self {
        self.cross_certificates.insert_str(0, sides.new.get(CROSS).unwrap_or_default());
        self.encrypts |= rotation.has(Key::Encryption) && sides.old.get(paths::ENCRYPTION_CONFIG).is_none();
        Self { rotation: Some(rotation), sides: Some(sides), ..self }
    }

    pub fn with(self, rotation: Rotation) -> Self {
        Self { rotation: Some(rotation), ..self }
    }

    /// Without the keys that the last phase has dropped.
    pub fn ended(mut self) -> Self {
        self.encrypts &= self.has_encryption() != Some(false);
        Self { sides: None, ..self }
    }

    /// The rotation, the keys that it uses in this phase, and the others.
    pub(super) fn parts(&self) -> Option<(&Rotation, &KeySet, &KeySet)> {
        let (rotation, sides) = self.rotation.as_ref().zip(self.sides.as_ref())?;
        let (used, unused) = sides.in_phase(rotation.phase);
        Some((rotation, used, unused))
    }

    /// Whether nodes and pods must know the new CA before the servers use it, since there is no cross certificate.
    pub fn awaits_clients(&self) -> bool {
        let has_cross = self.sides.as_ref().is_some_and(Sides::has_cross_certificate);
        self.rotation.as_ref().is_some_and(|it| it.has(Key::Ca)) && !has_cross
    }

    /// Whether the API server has an encryption config in this phase, if the rotation decides that.
    pub fn has_encryption(&self) -> Option<bool> {
        let (rotation, used, _) = self.parts().filter(|(rotation, ..)| rotation.has(Key::Encryption))?;
        Some(
            !rotation.phase.is_last() || rotation.keeps_encryption_keys || used.get(paths::ENCRYPTION_CONFIG).is_some(),
        )
    }

    /// `encryption_path` is where this host keeps its encryption config.
    pub fn edits(&self, settings: &Settings, files: &FileSet, encryption_path: &Path, now: Timestamp) -> Result<Edits> {
        let Some((rotation, used, unused)) = self.parts() else { return Ok(Edits::new()) };
        let (mut edits, keeps_both) = (Edits::new(), !rotation.phase.is_last());
        for key in &rotation.keys {
            let (public, private): (&Path, PathBuf) = match key.ca() {
                Some(ca) => (ca.cert(), ca.key()),
                None if *key == Key::ServiceAccount => (SA_PUB.as_ref(), SA_KEY.into()),
                None => continue,
            };
            // kubeadm signs with the first certificate.
            let accepted = used.get(public).into_iter().chain(unused.get(public).filter(|_| keeps_both));
            edits.insert(
                public.into(),
                Some(File::public(String::from_iter(accepted.map(|it| format!("{}\n", it.trim_end()))))),
            );
            edits.insert(private.clone(), used.get(private).map(File::private));
        }
        if self.has_encryption() == Some(true) {
            let text = match used.get(paths::ENCRYPTION_CONFIG) {
                Some(text) if !keeps_both && !rotation.keeps_encryption_keys => text.into(),
                _ => used.encryption()?.also_reading(&unused.encryption()?).text()?,
            };
            edits.insert(encryption_path.into(), Some(File::private(text)));
        }

        let mut after = edited(files, &edits);
        after.insert(paths::LINEAGE.into(), self.to_file()?);
        let bundle = String::from_utf8_lossy(content(&after, paths::CA_CERT).unwrap_or_default()).into_owned();
        // Any certificate in an external CA's bundle counts as its signer, which would let the unused side pass.
        for ca in Ca::ALL.into_iter().filter(|ca| used.get(ca.key()).is_none()) {
            after.extend(used.get(ca.cert()).map(|text| (ca.cert().into(), File::public(text))));
        }
        let kubeconfigs = leaves(settings).into_iter().filter(|leaf| leaf.server.is_some() && rotation.has(Key::Ca));
        for path in kubeconfigs.map(|leaf| leaf.path) {
            let kubeconfig = content(files, &path).and_then(|text| Kubeconfig::parse(text).ok());
            if let Some(text) = kubeconfig.map(|it| it.trusting(&bundle)).transpose()?.flatten() {
                after.insert(path.clone(), File::private(text.as_str()));
                edits.insert(path, Some(File::private(text)));
            }
        }
        edits.extend(issue(settings, &after, Scope::Unfit, now)?.into_iter().map(|(path, file)| (path, Some(file))));
        Ok(edits)
    }

    /// The certificates of the cluster's CA that signs in this phase, without the other side's.
    pub fn signing_bundle(&self) -> Option<&str> {
        self.parts()?.1.get(paths::CA_CERT)
    }

    pub fn outdated(&self) -> Result<Option<Outdated>> {
        let Some((_, used, unused)) = self.parts().filter(|(rotation, ..)| rotation.has(Key::Encryption)) else {
            return Ok(None);
        };
        Ok(Some(Outdated::new(used.encryption()?, &unused.encryption()?)))
    }

    /// The files among these, but for the shared ones, with a certificate that the unused side has signed.
    pub fn leftovers(&self, files: &FileSet) -> Vec<PathBuf> {
        let Some((_, _, unused)) = self.parts() else { return Vec::new() };
        let bundles = Ca::ALL.into_iter().filter_map(|ca| Chain::parse(unused.get(ca.cert())?.as_bytes()).ok());
        let cas = Vec::from_iter(bundles.flat_map(|bundle| bundle.all().to_vec()));
        let is_left = |path: &Path, file: &File| {
            let text = match has_extension(path, "conf") {
                true => Kubeconfig::parse(&file.content).ok()?.cert(files).ok()?,
                false => Some(file.content.clone()).filter(|_| has_extension(path, "crt"))?,
            };
            let cert = Chain::parse(&text).ok()?.first().clone();
            Some(!cert.is_ca && cas.iter().any(|ca| cert.is_signed_by(ca)))
        };
        let own = files.iter().filter(|(path, _)| path.starts_with(paths::KUBERNETES) && !is_shared(path));
        own.filter(|(path, file)| is_left(path, file) == Some(true)).map(|(path, _)| path.clone()).collect()
    }

    /// With a cross certificate the servers switch first, and kubelets trust only this CA until they have followed.
    pub(super) fn authority_of_late_kubelets(&self) -> Option<Authority> {
        let (_, _, old) =
            self.parts().filter(|(rotation, new, _)| rotation.phase == Phase::Switch && new.get(CROSS).is_some())?;
        Authority::load(Ca::Cluster, &old.files()).ok()
    }
}

pub fn edited(files: &FileSet, edits: &Edits) -> FileSet {
    let mut after = files.clone();
    for (path, file) in edits {
        match file {
            Some(file) => after.insert(path.clone(), file.clone()),
            None => after.remove(path),
        };
    }
    after
}

/// The shared files of `today`, to go with the data of an older backup. `rotation` stands for the change from
/// that backup's keys, unless one is still under way.
pub fn keys_for_older_data(
    (today, todays_encryption): (&FileSet, Option<&[u8]>),
    (encryption_path, older_encryption): (&Path, Option<&[u8]>),
    rotation: Rotation,
) -> Result<FileSet> {
    let mut files = today.clone();
    files.retain(|path, _| is_shared(path) && path != Path::new(paths::ENCRYPTION_CONFIG));
    let (mut lineage, older) = (Lineage::among(today)?, Encryption::parse(older_encryption)?);
    if todays_encryption.is_some() {
        let both = Encryption::parse(todays_encryption)?.also_reading(&older);
        files.insert(encryption_path.into(), File::private(both.text()?));
    }
    lineage.encrypts |= todays_encryption.is_some() && older_encryption.is_none();
    let rotates_encryption = lineage.has_encryption().is_some();
    match &mut lineage.sides {
        Some(Sides { old, .. }) if rotates_encryption && older_encryption.is_some() => {
            let both = old.encryption()?.also_reading(&older).text().context("cannot add the backup's key")?;
            old.0.insert(paths::ENCRYPTION_CONFIG.into(), both);
        }
        Some(_) => {}
        None => lineage.rotation = Some(rotation),
    }
    files.insert(paths::LINEAGE.into(), lineage.to_file()?);
    Ok(files)
}
