"""A bare client for the API server on the lab's network: one kept-alive connection, no retry."""

import base64
import ctypes
import json
import ssl
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any, BinaryIO

import yaml

from .paths import NETWORK

CONFIG_MAPS = "/api/v1/namespaces/default/configmaps"
LIBC = ctypes.CDLL(None, use_errno=True)


@contextmanager
def lab_network(host: str = "") -> Iterator[None]:
    """Sockets that this thread opens meanwhile are on the lab's network, or on that host, and stay there."""
    network = NETWORK.with_name(f"{NETWORK.name}-{host}") if host else NETWORK

    def enter(namespace: BinaryIO) -> None:
        if LIBC.setns(namespace.fileno(), 0):
            raise OSError(ctypes.get_errno(), "cannot change the network namespace")

    with open("/proc/thread-self/ns/net", "rb") as home, network.open("rb") as lab:
        enter(lab)
        try:
            yield
        finally:
            enter(home)


class Connection(HTTPSConnection):
    def connect(self) -> None:
        with lab_network():
            super().connect()


class PlainConnection(HTTPConnection):
    def connect(self) -> None:
        with lab_network():
            super().connect()


class Api:
    """Anonymous without a kubeconfig, which is enough for `ready`."""

    def __init__(self, address: str, kubeconfig: str | None = None, timeout: float = 5) -> None:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.check_hostname = False  # only hosts can resolve the lab's names
        if kubeconfig is None:
            tls.verify_mode = ssl.CERT_NONE
        else:
            config = yaml.safe_load(kubeconfig)
            cluster, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
            tls.load_verify_locations(cadata=base64.b64decode(cluster["certificate-authority-data"]).decode())
            with tempfile.NamedTemporaryFile(buffering=0) as identity:
                for part in ("client-certificate-data", "client-key-data"):
                    identity.write(base64.b64decode(user[part]) + b"\n")
                tls.load_cert_chain(identity.name)
        self._connection: HTTPConnection = Connection(address, 6443, context=tls, timeout=timeout)

    def request(self, method: str, path: str, body: Any = None) -> bytes:
        """The body of a 2xx answer. Anything else raises OSError."""
        try:
            data = None if body is None else json.dumps(body)
            kind = "application/apply-patch+yaml" if method == "PATCH" else "application/json"
            self._connection.request(method, path, data, {"Content-Type": kind})
            response = self._connection.getresponse()
            answer = response.read()
        except (OSError, HTTPException) as error:
            self.close()
            raise OSError(f"{method} {path}: {error!r}") from error
        if response.status >= 300:
            raise OSError(f"{method} {path}: {response.status} {answer[:300]!r}")
        return answer

    def ready(self) -> bool:
        try:
            return self.request("GET", "/readyz") == b"ok"
        except OSError:
            return False

    def serves(self) -> bool:
        """Also while it drains."""
        try:
            return self.request("GET", "/version") != b""
        except OSError:
            return False

    def write(self, name: str, data: dict[str, str]) -> None:
        config_map = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data}
        self.request("PATCH", f"{CONFIG_MAPS}/{name}?fieldManager=lab", config_map)

    def names(self) -> set[str]:
        """The ConfigMaps of the default namespace."""
        return {item["metadata"]["name"] for item in json.loads(self.request("GET", CONFIG_MAPS))["items"]}

    def close(self) -> None:
        self._connection.close()


class ProxiedApi(Api):
    """Through a `kubectl proxy` at that port, so that the connection is client-go's: HTTP/2, kept alive."""

    def __init__(self, port: int) -> None:
        self._connection = PlainConnection("127.0.0.1", port, timeout=10)


class EtcdApi(Api):
    """Writes straight to a member, through its JSON gateway. Two cores carry many more of those."""

    PREFIX = "/lab-writes/"

    def __init__(self, address: str, identity: str) -> None:
        """`identity` has a client's certificate and its key."""
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(identity.encode())
            tls.load_cert_chain(file.name)
        self._connection = Connection(address, 2379, context=tls, timeout=5)

    def _call(self, method: str, **fields: str) -> Any:
        body = {name: base64.b64encode(text.encode()).decode() for name, text in fields.items()}
        return json.loads(self.request("POST", f"/v3/kv/{method}", body))

    def ready(self) -> bool:
        return "header" in self._call("range", key=self.PREFIX)

    def write(self, name: str, data: dict[str, str]) -> None:
        self._call("put", key=self.PREFIX + name, value=json.dumps(data).ljust(1000))

    def names(self) -> set[str]:
        pairs = self._call("range", key=self.PREFIX, range_end=self.PREFIX + "~").get("kvs", [])
        return {base64.b64decode(pair["key"]).decode().removeprefix(self.PREFIX) for pair in pairs}
