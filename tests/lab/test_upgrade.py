"""Upgrades of one host. The tests share it, and each leaves it healthy."""

import json
import shlex

import pytest

from harness import eventually
from harness.host import AGENT

API_SERVER = "/etc/kubernetes/manifests/kube-apiserver.yaml"
NO_DNS = "CreateJob,CoreDNSUnsupportedPlugins,CoreDNSMigration"  # the lab has no CoreDNS, and no untainted Node
NEW = ("--kubeadm", "/lab/k8s/1.34.3/bin/kubeadm")


@pytest.fixture(scope="module")
def cp1(module_lab):
    cp1 = module_lab.one_host(images=["kubernetes-1.34.3"])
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
        ({"etcd": {"imageTag": "3.6.5-0"}}, "etcd:3.5.32-0"),
        ({"etcd": {"extraArgs": {"feature-gates": "InitialCorruptCheck=true"}}}, "has no --feature-gates"),
        ({"etcd": {"imageTag": "3.6.5-0", "extraArgs": {"enable-v2": "true"}}}, "has no --enable-v2"),
        ({"etcd": {"extraArgs": {"compaction-batch-limit": "500"}}}, "`experimental-compaction-batch-limit`"),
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


def test_a_misspelt_key_of_the_kubelet_or_kube_proxy_gets_a_warning(cp1):
    working = cp1.config
    cp1.configure({"kubelet": {"config": {"maxPod": 50}}, "kubeProxy": {"config": {"conntrack": {"maxPerCor": 1}}}})
    said = cp1.agent("upgrade", "--dry-run").stderr
    cp1.config = working
    cp1.configure({})
    assert "did you mean `maxPods`?" in said
    assert "kubeProxy.config.conntrack.maxPerCor is unknown" in said


@pytest.mark.full
def test_a_kubeadm_and_a_restic_in_opt_bin_are_found(cp1):
    cp1.sh("mkdir -p /opt/bin; mv /usr/bin/kubeadm /usr/bin/restic /opt/bin")
    said = [cp1.agent(*command, code=None, env={"PATH": "/usr/bin"}) for command in (["upgrade"], ["backup"])]
    cp1.sh("mv /opt/bin/* /usr/bin")
    assert [result.code for result in said] == [0, 0]


@pytest.mark.full
def test_the_kubelet_client_leaves_the_admins_group_only_once_it_is_bound(cp1):
    certificate, binding = "/etc/kubernetes/pki/apiserver-kubelet-client", "kubeadm:apiserver-kubelet-client"
    subject = f"openssl x509 -noout -subject -in {certificate}.crt"
    assert "admins" not in cp1.sh(subject)
    # As an earlier agent or kubeadm has left it.
    cp1.sh(f"rm {certificate}.*; kubeadm init phase certs apiserver-kubelet-client --kubernetes-version=v1.33.4")
    cp1.kubectl("delete", "clusterrolebinding", binding)
    assert "kubeadm:cluster-admins" in cp1.sh(subject)

    cp1.agent("certs", "renew", "--all")
    assert "admins" not in cp1.sh(subject)
    assert cp1.run_pod("bound") == "hello from bound"


def test_a_stray_copy_of_a_manifest_is_refused(cp1):
    # Under a running kubelet the copy would disturb the API server, which the later tests need.
    cp1.sh(f"systemctl stop kubelet; cp {API_SERVER} {API_SERVER}.bak")
    said = cp1.agent("upgrade", code=3).stderr
    cp1.sh(f"rm {API_SERVER}.bak; systemctl start kubelet")
    assert "kube-apiserver.yaml.bak" in said


def test_an_edit_by_hand_is_shown_and_a_changed_flag_restarts_only_its_component_although_ssh_drops(cp1):
    scheduler = "/etc/kubernetes/manifests/kube-scheduler.yaml"
    cp1.sh(f"sed 's/^    - kube-scheduler$/&\\n    - --v=3/' {scheduler} >/tmp/edit; cp /tmp/edit {scheduler}")
    cp1.configure({"apiServer": {"extraArgs": {"event-ttl": "2h"}}})
    assert "--event-ttl=2h" in cp1.agent("upgrade", "--dry-run").stdout
    said = cp1.agent("upgrade", code=3).stderr
    assert "--v=3" in said
    assert "--yes" in said

    etcd = processes(cp1)["etcd"]
    # The reader of its output ends at the swap, and sends the hangup.
    hang_up = """{ grep -qm1 '"step":"swap"'; exec <&-; kill -HUP "$(cat /tmp/pid)"; }"""
    cp1.sh(f"sh -c 'echo $$ >/tmp/pid; exec {AGENT} upgrade --yes --output json' 2>&1 >/dev/null | {hang_up}")
    assert processes(cp1)["etcd"] == etcd
    assert "--event-ttl=2h" in command_line(cp1)
    assert cp1.sh("grep -rl -- --v=3 /var/lib/controlplane-agent/aside")


def test_an_edit_by_hand_that_is_then_put_in_the_config_is_no_fault(cp1):
    before = processes(cp1)["kube-apiserver"]
    cp1.sh(f"sed 's/--event-ttl=2h/--event-ttl=4h/' {API_SERVER} >/tmp/edit; cp /tmp/edit {API_SERVER}")
    assert "put it in the config" in cp1.agent("status", code=1).stdout
    eventually(lambda: processes(cp1)["kube-apiserver"] != before, "the restart")
    eventually(lambda: cp1.kubectl("get", "--raw=/readyz", local=True), "the API server to be ready")
    cp1.configure({"apiServer": {"extraArgs": {"event-ttl": "4h"}}})
    cp1.agent("upgrade")
    cp1.sh(f"echo '# A comment' >>{API_SERVER}")
    assert "record the files that already fit the config" in cp1.agent("upgrade").stderr
    cp1.agent("status", "--wait")


def test_a_flag_that_prevents_the_start_is_rolled_back(cp1):
    before = cp1.read(API_SERVER)
    cp1.configure({"apiServer": {"extraArgs": {"no-such-flag": "1"}}})
    said = cp1.agent("upgrade", code=1).stderr
    cp1.configure({"apiServer": {"extraArgs": {"no-such-flag": None}}})
    assert "unknown flag: --no-such-flag" in said
    assert "was rolled back" in said
    assert cp1.read(API_SERVER) == before
    assert cp1.api_ready()


@pytest.mark.full
def test_a_swap_that_fails_with_the_api_down_ends_only_when_it_is_back(cp1):
    cp1.sh(f"mount --bind {API_SERVER} {API_SERVER}")  # nothing can be renamed over it
    cp1.configure({"apiServer": {"extraArgs": {"event-ttl": "3h"}}})
    said = cp1.agent("upgrade", code=1).stderr
    is_back = cp1.api_ready()
    cp1.sh(f"umount {API_SERVER}")
    cp1.configure({"apiServer": {"extraArgs": {"event-ttl": "2h"}}})
    assert "was rolled back" in said
    assert is_back


def test_an_upgrade_from_a_container_killed_with_the_api_down_is_finished_by_a_rerun(cp1):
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


def test_the_backup_from_before_the_upgrade_outlives_later_ones(cp1):
    cp1.configure({"backup": {"keep": {"last": 1, "hourly": 0, "daily": 0}}})
    cp1.agent("backup")
    kept = [(entry["reason"], entry["kubernetesVersion"]) for entry in cp1.agent("backup", "list", "-o", "json").json()]
    assert kept[0] == ("regular", "v1.34.3")
    assert set(kept[1:]) == {("beforeUpgrade", "v1.33.4")}


@pytest.mark.full
def test_afterwards_the_records_are_new_and_stock_kubeadm_works(module_lab, cp1):
    proxy = cp1.get("daemonset", "-n", "kube-system", "kube-proxy")
    assert proxy["spec"]["template"]["spec"]["containers"][0]["image"].endswith(":v1.34.3")
    plan = cp1.run(NEW[1], "upgrade", "plan", "v1.34.3", f"--ignore-preflight-errors={NO_DNS}").stdout
    assert "Cluster version: 1.34.3" in plan
    [w6] = module_lab.up("w6", version="1.34.3", agent=None)
    w6.run(*shlex.split(cp1.run(NEW[1], "token", "create", "--print-join-command").stdout))
    eventually(lambda: "w6" in cp1.ready_nodes(), "the worker to be Ready")


def etcd_version(host):
    return json.loads(host.etcdctl("endpoint", "status", "-w", "json"))[0]["Status"]["version"]


@pytest.mark.full
def test_etcd_goes_to_3_6_by_its_last_stop_and_stays_there_when_the_rest_is_rolled_back(cp1):
    for images in ("etcd-3.5.32", "etcd-3.6.5"):
        cp1.load(images)
    cp1.configure({"etcd": {"imageTag": "3.5.32-0"}, "backup": {"keep": {"last": 9}}})
    cp1.agent("upgrade", *NEW)
    cp1.configure({"etcd": None, "apiServer": {"extraArgs": {"no-such-flag": "1"}}})
    assert "unknown flag: --no-such-flag" in cp1.agent("upgrade", *NEW, code=3).stderr
    assert "etcd cannot go back" in cp1.agent("upgrade", *NEW, "--accept=no-rehearsal", code=1).stderr
    cp1.configure({"apiServer": {"extraArgs": {"no-such-flag": None}}})
    cp1.agent("upgrade", *NEW)
    assert etcd_version(cp1) == "3.6.5"
    cp1.agent("status", "--wait")


@pytest.mark.full
def test_a_restore_runs_the_etcd_of_its_backup_whichever_tools_are_installed(cp1):
    backups = cp1.agent("backup", "list", "-o", "json").json()
    of_3_5 = next(entry["id"] for entry in backups if entry["reason"] == "beforeUpgrade")
    tools_of_3_6 = {"PATH": "/lab/programs/etcd-3.6.5/bin:/usr/sbin:/usr/bin"}
    for backup, env, version in ((backups[0]["id"], None, "3.6.5"), (of_3_5, tools_of_3_6, "3.5.32")):
        cp1.agent("backup", "verify", "--snapshot", backup, env=env)
        cp1.agent("restore", "--yes", "--replace", "--snapshot", backup, *NEW, env=env)
        assert etcd_version(cp1) == version
        assert cp1.get("configmap", "kept", local=True)
