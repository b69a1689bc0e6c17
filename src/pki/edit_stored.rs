//! Changing a value that an API server has stored, under the same encryption.

use anyhow::{Context, Result, anyhow};
use aws_lc_rs::{
    aead::{Aad, NONCE_LEN, Nonce},
    cipher::{self, PaddedBlockEncryptingKey, UnboundCipherKey},
};
use crypto_secretbox::{KeyInit, XSalsa20Poly1305, aead::Aead};
use serde_json::{Value, json};

use super::crypto::{LOCAL_PROVIDERS, decrypt_stored, gcm_key, items, random};
use crate::config::yaml;

fn providers(encryption_config: &[u8]) -> Vec<Value> {
    let config: Value = yaml::parse(encryption_config).unwrap_or_default();
    items(&config["resources"]).flat_map(|resource| items(&resource["providers"])).cloned().collect()
}

/// `sealed` is a stored value after its `k8s:enc:`.
pub fn has_kms_of(encryption_config: &[u8], sealed: &[u8]) -> bool {
    let is_its = |name: &str| ["v1", "v2"].iter().any(|it| sealed.starts_with(format!("kms:{it}:{name}:").as_bytes()));
    providers(encryption_config).iter().filter_map(|provider| provider["kms"]["name"].as_str()).any(is_its)
}

/// The result is encrypted with the key that `value` has, or is in the clear as `value` is.
pub fn edit_stored(
    encryption_config: &[u8],
    etcd_key: &[u8],
    value: &[u8],
    edit: impl Fn(&[u8]) -> Result<Vec<u8>>,
) -> Result<Vec<u8>> {
    if !value.starts_with(b"k8s:enc:") {
        return edit(value);
    }
    for entry in providers(encryption_config) {
        for (provider, key) in LOCAL_PROVIDERS.iter().flat_map(|it| items(&entry[it]["keys"]).map(move |key| (it, key)))
        {
            // Two keys may have one name, so each is tried alone.
            let alone = json!({"resources": [{"providers": [{*provider: {"keys": [key]}}]}]}).to_string();
            let Ok(Some(plain)) = decrypt_stored(alone.as_bytes(), etcd_key, value) else { continue };
            let name = key["name"].as_str().map_or_else(|| key["name"].to_string(), str::to_owned);
            let secret = super::decode_base64(key["secret"].as_str().unwrap_or_default())?;
            let sealed = encrypt(provider, &secret, etcd_key, edit(&plain)?)?;
            return Ok([format!("k8s:enc:{provider}:v1:{name}:").into_bytes(), sealed].concat());
        }
    }
    Err(anyhow!("the encryption config lacks the key that it was stored with"))
}

fn encrypt(provider: &str, secret: &[u8], etcd_key: &[u8], mut body: Vec<u8>) -> Result<Vec<u8>> {
    let nonce = match provider {
        "aescbc" => {
            let mut algorithms = [(32, &cipher::AES_256), (24, &cipher::AES_192), (16, &cipher::AES_128)].into_iter();
            let (_, algorithm) =
                algorithms.find(|(length, _)| *length == secret.len()).context("the key is no AES key")?;
            let context =
                PaddedBlockEncryptingKey::cbc_pkcs7(UnboundCipherKey::new(algorithm, secret)?)?.encrypt(&mut body)?;
            <&[u8]>::try_from(&context)?.to_vec()
        }
        "aesgcm" => {
            let nonce = random(NONCE_LEN);
            let unique = Nonce::try_assume_unique_for_key(&nonce)?;
            gcm_key(secret)?.seal_in_place_append_tag(unique, Aad::from(etcd_key), &mut body)?;
            nonce
        }
        _ => {
            let (nonce, key) = (random(24), XSalsa20Poly1305::new_from_slice(secret).ok());
            body = key
                .and_then(|key| key.encrypt(nonce[..].into(), &*body).ok())
                .context("the key is no secretbox key")?;
            nonce
        }
    };
    Ok([nonce, body].concat())
}

#[cfg(test)]
mod tests {
    use super::*;
    use base64::{Engine, prelude::BASE64_STANDARD};

    #[test]
    fn an_edited_value_has_the_key_that_it_had() {
        let key = |byte| json!({"name": "k", "secret": BASE64_STANDARD.encode([byte; 32])});
        let config = |provider: &str, keys: Value| {
            json!({"resources": [{"providers": [{provider: {"keys": keys}}]}]}).to_string()
        };
        let edit = |plain: &[u8]| Ok([plain, b" edited"].concat());
        for provider in LOCAL_PROVIDERS {
            let sealed = encrypt(provider, &[2; 32], b"/key", b"k8s\0object".into()).unwrap();
            let stored = [format!("k8s:enc:{provider}:v1:k:").into_bytes(), sealed].concat();
            let edited =
                edit_stored(config(provider, json!([key(1), key(2)])).as_bytes(), b"/key", &stored, edit).unwrap();
            let plain = decrypt_stored(config(provider, json!([key(2)])).as_bytes(), b"/key", &edited).unwrap();
            assert_eq!(plain.unwrap(), b"k8s\0object edited");
            assert!(edit_stored(config(provider, json!([key(1)])).as_bytes(), b"/key", &stored, edit).is_err());
        }
        assert_eq!(edit_stored(b"", b"/key", b"plain", edit).unwrap(), b"plain edited");
    }

    #[test]
    fn a_kms_is_known_by_its_name() {
        let config = br#"{"resources": [{"providers": [{"kms": {"name": "vault"}}]}]}"#;
        assert!(has_kms_of(config, b"kms:v2:vault:data") && !has_kms_of(config, b"kms:v2:vault2:data"));
    }
}
