"""A real Alertmanager and a webhook are told of each incident once, with or without a quorum."""

import json
import socket
import threading
import time
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import damage
import pytest

from harness import eventually, together
from harness.api import lab_network
from harness.paths import LAB_DIR, SHARE
from harness.process import lab_command

pytestmark = [pytest.mark.full, pytest.mark.minutes(2)]
HERE = "10.77.0.1"
SECRET = "hunter2hunter2"
NOTIFY = {
    "alertmanager": f"http://{HERE}:9093",
    # The first takes connections, and never answers.
    "webhook": [f"http://{HERE}:8001/{SECRET}", f"http://{HERE}:8000/{SECRET}"],
    "heartbeat": f"http://{HERE}:8000/alive",
}


class Inbox(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.heartbeats.append(time.monotonic())
        self.answer()

    def do_POST(self):
        self.server.events.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.answer()

    def answer(self):
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_):
        pass


def get(address, port, path):
    with lab_network(), closing(HTTPConnection(address, port, timeout=15)) as connection:
        connection.request("GET", path)
        return connection.getresponse().read().decode()


def firing():
    alerts = json.loads(get(HERE, 9093, "/api/v2/alerts"))
    return sorted(it["labels"]["subject"] for it in alerts if it["labels"]["alertname"] == "ControlPlaneFault")


@pytest.fixture(scope="module")
def hosts(module_lab):
    lab_command("alertmanager")
    return module_lab.three_hosts(config={"notify": NOTIFY, "metricsAddress": "0.0.0.0:9479"})


@pytest.fixture(scope="module")
def server(module_lab, hosts):
    (SHARE / "alertmanager.yaml").write_text("{route: {receiver: none}, receivers: [{name: none}]}")
    options = [
        f"--config.file={SHARE}/alertmanager.yaml",
        f"--storage.path={SHARE}/alerts",
        "--cluster.listen-address=",
    ]
    # Debian's build reads its templates from /usr/share.
    root = LAB_DIR / "tools/alertmanager"
    with_templates = ["unshare", "--mount", "sh", "-ec", f'mount --bind {root}/usr/share /usr/share; exec "$@"', "sh"]
    module_lab.start(
        *with_templates, f"{root}/usr/bin/prometheus-alertmanager", *options, f"--web.listen-address={HERE}:9093"
    )
    with lab_network():
        server, hanging = ThreadingHTTPServer((HERE, 8000), Inbox), socket.create_server((HERE, 8001))
    server.events, server.heartbeats = [], []
    threading.Thread(target=server.serve_forever, daemon=True).start()
    eventually(lambda: server.heartbeats and not firing(), "the first heartbeat", timeout=180)
    with server, hanging:
        yield server
        server.shutdown()


@pytest.fixture
def told(server):
    server.events.clear()
    return lambda: [f"{it['status']} {it['subject']}" for it in server.events]


def await_firing(subjects, timeout):
    began = time.monotonic()
    eventually(lambda: firing() == subjects, f"the alerts {subjects}", timeout=timeout, every=1)
    print(f"{subjects} after {time.monotonic() - began:.0f} s")


def test_the_loss_of_the_sender_and_then_of_the_quorum(hosts, server, told):
    cp1, cp2, _ = hosts
    assert "controlplane_agent_etcd_has_quorum 1" in get(cp2.address, 9479, "/metrics")
    cp1.off()
    lost = time.monotonic()
    await_firing(["cp1"], 60)
    cp2.off()
    await_firing(["cp1", "no-quorum"], 60)
    assert max(server.heartbeats) < lost + 1

    together([cp1, cp2], lambda host: host.boot())
    await_firing([], 240)
    eventually(lambda: max(server.heartbeats) > lost + 1, "the heartbeat", timeout=180)
    assert told()[:2] == ["firing cp1", "firing no-quorum"]
    assert sorted(told()[2:]) == ["resolved cp1", "resolved no-quorum"]


def test_a_maintenance_is_no_incident_and_a_repair_is_told(hosts, told):
    _, cp2, cp3 = hosts
    cp2.agent("maintenance", "begin")
    time.sleep(40)
    cp2.agent("maintenance", "end")
    assert told() == []
    damage.zero_page(cp3, damage.plant(hosts))
    eventually(lambda: {"repaired cp3", "resolved cp3"} <= set(told()), "the repair", timeout=240)
    assert sorted(told()) == ["firing cp3", "repaired cp3", "resolved cp3"]


def test_a_dead_receiver_is_a_warning_that_hides_its_url(hosts, server):
    cp3 = hosts[2]
    said = eventually(lambda: "cannot notify the webhook" in (it := cp3.agent("status").stdout) and it, "the warning")
    cp3.agent("support-bundle", "--out=/root/bundle.tar.gz")
    kept = "tar -xOf /root/bundle.tar.gz; journalctl -u agent-serve; cat /var/lib/controlplane-agent/notifications.json"
    assert SECRET not in said + cp3.sh(kept) + json.dumps(server.events)
