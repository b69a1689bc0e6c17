"""The power fails in mid-operation, and all that was not synced is lost. `up` must then lead to a healthy cluster."""

import random
import shutil
import time

import pytest

from harness.paths import SHARE

pytestmark = [pytest.mark.full, pytest.mark.minutes(7)]
SEED, MOMENTS = 40, 10
RESET = ("reset", "--yes", "--lose-data", "--keep-password")
RECOVERY = {"autoRestore": True, "restoreGrace": "1s", "patience": "2m"}
ALONE = {"nodes": {"cp2": None, "cp3": None}, "recovery": RECOVERY}


def survive(host, command, arrange, finish=lambda: None):
    """One moment in each tenth of an undisturbed run."""
    arrange()
    seconds, chance = host.agent(*command).seconds, random.Random(f"{SEED} {command[0]}")
    finish()
    for tenth in range(MOMENTS):
        arrange()
        host.sh("sync -f /var; sync -f /etc")
        moment = (tenth + chance.random()) / MOMENTS * seconds
        agent = host.start_agent(*command)
        time.sleep(moment)
        host.power_cut()
        last = agent.wait(None).stderr.splitlines()[-1:]
        print(f"\n{command[0]} at {moment:.1f} s of {seconds:.1f}: {last}", end="", flush=True)
        host.boot()
        host.agent("up")
        finish()
        host.agent("status", "--wait")


def with_own_disk(lab, name="cp1", config=ALONE):
    [host] = lab.up(name, config=config)
    host.get_own_disk()
    return host


def with_secret(lab):
    cp1 = with_own_disk(lab)
    cp1.agent("bootstrap")
    cp1.kubectl("create", "secret", "generic", "kept", "--from-literal=a=b", local=True)
    cp1.agent("backup")
    return cp1


def assert_has_secret(host):
    assert host.get("secret", "kept", local=True)["data"] == {"a": "Yg=="}


def test_a_power_cut_loses_what_was_not_synced(lab):
    cp1 = with_own_disk(lab)
    cp1.sh("for dir in /etc /var; do echo a >$dir/synced; sync $dir/synced $dir; done; echo a | tee /etc/not /var/not")
    cp1.power_cut()
    cp1.boot()
    assert cp1.sh("cat /etc/synced /var/synced /etc/not /var/not 2>/dev/null || true").split() == ["a", "a"]


def test_bootstrap(lab):
    cp1 = with_own_disk(lab)

    def arrange():
        cp1.agent(*RESET)
        shutil.rmtree(SHARE / "repo", ignore_errors=True)
        cp1.agent("backup", "init")

    survive(cp1, ["bootstrap"], arrange)


def test_restore(lab):
    cp1 = with_secret(lab)
    survive(cp1, ["restore", "--yes"], lambda: cp1.agent(*RESET), lambda: assert_has_secret(cp1))


def test_join(lab):
    config = {"nodes": {"cp3": None}, "recovery": RECOVERY}
    cp1 = lab.one_host(config=config)
    cp1.agent("backup")
    cp2 = with_own_disk(lab, "cp2", config)
    with lab.writer(cp1) as writer:
        survive(cp2, ["join"], lambda: cp2.agent(*RESET))
    writer.assert_none_lost()
    assert cp1.voters() == ["cp1", "cp2"]


def test_upgrade(lab):
    cp1, numbers = with_secret(lab), iter(range(6, 99))

    def arrange():
        number = next(numbers)
        cp1.configure(
            {"apiServer": {"extraArgs": {"event-ttl": f"{number}h"}}, "etcd": {"extraArgs": {"max-wals": number}}}
        )

    def finish():
        # If the cut came before the first change, `up` rightly applies no edit.
        cp1.agent("upgrade")
        assert_has_secret(cp1)

    survive(cp1, ["upgrade"], arrange, finish)


@pytest.mark.minutes(14)
def test_rotation(lab):
    cp1 = with_secret(lab)

    def finish():
        cp1.agent("rotate", "all", timeout=600)
        cp1.agent("rotate", "finish", "--now", "--yes", timeout=600)
        assert_has_secret(cp1)

    survive(cp1, ["rotate", "all"], lambda: None, finish)
