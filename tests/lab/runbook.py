"""The commands of docs/runbooks.md, so that a test runs what the reader would."""

from harness.paths import ROOT


def commands(title):
    """Each as a line for a shell."""
    section = (ROOT / "docs/runbooks.md").read_text().split(f"## {title}\n")[1].split("\n## ")[0]
    return [line.strip() for line in section.splitlines() if line.strip().startswith("agent ")]
