"""`agent up`, the same command on every host."""

import pytest

from harness import SHARE, together

THREE = ["cp1", "cp2", "cp3"]
RECOVERY = {"recovery": {"autoRestore": True, "restoreGrace": "3s"}}


def up_together(lab):
    hosts = lab.up(*THREE, config=RECOVERY)
    hosts[0].agent("backup", "init")
    together(hosts, lambda host: host.agent("up"))
    assert [host.voters() for host in hosts] == [THREE] * 3
    assert len({host.read("/etc/kubernetes/pki/ca.crt") for host in hosts}) == 1
    return hosts


@pytest.mark.full
def test_three_blank_hosts_make_one_cluster_and_bring_it_back_but_one_that_is_cut_off_does_not(lab):
    hosts = cp1, cp2, _ = up_together(lab)
    cp2.kubectl("create", "configmap", "kept")
    cp2.agent("backup")

    lab.replace(cp1)
    cp1.cut()
    cp1.configure({"recovery": {"patience": "3s"}})
    before = cp1.digest()
    assert "only 1 of 3 hosts" in cp1.agent("up", code=3).stderr
    assert cp1.digest() == before
    cp1.configure({"recovery": {"patience": None}})

    lab.replace(*hosts)
    together(hosts, lambda host: host.agent("up"))
    assert cp1.voters() == THREE
    assert cp2.kubectl("get", "configmap", "kept", "-o", "name", local=True) == "configmap/kept"


def test_up_refuses_what_it_cannot_know(lab):
    cp1, cp4 = lab.up("cp1", "cp4", config={"recovery": {"patience": "1s"}, "nodes": {"cp2": None, "cp3": None}})
    assert "--role" in cp4.agent("up", code=3).stderr
    assert "backup init" in cp1.agent("up", code=3).stderr
    cp1.agent("backup", "init")
    unreadable = SHARE / "repo/snapshots" / ("0" * 64)
    unreadable.write_bytes(b"the only backup, damaged")
    for command in ("up", "bootstrap"):
        assert unreadable.name in cp1.agent(command, code=3).stderr
    cp1.configure({"etcd": {"volume": "/var/lib/etcd"}})
    assert "nothing is mounted" in cp1.agent("up", code=3).stderr


@pytest.mark.full
@pytest.mark.parametrize(
    ("section", "pod", "flags"),
    [
        ("scheduler", "kube-scheduler", {"v": "loud"}),
        # It exits only once it leads.
        ("controllerManager", "kube-controller-manager", {"node-cidr-mask-size": "8"}),
    ],
)
def test_a_bootstrap_whose_pod_crashes_is_finished_with_the_corrected_config(lab, section, pod, flags):
    cp1, cp2 = lab.up("cp1", "cp2", config={"nodes": {"cp3": None}})
    cp1.agent("backup", "init")
    cp1.configure({section: {"extraArgs": flags}})
    assert pod in cp1.agent("up", code=1).stderr
    assert "no backup to join from" in cp2.agent("up", "--dry-run").stderr

    cp1.configure({section: None})
    together([cp1, cp2], lambda host: host.agent("up"))
    assert cp1.voters() == ["cp1", "cp2"]
    cp1.kubectl("wait", "-nkube-system", "--for=condition=Ready", f"pod/{pod}-cp1", "--timeout=90s")
    assert cp1.agent("status", "--output", "json", code=None).json()["operation"] is None


@pytest.mark.full
@pytest.mark.parametrize("attempt", range(10))
def test_three_blank_hosts_make_one_cluster_every_time(lab, attempt):
    up_together(lab)
