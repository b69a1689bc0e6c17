"""Ways to break cp2 of three hosts. `status` on cp1 must name each, and its remedy must end in "Healthy."."""

import json
import re
import time
from dataclasses import dataclass

import pytest
from damage import fill_quota, raise_alarm

from harness import eventually, together
from harness.host import CONFIG

pytestmark = [pytest.mark.full, pytest.mark.minutes(0.4)]

PKI = "/etc/kubernetes/pki"
MANIFESTS = "/etc/kubernetes/manifests"
KEY = f"{PKI}/encryption-config.yaml"
KUBECTL = "kubectl --kubeconfig /etc/kubernetes/admin.conf"
NEW_KEY = f'sed -i "s|secret: .*|secret: $(head -c 32 /dev/urandom | base64)|" {KEY}'
ON_SMALL_DISK = """mountpoint -q /mnt/e || {
    agent stop; mkdir /mnt/e; mount -t tmpfs -o size=1g,nr_inodes=3000,mode=700 tmpfs /mnt/e
    cp -a /var/lib/etcd/member /mnt/e; mount --bind /mnt/e /var/lib/etcd; agent up
}"""


def break_flag(pod):
    return rf"sed -i '/^ *- {pod}$/{{p;s/{pod}/--no-such-flag/}}' {MANIFESTS}/{pod}.yaml"


def copy_from_cp1(path):
    return lambda hosts: hosts[1].write(path, hosts[0].read(path))


def on_cp2(script):
    return lambda hosts: hosts[1].sh(script)


def kill_upgrade(hosts):
    hosts[1].sh(f"echo '# by hand' >>{MANIFESTS}/../agent/patches/README; {break_flag('kube-scheduler')}")
    agent = hosts[1].start_agent("upgrade", "--yes", "--output", "json")
    agent.wait_step("await-pods")
    agent.kill()


def remove_member(hosts):
    [member] = [member for member in hosts[0].members() if member["name"] == "cp2"]
    eventually(lambda: hosts[0].etcdctl("member", "remove", f"{member['ID']:x}"), "etcd to remove cp2")


def change_config(hosts):
    hosts[1].write(CONFIG, hosts[1].read(CONFIG) + "scheduler: {extraArgs: {v: 2}}\n")


def fail_backup(hosts):
    hosts[1].sh("mv /lab/share/password /lab/share/away")
    hosts[1].agent("backup", code=1)
    hosts[1].sh("mv /lab/share/away /lab/share/password")


def fail_drill(hosts):
    hosts[1].sh("cd /lab/share/repo; cp -a data /tmp/data; for pack in data/*/*; do truncate -s 50 $pack; done")
    hosts[1].agent("backup", "verify", code=1)
    hosts[1].sh("cp -a /tmp/data /lab/share/repo")


def lose_disk(hosts):
    hosts[1].wipe()
    hosts[1].boot()


@dataclass
class Case:
    breaks: object
    # A pattern for the finding's kind and problem.
    named: str
    # The part of the remedy that is not a command: a pattern for it, and the doing of it.
    by_hand: tuple = ()
    # Seconds for which the finding may come back after "Healthy.".
    settling: int = 0


CASES = {
    "kubelet stopped": Case("systemctl stop kubelet", "component cp2: kubelet"),
    # After its restart containerd can lose track of running pods, and the kubelet replaces them a moment later.
    "runtime stopped": Case("systemctl stop containerd", "component cp2: container runtime", settling=90),
    "agent stop": Case("agent stop", "stopped cp2"),
    "agent leave": Case("agent leave", "member-gone cp2"),
    "member removed by hand": Case(remove_member, "member-gone cp2"),
    "disk lost": Case(lose_disk, "member .*cp2 is not serving"),
    "host off": Case(
        lambda hosts: hosts[1].off(), "member .*cp2 is not serving", ("on its host", lambda hosts: hosts[1].boot())
    ),
    "scheduler crashes": Case(break_flag("kube-scheduler"), "component cp2: kube-scheduler"),
    "API server crashes": Case(break_flag("kube-apiserver"), "component cp2: kube-apiserver"),
    "etcd crashes": Case(break_flag("etcd"), "component cp2: etcd"),
    "controller manager hangs": Case("pkill -STOP -x kube-controller", "component cp2: kube-controller-manager"),
    "API server's manifest deleted": Case(f"rm {MANIFESTS}/kube-apiserver.yaml", "edited cp2: .*kube-apiserver.yaml"),
    "etcd's manifest deleted": Case(f"rm {MANIFESTS}/etcd.yaml", "edited cp2: .*etcd.yaml"),
    "manifest is not YAML": Case(f"echo '[:' >{MANIFESTS}/kube-scheduler.yaml", "edited cp2: .*kube-scheduler.yaml"),
    "kubelet's config edited": Case("echo 'maxPods: 5' >>/var/lib/kubelet/config.yaml", "edited cp2: .*config.yaml"),
    "certificate deleted": Case(f"rm {PKI}/apiserver.crt", "certificate cp2: .*apiserver.crt"),
    "key does not match": Case(f"cp {PKI}/etcd/server.key {PKI}/etcd/peer.key", "certificate cp2: .*peer.crt"),
    "kubeconfig emptied": Case(": >/etc/kubernetes/scheduler.conf", "certificate cp2: .*scheduler.conf"),
    "other encryption key": Case(
        NEW_KEY, "keys-differ .*encryption-config.yaml on cp2", ("replace it with that of cp1", copy_from_cp1(KEY))
    ),
    "other service-account key": Case(
        f"openssl genrsa -out {PKI}/sa.key",
        "keys-differ .*sa.key on cp2",
        ("replace it with that of cp1", copy_from_cp1(f"{PKI}/sa.key")),
    ),
    "encryption key deleted": Case(
        f"rm {KEY}", "missing-file cp2: .*encryption-config", ("copy it from another", copy_from_cp1(KEY))
    ),
    "database damaged": Case(
        "systemctl stop kubelet; pkill -x etcd; sleep 8;"
        " echo no >/var/lib/etcd/member/snap/db; systemctl start kubelet",
        "data cp2: .*damaged",
    ),
    "disk full": Case(
        f"{ON_SMALL_DISK}; cat /dev/zero >/mnt/e/filler || true",
        "disk cp2: .*/var/lib/etcd is full",
        ("delete files", on_cp2("rm /mnt/e/filler")),
    ),
    "no inodes": Case(
        f"{ON_SMALL_DISK}; mkdir /mnt/e/many; cd /mnt/e/many; seq 3000 | xargs touch 2>/dev/null || true",
        "disk cp2: .*inodes",
        ("delete files", on_cp2("rm -r /mnt/e/many")),
    ),
    "alarm CORRUPT": Case(lambda hosts: raise_alarm(hosts[0], "CORRUPT", "cp2"), "alarm .*CORRUPT for the member cp2"),
    "alarm NOSPACE": Case(lambda hosts: fill_quota(hosts[1]), "alarm .*NOSPACE"),
    "Node deleted": Case(f"{KUBECTL} delete node cp2", "node the Node cp2 is not registered"),
    "role removed": Case(f"{KUBECTL} label node cp2 node-role.kubernetes.io/control-plane-", "node .*cp2 has lost"),
    "kubeadm-config deleted": Case(f"{KUBECTL} -n kube-system delete cm kubeadm-config", "object .*kubeadm-config"),
    "upgrade killed": Case(kill_upgrade, "interrupted cp2"),
    "other config": Case(
        change_config, "hosts-differ .*cp2", ("the same config", lambda hosts: hosts[1].configure({}))
    ),
    "invalid config": Case(
        f"echo '[:' >{CONFIG}", "config cp2", ("correct it until", lambda hosts: hosts[1].configure({}))
    ),
    "host renamed": Case(
        "hostname other; echo other >/etc/hostname; sed -i 's/ *--hostname-override=cp2//' "
        "/var/lib/kubelet/kubeadm-flags.env",
        "name cp2: .*other",
    ),
    "backup failed": Case(fail_backup, "backup the last backup failed on cp2"),
    "drill failed": Case(fail_drill, "drill the last drill failed on cp2"),
    "wrong password": Case(
        "echo wrong >/lab/share/password",
        "repository .*password",
        ("correct that", on_cp2("echo lab >/lab/share/password")),
    ),
}


@pytest.fixture
def hosts(module_lab, request):
    """The cases share a cluster until one fails, which may leave it broken."""
    if not module_lab.hosts:
        recovery = {"patience": "90s", "selfRepair": False}
        config = {"recovery": recovery, "etcd": {"extraArgs": {"quota-backend-bytes": str(48 << 20)}}}
        module_lab.three_hosts(config=config)
    failures = request.session.testsfailed
    yield list(module_lab.hosts.values())
    if request.session.testsfailed > failures:
        module_lab.clear()


def findings(host):
    found = json.loads(host.agent("status", "--output", "json", code=None).stdout)
    return found["faults"] + host.warnings(found)


def wait_until_healthy(host):
    """A host that is busy may be too slow for one look, which then says what it could not check."""

    def healthy():
        said = host.agent("status", code=None).stdout
        assert said.endswith("Healthy.\n"), said[-1500:]
        return True

    eventually(healthy, "a healthy cluster", timeout=90)


def follow(remedy, hosts):
    """Runs the commands of the remedy's first choice, on the host that it names."""
    first = re.split(r"\. (?:If|To) |; if it is permanently|; on the only|, or `agent", remedy)[0]
    named = re.search(r"^on (cp\d):|on its host", first)
    places = hosts if "on each" in first else [hosts[int(named[1][-1]) - 1 if named[1] else 1]] if named else hosts[:1]
    commands = re.findall(r"`([^`]+)`", first)
    assert commands, remedy
    for host in places:
        for command in commands:
            host.sh(command + " --yes" * command.startswith("agent "), timeout=400)


@pytest.mark.parametrize("name", CASES)
def test_status_on_another_host_names_it_and_its_remedy_works(hosts, name):
    case, cp1 = CASES[name], hosts[0]
    wait_until_healthy(cp1)
    began = time.monotonic()
    (on_cp2(case.breaks) if isinstance(case.breaks, str) else case.breaks)(hosts)

    def named():
        found = findings(cp1)
        matching = [finding for finding in found if re.match(case.named, f"{finding['kind']} {finding['problem']}")]
        assert matching, found
        return matching[0]

    finding = eventually(named, name, timeout=60)
    print(f"\n{finding['problem']}\n  -> {finding['remedy']}")
    if case.by_hand:
        assert case.by_hand[0] in finding["remedy"]
        case.by_hand[1](hosts)
    follow(finding["remedy"], hosts)
    wait_until_healthy(cp1)

    def gone():
        assert not [left for left in findings(cp1) if left["kind"] == finding["kind"]]
        return True

    eventually(gone, "the finding to go", timeout=case.settling)
    print(f"  healthy after {time.monotonic() - began:.0f} s")


def test_the_log_has_every_host_also_without_a_quorum(hosts):
    cp1, cp2, cp3 = hosts
    cp3.agent("stop")
    cp2.agent("stop", "--lose-quorum")
    log = cp1.agent("log", "--limit", "2", "--output", "json").json()
    assert [(entry["node"], entry["command"]) for entry in log["entries"]] == [
        ("cp3", "stop"),
        ("cp2", "stop --lose-quorum"),
    ]
    assert log["unchecked"] == ["hosts that are gone: etcd has no quorum"]
    together([cp2, cp3], lambda host: host.agent("up"))


def test_only_the_control_plane_may_ask_the_status_port(hosts):
    ask = f"curl -sS --cacert {PKI}/etcd/ca.crt https://{hosts[1].address}:9480/report"
    for name, is_answered in [("etcd/healthcheck-client", True), ("apiserver-kubelet-client", False), (None, False)]:
        identity = f"--cert {PKI}/{name}.crt --key {PKI}/{name}.key" if name else ""
        assert ('"keys"' in hosts[0].sh(f"{ask} {identity} || true")) == is_answered


def test_without_the_service_a_peer_is_judged_from_outside(hosts):
    cp1, cp2, _ = hosts
    cp2.sh(f"systemctl stop agent-serve; {break_flag('kube-scheduler')}")
    eventually(lambda: any("kube-scheduler on cp2" in finding["problem"] for finding in findings(cp1)), "the crash")
    cp2.agent("upgrade", "--yes")
    cp2.sh("systemctl stop agent-serve")
    said = cp1.agent("status", "--wait").stdout
    assert "not checked: the disks, files, keys of cp2" in said
    assert said.endswith("Healthy, as far as it could be checked.\n")
    cp2.agent("up")


def test_the_runbook_for_a_new_address(hosts):
    cp1, _, cp3 = hosts
    cp3.agent("leave")
    cp3.sh("ip addr del 10.77.0.13/24 dev eth0; ip addr add 10.77.0.14/24 dev eth0; ip route add default via 10.77.0.1")
    for host in hosts:
        host.configure({"nodes": {"cp3": {"address": "10.77.0.14"}}})
    cp3.agent("join")
    for host in hosts:
        host.agent("upgrade")
    wait_until_healthy(cp1)
    assert "https://10.77.0.14:2380" in [member["peerURLs"][0] for member in cp1.members()]
