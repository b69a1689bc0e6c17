"""Drives scripts/lab from Python, for the scenarios, the demo and the benchmarks. Needs root."""

from .api import Api
from .host import Host
from .lab import DRAINING, STRICT, Lab
from .paths import LAB_DIR, ROOT, SHARE
from .process import AgentProcess, Process, Result
from .released import released_agent
from .waiting import eventually, together
from .writer import Writer

__all__ = [
    "DRAINING",
    "LAB_DIR",
    "ROOT",
    "SHARE",
    "STRICT",
    "AgentProcess",
    "Api",
    "Host",
    "Lab",
    "Process",
    "Result",
    "Writer",
    "eventually",
    "released_agent",
    "together",
]
