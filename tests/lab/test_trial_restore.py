"""After a total loss, only the backup tells whether a config with `trial` was in one."""

import pytest

from harness.laptop import Laptop
from harness.paths import SHARE

pytestmark = [pytest.mark.full, pytest.mark.minutes(4)]

BACKUP = {"repository": "/lab/share/repo", "passwordFile": "/etc/kubernetes/backup-password"}
SECRET = f"--secret={BACKUP['passwordFile']}={SHARE}/password"


@pytest.mark.parametrize("kubelet", ["1.33.4", "1.34.3"], ids=["in a trial", "with a key that has no effect"])
def test_a_blank_host_gets_the_programs_that_the_backup_needs(lab, kubelet):
    laptop = Laptop(lab, ["cp1"], ["kubernetes-1.33.4", "kubernetes-1.34.3"])
    laptop.serve_mirror()
    laptop.configure({"kubernetesVersion": kubelet, "backup": BACKUP})
    laptop.agent("apply", SECRET)
    laptop.configure({"kubernetesVersion": "1.34.3", "trial": True})
    if kubelet == "1.33.4":
        laptop.configure({"apiServer": {"extraArgs": {"enable-admission-plugins": "NodeRestrictoin"}}})
        before = laptop.hosts[0].digest()
        assert "NodeRestrictoin" in laptop.agent("apply", code=3).stderr
        assert laptop.hosts[0].digest() == before
        laptop.configure({"apiServer": None})
    assert ("no effect" in laptop.agent("apply").stderr) == (kubelet == "1.34.3")
    laptop.hosts[0].wipe()
    [cp1] = laptop.boot("cp1")
    laptop.agent("apply", "--restore", SECRET)
    assert kubelet in cp1.sh("kubelet --version") and '"v1.34.3"' in cp1.kubectl("get", "--raw", "/version")
    assert laptop.plan() == []
