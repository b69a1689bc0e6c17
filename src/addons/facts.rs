//! The values behind `${name}`. All are the same on every host, or hosts would undo each other's work.

use anyhow::Result;
use serde::Serialize;
use serde_json::{Value, json};

use crate::{
    cluster::Api,
    config::{
        Settings,
        facts::{self, Fact},
    },
};

pub struct Facts<'a> {
    settings: &'a Settings,
    nodes: usize,
}

pub async fn gather<'a>(api: &Api, settings: &'a Settings) -> Result<Facts<'a>> {
    Ok(Facts::new(settings, api.nodes().await?.len()))
}

impl<'a> Facts<'a> {
    pub fn new(settings: &'a Settings, nodes: usize) -> Self {
        Self { settings, nodes }
    }

    pub fn fill(&self, template: &impl Serialize) -> Result<Value> {
        facts::fill(&json!(template), &|fact| self.value(fact))
    }

    fn value(&self, fact: Fact) -> Result<Value, String> {
        let Settings { networking, endpoint, .. } = self.settings;
        let first = |subnets: &[ipnet::IpNet], key: &str| {
            subnets.first().map(|subnet| json!(subnet)).ok_or(format!("${{{key}}} has no value; set networking.{key}"))
        };
        Ok(match fact {
            Fact::ClusterName => json!(self.settings.cluster_name),
            Fact::KubernetesVersion => json!(self.settings.kubernetes_version),
            Fact::ApiHost => json!(endpoint.host),
            Fact::ApiPort => json!(endpoint.port),
            Fact::PodSubnet => first(&networking.pod_subnets, "podSubnet")?,
            Fact::ServiceSubnet => first(&networking.service_subnets, "serviceSubnet")?,
            Fact::DnsDomain => json!(networking.dns_domain),
            Fact::Nodes => json!(self.nodes),
            Fact::Replicas => json!(self.nodes.clamp(1, 2)),
        })
    }
}
