"""An OpenID Connect issuer on the lab's network."""

import base64
import json
import ssl
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from harness.api import lab_network

ADDRESS = "10.77.0.1"


def encoded(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def openssl(*arguments, stdin=b""):
    return subprocess.run(["openssl", *arguments], input=stdin, check=True, capture_output=True).stdout


class Documents(BaseHTTPRequestHandler):
    def do_GET(self):
        answer = json.dumps(self.server.documents[self.path]).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(answer)))
        self.send_header("Cache-Control", f"max-age={self.server.max_age}")
        self.end_headers()
        self.wfile.write(answer)

    def log_message(self, *_):
        pass


class Issuer(ThreadingHTTPServer):
    """One key serves its TLS and signs its tokens."""

    max_age = 3600

    def __init__(self, folder):
        with lab_network():
            super().__init__((ADDRESS, 0), Documents)
        cert, self.key = folder / "cert.pem", folder / "key.pem"
        subject = ["-subj", "/CN=issuer", "-addext", f"subjectAltName=IP:{ADDRESS}"]
        subject += ["-addext", "basicConstraints=CA:FALSE"]
        openssl("req", "-x509", "-newkey", "rsa:2048", "-nodes", "-out", cert, "-keyout", self.key, *subject)
        self.url, self.ca = f"https://{ADDRESS}:{self.server_port}", cert.read_text()
        modulus = bytes.fromhex(openssl("rsa", "-in", self.key, "-noout", "-modulus").decode().split("=")[1])
        self.documents = {
            "/.well-known/openid-configuration": {"issuer": self.url, "jwks_uri": f"{self.url}/keys"},
            "/keys": {"keys": [{"kty": "RSA", "alg": "RS256", "n": encoded(modulus), "e": "AQAB"}]},
        }
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(cert, self.key)
        self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def token(self, **claims):
        parts = [{"alg": "RS256"}, {"iss": self.url, "exp": int(time.time()) + 600} | claims]
        signed = ".".join(encoded(json.dumps(part).encode()) for part in parts)
        return f"{signed}.{encoded(openssl('dgst', '-sha256', '-sign', self.key, stdin=signed.encode()))}"
