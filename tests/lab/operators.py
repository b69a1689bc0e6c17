"""The real Flux and local-path-provisioner, and cert-manager's CRDs, from their makers' own manifests."""

import json

import yaml
from shop import apply, pod, thing, workload

from harness import eventually
from harness.process import lab_command

FLUX, LOCAL_PATH, CERT_MANAGER = "flux-1.9.0", "local-path-0.0.37", "cert-manager-1.21.3"
IMAGES = [FLUX, LOCAL_PATH]
SERVER = "10.77.0.1:9000"


def manifests(release):
    return f"/lab/programs/{release}/manifests"


def install_flux(host):
    """A lab host has no DNS, so the source controller is named by its Service's address."""
    host.sh(f"cp -r {manifests(FLUX)} /root/flux")
    address = "--storage-adv-addr=$(SOURCE_CONTROLLER_SERVICE_HOST)"
    spec = "/spec/template/spec"
    user = {"op": "add", "path": f"{spec}/securityContext/runAsUser", "value": 65534}
    argument = {"op": "add", "path": f"{spec}/containers/0/args/-", "value": address}
    patches = [
        {"target": {"kind": "Deployment"}, "patch": json.dumps([user])},
        {"target": {"kind": "Deployment", "name": "source-controller"}, "patch": json.dumps([argument])},
    ]
    parts = [f"{name}-controller/{part}" for name in ("source", "kustomize") for part in ("crd", "rbac", "manager")]
    overlay = {"namespace": "flux-system", "resources": parts, "patches": patches}
    host.write("/root/flux/kustomization.yaml", yaml.safe_dump(overlay))
    host.kubectl("create", "namespace", "flux-system")
    host.kubectl("apply", "--server-side", "-k", "/root/flux")


def install(host):
    lab_command("setup", CERT_MANAGER)
    host.kubectl("taint", "node", host.name, "node-role.kubernetes.io/control-plane-", code=None)
    host.kubectl("apply", "--server-side", "-f", f"{manifests(CERT_MANAGER)}/cert-manager")
    host.kubectl("apply", "-f", f"{manifests(LOCAL_PATH)}/local-path-provisioner/local-path-storage.yaml")
    # Under its own policy, Delete, the provisioner erases the files with the claim.
    keeping = {"provisioner": "rancher.io/local-path", "volumeBindingMode": "WaitForFirstConsumer"}
    apply(host, "default", thing("StorageClass", "kept", "storage.k8s.io/v1", reclaimPolicy="Retain", **keeping))
    install_flux(host)
    await_running(host)


def await_running(host):
    for namespace in ("flux-system", "local-path-storage"):
        host.kubectl("wait", "-n", namespace, "--for=condition=Available", "deployment", "--all", "--timeout=280s")


class Source:
    """A bucket that Flux applies and prunes."""

    def __init__(self, lab, host):
        self.host, (_, credentials) = host, lab.minio()
        self.user = ":".join(credentials.values())
        self.put("")
        self.publish([])
        keys = dict(zip(("accesskey", "secretkey"), credentials.values(), strict=True))
        bucket = {"bucketName": "apps", "endpoint": SERVER, "insecure": True, "secretRef": {"name": "bucket"}}
        applying = {"prune": True, "sourceRef": {"kind": "Bucket", "name": "apps"}}
        apply(
            host,
            "flux-system",
            thing("Secret", "bucket", stringData=keys),
            thing("Bucket", "apps", "source.toolkit.fluxcd.io/v1", spec=bucket | {"interval": "5s"}),
            thing("Kustomization", "apps", "kustomize.toolkit.fluxcd.io/v1", spec=applying | {"interval": "20s"}),
        )

    def put(self, path, content=""):
        signed = ("--aws-sigv4", "aws:amz:us-east-1:s3", "--user", self.user, "--data-binary", "@-")
        self.host.run(
            "curl", "-sSf", "--noproxy", "*", *signed, "-X", "PUT", f"http://{SERVER}/apps{path}", stdin=content
        )

    def publish(self, objects, mark="first"):
        beacon = thing("ConfigMap", "beacon", metadata={"namespace": "default"}, data={"mark": mark})
        self.put("/all.yaml", yaml.safe_dump_all([beacon, *objects]))

    def apply(self, objects, mark):
        """Until Flux has applied it."""
        self.publish(objects, mark)
        eventually(lambda: self.host.get("cm/beacon")["data"] == {"mark": mark}, "Flux", timeout=240, every=2)


def application(namespace):
    """It writes a file to its volume once, and prints that file and its certificate's key."""
    keep = "[ -e /data/file ] || echo $POD_UID >/data/file"
    show = 'for it in /data/file /tls/tls.key; do while read line; do echo "$line"; done <$it; done'
    mounts = [{"name": name, "mountPath": f"/{name}"} for name in ("data", "tls")]
    volumes = [
        {"name": "data", "persistentVolumeClaim": {"claimName": "data"}},
        {"name": "tls", "secret": {"secretName": "web-tls"}},
    ]
    spec = pod(f"{keep}; {show}; exec sleep infinity", mounts=mounts, volumes=volumes)
    spec["containers"][0]["env"] = [{"name": "POD_UID", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}}]
    claim = {
        "accessModes": ["ReadWriteOnce"],
        "storageClassName": "kept",
        "resources": {"requests": {"storage": "1Mi"}},
    }
    certificate = {"secretName": "web-tls", "dnsNames": ["web.lab.test"], "issuerRef": {"name": "own"}}
    objects = [
        thing("PersistentVolumeClaim", "data", spec=claim),
        thing("Issuer", "own", "cert-manager.io/v1", spec={"selfSigned": {}}),
        thing("Certificate", "web", "cert-manager.io/v1", spec=certificate),
        thing("Service", "web", spec={"selector": {"app": "web"}, "ports": [{"port": 443}]}),
        workload("Deployment", "web", spec),
    ]
    return [it | {"metadata": it["metadata"] | {"namespace": namespace}} for it in objects]


def issue(host, namespace):
    """Leaves what cert-manager's controller would, which the lab does not have."""
    subject = "-subj /CN=web.lab.test -keyout /root/tls.key -out /root/tls.crt"
    host.sh(f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes {subject}")
    host.kubectl("create", "secret", "tls", "-n", namespace, "web-tls", "--key=/root/tls.key", "--cert=/root/tls.crt")
    status = {"status": {"revision": 1, "conditions": [{"type": "Ready", "status": "True", "observedGeneration": 1}]}}
    patch = (
        "patch",
        "-n",
        namespace,
        "certificate/web",
        "--subresource=status",
        "--type=merge",
        "-p",
        json.dumps(status),
    )
    eventually(lambda: host.kubectl(*patch), "the Certificate")


def facts(host, namespace):
    """What a new pod of the application sees, and the certificate's status."""
    host.kubectl("rollout", "status", "-n", namespace, "deployment/web", "--timeout=280s")

    def printed():
        logs = host.kubectl("logs", "-n", namespace, "deployment/web")
        return "END PRIVATE KEY" in logs and logs

    return eventually(printed, "the file and the key"), host.get("-n", namespace, "certificate/web")["status"]
