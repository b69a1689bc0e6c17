"""The newest release with its own etcd and CoreDNS, on containerd 2. The tests share three hosts and a worker."""

import base64
import json

import pytest
from workloads import assert_reaches, dns_nodes, image_tag, serve

from harness import eventually, together

pytestmark = [pytest.mark.full, pytest.mark.minutes(0.6)]

VERSION = "1.37.2"
PROXY_PATCH = {"target": "kubeproxydaemonset", "patch": {"metadata": {"labels": {"patched": "yes"}}}}
CONFIG = {"konnectivity": {"enabled": True}, "patches": [PROXY_PATCH]}


@pytest.fixture(scope="module")
def cluster(module_lab):
    *hosts, w6 = module_lab.up(
        "cp1", "cp2", "cp3", "w6", version=VERSION, defaults=True, config=CONFIG, images=["extras"]
    )
    hosts[0].agent("backup", "init")
    together(hosts, lambda host: host.agent("up", timeout=600))
    w6.agent("up", "--ticket", "-", stdin=hosts[0].agent("ticket").stdout)
    eventually(lambda: hosts[0].ready_nodes() == ["cp1", "cp2", "cp3", "w6"], "every Node to be Ready")
    return *hosts, w6


def upgrade(hosts, change):
    together(hosts, lambda host: host.configure(change))
    together(hosts, lambda host: host.agent("upgrade", timeout=600))


def test_the_programs_are_those_that_kubeadm_asks_for(cluster):
    cp1, *_ = cluster
    for node in cp1.get("nodes")["items"]:
        assert node["status"]["nodeInfo"]["kubeletVersion"] == f"v{VERSION}"
        assert node["status"]["nodeInfo"]["containerRuntimeVersion"].startswith("containerd://2.")
    assert [member["version"] for member in cp1.agent("etcd", "members", "-o", "json").json()] == ["v3.7.0"] * 3
    assert image_tag(cp1, "deployment/coredns") == "v1.14.6"
    assert cp1.get("daemonset", "-n", "kube-system", "kube-proxy")["metadata"]["labels"]["patched"] == "yes"
    for host in cluster:
        host.agent("status", "--wait")


def test_a_pod_resolves_a_service_and_reaches_it_on_another_host(cluster):
    cp1, cp2, _, w6 = cluster
    assert len(set(dns_nodes(cp1))) == 3
    serve(cp1, "web", cp2)
    assert cp1.run_pod("client", node=w6) == "hello from client"
    assert_reaches(cp1, "client", "web")


def test_logs_come_through_konnectivity_on_every_api_server(cluster):
    for host in cluster[:3]:
        assert "--egress-selector-config-file" in host.sh("pgrep -ax kube-apiserver")
        logs = eventually(lambda h=host: h.kubectl("logs", "client", local=True, timeout=20), f"logs through {host}")
        assert logs == "hello from client"


def test_a_dns_replica_does_not_wait_for_a_node_that_it_cannot_use(cluster):
    cp1, *_ = cluster
    cp1.kubectl("taint", "node", "cp3", "w6", "dedicated=yes:NoSchedule")
    cp1.kubectl("rollout", "restart", "-n", "kube-system", "deployment/coredns")
    nodes = dns_nodes(cp1)
    cp1.kubectl("taint", "node", "cp3", "w6", "dedicated-")
    assert (len(nodes), set(nodes)) == (3, {"cp1", "cp2"})


def test_a_pinned_coredns_and_the_owners_resolver_survive_rollouts(cluster):
    cp1, *_ = cluster
    image = "registry.k8s.io/coredns/coredns"
    together(
        cluster, lambda host: host.run("ctr", "-n", "k8s.io", "images", "tag", f"{image}:v1.14.6", f"{image}:v9.9.9")
    )
    # kubeadm takes this for an older stock Corefile.
    corefile = (
        """.:53 {
        errors
        health { lameduck 5s }
        ready
        kubernetes cluster.local in-addr.arpa ip6.arpa { pods insecure; fallthrough in-addr.arpa ip6.arpa; ttl 30 }
        prometheus :9153
        forward . 10.77.0.1 { max_concurrent 1000 }
        cache 30
        loop
        reload
        loadbalance
    }""".replace("{ ", "{\n")
        .replace("; ", "\n")
        .replace(" }", "\n}")
    )
    cp1.kubectl(
        "patch", "-n", "kube-system", "configmap", "coredns", "-p", json.dumps({"data": {"Corefile": corefile}})
    )

    for change, tag in (({"imageTag": "v9.9.9"}, "v9.9.9"), (None, "v1.14.6")):
        upgrade(cluster[:3], {"coreDNS": change})
        assert image_tag(cp1, "deployment/coredns") == tag
        assert cp1.get("-n", "kube-system", "configmap", "coredns")["data"] == {"Corefile": corefile}
    assert len(dns_nodes(cp1)) == 3
    assert_reaches(cp1, "client", "web")


@pytest.mark.parametrize(
    ("section", "flag"), [("kubelet", "container-hints"), ("controllerManager", "concurrent-service-syncs")]
)
def test_a_removed_flag_is_refused_before_any_change(cluster, section, flag):
    cp1, *_ = cluster
    cp1.configure({section: {"extraArgs": {flag: "1"}}})
    before = cp1.digest()
    said = cp1.agent("upgrade", code=3).stderr
    assert cp1.digest() == before
    cp1.configure({section: {"extraArgs": None}})
    assert f"has no --{flag}" in said
    assert f"{section}.extraArgs" in said


def test_a_worker_finishes_a_join_that_was_killed_at_its_end(cluster):
    cp1, *_, w6 = cluster
    w6.run("sed", "-i", 's/"outcome": "done"/"outcome": "unfinished"/', "/var/lib/controlplane-agent/journal.json")
    assert w6.agent("up", "--ticket", "-", "-o", "json", stdin=cp1.agent("ticket").stdout).json()["changed"]
    w6.agent("status")


def test_a_worker_may_not_take_the_name_of_a_running_node(module_lab, cluster):
    cp1, *_ = cluster
    config = {"nodes": {"w6": {"role": "worker"}}, "recovery": {"patience": "3s"}}
    [w7] = module_lab.up("w7", version=VERSION, defaults=True, config=config)
    before = w7.digest()
    said = w7.agent("join", "--node", "w6", "--ticket", "-", stdin=cp1.agent("ticket").stdout, code=3).stderr
    assert "another host uses this name" in said
    assert w7.digest() == before
    w7.wipe()


def test_a_secret_comes_back_after_the_loss_of_every_disk(module_lab, cluster):
    *hosts, w6 = cp1, cp2, cp3, _ = cluster
    cp1.kubectl("create", "secret", "generic", "kept", "--from-literal=value=precious")
    cp2.agent("backup")
    assert cp3.agent("backup", "verify", "-o", "json").json()["secret"] == "decrypted"

    module_lab.replace(*cluster)
    cp1.agent("restore")
    together(hosts, lambda host: host.agent("up", timeout=600))
    w6.agent("up", "--ticket", "-", stdin=cp1.agent("ticket").stdout)
    for host in hosts:
        assert base64.b64decode(host.get("secret", "kept", local=True)["data"]["value"]) == b"precious"
    assert cp1.voters() == ["cp1", "cp2", "cp3"]
    assert_reaches(cp1, "client", "web")


def test_a_survivor_recovers_only_with_an_etcd_of_its_minor(cluster):
    cp1, cp2, cp3, _ = cluster
    together([cp2, cp3], lambda host: host.wipe())
    before = cp1.digest(), cp1.sh("pgrep -x etcd")
    older_first = {"PATH": f"/lab/k8s/{VERSION}/bin:/lab/tools/bin:/usr/sbin:/usr/bin"}
    assert "etcd-3.7" in cp1.agent("etcd", "recover", "--yes", code=3, env=older_first).stderr
    assert (cp1.digest(), cp1.sh("pgrep -x etcd")) == before
    cp1.run("ln", "-s", "etcd", "/usr/bin/etcd-3.7")
    cp1.agent("etcd", "recover", "--yes", env=older_first)
    assert cp1.get("secret", "kept", local=True)
