"""Converting a control plane that runs as DaemonSets, as bootkube made them."""

import json

import pytest
import yaml
from stock import config_of, manifest_path, stock_cluster

from harness import eventually
from harness.host import CONFIG

COMPONENTS = ["kube-apiserver", "kube-controller-manager", "kube-scheduler"]
MASTER = "node-role.kubernetes.io/master"
SECRETS = "/etc/kubernetes/secrets"
KEYS = "ca.crt ca.key sa.key sa.pub apiserver.crt apiserver.key apiserver-kubelet-client.* apiserver-etcd-client.*"
CHECKPOINT = {
    "apiVersion": "v1",
    "kind": "Pod",
    "metadata": {
        "name": "checkpoint",
        "namespace": "kube-system",
        "annotations": {"checkpointer.alpha.coreos.com/checkpoint-of": "pod-checkpointer"},
    },
    "spec": {
        "hostNetwork": True,
        "terminationGracePeriodSeconds": 0,
        "containers": [{"name": "main", "image": "registry.k8s.io/pause:3.10"}],
    },
}


def daemon_set(name, container, volumes):
    labels = {"tier": "control-plane", "k8s-app": name}
    mounts = [{"name": f"v{n}", "mountPath": path} for n, path in enumerate(volumes)]
    address = {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
    pod = {
        "hostNetwork": True,
        "nodeSelector": {MASTER: ""},
        "tolerations": [{"operator": "Exists"}],
        "terminationGracePeriodSeconds": 2,
        "automountServiceAccountToken": False,
        "containers": [container | {"name": name, "volumeMounts": mounts, "env": [address]}],
        "volumes": [{"name": f"v{n}"} | source for n, source in enumerate(volumes.values())],
    }
    spec = {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}}
    return {"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": name}, "spec": spec}


def component(host, name):
    """The stock pod with its keys in a Secret, no front proxy, and for the API server a file from a ConfigMap."""
    stock = yaml.safe_load(host.read(manifest_path(name)))["spec"]["containers"][0]
    command = [
        word for word in stock["command"] if not word.startswith(("--requestheader", "--proxy-client", "--auth"))
    ]
    for old, new in [
        ("/etc/kubernetes/pki/etcd/", f"{SECRETS}/etcd-"),
        ("/etc/kubernetes/pki/", f"{SECRETS}/"),
        (f"/etc/kubernetes/{name.removeprefix('kube-')}.conf", f"{SECRETS}/kubeconfig"),
        (f"--advertise-address={host.address}", "--advertise-address=$(POD_IP)"),
    ]:
        command = [word.replace(old, new) for word in command]
    volumes = {SECRETS: {"secret": {"secretName": "control-plane"}}}
    if name == "kube-apiserver":
        command += ["--authorization-mode=Node,RBAC", "--event-ttl=2h", "--audit-policy-file=/audit/policy"]
        volumes["/audit"] = {"configMap": {"name": "audit"}}
    return daemon_set(name, {"image": stock["image"], "command": command}, volumes)


def checkpointer():
    """Like the real one, it keeps writing a checkpoint into the manifests for as long as it runs."""
    script = 'while :; do echo "$0" >/manifests/kube-system-checkpoint.json; /bin/sleep 1; done'
    container = {"image": "registry.k8s.io/pause:3.10", "command": ["/bin/sh", "-c", script, json.dumps(CHECKPOINT)]}
    return daemon_set(
        "pod-checkpointer", container, {"/manifests": {"hostPath": {"path": "/etc/kubernetes/manifests"}}}
    )


def system(host, *args, **options):
    return eventually(lambda: host.kubectl("-n", "kube-system", *args, **options) or True, f"kubectl {args[0]}")


def daemon_sets(host):
    return set(system(host, "get", "daemonsets", "-o", "jsonpath={.items[*].metadata.name}").split()) - {"kube-proxy"}


def self_hosted_cluster(lab):
    cp1, cp2 = hosts = stock_cluster(lab, "cp1", "cp2")
    cp1.sh(f"""cd /etc/kubernetes/pki; mkdir /tmp/keys; cp {KEYS} /tmp/keys
        cp etcd/ca.crt /tmp/keys/etcd-ca.crt; cp ../admin.conf /tmp/keys/kubeconfig""")
    cp1.run("rm", "/etc/kubernetes/pki/apiserver.crt", "/etc/kubernetes/pki/apiserver.key")
    names = f"--apiserver-cert-extra-sans={cp2.address},api.lab.test,old.lab.test"
    cp1.run("kubeadm", "init", "phase", "certs", "apiserver", names, "--kubernetes-version=v1.33.4")
    cp1.sh("cp /etc/kubernetes/pki/apiserver.* /tmp/keys")
    system(cp1, "create", "secret", "generic", "control-plane", "--from-file=/tmp/keys")
    policy = {"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": [{"level": "None"}]}
    system(cp1, "create", "configmap", "audit", f"--from-literal=policy={json.dumps(policy)}")
    system(cp1, "delete", "configmap", "kubeadm-config")
    for definition in [*(component(cp1, name) for name in COMPONENTS), checkpointer()]:
        system(cp1, "apply", "-f", "-", stdin=json.dumps(definition))
    for host in (cp2, cp1):
        host.sh("""cd /etc/kubernetes; systemctl stop kubelet
            sed -i 's|server: .*|server: https://api.lab.test:6443|' kubelet.conf
            rm -f manifests/kube-*.yaml {scheduler,controller-manager,super-admin}.conf pki/{ca.key,sa.*,api*,front*}
            kill -9 $(pidof kube-apiserver kube-controller-manager kube-scheduler); systemctl start kubelet""")
        system(host, "label", "--overwrite", "node", host.name, f"{MASTER}=")
        eventually(host.api_ready, f"the self-hosted API server of {host.name}")
        running = "pidof kube-scheduler; pidof kube-controller-manager; ls /etc/kubernetes/manifests/*.json"
        eventually(lambda host=host, running=running: host.sh(running), f"the other pods of {host.name}")
    return hosts


@pytest.mark.full
def test_a_self_hosted_control_plane_is_converted_and_its_tokens_stay_valid(lab):
    cp1, cp2 = hosts = self_hosted_cluster(lab)
    token = system(cp1, "create", "token", "default")
    files = cp1.digest()
    assert "--yes" in cp1.agent("adopt", "--self-hosted", code=3).stderr
    assert cp1.digest().keys() == files.keys()

    killed = cp1.start_agent("adopt", "--self-hosted", "--yes")
    killed.wait_line("done: take the DaemonSet kube-scheduler off")
    killed.kill()
    cp1.agent("adopt", "--self-hosted", "--yes")
    assert daemon_sets(cp1) == {*COMPONENTS, "pod-checkpointer"}
    assert cp2.api_ready()

    cp2.write(CONFIG, cp1.read(CONFIG))
    cp2.agent("adopt", "--self-hosted", "--yes")
    assert daemon_sets(cp1) == set()
    assert config_of(cp1) == config_of(cp2)
    assert config_of(cp1)["apiServer"]["extraArgs"] == {"event-ttl": "2h", "audit-policy-file": "/audit/policy"}
    assert "old.lab.test" in config_of(cp1)["apiServer"]["extraSANs"]
    assert len({host.read("/etc/kubernetes/pki/front-proxy-ca.crt") for host in hosts}) == 1
    review = {"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "spec": {"token": token}}
    for host in hosts:
        assert host.sh("ls /etc/kubernetes/manifests").split() == [f"{name}.yaml" for name in ["etcd", *COMPONENTS]]
        answer = host.kubectl("create", "-f", "-", "-o", "json", stdin=json.dumps(review), local=True)
        assert json.loads(answer)["status"]["user"]["username"] == "system:serviceaccount:kube-system:default"
        assert "/manifests/" not in host.agent("upgrade", "--dry-run").stdout
