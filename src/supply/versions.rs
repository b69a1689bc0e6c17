//! Which versions of the other programs go with each Kubernetes minor, and how long their makers support them.

use std::fmt;

use jiff::civil::{Date, date};

use crate::config::Version;

/// What `apply` and `bundle` take unless `downloads` names another version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Programs {
    pub containerd: Version,
    pub runc: Version,
    pub cni_plugins: Version,
    pub restic: Version,
    pub helm: Version,
}

struct Row {
    minor: u32,
    /// Of the release that is tested.
    patch: u32,
    /// The oldest series that containerd's RELEASES.md pairs with this minor.
    oldest_containerd: Series,
    programs: Programs,
}

/// The first two numbers of a version.
type Series = (u32, u32);

/// containerd 2.3 is the series with long-term support.
const CURRENT: Programs = Programs {
    containerd: Version::new(2, 3, 8),
    runc: Version::new(1, 5, 4),
    cni_plugins: Version::new(1, 9, 1),
    restic: Version::new(0, 19, 1),
    helm: Version::new(3, 22, 2),
};

const TABLE: [Row; 7] = [
    Row { minor: 31, patch: 4, oldest_containerd: (1, 6), programs: CURRENT },
    Row { minor: 32, patch: 3, oldest_containerd: (1, 6), programs: CURRENT },
    Row { minor: 33, patch: 4, oldest_containerd: (1, 6), programs: CURRENT },
    Row { minor: 34, patch: 3, oldest_containerd: (1, 6), programs: CURRENT },
    Row { minor: 35, patch: 4, oldest_containerd: (1, 7), programs: CURRENT },
    Row { minor: 36, patch: 3, oldest_containerd: (2, 2), programs: CURRENT },
    Row { minor: 37, patch: 2, oldest_containerd: (2, 3), programs: CURRENT },
];

/// The last day of support, by containerd's RELEASES.md. The first entry also stands for all older series.
const CONTAINERD_SUPPORT: [(Series, Date); 6] = [
    ((1, 6), date(2025, 8, 23)),
    ((1, 7), date(2026, 9, 30)),
    ((2, 0), date(2027, 3, 31)),
    ((2, 1), date(2026, 7, 3)),
    ((2, 2), date(2026, 11, 6)),
    ((2, 3), date(2028, 4, 30)),
];

/// A minor that the table lacks gets the nearest row.
fn row(minor: u32) -> &'static Row {
    TABLE.iter().rfind(|row| row.minor <= minor).unwrap_or(&TABLE[0])
}

/// The release by which `apply` passes through a minor.
pub fn release_for(minor: u32) -> Version {
    Version::new(1, minor, TABLE.iter().find(|row| row.minor == minor).map_or(0, |row| row.patch))
}

pub fn programs_for(kubernetes: Version) -> Programs {
    row(kubernetes.minor).programs
}

/// Why a container runtime should be upgraded. Its text goes after the runtime's name and version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outdated {
    EndOfLife { since: Date },
    TooOldFor { kubernetes_minor: u32, needs: Series },
}

impl fmt::Display for Outdated {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::EndOfLife { since } => write!(f, "has had no security fixes since {since}"),
            Self::TooOldFor { kubernetes_minor, needs: (major, minor) } => {
                write!(f, "is too old for Kubernetes 1.{kubernetes_minor}, which needs {major}.{minor} or later")
            }
        }
    }
}

/// Judges a runtime by the name and the version that it gives through the CRI, on a host that runs `kubernetes`.
///
/// Nothing is known of other runtimes than containerd, or of series that are newer than this build.
pub fn outdated(runtime: &str, version: &str, kubernetes: Version, today: Date) -> Vec<Outdated> {
    // Debian's is `1.7.24~ds1`.
    let version = version.split('~').next().and_then(|text| text.parse::<Version>().ok());
    let Some(version) = version.filter(|_| runtime == "containerd") else { return Vec::new() };
    let series = (version.major, version.minor);
    let last_day = CONTAINERD_SUPPORT.iter().find(|(listed, _)| series <= *listed).map(|(_, day)| *day);
    let end_of_life = last_day.filter(|day| *day < today).map(|since| Outdated::EndOfLife { since });
    let too_old = [kubernetes.minor, kubernetes.minor.saturating_add(1)].into_iter().find_map(|kubernetes_minor| {
        let needs = row(kubernetes_minor).oldest_containerd;
        (series < needs).then_some(Outdated::TooOldFor { kubernetes_minor, needs })
    });
    end_of_life.into_iter().chain(too_old).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const TODAY: Date = date(2027, 1, 3);

    #[test]
    fn a_runtime_is_judged_by_the_date_and_by_the_next_minor() {
        let too_old =
            |minor: u32, needs: &str| format!("is too old for Kubernetes 1.{minor}, which needs {needs} or later");
        let ended = |day: &str| format!("has had no security fixes since {day}");
        for (version, minor, today, expected) in [
            ("v2.3.8", 37, TODAY, vec![]),
            ("v2.3.8", 37, date(2028, 4, 30), vec![]),
            ("v2.3.8", 37, date(2028, 5, 1), vec![ended("2028-04-30")]),
            ("v2.1.4", 34, TODAY, vec![ended("2026-07-03")]),
            ("v2.1.4", 35, TODAY, vec![ended("2026-07-03"), too_old(36, "2.2")]),
            ("2.0.7+unknown", 34, TODAY, vec![]),
            ("2.0.7", 37, TODAY, vec![too_old(37, "2.3")]),
            ("1.7.24~ds1", 33, TODAY, vec![ended("2026-09-30")]),
            ("1.4.13", 33, TODAY, vec![ended("2025-08-23"), too_old(33, "1.6")]),
            ("v3.0.0", 45, date(2035, 1, 1), vec![]),
            ("unknown", 37, TODAY, vec![]),
        ] {
            let found = outdated("containerd", version, Version::new(1, minor, 0), today);
            assert_eq!(Vec::from_iter(found.iter().map(Outdated::to_string)), expected, "{version} on 1.{minor}");
        }
        assert_eq!(outdated("cri-o", "1.33.0", Version::new(1, 37, 0), TODAY), []);
    }

    #[test]
    fn no_default_is_outdated_and_the_lab_the_image_and_the_manual_have_the_same() {
        let read = |path: &str| std::fs::read_to_string(format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))).unwrap();
        let (mirror, image, manual) = (read("scripts/harness/mirror.py"), read("Dockerfile"), read("docs/config.md"));
        for Row { minor, programs, .. } in TABLE {
            let Programs { containerd, runc, cni_plugins, restic, helm } = programs;
            assert_eq!(outdated("containerd", &containerd.to_string(), Version::new(1, minor, 0), TODAY), []);
            for (part, version) in
                [("containerd", containerd), ("runc", runc), ("cni", cni_plugins), ("restic", restic), ("helm", helm)]
            {
                let version = &version.to_string()[1..];
                assert!(mirror.contains(&format!("\"{part}-{version}\"")) && manual.contains(version), "{part}");
                let argument = format!("ARG {}_VERSION=", part.to_uppercase());
                assert_eq!(image.contains(&argument), image.contains(&format!("{argument}{version}\n")), "{part}");
            }
        }
    }
}
