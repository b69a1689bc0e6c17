//! Randomness, hashes, and the symmetric formats of kubeadm and the API server.

use anyhow::{Context, Result, bail, ensure};
use aws_lc_rs::{
    aead::{self, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey},
    cipher::{self, DecryptionContext, PaddedBlockDecryptingKey, UnboundCipherKey},
    digest, rand,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use crypto_secretbox::{KeyInit, XSalsa20Poly1305, aead::Aead};
use serde_json::{Value, json};

use crate::config::yaml;

/// The providers whose keys are in the encryption config. A KMS keeps its own.
pub(super) const LOCAL_PROVIDERS: [&str; 3] = ["aescbc", "aesgcm", "secretbox"];
/// `aescbc` does not detect changes to the data, and `aesgcm` needs a new key every 200,000 writes.
pub(super) const DEFAULT_PROVIDER: &str = "secretbox";

pub fn random(bytes: usize) -> Vec<u8> {
    let mut buffer = vec![0; bytes];
    rand::fill(&mut buffer).expect("AWS-LC aborts rather than fail to give random bytes");
    buffer
}

pub fn random_hex(bytes: usize) -> String {
    hex::encode(random(bytes))
}

pub fn sha256_hex(data: &[u8]) -> String {
    hex::encode(digest::digest(&digest::SHA256, data))
}

/// As in kubeadm's `kubeadm-certs` Secret: a nonce, then AES-GCM.
pub fn seal(key: &[u8], plain: &[u8]) -> Result<Vec<u8>> {
    let (nonce, mut sealed) = (random(NONCE_LEN), plain.to_vec());
    gcm_key(key)?.seal_in_place_append_tag(Nonce::try_assume_unique_for_key(&nonce)?, Aad::empty(), &mut sealed)?;
    Ok([nonce, sealed].concat())
}

pub fn unseal(key: &[u8], sealed: &[u8]) -> Result<Vec<u8>> {
    open_gcm(&gcm_key(key)?, &[], sealed).context("cannot decrypt: the key is wrong or the data is damaged")
}

pub(super) fn gcm_key(key: &[u8]) -> Result<LessSafeKey> {
    let mut algorithms = [&aead::AES_256_GCM, &aead::AES_192_GCM, &aead::AES_128_GCM].into_iter();
    let key = algorithms.find_map(|algorithm| UnboundKey::new(algorithm, key).ok());
    key.map(LessSafeKey::new).context("the key is not 16, 24 or 32 bytes long")
}

fn open_gcm(key: &LessSafeKey, associated: &[u8], sealed: &[u8]) -> Option<Vec<u8>> {
    let (nonce, body) = sealed.split_first_chunk::<NONCE_LEN>()?;
    let nonce = Nonce::assume_unique_for_key(*nonce);
    key.open_in_place(nonce, Aad::from(associated), &mut body.to_vec()).ok().map(|plain| plain.to_vec())
}

fn open_cbc(key: &[u8], sealed: &[u8]) -> Option<Vec<u8>> {
    let (_, algorithm) = [(32, &cipher::AES_256), (24, &cipher::AES_192), (16, &cipher::AES_128)]
        .into_iter()
        .find(|(length, _)| *length == key.len())?;
    let key = PaddedBlockDecryptingKey::cbc_pkcs7(UnboundCipherKey::new(algorithm, key).ok()?).ok()?;
    let (iv, body) = sealed.split_first_chunk::<16>().filter(|(_, body)| !body.is_empty())?;
    let plain = key.decrypt(&mut body.to_vec(), DecryptionContext::Iv128(iv.into())).ok()?.to_vec();
    // CBC has no tag, and one wrong key in 256 leaves valid padding. An object is protobuf, JSON or CBOR.
    [&b"k8s\0"[..], b"{\"", b"\xd9\xd9\xf7"].iter().any(|magic| plain.starts_with(magic)).then_some(plain)
}

/// A nonce, then NaCl's secretbox.
fn open_secretbox(key: &[u8], sealed: &[u8]) -> Option<Vec<u8>> {
    let (nonce, body) = sealed.split_first_chunk::<24>()?;
    XSalsa20Poly1305::new_from_slice(key).ok()?.decrypt(nonce.into(), body).ok()
}

/// An `EncryptionConfiguration` that writes Secrets with a new key, and also reads them in the clear.
pub fn new_encryption_config() -> Result<String> {
    let keys = json!([{"name": "key1", "secret": BASE64_STANDARD.encode(random(32))}]);
    yaml::to_string(&json!({
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "EncryptionConfiguration",
        "resources": [{"resources": ["secrets"], "providers": [{DEFAULT_PROVIDER: {"keys": keys}}, {"identity": {}}]}],
    }))
}

/// A hash of each key in an `EncryptionConfiguration`, and of the one that it writes with, if any. A KMS counts by its name.
pub fn encryption_keys(encryption_config: &[u8]) -> Option<(Vec<String>, Vec<String>)> {
    let config: Value = yaml::parse(encryption_config).ok()?;
    let of_provider = |provider: &Value| -> Vec<String> {
        let entries = provider.as_object().into_iter().flatten().flat_map(|(kind, own)| {
            let keys = items(&own["keys"]).map(move |key| json!([kind, key["name"], key["secret"]]));
            keys.chain(own.get("name").map(|name| json!([kind, name])))
        });
        entries.map(|entry| sha256_hex(entry.to_string().as_bytes())).collect()
    };
    let resources = || items(&config["resources"]);
    let reads = resources().flat_map(|resource| items(&resource["providers"])).flat_map(of_provider).collect();
    let writes = resources().filter_map(|resource| of_provider(&resource["providers"][0]).into_iter().next()).collect();
    Some((reads, writes))
}

/// The object in a value that the API server stored under `etcd_key`. One stored in the clear comes back as it is;
/// `None` is for a provider that cannot be opened here, which is `kms`.
pub fn decrypt_stored(encryption_config: &[u8], etcd_key: &[u8], value: &[u8]) -> Result<Option<Vec<u8>>> {
    let Some(rest) = value.strip_prefix(b"k8s:enc:") else { return Ok(Some(value.to_vec())) };
    let Some(provider) = LOCAL_PROVIDERS.into_iter().find(|provider| rest.starts_with(provider.as_bytes())) else {
        return Ok(None);
    };
    // The parser's own error is dropped: it may quote a key.
    let config: Value = yaml::parse(encryption_config).ok().context("the encryption config is not valid YAML")?;
    let providers = items(&config["resources"]).flat_map(|resource| items(&resource["providers"]));
    let mut named = false;
    for key in providers.flat_map(|entry| items(&entry[provider]["keys"])) {
        let name = key["name"].as_str().map_or_else(|| key["name"].to_string(), str::to_owned);
        let Some(sealed) = rest.strip_prefix(format!("{provider}:v1:{name}:").as_bytes()) else { continue };
        named = true;
        let secret = key["secret"].as_str().and_then(|secret| super::decode_base64(secret).ok());
        let secret = secret.with_context(|| format!("the {provider} key {name} is not base64"))?;
        let plain = match provider {
            "aescbc" => open_cbc(&secret, sealed),
            "aesgcm" => open_gcm(&gcm_key(&secret)?, etcd_key, sealed),
            _ => open_secretbox(&secret, sealed),
        };
        if plain.is_some() {
            return Ok(plain);
        }
    }
    let object = String::from_utf8_lossy(etcd_key);
    ensure!(named, "the encryption config lacks the {provider} key that {object} was stored with");
    bail!("the {provider} key in the encryption config does not decrypt {object}")
}

pub(super) fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}
