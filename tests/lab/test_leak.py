"""After a leak, nothing that the thief has copied opens anything."""

import json

import metrics_server
import pytest
import runbook
import yaml
from credentials import Stolen, caller_failures, make_secret, read_secret, start_caller

from harness import SHARE, Api, eventually
from harness.laptop import HOME, VIRTUAL_IP, Laptop

pytestmark = pytest.mark.full

PKI = "/etc/kubernetes/pki"
DISK = "/lab/share/disk"
NEW = {"repository": "/lab/share/new", "passwordFile": "/root/second"}
# All that a reader of etcd can see of the agent's records, for as long as the old certificate works.
READER = f"""while sleep 0.3; do
  etcdctl --endpoints=https://10.77.0.11:2379,https://10.77.0.12:2379 --insecure-skip-tls-verify --command-timeout=1s \\
    --cert={DISK}/pki/etcd/peer.crt --key={DISK}/pki/etcd/peer.key get --prefix /controlplane-agent/ --print-value-only
done 2>/dev/null | awk '!seen[$0]++ {{ print; fflush() }}' >/lab/share/overheard"""


class Thief:
    """Has a copy of a control-plane host's disk and a ticket, and works from another host of the lab."""

    def __init__(self, victim, base):
        self.base = base
        victim.sh(
            f"""cp -rL /etc/kubernetes {DISK}; cd {DISK}
            for field in certificate key; do
              awk -v field=client-$field-data: '$1 == field {{ print $2 }}' super-admin.conf | base64 -d >admin.$field
            done"""
        )
        self.ticket = victim.agent("ticket", "--role", "control-plane").stdout
        self.pod_token = eventually(lambda: victim.kubectl("create", "token", "default", "--duration=2h"), "a token")

    def opens(self, host):
        def pair(name):
            return f"--cert {DISK}/pki/{name}.crt --key {DISK}/pki/{name}.key"

        admin, at = f"--cert {DISK}/admin.certificate --key {DISK}/admin.key", f"https://{host.address}"
        ticket_token = yaml.safe_load(self.ticket)["token"]
        doors = {"kubelet": f"{admin} {at}:10250/pods"}
        if host.name.startswith("cp"):
            doors |= {
                "admin": f"{admin} {at}:6443/api",
                "front proxy": f"{pair('front-proxy-client')} -H 'X-Remote-User: thief' {at}:6443/api",
                "pod token": f"-H 'Authorization: Bearer {self.pod_token}' {at}:6443/api",
                "ticket": f"-H 'Authorization: Bearer {ticket_token}' {at}:6443/api",
                "etcd": f"{pair('etcd/peer')} {at}:2379/version",
                "status port": f"{pair('etcd/peer')} {at}:9480/log",
            }
        # curl's codes for a server that is silent or not there.
        codes = {name: self.base.run("sh", "-c", f"curl -skf -m 20 {it}", code=None).code for name, it in doors.items()}
        assert not {7, 28} & set(codes.values()), codes
        return {name for name, code in codes.items() if code == 0}


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def stream_key(host, repository, password):
    return json.loads(host.sh(f"restic -r {repository} -p {password} --no-lock dump latest /manifest.json"))["stream"][
        "key"
    ]


@pytest.mark.minutes(8)
def test_after_the_runbook_a_stolen_disk_repository_and_ticket_open_nothing(lab):
    config = {"backup": {"continuous": True}}
    cp1 = lab.one_host(config=config)
    cp1.await_stream()
    cp2, w6 = lab.up("cp2", "w6", config=config)
    cp2.agent("join")
    w6.agent("join", "--ticket", "-", stdin=cp1.agent("ticket").stdout)
    start_caller(cp1, w6)
    make_secret(cp1, "before")
    revision = cp1.get("secret", "before")["metadata"]["resourceVersion"]
    thief, old_stream_key = Thief(cp1, w6), stream_key(cp1, "/lab/share/repo", "/lab/share/password")
    opened = [thief.opens(host) for host in (cp1, cp2, w6)]
    w6.sh(f"kubectl --kubeconfig {DISK}/admin.conf create clusterrolebinding way-back --clusterrole=admin --user=x")
    assert "Name a new repository" in cp1.agent("rotate", "--leaked", code=3).stderr

    reader = w6.start("bash", "-c", READER)
    for host in (cp1, cp2):
        host.write(NEW["passwordFile"], "second\n")
        host.configure({"backup": NEW})
    leaked, upgrade, *others = runbook.commands("A credential has leaked")
    killed = cp1.start_agent("rotate", "--leaked", "-o", "json")
    killed.wait_step("begin-rotation", "done")
    killed.kill()
    left_behind = files_in(SHARE / "repo")
    result = cp1.run("sh", "-c", leaked, timeout=700)
    print(f"{result.stdout}\nIt took {result.seconds:.0f} s")
    assert "no longer work" in result.stdout and "Not checked" not in result.stdout
    assert "created clusterrolebindings way-back by kubernetes-admin" in result.stdout
    assert [thief.opens(host) for host in (cp1, cp2, w6)] == [set()] * 3
    lab.wait_for_endpoint()
    cp2.sh(upgrade)
    for line in (upgrade, *others):
        cp1.sh(f"cd /root; {line}", timeout=120)
    cp1.sh("kubectl --kubeconfig /root/admin.yaml get secret before")

    # The old repository has nothing new. Neither its password nor any key that etcd has shown opens the new one.
    make_secret(cp1, "after")
    cp1.await_stream()
    reader.stop()
    overheard = (SHARE / "overheard").read_text()
    assert '"offers":{"' in overheard and old_stream_key in overheard
    new_keys = cp1.sh(f"cd {PKI}; cat ca.key etcd/ca.key sa.key").splitlines()
    assert (
        not [line for line in new_keys if len(line) == 64 and line in overheard] and '"sealedKeys":"' not in overheard
    )
    cp1.agent("backup")
    assert stream_key(cp1, *NEW.values()) not in overheard
    assert files_in(SHARE / "repo") == left_behind
    lab.restic("snapshots", repository=NEW["repository"], code=12)
    assert not cp1.exists("/var/lib/controlplane-agent/one-time-key.json")

    assert [pod["status"]["containerStatuses"][0]["restartCount"] for pod in cp1.get("pods")["items"]] == [0]
    print(f"calls that failed while two hosts restarted in turn: {len(caller_failures(cp1))}")
    assert "already in use" in cp1.agent("rotate", "--leaked", code=3).stderr
    [cp3] = lab.up("cp3")
    assert "ticket" in cp3.agent("join", "--ticket", "-", stdin=thief.ticket, code=3).stderr
    for host in (cp2, cp3):
        host.wipe()

    # The natural step after a break-in does not bring the leaked keys back, also when it is repeated.
    for _ in range(2):
        cp1.agent("restore", "--replace", "--take-over", "--revision", revision, "--yes", timeout=600)
        assert read_secret(cp1, "before") == "before" and thief.opens(cp1) == set()
    assert [len(doors) for doors in opened] == [7, 7, 1]


@pytest.mark.minutes(6)
def test_apply_answers_a_leak_and_issues_a_kubeconfig_only_when_the_file_is_no_longer_good(lab):
    laptop = Laptop(lab, ["cp1", "w6"], ["kubernetes-1.33.4"])
    cp1, w6 = laptop.hosts
    laptop.serve_mirror()

    def apply(password, *args):
        (HOME / password).write_text(password)
        laptop.configure({"backup": {"repository": f"/lab/share/{password}-repo", "passwordFile": f"/root/{password}"}})
        return laptop.agent("apply", f"--secret=/root/{password}={password}", "--kubeconfig-out=admin.conf", *args)

    apply("first")
    kubeconfig, stolen = (HOME / "admin.conf").read_text(), Stolen(cp1)
    apply("first")
    assert (HOME / "admin.conf").read_text() == kubeconfig
    assert len(cp1.agent("kubeconfig", "--list", "-o", "json").json()) == 1
    cp1.agent("backup")
    cp1.kubectl("create", "configmap", "left-behind")
    metrics_server.install(cp1, w6)
    metrics_server.steal_front_proxy_certificate(cp1)
    assert metrics_server.status_for_thief(w6) == 200

    assert "created configmaps left-behind" in apply("second", "--leaked").stdout
    assert not stolen.accepted_by(cp1) and metrics_server.status_for_thief(w6) == 401
    metrics_server.await_new_samples(cp1)
    assert cp1.get("pod", metrics_server.NAME)["status"]["containerStatuses"][0]["restartCount"] == 0
    assert eventually(Api(VIRTUAL_IP, (HOME / "admin.conf").read_text()).names, "the new kubeconfig to work")
    assert len(cp1.agent("kubeconfig", "--list", "-o", "json").json()) == 1

    cp1.agent("reset", "--yes", "--lose-data")
    assert not cp1.exists("/root/second")
