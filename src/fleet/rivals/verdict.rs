//! Which of two clusters is the later one.

/// Every restore and recovery raises the revision by at least this much. A cluster below it has never had one.
const RESTORED: i64 = 1_000_000_000;
/// More than a cluster writes while a host looks at both, so two clusters never both find the other to be later.
const LEAD: i64 = 1_000_000;
/// An API server does not say which etcd cluster it serves. Only a lead that writes cannot explain shows another one.
const LEAD_WITHOUT_ID: i64 = RESTORED / 2;

/// The etcd cluster of this host's data.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Own {
    pub id: u64,
    /// `None` if neither a member nor the disk can tell.
    pub revision: Option<i64>,
    pub has_quorum: bool,
}

/// Another etcd cluster that has come from the same Kubernetes cluster.
#[derive(Clone, Debug, PartialEq)]
pub struct Rival {
    /// `None` if only its API server has answered. Its revision is then at least `revision`.
    pub id: Option<u64>,
    pub revision: i64,
    pub has_quorum: bool,
    /// Of the members that answer, for a message.
    pub names: String,
    pub hosts: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    Alone,
    /// It is later and has quorum, so this host must fence itself.
    Successor(Rival),
    /// It is later, and has no quorum.
    LaterWithoutQuorum(Rival),
    /// Neither cluster is clearly the later one, so neither fences itself.
    Undecided(Rival),
    /// This host's cluster is later than all others. This is the latest of them.
    Predecessor(Rival),
}

impl Verdict {
    pub fn rival(&self) -> Option<&Rival> {
        match self {
            Self::Alone => None,
            Self::Successor(it) | Self::LaterWithoutQuorum(it) | Self::Undecided(it) | Self::Predecessor(it) => {
                Some(it)
            }
        }
    }

    /// What is wrong and what to do about it, if there are two clusters.
    pub fn explain(&self) -> Option<(String, String)> {
        const RUNBOOK: &str = "follow \"Two clusters\" in docs/runbooks.md";
        let names = &self.rival()?.names;
        let (which, remedy) = match self {
            Self::Predecessor(_) => (
                format!("one from before a restore or recovery still runs on {names}"),
                format!("on {names}: run `agent stop --lose-quorum` on all, then `agent join` on each"),
            ),
            Self::Undecided(_) => {
                (format!("another one runs on {names}, and neither is clearly later"), RUNBOOK.into())
            }
            _ => (
                format!("this host is from before a restore or recovery, and the later cluster runs on {names}"),
                format!(
                    "run `agent stop --lose-quorum` and then `agent join` here. To keep this one instead, {RUNBOOK}"
                ),
            ),
        };
        Some((format!("there are two clusters: {which}"), remedy))
    }
}

/// Whether an API server with that revision may serve another cluster than this host's.
pub fn is_far_from(own: &Own, revision: i64) -> bool {
    own.revision.is_some_and(|own| own.abs_diff(revision) >= LEAD_WITHOUT_ID.unsigned_abs())
}

fn is_later(revision: i64, than: i64, lead: i64) -> bool {
    revision >= RESTORED && revision.saturating_sub(than) >= lead
}

fn compare(own: &Own, rival: Rival) -> Verdict {
    let lead = if rival.id.is_some() { LEAD } else { LEAD_WITHOUT_ID };
    match own.revision {
        _ if rival.id == Some(own.id) => Verdict::Alone,
        Some(own) if is_later(rival.revision, own, lead) && rival.has_quorum => Verdict::Successor(rival),
        Some(own) if is_later(rival.revision, own, lead) => Verdict::LaterWithoutQuorum(rival),
        _ if rival.id.is_none() => Verdict::Alone,
        Some(own) if is_later(own, rival.revision, lead) => Verdict::Predecessor(rival),
        _ => Verdict::Undecided(rival),
    }
}

/// The gravest verdict that any of the rivals gives.
pub fn judge(own: &Own, rivals: impl IntoIterator<Item = Rival>) -> Verdict {
    let gravity = |verdict: &Verdict| match verdict {
        Verdict::Alone => (0, 0),
        Verdict::Predecessor(rival) => (1, rival.revision),
        Verdict::Undecided(rival) => (2, rival.revision),
        Verdict::LaterWithoutQuorum(rival) => (3, rival.revision),
        Verdict::Successor(rival) => (4, rival.revision),
    };
    rivals.into_iter().map(|rival| compare(own, rival)).max_by_key(gravity).unwrap_or(Verdict::Alone)
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    /// The revision after a restore: the clock in microseconds.
    const CLOCK: i64 = 1_800_000_000_000_000;

    fn etcd(id: u64, revision: i64) -> Rival {
        Rival { id: Some(id), revision, has_quorum: true, names: "cp9".into(), hosts: Vec::new() }
    }

    fn verdict(id: u64, revision: Option<i64>, rivals: Vec<Rival>) -> String {
        let text = format!("{:?}", judge(&Own { id, revision, has_quorum: false }, rivals));
        text.split('(').next().unwrap().into()
    }

    #[test]
    fn only_a_later_restore_with_quorum_is_a_successor() {
        let api = |revision| Rival { id: None, ..etcd(0, revision) };
        let without_quorum = |revision| Rival { has_quorum: false, ..etcd(2, revision) };
        for (own, rivals, expected) in [
            (Some(500), vec![], "Alone"),
            (Some(500), vec![etcd(2, CLOCK)], "Successor"),
            (Some(CLOCK), vec![etcd(2, CLOCK + 60_000_000)], "Successor"),
            (Some(500), vec![without_quorum(CLOCK)], "LaterWithoutQuorum"),
            (Some(CLOCK), vec![etcd(2, 500)], "Predecessor"),
            (Some(CLOCK), vec![without_quorum(500)], "Predecessor"),
            // This host's own cluster, which has gone on while the host was off.
            (Some(500), vec![etcd(1, CLOCK)], "Alone"),
            // A cluster that has only written more was never restored.
            (Some(500), vec![etcd(2, 900_000_000)], "Undecided"),
            (Some(CLOCK), vec![etcd(2, CLOCK + 1000)], "Undecided"),
            (None, vec![etcd(2, CLOCK)], "Undecided"),
            (Some(500), vec![api(CLOCK)], "Successor"),
            (Some(CLOCK), vec![api(CLOCK + 60_000_000)], "Alone"),
            (Some(CLOCK), vec![api(500)], "Alone"),
            (None, vec![api(CLOCK)], "Alone"),
            (Some(CLOCK), vec![etcd(2, 500), etcd(3, CLOCK * 2)], "Successor"),
            (Some(500), vec![without_quorum(CLOCK * 2), etcd(3, CLOCK)], "Successor"),
        ] {
            assert_eq!(verdict(1, own, rivals.clone()), expected, "{own:?} {rivals:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), cases: 5000, ..Default::default() })]

        /// Each has read its own revision some writes before the other's.
        #[test]
        fn two_clusters_never_both_fence_themselves(
            base in prop::sample::select(vec![0, RESTORED - LEAD, CLOCK]),
            ahead in prop::array::uniform2(0..LEAD * 3), stale in prop::array::uniform2(0..LEAD),
        ) {
            let fences = |own: usize, other: usize| {
                let rival = etcd(other as u64, base + ahead[other]);
                verdict(own as u64, Some(base + ahead[own] - stale[own]), vec![rival]) == "Successor"
            };
            prop_assert!(!(fences(0, 1) && fences(1, 0)));
        }
    }
}
