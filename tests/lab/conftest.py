"""Fixtures for the lab scenarios; scripts/harness does the work. A process has one lab, so fixtures take turns."""

from collections import Counter

import pytest
from progress import Progress
from schedule import Schedule

from harness import Lab

OPEN_LAB = pytest.StashKey[Lab | None]()


def open_lab(request):
    with Lab() as lab:
        request.config.stash[OPEN_LAB] = lab
        yield lab
        request.config.stash[OPEN_LAB] = None


@pytest.fixture
def lab(request):
    """An empty lab for one test."""
    yield from open_lab(request)


@pytest.fixture(scope="module")
def module_lab(request):
    """An empty lab for a whole module, on which its own fixture builds a cluster to share."""
    yield from open_lab(request)


@pytest.fixture(scope="class")
def class_lab(request):
    """The same for one class."""
    yield from open_lab(request)


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the scenarios marked `full`")
    parser.addoption("--resume", action="store_true", help="leave out what has passed with this agent and these tests")


def pytest_configure(config):
    if config.getoption("--resume"):
        config.pluginmanager.register(Progress())
    if hasattr(config, "workerinput"):
        config.pluginmanager.register(Schedule())


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A scenario that has passed gets the second opinion, while its hosts still run."""
    yield
    if lab := item.config.stash.get(OPEN_LAB, None):
        item.user_properties += [("proven", name) for name in lab.second_opinion()]


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.stats.get("passed", [])
    proven = Counter(name for report in reports for key, name in report.user_properties if key == "proven")
    if counts := ", ".join(f"{name} {count}" for name, count in sorted(proven.items())):
        terminalreporter.write_line(f"proven by the second opinion: {counts}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (lab := item.config.stash.get(OPEN_LAB, None)):
        report.sections += [(f"host {name}", host.diagnosis()) for name, host in lab.hosts.items()]
    return report
