"""Which scenarios belong together, and the order in which two labs take them."""

from collections import defaultdict

import pytest

SHARED_LABS = {"module_lab": pytest.Module, "class_lab": pytest.Class}


def group(item):
    """The module or class whose lab it shares, or else the scenario itself. Those that share build on each other."""
    return next((item.getparent(node) for name, node in SHARED_LABS.items() if name in item.fixturenames), item)


def minutes(item):
    """A guess, unless the scenario has the marker."""
    if marker := item.get_closest_marker("minutes"):
        return marker.args[0]
    return 1 if "lab" in item.fixturenames else 0 if group(item) is item else 0.2


class Schedule:
    """For a worker of pytest-xdist, which hands each group to the next lab that is free."""

    def pytest_itemcollected(self, item):
        if (shared := group(item)) is not item:
            item.add_marker(pytest.mark.xdist_group(shared.name.removeprefix("test_").removesuffix(".py")))

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        """The longest group comes first, so that both labs end at about the same time."""
        groups = defaultdict(list)
        for item in items:
            groups[group(item)].append(item)
        ordered = sorted(groups.values(), key=lambda members: -sum(map(minutes, members)))
        items[:] = [item for members in ordered for item in members]
