"""How long a rotation takes. It prints its own figures."""

from itertools import cycle, islice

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


def rewriting_time(hosts: list[Host]) -> float:
    """With the services stopped, so that the step shows in a command's own events."""
    together(hosts, lambda host: host.sh("systemctl stop agent-serve"))
    for host in islice(cycle(hosts), 9):
        for event in host.agent("rotate", "encryption", "--no-wait", "-o=json", timeout=900).events:
            if (event.get("step"), event.get("state")) == ("rewrite-objects", "done"):
                assert host.agent("rotate", "status", "-o=json").json()["dependents"] == []
                return float(event["seconds"])
    raise AssertionError("no host has written the Secrets again")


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
    fill_with_secrets(hosts[0])
    print(f"rotate encryption: {SECRETS} Secrets are written again in {rewriting_time(hosts):.0f} s (target 60)")
