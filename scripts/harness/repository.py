"""A host's backup repository, read with restic, ls, sftp and curl. It knows only the documented format."""

import hashlib
import json
import re
import shlex
import tempfile
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote, urlencode, urlsplit
from xml.etree import ElementTree

from .config import S3_CREDENTIALS, Config
from .host import Env, Host
from .paths import SHARE

# The lab's own copies, since a host may have none, or one that a scenario has replaced.
RESTIC = "/lab/tools/bin/restic"
CURL = ("env", "LD_LIBRARY_PATH=/lab/base/usr/lib/x86_64-linux-gnu", "/lab/base/usr/bin/curl")
SEGMENT_NAME = re.compile(r"(\d{19})-(\d{19})-\d+-\d+")


@dataclass(frozen=True)
class Snapshot:
    """One of restic's. A backup has the tag `controlplane-agent`."""

    id: str
    cluster: str
    tags: dict[str, str]

    @property
    def revision(self) -> int:
        return int(self.tags["revision"])

    @property
    def stream(self) -> str | None:
        return self.tags.get("stream") or self.tags.get("batched-stream")


def last_revision(base: int, names: list[str]) -> int:
    """How far segments with these names lead from the revision `base` without a gap."""
    reached = base
    for first, last in sorted((int(it[1]), int(it[2])) for it in map(SEGMENT_NAME.fullmatch, names) if it):
        if first <= reached + 1:
            reached = max(reached, last)
    return reached


def restic_variables(host: Host, backup: Config) -> Env:
    """From the config's section `backup`. Without S3 credentials restic would look for a cloud's metadata service."""
    variables = dict(S3_CREDENTIALS)
    for line in host.read(backup["environmentFile"]).splitlines() if "environmentFile" in backup else []:
        if pair := re.fullmatch(r"(?:export )?(\w+)=(.*)", line.strip()):
            variables[pair[1]] = pair[2].strip("'\"")
    if "passwordFile" in backup:
        variables["RESTIC_PASSWORD_FILE"] = backup["passwordFile"]
    if command := backup.get("passwordCommand"):
        variables["RESTIC_PASSWORD_COMMAND"] = command if isinstance(command, str) else shlex.join(command)
    return variables | {"RESTIC_REPOSITORY": backup["repository"]}


class Repository:
    """Every program runs on the host, which has the keys, the names and the folders. Nothing is written or locked."""

    def __init__(self, host: Host, variables: Env) -> None:
        self._host, self._variables = host, variables
        self._location = variables["RESTIC_REPOSITORY"]

    def _run(self, *command: str, stdin: str = "") -> str:
        return self._host.run(*command, env=self._variables, stdin=stdin, timeout=120).stdout

    def _restic(self, *args: str) -> str:
        return self._run("timeout", "100", RESTIC, "--no-cache", "--no-lock", *args)

    def snapshots(self) -> list[Snapshot]:
        return [
            Snapshot(it["id"], it["hostname"], dict(tag.partition("=")[::2] for tag in it.get("tags", [])))
            for it in json.loads(self._restic("snapshots", "--json"))
        ]

    def assert_whole(self, backup: Snapshot) -> None:
        """Download it, and compare every file with its manifest."""
        with tempfile.TemporaryDirectory(dir=SHARE) as name:
            folder = Path(name)
            self._restic("restore", backup.id, "--target", f"/lab/share/{folder.name}")
            manifest = json.loads((folder / "manifest.json").read_text())
            files = {"etcd.snapshot": manifest["snapshot"]} | {f"files{k}": v for k, v in manifest["files"].items()}
            for path, recorded in files.items():
                assert (folder / path).is_file(), f"backup {backup.id[:8]} lacks {path}"
                with (folder / path).open("rb") as file:
                    digest = hashlib.file_digest(file, "sha256").hexdigest()
                assert digest == recorded["sha256"], f"{path} in backup {backup.id[:8]} differs from its manifest"

    def segment_names(self, base: Snapshot) -> list[str]:
        """Of the stream that goes on from this backup."""
        folder = f"stream/{base.cluster}/{base.stream}/"
        if "batched-stream" in base.tags:
            paths = [it.tags["path"] for it in self.snapshots() if "controlplane-agent-segment" in it.tags]
            return [path.removeprefix(folder) for path in paths if path.startswith(folder)]
        if self._location.startswith("s3:"):
            return self._list_s3(folder)
        if self._location.startswith("sftp:"):
            return self._list_sftp(folder)
        return self._run("ls", f"{self._location.removeprefix('local:')}/{folder}").split()

    def _list_sftp(self, folder: str) -> list[str]:
        if self._location.startswith("sftp://"):
            url = urlsplit(self._location)
            server, root = f"sftp://{url.netloc}", unquote(url.path[1:])
        else:
            server, root = self._location.removeprefix("sftp:").split(":", 1)
        listing = self._run("sftp", "-q", "-b", "-", server, stdin=f'@cd "{root or "."}/{folder}"\n@ls -1\n')
        return listing.split()

    def _list_s3(self, folder: str) -> list[str]:
        location = self._location.removeprefix("s3:")
        url = urlsplit(location if "://" in location else f"https://{location}")
        bucket, *path = unquote(url.path).strip("/").split("/")
        prefix = "/".join([*path, folder])
        query = {"list-type": "2", "prefix": prefix}
        names: list[str] = []
        while True:
            page = self._get_s3(f"{url.scheme}://{url.netloc}/{bucket}?{urlencode(query, quote_via=quote)}")
            names += [(key.text or "").removeprefix(prefix) for key in page.iterfind("{*}Contents/{*}Key")]
            if not (token := page.findtext("{*}NextContinuationToken")):
                return names
            query["continuation-token"] = token

    def _get_s3(self, url: str, region: str = "us-east-1") -> ElementTree.Element:
        """A server of another region names it in its refusal. restic has verified the server's certificate."""
        variables = self._variables
        options = ["--silent", "--show-error", "--max-time", "20", "--insecure", "--aws-sigv4", f"aws:amz:{region}:s3"]
        options += ["--user", f"{variables['AWS_ACCESS_KEY_ID']}:{variables['AWS_SECRET_ACCESS_KEY']}"]
        if token := variables.get("AWS_SESSION_TOKEN"):
            options += ["--header", f"x-amz-security-token: {token}"]
        if certificate := variables.get("RESTIC_TLS_CLIENT_CERT"):
            options += ["--cert", certificate]
        if url.startswith("http:") and "HTTP_PROXY" in variables:  # curl reads only the lower-case name
            options += ["--proxy", variables["HTTP_PROXY"]]
        text = self._run(*CURL, *options, url)
        answer = ElementTree.fromstring(text)
        if answer.tag == "Error" and (named := answer.findtext("Region")) and named != region:
            return self._get_s3(url, named)
        assert answer.tag != "Error", f"the S3 server refuses the listing: {text}"
        return answer
