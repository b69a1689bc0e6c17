"""Workloads that show whether DNS and Services work across hosts."""

import json

from harness import eventually


def serve(host, name, node):
    """A Service whose one pod, on that node, answers with the Service's name."""
    script = f"echo {name} >/index.html; exec httpd -f -p 8080 -h /"
    container = {"name": "main", "image": "registry.k8s.io/pause:3.10", "command": ["/bin/sh", "-c", script]}
    spec = {"nodeName": node.name, "containers": [container], "terminationGracePeriodSeconds": 0}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": {"app": name}}, "spec": spec}
    host.kubectl("create", "-f", "-", stdin=json.dumps(pod))
    host.kubectl("expose", "pod", name, "--port=80", "--target-port=8080")


def assert_reaches(host, pod, service):
    fetch = ("exec", pod, "--", "wget", "-qO-", "-T3", f"http://{service}.default.svc.cluster.local")
    assert eventually(lambda: host.kubectl(*fetch), f"{pod} to reach {service}", timeout=180) == service


def dns_nodes(host):
    """The node of each replica of CoreDNS, once all are up to date and ready."""
    host.kubectl("rollout", "status", "-n", "kube-system", "deployment/coredns", "--timeout=120s")
    pods = host.get("pods", "-n", "kube-system", "-l", "k8s-app=kube-dns")["items"]
    return sorted(pod["spec"]["nodeName"] for pod in pods if "deletionTimestamp" not in pod["metadata"])


def image_tag(host, workload):
    pod = host.get("-n", "kube-system", workload)["spec"]["template"]["spec"]
    return pod["containers"][0]["image"].rpartition(":")[2]
