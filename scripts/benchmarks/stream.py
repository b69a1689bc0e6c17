"""What the continuous backup costs. Each function prints its own figures."""

import re
import secrets
import time
import zlib
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection
from statistics import mean, median, stdev

from harness import Host, Lab, Writer, eventually
from harness.api import Api, lab_network
from harness.host import ADMIN
from harness.paths import SHARE

from .work import settle

CONNECTIONS = 16
OBJECTS = 1000
ROUND_SECONDS = 4
IDLE_SECONDS = 660
IN_MEMORY = "/dev/shm/repo"
HOST_VARIABLES = "/lab/share/backup.env"


@dataclass
class Round:
    """Each is for one second."""

    writes: float
    api_server_cpu: float
    agent_cpu: float


class Rewriter(Api):
    """New objects would make the API server's garbage collections longer with every round, and the rounds uneven."""

    def write(self, name: str, data: dict[str, str]) -> None:
        super().write(f"busy-{zlib.crc32(name.encode()) % OBJECTS}", data)


def cpu_seconds(host: Host) -> list[float]:
    """Of the API server, and of the agent if it runs."""
    lines = host.sh("for pid in $(pgrep -ox kube-apiserver) $(pgrep -ox agent); do cat /proc/$pid/stat; done")
    return [*(sum(map(int, line.split()[13:17])) / 100 for line in lines.splitlines()), 0][:2]


def measure_round(lab: Lab, host: Host) -> Round:
    kubeconfig = host.read(ADMIN)
    with Writer(lambda: Rewriter(lab.endpoint, kubeconfig), CONNECTIONS, pause=0) as writer:
        time.sleep(1)
        before, start = cpu_seconds(host), time.monotonic()
        time.sleep(ROUND_SECONDS)
        after, seconds = cpu_seconds(host), time.monotonic() - start
    assert not writer.failures, writer.failures[0]
    writes = sum(0 <= when - start < seconds for when in writer.times.values())
    return Round(writes / seconds, *((late - early) / seconds for early, late in zip(before, after, strict=True)))


def summary(ratios: list[float]) -> str:
    error = stdev(ratios) / len(ratios) ** 0.5
    return f"{mean(ratios):.3f} (standard error {error:.3f}; {min(ratios):.2f} to {max(ratios):.2f})"


def stored_revision(host: Host, repository: str) -> int:
    names = host.sh(f"find {repository}/stream -type f -name '*-*[0-9]' -ignore_readdir_race -printf '%f '").split()
    return max(int(name.split("-")[1]) for name in names)


def throughput(lab: Lab, runs: int, repository: str = IN_MEMORY) -> None:
    """Short rounds in pairs, in both orders, since the machine's speed drifts by more than the cost.

    The lab has one disk, so a folder in memory stands for another machine's.
    """
    host = lab.one_host(config={"backup": {"continuous": True, "repository": repository}})
    host.await_stream()
    settle(host)
    peaks, pairs = [], []

    def streamed() -> Round:
        host.sh("systemctl start agent-streamer")
        mark = ("configmap", f"mark-{secrets.token_hex(4)}", "--output=jsonpath={.metadata.resourceVersion}")
        revision = int(host.kubectl("create", *mark))
        eventually(lambda: stored_revision(host, repository) >= revision, "its segment")
        eventually(lambda: not host.sh("pgrep -x restic || true"), "the check of the base, once at each start")
        result = measure_round(lab, host)
        peaks.append(int(host.sh("grep VmHWM /proc/$(systemctl show -P MainPID agent-streamer)/status").split()[1]))
        return result

    def plain() -> Round:
        host.sh("systemctl stop agent-streamer")
        return measure_round(lab, host)

    for number in range(runs * 8):
        pair = {side: side() for side in ((streamed, plain) if number % 2 else (plain, streamed))}
        pairs.append((pair[streamed], pair[plain]))
    print(f"stream: {median(off.writes for _, off in pairs):.0f} writes a second without it, in {len(pairs)} rounds")
    print(f"stream: with it, {summary([on.writes / off.writes for on, off in pairs])} of that; target 0.95")
    # The writes are limited by CPU time, and a share of it does not drift with the machine's speed.
    left = summary([on.api_server_cpu / off.api_server_cpu for on, off in pairs])
    print(f"stream: the API server keeps {left} of its CPU time")
    share = median(on.agent_cpu for on, _ in pairs)
    print(f"stream: it takes {share:.1%} of a core, and at most {max(peaks) >> 10} MiB (target 64)")


def throughput_on_etcds_disk(lab: Lab, runs: int) -> None:
    throughput(lab, runs, "/lab/share/repo")


def storage_requests() -> int:
    with lab_network(), closing(HTTPConnection("10.77.0.1", 9000, timeout=10)) as connection:
        connection.request("GET", "/minio/v2/metrics/cluster")
        metrics = connection.getresponse().read().decode()
    return round(sum(map(float, re.findall(r"^minio_s3_requests_total\{.*\} (\S+)$", metrics, re.MULTILINE))))


def idle(lab: Lab, _runs: int) -> None:
    """As the S3 server counts them, over one merge of segments. A base is counted apart, twice for a day."""
    location, variables = lab.minio()
    (SHARE / "backup.env").write_text("".join(f"{name}={value}\n" for name, value in variables.items()))
    backup = {"repository": location, "environmentFile": HOST_VARIABLES, "continuous": True}
    [host] = lab.up("cp1", config={"backup": backup})
    host.agent("backup", "init")
    host.agent("bootstrap")
    host.await_stream()
    settle(host)
    counts = []
    for action in (lambda: None, lambda: host.agent("backup"), lambda: time.sleep(IDLE_SECONDS - 30)):
        action()
        time.sleep(30)  # MinIO caches its metrics
        counts.append(storage_requests())
    base, quiet = counts[1] - counts[0], counts[2] - counts[1]
    daily = quiet * 86400 / IDLE_SECONDS + 2 * base
    print(f"idle: {quiet} requests in {IDLE_SECONDS} s, and {base} for a base: {daily:.0f} a day (target 10,000)")
