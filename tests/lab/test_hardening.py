"""`hardening: cis` on a control plane and a worker, and the OIDC example."""

import json

import pytest
import yaml
from issuer import Issuer

from harness import ROOT, eventually

pytestmark = pytest.mark.full

AUTHENTICATION = "/etc/kubernetes/apiserver/authentication.yaml"
TLS = ["cert-file", "key-file", "trusted-ca-file", "peer-cert-file", "peer-key-file"]
# By program, the flags of the benchmark: their value, True for any, and None for one that must be absent.
FLAGS = {
    "kube-apiserver": {
        "token-auth-file": None,
        "disable-admission-plugins": None,
        "authorization-mode": "Node,RBAC",
        "enable-admission-plugins": "NodeRestriction,DenyServiceExternalIPs,EventRateLimit",
        "profiling": "false",
        "audit-log-maxage": "30",
        "audit-log-maxbackup": "10",
        "audit-log-maxsize": "100",
        "service-account-lookup": None,
        "service-account-extend-token-expiration": "false",
        **dict.fromkeys(["kubelet-client-certificate", "kubelet-client-key", "kubelet-certificate-authority"], True),
        **dict.fromkeys(["audit-log-path", "audit-policy-file", "service-account-key-file", "client-ca-file"], True),
        **dict.fromkeys(
            ["etcd-certfile", "etcd-keyfile", "etcd-cafile", "tls-cert-file", "tls-private-key-file"], True
        ),
        **dict.fromkeys(["encryption-provider-config", "tls-cipher-suites"], True),
    },
    "kube-controller-manager": {
        "profiling": "false",
        "use-service-account-credentials": "true",
        "bind-address": "127.0.0.1",
        **dict.fromkeys(["terminated-pod-gc-threshold", "service-account-private-key-file", "root-ca-file"], True),
    },
    "kube-scheduler": {"profiling": "false", "bind-address": "127.0.0.1"},
    "etcd": {
        "client-cert-auth": "true",
        "peer-client-cert-auth": "true",
        "auto-tls": None,
        "peer-auto-tls": None,
        **dict.fromkeys(TLS, True),
    },
}


@pytest.fixture(scope="module")
def hosts(module_lab):
    cp1, w6 = module_lab.up("cp1", "w6", config={"hardening": "cis"})
    cp1.agent("bootstrap")
    module_lab.wait_for_endpoint()
    w6.agent("join", "--ticket", "-", stdin=cp1.agent("ticket").stdout)
    return cp1, w6


@pytest.mark.parametrize("program", FLAGS)
def test_the_running_programs_have_the_benchmarks_flags(hosts, program):
    words = hosts[0].sh(f"tr '\\0' '\\n' </proc/$(pidof {program})/cmdline").splitlines()[1:]
    running = dict(word.removeprefix("--").split("=", 1) for word in words)
    found = {flag: flag in running if wanted is True else running.get(flag) for flag, wanted in FLAGS[program].items()}
    assert found == FLAGS[program]


def test_the_files_are_roots_alone_also_after_a_renewal(hosts):
    hosts[0].agent("certs", "renew", "--all")
    places = "/etc/kubernetes /var/lib/kubelet/config.yaml /etc/systemd/system/kubelet.service"
    for host in hosts:
        assert host.sh(f"find {places} -type f ! -name README \\( -perm /177 -o ! -user root \\)") == ""
    assert hosts[0].sh("stat -c '%a %U:%G' /var/lib/etcd") == "700 etcd:etcd"
    assert hosts[0].plan("upgrade") == []


def test_the_kubelets_run_with_the_benchmarks_settings(hosts):
    for host in hosts:
        path = f"/api/v1/nodes/{host.name}/proxy/configz"
        config = json.loads(eventually(lambda path=path: hosts[0].kubectl("get", "--raw", path)))["kubeletconfig"]
        assert (config["authentication"]["anonymous"]["enabled"], config["authorization"]["mode"]) == (False, "Webhook")
        assert (config["podPidsLimit"], config["seccompDefault"], config["rotateCertificates"]) == (4096, True, True)
        assert (config.get("readOnlyPort", 0), config["makeIPTablesUtilChains"]) == (0, True)
        assert len(config["tlsCipherSuites"]) == 6
    assert hosts[0].run_pod("hardened", hosts[1]) == "hello from hardened"


def test_the_oidc_example_logs_in(hosts, tmp_path):
    cp1, example = hosts[0], yaml.safe_load((ROOT / "examples/oidc.yaml").read_text())
    with Issuer(tmp_path) as issuer:
        file = example["roles"]["controlPlane"]["files"][AUTHENTICATION]
        own_issuer = f"url: {issuer.url}\n      certificateAuthority: {json.dumps(issuer.ca)}"
        file["content"] = file["content"].replace("url: https://login.example.org", own_issuer)
        cp1.configure({"apiServer": example["apiServer"], "roles": example["roles"]})
        cp1.agent("upgrade")

        def whoami(audience, code):
            token = issuer.token(aud=audience, email="user@example.org", groups=["admins"])
            login = [f"--server=https://{cp1.address}:6443", "--certificate-authority=/etc/kubernetes/pki/ca.crt"]
            return cp1.run("kubectl", "--kubeconfig=/dev/null", *login, f"--token={token}", "auth", "whoami", code=code)

        said = eventually(lambda: whoami("kubernetes", 0), "the API server to fetch the issuer's keys").stdout
        assert "oidc:user@example.org" in said
        assert "oidc:admins" in said
        whoami("another-service", 1)
