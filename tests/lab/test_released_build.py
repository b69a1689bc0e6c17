"""The last release and this build: either finishes or joins what the other began. The tests share a cluster."""

import pytest

from harness import released_agent, together
from harness.host import AGENT
from harness.paths import AGENT as THIS_BUILD

pytestmark = [pytest.mark.full, pytest.mark.minutes(1.5)]


@pytest.fixture(scope="module")
def hosts(module_lab):
    hosts = module_lab.up("cp1", "cp2", "cp3", agent=released_agent())
    hosts[0].agent("bootstrap")
    hosts[0].kubectl("create", "secret", "generic", "kept", "--from-literal=a=b", local=True)
    hosts[0].agent("backup")
    return hosts


def install(host, build):
    host.write(AGENT, build.read_bytes(), mode="755")


def kill_at(host, step, state, *command):
    agent = host.start_agent(*command, "--output", "json")
    agent.wait_step(step, state)
    agent.kill()


def finish_with_this_build(host):
    install(host, THIS_BUILD)
    assert "interrupted" in host.agent("status", code=1).stdout
    host.agent("up")
    host.agent("status", "--wait")
    assert host.get("secret", "kept", local=True)["data"] == {"a": "Yg=="}


def test_its_interrupted_upgrade_is_finished(hosts):
    cp1 = hosts[0]
    together(hosts, lambda host: host.configure({"apiServer": {"extraArgs": {"event-ttl": "2h"}}}))
    kill_at(cp1, "swap", "done", "upgrade")
    finish_with_this_build(cp1)
    assert "--event-ttl=2h" in cp1.sh("pgrep -ax kube-apiserver")


def test_it_restores_a_backup_of_this_build_and_its_interrupted_restore_is_finished(module_lab, hosts):
    cp1 = hosts[0]
    cp1.agent("backup")
    module_lab.replace(cp1)
    kill_at(cp1, "place-data", "done", "restore")
    finish_with_this_build(cp1)


def test_its_interrupted_join_is_finished_and_it_joins_by_a_ticket_of_this_build(hosts):
    cp1, cp2, cp3 = hosts
    kill_at(cp2, "swap", "done", "join")
    finish_with_this_build(cp2)
    cp3.agent("join", "--ticket", "-", stdin=cp1.agent("ticket", "--role", "control-plane").stdout)
    assert cp1.voters() == ["cp1", "cp2", "cp3"]


def test_both_builds_take_turns_in_one_rollout_and_agree_on_its_end(module_lab, hosts):
    cp1, _, cp3 = hosts
    together(hosts, lambda host: host.configure({"etcd": {"extraArgs": {"max-wals": "9"}}}))
    with module_lab.writer(cp1) as writer:
        together(hosts, lambda host: host.agent("upgrade", timeout=600))
    writer.assert_none_lost()
    for host in hosts:
        assert host.warnings(host.agent("status", "--wait", "--output", "json").json()) == []
        assert host.plan("upgrade") == []
    for taker, checker in ((cp1, cp3), (cp3, cp1)):
        taken = taker.agent("backup", "--output", "json").json()["backup"]
        assert checker.agent("backup", "verify", "--output", "json").json()["id"] == taken
