"""Things that go wrong with a cluster."""

import json

from harness import eventually
from harness.host import ETCD_PKI


def raise_alarm(host, alarm, member):
    """By the call that etcd's own checks make."""
    [number] = [found["ID"] for found in host.members() if found["name"] == member]
    tls = f"--cacert {ETCD_PKI}/ca.crt --cert {ETCD_PKI}/server.crt --key {ETCD_PKI}/server.key"
    body = json.dumps({"action": "ACTIVATE", "alarm": alarm, "memberID": str(number)})
    host.sh(f"curl -fsS {tls} https://127.0.0.1:2379/v3/maintenance/alarm -d '{body}'")
    assert alarm in host.etcdctl("alarm", "list")


def fill_quota(host):
    """With history, so that compacting frees it."""
    put = " ".join([*host.etcdctl_command, "put", "filler"])
    host.sh(f"for _ in $(seq 200); do head -c 750000 /dev/urandom | base64 | {put} || break; done")
    eventually(lambda: "NOSPACE" in host.etcdctl("alarm", "list"), "the alarm")


def add_dead_webhook(host):
    """It blocks every write that a webhook can. Its Service does not exist, so nothing is dialled."""
    rule = {"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["*"], "resources": ["*/*"]}
    webhook = {
        "name": "policy.lab.test",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "failurePolicy": "Fail",
        "clientConfig": {"service": {"namespace": "policy", "name": "webhook"}},
        "rules": [rule],
    }
    kind = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration"}
    host.kubectl("create", "-f", "-", stdin=json.dumps(kind | {"metadata": {"name": "policy"}, "webhooks": [webhook]}))
