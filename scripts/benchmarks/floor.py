"""What the programs need when they are started by hand: every file is made beforehand, and nothing is checked."""

import shlex
import time
from collections.abc import Iterator

from harness import Host, Lab, eventually, together

from . import fill
from .sides import NEW, OLD, Baseline
from .work import BACKUPS, LARGE, THREE, Sample, boot, filled_host, settle, until_ready

MANIFESTS = "/etc/kubernetes/manifests"
RESTIC = "restic --quiet --no-cache --password-file /lab/share/password --repo"
SNAPSHOT = "/var/tmp/snapshot"


def stop(host: Host, programs: str = "etcd|kube-.*|pause") -> None:
    host.sh(f"systemctl stop kubelet; pkill -KILL -x '{programs}'")


def start(hosts: list[Host]) -> float:
    return until_ready(hosts, lambda: together(hosts, lambda host: host.run("systemctl", "start", "kubelet")))


def start_afresh(hosts: list[Host]) -> float:
    """With the keys and manifests of a cluster that has run, and no data."""
    members = ",".join(f"{host.name}=https://{host.address}:2380" for host in hosts)
    together(hosts, stop)
    time.sleep(1)  # for the runtime to clean up
    for host in hosts:
        edit = f"/--initial-cluster-state=/d; s|--initial-cluster=.*|--initial-cluster={members}|"
        host.sh(f"rm -r /var/lib/etcd/member; sed -i {shlex.quote(edit)} {MANIFESTS}/etcd.yaml")
    return start(hosts)


def bootstrap(lab: Lab) -> Iterator[Sample]:
    hosts = boot(lab, Baseline(), "cp1")
    Baseline().bootstrap(hosts[0])
    yield Sample("bootstrap", start_afresh(hosts))


def three_hosts(lab: Lab) -> Iterator[Sample]:
    """The upgrade goes host by host with no drain and no backup, and etcd keeps running."""
    hosts = boot(lab, Baseline(), *THREE, images=[f"kubernetes-{NEW}"])
    Baseline().form(hosts)
    settle(hosts[0])
    upgrading = 0.0
    for host in hosts:

        def replace(host: Host = host) -> None:
            stop(host, "kube-(apiserver|controller|scheduler)")
            host.sh(f"sed -i s/:v{OLD}/:v{NEW}/ {MANIFESTS}/kube-*.yaml; systemctl start kubelet")

        upgrading += until_ready([host], replace)
        assert f'"v{NEW}"' in host.kubectl("get", "--raw", "/version", local=True)
    yield Sample("up", start_afresh(hosts))
    yield Sample("upgrade", upgrading)


def backup_and_restore(lab: Lab) -> Iterator[Sample]:
    yield from backups_and_restore(side := Baseline(), filled_host(lab, side), "")


def large_backup_and_restore(lab: Lab) -> Iterator[Sample]:
    fill.with_random_keys(host := filled_host(lab, side := Baseline()), LARGE)
    yield from backups_and_restore(side, host, "-large")


def backups_and_restore(side: Baseline, host: Host, suffix: str) -> Iterator[Sample]:
    save = shlex.join([*host.etcdctl_command, "snapshot", "save", SNAPSHOT])
    for number in range(BACKUPS):
        side.new_repository([host], f"/lab/share/repo{suffix}-{number}")
        began = time.monotonic()
        host.sh(f"{save} && {RESTIC} {side.repository} backup {SNAPSHOT}")
        yield Sample(f"backup{suffix}", time.monotonic() - began)
        if number < BACKUPS - 1:
            host.sh(f"rm -r {side.repository}")
    stop(host)
    host.sh(f"rm -r /var/lib/etcd {SNAPSHOT}")
    peer = f"https://{host.address}:2380"
    member = f"--name {host.name} --initial-advertise-peer-urls {peer} --initial-cluster {host.name}={peer}"
    began = time.monotonic()
    host.sh(f"{RESTIC} {side.repository} restore latest --no-lock --target /")
    host.sh(f"etcdutl snapshot restore {SNAPSHOT} --data-dir /var/lib/etcd {member} && systemctl start kubelet")
    eventually(host.api_ready, "the API server", timeout=240, every=0.05)
    yield Sample(f"restore{suffix}", time.monotonic() - began)
