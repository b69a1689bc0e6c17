"""Commands from the operator's machine, `status --all`, `config fetch` and `destroy`."""

import os
import signal
import tarfile

import pytest
import yaml

from harness import Api, eventually, together
from harness.laptop import HOME, VIRTUAL_IP, Laptop
from harness.paths import LAB_DIR, SHARE

PASSWORD_FILE = "/etc/kubernetes/backup-password"
BACKUP = {"repository": "/lab/share/repo", "passwordFile": PASSWORD_FILE}
PLACES = "/usr/local/bin /opt /etc/systemd/system /etc/sysctl.d /etc/modules-load.d /usr/sbin/agent /etc/kubernetes"
LISTING = f"find {PLACES} /etc/containerd /etc/cni /var/lib/{{controlplane-agent,containerd,etcd,kubelet}} ! -type d"


def files_of(host):
    return set(host.run("bash", "-c", LISTING, code=None).stdout.split())


def last_entry(laptop, command):
    return [it for it in laptop.agent("log", "-o=json").json()["entries"] if command in it["command"]][-1]


def causes(laptop, *args):
    return laptop.agent("status", "--all", "-o=json", *args, code=1).json()["faults"]


def build(lab, names, config=None):
    laptop = Laptop(lab, names, ["kubernetes-1.33.4"])
    laptop.files_before = {host.name: files_of(host) for host in laptop.hosts}
    laptop.configure({"backup": BACKUP} | (config or {}))
    laptop.serve_mirror()
    assert "no agent" in laptop.agent("status", code=1).stderr
    laptop.agent("apply", f"--secret={PASSWORD_FILE}={SHARE}/password")
    laptop.agent("status", "--all", "--wait")
    return laptop


def assert_as_before(laptop):
    for host in laptop.hosts:
        assert files_of(host) == laptop.files_before[host.name]
    running = together(laptop.hosts, lambda host: set(host.sh("cat /proc/[0-9]*/comm || true").split()))
    assert not set().union(*running) & {"agent", "kubelet", "containerd", "containerd-shim", "etcd"}
    assert not laptop.agent("destroy", "-o=json").json()["changed"]


@pytest.fixture(scope="class")
def laptop(class_lab):
    return build(class_lab, ["cp1", "w6"])


@pytest.mark.full
@pytest.mark.minutes(4)
class TestTwoHosts:
    def test_a_command_runs_on_a_host_in_the_name_of_the_laptops_user(self, laptop):
        backup = laptop.agent("backup", "-o=json", "--label=from here")
        assert backup.json()["backup"] in [it["id"] for it in laptop.lab.snapshots()] and backup.steps()
        for command in ("from here", "bootstrap"):
            assert last_entry(laptop, command)["user"].startswith("alice@")
        assert Api(VIRTUAL_IP, laptop.agent("kubeconfig").stdout).names()
        assert laptop.agent("status", "--on=w6", "-o=json").json()["node"] == "w6"
        assert "nobody" in laptop.agent("etcd", "remove", "nobody", "-o=json", code=2).json()["error"]
        shell = laptop.agent("debug-shell", "--on=cp1", "--", "sh", "-c", "kubectl get no -o name; exit 7", code=7)
        assert "node/w6" in shell.stdout

    def test_a_shell_gets_a_terminal(self, laptop):
        assert "/dev/pts" in laptop.start_on_terminal("debug-shell", "--", "tty").wait().stdout

    def test_files_are_the_laptops(self, laptop):
        cp1 = laptop.hosts[0]
        assert "is in out/w6.tar.gz" in laptop.agent("support-bundle", "--on=w6", "--out=out/w6.tar.gz").stdout
        laptop.agent("support-bundle", "--on=cp1")
        for name, [path] in (("w6", [HOME / "out/w6.tar.gz"]), ("cp1", HOME.glob("support-cp1-*"))):
            with tarfile.open(path) as archive:
                assert archive.getnames()[0].startswith(f"support-{name}-")
        (HOME / "empty").touch()
        refused = laptop.agent("backup", "rotate-password", "--on=cp1", "--new-password-file=empty", code=2)
        assert "error: empty must hold a password" in refused.stderr
        eventually(lambda: cp1.sh("ls /run | grep -c agent-relay || true") == "0", "the files to go", timeout=10)

    def test_a_time_of_day_is_in_the_laptops_zone(self, laptop):
        laptop.variables = ["TZ=Etc/GMT+5"]
        early = laptop.agent("restore", "--on=cp1", "--replace", "--dry-run", "--at=2020-01-01 12:00", code=None)
        laptop.variables = []
        assert "2020-01-01T17:00" in early.stderr

    def test_on_a_host_the_same_folder_changes_nothing(self, laptop):
        there = laptop.hosts[1].sh(f"cd /lab/share/{HOME.name}; agent status --config agent.yaml -o json; true")
        assert '"node": "w6"' in there

    def test_no_host_is_guessed_and_none_of_another_cluster_is_used(self, laptop):
        for command in ("reset", "stop", "leave"):
            assert "--on" in laptop.agent(command, "--yes", code=2).stderr
        (HOME / "other.yaml").write_text(yaml.safe_dump(laptop.config | {"clusterName": "other"}))
        for command in (["stop", "--on=cp1"], ["backup"], ["destroy", "--lose-data"]):
            assert "in the cluster `lab`" in laptop.agent("--config=other.yaml", "--yes", *command, code=3).stderr

        (HOME / "edited.yaml").write_text(yaml.safe_dump(laptop.config | {"localBalancer": True}))
        assert "agent apply" in laptop.agent("upgrade", "--on=cp1", "--config=edited.yaml", code=3).stderr
        assert "local-config" in [it["kind"] for it in causes(laptop, "--config=edited.yaml")]

    def test_a_question_is_asked_here_and_its_job_can_be_cancelled(self, laptop):
        cp1, w6 = laptop.hosts
        assert "--yes" in laptop.agent("reset", "--on=w6", code=3).stderr
        assert "[y/N]" in laptop.start_on_terminal("reset", "--on=w6", typed="n\n").wait(3).stdout

        asking = laptop.start_on_terminal("reset", "--on=w6")
        [job] = eventually(lambda: laptop.agent("jobs", "-o=json").json()["jobs"], "the job")
        assert job["host"] == "w6" and job["user"].startswith("alice@")
        cp1.kubectl("cordon", "w6")
        shown = laptop.agent("status", "--all").stdout
        assert "Ready, cordoned" in shown and job["command"] in shown
        cp1.kubectl("uncordon", "w6")
        laptop.agent("jobs", "cancel", "1", "--on=w6", code=2)
        laptop.agent("jobs", "cancel", "--on=w6")
        assert "stopped by a signal" in asking.wait(1).stdout and w6.exists("/etc/kubernetes/kubelet.conf")

    def test_ctrl_c_stops_the_command_on_the_host(self, laptop):
        cp1 = laptop.hosts[0]
        watching = laptop.start("metrics", "--on=cp1", "--listen=127.0.0.1:9479")
        eventually(lambda: f":{9479:04X} " in cp1.read("/proc/net/tcp"), "the listener")
        os.killpg(watching.process_id, signal.SIGINT)
        assert "Stopped." in watching.wait().stdout

    def test_a_change_outlives_the_laptop(self, laptop):
        renewing = laptop.start("certs", "renew", "--all", "--on=cp1")
        renewing.wait_line("start:")
        renewing.stop()
        laptop.agent("status", "--all", "--wait")
        assert last_entry(laptop, "certs renew")["outcome"] == "done"

    def test_a_bare_spare_host_holds_a_rehearsal(self, laptop):
        laptop.hosts[0].kubectl("create", "configmap", "kept")
        laptop.agent("backup")
        assert "spare" in laptop.agent("restore", "--rehearse", "--on=w6", code=3).stderr
        [spare] = laptop.boot("cp4")
        on = f"--on={spare.address}"
        print(laptop.agent("restore", "--rehearse", on).stdout)
        laptop.agent("debug-shell", on, "--", "kubectl", "get", "configmap", "kept")
        assert not spare.exists(PASSWORD_FILE) and not spare.exists("/etc/kubernetes/agent.yaml")
        laptop.agent("reset", on)
        assert not spare.exists("/var/lib/controlplane-agent/rehearsal")
        spare.off()

    def test_destroy_leaves_the_repository_and_that_gives_the_config_back(self, laptop):
        cp1, w6 = laptop.hosts
        assert "--yes" in laptop.agent("destroy", code=3).stderr
        (SHARE / "repo").rename(SHARE / "away")
        assert "--lose-data" in laptop.agent("destroy", "--yes", code=3).stderr
        (SHARE / "away").rename(SHARE / "repo")
        cp1.write("/etc/kubernetes/agent/files/charts/web/Chart.yaml", "name: web")
        before = {it["id"] for it in laptop.lab.snapshots()}

        w6.off()
        result = laptop.start_on_terminal("destroy", typed="y\n").wait(1, timeout=600)
        assert "w6 cannot be reached" in result.stdout
        w6.boot()
        w6.sh("rm -f /run/nologin")
        assert "is destroyed" in laptop.agent("destroy", "--yes").stdout
        assert_as_before(laptop)

        [last] = {it["id"] for it in laptop.lab.snapshots()} - before
        laptop.variables = [f"PATH=/usr/bin:{LAB_DIR}/tools/bin"]
        fetch = ["config", "fetch", f"--repository={SHARE}/repo", f"--password-file={SHARE}/password", "-o=json"]
        assert laptop.agent(*fetch, "--out=back").json()["backup"] == last
        assert yaml.safe_load((HOME / "back/agent.yaml").read_text()) == laptop.config
        assert (HOME / "back/charts/web/Chart.yaml").read_text() == "name: web"
        laptop.configure({"localBalancer": True})
        assert "differs" in laptop.agent(*fetch, code=3).stderr


@pytest.mark.full
@pytest.mark.minutes(3)
def test_a_damaged_member_is_one_fault_whose_remedy_works_from_here(lab):
    laptop = build(lab, ["cp1", "cp2", "cp3"], {"recovery": {"selfRepair": False}})
    cp1 = laptop.hosts[0]
    assert "`agent up --on cp1 --ssh-config ssh_config`" in laptop.agent("stop", "--on=cp1").stdout
    assert "running on cp2" in laptop.agent("etcd", "members").stderr
    assert [(it["host"], it["kind"]) for it in causes(laptop)] == [("cp1", "stopped")]
    cp1.sh("echo no >/var/lib/etcd/member/snap/db; mv /etc/kubernetes/manifests{.stopped/*,}")
    cp1.sh("rmdir /etc/kubernetes/manifests.stopped")
    print(laptop.agent("status", "--all", code=1).stdout)
    [fault] = causes(laptop)
    assert (fault["host"], fault["kind"]) == ("cp1", "data") and fault["effects"]
    for command in fault["remedy"].split("`")[1:4:2]:
        laptop.agent(*command.replace("--ssh-config ssh_config", "").split()[1:])
    laptop.agent("status", "--all", "--wait")

    interrupted = laptop.start("destroy", "--yes")
    interrupted.wait_line(lambda line: "cp3: stop the control plane" in line, timeout=300)
    interrupted.stop()
    eventually(lambda: laptop.agent("destroy", "--dry-run"), "the hosts' jobs to end")
    assert "is destroyed" in laptop.agent("destroy", "--yes").stdout
    assert_as_before(laptop)
