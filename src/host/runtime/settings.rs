//! The settings that a container runtime really has.

use std::{path::PathBuf, time::Duration};

use anyhow::Result;
use k8s_cri::v1 as cri;
use regex::Regex;
use serde_json::Value;

use super::{Runtime, failed};
use crate::{
    base::simulated,
    config::Version,
    host::{
        Host,
        process::{self, Run},
    },
};

/// What a runtime does not tell is `None`, or empty.
#[derive(Clone, Debug, Default)]
pub struct RuntimeSettings {
    pub has_cri: bool,
    /// It tells the kubelet its cgroup driver, so the two cannot differ.
    pub tells_cgroup_driver: bool,
    pub has_systemd_cgroups: Option<bool>,
    pub plugin_dirs: Vec<PathBuf>,
    pub has_selinux: bool,
}

impl Runtime {
    /// The name and the version of the program that runs, which may not be the one on the disk.
    pub async fn identify(&self) -> Result<Option<(String, Option<Version>)>> {
        simulated!(identify_runtime());
        let answer = match self.client().version(cri::VersionRequest::default()).await {
            Err(status) if status.code() == tonic::Code::Unimplemented => return Ok(None),
            answer => answer.map_err(failed)?.into_inner(),
        };
        // A distribution adds its own ending, as in 1.7.24~ds1.
        let number = answer.runtime_version.split(['~', '+', '-']).next().unwrap_or_default();
        Ok(Some((answer.runtime_name, number.parse().ok())))
    }

    pub async fn settings(&self) -> Result<RuntimeSettings> {
        if self.identify().await?.is_none() {
            return Ok(RuntimeSettings::default());
        }
        let info = self.client().status(cri::StatusRequest { verbose: true }).await.map_err(failed)?.into_inner().info;
        let config: Value = info.get("config").and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default();
        let default =
            &config["containerd"]["runtimes"][config["containerd"]["defaultRuntimeName"].as_str().unwrap_or("")];
        let dirs = config["cni"]["binDirs"].as_array().into_iter().flatten().chain([&config["cni"]["binDir"]]);
        Ok(RuntimeSettings {
            has_cri: true,
            tells_cgroup_driver: self.tells_its_config().await?,
            has_systemd_cgroups: default.is_object().then(|| default["options"]["SystemdCgroup"] == true),
            plugin_dirs: dirs.filter_map(Value::as_str).filter(|dir| !dir.is_empty()).map(Into::into).collect(),
            has_selinux: config["enableSelinux"] == true,
        })
    }
}

impl Host {
    /// Of a containerd that is installed and does not run.
    pub async fn containerd_settings(&self) -> Result<RuntimeSettings> {
        let dump = self.command("containerd")?.args(["config", "dump"]).run(Duration::from_secs(30)).await?;
        let dump = String::from_utf8(dump)?;
        let value = |key: &str| {
            let line = Regex::new(&format!(r"(?m)^\s*{key} = (.*)$")).ok()?;
            Some(Vec::from_iter(line.captures_iter(&dump).map(|found| found[1].to_owned())).join(" "))
        };
        let words = |key: &str| {
            let value = value(key).unwrap_or_default();
            Vec::from_iter(value.split(['"', '\'', '[', ']', ',', ' ']).filter(|it| !it.is_empty()).map(String::from))
        };
        let version = process::version(self.command("containerd")?.arg("--version")).await.ok();
        Ok(RuntimeSettings {
            has_cri: !words("disabled_plugins").iter().any(|it| it == "cri" || it.contains(".cri")),
            tells_cgroup_driver: version.is_some_and(|it| it.major >= 2),
            has_systemd_cgroups: Some(words("SystemdCgroup").iter().any(|it| it == "true")),
            plugin_dirs: words("bin_dirs?").into_iter().map(Into::into).collect(),
            has_selinux: words("enable_selinux") == ["true"],
        })
    }
}
