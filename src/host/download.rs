//! HTTP downloads, through the proxy that the environment names.

use std::{io::Read, time::Duration};

use anyhow::Result;

pub fn client() -> ureq::Agent {
    let tls = ureq::tls::TlsConfig::builder()
        .unversioned_rustls_crypto_provider(rustls::crypto::aws_lc_rs::default_provider().into())
        .root_certs(ureq::tls::RootCerts::PlatformVerifier)
        .build();
    let limits = ureq::Agent::config_builder()
        .timeout_connect(Some(Duration::from_secs(20)))
        .timeout_global(Some(Duration::from_secs(1800)));
    limits.tls_config(tls).build().new_agent()
}

pub fn get(url: &str) -> Result<impl Read + use<>> {
    Ok(client().get(url).call()?.into_body().into_reader())
}
