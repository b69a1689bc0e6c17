//! Single values, each checked as it is read.

use std::{
    fmt,
    net::{IpAddr, Ipv6Addr},
    path::{Component, Path, PathBuf},
    str::FromStr,
    time::Duration,
};

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Endpoint, Role, Version, paths};

pub const DEFAULT_API_PORT: u16 = 6443;
pub const OLDEST_KUBERNETES: Version = Version::new(1, 31, 0);
/// The first whose exit codes tell a missing repository, a locked one and a wrong password apart.
pub const OLDEST_RESTIC: Version = Version::new(0, 17, 1);
/// The first with `--bump-revision`.
pub const OLDEST_ETCDUTL: Version = Version::new(3, 5, 10);

/// Takes `90s`, `10m`, `2h`, `365d` and sums such as `1h30m`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    const CENTURY: u64 = 36_600 * 86_400;
    let seconds = |part: &str| {
        let units = [('s', 1), ('m', 60), ('h', 3_600), ('d', 86_400)];
        let (number, unit) = units.iter().find_map(|&(letter, unit)| Some((part.strip_suffix(letter)?, unit)))?;
        Some(number.trim().parse::<u64>().ok()?.saturating_mul(unit))
    };
    let mut parts = text.trim().split_inclusive(char::is_alphabetic);
    match parts.try_fold(0, |sum: u64, part| Some(sum.saturating_add(seconds(part)?))) {
        Some(total) if total > CENTURY => Err(format!("`{text}` is more than 100 years")),
        Some(total) if !text.trim().is_empty() => Ok(Duration::from_secs(total)),
        _ => Err(format!("expected a duration such as 90s, 10m, 2h or 365d, found `{text}`")),
    }
}

pub(super) fn parse_port(text: &str) -> Result<u16, String> {
    text.parse().ok().filter(|port| *port > 0).ok_or_else(|| format!("expected a port from 1 to 65535, found `{text}`"))
}

/// Whether the text has only letters, digits and `inner`, with a letter or digit at each end.
fn is_word(text: &str, inner: &str, longest: usize) -> bool {
    let edge = |c: char| c.is_ascii_alphanumeric();
    text.len() <= longest
        && text.starts_with(edge)
        && text.ends_with(edge)
        && text.chars().all(|c| edge(c) || inner.contains(c))
}

fn is_dns_name(text: &str) -> bool {
    // Digits and dots alone are a mistyped address.
    text.len() <= 253
        && text.split('.').all(|label| is_word(label, "-", 63))
        && !(text.contains('.') && text.chars().all(|c| c.is_ascii_digit() || c == '.'))
}

fn dns_name(text: &str) -> Option<String> {
    let name = text.strip_suffix('.').unwrap_or(text);
    is_dns_name(name).then(|| name.to_ascii_lowercase())
}

fn host(text: &str) -> Option<String> {
    text.parse::<IpAddr>().ok().map(|address| address.to_string()).or_else(|| dns_name(text))
}

fn is_label_key(text: &str) -> bool {
    match text.split_once('/') {
        Some((prefix, name)) => dns_name(prefix).as_deref() == Some(prefix) && is_word(name, "-_.", 63),
        None => is_word(text, "-_.", 63),
    }
}

fn host_path(text: &str) -> Option<PathBuf> {
    let path = Path::new(text);
    let is_plain = path.components().all(|part| part != Component::ParentDir) && !text.contains(char::is_control);
    (path.is_absolute() && path.file_name().is_some() && is_plain).then(|| path.components().collect())
}

/// Where a host has it. A relative path is that of a file beside the config.
pub(super) fn source_path(text: &str) -> Option<PathBuf> {
    let is_relative = !text.starts_with('/');
    if is_relative && (text.starts_with('~') || text.contains("://") || Path::new(text).file_name().is_none()) {
        return None;
    }
    host_path(Path::new(paths::CONFIG_FILES).join(text).to_str()?)
}

fn is_url(text: &str) -> bool {
    text.parse::<http::Uri>()
        .is_ok_and(|url| matches!(url.scheme_str(), Some("http" | "https")) && url.host().is_some())
}

fn release(text: &str) -> Result<(Version, String), String> {
    let version: Version = text.parse()?;
    if version < OLDEST_KUBERNETES {
        return Err(format!("`{text}` is too old; the oldest supported Kubernetes is {OLDEST_KUBERNETES}"));
    }
    let suffix = text.find(['-', '+']).map_or("", |at| &text[at..]);
    if !is_word(text, "-+._", 128) {
        return Err(format!("`{text}` cannot be an image's tag"));
    }
    Ok((version, format!("{version}{suffix}")))
}

/// Defines a type that is made from text, either by a function or by a test and the words for what passes it.
macro_rules! value {
    ($name:ident($inner:ty), $parse:expr) => {
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        #[serde(try_from = "String")]
        pub struct $name(pub $inner);

        impl TryFrom<String> for $name {
            type Error = String;

            fn try_from(text: String) -> Result<Self, String> {
                let parse: fn(&str) -> Result<$inner, String> = $parse;
                parse(&text).map(Self)
            }
        }

        impl JsonSchema for $name {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!({"type": ["string", "number", "boolean"]})
            }
        }
    };
    ($name:ident($inner:ty), $expected:literal, $parse:expr) => {
        value!($name($inner), |text| {
            let parse: fn(&str) -> Option<$inner> = $parse;
            parse(text).ok_or_else(|| format!("expected {}, found `{}`", $expected, text.escape_debug()))
        });
    };
    ($name:ident, $expected:literal, $test:expr) => {
        value!($name(String), $expected, |text| {
            let test: fn(&str) -> bool = $test;
            test(text).then(|| text.into())
        });
    };
}

value!(Text(String), |text| Ok(text.into()));
value!(Span(Duration), parse_duration);
value!(SpanOrOff(Option<Duration>), |text| if text == "off" { Ok(None) } else { parse_duration(text).map(Some) });
value!(PortOrOff(Option<u16>), |text| if text == "off" { Ok(None) } else { parse_port(text).map(Some) });
value!(Release((Version, String)), release);
value!(HostPort((String, u16)), |text| text.parse().map(|Endpoint { host, port }| (host, port)));
value!(DnsName(String), "a DNS name of letters, digits, `-` and `.`", dns_name);
value!(HostName(String), "a DNS name or an IP address", host);
value!(San(String), "a DNS name or an IP address", |text| match text.strip_prefix("*.") {
    Some(domain) => dns_name(domain).map(|domain| format!("*.{domain}")),
    None => host(text),
});
value!(Address(IpAddr), "an IP address of the host that others can reach", |text| {
    text.parse().ok().filter(|ip: &IpAddr| !ip.is_loopback() && !ip.is_unspecified() && !ip.is_multicast())
});
value!(Subnets(Vec<IpNet>), "a subnet such as 10.244.0.0/16", |text| {
    text.split(',').map(|subnet| subnet.trim().parse().ok()).collect()
});
value!(HostPath(PathBuf), "an absolute path without `..`", host_path);
value!(
    SourcePath(PathBuf),
    "a path without `..`: an absolute one on the hosts, or one relative to the config",
    source_path
);
value!(Socket(PathBuf), "a socket's absolute path", |text| host_path(text.strip_prefix("unix://").unwrap_or(text)));
value!(Mode(u32), "an octal mode such as 0644", |text| {
    u32::from_str_radix(text.trim_start_matches("0o"), 8).ok().filter(|mode| *mode <= 0o777)
});
value!(Sha256(String), "64 hexadecimal digits", |text| {
    let digits = text.strip_prefix("sha256:").unwrap_or(text);
    (digits.len() == 64 && digits.chars().all(|c| c.is_ascii_hexdigit())).then(|| digits.to_ascii_lowercase())
});
// A URL may hold a password, so the message does not repeat it.
value!(Url(String), |text| is_url(text).then(|| text.into()).ok_or("expected an http:// or https:// URL".into()));
value!(ListenAddress(std::net::SocketAddr), "an address with a port, such as 0.0.0.0:9479 or [::]:9479", |text| {
    text.parse().ok().filter(|address: &std::net::SocketAddr| address.port() > 0)
});
value!(TimeOfDay(jiff::civil::Time), "a time of day such as 02:30", |text| {
    jiff::civil::Time::strptime("%H:%M", text.trim()).ok()
});
value!(Day(i8), "a day of the week such as sat", |text| {
    let days = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];
    let word = text.trim().to_lowercase();
    days.iter().zip(1..).find(|(day, _)| word.len() >= 3 && day.starts_with(&word)).map(|(_, number)| number)
});
value!(Name, "a name of letters, digits, `-`, `_` and `.`", |text| is_word(text, "-_.", 253));
value!(ObjectName, "a name of lower-case letters, digits and `-`", |text| {
    is_word(text, "-", 63) && !text.contains(char::is_uppercase)
});
value!(Word, "a value without spaces", |text| {
    !text.is_empty() && !text.contains(|c: char| c.is_whitespace() || c.is_control() || c == '"')
});
value!(Line, "one line of text", |text| !text.is_empty() && !text.contains(['\n', '\r', '\0']));
value!(Flag, "a flag's name without its dashes", |text| is_word(text, "-_.", 253));
value!(LabelKey, "a key such as example.org/name", is_label_key);
value!(LabelValue, "up to 63 letters, digits, `-`, `_` and `.`", |text| text.is_empty() || is_word(text, "-_.", 63));
value!(Sysctl, "a name such as vm.max_map_count", |text| is_word(text, "-_./", 253));
value!(Tag, "an image's tag", |text| is_word(text, "-_.", 128));
value!(Repository(String), "an image repository such as registry.example.org/k8s", |text| {
    let repository = text.trim_end_matches('/');
    (is_word(repository, "-_.:/", 253) && !repository.contains("://")).then(|| repository.into())
});
value!(RegistryName, "a registry as images name it, such as docker.io or registry.example.org:5000", |text| {
    let has_host = text.parse::<Endpoint>().is_ok() && !text.contains(|c: char| c == '/' || c.is_ascii_uppercase());
    has_host && (text.contains(['.', ':']) || text == "localhost")
});
// It may be a key by mistake, so the message does not repeat it.
value!(CaBundle(String), |text| {
    let is_certificate = |block: &pem::Pem| x509_parser::parse_x509_certificate(block.contents()).is_ok();
    let is_valid = pem::parse_many(text).is_ok_and(|blocks| !blocks.is_empty() && blocks.iter().all(is_certificate));
    is_valid.then(|| text.into()).ok_or("expected certificates in PEM, from -----BEGIN CERTIFICATE----- on".into())
});

/// Takes `host`, `host:port` and `[address]:port`, also as an `https://` URL.
impl FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let invalid =
            || format!("expected a host and port such as api.example.org:6443 or [fd00::1]:6443, found `{text}`");
        let bare = text.strip_prefix("https://").unwrap_or(text).trim_end_matches('/');
        if let Ok(address) = bare.parse::<Ipv6Addr>() {
            let is_ambiguous = bare.rsplit_once(':').is_some_and(|(front, _)| front.parse::<Ipv6Addr>().is_ok());
            return if is_ambiguous { Err(invalid()) } else { Ok(Self::new(address, DEFAULT_API_PORT)) };
        }
        let (name, port) = match bare.rsplit_once(':') {
            Some((name, port)) if !bare.ends_with(']') => (name, parse_port(port).map_err(|_| invalid())?),
            // A URL without a port means 443 to everything else.
            _ if text.starts_with("https://") => (bare, 443),
            _ => (bare, DEFAULT_API_PORT),
        };
        let name = match name.strip_prefix('[').and_then(|name| name.strip_suffix(']')) {
            Some(address) => address.parse::<Ipv6Addr>().ok().map(|address| address.to_string()),
            None => host(name).filter(|name| !name.contains(':')),
        };
        Ok(Self::new(name.ok_or_else(invalid)?, port))
    }
}

impl FromStr for Role {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "control-plane" | "controlPlane" => Ok(Self::ControlPlane),
            "worker" => Ok(Self::Worker),
            _ => Err(format!("expected control-plane or worker, found `{text}`")),
        }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::ControlPlane => "control-plane",
            Self::Worker => "worker",
        })
    }
}
