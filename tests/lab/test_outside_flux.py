"""Flux by the add-ons of examples/flux.yaml, with a deploy key and a SOPS key. The tests share one host."""

import base64

import pytest
import yaml
from charts import install_helm_4
from fleet import Fleet, serve_flux_charts
from operators import FLUX
from shop import thing

from harness import ROOT, eventually

pytestmark = [pytest.mark.full, pytest.mark.outside, pytest.mark.minutes(1.5)]

FOLDER = "clusters/lab"
DEFAULT = {"namespace": "default"}


def login(password):
    return thing("Secret", "login", metadata=DEFAULT, stringData={"password": password})


def await_password(host, password):
    def current():
        return base64.b64decode(host.get("secret", "login")["data"]["password"]).decode()

    eventually(lambda: current() == password, "Flux to decrypt and apply the Secret", timeout=240, every=1)


@pytest.fixture(scope="module")
def fleet(module_lab):
    return Fleet(module_lab)


@pytest.fixture(scope="module")
def cp1(module_lab, fleet):
    [cp1] = module_lab.up("cp1", version="1.37.2", defaults=True, config={"podNetwork": "routed"})
    prepare(cp1)
    fleet.give_keys(cp1)
    stored = fleet.commit(FOLDER, login("first-password"), thing("ConfigMap", "pruned", metadata=DEFAULT))
    assert "ENC[" in stored and "first-password" not in stored

    # Only the addresses differ from the example's.
    addons = yaml.safe_load((ROOT / "examples/flux.yaml").read_text())["addons"]
    charts = {it["helm"]["chart"]: it["helm"] for it in addons if "helm" in it}
    repository = serve_flux_charts(module_lab, cp1, {name: chart["version"] for name, chart in charts.items()})
    for chart in charts.values():
        chart["repository"] = repository
    charts["flux2-sync"]["values"]["gitRepository"]["spec"]["url"] = fleet.url
    cp1.configure({"addons": addons})
    cp1.agent("bootstrap", timeout=600)
    module_lab.wait_for_endpoint()
    return cp1


def prepare(host):
    host.load(FLUX)
    host.sh("rm /etc/cni/net.d/*; ip route flush root 10.244.0.0/16")
    install_helm_4(host)


def test_bootstrap_ends_with_the_repository_fetched_and_flux_decrypts_its_secret(cp1):
    revision = cp1.get("-n", "flux-system", "gitrepository/fleet")["status"]["artifact"]["revision"]
    assert revision.startswith("main@sha1:")
    await_password(cp1, "first-password")
    eventually(lambda: cp1.get("configmap", "pruned"), "the ConfigMap")


def test_a_commit_is_applied_and_pruned_and_the_add_ons_stay_as_they_are(cp1, fleet):
    fleet.commit(FOLDER, login("second-password"))
    await_password(cp1, "second-password")
    eventually(lambda: cp1.kubectl("get", "configmap", "pruned", "--ignore-not-found") == "", "the pruning")
    cp1.agent("addons")
    releases = cp1.get("-n", "flux-system", "secrets", "-l", "owner=helm")["items"]
    assert [it["metadata"]["labels"]["version"] for it in releases] == ["1", "1"]


def test_flux_goes_on_after_a_restore_on_a_blank_host(module_lab, cp1, fleet):
    cp1.agent("backup")
    module_lab.replace(cp1)
    fleet.commit(FOLDER, login("third-password"))
    prepare(cp1)
    cp1.agent("restore")
    module_lab.wait_for_endpoint()
    await_password(cp1, "third-password")
    cp1.agent("status", "--wait")
