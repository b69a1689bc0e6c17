"""The continuous backup of one host. The tests share a cluster, and each leaves it running and streaming."""

import datetime
import json
import time

import pytest

from harness import eventually
from harness.paths import SHARE

REPOSITORY = SHARE / "repo"


@pytest.fixture(scope="module")
def cp1(module_lab):
    cp1 = module_lab.one_host()
    cp1.configure({"backup": {"continuous": True}})
    processes = cp1.sh("pgrep 'etcd|kube-apiserver'")
    cp1.agent("upgrade")
    cp1.await_stream()
    assert cp1.sh("pgrep 'etcd|kube-apiserver'") == processes
    return cp1


def write(host, value):
    """Returns its revision, once that is stored."""
    manifest = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "note"}, "data": {"value": value}}
    written = host.kubectl("apply", "-f", "-", "-o", "json", stdin=json.dumps(manifest), local=True)
    revision = int(json.loads(written)["metadata"]["resourceVersion"])
    eventually(lambda: any(int(path.name.split("-")[1]) >= revision for path in segments()), "its segment")
    return revision


def read(host):
    return host.get("configmap", "note", local=True)["data"]["value"]


def segments():
    return sorted(REPOSITORY.glob("stream/*/*/*-*[0-9]"), key=lambda path: path.name)


def windows(host):
    return host.agent("backup", "list", "--windows", "--output", "json").json()


def faults(host):
    return " ".join(it["problem"] for it in host.agent("status", "--output", "json", code=None).json()["faults"])


@pytest.mark.full
def test_a_restore_goes_back_to_a_moment_and_then_forward_on_the_old_timeline(module_lab, cp1):
    write(cp1, "good")
    between = datetime.datetime.now(datetime.UTC).isoformat()
    later = write(cp1, "later")
    result = cp1.agent("restore", "--yes", "--replace", "--at", between)
    assert "the cluster goes back to" in result.stderr
    assert read(cp1) == "good"
    assert write(cp1, "on the new timeline") > later

    module_lab.replace(cp1)
    assert (
        cp1.agent("restore", "--yes", "--revision", str(later), "--output", "json").json()["moment"]["revision"]
        == later
    )
    assert read(cp1) == "later"
    cp1.await_stream()
    write(cp1, "last")
    assert len({window["etcdClusterId"] for window in windows(cp1)}) == 3
    assert "ANY MOMENT FROM" in cp1.agent("backup", "list").stdout
    assert "The nearest moment after it" in cp1.agent("restore", "--replace", "--at", "1h ago", code=3).stderr
    module_lab.restic("check")


@pytest.mark.full
def test_the_drill_compares_two_bases_and_a_damaged_segment_leads_to_a_new_stream(cp1):
    cp1.agent("backup")
    revision = write(cp1, "drilled")
    drill = cp1.agent("backup", "verify", "--output", "json").json()["stream"]
    assert drill["equalKeys"] > 100
    assert drill["reached"]["revision"] >= revision

    damaged = segments()[-1]
    write(cp1, "behind the damage")
    cp1.sh("systemctl stop agent-streamer")  # or it would repair the stream by itself
    damaged.write_bytes(damaged.read_bytes()[:-1])
    refusal = cp1.agent("restore", "--replace", code=3).stderr
    assert damaged.name in refusal
    plan = cp1.agent("restore", "--replace", "--dry-run", "--revision", refusal.split()[-1]).stdout
    assert "Not checked: what happened after" in plan and damaged.name in plan
    damaged.unlink()
    assert "has a gap" in cp1.agent("restore", "--replace", code=3).stderr
    assert "has a gap" in cp1.agent("backup", "verify", code=1).stderr
    cp1.sh("systemctl start agent-streamer")
    eventually(lambda: windows(cp1)[0]["stream"] != damaged.parent.name, "a new stream with its base")
    write(cp1, "in the new stream")
    cp1.agent("backup", "verify")
    cp1.agent("restore", "--replace", "--dry-run")


def delete_and_compact(host, key):
    revision = json.loads(host.etcdctl("del", key, "-w", "json"))["header"]["revision"]
    host.etcdctl("compact", str(revision))
    return revision


@pytest.mark.full
def test_a_repository_that_is_away_is_reported_and_the_writes_wait_on_the_disk(cp1):
    before = cp1.await_stream() and windows(cp1)
    REPOSITORY.rename(SHARE / "away")
    cp1.sh(f"for n in $(seq 80); do head -c 1M /dev/urandom | {' '.join(cp1.etcdctl_command)} put /large; done")
    eventually(lambda: "cannot store it" in faults(cp1), "the fault")
    assert "controlplane_agent_stream_lag_seconds 0" not in cp1.agent("metrics").stdout
    peak = cp1.sh("grep VmHWM /proc/$(systemctl show -P MainPID agent-streamer)/status").split()[1]
    print(f"the streamer has used {int(peak) >> 10} MiB")
    assert not REPOSITORY.exists()
    compacted = delete_and_compact(cp1, "/large")
    (SHARE / "away").rename(REPOSITORY)
    eventually(lambda: windows(cp1)[0]["to"]["revision"] >= compacted, "the stream to catch up")
    assert windows(cp1)[0]["stream"] == before[0]["stream"]


@pytest.mark.full
def test_a_restart_while_the_repository_is_away_leaves_a_gap_that_ends_with_a_new_base(cp1):
    before = cp1.await_stream() and windows(cp1)
    REPOSITORY.rename(SHARE / "away")
    cp1.etcdctl("put", "/lost", "value")
    cp1.sh("systemctl restart agent-streamer")
    delete_and_compact(cp1, "/lost")
    (SHARE / "away").rename(REPOSITORY)
    eventually(lambda: windows(cp1)[0]["stream"] != before[0]["stream"], "a new stream")
    cp1.await_stream()
    old = windows(cp1)[1]
    inside_the_gap = str(old["to"]["revision"] + 1)
    refusal = cp1.agent("restore", "--replace", "--revision", inside_the_gap, code=3).stderr
    assert f"no backup or stream covers revision {inside_the_gap}" in refusal


@pytest.mark.full
def test_retention_keeps_the_base_of_its_window_and_a_backup_restores_alone(module_lab, cp1):
    cp1.configure({"backup": {"keep": {"last": 1, "hourly": 0, "daily": 0}, "keepStream": "20s"}})
    old = write(cp1, "too old")
    write(cp1, "in the base")  # or the base itself could be of the old revision
    anchor = cp1.agent("backup", "--output", "json").json()["backup"]
    time.sleep(21)
    wanted = write(cp1, "inside the window")
    cp1.agent("backup")
    write(cp1, "in the last backup")
    last = cp1.agent("backup", "--output", "json").json()["backup"]
    assert anchor in [entry["id"] for entry in cp1.agent("backup", "list", "--output", "json").json()]
    assert len(windows(cp1)) == 1
    cp1.agent("restore", "--replace", "--dry-run", "--revision", str(wanted))
    cp1.agent("restore", "--replace", "--dry-run", "--revision", str(old), code=3)

    write(cp1, "only in the stream")
    module_lab.replace(cp1)
    cp1.agent("restore", "--yes", "--snapshot", last)
    assert read(cp1) == "in the last backup"
