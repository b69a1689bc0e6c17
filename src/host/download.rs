//! HTTP downloads, through the proxy that the environment names.

use std::{io::Read, time::Duration};

use anyhow::{Context, Result, ensure};
use ureq::{Proxy, ProxyProtocol};

pub fn get(url: &str) -> Result<impl Read + use<>> {
    Ok(client(url)?.get(url).call()?.into_body().into_reader())
}

/// With the proxy for that address.
pub fn client(url: &str) -> Result<ureq::Agent> {
    let tls = ureq::tls::TlsConfig::builder()
        .unversioned_rustls_crypto_provider(rustls::crypto::aws_lc_rs::default_provider().into())
        .root_certs(ureq::tls::RootCerts::PlatformVerifier)
        .build();
    let config = ureq::Agent::config_builder()
        .timeout_connect(Some(Duration::from_secs(20)))
        .timeout_global(Some(Duration::from_secs(1800)))
        .proxy(proxy_for(&url.parse()?, |name| std::env::var(name).ok())?)
        .tls_config(tls);
    Ok(config.build().new_agent())
}

/// The scheme's own variable comes before `ALL_PROXY`, as with curl. A proxy that cannot be used is never passed by.
fn proxy_for(url: &http::Uri, environment: impl Fn(&str) -> Option<String>) -> Result<Option<Proxy>> {
    let variable = |name: &str| {
        [name, &name.to_lowercase()].into_iter().find_map(|it| environment(it).filter(|it| !it.is_empty()))
    };
    let own = if url.scheme_str() == Some("https") { "HTTPS_PROXY" } else { "HTTP_PROXY" };
    let Some((name, address)) = [own, "ALL_PROXY"].into_iter().find_map(|name| Some((name, variable(name)?))) else {
        return Ok(None);
    };
    // The address may have a password, so no message repeats it.
    let named = Proxy::new(&address).ok().with_context(|| format!("{name} is not the address of a proxy"))?;
    let mut builder = Proxy::builder(named.protocol()).host(named.host()).port(named.port());
    if let Some(user) = named.username() {
        builder = builder.username(user).password(named.password().unwrap_or_default());
    }
    for exception in variable("NO_PROXY").unwrap_or_default().split(',').map(str::trim).filter(|it| !it.is_empty()) {
        builder = builder.no_proxy(exception);
    }
    let proxy = builder.build()?;
    if proxy.is_no_proxy(url) {
        return Ok(None);
    }
    let is_http = matches!(proxy.protocol(), ProxyProtocol::Http | ProxyProtocol::Https);
    ensure!(is_http, "{name} names a SOCKS proxy, which the agent cannot use; set {own} to an HTTP proxy");
    Ok(Some(proxy))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_schemes_own_proxy_comes_first_and_socks_is_an_error() {
        for (url, variables, expected) in [
            ("https://a.test", "", "direct"),
            ("https://a.test", "ALL_PROXY=socks5://all:1 https_proxy=http://me:pw@own:2", "me@own:2"),
            ("https://a.test", "ALL_PROXY=all:1 HTTP_PROXY=http://other:2 HTTPS_PROXY=", "@all:1"),
            ("http://a.test", "HTTPS_PROXY=http://other:2", "direct"),
            ("https://a.test", "all_proxy=socks5://all:1", "ALL_PROXY names a SOCKS proxy"),
            ("https://a.test", "all_proxy=socks5://all:1 no_proxy=b.test,.test", "direct"),
            ("https://a.test", "HTTPS_PROXY=ftp://me:pw@own", "HTTPS_PROXY is not the address of a proxy"),
        ] {
            let environment = |name: &str| {
                variables.split(' ').find_map(|it| it.strip_prefix(name)?.strip_prefix('=')).map(String::from)
            };
            let found = match proxy_for(&url.parse().unwrap(), environment) {
                Ok(Some(it)) => format!("{}@{}:{}", it.username().unwrap_or_default(), it.host(), it.port()),
                Ok(None) => "direct".into(),
                Err(error) => format!("{error:#}"),
            };
            assert!(found.starts_with(expected), "{variables}: {found}");
        }
    }
}
