"""The README's install, and the programs that `apply` installs by default."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import workloads

from harness import ROOT, eventually, mirror
from harness.laptop import Laptop
from harness.paths import LAB_DIR, SHARE

BACKUP = {"repository": "/lab/share/repo", "passwordFile": "/etc/kubernetes/backup-password"}
# What sudo leaves of PATH on RHEL.
SECURE_PATH = {"PATH": "/sbin:/bin:/usr/sbin:/usr/bin"}
FATAL_MODULE = "__attribute__((constructor)) static void load(void) { __builtin_trap(); }"


@pytest.fixture(scope="module", params=["checkout", "git"])
def installed_agent(request):
    """Built by one of the README's commands, without optimisation. INSTALLED_AGENT names one that is ready."""
    if ready := os.environ.get("INSTALLED_AGENT"):
        return Path(ready)
    from_checkout, from_git = re.findall(r"^(?:RUSTFLAGS=.* )?cargo .*", (ROOT / "README.md").read_text(), re.MULTILINE)
    target = LAB_DIR / "install"
    command, folder, binary = {
        "checkout": (from_checkout.replace(" --release", ""), ROOT, "debug/agent"),
        "git": (f"{from_git.replace('URL', ROOT.as_uri())} --debug --force --root {target}", LAB_DIR, "bin/agent"),
    }[request.param]
    subprocess.run(["sh", "-c", command], cwd=folder, env=os.environ | {"CARGO_TARGET_DIR": str(target)}, check=True)
    return target / binary


def assert_loads_no_nss_module(host):
    module = SHARE / "libnss_fatal.so.2"
    subprocess.run(["gcc", "-shared", "-nostdlib", "-xc", "-o", module, "-"], input=FATAL_MODULE, text=True, check=True)
    host.write("/root/nsswitch.conf", "hosts: fatal files\npasswd: fatal files\ngroup: fatal files\n")
    host.write("/root/names.yaml", host.read("/etc/kubernetes/agent.yaml").replace("10.77.0.1:", "api.lab.test:"))

    def with_module(command):
        script = f"""cp /lab/share/{module.name} /usr/lib/x86_64-linux-gnu/
            unshare -m sh -c 'mount --bind /root/nsswitch.conf /etc/nsswitch.conf; {command} 2>&1; echo exit $?'"""
        return host.sh(script)

    assert "exit 132" in with_module("getent hosts api.lab.test")
    # One looks up the user, and the other the mirror's name, where that version is missing.
    assert "exit 0" in with_module("agent etcd defrag")
    host.sh("sed -i 's/^kubernetesVersion:.*/kubernetesVersion: 1.33.99/' /root/names.yaml")
    assert "404" in with_module("agent bundle --config /root/names.yaml --out /root/none.tar")


@pytest.mark.full
@pytest.mark.minutes(5)
def test_the_installed_agent_brings_up_debian_12_and_13_with_the_default_programs(lab, installed_agent):
    assert "INTERP" not in subprocess.check_output(["readelf", "-lW", installed_agent], text=True)
    laptop = Laptop(lab, ["cp1"], ["kubernetes-1.33.4", *mirror.CURRENT], root="bare-12")
    laptop.binary = Path(shutil.copy(installed_agent, SHARE / "installed-agent"))
    [cp1], [w6] = laptop.hosts, laptop.boot("w6")
    laptop.configure({"nodes": {"w6": laptop.entry(w6)}, "backup": BACKUP})
    assert not {"containerd", "runc", "cniPlugins", "restic"} & set(laptop.config["downloads"])
    laptop.serve_mirror()
    laptop.agent("apply", f"--secret={BACKUP['passwordFile']}={SHARE}/password")

    nodes = [node["status"]["nodeInfo"] for node in cp1.get("nodes")["items"]]
    assert [re.findall(r"\d+", node["osImage"]) for node in nodes] == [["12"], ["13"]]
    versions = dict(part.split("-") for part in mirror.CURRENT)
    assert {node["containerRuntimeVersion"] for node in nodes} == {f"containerd://{versions['containerd']}"}
    assert versions["runc"] in cp1.sh("runc --version") and versions["restic"] in cp1.sh("restic version")
    cp1.run_pod("client", w6)
    workloads.serve(cp1, "server", cp1)
    fetch = ("exec", "client", "--", "wget", "-qO-", "-T3", f"http://{cp1.get('svc', 'server')['spec']['clusterIP']}")
    assert eventually(lambda: cp1.kubectl(*fetch), "a pod to reach a Service") == "server"
    assert cp1.run("/usr/local/bin/agent", "backup", "list", env=SECURE_PATH).stdout
    assert_loads_no_nss_module(cp1)

    cp1.kubectl("create", "secret", "generic", "kept", "--from-literal=a=b")
    laptop.agent("backup")
    cp1.wipe()
    [cp1] = laptop.boot("cp1", root="bare-12")
    laptop.agent("apply", "--restore", "--yes", f"--secret={BACKUP['passwordFile']}={SHARE}/password")
    assert cp1.get("secret", "kept")["data"] == {"a": "Yg=="}
    assert eventually(lambda: cp1.kubectl(*fetch), "a pod to reach a Service again", timeout=180) == "server"
