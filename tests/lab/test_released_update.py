"""A whole cluster of the last release is updated by `apply`, and all that the release has stored still opens."""

import json
import os
import shutil

import pytest
from credentials import Stolen, make_secret, read_secret

from harness import mirror, released_agent
from harness.laptop import ENVIRONMENT, VIRTUAL_IP, Laptop
from harness.paths import SHARE

PASSWORD = "/etc/kubernetes/backup-password"
APPLY = ("apply", "--bundle=old.tar", f"--secret={PASSWORD}={SHARE}/password")


def without_386(downloads):
    """With containerd 1.7, the release cannot import an image that is also made for that platform."""
    served = shutil.copytree(downloads, SHARE / "without-386", copy_function=os.link)
    for tag in (path for path in served.glob("v2/**/manifests/*") if not path.name.startswith("sha256:")):
        index = json.loads(tag.read_text())
        index["manifests"] = [it for it in index["manifests"] if it["platform"]["architecture"] != "386"]
        tag.unlink()
        tag.write_text(json.dumps(index))
    return served


@pytest.mark.full
@pytest.mark.minutes(9)
def test_three_hosts_with_a_stream_and_a_half_done_rotation(lab):
    laptop = Laptop(lab, ["cp1", "cp2", "cp3"], ["kubernetes-1.33.4"])
    cp1, cp2, _ = laptop.hosts
    released = (*ENVIRONMENT, str(released_agent()), "--config=agent.yaml")
    backup = {"repository": "/lab/share/repo", "passwordFile": PASSWORD, "continuous": True}
    laptop.configure({"downloads": mirror.VERSIONS, "backup": backup})
    downloads = laptop.serve_mirror(without_386(laptop.downloads))
    lab.start(*released, "bundle", "--out=old.tar").wait(timeout=600)
    downloads.stop()
    lab.start(*released, *APPLY, "--ssh-config=ssh_config").wait(timeout=900)
    cp1.await_stream()
    stolen = Stolen(cp1)
    cp1.agent("rotate", "service-account", timeout=900)
    old_backup = cp1.agent("backup", "-o=json").json()["backup"]
    make_secret(cp1, "streamed")
    cp1.kubectl("delete", "secret", "streamed")
    cp1.await_stream()

    with lab.client_go_writer(cp1, f"{VIRTUAL_IP}:6443") as writer:
        laptop.agent(*APPLY)
    print(f"{len(writer.failures)} of {len(writer.acknowledged)} writes failed: {writer.failures}")
    writer.assert_none_lost()
    assert {host.sh("agent --version") for host in laptop.hosts} == {laptop.agent("--version").stdout.strip()}
    assert laptop.plan(*APPLY[1:]) == []

    assert cp2.agent("backup", "verify", "--snapshot", old_backup, "-o=json").json()["secret"] == "decrypted"
    # Only the release's segments have the Secret then.
    cp1.etcdctl("compact", cp1.kubectl("create", "configmap", "later", "-o=jsonpath={..resourceVersion}"))
    laptop.agent("undelete", "secret/streamed", "--yes")
    assert read_secret(cp2, "streamed") == "streamed"

    assert "token" in stolen.accepted_by(cp1)
    assert "no longer work" in laptop.agent("rotate", "finish", "--now", "--yes").stdout
    assert all("token" not in stolen.accepted_by(host) for host in laptop.hosts)
    laptop.agent("status", "--all", "--wait")
    assert not writer.failures
