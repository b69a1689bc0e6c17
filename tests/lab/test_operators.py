"""An application on the real Flux and local-path-provisioner is removed in two ways, and comes back."""

import time
from types import SimpleNamespace

import operators
import pytest
import shop
import yaml

from harness import eventually

pytestmark = [pytest.mark.full, pytest.mark.minutes(8)]


def await_gone(host, namespace):
    eventually(lambda: host.kubectl("get", "namespace", namespace, code=1) == "", "its deletion", timeout=240, every=2)


@pytest.fixture(scope="module")
def back(module_lab):
    """Flux has pruned `pruned`, Helm has uninstalled `uninstalled`, and both were undeleted."""
    cp1 = module_lab.one_host(config={"backup": {"continuous": True}}, images=operators.IMAGES)
    operators.install(cp1)
    source = operators.Source(module_lab, cp1)
    source.apply([shop.thing("Namespace", "pruned"), *operators.application("pruned")], "with the application")
    cp1.write("/root/chart/Chart.yaml", "{apiVersion: v2, name: web, version: 1.0.0}")
    cp1.write("/root/chart/templates/all.yaml", yaml.safe_dump_all(operators.application("uninstalled")))
    shop.helm(cp1, "uninstalled", "install", "web", "/root/chart", "--create-namespace")
    names = ("pruned", "uninstalled")
    for name in names:
        operators.issue(cp1, name)
    before = {name: operators.facts(cp1, name) for name in names}
    cp1.await_stream()

    source.apply([], "without it")
    shop.helm(cp1, "uninstalled", "uninstall", "web", "--wait")
    cp1.kubectl("delete", "namespace", "uninstalled", "--wait=false")
    said = {}
    for name in names:
        await_gone(cp1, name)
        said[name] = cp1.agent("undelete", f"namespace/{name}").stdout
    return SimpleNamespace(host=cp1, source=source, before=before, said=said, since=time.monotonic())


def assert_whole(back):
    assert {name: operators.facts(back.host, name) for name in back.before} == back.before


def assert_whole_in_new_pods(back, mark):
    for name in back.before:
        back.host.kubectl("delete", "pods", "-n", name, "--all")
    back.source.apply([], mark)
    assert_whole(back)


def test_it_has_its_file_and_its_key_also_five_minutes_later(back):
    assert_whole(back)
    assert "Flux's Kustomization flux-system/apps has pruned" in back.said["pruned"]
    shop.helm(back.host, "uninstalled", "upgrade", "web", "/root/chart")
    time.sleep(max(0, back.since + 300 - time.monotonic()))
    assert_whole_in_new_pods(back, "five minutes later")


def test_it_survives_a_restore_and_a_rotation(back, module_lab):
    cp1 = back.host
    cp1.await_stream()
    moment = cp1.sh("date -u +%FT%T.%3NZ")
    cp1.kubectl("create", "configmap", "afterwards")
    cp1.await_stream()
    cp1.agent("restore", "--replace", "--at", moment, "--yes")
    module_lab.wait_for_endpoint()
    cp1.kubectl("get", "configmap", "afterwards", code=1)
    assert_whole_in_new_pods(back, "restored")

    cp1.agent("rotate", "all", timeout=600)
    module_lab.wait_for_endpoint()
    assert_whole_in_new_pods(back, "rotated")
