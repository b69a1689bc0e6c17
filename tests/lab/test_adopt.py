"""Taking over clusters of stock kubeadm and of KubeZero."""

import json

import pytest
import yaml
from stock import BACKUP, config_of, give_config, manifest_path, stock_cluster

from benchmarks.sides import NEW, NEW_KUBEADM
from harness import eventually
from harness.host import CONFIG

KUBELET_CONFIG = "/var/lib/kubelet/config.yaml"
SCHEDULER = manifest_path("kube-scheduler")


def edit(host, path, change):
    document = yaml.safe_load(host.read(path))
    change(document)
    host.write(path, yaml.safe_dump(document))


def add_flag(host, flag):
    edit(host, SCHEDULER, lambda pod: pod["spec"]["containers"][0]["command"].insert(1, flag))
    eventually(lambda: flag in host.sh("ps -o args= -C kube-scheduler"), "the edited scheduler")


def processes(host):
    return host.sh("pidof etcd kube-apiserver kube-controller-manager kubelet")


def shared_configs(host):
    return {
        name: yaml.safe_load(host.get("-n", "kube-system", "configmap", name)["data"][key])
        for name, key in [("kubelet-config", "kubelet"), ("kube-proxy", "config.conf")]
    }


def edit_scheduler(pod):
    main = pod["spec"]["containers"][0]
    main["command"].remove("--leader-elect=true")
    main["command"] += ["--v", "2", "--contention-profiling"]
    main["env"] = [{"name": "GOGC", "value": "50"}, {"name": "A", "value": "no"}]
    main["resources"]["limits"] = {"memory": "1Gi"}
    main["volumeMounts"] += [{"name": "extra", "mountPath": "/extra"}, {"name": "scratch", "mountPath": "/scratch"}]
    pod["spec"]["volumes"] += [{"name": "extra", "hostPath": {"path": "/opt"}}, {"name": "scratch", "emptyDir": {}}]


def edit_kubelet(config):
    config |= {"maxPods": 77, "imageMinimumGCAge": "5m"}
    del config["healthzPort"]


@pytest.mark.full
def test_each_setting_of_kubeadm_config_is_carried_over_or_named(lab):
    [cp1] = stock_cluster(lab, "cp1")
    variables = [{"name": "GOGC", "value": "50"}]
    kubeadm = yaml.safe_load(
        cp1.get("-n", "kube-system", "configmap", "kubeadm-config")["data"]["ClusterConfiguration"]
    )
    kubeadm |= {"scheduler": {"extraEnvs": variables}, "featureGates": {"WaitForAllControlPlaneComponents": False}}
    patch = json.dumps({"data": {"ClusterConfiguration": yaml.safe_dump(kubeadm)}})
    cp1.kubectl("patch", "-n", "kube-system", "configmap", "kubeadm-config", "-p", patch)
    cp1.write("/root/kubeadm.yaml", yaml.safe_dump(kubeadm))
    cp1.sh("kubeadm init phase control-plane scheduler --config /root/kubeadm.yaml")

    summary = cp1.agent("adopt", "-o", "json").json()["summary"]
    assert "restart nothing" in summary and summary.endswith(": featureGates.WaitForAllControlPlaneComponents.")
    config = config_of(cp1)
    assert [patch["patch"]["spec"]["containers"][0]["env"] for patch in config["patches"]] == [variables]
    assert "patches" not in config["nodes"]["cp1"]


@pytest.mark.full
def test_a_stock_host_with_edits_by_hand_is_adopted_as_it_is(lab):
    [cp1] = stock_cluster(lab, "cp1")
    edit(cp1, SCHEDULER, edit_scheduler)
    edit(cp1, KUBELET_CONFIG, edit_kubelet)
    eventually(lambda: "--contention-profiling" in cp1.sh("ps -o args= -C kube-scheduler"), "the edited scheduler")
    files, running, shared = cp1.digest(), processes(cp1), shared_configs(cp1)

    assert cp1.plan("adopt") == ["write-config", "record-files"]
    assert cp1.digest() == files
    listed = cp1.agent("adopt", "-o", "json", container=True).json()
    assert "restart nothing" in listed["summary"] and "lacks" not in listed["summary"], listed
    assert files.items() <= cp1.digest().items()
    assert not cp1.agent("adopt", "-o", "json").json()["changed"]
    config = config_of(cp1)
    own = config["nodes"]["cp1"]
    assert own["scheduler"]["extraArgs"].items() >= {"v": "2", "contention-profiling": "true"}.items()
    assert [volume["name"] for volume in own["scheduler"]["extraVolumes"]] == ["extra"]
    assert own["kubelet"]["config"]["maxPods"] == 77

    # A config from another host lacks this one's edits: upgrade asks, and adopt puts them back.
    give_config(cp1, config | {"nodes": {"cp1": {"address": cp1.address}}})
    assert SCHEDULER in cp1.agent("upgrade", code=3).stderr
    cp1.agent("adopt")
    assert config_of(cp1) == config

    assert cp1.agent("upgrade", "--dry-run", "-o", "json").json()["diff"] == listed["diff"]
    cp1.agent("upgrade")
    assert processes(cp1) == running
    assert cp1.digest()[SCHEDULER] == files[SCHEDULER]
    assert shared_configs(cp1) == shared


def as_kubezero(host, name, values):
    host.run("rm", CONFIG)
    host.write(f"/etc/kubernetes/{name}.yaml", yaml.safe_dump(values | {"listenAddress": host.address}))


@pytest.mark.full
def test_a_backup_by_kubezeros_script_serves_restore_and_join(lab):
    [cp1] = stock_cluster(lab, "cp1")
    cp1.kubectl("create", "secret", "generic", "kept", "--from-literal=a=b")
    cp1.run("/opt/peer/script-backup", BACKUP["repository"], "larch", "v1.33")
    [legacy] = lab.snapshots()
    lab.replace(cp1)

    # Only KubeZero's own files and variables, in both layouts.
    api, etcd = {"endpoint": "api.lab.test:6443"}, {"imageTag": "3.5.16-0"}
    job = {"enabled": "true", "repository": BACKUP["repository"], "password": "lab"}
    old = {"clusterName": "larch", "api": api, "etcd": etcd, "addons": {"clusterBackup": job}}
    new = {"global": {"clusterName": "larch"}, "api": api, "etcd": etcd | {"nodeName": "cp2"}, "nodeName": "cp2"}
    variables = {"RESTIC_REPOSITORY": BACKUP["repository"], "RESTIC_PASSWORD": "lab", "RESTIC_RETENTION": "1"}
    as_kubezero(cp1, "kubezero", old)
    assert "running kubeadm init phase" in cp1.agent("restore", env={"DEBUG": "1"}).stderr
    assert cp1.get("secret", "kept", local=True)["data"] == {"a": "Yg=="}

    [cp2] = lab.up("cp2")
    as_kubezero(cp2, "kubeadm-values", new)
    cp1.agent("backup", env=variables)
    ours = [snapshot["id"] for snapshot in lab.snapshots() if snapshot["id"] != legacy["id"]]
    lab.restic("forget", *ours)
    assert lab.snapshots() == [legacy]
    cp2.agent("join", env=variables)
    assert cp2.voters() == ["cp1", "cp2"]


@pytest.mark.full
def test_three_stock_hosts_are_adopted_backed_up_upgraded_and_restored(lab):
    cp1, cp2, cp3 = hosts = stock_cluster(lab, "cp1", "cp2", "cp3", images=[f"kubernetes-{NEW}"])
    add_flag(cp2, "--v=3")
    cp1.agent("adopt")
    for previous, host in [(cp1, cp2), (cp2, cp3)]:
        host.write(CONFIG, previous.read(CONFIG))
        assert "restart nothing" in host.agent("adopt").stdout
    config = config_of(cp3)
    assert [name for name, entry in config["nodes"].items() if len(entry) > 1] == ["cp2"]

    for host in hosts:
        give_config(host, config, backup=BACKUP, kubernetesVersion=f"v{NEW}")
    cp1.kubectl("create", "configmap", "kept")
    cp1.agent("backup")
    for host in hosts:
        host.agent("upgrade", "--kubeadm", NEW_KUBEADM)
        assert f"kube-apiserver:v{NEW}" in host.read(manifest_path("kube-apiserver"))
        assert ("--v=3" in host.read(SCHEDULER)) == (host is cp2)

    for host in hosts:
        host.wipe()
    cp1.boot()
    cp1.agent("restore", "--kubeadm", NEW_KUBEADM)
    assert cp1.get("configmap", "kept", local=True)["metadata"]["name"] == "kept"


@pytest.mark.full
def test_a_restore_reaches_the_folder_that_a_volume_has_put_under_etcd(lab):
    [cp1] = stock_cluster(lab, "cp1")
    before, moved, url = cp1.sh("pidof etcd"), "/var/lib/etcd-restored", f"https://{cp1.address}:2380"
    cp1.etcdctl("snapshot", "save", "/root/by-hand.db")
    member = f"--name cp1 --initial-cluster cp1={url} --initial-advertise-peer-urls {url}"
    bump = "--bump-revision 1000000 --mark-compacted"
    cp1.sh(f"etcdutl snapshot restore /root/by-hand.db --data-dir {moved} {member} {bump}")

    def move_data(pod):
        [volume] = [volume for volume in pod["spec"]["volumes"] if volume["name"] == "etcd-data"]
        volume["hostPath"]["path"] = moved

    edit(cp1, manifest_path("etcd"), move_data)
    eventually(lambda: cp1.sh("pidof etcd") != before and cp1.api_ready(), "etcd on its new folder", timeout=120)
    cp1.agent("adopt")
    give_config(cp1, config_of(cp1) | {"backup": BACKUP})
    cp1.agent("backup")
    eventually(lambda: cp1.kubectl("create", "configmap", "after-the-backup"), "a write")

    cp1.agent("restore", "--replace", "--yes")
    assert "after-the-backup" not in cp1.kubectl("get", "configmaps")
    assert "aside-" in cp1.sh(f"ls {moved}")
    assert cp1.sh("ls /var/lib/etcd") == "member"
    cp1.agent("backup")
