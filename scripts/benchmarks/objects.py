"""How long `undelete` and `history` take. Each function prints its own figures."""

import json
import time
from collections import defaultdict
from statistics import median

from harness import Api, Host, Lab, together
from harness.host import ADMIN

from . import fill, work
from .sides import Agent

OBJECTS = 500
REVISIONS = 100_000
WRITERS = 16
SIZES = (250, 2500)  # MiB


def fill_namespace(host: Host) -> None:
    api = Api(host.address, host.read(ADMIN), timeout=60)
    host.kubectl("create", "namespace", "shop")
    for n in range(OBJECTS):
        kind, field = ("secrets", "stringData") if n % 5 == 0 else ("configmaps", "data")
        body = {"metadata": {"name": f"item-{n}"}, field: {"text": f"line {n}\n" * 500}}
        api.request("POST", f"/api/v1/namespaces/shop/{kind}", body)


def undelete(lab: Lab, runs: int) -> None:
    """From the stream, and then a restore of the same database on a blank host."""
    host = lab.one_host(config={"backup": {"continuous": True}})
    fill.with_config_maps(host, work.CONFIG_MAPS)
    fill_namespace(host)
    host.await_stream()
    size, seconds, peaks = fill.database_size(host), [], []
    for _ in range(runs):
        host.agent("backup")
        host.kubectl("delete", "namespace", "shop")
        process = host.start_agent("undelete", "namespace/shop")
        peaks.append(process.peak_memory())
        seconds.append(process.wait().seconds)
        assert len(host.get("-n", "shop", "configmaps,secrets")["items"]) == OBJECTS + 1
    whole = work.restore(lab, Agent(), host, "restore").seconds
    took = median(seconds)
    print(f"undelete: {OBJECTS} objects of {size:.0f} MiB in {took:.1f} s ({min(seconds):.1f} to {max(seconds):.1f})")
    print(f"undelete: {took / whole:.2f} of a restore's {whole:.1f} s (target 1), in {max(peaks):.0f} MiB (target 64)")


def time_one_object(host: Host, name: str) -> dict[str, float]:
    """A ConfigMap is made, changed and deleted. etcd is then compacted, so only the stream has it."""
    made = host.kubectl("create", "configmap", name, "--from-literal=price=old", "-o=jsonpath={..resourceVersion}")
    patch = ("-p", '{"data": {"price": "new"}}', "-o=jsonpath={..resourceVersion}")
    changed = host.kubectl("patch", "configmap", name, *patch)
    host.kubectl("delete", "configmap", name)
    host.await_stream()
    host.etcdctl(
        "compact",
        "--physical",
        "--command-timeout=5m",
        str(json.loads(host.etcdctl("get", "none", "-w", "json"))["header"]["revision"]),
    )
    host.await_stream()
    shown = host.agent("history", "show", f"cm/{name}", "--at", made)
    compared = host.agent("history", "diff", f"cm/{name}", "--from", made, "--to", changed)
    undeleted = host.agent("undelete", f"cm/{name}")
    assert "price: old" in shown.stdout and "+  price: new" in compared.stdout
    assert host.get("configmap", name)["data"] == {"price": "new"}
    return {"history show": shown.seconds, "history diff": compared.seconds, "undelete": undeleted.seconds}


def one_object(lab: Lab, runs: int, sizes: tuple[int, ...] = SIZES, config_maps: int = work.CONFIG_MAPS) -> None:
    """Among the ConfigMaps of its own namespace, and then with the rest of the size in keys that are no objects."""
    host = lab.one_host(config={"backup": {"continuous": True}} | work.LARGE_QUOTA)
    fill.with_config_maps(host, config_maps)
    medians: dict[str, list[float]] = defaultdict(list)
    for size in sizes:
        fill.with_random_keys(host, size)
        host.await_stream(timeout=900)
        host.agent("backup", timeout=1800)
        samples = [time_one_object(host, f"one-{size}-{run}") for run in range(runs)]
        for command in samples[0]:
            medians[command].append(median(sample[command] for sample in samples))
    for command, (small, *_, large) in medians.items():
        print(f"{command} of one object: {small:.1f} s at {sizes[0]} MiB (target 3)")
        print(f"{command} of one object: {large:.1f} s at {sizes[-1]} MiB, or {large / small:.2f} times (target 1.5)")


def history(lab: Lab, runs: int) -> None:
    """Every revision is read, and its request is in the audit log."""
    host = lab.one_host(config={"backup": {"continuous": True}})
    host.await_stream()
    host.kubectl("create", "configmap", "needle")
    kubeconfig = host.read(ADMIN)

    def write(writer: int) -> None:
        api = Api(host.address, kubeconfig, timeout=60)
        api.write(f"hay-{writer}", {})
        for n in range(REVISIONS // WRITERS):
            body = {"metadata": {"name": f"hay-{writer}"}, "data": {"text": f"value {n} " * 50}}
            api.request("PUT", f"/api/v1/namespaces/default/configmaps/hay-{writer}", body)

    together(range(WRITERS), write)
    host.kubectl("delete", "configmap", "needle")
    host.await_stream()
    time.sleep(5)
    for arguments in (["cm/needle"], ["--deleted"], []):
        results = [host.agent("history", *arguments, "--output", "json") for _ in range(runs)]
        assert any(it["name"] == "needle" and it["user"] for it in json.loads(results[0].stdout)["changes"])
        assert arguments != ["cm/needle"] or len(results[0].json()["changes"]) == 2
        print(f"history {' '.join(arguments)}: {median(it.seconds for it in results):.1f} s (target 3)")
