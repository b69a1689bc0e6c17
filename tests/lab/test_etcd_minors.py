"""One quiet host takes two minors of etcd in a row, with no raft snapshot in between."""

import pytest

pytestmark = pytest.mark.full


def etcd(version):
    return {"etcd": {"imageTag": f"{version}-0"}}


def test_one_upgrade_takes_each_stop_and_clears_the_log_of_entries_of_3_5(lab):
    cp1 = lab.one_host(version="1.34.3", images=["etcd-3.5.32", "etcd-3.6.11", "etcd-3.7.0"])
    cp1.kubectl("create", "configmap", "kept")
    cp1.configure(etcd("3.7.0"))
    said = cp1.agent("upgrade", timeout=600).stderr
    assert all(way in said for way in ("v3.5.16 to v3.5.32", "v3.5.32 to v3.6.11", "v3.6.11 to v3.7.0"))
    assert [member["version"] for member in cp1.agent("etcd", "members", "-o", "json").json()] == ["v3.7.0"]
    cp1.get("configmap", "kept", local=True)
    assert cp1.plan("upgrade") == []
