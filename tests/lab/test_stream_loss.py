"""Every host is destroyed at once, under load."""

import random
import time

import pytest
import repositories

from harness import eventually, together
from harness.api import EtcdApi

# Three API servers on two cores take about 100 writes a second, so most go straight to etcd.
CONNECTIONS, RATE = 20, 200


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "rounds"),
    [
        pytest.param(kind, rounds, marks=pytest.mark.minutes(rounds))
        for kind, rounds in {"sftp": 2, "folder": 20, "s3": 20}.items()
    ],
)
def test_at_most_one_second_of_writes_is_lost(lab, kind, rounds):
    hosts = cp1, *others = lab.up("cp1", "cp2", "cp3")
    backup, prepare = getattr(repositories, kind)(lab)
    for host in hosts:
        host.configure({"backup": backup | {"continuous": True}})
        prepare(host)
    cp1.agent("backup", "init")
    cp1.agent("bootstrap")
    cp1.await_stream()
    chance, losses = random.Random(kind), []
    for _ in range(rounds):
        together(others, lambda host: host.agent("join"))
        if chance.random() < 0.5:
            cp1.sh("systemctl stop agent-streamer")
            eventually(lambda: cp1.await_stream()["streamer"] != "cp1", "another host to stream")
        streamer = cp1.await_stream()["streamer"]
        lab.wait_for_endpoint()
        with lab.writer(cp1, 3) as to_api, lab.etcd_writer(cp1, CONNECTIONS, CONNECTIONS / RATE) as to_etcd:
            time.sleep(chance.uniform(3, 6))
            now = time.monotonic()
            together(hosts, lambda host: host.wipe())
        rate = sum(now - 2 < when <= now for writer in (to_api, to_etcd) for when in writer.times.values()) / 2
        together(hosts, lambda host: (host.boot(), prepare(host)))
        cp1.agent("restore")
        lab.wait_for_endpoint()
        losses.append(max(to_api.seconds_lost(), to_etcd.seconds_lost()))
        print(f"{kind}: {losses[-1]:.2f} s lost at {rate:.0f} writes a second, streamed by {streamer}", flush=True)
        cp1.etcdctl("del", "--prefix", EtcdApi.PREFIX)
    assert max(losses) <= 1
