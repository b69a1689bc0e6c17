//! A bucket's URL, by the rules of restic's S3 library.

use std::sync::LazyLock;

use regex::Regex;

/// Servers without regions accept it, and any server accepts it for the question where a bucket is.
pub const FIRST_REGION: &str = "us-east-1";

const REGION: &str = r"[a-z]{2,4}(?:-[a-z]+)+-\d+";
/// The providers that get the bucket in the host name.
const VIRTUAL_HOSTS: [&str; 4] = [".amazonaws.com", ".amazonaws.com.cn", "storage.googleapis.com", ".aliyuncs.com"];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    /// The scheme, the host and the port.
    pub endpoint: String,
    pub bucket: String,
}

impl Address {
    fn scheme_and_host(&self) -> (&str, &str) {
        let (scheme, host) = self.endpoint.split_once("://").unwrap_or(("https", &self.endpoint));
        (scheme, host.strip_suffix(if scheme == "https" { ":443" } else { ":80" }).unwrap_or(host))
    }

    /// As in `s3.eu-west-1.amazonaws.com`, which other providers follow.
    pub fn region_in_name(&self) -> Option<String> {
        static NAMED: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(&format!(r"(?:^|\.)s3(?:-fips)?[.-](?:dualstack\.)?({REGION})\.")).unwrap());
        Some(NAMED.captures(self.scheme_and_host().1)?[1].into())
    }

    /// Without a slash at its end.
    pub fn url(&self, region: &str) -> String {
        static PUBLIC_AWS: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(&format!(r"^s3(?:-external-1|[.-](?:dualstack\.)?{REGION})?\.(amazonaws\.com(?:\.cn)?)$"))
                .unwrap()
        });
        let ((scheme, host), bucket) = (self.scheme_and_host(), &self.bucket);
        // Only these names have IPv6 addresses, and a firewall that lets restic out knows them.
        let host = PUBLIC_AWS.captures(host).map_or(host.into(), |aws| format!("s3.dualstack.{region}.{}", &aws[1]));
        let is_provider = VIRTUAL_HOSTS.iter().any(|domain| host.ends_with(domain)) && !host.contains(".elb.");
        // A wildcard certificate covers one label.
        if is_provider && !(scheme == "https" && bucket.contains('.')) {
            format!("{scheme}://{bucket}.{host}")
        } else {
            format!("{scheme}://{host}/{bucket}")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(host: &str, bucket: &str) -> Address {
        Address { endpoint: format!("https://{host}"), bucket: bucket.into() }
    }

    #[test]
    fn the_region_is_read_from_the_endpoint() {
        for (host, region) in [
            ("s3.eu-west-1.amazonaws.com", Some("eu-west-1")),
            ("s3-us-gov-west-1.amazonaws.com", Some("us-gov-west-1")),
            ("s3-fips.dualstack.us-east-2.amazonaws.com", Some("us-east-2")),
            ("bucket.vpce-1a-2b.s3.eu-north-1.vpce.amazonaws.com", Some("eu-north-1")),
            ("s3.us-west-002.backblazeb2.com", Some("us-west-002")),
            ("s3.amazonaws.com", None),
            ("s3.example.com", None),
        ] {
            assert_eq!(address(host, "b").region_in_name().as_deref(), region, "{host}");
        }
    }

    #[test]
    fn a_bucket_has_the_url_that_restic_gives_it() {
        for (host, bucket, url) in [
            ("s3.amazonaws.com", "b", "b.s3.dualstack.eu-west-1.amazonaws.com"),
            ("s3.us-east-2.amazonaws.com:443", "b.c", "s3.dualstack.eu-west-1.amazonaws.com/b.c"),
            ("s3-fips.eu-west-1.amazonaws.com", "b", "b.s3-fips.eu-west-1.amazonaws.com"),
            ("oss-eu-west-1.aliyuncs.com", "b", "b.oss-eu-west-1.aliyuncs.com"),
            ("storage.googleapis.com", "b", "b.storage.googleapis.com"),
            ("minio.eu-west-1.elb.amazonaws.com", "b", "minio.eu-west-1.elb.amazonaws.com/b"),
            ("[::1]:9000", "b", "[::1]:9000/b"),
        ] {
            assert_eq!(address(host, bucket).url("eu-west-1"), format!("https://{url}"));
        }
    }
}
