//! The HTTP proxy that the host's owner has set for all logins. Services do not get it by themselves.

use std::collections::BTreeMap;

use anyhow::Result;

use super::Host;

#[derive(Debug, PartialEq)]
pub struct Proxy {
    /// By their names in capitals.
    variables: BTreeMap<String, String>,
}

impl Proxy {
    pub const FILE: &str = "/etc/environment";

    pub fn of(host: &Host) -> Result<Option<Self>> {
        Ok(host.read(Self::FILE)?.and_then(|file| Self::parse(&String::from_utf8_lossy(&file.content))))
    }

    fn parse(text: &str) -> Option<Self> {
        let variable = |line: &str| {
            let (name, value) = line.trim().trim_start_matches("export ").split_once('=')?;
            let (name, value) = (name.trim().to_uppercase(), value.trim().trim_matches(['"', '\'']));
            let is_meant = matches!(&*name, "HTTP_PROXY" | "HTTPS_PROXY" | "NO_PROXY") && !value.is_empty();
            is_meant.then(|| (name, value.to_owned()))
        };
        let variables = BTreeMap::from_iter(text.lines().filter_map(variable));
        variables.keys().any(|name| name.starts_with("HTTP")).then_some(Self { variables })
    }

    /// For systemd's `EnvironmentFile`, with more hosts and subnets that are reached directly.
    pub fn environment_file(mut self, direct: impl IntoIterator<Item = String>) -> String {
        let all = Vec::from_iter(self.variables.remove("NO_PROXY").into_iter().chain(direct));
        self.variables.insert("NO_PROXY".into(), all.join(","));
        self.variables.iter().map(|(name, value)| format!("{name}={}\n", serde_json::json!(value))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proxy_is_read_as_people_write_it() {
        let text = "PATH=/bin\r\n#http_proxy=old\nexport https_proxy=\"http://a:b%40@proxy:3128\"\r\nno_proxy='.corp'\nHTTP_PROXY=\n";
        let file = Proxy::parse(text).unwrap().environment_file(["10.96.0.0/12".into()]);
        assert_eq!(file, "HTTPS_PROXY=\"http://a:b%40@proxy:3128\"\nNO_PROXY=\".corp,10.96.0.0/12\"\n");
        assert_eq!(Proxy::parse("no_proxy=a"), None);
    }
}
