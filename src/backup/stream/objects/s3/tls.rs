//! Which servers are trusted, by Go's rules, which restic follows. A host needs no CA bundle of its own.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{WebPkiSupportedAlgorithms, aws_lc_rs, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
};

use crate::backup::environment::Environment;

/// The first that exists counts.
const SYSTEM_BUNDLES: [&str; 6] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/pki/tls/cacert.pem",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
const SYSTEM_FOLDERS: &str = "/etc/ssl/certs:/etc/pki/tls/certs";

pub fn config(environment: &Environment) -> Result<ClientConfig> {
    let provider = aws_lc_rs::default_provider();
    let verifier = Verifier::new(trusted(environment)?, provider.signature_verification_algorithms);
    let builder = ClientConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions()?;
    let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
    let Some(path) = environment.text(&["RESTIC_TLS_CLIENT_CERT"]) else { return Ok(builder.with_no_client_auth()) };
    let unusable = || format!("cannot use {path} as RESTIC_TLS_CLIENT_CERT; it must hold a certificate and its key");
    let key = PrivateKeyDer::from_pem_file(&path).with_context(unusable)?;
    builder.with_client_auth_cert(certificates_in(path.as_ref())?, key).with_context(unusable)
}

fn certificates_in(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let text = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(CertificateDer::pem_slice_iter(&text).flatten().collect())
}

fn trusted(environment: &Environment) -> Result<Vec<CertificateDer<'static>>> {
    if let Some(paths) = environment.text(&["RESTIC_CACERT"]) {
        let each = paths.split(',').map(|path| certificates_in(path.as_ref()));
        return Ok(each.collect::<Result<Vec<_>>>()?.concat());
    }
    let bundle = environment.text(&["SSL_CERT_FILE"]).map(PathBuf::from);
    let bundle = bundle.or_else(|| SYSTEM_BUNDLES.iter().map(PathBuf::from).find(|path| path.exists()));
    let folders = environment.text(&["SSL_CERT_DIR"]).unwrap_or(SYSTEM_FOLDERS.into());
    let in_folders = folders.split(':').flat_map(fs::read_dir).flatten().flatten().map(|entry| entry.path());
    // Most files in those folders are links to each other.
    let files = std::collections::BTreeSet::from_iter(bundle.into_iter().chain(in_folders).flat_map(fs::canonicalize));
    Ok(files.iter().filter(|path| path.is_file()).flat_map(|path| certificates_in(path)).flatten().collect())
}

/// rustls's own checks, with two differences: no CA at all is an error only once a server is to be verified, and a server
/// may show a trusted certificate itself, as one made with `openssl req -x509` is.
#[derive(Debug)]
struct Verifier {
    trusted: Vec<CertificateDer<'static>>,
    roots: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    fn new(trusted: Vec<CertificateDer<'static>>, algorithms: WebPkiSupportedAlgorithms) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted.iter().cloned());
        Self { trusted, roots, algorithms }
    }
}

fn require_valid_at(certificate: &CertificateDer, now: UnixTime) -> Result<(), CertificateError> {
    let (_, parsed) = x509_parser::parse_x509_certificate(certificate).map_err(|_| CertificateError::BadEncoding)?;
    match now.as_secs().cast_signed() {
        now if now < parsed.validity.not_before.timestamp() => Err(CertificateError::NotValidYet),
        now if now > parsed.validity.not_after.timestamp() => Err(CertificateError::Expired),
        _ => Ok(()),
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let parsed = ParsedCertificate::try_from(own)?;
        if self.trusted.iter().any(|trusted| trusted == own) {
            require_valid_at(own, now)?;
        } else {
            verify_server_cert_signed_by_trust_anchor(&parsed, &self.roots, chain, now, self.algorithms.all)?;
        }
        verify_server_name(&parsed, name).map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signed, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_trusted_certificate_counts_only_for_its_names_and_its_time() {
        let self_signed = || {
            let mut params = rcgen::CertificateParams::new(["s3.test".into()]).unwrap();
            params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
            (params.not_before, params.not_after) =
                (rcgen::date_time_ymd(1980, 1, 1), rcgen::date_time_ymd(2000, 1, 1));
            params.self_signed(&rcgen::KeyPair::generate().unwrap()).unwrap().der().clone()
        };
        let (trusted, other) = (self_signed(), self_signed());
        let verifier =
            Verifier::new(vec![trusted.clone()], aws_lc_rs::default_provider().signature_verification_algorithms);
        for (shown, name, year, is_accepted) in [
            (&trusted, "s3.test", 1990, true),
            (&trusted, "other.test", 1990, false),
            (&trusted, "s3.test", 1975, false),
            (&trusted, "s3.test", 2005, false),
            (&other, "s3.test", 1990, false),
        ] {
            let now = UnixTime::since_unix_epoch(Duration::from_hours((year - 1970) * 365 * 24));
            let verdict = verifier.verify_server_cert(shown, &[], &name.try_into().unwrap(), &[], now);
            assert_eq!(verdict.is_ok(), is_accepted, "{name} in {year}");
        }
    }
}
