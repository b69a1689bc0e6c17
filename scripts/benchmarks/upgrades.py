"""What the rehearsal of an upgrade costs, and what clients see when an upgrade restarts etcd."""

from statistics import median

from harness import DRAINING, Lab

from . import fill
from .sides import NEW, NEW_KUBEADM, OLD, Agent
from .work import CONFIG_MAPS, LARGE, LARGE_QUOTA, THREE, settle


def rehearsal(lab: Lab, runs: int) -> None:
    host = lab.one_host(version=OLD, images=[f"kubernetes-{NEW}"], config=LARGE_QUOTA)
    host.configure({"kubernetesVersion": f"v{NEW}"})
    for grow, amount in ((fill.with_config_maps, CONFIG_MAPS), (fill.with_random_keys, LARGE)):
        grow(host, amount)
        results = [
            host.agent("upgrade", "--rehearse", "--kubeadm", NEW_KUBEADM, "-o=json", timeout=900) for _ in range(runs)
        ]
        seconds = median(result.seconds for result in results)
        peak = max(result.json()["peakMemoryBytes"] for result in results) >> 20
        size, objects = fill.database_size(host), results[0].json()["objects"]
        print(f"rehearsal of {size:.0f} MiB with {objects} objects: {seconds:.1f} s (n={runs}), and {peak} MiB")


def etcd_restart(lab: Lab, runs: int) -> None:
    hosts = lab.up(*THREE, version=OLD)
    Agent().new_repository(hosts, "/lab/share/repo")
    Agent().form(hosts)
    settle(hosts[0])
    for run in range(runs):
        for host in hosts:
            host.configure({"etcd": {"extraArgs": {"max-wals": str(6 + run)}}})
        with lab.client_go_writer(hosts[0], DRAINING) as writer:
            for host in hosts:
                host.agent("upgrade")
        writer.assert_none_lost()
        total = len(writer.acknowledged) + len(writer.failures)
        print(f"every member restarted: {len(writer.failures)} of {total} writes failed", *writer.failures, sep="\n  ")
