"""The operator's machine: this one, on the lab's network, with bare hosts to reach over SSH."""

import socket
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import yaml

from . import mirror
from .api import lab_network
from .config import Config, example, merged
from .host import Host
from .lab import Lab
from .paths import AGENT, LAB_COMMAND, LAB_DIR, SHARE
from .process import Process, Result, lab_command
from .waiting import eventually, together

VIRTUAL_IP = "10.77.0.100"
HOME = SHARE / "laptop"
ENVIRONMENT = ("env", "-i", f"--chdir={HOME}", "PATH=/usr/bin", f"HOME={HOME}", "USER=alice")


class Laptop:
    """Root logs in to the control-plane hosts, and `admin` with sudo to the workers."""

    def __init__(self, lab: Lab, names: list[str], parts: list[str], root: str = "bare") -> None:
        """`parts` are what the mirror serves. The first is the config's Kubernetes.

        The config names Debian's stand-in for each program, unless `parts` have the default, as `mirror.CURRENT` do.
        """
        self.lab, self.binary = lab, AGENT
        self.variables: list[str] = []
        lab_command("setup", *parts)
        self.downloads = mirror.build(LAB_DIR, parts)
        HOME.mkdir()
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", HOME / "key"], check=True)
        settings = [f"IdentityFile {HOME}/key", f"UserKnownHostsFile {HOME}/known_hosts", "StrictHostKeyChecking yes"]
        # The default key exchange costs both ends 40 ms, and here they share two cores with every host.
        settings.append("KexAlgorithms curve25519-sha256")
        (HOME / "ssh_config").write_text("\n".join([*settings, "User root", "IdentityAgent none", ""]))
        (HOME / "known_hosts").touch()
        self.hosts = self.boot(*names, root=root)
        dns = next((part.split("-")[1] for part in parts if part.startswith("coredns")), None)
        self.config: Config = {
            "clusterName": "lab",
            "kubernetesVersion": parts[0].split("-")[1],
            "virtualIP": VIRTUAL_IP,
            "podNetwork": "routed",
            "nodes": {host.name: self.entry(host) for host in self.hosts},
            "downloads": {"mirror": mirror.URL, "registryMirror": mirror.URL} | mirror.stand_ins(parts),
            "etcd": {"imageTag": f"{mirror.ETCD}-0"},
            "coreDNS": {"imageTag": f"v{dns}"} if dns else {"enabled": False},
        } | {key: example()[key] for key in ("kubelet", "kubeProxy")}
        self.configure({})

    @staticmethod
    def entry(host: Host) -> Config:
        return {"address": host.address} | ({"role": "worker", "ssh": {"user": "admin"}} if host.name[0] == "w" else {})

    def boot(self, *names: str, root: str = "bare") -> list[Host]:
        """On blank disks, with Debian 13, or with Debian 12 if `root` is "bare-12"."""
        hosts = [Host(name, root, {}, None, False) for name in names]
        self.lab.hosts |= {host.name: host for host in hosts}
        lab_command("up", root, *names)
        key = (LAB_DIR / root / "etc/ssh/ssh_host_ed25519_key.pub").read_text()
        if key not in (known := (HOME / "known_hosts").read_text()):
            (HOME / "known_hosts").write_text(f"{known}10.77.0.* {key}")
        script = f"""useradd -m admin; echo 'admin ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/admin
            install -D -m 644 /lab/share/{HOME.name}/key.pub /root/.ssh/authorized_keys
            cp -r /root/.ssh /home/admin/; chown -R admin /home/admin; rm -f /run/nologin"""
        together(hosts, lambda host: host.sh(script))
        return hosts

    def serve_mirror(self, folder: Path | None = None) -> Process:
        server = self.lab.start(sys.executable, "-P", mirror.__file__, str(folder or self.downloads))

        def answers() -> bool:
            with lab_network(), closing(HTTPConnection("10.77.0.1", 5000, timeout=2)) as connection:
                connection.request("GET", "/token")
                return connection.getresponse().status == 200

        eventually(answers, "the mirror", timeout=20, every=0.05)
        return server

    def serve_private_registry(self, login: str) -> Process:
        """The same images at `mirror.PRIVATE`, for that USER:PASSWORD. Its CA is `ca.crt` in HOME."""
        if not (HOME / "ca.crt").exists():
            new = "openssl req -x509 -newkey rsa:2048 -nodes -days 2"
            script = f"""{new} -subj /CN=ca -keyout ca.key -out ca.crt
                {new} -subj /CN=registry -CA ca.crt -CAkey ca.key -keyout - -addext subjectAltName=IP:10.77.0.1 \\
                    -addext basicConstraints=CA:FALSE >registry.pem"""
            subprocess.run(["sh", "-ec", script], cwd=HOME, check=True, capture_output=True)
        arguments = (str(self.downloads), str(HOME / "registry.pem"), login)
        server = self.lab.start(sys.executable, "-P", mirror.__file__, *arguments)

        def listens() -> bool:
            with lab_network(), socket.create_connection(("10.77.0.1", 5443), timeout=2):
                return True

        eventually(listens, "the private registry", timeout=20, every=0.05)
        return server

    def configure(self, overrides: Config) -> None:
        self.config = merged(self.config, overrides)
        (HOME / "agent.yaml").write_text(yaml.safe_dump(self.config, sort_keys=False))

    def start(self, *args: str) -> Process:
        """With no proxy of this machine, and `agent.yaml` in the working directory."""
        return self.lab.start(*self.command(*args))

    def start_on_terminal(self, *args: str, typed: str = "") -> Process:
        """All that it prints is on stdout. If nothing is `typed`, a question stays open."""
        terminal = "import os, pty, sys; sys.exit(os.waitstatus_to_exitcode(pty.spawn(sys.argv[1:])))"
        return Process([LAB_COMMAND, "net", sys.executable, "-c", terminal, *self.command(*args)], typed)

    def command(self, *args: str) -> list[str]:
        return [*ENVIRONMENT, *self.variables, str(self.binary), "--ssh-config=ssh_config", *args]

    def agent(self, *args: str, code: int | None = 0, timeout: float = 900) -> Result:
        return self.start(*args).wait(code, timeout)

    def plan(self, *args: str) -> list[Any]:
        """The descriptions of the steps."""
        return [step["description"] for step in self.agent("apply", "--dry-run", "-o=json", *args).json()["steps"]]
