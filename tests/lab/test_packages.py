"""What `scripts/release` makes."""

import os
import subprocess

import pytest

from harness import ROOT, eventually
from harness.paths import SHARE


@pytest.mark.full
def test_the_deb_bootstraps_a_host_by_its_own_unit(lab):
    [cp1] = lab.up("cp1", agent=None)
    subprocess.run([ROOT / "scripts/release", "amd64"], env=os.environ | {"DIST": str(SHARE / "dist")}, check=True)
    listed = subprocess.check_output(["rpm", "-qlp", *SHARE.glob("dist/*.rpm")], text=True).split()
    cp1.sh("cd /lab/share/dist; sha256sum --check SHA256SUMS; dpkg -i *.deb")
    assert "/usr/bin/agent" in listed and all(cp1.exists(path) for path in listed)
    cp1.configure({"nodes": {"cp2": None, "cp3": None}})
    cp1.sh("agent backup init; systemctl daemon-reload; systemctl enable --now agent-up")
    eventually(lambda: cp1.run("agent", "status"), "a healthy cluster", timeout=180, every=3)
    assert cp1.ready_nodes() == ["cp1"]
