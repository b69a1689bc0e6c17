"""Every host is destroyed at once, under load."""

import random
import time

import pytest
import repositories

from harness import together

CONNECTIONS, RATE = 20, 200


@pytest.mark.full
@pytest.mark.parametrize(("kind", "rounds"), [("sftp", 2), ("folder", 20), ("s3", 20)])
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
            cp1.sh("systemctl stop agent-serve")
            time.sleep(7)
        streamer = cp1.await_stream()["streamer"]
        lab.wait_for_endpoint()
        with lab.writer(cp1, CONNECTIONS, pause=CONNECTIONS / (RATE * 1.05)) as writer:
            time.sleep(chance.uniform(3, 6))
            now = time.monotonic()
            together(hosts, lambda host: host.wipe())
        rate = sum(now - 2 < when <= now for when in writer.times.values()) / 2
        together(hosts, lambda host: (host.boot(), prepare(host)))
        cp1.agent("restore")
        lab.wait_for_endpoint()
        losses.append(writer.seconds_lost())
        print(f"{kind}: {losses[-1]:.2f} s lost at {rate:.0f} writes a second, streamed by {streamer}", flush=True)
        cp1.kubectl("delete", "--raw", "/api/v1/namespaces/default/configmaps")
    assert max(losses) <= 1
