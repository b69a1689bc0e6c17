"""The agent is killed, or its host fails, in mid-operation. A rerun must end as an undisturbed run does.

The steps come from each operation's own plan, so a new step is covered by itself.
"""

import random
import signal
import time
from functools import cached_property
from itertools import count
from typing import NamedTuple

import pytest

from harness import eventually

SEED = 9
MOMENTS = 3  # random ones for each operation
numbers = count(1)

# One disk at $DISK for those $FOLDERS. Pods keep what they mounted, so it stays.
SMALL_DISK = """
if mountpoint -q $DISK; then exit; fi
mount --mkdir -t tmpfs -o size=600m tmpfs $DISK
for dir in $FOLDERS; do
  mkdir -p -m 700 $dir
  cp -a $dir $DISK
  mount --bind $DISK/${dir##*/} $dir
done
"""
KEYS_DISK = {"DISK": "/mnt/keys", "FOLDERS": "/etc/kubernetes /var/lib/controlplane-agent"}
ETCD_DISK = {"DISK": "/mnt/etcd", "FOLDERS": "/var/lib/etcd"}

RUNC_THAT_ENDS_ITS_SHIM = """#!/bin/sh
case " $* " in *" kill "*) mkdir /run/shim-ended && kill -KILL $PPID ;; esac
exec %s "$@"
"""


class Run(NamedTuple):
    steps: list
    seconds: float
    state: tuple


class Operation:
    """`arrange` makes the command due, whatever ran before."""

    def __init__(self, lab, host):
        self.lab, self.host = lab, host

    def arrange(self):
        pass

    def check(self):
        pass

    def state(self):
        host = self.host
        files = sorted(host.sh("find /etc/kubernetes -type f -printf '%m %p\\n'").splitlines())
        if not host.exists("/etc/kubernetes/manifests/etcd.yaml"):
            return files, self.lab["cp1"].voters(), self.lab["cp1"].kubectl("get", "nodes", "-o", "name")
        assert host.api_ready()
        host.agent("certs", "check")
        records = host.kubectl("get", "-n", "kube-system", "daemonsets,roles", "-o", "name", local=True)
        return files, host.voters(), len(host.members()), records, host.get("node", host.name)["metadata"]["labels"]

    @cached_property
    def undisturbed(self):
        self.arrange()
        steps = list(dict.fromkeys(self.host.plan(*self.command)))
        seconds = self.host.agent(*self.command).seconds
        return Run(steps, seconds, self.state())

    def is_in(self, expected):
        assert self.state() == expected
        return True


class Bootstrap(Operation):
    command = ("bootstrap",)

    def arrange(self):
        self.lab.replace(self.host)


class Restore(Operation):
    def __init__(self, lab, host):
        super().__init__(lab, host)
        host.agent("bootstrap")
        host.kubectl("create", "secret", "generic", "kept", "--from-literal=a=b", local=True)
        self.command = ("restore", "--yes", "--snapshot", host.agent("backup", "--output", "json").json()["backup"])

    def arrange(self):
        self.lab.replace(self.host)

    def check(self):
        assert self.host.get("secret", "kept", local=True)["data"] == {"a": "Yg=="}


class Join(Operation):
    command = ("join",)

    def arrange(self):
        self.host.agent("leave")
        self.lab.replace(self.host)


class Leave(Operation):
    command = ("leave",)

    def arrange(self):
        self.host.agent("join")


class Backup(Operation):
    command = ("backup",)

    def check(self):
        self.host.agent("backup", "verify")


class Renew(Operation):
    command = ("certs", "renew", "--all")


class Upgrade(Operation):
    command = ("upgrade",)

    def arrange(self):
        self.number = next(numbers)
        flags = {"apiServer": {"event-ttl": f"{self.number}h"}, "etcd": {"max-wals": str(self.number + 5)}}
        self.host.configure({name: {"extraArgs": arguments} for name, arguments in flags.items()})

    def check(self):
        assert f"--event-ttl={self.number}h" in self.host.sh("pgrep -ax kube-apiserver")
        assert f"--max-wals={self.number + 5}" in self.host.sh("pgrep -ax etcd")


def reach(operation, step):
    """Starts the command. It may end before that step, if an earlier run has done its work."""
    agent = operation.host.start_agent(*operation.command, "--output", "json")
    for line in agent.lines():
        if f'"step":"{step}","state":"started"' in line:
            break
    return agent


# Each fault returns the result of the run that it disturbed.


def kill_at(step, operation, number=signal.SIGKILL):
    result = reach(operation, step).kill(number)
    assert result.code not in (2, 3), result.stderr
    return result


def kill_at_each(steps, operation):
    return [kill_at(step, operation) for step in steps][-1]


def kill_after(seconds, operation):
    agent = operation.host.start_agent(*operation.command)
    time.sleep(seconds)
    return agent.kill()


def terminate_at(step, operation):
    return kill_at(step, operation, signal.SIGTERM)


def power_off_at(step, operation):
    agent = reach(operation, step)
    operation.host.off()
    operation.host.boot()
    return agent.wait(code=None)


def cut_at(step, operation):
    agent = reach(operation, step)
    with agent.frozen():
        operation.host.cut()
    time.sleep(20)  # past the cluster lock's lease
    operation.host.heal()
    return agent.wait(code=None, timeout=600)


def second_agent_at(step, operation):
    agent = reach(operation, step)
    with agent.frozen():
        second = operation.host.agent(*operation.command, code=None)
    # A backup only reads the host, so it takes no lock there.
    assert second.code == 0 if isinstance(operation, Backup) else "another agent" in second.stderr, second.output
    return agent.wait()


def fill_disk_at(step, operation, disk=KEYS_DISK):
    operation.host.sh(SMALL_DISK, env=disk)
    agent = reach(operation, step)
    with agent.frozen():
        operation.host.sh("cat /dev/zero >$DISK/filler || true", env=disk)
    result = agent.wait(code=None, timeout=600)
    operation.host.sh("rm $DISK/filler", env=disk)
    return result


def fill_etcd_disk_at(step, operation):
    host = operation.host
    is_member = host.exists("/etc/kubernetes/manifests/etcd.yaml")
    if is_member:
        host.agent("stop")
    host.sh("rm -rf /var/lib/etcd/aside-*")  # of earlier cases; the small disk has no room for them
    host.sh(SMALL_DISK, env=ETCD_DISK)
    if is_member:
        host.agent("up")
    return fill_disk_at(step, operation, ETCD_DISK)


def faults(scope, steps, seconds, name):
    """Pairs of a fault and its place."""
    chance = random.Random(f"{SEED} {name}")
    if scope == "in turn":
        return [(kill_at_each, steps)]
    if scope == "data disk":
        return [(fill_etcd_disk_at, steps[0])]
    if scope == "host":
        # The middle of a plan leaves a host half-changed, and `swap` leaves it without a control plane.
        middle = steps[len(steps) // 3 : max(1, len(steps) * 2 // 3)]
        swap = ["swap"] if "swap" in steps else []
        found = [(kind, chance.choice(middle)) for kind in (terminate_at, second_agent_at, cut_at)]
        # The small disk would not outlast a power cut, so it comes last.
        for kind in (power_off_at, fill_disk_at):
            found += [(kind, step) for step in sorted({chance.choice(middle), *swap})]
        return found
    kills = [(kill_at, step) for step in steps]
    kills += [(kill_after, round(chance.uniform(0, seconds), 2)) for _ in range(MOMENTS)]
    return kills if scope == "every" else [chance.choice(kills)]


def survive(operation, scope, witness=None):
    host, name = operation.host, operation.command[0]
    steps, seconds, expected = operation.undisturbed
    for fault, place in faults(scope, steps, seconds, name):
        title = f"{name}: {fault.__name__} {place}"
        print(f"\n{title}", end="", flush=True)
        operation.arrange()
        disturbed = fault(place, operation)
        if witness:
            witness.etcdctl("put", "quorum", title)
        rerun = host.agent(*operation.command, code=None, timeout=600)
        print(f": exit {disturbed.code}, rerun in {rerun.seconds:.0f} s ", end="", flush=True)
        # A restore that had got to its end is, rightly, not done again.
        assert rerun.code == 0 or (isinstance(operation, Restore) and "--replace" in rerun.stderr), rerun.stderr
        eventually(lambda: operation.is_in(expected), title, timeout=60)
        operation.check()
        assert host.sh("find /var/lib/controlplane-agent/staging -type f") == ""


# They share a cluster, in this order: the last two leave a small disk, which would not outlast a power cut.
SCOPES = [
    pytest.param(scope, marks=pytest.mark.minutes(minutes))
    for scope, minutes in {"in turn": 1, "every": 5, "host": 3, "data disk": 1}.items()
]


@pytest.mark.full
def test_a_full_disk_shows_before_anything_stops(lab):
    cp1 = lab.one_host()
    cp1.sh("cd /etc; cp -a kubernetes /tmp; mount -t tmpfs -o size=1m tmpfs kubernetes; cp -a /tmp/kubernetes .")
    cp1.sh("cat /dev/zero >/etc/kubernetes/filler || true")
    processes = "pgrep -x 'etcd|kube-apiserver|kubelet'"
    before = cp1.digest(), cp1.sh(processes)
    assert "No space left" in cp1.agent("certs", "renew", "--all", code=1).stderr
    assert (cp1.digest(), cp1.sh(processes)) == before


@pytest.mark.full
def test_a_shim_that_ends_while_its_container_is_being_stopped_fails_nothing(lab):
    cp1 = lab.one_host()
    cp1.write("/usr/local/sbin/runc", RUNC_THAT_ENDS_ITS_SHIM % cp1.sh("command -v runc").strip(), mode="755")
    cp1.agent("stop", "--lose-quorum", "--yes")
    assert "ttrpc: closed" in cp1.sh("journalctl --unit containerd")
    cp1.run("pgrep", "-x", "etcd|kube-apiserver|kube-scheduler", code=1)
    cp1.agent("up")


@pytest.mark.full
def test_a_sample_of_the_faults(lab):
    survive(Bootstrap(lab, *lab.up("cp1")), "sample")


@pytest.mark.full
class FoundingACluster:
    @pytest.fixture(scope="class")
    @classmethod
    def operation(cls, class_lab):
        return cls.kind(class_lab, *class_lab.up("cp1"))

    @pytest.mark.parametrize("scope", SCOPES)
    def test_it_survives(self, operation, scope):
        survive(operation, scope)


@pytest.mark.full
class OneOfThreeHosts:
    @pytest.fixture(scope="class")
    @classmethod
    def operation(cls, class_lab):
        return cls.kind(class_lab, class_lab.three_hosts()[-1])

    @pytest.mark.parametrize("scope", SCOPES)
    def test_it_survives(self, class_lab, operation, scope):
        cp1 = class_lab["cp1"]
        with class_lab.writer(cp1) as writer:
            survive(operation, scope, witness=cp1)
        writer.assert_none_lost()


class TestBootstrap(FoundingACluster):
    kind = Bootstrap


class TestRestore(FoundingACluster):
    kind = Restore


class TestBackup(OneOfThreeHosts):
    kind = Backup


class TestRenew(OneOfThreeHosts):
    kind = Renew


class TestUpgrade(OneOfThreeHosts):
    kind = Upgrade


class TestJoin(OneOfThreeHosts):
    kind = Join


class TestLeave(OneOfThreeHosts):
    kind = Leave
