"""A thief destroys the repository. The mirror, on another machine, restores the cluster."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from repositories import VARIABLES, s3, sftp

from harness import ROOT, eventually
from harness.config import S3_CREDENTIALS
from harness.host import CONFIG
from harness.paths import SHARE
from harness.repository import Repository, restic_variables

pytestmark = pytest.mark.full

CONNECTIONS, RATE = 20, 200
MIRROR = "/lab/share/mirror"

EMPTY_BUCKET = r"""
s3() { curl -fsS --aws-sigv4 aws:amz:us-east-1:s3 -u "$AWS_ACCESS_KEY_ID:$AWS_SECRET_ACCESS_KEY" "$@"; }
bucket=http://10.77.0.1:9000/backups
mapfile -t keys < <(s3 "$bucket?list-type=2" | grep -oP '(?<=<Key>)[^<]+' | sed "s,[ +],%20,g; s,^,$bucket/,")
s3 -X DELETE "${keys[@]}"
"""


def status(host, code=None):
    return host.agent("backup", "mirror", "--to", MIRROR, "--status", "-o", "json", code=code).json()


def write_false_backup(host, variables):
    """With the tags of a real one, and a revision that outranks all."""
    real = Repository(host, variables).snapshots()[-1]
    tags = real.tags | {"revision": "999999999", "files": "1"}
    options = ["--host", real.cluster, "--tag", ",".join(f"{name}={value}" for name, value in tags.items())]
    host.run("restic", "--no-cache", "backup", *options, "/etc/hostname", env=variables)


@pytest.mark.minutes(4)
def test_the_mirror_outlasts_an_emptied_bucket_and_a_false_backup(lab):
    backup, _ = s3(lab)
    cp1, vault = lab.up("cp1", "w9", config={"backup": backup | {"continuous": True}})
    vault.run("rm", CONFIG)
    cp1.agent("backup", "init")
    cp1.agent("bootstrap")
    lab.wait_for_endpoint()
    cp1.await_stream()
    ends = ["--from", backup["repository"], "--from-environment-file", VARIABLES, "--to", MIRROR]
    drilled = vault.agent("backup", "mirror", *ends, "--once", "--password-file", "/lab/share/password", "-o", "json")
    assert drilled.json()["lastDrill"]

    mirror, stolen = vault.start_agent("backup", "mirror", *ends), restic_variables(cp1, cp1.config["backup"])
    with ThreadPoolExecutor() as pool, lab.etcd_writer(cp1, CONNECTIONS, CONNECTIONS / RATE) as writer:
        whole, own = (pool.submit(mirror.peak_memory, field) for field in ("VmHWM", "RssAnon"))
        try:
            # A backup of more than the mirror may hold in memory.
            cp1.sh("head -c 100M /dev/urandom >/var/tmp/large")
            cp1.run("restic", "--no-cache", "backup", "/var/tmp/large", env=stolen)
            cp1.agent("backup")
            write_false_backup(cp1, stolen)
            wanted = {snapshot.id for snapshot in Repository(cp1, stolen).snapshots()}
            eventually(lambda: wanted <= {path.name for path in (SHARE / "mirror/snapshots").iterdir()}, "the copies")
            time.sleep(10)
            attack = time.monotonic()
            cp1.sh(EMPTY_BUCKET, env=S3_CREDENTIALS)
            cp1.wipe()
            assert "alarm" in mirror.wait(1, timeout=60).stderr
        finally:
            mirror.kill()
    assert status(vault, code=1)["alarm"]

    cp1.boot()
    cp1.configure({"backup": {"repository": MIRROR, "environmentFile": None}})
    before = set((SHARE / "mirror").rglob("*"))
    assert "may be false" in cp1.agent("restore").stderr
    rate = sum(attack - 5 < when <= attack for when in writer.times.values()) / 5
    lost = writer.seconds_lost()
    print(f"{lost:.2f} s lost at {rate:.0f} writes a second; {whole.result():.0f} MiB, {own.result():.0f} without code")
    assert lost <= 5
    # A debug build has over 50 MiB of code in memory.
    assert 0 < own.result() < 24
    assert "is a mirror" in cp1.agent("backup", code=1).stderr
    assert set((SHARE / "mirror").rglob("*")) == before


def test_the_unit_copies_from_sftp_and_fails_at_an_alarm(lab):
    backup, prepare = sftp(lab)
    [vault] = lab.up("w8")
    prepare(vault)
    variables = {"RESTIC_REPOSITORY": backup["repository"], "RESTIC_PASSWORD": "secret"}
    vault.sh("head -c 3M /dev/urandom >/root/data; restic init; restic backup /root/data", env=variables)
    vault.write("/etc/agent-mirror.env", f"RESTIC_REPOSITORY={backup['repository']}\n")
    vault.write(
        "/etc/systemd/system/agent-mirror.service", (ROOT / "examples/systemd/agent-mirror.service").read_text()
    )
    vault.run("systemctl", "start", "agent-mirror")
    eventually(lambda: vault.agent("backup", "mirror", "--to", "/var/lib/agent-mirror", "--status"), "the copy")
    vault.run("restic", "-r", "/var/lib/agent-mirror", "--no-lock", "check", "--read-data", env=variables)

    onward = f"{backup['repository']}-onward"
    vault.agent("backup", "mirror", "--from", "/var/lib/agent-mirror", "--to", onward, "--once")
    vault.run("restic", "-r", onward, "--no-lock", "check", "--read-data", env=variables)

    lab["w9"].sh("rm /var/backups/kubernetes/snapshots/*")
    eventually(lambda: vault.sh("systemctl show --value -p ActiveState agent-mirror") == "failed", "the unit to fail")
