"""`top` on a cluster that is full, and on one that is stopped."""

import base64
import json
import os

import pytest
from shop import thing

from harness import eventually

CONFIG = {"backup": {"continuous": True}, "etcd": {"extraArgs": {"quota-backend-bytes": str(24 << 20)}}}


def leaders(top):
    return [top[table][0]["name"] for table in ("kinds", "namespaces", "writers", "objects")]


@pytest.mark.full
def test_top_names_who_has_filled_etcd_under_nospace_and_with_no_api_server(lab):
    cp1 = lab.one_host(config=CONFIG)
    cp1.await_stream()
    cp1.kubectl("create", "namespace", "noisy")
    as_flooder = ("--field-manager=flooder", "--as=robot", "--as-group=system:masters")
    for _ in range(80):
        dump = thing("Secret", "dump", data={"data": base64.b64encode(os.urandom(700_000)).decode()})
        cp1.kubectl("apply", "--server-side", "-n", "noisy", *as_flooder, "-f-", stdin=json.dumps(dump), code=None)
        if "NOSPACE" in cp1.etcdctl("alarm", "list"):
            break
    expected = ["secrets", "noisy", "flooder", "secret/dump -n noisy"]

    top = cp1.agent("top", "--output", "json").json()
    assert top["isOutOfSpace"] and leaders(top) == expected
    dump = top["objects"][0]
    [stored] = json.loads(cp1.etcdctl("get", "/registry/secrets/noisy/dump", "-w", "json"))["kvs"]
    assert dump["bytes"] == sum(len(base64.b64decode(stored[part])) for part in ("key", "value"))
    assert dump["writes"] == stored["version"] and dump["oldBytes"] > 15 << 20
    assert any(it["name"].endswith("robot") and it["resource"] == "secrets" for it in top["users"]), top["users"]
    text = cp1.agent("top").stdout
    print(text)
    assert "NOSPACE" in text and all(name in text for name in expected)

    cp1.sh("mv /etc/kubernetes/manifests/kube-apiserver.yaml /root/")
    eventually(lambda: cp1.run("pgrep", "-x", "kube-apiserver", code=1), "the API server to end", timeout=120)
    assert leaders(cp1.agent("top", "--output", "json").json()) == expected
    cp1.sh("mv /root/kube-apiserver.yaml /etc/kubernetes/manifests/")

    cp1.agent("etcd", "defrag")
    eventually(cp1.api_ready, "the API server", timeout=120)
    cp1.await_stream()
    top = cp1.agent("top", "--since", "1h", "--output", "json").json()
    assert not top["isOutOfSpace"] and "where this stream begins" in top["unchecked"][0]
    assert top["objects"][0] | {"writtenBytes": 0} == dump | {"oldBytes": 0, "writtenBytes": 0}

    cp1.agent("stop", "--lose-quorum", "--yes")
    top = cp1.agent("top", "--output", "json").json()
    assert "no member answers" in top["source"] and top["objects"][0]["bytes"] == dump["bytes"]
