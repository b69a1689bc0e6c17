"""A client that keeps writing while something happens to the cluster."""

import secrets
import threading
import time
from collections.abc import Callable
from itertools import count
from typing import Self

from .api import Api
from .waiting import eventually

# Go sends a request again if a server that shuts down has not accepted it. `kubectl proxy` lacks the body for that.
NOT_REPLAYED = "define Request.GetBody"


def write_as_go_does(api: Api, name: str) -> None:
    try:
        api.write(name, {"name": name})
    except OSError as error:
        if NOT_REPLAYED not in str(error):
            raise
        api.write(name, {"name": name})


class Writer:
    """Inside `with`, each connection writes a new ConfigMap every `pause` seconds, with no retry.

    With `fresh`, every write has a connection of its own.
    """

    def __init__(
        self, connect: Callable[[], Api], connections: int = 1, fresh: bool = False, pause: float = 0.2
    ) -> None:
        self.acknowledged: list[str] = []
        self.times: dict[str, float] = {}  # of each acknowledgement
        self.failures: list[str] = []
        self._connect, self._fresh, self._pause = connect, fresh, pause
        self._stop = threading.Event()
        self._threads = [threading.Thread(target=self._write, daemon=True) for _ in range(connections)]

    def __enter__(self) -> Self:
        eventually(self._connect().ready, "the API server to write to")
        for thread in self._threads:
            thread.start()
        self.wait_for_write()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def _write(self) -> None:
        api, prefix, numbers = self._connect(), f"write-{secrets.token_hex(4)}", count()
        due = time.monotonic()
        while not self._stop.wait((due := max(due + self._pause, time.monotonic())) - time.monotonic()):
            name = f"{prefix}-{next(numbers)}"
            try:
                write_as_go_does(api, name)
                self.times[name] = time.monotonic()
                self.acknowledged.append(name)
            except OSError as error:
                self.failures.append(f"{time.strftime('%T')} {error}")
            if self._fresh:
                api.close()
        api.close()

    def wait_for_write(self, timeout: float = 60) -> None:
        """Proves that the cluster is writable now."""
        before = len(self.acknowledged)
        eventually(lambda: len(self.acknowledged) > before, "a write to be acknowledged", timeout=timeout, every=0.1)

    def seconds_lost(self) -> float:
        """From the first acknowledged write that the cluster lacks to the last acknowledged one."""
        lost = self.times.keys() - eventually(self._connect().names, "the list of writes")
        return max(self.times.values()) - min(self.times[name] for name in lost) if lost else 0

    def assert_none_lost(self, among: list[str] | None = None) -> None:
        """For a restore, pass a copy of `acknowledged` from before the backup."""
        expected = set(self.acknowledged if among is None else among)
        assert expected, "no write was acknowledged"
        lost = expected - eventually(self._connect().names, "the list of writes")
        assert not lost, f"{len(lost)} of {len(expected)} acknowledged writes are gone, such as {min(lost)}"
