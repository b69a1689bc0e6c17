"""Repositories that restic can use and a plain client cannot, and commands that run on two hosts at once."""

import pytest
from damage import raise_alarm
from repositories import VARIABLES, s3

from harness import eventually, together
from harness.paths import SHARE

pytestmark = pytest.mark.full


def stream_warnings(host):
    warnings = host.agent("status", "-o", "json", code=None).json()["warnings"]
    return " ".join(warning["problem"] for warning in warnings if warning["kind"] == "storage")


def assert_restores_the_last_write(lab, host):
    host.kubectl("create", "configmap", "proof")
    revision = int(host.get("configmap", "proof")["metadata"]["resourceVersion"])
    eventually(lambda: host.await_stream()["storedRevision"] >= revision, "its segment", timeout=120)
    lab.replace(host)
    host.agent("restore", "--yes")
    host.get("configmap", "proof", local=True)


def test_a_versioned_bucket_with_a_region_is_streamed_to_and_restored_from(lab, monkeypatch):
    monkeypatch.setenv("MINIO_SITE_REGION", "basement")
    backup, _ = s3(lab)
    [cp1] = lab.up("cp1", config={"backup": backup | {"continuous": True}})
    together(range(2), lambda _: cp1.agent("backup", "init"))
    versioning = "<VersioningConfiguration><Status>Enabled</Status></VersioningConfiguration>"
    login = "--aws-sigv4 aws:amz:basement:s3 -u $AWS_ACCESS_KEY_ID:$AWS_SECRET_ACCESS_KEY"
    cp1.sh(f". {VARIABLES}; curl -fsS {login} -X PUT -d '{versioning}' 'http://10.77.0.1:9000/backups?versioning='")
    cp1.agent("bootstrap")
    lab.wait_for_endpoint()
    assert cp1.await_stream()["boundSeconds"] == 1
    eventually(lambda: "old versions" in stream_warnings(cp1), "the warning")
    assert_restores_the_last_write(lab, cp1)


@pytest.mark.minutes(4)
def test_restic_takes_the_stream_over_when_only_it_can_write(lab):
    cp1 = lab.one_host(config={"backup": {"continuous": True}})
    assert cp1.await_stream()["boundSeconds"] == 1
    cp1.sh("systemctl stop agent-streamer")
    folder = SHARE / "repo/stream"
    folder.rename(SHARE / "stream-before")
    folder.write_text("no folder")
    cp1.sh("systemctl start agent-streamer")

    eventually(lambda: "restic writes" in stream_warnings(cp1), "batches", timeout=150)
    assert cp1.await_stream(timeout=120)["boundSeconds"] == 60
    assert_restores_the_last_write(lab, cp1)


@pytest.mark.minutes(4)
def test_two_hosts_that_stop_at_once_under_an_alarm_leave_the_quorum(lab):
    cp1, cp2, cp3 = lab.three_hosts()
    raise_alarm(cp1, "NOSPACE", "cp1")
    results = together([cp2, cp3], lambda host: host.agent("stop", code=None))
    assert sorted(result.code for result in results) == [0, 3], results
    cp1.etcdctl("get", "any")
    assert cp1.etcdctl("role", "list") == ""

    stopped = cp2 if results[0].code == 0 else cp3
    starting = stopped.start_agent("up")  # its API server gets ready only once the alarm is gone
    eventually(lambda: stopped.etcdctl("get", "any") == "", "its member")
    cp1.agent("etcd", "defrag")
    assert cp1.etcdctl("alarm", "list") == ""
    starting.wait(code=None)
