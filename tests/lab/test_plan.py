"""The plan of `apply` has the verdict of the real run, and afterwards the hosts are as the config says."""

import copy
import json

import pytest
import shop

from harness import eventually
from harness.laptop import HOME, Laptop
from harness.paths import SHARE

pytestmark = pytest.mark.full

PASSWORD = "/etc/kubernetes/backup-password"
ADDONS = [
    {"name": "web", "helm": {"chart": "./chart", "valuesFiles": ["my values.yaml"]}},
    {"name": "plain", "manifests": {"paths": ["./manifests"]}},
    {"name": "overlay", "kustomize": "kustomize/prod"},
]
FILES = {
    "chart/Chart.yaml": "{apiVersion: v2, name: web, version: 1.0.0}",
    "chart/templates/all.yaml": "kind: ConfigMap\napiVersion: v1\nmetadata: {name: web}\ndata: {a: {{ .Values.a }} }",
    "my values.yaml": "a: one",
    "manifests/plain.yaml": json.dumps(shop.thing("ConfigMap", "plain", data={"a": "one"})),
    "kustomize/prod/kustomization.yaml": "resources: [../base]",
    "kustomize/base/kustomization.yaml": "resources: [map.yaml]",
    "kustomize/base/map.yaml": json.dumps(shop.thing("ConfigMap", "overlay")),
}
CP1, W6 = {"address": "10.77.0.11"}, {"address": "10.77.0.16", "role": "worker", "ssh": {"user": "admin"}}

# Each with the words of its refusal.
REFUSED_EDITS = {
    "needs etcd 3.6": {"kubernetesVersion": "1.37.1"},
    "cannot go back": {"kubernetesVersion": "1.32.3"},
    "cannot download": {"kubernetesVersion": "1.33.99"},
    "networking.serviceSubnet is": {"networking": {"serviceSubnet": "10.112.0.0/16"}},
    "networking.podSubnet is": {"networking": {"podSubnet": "10.200.0.0/16"}},
    "networking.dnsDomain is": {"networking": {"dnsDomain": "other.local"}},
    "set etcd.dataDir": {"etcd": {"dataDir": "/var/lib/other"}},
    "it is in the cluster `lab`": {"clusterName": "other"},
    "add it to apiServer.extraSANs": {"virtualIP": "10.77.0.101"},
    "is the Node cp1": {"nodes": {"cp1": None, "first": CP1}},
    "is the Node w6": {"nodes": {"w6": None, "second": W6}},
    "is listed as a control plane": {"nodes": {"w6": {"role": "control-plane"}}},
    "the control plane would lack": {"apiServer": {"extraArgs": {"oidc-ca-file": "/etc/kubernetes/pki/none.crt"}}},
    "it lacks /srv/none": {"addons": [{"name": "none", "kustomize": "/srv/none"}]},
    "send it with --secret": {"backup": {"passwordFile": "/etc/kubernetes/other"}},
}
# Each with words of its plan.
EDITS = {
    "+    - --v=3": {"scheduler": {"extraArgs": {"v": 3}}},
    "+maxPods: 50": {"kubelet": {"config": {"maxPods": 50}}},
    "this restarts kubelet": {"labels": {"example.org/rack": "a"}},
    "+net.core.somaxconn": {"sysctls": {"net.core.somaxconn": "2048"}},
    "/etc/greeting: new": {"files": {"/etc/greeting": {"content": "hello"}}},
    "apply the add-ons": {"addons": [*ADDONS, {"name": "key", "secret": {"files": {"a": "my values.yaml"}}}]},
}


def on(name, script):
    return lambda lab: lab[name].sh(script)


def kubectl(*words):
    return lambda lab: lab["cp1"].kubectl(*words)


# Each with words of its plan.
DRIFTS = {
    "a disabled timer": (on("cp1", "systemctl disable --now agent-backup.timer"), "agent-backup.timer"),
    "a stopped timer": (on("cp1", "systemctl stop agent-renew.timer"), "agent-renew.timer"),
    "a deleted unit": (on("cp1", "rm /etc/systemd/system/agent-drill.service"), "agent-drill.timer"),
    "a disabled kubelet": (on("w6", "systemctl disable kubelet"), "kubelet.service"),
    "a stopped balancer": (on("w6", "systemctl stop agent-balancer"), "w6: start what is down"),
    "a stopped streamer": (on("cp1", "systemctl stop agent-streamer"), "cp1: start what is down"),
    "a stopped kubelet": (on("w6", "systemctl stop kubelet"), "the kubelet is stopped"),
    "a stopped runtime": (on("w6", "systemctl stop containerd"), "start containerd"),
    "forwarding turned off": (on("w6", "echo 0 >/proc/sys/net/ipv4/ip_forward"), "net.ipv4.ip_forward"),
    "a deleted program": (on("cp1", "rm /usr/local/bin/etcdutl"), "send etcd"),
    "a deleted CNI plugin": (on("w6", "rm /opt/cni/bin/ptp"), "w6: send"),
    "an edited kubelet config": (on("w6", "echo 'podPidsLimit: 9999' >>/var/lib/kubelet/config.yaml"), "-podPidsLimit"),
    "an edited config": (on("cp1", "echo 'profiling: true' >>/etc/kubernetes/agent.yaml"), "cp1: send the config"),
    "an uninstalled chart": (kubectl("delete", "secret", "-l=owner=helm"), "web: its release is not installed"),
    "a deleted object of a chart": (kubectl("delete", "configmap", "web"), "web is missing"),
    "a deleted object": (kubectl("delete", "configmap", "overlay"), "overlay is missing"),
    "an edited object": (kubectl("patch", "configmap", "plain", '-p={"data":{"a":"two"}}'), "plain was edited"),
    "a deleted binding": (kubectl("delete", "clusterrolebinding", "kubeadm:node-proxier"), "cp1: upgrade"),
    "an edited chart": (kubectl("patch", "configmap", "web", '-p={"data":{"a":"three"}}'), "web was edited"),
    "changed values": (lambda _: (HOME / "my values.yaml").write_text("a: two"), "the files beside the config"),
}


@pytest.fixture(scope="class")
def laptop(class_lab):
    laptop = Laptop(class_lab, ["cp1", "w6"], ["kubernetes-1.33.4", "kubernetes-1.34.3"])
    for name, text in FILES.items():
        (HOME / name).parent.mkdir(parents=True, exist_ok=True)
        (HOME / name).write_text(text)
    backup = {"repository": "/lab/share/repo", "passwordFile": PASSWORD}
    laptop.configure({"localBalancer": True, "backup": backup, "addons": ADDONS})
    laptop.serve_mirror()
    laptop.agent("apply", f"--secret={PASSWORD}={SHARE}/password")
    return laptop


def assert_converges(laptop, words, *args):
    plan = laptop.agent("apply", "--dry-run", *args).stdout
    assert words in plan
    laptop.agent("apply", *args)
    laptop.agent("apply", "--check")
    return plan


@pytest.mark.minutes(0.3)
class TestTwoHosts:
    @pytest.mark.parametrize("words", REFUSED_EDITS)
    def test_an_edit_is_refused_by_the_plan_as_by_the_run(self, laptop, words):
        good, before = copy.deepcopy(laptop.config), [host.read("/etc/kubernetes/agent.yaml") for host in laptop.hosts]
        laptop.configure(REFUSED_EDITS[words])
        try:
            for args in (["--dry-run"], []):
                assert words in laptop.agent("apply", *args, code=3).stderr
        finally:
            laptop.config = good
            laptop.configure({})
        assert [host.read("/etc/kubernetes/agent.yaml") for host in laptop.hosts] == before

    def test_nothing_differs_after_the_refusals(self, laptop):
        assert laptop.agent("apply", "--check", "-o=json").json()["changed"] is False

    @pytest.mark.parametrize("words", EDITS)
    def test_an_edit_is_shown_and_applied(self, laptop, words):
        laptop.configure(EDITS[words])
        print(assert_converges(laptop, words))

    @pytest.mark.parametrize("name", DRIFTS)
    def test_drift_is_found_and_repaired(self, laptop, name):
        cause, words = DRIFTS[name]
        cause(laptop.lab)
        assert laptop.agent("apply", "--check", "-o=json", code=1).json()["changed"]
        assert_converges(laptop, words)

    def test_the_repairs_are_real_and_the_files_are_in_the_backups(self, laptop):
        cp1, w6 = laptop.hosts
        assert [cp1.get("configmap", name)["data"]["a"] for name in ("web", "plain")] == ["two", "one"]
        assert cp1.sh("systemctl is-active agent-backup.timer") and w6.sh("systemctl is-enabled kubelet")
        assert "podPidsLimit" not in w6.read("/var/lib/kubelet/config.yaml")
        assert "agent/files/kustomize/base/map.yaml" in laptop.lab.restic("ls", "latest").stdout

    def test_an_edit_by_hand_on_a_control_plane_needs_a_yes(self, laptop):
        laptop.hosts[0].sh("sed -i s/--v=3/--v=4/ /etc/kubernetes/manifests/kube-scheduler.yaml")
        eventually(lambda: "not healthy" not in laptop.agent("apply", "--check", code=1).stdout, "the new scheduler")
        for args in (["--dry-run"], []):
            assert "Pass --yes" in laptop.agent("apply", *args, code=3).stderr
        assert_converges(laptop, "-    - --v=4", "--yes")

    def test_a_secret_is_replaced_only_by_one_that_works(self, laptop):
        (HOME / "typo").write_text("a typo")
        for args in (["--dry-run"], []):
            assert "cannot be used" in laptop.agent("apply", f"--secret={PASSWORD}=typo", *args, code=3).stderr
        assert "which is not" in laptop.agent("apply", "--secret=/etc/typo=typo", code=2).stderr
        assert laptop.hosts[0].read(PASSWORD).strip() == (SHARE / "password").read_text().strip()

    def test_a_second_run_waits_for_the_first_and_a_new_minor_is_previewed(self, laptop):
        laptop.configure({"kubernetesVersion": "1.34.3"})
        assert "would be a minor ahead of cp1" in laptop.agent("apply", "--limit=workers", code=3).stderr
        plan = laptop.agent("apply", "--dry-run")
        assert "+    image: registry.k8s.io/kube-apiserver:v1.34.3" in plan.stdout and "API is down" in plan.stderr
        first = laptop.start("apply")
        first.wait_line("cp1: upgrade to this config")
        first.wait_line(lambda line: line.startswith("cp1: "), timeout=300)
        eventually(lambda: "another `apply`" in laptop.agent("apply", "--dry-run", code=3).stderr, "the turn")
        second = laptop.agent("apply")
        assert "another `apply`" in second.stderr and "up to date" in second.stdout
        first.wait()

    def test_a_dead_worker_is_named_and_stops_nothing_else(self, laptop):
        cp1, w6 = laptop.hosts
        w6.off()
        laptop.configure({"labels": {"example.org/rack": "b"}})
        for args in (["--dry-run"], []):
            assert "w6 cannot be reached" in laptop.agent("apply", *args, code=1).stdout
        assert cp1.get("node", "cp1")["metadata"]["labels"]["example.org/rack"] == "b"
        laptop.agent("apply", "--check", "--skip=w6")
        laptop.configure({"nodes": {"w6": None}})
        assert "Pass --yes" in laptop.agent("apply", "--prune", code=3).stderr
        assert cp1.get("node", "w6")
