"""docs/tutorial.md: its config and its commands, run as they are printed. Then the scripts of docs/ci.md."""

import json
import re

import pytest
import yaml

from harness import ROOT
from harness.config import S3_CREDENTIALS
from harness.laptop import HOME, VIRTUAL_IP, Laptop
from harness.paths import LAB_DIR

VERSION = "1.33.4"

# All that differs from the page: these words, and these sections that the lab adds to the config.
SUBSTITUTIONS = {
    "v1.37.2": f"v{VERSION}",
    "192.0.2.10": VIRTUAL_IP,
    "192.0.2.11": "10.77.0.11",
    "192.0.2.12": "10.77.0.12",
    "192.0.2.13": "10.77.0.13",
    "https://s3.example.com": "http://10.77.0.1:9000",
    "YOUR_KEY_ID": S3_CREDENTIALS["AWS_ACCESS_KEY_ID"],
    "YOUR_SECRET_KEY": S3_CREDENTIALS["AWS_SECRET_ACCESS_KEY"],
}
# The mirror and the version of etcd that it serves, and what the kubelet and kube-proxy need to run in a namespace.
LAB_SECTIONS = ("downloads", "etcd", "kubelet", "kubeProxy")


def tutorial():
    page = (ROOT / "docs/tutorial.md").read_text()
    for printed, in_lab in SUBSTITUTIONS.items():
        assert printed in page, f"the tutorial no longer has {printed}"
        page = page.replace(printed, in_lab)
    return page


def blocks(page, language):
    """The page's fenced blocks of that language, in order."""
    return re.findall(rf"^```{language}\n(.*?)^```$", page, re.DOTALL | re.MULTILINE)


class Reader:
    """A shell in an empty folder, with `agent`, `kubectl`, and an `ssh` that has the lab's key."""

    def __init__(self, laptop):
        self.lab, self.folder, self.programs = laptop.lab, HOME / "tutorial", HOME / "bin"
        self.outputs = {}
        self.folder.mkdir()
        self.programs.mkdir()
        (self.programs / "agent").symlink_to(laptop.binary)
        (self.programs / "kubectl").symlink_to(LAB_DIR / f"k8s/{VERSION}/bin/kubectl")
        (self.programs / "ssh").write_text(f'#!/bin/sh\nexec /usr/bin/ssh -F {HOME}/ssh_config "$@"\n')
        (self.programs / "ssh").chmod(0o755)
        (HOME / "session").touch()

    def run(self, commands):
        """Every command must succeed. Exported variables and the umask last until the next call."""
        script = f". ~/session\n{commands}\n{{ export -p; umask -p; }} >~/session"
        variables = [f"PATH={self.programs}:/usr/bin", f"HOME={HOME}", "USER=alice"]
        shell = ["env", "-i", f"--chdir={self.folder}", *variables, "bash", "-eo", "pipefail", "-c", script]
        result = self.lab.start(*shell).wait(timeout=900)
        print(f"$ {commands}{result.stderr}{result.stdout}({result.seconds:.0f} s)\n")
        self.outputs[commands] = result.stdout

    def output_of(self, words):
        """Of the one block that has these words."""
        [output] = [output for commands, output in self.outputs.items() if words in commands]
        return output


@pytest.mark.full
@pytest.mark.minutes(3)
def test_the_tutorial_leads_from_bare_hosts_to_an_undelete(lab):
    laptop = Laptop(lab, ["cp1", "cp2", "cp3"], [f"kubernetes-{VERSION}", "coredns-1.12.0"])
    laptop.serve_mirror()
    lab.minio()
    reader = Reader(laptop)
    [config] = blocks(tutorial(), "yaml")
    additions = yaml.safe_dump({key: laptop.config[key] for key in LAB_SECTIONS})
    (reader.folder / "agent.yaml").write_text(config + additions)

    for commands in blocks(tutorial(), "sh"):
        reader.run(commands)

    cp1 = laptop.hosts[0]
    assert cp1.ready_nodes() == cp1.voters() == ["cp1", "cp2", "cp3"]
    assert "Healthy." in reader.output_of("agent status")
    assert "prices" in reader.output_of("agent history") and "prices" in reader.output_of("agent undelete")
    assert cp1.get("-n", "shop", "configmap/prices")["data"] == {"tea": "3"}
    assert cp1.get("-n", "shop", "deployment/web")["status"]["readyReplicas"] == 1
    cp1.get("configmap/newer")
    lab.assert_restorable(cp1)

    # A runner has the real `ssh`, and no key but the one in its variables.
    (reader.programs / "ssh").unlink()
    variables = "SSH_KEY=$(cat ~/key) KNOWN_HOSTS=$(cat ~/known_hosts) BACKUP_PASSWORD=$(cat backup-password)\n"
    reader.run(variables + "".join(blocks((ROOT / "docs/ci.md").read_text(), "sh")))
    assert json.loads((reader.folder / "plan.json").read_text())["changed"] is False
