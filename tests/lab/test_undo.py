"""What a restore says that it will undo, `--keep`, and the volumes that it protects. The tests share a cluster."""

import base64
import datetime
import json
import time

import pytest
import shop
from shop import apply, thing

from harness import eventually

pytestmark = pytest.mark.full
RBAC = "rbac.authorization.k8s.io"


@pytest.fixture(scope="module")
def cp1(module_lab):
    cp1 = module_lab.one_host(config={"backup": {"continuous": True}})
    cp1.await_stream()
    return cp1


def moment():
    time.sleep(1)
    now = datetime.datetime.now(datetime.UTC).isoformat()
    time.sleep(1)
    return now


def plan(host, *args):
    return host.agent("restore", "--replace", "--dry-run", "--output", "json", *args).json()["undo"]


def effects(findings):
    return {f"{it['effect']} {it['resource']}/{it['name']}" for it in findings}


def names(host, *args):
    return {it["metadata"]["name"] for it in host.get(*args)["items"]}


def volume(name, policy="Delete"):
    """Under /tmp, since Kubernetes reclaims no other host path."""
    made = shop.volume(name, policy)
    made["spec"]["hostPath"]["path"] = f"/tmp/volumes/{name}"
    return made


def bind(host, namespace, claim, name):
    apply(host, namespace, thing("PersistentVolumeClaim", claim, spec=shop.CLAIM | {"volumeName": name}))
    host.kubectl("wait", "-n", namespace, "--for=jsonpath={.status.phase}=Bound", f"pvc/{claim}", "--timeout=90s")


def binding(name, role):
    subjects = [{"kind": "User", "name": "intern", "apiGroup": RBAC}]
    reference = {"apiGroup": RBAC, "kind": "ClusterRole", "name": role}
    return thing("RoleBinding", name, f"{RBAC}/v1", subjects=subjects, roleRef=reference)


def secret(name, value):
    return thing("Secret", name, stringData={"password": value})


def password(host, namespace, name):
    return base64.b64decode(host.get("-n", namespace, "secret", name)["data"]["password"]).decode()


def role(*verbs):
    return thing("Role", "reader", f"{RBAC}/v1", rules=[{"apiGroups": [""], "resources": ["pods"], "verbs": verbs}])


@pytest.mark.minutes(4)
def test_the_plan_names_a_volume_a_job_and_a_binding_and_keep_spares_them(cp1):
    cp1.kubectl("create", "namespace", "shop")
    script = "echo ran >>/work/runs; until [ -e /work/go ]; do sleep 1; done"
    work = {"name": "work", "hostPath": {"path": "/var/lab/work", "type": "DirectoryOrCreate"}}
    job = shop.pod(script, restartPolicy="Never", volumes=[work], mounts=[{"name": "work", "mountPath": "/work"}])
    migrate = thing("Job", "migrate", "batch/v1", spec={"template": {"spec": job}})
    apply(cp1, "shop", migrate, binding("intern", "admin"), secret("db", "leaked"), role("get", "delete"))
    apply(cp1, "default", thing("ConfigMap", "prices", data={"value": "good"}))
    eventually(lambda: cp1.exists("/var/lab/work/runs"), "the Job to start", timeout=120)
    at = ("--at", moment())

    apply(cp1, "shop", volume("orders"), secret("db", "new"), role("get"))
    bind(cp1, "shop", "orders", "orders")
    claim = {"name": "data", "persistentVolumeClaim": {"claimName": "orders"}}
    script = "[ -e /data/file ] || echo order >/data/file; read line </data/file; echo $line; exec sleep infinity"
    till = shop.pod(script, volumes=[claim], mounts=[{"name": "data", "mountPath": "/data"}])
    apply(cp1, "shop", thing("Pod", "till", spec=till))
    cp1.write("/var/lab/work/go", "")
    cp1.kubectl("wait", "-n", "shop", "--for=condition=Complete", "job/migrate", "--timeout=120s")
    cp1.kubectl("wait", "-n", "shop", "--for=condition=Ready", "pod/till", "--timeout=120s")
    apply(cp1, "default", thing("ConfigMap", "prices", data={"value": "bad"}))
    cp1.kubectl("delete", "-n", "shop", "rolebinding/intern")

    undo = plan(cp1, *at)
    assert effects(undo["volumes"]) == {"orphaned persistentvolumes/orders"}
    assert "/tmp/volumes/orders" in undo["volumes"][0]["detail"]
    assert effects(undo["jobs"]) == {"runsAgain jobs/migrate"}
    assert effects(undo["pods"]) == {"ends pods/till"}
    assert effects(undo["access"]) == {"returns rolebindings/intern", "returns roles/reader"}
    assert effects(undo["secrets"]) == {"returns secrets/db"}
    assert {"resource": "configmaps", "removed": 0, "returned": 0, "reverted": 1} in undo["counts"]
    assert undo["unchecked"] == []
    shown, asked = cp1.agent("restore", "--replace", *at, "--dry-run"), cp1.agent("restore", "--replace", *at, code=3)
    print(shown.stdout)
    for words in ("persistentvolume/orders", "job/migrate -n shop", "User intern", "`delete pods`", "secret/db"):
        assert words in shown.stdout and words in asked.stderr.split("--yes")[0]
    assert "leaked" not in shown.output
    assert "names no object" in cp1.agent("restore", "--replace", *at, "--keep", "ns/shpo", "--yes", code=3).stderr
    assert "namespace/NAME" in cp1.agent("restore", "--replace", *at, "--keep", "shop", "--yes", code=2).stderr
    cp1.agent("restore", "--replace", "--keep", "ns/shop", code=2)

    uid = cp1.get("-n", "shop", "pod/till")["metadata"]["uid"]
    keep = ("--keep", "pv/orders,shop/pod/till", "--keep", "job/migrate", "--keep", "rolebinding/intern", "-n", "shop")
    cp1.agent("restore", "--replace", *at, *keep, "--yes")
    cp1.run_pod("controllers-work")
    time.sleep(20)
    assert cp1.get("configmap/prices")["data"] == {"value": "good"} and password(cp1, "shop", "db") == "leaked"
    assert cp1.get("pv/orders")["spec"]["persistentVolumeReclaimPolicy"] == "Delete"
    assert cp1.get("-n", "shop", "pvc/orders")["status"]["phase"] == "Bound"
    assert cp1.get("-n", "shop", "pod/till")["metadata"]["uid"] == uid
    assert cp1.sh("cat /tmp/volumes/orders/file /var/lab/work/runs").split() == ["order", "ran"]
    assert cp1.get("-n", "shop", "job/migrate")["status"]["succeeded"] == 1
    assert names(cp1, "-n", "shop", "rolebindings") == set()


def test_keep_finds_what_each_kind_needs_in_its_stored_form(cp1):
    at = ("--at", moment())
    cp1.kubectl("create", "namespace", "needs")
    spec = shop.pod("true", serviceAccountName="app", priorityClassName="high", imagePullSecrets=[{"name": "pull"}])
    spec |= {"runtimeClassName": "special", "nodeSelector": {"no": "node"}}
    spec["initContainers"] = [spec["containers"][0] | {"name": "init", "envFrom": [{"secretRef": {"name": "s1"}}]}]
    spec["containers"][0]["envFrom"] = [{"configMapRef": {"name": "c1"}}]
    spec["containers"][0]["env"] = [
        {"name": "A", "valueFrom": {"secretKeyRef": {"name": "s2", "key": "a"}}},
        {"name": "B", "valueFrom": {"configMapKeyRef": {"name": "c2", "key": "a"}}},
    ]
    spec["volumes"] = [
        {"name": "a", "secret": {"secretName": "s3"}},
        {"name": "b", "configMap": {"name": "c3"}},
        {"name": "c", "projected": {"sources": [{"secret": {"name": "s4"}}, {"configMap": {"name": "c4"}}]}},
    ]
    job = {"suspend": True, "template": {"spec": spec | {"restartPolicy": "Never"}}}
    claims = [{"metadata": {"name": "data"}, "spec": shop.CLAIM}]
    csi = thing("PersistentVolume", "csi", spec=shop.STORAGE | {"capacity": {"storage": "1Mi"}})
    csi["spec"]["csi"] = {"driver": "lab.test", "volumeHandle": "disk-7"}
    attached = {"attacher": "lab.test", "nodeName": "cp1", "source": {"persistentVolumeName": "csi"}}
    apply(
        cp1,
        "needs",
        thing("PriorityClass", "high", "scheduling.k8s.io/v1", value=1),
        thing("RuntimeClass", "special", "node.k8s.io/v1", handler="special"),
        thing("ServiceAccount", "app"),
        *(secret(name, "x") for name in ("pull", "s1", "s2", "s3", "s4", "unused")),
        *(thing("ConfigMap", f"c{n}") for n in range(1, 5)),
        csi,
        thing("VolumeAttachment", "attached", "storage.k8s.io/v1", spec=attached),
        thing("PersistentVolumeClaim", "data-db-0", spec=shop.CLAIM | {"volumeName": "csi"}),
        shop.workload("Deployment", "web", spec, replicas=0),
        shop.workload("DaemonSet", "logs", spec),
        shop.workload("StatefulSet", "db", spec, replicas=0, volumeClaimTemplates=claims),
        thing("CronJob", "report", "batch/v1", spec={"schedule": "0 0 1 1 *", "jobTemplate": {"spec": job}}),
        thing("Service", "web", spec={"clusterIP": "10.96.0.77", "ports": [{"port": 80}]}),
    )
    needed = {"needs", "app", "high", "special", "pull"} | {f"{kind}{n}" for kind in "sc" for n in range(1, 5)}
    for selector, expected in [
        ("deploy/web", needed),
        ("ds/logs", needed),
        ("cronjob/report", needed),
        ("sts/db", needed | {"data-db-0", "csi", "attached"}),
        ("svc/web", {"10.96.0.77"}),
    ]:
        undo = plan(cp1, *at, "--keep", f"needs/{selector}")
        kept = {it["name"] for it in undo["kept"]}
        assert expected <= kept and "unused" not in kept, selector
    assert "lab.test:disk-7" in undo["volumes"][0]["detail"]

    port = {"type": "NodePort", "ports": [{"port": 80, "nodePort": 30077}]}
    apply(cp1, "default", thing("Service", "first", spec=port))
    at = ("--at", moment())
    cp1.kubectl("delete", "service/first")
    apply(cp1, "needs", thing("Service", "second", spec=port))
    refusal = cp1.agent("restore", "--replace", *at, "--keep", "ns/needs", "--yes", code=3).stderr
    assert "the node port 30077" in refusal and "--keep default/service/first" in refusal


@pytest.mark.minutes(5)
def test_rescued_volumes_are_not_reclaimed_and_keep_survives_a_rotation_and_kills(module_lab, cp1):
    cp1.kubectl("create", "namespace", "bank")
    apply(cp1, "default", volume("rescued"), volume("untouched"), volume("spare"), secret("goes-back", "old"))
    for name in ("rescued", "untouched"):
        bind(cp1, "default", name, name)
    cp1.kubectl("patch", "pvc/rescued", "-p", '{"metadata": {"finalizers": ["lab.test/hold"]}}')
    cp1.kubectl("delete", "pvc/rescued", "--wait=false")
    at = ("--at", moment())

    cp1.kubectl("patch", "pv/rescued", "-p", '{"spec": {"persistentVolumeReclaimPolicy": "Retain"}}')
    bind(cp1, "default", "later", "spare")
    assert "kubeconfigs" not in cp1.agent("rotate", "encryption", "--yes", timeout=600).stdout
    cp1.agent("rotate", "finish", "--yes", timeout=600)
    apply(cp1, "bank", secret("key", "after the rotation"))
    apply(cp1, "default", secret("goes-back", "new"))
    cp1.await_stream()
    undo = plan(cp1, *at)
    assert effects(undo["secrets"]) == {"returns secrets/goes-back"} and undo["unchecked"] == []
    assert effects(undo["volumes"]) == {
        "retained persistentvolumes/rescued",
        "retained persistentvolumes/spare",
        "reserved persistentvolumes/spare",
    }
    restore = ("restore", *at, "--keep", "namespace/bank", "--yes", "--output", "json")
    assert "Drop --old-keys" in cp1.agent(*restore, "--replace", "--old-keys", code=3).stderr

    module_lab.replace(cp1)
    for step in ("unpack-snapshot", "swap"):
        run = cp1.start_agent(*restore)
        run.wait_step(step)
        run.kill()
    journal = json.loads(cp1.read("/var/lib/controlplane-agent/journal.json"))
    assert journal["intent"]["restore"]["restoring"]["keep"] == ["namespace/bank"]
    cp1.agent("up", timeout=600)
    module_lab.wait_for_endpoint()
    assert [password(cp1, "bank", "key"), password(cp1, "default", "goes-back")] == ["after the rotation", "old"]
    cp1.kubectl("patch", "pvc/rescued", "-p", '{"metadata": {"finalizers": null}}')
    cp1.kubectl("wait", "--for=jsonpath={.status.phase}=Released", "pv/rescued", "--timeout=120s")
    bind(cp1, "default", "later", "spare")
    volumes = {it["metadata"]["name"]: it for it in cp1.get("pv")["items"]}
    policies = [volumes[name]["spec"]["persistentVolumeReclaimPolicy"] for name in ("rescued", "spare", "untouched")]
    assert policies == ["Retain", "Retain", "Delete"]
    assert volumes["rescued"]["metadata"]["annotations"]["controlplane-agent/reclaim-policy-before-restore"] == "Delete"
    assert volumes["rescued"]["spec"]["hostPath"]["path"] == "/tmp/volumes/rescued"
