"""Rotations that need the operator: a new password, a CA that somebody else keeps, and CAs that have expired."""

import time

import pytest
from credentials import Stolen, make_secret, read_secret

from harness import SHARE, eventually, together

pytestmark = [pytest.mark.full, pytest.mark.minutes(3)]

PKI = "/etc/kubernetes/pki"
PASSWORD = "/root/password"


def two_hosts(lab, **options):
    cp1 = lab.one_host(**options)
    cp1.agent("backup")
    [cp2] = lab.up("cp2", **options)
    cp2.agent("join")
    return cp1, cp2


def test_a_new_password_reaches_each_host_before_the_old_one_goes(lab):
    (SHARE / "second").write_text("second\n")
    options = {"config": {"backup": {"continuous": True, "repository": "/lab/share/new", "passwordFile": PASSWORD}}}
    hosts = cp1, cp2 = lab.up("cp1", "cp2", **options)
    for host in hosts:
        host.write(PASSWORD, "second\n")
    cp1.agent("bootstrap")
    lab.wait_for_endpoint()
    cp1.await_stream()
    cp2.agent("join")
    make_secret(cp1, "before")

    for host, code_with_old_password in ((cp1, 0), (cp2, 12)):
        host.write("/root/third", "third\n")
        host.agent("backup", "rotate-password", "--new-password-file", "/root/third")
        host.run("restic", "-r", "/lab/share/new", "-p", "/lab/share/second", "snapshots", code=code_with_old_password)
    cp1.await_stream()
    make_secret(cp1, "last")
    time.sleep(1)

    lab.replace(*hosts)
    cp1.write(PASSWORD, "third\n")
    cp1.agent("restore")
    assert [read_secret(cp1, name) for name in ("before", "last")] == ["before", "last"]


def sign_with(host, keeper):
    """As the keeper of an external CA would: the host never has its key in the PKI folder."""
    host.sh(
        f"""rm -rf /root/signed; mkdir -p /root/signed/pki {PKI}; cd /root/signed; cp {keeper}/ca.* pki
        sed '/^kind: ClusterConfiguration/a certificatesDir: /root/signed/pki' ../rendered/kubeadm.yaml >config
        for leaf in apiserver apiserver-kubelet-client; do kubeadm init phase certs $leaf --config config; done
        kubeadm init phase kubeconfig all --config config --kubeconfig-dir /root/signed
        cp pki/apiserver* {PKI}; cp *.conf /etc/kubernetes"""
    )


def test_an_external_ca_is_replaced_after_the_pods_have_restarted_and_its_files_are_brought(lab):
    [cp1] = lab.up("cp1", config={"apiServer": {"verifyKubelets": False}})
    cp1.agent("render", "--out", "/root/rendered")
    for keeper in ("/root/old", "/root/new"):
        cp1.run("kubeadm", "init", "phase", "certs", "ca", "--cert-dir", keeper, "--kubernetes-version=v1.33.4")
    sign_with(cp1, "/root/old")
    cp1.sh(f"cp /root/old/ca.crt {PKI}; mkdir /root/brought; cp /root/new/ca.crt /root/brought")
    cp1.agent("bootstrap")
    assert cp1.run_pod("early") == "hello from early"
    stolen = Stolen(cp1)

    paused = cp1.agent("rotate", "ca", "--from", "/root/brought", "--yes")
    assert "default/early" in paused.stderr and "waits for every pod" in paused.stdout
    cp1.kubectl("delete", "pods", "--all", "--all-namespaces", "--grace-period=1")
    orders = cp1.agent("rotate", code=1).stderr
    assert f"{PKI}/apiserver.crt" in orders and "admin.conf" in orders
    assert cp1.api_ready()

    sign_with(cp1, "/root/new")
    assert "has switched" in cp1.agent("rotate").stdout
    cp1.agent("rotate", "finish")
    assert "admin" not in stolen.accepted_by(cp1)
    assert cp1.read(f"{PKI}/ca.crt") == cp1.read("/root/new/ca.crt") and not cp1.exists(f"{PKI}/ca.key")
    assert cp1.run_pod("late") == "hello from late"
    cp1.agent("status", "--wait")


def test_cas_that_expired_while_the_hosts_were_off_are_extended_on_each_host(lab):
    hosts = cp1, cp2 = two_hosts(lab, config={"certificates": {"caValidity": "120s"}})
    make_secret(cp1, "before")
    pin = f"openssl x509 -in {PKI}/ca.crt -noout -pubkey"
    key, ends = cp1.sh(pin), cp1.sh(f'date +%s -d "$(openssl x509 -in {PKI}/ca.crt -noout -enddate | cut -d= -f2)"')
    for host in hosts:
        host.configure({"certificates": None})
        host.off()
    time.sleep(max(0, int(ends) + 2 - time.time()))
    together(hosts, lambda host: host.boot())
    assert "-> run `agent certs extend-ca`" in cp1.agent("status", code=1).stdout

    def extend(host):
        return "and then here again" not in host.agent("certs", "extend-ca").stdout

    assert not extend(cp1)
    # The last host may be done before the cluster answers, and is then told the same.
    for host in (cp2, cp1):
        eventually(lambda host=host: extend(host), f"{host.name} to find the cluster")
    for host in hosts:
        host.agent("upgrade")
    eventually(lambda: cp1.agent("status", code=None).code == 1, "the fault of the pods that hold the old CA")
    cp1.kubectl("-n", "kube-system", "delete", "pods", "-l", "k8s-app in (kube-proxy, kube-dns)")
    for host in hosts:
        host.agent("status", "--wait", timeout=90)
        assert host.sh(pin) == key and read_secret(host, "before") == "before"
    eventually(lambda: cp1.read(f"{PKI}/ca.crt") == cp2.read(f"{PKI}/ca.crt"), "both hosts to have one CA")
    assert cp1.run_pod("again") == "hello from again"
