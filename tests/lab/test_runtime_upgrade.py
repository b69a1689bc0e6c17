"""`apply` upgrades the container runtime that it has installed."""

import pytest

from harness import Api, eventually, mirror, released_agent
from harness.laptop import HOME, VIRTUAL_IP, Laptop
from harness.paths import AGENT

OLD = mirror.VERSIONS["containerd"]
NEW = dict(part.split("-") for part in mirror.CURRENT)["containerd"]
SETTING = "/etc/systemd/system/containerd.service.d/test.conf"
# Without its folder, containerd knows of no task for the container, and its process goes on.
LOSE_ETCD = """#!/bin/sh
rm /root/once || exit 0
for process in /proc/[0-9]*; do
  [ "$(cat $process/comm)" != etcd ] || id=$(grep -oE '[0-9a-f]{64}' $process/cgroup | head -n 1)
done
cd /run/containerd/io.containerd.runtime.v2.task/k8s.io && umount -l $id/rootfs && rm -r $id"""


def before_each_start(host, script):
    host.write("/root/before", script, mode="755")
    host.write(SETTING, "[Service]\nExecStartPre=/root/before\n", mode="644")
    host.sh("touch /root/once; systemctl daemon-reload")


def running(host):
    return host.sh("ctr version | sed -n '/Server/,$s/.*Version: *v\\?//p'").split("~")[0]


@pytest.mark.full
@pytest.mark.minutes(7)
def test_a_cluster_that_the_released_agent_installed_gets_the_new_runtime(lab):
    laptop = Laptop(lab, ["cp1", "cp2", "cp3", "w6"], ["kubernetes-1.33.4", *mirror.CURRENT])
    cp1, cp2, _, w6 = laptop.hosts
    laptop.serve_mirror()
    laptop.binary = released_agent()
    laptop.configure({"downloads": mirror.VERSIONS, "localBalancer": True})
    laptop.agent("apply", "--kubeconfig-out=admin.conf")
    laptop.binary = AGENT
    laptop.configure({"downloads": dict.fromkeys(mirror.VERSIONS)})

    before_each_start(cp1, f"#!/bin/sh\n! containerd --version | grep -F {NEW}")
    kubeconfig = (HOME / "admin.conf").read_text()
    assert "the old one runs again" in laptop.agent("apply", code=1).stderr
    assert {running(host) for host in laptop.hosts} == {OLD}
    assert "has had no security fixes" in cp1.agent("status", "--wait").stdout
    cp1.sh(f"rm {SETTING}; systemctl daemon-reload")

    with lab.client_go_writer(cp1, f"{VIRTUAL_IP}:6443") as writer:
        said = laptop.agent("apply").stderr
    print(f"{len(writer.failures)} of {len(writer.acknowledged)} writes failed: {writer.failures}")
    assert "w6: evict" in said
    assert not writer.failures and set(writer.acknowledged) <= Api(VIRTUAL_IP, kubeconfig).names()
    assert {running(host) for host in laptop.hosts} == {NEW}
    assert "unschedulable" not in cp1.get("node", "w6")["spec"] and w6.sh("systemctl is-active agent-balancer")
    assert laptop.plan() == []
    eventually(lambda: laptop.agent("status", "--all"), "a healthy fleet")

    before_each_start(cp2, LOSE_ETCD)
    cp2.sh("systemctl restart containerd")
    assert "lost track of etcd" in cp2.agent("up").stderr
    eventually(lambda: laptop.agent("status", "--all"), "a healthy fleet after the repair")
