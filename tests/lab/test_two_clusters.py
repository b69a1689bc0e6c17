"""Old hosts come back after a restore. The first two scenarios follow the runbook "Two clusters"."""

import pytest

from harness import Api, eventually, together
from harness.host import ADMIN
from harness.laptop import VIRTUAL_IP, Laptop

pytestmark = pytest.mark.full

CONFIG = {"endpoint": None, "virtualIP": VIRTUAL_IP, "backup": {"continuous": True}}
FENCE = "/var/lib/controlplane-agent/fence.json"
DATA = "/var/lib/etcd/member/snap/db"


def cluster(lab, *names, config=CONFIG):
    first, *others = hosts = lab.up(*names, config=config)
    first.agent("bootstrap")
    first.agent("backup")
    for host in others:
        host.agent("join")
    first.await_stream()
    return hosts


def status(host):
    return host.agent("status", "--output", "json", code=None).json()


def holders(hosts):
    return [host for host in hosts if VIRTUAL_IP in host.read("/proc/net/fib_trie")]


def is_cut_off(host):
    """A host that `apply` prepared has no `ip` of its own."""
    return "blackhole" in host.sh("chroot /lab/base sh -c 'ip -4 rule && ip -6 rule'")


def is_stopped(host):
    return not host.sh("ls /etc/kubernetes/manifests; pgrep -x etcd || true")


def await_fence(hosts):
    eventually(lambda: all(host.exists(FENCE) and is_cut_off(host) for host in hosts), "the fence")


def assert_no_fence(hosts):
    assert [host for host in hosts if host.exists(FENCE) or is_cut_off(host)] == []


def names_at_the_virtual_ip(host):
    return eventually(lambda: Api(VIRTUAL_IP, host.read(ADMIN)).names(), "an answer at the virtual IP")


@pytest.mark.minutes(6)
def test_old_hosts_that_boot_fence_themselves_and_join_a_successor_that_their_config_does_not_list(lab):
    old = cp1, cp2, cp3 = cluster(lab, "cp1", "cp2", "cp3")
    together(old, lambda host: host.off())
    [cp4] = lab.up("cp4", config=CONFIG)
    cp4.agent("restore")
    eventually(lambda: cp4.kubectl("create", "configmap", "new"), "a write")
    cp4.await_stream()

    together(old, lambda host: host.boot())
    await_fence(old)
    eventually(lambda: cp1.kubectl("get", "nodes", local=True), "the old API server, from its own host")
    assert not Api(cp1.address, timeout=2).serves()
    assert holders([*old, cp4]) == [cp4] and "new" in names_at_the_virtual_ip(cp4)
    for host in old:
        assert "is fenced" in host.sh("journalctl --boot --unit agent-serve")
        log = host.sh("journalctl --boot --unit agent-virtual-ip")
        assert "host holds the virtual IP" not in log.rpartition("Started")[2]
    fault = next(fault for fault in status(cp2)["faults"] if fault["kind"] == "fenced")
    assert "cp4" in fault["problem"] and "agent join" in fault["remedy"]
    for command in (["backup"], ["upgrade"], ["up"]):
        assert "two clusters" in cp2.agent(*command, code=3).stderr
    for command in (["upgrade"], ["etcd", "defrag"], ["rotate", "all"], ["ticket"]):
        assert "two clusters" in cp4.agent(*command, code=3).stderr
    cp4.agent("certs", "renew")

    joining = cp1.start_agent("join", "--output", "json")
    joining.wait_step("stop", "done")
    joining.kill()
    cp1.agent("join")
    eventually(lambda: is_stopped(cp2) and is_stopped(cp3), "the old control plane to stop", timeout=150)
    cp2.off()
    cp2.boot()
    assert is_stopped(cp2) and cp2.exists(DATA) and status(cp2)["fence"]["successor"]
    cp4.agent("etcd", "defrag")

    cp2.agent("join")
    assert "last copy" in cp3.agent("reset", "--yes", code=3).stderr
    cp3.agent("reset", "--yes", "--lose-data")
    assert_no_fence(old)
    cp3.agent("join")
    assert cp2.sh("ls /var/lib/etcd/aside-*/member/snap/db")
    assert cp4.voters() == ["cp1", "cp2", "cp3", "cp4"] and all(host.api_ready() for host in old)
    cp4.agent("status", "--wait")


@pytest.mark.minutes(6)
def test_a_cluster_that_was_only_cut_off_fences_itself_and_can_be_kept(lab):
    old = cp1, cp2, cp3 = cluster(lab, "cp1", "cp2", "cp3")
    [cp4] = lab.up("cp4", config=CONFIG)
    cp4.cut()
    cp4.agent("restore", "--take-over")
    cp1.kubectl("create", "configmap", "kept")
    connection = Api(cp2.address, cp2.read(ADMIN))
    assert "kept" in connection.names()

    cp4.heal()
    await_fence(old)
    with pytest.raises(OSError, match=r"Reset|Disconnected|BrokenPipe|EOF"):
        connection.write("late", {})
    assert holders([*old, cp4]) == [cp4] and "kept" not in names_at_the_virtual_ip(cp4)

    for host in (cp4, cp3, cp2, cp1):
        host.agent("stop", "--lose-quorum")
    cp1.agent("etcd", "recover", "--yes", "--lose-data")
    cp1.agent("backup", "settle", "--yes")
    for host in (cp2, cp3, cp4):
        host.agent("join")
    assert {"kept", "late"} & names_at_the_virtual_ip(cp1) == {"kept"}
    assert_no_fence([*old, cp4])
    cp1.agent("status", "--wait")


@pytest.mark.minutes(4)
def test_a_successor_with_new_keys_is_recognised_and_up_ends_the_fence_once_it_is_stopped(lab):
    [cp1] = cluster(lab, "cp1")
    cp1.off()
    [cp2] = lab.up("cp2", config=CONFIG)
    cp2.agent("restore")
    cp2.agent("rotate", "ca", "etcd-ca")
    cp2.agent("rotate", "finish", "--now", "--yes")
    cp1.boot()
    await_fence([cp1])
    assert holders([cp1, cp2]) == [cp2]
    assert "stays fenced" in cp1.agent("up", code=3).stderr

    cp2.cut()
    assert "--yes" in cp1.agent("up", code=3).stderr
    cp2.agent("stop", "--lose-quorum")
    cp2.heal()
    cp1.agent("up")
    assert_no_fence([cp1])
    eventually(lambda: cp1.api_ready() and holders([cp1, cp2]) == [cp1], "the old cluster to serve again")


@pytest.mark.minutes(4)
def test_apply_refuses_until_the_old_host_has_joined_the_restored_cluster(lab):
    laptop = Laptop(lab, ["cp1", "cp2", "w6"], ["kubernetes-1.33.4"])
    cp1, cp2, w6 = laptop.hosts
    laptop.serve_mirror()
    backup = {"repository": "/lab/share/repo", "passwordFile": "/lab/share/password"}
    laptop.configure({"backup": backup, "nodes": {"w6": None}})
    laptop.agent("apply")
    cp2.agent("leave", "--yes")
    cp1.agent("backup")
    cp1.off()
    cp2.agent("restore", "--replace", "--yes")
    cp1.boot()
    cp1.sh("rm -f /run/nologin")
    await_fence([cp1])

    laptop.configure({"nodes": {"w6": laptop.entry(w6)}})
    assert "two clusters" in laptop.agent("apply", code=3).stderr
    cp1.agent("stop")
    assert "cp1: " in laptop.agent("apply", code=3).stderr
    assert not w6.exists("/usr/local/bin/agent")
    cp1.agent("join")
    laptop.agent("apply")
    assert cp2.ready_nodes() == ["cp1", "cp2", "w6"]
