//! What the log of a member that has exited says about its data.

/// What etcd, raft and bbolt say of files that are damaged.
const DAMAGE: [&str; 22] = [
    // The write-ahead log
    "crc mismatch",
    "wal: file not found",
    "wal: max entry size limit exceeded",
    "wal: snapshot mismatch",
    "wal: snapshot not found",
    "wal: slice bounds out of range",
    "failed to read wal, cannot be repaired",
    "was the raft log corrupted, truncated, or lost?",
    "state.commit",
    "applied(",
    // The database
    "failed to recover v3 backend from snapshot",
    "invalid database",
    "checksum error",
    "file size too small",
    "page expected to be",
    "invalid page type",
    "invalid freelist page",
    "failed to get all reachable pages",
    "already freed",
    "failed to unmarshal mvccpb.keyvalue",
    "range failed to find revision pair",
    // The check of its hash, as it starts
    "found data inconsistency with peers",
];
/// With these the same words can come from a file that is whole.
const OTHER_CAUSES: [&str; 6] = [
    "no space left",
    "quota exceeded",
    "cannot allocate memory",
    "out of memory",
    "permission denied",
    "read-only file system",
];

/// The words that show damage. A warning does not count, since etcd mends a torn end of its log by itself.
pub fn damage(log: &str) -> Option<&'static str> {
    let log = log.to_lowercase();
    let is_fatal = |line: &&str| {
        line.starts_with("panic: ") || ["\"level\":\"fatal\"", "\"level\":\"panic\""].iter().any(|it| line.contains(it))
    };
    let found = log.lines().filter(is_fatal).find_map(|line| DAMAGE.into_iter().find(|words| line.contains(words)));
    found.filter(|_| !OTHER_CAUSES.iter().any(|words| log.contains(words)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_fatal_line_about_the_data_is_damage() {
        for (log, is_damage) in [
            ("panic: assertion failed: Page expected to be: 9, but self identifies as 0", true),
            (
                r#"{"level":"panic","msg":"tocommit(9) is out of range. Was the raft log corrupted, truncated, or lost?"}"#,
                true,
            ),
            (r#"{"level":"fatal","msg":"discovery failed","error":"walpb: crc mismatch"}"#, true),
            (r#"{"level":"warn","error":"walpb: crc mismatch"}"#, false),
            (
                r#"{"level":"fatal","msg":"failed to read WAL, cannot be repaired","error":"no space left on device"}"#,
                false,
            ),
            ("flag provided but not defined: -bad", false),
            ("fatal error: runtime: out of memory", false),
            (r#"{"level":"fatal","error":"the member has been permanently removed from the cluster"}"#, false),
        ] {
            assert_eq!(damage(log).is_some(), is_damage, "{log}");
        }
    }
}
