"""How long `apply` takes. Each function prints its own figures."""

import json
import shutil
import sys
import time
from pathlib import Path
from statistics import median

import yaml

from harness import ROOT, Host, Lab, eventually, mirror
from harness.laptop import HOME, Laptop
from harness.process import lab_command

from .sides import OLD

FIVE = ["cp1", "cp2", "cp3", "w6", "w7"]
PARTS = [f"kubernetes-{OLD}", "kubernetes-1.34.3", "coredns-1.12.0"]
MANY = 200


def prepare_script() -> Path:
    """The script gets the agent's own units and config of containerd, a fixed CNI config, and a load balancer."""
    own, folder = ROOT / "src/ops/apply", HOME / "peer"
    runtime = (own / "containerd.toml").read_text().replace("PAUSE", "registry.k8s.io/pause:3.10")
    plugin = {"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.244.NUMBER.0/24"}}
    files = {
        "systemd/system/containerd.service": (own / "containerd.service").read_text(),
        "systemd/system/kubelet.service": (own / "kubelet.service").read_text().replace("KUBELET_PATH", "kubelet"),
        "containerd/config.toml": runtime.replace("PLUGINS", "/opt/cni/bin").replace(
            "SOCKET", "/run/containerd/containerd.sock"
        ),
        "containerd/certs.d/_default/hosts.toml": f'[host."{mirror.URL}"]\n',
        "cni/net.d/10-pods.conflist": json.dumps({"cniVersion": "1.0.0", "name": "pods", "plugins": [plugin]}),
    }
    for name, text in files.items():
        (folder / "root/etc" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "root/etc" / name).write_text(text)
    init, cluster, *others = yaml.safe_load_all((ROOT / "scripts/peer/kubeadm.yaml").read_text())
    init["nodeRegistration"]["imagePullPolicy"], cluster["dns"] = "IfNotPresent", {}
    (folder / "kubeadm.yaml").write_text(yaml.safe_dump_all([init, cluster, *others]))
    lab_command("lb")
    return Path(shutil.copy(ROOT / "scripts/peer/script-apply", folder))


def busy_seconds() -> float:
    """Of all cores together."""
    user, nice, system, _idle, _waiting, *interrupts = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + sum(interrupts)) / 100


def five_hosts(lab: Lab, runs: int) -> None:
    """From bare hosts until every Node is Ready, from a mirror."""
    ours, theirs, again = [], [], []
    for is_ours in [True, False] * runs:
        lab.clear()
        laptop = Laptop(lab, FIVE, PARTS)
        laptop.serve_mirror()
        addresses = [host.address for host in laptop.hosts]
        before = busy_seconds()
        if is_ours:
            result = laptop.agent("apply")
            print(f"apply: the cores were busy for {busy_seconds() - before:.0f} s in all")
            ours.append(result.seconds)
            print("".join(line for line in result.stderr.splitlines(True) if line.startswith("done")), file=sys.stderr)
            time.sleep(10)
            again += [laptop.agent("apply").seconds for _ in range(3)]
        else:
            arguments = [
                str(HOME / "ssh_config"),
                str(laptop.downloads),
                OLD,
                " ".join(addresses[:3]),
                " ".join(addresses[3:]),
            ]
            theirs.append(lab.start(str(prepare_script()), *arguments).wait(timeout=900).seconds)
            print(f"apply: for the script, {busy_seconds() - before:.0f} s")
    own, peer = median(ours), median(theirs)
    print(f"apply: {own:.0f} s beside the script's {peer:.0f} s: {own / peer:.2f} (target 0.5, n={runs})")
    print(f"apply: again, with nothing to do, {median(again):.1f} s, at most {max(again):.1f} (target 5)")


def planning(lab: Lab, runs: int) -> None:
    """Each entry has its own real SSH connection, to one of five bare hosts."""
    laptop = Laptop(lab, FIVE, PARTS[:1])
    laptop.serve_mirror()
    for host in laptop.hosts:
        # Forty entries share each host, and must not all send it the agent.
        host.write("/usr/local/bin/agent", laptop.binary.read_bytes(), mode="755")
    entries = {f"w{n}": {"role": "worker", "ssh": laptop.hosts[n % 5].address} for n in range(10, MANY + 5)}
    laptop.configure({"nodes": entries})
    seconds = [laptop.agent("apply", "--dry-run").seconds for _ in range(runs)]
    print(f"plan: {len(laptop.config['nodes'])} hosts in {median(seconds):.1f} s (target 15)")
    run = laptop.start("apply", "--dry-run")
    print(f"plan: {run.peak_memory():.0f} MiB at the peak, without ssh (target 128)")
    run.wait()


def overhead(lab: Lab, runs: int) -> None:
    """Commands from the laptop beside the same on a host, also with the first host off."""
    laptop = Laptop(lab, FIVE[:3], PARTS[:1])
    laptop.serve_mirror()
    laptop.agent("apply")
    laptop.agent("status", "--all", "--wait")

    def compare(host: Host, *words: str, named: bool = False) -> None:
        timed = f"TIMEFORMAT=%R; time agent {' '.join(words)} >/dev/null 2>&1 || true"
        on = [f"--on={host.name}"] if named else []
        here, there = [], []
        for _ in range(5 * runs):
            there.append(float(host.run("bash", "-c", timed).stderr))
            here.append(laptop.agent(*words, *on, code=None).seconds)
        extra = median(here) - median(there)
        print(
            f"laptop: {' '.join([*words, *on])}: {extra:.2f} s more than {median(there):.2f} s on the host (target 1)"
        )

    cp1, cp2, _ = laptop.hosts
    for words in (["status"], ["log"], ["etcd", "members"], ["kubeconfig"]):
        compare(cp1, *words)
    compare(cp2, "certs", "check", named=True)
    cp1.off()
    eventually(cp2.api_ready, "a new leader")
    print("laptop: cp1 is off")
    compare(cp2, "certs", "check")
