"""What a rotation waits for, and what ends with it. The tests share one host."""

import base64
import json

import pytest
import runbook
from credentials import make_secret, stored_prefix
from issuer import Issuer

from harness import SHARE, eventually

pytestmark = [pytest.mark.full, pytest.mark.minutes(6)]

PLUGIN = "/etc/cni/net.d/calico-kubeconfig"
TRUSTING = {"SSL_CERT_FILE": "/lab/share/issuer/cert.pem"}


@pytest.fixture(scope="module")
def issuer(module_lab):
    module_lab.up("cp1")
    (SHARE / "issuer").mkdir()
    with Issuer(SHARE / "issuer") as server:
        yield server


@pytest.fixture(scope="module")
def cp1(module_lab, issuer):
    host = module_lab["cp1"]
    host.configure({"apiServer": {"serviceAccount": {"issuer": issuer.url}}})
    host.agent("bootstrap")
    module_lab.wait_for_endpoint()
    return host


def dependents(host):
    status = host.agent("rotate", "status", "-o", "json", env=TRUSTING).json()
    return {it["kind"]: it for it in status["dependents"]}


def answer(host, options):
    return host.sh(f"curl -sk -o /dev/null -w '%{{http_code}}' {options} https://{host.address}:6443/api")


def test_the_drill_and_history_open_a_secret_and_history_shows_no_annotation_of_it(cp1):
    make_secret(cp1, "card")
    cp1.kubectl("annotate", "secret", "card", "tool.lab.test/applied=H4sIpacked")
    assert stored_prefix(cp1, "card") == "secretbox:key1"
    cp1.agent("backup")
    assert cp1.agent("backup", "verify", "-o", "json").json()["secret"] == "decrypted"
    assert "H4sIpacked" not in cp1.agent("history", "show", "secret/card").stdout
    assert "H4sIpacked" in cp1.agent("history", "show", "secret/card", "--show-secrets").stdout


def test_after_an_abort_the_withdrawn_ca_gives_no_access_with_the_cross_certificate(cp1):
    cp1.agent("rotate", "ca")
    user = cp1.agent("kubeconfig", "-o", "json").json()["users"][0]["user"]
    cert, key = (base64.b64decode(user[f"client-{part}-data"]).decode() for part in ("certificate", "key"))
    cross = cp1.read("/etc/kubernetes/pki/apiserver.crt").partition("-----END CERTIFICATE-----\n")[2]
    cp1.write("/root/withdrawn.pem", cert + cross + key)
    assert cross and answer(cp1, "--cert /root/withdrawn.pem") == "200"
    cp1.agent("rotate", "abort", "--now")
    assert answer(cp1, "--cert /root/withdrawn.pem") == "401"


def test_the_runbook_for_an_administrator_who_leaves(module_lab, cp1):
    def users():
        return [it["user"] for it in cp1.agent("kubeconfig", "--list", "-o", "json").json()]

    cp1.sh("agent kubeconfig --user ada --group system:masters >/root/ada.yaml")
    token = cp1.agent("ticket", "-o", "json").json()["token"]
    assert answer(cp1, f"-H 'Authorization: Bearer {token}'") == "200"
    listed, _, _, status, finished = (cp1.sh(f"cd /root; {it}") for it in runbook.commands("An administrator leaves"))
    assert "ada" in listed and "ada, issued" in status and "grace" not in status and "no longer work" in finished
    module_lab.wait_for_endpoint()
    assert users() == ["grace"]
    cp1.sh("kubectl --kubeconfig /root/grace.yaml get nodes")
    assert "Unauthorized" in cp1.run("kubectl", "--kubeconfig=/root/ada.yaml", "get", "--raw=/api", code=1).stderr
    assert answer(cp1, f"-H 'Authorization: Bearer {token}'") == "401"


def test_a_new_token_key_waits_for_outside_verifiers_and_finish_for_the_network_plugin(cp1, issuer):
    def publish():
        issuer.documents["/keys"] = json.loads(cp1.kubectl("get", "--raw", "/openid/v1/jwks", local=True))

    def give_plugin_a_token():
        token = cp1.kubectl("create", "token", "default", "--duration=24h", local=True)
        cp1.write(PLUGIN, f"users: [{{name: calico, user: {{token: {token}}}}}]")
        return token

    publish()
    issuer.max_age = 2
    old = give_plugin_a_token()
    assert "lacks the key" in cp1.agent("rotate", "service-account", env=TRUSTING).stderr
    assert cp1.kubectl("create", "token", "default", local=True).split(".")[0] == old.split(".")[0]
    assert "not in use yet" in cp1.agent("rotate", "finish", code=3, env=TRUSTING).stderr
    publish()
    assert "has switched" in cp1.agent("rotate", env=TRUSTING).stdout

    assert f"{PLUGIN} on cp1" in cp1.agent("rotate", "finish", code=3, env=TRUSTING).stderr
    give_plugin_a_token()
    eventually(lambda: "plugin-token" not in dependents(cp1), "the service to report the new token")
    assert "still has the dropped key" in cp1.agent("rotate", "finish", "--now", env=TRUSTING).stdout
    assert answer(cp1, f"-H 'Authorization: Bearer {old}'") == "401"
    publish()
    assert "issuer" not in dependents(cp1)
