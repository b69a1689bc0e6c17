"""Backups of one host, and restores from them. The tests share a cluster, and each leaves it running."""

import base64
import json
import os
import shlex

import pytest

from harness import Api, eventually
from harness.host import ADMIN, AGENT
from harness.paths import SHARE

KEY_FILE = "/etc/operator/encryption.yaml"
ENCRYPTION = {
    "apiVersion": "apiserver.config.k8s.io/v1",
    "kind": "EncryptionConfiguration",
    "resources": [
        {
            "resources": ["secrets"],
            "providers": [{"aescbc": {"keys": [{"name": "own", "secret": base64.b64encode(b"k" * 32).decode()}]}}],
        }
    ],
}
CONFIG = {
    "apiServer": {
        "encryptSecrets": False,
        "extraArgs": {"encryption-provider-config": KEY_FILE},
        "extraVolumes": [{"name": "operator", "hostPath": "/etc/operator", "readOnly": True}],
    },
    "backup": {"keep": None},  # the default keeps more than one of an hour
    "etcd": {"extraArgs": {"quota-backend-bytes": str(24 << 20)}},
}


@pytest.fixture(scope="module")
def cp1(module_lab):
    [cp1] = module_lab.up("cp1", config=CONFIG)
    cp1.write(KEY_FILE, json.dumps(ENCRYPTION))
    cp1.agent("bootstrap")
    cp1.kubectl("create", "secret", "generic", "kept", "--from-literal=a=b", local=True)
    return cp1


def back_up(host, **options):
    return host.agent("backup", "--output", "json", **options).json()["backup"]


def listed(host):
    return [entry["id"] for entry in host.agent("backup", "list", "--output", "json").json()]


def revision(host):
    return json.loads(host.etcdctl("get", "none", "-w", "json"))["header"]["revision"]


def staging(host):
    return host.sh("find /var/lib/controlplane-agent/staging -type f")


def test_the_first_backup_makes_the_repository_and_the_drill_proves_it(module_lab, cp1):
    first = back_up(cp1)
    assert listed(cp1) == [first]
    drill = cp1.agent("backup", "verify", "--output", "json").json()
    assert (drill["id"], drill["secret"], drill["kinds"]["nodes"]) == (first, "decrypted", 1)
    assert "aescbc" in module_lab.restic("dump", first, f"/files{KEY_FILE}").stdout
    assert staging(cp1) == ""


@pytest.mark.full
def test_each_fault_of_the_repository_has_its_own_message_and_loses_nothing(cp1):
    before = listed(cp1)
    s3 = {"AWS_ACCESS_KEY_ID": "lab", "AWS_SECRET_ACCESS_KEY": "lab-secret"}
    cp1.write("/tmp/wrong", "wrong")
    cp1.sh(
        """mkdir /tmp/ro /tmp/full; mount --bind -o ro /lab/share/repo /tmp/ro
        mount -t tmpfs -o size=8m tmpfs /tmp/full; cp -r /lab/share/repo/. /tmp/full
        cat /dev/zero >/tmp/full/filler || true"""
    )
    working = cp1.config["backup"]
    for change, message in (
        ({"passwordFile": "/tmp/wrong"}, "password"),
        ({"repository": "/tmp/ro"}, "read-only"),
        ({"repository": "/tmp/full"}, "full"),
        ({"repository": "s3:http://127.0.0.1:9/none"}, "unreachable"),
    ):
        cp1.configure({"backup": working | change})
        assert message in cp1.agent("backup", code=1, env=s3).stderr
    cp1.configure({"backup": working})

    cp1.sh("mv /lab/share/repo /lab/share/elsewhere")
    assert "no longer exists" in cp1.agent("backup", code=1).stderr
    cp1.sh("mv /lab/share/elsewhere /lab/share/repo")
    assert (listed(cp1), staging(cp1)) == (before, "")


def test_a_backup_with_an_unreadable_input_or_a_kill_is_not_stored(cp1):
    before = listed(cp1)
    cp1.run("mv", KEY_FILE, "/tmp/key")
    assert KEY_FILE in cp1.agent("backup", code=1).stderr
    cp1.run("mv", "/tmp/key", KEY_FILE)

    backup = cp1.start_agent("backup")
    cp1.sh("timeout 20 sh -c 'until ls /var/lib/controlplane-agent/staging/*/.tmp*/etcd.snapshot; do :; done'")
    backup.kill()
    assert staging(cp1)
    assert listed(cp1) == before
    back_up(cp1)
    assert staging(cp1) == ""


def test_over_its_quota_etcd_is_backed_up_and_then_repaired(cp1):
    put = " ".join([*cp1.etcdctl_command, "put", "filler"])
    cp1.sh(f"for _ in $(seq 60); do head -c 750000 /dev/urandom | base64 | {put} || break; done")
    eventually(lambda: "NOSPACE" in cp1.etcdctl("alarm", "list"), "the alarm")
    assert "over its quota" in cp1.agent("backup").stderr

    # Only the agent sees this small disk over etcd's folder.
    on_small_disk = f"mount -t tmpfs -o size=64k tmpfs /var/lib/etcd && exec {AGENT} etcd defrag"
    assert "free some space" in cp1.run("unshare", "--mount", "sh", "-c", on_small_disk, code=3).stderr

    cp1.agent("etcd", "defrag")
    assert cp1.etcdctl("alarm", "list") == ""
    cp1.kubectl("create", "configmap", "writable", local=True)


def test_a_damaged_newest_backup_is_found_before_anything_stops(cp1):
    back_up(cp1)
    packs = set(SHARE.glob("repo/data/*/*"))
    cp1.kubectl("create", "configmap", "newer", local=True)
    damaged = back_up(cp1)
    pack = max(set(SHARE.glob("repo/data/*/*")) - packs, key=lambda path: path.stat().st_size)
    whole = pack.read_bytes()
    pack.write_bytes(whole[: len(whole) // 2])
    before = cp1.digest(), cp1.sh("pgrep -x etcd")
    said = cp1.agent("restore", "--replace", code=1).stderr
    assert damaged[:8] in said
    assert "agent restore --snapshot" in said
    assert (cp1.digest(), cp1.sh("pgrep -x etcd")) == before
    pack.write_bytes(whole)


@pytest.mark.full
def test_a_backup_that_restic_cannot_list_is_never_passed_over(cp1):
    older, newest = back_up(cp1), back_up(cp1)
    file = SHARE / "repo/snapshots" / newest
    whole = file.read_bytes()
    file.write_bytes(whole[::-1])
    for command in (("restore", "--replace"), ("backup", "verify")):
        said = cp1.agent(*command, code=3).stderr
        assert newest in said
        assert f"--snapshot {older[:8]}" in said
    assert "place-data" in cp1.plan("restore", "--replace", "--snapshot", older)
    assert newest in cp1.agent("backup").stderr
    file.write_bytes(whole)


def pretend(host, program, version):
    """Returns the variables under which the program reports that version, and is otherwise the real one."""
    script = f'#!/bin/sh\n[ "$1" = version ] && exec echo {program} {version}\nexec /usr/bin/{program} "$@"\n'
    host.write(f"/tmp/{version}/{program}", script, mode="755")
    return {"PATH": f"/tmp/{version}:/usr/sbin:/usr/bin"}


def test_a_restic_or_etcdutl_that_is_too_old_is_refused_before_anything_stops(cp1):
    for program, version, oldest in (("restic", "0.16.4", "0.17.1"), ("etcdutl", "3.5.9", "3.5.10")):
        assert oldest in cp1.agent("restore", "--replace", code=3, env=pretend(cp1, program, version)).stderr
    assert cp1.api_ready()


@pytest.mark.full
def test_an_extended_attribute_that_may_not_be_set_stops_no_download(module_lab, cp1):
    plain = back_up(cp1)
    [tags] = [",".join(snapshot["tags"]) for snapshot in module_lab.snapshots() if snapshot["id"] == plain]
    module_lab.restic("restore", plain, "--target", str(SHARE / "labelled"))
    os.setxattr(SHARE / "labelled/manifest.json", "security.lab", b"label")
    restic = "restic --no-cache -r ../repo -p ../password backup --quiet --json --host lab"
    summary = cp1.sh(f"cd /lab/share/labelled; {restic} --tag {shlex.quote(tags)} *")
    verify = (AGENT, "backup", "verify", "--snapshot", json.loads(summary)["snapshot_id"])
    # 0.17 cannot be told to leave them out.
    for env in (None, pretend(cp1, "restic", "0.17.1")):
        cp1.run("setpriv", "--bounding-set=-sys_admin", *verify, env=env)


def test_a_host_that_lost_its_disk_is_restored_from_a_container(module_lab, cp1):
    back_up(cp1, container=True)
    cp1.kubectl("create", "configmap", "after-the-backup", local=True)
    ca = cp1.read("/etc/kubernetes/pki/ca.crt")
    module_lab.replace(cp1)
    cp1.agent("restore", container=True)
    assert cp1.read("/etc/kubernetes/pki/ca.crt") == ca
    assert cp1.get("secret", "kept", local=True)["data"] == {"a": "Yg=="}
    assert cp1.kubectl("get", "configmap", "after-the-backup", "--ignore-not-found", local=True) == ""


@pytest.mark.full
def test_each_restore_of_one_backup_passes_every_earlier_revision(cp1):
    snapshot = back_up(cp1)
    assert "--replace" in cp1.agent("restore", code=3).stderr
    for _ in range(2):
        api = Api(cp1.address, cp1.read(ADMIN))
        for n in range(1000):
            api.write("busy", {"n": str(n)})
        cp1.kubectl("create", "configmap", "too-late", local=True)
        held = revision(cp1)
        cp1.agent("restore", "--yes", "--replace", "--snapshot", snapshot)
        assert revision(cp1) > held
        watch = f"/api/v1/namespaces/default/configmaps?watch=1&timeoutSeconds=2&resourceVersion={held}"
        assert '"code":410' in cp1.kubectl("get", "--raw", watch, local=True)
        assert cp1.kubectl("get", "configmap", "too-late", "--ignore-not-found", local=True) == ""
    assert len(cp1.sh("ls -d /var/lib/etcd/aside-*").split()) == 2


@pytest.mark.full
def test_a_blank_host_of_another_name_restores_from_s3_alone_and_a_third_joins(module_lab, cp1):
    repository, env = module_lab.minio()
    cp1.configure({"backup": {"repository": repository}})
    back_up(cp1, env=env)
    ca = cp1.read("/etc/kubernetes/pki/ca.crt")
    cp2, cp3 = module_lab.up("cp2", "cp3")
    env |= {"RESTIC_REPOSITORY": repository, "RESTIC_PASSWORD": "lab"}
    for host in (cp2, cp3):
        host.run("rm", "/etc/kubernetes/agent.yaml")
    assert "still answers" in cp2.agent("restore", code=3, env=env).stderr

    cp1.wipe()
    cp2.agent("restore", env=env)
    cp3.agent("join", env=env)
    assert cp2.voters() == ["cp2", "cp3"]
    assert cp2.kubectl("get", "nodes", "-o", "name").split() == ["node/cp2", "node/cp3"]
    assert cp2.read("/etc/kubernetes/pki/ca.crt") == ca
    assert "10.77.0.11" not in cp2.sh("openssl x509 -in /etc/kubernetes/pki/etcd/peer.crt -text")
    assert cp3.get("secret", "kept", local=True)["data"] == {"a": "Yg=="}
    assert staging(cp2) == ""
