//! etcd's own rules for going from one version to another.

use crate::config::Version;

/// By its upgrade guides: the release that every member must have reached before any goes on to the next minor.
/// From an older 3.5, removed members can come back.
const LAST_STOPS: [Version; 2] = [Version::new(3, 5, 32), Version::new(3, 6, 11)];

/// The version that the cluster must reach first, if it cannot go straight from `oldest` to `wanted`.
pub fn stop_between(oldest: Version, wanted: Version) -> Option<Version> {
    let stop_of =
        |minor| LAST_STOPS.into_iter().find(|stop| stop.minor == minor).unwrap_or(Version::new(oldest.major, minor, 0));
    match wanted.minor.saturating_sub(oldest.minor) {
        0 => None,
        _ if oldest < stop_of(oldest.minor) => Some(stop_of(oldest.minor)),
        1 => None,
        _ => Some(stop_of(oldest.minor + 1)),
    }
}

/// kubeadm 1.36 gives every etcd the flags of 3.6, and 3.7 has dropped the experimental ones.
pub fn lacks_flag(version: Version, flag: &str) -> bool {
    match flag {
        "feature-gates" | "watch-progress-notify-interval" => version < Version::new(3, 6, 0),
        _ => flag.starts_with("experimental-") && version >= Version::new(3, 7, 0),
    }
}

pub fn config_line(Version { major, minor, patch }: Version) -> String {
    format!("etcd: {{imageTag: {major}.{minor}.{patch}-0}}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_come_and_go_with_the_minors() {
        let lacked = |flag| [5, 6, 7].map(|minor| lacks_flag(Version::new(3, minor, 1), flag));
        assert_eq!(lacked("feature-gates"), [true, false, false]);
        assert_eq!(lacked("experimental-initial-corrupt-check"), [false, false, true]);
        assert_eq!(lacked("name"), [false; 3]);
    }

    #[test]
    fn a_new_minor_needs_the_last_stop_of_the_one_before() {
        for (oldest, wanted, stop) in [
            ("3.5.16", "3.5.30", None),
            ("3.5.21", "3.6.5", Some("3.5.32")),
            ("3.5.32", "3.6.5", None),
            ("3.5.32", "3.7.0", Some("3.6.11")),
            ("3.6.5", "3.7.0", Some("3.6.11")),
            ("3.7.1", "3.8.0", None),
        ] {
            assert_eq!(
                stop_between(oldest.parse().unwrap(), wanted.parse().unwrap()),
                stop.map(|stop| stop.parse().unwrap())
            );
        }
    }
}
