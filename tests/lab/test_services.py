"""The agent's services: none takes another down, and the endpoint outlasts them all."""

import threading
import time
from contextlib import contextmanager, suppress

import pytest
import workloads

from harness import Api, eventually, together
from harness.clients import BALANCER, Client, answers, connect, idle_connections
from harness.host import AGENT
from harness.laptop import VIRTUAL_IP, Laptop

PARTS = ["agent-balancer", "agent-virtual-ip", "agent-pod-network", "agent-streamer", "agent-serve"]
NETWORK = {"virtualIP": VIRTUAL_IP, "endpoint": None, "localBalancer": True, "podNetwork": "routed"}
# A FUSE mount whose server never answers.
HANG = """open(my $fuse, "+<", "/dev/fuse") or die $!;
    my @words = ("hung", "/lab/share/repo", "fuse", "fd=" . fileno($fuse) . ",rootmode=40000,user_id=0,group_id=0");
    syscall(165, @words[0 .. 2], 0, $words[3]) == 0 or die $!; sleep 300;"""


def holders(hosts, address=VIRTUAL_IP):
    return [host for host in hosts if f"{address}\n" in host.read("/proc/net/fib_trie")]


def holder(hosts):
    return eventually(lambda: len(found := holders(hosts)) == 1 and found[0], "one holder", timeout=15)


def main_pid(host, service):
    return host.sh(f"systemctl show -P MainPID {service}")


def status(host):
    return host.agent("status", "-o=json", code=None).json()


def longest_silence(action, seconds):
    last, longest = time.monotonic(), 0
    end, doing = last + seconds, threading.Thread(target=action)
    doing.start()
    while time.monotonic() < end:
        serves = Api(VIRTUAL_IP, timeout=0.5).serves()
        longest = max(longest, time.monotonic() - last)
        last = time.monotonic() if serves else last
        time.sleep(0.05)
    doing.join()
    return longest


@contextmanager
def probing(probes):
    """Each runs again and again, and must never fail."""
    done, failures = threading.Event(), []

    def repeat(name):
        while not done.wait(0.3):
            with suppress(OSError, AssertionError):
                if probes[name]():
                    continue
            failures.append(f"{time.strftime('%T')} {name}")

    threads = [threading.Thread(target=repeat, args=[name]) for name in probes]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert not failures


@pytest.fixture(scope="class")
def hosts(class_lab):
    config = NETWORK | {"backup": {"continuous": True}, "etcd": {"extraArgs": {"quota-backend-bytes": "50331648"}}}
    cp1, *others = hosts = class_lab.up("cp1", "cp2", "cp3", config=config)
    prepare = "rm /etc/cni/net.d/*; ip route flush root 10.244.0.0/16; echo 1 >/proc/sys/net/ipv4/ip_nonlocal_bind"
    together(hosts, lambda host: host.sh(prepare))
    cp1.agent("backup", "init")
    cp1.agent("bootstrap")
    cp1.await_stream()
    for host in others:
        host.agent("join")
    for host in hosts:
        workloads.serve(cp1, host.name, host)
    cp1.agent("status", "--wait")
    return hosts


def probes_of(hosts, host):
    """For each part on that host, one that fails without it."""
    other = next(it for it in hosts if it is not host)
    pod = eventually(lambda: host.get("pod", other.name)["status"].get("podIP"), "its address")

    def routes():
        connect(host, (pod, 8080)).close()
        return True

    def status_port():
        with suppress(OSError), connect(other, (host.address, 9480)) as socket:
            socket.sendall(b"not TLS\r\n")
            return socket.recv(1) != b""

    def streams():
        return host.sh("systemctl is-active agent-streamer") == "active"

    return {
        "agent-balancer": lambda: answers(host, BALANCER),
        "agent-virtual-ip": lambda: answers(other, (VIRTUAL_IP, 6443)),
        "agent-pod-network": routes,
        "agent-streamer": streams,
        "agent-serve": status_port,
    }


@pytest.mark.full
@pytest.mark.minutes(1)
class TestThreeHosts:
    @pytest.mark.parametrize("part", PARTS)
    def test_a_frozen_or_killed_part_comes_back_and_disturbs_no_other(self, hosts, part):
        host = holder(hosts)
        probes, others = probes_of(hosts, host), [it for it in PARTS if it != part]
        before = [main_pid(host, it) for it in others]
        with probing({name: probes[name] for name in others}):
            for signal in ("KILL", "STOP"):
                old, began = main_pid(host, part), time.monotonic()
                host.sh(f"kill -{signal} {old}")

                def is_back(old=old):
                    return main_pid(host, part) not in (old, "0") and host.exists(f"/run/{part}/heartbeat.json")

                eventually(lambda: is_back() and probes[part](), f"{part} to be back", timeout=15)
                print(f"{part} is back {time.monotonic() - began:.1f} s after {signal}")
        assert [main_pid(host, it) for it in others] == before
        host.await_stream()

    def test_floods_of_idle_clients_displace_nobody(self, hosts):
        host = holder(hosts)
        probes, old = probes_of(hosts, host), Client(host, BALANCER)
        before = [main_pid(host, it) for it in PARTS]
        probes["an old connection"] = old.answers
        with probing(probes):
            with idle_connections(host, BALANCER, 12_000), idle_connections(host, (host.address, 9480), 2000):
                other = next(it for it in hosts if it is not host)
                assert f"keys of {host.name}" not in " ".join(status(other)["unchecked"])
            with idle_connections(host, (VIRTUAL_IP, 6443), 2000):
                time.sleep(3)
            # What the streamer and the pod network listen to.
            host.sh("for n in $(seq 3000); do echo route add 10.9.$((n / 250)).$((n % 250)) dev lo; done | ip -batch -")
            host.sh("ip route flush root 10.9.0.0/16")
            put = " ".join(host.etcdctl_command)
            host.sh(f"for n in $(seq 15); do head -c 1M /dev/urandom | {put} put /flood; done")
        host.await_stream()
        assert [main_pid(host, it) for it in PARTS] == before

    def test_status_reports_each_part(self, hosts):
        cp1, cp2, _ = hosts
        assert [it["name"] for it in status(cp2)["services"] if it["running"]] == PARTS
        cp2.sh("systemctl stop agent-balancer")
        assert "cp2: the service agent-balancer is not running" in cp1.agent("status", code=1).stdout
        cp2.agent("up")
        cp1.agent("status", "--wait")

    def test_the_balancer_has_no_privilege(self, hosts):
        cp1 = hosts[0]
        state = cp1.read(f"/proc/{main_pid(cp1, 'agent-balancer')}/status")
        assert "Uid:\t0\t" not in state and "CapEff:\t0000000000000000" in state

    def test_a_new_build_cuts_no_connection(self, hosts):
        host = holder(hosts)
        clients = [Client(host, BALANCER) for _ in range(20)] + [Client(hosts[0], (VIRTUAL_IP, 6443))]
        with probing(
            {"old connections": lambda: all(it.answers() for it in clients)} | probes_of_endpoint(hosts, host)
        ):
            host.sh(f"cp {AGENT} /root/new; echo >>/root/new; mv /root/new {AGENT}")
            assert host.agent("up", "-o=json").json()["changed"]
        for part in PARTS:
            host.sh(f"cmp /proc/{main_pid(host, part)}/exe {AGENT}")

    def test_a_hung_repository_costs_only_the_backup(self, hosts):
        cp1 = hosts[0]
        hang = ("systemd-run", "--unit=hang", "perl", "-e", HANG.replace("$", "$$"))
        with probing(probes_of_endpoint(hosts, cp1)):
            together(hosts, lambda host: (host.sh("mknod /dev/fuse c 10 229"), host.run(*hang)))
            cp1.kubectl("create", "configmap", "meanwhile")
            time.sleep(20)
            assert "repository" in cp1.agent("status", code=1, timeout=30).stdout
        together(hosts, lambda host: host.sh("systemctl stop hang; umount -l /lab/share/repo"))
        cp1.agent("status", "--wait")

    def test_the_address_moves_in_time_also_under_nospace(self, hosts):
        def assert_hands_over():
            old = holder(hosts)
            silence = longest_silence(lambda: old.sh("systemctl stop agent-virtual-ip"), 5)
            print(f"a stop of the service: silent for {silence:.2f} s")
            assert holder(hosts) is not old and silence <= 1
            old.sh("systemctl start agent-virtual-ip")
            time.sleep(3)

        assert_hands_over()
        cp1, put = hosts[0], " ".join(hosts[0].etcdctl_command)
        cp1.sh(f"for n in $(seq 90); do head -c 1M /dev/urandom | {put} put /flood || break; done")
        assert "NOSPACE" in cp1.etcdctl("alarm", "list")
        assert_hands_over()
        assert_hands_over()
        old = holder(hosts)
        silence = longest_silence(old.cut, 10)
        print(f"a pulled cable: silent for {silence:.2f} s")
        assert holder(hosts) is not old and silence <= 6
        old.heal()
        eventually(lambda: cp1.agent("etcd", "defrag"), "the alarm to be cleared")
        eventually(lambda: "virtual-ip" not in cp1.etcdctl("role", "list"), "the record to replace the role")
        holder(hosts)

    def test_the_address_is_not_taken_from_a_machine_that_answers_for_it(self, hosts, class_lab):
        together(hosts, lambda host: host.sh("systemctl stop agent-virtual-ip"))
        eventually(lambda: not holders(hosts), "the address to expire")
        class_lab.start("ip", "address", "add", f"{VIRTUAL_IP}/24", "dev", "br0").wait()
        together(hosts, lambda host: host.sh("systemctl start agent-virtual-ip"))
        with probing({"no holder": lambda: not holders(hosts)}):
            eventually(lambda: "02:77:00:00:00:01" in hosts[0].agent("status", code=1).stdout, "the fault")
        class_lab.start("ip", "address", "del", f"{VIRTUAL_IP}/24", "dev", "br0").wait()
        hosts[0].agent("status", "--wait")


def probes_of_endpoint(hosts, host):
    return {name: probe for name, probe in probes_of(hosts, host).items() if name in PARTS[:2]}


@pytest.mark.full
@pytest.mark.minutes(4)
def test_the_virtual_ip_changes_and_no_worker_is_cut_off(lab):
    laptop = Laptop(lab, ["cp1", "w6"], ["kubernetes-1.33.4"])
    cp1, w6 = laptop.hosts
    laptop.serve_mirror()
    laptop.configure({"virtualIP": "10.77.0.1"})
    assert "02:77:00:00:00:01" in laptop.agent("apply", code=3).stderr
    laptop.configure({"virtualIP": VIRTUAL_IP})
    laptop.agent("apply")

    new = "10.77.0.101"
    laptop.configure({"virtualIP": new})
    assert "extraSANs" in laptop.agent("apply", code=3).stderr
    laptop.configure({"apiServer": {"extraSANs": [VIRTUAL_IP]}})
    laptop.agent("apply")
    assert new in w6.read("/etc/kubernetes/kubelet.conf")
    assert holders([cp1]) == holders([cp1], new) == [cp1]

    cp1.kubectl("rollout", "status", "-n", "kube-system", "daemonset/kube-proxy", "--timeout=90s")
    laptop.configure({"apiServer": None})
    client = Client(w6, (VIRTUAL_IP, 6443))
    assert f"is still used from {w6.address}" in laptop.agent("apply", code=3).stderr
    client.close()
    laptop.agent("apply")
    assert not holders([cp1])
    eventually(lambda: laptop.agent("status", "--all"), "a healthy fleet")


@pytest.mark.full
@pytest.mark.minutes(3)
def test_the_balancer_finds_a_control_plane_that_was_restored_elsewhere(lab):
    only = {"cp1": None, "cp2": None, "cp3": None}
    cp1, cp2, w6 = lab.up("cp1", "cp2", "w6", config={"localBalancer": True, "nodes": {"cp2": None, "cp3": None}})
    cp2.configure({"nodes": only | {"cp2": {"address": cp2.address}}})
    cp1.agent("bootstrap")
    lab.wait_for_endpoint()
    w6.agent("join", "--ticket=-", stdin=cp1.agent("ticket").stdout)
    cp1.agent("backup")
    cp1.wipe()
    cp2.agent("restore")
    eventually(lambda: answers(w6, BALANCER), "the balancer to reach the new server", timeout=30)
    eventually(lambda: cp2.address in w6.read("/var/lib/controlplane-agent/api-servers.json"), "the new list")
