"""The last release's agent, for clusters in which hosts are updated one at a time."""

import fcntl
import os
import tempfile
from pathlib import Path

from .paths import LAB_DIR, ROOT
from .process import Process

VERSION, COMMIT = "0.1.0", "f718c52"


def released_agent() -> Path:
    """The binary that $RELEASED_AGENT names, or else one that is compiled once from the git history."""
    if named := os.environ.get("RELEASED_AGENT"):
        assert Path(named).is_file(), f"RELEASED_AGENT names {named}, which is no file"
        return Path(named)
    root = LAB_DIR / f"programs/agent-{VERSION}"
    with (LAB_DIR / f"locks/agent-{VERSION}").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (root / "bin/agent").exists():
            compile_into(root)
    return root / "bin/agent"


def compile_into(root: Path) -> None:
    with tempfile.TemporaryDirectory() as source:
        git = ["git", "-c", f"safe.directory={ROOT}", "-C", str(ROOT)]
        Process([*git, "archive", f"--output={source}/source.tar", COMMIT]).wait()
        Process(["tar", "-xf", f"{source}/source.tar", "-C", source]).wait()
        install = ["cargo", "install", "--debug", "--locked", "--path", source, "--root", str(root)]
        Process(["nice", *install, "--target-dir", f"{source}/target"]).wait(timeout=3600)
