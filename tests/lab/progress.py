"""`--resume`: leave out what has passed before, with this very agent and these very tests."""

import hashlib
from collections import defaultdict

import pytest

from harness import LAB_DIR, ROOT
from harness.paths import AGENT

INPUTS = ("tests", "scripts", "examples", "chart", "build", "Dockerfile")


def fingerprint():
    files = [file for name in INPUTS for file in (ROOT / name, *sorted((ROOT / name).rglob("*"))) if file.is_file()]
    digest = hashlib.sha256()
    for file in (AGENT, *(file for file in files if "__pycache__" not in file.parts)):
        digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()[:16]


def group(item):
    """Tests that share a lab build on each other, so they pass or are repeated together."""
    shared = {"module_lab": pytest.Module, "class_lab": pytest.Class}
    return next((item.getparent(node) for name, node in shared.items() if name in item.fixturenames), item).nodeid


class Progress:
    def __init__(self):
        self.file = LAB_DIR / f"passed/{fingerprint()}"
        self.file.parent.mkdir(exist_ok=True)
        self.file.touch()
        self.members, self.groups, self.passed = defaultdict(set), {}, set()

    def pytest_itemcollected(self, item):
        """Before `-k` selects, so that a part of a group never counts as the whole."""
        self.groups[item.nodeid] = group(item)
        self.members[group(item)].add(item.nodeid)

    def pytest_collection_modifyitems(self, config, items):
        done = set(self.file.read_text().splitlines())
        left = {group(item) for item in items if item.nodeid not in done}
        config.hook.pytest_deselected(items=[item for item in items if group(item) not in left])
        items[:] = [item for item in items if group(item) in left]

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self.passed.discard(report.nodeid)
        elif report.when == "call" and report.passed:
            self.passed.add(report.nodeid)
        elif report.when == "teardown" and (members := self.members[self.groups[report.nodeid]]) <= self.passed:
            with self.file.open("a") as file:
                file.writelines(f"{member}\n" for member in sorted(members))

    def pytest_sessionfinish(self, session, exitstatus):
        done = set(self.file.read_text().splitlines()) & self.groups.keys()
        print(f"\n{len(done)} of {len(self.groups)} scenarios have passed with this agent and these tests")
        if exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and done == self.groups.keys() != set():
            session.exitstatus = pytest.ExitCode.OK
