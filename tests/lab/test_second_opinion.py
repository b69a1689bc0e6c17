"""The harness's own proofs pass on a sound cluster, and fail on a broken one. The tests share a cluster."""

import json
import shutil
from contextlib import contextmanager

import pytest
import repositories

from harness import SHARE
from harness.host import AGENT
from harness.repository import last_revision

VIRTUAL_IP = "10.77.0.100"
REPOSITORY = SHARE / "repo"
ALWAYS_HEALTHY = f"#!/bin/sh\necho '{json.dumps({'healthy': True, 'warnings': [], 'unchecked': []})}'\n"
# Another etcd cluster, from a snapshot of cp1's.
RIVAL = """cd /lab/share/rival; peer=http://127.0.0.1:2380; url=https://10.77.0.12:2379
etcdutl snapshot restore snapshot --data-dir /root/rival
systemd-run --unit=rival /usr/bin/etcd --data-dir=/root/rival --cert-file=$PWD/server.crt --key-file=$PWD/server.key \
  --trusted-ca-file=$PWD/ca.crt --listen-client-urls=$url --advertise-client-urls=$url --listen-peer-urls=$peer
until etcdctl --endpoints=$url --cert=server.crt --key=server.key --insecure-skip-tls-verify get a; do sleep 1; done"""


@pytest.mark.parametrize(
    ("segments", "reached"),
    [
        ([], 10),
        ([(1, 4), (11, 12), (13, 20)], 20),
        ([(13, 20), (8, 12)], 20),
        ([(11, 30), (12, 13), (31, 31)], 31),
        ([(11, 12), (14, 20)], 12),
        ([(12, 20)], 10),
    ],
)
def test_segments_lead_from_a_base_to_the_first_gap(segments, reached):
    names = [f"{first:019}-{last:019}-1-2" for first, last in segments]
    assert last_revision(10, [*names, f"{11:019}-{99:019}-1-2#partial"]) == reached


@pytest.fixture(scope="module")
def cp1(module_lab):
    cp1 = module_lab.one_host(config={"virtualIP": VIRTUAL_IP, "backup": {"continuous": True}})
    cp1.await_stream()
    return cp1


@contextmanager
def moved_away(*paths):
    away = SHARE / "away"
    away.mkdir()
    for number, path in enumerate(paths):
        path.rename(away / str(number))
    yield
    for number, path in enumerate(paths):
        (away / str(number)).rename(path)
    shutil.rmtree(away)


@contextmanager
def streamer_frozen(host):
    """It repairs nothing meanwhile."""
    host.sh("systemctl service-watchdogs no; systemctl kill --signal=STOP agent-streamer")
    yield
    host.sh("systemctl kill --signal=CONT agent-streamer")


def assert_not_restorable(lab, host, why, **options):
    with pytest.raises(AssertionError, match=why):
        lab.assert_restorable(host, timeout=2, **options)


@pytest.mark.full
def test_a_healthy_cluster_gets_every_proof(module_lab, cp1):
    cp1.agent("status", "--wait")
    assert sorted(module_lab.second_opinion()) == ["a pod", "one cluster", "one holder", "restorable"]


@pytest.mark.full
def test_a_useless_repository_is_noticed(module_lab, cp1):
    with streamer_frozen(cp1):
        assert_not_restorable(module_lab, cp1, "the stream leads from revision")
        with moved_away(*REPOSITORY.glob("snapshots/*")):
            assert_not_restorable(module_lab, cp1, "none of the 0 backups")
        with moved_away(max(REPOSITORY.glob("data/*/*"), key=lambda pack: pack.stat().st_size)):
            assert_not_restorable(module_lab, cp1, "restic .* restore")
        with moved_away(REPOSITORY / "config"):
            assert_not_restorable(module_lab, cp1, "restic .* snapshots")


@pytest.mark.full
def test_an_agent_that_says_healthy_is_not_believed(module_lab, cp1):
    cp1.sh(f"mv {AGENT} /root/agent")
    cp1.write(AGENT, ALWAYS_HEALTHY, mode="755")
    for process, why in (("agent", "to be restorable|one holder"), ("kube-scheduler", "a pod to run")):
        cp1.run("pkill", "-STOP", "-x", process)
        with pytest.raises(AssertionError, match=f"says healthy, but .*({why})"):
            module_lab.second_opinion(timeout=3)
        cp1.run("pkill", "-CONT", "-x", process)
    cp1.sh(f"mv /root/agent {AGENT}")


@pytest.mark.full
def test_a_second_cluster_and_a_second_holder_are_noticed(module_lab, cp1):
    [cp2] = module_lab.up("cp2", agent=None)
    cp2.sh(f"ip address add {VIRTUAL_IP}/32 dev lo")
    with pytest.raises(AssertionError, match=r"is held by \[cp1, cp2\]"):
        module_lab.assert_one_cluster(cp1, timeout=10)
    cp2.sh(f"ip address del {VIRTUAL_IP}/32 dev lo; mkdir /lab/share/rival")
    module_lab.assert_one_cluster(cp1)

    cp1.sh("cp /etc/kubernetes/pki/etcd/* /lab/share/rival")
    cp1.etcdctl("snapshot", "save", "/lab/share/rival/snapshot")
    cp2.sh(RIVAL)
    with pytest.raises(AssertionError, match=r"\[cp2\] serve a second cluster"):
        module_lab.assert_one_cluster(cp1, timeout=0)
    cp2.write("/etc/kubernetes/agent.yaml", cp1.read("/etc/kubernetes/agent.yaml"))
    assert_not_restorable(module_lab, cp2, "none of the [1-9].* is of etcd cluster")
    cp2.wipe()


@pytest.mark.full
@pytest.mark.parametrize("kind", ["sftp", "s3", "batched"])
def test_the_stream_is_read_in_each_kind_of_repository(module_lab, cp1, kind):
    backup, prepare = getattr(repositories, kind)(module_lab)
    prepare(cp1)
    cp1.configure({"backup": backup})
    cp1.agent("backup", "init")
    cp1.agent("upgrade")
    cp1.sh("systemctl restart agent-streamer")
    cp1.agent("backup")
    module_lab.assert_restorable(cp1, timeout=120)
    assert ("batched-stream=" in cp1.agent("debug-shell", "--", "restic", "snapshots").stdout) == (kind == "batched")
    with streamer_frozen(cp1):
        assert_not_restorable(module_lab, cp1, "the stream leads from revision")
