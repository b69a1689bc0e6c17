"""The runbook "Rehearse a disaster", beside a living cluster. The tests share it, and the spare host cp4."""

import base64
import json
import re
import shlex
import time

import pytest

from harness import ROOT, eventually
from harness.host import CONFIG
from harness.lab import PASSWORD, REPOSITORY

pytestmark = [pytest.mark.full, pytest.mark.minutes(8)]

STATE = "/var/lib/controlplane-agent"
VIRTUAL_IP = "10.77.0.100"
PRODUCTION = "10.77.0.11"
HOOK = f"https://{PRODUCTION}:9443"
SETTINGS = {
    "endpoint": None,
    "virtualIP": VIRTUAL_IP,
    "nodes": {"cp2": None, "cp3": None},
    "backup": {"continuous": True},
    "apiServer": {"audit": {"enabled": True, "webhook": {"url": HOOK}}},
}
# Each of these makes an API server call production.
CALLERS = f"""
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {{name: guard}}
webhooks:
- name: guard.lab.test
  clientConfig: {{url: "{HOOK}"}}
  rules: [{{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [configmaps]}}]
  failurePolicy: Ignore
  sideEffects: None
  admissionReviewVersions: [v1]
---
apiVersion: v1
kind: Service
metadata: {{name: outside}}
spec: {{type: ExternalName, externalName: api.lab.test}}
---
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata: {{name: v1.outside.lab.test}}
spec:
  {{group: outside.lab.test, version: v1, groupPriorityMinimum: 100, versionPriority: 1, insecureSkipTLSVerify: true,
   service: {{namespace: default, name: outside, port: 9443}}}}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {{name: tills.lab.test}}
spec:
  group: lab.test
  scope: Cluster
  names: {{plural: tills, kind: Till}}
  versions: [{{name: v1, served: true, storage: true, schema: {{openAPIV3Schema: {{type: object}}}}}}]
"""
CHANGING = """up, up --role worker, bootstrap, join, restore, restore --replace, upgrade, backup, backup init,
    backup settle, backup pin 1, backup rotate-password --new-password-file /etc/hostname, undelete cm/prices, addons,
    adopt, ticket, certs renew, certs approve, rotate all, etcd recover, etcd defrag, etcd remove cp1,
    leave, stop, serve, apply"""
NO_CONVERSION = '{"spec": {"conversion": {"strategy": "None", "webhook": null}}}'
# The spare host sees the repository through a mount of its own, where each of its writes stays visible.
OWN_VIEW = f"""mkdir -p /run/written /run/work
    mount -t overlay overlay -o lowerdir={REPOSITORY},upperdir=/run/written,workdir=/run/work {REPOSITORY}"""
# All that leaves the spare host, but for the resets that answer the load balancer's checks.
COUNT_PACKETS = """nft 'add table inet watch
    add chain inet watch out { type filter hook postrouting priority 0; }
    add rule inet watch out ip daddr 10.77.0.1 tcp sport 6443 tcp flags & rst == rst accept
    add rule inet watch out ip6 daddr fd77::1 tcp sport 6443 tcp flags & rst == rst accept
    add rule inet watch out oifname != lo meta l4proto { tcp, udp } counter'"""


def watch(spare):
    spare.sh(f"{OWN_VIEW}\n{COUNT_PACKETS}")


def packets(spare):
    return sum(map(int, re.findall(r"packets (\d+)", spare.sh("nft list table inet watch"))))


def assert_unnoticed(spare):
    assert packets(spare) == 0
    assert spare.sh("find /run/written -mindepth 1") == ""
    assert VIRTUAL_IP not in spare.read("/proc/net/fib_trie")
    assert spare.sh("ctr -n k8s.io containers ls -q; ls /etc/systemd/system | grep agent || true") == ""


def assert_nothing_runs(spare):
    eventually(lambda: spare.run("pgrep", "-x", "etcd|kube-apiserver", code=1), "the servers to end", timeout=10)


def shell(spare, script, **options):
    return spare.agent("debug-shell", "--", "sh", "-ec", script, **options).stdout.strip()


def refresh(cp1, spare):
    """An overlay need not show what has changed below it."""
    cp1.await_stream()
    assert_unnoticed(spare)
    spare.sh(f"umount {REPOSITORY}; {OWN_VIEW}")


@pytest.fixture(scope="module")
def hosts(module_lab):
    cp1, spare, _ = module_lab.up("cp1", "cp4", "w6", config=SETTINGS)
    cp1.agent("bootstrap")
    cp1.kubectl("create", "secret", "generic", "vault", "--from-literal=key=hunter2", local=True)
    cp1.kubectl("apply", "-f", "-", stdin=CALLERS, local=True)
    cp1.run_pod("shop")
    cp1.kubectl("create", "configmap", "prices", "--from-literal=apple=1")
    cp1.await_stream()
    cp1.kubectl("create", "-f", "-", stdin="{apiVersion: lab.test/v1, kind: Till, metadata: {name: first}}")
    cp1.await_stream()
    watch(spare)
    return cp1, spare


def runbook():
    section = (ROOT / "docs/runbooks.md").read_text().split("## Rehearse a disaster\n")[1].split("\n## ")[0]
    return [shlex.split(line, comments=True)[1:] for line in section.splitlines() if line.startswith("agent ")]


def test_the_runbook_works_unnoticed_and_leaves_nothing(hosts):
    cp1, spare = hosts
    before = spare.digest()
    rehearse, *looks, reset = runbook()
    assert (rehearse, reset) == (["restore", "--rehearse"], ["reset"])
    said = spare.agent(*rehearse).stdout
    print(said)
    assert re.search(r"about \d+ s", said) and "Measured" in said and "Estimated" in said
    assert_nothing_runs(spare)
    seen = "".join(spare.agent(*words, code=int(words == ["status"])).stdout for words in looks)
    assert "holds a rehearsal of lab" in seen and "shop" in seen and "vault" in seen
    spare.agent(*reset)
    assert spare.digest() == before
    assert spare.sh(f"find {STATE} -type f ! -path '*/log/*' ! -name reserve") == ""
    assert spare.agent("status", "-o=json", code=1).json()["state"] == "blank"
    assert_unnoticed(spare)
    assert "rehears" not in cp1.agent("log").stdout + cp1.kubectl("get", "events", "-A")
    cp1.agent("status", "--wait")


def test_a_kill_at_any_step_leaves_no_server_and_the_next_run_goes_on(hosts):
    _, spare = hosts
    steps = spare.plan("restore", "--rehearse")
    assert not spare.exists(f"{STATE}/rehearsal")
    for step in ("unpack-snapshot", "copy-programs", "check-rehearsal"):
        assert step in steps
        run = spare.start_agent("restore", "--rehearse", "-o=json")
        run.wait_step(step, "started")
        if step == "check-rehearsal":
            eventually(lambda: spare.run("pgrep", "-x", "kube-apiserver"), "the API server", every=0.1)
        run.kill()
        assert_nothing_runs(spare)
        assert "did not finish" in spare.agent("status", code=1).stdout
        spare.agent("up", code=3)
    assert "not set up" in spare.agent("debug-shell", "--", "kubectl", "get", "ns", code=1).stderr
    report = spare.agent("restore", "--rehearse", "-o=json").json()["rehearsal"]
    took = report["restoreTime"]
    assert report["objects"] > 100 and report["secrets"] >= 1 and report["unreadKinds"] == []
    assert took["totalSeconds"] == pytest.approx(took["measuredSeconds"] + took["estimatedSeconds"])
    assert took["measured"]["download"] > 0 and took["measured"]["startApiServer"] > 0
    assert spare.sh(f"ls {STATE}/staging") == ""
    assert_unnoticed(spare)


def test_the_shell_reaches_the_rehearsal_and_nothing_leads_out_of_it(hosts):
    cp1, spare = hosts
    first = spare.start_agent(
        "debug-shell", "--", "sh", "-c", "echo open >&2; until [ -e /run/done ]; do sleep 0.2; done"
    )
    first.wait_line("open")
    secret = shell(spare, "kubectl get secret vault -o jsonpath={.data.key}")
    assert base64.b64decode(secret) == b"hunter2"
    assert "first" in shell(spare, "kubectl get tills; etcdctl endpoint status --cluster")
    assert "k8s:enc:" in shell(spare, "etcdctl get /registry/secrets/default/vault | head -c 200 | tr -cd '[:print:]'")
    # The webhook, the aggregated API and the kubelet are all called, and none is reached.
    shell(spare, "kubectl create configmap rehearsed; kubectl delete configmap prices")
    assert "unreachable" in spare.agent("debug-shell", "--", "kubectl", "logs", "shop", code=1).stderr
    spare.agent("debug-shell", "--", "kubectl", "get", "--raw", "/apis/outside.lab.test/v1", code=1)
    assert "guard.lab.test" in spare.read(f"{STATE}/rehearsal/api.log")
    listening = spare.sh("cat /proc/net/tcp /proc/net/tcp6 | awk '$4 == \"0A\" {print $2}'").split()
    assert listening and all(address.startswith("0100007F:") for address in listening), listening

    assert json.loads(shell(spare, "restic snapshots --json"))
    shell(spare, "restic check")
    for line in ("restic backup /etc/hostname", "restic forget latest", "restic prune", "restic unlock"):
        shell(spare, line, code=3)
    shell(spare, "$(PATH=$REHEARSAL_PATH command -v restic) backup /etc/hostname", code=1)
    for command in (["reset"], ["restore", "--rehearse"]):
        assert "end that shell" in spare.agent(*command, code=3).stderr
    spare.run("touch", "/run/done")
    first.wait()
    assert_nothing_runs(spare)
    assert_unnoticed(spare)
    cp1.get("configmap", "prices")
    cp1.kubectl("get", "configmap", "rehearsed", code=1)


def test_every_changing_command_refuses_also_after_a_reboot(hosts):
    _, spare = hosts
    assert_unnoticed(spare)
    spare.off()
    spare.boot()
    watch(spare)
    for line in CHANGING.split(","):
        refusal = spare.agent(*line.split(), "--yes", code=3).stderr
        assert "holds a rehearsal" in refusal and "`agent reset`" in refusal, line
    for line in ("log", "metrics", "backup list", "backup verify", "support-bundle --out /run/bundle"):
        spare.agent(*line.split())
    status = spare.agent("status", "--wait", "-o=json", code=1, timeout=60).json()
    assert (status["state"], status["rehearsal"]["cluster"]) == ("rehearsal", "lab")
    assert "rehearsed" in shell(spare, "kubectl get configmaps", container=True)
    assert_unnoticed(spare)


def test_a_second_rehearsal_replaces_it_with_no_config_and_a_repository_that_is_read_only(hosts):
    cp1, spare = hosts
    cp1.kubectl("create", "configmap", "before")
    revision = cp1.get("configmap", "before")["metadata"]["resourceVersion"]
    cp1.kubectl("create", "configmap", "after")
    refresh(cp1, spare)
    spare.sh(f"rm {CONFIG}; mount -o bind,ro {REPOSITORY} {REPOSITORY}")
    env = {"RESTIC_REPOSITORY": REPOSITORY, "RESTIC_PASSWORD": PASSWORD}
    report = spare.agent("restore", "--rehearse", "--revision", revision, "-o=json", env=env, container=True).json()
    assert report["rehearsal"]["revision"] == int(revision)
    names = shell(spare, "restic snapshots >&2; kubectl get configmaps -o name", env=env).replace("configmap/", "")
    assert names.split() == ["before", "kube-root-ca.crt", "prices"]
    spare.agent("restore", "--rehearse", "--snapshot", report["backup"], env=env)
    assert "before" not in shell(spare, "kubectl get configmaps -o name")
    assert not spare.exists(CONFIG)
    spare.run("umount", REPOSITORY)
    assert_unnoticed(spare)


def test_a_member_a_worker_and_a_host_with_data_are_refused(module_lab, hosts):
    cp1, spare = hosts
    w6 = module_lab["w6"]
    w6.write("/var/lib/etcd/member/snap/db", "data")
    assert "has etcd data" in w6.agent("restore", "--rehearse", code=3).stderr
    w6.sh("rm -r /var/lib/etcd/member")
    w6.agent("join", "--ticket", "-", stdin=cp1.agent("ticket").stdout)
    for host in (cp1, w6):
        assert "needs a spare host" in host.agent("restore", "--rehearse", code=3).stderr
        assert not host.exists(f"{STATE}/rehearsal")
    w6.agent("reset", "--yes")
    cp1.kubectl("delete", "node", "w6")
    assert_unnoticed(spare)


def test_a_rehearsal_fails_if_a_secret_cannot_be_read(hosts):
    cp1, spare = hosts
    spare.configure({})
    key = "/registry/secrets/default/lost-key"
    cp1.etcdctl("put", key, "k8s:enc:secretbox:v1:gone:0123456789abcdef")
    # Only the newest Secret is checked before the servers start.
    cp1.kubectl("create", "secret", "generic", "newer", "--from-literal=a=b")
    revision = cp1.get("secret", "newer")["metadata"]["resourceVersion"]
    cp1.etcdctl("del", key)
    refresh(cp1, spare)
    assert "Secrets cannot be read" in spare.agent("restore", "--rehearse", "--revision", revision, code=1).stderr
    assert "did not finish" in spare.agent("status", code=1).stdout
    assert_nothing_runs(spare)


def test_a_real_restore_afterwards_has_all_of_production_and_nothing_of_the_rehearsal(module_lab, hosts):
    cp1, spare = hosts
    cp1.kubectl("create", "configmap", "latest")
    # From now on only a webhook can convert the stored till.
    versions = cp1.get("crd", "tills.lab.test")["spec"]["versions"]
    versions = [versions[0] | {"storage": False}, versions[0] | {"name": "v2"}]
    conversion = {"strategy": "Webhook", "webhook": {"clientConfig": {"url": HOOK}, "conversionReviewVersions": ["v1"]}}
    patch = json.dumps({"spec": {"versions": versions, "conversion": conversion}})
    cp1.kubectl("patch", "crd", "tills.lab.test", "--type=merge", "-p", patch)
    refresh(cp1, spare)
    report = spare.agent("restore", "--rehearse", "-o=json").json()["rehearsal"]
    assert report["unreadKinds"] == ["tills.lab.test"]
    cp1.kubectl("patch", "crd", "tills.lab.test", "--type=merge", "-p", NO_CONVERSION)
    shell(spare, "kubectl create configmap rehearsed")
    cp1.agent("status", "--wait")
    cp1.await_stream()
    assert_unnoticed(spare)
    # The counter does see a packet.
    spare.run("bash", "-c", f"exec 3<>/dev/tcp/{PRODUCTION}/6443")
    assert packets(spare) > 0

    cp1.wipe()
    spare.sh(f"umount {REPOSITORY}")
    spare.agent("reset")
    spare.configure({"nodes": {"cp1": None, "cp4": {"address": spare.address}}})
    began, restore = time.monotonic(), spare.start_agent("restore")
    eventually(lambda: spare.api_ready() or not restore.running, "the API server", every=0.2)
    ready, predicted = time.monotonic() - began, report["restoreTime"]["totalSeconds"]
    print(f"predicted {predicted} s, ready after {ready:.1f} s, ended after {restore.wait().seconds:.1f} s")
    names = spare.kubectl("get", "configmaps", "-o", "name", local=True).replace("configmap/", "")
    assert names.split() == ["after", "before", "kube-root-ca.crt", "latest", "prices"]
