"""Clients that run on a lab host's own network."""

import resource
import socket
import ssl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from http.client import HTTPConnection, HTTPException

from .api import lab_network
from .host import Host

BALANCER = ("127.0.0.1", 7445)
Server = tuple[str, int]

TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
TLS.check_hostname, TLS.verify_mode = False, ssl.CERT_NONE


def connect(host: Host, server: Server, timeout: float = 5) -> socket.socket:
    with lab_network(host.name):
        return socket.create_connection(server, timeout)


class Client:
    """One connection to an API server. It never connects again."""

    def __init__(self, host: Host, server: Server, timeout: float = 5) -> None:
        self._connection = HTTPConnection(*server)
        self._connection.auto_open = False
        self._connection.sock = TLS.wrap_socket(connect(host, server, timeout))

    def answers(self) -> bool:
        try:
            self._connection.request("GET", "/livez/ping")
            return self._connection.getresponse().read() != b""
        except (OSError, HTTPException):
            return False

    def close(self) -> None:
        self._connection.close()


def answers(host: Host, server: Server, timeout: float = 5) -> bool:
    """On a new connection."""
    try:
        client = Client(host, server, timeout)
    except OSError:
        return False
    try:
        return client.answers()
    finally:
        client.close()


def allow_many_sockets() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


@contextmanager
def idle_connections(host: Host, server: Server, count: int) -> Iterator[list[socket.socket]]:
    allow_many_sockets()
    with ExitStack() as stack:
        with lab_network(host.name):
            sockets = [stack.enter_context(socket.create_connection(server, 10)) for _ in range(count)]
        yield sockets
