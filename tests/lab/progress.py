"""`--resume`: leave out what has passed before, with this very agent and these very tests."""

import hashlib
from collections import defaultdict

import pytest

from harness import LAB_DIR, ROOT
from harness.paths import AGENT

INPUTS = ("tests", "scripts", "examples", "chart", "build", "Dockerfile")


def fingerprint(*files):
    digest = hashlib.sha256()
    for file in files:
        digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()[:16]


def shared_inputs():
    """No test module imports another, so a change to one of them repeats only its own scenarios."""
    files = [file for name in INPUTS for file in (ROOT / name, *sorted((ROOT / name).rglob("*"))) if file.is_file()]
    return AGENT, *(file for file in files if "__pycache__" not in file.parts and not file.match("test_*.py"))


def group(item):
    """Tests that share a lab build on each other, so they pass or are repeated together."""
    shared = {"module_lab": pytest.Module, "class_lab": pytest.Class}
    return next((item.getparent(node) for name, node in shared.items() if name in item.fixturenames), item).nodeid


class Progress:
    def __init__(self):
        self.file = LAB_DIR / f"passed/{fingerprint(*shared_inputs())}"
        self.file.parent.mkdir(exist_ok=True)
        self.file.touch()
        self.members, self.groups, self.passed = defaultdict(set), {}, set()
        self.lines = {}

    def done(self):
        recorded = set(self.file.read_text().splitlines())
        return {nodeid for nodeid, line in self.lines.items() if line in recorded}

    def pytest_itemcollected(self, item):
        """Before `-k` selects, so that a part of a group never counts as the whole."""
        self.groups[item.nodeid] = group(item)
        self.lines[item.nodeid] = f"{fingerprint(item.path)} {item.nodeid}"
        self.members[group(item)].add(item.nodeid)

    def pytest_collection_modifyitems(self, config, items):
        done = self.done()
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
                file.writelines(f"{self.lines[member]}\n" for member in sorted(members))

    def pytest_sessionfinish(self, session, exitstatus):
        done = self.done()
        print(f"\n{len(done)} of {len(self.groups)} scenarios have passed with this agent and these tests")
        if exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and done == self.groups.keys() != set():
            session.exitstatus = pytest.ExitCode.OK
