"""`undelete` beside Velero's restore of the same namespace. Both read from one MinIO."""

from collections.abc import Callable
from statistics import median

from harness import Host, Lab, eventually
from harness.host import ADMIN
from harness.process import lab_command

from . import fill, objects, work

RELEASE = "velero-1.18.3"
PROGRAMS = f"/lab/programs/{RELEASE}/bin"
SERVER = "http://10.77.0.1:9000"
CREDENTIALS = "/etc/kubernetes/s3.env"


def velero(host: Host, *args: str) -> float:
    return host.run(f"{PROGRAMS}/velero", f"--kubeconfig={ADMIN}", *args, timeout=900).seconds


def start_velero(host: Host, credentials: dict[str, str]) -> None:
    """Its server runs on the host, with its default settings."""
    host.kubectl("create", "namespace", "velero")
    velero(host, "install", "--crds-only")
    # A restore reads the name of its helper's image there.
    host.kubectl("create", "deployment", "-n", "velero", "velero", "--image=velero/velero", "--replicas=0")
    signed = ("--aws-sigv4", "aws:amz:us-east-1:s3", "--user", ":".join(credentials.values()))
    host.run("curl", "-sSf", "--noproxy", "*", *signed, "-X", "PUT", f"{SERVER}/velero")
    config = f"--config=region=us-east-1,s3ForcePathStyle=true,s3Url={SERVER}"
    velero(host, "backup-location", "create", "default", "--default", "--provider=aws", "--bucket=velero", config)
    host.sh(f"install -D -t /root/plugins {PROGRAMS}/velero-plugin-for-aws")
    unit = ("systemd-run", "--unit=velero", f"--property=EnvironmentFile={CREDENTIALS}", "--setenv=HOME=/root")
    host.run(*unit, f"{PROGRAMS}/velero", "server", f"--kubeconfig={ADMIN}", "--plugin-dir=/root/plugins")
    phase = ("get", "-n", "velero", "backupstoragelocation/default", "-o=jsonpath={.status.phase}")
    eventually(lambda: host.kubectl(*phase) == "Available", "Velero's storage", timeout=180)


def beside_undelete(lab: Lab, runs: int, config_maps: int = work.CONFIG_MAPS) -> None:
    lab_command("setup", RELEASE)
    [host] = lab.up("cp1")
    repository, credentials = lab.minio()
    host.write(CREDENTIALS, "".join(f"{name}={value}\n" for name, value in credentials.items()))
    host.configure({"backup": {"repository": repository, "environmentFile": CREDENTIALS, "continuous": True}})
    host.agent("backup", "init")
    host.agent("bootstrap")
    lab.wait_for_endpoint()
    fill.with_config_maps(host, config_maps)
    objects.fill_namespace(host)
    start_velero(host, credentials)
    velero(host, "backup", "create", "shop", "--include-namespaces=shop", "--wait")
    host.await_stream()
    sides: dict[str, Callable[[], float]] = {
        "undelete": lambda: host.agent("undelete", "namespace/shop").seconds,
        "Velero": lambda: velero(host, "restore", "create", "--from-backup=shop", "--wait"),
    }
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(runs):
        for name, bring_back in sides.items():
            host.agent("backup")
            host.kubectl("delete", "namespace", "shop")
            seconds[name].append(bring_back())
            assert len(host.get("-n", "shop", "configmaps,secrets")["items"]) == objects.OBJECTS + 1
    ours, theirs = (median(samples) for samples in seconds.values())
    print(
        f"velero: {objects.OBJECTS} objects in {ours:.1f} s beside {theirs:.1f} s, or {ours / theirs:.2f} (target 0.5)"
    )
