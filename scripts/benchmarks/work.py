"""One measurement of each kind of work. "Done" is judged here, in the same way for both sides."""

import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from harness import DRAINING, STRICT, AgentProcess, Host, Lab, Process, Writer, eventually

from . import fill
from .sides import NEW, OLD, Side

THREE = ("cp1", "cp2", "cp3")
VIRTUAL_IP = "10.77.0.100"
CONFIG_MAPS = 20_000  # about 250 MiB
BACKUPS = 3  # in each lab, since filling it takes far longer than a backup
LARGE = 2048  # MiB
LARGE_QUOTA = {"etcd": {"extraArgs": {"quota-backend-bytes": str(8 << 30)}}}


@dataclass
class Sample:
    work: str
    seconds: float
    writes: dict[str, Writer] = field(default_factory=dict)  # by what they went through
    peak_memory: float | None = None  # MiB, of the agent alone
    database: float | None = None  # MiB


def boot(lab: Lab, side: Side, *names: str, **options: Any) -> list[Host]:
    hosts = lab.up(*names, version=OLD, **options)
    for host in hosts:
        side.prepare(host)
    return hosts


def until_ready(hosts: list[Host], action: Callable[[], object]) -> float:
    """Seconds until the commands have ended and every host's API server is ready."""
    start = time.monotonic()
    action()
    for host in hosts:
        eventually(host.api_ready, f"the API server of {host.name}", timeout=240, every=0.05)
    return time.monotonic() - start


def settle(host: Host) -> None:
    ready = ("wait", "-n", "kube-system", "--for=condition=Ready", "pod", "--all")
    eventually(lambda: host.kubectl(*ready), "the cluster's pods", timeout=240)


def peak_memory(process: Process) -> float | None:
    return process.peak_memory() if isinstance(process, AgentProcess) else None


def bootstrap(lab: Lab, side: Side) -> Iterator[Sample]:
    hosts = boot(lab, side, "cp1")
    yield Sample("bootstrap", until_ready(hosts, lambda: side.bootstrap(hosts[0])))


def three_hosts(lab: Lab, side: Side) -> Iterator[Sample]:
    """Three hosts from nothing, and then their upgrade."""
    hosts = boot(lab, side, *THREE, images=[f"kubernetes-{NEW}"])
    side.new_repository(hosts, "/lab/share/repo")
    seconds = until_ready(hosts, lambda: side.form(hosts))
    assert hosts[0].voters() == list(THREE)
    yield Sample("up", seconds)

    yield upgrade(lab, side, hosts, "upgrade", {"draining": DRAINING})


def behind_virtual_ip(lab: Lab, side: Side) -> Iterator[Sample]:
    """The agent alone, and for its failed writes: twice the clients slow it."""
    hosts = boot(lab, side, *THREE, images=[f"kubernetes-{NEW}"], config={"virtualIP": VIRTUAL_IP})
    side.new_repository(hosts, "/lab/share/repo")
    until_ready(hosts, lambda: side.form(hosts))
    yield upgrade(lab, side, hosts, "virtual-ip", {"virtual IP": f"{VIRTUAL_IP}:6443", "strict": STRICT})


def upgrade(lab: Lab, side: Side, hosts: list[Host], work: str, servers: dict[str, str]) -> Sample:
    settle(hosts[0])
    with ExitStack() as stack:
        writes = {way: stack.enter_context(lab.client_go_writer(hosts[0], at)) for way, at in servers.items()}
        seconds = until_ready(hosts, lambda: side.upgrade(hosts))
    for way, writer in writes.items():
        writer.assert_none_lost()
        for failure in writer.failures:
            print(f"  failed ({way}): {failure}", file=sys.stderr)
    for host in hosts:
        assert f'"v{NEW}"' in host.kubectl("get", "--raw", "/version", local=True)
    return Sample(work, seconds, writes)


def filled_host(lab: Lab, side: Side) -> Host:
    [host] = boot(lab, side, "cp1", config=LARGE_QUOTA)
    until_ready([host], lambda: side.bootstrap(host))
    fill.with_config_maps(host, CONFIG_MAPS)
    return host


def backup_and_restore(lab: Lab, side: Side) -> Iterator[Sample]:
    yield from backups_and_restores(lab, side, filled_host(lab, side), "")


def large_backup_and_restore(lab: Lab, side: Side) -> Iterator[Sample]:
    fill.with_random_keys(host := filled_host(lab, side), LARGE)
    yield from backups_and_restores(lab, side, host, "-large")


def backups_and_restores(lab: Lab, side: Side, host: Host, suffix: str) -> Iterator[Sample]:
    """Each backup goes to a repository of its own, and is restored from there."""
    for number in range(BACKUPS):
        side.new_repository([host], f"/lab/share/repo{suffix}-{number}")
        yield backup(lab, side, host, f"backup{suffix}")
        yield restore(lab, side, host, f"restore{suffix}")
        host.get("configmap", f"fill-{CONFIG_MAPS - 1}", local=True)
        host.sh(f"rm -r /lab/share/repo{suffix}-{number}/data/*")


def backup(lab: Lab, side: Side, host: Host, work: str) -> Sample:
    lab.wait_for_endpoint()
    settle(host)
    size = fill.database_size(host)
    with lab.writer(host, connections=3) as probe:
        process = side.start_backup(host)
        peak = peak_memory(process)
        seconds = process.wait(timeout=900).seconds
    return Sample(work, seconds, {"kept-alive": probe}, peak, size)


def restore(lab: Lab, side: Side, host: Host, work: str) -> Sample:
    """Done at the first moment that /readyz is ok, whatever the command goes on to do."""
    lab.replace(host)
    side.prepare(host)
    start = time.monotonic()
    process = side.start_restore(host)

    with ThreadPoolExecutor(1) as pool:
        peak = pool.submit(peak_memory, process)
        eventually(lambda: host.api_ready() or not process.running, "the API server", timeout=900, every=0.05)
        seconds = time.monotonic() - start
        process.wait(timeout=900)
    assert host.api_ready(), "the restore ended without a ready API server"
    return Sample(work, seconds, peak_memory=peak.result(), database=fill.database_size(host))
