"""Upgrades of three hosts and a worker."""

import pytest

from harness import together

pytestmark = [pytest.mark.full, pytest.mark.minutes(3)]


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


def test_a_new_kubernetes_alone_leaves_etcd_running_with_new_certificates_and_the_controllers_move_at_once(lab):
    hosts = cp1, *_ = lab.three_hosts(images=["kubernetes-1.34.3"])

    def etcd_of(host):
        show = "openssl x509 -noout -serial"
        served = f"{{ openssl s_client -connect {host.address}:2379 </dev/null 2>/dev/null || true; }} | {show}"
        assert host.sh(served) == host.sh(f"{show} -in /etc/kubernetes/pki/etcd/server.crt")
        return host.sh("pgrep -x etcd"), host.sh(served)

    def leader():
        return cp1.get("lease", "-n", "kube-system", "kube-controller-manager")["spec"]["holderIdentity"]

    assert leader().startswith("cp1_")
    for host in hosts:
        process, certificate = etcd_of(host)
        host.configure({"kubernetesVersion": "v1.34.3"})
        upgrade = host.start_agent("upgrade", "--output", "json", "--kubeadm", "/lab/k8s/1.34.3/bin/kubeadm")
        upgrade.wait_step("swap", "done")
        assert not leader().startswith(f"{host.name}_")
        upgrade.wait()
        assert etcd_of(host)[0] == process and etcd_of(host)[1] != certificate
        assert host.plan("upgrade", "--kubeadm", "/lab/k8s/1.34.3/bin/kubeadm") == []
    cp1.agent("status", "--wait")
