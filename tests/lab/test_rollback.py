"""A living cluster goes back to an older backup on purpose."""

import pytest

from harness import eventually, together


@pytest.mark.full
def test_three_hosts_roll_back_while_workers_carry_on_and_an_old_host_is_moved_over(lab):
    cp1, cp2, cp3 = lab.three_hosts()
    w6, w7 = lab.up("w6", "w7")
    ticket = cp1.agent("ticket").stdout
    w6.agent("join", "--ticket", "-", stdin=ticket)
    cp1.run_pod("steady", node=w6)
    container = cp1.get("pod", "steady")["status"]["containerStatuses"][0]["containerID"]
    older = cp2.agent("backup", "--output", "json").json()["backup"]
    w7.agent("join", "--ticket", "-", stdin=ticket)
    cp1.kubectl("create", "configmap", "mistake")

    assert "still answers" in cp1.agent("restore", "--replace", "--snapshot", older, code=3).stderr
    said = cp1.agent("restore", "--replace", "--snapshot", older, "--dry-run", code=3).stderr
    assert "Not checked: what happened after" in said and "no continuous backup" in said
    together([cp2, cp3], lambda host: host.agent("stop", "--lose-quorum"))
    cp1.configure({"nodes": {"cp1": {"providerID": "lab:///new"}}})
    cp1.agent("restore", "--yes", "--replace", "--snapshot", older)
    assert cp1.get("node", "cp1", local=True)["spec"]["providerID"] == "lab:///new"
    assert "two clusters" in cp2.agent("up", code=3).stderr

    # As if nobody had stopped them, and nothing fenced them: the old two form their old cluster again.
    unfenced = """systemctl stop agent-serve; rm -f /var/lib/controlplane-agent/fence.json
        mv /etc/kubernetes/manifests.stopped/* /etc/kubernetes/manifests"""
    together([cp2, cp3], lambda host: host.sh(unfenced))
    eventually(cp3.api_ready, "the old cluster")
    assert "two clusters" in cp3.agent("backup", code=3).stderr
    cp1.agent("backup", "verify")
    assert "still has quorum" in cp2.agent("join", code=3).stderr
    cp3.agent("stop", "--lose-quorum")

    together([cp2, cp3], lambda host: host.agent("join"))
    assert cp1.voters() == ["cp1", "cp2", "cp3"]
    assert cp3.kubectl("get", "configmap", "mistake", "--ignore-not-found", local=True) == ""
    assert "registered again" in w7.agent("up", "--ticket", "-", stdin=ticket).stdout
    eventually(lambda: cp1.ready_nodes() == ["cp1", "cp2", "cp3", "w6", "w7"], "every Node")
    assert cp1.get("pod", "steady")["status"]["containerStatuses"][0]["containerID"] == container
