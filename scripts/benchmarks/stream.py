"""What the continuous backup costs. Each function prints its own figures."""

import re
import secrets
import time
from contextlib import closing
from http.client import HTTPConnection
from statistics import mean, median, stdev

from harness import Host, Lab, eventually
from harness.api import lab_network
from harness.paths import SHARE

from .work import settle

CONNECTIONS = 16
ROUND_SECONDS = 6
IDLE_SECONDS = 660
SEGMENTS = "repo/stream/*/*/*-*[0-9]"
HOST_VARIABLES = "/lab/share/backup.env"


def cpu_seconds(host: Host) -> float:
    """Of the service agent-serve."""
    fields = host.sh("cat /proc/$(systemctl show -P MainPID agent-serve)/stat").split()
    return (int(fields[13]) + int(fields[14])) / 100


def writes_a_second(lab: Lab, host: Host) -> float:
    with lab.writer(host, CONNECTIONS, pause=0) as writer:
        time.sleep(1)
        start = time.monotonic()
        time.sleep(ROUND_SECONDS)
    assert not writer.failures, writer.failures[0]
    return sum(0 <= when - start < ROUND_SECONDS for when in writer.times.values()) / ROUND_SECONDS


def throughput(lab: Lab, runs: int) -> None:
    """Short rounds in pairs, in both orders, since the machine's speed drifts by more than the cost."""
    host = lab.one_host(config={"backup": {"continuous": True}})
    host.await_stream()
    settle(host)
    ratios, rates, shares, peaks = [], [], [], []

    def streamed() -> float:
        host.sh("systemctl start agent-serve")
        mark = ("configmap", f"mark-{secrets.token_hex(4)}", "--output=jsonpath={.metadata.resourceVersion}")
        revision = int(host.kubectl("create", *mark))
        eventually(lambda: any(int(it.name.split("-")[1]) >= revision for it in SHARE.glob(SEGMENTS)), "its segment")
        before, start = cpu_seconds(host), time.monotonic()
        rate = writes_a_second(lab, host)
        shares.append((cpu_seconds(host) - before) / (time.monotonic() - start))
        peaks.append(int(host.sh("grep VmHWM /proc/$(systemctl show -P MainPID agent-serve)/status").split()[1]))
        return rate

    def plain() -> float:
        host.sh("systemctl stop agent-serve")
        rates.append(writes_a_second(lab, host))
        return rates[-1]

    for number in range(runs * 4):
        order = (streamed, plain) if number % 2 else (plain, streamed)
        pair = {side: side() for side in order}
        ratios.append(pair[streamed] / pair[plain])
    print(f"stream: {median(rates):.0f} writes a second without it (median of {len(rates)} rounds)")
    print(f"stream: with it, {median(ratios):.3f} of that ({min(ratios):.2f} to {max(ratios):.2f}; target 0.95)")
    print(f"stream: the mean is {mean(ratios):.3f}, with a standard error of {stdev(ratios) / len(ratios) ** 0.5:.3f}")
    print(f"stream: it takes {median(shares):.1%} of a core, and at most {max(peaks) >> 10} MiB (target 64)")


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
