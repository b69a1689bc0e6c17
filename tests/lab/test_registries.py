"""Private registries and bundles."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import shop

from harness import eventually, mirror
from harness.laptop import HOME, Laptop
from harness.paths import SHARE

KUBERNETES = "kubernetes-1.33.4"
PAUSE = "registry.k8s.io/pause:3.10"
SCHEMA = {"type": "object", "properties": {"replicas": {"type": "integer"}}}


def pinned(host):
    return host.sh("""ctr -n k8s.io images ls -q 'labels."io.cri-containerd.pinned"==pinned'""").split()


def assert_pulls(host, name, image):
    spec = {"spec": {"tolerations": [{"operator": "Exists"}]}}
    arguments = ("run", name, f"--image={image}", "--image-pull-policy=Always", f"--overrides={json.dumps(spec)}")
    eventually(lambda: host.kubectl(*arguments), "the default service account")
    host.kubectl("wait", "--for=condition=Ready", f"pod/{name}", "--timeout=90s")


def serve_privately(laptop, password):
    """Returns the server, and the option that gives its login."""
    (HOME / "login").write_text(f"me:{password}\n")
    return laptop.serve_private_registry(f"me:{password}"), f"--secret=/etc/kubernetes/{password[:3]}-login=login"


@pytest.mark.full
@pytest.mark.minutes(3)
def test_a_registry_with_its_own_ca_and_a_login_serves_containerd_and_a_bundle(lab):
    laptop = Laptop(lab, ["cp1"], [KUBERNETES, *mirror.CURRENT])
    [cp1] = laptop.hosts
    laptop.serve_mirror()
    server, secret = serve_privately(laptop, "old-s3cret")
    own = {"loginFile": "/etc/kubernetes/old-login"}
    registries = {"registry.k8s.io": {"mirror": f"https://{mirror.PRIVATE}"}, mirror.PRIVATE: own}
    laptop.configure({"downloads": {"registryMirror": None, "registries": registries}})
    assert "--secret" in laptop.agent("bundle", code=3).stderr
    assert "its ca under downloads.registries" in laptop.agent("bundle", secret, code=1).stderr
    laptop.configure({"downloads": {"registries": {mirror.PRIVATE: {"ca": (HOME / "ca.crt").read_text()}}}})
    results = [laptop.agent("bundle", "--out=lab.tar", secret)]

    assert "--secret" in laptop.agent("apply", code=3).stderr
    results.append(laptop.agent("apply", secret))
    assert_pulls(cp1, "direct", f"{mirror.PRIVATE}/pause:3.10")
    assert cp1.sh(f"stat -c %a /etc/containerd/certs.d/*/hosts.toml {own['loginFile']}").split() == ["600"] * 3

    server.stop()
    _, secret = serve_privately(laptop, "new-s3cret")
    running = cp1.sh("pidof containerd etcd kube-apiserver")
    laptop.configure({"downloads": {"registries": {mirror.PRIVATE: {"loginFile": "/etc/kubernetes/new-login"}}}})
    results.append(laptop.agent("apply", "--bundle=lab.tar", secret))
    assert_pulls(cp1, "mirrored", PAUSE)
    assert cp1.sh("pidof containerd etcd kube-apiserver") == running
    assert "registry.k8s.io/kube-proxy:v1.33.4" in pinned(cp1)
    assert not any("s3cret" in result.stdout + result.stderr for result in results)


def publish_chart(laptop, served, image):
    """Its schema wants a number where the config has a fact, as Cilium's does."""
    container = {"name": "main", "image": image}
    spec = {"containers": [container], "tolerations": [{"operator": "Exists"}], "hostNetwork": True}
    job = shop.thing("Job", "of-chart", "batch/v1", spec={"template": {"spec": spec | {"restartPolicy": "Never"}}})
    (HOME / "chart/templates").mkdir(parents=True)
    (HOME / "chart/Chart.yaml").write_text("{apiVersion: v2, name: web, version: 1.0.0}")
    (HOME / "chart/values.schema.json").write_text(json.dumps(SCHEMA))
    (HOME / "chart/templates/all.yaml").write_text(str(job))
    laptop.lab.start("helm", "package", str(HOME / "chart"), "-d", str(served)).wait()
    laptop.lab.start("helm", "repo", "index", str(served)).wait()


def bundle_with_noexec_tmp(laptop, *args):
    script = 'mount -t tmpfs -o noexec tmpfs /tmp; exec "$@"'
    environment = ["env", "-i", f"--chdir={HOME}", "PATH=/usr/bin", f"HOME={HOME}"]
    agent = shutil.copy(laptop.binary, SHARE / "agent-outside-tmp")
    return laptop.lab.start("unshare", "-m", "sh", "-ec", script, "-", *environment, str(agent), "bundle", *args).wait()


@pytest.mark.full
@pytest.mark.minutes(7)
@pytest.mark.parametrize("runtime", [[], mirror.CURRENT], ids=["containerd-1.7", "default"])
def test_a_bundle_has_every_image_of_the_add_ons_or_fails_and_the_kubelet_keeps_them(lab, runtime):
    laptop = Laptop(lab, ["cp1"], [KUBERNETES, "kubernetes-1.34.3", mirror.CURRENT_HELM, *runtime])
    [cp1] = laptop.hosts
    served = Path(shutil.copytree(laptop.downloads, SHARE / "with-chart", copy_function=os.link))
    images = {name: f"registry.k8s.io/{name}:3.10" for name in ("of-chart", "of-file")}
    for name in images:
        shutil.copytree(served / "v2/pause", served / "v2" / name, copy_function=os.link)
    # No pod uses these two, and each has its own content.
    images |= {"listed": "registry.k8s.io/kube-scheduler:v1.34.3", "extra": "registry.k8s.io/kube-proxy:v1.34.3"}
    publish_chart(laptop, served, images["of-chart"])
    server = laptop.serve_mirror(served)

    def configure(replicas, *paths):
        chart = {"chart": "web", "repository": mirror.URL, "version": "1.0.0", "values": {"replicas": replicas}}
        files = [{"name": Path(path).stem, "manifests": {"paths": path}} for path in paths]
        laptop.configure({"addons": [{"name": "web", "helm": chart}, *files]})

    template = {"spec": {"containers": [{"name": "main", "image": images["of-file"]}]}}
    content = json.dumps(shop.thing("PodTemplate", "of-file", template=template))
    laptop.configure({"files": {"/etc/kubernetes/given.yaml": {"content": content}}})
    configure("many", "/etc/kubernetes/given.yaml", "/srv/unseen.yaml")
    refusal = laptop.agent("bundle", "--out=lab.tar", code=3).stderr
    assert "integer" in refusal and "unseen: /srv/unseen.yaml" in refusal and "given:" not in refusal
    assert not (HOME / "lab.tar").exists()

    configure("${replicas}", "/etc/kubernetes/given.yaml", "/srv/unseen.yaml")
    laptop.configure({"downloads": {"addonImages": {"unseen": [images["listed"]]}, "images": [images["extra"]]}})
    cp1.write("/srv/unseen.yaml", json.dumps(shop.thing("ConfigMap", "unseen")))
    bundle_with_noexec_tmp(laptop, "--out=lab.tar")
    assert all(
        image in subprocess.check_output(["tar", "-tf", HOME / "lab.tar"], text=True) for image in images.values()
    )
    server.stop()
    laptop.agent("apply", "--bundle=lab.tar")
    cp1.kubectl("wait", "--for=jsonpath={.status.ready}=1", "job/of-chart", "--timeout=90s")
    assert set(images.values()) <= set(pinned(cp1))

    laptop.serve_mirror(served)
    laptop.configure({"downloads": {"addonImages": {"unseen": []}}})
    laptop.agent("bundle", "--out=lab.tar")
    laptop.agent("apply", "--bundle=lab.tar")
    assert set(images.values()) - set(pinned(cp1)) == {images["listed"]}

    full_disk = {"imageGCHighThresholdPercent": 1, "imageGCLowThresholdPercent": 0, "imageMinimumGCAge": "1s"}
    laptop.configure({"kubelet": {"config": full_disk}})
    laptop.agent("apply", "--bundle=lab.tar")

    def present():
        return set(cp1.sh("ctr -n k8s.io images ls -q").split())

    # The kubelet looks every five minutes.
    eventually(lambda: images["listed"] not in present(), "the kubelet to delete the unpinned image", timeout=360)
    assert set(images.values()) - present() == {images["listed"]}
