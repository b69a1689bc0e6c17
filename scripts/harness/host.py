"""One lab host."""

import hashlib
import json
import secrets
import shlex
from pathlib import Path
from typing import Any

import yaml

from .api import Api
from .config import Config, merged
from .paths import LAB_COMMAND, LAB_DIR, SHARE
from .process import AgentProcess, Process, Result, lab_command
from .waiting import eventually

AGENT = "/usr/local/bin/agent"
CONFIG = "/etc/kubernetes/agent.yaml"
ADMIN = "/etc/kubernetes/admin.conf"
ETCD_PKI = "/etc/kubernetes/pki/etcd"

Env = dict[str, str]


class Host:
    """Commands assert their exit code, 0 unless `code` says otherwise; `code=None` accepts any."""

    def __init__(self, name: str, images: str, config: Config, agent: Path | None, ipv6: bool) -> None:
        self.name, self.config, self.ipv6 = name, config, ipv6
        self.address = f"fd77::1{name[-1]}" if ipv6 else f"10.77.0.1{name[-1]}"
        self.url_host = f"[{self.address}]" if ipv6 else self.address
        self.agent_runs: list[AgentProcess] = []
        self.up_arguments = ["--ipv6", images] if ipv6 else [images]
        self._agent = agent
        self._blank = True

    def __repr__(self) -> str:
        return self.name

    # Power, cable and disk

    def boot(self) -> None:
        """On a blank disk, also install the agent and this host's `config`."""
        lab_command("up", *self.up_arguments, self.name)
        self.provision()

    def provision(self) -> None:
        if self._blank and self._agent:
            self.write(AGENT, self._agent.read_bytes(), mode="755")
            self.configure({})
        self._blank = False

    def off(self) -> None:
        lab_command("off", self.name)

    def get_own_disk(self) -> None:
        """For `power_cut`. It reboots."""
        lab_command("own-disk", self.name)
        self.boot()

    def power_cut(self) -> None:
        """Unlike `off`, this loses what was not synced."""
        lab_command("power-cut", self.name)

    def is_on(self) -> bool:
        return Process([LAB_COMMAND, "pid", self.name]).wait(None).code == 0

    def wipe(self) -> None:
        """Lose the disk. The host stays off until `boot`."""
        lab_command("wipe", self.name)
        self._blank = True

    def cut(self) -> None:
        lab_command("cut", self.name)

    def heal(self) -> None:
        lab_command("heal", self.name)

    def load(self, images: str) -> None:
        """Import the images of a name that `scripts/lab` knows. `Lab.up(images=...)` is faster."""
        lab_command("load", self.name, images)

    # Commands and files

    def _argv(self, command: tuple[str, ...], container: bool, env: Env | None) -> list[str]:
        variables = ["env", *(f"{name}={value}" for name, value in env.items())] if env else []
        return [LAB_COMMAND, "pod" if container else "exec", self.name, *variables, *command]

    def start(self, *command: str, stdin: str | bytes = "", container: bool = False, env: Env | None = None) -> Process:
        return Process(self._argv(command, container, env), stdin)

    def run(self, *command: str, code: int | None = 0, timeout: float = 300, **options: Any) -> Result:
        """Takes the options of `start`."""
        return self.start(*command, **options).wait(code, timeout)

    def sh(self, script: str, **options: Any) -> str:
        """Stripped stdout of a bash script that stops at the first failure."""
        return self.run("bash", "-eo", "pipefail", "-c", script, **options).stdout.strip()

    def read(self, path: str) -> str:
        return self.run("cat", path).stdout

    def write(self, path: str, content: str | bytes, mode: str = "600") -> None:
        self.run("sh", "-ec", 'install -D -m "$1" /dev/null "$0"; cat >"$0"', path, mode, stdin=content)

    def exists(self, path: str) -> bool:
        return self.sh(f"if [ -e {shlex.quote(path)} ]; then echo yes; fi") == "yes"

    def processes(self) -> list[Path]:
        """Their folders in its /proc, as this machine reaches them. A host that is off has none."""
        init = Process([LAB_COMMAND, "pid", self.name]).wait(None).stdout.strip()
        return list(Path("/proc", init, "root/proc").glob("[0-9]*")) if init else []

    def digest(self) -> dict[str, str]:
        """Compare two to assert that nothing changed: mode and hash of each file of Kubernetes, and etcd's presence."""
        listing = self.sh(
            r"find /etc/kubernetes -type f -printf '%m:' -exec sha256sum {} \; ;"
            " if [ -d /var/lib/etcd/member ]; then stat -c 'inode:%i  %n' /var/lib/etcd/member; fi"
        )
        return {path: state for state, path in (line.split("  ", 1) for line in listing.splitlines())}

    # The agent

    def configure(self, overrides: Config) -> None:
        """Merge into this host's config; `None` removes a key."""
        self.config = merged(self.config, overrides)
        self.write(CONFIG, yaml.safe_dump(self.config, sort_keys=False))

    def configure_version(self, version: str) -> None:
        """Set the version, with its kubeadm and kubelet as components."""
        components = []
        for name in ("kubeadm", "kubelet"):
            path = f"k8s/{version}/bin/{name}"
            with (LAB_DIR / path).open("rb") as program:
                digest = hashlib.file_digest(program, "sha256").hexdigest()
            components.append({"name": name, "file": f"/lab/{path}", "path": f"/usr/bin/{name}", "sha256": digest})
        self.configure({"kubernetesVersion": f"v{version}", "components": components})

    def start_agent(self, *args: str, container: bool = False, env: Env | None = None, stdin: str = "") -> AgentProcess:
        pid_file = f"pids/{secrets.token_hex(8)}"
        program = (f"/host{AGENT}", "--host-root", "/host") if container else (AGENT,)
        command = ("sh", "-c", 'echo $$ >"$0"; exec "$@"', f"/lab/share/{pid_file}", *program, *args)
        title = f"{self.name}{' (container)' * container}: agent {shlex.join(args)}"
        proc = Path("/proc", lab_command("pid", self.name).stdout.strip(), "root/proc")
        process = AgentProcess(self._argv(command, container, env), stdin, title, proc, SHARE / pid_file)
        self.agent_runs.append(process)
        return process

    def agent(self, *args: str, code: int | None = 0, timeout: float = 300, **options: Any) -> Result:
        """Takes the options of `start_agent`."""
        return self.start_agent(*args, **options).wait(code, timeout)

    def plan(self, *args: str, **options: Any) -> list[str]:
        """The names of the steps that this command would run."""
        plan = self.agent("--dry-run", "--output", "json", *args, **options).json()
        return [step["name"] for step in plan["steps"]]

    # Kubernetes and etcd

    def kubectl(self, *args: str, local: bool = False, **options: Any) -> str:
        """Stripped stdout. Through the load balancer, or with `local` to this host's own API server."""
        server = [f"--server=https://{self.url_host}:6443"] if local else []
        return self.run("kubectl", f"--kubeconfig={ADMIN}", *server, *args, **options).stdout.strip()

    def get(self, *args: str, **options: Any) -> Any:
        return json.loads(self.kubectl("get", "-o", "json", *args, **options))

    def ready_nodes(self) -> list[str]:
        return sorted(
            node["metadata"]["name"]
            for node in self.get("nodes")["items"]
            if any(c["type"] == "Ready" and c["status"] == "True" for c in node["status"].get("conditions", []))
        )

    def api_ready(self) -> bool:
        """Whether this host's own API server says so, asked from outside."""
        return Api(self.address, timeout=2).ready()

    @property
    def etcdctl_command(self) -> list[str]:
        return [
            "etcdctl",
            f"--endpoints=https://{self.url_host}:2379",
            f"--cacert={ETCD_PKI}/ca.crt",
            f"--cert={ETCD_PKI}/healthcheck-client.crt",
            f"--key={ETCD_PKI}/healthcheck-client.key",
        ]

    def etcdctl(self, *args: str, **options: Any) -> str:
        return self.run(*self.etcdctl_command, *args, **options).stdout.strip()

    def members(self) -> list[dict[str, Any]]:
        return list(json.loads(self.etcdctl("member", "list", "-w", "json"))["members"])

    def voters(self) -> list[str]:
        return sorted(member.get("name", "") for member in self.members() if not member.get("isLearner"))

    @staticmethod
    def warnings(status: dict[str, Any]) -> list[dict[str, str]]:
        """Of what `status` has printed, without the one that the age of Debian's containerd causes."""
        return [warning for warning in status["warnings"] if warning["kind"] != "runtime"]

    def await_stream(self, timeout: float = 90) -> dict[str, Any]:
        """Until the continuous backup can be restored and is not behind. Returns that part of `status`."""

        def current() -> dict[str, Any]:
            stream: dict[str, Any] = self.agent("status", "--output", "json", code=None).json()["stream"]
            assert stream and stream["streamer"] and stream["hasBase"] and stream["lagSeconds"] < 1, stream
            return stream

        return eventually(current, "the stream", timeout=timeout)

    def run_pod(self, name: str, node: "Host | None" = None) -> str:
        """Start a pod that prints `hello from NAME` and stays, on this host or `node`. Returns its logs."""
        container = {
            "name": "main",
            "image": "registry.k8s.io/pause:3.10",
            "imagePullPolicy": "Never",
            "command": ["/bin/sh", "-c", f"echo hello from {name}; exec /bin/sleep infinity"],
        }
        spec = {
            "nodeName": (node or self).name,
            "containers": [container],
            "tolerations": [{"operator": "Exists"}],
            "terminationGracePeriodSeconds": 0,
        }
        pod = json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})
        eventually(lambda: self.kubectl("apply", "-f", "-", stdin=pod), "the default service account")
        return eventually(lambda: self.kubectl("logs", name), f"the logs of pod {name}")

    def diagnosis(self) -> str:
        """What to read after a failure."""
        script = """journalctl -u kubelet -n 25 -o cat --no-pager
            journalctl -u 'agent-*' -n 40 -o short --no-pager
            find /var/log/pods -name '*.log' -exec tail -v -n 12 {} +"""
        logs = self.run("sh", "-c", script, code=None, timeout=30).output
        runs = "".join(f"$ {run.transcript()}\n" for run in self.agent_runs[-4:])
        return runs + "==> kubelet <==\n" + "\n".join(line[:320] for line in logs.splitlines())
