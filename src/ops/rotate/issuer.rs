//! The keys that outside verifiers, such as AWS or Vault, get from the tokens' issuer. They may be a copy in a bucket.

use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::Value;

use super::manifests;
use crate::{
    base::{clock, first_line, task},
    fleet::{Session, rotation::Progress},
    host::download,
    kubeadm::static_pod::API_SERVER,
    pki::{Key, Phase},
};

/// What the API server itself allows.
const USUAL_CACHE: Duration = Duration::from_hours(1);
const LONGEST_CACHE: Duration = Duration::from_hours(24);
const PATIENCE: Duration = Duration::from_secs(10);
const KEYS: &str = "/openid/v1/jwks";

pub struct Published {
    ids: Vec<String>,
    /// How long a verifier may keep its copy.
    pub cache: Duration,
}

impl Published {
    fn parse(keys: &str, cache_control: &str) -> Result<Self> {
        let keys: Value = serde_json::from_str(keys).context("its key set is not JSON")?;
        let ids =
            keys["keys"].as_array().context("its key set has no keys")?.iter().filter_map(|key| key["kid"].as_str());
        let seconds = cache_control.split(',').find_map(|part| part.trim().strip_prefix("max-age=")?.parse().ok());
        let cache = seconds.map_or(USUAL_CACHE, Duration::from_secs).min(LONGEST_CACHE);
        Ok(Self { ids: ids.map(String::from).collect(), cache })
    }

    pub fn has_any(&self, ids: &[String]) -> bool {
        ids.iter().any(|id| self.ids.contains(id))
    }
}

/// Its URL, if the rotation replaces the tokens' key and anybody outside the cluster can use that URL.
pub fn of(session: &Session, progress: &Progress) -> Result<Option<String>> {
    if !progress.rotation.has(Key::ServiceAccount) {
        return Ok(None);
    }
    let is_outside = |url: &&str| url.starts_with("https://") && !url.starts_with("https://kubernetes.default");
    let api_server = manifests::pod(session, API_SERVER)?;
    Ok(api_server.flag("service-account-issuer").filter(is_outside).map(|url| url.trim_end_matches('/').into()))
}

/// The body, and the header `Cache-Control`.
fn get(url: &str) -> Result<(String, String)> {
    let mut answer = download::client(url)?.get(url).config().timeout_global(Some(PATIENCE)).build().call()?;
    let cache = answer.headers().get("cache-control").and_then(|it| it.to_str().ok()).unwrap_or_default().to_owned();
    Ok((answer.body_mut().read_to_string()?, cache))
}

/// As a verifier would, by the discovery document if there is one.
pub async fn published(session: &Session, issuer: &str) -> Result<Published> {
    if issuer == session.settings.endpoint.url() {
        return Published::parse(&session.api_at(&session.settings.endpoint).await?.text(KEYS).await?, "");
    }
    let issuer = issuer.to_owned();
    task::blocking(move || {
        let discovery = get(&format!("{issuer}/.well-known/openid-configuration")).ok();
        let discovery: Value = discovery.and_then(|(text, _)| serde_json::from_str(&text).ok()).unwrap_or_default();
        let (keys, cache_control) = get(discovery["jwks_uri"].as_str().unwrap_or(&format!("{issuer}{KEYS}")))?;
        Published::parse(&keys, &cache_control)
    })
    .await?
}

/// What is wrong with the issuer's keys in this phase.
pub async fn shortfall(session: &Session, progress: &Progress) -> Result<Option<String>> {
    let (rotation, Some(issuer)) = (&progress.rotation, of(session, progress)?) else { return Ok(None) };
    let keys = match published(session, &issuer).await {
        Ok(keys) => keys,
        Err(error) => return Ok(Some(format!("{issuer}, whose keys cannot be read: {}", first_line(&error)))),
    };
    let needed = if matches!(rotation.phase, Phase::Revert | Phase::Withdraw) {
        &rotation.old_token_keys
    } else {
        &rotation.new_token_keys
    };
    let pending = progress.issuer_ready.filter(|time| rotation.phase == Phase::Trust && clock::now() < *time);
    Ok(if !keys.has_any(needed) {
        Some(format!("{issuer}, which lacks the key {}", needed.join(", ")))
    } else if rotation.phase.is_last() && keys.has_any(rotation.unused_token_keys()) {
        Some(format!("{issuer}, which still has the dropped key, so that its tokens work outside the cluster"))
    } else {
        pending.map(|time| format!("{issuer}, whose earlier keys may be cached until {time:.0}"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_set_is_cached_for_an_hour_unless_its_server_says_otherwise() {
        for (header, seconds) in [
            ("", 3600),
            ("public, max-age=5", 5),
            ("max-age=x", 3600),
            ("s-maxage=1", 3600),
            ("max-age=9999999999", 86_400),
        ] {
            let keys = Published::parse(r#"{"keys": [{"kid": "a"}, {}]}"#, header).unwrap();
            assert_eq!((keys.cache.as_secs(), keys.ids), (seconds, vec!["a".to_owned()]), "{header}");
        }
        assert!(Published::parse("<html>", "").is_err() && Published::parse("{}", "").is_err());
    }
}
