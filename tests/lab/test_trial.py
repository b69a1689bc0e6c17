"""From 1.36: a trial of 1.37, the way back, a second trial, and its finish. The tests share a cluster."""

import json

import pytest

from harness.laptop import VIRTUAL_IP, Laptop
from harness.paths import SHARE

pytestmark = [pytest.mark.full, pytest.mark.minutes(12)]

OLD, NEW = "1.36.3", "1.37.2"
PARTS = [f"kubernetes-{OLD}", f"kubernetes-{NEW}", "etcd-3.6.8", "etcd-3.6.11", "etcd-3.7.0"]
BACKUP = {"repository": "/lab/share/repo", "passwordFile": "/etc/kubernetes/backup-password"}
SECRET = f"--secret={BACKUP['passwordFile']}={SHARE}/password"
TRIAL = {"kubernetesVersion": NEW, "trial": True}


@pytest.fixture(scope="module")
def laptop(module_lab):
    laptop = Laptop(module_lab, ["cp1", "cp2", "cp3", "w6"], PARTS)
    laptop.configure({"etcd": None, "backup": BACKUP, "kubelet": {"config": {"failCgroupV1": False}}})
    laptop.serve_mirror()
    laptop.agent("apply", SECRET)
    return laptop


def go(laptop, change):
    """Under writes, of which none may be lost."""
    laptop.configure(change)
    with laptop.lab.client_go_writer(laptop.hosts[0], f"{VIRTUAL_IP}:6443") as writer:
        result = laptop.agent("apply", timeout=1200)
    writer.assert_none_lost()
    print(f"{change}: {result.seconds:.0f} s, {len(writer.failures)} of {len(writer.acknowledged)} writes failed")
    return result.stderr


def assert_runs(laptop, program, emulated, etcd):
    cp1 = laptop.hosts[0]
    for host in laptop.hosts[:3]:
        version = json.loads(host.kubectl("get", "--raw", "/version", local=True))
        assert (version["gitVersion"], version["emulationMinor"]) == (f"v{program}", emulated.split(".")[1])
    assert {it["status"]["nodeInfo"]["kubeletVersion"] for it in cp1.get("nodes")["items"]} == {f"v{emulated}"}
    assert {member["version"] for member in cp1.agent("etcd", "members", "-o=json").json()} == {f"v{etcd}"}
    assert ("Trial" in laptop.agent("status").stdout) == (program != emulated)
    assert laptop.plan() == []


def write_stage(laptop, name):
    laptop.hosts[0].kubectl("create", "deployment", name, "--image=none", "--replicas=0")


def stages(laptop):
    return {it["metadata"]["name"] for it in laptop.hosts[0].get("deployments")["items"]}


def test_the_new_programs_run_as_the_old_minor(laptop):
    write_stage(laptop, "before")
    assert "the rehearsal has read" in go(laptop, TRIAL)
    assert_runs(laptop, NEW, OLD, "3.6.8")
    write_stage(laptop, "in-trial")


def test_the_old_version_comes_back_and_lists_every_object(laptop):
    assert "the rehearsal has read" in go(laptop, {"kubernetesVersion": OLD, "trial": None})
    assert_runs(laptop, OLD, OLD, "3.6.8")
    cp1 = laptop.hosts[0]
    cp1.kubectl("get", "-A", "-o=name", ",".join(cp1.kubectl("api-resources", "--verbs=list", "-o=name").split()))
    write_stage(laptop, "after-going-back")
    assert stages(laptop) == {"before", "in-trial", "after-going-back"}


def test_in_a_trial_certificates_are_renewed_and_a_lost_cluster_is_restored(laptop):
    go(laptop, TRIAL)
    write_stage(laptop, "in-second-trial")
    laptop.agent("certs", "renew", "--all", "--on=cp2")
    laptop.agent("backup")
    for host in laptop.hosts[:3]:
        host.wipe()
    laptop.hosts[:3] = laptop.boot("cp1", "cp2", "cp3")
    laptop.agent("apply", "--restore", SECRET)
    assert_runs(laptop, NEW, OLD, "3.6.8")


def test_removing_the_key_finishes_and_there_is_no_way_back_then(laptop):
    assert "no way back" in go(laptop, {"trial": None})
    assert_runs(laptop, NEW, NEW, "3.7.0")
    assert stages(laptop) == {"before", "in-trial", "after-going-back", "in-second-trial"}
    laptop.configure({"kubernetesVersion": OLD})
    assert "cannot go back" in laptop.agent("apply", code=3).stderr
