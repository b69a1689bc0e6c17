"""A host repairs damage with no command, and leaves alone what only looks like it."""

import json
import time

import damage
import pytest
from test_faults import ETCD_DISK, SMALL_DISK

from harness import eventually

pytestmark = pytest.mark.full
REPAIRS = "/var/lib/controlplane-agent/repairs.json"
MANIFEST = "/etc/kubernetes/manifests/etcd.yaml"
# A repair would begin within 40 s.
LONGER_THAN_ITS_PATIENCE = 55


@pytest.fixture(scope="class")
def hosts(class_lab):
    return class_lab.three_hosts()


def member_ids(host):
    return {it.get("name"): it["ID"] for it in host.members() if not it.get("isLearner")}


def results(host):
    return [it["result"] for it in json.loads(host.read(REPAIRS))["attempts"]] if host.exists(REPAIRS) else []


def has_succeeded(host):
    return any("Ok" in (result or {}) for result in results(host)[-1:])


def findings(host, part="faults"):
    return {it["kind"]: it["problem"] for it in host.agent("status", "-o=json", code=None).json()[part]}


def assert_left_alone(host, witness, words):
    """If the kubelet is slow to run etcd, the host may first try to start it, and give up after a minute."""
    members = member_ids(witness)
    eventually(
        lambda: words in findings(witness, "warnings").get("self-repair", ""),
        f"a warning with {words!r}",
        timeout=180,
        every=3,
    )
    attempts = len(results(host))
    assert words in host.agent("repair", code=3).stderr
    time.sleep(LONGER_THAN_ITS_PATIENCE)
    assert (member_ids(witness), len(results(host))) == (members, attempts)


@pytest.mark.minutes(2)
class TestDamage:
    @pytest.mark.parametrize(
        ("index", "cause"),
        [(1, damage.zero_page), (2, damage.cut_log), (0, damage.alter_value)],
        ids=["page", "log", "value"],
    )
    def test_it_heals_under_writes(self, class_lab, hosts, index, cause):
        host, witness = hosts[index], hosts[index - 1]
        witness.agent("status", "--wait")
        marker, before, node = (
            damage.plant(hosts),
            member_ids(witness),
            witness.get("node", host.name)["metadata"]["uid"],
        )
        with class_lab.writer(witness) as writer:
            began = time.monotonic()
            cause(host, marker)
            eventually(
                lambda: member_ids(witness).get(host.name) not in (None, before[host.name]),
                "a new voter",
                timeout=180,
                every=2,
            )
            witness.agent("status", "--wait")
            seconds = time.monotonic() - began
        print(f"healthy after {seconds:.0f} s")
        writer.assert_none_lost()
        assert host.etcdctl("get", "/lab/planted", "--consistency=s", "--print-value-only") == marker.decode()
        assert witness.get("node", host.name)["metadata"]["uid"] == node and host.sh("ls -d /var/lib/etcd/aside-*")
        eventually(lambda: has_succeeded(host), "the record of the repair")
        entry = [it for it in witness.agent("log", "-o=json").json()["entries"] if it["command"] == "repair"][-1]
        assert (entry["node"], entry["outcome"]) == (host.name, "done")

    def test_what_up_repairs_comes_back_and_a_stopped_host_stays_so(self, hosts):
        cp1, cp2, cp3 = hosts
        cp2.sh("systemctl stop kubelet agent-streamer")
        cp3.agent("stop")
        eventually(lambda: cp2.sh("systemctl is-active kubelet agent-streamer"), "the services", timeout=150, every=3)
        assert not cp3.exists(MANIFEST) and "nothing" in cp3.agent("repair").stdout
        cp3.agent("up")
        cp1.agent("status", "--wait")


@pytest.mark.minutes(2)
class TestLookAlikes:
    @pytest.mark.parametrize(
        "edit",
        [{"extraArgs": {"no-such-flag": "1"}}, {"resources": {"limits": {"memory": "12Mi"}}}],
        ids=["flag", "memory"],
    )
    def test_a_member_that_cannot_start_on_sound_data(self, hosts, edit):
        cp1, cp2, _ = hosts
        state = "/var/lib/controlplane-agent/host.json"
        good, recorded = cp2.read(MANIFEST), cp2.read(state)
        pod = json.loads(cp2.kubectl("create", "--dry-run=client", "-o=json", "-f", MANIFEST))
        container = pod["spec"]["containers"][0]
        container["command"] += [f"--{flag}={value}" for flag, value in edit.get("extraArgs", {}).items()]
        container["resources"] = edit.get("resources", container["resources"])
        # As if the agent had written it, since an edit by hand would be reason enough to do nothing.
        old = cp2.sh(f"sha256sum {MANIFEST}").split()[0]
        cp2.write(MANIFEST, json.dumps(pod))
        cp2.write(state, recorded.replace(old, cp2.sh(f"sha256sum {MANIFEST}").split()[0]))
        assert_left_alone(cp2, cp1, "nothing shows that its data is damaged")
        cp2.write(MANIFEST, good)
        cp2.write(state, recorded)
        cp1.agent("status", "--wait")

    def test_a_full_disk(self, hosts):
        cp1, _, cp3 = hosts
        cp3.agent("stop")
        cp3.sh(SMALL_DISK, env=ETCD_DISK)
        cp3.agent("up")
        with damage.etcd_killed(cp3):
            cp3.sh("rm -f /var/lib/etcd/member/wal/*.tmp; cat /dev/zero >/mnt/etcd/filler || true")
        assert_left_alone(cp3, cp1, "is full")
        cp3.sh("rm /mnt/etcd/filler")
        cp3.agent("up")
        cp1.agent("status", "--wait")

    def test_two_members_that_differ(self, hosts):
        cp1, cp2, _ = hosts
        marker, before = damage.plant([cp1, cp2]), member_ids(cp1)
        damage.alter_value(cp1, marker, b"!")
        damage.alter_value(cp2, marker, b"?")
        eventually(lambda: "diverged" in findings(cp1), "the fault", timeout=120, every=3)
        time.sleep(LONGER_THAN_ITS_PATIENCE)
        assert "different data" in cp1.agent("repair", code=3).stderr
        assert member_ids(cp1) == before and not any(results(host) for host in hosts)


@pytest.mark.minutes(2)
def test_space_is_freed_before_the_quota_unless_the_config_says_no(lab):
    cp1 = lab.one_host(
        config={"etcd": {"extraArgs": {"quota-backend-bytes": 100 << 20}}, "recovery": {"selfRepair": False}}
    )
    while json.loads(cp1.etcdctl("endpoint", "status", "-w=json"))[0]["Status"]["dbSize"] < 85 << 20:
        cp1.etcdctl("put", "filler", stdin="x" * 1_000_000)
    time.sleep(LONGER_THAN_ITS_PATIENCE)
    assert "quota" in findings(cp1, "warnings") and not results(cp1)
    cp1.configure({"recovery": {"selfRepair": True}})
    eventually(lambda: has_succeeded(cp1), "the repair", every=3)
    assert "quota" not in findings(cp1, "warnings") and cp1.etcdctl("alarm", "list") == ""
