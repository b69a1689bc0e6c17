//! Reading certificates and keys.

use std::{collections::BTreeSet, fmt, net::IpAddr};

use anyhow::{Context, Result, ensure};
use aws_lc_rs::signature::{ECDSA_P521_SHA512_ASN1, UnparsedPublicKey};
use jiff::Timestamp;
use rcgen::KeyPair;
use x509_parser::{
    oid_registry::OID_SIG_ECDSA_WITH_SHA512,
    prelude::{ASN1Time, AttributeTypeAndValue, FromDer, GeneralName, ParsedExtension, X509Certificate},
};

/// The SAN by which the agent knows its cross certificates.
pub const CROSS_MARK: &str = "cross-signed.invalid";

/// A subject alternative name, in the one spelling under which equal names compare equal.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Name {
    Dns(String),
    Ip(IpAddr),
}

impl Name {
    pub fn new(text: &str) -> Self {
        let text = text.trim_end_matches('.');
        text.parse().map_or_else(|_| Self::Dns(text.to_ascii_lowercase()), Self::ip)
    }

    pub fn ip(address: IpAddr) -> Self {
        Self::Ip(address.to_canonical())
    }

    /// `None` for what is neither a DNS name nor an address.
    pub fn from_san(san: &GeneralName) -> Option<Self> {
        match *san {
            GeneralName::DNSName(name) => Some(Self::Dns(name.trim_end_matches('.').to_ascii_lowercase())),
            GeneralName::IPAddress(bytes) => {
                let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
                v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok().map(Self::ip)
            }
            _ => None,
        }
    }

    /// Whether a certificate for this name, which may be a wildcard, is good for the other.
    pub fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Dns(pattern), Self::Dns(name)) if pattern.starts_with("*.") => {
                name.split_once('.').is_some_and(|(_, parent)| parent == &pattern[2..])
            }
            _ => self == other,
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Dns(name) => name.escape_debug().fmt(f),
            Self::Ip(address) => address.fmt(f),
        }
    }
}

pub fn list<'a>(names: impl IntoIterator<Item = &'a Name>) -> String {
    names.into_iter().map(Name::to_string).collect::<Vec<_>>().join(", ")
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cert {
    pub der: Vec<u8>,
    pub subject: String,
    pub subject_der: Vec<u8>,
    pub issuer: String,
    pub common_name: String,
    pub groups: Vec<String>,
    pub names: BTreeSet<Name>,
    pub not_before: Timestamp,
    pub not_after: Timestamp,
    /// The DER of the SubjectPublicKeyInfo.
    pub public_key: Vec<u8>,
    pub key_id: Option<Vec<u8>>,
    /// A CA that may sign certificates.
    pub is_ca: bool,
    /// How many CAs may follow it in a chain.
    pub most_below: u32,
    pub for_servers: bool,
    pub for_clients: bool,
}

impl Cert {
    pub fn from_der(der: &[u8]) -> Result<Self> {
        let (_, cert) = X509Certificate::from_der(der).context("it holds a damaged certificate")?;
        let sans = cert.subject_alternative_name()?;
        let purposes = cert.extended_key_usage()?.map(|extension| extension.value);
        // X.509 writes "no end" as a day that lies just past jiff's last.
        let time = |time: ASN1Time| Timestamp::from_second(time.timestamp()).unwrap_or(Timestamp::MAX);
        Ok(Self {
            der: der.to_vec(),
            subject: cert.subject().to_string(),
            subject_der: cert.subject().as_raw().to_vec(),
            issuer: cert.issuer().to_string(),
            common_name: texts(cert.subject().iter_common_name()).pop().unwrap_or_default(),
            groups: texts(cert.subject().iter_organization()),
            names: sans.iter().flat_map(|sans| &sans.value.general_names).filter_map(Name::from_san).collect(),
            not_before: time(cert.validity().not_before),
            not_after: time(cert.validity().not_after),
            public_key: cert.public_key().raw.to_vec(),
            key_id: cert.extensions().iter().find_map(|extension| match extension.parsed_extension() {
                ParsedExtension::SubjectKeyIdentifier(id) => Some(id.0.to_vec()),
                _ => None,
            }),
            is_ca: cert.is_ca() && cert.key_usage()?.is_none_or(|usage| usage.value.key_cert_sign()),
            most_below: cert.basic_constraints()?.and_then(|it| it.value.path_len_constraint).unwrap_or(u32::MAX),
            for_servers: purposes.is_none_or(|purposes| purposes.any || purposes.server_auth),
            for_clients: purposes.is_none_or(|purposes| purposes.any || purposes.client_auth),
        })
    }

    pub fn pem(&self) -> String {
        let unix = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
        pem::encode_config(&pem::Pem::new("CERTIFICATE", self.der.as_slice()), unix)
    }

    pub fn has_key(&self, key: &KeyPair) -> bool {
        self.public_key == rcgen::PublicKeyData::subject_public_key_info(key)
    }

    pub fn is_signed_by(&self, issuer: &Self) -> bool {
        let (Ok((_, cert)), Ok((_, parent))) =
            (X509Certificate::from_der(&self.der), X509Certificate::from_der(&issuer.der))
        else {
            return false;
        };
        // Go, and so Kubernetes, compares the names byte for byte.
        if cert.issuer().as_raw() != issuer.subject_der {
            return false;
        }
        // x509-parser does not know P-521.
        if cert.signature_algorithm.algorithm == OID_SIG_ECDSA_WITH_SHA512 {
            let key = UnparsedPublicKey::new(&ECDSA_P521_SHA512_ASN1, &parent.public_key().subject_public_key.data);
            return key.verify(cert.tbs_certificate.as_ref(), &cert.signature_value.data).is_ok();
        }
        cert.verify_signature(Some(parent.public_key())).is_ok()
    }

    /// This certificate, then its issuers as far as they are among `pool`.
    pub fn path<'a>(&'a self, pool: &'a [Self]) -> Vec<&'a Self> {
        let mut path = vec![self];
        let mut last = self;
        while let Some(issuer) = pool
            .iter()
            .filter(|cert| cert.is_ca && path.iter().all(|seen| seen.public_key != cert.public_key))
            .filter(|cert| last.is_signed_by(cert))
            .max_by_key(|cert| cert.not_after)
        {
            path.push(issuer);
            last = issuer;
        }
        path
    }
}

pub fn texts<'a>(attributes: impl Iterator<Item = &'a AttributeTypeAndValue<'a>>) -> Vec<String> {
    attributes.map(|attribute| attribute.as_str().unwrap_or_default().to_owned()).collect()
}

/// The certificates of a PEM file.
#[derive(Clone, Debug)]
pub struct Chain(Vec<Cert>);

impl Chain {
    pub fn parse(text: &[u8]) -> Result<Self> {
        let blocks = blocks(text)?.into_iter().filter(|block| block.tag() == "CERTIFICATE");
        let certs = blocks.map(|block| Cert::from_der(block.contents())).collect::<Result<Vec<_>>>()?;
        ensure!(!certs.is_empty(), "it holds no PEM certificate");
        Ok(Self(certs))
    }

    pub fn first(&self) -> &Cert {
        &self.0[0]
    }

    /// From the first certificate up, without those that only lead to an earlier CA.
    pub fn own_path(&self) -> Vec<&Cert> {
        let path = self.first().path(&self.0).into_iter();
        path.take_while(|cert| !cert.names.contains(&Name::new(CROSS_MARK))).collect()
    }

    pub fn all(&self) -> &[Cert] {
        &self.0
    }

    pub fn pem(&self) -> String {
        self.0.iter().map(Cert::pem).collect()
    }
}

/// The parser's own error is dropped: it may quote a key.
fn blocks(text: &[u8]) -> Result<Vec<pem::Pem>> {
    pem::parse_many(text).ok().context("its PEM is damaged")
}

/// The private key's block, which may stand behind a certificate or behind OpenSSL's `EC PARAMETERS`.
pub fn key_block(text: &[u8]) -> Result<pem::Pem> {
    let block = blocks(text)?.into_iter().find(|block| block.tag().ends_with("PRIVATE KEY"));
    let block = block.context("it holds no PEM private key")?;
    let encrypted = block.tag().starts_with("ENCRYPTED") || block.headers().get("DEK-Info").is_some();
    ensure!(!encrypted, "the key has a passphrase, which `openssl pkey` can remove");
    Ok(block)
}

/// PKCS#1, PKCS#8 or SEC1.
pub fn parse_key(text: &[u8]) -> Result<KeyPair> {
    let key = KeyPair::try_from(key_block(text)?.contents());
    key.ok().context("the key is damaged, or is neither RSA of 2048 bits or more, ECDSA nor Ed25519")
}
