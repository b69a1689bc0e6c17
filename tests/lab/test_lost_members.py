"""Members that die at the worst moment, and a quorum that is permanently lost."""

import pytest

from harness import eventually, together

pytestmark = pytest.mark.full


def test_a_dead_learner_is_evicted_and_only_the_exact_predecessor_is_replaced(lab):
    config = {"nodes": {"cp3": {"etcdName": "cp10"}}}
    cp1 = lab.one_host(config=config)
    cp1.agent("backup")
    cp2, cp3 = lab.up("cp2", "cp3", config=config)
    with lab.writer(cp1) as writer:
        join = cp2.start_agent("join", "--output", "json")
        join.wait_step("add-learner", "done")
        join.kill()  # It can outlive its host's systemd for a moment, and would then remove its learner.
        cp2.wipe()
        assert [member.get("isLearner") for member in cp1.members()].count(True) == 1
        cp3.agent("join")
        assert sorted(member["name"] for member in cp1.members()) == ["cp1", "cp10"]
        cp2.boot()
        cp2.agent("join")

        ids = {member["name"]: member["ID"] for member in cp2.members()}
        lab.replace(cp1)
        cp1.agent("join")
        assert [member["name"] for member in cp2.members() if member["ID"] != ids[member["name"]]] == ["cp1"]
        assert cp1.voters() == ["cp1", "cp10", "cp2"]
        writer.wait_for_write()
    writer.assert_none_lost()


def test_the_survivor_of_a_lost_quorum_recovers_and_the_old_members_stay_out(lab):
    cp1, cp2, cp3 = lab.three_hosts()
    assert "has quorum" in cp1.agent("etcd", "recover", "--yes", code=3).stderr
    with lab.writer(cp1) as writer:
        pass
    revision = int(cp1.get("configmap", writer.acknowledged[-1], local=True)["metadata"]["resourceVersion"])
    together([cp1, cp2, cp3], lambda host: host.off())
    cp1.boot()
    assert "--yes" in cp1.agent("etcd", "recover", code=3).stderr
    cp1.agent("etcd", "recover", "--yes")
    assert cp1.voters() == ["cp1"]
    assert cp1.sh("ls /var/lib/etcd/aside-*/member/snap/db")
    writer.assert_none_lost()
    assert int(cp1.get("node", "cp1")["metadata"]["resourceVersion"]) > revision + 10**9

    together(lab.up("cp4", "cp5"), lambda host: host.agent("join"))
    together([cp2, cp3], lambda host: host.boot())
    eventually(lambda: "is fenced" in cp2.agent("status", code=1).stdout, "the old members to fence themselves")
    eventually(lambda: cp2.kubectl("get", "nodes", local=True), "the old members to find each other")
    assert cp1.voters() == ["cp1", "cp4", "cp5"]
    for host in (cp1, cp2):
        assert "two clusters" in host.agent("status", code=1).stdout.lower()
    assert "two clusters" in cp2.agent("up", code=3).stderr
