"""One cluster of three hosts and a worker goes through every minor, on the etcd and CoreDNS of each kubeadm.

The tests share it, and run in order.
"""

import base64

import pytest
from workloads import assert_reaches, dns_nodes, image_tag, serve

from harness import together

pytestmark = pytest.mark.full

ETCD_STOPS = ["etcd-3.5.32", "etcd-3.6.11"]
OPTIONS = {"version": "1.33.4", "defaults": True, "images": ["1.34.3", "1.35.4", "1.36.3", "1.37.2", *ETCD_STOPS]}
BAD_FLAG = {"apiServer": {"extraArgs": {"no-such-flag": "1"}}}


@pytest.fixture(scope="module")
def cluster(module_lab):
    *hosts, w6 = everyone = module_lab.up("cp1", "cp2", "cp3", "w6", **OPTIONS)
    cp1 = hosts[0]
    together(everyone, lambda host: host.configure_version("1.33.4"))
    cp1.agent("backup", "init")
    together(hosts, lambda host: host.agent("up", timeout=600))
    w6.agent("join", "--ticket", "-", stdin=cp1.agent("ticket").stdout)
    cp1.kubectl("create", "secret", "generic", "kept", "--from-literal=value=precious")
    serve(cp1, "web", hosts[1])
    cp1.run_pod("client", node=w6)
    return everyone


def configure(hosts, change):
    together(hosts, lambda host: host.configure(change))


def upgrade(hosts):
    return together(hosts, lambda host: host.agent("upgrade", timeout=900))


def etcd_versions(host):
    return [member["version"][1:] for member in host.agent("etcd", "members", "-o", "json").json()]


def hold_etcd(cluster, version):
    configure(cluster, {"etcd": {"imageTag": f"{version}-0"}})
    upgrade(cluster)
    configure(cluster, {"etcd": None})


def fail_on_the_way_to_etcd_3_6(cluster):
    cp1, cp2, cp3, _ = cluster
    cp1.configure(BAD_FLAG)
    assert "was rolled back" in cp1.agent("upgrade", "--accept=no-rehearsal", code=1, timeout=600).stderr
    assert etcd_versions(cp2) == ["3.5.32"] * 3
    cp1.configure({"apiServer": None})
    cp1.agent("upgrade")

    killed = cp2.start_agent("upgrade", "--output", "json")
    killed.wait_step("swap")
    cp2.sh("timeout 60 sh -c 'while pgrep -x etcd; do sleep 0.02; done'")
    killed.kill()
    cp2.agent("up", timeout=600)
    assert etcd_versions(cp1) == ["3.6.5", "3.6.5", "3.5.32"]

    # With the last member the whole cluster moves, so only the rest of this host can be rolled back.
    cp3.configure(BAD_FLAG)
    assert "etcd cannot go back" in cp3.agent("upgrade", code=1, timeout=600).stderr
    assert etcd_versions(cp1) == ["3.6.5"] * 3
    assert cp3.api_ready()
    assert "edited" not in [fault["kind"] for fault in cp3.agent("status", "-o", "json", code=1).json()["faults"]]
    cp3.configure({"apiServer": None})


@pytest.mark.minutes(40)  # with the compiling of those releases
def test_each_minor_in_turn_under_writes(module_lab, cluster):
    *hosts, _ = cp1, *_ = cluster
    with module_lab.writer(cp1, connections=3) as writer:
        for version, etcd, dns in [
            ("1.34.3", "3.6.5", "v1.12.1"),
            ("1.35.4", "3.6.6", "v1.13.1"),
            ("1.36.3", "3.6.8", "v1.14.2"),
            ("1.37.2", "3.7.0", "v1.14.6"),
        ]:
            together(cluster, lambda host, version=version: host.configure_version(version))
            if etcd == "3.6.5":
                hold_etcd(cluster, "3.5.32")
                fail_on_the_way_to_etcd_3_6(cluster)
            for result in upgrade(cluster):
                assert ("lacks the CRI call RuntimeConfig" in result.stderr) == (version >= "1.35")

            assert {node["status"]["nodeInfo"]["kubeletVersion"] for node in cp1.get("nodes")["items"]} == {
                f"v{version}"
            }
            assert all(f'"v{version}"' in host.kubectl("get", "--raw", "/version", local=True) for host in hosts)
            assert etcd_versions(cp1) == [etcd] * 3
            assert (image_tag(cp1, "daemonset/kube-proxy"), image_tag(cp1, "deployment/coredns")) == (
                f"v{version}",
                dns,
            )
            assert len(dns_nodes(cp1)) == 3
            assert_reaches(cp1, "client", "web")
            together(cluster, lambda host: host.agent("status", "--wait"))
    writer.assert_none_lost()
    print(f"{len(writer.acknowledged)} writes were acknowledged, and {len(writer.failures)} failed")


@pytest.mark.parametrize(
    ("version", "etcd", "tools"),
    [("1.36.3", "3.6.8", "3.5.21"), ("1.33.4", "3.5.21", "3.7.0")],
    ids=["etcd 3.6 by the tools of 3.5", "etcd 3.5 by the tools of 3.7"],
)
def test_the_backup_from_before_each_etcd_minor_restores(cluster, version, etcd, tools):
    cp1, *others = cluster
    together(others, lambda host: host.off())
    backups = cp1.agent("backup", "list", "-o", "json").json()
    backup = next(
        it["id"] for it in backups if (it["reason"], it["kubernetesVersion"]) == ("beforeUpgrade", f"v{version}")
    )
    env = {"PATH": f"/lab/programs/etcd-{tools}/bin:/usr/sbin:/usr/bin"}
    cp1.agent("backup", "verify", "--snapshot", backup, env=env)
    cp1.agent("restore", "--yes", "--replace", "--snapshot", backup, env=env)

    assert etcd_versions(cp1) == [etcd]
    assert f'"v{version}"' in cp1.kubectl("get", "--raw", "/version", local=True)
    assert base64.b64decode(cp1.get("secret", "kept", local=True)["data"]["value"]) == b"precious"
    assert cp1.run_pod(f"after-{etcd.replace('.', '-')}").startswith("hello")
