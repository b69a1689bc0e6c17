"""flannel from its maker's chart, in place of the agent's own pod network. The tests share two hosts."""

import ipaddress

import pytest
import shop
from workloads import assert_reaches, dns_nodes

from harness import eventually, together

pytestmark = [pytest.mark.full, pytest.mark.outside, pytest.mark.minutes(1.5)]

FLANNEL = "flannel-0.28.11"
CHART = {
    "chart": f"/lab/programs/{FLANNEL}/manifests/flannel",
    "values": {"podCidr": "${podSubnet}", "flannel": {"cniBinDir": "/usr/lib/cni"}},
}
DEPLOYMENTS = {"coredns": "kube-system", "web": "default", "client": "default"}
ADDONS = [
    {"name": "flannel", "namespace": "kube-flannel", "helm": CHART},
    {"name": "flannel-ready", "namespace": "kube-flannel", "wait": {"kind": "DaemonSet", "name": "kube-flannel-ds"}},
    *(
        {"name": f"{name}-{action}", "namespace": namespace, action: {"kind": "Deployment", "name": name}}
        for action in ("restart", "wait")
        for name, namespace in DEPLOYMENTS.items()
    ),
]


def pods(host):
    """Those that need a network plugin, by their names."""
    found = [it for it in host.get("pods", "-A")["items"] if not it["spec"].get("hostNetwork")]
    return {it["metadata"]["name"]: it for it in found if "deletionTimestamp" not in it["metadata"]}


def assert_client_reaches_web(cp1):
    assert_reaches(cp1, "deployment/client", "web")


@pytest.fixture(scope="module")
def cluster(module_lab):
    cp1, w6 = hosts = module_lab.up("cp1", "w6", version="1.37.2", defaults=True, config={"podNetwork": "routed"})
    for host in hosts:
        host.load(FLANNEL)
        host.sh("rm /etc/cni/net.d/*; ip route flush root 10.244.0.0/16")
    cp1.agent("bootstrap")
    module_lab.wait_for_endpoint()
    w6.agent("join", "--ticket", "-", stdin=cp1.agent("ticket").stdout)
    web = shop.pod("echo web >/index.html; exec httpd -f -p 8080 -h /", nodeName="cp1")
    client = shop.pod("exec sleep infinity", nodeName="w6")
    shop.apply(cp1, "default", shop.workload("Deployment", "web", web), shop.workload("Deployment", "client", client))
    cp1.kubectl("expose", "deployment", "web", "--port=80", "--target-port=8080")
    assert_client_reaches_web(cp1)
    return hosts


def test_the_restarted_pods_talk_through_flannels_tunnel(cluster):
    cp1, w6 = cluster
    before = pods(cp1)
    together(cluster, lambda host: host.configure({"podNetwork": None}))
    cp1.agent("upgrade")
    w6.agent("upgrade")
    cp1.configure({"addons": ADDONS})
    cp1.agent("addons", timeout=600)

    assert dns_nodes(cp1) and pods(cp1).keys().isdisjoint(before)
    assert_client_reaches_web(cp1)
    for pod in pods(cp1).values():
        address = ipaddress.ip_address(pod["status"]["podIP"])
        near, far = cluster if pod["spec"]["nodeName"] == "cp1" else reversed(cluster)
        assert "dev cni0" in near.sh(f"ip route get {address}")
        assert "dev flannel.1" in far.sh(f"ip route get {address}")
    cp1.agent("status", "--wait")


def test_a_second_run_restarts_nothing(cluster):
    cp1, _ = cluster
    before = pods(cp1).keys()
    cp1.agent("addons")
    assert pods(cp1).keys() == before


def test_a_change_of_flannel_restarts_the_pods_again(cluster):
    cp1, _ = cluster
    before = pods(cp1)
    values = CHART["values"] | {
        "flannel": CHART["values"]["flannel"] | {"args": ["--ip-masq", "--kube-subnet-mgr", "-v=2"]}
    }
    cp1.configure({"addons": [ADDONS[0] | {"helm": CHART | {"values": values}}, *ADDONS[1:]]})
    cp1.agent("addons", timeout=600)
    assert all("-v=2" in host.sh("pgrep -ax flanneld") for host in cluster)
    eventually(lambda: pods(cp1).keys().isdisjoint(before), "new pods")
    assert_client_reaches_web(cp1)
