"""The real metrics-server: an aggregated API server that also verifies the kubelets' certificates."""

import json
import ssl
from contextlib import closing
from http.client import HTTPSConnection

from shop import thing

from harness import SHARE, eventually
from harness.api import lab_network
from harness.process import lab_command

PART = "metrics-server-0.8.1"
NAME, PORT = "metrics-server", 4443
NODES = "/apis/metrics.k8s.io/v1beta1/nodes"


def objects(node):
    flags = [f"--secure-port={PORT}", "--cert-dir=/tmp", "--metric-resolution=10s", "--kubelet-request-timeout=5s"]
    container = {
        "name": "main",
        "image": "registry.k8s.io/pause:3.10",
        "command": [f"/host/{NAME}", *flags, "--kubelet-preferred-address-types=InternalIP"],
        "volumeMounts": [{"name": "bin", "mountPath": "/host"}, {"name": "tmp", "mountPath": "/tmp"}],
    }
    volumes = [{"name": "bin", "hostPath": {"path": f"/lab/programs/{PART}/bin"}}, {"name": "tmp", "emptyDir": {}}]
    pod = {"nodeName": node.name, "hostNetwork": True, "serviceAccountName": NAME, "volumes": volumes}
    rights = {
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "cluster-admin"},
        "subjects": [{"kind": "ServiceAccount", "name": NAME, "namespace": "default"}],
    }
    api = {"group": "metrics.k8s.io", "version": "v1beta1", "groupPriorityMinimum": 100, "versionPriority": 100}
    api |= {"service": {"name": NAME, "namespace": "default"}, "insecureSkipTLSVerify": True}
    return [
        thing("ServiceAccount", NAME),
        thing("ClusterRoleBinding", NAME, "rbac.authorization.k8s.io/v1", **rights),
        thing("Pod", NAME, metadata={"labels": {"app": NAME}}, spec=pod | {"containers": [container]}),
        thing("Service", NAME, spec={"selector": {"app": NAME}, "ports": [{"port": 443, "targetPort": PORT}]}),
        thing("APIService", "v1beta1.metrics.k8s.io", "apiregistration.k8s.io/v1", spec=api),
    ]


def install(host, node):
    lab_command("setup", PART)
    host.kubectl("apply", "-f", "-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects(node)}))
    await_new_samples(host)


def await_new_samples(host):
    """Of every Node, through the API server."""
    now, count = host.sh("date -u +%FT%TZ"), len(host.ready_nodes())

    def are_there():
        samples = json.loads(host.kubectl("get", "--raw", NODES))["items"]
        return len([sample for sample in samples if sample["timestamp"] >= now]) == count

    eventually(are_there, "new samples of every Node", timeout=180)


def steal_front_proxy_certificate(host):
    (SHARE / "front-proxy.pem").write_text(host.sh("cd /etc/kubernetes/pki; cat front-proxy-client.{crt,key}"))


def status_for_thief(node):
    """With the stolen certificate, anybody can be named in a header."""
    context = ssl.create_default_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.load_cert_chain(SHARE / "front-proxy.pem")
    with lab_network(), closing(HTTPSConnection(node.address, PORT, timeout=10, context=context)) as connection:
        connection.request("GET", NODES, headers={"X-Remote-User": "thief", "X-Remote-Group": "system:masters"})
        return connection.getresponse().status
