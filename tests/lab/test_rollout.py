"""Upgrades of three hosts and a worker."""

import pytest

from harness import together

pytestmark = pytest.mark.full


def test_all_hosts_at_once_go_from_1_32_to_1_34_under_a_pod_that_never_restarts(lab):
    options = {"version": "1.32.3", "images": ["kubernetes-1.33.4", "kubernetes-1.34.3", "etcd-3.5.32"]}
    hosts = cp1, cp2, cp3 = lab.three_hosts(**options)
    [w6] = lab.up("w6", **options)
    w6.agent("join", "--ticket", "-", stdin=cp1.agent("ticket").stdout)
    cp1.run_pod("steady", node=w6)
    process = w6.sh("pgrep -nax sleep")  # the older ones are sandboxes

    with lab.writer(cp1, connections=3) as writer:
        for version in ("1.33.4", "1.34.3"):
            together([*hosts, w6], lambda host, version=version: host.configure_version(version))
            if version == "1.34.3":
                together(hosts, lambda host: host.configure({"etcd": {"imageTag": "3.5.32-0"}}))
            together([*hosts, w6], lambda host: host.agent("upgrade", timeout=600))
            assert {node["status"]["nodeInfo"]["kubeletVersion"] for node in cp1.get("nodes")["items"]} == {
                f"v{version}"
            }
            assert all(f'"v{version}"' in host.kubectl("get", "--raw", "/version", local=True) for host in hosts)
    writer.assert_none_lost()
    assert {member["version"] for member in cp1.agent("etcd", "members", "-o", "json").json()} == {"v3.5.32"}
    assert cp1.get("pod", "steady")["status"]["containerStatuses"][0]["restartCount"] == 0
    assert process in w6.sh("pgrep -ax sleep").splitlines()

    together(hosts, lambda host: host.configure({"apiServer": {"extraArgs": {"no-such-flag": "1"}}}))
    assert sorted(together(hosts, lambda host: host.agent("upgrade", code=None).code)) == [1, 3, 3]
    assert all(host.api_ready() for host in hosts)

    cp3.off()
    assert "cp3 is not serving" in cp2.agent("upgrade", code=3).stderr
