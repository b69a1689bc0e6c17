"""`--resume`: leave out what has passed before, with this very agent and these very tests."""

import hashlib
from collections import defaultdict

import pytest
from schedule import group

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


class Progress:
    """With two labs, each worker of pytest-xdist adds to one file, and their controller only reports."""

    def __init__(self):
        self.file = LAB_DIR / f"passed/{fingerprint(*shared_inputs())}"
        self.file.parent.mkdir(exist_ok=True)
        self.file.touch()
        self.members, self.lines, self.passed = defaultdict(set), {}, set()
        self.reported = set()

    def recorded(self):
        return set(self.file.read_text().splitlines())

    def pytest_itemcollected(self, item):
        """Before `-k` selects, so that a part of a group never counts as the whole."""
        self.lines[item] = f"{fingerprint(item.path)} {item.nodeid}"
        self.members[group(item)].add(item)

    def pytest_collection_modifyitems(self, config, items):
        recorded = self.recorded()
        left = {group(item) for item in items if self.lines[item] not in recorded}
        config.hook.pytest_deselected(items=[item for item in items if group(item) not in left])
        items[:] = [item for item in items if group(item) in left]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item):
        report = yield
        if report.failed:
            self.passed.discard(item)
        elif report.when == "call" and report.passed:
            self.passed.add(item)
        elif report.when == "teardown" and (members := self.members[group(item)]) <= self.passed:
            with self.file.open("a") as file:
                file.write("".join(sorted(f"{self.lines[member]}\n" for member in members)))
        return report

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node):
        self.reported |= set(getattr(node, "workeroutput", {}).get("scenarios", []))

    def pytest_sessionfinish(self, session, exitstatus):
        scenarios = self.reported | set(self.lines.values())
        if hasattr(session.config, "workeroutput"):
            session.config.workeroutput["scenarios"] = sorted(scenarios)
            return
        done = scenarios & self.recorded()
        print(f"\n{len(done)} of {len(scenarios)} scenarios have passed with this agent and these tests")
        if exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and done == scenarios != set():
            session.exitstatus = pytest.ExitCode.OK
