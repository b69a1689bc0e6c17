//! Which proxy a request goes through, by Go's rules, which restic follows.

use std::net::IpAddr;

use ipnet::IpNet;
use reqwest::Url;

use crate::backup::environment::Environment;

pub struct Proxies {
    http: Option<String>,
    https: Option<String>,
    exceptions: String,
}

impl Proxies {
    pub fn of(environment: &Environment) -> Self {
        let variable = |name: &str| environment.text(&[name, &name.to_lowercase()]);
        let exceptions = variable("NO_PROXY").unwrap_or_default().to_lowercase();
        Self { http: variable("HTTP_PROXY"), https: variable("HTTPS_PROXY"), exceptions }
    }

    pub fn for_url(&self, url: &Url) -> Option<String> {
        let proxy = if url.scheme() == "https" { &self.https } else { &self.http }.as_ref()?;
        let (host, port) = (url.host_str()?.trim_matches(['[', ']']), url.port_or_known_default()?);
        let is_loopback = host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback());
        if is_loopback || self.exceptions.split(',').any(|exception| covers(exception.trim(), host, port)) {
            return None;
        }
        Some(if proxy.contains("://") { proxy.clone() } else { format!("http://{proxy}") })
    }
}

fn covers(exception: &str, host: &str, port: u16) -> bool {
    let name = match exception.strip_suffix(&format!(":{port}")) {
        Some(name) if exception.parse::<IpAddr>().is_err() => name.trim_matches(['[', ']']),
        _ => exception,
    };
    if let Ok(address) = host.parse::<IpAddr>() {
        return name == "*"
            || name.parse() == Ok(address)
            || name.parse().is_ok_and(|net: IpNet| net.contains(&address));
    }
    match name.strip_prefix("*.").or(name.strip_prefix('.')) {
        Some(domain) => host.ends_with(&format!(".{domain}")),
        None => name == "*" || host == name || (!name.is_empty() && host.ends_with(&format!(".{name}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proxy_is_used_where_restic_uses_it() {
        for (url, exceptions, is_proxied) in [
            ("https://s3.test/b", "", true),
            // As a role's credentials are fetched.
            ("http://192.0.2.1/credentials", "", false),
            ("https://localhost:9000", "", false),
            ("https://[::1]:9000", "", false),
            ("https://s3.test", "*", false),
            ("https://s3.test", "other, test", false),
            ("https://s3.test", "3.test", true),
            ("https://s3.test", ".s3.test", true),
            ("https://b.s3.test", "*.s3.test", false),
            ("https://s3.test:9000", "s3.test:9000", false),
            ("https://s3.test", "s3.test:9000", true),
            ("https://192.0.2.1", "192.0.2.0/24", false),
            ("https://192.0.2.1", "2.1", true),
            ("https://[2001:db8::1]", "[2001:db8::1]:443", false),
        ] {
            let proxies =
                Proxies { http: None, https: Some("me:pw@proxy.test:3128".into()), exceptions: exceptions.into() };
            let expected = is_proxied.then_some("http://me:pw@proxy.test:3128");
            assert_eq!(proxies.for_url(&url.parse().unwrap()).as_deref(), expected, "{url} {exceptions}");
        }
    }
}
