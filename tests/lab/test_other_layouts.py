"""Stock clusters that other tools or their owners have shaped, through adopt, upgrade, renewal, backup and restore."""

import pytest
import yaml
from stock import BACKUP, config_of, give_config, manifest_path

from benchmarks.sides import NEW, NEW_KUBEADM, Baseline
from harness import ROOT, eventually
from harness.config import merged
from harness.host import CONFIG

pytestmark = pytest.mark.full

ROLE = "node-role.kubernetes.io/control-plane"
ENCRYPTION = """apiVersion: apiserver.config.k8s.io/v1
kind: EncryptionConfiguration
resources: [{resources: [secrets], providers: [{secretbox: {keys: [{name: key, secret: %s}]}}, {identity: {}}]}]
""" % ("a" * 43 + "=")


def flags(values):
    return [{"name": name, "value": value} for name, value in values.items()]


def stock_host(lab, cluster, files=None):
    """By `kubeadm init`, with these changes to its ClusterConfiguration."""
    [host] = lab.up("cp1", images=[f"kubernetes-{NEW}"])
    host.run("rm", CONFIG)
    Baseline().prepare(host)
    documents = list(yaml.safe_load_all((ROOT / "scripts/peer/kubeadm.yaml").read_text()))
    documents[1] = merged(documents[1], cluster)
    for path, text in {"/opt/peer/kubeadm.yaml": yaml.safe_dump_all(documents), **(files or {})}.items():
        host.write(path, text)
    Baseline().bootstrap(host)
    eventually(lambda: host.sh("pgrep -x kube-proxy"), "the kubelet to run a pod from the API server")
    return host


def live_through_everything(lab, host, choices, prepare_blank=""):
    """`choices` returns all that the owner has chosen, and must give the same after each operation."""
    host.kubectl("create", "secret", "generic", "kept", "--from-literal=a=b")
    chosen, running = choices(), host.sh("pidof etcd kube-apiserver")
    host.agent("adopt")
    assert host.sh("pidof etcd kube-apiserver") == running
    give_config(host, config_of(host), backup=BACKUP, kubernetesVersion=f"v{NEW}")
    for command in (["upgrade", "--kubeadm", NEW_KUBEADM], ["certs", "renew", "--all"], ["backup"]):
        host.agent(*command)
        assert choices() == chosen, command
    host.agent("backup", "verify")
    host.wipe()
    host.boot()
    host.sh(f"rm {CONFIG}; {prepare_blank}")
    host.agent(
        "restore", "--kubeadm", NEW_KUBEADM, env={"RESTIC_REPOSITORY": BACKUP["repository"], "RESTIC_PASSWORD": "lab"}
    )
    lab.wait_for_endpoint()
    assert host.get("secret", "kept")["data"] == {"a": "Yg=="}
    assert host.agent("status", "--wait").stdout.endswith("Healthy.\n")
    return chosen


def names(host, certificate):
    text = host.sh(f"openssl x509 -noout -ext subjectAltName -in /etc/kubernetes/pki/{certificate}.crt")
    return sorted(text.splitlines()[-1].strip().split(", "))


def test_a_cluster_laid_out_as_kubespray_leaves_one(lab):
    secrets = "/etc/kubernetes/ssl/secrets_encryption.yaml"
    cluster = {
        "clusterName": "cluster.local",
        "certificatesDir": "/etc/kubernetes/ssl",
        "apiServer": {
            "certSANs": ["localhost", "127.0.0.1", "lb-apiserver.kubernetes.local", "cp1"],
            "extraArgs": flags({"bind-address": "0.0.0.0", "encryption-provider-config": secrets}),
        },
        "etcd": {"local": {"serverCertSANs": ["etcd", "etcd.kube-system.svc"], "peerCertSANs": ["etcd"]}},
    }
    cp1 = stock_host(lab, cluster, {secrets: ENCRYPTION})
    add_user = "useradd --system kube"
    cp1.sh(
        f"""{add_user}; cd /etc/kubernetes; [ ! -d pki ] || rmdir pki; ln -s /etc/kubernetes/ssl pki
        chown kube ssl manifests; sed -i 's|server: .*|server: https://127.0.0.1:6443|' scheduler.conf"""
    )
    cp1.kubectl("taint", "node", "cp1", f"{ROLE}-")

    def choices():
        return {
            "layout": cp1.sh("cd /etc/kubernetes; readlink -f pki; stat -c %U ssl manifests"),
            "flags": cp1.sh(f"grep -oE -- '--(bind-address|client-ca|encryption).*' {manifest_path('kube-apiserver')}"),
            "names": [names(cp1, name) for name in ("apiserver", "etcd/server", "etcd/peer")],
            "taints": cp1.get("node", "cp1", local=True)["spec"].get("taints"),
            "server": cp1.sh("grep server: /etc/kubernetes/scheduler.conf"),
            "encrypted": "secretbox"
            in cp1.sh(f"{' '.join(cp1.etcdctl_command)} get /registry/secrets/default/kept | cat -v"),
        }

    chosen = live_through_everything(lab, cp1, choices, f"useradd --system other; {add_user}")
    assert chosen["encrypted"]
    assert choices() == chosen


def test_a_cluster_that_was_hardened_by_hand(lab):
    policy = "/etc/kubernetes/audit/policy.yaml"
    audit = {"audit-policy-file": policy, "audit-log-path": "-", "profiling": "false"}
    volume = {"name": "audit", "hostPath": "/etc/kubernetes/audit", "mountPath": "/etc/kubernetes/audit"}
    cluster = {"apiServer": {"extraArgs": flags(audit | {"anonymous-auth": "true"}), "extraVolumes": [volume]}}
    cp1 = stock_host(lab, cluster, {policy: "apiVersion: audit.k8s.io/v1\nkind: Policy\nrules: [{level: None}]\n"})

    def edit(name, change):
        pod = yaml.safe_load(cp1.read(manifest_path(name)))
        change(pod["spec"], pod["spec"]["containers"][0])
        cp1.write("/tmp/edited", yaml.safe_dump(pod))
        cp1.run("mv", "/tmp/edited", manifest_path(name))

    def without_anonymous(_, main):
        main["command"][main["command"].index("--anonymous-auth=true")] = "--anonymous-auth=false"
        for probe in ("livenessProbe", "readinessProbe", "startupProbe"):
            main[probe]["tcpSocket"] = {"port": 6443}
            del main[probe]["httpGet"]

    add_user = "groupmod -g 2379 etcd; usermod -u 2379 etcd"
    cp1.kubectl("delete", "clusterrolebinding", "kubeadm:node-autoapprove-bootstrap")
    cp1.sh(
        f"""{add_user}; cd /etc/kubernetes; find pki -type f -exec chmod 600 {{}} +
        chmod 600 /var/lib/kubelet/config.yaml
        chown -R etcd:etcd /var/lib/etcd pki/etcd/{{server,peer}}.* pki/etcd/ca.crt; systemctl stop kubelet"""
    )
    edit("etcd", lambda spec, _: spec["securityContext"].update(runAsUser=2379, runAsGroup=2379))
    edit("kube-apiserver", without_anonymous)
    cp1.sh("pkill -9 -x 'etcd|kube-apiserver'; chown -R etcd:etcd /var/lib/etcd; systemctl start kubelet")
    eventually(lambda: cp1.kubectl("get", "--raw", "/readyz", local=True), "the hardened control plane")
    # The lab's load balancer asks anonymously.
    cp1.sh(f"sed -i '/api.lab.test/d' /etc/hosts; echo {cp1.address} api.lab.test >>/etc/hosts")

    def choices():
        files = "/var/lib/etcd /var/lib/kubelet/config.yaml $(find /etc/kubernetes/pki -type f | sort)"
        bindings = cp1.kubectl("get", "clusterrolebindings", "-o", "name", local=True)
        return {
            "files": cp1.sh(f"stat -c '%a %U:%G %n' {files}").splitlines(),
            "user": cp1.sh("ps -o uid= -C etcd"),
            "flags": cp1.sh(f"grep -oE -- '--(anonymous|audit|profiling).*' {manifest_path('kube-apiserver')}"),
            "approves": "autoapprove-bootstrap" in bindings,
        }

    lab.wait_for_endpoint = lambda: None
    own_name = f"sed -i '/api.lab.test/d' /etc/hosts; echo {cp1.address} api.lab.test >>/etc/hosts"
    chosen = live_through_everything(lab, cp1, choices, f"{add_user}; {own_name}")
    assert (chosen["user"], chosen["approves"]) == ("2379", False)
    assert choices() == chosen


def test_data_on_a_volume_at_another_path_and_a_pki_with_no_link(lab):
    cp1 = stock_host(lab, {"certificatesDir": "/srv/pki"})
    cp1.sh(
        f"""systemctl stop kubelet; pkill -9 -x 'etcd|kube-apiserver'; mkdir /data; mv /var/lib/etcd /data
        sed -i 's|^      path: /var/lib/etcd|      path: /data/etcd|' {manifest_path("etcd")}
        systemctl start kubelet"""
    )
    eventually(lambda: cp1.kubectl("get", "nodes"), "the control plane")

    def choices():
        return cp1.sh("ls -d /data/etcd/member /srv/pki/ca.key /var/lib/etcd/member 2>/dev/null || true").split()

    assert live_through_everything(lab, cp1, choices) == choices() == ["/data/etcd/member", "/srv/pki/ca.key"]


def is_encrypted(host, name):
    return "k8s:enc:secretbox" in host.sh(
        f"{' '.join(host.etcdctl_command)} get /registry/secrets/default/{name} | cat -v"
    )


def test_a_backup_without_encryption_restores_under_the_defaults_and_upgrade_turns_it_on(lab):
    cp1 = stock_host(lab, {"networking": {"serviceSubnet": "10.100.0.0/16"}})
    cp1.kubectl("create", "secret", "generic", "old", "--from-literal=a=b")
    cp1.run("/opt/peer/script-backup", BACKUP["repository"], "lab", "v1.33")
    lab.replace(cp1)
    said = cp1.agent("restore").stderr
    assert "apiServer.encryptSecrets stays off" in said
    assert "networking.serviceSubnet is 10.100.0.0/16 in the backup" in said

    hosts = [cp1, *lab.up("cp2", "cp3")]
    for host in hosts:
        host.configure({"networking": {"serviceSubnet": "10.100.0.0/16"}})
        host.agent("join")
    assert not is_encrypted(cp1, "old")
    for number, host in enumerate(hosts):
        host.agent("upgrade", timeout=600)
        host.kubectl("create", "secret", "generic", f"new-{number}", "--from-literal=a=b", local=True)
        assert [len(reader.get("secrets", local=True)["items"]) for reader in hosts] == [number + 2] * 3
    assert all(is_encrypted(cp1, name) for name in ["old", *(f"new-{number}" for number in range(3))])
    found = cp1.agent("status", "--wait", "-o", "json").json()
    assert (cp1.warnings(found), found["unchecked"]) == ([], [])
    assert cp1.agent("backup", "verify", "-o", "json").json()["secret"] == "decrypted"
