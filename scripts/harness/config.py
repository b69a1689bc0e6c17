"""The agent's config on lab hosts: examples/lab.yaml with overrides."""

from typing import Any

import yaml

from .paths import ROOT

Config = dict[str, Any]

IPV6_ONLY: Config = {
    "networking": {"podSubnet": "fd00:244::/56", "serviceSubnet": "fd00:96::/112"},
    "nodes": {f"cp{n}": {"address": f"fd77::1{n}"} for n in (1, 2, 3)},
}


# What hosts run when nothing may be compiled: a Kubernetes from conda-forge with Debian's etcd, and no CoreDNS.
PREBUILT: Config = {"etcd": {"imageTag": "3.5.16-0"}, "coreDNS": {"enabled": False}}


# Of the lab's S3 server.
S3_CREDENTIALS = {"AWS_ACCESS_KEY_ID": "lab-user", "AWS_SECRET_ACCESS_KEY": "lab-s3-secret"}


def example() -> Config:
    config: Config = yaml.safe_load((ROOT / "examples/lab.yaml").read_text())
    return config


def merged(base: Config, overrides: Config) -> Config:
    """Maps merge, anything else replaces, and `None` removes the key."""
    result = dict(base)
    for key, value in overrides.items():
        if value is None:
            result.pop(key, None)
        elif isinstance(value, dict) and isinstance(result.get(key), dict):
            result[key] = merged(result[key], value)
        else:
            result[key] = value
    return result
