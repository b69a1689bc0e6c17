"""What the last release has begun of a change of keys, this build ends."""

import pytest
from credentials import Stolen, make_secret, read_secret, stored_prefix

from harness import released_agent
from harness.host import AGENT
from harness.paths import AGENT as THIS_BUILD

pytestmark = pytest.mark.full


def update(host):
    host.write(AGENT, THIS_BUILD.read_bytes(), mode="755")
    host.agent("up")


@pytest.mark.minutes(6)
def test_its_half_done_encryption_and_rotation_end_and_its_host_does_no_harm_meanwhile(lab):
    options = {"agent": released_agent(), "config": {"apiServer": {"encryptSecrets": False}}}
    cp1 = lab.one_host(**options)
    make_secret(cp1, "before")
    cp1.agent("backup")
    [cp2] = lab.up("cp2", **options)
    cp2.agent("join")
    stolen = Stolen(cp1)

    # The release begins a rotation, and this build takes its part beside it.
    cp2.sh("systemctl stop agent-serve")
    cp1.agent("rotate", "service-account", "--no-wait")
    update(cp2)
    assert "has switched" in cp2.agent("rotate", timeout=600).stdout
    assert "no longer work" in cp2.agent("rotate", "finish", "--now", timeout=600).stdout
    assert all("token" not in stolen.accepted_by(host) for host in (cp1, cp2))

    # The release gives cp1 a key to read with. It must never write with it, since cp2 does not get that key.
    for host in (cp1, cp2):
        host.configure({"apiServer": {"encryptSecrets": True}})
    cp1.agent("upgrade")
    assert "cp1 must still" in cp2.agent("upgrade", code=1, timeout=600).stderr
    assert "newer agent" in cp1.agent("upgrade", code=None).stderr
    make_secret(cp1, "between")
    assert read_secret(cp2, "between") == "between"

    update(cp1)
    cp2.agent("upgrade", timeout=600)
    for name in ("before", "between"):
        assert stored_prefix(cp1, name).startswith("secretbox:")
        assert [read_secret(host, name) for host in (cp1, cp2)] == [name, name]
    assert "encryption" not in cp1.agent("status", "--wait").stdout
