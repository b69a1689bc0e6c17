//! The flags that came and went with the minors. A program does not start with a flag that it does not know.

use std::sync::LazyLock;

use regex::Regex;

use crate::config::Version;

/// Lines of `PROGRAM added|removed MINOR FLAG`. `scripts/flag-history` prints it from the real programs.
const HISTORY: &str = include_str!("flag-history.txt");

/// Whether that version of the program is known not to have the flag.
pub fn lacks(program: &str, version: Version, flag: &str) -> bool {
    // Also those that no help text lists.
    if program == "etcd" && version >= Version::new(3, 7, 0) && flag.starts_with("experimental-") {
        return true;
    }
    HISTORY.lines().any(|line| {
        let [of, change, minor, name] = line.split(' ').collect::<Vec<_>>()[..] else { return false };
        let Ok(since) = format!("{minor}.0").parse::<Version>() else { return false };
        of == program && name == flag && (version >= since) == (change == "removed")
    })
}

/// What that version has in place of a flag that it lacks. etcd 3.6 dropped the prefix `experimental-` from many.
pub fn renamed(program: &str, version: Version, flag: &str) -> Option<String> {
    let other = flag.strip_prefix("experimental-").map_or_else(|| format!("experimental-{flag}"), String::from);
    let is_known = HISTORY.lines().any(|line| line.starts_with(program) && line.ends_with(&format!(" {other}")));
    (is_known && !lacks(program, version, &other)).then_some(other)
}

static FLAG: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#" ?--([a-zA-Z][\w-]*)(?:=([^\s"']*))?"#).expect("a valid pattern"));

/// The names and values of the flags in an environment file or a service's definition.
pub fn mentioned(text: &str) -> Vec<(String, Option<String>)> {
    let lines = text.lines().filter(|line| !line.trim_start().starts_with(['#', ';']));
    let flags = lines.flat_map(|line| FLAG.captures_iter(line));
    flags.map(|flag| (flag[1].to_owned(), flag.get(2).map(|value| value.as_str().to_owned()))).collect()
}

/// `kubeadm-flags.env` without what that kubelet would not start with.
pub fn kubelet_flags_for(version: Version, text: &str) -> String {
    let kept = |flag: &regex::Captures| if lacks("kubelet", version, &flag[1]) { "" } else { &flag[0] }.to_owned();
    FLAG.replace_all(text, kept).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_come_and_go_with_the_minors() {
        for (program, flag, lacking) in [
            ("etcd", "name", ""),
            ("etcd", "feature-gates", "3.5"),
            ("etcd", "enable-v2", "3.6 3.7"),
            ("etcd", "proxy", "3.6 3.7"),
            ("etcd", "experimental-enable-v2v3", "3.6 3.7"),
            ("etcd", "experimental-initial-corrupt-check", "3.7"),
            ("kubelet", "pod-infra-container-image", "1.35 1.37 1.38"),
            ("kubelet", "container-hints", "1.37 1.38"),
            ("kube-scheduler", "container-hints", ""),
        ] {
            let minors = if program == "etcd" { &["3.5", "3.6", "3.7"][..] } else { &["1.34", "1.35", "1.37", "1.38"] };
            let found = minors.iter().filter(|minor| lacks(program, format!("{minor}.1").parse().unwrap(), flag));
            assert_eq!(found.copied().collect::<Vec<_>>().join(" "), lacking, "{program} --{flag}");
        }
    }

    #[test]
    fn a_renamed_flag_is_found_in_both_directions() {
        let (old, new) = ("experimental-compaction-batch-limit", "compaction-batch-limit");
        assert_eq!(renamed("etcd", Version::new(3, 7, 0), old).as_deref(), Some(new));
        assert_eq!(renamed("etcd", Version::new(3, 5, 16), new).as_deref(), Some(old));
        assert_eq!(renamed("etcd", Version::new(3, 7, 0), "experimental-enable-v2v3"), None);
    }

    #[test]
    fn a_kubelets_flags_are_read_without_comments_and_written_without_removed_ones() {
        let text = "# --old\nKUBELET_EXTRA_ARGS='--a=1 --b'\n";
        assert_eq!(mentioned(text), [("a".into(), Some("1".into())), ("b".into(), None)]);

        let flags = r#"KUBELET_KUBEADM_ARGS="--node-ip=::1 --pod-infra-container-image=example.org/pause:3.10""#;
        assert_eq!(kubelet_flags_for(Version::new(1, 34, 3), flags), flags);
        assert_eq!(kubelet_flags_for(Version::new(1, 35, 0), flags), r#"KUBELET_KUBEADM_ARGS="--node-ip=::1""#);
    }
}
