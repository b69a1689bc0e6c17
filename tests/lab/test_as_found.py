"""One host that its owner has changed, and whose surroundings change. The tests share it, in this order."""

import json

import pytest
from damage import add_dead_webhook, fill_quota

from harness import eventually
from harness.host import ADMIN

pytestmark = pytest.mark.full

PKI = "/etc/kubernetes/pki"
ROLE = "node-role.kubernetes.io/control-plane"
NO_BALANCERS = "node.kubernetes.io/exclude-from-external-load-balancers"
SUPER_ADMIN = "--kubeconfig=/etc/kubernetes/super-admin.conf"
CORPORATE_CA = f"""mkdir -p {PKI}; cd /tmp
openssl req -x509 -newkey rsa:2048 -noenc -keyout root.key -out root.crt -subj /CN=root -days 900
openssl req -x509 -newkey rsa:2048 -noenc -keyout {PKI}/ca.key -out ca.crt -CA root.crt -CAkey root.key -days 800 \
  -subj /O=example/CN=kubernetes -addext keyUsage=critical,keyCertSign,digitalSignature
cat ca.crt root.crt >{PKI}/ca.crt"""
ETCD = {
    "extraArgs": {"wal-dir": "/log/wal", "quota-backend-bytes": str(24 << 20)},
    "extraVolumes": [{"name": "log", "hostPath": "/srv/log", "mountPath": "/log", "pathType": "DirectoryOrCreate"}],
    "serverSANs": ["etcd.lab.test"],
}


@pytest.fixture(scope="module")
def cp1(module_lab):
    """With an intermediate CA, etcd's log on another path, and no address in the config."""
    [host] = module_lab.up("cp1", config={"etcd": ETCD, "nodes": None, "recovery": {"patience": "90s"}})
    host.sh(CORPORATE_CA)
    host.agent("bootstrap")
    host.agent("backup", "--label", "first, of two: 100% ü")
    module_lab.wait_for_endpoint()
    return host


def names_in(host, certificate):
    return host.sh(f"openssl x509 -noout -ext subjectAltName -in {PKI}/{certificate}.crt")


def test_under_an_intermediate_ca_the_controller_manager_signs(cp1):
    assert "-controller ok" in cp1.sh("curl -ks 'https://127.0.0.1:10257/healthz?verbose'")
    assert cp1.sh(f"grep -c BEGIN {PKI}/ca-signing.crt") == "1"
    assert "etcd.lab.test" in names_in(cp1, "etcd/server")


def test_files_read_with_grep_and_awk_as_kubeadms_do(cp1):
    for field in ("client-certificate-data", "certificate-authority-data"):
        cp1.sh(f"grep {field} {ADMIN} | awk '{{print $2}}' | base64 -d | openssl x509 -noout")
    assert cp1.sh(f"awk '/server:/ {{print $2}}' {ADMIN}") == "https://api.lab.test:6443"
    cp1.sh("grep -qx ' *- --data-dir=/var/lib/etcd' /etc/kubernetes/manifests/etcd.yaml")
    assert cp1.sh("grep -lE ': [>|]-?$' /etc/kubernetes/*.conf /etc/kubernetes/manifests/* || true") == ""


def test_the_host_keeps_its_name_and_address_when_its_surroundings_change(cp1):
    cp1.sh(
        "ip link add wan0 type veth peer name wan1; ip link set wan0 up; ip link set wan1 up;"
        " ip addr add 192.168.77.2/24 dev wan0; ip route replace default via 192.168.77.1 dev wan0;"
        " hostname other; echo other >/etc/hostname"
    )
    try:
        assert (cp1.plan("up"), cp1.plan("upgrade")) == ([], [])
        assert cp1.agent("status", "--wait", "-o", "json").json()["node"] == "cp1"
        assert "--hostname-override=cp1" in cp1.sh("pgrep -ax kubelet")
    finally:
        cp1.sh("ip route replace default via 10.77.0.1; ip link del wan0; hostname cp1; echo cp1 >/etc/hostname")


def test_an_upgrade_keeps_what_the_owner_changed_and_repairs_what_is_missing(cp1):
    revoked = ["kubeadm:cluster-admins", "kubeadm:node-autoapprove-bootstrap"]
    cp1.kubectl("taint", "node", "cp1", f"{ROLE}-")
    cp1.kubectl("label", "node", "cp1", f"{NO_BALANCERS}-", f"{ROLE}-")
    cp1.kubectl("-n", "kube-system", "delete", "configmap/kubeadm-config", "rolebinding/kubeadm:kubelet-config")
    cp1.kubectl("-n", "kube-system", "patch", "configmap/kube-proxy", "-p", json.dumps({"data": {"own": "x"}}))
    cp1.kubectl(SUPER_ADMIN, "delete", "clusterrolebinding", *revoked)
    cp1.configure({"labels": {"zone": "a"}})
    plan = cp1.agent("upgrade", "--dry-run").stdout
    for said in ("creates the RoleBinding kubeadm:kubelet-config", "replaces the ConfigMap kube-proxy", "label zone"):
        assert said in plan

    assert "kubeadm:cluster-admins has been deleted, and is not created again" in cp1.agent("upgrade").stderr
    node = cp1.get(SUPER_ADMIN, "node", "cp1")
    assert {ROLE, "zone", NO_BALANCERS} & set(node["metadata"]["labels"]) == {ROLE, "zone"}
    assert not node["spec"].get("taints")
    cp1.get(SUPER_ADMIN, "-n", "kube-system", "configmap", "kubeadm-config")
    assert cp1.kubectl(SUPER_ADMIN, "get", "clusterrolebinding", "--ignore-not-found", *revoked) == ""
    assert revoked[1] in cp1.agent("ticket").stderr
    grant = ["create", "clusterrolebinding", revoked[0], "--clusterrole=cluster-admin", f"--group={revoked[0]}"]
    cp1.kubectl(SUPER_ADMIN, *grant)


def test_a_pinned_backup_outlasts_the_retention_with_its_label(cp1):
    def listed():
        return {entry["id"]: entry for entry in cp1.agent("backup", "list", "-o", "json").json()}

    [first] = [number for number, entry in listed().items() if entry.get("label") == "first, of two: 100% ü"]
    cp1.agent("backup", "pin", first[:8])
    assert not cp1.agent("backup", "pin", first[:8], "-o", "json").json()["changed"]
    cp1.configure({"backup": {"keep": {"last": 1, "hourly": 0, "daily": 0}}})
    cp1.agent("backup")
    assert listed()[first]["pinned"]
    cp1.agent("backup", "unpin", first)
    cp1.agent("backup")
    assert first not in listed()


def test_the_log_tells_a_refusal_from_a_failure(cp1):
    cp1.agent("leave", code=3, env={"SUDO_USER": "operator", "SSH_CONNECTION": "192.0.2.7 1 10.77.0.11 22"})
    cp1.agent("backup", "pin", "0000", code=1)
    entries = cp1.agent("log", "-o", "json").json()["entries"]
    assert [(entry["command"], entry["outcome"]) for entry in (entries[0], *entries[-2:])] == [
        ("bootstrap", "done"),
        ("leave", "refused"),
        ("backup pin 0000", "failed"),
    ]
    assert (entries[-2]["user"], entries[-2]["node"]) == ("operator from 192.0.2.7", "cp1")


def test_a_setting_that_ends_the_controller_manager_after_its_start_is_rolled_back(cp1):
    cp1.configure({"controllerManager": {"extraArgs": {"cluster-signing-cert-file": f"{PKI}/ca.crt"}}})
    failed = cp1.agent("upgrade", code=1).stderr
    assert "rolled back" in failed
    assert "kube-controller-manager" in failed
    cp1.configure({"controllerManager": None})
    cp1.agent("upgrade")


def test_a_renewal_keeps_names_modes_and_servers_that_were_set_by_hand(cp1):
    cp1.sh(
        f"""cd {PKI}; chmod 600 apiserver.crt; chgrp 1234 apiserver.key; chmod 640 apiserver.key
        sed -i 's|server: .*|server: https://127.0.0.1:6443|' {ADMIN}
        old=$(openssl x509 -noout -ext subjectAltName -in etcd/peer.crt | tail -n 1 | sed 's/IP Address/IP/g')
        openssl req -x509 -key etcd/peer.key -CA etcd/ca.crt -CAkey etcd/ca.key -subj /CN=cp1 -out etcd/peer.crt \
          -addext "subjectAltName=$old,DNS:by-hand.lab.test" -addext basicConstraints=CA:FALSE"""
    )
    assert "the API is down meanwhile" in cp1.agent("certs", "renew", "--all").stderr
    assert "by-hand.lab.test" in names_in(cp1, "etcd/peer")
    assert cp1.sh(f"cd {PKI}; stat -c '%a %g' apiserver.crt apiserver.key").split() == ["600", "0", "640", "1234"]
    assert "https://127.0.0.1:6443" in cp1.read(ADMIN)
    cp1.sh(f"sed -i 's|server: .*|server: https://api.lab.test:6443|' {ADMIN}")


def test_a_backup_and_a_stop_work_with_the_agents_own_disk_full(cp1):
    state = "/var/lib/controlplane-agent"
    cp1.sh(f"mount -t tmpfs -o size=80m tmpfs /mnt; cp -a {state}/. /mnt; mount --bind /mnt {state}")
    cp1.sh("cat /dev/zero >/mnt/filler || true")
    assert "disk" in [fault["kind"] for fault in cp1.agent("status", "-o", "json", code=1).json()["faults"]]
    for command in (["backup"], ["stop", "--lose-quorum"], ["up"]):
        cp1.agent(*command)
    cp1.sh("rm /mnt/filler; mount -o remount,size=2g /mnt")


def test_a_backup_from_under_an_alarm_and_a_dead_webhook_restores_over_a_separate_log(cp1):
    eventually(lambda: cp1.kubectl("create", "configmap", "before"), "the endpoint")
    add_dead_webhook(cp1)
    fill_quota(cp1)
    cp1.agent("backup")
    cp1.etcdctl("del", "/registry/configmaps/default/before")
    cp1.configure({"scheduler": {"extraArgs": {"v": 2}}})
    assert "policy.lab.test" in cp1.agent("restore", "--replace").stderr
    cp1.get("configmap", "before", local=True)
    assert cp1.sh("ls /var/lib/etcd/aside-*/member/wal /srv/log/wal").count(".wal") >= 2
    cp1.kubectl("delete", "validatingwebhookconfiguration", "policy", local=True)
    cp1.agent("upgrade")
    cp1.agent("status", "--wait")


def test_the_only_host_moves_to_a_new_address(cp1):
    cp1.kubectl("create", "configmap", "latest", local=True)
    cp1.sh("ip addr del 10.77.0.11/24 dev eth0; ip addr add 10.77.0.13/24 dev eth0; ip route add default via 10.77.0.1")
    assert "no longer has 10.77.0.11" in cp1.agent("up", code=3).stderr
    cp1.configure({"nodes": {"cp1": {"address": "10.77.0.13"}}})
    cp1.agent("etcd", "recover", "--yes")
    cp1.agent("upgrade")
    cp1.agent("status", "--wait")
    cp1.get("configmap", "latest")
    assert "10.77.0.11" not in names_in(cp1, "apiserver")
