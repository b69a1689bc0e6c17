"""The commands that read the data, with many small objects and with ten times as many. It prints its own figures."""

from statistics import median

from harness import Api, Host, Lab, together
from harness.host import ADMIN
from harness.laptop import Laptop
from harness.paths import SHARE

from . import fill, work

USUAL = 20_000
PASSWORD = "/etc/kubernetes/backup-password"
COMMANDS = (
    "status",
    "metrics",
    "up",
    "backup",
    "backup list",
    "backup verify",
    "top",
    "history --deleted",
    "history show cm/small-0",
    "undelete cm/gone --dry-run",
    "restore --replace --dry-run",
    "upgrade --dry-run",
    "rotate encryption --dry-run",
    "support-bundle --out=/root/support.tar.gz",
    "etcd defrag",
)
FROM_LAPTOP = ("status", "backup", "history --deleted", "apply --dry-run")


def add_small_objects(host: Host, numbers: range) -> None:
    kubeconfig = host.read(ADMIN)

    def write(first: int) -> None:
        api = Api(host.address, kubeconfig, timeout=60)
        for n in numbers[first :: fill.WRITERS]:
            body = {"metadata": {"name": f"small-{n}"}, "data": {"text": f"value {n} " * 50}}
            api.request("POST", "/api/v1/namespaces/default/configmaps", body)

    together(range(fill.WRITERS), write)


def on_host(host: Host, command: str, runs: int) -> tuple[float, float]:
    """Seconds, and the peak in MiB."""
    seconds, peaks = [], []
    for _ in range(runs):
        host.sh("rm -f /root/support.tar.gz")
        process = host.start_agent(*command.split())
        peaks.append(process.peak_memory())
        # The plan of a restore beside a living cluster may end in a refusal.
        result = process.wait(None if command.startswith("restore") else 0, timeout=900)
        seconds.append(result.seconds)
    return median(seconds), max(peaks)


def measure(laptop: Laptop, runs: int) -> dict[str, tuple[float, float]]:
    [host] = laptop.hosts
    host.kubectl("create", "configmap", "gone")
    host.kubectl("delete", "configmap", "gone")
    host.await_stream(timeout=600)
    figures = {command: on_host(host, command, runs) for command in COMMANDS}
    for command in FROM_LAPTOP:
        figures[f"{command}, from the laptop"] = median(laptop.agent(*command.split()).seconds for _ in range(runs)), 0
    return figures


def small_objects(lab: Lab, runs: int) -> None:
    laptop = Laptop(lab, ["cp1"], ["kubernetes-1.33.4"])
    backup = {"repository": "/lab/share/repo", "passwordFile": PASSWORD, "continuous": True}
    laptop.configure({"backup": backup} | work.LARGE_QUOTA)
    laptop.serve_mirror()
    laptop.agent("apply", f"--secret={PASSWORD}={SHARE}/password")
    add_small_objects(laptop.hosts[0], range(USUAL))
    usual = measure(laptop, runs)
    add_small_objects(laptop.hosts[0], range(USUAL, 10 * USUAL))
    print(f"With {USUAL} and {10 * USUAL} objects; the targets are 10 times and 64 MiB.")
    for command, (seconds, peak) in measure(laptop, runs).items():
        before, memory = usual[command][0], f", in {peak:.0f} MiB" if peak else ""
        print(f"{command}: {before:.1f} s and {seconds:.1f} s, or {seconds / before:.1f} times{memory}")
