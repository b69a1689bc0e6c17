"""A namespace with one of everything that is hard to bring back."""

import json
import time
from pathlib import Path

import yaml

from harness import eventually
from harness.host import ADMIN

HERE = Path(__file__).parent
CRD = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: tills.lab.test}
spec:
  group: lab.test
  scope: Namespaced
  names: {kind: Till, plural: tills, shortNames: [tl]}
  versions:
  - name: v1beta1
    served: true
    storage: true
    schema: &any {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
  - {name: v1, served: true, storage: false, schema: *any}
"""


def pod(script, **more):
    container = {"name": "main", "image": "registry.k8s.io/pause:3.10", "command": ["/bin/sh", "-c", script]}
    container |= {"volumeMounts": more.pop("mounts", [])}
    return {
        "containers": [container],
        "tolerations": [{"operator": "Exists"}],
        "terminationGracePeriodSeconds": 0,
    } | more


def thing(kind, name, api_version="v1", metadata=None, **fields):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name} | (metadata or {})} | fields


def workload(kind, name, spec, **more):
    labels = {"app": name}
    template = {"metadata": {"labels": labels}, "spec": spec}
    spec = {"selector": {"matchLabels": labels}, "template": template} | more
    return thing(kind, name, "apps/v1", {"labels": labels}, spec=spec)


STORAGE = {"accessModes": ["ReadWriteOnce"], "storageClassName": "local"}
CLAIM = STORAGE | {"resources": {"requests": {"storage": "1Mi"}}}


def volume(name, policy):
    path = {"path": f"/var/lab/{name}", "type": "DirectoryOrCreate"}
    spec = STORAGE | {"capacity": {"storage": "1Mi"}, "hostPath": path, "persistentVolumeReclaimPolicy": policy}
    return thing("PersistentVolume", name, spec=spec)


def apply(host, namespace, *objects):
    host.kubectl("apply", "--server-side", "-n", namespace, "-f", "-", stdin=yaml.safe_dump_all(objects))


def owned_by(host, namespace, what):
    owner = host.get("-n", namespace, what)
    reference = {key: owner[key] for key in ("apiVersion", "kind")} | {"controller": True}
    return {"ownerReferences": [reference | {key: owner["metadata"][key] for key in ("name", "uid")}]}


def helm(host, namespace, *args):
    return host.run("helm", f"--kubeconfig={ADMIN}", "-n", namespace, *args).stdout


def define_tills(host):
    host.kubectl("apply", "-f", "-", stdin=CRD)
    eventually(lambda: host.get("tills", "-A"), "the CRD")


def build(host, name):
    define_tills(host)
    host.kubectl("create", "namespace", name)
    host.write("/root/chart/Chart.yaml", "{apiVersion: v2, name: web, version: 1.0.0}")
    settings = thing("ConfigMap", "settings", data={"colour": "{{ .Values.colour }}"})
    web = workload("Deployment", "web", pod("exec sleep infinity"))
    host.write("/root/chart/templates/all.yaml", json.dumps(settings) + "\n---\n" + json.dumps(web))
    helm(host, name, "install", "web", "/root/chart", "--set=colour=red")

    keep = "[ -e /data/file ] || echo $POD_UID >/data/file; read line </data/file; echo $line; exec sleep infinity"
    database = pod(keep, mounts=[{"name": "data", "mountPath": "/data"}])
    database["containers"][0]["env"] = [{"name": "POD_UID", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}}]
    claims = {"volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": CLAIM}]}
    subject = {"kind": "ServiceAccount", "name": "default", "namespace": name}
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "a: reader"}
    rules = [{"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]}]
    apply(
        host,
        name,
        volume(name, "Retain"),
        workload(
            "StatefulSet", "db", database, persistentVolumeClaimRetentionPolicy={"whenDeleted": "Delete"}, **claims
        ),
        thing("Service", "web", spec={"type": "NodePort", "selector": {"app": "web"}, "ports": [{"port": 80}]}),
        thing("ServiceAccount", "default", imagePullSecrets=[{"name": "registry"}]),
        thing("Role", "a: reader", "rbac.authorization.k8s.io/v1", rules=rules),
        thing("RoleBinding", "reader", "rbac.authorization.k8s.io/v1", subjects=[subject], roleRef=role),
        thing("Job", "migrate", "batch/v1", spec={"template": {"spec": pod("true", restartPolicy="Never")}}),
        thing("Till", "one", "lab.test/v1", spec={"cash": 12345678901234567, "open": "on", "code": "0755"}),
    )
    owner = owned_by(host, name, "till/one")
    password = thing("Secret", "password", metadata=owner, stringData={"password": "hunter2"})
    apply(host, name, thing("Till", "drawer", "lab.test/v1", owner), password)
    host.kubectl("wait", "-n", name, "--for=condition=Complete", "job/migrate", "--timeout=120s")
    await_pods(host, name)


def await_pods(host, name):
    for what in ("deployment/web", "statefulset/db"):
        host.kubectl("rollout", "status", "-n", name, what, "--timeout=120s")


def facts(host, name):
    """What must be the same after an undelete."""
    kinds = "configmaps,secrets,serviceaccounts,roles,rolebindings,services,pvc,deployments,statefulsets,tills"
    # From 1.34 a template's empty creationTimestamp is left out.
    printed = host.kubectl("get", "-o", "json", "-n", name, kinds)
    objects = json.loads(printed, object_hook=lambda it: {key: it[key] for key in it if it[key] is not None})["items"]
    names = {it["metadata"]["uid"]: it["metadata"]["name"] for it in objects}
    found = {"data": eventually(lambda: host.kubectl("logs", "-n", name, "db-0"), "the logs of db-0")}
    for it in objects:
        metadata = it.pop("metadata")
        it.pop("status", None)
        owners = [names[owner["uid"]] for owner in metadata.get("ownerReferences", [])]
        found[f"{it['kind']}/{metadata['name']}"] = (it, metadata.get("labels"), owners)
    return found


def delete_and_bring_back(host, name, watch_seconds):
    before = facts(host, name)
    host.kubectl("delete", "namespace", name)
    host.kubectl("create", "configmap", f"after-{name}")
    result = host.agent("undelete", f"namespace/{name}")
    await_pods(host, name)
    time.sleep(watch_seconds)
    eventually(lambda: facts(host, name), "the owners")
    assert facts(host, name) == before
    assert host.get("-n", name, "jobs")["items"] == []
    assert "hunter2" not in result.output and "it had finished" in result.stdout
    host.get("configmap", f"after-{name}")
    assert host.sh("ls /var/lib/controlplane-agent/staging") == ""
    return result
