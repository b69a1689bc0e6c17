"""Things that go wrong with a cluster."""

import json
import os
import re
import secrets
from contextlib import contextmanager

from harness import eventually
from harness.host import ETCD_PKI
from harness.paths import STATE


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


def database(host):
    return STATE / "hosts" / host.name / "var/lib/etcd/member/snap/db"


def overwrite(host, marker, change):
    """In place, wherever the database has those bytes. `change` gets each offset, and gives an offset and new bytes."""
    with database(host).open("r+b") as file:
        offsets = [found.start() for found in re.finditer(re.escape(marker), file.read())]
        assert offsets
        for offset, content in map(change, offsets):
            os.pwrite(file.fileno(), content, offset)


def plant(hosts):
    """A value on a page of its own, which later writes leave where it is."""
    marker = secrets.token_hex(16).encode()
    for key, value in [("before", "x" * 9000), ("planted", marker.decode()), ("after", "x" * 9000)] * 2:
        hosts[0].etcdctl("put", f"/lab/{key}", value)
    eventually(lambda: all(marker in database(host).read_bytes() for host in hosts), "the value to be stored")
    return marker


def alter_value(host, marker, byte=b"!"):
    overwrite(host, marker, lambda offset: (offset, byte))


def zero_page(host, marker):
    with etcd_killed(host):
        overwrite(host, marker, lambda offset: (offset // 4096 * 4096, bytes(4096)))


def cut_log(host, _marker):
    with etcd_killed(host):
        log = max(database(host).parent.parent.glob("wal/*.wal"))
        os.truncate(log, len(log.read_bytes().rstrip(b"\0")) // 2)


@contextmanager
def etcd_killed(host):
    host.sh("systemctl stop kubelet; pkill -KILL -x etcd")
    yield
    host.sh("systemctl start kubelet")
