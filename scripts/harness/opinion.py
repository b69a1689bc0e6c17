"""The second opinion: what "Healthy." promises, proven with stock tools and with none of the agent's checks."""

import base64
import ipaddress
import json
import re
import secrets
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from .config import Config
from .host import CONFIG, Env, Host
from .paths import LAB_COMMAND, LAB_DIR, NETWORK
from .process import Process
from .repository import Repository, last_revision, restic_variables
from .waiting import eventually, together

# The agent has a minute to repair a shortfall or to call it a fault. A batch of segments may take as long.
PATIENCE = 75
MARKER = "/second-opinion"
UUID = re.compile(rb"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")

Status = dict[str, Any]


@dataclass(frozen=True)
class Identity:
    """A restore keeps the UID of kube-system, and gives etcd a new cluster ID."""

    uid: bytes
    etcd_cluster: int


class Etcd:
    """A running member, asked over the lab's network with its own certificate."""

    def __init__(self, root: Path, flags: dict[str, str]) -> None:
        """`root` is that of its container."""
        files = {"--cacert": "--trusted-ca-file", "--cert": "--cert-file", "--key": "--key-file"}
        self._options = [f"{ours}={root}{flags[its]}" for ours, its in files.items()]
        self._options += [f"--endpoints={flags['--advertise-client-urls']}", "--insecure-skip-tls-verify"]

    @staticmethod
    def on(host: Host) -> "Etcd | None":
        """`None` also for a host that is off."""
        for process in host.processes():
            with suppress(OSError):  # it has ended
                program, *words = (process / "cmdline").read_text(errors="replace").split("\0")
                flags = dict(word.partition("=")[::2] for word in words)
                if Path(program).name == "etcd" and "--cert-file" in flags:
                    return Etcd(process / "root", flags)
        return None

    def _ask(self, *args: str) -> Any:
        etcdctl = [str(LAB_DIR / "tools/bin/etcdctl"), *self._options, "--dial-timeout=3s", "--command-timeout=3s"]
        return Process([LAB_COMMAND, "net", "env", "-i", *etcdctl, "-w", "json", *args]).wait().json()

    def identity(self) -> Identity | None:
        """`None` if it does not answer. It needs no quorum."""
        try:
            answer = self._ask("get", "--consistency=s", "/registry/namespaces/kube-system")
        except AssertionError:
            return None
        uid = UUID.search(base64.b64decode(answer["kvs"][0]["value"])) if "kvs" in answer else None
        return Identity(uid[0] if uid else b"", answer["header"]["cluster_id"])

    def write_marker(self) -> int:
        """Returns its revision."""
        return int(self._ask("put", MARKER, "written")["header"]["revision"])


def identity_of(host: Host) -> Identity | None:
    return etcd.identity() if (etcd := Etcd.on(host)) else None


def etcd_of(host: Host) -> tuple[Etcd, Identity]:
    def answering() -> tuple[Etcd, Identity] | None:
        etcd = Etcd.on(host)
        return (etcd, identity) if etcd and (identity := etcd.identity()) else None

    found = eventually(answering, f"etcd on {host} to answer", timeout=15)
    assert found
    return found


def config_of(host: Host) -> Config:
    """The file itself, since a scenario may have written it by any means."""
    config = yaml.safe_load(host.run("cat", CONFIG, code=None).stdout)
    return config if isinstance(config, dict) else {}


def assert_restorable(host: Host, timeout: float = PATIENCE, env: Env | None = None) -> None:
    """The repository in this host's config has a whole backup of the etcd cluster that runs there.

    With a continuous backup, the segments' names also lead from it, without a gap, to a revision that is written now.
    `env` adds to restic's variables.
    """
    settings = config_of(host)["backup"]
    repository = Repository(host, restic_variables(host, settings) | (env or {}))
    etcd, identity = etcd_of(host)
    marker = eventually(etcd.write_marker, "a write to etcd", timeout=timeout) if settings.get("continuous") else None

    def is_restorable() -> bool:
        backups = [it for it in repository.snapshots() if "controlplane-agent" in it.tags]
        own = [it for it in backups if int(it.tags["etcd-cluster"], 16) == identity.etcd_cluster]
        assert own, f"none of the {len(backups)} backups is of etcd cluster {identity.etcd_cluster:x}"
        usable = [it for it in own if it.stream or not marker]
        assert usable, "no backup of this etcd cluster is the base of a stream"
        newest = max(usable, key=lambda it: it.revision)
        repository.assert_whole(newest)
        if marker:
            reached = last_revision(newest.revision, repository.segment_names(newest))
            assert reached >= marker, f"the stream leads from revision {newest.revision} to {reached}, not to {marker}"
        return True

    eventually(is_restorable, f"the cluster of {host} to be restorable", timeout=timeout, every=1)


def assert_one_cluster(host: Host, hosts: list[Host], timeout: float = PATIENCE) -> None:
    """No etcd with this cluster's data answers under another cluster ID."""
    _, own = etcd_of(host)

    def is_rival(other: Host) -> bool:
        identity = identity_of(other)
        return identity is not None and identity.uid == own.uid and identity != own

    def is_alone() -> bool:
        others = [other for other in hosts if other is not host]
        rivals = [other for other, rival in zip(others, together(others, is_rival), strict=True) if rival]
        assert not rivals, f"{rivals} serve a second cluster beside that of {host}"
        return True

    eventually(is_alone, "one cluster", timeout=timeout, every=1)


def assert_one_holder(address: str, hosts: list[Host], timeout: float = PATIENCE) -> None:
    def holds(host: Host) -> bool:
        listing = Process(["ip", "-n", f"{NETWORK.name}-{host.name}", "-json", "address"]).wait(None).stdout
        held = [ipaddress.ip_address(it["local"]) for link in json.loads(listing or "[]") for it in link["addr_info"]]
        return ipaddress.ip_address(address) in held

    def has_one_holder() -> bool:
        holders = [host for host in hosts if holds(host)]
        assert len(holders) == 1, f"{address} is held by {holders}"
        return True

    eventually(has_one_holder, "one holder of the virtual IP", timeout=timeout)


def assert_runs_a_pod(host: Host, timeout: float = PATIENCE) -> None:
    """Through the endpoint, the scheduler and a control-plane host's kubelet. The pod is deleted again."""
    name = f"second-opinion-{secrets.token_hex(4)}"
    spec = {
        "containers": [{"name": "main", "image": "registry.k8s.io/pause:3.10", "imagePullPolicy": "IfNotPresent"}],
        "nodeSelector": {"node-role.kubernetes.io/control-plane": ""},
        "tolerations": [{"operator": "Exists"}],
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": 0,
    }
    pod = json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})
    kubectl = partial(host.kubectl, "--namespace=kube-system")

    def is_ready() -> str:
        kubectl("apply", "--validate=false", "-f", "-", stdin=pod)
        return kubectl("wait", "--for=condition=Ready", f"pod/{name}", f"--timeout={min(timeout, 15)}s")

    try:
        eventually(is_ready, "a pod to run", timeout=timeout)
    finally:
        kubectl("delete", "pod", name, "--force", "--wait=false", code=None)


def healthy_status(host: Host) -> Status | None:
    """What `status` says, if it says that the cluster is healthy."""
    result = host.run("agent", "status", "--output", "json", code=None)
    status: Status | None = result.json() if result.code == 0 else None
    return status if status and status["healthy"] else None


def promises_a_restore(status: Status) -> bool:
    """It does, unless it says itself that there is no backup yet or that it could not look."""
    warned = {warning["kind"] for warning in status["warnings"]} & {"backup", "stream"}
    return not warned and not any("repository" in line for line in status["unchecked"])


def proofs(host: Host, status: Status, hosts: list[Host], timeout: float) -> dict[str, Callable[[], None]]:
    """One for each promise that this status makes."""
    config = config_of(host)
    found: dict[str, Callable[[], None]] = {
        "one cluster": partial(assert_one_cluster, host, hosts, timeout),
        "a pod": partial(assert_runs_a_pod, host, timeout),
    }
    if address := config.get("virtualIP"):
        found["one holder"] = partial(assert_one_holder, address, hosts, timeout)
    if config.get("backup") and promises_a_restore(status):
        found["restorable"] = partial(assert_restorable, host, timeout)
    return found


def members_by_cluster(hosts: list[Host]) -> list[list[Host]]:
    clusters = defaultdict(list)
    for host, identity in zip(hosts, together(hosts, identity_of), strict=True):
        if identity:
            clusters[identity].append(host)
    return list(clusters.values())


def prove(host: Host, status: Status, hosts: list[Host], timeout: float) -> list[str]:
    """A proof may fail only if `status` has taken its word back by then."""
    due = proofs(host, status, hosts, timeout)
    try:
        together(due.values(), lambda proof: proof())
    except AssertionError as error:
        later = healthy_status(host)
        if later and proofs(host, later, hosts, timeout).keys() >= due.keys():
            raise AssertionError(f"`status` on {host} says healthy, but the harness {error}") from None
        return []
    return list(due)


def second_opinion(hosts: list[Host], timeout: float = PATIENCE) -> list[str]:
    """Prove each cluster that `status` calls healthy on one of its members. Returns the names of what was proven."""
    proven = []
    for members in members_by_cluster(hosts):
        for host in members:
            if status := healthy_status(host):
                proven += prove(host, status, hosts, timeout)
                break
    return proven
