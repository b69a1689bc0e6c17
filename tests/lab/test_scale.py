"""A cluster of 5,000 Nodes."""

import pytest

from harness import Api, together
from harness.host import ADMIN

NODES, WRITERS = 5000, 8
NO_NODE_CONTROLLERS = {"controllers": "*,-node-lifecycle-controller,-ttl-controller", "allocate-node-cidrs": "false"}


def node(number):
    """About as large as a real one, which lists its images."""
    images = [{"names": [f"registry.test/app-{n}@sha256:{n:064x}", f"registry.test/app-{n}:v1"]} for n in range(30)]
    status = {"images": images, "conditions": [{"type": "Ready", "status": "True"}]}
    return {"apiVersion": "v1", "kind": "Node", "metadata": {"name": f"node-{number}"}, "status": status}


@pytest.mark.full
def test_the_agent_stays_under_64_mib(lab):
    cp1 = lab.one_host(config={"controllerManager": {"extraArgs": NO_NODE_CONTROLLERS}})
    kubeconfig = cp1.read(ADMIN)

    def create(first):
        api = Api(cp1.address, kubeconfig, timeout=120)
        for number in range(first, NODES, WRITERS):
            api.request("POST", "/api/v1/nodes", node(number))

    together(range(WRITERS), create)
    assert len(cp1.kubectl("get", "nodes", "--no-headers").splitlines()) == NODES + 1
    for command in ("status", "metrics", "up", "upgrade", "backup", "certs approve"):
        agent = cp1.start_agent(*command.split())
        peak = agent.peak_memory()
        print(f"{command}: {peak:.0f} MiB")
        agent.wait()
        assert 0 < peak < 64, command
