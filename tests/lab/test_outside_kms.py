"""Secrets under a KMS v2 plugin, through a backup, an undelete and a restore. The tests share one host."""

import secrets

import pytest
import yaml
from credentials import make_secret, read_secret, stored_prefix

from harness import SHARE, eventually
from harness.process import lab_command

pytestmark = [pytest.mark.full, pytest.mark.outside, pytest.mark.minutes(0.7)]

PLUGIN = "kms-0.37.2"
SOCKET = "/run/kms/plugin.sock"
FILE = "/etc/kubernetes/apiserver/kms.yaml"
PROVIDER = {"kms": {"apiVersion": "v2", "name": "lab", "endpoint": f"unix://{SOCKET}"}}
ENCRYPTION = {
    "apiVersion": "apiserver.config.k8s.io/v1",
    "kind": "EncryptionConfiguration",
    "resources": [{"resources": ["secrets"], "providers": [PROVIDER]}],
}
CONFIG = {
    "files": {FILE: {"content": yaml.safe_dump(ENCRYPTION)}},
    "apiServer": {
        "encryptSecrets": False,
        "extraArgs": {"encryption-provider-config": FILE},
        "extraVolumes": [{"name": "kms", "hostPath": "/run/kms", "pathType": "DirectoryOrCreate"}],
    },
    "backup": {"continuous": True},
}


def start_plugin(host):
    program = f"/lab/programs/{PLUGIN}/bin/kms-plugin"
    host.sh(f"mkdir -p /run/kms; systemd-run --collect --unit=kms {program} {SOCKET} /lab/share/kms-key")
    eventually(lambda: host.exists(SOCKET), "the plugin")


@pytest.fixture(scope="module")
def cp1(module_lab):
    lab_command("setup", PLUGIN)
    (SHARE / "kms-key").write_text(secrets.token_hex())
    [cp1] = module_lab.up("cp1", version="1.37.2", defaults=True, config=CONFIG)
    start_plugin(cp1)
    cp1.agent("bootstrap")
    module_lab.wait_for_endpoint()
    make_secret(cp1, "in-the-backup")
    assert stored_prefix(cp1, "in-the-backup") == "kms:lab"
    cp1.agent("backup")
    cp1.await_stream()
    return cp1


def test_the_drill_says_that_it_cannot_check_the_secrets(cp1):
    assert cp1.agent("backup", "verify", "-o", "json").json()["secret"] == "unchecked"


def test_undelete_needs_the_plugin_and_then_brings_a_secret_back(cp1):
    make_secret(cp1, "deleted")
    cp1.kubectl("delete", "secret", "deleted")
    cp1.await_stream()

    # The running API server keeps its connection.
    cp1.run("mv", SOCKET, f"{SOCKET}.away")
    refused = cp1.agent("undelete", "secret/deleted", code=None)
    cp1.run("mv", f"{SOCKET}.away", SOCKET)
    print(f"without the plugin, exit {refused.code} after {refused.seconds:.0f} s: {refused.output}")
    assert refused.code != 0 and cp1.kubectl("get", "secret", "deleted", "--ignore-not-found") == ""

    cp1.agent("undelete", "secret/deleted")
    assert (read_secret(cp1, "deleted"), stored_prefix(cp1, "deleted")) == ("deleted", "kms:lab")


def test_a_blank_host_with_the_plugin_restores_and_undeletes(module_lab, cp1):
    for name in ("in-the-stream", "lost"):
        make_secret(cp1, name)
    cp1.kubectl("delete", "secret", "lost")
    cp1.await_stream()

    module_lab.replace(cp1)
    start_plugin(cp1)
    cp1.agent("restore")
    module_lab.wait_for_endpoint()
    cp1.agent("undelete", "secret/lost")
    make_secret(cp1, "new")
    for name in ("in-the-backup", "in-the-stream", "lost", "new"):
        assert (read_secret(cp1, name), stored_prefix(cp1, name)) == (name, "kms:lab")
    cp1.agent("status", "--wait")
