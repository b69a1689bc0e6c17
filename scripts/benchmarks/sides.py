"""The same work, done by the agent and by the baseline. Both use RSA-2048 keys, their default."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from harness import ROOT, AgentProcess, Host, Process, together
from harness.host import AGENT

OLD, NEW = "1.33.4", "1.34.3"
NEW_KUBEADM = f"/lab/k8s/{NEW}/bin/kubeadm"


class Side(Protocol):
    """`prepare` and `new_repository` are not timed."""

    name: str

    def prepare(self, host: Host) -> None: ...
    def new_repository(self, hosts: Sequence[Host], path: str) -> None: ...
    def bootstrap(self, host: Host) -> None: ...
    def form(self, hosts: Sequence[Host]) -> None: ...
    def upgrade(self, hosts: Sequence[Host]) -> None: ...
    def start_backup(self, host: Host) -> Process: ...
    def start_restore(self, host: Host) -> Process: ...


class Agent:
    name = "agent"

    def prepare(self, host: Host) -> None:
        """The lab has installed the binary and its config."""

    def new_repository(self, hosts: Sequence[Host], path: str) -> None:
        for host in hosts:
            host.configure({"backup": {"repository": path}})
        hosts[0].agent("backup", "init")

    def bootstrap(self, host: Host) -> None:
        host.agent("bootstrap")

    def form(self, hosts: Sequence[Host]) -> None:
        together(hosts, lambda host: host.agent("up", timeout=600))

    def upgrade(self, hosts: Sequence[Host]) -> None:
        for host in hosts:
            host.configure({"kubernetesVersion": f"v{NEW}"})
            host.agent("upgrade", "--kubeadm", NEW_KUBEADM, timeout=600)

    def start_backup(self, host: Host) -> AgentProcess:
        return host.start_agent("backup")

    def start_restore(self, host: Host) -> AgentProcess:
        return host.start_agent("restore")


class OtherBuild(Agent):
    """Another build of the agent, to see whether this one is slower."""

    name = "other build"

    def __init__(self, binary: Path) -> None:
        self.binary = binary

    def prepare(self, host: Host) -> None:
        host.write(AGENT, self.binary.read_bytes(), mode="755")


class Baseline:
    """Stock kubeadm, and the usual shell scripts around etcdctl and restic; their files are in scripts/peer."""

    name = "baseline"
    repository = ""

    def prepare(self, host: Host) -> None:
        for file in (ROOT / "scripts/peer").iterdir():
            host.write(f"/opt/peer/{file.name}", file.read_bytes(), mode="700")
        if quota := host.config.get("etcd", {}).get("extraArgs", {}).get("quota-backend-bytes"):
            flags = f'extraArgs: [{{name: quota-backend-bytes, value: "{quota}"}}]'
            host.run("sed", "-i", f"s/^etcd: {{local: {{/&{flags}, /", "/opt/peer/kubeadm.yaml")

    def new_repository(self, hosts: Sequence[Host], path: str) -> None:
        self.repository = path
        hosts[0].run("restic", "init", "--repo", path, env={"RESTIC_PASSWORD": "lab"})

    def bootstrap(self, host: Host) -> None:
        host.run("kubeadm", "init", "--config=/opt/peer/kubeadm.yaml")

    def form(self, hosts: Sequence[Host]) -> None:
        hosts[0].run("kubeadm", "init", "--config=/opt/peer/kubeadm.yaml", "--upload-certs")
        trust = ["--token=labtok.0123456789abcdef", "--discovery-token-unsafe-skip-ca-verification"]
        role = ["--control-plane", f"--certificate-key={'0' * 64}"]
        for host in hosts[1:]:
            host.run("kubeadm", "join", "api.lab.test:6443", *trust, *role, "--ignore-preflight-errors=ImagePull")

    def upgrade(self, hosts: Sequence[Host]) -> None:
        ignore = "--ignore-preflight-errors=ImagePull,CreateJob,CoreDNSUnsupportedPlugins,CoreDNSMigration"
        hosts[0].run(NEW_KUBEADM, "upgrade", "apply", f"v{NEW}", "-y", ignore, timeout=900)
        for host in hosts[1:]:
            host.run(NEW_KUBEADM, "upgrade", "node", ignore, timeout=900)

    def start_backup(self, host: Host) -> Process:
        return host.start("/opt/peer/script-backup", self.repository, "lab", "v1.33")

    def start_restore(self, host: Host) -> Process:
        return host.start("/opt/peer/script-restore", self.repository, "/opt/peer/kubeadm.yaml")
