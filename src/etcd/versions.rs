//! etcd's own rules for going from one version to another.

use super::{Cluster, Member};
use crate::config::Version;

/// By its upgrade guides: the release that every member must have reached before any goes on to the next minor.
/// From an older 3.5, removed members can come back.
const LAST_STOPS: [Version; 2] = [Version::new(3, 5, 32), Version::new(3, 6, 11)];

pub fn last_stop(minor: u32) -> Option<Version> {
    LAST_STOPS.into_iter().find(|stop| stop.minor == minor)
}

/// The version that the cluster must reach first, if it cannot go straight from `oldest` to `wanted`.
pub fn stop_between(oldest: Version, wanted: Version) -> Option<Version> {
    let stop_of = |minor| last_stop(minor).unwrap_or(Version::new(oldest.major, minor, 0));
    match wanted.minor.saturating_sub(oldest.minor) {
        0 => None,
        _ if oldest < stop_of(oldest.minor) => Some(stop_of(oldest.minor)),
        1 => None,
        _ => Some(stop_of(oldest.minor + 1)),
    }
}

/// Whether the cluster has moved past that version's minor, or is about to. A member that ran the new minor for a moment
/// and then died has been enough for the others to move.
pub fn has_left(cluster: &Cluster, old: Version) -> bool {
    let runs_newer = |member: &Member| member.status.as_ref().is_some_and(|status| status.version.minor > old.minor);
    cluster.members.iter().all(runs_newer)
        || cluster.statuses().any(|status| status.storage_version.is_some_and(|stored| stored.minor > old.minor))
}

pub fn config_line(version: Version) -> String {
    format!("etcd: {{imageTag: {}}}", version.etcd_tag())
}

/// The config's keys that hold etcd at a version on its way to `goal`.
///
/// etcd 3.7 does not start while its log has an entry of 3.5 after the last raft snapshot, so 3.6 takes snapshots often.
pub fn keys_of_stop(version: Version, goal: Version) -> serde_json::Value {
    let mut keys = serde_json::json!({"etcd": {"imageTag": version.etcd_tag()}});
    if version.minor == 6 && goal.minor > 6 {
        keys["etcd"]["extraArgs"]["snapshot-count"] = "100".into();
    }
    keys
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_minor_is_left_once_all_run_the_next_or_any_has_raised_its_data() {
        for (states, upgraded, storage, left) in [
            ("Lss", 2, "3.5.0", false),
            ("Lss", 3, "3.5.0", true),
            ("Lsd", 2, "3.5.0", false),
            ("Lsd", 2, "3.6.0", true),
        ] {
            let mut cluster = Cluster::sketch(states);
            for status in cluster.members.iter_mut().filter_map(|member| member.status.as_mut()).take(upgraded) {
                (status.version, status.storage_version) = (Version::new(3, 6, 5), storage.parse().ok());
            }
            assert_eq!(has_left(&cluster, Version::new(3, 5, 32)), left, "{states} {upgraded} {storage}");
        }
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
