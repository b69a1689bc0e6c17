"""Waiting for a state, and doing things at the same moment."""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def eventually(check: Callable[[], T], what: str = "the condition", *, timeout: float = 90, every: float = 0.3) -> T:
    """The first truthy result of `check`. A failed command, assertion or connection counts as "not yet"."""
    deadline = time.monotonic() + timeout
    while True:
        last: object
        try:
            if result := check():
                return result
            last = repr(result)
        except (AssertionError, OSError, HTTPException) as error:
            last = error
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout} s for {what}; last seen: {last}")
        time.sleep(every)


def together(items: Iterable[T], action: Callable[[T], R]) -> list[R]:
    """Run `action` on all items at once. Every one ends before the first failure is raised."""
    with ThreadPoolExecutor(32) as pool:
        futures = [pool.submit(action, item) for item in items]
    return [future.result() for future in futures]
