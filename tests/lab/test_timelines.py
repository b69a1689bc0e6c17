"""Which history counts: forks, survivors that are behind, streams that are missing, and clocks that jump."""

import datetime
import json
import shutil
import time
from pathlib import Path

import pytest

from harness import eventually, released_agent
from harness.paths import AGENT, SHARE

pytestmark = pytest.mark.full

STREAMED = {"backup": {"continuous": True}, "nodes": {"cp3": None}}


def write(host, name, value="1"):
    manifest = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": {"value": value}}
    written = host.kubectl("apply", "-f", "-", "-o", "json", stdin=json.dumps(manifest), local=True)
    return int(json.loads(written)["metadata"]["resourceVersion"])


def stored(host, name, value="1"):
    revision = write(host, name, value)
    names = lambda: [path.name.split("-") for path in SHARE.glob("repo/stream/*/*/*-*[0-9]")]  # noqa: E731
    eventually(lambda: any(int(first) <= revision <= int(last) for first, last, *_ in names()), "its segment")
    return revision


def values(host):
    items = host.get("configmaps", local=True)["items"]
    return {it["metadata"]["name"]: it["data"]["value"] for it in items if "value" in it["data"]}


def faults(host):
    return [it["kind"] for it in host.agent("status", "--output", "json", code=None).json()["faults"]]


def timelines(host):
    return host.agent("backup", "list", "--timelines", "--output", "json").json()


def rehearse_the_old_way(lab, spare, *options):
    """A real restore on a host that is cut off, which is then thrown away."""
    spare.cut()
    spare.agent("restore", *options)
    write(spare, "prices", "of the rehearsal")
    spare.agent("backup", code=None)
    lab.replace(spare)
    spare.cut()


def test_a_fork_is_refused_reported_and_settled_as_the_runbook_says(lab):
    cp1 = lab.one_host(config=STREAMED)
    [spare] = lab.up("cp2", config=STREAMED)
    cp1.await_stream()
    stored(cp1, "prices", "old")
    spare.cut()
    blank = spare.digest()
    for options in [(), ("--dry-run",), ("--snapshot", lab.snapshots()[0]["id"])]:
        assert "still lives" in spare.agent("restore", *options, code=3).stderr
    assert spare.digest() == blank
    rehearse_the_old_way(lab, spare, "--take-over")

    assert faults(cp1) == ["fork"]
    assert "backup settle" in cp1.agent("backup", code=1).stderr
    assert "forked" in cp1.agent("backup", "verify", code=3).stderr
    assert "forked" in spare.agent("restore", "--take-over", code=3).stderr
    write(cp1, "prices", "new")
    cp1.kubectl("delete", "configmap", "prices")
    cp1.agent("undelete", "cm/prices")
    assert values(cp1) == {"prices": "new"}
    [rehearsal, own] = timelines(spare)
    assert (rehearsal["origin"]["host"], rehearsal["origin"]["parent"]) == ("cp2", own["id"])
    assert "of the rehearsal" in spare.agent("history", "show", "cm/prices", "--timeline", rehearsal["id"]).stdout

    assert "--yes" in cp1.agent("backup", "settle", code=3).stderr
    cp1.agent("backup", "settle", "--yes")
    assert not cp1.agent("backup", "settle", "--output", "json").json()["changed"]
    cp1.agent("backup", "verify")
    assert faults(cp1) == []
    stored(cp1, "later")
    lab.replace(cp1)
    cp1.agent("restore")
    assert values(cp1) == {"prices": "new", "later": "1"}
    assert [it["isCurrent"] for it in timelines(cp1)] == [True, False, False]


def test_a_repository_that_a_rehearsal_has_spoilt_under_the_last_release_is_repaired(lab):
    cp1 = lab.one_host(config=STREAMED, agent=released_agent())
    [spare] = lab.up("cp2", config=STREAMED, agent=released_agent())
    cp1.await_stream()
    stored(cp1, "prices", "old")
    rehearse_the_old_way(lab, spare)
    stored(cp1, "prices", "new")
    assert "restored elsewhere" in cp1.agent("backup").stderr

    # After the loss of the cluster, the operator names its timeline.
    shutil.copytree(SHARE / "repo", SHARE / "copy")
    shutil.copy(AGENT, SHARE / "new-agent")
    for host in (cp1, spare):
        host.sh('install /lab/share/new-agent "$(command -v agent)"')
    spare.configure({"backup": {"repository": "/lab/share/copy"}})
    assert "forked" in spare.agent("restore", code=3).stderr
    spare.agent("restore", "--yes", "--timeline", timelines(spare)[-1]["id"])
    assert values(spare) == {"prices": "new"}
    assert [it["isCurrent"] for it in timelines(spare)] == [True, False, False]
    spare.wipe()

    # While it lives, one command settles it.
    cp1.agent("up")
    assert "fork" in faults(cp1)
    cp1.agent("backup", "settle", "--yes")
    cp1.agent("status", "--wait")
    stored(cp1, "later")
    assert "superseded" in cp1.agent("backup", "list").stdout
    cp1.agent("restore", "--replace")
    assert values(cp1) == {"prices": "new", "later": "1"}


def test_a_survivor_that_was_off_does_not_bury_what_the_repository_has(lab):
    cp1, cp2, cp3 = lab.three_hosts()
    cp3.off()
    eventually(lambda: write(cp1, "late"), "a write")
    cp1.agent("backup")
    cp1.wipe()
    cp2.wipe()
    cp3.boot()
    before = cp3.digest()
    assert "restore --replace" in cp3.agent("etcd", "recover", "--yes", code=3).stderr
    assert cp3.digest() == before

    # With the repository away it goes on, and what it has missed shows as a fork.
    (SHARE / "repo").rename(SHARE / "away")
    assert "cannot tell whether the repository has newer data" in cp3.agent("etcd", "recover", "--yes").stderr
    (SHARE / "away").rename(SHARE / "repo")
    assert "fork" in faults(cp3)
    cp3.agent("restore", "--replace")
    assert "late" in values(cp3)
    assert "fork" not in faults(cp3)


def test_a_rerun_says_which_moment_it_has_restored_although_the_stream_has_gone_on(lab):
    cp1 = lab.one_host(config=STREAMED)
    [spare] = lab.up("cp2", config=STREAMED)
    cp1.await_stream()
    spare.cut()

    def interrupt(*options):
        restoring = spare.start_agent("restore", "--take-over", "--output", "json", *options)
        restoring.wait_step("place-data", "done")
        restoring.kill()

    interrupt()
    first = stored(cp1, "after-the-first")
    interrupt("--replace")
    second = stored(cp1, "after-the-second")
    assert first <= spare.agent("restore", "--output", "json").json()["moment"]["revision"] < second
    assert values(spare) == {"after-the-first": "1"}


class TestOneStream:
    @pytest.fixture(scope="class")
    @classmethod
    def cp1(cls, class_lab):
        cp1 = class_lab.one_host(config=STREAMED)
        cp1.await_stream()
        return cp1

    def test_a_time_that_occurs_twice_is_refused_and_hides_no_change(self, cp1):
        [library] = Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1")
        shutil.copy(library, SHARE / "faketime.so")
        good = stored(cp1, "prices", "good")
        time.sleep(1)
        between = datetime.datetime.now(datetime.UTC).isoformat()
        time.sleep(1)
        stored(cp1, "prices", "bad")
        setting = "/etc/systemd/system/agent-.service.d/clock.conf"
        variables = "LD_PRELOAD=/lab/share/faketime.so FAKETIME=-90s DONT_FAKE_MONOTONIC=1"
        cp1.sh(f"mkdir -p $(dirname {setting}); printf '[Service]\\nEnvironment={variables}\\n' >{setting}")
        cp1.sh("systemctl daemon-reload; systemctl restart agent-streamer")
        stored(cp1, "after-the-jump")

        assert "after-the-jump" in cp1.agent("history", "--since", between).stdout
        assert "more than once" in cp1.agent("history", "show", "cm/prices", "--at", between, code=3).stderr
        refusal = cp1.agent("restore", "--replace", "--at", between, code=3).stderr
        earliest = refusal.split("--revision ")[1].split()[0]
        assert int(earliest) >= good
        cp1.sh(f"rm {setting}; systemctl daemon-reload")
        cp1.agent("restore", "--yes", "--replace", "--revision", earliest)
        assert values(cp1) == {"prices": "good"}

    def test_undelete_does_not_take_a_version_from_before_a_gap(self, cp1):
        cp1.await_stream()
        last = stored(cp1, "note", "before the gap")
        cp1.sh("systemctl stop agent-streamer")
        write(cp1, "note", "in the gap")
        cp1.kubectl("delete", "configmap", "note")
        assert "the repository ends at revision" in cp1.agent("undelete", "cm/note", code=3).stderr
        cp1.etcdctl("compact", str(write(cp1, "compacted")))
        cp1.sh("systemctl start agent-streamer")
        cp1.agent("status", "--wait")
        assert "has a gap" in cp1.agent("undelete", "cm/note", code=3).stderr
        assert "has a gap" in cp1.agent("history").stdout
        cp1.agent("undelete", "cm/note", "--at", str(last))
        assert values(cp1)["note"] == "before the gap"

    def test_a_host_that_is_reset_to_a_snapshot_of_its_disk_is_a_fork(self, cp1):
        def with_etcd_stopped(command):
            cp1.agent("stop", "--lose-quorum")
            cp1.sh(command)
            cp1.agent("up")

        with_etcd_stopped("cp -a /var/lib/etcd/member /var/lib/etcd-copy")
        cp1.sh(f"for n in $(seq 200); do {' '.join(cp1.etcdctl_command)} put /filler $n; done")
        stored(cp1, "after-the-snapshot")
        with_etcd_stopped("rm -r /var/lib/etcd/member; mv /var/lib/etcd-copy /var/lib/etcd/member")
        eventually(
            lambda: faults(cp1) == ["fork"] and len([it for it in timelines(cp1) if it["isCurrent"]]) == 2, "a fork"
        )
        [lost] = [it for it in timelines(cp1) if it["isCurrent"] and it.get("origin", {}).get("cause") != "wentBack"]
        cp1.agent("restore", "--yes", "--replace", "--timeline", lost["id"])
        assert "after-the-snapshot" in values(cp1)
        assert faults(cp1) == []

    def test_a_stream_that_is_missing_in_part_or_whole_is_refused(self, class_lab, cp1):
        revision = stored(cp1, "last")
        noted = lambda: json.loads(cp1.read("/var/lib/controlplane-agent/streamed.json"))["revision"]  # noqa: E731
        eventually(lambda: noted() >= revision, "the host's note of the stream")
        cp1.agent("stop", "--lose-quorum")
        for path in SHARE.glob("repo/stream/*/*/*-*[0-9]"):
            if int(path.name.split("-")[1]) >= revision:
                path.unlink()
        assert "the end of the stream is missing" in cp1.agent("restore", "--replace", code=3).stderr

        class_lab.replace(cp1)
        shutil.rmtree(SHARE / "repo/stream")
        assert "is missing" in cp1.agent("backup", "verify", code=1).stderr
        refusal = cp1.agent("restore", "--yes", code=3).stderr.split()
        assert refusal[-2] == "--snapshot"
        cp1.agent("restore", "--yes", *refusal[-2:])
        assert faults(cp1) == []
