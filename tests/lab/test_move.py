"""`backup move`: the history comes along, and the old repository is never written again."""

import json

import pytest

from harness.host import CONFIG
from harness.paths import SHARE

pytestmark = pytest.mark.full

NEW = {"repository": "/lab/share/new", "passwordFile": "/lab/share/second"}
NEW_VARIABLES = {"RESTIC_REPOSITORY": NEW["repository"], "RESTIC_PASSWORD_FILE": NEW["passwordFile"]}


def old_files():
    return {path: path.stat().st_mtime_ns for path in (SHARE / "repo").rglob("*")}


def backups(host):
    return host.agent("backup", "list", "-o", "json").json()


def stream_key(host, repository, password, backup):
    manifest = host.sh(f"restic -r {repository} -p {password} --no-lock dump {backup} /manifest.json")
    return json.loads(manifest)["stream"]["key"]


def write_false_backup(lab):
    """With the tags of a real one, and a revision that outranks all."""
    real = lab.snapshots()[0]
    tags = [tag for tag in real["tags"] if not tag.startswith(("revision=", "files="))] + ["revision=99999999"]
    lab.restic("backup", "--host", real["hostname"], "--tag", ",".join(tags), str(SHARE / "password"))


@pytest.mark.minutes(6)
def test_a_move_takes_the_history_along_and_no_host_returns_to_the_stolen_repository(lab):
    config = {"backup": {"continuous": True}}
    cp1 = lab.one_host(config=config)
    cp1.await_stream()
    first = backups(cp1)[-1]
    cp1.agent("backup", "pin", first["id"])
    cp1.kubectl("create", "configmap", "early")
    early = cp1.get("configmap", "early")["metadata"]["resourceVersion"]
    [cp2] = lab.up("cp2", config=config)
    cp2.agent("join")
    assert "--from" in cp1.agent("backup", "move", "--yes", code=2).stderr
    write_false_backup(lab)

    # cp2 keeps its old config.
    (SHARE / "second").write_text("second")
    cp1.configure({"backup": NEW})
    killed = cp1.start_agent("backup", "move", "--stolen", "--yes", "-o", "json")
    killed.wait_step("copy-history")
    killed.kill()
    left = old_files()
    assert "stays behind" in cp1.agent("backup", "move", "--stolen", "--yes").stderr

    listed = backups(cp1)
    assert [it["revision"] for it in listed if it.get("pinned")] == [first["revision"]]
    assert all(it["revision"] != 99999999 for it in listed)
    old_key = stream_key(cp1, "/lab/share/repo", "/lab/share/password", first["id"])
    assert stream_key(cp1, *NEW.values(), listed[0]["id"]) != old_key

    assert "has left" in cp2.agent("backup", code=1).stderr
    cp2.sh("ln -s /lab/share/repo /root/alias")
    cp2.configure({"backup": {"repository": "/root/alias"}})
    assert "has left" in cp2.agent("backup", code=1).stderr
    cp1.sh(f"echo 'profilling: true' >>{CONFIG}")
    cp1.agent("backup", "--label", "with a typo")
    cp1.configure({})
    assert "with a typo" in [it.get("label") for it in backups(cp1)]
    assert cp1.await_stream()["streamer"] == "cp1"

    cp2.wipe()
    lab.replace(cp1)
    cp1.configure({"backup": {"repository": "/lab/share/repo", "passwordFile": "/lab/share/password"}})
    assert "has left" in cp1.agent("restore", code=3).stderr

    # The backup of that moment has the old config.
    cp1.run("rm", CONFIG)
    cp1.agent("restore", "--revision", early, "--yes", env=NEW_VARIABLES)
    cp1.get("configmap", "early", local=True)
    assert NEW["repository"] in cp1.read(CONFIG)
    cp1.await_stream()
    cp1.configure({})
    assert "has left" in cp1.agent("backup", code=1).stderr
    cp1.configure({"backup": NEW})
    cp1.agent("backup")
    cp1.agent("status", "--wait")
    assert old_files() == left
