//! restic's locations, for the backends that the agent also writes to directly.

use std::path::PathBuf;

use percent_encoding::percent_decode_str;

/// A file that every restic repository has.
pub const CONFIG: &str = "config";

/// Whether a place must hold a repository already.
#[derive(Clone, Copy, PartialEq)]
pub enum Presence {
    Required,
    Optional,
}

#[derive(Debug, PartialEq)]
pub enum Location {
    Folder(PathBuf),
    S3 { endpoint: String, bucket: String, prefix: String },
    Sftp { user: Option<String>, host: String, port: Option<String>, folder: String },
    Other,
}

fn decoded(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into()
}

impl Location {
    /// Of a location that is no folder.
    pub fn parse(text: &str) -> Self {
        let parsed = match text.split_once(':') {
            Some(("s3", rest)) => s3(rest),
            Some(("sftp", rest)) => sftp(rest),
            _ => None,
        };
        parsed.unwrap_or(Self::Other)
    }
}

fn s3(text: &str) -> Option<Location> {
    let (scheme, rest) = match text.split_once("://") {
        Some((scheme, rest)) => (scheme, decoded(rest)),
        None => ("https", text.trim_start_matches("//").into()),
    };
    let mut parts = rest.split('/').filter(|part| !["", "."].contains(part));
    let (endpoint, bucket) = (format!("{scheme}://{}", parts.next()?), parts.next()?.into());
    let mut folders = Vec::new();
    for part in parts {
        match part {
            ".." => _ = folders.pop(),
            _ => folders.push(part),
        }
    }
    Some(Location::S3 { endpoint, bucket, prefix: folders.join("/") })
}

fn sftp(text: &str) -> Option<Location> {
    let url = text.strip_prefix("//");
    let (authority, folder) = url.map_or(text.split_once(':'), |url| url.split_once('/'))?;
    let (user, host) = authority.rsplit_once('@').map_or((None, authority), |(user, host)| (Some(user), host));
    let port = host.rsplit_once(':').filter(|(_, port)| !port.ends_with(']'));
    let (host, port) = port.map_or((host, None), |(host, port)| (host, Some(port.into())));
    let plain = |text: &str| if url.is_some() { decoded(text) } else { text.into() };
    let folder = plain(if folder.is_empty() { "." } else { folder });
    Some(Location::Sftp { user: user.map(plain), host: host.trim_matches(['[', ']']).into(), port, folder })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn locations_mean_what_they_mean_to_restic() {
        for (text, expected) in [
            ("s3:s3.amazonaws.com/bucket", "https://s3.amazonaws.com bucket "),
            ("s3://s3.test/bucket/a//c/../b/", "https://s3.test bucket a/b"),
            ("s3:http://[::1]:9000/bucket/a%20b", "http://[::1]:9000 bucket a b"),
            ("s3:https://s3.test", "other"),
            ("sftp:me@host:/srv/a:b", "me host - /srv/a:b"),
            ("sftp:me@domain@host:repo", "me@domain host - repo"),
            ("sftp:host:", "- host - ."),
            ("sftp://me@[::1]:2222//srv/a%20b", "me ::1 2222 /srv/a b"),
            ("sftp://[::1]/repo", "- ::1 - repo"),
            ("rest:https://host/", "other"),
        ] {
            let or_dash = |text: Option<String>| text.unwrap_or("-".into());
            let found = match Location::parse(text) {
                Location::S3 { endpoint, bucket, prefix } => [endpoint, bucket, prefix].join(" "),
                Location::Sftp { user, host, port, folder } => [or_dash(user), host, or_dash(port), folder].join(" "),
                _ => "other".into(),
            };
            assert_eq!(found, expected, "{text}");
        }
    }
}
