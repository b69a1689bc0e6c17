"""Clusters that the agent did not make."""

import yaml

from benchmarks.sides import Baseline
from harness.host import CONFIG

BACKUP = {"repository": "/lab/share/repo", "passwordFile": "/lab/share/password"}


def stock_cluster(lab, *names, **options):
    """By stock kubeadm, on hosts that have the agent but no config."""
    hosts = lab.up(*names, **options)
    for host in hosts:
        host.run("rm", CONFIG)
        Baseline().prepare(host)
    Baseline().form(hosts)
    return hosts


def manifest_path(name):
    return f"/etc/kubernetes/manifests/{name}.yaml"


def config_of(host):
    return yaml.safe_load(host.read(CONFIG))


def give_config(host, config, **more):
    host.config = config
    host.configure(more)
