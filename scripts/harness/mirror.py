"""The makers' downloads and a registry, made from the lab's own programs and images.

usage: mirror.py FOLDER, which serves that folder at the lab's own address
       mirror.py FOLDER PEM USER:PASSWORD, which serves it as a private registry, with the key and certificate in PEM
"""

import base64
import bz2
import fcntl
import hashlib
import json
import os
import shutil
import ssl
import sys
import tarfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

URL = "http://10.77.0.1:5000"
PRIVATE = "10.77.0.1:5443"
# Debian's builds stand in for the makers' own.
VERSIONS = {"containerd": "1.7.24", "runc": "1.1.15", "cniPlugins": "1.1.1", "restic": "0.18.0", "helm": "3.15.1"}
# The parts with the agent's default versions. Helm is apart, since it compiles for long and only charts need it.
CURRENT = ["containerd-2.3.8", "runc-1.5.4", "cni-1.9.1", "restic-0.19.1"]
CURRENT_HELM = "helm-3.22.2"
# From the name of a part to its key under `downloads`.
KEYS = {"containerd": "containerd", "runc": "runc", "cni": "cniPlugins", "restic": "restic", "helm": "helm"}
ETCD = "3.5.16"
MANIFEST, INDEX = (f"application/vnd.oci.image.{kind}.v1+json" for kind in ("manifest", "index"))


def publish(path: Path, checksums: str, content: Path | bytes | dict[str, Path]) -> None:
    """A file, or a .tar.gz of several."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, dict):
        with tarfile.open(path, "w:gz", compresslevel=1, dereference=True) as archive:
            for name, source in content.items():
                archive.add(source, name)
    elif isinstance(content, bytes):
        path.write_bytes(content)
    else:
        os.link(content, path)
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    path.with_name(checksums).write_text(digest if path.name.startswith("kube") else f"{digest}  {path.name}\n")


def stand_ins(parts: list[str]) -> dict[str, str]:
    """The versions that a config must name, because `parts` lack the agent's default."""
    served = {KEYS[part.split("-")[0]] for part in parts if part in (*CURRENT, CURRENT_HELM)}
    return {key: version for key, version in VERSIONS.items() if key not in served}


def release(root: Path, project: str, version: str) -> Path:
    return root / f"github.com/{project}/releases/download/v{version}"


def publish_tool(root: Path, key: str, version: str, programs: Path) -> None:
    """`key` is one of VERSIONS, and `programs` the folder that has that version."""
    match key:
        case "containerd":
            name = f"containerd-static-{version}-linux-amd64.tar.gz"
            files = {f"bin/{it}": programs / it for it in ("containerd", "containerd-shim-runc-v2", "ctr")}
            publish(release(root, "containerd/containerd", version) / name, f"{name}.sha256sum", files)
        case "runc":
            runc = (programs / "runc").read_bytes()
            publish(release(root, "opencontainers/runc", version) / "runc.amd64", "runc.sha256sum", runc)
        case "cniPlugins":
            name = f"cni-plugins-linux-amd64-v{version}.tgz"
            files = {f"./{it}": programs / it for it in ("host-local", "loopback", "portmap", "ptp")}
            publish(release(root, "containernetworking/plugins", version) / name, f"{name}.sha256", files)
        case "restic":
            packed = bz2.compress((programs / "restic").read_bytes(), 1)
            publish(release(root, "restic/restic", version) / f"restic_{version}_linux_amd64.bz2", "SHA256SUMS", packed)
        case "helm":
            name = f"helm-v{version}-linux-amd64.tar.gz"
            publish(root / "get.helm.sh" / name, f"{name}.sha256sum", {"linux-amd64/helm": programs / "helm"})


def publish_stand_ins(lab: Path, root: Path) -> None:
    programs = lab / "base/usr/bin"
    elsewhere = {"cniPlugins": lab / "base/usr/lib/cni", "helm": lab / "tools/bin"}
    for key, version in VERSIONS.items():
        publish_tool(root, key, version, elsewhere.get(key, programs))
    publish_etcd_tools(lab, root, ETCD)


def publish_etcd_tools(lab: Path, root: Path, version: str) -> None:
    """Debian's stand in for those that the lab cannot compile."""
    own = [lab / f"programs/etcd-{version}/bin" / it for it in ("etcd", "etcdctl", "etcdutl")]
    name = f"etcd-v{version}-linux-amd64"
    files = {f"{name}/{it.name}": it if it.exists() else lab / "base/usr/bin" / it.name for it in own}
    publish(release(root, "etcd-io/etcd", version) / f"{name}.tar.gz", "SHA256SUMS", files)


def publish_images(archive_path: Path, root: Path) -> None:
    """Each tag leads to a list of platforms, as upstream."""

    def store(folder: Path, kind: str, content: bytes) -> dict[str, Any]:
        digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / digest).write_bytes(content)
        return {"mediaType": kind, "digest": digest, "size": len(content)}

    with tarfile.open(archive_path) as archive:

        def read(name: str) -> bytes:
            member = archive.extractfile(name)
            assert member
            return member.read()

        for image in json.loads(read("manifest.json")):
            for name, tag in (it.removeprefix("registry.k8s.io/").split(":") for it in image["RepoTags"]):
                blobs, manifests = root / "v2" / name / "blobs", root / "v2" / name / "manifests"
                config = store(blobs, "application/vnd.oci.image.config.v1+json", read(image["Config"]))
                layers = [store(blobs, "application/vnd.oci.image.layer.v1.tar", read(it)) for it in image["Layers"]]
                manifest = {"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers}
                own = store(manifests, MANIFEST, json.dumps(manifest).encode())
                missing = own | {"digest": "sha256:" + "0" * 64}
                platforms = [
                    entry | {"platform": {"os": "linux", "architecture": architecture}}
                    for architecture, entry in (("s390x", missing), ("386", missing), ("amd64", own))
                ]
                index = json.dumps({"schemaVersion": 2, "mediaType": INDEX, "manifests": platforms}).encode()
                store(manifests, INDEX, index)
                (manifests / tag).write_bytes(index)


def publish_all(lab: Path, parts: list[str], root: Path) -> None:
    publish_stand_ins(lab, root)
    for part in parts:
        kind, version = part.split("-")
        if kind in KEYS:
            publish_tool(root, KEYS[kind], version, lab / "programs" / part / "bin")
            continue
        publish_images(lab / "images" / f"{part}.tar", root)
        if kind == "etcd":
            publish_etcd_tools(lab, root, version)
        for name in ("kubeadm", "kubelet", "kubectl") if kind == "kubernetes" else ():
            path = root / f"dl.k8s.io/release/v{version}/bin/linux/amd64/{name}"
            publish(path, f"{name}.sha256", lab / "k8s" / version / "bin" / name)


def build(lab: Path, parts: list[str]) -> Path:
    """`parts` are names that `scripts/lab setup` has prepared. The result is kept in the lab's cache."""
    root = lab / "mirrors" / "+".join(parts)
    with (lab / "locks/mirrors").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # another lab may share the cache
        if not root.exists():
            partial = root.with_name("part")
            shutil.rmtree(partial, ignore_errors=True)
            publish_all(lab, parts, partial)
            partial.rename(root)
    return root


class Handler(SimpleHTTPRequestHandler):
    """Asks for a token that anybody gets, as public registries do, unless there is a login."""

    url, login, token = URL, "", "anybody"

    def send_head(self) -> Any:
        if self.path.startswith("/token"):
            if self.login and self.headers["Authorization"] != f"Basic {self.login}":
                self.send_error(401)
                return None
            body = json.dumps({"token": self.token}).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)
            return None
        if self.path.startswith("/v2/") and self.headers["Authorization"] != f"Bearer {self.token}":
            self.send_response(401)
            self.send_header("Content-Length", "0")
            self.send_header("WWW-Authenticate", f'Bearer realm="{self.url}/token",service="lab"')
            self.end_headers()
            return None
        return super().send_head()

    def guess_type(self, path: Any) -> str:
        is_manifest = "/manifests/" in str(path) and Path(path).exists()
        return str(json.loads(Path(path).read_bytes())["mediaType"]) if is_manifest else "text/plain"

    def do_POST(self) -> None:
        """containerd tries this way to a token first."""
        self.send_error(404)

    def log_message(self, *_: Any) -> None:
        pass


def private_server(pem: str, login: str) -> ThreadingHTTPServer:
    Handler.url, Handler.login = f"https://{PRIVATE}", base64.b64encode(login.encode()).decode()
    Handler.token = os.urandom(8).hex()
    server, tls = ThreadingHTTPServer(("10.77.0.1", 5443), Handler), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem)
    server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    return server


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    (
        private_server(*sys.argv[2:]) if sys.argv[2:] else ThreadingHTTPServer(("10.77.0.1", 5000), Handler)
    ).serve_forever()
