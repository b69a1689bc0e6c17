"""Replacing the keys of a cluster that serves."""

import json
import shlex

import pytest
from credentials import ALL, Stolen, caller_failures, make_secret, read_secret, start_caller, stored_prefix
from stock import BACKUP, config_of, give_config, stock_cluster

from harness import SHARE, eventually, together

PKI = "/etc/kubernetes/pki"
LEGACY = {
    "apiVersion": "v1",
    "kind": "Secret",
    "type": "kubernetes.io/service-account-token",
    "metadata": {"name": "ci-token", "annotations": {"kubernetes.io/service-account.name": "default"}},
}


def blocking(host):
    status = host.agent("rotate", "status", "-o", "json").json()
    return {(it["kind"], it["name"]) for it in status["dependents"] if it["blocks"]}


def join_workers(lab, cp1, *names, **options):
    workers, ticket = lab.up(*names, **options), cp1.agent("ticket").stdout
    together(workers, lambda worker: worker.agent("join", "--ticket", "-", stdin=ticket))
    return workers


@pytest.mark.full
@pytest.mark.minutes(2)
def test_one_host_rotates_every_key_and_a_leak_does_not_wait_for_a_legacy_token(lab):
    cp1 = lab.one_host()
    stolen = Stolen(cp1)
    make_secret(cp1, "before")
    cp1.kubectl("create", "-f", "-", stdin=json.dumps(LEGACY))
    before = cp1.digest()
    assert "no rotation" in cp1.agent("rotate", "finish", code=3).stderr
    cp1.agent("rotate", "all", "finish", code=2)
    assert cp1.plan("rotate", "all") == ["backup", "begin-rotation"] and cp1.digest() == before

    assert "has switched" in cp1.agent("rotate", "all").stdout
    assert not cp1.agent("rotate", "all", "-o", "json").json()["changed"]
    assert stolen.accepted_by(cp1) == ALL and stored_prefix(cp1, "before").startswith("secretbox:key-")
    assert blocking(cp1) == {("legacy-token", "ci-token -n default")}
    assert "ci-token" in cp1.agent("rotate", "finish", code=3).stderr

    finished = cp1.agent("rotate", "finish", "--now", container=True)
    assert "ci-token" in finished.stderr and finished.stderr.count("is refused") == 4
    assert stolen.accepted_by(cp1) == set() and read_secret(cp1, "before") == "before"
    assert "PRIVATE KEY" not in cp1.read(f"{PKI}/rotation.json") and "key1" not in cp1.read(
        f"{PKI}/encryption-config.yaml"
    )
    aggregation = cp1.get("-n", "kube-system", "configmap/extension-apiserver-authentication", local=True)["data"]
    assert aggregation["requestheader-client-ca-file"] == cp1.read(f"{PKI}/front-proxy-ca.crt")
    assert "no way back" in cp1.agent("rotate", "abort", code=3).stderr
    assert "rotation" not in cp1.agent("status", "--wait").stdout
    assert cp1.plan("upgrade") == []


@pytest.mark.full
@pytest.mark.minutes(7)
def test_three_hosts_and_their_workers_rotate_under_load_and_a_worker_that_was_off_catches_up(lab):
    hosts = cp1, cp2, cp3 = lab.three_hosts()
    w6, w7, w8 = join_workers(lab, cp1, "w6", "w7", "w8")
    start_caller(cp1, w6)
    cp1.run_pod("steady", node=w7)
    stolen, old_ticket = Stolen(cp1), cp1.agent("ticket").stdout
    make_secret(cp1, "before")
    w8.off()

    with lab.client_go_writer(cp1) as first:
        assert "w8 has not followed" in cp2.agent("rotate", "all", timeout=900).stdout
    assert all(stolen.accepted_by(host) == ALL for host in hosts)
    assert {it for it in blocking(cp3) if "kube-proxy" not in it[1]} == {("kubelet", "w8")}
    assert "w8" in cp1.agent("rotate", "finish", code=3).stderr
    w8.boot()
    eventually(lambda: blocking(cp3) == set(), "w8 to follow", timeout=180, every=3)
    with lab.client_go_writer(cp1) as second:
        assert "is finished" in cp3.agent("rotate", "finish", timeout=900).stdout
    assert blocking(cp1) == set() and all(stolen.accepted_by(host) == set() for host in hosts)

    print(f"failed writes: {first.failures + second.failures} of {len(first.acknowledged + second.acknowledged)}")
    second.assert_none_lost(first.acknowledged + second.acknowledged)
    assert all(read_secret(host, "before") == "before" for host in hosts)
    assert [pod["status"]["containerStatuses"][0]["restartCount"] for pod in cp1.get("pods")["items"]] == [0, 0]
    assert {worker.read(f"{PKI}/ca.crt") for worker in (w6, w7, w8)} == {cp1.read(f"{PKI}/ca.crt")}
    assert w6.sh("grep -rl 'PRIVATE KEY' /etc/kubernetes /var/lib/controlplane-agent || true") == ""
    failures = caller_failures(cp1)
    assert "MISSING" not in cp1.run("kubeadm", "certs", "check-expiration").stdout

    together((w7, w8), lambda worker: worker.wipe())
    [w9] = lab.up("w9")
    assert "does not match" in w9.agent("join", "--ticket", "-", stdin=old_ticket, code=3).stderr
    w9.run(*shlex.split(cp1.sh("kubeadm token create --print-join-command")))
    assert cp1.run_pod("late", node=w9) == "hello from late"
    lab.replace(cp3)
    cp3.agent("join")
    assert read_secret(cp3, "before") == "before"
    assert failures == []


@pytest.mark.full
@pytest.mark.minutes(4)
def test_the_backups_from_before_from_each_phase_and_from_after_restore_and_can_be_read(lab):
    cp1 = lab.one_host(config={"backup": {"continuous": True}})
    cp1.await_stream()
    stolen = Stolen(cp1)
    for name in ("before", "deleted"):
        make_secret(cp1, name)
    before = cp1.agent("backup", "-o", "json").json()["backup"]
    cp1.kubectl("delete", "secret", "deleted")
    cp1.agent("rotate", "all")
    make_secret(cp1, "between")
    cp1.agent("rotate", "finish", "--now")
    lab.wait_for_endpoint()
    make_secret(cp1, "after")
    cp1.await_stream()
    cp1.agent("undelete", "secret/deleted", "-n", "default", "--yes")
    assert read_secret(cp1, "deleted") == "deleted"
    cp1.agent("backup", "verify")
    backups = {entry.get("label"): entry["id"] for entry in cp1.agent("backup", "list", "-o", "json").json()}
    today = cp1.read(f"{PKI}/ca.crt")

    lab.replace(cp1)
    cp1.agent("restore")
    assert [read_secret(cp1, name) for name in ("before", "between", "after")] == ["before", "between", "after"]

    cp1.agent("restore", "--yes", "--replace", "--snapshot", before)
    assert read_secret(cp1, "before") == "before" and cp1.read(f"{PKI}/ca.crt") == today
    assert today in cp1.get("-n", "kube-system", "configmap/kube-root-ca.crt", local=True)["data"]["ca.crt"]
    stolen.host.write("/root/stolen/admin.conf", lab.restic("dump", before, "/files/etc/kubernetes/admin.conf").stdout)
    assert not stolen.accepted_by(cp1)

    for backup in (backups["rotation: trust"], before, backups["rotation: switch"]):
        restored = cp1.agent("restore", "--yes", "--replace", "--snapshot", backup, "--old-keys", timeout=600)
        assert read_secret(cp1, "before") == "before"
        assert backup != before or "Retired credentials work again" in restored.stderr
        assert {"admin", "token"} <= stolen.accepted_by(cp1)
    cp1.agent("rotate", "finish", "--now")
    assert not stolen.accepted_by(cp1) and read_secret(cp1, "before") == "before"


@pytest.mark.full
@pytest.mark.minutes(5)
def test_an_adopted_cluster_gets_encryption_and_the_operators_ca_after_an_abort(lab):
    hosts = cp1, cp2 = stock_cluster(lab, "cp1", "cp2")
    for host in hosts:
        host.agent("adopt")
        give_config(host, config_of(host), backup=BACKUP)
    make_secret(cp1, "before")
    original = cp1.read(f"{PKI}/ca.crt")
    cp1.sh(
        """mkdir /root/new; cd /root/new; openssl ecparam -name prime256v1 -genkey -noout -out ca.key
        openssl req -x509 -new -key ca.key -subj /CN=operator -days 800 -addext keyUsage=keyCertSign -out ca.crt"""
    )
    begin = ("rotate", "ca", "encryption", "--from", "/root/new")
    cp1.agent(*begin, "--no-wait")
    together(hosts, lambda host: host.agent("rotate", timeout=600))
    assert stored_prefix(cp2, "before") != "plain"
    assert "first end it" in cp2.agent("rotate", "etcd-ca", code=3).stderr
    cp1.agent("rotate", "abort", "--no-wait")
    together(hosts, lambda host: host.agent("rotate", "abort", timeout=600))
    assert stored_prefix(cp2, "before") == "plain" and cp2.read(f"{PKI}/ca.crt") == original
    assert "encryption-provider" not in cp2.sh("pgrep -ax kube-apiserver")

    together(hosts, lambda host: host.agent(*begin[: 5 if host is cp1 else 1], timeout=600))
    together(hosts, lambda host: host.agent("rotate", timeout=600))
    cp2.agent("upgrade")
    cp1.agent("rotate", "finish", "--no-wait")
    together(hosts, lambda host: host.agent("rotate", timeout=600))
    assert cp2.read(f"{PKI}/ca.crt") == cp1.read("/root/new/ca.crt")
    assert "encryption-provider" in cp1.kubectl("get", "-n", "kube-system", "-o", "yaml", "configmap/kubeadm-config")
    cp1.agent("upgrade")
    assert stored_prefix(cp1, "before") != "plain" and read_secret(cp2, "before") == "before"
    cp2.agent("status", "--wait")


@pytest.mark.full
@pytest.mark.minutes(3)
def test_a_rotation_with_konnectivity_and_then_a_later_end_for_the_cas(lab):
    options = {
        "config": {"konnectivity": {"enabled": True}, "certificates": {"caValidity": "400d"}},
        "images": ["extras"],
    }
    cp1 = lab.one_host(**options)
    [w6] = join_workers(lab, cp1, "w6", **options)
    assert cp1.run_pod("far", node=w6) == "hello from far"
    stolen = Stolen(cp1)
    cp1.agent("backup")
    (SHARE / "old-password").write_text((SHARE / "password").read_text())
    cp1.write("/root/new-password", "another one\n")
    assert "master key" in cp1.agent("backup", "rotate-password", "--new-password-file", "/root/new-password").stderr
    cp1.run("restic", "-r", "/lab/share/repo", "-p", "/lab/share/old-password", "snapshots", code=12)
    assert lab.snapshots()

    cp1.agent("rotate", "all")
    cp1.agent("rotate", "finish", "--now")
    assert not stolen.accepted_by(cp1)
    assert eventually(lambda: cp1.kubectl("logs", "far"), "the tunnel", timeout=180) == "hello from far"

    pin = f"openssl x509 -in {PKI}/ca.crt -noout -pubkey"
    key, kubeconfig = cp1.sh(pin), cp1.agent("kubeconfig").stdout
    cp1.configure({"certificates": {"caValidity": None}})
    cp1.agent("certs", "extend-ca")
    eventually(lambda: w6.read(f"{PKI}/ca.crt") == cp1.read(f"{PKI}/ca.crt"), "the worker to follow")
    w6.sh(f"openssl x509 -in {PKI}/ca.crt -noout -checkend {3000 * 86400}")
    cp1.write("/root/earlier.conf", kubeconfig)
    cp1.run("kubectl", "--kubeconfig=/root/earlier.conf", "get", "nodes")
    assert cp1.sh(pin) == key and not cp1.agent("certs", "extend-ca", "-o", "json").json()["changed"]
