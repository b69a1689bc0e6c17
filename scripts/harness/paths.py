"""Where things are on this machine."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LAB_COMMAND = str(ROOT / "scripts/lab")
LAB_DIR = Path(os.environ.get("LAB_DIR", "/var/tmp/cplab"))  # the cache, which labs may share
STATE = Path(os.environ.get("LAB_STATE", LAB_DIR))
SHARE = STATE / "share"  # /lab/share on every host
NETWORK = Path("/run/netns", os.environ.get("LAB_ID", "cplab"))
AGENT = Path(os.environ.get("AGENT", ROOT / "target/debug/agent"))
