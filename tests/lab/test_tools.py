"""status, metrics, debug-shell and support-bundle on one host, and the secrets that none of them may show."""

import json
import signal
from contextlib import contextmanager

import pytest
import yaml

from harness import eventually
from harness.config import merged
from harness.host import AGENT, CONFIG

STATE = "/var/lib/controlplane-agent"
PLANTED = {place: f"planted-in-{place}-7Qx" for place in ("password", "url", "file", "env")}
PASSWORD_FILE = "/etc/backup-password"


def config_with(file, env):
    """A file and a static pod with these secrets. The pod prints both, as a careless program would."""
    container = {
        "name": "main",
        "image": "registry.k8s.io/pause:3.10",
        "imagePullPolicy": "Never",
        "command": [
            "/bin/sh",
            "-c",
            'read -r line </own; echo "started with $OWN and $line"; exec /bin/sleep infinity',
        ],
        "env": [{"name": "OWN", "value": env}],
        "volumeMounts": [{"name": "own", "mountPath": "/own"}],
    }
    spec = {
        "hostNetwork": True,
        "terminationGracePeriodSeconds": 1,
        "containers": [container],
        "volumes": [{"name": "own", "hostPath": {"path": "/etc/own"}}],
    }
    return {
        "backup": {"passwordFile": PASSWORD_FILE},
        "files": {"/etc/own": {"content": f"{file}\n"}},
        "roles": {"controlPlane": {"staticPods": {"careless": {"spec": spec}}}},
        "recovery": {"patience": "2m"},
    }


@pytest.fixture(scope="module")
def cp1(module_lab):
    [host] = module_lab.up("cp1", config=config_with(PLANTED["file"], PLANTED["env"]))
    host.write(PASSWORD_FILE, PLANTED["password"] + "\n")
    assert faults(host) == ["blank"]
    for command in ("bootstrap", "backup"):
        host.agent("--output", "json", command, env={"DEBUG": "1"})
    host.agent("status", "--wait")
    return host


def status(host, **options):
    result = host.agent("status", "--output", "json", code=None, **options)
    found = result.json()
    assert (result.code, found["healthy"]) == ((1, False) if found["faults"] else (0, True))
    return found


def faults(host):
    return [fault["kind"] for fault in status(host)["faults"]]


@contextmanager
def replaced(host, path, text):
    old = host.read(path)
    host.write(path, text)
    try:
        yield
    finally:
        host.write(path, old)


def samples(text):
    pairs = (line.rsplit(" ", 1) for line in text.splitlines() if line.startswith("controlplane_agent_"))
    return {name.removeprefix("controlplane_agent_"): int(value) for name, value in pairs}


def test_status_describes_a_healthy_host_and_changes_nothing(cp1):
    before = cp1.digest(), cp1.sh(f"find {STATE} -type f -printf '%p %T@\\n'")
    for container in (False, True):
        found = status(cp1, container=container)
        assert (found["faults"], found["unchecked"], found["state"]) == ([], [], "control-plane")
        assert [warning["kind"] for warning in cp1.warnings(found)] == ["not-joined"] * 2
        assert {"kubelet", "etcd", "careless"} <= {part["name"] for part in found["components"] if part["healthy"]}
        assert [(member["name"], member["leader"]) for member in found["etcd"]["members"]] == [("cp1", True)]
        assert [node["name"] for node in found["nodes"]] == ["cp1"]
        assert found["lastBackup"]["id"] == cp1.agent("backup", "list", "--output", "json").json()[0]["id"]
    assert cp1.agent("status").stdout.endswith("Healthy.\n")
    assert (cp1.digest(), cp1.sh(f"find {STATE} -type f -printf '%p %T@\\n'")) == before


def test_status_names_drift_and_goes_on_with_a_broken_config(cp1):
    with replaced(cp1, "/etc/own", "by hand\n"):
        assert faults(cp1) == ["edited"]
    with replaced(cp1, CONFIG, yaml.safe_dump(merged(cp1.config, {"profiling": True}))):
        assert faults(cp1) == ["drift"]
    with replaced(cp1, CONFIG, "clusterName: ["):
        assert faults(cp1) == ["config"]
        assert status(cp1)["etcd"]["hasQuorum"]


@pytest.mark.parametrize("name", ["journal.json", "host.json"])
def test_an_empty_state_file_stops_no_backup_and_is_named_with_a_remedy(cp1, name):
    with replaced(cp1, f"{STATE}/{name}", ""):
        cp1.agent("backup")
        cp1.agent("up")
        for said in (cp1.agent("upgrade", code=3).stderr, cp1.agent("status", code=1).stdout):
            assert f"{STATE}/{name} is damaged" in said
            assert "delete that file" in said


@pytest.mark.full
def test_status_answers_while_etcd_hangs(cp1):
    pid = cp1.sh("grep -lx etcd /proc/[0-9]*/comm 2>/dev/null | cut -d/ -f3 || true")
    cp1.sh(f"kill -STOP {pid}")
    try:
        assert faults(cp1)[0] == "no-quorum"
        assert "FAULT: no etcd member answers" in cp1.agent("status", code=1).stdout
        assert samples(cp1.agent("metrics").stdout)["etcd_has_quorum"] == 0
    finally:
        cp1.sh(f"kill -CONT {pid}")
    cp1.agent("status", "--wait")


def test_promtool_accepts_the_metrics(cp1):
    cp1.agent("backup", "verify")
    cp1.agent("metrics", "--textfile", "/tmp/agent.prom")
    cp1.sh("promtool check metrics </tmp/agent.prom")
    assert cp1.sh("stat -c %a /tmp/agent.prom") == "644"
    found = samples(cp1.read("/tmp/agent.prom"))
    assert found["last_drill_timestamp_seconds"] >= found["last_backup_timestamp_seconds"] > 0
    assert (found["etcd_has_quorum"], found['etcd_member_serving{member="cp1"}'], found["faults"]) == (1, 1, 0)
    assert 0 < found['etcd_db_size_bytes{member="cp1"}'] < found["etcd_quota_bytes"]
    assert 'certificate_expiry_timestamp_seconds{path="/etc/kubernetes/pki/ca.crt",ca="true"}' in found


@pytest.mark.parametrize(
    ("service", "expected"),
    [("stop", {"disk", "component"}), ("start", set())],
)
def test_metrics_are_served_from_three_read_only_folders_without_privilege(cp1, service, expected):
    cp1.run("systemctl", service, "agent-serve")
    eventually(lambda: service == "stop" or cp1.sh("ss -Hltn sport = 9480"), "the service to listen")
    script = f"""for dir in /etc/kubernetes /var/lib/kubelet/pki {STATE}; do
            mkdir -p /tmp/part$dir; mount --bind -o ro $dir /tmp/part$dir
        done
        echo $$ >/tmp/metrics.pid
        exec setpriv --bounding-set=-all --inh-caps=-all "$@" --listen 127.0.0.1:9479"""
    server = cp1.start("unshare", "--mount", "sh", "-ec", script, "sh", AGENT, "--host-root=/tmp/part", "metrics")
    server.wait_line("serving")
    try:
        answer = cp1.sh(r"exec 3<>/dev/tcp/127.0.0.1/9479; printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3; cat <&3")
    finally:
        cp1.sh("kill $(cat /tmp/metrics.pid)")
        ended = server.wait(code=None)
    assert ended.code == 0
    # Whether workloads work is unknown while their pods start, which may end between the two.
    unseen = samples(cp1.agent("metrics").stdout).keys() - samples(answer).keys()
    assert {name.split("_")[0] for name in unseen} - {"workloads"} == expected | {"repository", "restorable", "service"}
    assert samples(answer)['component_healthy{node="cp1",component="etcd"}'] == 1
    assert (samples(answer)["faults"], samples(answer)["etcd_has_quorum"]) == (0, 1)


@pytest.mark.parametrize(("container", "flags"), [(False, ()), (True, ()), (True, ("--host",))])
def test_debug_shell_has_its_tools_ready(cp1, container, flags):
    def run(*command, **options):
        return cp1.agent("debug-shell", *flags, "--", *command, container=container, **options).stdout

    assert run("kubectl", "get", "nodes", "-o", "name") == "node/cp1\n"
    assert ", started, cp1, " in run("etcdctl", "member", "list")
    assert json.loads(run("restic", "snapshots", "--json"))[0]["hostname"] == "lab"
    run("test", "-e", CONFIG, code=int(container and not flags))
    assert cp1.sh(f"ls {STATE}/staging") == ""


def test_debug_shell_opens_with_a_broken_config_and_says_what_is_missing(cp1):
    with replaced(cp1, CONFIG, "clusterName: ["):
        result = cp1.agent(
            "debug_shell", stdin="kubectl get nodes -o name && etcdctl endpoint health && exit 7", code=7
        )
    assert "node/cp1" in result.stdout
    assert "the config cannot be used" in result.stderr
    assert "restic is not set up" in result.stderr


def test_debug_shell_outlasts_an_interrupt_and_clears_up_when_terminated(cp1):
    cp1.agent("debug-shell", "--", "sh", "-c", "kill -INT $PPID; sleep 0.3; exit 5", code=5)
    shell = cp1.start_agent("debug-shell", "--", "sh", "-c", "echo open >&2; exec sleep 600")
    shell.wait_line("open")
    assert shell.kill(signal.SIGTERM).code == 1
    assert cp1.sh(f"ls {STATE}/staging") == ""


def test_operations_leave_events(cp1):
    events = cp1.get("events", "--field-selector=reason=OperationDone")["items"]
    assert {"agent bootstrap is done", "agent backup is done"} <= {event["message"] for event in events}
    assert {event["involvedObject"]["name"] for event in events} == {"cp1"}


def test_no_planted_secret_is_in_any_output_the_journal_or_the_bundle(cp1):
    keys = cp1.sh("cd /etc/kubernetes/pki; cat ca.key etcd/ca.key front-proxy-ca.key sa.key").splitlines()
    [provider, *_] = yaml.safe_load(cp1.read("/etc/kubernetes/pki/encryption-config.yaml"))["resources"][0]["providers"]
    secrets = [*PLANTED.values(), *(line for line in keys if len(line) == 64)]
    secrets += [key["secret"] for settings in provider.values() for key in settings["keys"]]
    assert PLANTED["env"] in eventually(lambda: cp1.sh("cat /var/log/pods/*careless*/main/*.log"), "the pod's log")

    def run(*args, code=0):
        return cp1.agent(*args, env={"DEBUG": "1"}, code=code)

    changed = merged(cp1.config, config_with(PLANTED["file"] + "-new", PLANTED["env"] + "-new"))
    cp1.write("/tmp/changed.yaml", yaml.safe_dump(changed))
    dead = merged(cp1.config, {"backup": {"repository": f"rest:http://me:{PLANTED['url']}@127.0.0.1:1/lab"}})
    cp1.write("/tmp/dead.yaml", yaml.safe_dump(dead))
    for output in ("--output=text", "--output=json"):
        assert "/etc/own" in run(output, "--config=/tmp/changed.yaml", "--dry-run", "upgrade").stdout
        for command in ("status", "metrics", "certs check", "config check", "backup list"):
            run(output, *command.split())
    assert "127.0.0.1:1" in run("--output=json", "--config=/tmp/dead.yaml", "backup", code=1).output

    run("--config=/tmp/dead.yaml", "support-bundle", "--out=/tmp/bundle.tar.gz")
    assert cp1.sh("stat -c %a /tmp/bundle.tar.gz") == "600"
    names = {name.split("/", 1)[1] for name in cp1.sh("tar tzf /tmp/bundle.tar.gz").split()}
    assert {"status.json", "journal.json", "agent.yaml", "manifests/etcd.yaml", "logs/kubelet.log"} <= names
    bundle = cp1.sh("tar xzOf /tmp/bundle.tar.gz")
    assert "missing.txt" not in names
    assert "started with (hidden) and (hidden)" in bundle
    assert "--advertise-client-urls=https://10.77.0.11:2379" in bundle

    places = {"the bundle": bundle, "the state": cp1.sh(f"cat {STATE}/*.json"), "Events": cp1.kubectl("get", "events")}
    places |= {f"{n}: {run.title}": "".join(run.stdout + run.stderr) for n, run in enumerate(cp1.agent_runs)}
    assert [(place, secret) for place, text in places.items() for secret in secrets if secret in text] == []


def test_the_tools_work_on_a_worker_that_has_no_config(cp1, module_lab):
    [w6] = module_lab.up("w6")
    w6.run("rm", CONFIG)
    w6.agent("join", "--ticket", "-", stdin=cp1.agent("ticket").stdout)
    eventually(lambda: faults(w6) == [], "a healthy worker")
    found = status(w6)
    assert (found["state"], found["etcd"], [node["name"] for node in found["nodes"]]) == ("worker", None, ["w6"])
    assert w6.agent("debug-shell", "--", "kubectl", "get", "node", "w6", "-o", "name").stdout == "node/w6\n"
    w6.sh("systemctl stop agent-serve")
    assert w6.sh("systemctl show -P Result agent-serve") == "success"
    assert w6.agent("up", "-o", "json").json()["changed"] and w6.sh("systemctl is-active agent-serve")
    assert w6.agent("rotate", "all").stdout.startswith("This worker has")
    w6.sh("systemctl stop kubelet")
    assert faults(w6) == ["component"]


@pytest.mark.full
def test_status_on_a_stopped_host_names_the_command_that_mends_it(cp1):
    cp1.agent("backup")  # an earlier test has made one fail
    cp1.agent("stop", "--lose-quorum", "--yes")
    assert [(fault["kind"], fault["remedy"]) for fault in status(cp1)["faults"]] == [("stopped", "run `agent up`")]
    cp1.agent("up")
    cp1.agent("status", "--wait")
