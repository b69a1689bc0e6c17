"""Add-ons and the API server's webhooks, on one host that the tests share."""

import base64
import json
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness import eventually
from harness.api import lab_network

pytestmark = pytest.mark.full

DIR = "/etc/kubernetes/addons"
WEBHOOK_CA = "/etc/kubernetes/webhook-ca.crt"
LAB_ADDRESS = "10.77.0.1"
PASSWORD = "not-for-the-logs"

FILES = {
    "chart/Chart.yaml": "{apiVersion: v2, name: greeter, version: 1.0.0}",
    "chart/templates/map.yaml": """\
apiVersion: v1
kind: ConfigMap
metadata: {name: greeting}
data: {values: {{ toJson .Values | quote }}}
""",
    "widgets/kustomization.yaml": "{resources: [widget.yaml, crd.yaml]}",
    "widgets/widget.yaml": "{apiVersion: lab.test/v1, kind: Widget, metadata: {name: first}, spec: {size: 3}}",
    "widgets/crd.yaml": """\
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: widgets.lab.test}
spec:
  group: lab.test
  scope: Namespaced
  names: {kind: Widget, plural: widgets}
  versions:
    - name: v1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
""",
    "password": PASSWORD,
}


def config_map(name, **data):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data}


KUBE_PROXY = {"kind": "DaemonSet", "name": "kube-proxy"}
VALUES = {"api": "${apiHost}", "port": "${apiPort}", "pods": "${podSubnet}", "nodes": "${nodes}"}
ADDONS = [
    {"name": "greeter", "namespace": "demo", "helm": {"chart": f"{DIR}/chart", "values": VALUES}},
    {"name": "widgets", "namespace": "demo", "kustomize": f"{DIR}/widgets"},
    {"name": "login", "namespace": "demo", "secret": {"files": {"password": f"{DIR}/password"}}},
    {"name": "old", "namespace": "kube-system", "remove": {"kind": "Role", "name": "kube-proxy"}},
    {"name": "legacy", "remove": {"labels": {"lab.test/legacy": "true"}}},
    {"name": "proxy-again", "namespace": "kube-system", "restart": KUBE_PROXY | {"thisHost": True}},
    {"name": "proxy-ready", "namespace": "kube-system", "wait": KUBE_PROXY},
    {"name": "proxy-healthy", "wait": {"url": "http://127.0.0.1:10256/healthz"}},
]


class Webhooks(BaseHTTPRequestHandler):
    """Knows one token, and keeps the audit events that it is sent."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path.startswith("/audit"):
            self.server.events += body["items"]
            body = {}
        else:
            known = body["spec"]["token"] == "visitors-token"
            user = {"username": "visitor", "groups": ["guests"]}
            body["status"] = {"authenticated": known, "user": user if known else {}}
        answer = json.dumps(body).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def blank(module_lab):
    return module_lab.up("cp1")[0]


@pytest.fixture(scope="module")
def webhooks(blank, tmp_path_factory):
    folder = tmp_path_factory.mktemp("webhooks")
    cert, key = folder / "cert.pem", folder / "key.pem"
    subject = ["-subj", "/CN=webhooks", "-addext", f"subjectAltName=IP:{LAB_ADDRESS}"]
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-out", cert, "-keyout", key]
    subprocess.run([*request, *subject], check=True, capture_output=True)
    blank.write(WEBHOOK_CA, cert.read_text(), mode="644")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(cert, key)
    with lab_network():
        server = ThreadingHTTPServer((LAB_ADDRESS, 0), Webhooks)
    server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    server.events = []
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with server:
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def cluster(module_lab, blank, webhooks):
    def webhook(path):
        return {"url": f"https://{LAB_ADDRESS}:{webhooks.server_port}/{path}", "caFile": WEBHOOK_CA}

    for name, content in FILES.items():
        blank.write(f"{DIR}/{name}", content)
    api_server = {
        "tokenWebhook": webhook("authenticate"),
        "audit": {"webhook": webhook("audit")},
        "extraArgs": {"audit-webhook-batch-max-wait": "1s"},
    }
    broken = {"name": "broken", "manifests": {"objects": [config_map("Not_Valid")]}}
    blank.configure({"addons": [*ADDONS, broken], "apiServer": api_server})
    said = blank.agent("bootstrap", code=1).output
    assert PASSWORD not in said
    assert "agent addons" in said
    blank.configure({"addons": ADDONS})
    blank.agent("addons")
    module_lab.wait_for_endpoint()
    return blank


@pytest.fixture
def cp1(cluster):
    yield cluster
    cluster.configure({"addons": ADDONS})


def revisions(host):
    history = host.run("helm", "--kubeconfig=/etc/kubernetes/admin.conf", "history", "greeter", "-ndemo", "-ojson")
    return [revision["status"] for revision in history.json()]


def exists(host, *what):
    return bool(host.kubectl("get", "--ignore-not-found", "-o", "name", *what))


def test_bootstrap_applies_a_chart_a_kustomization_a_secret_and_a_removal(cp1):
    values = json.loads(cp1.get("-ndemo", "configmap", "greeting")["data"]["values"])
    assert values == {"api": "api.lab.test", "port": 6443, "pods": "10.244.0.0/16", "nodes": 1}
    assert revisions(cp1) == ["deployed"]
    assert cp1.get("-ndemo", "widget", "first")["spec"] == {"size": 3}
    assert base64.b64decode(cp1.get("-ndemo", "secret", "login")["data"]["password"]).decode() == PASSWORD
    assert not exists(cp1, "-nkube-system", "role", "kube-proxy")
    assert exists(cp1, "-nkube-system", "rolebinding", "kube-proxy")


def test_the_mended_add_on_has_ended_the_bootstrap_so_up_applies_no_edit(cp1):
    assert cp1.agent("status", "--output", "json", code=None).json()["operation"] is None
    cp1.configure({"scheduler": {"extraArgs": {"no-such-flag": "1"}}})
    steps = cp1.plan("up")
    cp1.configure({"scheduler": None})
    assert steps == []


def test_a_second_run_changes_nothing(cp1):
    def state():
        objects = cp1.get("-ndemo", "configmaps,secrets,widgets,crds")["items"]
        objects.append(cp1.get("-nkube-system", "secret", "controlplane-agent-addons"))
        pods = cp1.get("-nkube-system", "pods", "-lk8s-app=kube-proxy")["items"]
        versions = {(o["kind"], o["metadata"]["name"]): o["metadata"]["resourceVersion"] for o in objects}
        return versions, [pod["metadata"]["uid"] for pod in pods], revisions(cp1), cp1.digest()

    eventually(lambda: exists(cp1, "-ndemo", "configmap", "kube-root-ca.crt"), "the controller manager's own objects")
    before = state()
    cp1.agent("addons")
    assert state() == before


def test_a_removal_by_label_covers_all_kinds(cp1):
    doomed = [("-ndemo", "configmap", "stale"), ("-ndefault", "serviceaccount", "stale"), ("namespace", "stale")]
    for what in doomed:
        cp1.kubectl("create", *what)
        cp1.kubectl("label", *what, "lab.test/legacy=true")
    cp1.agent("addons")
    assert [what for what in doomed if exists(cp1, *what)] == []
    assert exists(cp1, "-ndemo", "configmap", "greeting")


def test_a_failing_entry_names_itself_and_can_be_run_again(cp1):
    def configure(**data):
        broken = {"name": "broken", "manifests": {"objects": [config_map("culprit", **data)]}}
        after = {"name": "after", "manifests": {"objects": [config_map("after")]}}
        cp1.configure({"addons": [*ADDONS, broken, after]})

    configure(**{"not a key": "x"})
    failure = cp1.agent("addons", code=1).stderr
    assert "add-on broken" in failure
    assert "ConfigMap default/culprit" in failure
    assert cp1.api_ready()
    assert not exists(cp1, "configmap", "after")

    configure(key="x")
    cp1.agent("addons")
    assert exists(cp1, "configmap", "after")


def test_skip_addons_leaves_them_out(cp1):
    cp1.configure({"addons": [*ADDONS, {"name": "later", "manifests": {"objects": [config_map("later")]}}]})
    cp1.agent("upgrade", "--yes", "--skip-addons")
    assert not exists(cp1, "configmap", "later")
    cp1.agent("upgrade", "--yes")
    assert exists(cp1, "configmap", "later")


def test_the_token_webhook_decides_who_a_token_is(cp1):
    def who_is(token, code):
        server = [f"--server=https://{cp1.address}:6443", "--certificate-authority=/etc/kubernetes/pki/ca.crt"]
        whoami = ["auth", "whoami", "-ojson"]
        return cp1.run("kubectl", "--kubeconfig=/dev/null", *server, f"--token={token}", *whoami, code=code)

    user = who_is("visitors-token", 0).json()["status"]["userInfo"]
    assert (user["username"], user["groups"]) == ("visitor", ["guests", "system:authenticated"])
    assert "Unauthorized" in who_is("another-token", 1).stderr


def test_the_audit_webhook_gets_events_but_no_secrets(cp1, webhooks):
    cp1.kubectl("create", "secret", "generic", "audited", f"--from-literal=password={PASSWORD}")

    def is_ours(event):
        return event["verb"] == "create" and event.get("objectRef", {}).get("name") == "audited"

    eventually(lambda: any(map(is_ours, webhooks.events)), "the Secret's audit event")
    assert base64.b64encode(PASSWORD.encode()).decode() not in json.dumps(webhooks.events)
