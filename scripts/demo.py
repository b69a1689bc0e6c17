"""Build a three-host cluster, destroy every disk, and bring the cluster back with the writes of its last seconds."""

import argparse
import base64
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from harness import ROOT, Host, Lab


@contextmanager
def step(title: str) -> Iterator[None]:
    print(f"\n== {title}", flush=True)
    start = time.monotonic()
    yield
    print(f"   took {time.monotonic() - start:.1f} s", flush=True)


def show(text: str) -> None:
    for line in text.splitlines():
        print(f"   {line}", flush=True)


def agent(host: Host, command: str) -> None:
    with step(f"{host.name}: agent {command}"):
        process = host.start_agent(command)
        for line in process.lines():
            show(line)
        show(process.wait().stdout)


def round_trip(lab: Lab) -> None:
    message = f"written one second before the disaster, {secrets.token_hex(4)}"
    with step("Boot three blank hosts and a load balancer"):
        cp1, cp2, cp3 = lab.up("cp1", "cp2", "cp3", config={"backup": {"continuous": True}})
    agent(cp1, "bootstrap")
    with step("Wait until the continuous backup has its base"):
        cp1.await_stream()
    agent(cp2, "join")
    agent(cp3, "join")

    with step("Write a Secret, and one second later destroy all three disks"):
        cp1.await_stream()
        cp1.kubectl("create", "secret", "generic", "demo", f"--from-literal=message={message}", local=True)
        show(message)
        time.sleep(1)
        lab.replace(cp1, cp2, cp3)
    agent(cp1, "restore")
    agent(cp2, "join")
    agent(cp3, "join")
    with step("Read the Secret back from each host"):
        for host in (cp1, cp2, cp3):
            found = base64.b64decode(host.get("secret", "demo", local=True)["data"]["message"]).decode()
            show(f"{host.name}: {found}")
            assert found == message, f"{host.name} has the wrong data"
        voters = cp1.voters()
        show(f"etcd voters: {', '.join(voters)}")
        assert voters == ["cp1", "cp2", "cp3"], "a voter is missing"


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/demo", description=__doc__)
    parser.add_argument("--keep", action="store_true", help="leave the cluster running")
    keep = parser.parse_args().keep
    start = time.monotonic()
    with Lab() as lab:
        lab.keep = keep
        try:
            round_trip(lab)
            print(f"\nThe cluster is back with its data. All of it took {time.monotonic() - start:.0f} s.")
        except AssertionError as error:
            sys.exit(f"\nThe demo failed: {error}")
        finally:
            if keep:
                print(f"Use it:  sudo {ROOT}/scripts/lab exec cp1 kubectl get nodes")
                print(f"End it:  sudo {ROOT}/scripts/lab down")


if __name__ == "__main__":
    main()
