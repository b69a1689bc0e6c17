//! Calls to the container runtime.

use std::time::Duration;

use anyhow::Result;
use tokio::time::sleep;

use super::Edge;
use crate::{
    host::{Container, Host, Runtime},
    kubeadm::static_pod::API_SERVER,
    sim::world::{Phase, World},
};

impl Edge {
    pub fn runtime(self, host: &Host, node: &str) -> Result<Runtime> {
        Ok(Runtime::detached(host, node))
    }

    pub async fn container(self, pod: &str) -> Result<Option<Container>> {
        let pod = self.request(|world, own| world.machines[own].pods.get(pod).cloned()).await;
        let clock_error = self.with(|world, own| world.machines[own].clock_error);
        Ok(pod.map(|pod| Container {
            id: pod.id.to_string(),
            running: pod.phase == Phase::Running,
            exited: pod.phase == Phase::Exited,
            image: pod.manifest.images().collect(),
            created: pod.since + clock_error,
            restarts: 0,
            follows_crash: false,
        }))
    }

    pub fn container_log(self, pod: &str) -> Result<String> {
        Ok(format!("{pod} has no log in the simulator"))
    }

    async fn change_pods(self, change: impl FnOnce(&mut World, usize)) -> Result<()> {
        self.request(|world, own| world.guarding_quorum(self.0, |world| change(world, own))).await;
        self.effect(true);
        Ok(())
    }

    pub async fn stop_pod(self, pod: &str) -> Result<()> {
        if pod == API_SERVER {
            sleep(Duration::from_secs(3)).await;
        }
        self.change_pods(|world, own| world.end_pod(own, pod)).await
    }

    pub async fn remove_pod(self, pod: &str) -> Result<()> {
        self.change_pods(|world, own| world.remove_pod(own, pod)).await
    }

    pub async fn remove_all_pods(self) -> Result<()> {
        self.change_pods(World::remove_all_pods).await
    }

    pub fn own_pod(self) -> Result<Option<String>> {
        Ok(None)
    }

    pub fn identify_runtime(self) -> Result<Option<(String, Option<crate::config::Version>)>> {
        Ok(Some(("simulated".into(), None)))
    }

    pub fn tells_its_config(self) -> Result<bool> {
        Ok(true)
    }

    pub fn has_image(self, _image: &str) -> Result<bool> {
        Ok(true)
    }

    pub fn pull(self, _image: &str) -> Result<()> {
        Ok(())
    }
}
