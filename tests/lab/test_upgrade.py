"""Upgrades of one host. The tests share it, and each leaves it healthy."""

import json
import shlex

import pytest

from harness import eventually

API_SERVER = "/etc/kubernetes/manifests/kube-apiserver.yaml"
NO_DNS = "CreateJob,CoreDNSUnsupportedPlugins,CoreDNSMigration"  # the lab has no CoreDNS, and no untainted Node
NEW = ("--kubeadm", "/lab/k8s/1.34.3/bin/kubeadm")


@pytest.fixture(scope="module")
def cp1(module_lab):
    cp1 = module_lab.one_host(images=["1.34.3"])
    cp1.kubectl("create", "configmap", "kept")
    return cp1


def processes(host):
    return {name: host.sh(f"pgrep -x {name}") for name in ("etcd", "kube-apiserver", "kube-controller")}


def command_line(host):
    return host.sh("pgrep -ax kube-apiserver")


def test_with_nothing_to_change_nothing_happens(cp1):
    assert cp1.plan("upgrade") == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kubernetesVersion": "v1.35.0"}, "kubernetesVersion: v1.34.0"),
        ({"kubernetesVersion": "v1.32.3"}, "cannot go back"),
        ({"kubernetesVersion": "v1.34.3"}, "--kubeadm"),
        ({"etcd": {"imageTag": "3.6.5-0"}}, "etcd: {imageTag: 3.5.32-0}"),
        ({"etcd": {"extraArgs": {"feature-gates": "InitialCorruptCheck=true"}}}, "has no --feature-gates"),
        ({"apiServer": {"encryptSecrets": False}}, "encryption at rest"),
        ({"networking": {"dnsDomain": "other.local"}}, "dnsDomain"),
    ],
)
def test_what_is_unsafe_is_refused_before_any_change(cp1, change, message):
    working = cp1.config
    cp1.configure(change)
    before = cp1.digest()
    try:
        assert message in cp1.agent("upgrade", code=3).stderr
        assert cp1.digest() == before
    finally:
        cp1.config = working
        cp1.configure({})


def test_a_stray_copy_of_a_manifest_is_refused(cp1):
    # Under a running kubelet the copy would disturb the API server, which the later tests need.
    cp1.sh(f"systemctl stop kubelet; cp {API_SERVER} {API_SERVER}.bak")
    said = cp1.agent("upgrade", code=3).stderr
    cp1.sh(f"rm {API_SERVER}.bak; systemctl start kubelet")
    assert "kube-apiserver.yaml.bak" in said


def test_u2_an_edit_by_hand_is_shown_and_a_changed_flag_restarts_only_its_component(cp1):
    scheduler = "/etc/kubernetes/manifests/kube-scheduler.yaml"
    cp1.sh(f"sed 's/^    - kube-scheduler$/&\\n    - --v=3/' {scheduler} >/tmp/edit; cp /tmp/edit {scheduler}")
    cp1.configure({"apiServer": {"extraArgs": {"event-ttl": "2h"}}})
    assert "--event-ttl=2h" in cp1.agent("upgrade", "--dry-run").stdout
    said = cp1.agent("upgrade", code=3).stderr
    assert "--v=3" in said
    assert "--yes" in said

    etcd = processes(cp1)["etcd"]
    cp1.agent("upgrade", "--yes")
    assert processes(cp1)["etcd"] == etcd
    assert "--event-ttl=2h" in command_line(cp1)
    assert cp1.sh("grep -rl -- --v=3 /var/lib/controlplane-agent/aside")


def test_a_flag_that_prevents_the_start_is_rolled_back(cp1):
    before = cp1.read(API_SERVER)
    cp1.configure({"apiServer": {"extraArgs": {"no-such-flag": "1"}}})
    said = cp1.agent("upgrade", code=1).stderr
    cp1.configure({"apiServer": {"extraArgs": {"no-such-flag": None}}})
    assert "unknown flag: --no-such-flag" in said
    assert "was rolled back" in said
    assert cp1.read(API_SERVER) == before
    assert cp1.api_ready()


def test_a_swap_that_fails_with_the_api_down_ends_only_when_it_is_back(cp1):
    cp1.sh(f"mount --bind {API_SERVER} {API_SERVER}")  # nothing can be renamed over it
    cp1.configure({"apiServer": {"extraArgs": {"event-ttl": "3h"}}})
    said = cp1.agent("upgrade", code=1).stderr
    is_back = cp1.api_ready()
    cp1.sh(f"umount {API_SERVER}")
    cp1.configure({"apiServer": {"extraArgs": {"event-ttl": "2h"}}})
    assert "was rolled back" in said
    assert is_back


def test_u1_an_upgrade_from_a_container_killed_with_the_api_down_is_finished_by_a_rerun(cp1):
    kubelet = "/lab/k8s/1.34.3/bin/kubelet"
    component = {
        "name": "kubelet",
        "file": kubelet,
        "path": "/usr/bin/kubelet",
        "sha256": cp1.sh(f"sha256sum {kubelet}")[:64],
    }
    cp1.configure({"kubernetesVersion": "v1.34.3", "components": [component]})
    upgrade = cp1.start_agent("upgrade", "--output", "json", *NEW, container=True)
    upgrade.wait_step("swap")
    cp1.sh("timeout 60 sh -c 'while pgrep -x kube-apiserver; do sleep 0.02; done'")
    upgrade.kill()
    eventually(lambda: cp1.sh("systemctl is-active kubelet"), "the host to start its kubelet", timeout=20)

    cp1.agent("upgrade", *NEW, container=True)
    settled = processes(cp1)
    assert '"v1.34.3"' in cp1.kubectl("get", "--raw", "/version", local=True)
    assert cp1.get("node", "cp1")["status"]["nodeInfo"]["kubeletVersion"] == "v1.34.3"
    assert cp1.get("configmap", "kept")
    assert cp1.plan("upgrade", *NEW) == []
    assert processes(cp1) == settled, "the new kubelet restarted the control plane afterwards"


def test_b4_the_backup_from_before_the_upgrade_outlives_later_ones(cp1):
    cp1.configure({"backup": {"keep": {"last": 1, "hourly": None, "daily": None}}})
    cp1.agent("backup")
    kept = [(entry["reason"], entry["kubernetesVersion"]) for entry in cp1.agent("backup", "list", "-o", "json").json()]
    assert kept[0] == ("regular", "v1.34.3")
    assert set(kept[1:]) == {("beforeUpgrade", "v1.33.4")}


def test_afterwards_the_records_are_new_and_stock_kubeadm_works(module_lab, cp1):
    proxy = cp1.get("daemonset", "-n", "kube-system", "kube-proxy")
    assert proxy["spec"]["template"]["spec"]["containers"][0]["image"].endswith(":v1.34.3")
    plan = cp1.run(NEW[1], "upgrade", "plan", "v1.34.3", f"--ignore-preflight-errors={NO_DNS}").stdout
    assert "Cluster version: 1.34.3" in plan
    [w6] = module_lab.up("w6", version="1.34.3", agent=None)
    w6.run(*shlex.split(cp1.run(NEW[1], "token", "create", "--print-join-command").stdout))
    eventually(lambda: "w6" in cp1.ready_nodes(), "the worker to be Ready")


def test_a_restore_runs_the_etcd_of_its_backup_whatever_the_config_has_moved_on_to(cp1):
    cp1.configure({"etcd": {"imageTag": "3.6.5-0"}})
    cp1.agent("restore", "--replace", *NEW)
    assert json.loads(cp1.etcdctl("endpoint", "status", "-w", "json"))[0]["Status"]["version"] == "3.5.16"
    assert cp1.get("configmap", "kept", local=True)
