"""`undelete` brings back what the user means, and nothing that does harm. Each test has a namespace of its own."""

import json
import time

import pytest
import shop
from shop import apply, pod, thing, workload

from harness import eventually
from harness.host import ADMIN

pytestmark = pytest.mark.full
SNAPSHOTS = "snapshot.storage.k8s.io"


@pytest.fixture(scope="module")
def cp1(module_lab):
    cp1 = module_lab.one_host(config={"backup": {"continuous": True}})
    define(cp1, "Restore", "lab.test")
    define(cp1, "VolumeSnapshot", SNAPSHOTS)
    define(cp1, "VolumeSnapshotContent", SNAPSHOTS, "Cluster")
    define(cp1, "Application", "argoproj.io", version="v1alpha1")
    cp1.await_stream()
    return cp1


def define(host, kind, group, scope="Namespaced", version="v1"):
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    served = {"name": version, "served": True, "storage": True, "subresources": {"status": {}}, "schema": schema}
    spec = {"group": group, "scope": scope, "names": {"kind": kind, "plural": plural}, "versions": [served]}
    name, approved = f"{plural}.{group}", {"annotations": {"api-approved.kubernetes.io": "unapproved, a test"}}
    apply(host, "default", thing("CustomResourceDefinition", name, "apiextensions.k8s.io/v1", approved, spec=spec))
    host.kubectl("wait", "--for=condition=Established", f"crd/{name}")


def set_status(host, namespace, what, **status):
    patch = json.dumps({"status": status})
    host.kubectl("patch", "-n", namespace, what, "--subresource=status", "--type=merge", "-p", patch)


def undelete(host, *args, code=0):
    result = host.agent("undelete", *args, "--output", "json", code=code).json()
    return result | {f"{it['resource']}/{it['name']}": it for it in result["objects"]}


def names(host, namespace, kinds):
    return {it["metadata"]["name"] for it in host.get("-n", namespace, kinds)["items"]} - {"kube-root-ca.crt"}


def revision(host):
    return str(json.loads(host.etcdctl("get", "none", "-w", "json"))["header"]["revision"])


def compact(host):
    """So that etcd has no old version, as some minutes later."""
    host.await_stream()
    host.etcdctl("compact", revision(host))
    host.await_stream()


def test_a_run_of_deletions_is_one_deletion_and_what_went_before_it_is_named(cp1):
    cp1.write("/root/run/Chart.yaml", "{apiVersion: v2, name: web, version: 1.0.0}")
    objects = [thing("Secret", "card", stringData={"a": "kept"}), workload("Deployment", "web", pod(""), replicas=0)]
    cp1.write("/root/run/templates/all.yaml", "\n---\n".join(map(json.dumps, objects)))
    shop.helm(cp1, "run", "install", "web", "/root/run", "--create-namespace")
    apply(cp1, "run", thing("ConfigMap", "obsolete"), thing("ConfigMap", "edited", data={"v": "1"}))
    cp1.agent("backup")
    cp1.kubectl("delete", "-n", "run", "configmap/obsolete")
    cp1.kubectl("create", "-n", "run", "configmap", "later", "--from-literal=a=b")
    time.sleep(16)
    shop.helm(cp1, "run", "uninstall", "web")
    cp1.kubectl("patch", "-n", "run", "configmap/edited", "-p", '{"data": {"v": "2"}}')
    cp1.kubectl("delete", "namespace", "run")
    compact(cp1)

    result = undelete(cp1, "ns/run")
    assert names(cp1, "run", "deploy,cm,secret") == {"web", "card", "later", "edited", "sh.helm.release.v1.web.v1"}
    assert cp1.get("-n", "run", "cm/edited")["data"] == {"v": "2"}
    assert " of " not in result["summary"]
    shop.helm(cp1, "run", "upgrade", "web", "/root/run")
    [note] = result["notes"]
    assert "configmap/obsolete" in note
    cp1.agent(*note.split("`")[1].split()[1:])
    cp1.get("-n", "run", "cm/obsolete")


def test_the_resources_that_went_just_before_their_crd_come_back_with_it(cp1):
    define(cp1, "Drawer", "lab.test")
    apply(cp1, "default", thing("Drawer", "one", "lab.test/v1"))
    set_status(cp1, "default", "drawer/one", cash=5)
    cp1.kubectl("delete", "drawers", "--all")
    cp1.kubectl("delete", "crd/drawers.lab.test")
    undelete(cp1, "crd/drawers.lab.test")
    assert cp1.get("drawer/one")["status"] == {"cash": 5}


def test_one_object_costs_no_backup_and_its_earlier_life_is_mentioned(cp1):
    for life in ("first", "second"):
        cp1.kubectl("create", "configmap", "twice", f"--from-literal=life={life}")
        then = revision(cp1)
        cp1.agent("backup")
        cp1.kubectl("delete", "configmap", "twice")
    compact(cp1)
    real = cp1.sh("command -v restic")
    cp1.write("/root/spy/restic", f'#!/bin/sh\necho "$@" >>/root/spy/calls\nexec {real} "$@"\n', mode="755")
    spied = {"env": {"PATH": "/root/spy:" + cp1.sh("echo $PATH")}}
    assert "life: second" in cp1.agent("history", "show", "cm/twice", **spied).stdout
    assert "-  life: second" in cp1.agent("history", "diff", "cm/twice", "--from", then, **spied).stdout
    [life] = cp1.agent("undelete", "cm/twice", "--output", "json", **spied).json()["earlierLives"]
    calls = cp1.read("/root/spy/calls")
    assert "snapshots" in calls and "restore" not in calls
    assert cp1.get("cm/twice")["data"] == {"life": "second"}
    undelete(cp1, "cm/twice", "--at", str(life["revision"]), "--overwrite")
    assert cp1.get("cm/twice")["data"] == {"life": "first"}


def test_no_operator_ever_sees_a_resource_without_its_status_and_no_work_is_done_twice(cp1):
    cp1.kubectl("create", "namespace", "work")
    job = {"template": {"spec": pod("", restartPolicy="Never", nodeSelector={"no": "node"})}, "suspend": True}
    indexed = job | {"completionMode": "Indexed", "completions": 3}
    apply(cp1, "work", *(thing("Restore", name, "lab.test/v1") for name in ("done", "slow")))
    apply(cp1, "work", thing("Job", "parts", "batch/v1", spec=indexed))
    set_status(cp1, "work", "restore/done", state="Succeeded")
    set_status(cp1, "work", "restore/slow", state="Running", id="4711")
    set_status(cp1, "work", "job/parts", succeeded=2, completedIndexes="0,1")
    cp1.kubectl("patch", "-n", "work", "job/parts", "-p", '{"spec": {"suspend": false}}')
    apply(
        cp1, "work", thing("Job", "once", "batch/v1", spec={"template": {"spec": pod("true", restartPolicy="Never")}})
    )
    moment = revision(cp1)
    set_status(cp1, "work", "restore/slow", state="Succeeded")
    cp1.kubectl("wait", "-n", "work", "--for=condition=Complete", "job/once", "--timeout=120s")
    cp1.kubectl("delete", "namespace", "work")

    columns = ("--no-headers", "-o=custom-columns=NAME:.metadata.name,STATE:.status.state")
    operator = cp1.start("kubectl", f"--kubeconfig={ADMIN}", "get", "restores", "-A", "--watch", *columns)
    result = undelete(cp1, "ns/work", "--at", moment)
    assert result["jobs/once"]["action"] == "skip"
    assert {tuple(line.split()) for line in operator.stdout} == {("done", "Succeeded"), ("slow", "Succeeded")}
    operator.stop()
    assert cp1.get("-n", "work", "restore/slow")["status"]["id"] == "4711"
    [started] = eventually(lambda: cp1.get("-n", "work", "pods")["items"], "the last part")
    assert started["metadata"]["name"].startswith("parts-2-")
    assert "would run again" in cp1.agent("undelete", "job/once", "-n", "work", code=3).stderr


def test_a_paused_deployment_and_a_stuck_rollout_get_their_pods_and_a_token_its_account(cp1):
    cp1.kubectl("create", "namespace", "pods")
    token = {"annotations": {"kubernetes.io/service-account.name": "ci"}}
    apply(cp1, "pods", thing("ServiceAccount", "ci"))
    apply(
        cp1,
        "pods",
        thing("Secret", "a-token", metadata=token, type="kubernetes.io/service-account-token"),
        *(thing("Secret", f"z-{n}") for n in range(40)),
        *(workload("Deployment", name, pod("exec sleep infinity")) for name in ("paused", "stuck")),
    )
    available = ("wait", "-n", "pods", "deployment", "--all", "--for=jsonpath={.status.availableReplicas}=1")
    cp1.kubectl(*available, "--timeout=120s")
    cp1.kubectl("rollout", "pause", "-n", "pods", "deployment/paused")
    cp1.kubectl(
        "patch", "-n", "pods", "deploy/stuck", "-p", '{"spec": {"template": {"spec": {"nodeSelector": {"a": "b"}}}}}'
    )
    eventually(lambda: len(names(cp1, "pods", "pods")) == 3, "the rollout")
    cp1.kubectl("delete", "namespace", "pods")
    undelete(cp1, "ns/pods")
    cp1.kubectl(*available, "--timeout=120s")
    assert all(it["metadata"]["ownerReferences"] for it in cp1.get("-n", "pods", "replicasets")["items"])
    assert cp1.get("-n", "pods", "secret/a-token")["data"]["token"]

    cp1.kubectl("delete", "-n", "pods", "sa/ci")
    eventually(lambda: "a-token" not in names(cp1, "pods", "secrets"), "the token to go")
    assert "undelete serviceaccount/ci" in cp1.agent("undelete", "secret/a-token", "-n", "pods", code=3).stderr
    assert undelete(cp1, "sa/ci", "-n", "pods")["secrets/a-token"]["action"] == "create"


def test_a_snapshot_finds_its_old_content_or_is_reported_as_gone(cp1):
    cp1.kubectl("create", "namespace", "snapshots")
    for name, policy in (("kept", "Retain"), ("lost", "Delete")):
        source = {"persistentVolumeClaimName": "data"}
        apply(cp1, "snapshots", thing("VolumeSnapshot", name, f"{SNAPSHOTS}/v1", spec={"source": source}))
        uid = cp1.get("-n", "snapshots", f"volumesnapshot/{name}")["metadata"]["uid"]
        holder = {"namespace": "snapshots", "name": name, "uid": uid}
        spec = {"deletionPolicy": policy, "source": {"volumeHandle": "disk"}, "volumeSnapshotRef": holder}
        apply(cp1, "default", thing("VolumeSnapshotContent", name, f"{SNAPSHOTS}/v1", spec=spec))
        set_status(cp1, "default", f"volumesnapshotcontent/{name}", snapshotHandle=f"data-{name}")
        set_status(cp1, "snapshots", f"volumesnapshot/{name}", boundVolumeSnapshotContentName=name, readyToUse=True)
    cp1.kubectl("delete", "namespace/snapshots")
    cp1.kubectl("delete", "volumesnapshotcontent/lost")

    assert undelete(cp1, "ns/snapshots", code=1)[f"volumesnapshots.{SNAPSHOTS}/lost"]["dataLost"]
    [snapshot] = cp1.get("-n", "snapshots", "volumesnapshots")["items"]
    [(kind, name)] = snapshot["spec"]["source"].items()
    content = cp1.get(f"volumesnapshotcontent/{name}")["spec"]
    assert (kind, content["source"]) == ("volumeSnapshotContentName", {"snapshotHandle": "data-kept"})
    assert content["volumeSnapshotRef"] == {"namespace": "snapshots", "name": "kept"}
    assert undelete(cp1, "ns/snapshots", "--dry-run")[f"volumesnapshots.{SNAPSHOTS}/kept"]["action"] == "same"


def test_nothing_that_another_object_has_by_now_is_handed_out_twice(cp1):
    ports = [{"name": it.lower(), "port": 53, "protocol": it, "nodePort": 30053} for it in ("TCP", "UDP")]
    service = {"type": "LoadBalancer", "clusterIP": "10.96.0.53", "externalIPs": ["10.77.0.53"], "ports": ports}
    service |= {"externalTrafficPolicy": "Local", "healthCheckNodePort": 30054}
    node = {"podCIDR": "10.244.99.0/24", "podCIDRs": ["10.244.99.0/24"], "unschedulable": True}
    apply(cp1, "default", thing("Service", "dns", spec=service), thing("Node", "old", spec=node))
    cp1.kubectl("delete", "service/dns", "node/old")
    apply(cp1, "default", thing("Service", "squatter", spec=service), thing("Node", "new", spec=node))

    reason = undelete(cp1, "svc/dns")["services/dns"]["reason"]
    assert all(taken in reason for taken in ("10.96.0.53", "10.77.0.53", "30053", "30054")), reason
    assert "externalIPs" not in cp1.get("svc/dns")["spec"]
    undelete(cp1, "node/old")
    assert eventually(lambda: cp1.get("node/old")["spec"].get("podCIDR"), "a subnet") != node["podCIDR"]
    cp1.kubectl("delete", "node/old", "node/new", "svc/dns", "svc/squatter", "--force")


def test_an_object_that_does_not_stay_is_a_failure_and_its_gitops_controller_is_named(cp1):
    tracked = {"annotations": {"argocd.argoproj.io/tracking-id": "shop:/ConfigMap:default/pruned"}}
    policy = {"syncPolicy": {"automated": {"prune": True}}}
    application = thing("Application", "shop", "argoproj.io/v1alpha1", spec=policy)
    apply(cp1, "default", application, thing("ConfigMap", "pruned", metadata=tracked))
    cp1.kubectl("delete", "configmap/pruned")
    kubectl = f"kubectl --kubeconfig={ADMIN}"
    pruner = cp1.start(
        "sh", "-c", f"{kubectl} wait --for=create cm/pruned --timeout=200s && {kubectl} delete cm/pruned"
    )
    result = undelete(cp1, "cm/pruned", code=1)
    pruner.wait()
    assert result["configmaps/pruned"]["action"] == "gone"
    assert "Argo CD's Application shop will delete configmap/pruned again" in result["notes"][-1]
