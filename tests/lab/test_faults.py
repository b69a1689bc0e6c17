"""The agent is killed, or its host fails, in mid-operation. A rerun must end as an undisturbed run does.

The steps come from each operation's own plan, so a new step is covered by itself.
"""

import random
import signal
import time
from itertools import count

import pytest

from harness import eventually

SEED = 9
MOMENTS = 3  # random ones for each operation
numbers = count(1)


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
        self.command = ("restore", "--snapshot", host.agent("backup", "--output", "json").json()["backup"])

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


def kill_at(step, number=signal.SIGKILL):
    def fault(operation):
        assert reach(operation, step).kill(number).code not in (2, 3)

    return fault


def kill_after(seconds):
    def fault(operation):
        agent = operation.host.start_agent(*operation.command)
        time.sleep(seconds)
        agent.kill()

    return fault


def kill_at_each(steps):
    return lambda operation: [kill_at(step)(operation) for step in steps]


def power_off_at(step):
    def fault(operation):
        reach(operation, step)
        operation.host.off()
        operation.host.boot()

    return fault


def cut_at(step):
    def fault(operation):
        agent = reach(operation, step)
        operation.host.cut()
        time.sleep(20)  # past the cluster lock's lease
        operation.host.heal()
        agent.wait(code=None, timeout=600)

    return fault


def fill_disk_at(step):
    def fault(operation):
        host, state = operation.host, "/var/lib/controlplane-agent"
        host.sh(f"mkdir -p {state}; cp -a {state} /tmp/state; mount -t tmpfs -o size=256m,mode=700 tmpfs {state}")
        host.sh(f"cp -a /tmp/state/. {state}; rm -r /tmp/state; fallocate -l 64m {state}/filler")
        agent = reach(operation, step)
        host.sh(f"cat /dev/zero >>{state}/filler || true")
        agent.wait(code=None, timeout=600)
        host.sh(f"rm {state}/filler; cp -a {state} /tmp/state; umount -l {state}; rm -r {state}; mv /tmp/state {state}")

    return fault


def second_agent_at(step):
    def fault(operation):
        agent = reach(operation, step)
        second = operation.host.agent(*operation.command, code=None)
        assert second.code == 0 or "another agent" in second.stderr
        agent.wait()

    return fault


def faults(scope, steps, seconds, name):
    chance = random.Random(f"{SEED} {name}")
    if scope == "in turn":
        return {"SIGKILL at each step in turn": kill_at_each(steps)}
    if scope == "host":
        # From the middle of a plan, where the host is half-changed.
        kinds = (power_off_at, cut_at, fill_disk_at, second_agent_at)
        middle = steps[len(steps) // 3 : max(1, len(steps) * 2 // 3)]
        chosen = {kind: chance.choice(middle) for kind in kinds}
        found = {f"{kind.__name__} {step}": kind(step) for kind, step in chosen.items()}
        return found | {"SIGTERM": kill_at(chance.choice(middle), signal.SIGTERM)}
    moments = [round(chance.uniform(0, seconds), 2) for _ in range(MOMENTS)]
    kills = {f"SIGKILL at {step}": kill_at(step) for step in steps}
    kills |= {f"SIGKILL after {moment} s": kill_after(moment) for moment in moments}
    return kills if scope == "every" else dict(chance.sample(sorted(kills.items()), 1))


def survive(operation, scope, witness=None):
    host = operation.host
    operation.arrange()
    steps = list(dict.fromkeys(host.plan(*operation.command)))
    seconds = host.agent(*operation.command).seconds
    expected = operation.state()
    for title, fault in faults(scope, steps, seconds, operation.command[0]).items():
        print(f"{operation.command[0]}: {title}")
        operation.arrange()
        fault(operation)
        if witness:
            witness.etcdctl("put", "quorum", title)
        rerun = host.agent(*operation.command, code=None, timeout=600)
        # A restore that had got to its end is, rightly, not done again.
        assert rerun.code == 0 or (isinstance(operation, Restore) and "--replace" in rerun.stderr), rerun.stderr
        eventually(lambda: operation.is_in(expected), title, timeout=60)
        operation.check()
        assert host.sh("find /var/lib/controlplane-agent/staging -type f") == ""


SCOPES = [pytest.param(scope, marks=pytest.mark.full) for scope in ("in turn", "every", "host")]


@pytest.mark.parametrize("scope", ["sample", *SCOPES])
def test_founding_a_cluster(lab, scope):
    [cp1] = lab.up("cp1")
    survive(Bootstrap(lab, cp1), scope)
    if scope != "sample":
        survive(Restore(lab, cp1), scope)


@pytest.mark.parametrize("scope", SCOPES)
def test_one_of_three_hosts(lab, scope):
    cp1, _, cp3 = lab.three_hosts()
    with lab.writer(cp1) as writer:
        for kind in (Backup, Renew, Upgrade, Join, Leave):
            survive(kind(lab, cp3), scope, witness=cp1)
    writer.assert_none_lost()
