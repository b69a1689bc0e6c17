"""From blank hosts to a cluster, and back from nothing but its backups."""

import base64
import json

import pytest
from workloads import dns_nodes

from harness import LAB_DIR, ROOT, Process, eventually


def write_data(host, name):
    host.kubectl("create", "configmap", name, f"--from-literal=value=plain {name}")
    host.kubectl("create", "secret", "generic", name, f"--from-literal=value=secret {name}")


def assert_data(host, name):
    assert host.get("configmap", name, local=True)["data"] == {"value": f"plain {name}"}
    assert base64.b64decode(host.get("secret", name, local=True)["data"]["value"]).decode() == f"secret {name}"


@pytest.mark.minutes(2)
def test_three_hosts_come_back_from_a_backup_all_run_in_containers(lab):
    hosts = cp1, cp2, cp3 = lab.three_hosts(container=True)
    assert cp1.voters() == ["cp1", "cp2", "cp3"]
    write_data(cp2, "kept")
    cp3.agent("backup", container=True)
    write_data(cp2, "too-late")
    ca = cp1.read("/etc/kubernetes/pki/ca.crt")

    lab.replace(*hosts)
    cp1.agent("restore", container=True)
    assert cp1.voters() == ["cp1"]
    for host in (cp2, cp3):
        host.agent("join", container=True)

    assert cp1.voters() == ["cp1", "cp2", "cp3"]
    for host in hosts:
        assert_data(host, "kept")
        assert host.read("/etc/kubernetes/pki/ca.crt") == ca
    assert cp1.kubectl("get", "configmap", "too-late", "--ignore-not-found") == ""
    assert cp1.run_pod("after", node=cp3) == "hello from after"


@pytest.mark.full
def test_bootstrap_join_and_restore_with_ipv6_only(lab):
    cp1 = lab.one_host(ipv6=True)
    assert cp1.sh("ip -4 -o address show dev eth0") == ""
    write_data(cp1, "kept")
    cp1.agent("backup")
    [cp2] = lab.up("cp2", ipv6=True)
    cp2.agent("join")
    peers = sorted(url for member in cp1.members() for url in member["peerURLs"])
    assert peers == ["https://[fd77::11]:2380", "https://[fd77::12]:2380"]
    assert cp1.voters() == ["cp1", "cp2"]
    assert_data(cp2, "kept")

    cp2.wipe()
    lab.replace(cp1)
    cp1.agent("restore")
    assert_data(cp1, "kept")
    assert cp1.get("service", "kubernetes", local=True)["spec"]["clusterIP"] == "fd00:96::1"


@pytest.mark.full
@pytest.mark.parametrize("version", ["1.31.4", "1.32.3", "1.33.4", "1.34.3", "1.35.4", "1.36.3", "1.37.2"])
def test_each_minor_bootstraps_with_kubeadms_etcd_and_coredns(lab, version):
    cp1 = lab.one_host(version=version, defaults=True)
    assert f'"v{version}"' in cp1.kubectl("get", "--raw", "/version")
    assert cp1.run_pod("first") == "hello from first"
    assert dns_nodes(cp1) == ["cp1"]

    def corefile():
        return cp1.get("-n", "kube-system", "configmap", "coredns", local=True)["data"]["Corefile"]

    own = corefile().replace("/etc/resolv.conf", "10.77.0.1")
    assert own != corefile()
    cp1.kubectl("-n", "kube-system", "patch", "configmap", "coredns", "-p", json.dumps({"data": {"Corefile": own}}))
    cp1.configure({"scheduler": {"extraArgs": {"v": 2}}})
    cp1.agent("upgrade")
    assert corefile() == own


@pytest.mark.full
def test_on_cgroup_v1_one_setting_lets_a_new_kubelet_start(lab):
    [cp1] = lab.up("cp1", version="1.37.2", defaults=True)
    cp1.run("rm", "-f", "/etc/default/kubelet")
    if cp1.exists("/sys/fs/cgroup/memory"):
        said = cp1.agent("bootstrap", code=3).stderr
        assert "failCgroupV1: false" in said
        assert "SystemVerification" in said
    cp1.configure({"kubelet": {"config": {"failCgroupV1": False}}})
    cp1.agent("bootstrap")
    assert cp1.run_pod("first") == "hello from first"


@pytest.mark.full
@pytest.mark.minutes(3)
def test_the_history_of_flags_is_that_of_the_real_programs():
    printed = Process([str(ROOT / "scripts/flag-history")]).wait(timeout=7200).stdout
    assert printed == (ROOT / "src/kubeadm/flag-history.txt").read_text()


@pytest.mark.full
@pytest.mark.minutes(4)
@pytest.mark.parametrize("source", [("--path", str(ROOT)), ("--git", ROOT.as_uri())], ids=["path", "git"])
def test_an_installed_agent_bootstraps_away_from_the_checkout(lab, source, tmp_path):
    target = LAB_DIR / "install-target"  # in the cache, so that dependencies build once for both labs
    install = ["cargo", "install", "--locked", *source, "--root", str(tmp_path), "--target-dir", str(target)]
    Process(["nice", *install]).wait(timeout=3600)

    cp1 = lab.one_host(agent=tmp_path / "bin/agent")
    assert not cp1.exists(str(ROOT / "Cargo.toml"))
    eventually(lambda: cp1.ready_nodes() == ["cp1"], "the Node to be Ready")
