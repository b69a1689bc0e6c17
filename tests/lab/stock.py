"""Clusters that the agent did not make."""

import yaml

from benchmarks.sides import Baseline
from harness import eventually
from harness.host import CONFIG

BACKUP = {"repository": "/lab/share/repo", "passwordFile": "/lab/share/password"}


def stock_cluster(lab, *names, **options):
    """By stock kubeadm, on hosts that have the agent but no config."""
    hosts = lab.up(*names, **options)
    for host in hosts:
        host.run("rm", CONFIG)
        Baseline().prepare(host)
    Baseline().form(hosts)
    # kubeadm ends by restarting the kubelet, which never acts on a manifest that is edited while it starts.
    eventually(lambda: hosts[0].sh("pgrep -x kube-proxy"), "the kubelet to run a pod from the API server")
    return hosts


def manifest_path(name):
    return f"/etc/kubernetes/manifests/{name}.yaml"


def config_of(host):
    return yaml.safe_load(host.read(CONFIG))


def give_config(host, config, **more):
    host.config = config
    host.configure(more)
