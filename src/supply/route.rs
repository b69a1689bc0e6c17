//! The way from a cluster's versions to the config's: each minor, and each of etcd's stops.

use anyhow::Result;
use serde_json::json;

use super::{packages::etcd_for, versions::release_for};
use crate::{
    base::{Refusal, Usage, refuse_unless},
    config::{Config, Role, Version},
    etcd::versions::{keys_of_stop, last_stop, stop_between},
};

/// By so many minors a kubelet may be behind the API servers.
const SKEW: u32 = 3;
/// From this minor on, kubeadm gives etcd flags that 3.5 does not have.
const NEEDS_ETCD_3_6: u32 = 36;

/// Where a cluster stands.
#[derive(Clone, Debug, Default)]
pub struct Position {
    /// Of each control-plane host. During a trial it is the emulated one.
    pub kubernetes: Vec<Version>,
    pub etcd: Vec<Version>,
    pub workers: Vec<Version>,
    /// A control-plane host has an unfinished upgrade.
    pub is_interrupted: bool,
}

/// One rollout before the last.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Leg {
    pub kubernetes: Version,
    /// `None` for what the config or kubeadm says.
    pub etcd: Option<Version>,
    /// Workers stay as they are, unless their kubelet's minor is below this one.
    pub oldest_worker: u32,
}

#[derive(Debug)]
pub struct Route {
    pub legs: Vec<Leg>,
    /// The cluster's version after the last rollout, which has the config as it is.
    pub end: Version,
    etcd_goal: Version,
}

impl Position {
    /// With the oldest etcd and the oldest workers that a bundle provides for.
    pub fn assumed(kubernetes: Version) -> Self {
        let etcd = Version::new(3, super::packages::usual_etcd(kubernetes).minor, 0);
        Self { kubernetes: vec![kubernetes], etcd: vec![etcd], workers: vec![kubernetes], is_interrupted: false }
    }

    /// The release of that minor to go by. No host goes back.
    fn release(&self, config: &Config, minor: u32) -> Version {
        let reached = self.kubernetes.iter().copied().filter(|own| own.minor == minor).max();
        reached.unwrap_or_else(|| release_on_the_way(config, minor))
    }

    /// Between two rollouts, as far as the manifests tell.
    fn is_uniform(&self) -> bool {
        [&self.kubernetes, &self.etcd].iter().all(|all| all.iter().min() == all.iter().max())
    }
}

/// The one under `downloads.via`, or else the tested one.
pub fn release_on_the_way(config: &Config, minor: u32) -> Version {
    let mut named = config.downloads().via.0.iter().map(|release| release.0.0);
    named.find(|own| own.minor == minor).unwrap_or_else(|| release_for(minor))
}

impl Route {
    pub fn find(config: &Config, stated: Version, from: &Position) -> Result<Self> {
        let start = from.kubernetes.iter().map(|own| own.minor).min().unwrap_or(stated.minor);
        let is_trial = config.asks_for_trial() && start < stated.minor;
        let end = if is_trial { from.release(config, stated.minor - 1) } else { stated };
        let first = config.nodes().iter().find(|node| node.role == Role::ControlPlane);
        let first = first.ok_or(Usage("the config has no control-plane host under `nodes`".into()))?;
        let mut route = Self { legs: Vec::new(), end, etcd_goal: etcd_for(&config.settings_of(first, end)?) };
        // A downgrade is refused later, and a trial leaves etcd and the workers as they are.
        if from.kubernetes.is_empty() || start > end.minor || (is_trial && start == end.minor) {
            return Ok(route);
        }
        route.add_legs(config, from, start);
        if is_trial {
            route.legs.push(Leg { kubernetes: end, etcd: None, oldest_worker: 0 });
        }
        route.add_workers(config, from, start);
        route.check(config)?;
        Ok(route)
    }

    fn add_legs(&mut self, config: &Config, from: &Position, mut minor: u32) {
        let (mut etcd, newest) = (from.etcd.iter().copied().min(), from.etcd.iter().copied().max());
        loop {
            let stop = etcd.and_then(|oldest| stop_between(oldest, self.etcd_goal));
            if stop.is_none() && minor + 1 >= self.end.minor {
                return;
            }
            let is_too_old = |etcd: Option<Version>| minor + 1 >= NEEDS_ETCD_3_6 && etcd.is_some_and(|it| it.minor < 6);
            etcd = stop.or(is_too_old(etcd).then_some(self.etcd_goal)).or(etcd).max(newest);
            if minor < self.end.minor && !(stop.is_some() && is_too_old(etcd)) {
                minor += 1;
            }
            let kubernetes = if minor == self.end.minor { self.end } else { from.release(config, minor) };
            self.legs.push(Leg { kubernetes, etcd, oldest_worker: 0 });
        }
    }

    /// Workers move in the last rollout before the API servers would be too far ahead of them.
    fn add_workers(&mut self, config: &Config, from: &Position, start: u32) {
        let mut workers = Vec::from_iter(from.workers.iter().map(|own| own.minor));
        let first = self.legs.first().map_or(self.end, |leg| leg.kubernetes).minor;
        let are_too_old = first > start && workers.iter().any(|own| own + SKEW < first);
        // An interrupted host may have been in the leg that has brought the cluster here.
        if are_too_old || (from.is_interrupted && from.is_uniform() && !self.legs.is_empty()) {
            let etcd = from.etcd.iter().copied().max();
            self.legs.insert(0, Leg { kubernetes: from.release(config, start), etcd, oldest_worker: 0 });
        }
        let next = self.legs.iter().skip(1).map(|leg| leg.kubernetes).chain([self.end]).collect::<Vec<_>>();
        for (leg, next) in self.legs.iter_mut().zip(next) {
            let oldest = next.minor.saturating_sub(SKEW);
            for own in workers.iter_mut().filter(|own| **own < oldest) {
                (*own, leg.oldest_worker) = (leg.kubernetes.minor, oldest);
            }
        }
    }

    fn check(&self, config: &Config) -> Result<()> {
        let Some(other) = self.legs.iter().find(|leg| Some(leg.kubernetes) != config.kubernetes_version()) else {
            return Ok(());
        };
        refuse_unless!(
            self.end.minor < NEEDS_ETCD_3_6 || self.etcd_goal.minor > 5,
            "Kubernetes {} needs etcd 3.6 or later; remove etcd.imageTag from the config",
            self.end
        );
        let one_by_one = format!("first upgrade every host with `kubernetesVersion: {}`", other.kubernetes);
        for node in config.nodes() {
            let components = config.settings_of(node, self.end)?.tuning.components;
            refuse_unless!(
                !components.iter().any(|own| own.path.ends_with("kubelet") || own.path.ends_with("kubeadm")),
                "`components` has the kubelet or kubeadm of one version only; {one_by_one}"
            );
        }
        let names_images = |error| Refusal::new(format!("the config fits one version only ({error:#}); {one_by_one}"));
        Ok(self.config_of(other, config).map(drop).map_err(names_images)?)
    }

    /// What the hosts get for that leg.
    pub fn config_of(&self, leg: &Leg, config: &Config) -> Result<Config> {
        let mut keys = leg.etcd.map_or(json!({}), |etcd| keys_of_stop(etcd, self.etcd_goal));
        if let Some(tools) = leg.etcd.and_then(|etcd| last_stop(etcd.minor)) {
            keys["downloads"]["etcd"] = tools.to_string().into();
        }
        if Some(leg.kubernetes) != config.kubernetes_version() {
            let named = config.downloads().via.0.iter().find(|release| release.0.0 == leg.kubernetes);
            keys["kubernetesVersion"] = named.map_or(leg.kubernetes.to_string(), |release| release.0.1.clone()).into();
        }
        if config.asks_for_trial() {
            keys["trial"] = false.into();
        }
        config.overlaid(&keys)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn config(version: &str, more: &str) -> Config {
        let text =
            format!("clusterName: lab\nendpoint: api.test\nkubernetesVersion: {version}\nnodes: {{cp1: {{}}}}\n{more}");
        Config::parse("", text.as_bytes()).unwrap()
    }

    fn position(kubernetes: &str, etcd: &str, workers: &str) -> Position {
        let [kubernetes, etcd, workers] =
            [kubernetes, etcd, workers].map(|all| all.split_whitespace().map(|it| it.parse().unwrap()).collect());
        Position { kubernetes, etcd, workers, is_interrupted: false }
    }

    /// `+w` marks a leg that moves workers.
    fn outline(config: &Config, from: &Position) -> String {
        let route = match Route::find(config, config.kubernetes_version().unwrap(), from) {
            Ok(route) => route,
            Err(refusal) => return refusal.to_string(),
        };
        let leg = |leg: &Leg| {
            let etcd = leg.etcd.map(|etcd| format!("/{etcd}")).unwrap_or_default();
            format!("{}{etcd}{}", leg.kubernetes, if leg.oldest_worker > 0 { "+w" } else { "" })
        };
        Vec::from_iter(route.legs.iter().map(leg).chain([route.end.to_string()])).join(" ").replace('v', "")
    }

    #[test]
    fn the_way_has_each_minor_and_each_stop_and_moves_workers_late() {
        let old = position("1.33.4", "3.5.21", "1.33.4");
        let at_36 = position("1.36.3", "3.6.8", "1.36.3");
        let interrupted = Position { is_interrupted: true, ..position("1.34.3", "3.5.32", "") };
        for (version, more, from, expected) in [
            ("1.33.4", "", &old, "1.33.4"),
            ("1.32.3", "", &old, "1.32.3"),
            ("1.37.2", "", &Position::default(), "1.37.2"),
            ("1.34.3", "etcd: {imageTag: 3.5.21-0}", &old, "1.34.3"),
            ("1.34.3", "", &old, "1.34.3/3.5.32 1.34.3"),
            ("1.37.2", "", &old, "1.34.3/3.5.32 1.35.4/3.6.11 1.36.3/3.6.11+w 1.37.2"),
            ("1.35.4", "downloads: {via: [1.34.9]}", &old, "1.34.9/3.5.32 1.35.4"),
            ("1.37.2", "", &at_36, "1.37.2/3.6.11 1.37.2"),
            ("1.37.2", "trial: true", &at_36, "1.36.3"),
            ("1.36.3", "trial: true", &at_36, "1.36.3"),
            ("1.35.4", "trial: true", &old, "1.34.3/3.5.32 1.34.3 1.34.3"),
            ("1.37.2", "", &position("1.35.4", "3.5.21", ""), "1.35.4/3.5.32 1.36.3/3.6.11 1.37.2"),
            ("1.37.2", "", &position("1.35.7 1.34.3", "3.6.11 3.5.32", ""), "1.35.7/3.6.11 1.36.3/3.6.11 1.37.2"),
            ("1.37.2", "", &position("1.36.3", "3.6.11", "1.33.4 1.36.3"), "1.36.3/3.6.11+w 1.37.2"),
            ("1.36.3", "", &interrupted, "1.34.3/3.5.32 1.35.4/3.5.32 1.36.3"),
        ] {
            assert_eq!(outline(&config(version, more), from), expected, "{version} {more} from {from:?}");
        }
        for (more, expected) in [
            ("etcd: {imageTag: 3.5.21-0}", "needs etcd 3.6"),
            ("kubernetes: {imageTag: v1.37.2-own}", "`kubernetesVersion: v1.34.3`"),
        ] {
            let said = outline(&config("1.37.2", more), &old);
            assert!(said.contains(expected), "{said}");
        }
    }

    proptest! {
        /// As `apply` goes: one leg, and then a new look.
        #[test]
        fn every_leg_is_one_that_the_hosts_accept(start in 31..=37_u32, further in 0..=6_u32, behind in 0..=3_u32, etcd in 0..4_usize) {
            let etcd = ["3.5.16", "3.5.33", "3.6.5", "3.6.11"][if start >= NEEDS_ETCD_3_6 { etcd | 2 } else { etcd }];
            let (goal, worker) = (release_for((start + further).min(37)), release_for(start - behind));
            let (config, mut at) = (config(&goal.to_string(), ""), position(&release_for(start).to_string(), etcd, &worker.to_string()));
            let foreseen = Route::find(&config, goal, &at).unwrap();
            for leg in &foreseen.legs {
                prop_assert_eq!(Route::find(&config, goal, &at).unwrap().legs[0], *leg);
                let etcd = leg.etcd.unwrap();
                prop_assert!((at.kubernetes[0].minor..=at.kubernetes[0].minor + 1).contains(&leg.kubernetes.minor));
                prop_assert!(etcd >= at.etcd[0] && stop_between(at.etcd[0], etcd).is_none());
                prop_assert!(etcd.minor > 5 || leg.kubernetes.minor < NEEDS_ETCD_3_6);
                prop_assert!(at.workers[0].minor + SKEW >= leg.kubernetes.minor);
                prop_assert_eq!(foreseen.config_of(leg, &config).unwrap().kubernetes_version(), Some(leg.kubernetes));
                (at.kubernetes[0], at.etcd[0]) = (leg.kubernetes, etcd);
                if at.workers[0].minor < leg.oldest_worker {
                    at.workers[0] = leg.kubernetes;
                }
            }
            prop_assert!(Route::find(&config, goal, &at).unwrap().legs.is_empty());
            prop_assert!(at.kubernetes[0].minor + 1 >= goal.minor && at.workers[0].minor + SKEW >= goal.minor);
            prop_assert!(stop_between(at.etcd[0], foreseen.etcd_goal).is_none());
        }
    }
}
