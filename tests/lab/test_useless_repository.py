"""Ways to make the repository useless under a living cluster. `status` must be a fault until it restores again."""

import contextlib
import json
import re
import secrets
import shlex
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass

import pytest

from harness import eventually
from harness.paths import SHARE

pytestmark = pytest.mark.full

REPOSITORY, SAVED, COPY = SHARE / "repo", SHARE / "saved", SHARE / "copy"
BOUND = 1


class Site:
    """cp1 runs the cluster. cp2 stays blank, and can reach nothing but the shared folder."""

    def __init__(self, lab, continuous):
        self.lab, self.config = lab, {"backup": {"continuous": continuous}, "nodes": {"cp3": None}}
        self.cp1 = lab.one_host(config=self.config)
        [self.spare] = lab.up("cp2", config=self.config)
        self.spare.cut()

    def write(self):
        """Returns its revision."""
        name = f"mark-{secrets.token_hex(4)}"
        return int(
            self.cp1.kubectl("create", "configmap", name, "-o", "jsonpath={.metadata.resourceVersion}", local=True)
        )

    def faults(self):
        return self.cp1.agent("status", "--output", "json", code=None).json()["faults"]

    def assert_a_blank_host_reaches(self, revision):
        """From a copy of the repository as it is now, as if every host had just been lost."""
        copy(REPOSITORY, COPY)
        self.spare.configure({"backup": {"repository": "/lab/share/copy"}})
        planned = self.spare.agent("restore", "--dry-run", "--output", "json").json()
        listed = self.spare.agent("backup", "list", "--output", "json").json()
        [backup] = [it for it in listed if it["id"] == planned["backup"]]
        status = json.loads(self.cp1.etcdctl("endpoint", "status", "-w", "json"))[0]["Status"]
        assert int(backup["etcdClusterId"], 16) == status["header"]["cluster_id"]
        assert planned.get("moment", backup)["revision"] >= revision

    def follow(self, remedy):
        for command in re.findall(r"`agent ([^`]+)`", remedy):
            self.cp1.agent(*shlex.split(command), *(["--yes"] if "settle" in command else []))

    def backups(self):
        return [it["id"] for it in self.cp1.agent("backup", "list", "--output", "json").json()]

    def stream(self):
        """The folder that is being written."""
        return max((REPOSITORY / "stream/lab").iterdir(), key=lambda folder: folder.stat().st_mtime)

    def new_segments(self):
        """At least three that follow the newest base."""
        after = self.write()
        for _ in range(4):
            time.sleep(0.5)
            last = self.write()
        eventually(lambda: any(int(path.name.split("-")[1]) >= last for path in segments(self.stream())), "a segment")
        return [path for path in segments(self.stream()) if int(path.name.split("-")[0]) > after]


def segments(folder):
    return sorted(path for path in folder.iterdir() if re.fullmatch(r"[\d-]+", path.name))


def copy(source, target):
    shutil.rmtree(target, ignore_errors=True)
    with contextlib.suppress(shutil.Error):  # the streamer renames and merges files meanwhile
        shutil.copytree(source, target)


def move_away(site, name=""):
    shutil.rmtree(SAVED, ignore_errors=True)
    (REPOSITORY / name).rename(SAVED)
    return lambda: SAVED.rename(REPOSITORY / name)


def replace_file(path, content):
    """Returns the way back."""
    whole = path.read_bytes()
    path.write_bytes(content(whole))
    return lambda: path.write_bytes(whole)


def emptied(site):
    move_away(site)
    REPOSITORY.mkdir()
    return lambda: site.cp1.agent("backup", "init")


def made_again(site):
    move_away(site)
    site.cp1.agent("backup", "init")


def replaced_by_an_older_copy(site):
    copy(REPOSITORY, COPY)
    site.write()
    site.cp1.agent("backup")
    move_away(site)
    COPY.rename(REPOSITORY)


def taken_by_a_namesake(site):
    tags = "controlplane-agent=1,revision=5,etcd-cluster=1,ca=sha256:other"
    said = site.lab.restic("backup", "--json", "--host=lab", f"--tag={tags}", str(SHARE / "password")).stdout
    return lambda: site.lab.restic("forget", json.loads(said.splitlines()[-1])["snapshot_id"])


def read_only(site):
    site.cp1.sh("mount --bind -o ro /lab/share/repo /lab/share/repo")
    return lambda: site.cp1.sh("umount -l /lab/share/repo")


def full(site):
    folder = f"/lab/share/repo/stream/lab/{site.stream().name}"
    site.cp1.sh(f"""mkdir -p /run/small; mount -t tmpfs -o size=16m small /run/small; cp {folder}/*[0-9] /run/small
        cat /dev/zero >/run/small/filler || true; mount --bind /run/small {folder}; umount -l /run/small""")
    return lambda: site.cp1.sh(f"umount -l {folder}")


def bases_forgotten(site):
    site.lab.restic("forget", *site.backups())


def newest_backup_forgotten(site):
    site.cp1.agent("backup")
    site.lab.restic("forget", site.backups()[0])


def stream_gone(site):
    move_away(site, "stream")


def a_segment_gone(site):
    site.new_segments()[1].unlink()


def last_segments_gone(site):
    for path in site.new_segments():
        path.unlink()


def a_segment_altered(site):
    replace_file(site.new_segments()[1], lambda whole: whole[:-1] + bytes([whole[-1] ^ 1]))


def a_segment_emptied(site):
    replace_file(site.new_segments()[1], lambda _: b"")


def packs_gone(site):
    for path in REPOSITORY.glob("data/*/*"):
        path.unlink()


def packs_cut_short(site):
    for path in REPOSITORY.glob("data/*/*"):
        path.write_bytes(path.read_bytes()[:100])


def index_gone(site):
    for path in REPOSITORY.glob("index/*"):
        path.unlink()


def a_snapshot_damaged(site):
    return replace_file(REPOSITORY / "snapshots" / site.backups()[0], lambda whole: whole[:-9])


def config_damaged(site):
    return replace_file(REPOSITORY / "config", lambda whole: whole[::-1])


def keys_gone(site):
    return move_away(site, "keys")


def another_password(site):
    (SHARE / "other-password").write_text("other\n")
    copy(REPOSITORY / "keys", SAVED)
    site.lab.restic("key", "passwd", "--new-password-file", str(SHARE / "other-password"))
    return lambda: copy(SAVED, REPOSITORY / "keys")


def streamer_frozen(site):
    site.cp1.sh("systemctl service-watchdogs no; systemctl kill --signal STOP agent-streamer")
    return lambda: site.cp1.sh("systemctl kill --signal CONT agent-streamer")


def forked(site):
    site.spare.configure({"backup": {"repository": "/lab/share/repo"}})
    site.spare.agent("restore", "--take-over")
    site.lab.replace(site.spare)
    site.spare.cut()


@dataclass
class Way:
    """`spoil` returns the way back, unless the agent or the printed remedy is to repair it."""

    spoil: Callable
    fault: str
    needs_remedy: bool = False


def ways(*table):
    return pytest.mark.parametrize("way", table, ids=lambda way: way.spoil.__name__)


def spoil_and_repair(site, way, must_reach):
    """`must_reach` gives the revision that a healthy status promises."""
    undo = way.spoil(site)
    try:
        promised = must_reach()
        # `status` looks for itself, so its first answer counts. It may be healthy only after a repair.
        faults = {it["kind"]: it for it in site.faults()}
        print(faults.get(way.fault))
        if undo or way.needs_remedy:
            assert way.fault in faults, faults
            assert "controlplane_agent_restorable 0" in site.cp1.agent("metrics").stdout
    finally:
        if undo:
            undo()
    if way.needs_remedy:
        site.follow(faults[way.fault]["remedy"])
    if faults:
        eventually(lambda: site.faults() == [], "a healthy status", timeout=60, every=2)
    site.assert_a_blank_host_reaches(promised)


class TestStream:
    @pytest.fixture(scope="class")
    @classmethod
    def site(cls, class_lab):
        site = Site(class_lab, continuous=True)
        site.cp1.await_stream()
        return site

    @ways(
        Way(emptied, "repository"),
        Way(move_away, "repository"),
        Way(made_again, "restorable"),
        Way(replaced_by_an_older_copy, "restorable"),
        Way(taken_by_a_namesake, "restorable"),
        Way(read_only, "restorable"),
        Way(full, "restorable"),
        Way(bases_forgotten, "restorable"),
        Way(stream_gone, "restorable"),
        Way(a_segment_gone, "restorable"),
        Way(last_segments_gone, "restorable"),
        Way(a_segment_altered, "restorable"),
        Way(a_segment_emptied, "restorable"),
        Way(a_snapshot_damaged, "restorable"),
        Way(config_damaged, "repository"),
        Way(keys_gone, "repository"),
        Way(another_password, "repository"),
        Way(streamer_frozen, "restorable"),
        Way(forked, "fork", needs_remedy=True),
        Way(index_gone, "restorable", needs_remedy=True),
        Way(packs_gone, "restorable", needs_remedy=True),
        Way(packs_cut_short, "restorable", needs_remedy=True),
    )
    def test_status_is_a_fault_until_the_repository_restores(self, site, way):
        def write_and_await_the_bound():
            revision = site.write()
            time.sleep(BOUND)
            return revision

        spoil_and_repair(site, way, write_and_await_the_bound)

    def test_after_all_that_the_loss_of_every_host_loses_nothing(self, site):
        site.write()
        marks = site.cp1.kubectl("get", "configmaps", "-o", "name")
        assert "Healthy." in site.cp1.agent("status").stdout
        site.lab.replace(site.cp1)
        site.cp1.agent("restore")
        assert site.cp1.kubectl("get", "configmaps", "-o", "name", local=True) == marks


class TestPlainBackups:
    @pytest.fixture(scope="class")
    @classmethod
    def site(cls, class_lab):
        return Site(class_lab, continuous=False)

    @ways(
        Way(made_again, "restorable", needs_remedy=True),
        Way(replaced_by_an_older_copy, "restorable", needs_remedy=True),
        Way(newest_backup_forgotten, "restorable", needs_remedy=True),
        Way(forked, "fork", needs_remedy=True),
        Way(packs_gone, "restorable", needs_remedy=True),
    )
    def test_status_is_a_fault_until_the_repository_has_the_last_backup(self, site, way):
        revision = site.write()
        site.cp1.agent("backup")
        spoil_and_repair(site, way, lambda: revision)
