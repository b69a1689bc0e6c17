"""What examples/flux.yaml needs from outside the cluster: its two charts, and a git server with SOPS secrets."""

import json

import yaml
from charts import serve_charts, write_chart
from operators import FLUX, manifests

from harness.process import lab_command

SOPS = "sops-3.13.1"
KEYS = "/etc/kubernetes/flux"
CONTROLLER = """\
{{- $it := .Files.Get "NAME-controller.json" | fromJson }}
{{- $_ := set $it.spec.template.spec "tolerations" .Values.NAMEController.tolerations }}
{{- $_ := set $it.spec.template.spec.securityContext "runAsUser" 65534 }}
{{ toYaml $it }}
"""
SYNC = """\
apiVersion: source.toolkit.fluxcd.io/v1
kind: GitRepository
metadata: {name: {{ .Release.Name }}}
spec: {{ merge .Values.gitRepository.spec (dict "interval" "5s") | toJson }}
---
{{- $source := dict "kind" "GitRepository" "name" .Release.Name }}
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata: {name: {{ .Release.Name }}}
spec: {{ merge .Values.kustomization.spec (dict "interval" "20s" "sourceRef" $source) | toJson }}
"""


def serve_flux_charts(lab, host, versions):
    """Stand-ins for the community's charts, which the lab cannot get. The objects in flux2 are the controllers' own."""
    parts = [f"{name}-controller/{part}" for name in ("source", "kustomize") for part in ("crd", "rbac", "manager")]
    host.sh(f"cp -r {manifests(FLUX)} /root/flux")
    host.write("/root/flux/kustomization.yaml", yaml.safe_dump({"namespace": "flux-system", "resources": parts}))
    objects = list(yaml.safe_load_all(host.sh("kubectl kustomize /root/flux")))
    files = {
        "rest.yaml": yaml.safe_dump_all(it for it in objects if it["kind"] != "Deployment"),
        "templates/rest.yaml": '{{ .Files.Get "rest.yaml" }}',
    }
    for it in objects:
        if it["kind"] == "Deployment":
            name = it["metadata"]["name"]
            files[f"{name}.json"] = json.dumps(it)
            files[f"templates/{name}.yaml"] = CONTROLLER.replace("NAME", name.removesuffix("-controller"))
    for name, content in {"flux2": files, "flux2-sync": {"templates/sync.yaml": SYNC}}.items():
        write_chart(host, f"/root/charts/{name}", name, versions[name], content)
    return serve_charts(lab, host, "/root/charts/flux2", "/root/charts/flux2-sync")


class Fleet:
    """A git repository behind sshd on a host of its own, which admits one deploy key."""

    def __init__(self, lab):
        lab_command("setup", "utilities", SOPS)
        [self.server] = lab.up("w9", version="1.37.2", defaults=True, agent=None)
        self.url = f"ssh://root@{self.server.address}/srv/fleet.git"
        self.server.sh(f"""
            cp -a --update=none /lab/tools/openssh/usr/. /usr/
            ln -s /lab/programs/{{utilities/usr/bin/{{git,git-upload-pack,age-keygen}},{SOPS}/bin/sops}} /usr/bin
            useradd --system sshd; mkdir -p -m 700 /run/sshd /etc/ssh /root/.ssh {KEYS}; cd {KEYS}
            for name in identity /etc/ssh/key; do ssh-keygen -q -t ed25519 -N '' -f $name; done
            cp identity.pub /root/.ssh/authorized_keys
            echo "{self.server.address} $(cat /etc/ssh/key.pub)" >known_hosts
            age-keygen -o sops.agekey
            git init -q -b main /srv/fleet.git
            /usr/sbin/sshd -f /dev/null -h /etc/ssh/key""")

    def give_keys(self, host):
        for name in ("identity", "identity.pub", "known_hosts", "sops.agekey"):
            host.write(f"{KEYS}/{name}", self.server.read(f"{KEYS}/{name}"))

    def commit(self, folder, *objects):
        """These are all that the folder has then, and each Secret is encrypted. Returns what is stored."""
        path = f"/srv/fleet.git/{folder}"
        self.server.run("rm", "-rf", path)
        for it in objects:
            file = f"{path}/{it['metadata']['name']}.yaml"
            self.server.write(file, yaml.safe_dump(it))
            if it["kind"] == "Secret":
                recipient = f"$(age-keygen -y {KEYS}/sops.agekey)"
                self.server.sh(f"sops encrypt --age {recipient} --encrypted-regex '^stringData$' --in-place {file}")
        git = "git -C /srv/fleet.git -c user.name=lab -c user.email=lab@lab.test"
        return self.server.sh(f"{git} add -A; {git} commit -qm change; cat {path}/*")
