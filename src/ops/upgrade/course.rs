//! What an upgrade does to the minor versions that this host runs.

use crate::kubeadm::static_pod::StaticPod;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Course {
    /// Settings or a patch release.
    SameMinors,
    /// To a new minor of Kubernetes or etcd, into a trial, or to the end of one.
    Forward,
    /// From a trial to the old programs.
    Back,
}

impl Course {
    /// Each has the API server's manifest and then etcd's.
    pub fn between(running: [Option<&StaticPod>; 2], target: [&StaticPod; 2]) -> Self {
        let minors = |api: Option<&StaticPod>, etcd: Option<&StaticPod>| {
            [api.and_then(StaticPod::version), api.and_then(StaticPod::runs_as), etcd.and_then(StaticPod::version)]
                .map(|version| version.map(|version| version.minor))
        };
        let (from, to) = (minors(running[0], running[1]), minors(Some(target[0]), Some(target[1])));
        let mut pairs = from.into_iter().zip(to).filter_map(|(from, to)| from.zip(to));
        match (from[0].zip(to[0]), from[0] != from[1]) {
            (Some((from, to)), true) if to < from => Self::Back,
            _ if pairs.any(|(from, to)| to > from) => Self::Forward,
            _ => Self::SameMinors,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// `OLD>NEW` is a trial.
    fn pod(version: &str) -> StaticPod {
        let (version, trial) = version.split_once('>').map_or((version, None), |(old, new)| (old, Some(new)));
        let mut pod =
            StaticPod(json!({"spec": {"containers": [{"command": ["run"], "image": format!("r:5000/a:{version}")}]}}));
        trial.into_iter().for_each(|tag| pod.begin_trial(tag).unwrap());
        pod
    }

    #[test]
    fn a_trial_is_begun_and_finished_forward_and_left_backward() {
        for (from, to, etcd, expected) in [
            ("1.36.3", "1.36.4", "3.6.11", Course::SameMinors),
            ("1.36.3", "1.36.3", "3.7.0", Course::Forward),
            ("1.36.3", "1.37.2", "3.6.8", Course::Forward),
            ("1.36.3", "1.36.3>1.37.2", "3.6.8", Course::Forward),
            ("1.36.3>1.37.2", "1.36.3>1.37.3", "3.6.8", Course::SameMinors),
            ("1.36.3>1.37.2", "1.37.2", "3.6.8", Course::Forward),
            ("1.36.3>1.37.2", "1.36.3", "3.6.8", Course::Back),
            ("1.37.2", "1.36.3", "3.6.8", Course::SameMinors),
        ] {
            let course = Course::between([Some(&pod(from)), Some(&pod("3.6.8"))], [&pod(to), &pod(etcd)]);
            assert_eq!(course, expected, "{from} to {to}");
        }
    }
}
