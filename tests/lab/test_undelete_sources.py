"""`undelete` and `history` with other sources than one host's stream."""

import pytest
import shop

from harness import eventually

pytestmark = pytest.mark.full


def test_a_plain_backup_of_the_previous_minor_with_the_provider_of_older_clusters(lab):
    cp1 = lab.one_host(images=["kubernetes-1.34.3"])
    path = "/etc/kubernetes/pki/encryption-config.yaml"
    cp1.write(path, cp1.read(path).replace("secretbox", "aescbc"))
    cp1.sh("pkill kube-apiserver")
    eventually(lambda: not cp1.api_ready(), "the API server to stop")
    eventually(cp1.api_ready, "the API server")
    lab.wait_for_endpoint()
    shop.build(cp1, "shop")
    cp1.agent("backup")
    assert "continuous" in cp1.agent("history", code=3).stderr
    assert "from backup" in shop.delete_and_bring_back(cp1, "shop", 300).stderr
    shop.helm(cp1, "shop", "upgrade", "web", "/root/chart", "--set=colour=blue")

    before = shop.facts(cp1, "shop")
    printed = cp1.get("-n", "shop", "statefulset/db")
    cp1.agent("backup")
    cp1.kubectl("delete", "namespace", "shop")
    cp1.configure_version("1.34.3")
    cp1.agent("upgrade")
    lab.wait_for_endpoint()
    assert cp1.agent("history", "show", "sts/db", "-n", "shop", "--output", "json").json() == printed
    cp1.agent("undelete", "ns/shop")
    shop.await_pods(cp1, "shop")
    assert shop.facts(cp1, "shop") == before


def test_the_author_is_found_in_the_audit_log_of_another_host(lab):
    cp1, cp2, cp3 = lab.three_hosts(config={"backup": {"continuous": True}})
    cp1.await_stream()
    cp2.kubectl("create", "configmap", "note", "--as=intern", "--as-group=system:masters", local=True)
    cp3.off()
    listing = eventually(lambda: (it := cp1.agent("history", "cm/note", "--output", "json").json())["changes"] and it)
    assert [change["user"] for change in listing["changes"]] == ["kubernetes-admin as intern"]
    assert cp3.address in listing["unchecked"][0]
