"""`apply` on hosts as people have them. Each kind works as it is, or is refused with a remedy that is then followed."""

import re
import shutil
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass
from socketserver import StreamRequestHandler, ThreadingTCPServer

import pytest
import workloads

from harness import SHARE, Host, mirror, together
from harness.api import lab_network
from harness.laptop import HOME, Laptop
from harness.process import lab_command

CONTAINERD = "/etc/containerd/config.toml"
PACKAGE = """cd /lab/programs/packaged
    cp --parents usr/bin/{containerd*,ctr,runc} etc/containerd/* usr/lib/systemd/system/containerd.service /
    cp -n usr/lib/*/libseccomp* /usr/lib/x86_64-linux-gnu/; systemctl daemon-reload; """
# What every containerd needs in the lab, which is no part of a remedy.
FOR_THE_LAB = """[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "registry.k8s.io/pause:3.10"
restrict_oom_score_adj = true
registry.config_path = "/etc/containerd/certs.d"
"""
FIREWALLD = """#!/bin/sh
case $* in
  --get-zone-of-source=*) cat /run/zone 2>/dev/null || exit 2 ;;
  *--add-source=10.244.0.0/16) echo trusted >/run/permanent ;;
  --reload) cp /run/permanent /run/zone ;;
esac"""
MODPROBE = "#!/bin/sh\ncase $* in *xt_comment) test -e /lib/modules/extra ;; esac"
PROXY = "http://10.77.0.1:3128"


def with_tools(command):
    return f"chroot /lab/base {command}"


def remount(path, options):
    return f"mount --bind {path} {path}; mount -o remount,bind,{options} {path}"


def run_its_commands(host, said):
    host.sh("; ".join(re.findall(r"`(firewall-cmd .*?)`", said)))


def delete_its_line(host, said):
    line, path = re.findall(r"delete line (\d+) of (\S+)", said)[0]
    host.sh(f"sed -i {line}d {path}")


def set_its_keys(host, said):
    """Each `key = value` under its [table], in containerd's config."""
    text = re.sub(r"disabled_plugins = .*|bin_dir = .*", "", host.read(CONTAINERD).replace(FOR_THE_LAB.strip(), ""))
    text = re.sub(r'\[plugins\]|\[plugins."io.containerd.grpc.v1.cri"\]', "", text)
    for setting, table in re.findall(r"`([^`]+ = [^`]+)` under (\[\S+\])", said):
        text = text.replace(table, f"{table}\n{setting}") if table in text else f"{text}\n{table}\n{setting}\n"
    host.write(CONTAINERD, f"{text}\n{FOR_THE_LAB}")
    host.write("/etc/containerd/certs.d/_default/hosts.toml", '[host."http://10.77.0.1:5000"]')
    host.sh("systemctl restart containerd")


@dataclass
class Kind:
    host: str
    prepare: str
    # Words of its refusal, and the remedy as a script or a function.
    refusal: str = ""
    remedy: str | Callable[[Host, str], None] = ""


KINDS = {
    "Debian 12": Kind("cp1", "grep -q bookworm /etc/os-release"),
    "another program at the API server's port": Kind(
        "cp1",
        "systemd-run --unit=other --socket-property=ListenStream=6443 true",
        "[Port-6443]",
        "systemctl stop other.socket",
    ),
    "forwarding turned off at boot": Kind(
        "cp1", "echo 'net.ipv4.ip_forward = 0' >>/etc/sysctl.conf", "[Sysctls]", delete_its_line
    ),
    "forwarding off now": Kind("cp1", "echo 0 >/proc/sys/net/ipv4/ip_forward"),
    "ip_nonlocal_bind": Kind("cp1", "echo 1 >/proc/sys/net/ipv4/ip_nonlocal_bind"),
    "Docker's forwarding policy": Kind("cp1", with_tools("iptables -P FORWARD DROP")),
    "a bridge in the pods' subnet": Kind(
        "cp1",
        with_tools("sh -c 'ip link add docker0 type bridge; ip address add 10.244.7.1/24 dev docker0'"),
        "10.244.7.0/24, the network of docker0",
        with_tools("ip link del docker0"),
    ),
    "a route into the Services' subnet": Kind(
        "cp1",
        with_tools("ip route add 10.100.0.0/16 via 10.77.0.1"),
        "the route to 10.100.0.0/16",
        lambda *_: None,  # the config gets another subnet
    ),
    "Debian's containerd package: its cgroup driver": Kind(
        "w6", PACKAGE + "systemctl -q enable --now containerd", "[CgroupDriver]", set_its_keys
    ),
    "Debian's containerd package: its folder of plugins": Kind("w6", "true", "[CNIPlugins]", set_its_keys),
    "a resolver on loopback": Kind(
        "w6", r"printf 'nameserver 127.0.0.1\r\n' >/etc/resolv.conf", "[Resolver]", lambda *_: None
    ),
    "what another network plugin has left": Kind(
        "w6",
        "mkdir -p /etc/cni/net.d; echo {} >/etc/cni/net.d/05-cilium.conflist",
        "05-cilium.conflist",
        "rm /etc/cni/net.d/05-cilium.conflist",
    ),
    "sudo without /usr/local/bin": Kind(
        "w6", "sed -i 's,secure_path=.*,secure_path=/sbin:/bin:/usr/sbin:/usr/bin,' /etc/sudoers"
    ),
    "Docker's containerd, stopped": Kind(
        "w7",
        PACKAGE + f"""printf 'version = 2\\ndisabled_plugins = ["io.containerd.grpc.v1.cri"]\\n' >{CONTAINERD}""",
        f"{CONTAINERD}, line 2",
        set_its_keys,
    ),
    "firewalld": Kind("w7", "install /lab/share/firewall-cmd /usr/bin/", "[Firewall]", run_its_commands),
    "noexec /tmp": Kind("w7", remount("/tmp", "noexec")),
    "noexec /var/lib": Kind(
        "w7", remount("/var/lib", "noexec"), "/var/lib is mounted with noexec", "umount -l /var/lib"
    ),
    "a proxy as the only way out": Kind(
        "w8",
        with_tools("ip rule add to 10.77.0.1 ipproto tcp dport 5000 prohibit"),
        "set https_proxy in /etc/environment",
        f"""printf 'http_proxy="{PROXY}"\\nhttps_proxy="{PROXY}"\\n' >>/etc/environment""",
    ),
    "swap": Kind(
        "w8",
        r"printf 'Filename Type\n/swapfile file\n' >/run/swaps; mount --bind /run/swaps /proc/swaps",
        "[Swap]",
        "umount /proc/swaps",
    ),
    "a cloud image without the extra kernel modules": Kind(
        "w8",
        "install /lab/share/modprobe /usr/sbin/; install -D /dev/null /lib/modules/$(uname -r)/modules.dep",
        "lacks the modules xt_comment",
        "touch /lib/modules/extra",
    ),
    "a name in capitals": Kind("w8", "hostname W8.Example.COM"),
    "noexec /opt": Kind("w9", remount("/opt", "noexec"), "noexec", "umount /opt"),
    "IPv6 turned off": Kind("w9", "echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6"),
    "a strict umask": Kind("w9", "echo 'Defaults umask=0077, umask_override' >/etc/sudoers.d/umask"),
    "a read-only /usr": Kind("w9", "mkdir -p /lib/modules; " + remount("/usr", "ro")),
}


class Proxy(StreamRequestHandler):
    """For the mirror, which closes each connection after one answer."""

    def handle(self):
        head = b"".join(iter(self.rfile.readline, b"\r\n")).replace(b"http://10.77.0.1:5000", b"", 1)
        with lab_network(), socket.create_connection(("10.77.0.1", 5000)) as server:
            server.sendall(head + b"\r\n")
            shutil.copyfileobj(server.makefile("rb"), self.wfile)


@pytest.fixture
def proxy(lab):
    lab_command("net", "true")
    with lab_network():
        server = ThreadingTCPServer(("10.77.0.1", 3128), Proxy)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield
    server.shutdown()
    server.server_close()


@pytest.mark.full
@pytest.mark.minutes(5)
def test_each_kind_of_host_works_or_is_refused_with_a_remedy_that_works(lab, proxy):
    lab_command("setup", "packaged")
    laptop = Laptop(lab, ["cp1"], ["kubernetes-1.33.4", "coredns-1.12.0", *mirror.CURRENT], root="bare-12")
    [cp1], workers = laptop.hosts, laptop.boot("w6", "w7", "w8", "w9")
    laptop.configure({"nodes": {host.name: laptop.entry(host) for host in workers}, "localBalancer": True})
    laptop.serve_mirror()
    (SHARE / "firewall-cmd").write_text(FIREWALLD)
    (SHARE / "modprobe").write_text(MODPROBE)
    for kind in KINDS.values():
        lab[kind.host].sh(kind.prepare)

    refusal = laptop.agent("apply", code=3).stderr
    print(refusal)
    for host in lab.hosts.values():
        assert host.sh("ls -d /usr/local/bin/* /opt/* /etc/kubernetes /var/lib/controlplane-agent || true") in (
            "",
            "/opt/containerd",
        )
    lines = [line.strip() for line in refusal.splitlines() if re.match(r"  \w+: ", line)]
    assert len(lines) == sum(bool(kind.refusal) for kind in KINDS.values())
    for name, kind in KINDS.items():
        said = [line for line in lines if line.startswith(kind.host) and kind.refusal in line]
        assert said or not kind.refusal, name
        if callable(kind.remedy):
            kind.remedy(lab[kind.host], said[0])
        elif kind.remedy:
            lab[kind.host].sh(kind.remedy)
    together(lab.hosts.values(), lambda host: host.write("/etc/resolv.pods.conf", "nameserver 10.77.0.1\n", mode="644"))
    laptop.configure({"kubelet": {"config": {"resolvConf": "/etc/resolv.pods.conf"}}})
    laptop.configure({"networking": {"serviceSubnet": "10.112.0.0/16"}})

    laptop.agent("apply")
    workloads.serve(cp1, "server", cp1)
    for host in workers:
        cp1.run_pod(f"client-{host.name}", host)
        workloads.assert_reaches(cp1, f"client-{host.name}", "server")
    assert lab["w6"].sh("runuser -u admin -- sudo agent --version") and lab["w9"].exists("/opt/bin/kubelet")
    assert laptop.plan() == []


@pytest.mark.full
def test_what_would_break_a_host_later_is_refused_first(lab):
    laptop = Laptop(lab, ["cp1"], ["kubernetes-1.33.4"])
    [cp1] = laptop.hosts
    laptop.serve_mirror()
    cp1.sh(f"""echo net.ipv4.conf.all.forwarding=0 >/etc/sysctl.d/99-cis.conf
        echo '/swap.img none swap sw 0 0' >/etc/fstab
        mkdir /etc/containerd; echo 'disabled_plugins = ["cri"]' >{CONTAINERD}
        {remount("/var/log", "ro")}; systemctl mask kubelet""")
    assert "systemctl unmask kubelet.service" in laptop.agent("apply", code=3).stderr
    cp1.sh("systemctl unmask kubelet.service")
    said = laptop.agent("apply", code=3).stderr
    for words in ("line 1 of /etc/sysctl.d/99-cis.conf", "line 1 of /etc/fstab", f"delete {CONTAINERD}", "/var/log is"):
        assert words in said
    cp1.sh(f"rm /etc/sysctl.d/99-cis.conf /etc/fstab {CONTAINERD}; umount -l /var/log")
    laptop.agent("apply")
    assert cp1.run_pod("probe") == "hello from probe"


@pytest.mark.full
@pytest.mark.minutes(3)
def test_the_repository_is_tried_first_and_a_kube_proxy_that_exits_fails_the_run(lab):
    laptop = Laptop(lab, ["cp1"], ["kubernetes-1.33.4"])
    [cp1], (location, credentials) = laptop.hosts, lab.minio()
    laptop.serve_mirror()
    files = {"passwordFile": "/etc/kubernetes/password", "environmentFile": "/etc/kubernetes/s3.env"}
    laptop.configure(
        {
            "backup": {"repository": location} | files,
            "kubeProxy": {"config": {"mode": "ipvs", "ipvs": {"minSyncPeriod": "1h"}}},
        }
    )
    secrets = [f"--secret={files['passwordFile']}={SHARE}/password", f"--secret={files['environmentFile']}=s3.env"]
    good = "".join(f"{name}={value}\n" for name, value in credentials.items())
    (HOME / "s3.env").write_text(good.replace("lab-s3-secret", "a-typo"))
    assert "repository cannot be used" in laptop.agent("apply", *secrets, code=3).stderr
    assert cp1.sh("ls -d /usr/local/bin/* /opt/* /etc/kubernetes || true") == ""

    (HOME / "s3.env").write_text(good)
    assert "kube-proxy does not work on cp1" in laptop.agent("apply", *secrets, code=1).stderr
    assert "kube-proxy" in laptop.agent("apply", code=1).stdout
    laptop.configure({"kubeProxy": {"config": {"mode": None, "ipvs": None}}})
    laptop.agent("apply")
    assert cp1.agent("status", "-o=json").json()["restorable"]
