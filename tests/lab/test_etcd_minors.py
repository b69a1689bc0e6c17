"""One quiet host takes two minors of etcd in a row, with no raft snapshot in between."""

import re

import pytest
import yaml

pytestmark = pytest.mark.full


def etcd(version):
    return {"etcd": {"imageTag": f"{version}-0"}}


def test_etcd_3_7_is_refused_until_the_log_has_no_entry_of_3_5(lab):
    cp1 = lab.one_host(version="1.34.3", config=etcd("3.5.32"), images=["etcd-3.5.32", "etcd-3.6.11", "etcd-3.7.0"])
    cp1.kubectl("create", "configmap", "kept")
    cp1.configure(etcd("3.6.11"))
    cp1.agent("upgrade")

    cp1.configure(etcd("3.7.0"))
    said = cp1.agent("upgrade", code=3).stderr
    assert "entries of etcd 3.5" in said
    cp1.configure(yaml.safe_load(re.search("every host with `(.*?)`", said)[1]))
    cp1.agent("upgrade")

    cp1.configure({"etcd": {"imageTag": "3.7.0-0", "extraArgs": None}})
    cp1.agent("upgrade")
    assert [member["version"] for member in cp1.agent("etcd", "members", "-o", "json").json()] == ["v3.7.0"]
    cp1.get("configmap", "kept", local=True)
