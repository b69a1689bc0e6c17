"""What the chart renders, its upgrade and its streamer. test_image.py runs its other pods."""

import base64
import json
import re

import pytest
import yaml

from harness import LAB_DIR, ROOT, Process, eventually, together
from harness.config import merged
from harness.host import CONFIG
from harness.image import Image

CHART = ROOT / "chart"
EVERYTHING = {
    "repository": {"existingSecret": "restic", "envFrom": [{"secretRef": {"name": "s3"}}], "hostPath": "/srv/backups"},
    "approver": {"enabled": True},
    "serve": {"enabled": True},
    "mirror": {"enabled": True, "from": "s3:https://s3.test/b", "existingClaim": "disk", "fromSecret": "reader"},
    "debug": {"enabled": True},
    "metrics": {"podMonitor": True, "alerts": True, "labels": {"release": "prometheus"}},
    "upgrade": {"config": "clusterName: lab", "nodes": ["cp1"]},
}


def tool(name, *arguments, stdin="", code=0):
    return Process([str(LAB_DIR / "tools/bin" / name), *map(str, arguments)], stdin).wait(code)


def template(values, release="agent", code=0):
    return tool("helm", "template", release, CHART, "--kube-version=1.33.4", "-f-", stdin=json.dumps(values), code=code)


def render(values, **options):
    return [item for item in yaml.safe_load_all(template(values, **options).stdout) if item]


def pods(objects):
    """Their specs, by component."""
    specs = (item.get("spec", {}) for item in objects)
    templates = filter(None, (spec.get("jobTemplate", {"spec": spec})["spec"].get("template") for spec in specs))
    return {pod["metadata"]["labels"]["app.kubernetes.io/component"]: pod["spec"] for pod in templates}


@pytest.mark.parametrize("values", [{}, EVERYTHING], ids=["defaults", "everything"])
def test_helm_lint(values, tmp_path):
    (tmp_path / "values.json").write_text(json.dumps(values))
    tool("helm", "lint", "--strict", "--kube-version=1.33.4", "--values", tmp_path / "values.json", CHART)


def test_the_alert_rules_fire_when_they_should():
    [rules] = [item for item in render(EVERYTHING) if item["kind"] == "PrometheusRule"]
    assert rules["spec"] == yaml.safe_load((CHART / "alerts.yaml").read_text())
    assert rules["metadata"]["labels"]["release"] == "prometheus"
    tool("promtool", "check", "rules", "--lint-fatal", CHART / "alerts.yaml")
    tool("promtool", "test", "rules", CHART / "tests/alerts.yaml")


def test_each_pod_has_only_what_it_needs():
    def powers(pod):
        [container] = pod["containers"]
        context = container["securityContext"]
        assert pod["automountServiceAccountToken"] is False
        assert context.get("privileged") or context["capabilities"]["drop"] == ["ALL"]
        writable = [mount["mountPath"] for mount in container["volumeMounts"] if not mount.get("readOnly")]
        capabilities = "privileged" if context.get("privileged") else context["capabilities"].get("add", [])
        return capabilities, writable, "envFrom" in container or "RESTIC_PASSWORD" in json.dumps(container)

    assert {name: powers(pod) for name, pod in pods(render(EVERYTHING)).items()} == {
        "backup": (["DAC_READ_SEARCH"], ["/tmp", "/host/srv/backups"], True),
        "drill": (["DAC_READ_SEARCH"], ["/tmp"], True),
        "serve": (["DAC_READ_SEARCH"], ["/tmp", "/host/srv/backups"], True),
        "mirror": ([], ["/tmp", "/mirror"], False),
        "metrics": ([], [], False),
        "approver": ([], [], False),
        "renewal": ("privileged", ["/host"], False),
        "upgrade": ("privileged", ["/host"], True),
        "debug": ("privileged", ["/host"], True),
    }
    assert sorted(pods(render({}))) == ["backup", "drill", "metrics", "renewal"]


def test_no_mount_is_recursively_read_only_unless_the_runtime_is_known_to_allow_it():
    assert "recursiveReadOnly" not in json.dumps(pods(render(EVERYTHING)))


def test_each_node_gets_one_job_in_the_given_order_and_the_config_as_typed():
    long = "ip-10-0-0-1.eu-central-1.compute.internal.example.org"
    nodes, config = [f"{long}.b", f"{long}.a", "010", "no"], "\ufeffclusterName: '{{ x }}'\r\n"
    objects = render({"upgrade": {"config": config, "nodes": nodes, "overwriteEdits": True}}, release="r" * 53)
    jobs = [item for item in objects if item["kind"] == "Job"]
    jobs.sort(key=lambda job: int(job["metadata"]["annotations"]["helm.sh/hook-weight"]))
    assert [job["spec"]["template"]["spec"]["nodeName"] for job in jobs] == nodes
    names = {job["metadata"]["name"] for job in jobs}
    assert len(names) == len(nodes) and max(map(len, names)) <= 63
    assert pods(jobs)["upgrade"]["containers"][0]["command"][-1] == "--yes"
    [secret] = [item for item in objects if item["kind"] == "Secret"]
    assert base64.b64decode(secret["data"]["agent.yaml"]).decode() == config


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"bakup": {}}, "bakup"),
        ({"backup": {"schedule": "hourly"}}, "backup.schedule"),
        ({"image": {"tag": 1.3}}, "image.tag"),
        ({"repository": {"hostPath": "/"}}, "repository.hostPath"),
        ({"upgrade": {"config": {"clusterName": "lab"}}}, "upgrade.config"),
        ({"upgrade": {"config": "clusterName: lab"}}, "upgrade.nodes"),
        ({"metrics": {"enabled": False, "podMonitor": True}}, "metrics.enabled"),
    ],
)
def test_bad_values_are_named(values, complaint):
    assert complaint in template(values, code=1).stderr


def helm_upgrade(image, host, overrides, *arguments, code=0):
    """Returns the config's text and Helm's result."""
    config = yaml.safe_dump(merged(host.config, overrides), sort_keys=False)
    host.write("/root/agent.yaml", config)
    return config, image.helm_upgrade(host, "--set-file=upgrade.config=/root/agent.yaml", *arguments, code=code)


def upgrade_pods(host):
    found = host.get("pods", "--namespace=kube-system", "--selector=app.kubernetes.io/component=upgrade")["items"]
    return sorted((pod["spec"]["nodeName"], pod["status"]["phase"]) for pod in found)


@pytest.mark.full
def test_one_helm_upgrade_takes_three_hosts_to_the_next_minor(lab):
    image = Image("1.34.3")
    hosts = cp1, cp2, _ = lab.three_hosts(images=["kubernetes-1.34.3"])
    together(hosts, image.load)
    image.helm_upgrade(cp1)
    _, refused = helm_upgrade(image, cp1, {}, "--set=upgrade.nodes={cp1,cp2}", code=1)
    assert "the control-plane Nodes are cp1, cp2, cp3" in refused.stderr
    helm_upgrade(image, cp1, {"kubernetesVersion": "v1.35.0"}, code=1)
    assert upgrade_pods(cp1) == [("cp1", "Failed")], "the first failure stops the rollout"

    with lab.writer(cp2) as writer:
        config, _ = helm_upgrade(image, cp1, {"kubernetesVersion": "v1.34.3"})

    writer.assert_none_lost()
    assert upgrade_pods(cp1) == [(host.name, "Succeeded") for host in hosts]
    for host in hosts:
        assert '"v1.34.3"' in host.kubectl("get", "--raw", "/version", local=True)
        assert host.read(CONFIG) == config
    assert cp1.voters() == ["cp1", "cp2", "cp3"]
    assert cp1.kubectl("get", "secret", "agent-upgrade", "--namespace=kube-system", "--ignore-not-found") == ""


@pytest.mark.full
def test_the_chart_streams_with_credentials_that_the_host_lacks(lab):
    image = Image("1.33.4")
    location, credentials = lab.minio()
    [cp1] = lab.up("cp1", config={"backup": {"repository": location, "continuous": True}})
    cp1.agent("backup", "init", env=credentials)
    cp1.agent("bootstrap", env=credentials)
    lab.wait_for_endpoint()
    cp1.sh("mv /usr/bin/restic /root; systemctl restart agent-streamer")
    image.load(cp1)
    literals = (f"--from-literal={name}={value}" for name, value in credentials.items())
    cp1.kubectl("--namespace=kube-system", "create", "secret", "generic", "s3", *literals)
    image.helm_upgrade(cp1, "--set=serve.enabled=true,renewal.enabled=false,repository.envFrom[0].secretRef.name=s3")
    cp1.await_stream()
    cp1.kubectl("create", "configmap", "streamed")

    def is_measured():
        metrics = cp1.run("curl", "-fsS", f"http://{cp1.address}:9479/metrics").stdout
        wanted = re.findall(r"controlplane_agent_stream_\w+", (CHART / "alerts.yaml").read_text())
        return all(f"\n{name} " in metrics for name in wanted) and "stream_active 1" in metrics

    eventually(is_measured, "the stream's metrics")
    cp1.await_stream()
    lab.replace(cp1)
    cp1.agent("restore", env=credentials)
    cp1.get("configmap", "streamed", local=True)
