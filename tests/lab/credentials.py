"""Credentials that a rotation must retire, and a pod that depends on the cluster's keys."""

import base64
import json
import shlex

from harness import eventually
from harness.host import ADMIN, ETCD_PKI

LOADER = "/lib64/ld-linux-x86-64.so.2"
# The proxy reads the CA once and its token each minute, as any long-lived client-go does. kubectl reads both each time.
CALLER = """/host/kubectl proxy --port=8001 >/dev/null &
until wget -qO /dev/null 127.0.0.1:8001/api 2>/dev/null; do sleep 1; done
while sleep 1; do
  kept=$(/host/kubectl --server=http://127.0.0.1:8001 get --raw /api 2>&1 >/dev/null)
  fresh=$(/host/kubectl get --raw /api 2>&1 >/dev/null)
  if [ -z "$kept$fresh" ]; then echo ok; else echo "$(date +%T) failed: kept: $kept; fresh: $fresh"; fi
done"""


def start_caller(host, node):
    files = {"kubectl": ("/host/kubectl", "$(command -v kubectl)"), "loader": (LOADER, LOADER)}
    container = {
        "name": "main",
        "image": "registry.k8s.io/pause:3.10",
        "command": ["/bin/sh", "-c", CALLER],
        "volumeMounts": [{"name": name, "mountPath": inside} for name, (inside, _) in files.items()],
    }
    volumes = [
        {"name": name, "hostPath": {"path": node.sh(f"readlink -f {path}")}} for name, (_, path) in files.items()
    ]
    spec = {"nodeName": node.name, "containers": [container], "volumes": volumes, "terminationGracePeriodSeconds": 0}
    pod = json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "caller"}, "spec": spec})
    eventually(lambda: host.kubectl("apply", "-f", "-", stdin=pod), "the default service account")
    eventually(lambda: "ok" in host.kubectl("logs", "caller").splitlines(), "the pod to reach the API")


def caller_failures(host):
    """After it has made more calls."""
    before = len(host.kubectl("logs", "caller").splitlines())
    eventually(lambda: len(host.kubectl("logs", "caller").splitlines()) > before + 3, "more calls")
    return [line for line in host.kubectl("logs", "caller").splitlines() if line != "ok"]


class Stolen:
    """Copies of an admin's certificate, a token and an etcd client's certificate."""

    def __init__(self, host):
        self.host = host
        host.sh(f"rm -rf /root/stolen; mkdir /root/stolen; cp {ADMIN} {ETCD_PKI}/healthcheck-client.* /root/stolen")
        self.token = eventually(lambda: host.kubectl("create", "token", "default", "--duration=2h"), "a token")

    def accepted_by(self, server):
        """Each on a new connection, by a client that trusts any server."""
        kubectl = f"kubectl --server=https://{server.address}:6443 --insecure-skip-tls-verify"
        etcd = "--cert=/root/stolen/healthcheck-client.crt --key=/root/stolen/healthcheck-client.key"
        commands = {
            "admin": f"{kubectl} --kubeconfig=/root/stolen/admin.conf get --raw /api",
            "token": f"{kubectl} --kubeconfig=/dev/null --token={shlex.quote(self.token)} get --raw /api",
            "etcd": f"etcdctl --endpoints=https://{server.address}:2379 --insecure-skip-tls-verify {etcd} get /none",
        }
        return {name for name, command in commands.items() if self.host.run("sh", "-c", command, code=None).code == 0}


ALL = {"admin", "token", "etcd"}


def stored_prefix(host, secret):
    """The provider and the key with which etcd holds it, or `plain`."""
    stored = json.loads(host.etcdctl("get", "-w", "json", f"/registry/secrets/default/{secret}"))["kvs"][0]["value"]
    parts = base64.b64decode(stored).split(b":")
    return b":".join(parts[2:5:2]).decode() if parts[:2] == [b"k8s", b"enc"] else "plain"


def make_secret(host, name):
    eventually(lambda: host.kubectl("create", "secret", "generic", name, f"--from-literal=name={name}", local=True))


def read_secret(host, name):
    return host.kubectl("get", "secret", name, "-o", "go-template={{.data.name | base64decode}}", local=True)
