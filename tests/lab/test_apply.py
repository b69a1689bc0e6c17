"""`apply`, from bare hosts."""

import os
import shutil
import time

import pytest
import shop
import workloads

from harness import Api, eventually, mirror
from harness.laptop import HOME, VIRTUAL_IP, Laptop
from harness.paths import SHARE

FIVE = ["cp1", "cp2", "cp3", "w6", "w7"]
PARTS = ["kubernetes-1.33.4", "kubernetes-1.34.3", "coredns-1.12.0"]
BACKUP = {"repository": "/lab/share/repo", "passwordFile": "/etc/kubernetes/backup-password"}


def assert_untouched(hosts):
    for host in hosts:
        assert host.sh("ls -d /usr/local/bin/* /etc/kubernetes /var/lib/controlplane-agent 2>/dev/null || true") == ""


def assert_works(laptop, tag):
    cp1, *_, last = laptop.hosts
    assert cp1.ready_nodes() == sorted(laptop.config["nodes"])
    cp1.run_pod(f"client-{tag}", last)
    workloads.serve(cp1, f"server-{tag}", laptop.hosts[-2])
    workloads.assert_reaches(cp1, f"client-{tag}", f"server-{tag}")


def assert_settled(laptop, *args):
    result = laptop.agent("apply", "-o=json", *args)
    print(f"a run with nothing to do took {result.seconds:.1f} s")
    assert result.json()["steps"] == []


def test_nothing_changes_until_every_host_and_download_is_good_and_then_two_bare_hosts_are_a_cluster(lab):
    laptop = Laptop(lab, ["cp1", "w6"], PARTS[:1])
    cp1, w6 = laptop.hosts
    laptop.configure({"localBalancer": True})
    w6.sh("mv /etc/sudoers.d/admin /root")
    known = (HOME / "known_hosts").read_text()
    (HOME / "known_hosts").write_text(f"{cp1.address} {(HOME / 'key.pub').read_text()}{known.replace('*', '16')}")
    laptop.configure({"nodes": {"w7": {"role": "worker", "ssh": "10.77.0.1:9"}}})
    refusal = dict(line.strip().split(": ", 1) for line in laptop.agent("apply", code=3).stderr.splitlines())
    assert "Host key" in refusal["cp1"] and "sudo" in refusal["w6"] and "refused" in refusal["w7"]
    (HOME / "known_hosts").write_text(known)
    w6.sh("mv /root/admin /etc/sudoers.d")
    laptop.configure({"nodes": {"w7": None}})

    damaged = shutil.copytree(laptop.downloads, SHARE / "damaged", copy_function=os.link)
    kubelet = next(damaged.glob("dl.k8s.io/**/kubelet"))
    kubelet.unlink()
    kubelet.write_text("<html>")
    server = laptop.serve_mirror(damaged)
    assert "cp1 needs kubelet 1.33.4" in laptop.agent("apply", code=3).stderr
    assert_untouched(laptop.hosts)
    server.stop()

    laptop.serve_mirror()
    laptop.agent("apply", "--kubeconfig-out=admin.conf")
    assert cp1.ready_nodes() == ["cp1", "w6"]
    assert Api(VIRTUAL_IP, (HOME / "admin.conf").read_text()).names()
    assert "https://127.0.0.1:7445" in w6.read("/etc/kubernetes/kubelet.conf")
    assert_settled(laptop)
    assert "Healthy." in laptop.agent("status", "--all").stdout


def holder(hosts):
    holders = [host for host in hosts if VIRTUAL_IP in host.read("/proc/net/fib_trie")]
    assert len(holders) == 1, holders
    return holders[0]


def longest_silence(action, seconds):
    """Of the virtual IP, asked on a new connection each time."""
    last, longest, process = time.monotonic(), 0, action()
    end = last + seconds
    while time.monotonic() < end:
        serves = Api(VIRTUAL_IP, timeout=0.5).serves()
        longest = max(longest, time.monotonic() - last)
        last = time.monotonic() if serves else last
        time.sleep(0.05)
    if process:
        process.wait()
    return longest


def interrupt(laptop, host, sign):
    """Cuts SSH when that host says so, and kills `apply` once it has connected again."""
    run = laptop.start("apply")
    run.wait_line(lambda line: line.startswith(f"{host.name}: {sign}"), timeout=600)
    host.sh('for it in /proc/[0-9]*; do [ "$(cat $it/comm)" != sshd-session ] || kill -9 ${it#/proc/} || true; done')
    run.wait_line("SSH is tried again")
    time.sleep(3)
    run.stop()


@pytest.fixture(scope="class")
def laptop(class_lab):
    laptop = Laptop(class_lab, FIVE, PARTS)
    laptop.configure({"localBalancer": True, "backup": BACKUP})
    return laptop


@pytest.mark.full
@pytest.mark.minutes(2.5)
class TestFiveHosts:
    def test_a_bundle_is_all_that_they_need(self, laptop):
        served = shutil.copytree(laptop.downloads, SHARE / "with-chart", copy_function=os.link)
        (HOME / "chart/templates").mkdir(parents=True)
        (HOME / "chart/Chart.yaml").write_text("{apiVersion: v2, name: web, version: 1.0.0}")
        (HOME / "chart/templates/all.yaml").write_text("---\n# one object\n" + str(shop.thing("ConfigMap", "of-chart")))
        laptop.lab.start("helm", "package", str(HOME / "chart"), "-d", str(served)).wait()
        laptop.lab.start("helm", "repo", "index", str(served)).wait()
        chart = {"chart": "web", "repository": mirror.URL, "version": "1.0.0"}
        laptop.configure({"addons": [{"name": "web", "helm": chart}]})
        server = laptop.serve_mirror(served)
        laptop.agent("bundle", "--out=lab.tar")
        server.stop()
        assert "--secret" in laptop.agent("apply", "--bundle=lab.tar", code=3).stderr
        took = laptop.agent("apply", "--bundle=lab.tar", f"--secret={BACKUP['passwordFile']}={SHARE}/password").seconds
        print(f"five hosts from a bundle took {took:.0f} s")
        assert_works(laptop, "new")
        laptop.hosts[0].get("configmap", "of-chart")
        assert laptop.lab.snapshots()
        assert_settled(laptop, "--bundle=lab.tar")

    def test_the_virtual_ip_moves_and_workers_stay_ready(self, laptop):
        planes, cp1 = laptop.hosts[:3], laptop.hosts[0]

        def since():
            ready = "jsonpath={.items[*].status.conditions[?(@.type=='Ready')].lastTransitionTime}"
            return cp1.kubectl("get", "nodes", "w6", "w7", "-o", ready)

        before = since()
        for command in (("agent", "stop"), ("systemctl", "stop", "agent-virtual-ip")):
            old = holder(planes)
            silence = longest_silence(lambda old=old, command=command: old.start(*command), 12)
            print(f"{' '.join(command)}: silent for {silence:.2f} s")
            assert holder(planes) != old and silence <= 1
            old.agent("up")
        old = holder(planes)
        own = next(f"{it['ID']:x}" for it in old.members() if it["name"] == old.name)
        for host in planes:
            host.etcdctl("move-leader", own, code=None)
        silence = longest_silence(old.off, 12)
        print(f"powered off as etcd's leader: silent for {silence:.2f} s")
        assert silence <= 6
        time.sleep(50)
        old.boot()
        eventually(old.api_ready, "its API server", timeout=180)
        old = holder(planes)
        old.cut()
        time.sleep(5.5)
        assert holder(planes) != old
        old.heal()
        eventually(old.api_ready, "its API server")
        assert eventually(since) == before

    def test_an_upgrade_survives_a_kill_and_a_lost_connection(self, laptop):
        laptop.serve_mirror()
        cp1, cp2, *_ = laptop.hosts
        eventually(lambda: laptop.agent("status", "--all"), "a healthy fleet", timeout=180)
        laptop.configure({"kubernetesVersion": "1.34.3"})
        interrupt(laptop, cp2, "write ")
        assert "drain" in laptop.agent("apply").stderr
        assert {it["status"]["nodeInfo"]["kubeletVersion"] for it in cp1.get("nodes")["items"]} == {"v1.34.3"}
        assert_works(laptop, "upgraded")
        assert_settled(laptop)

    def test_a_wiped_control_plane_is_replaced_in_spite_of_them(self, laptop):
        laptop.hosts[0].wipe()
        [laptop.hosts[0]] = laptop.boot("cp1")
        laptop.configure({"addons": None})
        interrupt(laptop, laptop.hosts[0], "add this host")
        laptop.agent("apply")
        assert laptop.hosts[0].voters() == FIVE[:3]
        eventually(lambda: laptop.hosts[0].ready_nodes() == FIVE, "every Node")
        assert_settled(laptop)

    def test_a_rotation_reaches_every_host(self, laptop):
        before = laptop.hosts[0].read("/etc/kubernetes/pki/ca.crt")
        assert "has switched" in laptop.agent("apply", "--rotate=all", timeout=900).stdout
        laptop.agent("apply", "--rotate=finish", "--kubeconfig-out=admin.conf", timeout=900)
        [after] = {host.read("/etc/kubernetes/pki/ca.crt") for host in laptop.hosts}
        assert before not in after and Api(VIRTUAL_IP, (HOME / "admin.conf").read_text()).names()
        assert_settled(laptop)

    def test_hosts_that_are_not_in_the_file_go_only_when_pruned(self, laptop):
        cp1, _, cp3, w6, w7 = laptop.hosts
        laptop.configure({"nodes": {"cp3": None, "w7": None}})
        assert not [step for step in laptop.plan() if "remove" in step]
        laptop.agent("apply", "--prune", "--yes")
        assert (cp1.voters(), cp1.ready_nodes()) == (["cp1", "cp2"], ["cp1", "cp2", "w6"])
        assert not w7.exists("/etc/kubernetes/kubelet.conf") and "aside-" in cp3.sh("ls /var/lib/etcd")
        assert_settled(laptop)
        w6.off()
        w6.boot()
        eventually(lambda: laptop.agent("status", "--all"), "the worker after its reboot")


@pytest.mark.full
def test_the_virtual_ip_and_the_pod_network_on_ipv6_hosts_that_run_already(lab):
    cp1, cp2, cp3 = hosts = lab.three_hosts(ipv6=True)
    for host in hosts:
        host.sh("rm /etc/cni/net.d/*; ip -6 route flush root fd00:244::/56")
        host.configure({"virtualIP": "fd77::100", "podNetwork": "routed"})
    for host in hosts:
        host.agent("upgrade")
    eventually(Api("fd77::100").ready, "the virtual IP")
    cp1.run_pod("client", cp2)
    workloads.serve(cp1, "server", cp3)
    address = eventually(lambda: cp1.get("pod", "server")["status"].get("podIP"), "its address")
    assert eventually(lambda: cp1.kubectl("exec", "client", "--", "wget", "-qO-", "-T3", f"http://[{address}]:8080"))
    assert "masquerade" in cp2.sh("nft list table ip6 controlplane-agent")
    next(host for host in hosts if "fd77::100" in host.sh("ip address")).off()
    eventually(lambda: Api("fd77::100", timeout=0.3).serves(), "another holder", timeout=6, every=0.05)


@pytest.mark.full
def test_five_hosts_from_a_mirror(lab):
    laptop = Laptop(lab, FIVE, PARTS)
    laptop.serve_mirror()
    laptop.agent("apply")
    assert_works(laptop, "new")
    assert_settled(laptop)
