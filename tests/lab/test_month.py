"""An operator's first month, with no login on a host."""

import json
import shutil

import pytest
import shop
import yaml

from harness import Api, eventually
from harness.laptop import HOME, VIRTUAL_IP, Laptop
from harness.paths import LAB_DIR, SHARE

FILES = {"passwordFile": "/etc/kubernetes/password", "environmentFile": "/etc/kubernetes/s3.env"}
SECRETS = [f"--secret={FILES['passwordFile']}={SHARE}/password", f"--secret={FILES['environmentFile']}=s3.env"]


def write_keys(credentials):
    (HOME / "s3.env").write_text("".join(f"{name}={value}\n" for name, value in credentials.items()))


@pytest.mark.full
@pytest.mark.minutes(8)
def test_a_month_from_the_laptop(lab):
    laptop = Laptop(lab, ["cp1", "w6"], ["kubernetes-1.33.4"])
    laptop.serve_mirror()

    def kubectl(*words, code=0, on=()):
        return laptop.agent("debug-shell", *on, "--", "kubectl", *words, code=code).stdout

    # A first cluster, with a bucket that does not exist yet.
    location, credentials = lab.minio()
    write_keys(credentials)
    laptop.configure({"backup": {"repository": location, "continuous": True} | FILES})
    laptop.agent("apply", "--dry-run", *SECRETS)
    laptop.agent("apply", *SECRETS)
    assert laptop.agent("status", "-o=json").json()["restorable"]

    # A changed flag, and an add-on.
    (HOME / "shop.yaml").write_text(json.dumps(shop.thing("ConfigMap", "prices")))
    addon = {"name": "shop", "namespace": "shop", "manifests": {"paths": ["shop.yaml"]}}
    laptop.configure({"scheduler": {"extraArgs": {"v": 3}}, "addons": [addon]})
    assert "+    - --v=3" in laptop.agent("apply").stderr
    kubectl("get", "configmap", "prices", "-n=shop")

    # New S3 keys are taken only once they work.
    new = dict(zip(credentials, ["second-user", "second-secret"], strict=True))
    write_keys(new)
    assert "cannot be used" in laptop.agent("apply", *SECRETS, code=3).stderr
    lab.minio(new)
    laptop.agent("apply", *SECRETS)
    laptop.agent("backup")

    # A colleague's kubeconfig, and their first mistake.
    kubectl("create", "clusterrolebinding", "dev", "--clusterrole=cluster-admin", "--group=dev")
    colleague = Api(VIRTUAL_IP, laptop.agent("kubeconfig", "--user=bob", "--group=dev").stdout)
    colleague.write("kept", {"a": "b"})
    kubectl("create", "configmap", "orders", "-n=shop")
    colleague.request("DELETE", "/api/v1/namespaces/shop/configmaps/orders")
    eventually(lambda: laptop.agent("undelete", "configmap/orders", "-n=shop", "--yes"), "the stream to have it")
    kubectl("get", "configmap", "orders", "-n=shop")
    assert any(it["user"].startswith("alice@") for it in laptop.agent("log", "-o=json").json()["entries"])

    # A dead worker.
    laptop.hosts[1].wipe()
    assert "w6 cannot be reached" in laptop.agent("apply", code=1).stdout
    laptop.configure({"nodes": {"w6": None}})
    eventually(lambda: "NotReady" in kubectl("get", "node", "w6"), "Kubernetes to notice", timeout=120, every=5)
    laptop.agent("apply", "--prune", "--yes")

    # A rehearsal.
    [spare] = laptop.boot("cp4")
    laptop.agent("restore", "--rehearse", f"--on={spare.address}")
    kubectl("get", "configmap", "orders", "-n=shop", on=[f"--on={spare.address}"])
    spare.wipe()

    # A total loss, of the config too.
    laptop.hosts[0].wipe()
    laptop.boot("cp1")
    for name in ("agent.yaml", "shop.yaml"):
        shutil.move(HOME / name, SHARE / name)
    laptop.variables = [f"PATH=/usr/bin:{LAB_DIR}/tools/bin"]
    repository = [f"--repository={location}", f"--password-file={SHARE}/password", "--environment-file=s3.env"]
    laptop.agent("config", "fetch", *repository)
    assert yaml.safe_load((HOME / "agent.yaml").read_text()) == laptop.config and (HOME / "shop.yaml").exists()
    assert "pass --restore" in laptop.agent("apply", *SECRETS, code=3).stderr
    laptop.agent("apply", "--restore", *SECRETS)
    kubectl("get", "configmap", "orders", "prices", "-n=shop")
    laptop.agent("apply", "--check")

    assert "is destroyed" in laptop.agent("destroy", "--yes").stdout
    assert not lab["cp1"].exists("/usr/local/bin/agent") and not lab["cp1"].exists(FILES["passwordFile"])
    laptop.agent("config", "fetch", *repository, "--out=afterwards")
