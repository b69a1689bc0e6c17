"""Hosts come and go while a writer runs. The tests share one cluster, which grows from one host to three."""

import time

import pytest
import yaml

from harness import eventually, together

FAKETIME = "/usr/lib/x86_64-linux-gnu/faketime/libfaketimeMT.so.1"
THREE = ["cp1", "cp2", "cp3"]


@pytest.fixture(scope="module")
def writer(module_lab):
    cp1 = module_lab.one_host()
    cp1.agent("backup")
    module_lab.up("cp2", "cp3", "cp4")
    with module_lab.writer(cp1) as writer:
        yield writer


@pytest.fixture
def hosts(module_lab, writer):
    yield [module_lab[name] for name in ("cp1", "cp2", "cp3", "cp4")]
    writer.wait_for_write()
    writer.assert_none_lost()


def refused(host, *args, **options):
    """The message of a refusal that changed nothing."""
    before = host.digest()
    message = host.agent(*args, code=3, **options).stderr
    assert host.digest() == before
    return message


def clock(host, offset):
    """Hosts share the kernel's clock, so only the agent's can be set."""
    with open(FAKETIME, "rb") as library:
        host.write("/tmp/faketime.so", library.read())
    return {"LD_PRELOAD": "/tmp/faketime.so", "FAKETIME": offset, "DONT_FAKE_MONOTONIC": "1"}


def test_a_blank_host_does_not_bootstrap_beside_the_cluster_or_its_backups(hosts):
    _, cp2, _, _ = hosts
    assert "agent join" in refused(cp2, "bootstrap")
    cp2.cut()
    assert "agent restore" in refused(cp2, "bootstrap")
    cp2.heal()


def test_a_clock_that_is_hours_off_is_refused_by_name(hosts):
    _, cp2, _, _ = hosts
    for offset in ("-3h", "+3h"):
        assert "clock" in refused(cp2, "join", env=clock(cp2, offset))


@pytest.mark.full
def test_a_join_with_a_blocked_peer_port_leaves_no_learner(hosts, writer):
    cp1, cp2, _, _ = hosts
    cp2.run("iptables", "-A", "INPUT", "-p", "tcp", "--dport", "2380", "-j", "DROP")
    failures = len(writer.failures)
    assert "peer port 2380" in cp2.agent("join", code=1).stderr
    assert [member["name"] for member in cp1.members()] == ["cp1"]
    assert writer.failures[failures:] == []
    cp2.run("iptables", "-F", "INPUT")


def test_two_hosts_join_at_the_same_moment_one_with_its_clock_two_minutes_behind(hosts):
    cp1, cp2, cp3, _ = hosts
    clocks = {cp2: None, cp3: clock(cp3, "-2m")}
    together(clocks, lambda host: host.agent("join", env=clocks[host]))
    assert cp1.voters() == THREE


def test_a_namesake_of_a_live_member_is_refused(hosts):
    _, _, _, cp4 = hosts
    cp4.configure({"nodes": {"cp4": {"etcdName": "cp2"}, "cp2": {"etcdName": "other"}}})
    assert "`cp2` is a running member" in refused(cp4, "join")
    cp4.configure({"nodes": {"cp4": None, "cp2": {"etcdName": None}}})


def test_a_stopped_host_keeps_its_data_and_a_second_may_not_go(hosts):
    cp1, cp2, cp3, _ = hosts
    members = cp1.members()
    cp2.agent("stop")
    assert cp2.run("pgrep", "-x", "etcd|kube-apiserver", code=1).stdout == ""
    for command in (["stop"], ["leave"], ["reset", "--yes"]):
        assert "--lose-quorum" in refused(cp3, *command)
    assert "no quorum" in refused(cp1, "etcd", "remove", "cp3")
    cp2.agent("up")
    assert cp1.members() == members
    assert cp2.api_ready()


@pytest.mark.full
def test_a_host_that_lost_its_disk_replaces_its_own_member_and_node(module_lab, hosts):
    cp1, cp2, _, _ = hosts
    ids = {member["name"]: member["ID"] for member in cp2.members()}
    node = cp2.get("node", "cp1")["metadata"]["uid"]
    module_lab.replace(cp1)
    assert "joins" in cp1.agent("up").stderr
    assert [member["name"] for member in cp2.members() if member["ID"] != ids[member["name"]]] == ["cp1"]
    assert cp1.voters() == THREE
    assert cp1.get("node", "cp1")["metadata"]["uid"] != node
    assert cp1.agent("up", "--output", "json").json()["changed"] is False


def test_a_worker_joins_by_ticket_and_bad_tickets_change_nothing(module_lab, hosts):
    cp1, _, _, _ = hosts
    [w6] = module_lab.up("w6")
    w6.run("rm", "/etc/kubernetes/agent.yaml")
    expired, ticket = (cp1.agent("ticket", "--ttl", ttl).stdout for ttl in ("1s", "10m"))
    pin = ticket.split("sha256:")[1][:8]
    assert "pin" in refused(w6, "join", "--ticket", "-", stdin=ticket.replace(pin, "00000000"))
    time.sleep(1)
    assert "expired" in refused(w6, "join", "--ticket", "-", stdin=expired)

    # One that ends in mid-join. The kubelet is held back, so that it has no certificate by then.
    hold = "/run/systemd/system/kubelet.service.d/hold.conf"
    w6.write(hold, "[Service]\nExecStart=\nExecStart=/bin/sleep infinity\n")
    w6.run("systemctl", "daemon-reload")
    revoked = cp1.agent("ticket").stdout
    joining = w6.start_agent("join", "--ticket", "-", stdin=revoked)
    eventually(lambda: w6.exists("/var/lib/kubelet/config.yaml"), "kubeadm to start the kubelet")
    cp1.run("kubeadm", "token", "delete", yaml.safe_load(revoked)["token"])
    assert "revoked before the kubelet had its certificate" in joining.wait(code=1).stderr
    w6.sh(f"rm {hold}; systemctl daemon-reload")

    w6.agent("up", "--ticket", "-", stdin=ticket)
    assert cp1.run_pod("on-worker", node=w6) == "hello from on-worker"
    assert w6.sh("find /etc/kubernetes -name '*.key'") == ""
    assert w6.agent("join", "--ticket", "-", "--output", "json", stdin=ticket).json()["changed"] is False

    w6.configure({"kubelet": {"config": {"maxPods": 50}}})
    w6.agent("node-upgrade", "--drain")
    assert cp1.kubectl("get", "pod", "on-worker", "--ignore-not-found") == ""
    eventually(lambda: cp1.get("node", "w6")["status"]["capacity"]["pods"] == "50", "the kubelet's new limit")
    assert "unschedulable" not in cp1.get("node", "w6")["spec"]
    w6.sh("echo '# A comment' >>/var/lib/kubelet/config.yaml")
    assert "record the files that already fit the config" in w6.agent("node-upgrade").stderr
    assert w6.plan("node-upgrade") == []

    w6.agent("reset", "--yes")
    assert list(w6.digest()) == ["/etc/kubernetes/agent.yaml"]
    w6.run("rm", "/etc/kubernetes/agent.yaml")
    cp1.kubectl("delete", "node", "w6")
    w6.agent("join", "--ticket", "-", stdin=cp1.run("kubeadm", "token", "create", "--print-join-command").stdout)
    eventually(lambda: "w6" in cp1.ready_nodes(), "the worker to be Ready")
    w6.wipe()


@pytest.mark.full
def test_a_control_plane_joins_by_ticket_with_no_repository_and_leaves_again(hosts):
    cp1, _, _, cp4 = hosts
    cp4.configure({"backup": None})
    key = "0" * 64
    cp1.run("kubeadm", "init", "phase", "upload-certs", "--upload-certs", "--config", "/dev/stdin", stdin=(
        cp1.read("/etc/kubernetes/agent/kubeadm-shared.yaml").replace(
            "kind: InitConfiguration", f"kind: InitConfiguration\ncertificateKey: '{key}'"
        )
    ))  # fmt: skip
    pasted = cp1.run("kubeadm", "token", "create", "--print-join-command", "--certificate-key", key).stdout
    assert "encryption-config.yaml" in refused(cp4, "join", "--ticket", "-", stdin=pasted)

    cp1.kubectl("create", "secret", "generic", "shared", "--from-literal=a=b")
    cp1.agent("ticket", "--role", "control-plane", "--secret", "default/ticket")
    ticket = cp1.kubectl("get", "secret", "ticket", "-o", "go-template={{.data.ticket | base64decode}}")
    cp4.agent("join", "--ticket", "-", stdin=ticket)
    assert cp1.voters() == [*THREE, "cp4"]
    assert cp4.get("secret", "shared", local=True)["data"] == {"a": "Yg=="}

    cp4.agent("leave")
    assert cp1.voters() == THREE
    assert cp1.kubectl("get", "node", "cp4", "--ignore-not-found") == ""
    assert cp4.sh("ls /var/lib/etcd/aside-*/member/snap/db")
    assert "has left" in cp4.agent("up").stdout
    cp4.agent("reset", "--yes")
    assert list(cp4.digest()) == ["/etc/kubernetes/agent.yaml"]


@pytest.mark.full
def test_with_eviction_on_a_new_name_replaces_a_dead_member(module_lab, hosts):
    cp1, cp2, _, cp4 = hosts
    cp4.config = cp1.config
    module_lab.replace(cp4)
    cp2.wipe()
    assert "cp2 is not serving" in refused(cp4, "join")
    cp4.configure({"recovery": {"evictAfter": "30s"}})
    cp4.agent("up", "--role", "control-plane")
    assert cp1.voters() == ["cp1", "cp3", "cp4"]
    assert cp1.kubectl("get", "node", "cp2", "--ignore-not-found") == ""
