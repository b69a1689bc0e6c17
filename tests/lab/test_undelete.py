"""`undelete` on one host. The tests share a cluster, and each has a namespace of its own."""

import base64
import datetime
import time

import pytest
import shop
import yaml
from shop import apply, thing

from harness import eventually


@pytest.fixture(scope="module")
def cp1(module_lab):
    cp1 = module_lab.one_host(config={"backup": {"continuous": True}})
    cp1.await_stream()
    return cp1


def undelete(host, *args, code=0):
    result = host.agent("undelete", *args, "--output", "json", code=code).json()
    return {f"{it['resource']}/{it['name']}": it for it in result["objects"]}


def test_a_deleted_namespace_comes_back_and_a_bad_edit_is_found_and_undone(cp1):
    shop.build(cp1, "shop")
    assert "from the stream at" in shop.delete_and_bring_back(cp1, "shop", 0).stderr
    shop.helm(cp1, "shop", "upgrade", "web", "/root/chart", "--set=colour=blue")
    edit = ("patch", "-n", "shop", "configmap/settings", "-p", '{"data": {"colour": "wrong"}}')
    cp1.kubectl(*edit, "--as=intern", "--as-group=system:masters")

    changes = cp1.agent("history", "cm/settings", "-n", "shop", "--output", "json").json()["changes"]
    assert [it["change"] for it in changes] == ["created", "deleted", "created", "changed", "changed"]
    assert [changes[n]["user"] for n in (1, 4)] == [
        "kubernetes-admin (deleted the namespace)",
        "kubernetes-admin as intern",
    ]
    good = ("cm/settings", "-n", "shop", "--at", changes[3]["time"])
    assert "+  colour: blue" in undelete(cp1, *good, "--overwrite")["configmaps/settings"]["diff"]
    assert cp1.get("-n", "shop", "configmap/settings")["data"] == {"colour": "blue"}


@pytest.mark.full
@pytest.mark.minutes(6)
def test_a_killed_run_is_finished_and_the_garbage_collector_takes_nothing(cp1):
    shop.build(cp1, "killed")
    before = shop.facts(cp1, "killed")
    cp1.kubectl("delete", "namespace", "killed", "--wait=false")
    assert undelete(cp1, "ns/killed", "--dry-run")["secrets/password"]["action"] in ("blocked", "create")
    for awaited in ("secrets", "persistentvolumeclaims", "tills", "link objects"):
        run = cp1.start_agent("undelete", "namespace", "killed", "--output", "json")
        run.wait_line(lambda line, awaited=awaited: awaited in line and '"started"' in line)
        run.kill()
        cp1.agent("backup")
    undelete(cp1, "ns/killed")
    assert {it["action"] for it in undelete(cp1, "ns/killed").values()} == {"same", "skip"}
    eventually(lambda: cp1.run("pgrep", "-f", "tls.crt", code=1), "the throwaway servers to end")
    shop.await_pods(cp1, "killed")
    time.sleep(300)
    assert shop.facts(cp1, "killed") == before
    apply(cp1, "killed", thing("Secret", "password", stringData={"password": "no conflict"}))


@pytest.mark.full
def test_a_crd_and_an_owner_bring_their_objects_and_a_selector_only_its_own(cp1):
    shop.define_tills(cp1)
    cp1.kubectl("create", "namespace", "tills")
    apply(
        cp1, "tills", thing("Till", "one", "lab.test/v1"), thing("Till", "two", "lab.test/v1", {"labels": {"a": "b"}})
    )
    apply(cp1, "tills", thing("ConfigMap", "of-one", metadata=shop.owned_by(cp1, "tills", "till/one")))
    assert "--at" in cp1.agent("undelete", "tl/one", "-n", "tills", code=3).stderr
    assert "no backup has" in cp1.agent("undelete", "cm/never", code=3).stderr
    assert "no kind is called" in cp1.agent("undelete", "deplyment/web", code=2).stderr
    assert "--selector" in cp1.agent("undelete", "ns/tills", "-l", "a in", code=2).stderr

    cp1.kubectl("delete", "-n", "tills", "till/one", "--cascade=foreground")
    assert set(undelete(cp1, "Till/one", "-n", "tills")) == {"tills.lab.test/one", "configmaps/of-one"}
    cp1.kubectl("delete", "crd/tills.lab.test")
    # The garbage collector may not know so new a kind yet.
    cp1.kubectl("delete", "-n", "tills", "cm/of-one", "--ignore-not-found")
    assert "undelete crd/tills.lab.test" in cp1.agent("undelete", "tills.lab.test/two", "-n", "tills", code=3).stderr
    undelete(cp1, "crd/tills.lab.test")
    assert (
        cp1.get("-n", "tills", "cm/of-one")["metadata"]["ownerReferences"]
        == shop.owned_by(cp1, "tills", "till/one")["ownerReferences"]
    )

    cp1.kubectl("delete", "namespace", "tills")
    assert set(undelete(cp1, "ns/tills", "-l", "a in (b, c)")) == {"namespaces/tills", "tills.lab.test/two"}
    cp1.kubectl("delete", "namespace", "tills")
    assert set(undelete(cp1, "cm/of-one", "-n", "tills")) == {"namespaces/tills", "configmaps/of-one"}
    assert "ownerReferences" not in cp1.get("-n", "tills", "cm/of-one")["metadata"]


@pytest.mark.full
def test_each_obstacle_is_named_and_the_rest_comes_back(cp1):
    shop.define_tills(cp1)
    cp1.kubectl("create", "namespace", "hard")
    service = {"type": "NodePort", "clusterIP": "10.96.0.99", "ports": [{"port": 80, "nodePort": 30099}]}
    token = {"annotations": {"kubernetes.io/service-account.name": "default"}}
    apply(
        cp1,
        "hard",
        shop.volume("scratch", "Delete"),
        thing("PersistentVolumeClaim", "scratch", spec=shop.CLAIM | {"volumeName": "scratch"}),
        thing("Service", "web", spec=service),
        thing("ConfigMap", "guarded", metadata={"labels": {"guarded": "yes"}}),
        thing("ConfigMap", "held", metadata={"finalizers": ["lab.test/hold"]}),
        thing("ServiceAccount", "default"),
        thing("Secret", "token", metadata=token, type="kubernetes.io/service-account-token"),
        thing("Till", "one", "lab.test/v1"),
    )
    cp1.kubectl("wait", "-n", "hard", "pvc/scratch", "--for=jsonpath={.status.phase}=Bound")
    cp1.kubectl("delete", "namespace", "hard", "--wait=false")
    refusal = cp1.agent("undelete", "ns/hard", code=3).stderr
    assert "still terminating" in refusal and "lab.test/hold" in refusal
    cp1.kubectl("patch", "-n", "hard", "cm/held", "--type=merge", "-p", '{"metadata": {"finalizers": null}}')
    cp1.kubectl("delete", "namespace/hard", "pv/scratch", "crd/tills.lab.test", "--ignore-not-found")

    rule = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["configmaps"], "operations": ["CREATE"]}
    hook = {
        "name": "down.lab.test",
        "clientConfig": {"url": "https://127.0.0.1:9"},
        "rules": [rule],
        "sideEffects": "None",
    }
    hook |= {"admissionReviewVersions": ["v1"], "objectSelector": {"matchLabels": {"guarded": "yes"}}}
    guard = thing("ValidatingWebhookConfiguration", "down", "admissionregistration.k8s.io/v1", webhooks=[hook])
    apply(cp1, "default", guard, thing("Service", "squatter", spec=service))
    result = undelete(cp1, "ns/hard", code=1)
    assert {name for name, it in result.items() if it["action"] == "blocked"} == {
        "configmaps/guarded",
        "tills.lab.test/one",
    }
    assert "down.lab.test" in result["configmaps/guarded"]["reason"]
    assert "no longer served" in result["tills.lab.test/one"]["reason"]
    assert all(taken in result["services/web"]["reason"] for taken in ("10.96.0.99", "30099"))
    assert result["persistentvolumeclaims/scratch"]["dataLost"]
    assert cp1.get("-n", "hard", "pvc/scratch")["status"]["phase"] == "Pending"
    new_token = eventually(lambda: cp1.get("-n", "hard", "secret/token").get("data"), "a token")["token"]
    whoami = ("--kubeconfig=/dev/null", "-s", "https://localhost:6443", "--insecure-skip-tls-verify", "auth", "whoami")
    assert "hard:default" in cp1.run("kubectl", f"--token={base64.b64decode(new_token).decode()}", *whoami).stdout

    cp1.kubectl("delete", "validatingwebhookconfiguration/down")
    shop.define_tills(cp1)
    result = undelete(cp1, "ns/hard", code=1)
    assert {name for name, it in result.items() if it["action"] == "create"} == {
        "configmaps/guarded",
        "tills.lab.test/one",
    }
    assert result["services/web"]["action"] == "differs"


@pytest.mark.full
def test_show_prints_what_kubectl_printed_for_every_kind_also_from_the_repository_alone(module_lab, cp1):
    shop.build(cp1, "shown")
    kinds = [
        it for it in cp1.kubectl("api-resources", "--verbs=watch", "-o", "name").split() if it != "events.events.k8s.io"
    ]
    cp1.kubectl("apply", "-f", "-", stdin=(shop.HERE / "every-kind.yaml").read_text())
    request = cp1.sh("openssl req -new -key /etc/kubernetes/pki/sa.key -subj /CN=x | base64 -w0")
    spec = {"request": request, "signerName": "lab.test/x", "usages": ["client auth"]}
    apply(cp1, "shown", thing("CertificateSigningRequest", "x", "certificates.k8s.io/v1", spec=spec))
    cp1.sh("systemctl stop kubelet")
    then = {}
    for kind in kinds:
        listing = cp1.get(kind, "-A")
        assert listing["items"], f"the test has no {kind}"
        then |= {it["metadata"]["uid"]: it for it in listing["items"] if it["kind"] != "Lease" or "shown" in str(it)}
    cp1.kubectl("create", "configmap", "end")
    at = datetime.datetime.now(datetime.UTC).isoformat()
    cp1.kubectl("delete", "-n", "shown", "secret/password")

    def assert_shown(**options):
        printed = cp1.agent("history", "show", ",".join(kinds), "--at", at, "--show-secrets", **options).stdout
        shown = {it["metadata"]["uid"]: it for it in yaml.safe_load(printed)["items"]}
        versions = {uid: it["metadata"]["resourceVersion"] for uid, it in shown.items()}
        unchanged = {uid: it for uid, it in then.items() if versions[uid] == it["metadata"]["resourceVersion"]}
        assert {it["kind"] for it in unchanged.values()} == {it["kind"] for it in then.values()}
        assert {uid: shown[uid] for uid in unchanged} == unchanged

    assert_shown(container=True)
    diff = cp1.agent("history", "diff", "ns/shown", "--from", at).stdout
    assert "-  password: (hidden)" in diff and "aHVudGVyMg" not in diff
    cp1.kubectl(
        "create",
        "-f",
        "-",
        stdin=cp1.agent("history", "show", "secret/password", "-n", "shown", "--show-secrets").stdout,
    )
    module_lab.replace(cp1)
    assert_shown()
    assert "secret/password" in cp1.agent("history", "--deleted", "--since", "10m").stdout
