//! Making keys and signing certificates.

use std::{collections::BTreeSet, panic::resume_unwind, thread, time::Duration};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use rcgen::{
    BasicConstraints, CertificateParams, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyIdMethod, KeyPair, KeyUsagePurpose,
    PKCS_ECDSA_P256_SHA256, PKCS_RSA_SHA256, RsaKeySize, SanType, SigningKey,
};
use time::OffsetDateTime;
use x509_parser::asn1_rs::{Any, FromDer};

use super::{
    crypto::random,
    x509::{Cert, Name},
};
use crate::config::KeyAlgorithm;

/// How long before its making a certificate starts, for the sake of hosts whose clock is behind.
pub const BACKDATE: Duration = Duration::from_mins(5);
pub const DAY: Duration = Duration::from_hours(24);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    Server,
    Client,
    Both,
    Authority,
    /// A CA whose certificates count only for servers.
    ServersAuthority,
}

impl Usage {
    pub fn serves(self) -> bool {
        matches!(self, Self::Server | Self::Both | Self::ServersAuthority)
    }

    pub fn connects(self) -> bool {
        matches!(self, Self::Client | Self::Both)
    }
}

/// What a certificate is to say.
#[derive(Clone, Debug)]
pub struct Profile {
    pub common_name: String,
    pub groups: Vec<String>,
    pub names: BTreeSet<Name>,
    pub usage: Usage,
}

impl Profile {
    pub fn new(usage: Usage, common_name: &str) -> Self {
        Self { common_name: common_name.to_owned(), groups: Vec::new(), names: BTreeSet::new(), usage }
    }

    pub fn group(mut self, group: &str) -> Self {
        self.groups.push(group.to_owned());
        self
    }

    pub fn names(mut self, names: impl IntoIterator<Item = Name>) -> Self {
        self.names.extend(names);
        self
    }

    pub fn subject(&self) -> String {
        let groups = self.groups.iter().map(|group| format!("O={group}, "));
        format!("{}CN={}", groups.collect::<String>(), self.common_name)
    }

    fn subject_der(&self) -> Vec<u8> {
        const ORGANIZATION: [u8; 3] = [0x55, 4, 10];
        const COMMON_NAME: [u8; 3] = [0x55, 4, 3];
        let attribute = |oid: [u8; 3], text: &String| {
            der(SET, &der(SEQUENCE, &[der(OID, &oid), der(UTF8_STRING, text.as_bytes())].concat()))
        };
        let groups = self.groups.iter().flat_map(|group| attribute(ORGANIZATION, group));
        der(SEQUENCE, &groups.chain(attribute(COMMON_NAME, &self.common_name)).collect::<Vec<_>>())
    }
}

#[derive(Clone, Copy)]
pub struct Period {
    pub from: Timestamp,
    pub until: Timestamp,
}

impl Period {
    pub fn new(now: Timestamp, validity: Duration) -> Self {
        Self::around(now, BACKDATE, validity)
    }

    pub fn around(now: Timestamp, before: Duration, after: Duration) -> Self {
        Self {
            from: now.checked_sub(before).unwrap_or(Timestamp::MIN),
            until: now.checked_add(after).unwrap_or(Timestamp::MAX),
        }
    }
}

pub fn new_key(algorithm: KeyAlgorithm) -> Result<KeyPair> {
    let rsa = |size| KeyPair::generate_rsa_for(&PKCS_RSA_SHA256, size);
    let key = match algorithm {
        KeyAlgorithm::Rsa2048 => rsa(RsaKeySize::_2048),
        KeyAlgorithm::Rsa3072 => rsa(RsaKeySize::_3072),
        KeyAlgorithm::Rsa4096 => rsa(RsaKeySize::_4096),
        KeyAlgorithm::EcdsaP256 => KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256),
    };
    key.context("cannot generate a key")
}

/// Side by side, as an RSA key can take a second.
pub fn new_keys(algorithm: KeyAlgorithm, count: usize) -> Result<Vec<KeyPair>> {
    thread::scope(|scope| {
        let threads: Vec<_> = (0..count).map(|_| scope.spawn(|| new_key(algorithm))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic))).collect()
    })
}

/// A certificate for `key`, verified against its issuer. Without an issuer it signs itself.
pub fn sign(profile: &Profile, key: &KeyPair, period: Period, issuer: Option<(&Cert, &KeyPair)>) -> Result<Cert> {
    sign_as(profile, None, key, period, issuer)
}

/// With the subject and the key identifier of `model`, if there is one.
pub fn sign_as(
    profile: &Profile,
    model: Option<&Cert>,
    key: &KeyPair,
    period: Period,
    issuer: Option<(&Cert, &KeyPair)>,
) -> Result<Cert> {
    let signing_key = issuer.map_or(key, |(_, key)| key);
    let mut authority = CertificateParams::default();
    if let Some(id) = issuer.and_then(|(cert, _)| cert.key_id.clone()) {
        authority.key_identifier_method = KeyIdMethod::PreSpecified(id);
    }
    let mut params = params(profile, key, period)?;
    if let Some(id) = model.and_then(|cert| cert.key_id.clone()) {
        params.key_identifier_method = KeyIdMethod::PreSpecified(id);
    }
    let draft = params.signed_by(key, &Issuer::new(authority, signing_key))?;
    let subject = model.map_or_else(|| profile.subject_der(), |cert| cert.subject_der.clone());
    let issuer_name = issuer.map_or(&subject, |(cert, _)| &cert.subject_der);
    let cert = Cert::from_der(&with_names(draft.der(), issuer_name, &subject, signing_key)?)?;
    let verifies = cert.has_key(key) && cert.is_signed_by(issuer.map_or(&cert, |(cert, _)| cert));
    ensure!(verifies, "the new certificate for {} does not verify against its issuer", cert.subject);
    Ok(cert)
}

fn params(profile: &Profile, key: &KeyPair, period: Period) -> Result<CertificateParams> {
    let mut params = CertificateParams::default();
    params.serial_number = Some(random(16).into());
    params.not_before = OffsetDateTime::from_unix_timestamp(period.from.as_second())?;
    params.not_after = OffsetDateTime::from_unix_timestamp(period.until.as_second())?;
    params.use_authority_key_identifier_extension = true;
    params.is_ca = IsCa::ExplicitNoCa;
    params.key_usages.push(KeyUsagePurpose::DigitalSignature);
    if key.is_compatible(&PKCS_RSA_SHA256) {
        params.key_usages.push(KeyUsagePurpose::KeyEncipherment);
    }
    if matches!(profile.usage, Usage::Authority | Usage::ServersAuthority) {
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages.push(KeyUsagePurpose::KeyCertSign);
    }
    params.extended_key_usages.extend(profile.usage.serves().then_some(ExtendedKeyUsagePurpose::ServerAuth));
    params.extended_key_usages.extend(profile.usage.connects().then_some(ExtendedKeyUsagePurpose::ClientAuth));
    params.subject_alt_names = subject_alt_names(&profile.names)?;
    Ok(params)
}

pub fn subject_alt_names(names: &BTreeSet<Name>) -> Result<Vec<SanType>> {
    let convert = |name: &Name| match name {
        Name::Ip(address) => Ok(SanType::IpAddress(*address)),
        Name::Dns(text) => text
            .as_str()
            .try_into()
            .map(SanType::DnsName)
            .with_context(|| format!("{name} is not ASCII; write it as Punycode")),
    };
    names.iter().map(convert).collect()
}

/// A self-signed certificate with another end. Its serial number stays too, since certificates below it may name that.
pub fn with_end(cert: &Cert, key: &KeyPair, until: Timestamp) -> Result<Cert> {
    let draft = sign(&Profile::new(Usage::Authority, "draft"), key, Period { from: cert.not_before, until }, None)?;
    let (new, mut fields) = (body_fields(&draft.der)?, body_fields(&cert.der)?);
    (fields[ALGORITHM], fields[VALIDITY]) = (new[ALGORITHM], new[VALIDITY]);
    let later = Cert::from_der(&signed(&fields, key)?)?;
    ensure!(later.is_signed_by(cert), "the extended {} does not verify", cert.subject);
    Ok(later)
}

/// Puts in the issuer's and the subject's names and signs again. rcgen keeps one value of each attribute, so it can
/// write neither a user with two groups nor an issuer such as `DC=example, DC=org`.
fn with_names(draft: &[u8], issuer: &[u8], subject: &[u8], key: &KeyPair) -> Result<Vec<u8>> {
    let mut fields = body_fields(draft)?;
    (fields[ISSUER], fields[SUBJECT]) = (issuer, subject);
    signed(&fields, key)
}

// Places among a certificate's signed fields.
const ALGORITHM: usize = 2;
const ISSUER: usize = 3;
const VALIDITY: usize = 4;
const SUBJECT: usize = 5;

fn body_fields(cert: &[u8]) -> Result<Vec<&[u8]>> {
    let fields = elements(elements(cert)?.first().context("the certificate is empty")?)?;
    ensure!(fields.len() > SUBJECT + 2, "the certificate is not of X.509 version 3");
    Ok(fields)
}

fn signed(fields: &[&[u8]], key: &KeyPair) -> Result<Vec<u8>> {
    let body = der(SEQUENCE, &fields.concat());
    let no_unused_bits = vec![0];
    let signature = der(BIT_STRING, &[no_unused_bits, key.sign(&body)?].concat());
    Ok(der(SEQUENCE, &[&body, fields[ALGORITHM], &signature].concat()))
}

const BIT_STRING: u8 = 0x03;
const OID: u8 = 0x06;
const UTF8_STRING: u8 = 0x0c;
const SEQUENCE: u8 = 0x30;
const SET: u8 = 0x31;

fn der(tag: u8, content: &[u8]) -> Vec<u8> {
    let length: Vec<u8> = content.len().to_be_bytes().into_iter().skip_while(|byte| *byte == 0).collect();
    match content.len() {
        short @ ..0x80 => [&[tag, short as u8], content].concat(),
        _ => [&[tag, 0x80 | length.len() as u8], length.as_slice(), content].concat(),
    }
}

/// The encoded elements of a SEQUENCE.
fn elements(sequence: &[u8]) -> Result<Vec<&[u8]>> {
    let mut rest = Any::from_der(sequence)?.1.data;
    let mut elements = Vec::new();
    while !rest.is_empty() {
        let (after, _) = Any::from_der(rest)?;
        elements.push(&rest[..rest.len() - after.len()]);
        rest = after;
    }
    Ok(elements)
}
