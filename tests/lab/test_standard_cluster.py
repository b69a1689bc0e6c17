"""What the agent leaves behind is a standard kubeadm cluster. The tests share one."""

import shlex

import pytest

from harness import eventually

pytestmark = pytest.mark.full

WORKER = "node-role.kubernetes.io/worker"  # which a kubelet may not set itself
EARLIER_KUBECONFIG = """\
apiVersion: v1
kind: Config
clusters: [{name: earlier, cluster: {server: "https://earlier.lab.test:6443"}}]
users: [{name: earlier, user: {token: the-only-copy}}]
contexts: [{name: earlier, context: {cluster: earlier, user: earlier}}]
current-context: earlier
"""


@pytest.fixture(scope="module")
def cluster(module_lab):
    cp1, cp2 = module_lab.up("cp1", "cp2", config={"nodes": {"w6": {"labels": {WORKER: ""}}}})
    cp1.write("/root/.kube/config", EARLIER_KUBECONFIG)
    cp1.agent("bootstrap")
    cp1.agent("backup")
    cp2.agent("join")
    module_lab.wait_for_endpoint()
    return cp1, cp2


def test_both_hosts_are_marked_voters_that_start_at_boot(cluster):
    for host in cluster:
        assert host.voters() == ["cp1", "cp2"]
        node = host.get("node", host.name, local=True)
        assert "node-role.kubernetes.io/control-plane" in node["metadata"]["labels"]
        assert {"key": "node-role.kubernetes.io/control-plane", "effect": "NoSchedule"} in node["spec"]["taints"]
        assert host.sh("systemctl is-enabled kubelet") == "enabled"


def test_a_pod_runs_and_its_logs_can_be_read(cluster):
    cp1, cp2 = cluster
    assert cp1.run_pod("first", node=cp2) == "hello from first"
    for host in cluster:
        assert host.kubectl("logs", "first", local=True) == "hello from first"


def test_root_gets_a_kubeconfig_and_keeps_the_earlier_one(cluster):
    cp1, cp2 = cluster
    assert cp1.sh("grep -rl the-only-copy /root/.kube")
    for host in (cp1, cp2):
        assert "node/cp1" in host.sh("kubectl get nodes -o name")


def test_secrets_are_encrypted_in_etcd(cluster):
    cp1, cp2 = cluster
    cp1.kubectl("create", "secret", "generic", "hidden", "--from-literal=key=not-in-the-clear", local=True)
    stored = cp1.etcdctl("get", "/registry/secrets/default/hidden")
    assert "k8s:enc:" in stored
    assert "not-in-the-clear" not in stored
    assert cp2.get("secret", "hidden", local=True)["data"]["key"]


def test_stock_kubeadm_finds_every_certificate(cluster):
    for host in cluster:
        report = host.run("kubeadm", "certs", "check-expiration", "-o", "json").json()
        certificates = report["certificates"] + report["certificateAuthorities"]
        assert {"apiserver", "etcd-peer", "admin.conf", "ca"} <= {c["name"] for c in certificates}
        # kubeadm's own joins make no super-admin.conf either.
        assert {c["name"] for c in certificates if c.get("missing")} <= {"super-admin.conf"}


def test_a_second_bootstrap_and_join_change_nothing(cluster):
    for host, command in zip(cluster, ("bootstrap", "join"), strict=True):
        processes = "pgrep -x 'etcd|kube-apiserver|kubelet'"
        before = host.digest(), host.members(), host.sh(processes)
        host.agent(command)
        assert (host.digest(), host.members(), host.sh(processes)) == before


def test_a_worker_joins_with_stock_kubeadm_and_serves_logs(module_lab, cluster):
    cp1, _ = cluster
    [w6] = module_lab.up("w6", agent=None)
    join = cp1.run("kubeadm", "token", "create", "--print-join-command").stdout
    w6.run(*shlex.split(join))
    eventually(lambda: "w6" in cp1.ready_nodes(), "the worker to be Ready")
    assert cp1.run_pod("on-worker", node=w6) == "hello from on-worker"
    assert WORKER in cp1.get("node", "w6")["metadata"]["labels"]
