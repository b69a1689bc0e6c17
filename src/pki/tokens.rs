//! Which key has signed a service-account token.

use aws_lc_rs::digest::{SHA256, digest};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use serde_json::Value;

/// The `kid` that the API server gives each of these public keys.
pub(super) fn key_ids(public_keys: &str) -> Vec<String> {
    let blocks = pem::parse_many(public_keys).unwrap_or_default();
    blocks.iter().map(|block| BASE64_URL_SAFE_NO_PAD.encode(digest(&SHA256, block.contents()))).collect()
}

/// `None` for what is no token. Very old ones name no key, and give an empty text.
pub fn key_id_of_token(token: &[u8]) -> Option<String> {
    let header = BASE64_URL_SAFE_NO_PAD.decode(token.split(|byte| *byte == b'.').next()?).ok()?;
    let header: Value = serde_json::from_slice(&header).ok()?;
    header.get("alg").map(|_| header["kid"].as_str().unwrap_or_default().into())
}

/// Of each token anywhere in a file.
pub fn key_ids_in(file: &[u8]) -> impl Iterator<Item = String> {
    let words = file.split(|byte| !(byte.is_ascii_alphanumeric() || b"-_.".contains(byte)));
    words.filter(|word| word.starts_with(b"eyJ")).filter_map(key_id_of_token)
}
