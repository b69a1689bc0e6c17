"""Hosts are patched and rebooted by one command, by hand and in a window, and no client notices."""

import json
import threading
import time
from contextlib import contextmanager

import pytest
import shop

from harness import Api, eventually
from harness.firmware import Firmware
from harness.laptop import VIRTUAL_IP, Laptop
from harness.paths import SHARE

pytestmark = [pytest.mark.full, pytest.mark.minutes(3)]
NAMES = ["cp1", "cp2", "cp3", "w6", "w7"]
PASSWORD = "/etc/kubernetes/backup-password"
PATCH = "echo patched >>/var/patches; touch /run/reboot-required"


@pytest.fixture(scope="module")
def laptop(module_lab):
    laptop = Laptop(module_lab, NAMES, ["kubernetes-1.33.4"])
    laptop.configure({"backup": {"repository": "/lab/share/repo", "passwordFile": PASSWORD}})
    laptop.serve_mirror()
    laptop.agent("apply", f"--secret={PASSWORD}={SHARE}/password", "--kubeconfig-out=admin.conf")
    container = {"name": "main", "image": "registry.k8s.io/pause:3.10"}
    web = shop.workload(
        "Deployment", "web", {"containers": [container], "terminationGracePeriodSeconds": 0}, replicas=3
    )
    budget = {"minAvailable": 2, "selector": {"matchLabels": {"app": "web"}}}
    shop.apply(laptop.hosts[0], "default", web, shop.thing("PodDisruptionBudget", "web", "policy/v1", spec=budget))
    laptop.hosts[0].kubectl("rollout", "status", "deployment/web", "--timeout=120s")
    return laptop


@contextmanager
def unnoticed(laptop):
    """No write fails, the budget holds, and no two hosts are off together."""
    cp1, ready, stop = laptop.hosts[0], [], threading.Event()
    kubeconfig = cp1.read("/etc/kubernetes/admin.conf")

    def count():
        while not stop.wait(1):
            try:
                pods = Api(VIRTUAL_IP, kubeconfig).request("GET", "/api/v1/namespaces/default/pods")
            except OSError:
                continue
            living = [it for it in json.loads(pods)["items"] if "deletionTimestamp" not in it["metadata"]]
            ready.append(sum(it["status"]["phase"] == "Running" for it in living))

    counter = threading.Thread(target=count, daemon=True)
    counter.start()
    try:
        with Firmware(laptop.hosts) as firmware, laptop.lab.client_go_writer(cp1, f"{VIRTUAL_IP}:6443") as writer:
            yield firmware
    finally:
        stop.set()
        counter.join()
    print(f"{len(writer.failures)} of {len(writer.acknowledged)} writes failed")
    writer.assert_none_lost()
    # etcd fails a read that is under way as the leadership moves, which it does once.
    assert len(writer.failures) <= 1 and all("leader changed" in it for it in writer.failures)
    assert min(ready) >= 2 and firmware.most_off == 1


def in_service(laptop):
    status = laptop.agent("status", "--all", "--wait", "-o=json").json()
    warnings = [it["kind"] for host in status["hosts"] for it in host["status"]["warnings"]]
    return not status["cordoned"] and "maintenance" not in warnings


def test_one_command_does_every_host_once_although_it_is_killed(laptop):
    assert "No host needs" in laptop.agent("reboot", "--if-required").stdout
    command = ("reboot", "--if-required", "--run", PATCH)
    assert len(laptop.agent(*command, "--dry-run", "-o=json").json()["steps"]) == len(NAMES)
    with unnoticed(laptop) as firmware:
        first = laptop.start(*command)
        first.wait_line("cp3: evict", timeout=400)
        first.stop()
        print(laptop.agent(*command).stderr)
    assert sorted(firmware.boots) == NAMES and in_service(laptop)
    assert [host.read("/var/patches") for host in laptop.hosts] == ["patched\n"] * len(NAMES)


def test_an_ordinary_reboot_hands_over_first(laptop):
    [holder] = [host for host in laptop.hosts if VIRTUAL_IP in host.read("/proc/net/fib_trie")]
    with unnoticed(laptop) as firmware:
        holder.sh("systemd-run --on-active=1s --timer-property=AccuracySec=100ms systemctl reboot")
        eventually(lambda: firmware.boots, "the reboot", timeout=180)
        assert in_service(laptop)
    assert "stopped in order" in holder.sh("journalctl --merge --unit agent-hand-over")


def test_a_permit_keeps_every_other_member_up(laptop):
    cp1, cp2, _ = laptop.hosts[:3]
    assert "stays drained" in laptop.agent("reboot", "--limit=cp2,w6", "--run=echo broken; exit 5", code=1).stderr
    assert cp2.api_ready() and cp1.get("node", "cp2")["spec"]["unschedulable"]
    for command in (["certs", "renew", "--all"], ["stop"], ["leave"], ["etcd", "defrag"], ["maintenance", "begin"]):
        assert "cp2 has been in maintenance" in cp1.agent(*command, code=3).stderr
    assert "it is in maintenance" in laptop.agent("apply", code=3).stderr
    laptop.agent("backup")
    laptop.agent("maintenance", "end", "--on=cp2")
    laptop.agent("maintenance", "begin", "--on=cp1")
    assert not cp1.api_ready() and "in maintenance" in laptop.agent("reboot", code=3).stderr
    laptop.agent("maintenance", "end", "--on=cp1")
    assert in_service(laptop)


def test_a_host_that_does_not_return_stops_the_rest(laptop):
    cp1, _, cp3 = laptop.hosts[:3]
    with Firmware(laptop.hosts) as firmware:
        firmware.broken.add("cp2")
        assert "w6 were left" in laptop.agent("reboot", "--limit=cp2,w6", "--timeout=40s", code=1).stderr
        assert "cp2 has been in maintenance" in cp3.agent("maintenance", "reboot", code=3).stderr
        cp1.kubectl("create", "configmap", "quorum")
        firmware.broken.clear()
        eventually(lambda: in_service(laptop), "cp2 to end its maintenance by itself", timeout=240)
    assert firmware.boots == ["cp2"]


def test_hosts_take_turns_in_their_window(laptop):
    def window(begins):
        hours = [time.strftime("%H:%M", time.gmtime(time.time() + 3600 * it)) for it in (begins, begins + 3)]
        laptop.configure({"rebootWindow": dict(zip(("from", "to"), hours, strict=True))})
        laptop.agent("apply")

    window(5)
    for host in laptop.hosts:
        host.sh("touch /run/reboot-required; rm -f /var/lib/controlplane-agent/last-reboot")
    time.sleep(25)
    assert laptop.hosts[0].get("nodes", "-l=controlplane-agent/maintenance")["items"] == []
    for host in laptop.hosts:
        host.sh("rm /run/reboot-required")
    window(-1)
    with unnoticed(laptop) as firmware:
        for host in laptop.hosts:
            host.sh("touch /run/reboot-required")
        eventually(lambda: len(firmware.boots) == len(NAMES), "every host's reboot", timeout=900)
        eventually(lambda: in_service(laptop), "the last host", timeout=240)
    assert sorted(firmware.boots) == NAMES
