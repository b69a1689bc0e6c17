"""What the rehearsal of 1.37 finds on a cluster of 1.36. The tests share it, and run in order."""

import json

import pytest

pytestmark = [pytest.mark.full, pytest.mark.minutes(4)]

ALPHA = "scheduling.k8s.io/v1alpha2"
WORKLOAD = {
    "apiVersion": ALPHA,
    "kind": "Workload",
    "metadata": {"name": "gang"},
    "spec": {"podGroupTemplates": [{"name": "all", "schedulingPolicy": {"basic": {}}}]},
}
WEBHOOK = {
    "apiVersion": "admissionregistration.k8s.io/v1",
    "kind": "ValidatingWebhookConfiguration",
    "metadata": {"name": "guard"},
    "webhooks": [
        {
            "name": "roles.guard.test",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "failurePolicy": "Fail",
            "clientConfig": {"service": {"namespace": "default", "name": "guard"}},
            "rules": [
                {
                    "apiGroups": ["rbac.authorization.k8s.io"],
                    "apiVersions": ["*"],
                    "operations": ["CREATE", "UPDATE"],
                    "resources": ["clusterroles"],
                }
            ],
        }
    ],
}


@pytest.fixture(scope="module")
def cp1(module_lab):
    config = {"etcd": {"imageTag": "3.6.11-0"}}
    [cp1] = module_lab.up("cp1", version="1.36.3", config=config, images=["etcd-3.6.11", "kubernetes-1.37.2"])
    cp1.configure_version("1.36.3")
    cp1.agent("bootstrap")
    return cp1


def state(host):
    """Of the living cluster."""
    processes = [host.sh(f"pgrep -x {name}") for name in ("etcd", "kube-apiserver", "kube-controller")]
    roles = {it["metadata"]["name"]: it["metadata"]["resourceVersion"] for it in host.get("clusterroles")["items"]}
    return processes, roles, host.sh("cat /etc/kubernetes/manifests/*; ls /var/lib/controlplane-agent/staging || true")


def test_a_clean_cluster_passes_and_is_untouched(cp1):
    cp1.configure_version("1.37.2")
    before = state(cp1)
    report = cp1.agent("upgrade", "--rehearse", "-o=json").json()
    print(report)
    assert report["findings"] == [] and report["objects"] > 200
    assert any("clusterroles" in write for write in report["writes"])
    assert state(cp1) == before


def test_a_host_without_the_memory_refuses_a_rehearsal_and_asks_before_an_upgrade(cp1):
    cp1.sh("sed 's/^MemAvailable:.*/MemAvailable: 500000 kB/' /proc/meminfo >/run/meminfo")
    cp1.sh("mount --bind /run/meminfo /proc/meminfo")
    try:
        assert "MiB of memory" in cp1.agent("upgrade", "--rehearse", code=3).stderr
        assert "--yes" in cp1.agent("upgrade", code=3).stderr
    finally:
        cp1.sh("umount /proc/meminfo")


def test_an_object_that_cannot_be_decoded_is_named_and_one_of_a_kind_that_is_long_gone_is_not(cp1):
    keys = {
        "/registry/podtemplates/default/odd": {"apiVersion": "v9", "kind": "PodTemplate"},
        "/registry/podsecuritypolicy/old": {"apiVersion": "policy/v1beta1", "kind": "PodSecurityPolicy"},
    }
    for key, value in keys.items():
        cp1.etcdctl("put", key, json.dumps(value))
    try:
        findings = cp1.agent("upgrade", "--rehearse", "-o=json", code=1).json()["findings"]
    finally:
        for key in keys:
            cp1.etcdctl("del", key)
    assert [(it["concern"], "podtemplates" in it["text"]) for it in findings] == [("unread-objects", True)]


def test_each_finding_is_named_before_anything_changes(cp1):
    flags = {"feature-gates": "AnyVolumeDataSource=true,GenericWorkload=true", "runtime-config": f"{ALPHA}=true"}
    cp1.configure_version("1.36.3")
    cp1.configure({"apiServer": {"extraArgs": flags}})
    cp1.agent("upgrade")
    for manifest in (WORKLOAD, WEBHOOK):
        cp1.kubectl("create", "-f", "-", stdin=json.dumps(manifest), local=True)
    cp1.configure_version("1.37.2")
    before = state(cp1)
    said = cp1.agent("upgrade", code=3).stderr
    print(said)
    for words in ("AnyVolumeDataSource", f"Workload of {ALPHA}", f"called workloads of {ALPHA}", "roles.guard.test"):
        assert words in said
    assert state(cp1) == before
    assert "AnyVolumeDataSource" in cp1.agent("upgrade", "--rehearse", code=1).stdout


def test_with_the_causes_gone_and_the_old_calls_accepted_it_upgrades(cp1):
    for manifest in (WEBHOOK, WORKLOAD):
        cp1.kubectl("delete", "-f", "-", stdin=json.dumps(manifest), local=True)
    cp1.configure({"apiServer": None})
    assert "--accept=callers" in cp1.agent("upgrade", code=3).stderr
    assert "migrate-objects" in cp1.agent("upgrade", "--accept=callers", "-o=json").steps()
    assert '"v1.37.2"' in cp1.kubectl("get", "--raw", "/version", local=True)
