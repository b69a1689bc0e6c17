"""How long a rotation takes. It prints its own figures."""

import time
from statistics import median

from harness import Api, Host, Lab, together
from harness.host import ADMIN

from . import work
from .sides import NEW, Agent

SECRETS = 10_000
WRITERS = 16


def fill_with_secrets(host: Host) -> None:
    kubeconfig = host.read(ADMIN)

    def write(first: int) -> None:
        api = Api(host.address, kubeconfig, timeout=60)
        for n in range(first, SECRETS, WRITERS):
            body = {"metadata": {"name": f"secret-{n}"}, "stringData": {"key": f"value {n} " * 100}}
            api.request("POST", "/api/v1/namespaces/default/secrets", body)

    together(range(WRITERS), write)


def rewriting_time(host: Host) -> float:
    """With the service stopped, so that the step shows in the command's own events."""
    host.sh("systemctl stop agent-serve")
    events = host.agent("rotate", "encryption", "-o=json", timeout=900).events
    assert host.agent("rotate", "status", "-o=json").json()["dependents"] == []
    [step] = [it for it in events if (it.get("step"), it.get("state")) == ("rewrite-objects", "done")]
    host.agent("rotate", "finish", "--now", "--yes", timeout=900)
    return float(step["seconds"])


def replacing_time(host: Host) -> float:
    """kubectl must change each Secret for the server to write it, as it would under a new key."""
    kubectl = f"kubectl --kubeconfig={ADMIN}"
    relabel = f"""sed 's/"type": "Opaque"/&, "stringData": {{"run": "{time.time()}"}}/'"""
    replace = f"{kubectl} get secrets -o json | {relabel} | {kubectl} replace -f - | grep -c replaced"
    result = host.run("sh", "-c", replace, timeout=3600)
    assert int(result.stdout) == SECRETS
    return result.seconds


def secrets(lab: Lab, runs: int) -> None:
    host = lab.one_host()
    fill_with_secrets(host)
    samples = [(rewriting_time(host), replacing_time(host)) for _ in range(runs)]
    ours, theirs = (median(side) for side in zip(*samples, strict=True))
    print(f"{SECRETS} Secrets: {ours:.0f} s beside kubectl's {theirs:.0f} s, or {ours / theirs:.2f} (target 0.5)")


def three_hosts(lab: Lab, _runs: int) -> None:
    hosts = lab.three_hosts(images=[f"kubernetes-{NEW}"])
    work.settle(hosts[0])
    upgrade = work.until_ready(hosts, lambda: Agent().upgrade(hosts))
    work.settle(hosts[0])
    rotation = hosts[0].agent("rotate", "all", timeout=900)
    assert "has switched" in rotation.stdout and "not followed" not in rotation.stdout, rotation.stdout
    ratio = rotation.seconds / upgrade
    print(f"rotate all: {rotation.seconds:.0f} s, {ratio:.1f} times an upgrade's {upgrade:.0f} s (target 3)")
    print(f"rotate finish --now: {hosts[0].agent('rotate', 'finish', '--now', timeout=900).seconds:.0f} s")
