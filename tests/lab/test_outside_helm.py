"""Add-ons with Helm 4. The tests share one host, and each has a release of its own."""

import json

import pytest
from charts import install_helm_4, serve_charts, write_chart
from shop import CRD

from harness import eventually
from harness.host import ADMIN

pytestmark = [pytest.mark.full, pytest.mark.outside]

CHART = "/etc/kubernetes/addons/greeter"
FILES = {
    "crds/till.yaml": CRD,
    "templates/all.yaml": """\
apiVersion: v1
kind: ConfigMap
metadata: {name: greeting}
data: {word: {{ .Values.word | quote }}, helm: {{ .Capabilities.HelmVersion.Version | quote }}}
---
apiVersion: lab.test/v1
kind: Till
metadata: {name: one}
spec: {word: {{ .Values.word | quote }}}
{{- if .Values.password }}{{ fail (print "cannot use " .Values.password) }}{{ end }}
{{- if .Values.hang }}
---
apiVersion: batch/v1
kind: Job
metadata: {name: never, annotations: {helm.sh/hook: pre-upgrade}}
spec:
  template:
    spec: {restartPolicy: Never, nodeSelector: {no-such: node}, containers: [{name: main, image: none}]}
{{- end }}
""",
}


@pytest.fixture(scope="module")
def cp1(module_lab):
    [cp1] = module_lab.up("cp1", version="1.37.2", defaults=True)
    install_helm_4(cp1)
    write_chart(cp1, CHART, "greeter", "1.0.0", FILES)
    chart = {"chart": "greeter", "repository": serve_charts(module_lab, cp1, CHART), "version": "1.0.0"}
    cp1.configure({"addons": [{"name": "first", "namespace": "first", "helm": chart | {"values": {"word": "hello"}}}]})
    cp1.agent("bootstrap")
    module_lab.wait_for_endpoint()
    return cp1


def configure(host, name, **values):
    host.configure({"addons": [{"name": name, "namespace": name, "helm": {"chart": CHART, "values": values}}]})


def apply(host, name, **values):
    configure(host, name, **values)
    host.agent("addons")


def revisions(host, name):
    history = host.run("helm", f"--kubeconfig={ADMIN}", "history", name, "-n", name, "-ojson")
    return [revision["status"] for revision in history.json()]


def assert_made(host, name, word, helm="v4"):
    data = host.get("-n", name, "configmap/greeting")["data"]
    assert (data["word"], data["helm"][:2], host.get("-n", name, "till/one")["spec"]["word"]) == (word, helm, word)


def test_bootstrap_installs_from_a_repository_and_a_second_run_changes_nothing(cp1):
    assert_made(cp1, "first", "hello")
    cp1.agent("addons")
    assert revisions(cp1, "first") == ["deployed"]


def test_new_values_win_over_edits_by_hand_and_a_missing_object_comes_back(cp1):
    apply(cp1, "edited", word="one")
    for what, field in (("configmap/greeting", "data"), ("till/one", "spec")):
        cp1.kubectl("patch", "-n", "edited", what, "--type=merge", "-p", json.dumps({field: {"word": "by hand"}}))
    apply(cp1, "edited", word="two")
    assert_made(cp1, "edited", "two")
    cp1.kubectl("delete", "-n", "edited", "configmap/greeting")
    cp1.agent("addons")
    assert_made(cp1, "edited", "two")
    assert revisions(cp1, "edited") == ["superseded", "superseded", "deployed"]


def test_a_release_of_helm_3_is_left_alone_and_then_upgraded(cp1):
    configure(cp1, "older", word="one")
    cp1.agent("addons", env={"PATH": "/usr/sbin:/usr/bin:/lab/tools/bin:/usr/local/bin"})
    cp1.agent("addons")
    assert_made(cp1, "older", "one", helm="v3")
    apply(cp1, "older", word="two")
    assert_made(cp1, "older", "two")


def test_a_release_that_a_person_has_applied_server_side_is_taken_over(cp1):
    install = ("install", "theirs", CHART, "-n", "theirs", "--create-namespace", "--server-side", "--set=word=one")
    cp1.run("helm", f"--kubeconfig={ADMIN}", *install)
    apply(cp1, "theirs", word="two")
    assert_made(cp1, "theirs", "two")
    assert revisions(cp1, "theirs") == ["superseded", "deployed"]


def test_a_revision_that_a_killed_run_left_pending_is_dropped(cp1):
    apply(cp1, "killed", word="one")
    configure(cp1, "killed", word="two", hang=True)
    run = cp1.start_agent("addons")
    eventually(lambda: cp1.get("-n", "killed", "job/never"), "the hook")
    run.kill()
    assert revisions(cp1, "killed") == ["deployed", "pending-upgrade"]
    apply(cp1, "killed", word="three")
    assert_made(cp1, "killed", "three")
    assert revisions(cp1, "killed") == ["superseded", "deployed"]


def test_an_error_names_the_entry_and_not_the_password(cp1):
    configure(cp1, "broken", word="one", password="not-for-the-logs")
    said = cp1.agent("addons", code=1).output
    assert "add-on broken" in said and "cannot use" in said and "not-for-the-logs" not in said
    apply(cp1, "broken", word="one")
    assert_made(cp1, "broken", "one")
