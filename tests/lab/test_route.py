"""From Kubernetes 1.33 to 1.37 by one edit and one `apply`."""

import pytest
from workloads import assert_reaches, serve

from harness import eventually
from harness.laptop import VIRTUAL_IP, Laptop
from harness.paths import SHARE

pytestmark = [pytest.mark.full, pytest.mark.minutes(15)]

MINORS = ["1.33.4", "1.34.3", "1.35.4", "1.36.3", "1.37.2"]
ETCD = ["3.5.21", "3.5.32", "3.6.11", "3.7.0"]
PARTS = [*(f"kubernetes-{it}" for it in MINORS), *(f"etcd-{it}" for it in ETCD), "coredns-1.12.0"]
BACKUP = {"repository": "/lab/share/repo", "passwordFile": "/etc/kubernetes/backup-password"}


@pytest.fixture
def laptop(lab):
    laptop = Laptop(lab, ["cp1", "cp2", "cp3", "w6", "w7"], PARTS)
    laptop.configure({"etcd": None, "localBalancer": True, "backup": BACKUP})
    laptop.configure({"kubelet": {"config": {"failCgroupV1": False}}})
    laptop.server = laptop.serve_mirror()
    laptop.agent("apply", f"--secret={BACKUP['passwordFile']}={SHARE}/password")
    laptop.configure({"kubernetesVersion": MINORS[-1]})
    return laptop


def assert_arrived(laptop, writer, *options):
    cp1, cp2, _, w6, _ = laptop.hosts
    writer.assert_none_lost()
    print(f"{len(writer.acknowledged)} writes were acknowledged, and {len(writer.failures)} failed: {writer.failures}")
    assert {it["status"]["nodeInfo"]["kubeletVersion"] for it in cp1.get("nodes")["items"]} == {"v1.37.2"}
    assert all('"v1.37.2"' in host.kubectl("get", "--raw", "/version", local=True) for host in laptop.hosts[:3])
    assert [member["version"] for member in cp1.agent("etcd", "members", "-o=json").json()] == ["v3.7.0"] * 3
    serve(cp1, "web", cp2)
    cp1.run_pod("client", w6)
    assert_reaches(cp1, "client", "web")
    assert laptop.plan(*options) == []


def test_the_plan_shows_the_whole_way_and_one_run_goes_it(lab, laptop):
    plan = "\n".join(laptop.plan())
    assert "rehearse" in plan and "w6: " not in plan
    assert "then the control planes: upgrade to Kubernetes v1.35.4 with etcd v3.6.11" in plan
    assert "then the control planes, w6, w7: upgrade to Kubernetes v1.36.3" in plan
    assert "leave none out" in laptop.agent("apply", "--limit=cp1", code=3).stderr
    with lab.client_go_writer(laptop.hosts[0], f"{VIRTUAL_IP}:6443") as writer:
        result = laptop.agent("apply", timeout=2400)
    print(f"the way took {result.seconds:.0f} s\n{result.stderr}")
    assert result.stderr.count("the rehearsal has read") == 4
    assert_arrived(laptop, writer)


def test_a_bundle_holds_the_way_and_a_rerun_goes_on_after_a_kill_in_each_minor(lab, laptop):
    cp1, cp2, cp3, *_ = laptop.hosts
    laptop.agent("bundle", "--out=last.tar")
    laptop.agent("bundle", "--out=all.tar", "--from=1.33.4")
    laptop.server.stop()
    assert "--from" in laptop.agent("apply", "--bundle=last.tar", code=3).stderr
    kills = [(cp1, "rehearse"), (cp2, "write "), (cp3, "write "), (cp1, "write ")]
    with lab.client_go_writer(cp1, f"{VIRTUAL_IP}:6443") as writer:
        for version, (host, sign) in zip(MINORS[1:], kills, strict=True):
            run = laptop.start("apply", "--bundle=all.tar")
            run.wait_line(lambda line, it=version: line.startswith("cp") and f"to v{it}, etcd" in line, timeout=1200)
            run.wait_line(lambda line, it=f"{host.name}: {sign}": line.startswith(it), timeout=600)
            host.sh("systemctl kill --signal=KILL 'agent-job-*'")
            run.stop()
            eventually(lambda host=host: not host.sh("systemctl list-units -q --state=active 'agent-job-*'"), "its end")
        laptop.agent("apply", "--bundle=all.tar", timeout=1200)
    assert_arrived(laptop, writer, "--bundle=all.tar")
