"""Certificates that run out, CAs that the operator brings, and Konnectivity."""

import time

import pytest

from harness import eventually

PKI = "/etc/kubernetes/pki"
KONNECTIVITY = {"konnectivity": {"enabled": True}}


def sleep_until(moment):
    time.sleep(max(0, moment - time.time()))


def heartbeat(host):
    return host.get("lease", "-n", "kube-node-lease", host.name, local=True)["spec"]["renewTime"]


@pytest.mark.full
def test_every_leaf_expired_while_the_host_was_off_and_its_ca_is_the_operators(lab):
    [cp1] = lab.up("cp1")
    cp1.sh(
        f"""mkdir -p {PKI}; cd {PKI}; openssl ecparam -name prime256v1 -genkey -noout -out ca.key
        openssl req -x509 -new -key ca.key -subj /CN=operator -days 800 -addext keyUsage=keyCertSign -out ca.crt
        cp ca.key /tmp/good.key; openssl genrsa -traditional -out ca.key 2048"""
    )
    before = cp1.digest()
    assert "ca.key" in cp1.agent("bootstrap", code=3).stderr
    assert cp1.digest() == before
    cp1.run("cp", "/tmp/good.key", f"{PKI}/ca.key")
    cp1.agent("bootstrap")
    assert "operator" in cp1.sh(f"openssl x509 -in {PKI}/apiserver.crt -noout -issuer")
    cp1.agent("certs", "check")

    cp1.agent("stop", "--lose-quorum")
    cp1.run("systemctl", "stop", "kubelet")
    cp1.configure({"certificates": {"validity": "2s"}})
    cp1.agent("certs", "renew", "--all")
    cp1.configure({"certificates": None})
    cp1.sh("mv /etc/kubernetes/manifests.stopped/* /etc/kubernetes/manifests")
    cp1.off()
    time.sleep(2)
    cp1.boot()
    reports = cp1.agent("certs", "check", "--output", "json", code=1).json()
    assert {report["state"] for report in reports if not report["isCa"]} == {"expired"}

    cp1.agent("up")
    cp1.agent("certs", "check")
    first = heartbeat(cp1)
    eventually(lambda: heartbeat(cp1) != first and cp1.ready_nodes() == ["cp1"], "the kubelet to report")
    assert cp1.run_pod("again") == "hello from again"

    cp1.configure({"apiServer": {"extraSANs": ["new.lab.test"]}})
    etcd = cp1.sh("pgrep -x etcd")
    assert cp1.plan("certs", "renew") == []
    cp1.agent("upgrade")
    assert "new.lab.test" in cp1.sh("openssl s_client -connect cp1:6443 </dev/null 2>/dev/null | openssl x509 -text")
    assert cp1.sh("pgrep -x etcd") == etcd

    for arguments, allowed in (((), "yes"), (("--user", "guest"), "no")):
        cp1.write("/tmp/kubeconfig", cp1.agent("kubeconfig", *arguments).stdout)
        asked = cp1.run("kubectl", "--kubeconfig=/tmp/kubeconfig", "auth", "can-i", "get", "nodes", code=None)
        assert asked.stdout.strip() == allowed


@pytest.mark.full
def test_an_external_ca_lists_what_needs_signing_and_then_works(lab):
    [cp1] = lab.up("cp1", config={"apiServer": {"verifyKubelets": False}})
    cp1.agent("render", "--out", "/tmp/rendered")
    cp1.sh(f"kubeadm init phase certs ca --config /tmp/rendered/kubeadm.yaml; mv {PKI}/ca.key /tmp")
    before = cp1.digest()
    assert "apiserver.crt" in cp1.agent("bootstrap", code=3).stderr
    assert cp1.digest() == before

    cp1.sh(
        f"""mv /tmp/ca.key {PKI}
        for phase in certs kubeconfig; do kubeadm init phase $phase all --config /tmp/rendered/kubeadm.yaml; done
        rm {PKI}/ca.key"""
    )
    cp1.agent("bootstrap")
    assert not cp1.exists(f"{PKI}/ca.key")
    assert cp1.digest()[f"{PKI}/ca.crt"] == before[f"{PKI}/ca.crt"]
    assert cp1.run_pod("external") == "hello from external"


def assert_tunnels(hosts):
    for host in hosts:
        logs = eventually(lambda h=host: h.kubectl("logs", "far", local=True, timeout=20), f"logs through {host}")
        assert logs == "hello from far"
        assert host.kubectl("exec", "far", "--", "/bin/sh", "-c", "echo inside", local=True) == "inside"


@pytest.mark.full
def test_konnectivity_works_through_every_api_server_as_hosts_come_and_go(lab):
    options = {"config": KONNECTIVITY, "images": ["extras"]}
    cp1 = lab.one_host(**options)
    assert cp1.run_pod("far") == "hello from far"
    cp1.agent("backup")
    cp2, cp3 = lab.up("cp2", "cp3", **options)
    for host in (cp2, cp3):
        host.agent("join")
    assert_tunnels([cp1, cp2, cp3])
    cp3.agent("leave")
    assert_tunnels([cp1, cp2])

    cp1.kubectl("delete", "-n", "kube-system", "daemonset", "konnectivity-agent", "--cascade=foreground")
    for host in (cp1, cp2):
        logs = ("kubectl", f"--server=https://{host.address}:6443", "logs", "far")
        eventually(lambda h=host, logs=logs: "No agent available" in h.run(*logs, code=1).stderr, "logs to fail")


@pytest.mark.full
def test_every_consumer_has_loaded_its_renewed_certificate_and_konnectivity_survives_a_restore(lab):
    ends = time.time() + 60
    cp1 = lab.one_host(config=KONNECTIVITY | {"certificates": {"validity": "55s"}}, images=["extras"])
    cp1.configure({"certificates": None})
    cp1.agent("certs", "renew", "--all")
    sleep_until(ends)
    # Only new connections show which certificate a client has.
    cp1.run("ss", "--kill", "dport = :6443 or dport = :2379 or dport = :8132", code=None)
    first = heartbeat(cp1)
    cp1.kubectl("create", "job", "scheduled", "--image=registry.k8s.io/pause:3.10")
    eventually(lambda: "FailedScheduling" in cp1.kubectl("get", "events"), "the controllers and the scheduler")
    eventually(lambda: heartbeat(cp1) != first, "the kubelet")
    assert cp1.run_pod("far") == "hello from far"

    cp1.agent("backup")
    lab.replace(cp1)
    cp1.agent("restore")
    assert_tunnels([cp1])
