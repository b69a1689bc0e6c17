"""Helm 4 on a host, and a chart repository on the lab's network."""

import sys

from harness import SHARE, eventually, mirror
from harness.process import lab_command

HELM_4 = "helm-4.2.0"


def install_helm_4(host):
    """Ahead of the lab's Helm 3 on the PATH."""
    lab_command("setup", HELM_4)
    host.run("ln", "-sf", f"/lab/programs/{HELM_4}/bin/helm", "/usr/local/bin/helm")
    assert host.sh("helm version --short").startswith("v4.")


def write_chart(host, folder, name, version, files):
    host.write(f"{folder}/Chart.yaml", f"{{apiVersion: v2, name: {name}, version: {version}}}")
    for path, content in files.items():
        host.write(f"{folder}/{path}", content)


def serve_charts(lab, host, *folders):
    """Returns the repository's address."""
    host.run("helm", "package", "--destination=/lab/share/charts", *folders)
    host.run("helm", "repo", "index", "/lab/share/charts")
    lab.start(sys.executable, "-P", mirror.__file__, str(SHARE / "charts"))
    eventually(lambda: host.sh(f"curl -sSf {mirror.URL}/index.yaml"), "the chart repository")
    return mirror.URL
