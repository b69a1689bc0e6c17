"""Every documented way to run the agent, on one host. The scenarios build on each other, in this order."""

import base64
import json
import re
import shlex

import pytest
import yaml

from harness import LAB_DIR, ROOT, Process, eventually
from harness.host import CONFIG
from harness.image import Image

pytestmark = [pytest.mark.full, pytest.mark.minutes(1)]

EXAMPLE_IMAGE = "localhost/controlplane-agent:v1.37.2"
COPY = "/opt/controlplane-agent/agent"  # what the image leaves on the host
FOLDER = {"backup": {"repository": "/srv/backups/repo", "passwordFile": "/srv/backups/password"}}
SYSTEM = "--namespace=kube-system"
PASSWORD = "the chart's password"


@pytest.fixture(scope="module")
def image():
    return Image("1.33.4", compiled=True)


@pytest.fixture(scope="module")
def cp1(image, module_lab):
    """Bootstrapped by the line in the docs, with no agent on the host."""
    [cp1] = module_lab.up("cp1", agent=None, config={"backup": None})
    cp1.configure({})
    image.load(cp1)
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/deploying.md").read_text(), re.DOTALL)
    [line] = [block for block in blocks if "ctr -n k8s.io run" in block]
    cp1.sh(line, env={"IMAGE": image.name})
    module_lab.wait_for_endpoint()
    return cp1


@pytest.fixture(scope="module")
def repository(module_lab):
    location, credentials = module_lab.minio()
    return {"RESTIC_REPOSITORY": location, "RESTIC_PASSWORD": PASSWORD, **credentials}


@pytest.fixture(scope="module")
def chart(cp1, image, repository):
    secrets = {
        "restic": {"repository": repository["RESTIC_REPOSITORY"], "password": PASSWORD},
        "s3": {name: value for name, value in repository.items() if name.startswith("AWS_")},
    }
    for name, data in secrets.items():
        cp1.kubectl(SYSTEM, "create", "secret", "generic", name, *(f"--from-literal={k}={v}" for k, v in data.items()))
    never = {"schedule": "0 0 29 2 *"}
    values = {
        "repository": {"existingSecret": "restic", "envFrom": [{"secretRef": {"name": "s3"}}]},
        "backup": never,
        "drill": never,
        "approver": {"enabled": True},
        "debug": {"enabled": True},
    }
    cp1.write("/root/values.yaml", yaml.safe_dump(values))
    image.helm_upgrade(cp1, "--values=/root/values.yaml")


def run_job(host, cron_job, name):
    """Its log, once the first try has succeeded."""
    host.kubectl(SYSTEM, "create", "job", name, f"--from=cronjob/{cron_job}")

    def ended():
        pods = host.get(SYSTEM, "pods", f"--selector=job-name={name}")["items"]
        return next((pod for pod in pods if pod["status"]["phase"] in ("Succeeded", "Failed")), None)

    pod = eventually(ended, f"the Job {name}")
    log = host.kubectl(SYSTEM, "logs", pod["metadata"]["name"])
    assert pod["status"]["phase"] == "Succeeded", log
    return log


def log_of(host, workload, text):
    eventually(lambda: text in host.kubectl(SYSTEM, "logs", workload), f"{text!r} from {workload}", timeout=45)


def test_the_ctr_line_bootstraps(cp1):
    assert cp1.voters() == ["cp1"]
    eventually(lambda: cp1.ready_nodes() == ["cp1"], "the Node to be Ready")
    assert cp1.sh("systemctl is-active agent-serve") == "active"


def test_the_compiled_agent_needs_nothing_of_the_host(cp1):
    assert cp1.sh(f"chroot $(dirname {COPY}) /agent --version").startswith("agent ")


def test_a_job_of_the_cron_job_takes_a_backup_and_the_drill_passes(cp1, chart):
    cp1.kubectl("create", "secret", "generic", "kept", "--from-literal=value=through the chart")
    log = run_job(cp1, "agent-backup", "backup")
    [backup] = re.findall(r"Backup (\w+) is stored", log)
    assert "warning" not in log
    assert backup in run_job(cp1, "agent-drill", "drill")
    assert "recursiveReadOnly" in cp1.kubectl(SYSTEM, "get", "cronjob", "agent-backup", "-o", "json")


def test_the_metrics_pod_serves_all_that_the_alerts_read(cp1, chart):
    wanted = set(re.findall(r"controlplane_agent_\w+", (ROOT / "chart/alerts.yaml").read_text()))
    wanted = {name for name in wanted if "_stream_" not in name}  # test_chart.py reads those
    wanted.remove("controlplane_agent_repository_opens")  # the pod has no credentials for it
    wanted.remove("controlplane_agent_faults_of_kind")  # only with a fault

    def scrape():
        metrics = cp1.run("curl", "-fsS", f"http://{cp1.address}:9479/metrics").stdout
        assert not wanted - set(re.findall(r"^\w+", metrics, re.MULTILINE))
        return metrics

    metrics = eventually(scrape, "every metric", timeout=30)
    Process([str(LAB_DIR / "tools/bin/promtool"), "check", "metrics"], metrics).wait()
    assert "controlplane_agent_etcd_has_quorum 1\n" in metrics
    assert "controlplane_agent_faults 0\n" in metrics
    assert 'ca="true"' in metrics

    cp1.sh("systemctl stop kubelet")
    eventually(lambda: 'faults_of_kind{kind="component"} 1\n' in scrape(), "the stopped kubelet", timeout=30)
    cp1.sh("systemctl start kubelet")
    eventually(lambda: "controlplane_agent_faults 0\n" in scrape(), "no fault", timeout=60)


def test_the_debug_pod_reaches_the_repository_and_the_host(cp1, chart):
    shell = [SYSTEM, "exec", "deploy/agent-debug", "--", "agent", "debug-shell"]
    cp1.kubectl(SYSTEM, "rollout", "status", "deploy/agent-debug", "--timeout=60s")
    assert len(json.loads(cp1.kubectl(*shell, "--", "restic", "snapshots", "--json"))) == 1
    assert cp1.kubectl(*shell, "--host", "--", "systemctl", "is-active", "kubelet") == "active"


def test_the_approver_pod_judges_requests(cp1, chart):
    cp1.sh("systemctl stop agent-serve")
    pem = cp1.sh("openssl req -new -newkey ed25519 -nodes -keyout /root/key -subj /O=system:nodes/CN=system:node:cp1")
    spec = {
        "request": base64.b64encode(pem.encode()).decode(),
        "signerName": "kubernetes.io/kubelet-serving",
        "usages": ["digital signature", "server auth"],
    }
    kind = {"apiVersion": "certificates.k8s.io/v1", "kind": "CertificateSigningRequest"}
    cp1.kubectl("create", "-f", "-", stdin=json.dumps(kind | {"metadata": {"name": "by-an-admin"}, "spec": spec}))
    log_of(cp1, "daemonset/agent-approver", "left by-an-admin")


def test_the_renewal_pod_reissues_a_lost_certificate(cp1, chart):
    log_of(cp1, "daemonset/agent-renewal", "No certificate is due")
    lost = "/etc/kubernetes/pki/etcd/healthcheck-client.crt"
    cp1.run("rm", lost)
    deleted = cp1.run("kubectl", SYSTEM, "delete", "pod", "--selector=app.kubernetes.io/component=renewal")
    assert deleted.seconds < 20, "it must end on SIGTERM"
    log_of(cp1, "daemonset/agent-renewal", "The certificates are renewed")
    assert cp1.exists(lost)


def test_a_repository_in_a_folder_is_writable_for_the_backup(cp1, chart, image):
    cp1.write("/srv/backups/password", PASSWORD)
    cp1.configure(FOLDER)
    image.helm_upgrade(cp1, "--values=/root/values.yaml", "--set=repository.hostPath=/srv/backups")
    run_job(cp1, "agent-backup", "to-folder")
    assert len(json.loads(cp1.sh("restic -r /srv/backups/repo -p /srv/backups/password snapshots --json"))) == 1


def test_a_bad_flag_fails_helm_upgrade_although_the_only_api_server_goes_away(cp1, chart, image):
    before = cp1.read(CONFIG)
    cp1.write("/root/bad.yaml", yaml.safe_dump(cp1.config | {"apiServer": {"extraArgs": {"no-such-flag": "true"}}}))

    failed = image.helm_upgrade(cp1, "--reuse-values", "--set-file=upgrade.config=/root/bad.yaml", code=1)

    assert "UPGRADE FAILED" in failed.stderr and "agent-upgrade-cp1 failed" in failed.stderr
    assert "no-such-flag" in cp1.kubectl(SYSTEM, "logs", "job/agent-upgrade-cp1")
    assert cp1.read(CONFIG) == before
    assert cp1.api_ready()


def test_the_cloud_init_example_runs_up_from_the_image(cp1, image):
    """The lab has no cloud-init, so this does what its two modules would."""
    example = yaml.safe_load((ROOT / "examples/cloud-init.yaml").read_text().replace(EXAMPLE_IMAGE, image.name))
    config, unit = example["write_files"]
    cp1.write("/root/example.yaml", config["content"])
    cp1.run(COPY, "config", "check", "--config=/root/example.yaml")
    cp1.write(unit["path"], unit["content"], mode="644")
    cp1.sh("\n".join(map(shlex.join, example["runcmd"])))
    eventually(lambda: cp1.exists("/var/lib/agent-first-boot.done"), "the first boot's service", timeout=40)


def test_the_host_pod_restores_that_backup_on_a_blank_host(module_lab, cp1, chart, image, repository):
    module_lab.replace(cp1)
    cp1.sh("cp -a --update=none /lab/tools/podman/usr /lab/tools/podman/etc /")
    # A lab host can raise no limit.
    cp1.write("/etc/containers/containers.conf", "[containers]\ndefault_ulimits = []\n")
    cp1.run("podman", "load", "--input", image.archive)
    manifest = (ROOT / "examples/host-pod.yaml").read_text()
    pod = yaml.safe_load(manifest)
    variables = [{"name": name, "value": value} for name, value in repository.items()]
    pod["spec"]["containers"][0] |= {"image": image.name, "args": ["restore"], "env": variables}
    cp1.write("/root/host-pod.yaml", yaml.safe_dump(pod))

    output = cp1.sh("cd /root; exec 2>&1\n" + "\n".join(re.findall(r"^#   (podman .*)", manifest, re.MULTILINE)))
    assert output.splitlines()[-1] == "0", output
    assert base64.b64decode(cp1.get("secret", "kept", local=True)["data"]["value"]) == b"through the chart"


def test_the_systemd_units(cp1):
    cp1.configure(FOLDER)
    cp1.write("/srv/backups/password", PASSWORD)
    cp1.run("install", COPY, "/usr/local/bin/")
    units = sorted((ROOT / "examples/systemd").glob("agent-*"))
    for unit in units:
        cp1.write(f"/etc/systemd/system/{unit.name}", unit.read_text(), mode="644")
    assert cp1.run("systemd-analyze", "verify", *(unit.name for unit in units)).output == ""
    timers = [unit.name for unit in units if unit.suffix == ".timer"]
    cp1.run("systemctl", "enable", "agent-up", *timers)
    cp1.run("agent", "stop", "--yes", "--lose-quorum")

    cp1.off()
    cp1.boot()
    eventually(lambda: cp1.sh("systemctl show --value -p SubState agent-up") == "exited", "`agent up` to succeed")
    assert cp1.api_ready()
    assert cp1.run("systemctl", "is-active", *timers).stdout.split() == ["active"] * len(timers)
    for service in ("backup", "drill", "renew", "metrics"):
        cp1.sh(f"systemctl start agent-{service} || {{ journalctl -u agent-{service} -o cat; exit 1; }}")
    metrics = "/var/lib/prometheus/node-exporter/controlplane-agent.prom"
    assert "\ncontrolplane_agent_last_drill_timestamp_seconds " in cp1.sh(f"runuser -u nobody cat {metrics}")
    assert cp1.exists("/srv/backups/repo/config")
