//! What every node must hold during and after a rotation, and how a worker gets there with no key of a CA.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use rcgen::{CertificateParams, DistinguishedName, DnType};
use serde::{Deserialize, Serialize};

use super::{
    crypto::sha256_hex,
    fitness::Held,
    kubeconfig::{Credentials, Kubeconfig, render},
    layout::{KUBELET_SERVER, content},
    leaves::NODES,
    lineage::Lineage,
    sign::{new_key, subject_alt_names},
    x509::{Cert, Chain},
};
use crate::{
    config::{Settings, paths},
    host::{File, FileSet},
};

/// It is public.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeTrust {
    version: u32,
    /// All CAs to trust.
    pub ca: String,
    /// Those that the kubelet's certificates must be of.
    signers: String,
    cross_certificates: String,
    /// No pod may have a token with such a `kid`.
    pub unused_token_keys: Vec<String>,
}

/// A certificate that a kubelet needs anew.
pub struct Renewal {
    pub path: &'static str,
    /// In PEM.
    pub request: String,
    pub usages: Vec<&'static str>,
    pub signer_name: &'static str,
    key: String,
}

impl NodeTrust {
    pub const FORMAT: u32 = 1;

    /// By a control-plane host's files.
    pub fn of(files: &FileSet, now: Timestamp) -> Result<Self> {
        let lineage = Lineage::among(files)?;
        let ca = Chain::parse(content(files, paths::CA_CERT).context("there is no CA")?)?;
        let signers = lineage.signing_bundle().map_or(Ok(ca.clone()), |text| Chain::parse(text.as_bytes()))?;
        let is_signer = |cross: &Cert| signers.all().iter().any(|it| it.public_key == cross.public_key);
        Ok(Self {
            version: Self::FORMAT,
            cross_certificates: lineage.chain_of(is_signer, now),
            unused_token_keys: lineage.rotation.iter().flat_map(|it| it.unused_token_keys().to_vec()).collect(),
            signers: signers.pem(),
            ca: ca.pem(),
        })
    }

    pub fn digest(&self) -> String {
        sha256_hex([&*self.ca, &self.signers, &self.unused_token_keys.concat()].concat().as_bytes())[..16].into()
    }

    fn has_signed(&self, chain: &Chain) -> Result<bool> {
        let signers = Chain::parse(self.signers.as_bytes())?;
        Ok(chain.own_path().iter().any(|cert| signers.all().iter().any(|signer| cert.is_signed_by(signer))))
    }

    /// A worker's files that must change for it to trust these CAs.
    pub fn worker_files(&self, settings: &Settings, files: &FileSet) -> Result<FileSet> {
        let own = Kubeconfig::parse(content(files, paths::KUBELET_CONF).context("there is no kubelet.conf")?)?;
        // The kubelet itself goes by the certificate that it rotates, and not by an embedded one.
        let credentials = Credentials::File(paths::KUBELET_CLIENT);
        let kubeconfig = match own.embeds_cert() && files.contains_key(Path::new(paths::KUBELET_CLIENT)) {
            true => Some(render(&settings.cluster_name, own.server(), &self.ca, "kubelet", credentials)?),
            false => own.trusting(&self.ca)?,
        };
        let is_trusted =
            content(files, paths::CA_CERT).and_then(|it| Chain::parse(it).ok()).is_some_and(|it| it.pem() == self.ca);
        let ca = (!is_trusted).then(|| (paths::CA_CERT.into(), File::public(self.ca.as_str())));
        Ok(kubeconfig.map(|text| (paths::KUBELET_CONF.into(), File::private(text))).into_iter().chain(ca).collect())
    }

    /// Each with a new key, and the names of the old certificate.
    pub fn renewals(&self, settings: &Settings, files: &FileSet, has_own_serving_pair: bool) -> Result<Vec<Renewal>> {
        let client = Held::kubeconfig(files, Path::new(paths::KUBELET_CONF)).context("cannot use kubelet.conf")?.chain;
        let serving = content(files, KUBELET_SERVER).filter(|_| !has_own_serving_pair).map(Chain::parse).transpose()?;
        let mut renewals = Vec::new();
        for (old, path, usage, signer_name) in [
            (Some(client), paths::KUBELET_CLIENT, "client auth", "kubernetes.io/kube-apiserver-client-kubelet"),
            (serving, KUBELET_SERVER, "server auth", super::csr::SIGNER),
        ] {
            let Some(old) = old else { continue };
            if self.has_signed(&old)? {
                continue;
            }
            let (key, mut params) = (new_key(settings.certificates.key_algorithm)?, CertificateParams::default());
            params.distinguished_name = DistinguishedName::new();
            params.distinguished_name.push(DnType::OrganizationName, NODES);
            params.distinguished_name.push(DnType::CommonName, &old.first().common_name);
            params.subject_alt_names = subject_alt_names(&old.first().names)?;
            let mut usages = vec!["digital signature", usage];
            usages.extend(key.is_compatible(&rcgen::PKCS_RSA_SHA256).then_some("key encipherment"));
            let request = params.serialize_request(&key)?.pem()?;
            renewals.push(Renewal { path, request, usages, signer_name, key: key.serialize_pem() });
        }
        Ok(renewals)
    }

    /// The kubelet's file, from the certificate that the cluster has issued.
    pub fn renewed(&self, renewal: &Renewal, issued: &[u8]) -> Result<File> {
        let chain = Chain::parse(issued)?;
        ensure!(self.has_signed(&chain)?, "the certificate is of another CA: {}", chain.first().issuer);
        let cross = if renewal.path == KUBELET_SERVER { &*self.cross_certificates } else { "" };
        Ok(File::private([&chain.pem(), cross, &renewal.key].concat()))
    }
}
