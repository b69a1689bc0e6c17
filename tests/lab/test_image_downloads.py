"""The checksums of what the image downloads."""

import hashlib

import pytest

from harness import ROOT, Process

SUM, OTHER = hashlib.sha256(b"program").hexdigest(), "0" * 64


@pytest.mark.parametrize(
    ("published", "pinned", "complaint"),
    [
        (SUM, "", None),
        (f"{OTHER}  tool.tar.gz.asc\r\n{SUM.upper()} *./tool.tar.gz\r\n\r\n", f"{OTHER},{SUM}", None),
        (OTHER, "", f"but SUMS says {OTHER}"),
        (f"{SUM}  other-tool.tar.gz\n", "", "no checksum for tool.tar.gz"),
        ("", "", "no checksum for tool.tar.gz"),
        (SUM, OTHER, "CHECKSUMS does not list"),
    ],
    ids=["bare", "listed and pinned", "wrong", "unlisted", "empty", "not pinned"],
)
def test_a_download_must_match_its_checksum(tmp_path, published, pinned, complaint):
    download, sums = tmp_path / "tool.tar.gz", tmp_path / "SUMS"
    download.write_text("program")
    sums.write_text(published)
    fetch = [str(ROOT / "scripts/image.d/fetch"), download.as_uri(), sums.as_uri(), str(tmp_path / "out")]
    result = Process(["env", f"CHECKSUMS={pinned}", *fetch]).wait(code=1 if complaint else 0)
    assert (complaint or SUM) in result.output
