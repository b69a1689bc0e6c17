//! Running kubeadm's phases. It reads its input from staging, so nothing on the host changes before its turn.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tokio::process::Command;

use super::{static_pod::CORE, unknown_keys};
use crate::{
    base::events,
    config::{Endpoint, Role, Version, paths, yaml},
    host::{
        File, FileSet, Host,
        process::{self, Run},
    },
    pki,
};

/// The preflight check of the kernel and its cgroups.
pub const SYSTEM_VERIFICATION: &str = "SystemVerification";

const PHASE: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub struct Kubeadm {
    program: PathBuf,
    host: Host,
    pub version: Version,
}

/// A copy of the rendered input in a folder of the host.
pub struct Input {
    dir: PathBuf,
}

impl Input {
    pub fn stage(host: &Host, dir: PathBuf, rendered: &FileSet) -> Result<Self> {
        host.make_private_dir(dir.join("patches"))?;
        for (path, file) in rendered {
            if let Ok(name) = path.strip_prefix(paths::KUBEADM_PATCHES) {
                host.write(dir.join("patches").join(name), file)?;
            }
        }
        let input = Self { dir };
        for (path, name) in [(paths::KUBEADM_CONFIG, "own.yaml"), (paths::KUBEADM_SHARED_CONFIG, "shared.yaml")] {
            if let Some(file) = rendered.get(Path::new(path)) {
                input.add_config(host, name, file)?;
            }
        }
        Ok(input)
    }

    fn add_config(&self, host: &Host, name: &str, config: &File) -> Result<PathBuf> {
        let mut documents: Vec<Value> = yaml::parse_all(&config.content)?;
        for document in documents.iter_mut().filter(|document| document.get("nodeRegistration").is_some()) {
            document["patches"] = json!({"directory": self.dir.join("patches")});
            if document["kind"] == "InitConfiguration" {
                // The agent pulls images itself, side by side.
                document["nodeRegistration"]["imagePullPolicy"] = "Never".into();
                // kubeadm insists on making a token; tickets are made on demand, so this one is born expired.
                let token = format!("{}.{}", pki::random_hex(3), pki::random_hex(8));
                document["bootstrapTokens"] = json!([{"token": token, "ttl": "1s"}]);
            }
        }
        let texts = documents.iter().map(yaml::to_string).collect::<Result<Vec<_>>>()?;
        let path = self.dir.join(name);
        host.write(&path, &File::private(texts.join("---\n")))?;
        Ok(path)
    }
}

impl Kubeadm {
    pub async fn open(host: &Host, program: &Path) -> Result<Self> {
        let printed =
            process::command(program)?.args(["version", "--output=short"]).run(Duration::from_secs(30)).await?;
        let version = String::from_utf8_lossy(&printed).trim().parse().map_err(anyhow::Error::msg);
        let version = version.with_context(|| format!("{} is not kubeadm", program.display()))?;
        Ok(Self { program: program.into(), host: host.clone(), version })
    }

    /// With no variable of ours: kubeadm would copy proxy settings into the manifests.
    fn command(&self, words: &[&str]) -> Result<Command> {
        let mut command = process::command(&self.program)?;
        command.args(words).env("SYSTEMD_IGNORE_CHROOT", "1");
        if !self.host.is_own_root() {
            command.arg("--rootfs").arg(self.host.root());
        }
        Ok(command)
    }

    fn phase(&self, phase: &[&str], config: PathBuf) -> Result<Command> {
        let mut command = self.command(&[&["init", "phase"], phase].concat())?;
        command.arg("--config").arg(config);
        Ok(command)
    }

    /// The static pods and the kubelet's files, with the patches applied, by their final paths.
    pub async fn generate(&self, input: &Input, role: Role) -> Result<FileSet> {
        let out = input.dir.join("generated");
        self.host.make_private_dir(&out)?;
        let phases: &[&[&str]] = match role {
            Role::ControlPlane => &[&["control-plane", "all"], &["etcd", "local"], &["kubelet-start"]],
            Role::Worker => &[&["kubelet-start"]],
        };
        let generate = async |phase: &&[&str]| {
            let mut command = self.phase(phase, input.dir.join("own.yaml"))?;
            command.arg("--dry-run").env("KUBEADM_INIT_DRYRUN_DIR", &out).succeed(PHASE).await
        };
        let outputs = futures::future::try_join_all(phases.iter().map(generate)).await?;
        // Every phase reads the whole config, so one has all the warnings.
        unknown_keys::warnings(&String::from_utf8_lossy(&outputs[0].stderr)).into_iter().for_each(events::warn);
        let mut files = FileSet::new();
        // 1.31 writes into subfolders of its own.
        for (path, file) in self.host.read_tree(&out)? {
            let name = path.file_name().unwrap_or_default();
            match CORE.iter().find(|pod| path.file_stem().is_some_and(|stem| stem == **pod)) {
                Some(pod) => files.insert(paths::manifest(pod).into(), File::private(file.content)),
                None => files.insert(Path::new(paths::KUBELET_DIR).join(name), File::public(file.content)),
            };
        }
        Ok(files)
    }

    /// The same for a host that has a CA's certificate without its key: a worker, or one about to get the key. kubeadm
    /// would take that for an incomplete external CA and stop, so it is shown an empty folder in place of the PKI.
    pub async fn generate_without_pki(&self, input: &Input, role: Role) -> Result<FileSet> {
        let apart = Input { dir: input.dir.join("without-pki") };
        let empty = apart.dir.join("pki").display().to_string();
        let mut documents: Vec<Value> = yaml::parse_all(&self.host.require(input.dir.join("own.yaml"))?)?;
        let mut real = paths::PKI.to_owned();
        for document in documents.iter_mut().filter(|document| document["kind"] == "ClusterConfiguration") {
            real = document["certificatesDir"].as_str().map_or(real, String::from);
            document["certificatesDir"] = empty.as_str().into();
        }
        let texts = documents.iter().map(yaml::to_string).collect::<Result<Vec<_>>>()?;
        self.host.write(apart.dir.join("own.yaml"), &File::private(texts.join("---\n")))?;
        let mut files = self.generate(&apart, role).await?;
        for file in files.values_mut() {
            file.content = String::from_utf8_lossy(&file.content).replace(&empty, &real).into();
        }
        Ok(files)
    }

    /// Returns kubeadm's warnings.
    pub async fn preflight(&self, input: &Input, ignore: &[String]) -> Result<Vec<String>> {
        let mut command = self.phase(&["preflight"], input.dir.join("own.yaml"))?;
        command.args(ignore.iter().map(|check| format!("--ignore-preflight-errors={check}")));
        let output = command.capture(PHASE).await?;
        let said = String::from_utf8_lossy(&output.stderr);
        let tagged =
            |tag: &str| said.lines().map(str::trim).filter(|line| line.starts_with(tag)).map(String::from).collect();
        if !output.status.success() {
            let errors: Vec<String> = tagged("[ERROR");
            let errors = if errors.is_empty() { process::tail(&output.stderr, 15) } else { errors.join("\n") };
            anyhow::bail!(
                "kubeadm's preflight checks failed:\n{errors}\nCorrect that, or list the check under ignorePreflightErrors"
            );
        }
        let mut warnings: Vec<String> = tagged("[WARNING");
        // That one may be ignored for cgroup v1 alone, so what else it finds is still shown.
        let hidden = ignore.iter().filter(|check| *check != SYSTEM_VERIFICATION);
        warnings.retain(|line| !hidden.clone().any(|check| line.contains(&format!(" {check}]"))));
        // The agent enables it once its files are written.
        warnings.retain(|line| !line.contains("kubelet service is not enabled"));
        Ok(warnings)
    }

    /// A phase that writes to the cluster, and so gets only what all hosts share.
    pub async fn publish(&self, input: &Input, phase: &[&str], kubeconfig: &Path) -> Result<()> {
        let mut command = self.phase(phase, input.dir.join("shared.yaml"))?;
        command.arg("--kubeconfig").arg(kubeconfig).run(PHASE).await.map(drop)
    }

    /// kube-proxy's kubeconfig gets its server from the endpoint, so this one phase is given another.
    pub async fn publish_kube_proxy(&self, input: &Input, server: &Endpoint, kubeconfig: &Path) -> Result<()> {
        let mut documents: Vec<Value> = yaml::parse_all(&self.host.require(input.dir.join("shared.yaml"))?)?;
        for document in documents.iter_mut().filter(|document| document["kind"] == "ClusterConfiguration") {
            document["controlPlaneEndpoint"] = server.to_string().into();
        }
        let (apart, texts) = (Input { dir: input.dir.join("kube-proxy") }, documents.iter().map(yaml::to_string));
        self.host
            .write(apart.dir.join("shared.yaml"), &File::private(texts.collect::<Result<Vec<_>>>()?.join("---\n")))?;
        self.publish(&apart, &["addon", "kube-proxy"], kubeconfig).await
    }

    /// kubeadm 1.31 refuses `--print-manifest` beside `--config`.
    pub fn can_print_core_dns(&self) -> bool {
        self.version.minor >= 32
    }

    /// The objects that the CoreDNS phase would apply, with the patches.
    pub async fn core_dns_objects(&self, input: &Input) -> Result<Vec<Value>> {
        let mut command = self.phase(&["addon", "coredns", "--print-manifest"], input.dir.join("shared.yaml"))?;
        let printed = String::from_utf8(command.run(PHASE).await?)?;
        // Notes on the patches come first, and a patched object follows its `---` on the same line.
        format!("\n{printed}").split("\n---").skip(1).map(|object| yaml::parse(object.as_bytes())).collect()
    }

    pub async fn join_worker(&self, input: &Input, config: &File, ignore: &[String]) -> Result<()> {
        let mut command = self.command(&["join", "--config"])?;
        command.arg(input.add_config(&self.host, "join.yaml", config)?);
        command.args(ignore.iter().map(|check| format!("--ignore-preflight-errors={check}")));
        command.run(PHASE * 2).await.map(drop)
    }
}
