"""`apply --restore`, on a living cluster and on bare hosts."""

import time
from datetime import UTC, datetime

import pytest

from harness.laptop import Laptop
from harness.paths import SHARE

PASSWORD = "/etc/kubernetes/backup-password"
SECRET = f"--secret={PASSWORD}={SHARE}/password"


def names(host):
    return {it["metadata"]["name"] for it in host.get("configmaps")["items"]} - {"kube-root-ca.crt"}


@pytest.mark.full
@pytest.mark.minutes(7)
def test_a_living_cluster_goes_back_and_a_lost_one_returns(lab):
    laptop = Laptop(lab, ["cp1", "cp2", "cp3", "w6"], ["kubernetes-1.33.4"])
    laptop.configure({"backup": {"repository": "/lab/share/repo", "passwordFile": PASSWORD, "continuous": True}})
    laptop.serve_mirror()
    laptop.agent("apply", SECRET)
    cp1, *others, w6 = laptop.hosts
    cp1.kubectl("create", "configmap", "before")
    cp1.kubectl("label", "node", "cp2", "disk=ssd")
    cp1.kubectl("cordon", "cp3")
    time.sleep(2)
    moment = f"--at={datetime.now(UTC).isoformat()}"
    time.sleep(2)
    cp1.kubectl("create", "configmap", "after")
    cp1.await_stream()

    assert "the cluster lives" in laptop.agent("apply", "--restore", "--yes", code=3).stderr
    assert "has no backup" in laptop.agent("apply", "--restore", "--snapshot=ffff", "--yes", code=3).stderr
    assert "Pass --yes" in laptop.agent("apply", "--restore", moment, code=3).stderr
    assert names(cp1) == {"before", "after"} and len(cp1.voters()) == 3
    print(said := laptop.agent("apply", "--restore", moment, "--yes").stderr)
    assert "Start them with" not in said, "it has stopped the other hosts itself"
    assert names(cp1) == {"before"} and len(cp1.voters()) == 3
    assert (
        cp1.get("node", "cp2")["metadata"]["labels"]["disk"] == "ssd"
        and cp1.get("node", "cp3")["spec"]["unschedulable"]
    )

    cp1.kubectl("create", "configmap", "last")
    cp1.await_stream()
    for host in (cp1, *others):
        host.wipe()
    [cp1] = laptop.boot("cp1")
    laptop.configure({"nodes": {"cp2": None, "cp3": None}})
    assert "pass --restore" in laptop.agent("apply", SECRET, code=3).stderr
    print(laptop.agent("apply", "--restore", SECRET).stderr)
    assert names(cp1) == {"before", "last"}
    cp1.run_pod("new", w6)
    laptop.agent("apply", "--check")
