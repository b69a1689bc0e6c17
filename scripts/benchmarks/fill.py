"""Data for a cluster to back up."""

import base64
import json
import os
import shlex

from harness import Api, Host, together
from harness.host import ADMIN

WRITERS = 8
VALUE_BYTES = 1 << 20


def with_config_maps(host: Host, count: int) -> None:
    """About 12 KiB of database each: half text that compresses, half that does not."""
    kubeconfig = host.read(ADMIN)

    def write(first: int) -> None:
        api = Api(host.address, kubeconfig, timeout=60)
        for n in range(first, count, WRITERS):
            settings = json.dumps({f"setting-{i}": f"value {i * n % 977} of service {n}" for i in range(120)})
            api.write(f"fill-{n}", {"settings": settings, "blob": base64.b64encode(os.urandom(3750)).decode()})

    together(range(WRITERS), write)


def with_random_keys(host: Host, mebibytes: int) -> None:
    """Straight into etcd, beside Kubernetes' keys, which is much faster."""
    etcdctl = shlex.join([*host.etcdctl_command, "--command-timeout=60s"])
    # The database grows by more than the values.
    while (missing := mebibytes - round(database_size(host))) > 8:
        put = f"head -c {VALUE_BYTES} /dev/urandom | {etcdctl} put /fill/{mebibytes}-{missing}-$0 >/dev/null"
        host.sh(f"seq {missing * 2 // 3} | xargs -n 1 -P 4 sh -c {shlex.quote(put)}", timeout=1800)


def database_size(host: Host) -> float:
    """In MiB."""
    return int(json.loads(host.etcdctl("endpoint", "status", "-w", "json"))[0]["Status"]["dbSize"]) / 2**20
