"""kubeadm's own suite and a part of Kubernetes' conformance suite, on one control-plane host and two workers."""

import sys

import pytest
import suites
from credentials import make_secret, read_secret
from suites import VERSION

from harness import LAB_DIR, SHARE, eventually, mirror, together

pytestmark = [pytest.mark.full, pytest.mark.outside]

OLDER = "1.36.3"
CONFIG = {
    "podNetwork": "routed",
    "backup": {"continuous": True},
    "nodes": {"w7": {"role": "worker"}},
    # The specs of the garbage collector fill half of the room that the Nodes offer.
    "kubelet": {"config": {"maxPods": 50}},
}
REGISTRIES = '\n[plugins."io.containerd.grpc.v1.cri".registry]\n  config_path = "/etc/containerd/certs.d"\n'


def boot(lab, *names, version, images=()):
    """Without the lab's own pod network, and with a registry for the pods that always pull."""

    def prepare(host):
        host.write("/etc/containerd/certs.d/registry.k8s.io/hosts.toml", f'server = "{mirror.URL}"\n')
        host.sh("cat >>/etc/containerd/config.toml; systemctl restart containerd", stdin=REGISTRIES)
        host.sh("rm /etc/cni/net.d/*; ip route flush root 10.244.0.0/16")
        host.configure_version(version)

    hosts = lab.up(*names, version=version, defaults=True, config=CONFIG, images=[*images, suites.PART])
    together(hosts, prepare)
    return hosts


def form(lab, **options):
    cp1, *workers = hosts = boot(lab, "cp1", "w6", "w7", **options)
    mirror.publish_images(LAB_DIR / f"images/{suites.PART}.tar", SHARE / "registry")
    lab.start(sys.executable, "-P", mirror.__file__, str(SHARE / "registry"))
    cp1.agent("bootstrap")
    lab.wait_for_endpoint()
    ticket = cp1.agent("ticket").stdout
    together(workers, lambda worker: worker.agent("join", "--ticket", "-", stdin=ticket))
    await_health(cp1, options["version"])
    return hosts


def await_health(cp1, version):
    eventually(lambda: cp1.ready_nodes() == ["cp1", "w6", "w7"], "every Node to be Ready")
    cp1.agent("status", "--wait")
    assert {node["status"]["nodeInfo"]["kubeletVersion"] for node in cp1.get("nodes")["items"]} == {f"v{version}"}
    assert f'"v{version}"' in cp1.kubectl("get", "--raw", "/version")


class Suites:
    def test_kubeadm(self, cp1):
        cp1.agent("ticket")  # some specs look for a bootstrap token
        suites.assert_passes(cp1, "e2e_kubeadm", r"\[area-kubeadm\]", total=39)

    @pytest.mark.minutes(15)
    def test_conformance(self, cp1):
        suites.assert_passes(cp1, "e2e", suites.CONFORMANCE, total=len(suites.conformance_specs(cp1)), processes=10)
        await_health(cp1, VERSION)


class TestFresh(Suites):
    @pytest.fixture(scope="class")
    @classmethod
    def cp1(cls, class_lab):
        return form(class_lab, version=VERSION)[0]


class TestUpgradedRotatedAndRestored(Suites):
    @pytest.fixture(scope="class")
    @classmethod
    def cp1(cls, class_lab):
        cp1, *workers = hosts = form(class_lab, version=OLDER, images=["etcd-3.6.11", VERSION])
        make_secret(cp1, "kept")
        first_ca = cp1.read("/etc/kubernetes/pki/ca.crt")

        together(hosts, lambda host: host.configure_version(VERSION))
        cp1.agent("upgrade", timeout=900)
        together(workers, lambda worker: worker.agent("upgrade"))
        await_health(cp1, VERSION)

        cp1.agent("rotate", "all", timeout=900)

        def blocking():
            return [it for it in cp1.agent("rotate", "status", "-o", "json").json()["dependents"] if it["blocks"]]

        eventually(lambda: blocking() == [], "the workers and the pods to follow", timeout=300, every=3)
        cp1.agent("rotate", "finish", timeout=900)
        await_health(cp1, VERSION)
        cp1.await_stream()

        cp1.wipe()
        [cp1] = boot(class_lab, "cp1", version=VERSION)
        cp1.agent("restore", timeout=600)
        class_lab.wait_for_endpoint()
        await_health(cp1, VERSION)
        assert read_secret(cp1, "kept") == "kept"
        assert first_ca not in cp1.read("/etc/kubernetes/pki/ca.crt")
        return cp1
