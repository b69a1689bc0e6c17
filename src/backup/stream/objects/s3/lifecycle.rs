//! Reads a bucket's lifecycle rules.

use super::request::element;

/// Whether a rule removes the old versions of every file in the folder of `key`.
pub fn expires_old_versions(rules: &str, key: &str) -> bool {
    let folder = key.trim_end_matches(|letter| letter != '/');
    rules.split("<Rule>").skip(1).any(|rule| {
        let is_for_some_files = ["Key", "ObjectSizeGreaterThan", "ObjectSizeLessThan"]
            .iter()
            .any(|filter| element(rule, filter).is_some_and(|value| value != "0"));
        element(rule, "Status") == Some("Enabled")
            && rule.contains("<NoncurrentVersionExpiration>")
            && folder.starts_with(element(rule, "Prefix").unwrap_or_default())
            && !is_for_some_files
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_enabled_rule_for_all_old_segments_counts() {
        let old = "<NoncurrentVersionExpiration><NoncurrentDays>7</NoncurrentDays></NoncurrentVersionExpiration>";
        for (status, filter, action, counts) in [
            ("Enabled", "<Filter/>", old, true),
            ("Enabled", "<Filter><Prefix></Prefix></Filter>", old, true),
            ("Enabled", "<Filter><Prefix>k8s/stream/</Prefix></Filter>", old, true),
            ("Enabled", "<Filter><Prefix>k8s/data/</Prefix></Filter>", old, false),
            ("Enabled", "<Filter><Tag><Key>a</Key><Value>b</Value></Tag></Filter>", old, false),
            ("Disabled", "<Filter/>", old, false),
            ("Enabled", "<Filter/>", "<Expiration><Days>7</Days></Expiration>", false),
        ] {
            let rules = format!("<Rules><Rule><Status>{status}</Status>{filter}{action}</Rule></Rules>");
            assert_eq!(expires_old_versions(&rules, "k8s/stream/prod/probe.tmp"), counts, "{rules}");
        }
    }
}
