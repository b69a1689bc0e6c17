"""The local balancer beside HAProxy, and the memory of all the services. It prints its own figures."""

import json
import re
import time
from statistics import median

from harness import Host, Lab, Process, eventually
from harness.clients import BALANCER, Client, allow_many_sockets
from harness.host import AGENT
from harness.paths import NETWORK

CONNECTIONS = 5000
HAPROXY_PORT = 7446
SECONDS = 4
# The server is far faster than an API server, so that the proxies' own work shows.
SERVER = """global
  tune.bufsize 1100000
  maxconn 6000
defaults
  mode http
  timeout client 1m
frontend server
  bind 127.0.0.1:7000
  http-request return status 200 content-type text/plain file /root/large if { path /large }
  http-request return status 200 content-type text/plain string ok
"""
PROXY = f"""global
  maxconn 6000
defaults
  mode tcp
  timeout connect 5s
  timeout client 1m
  timeout server 1m
listen proxy
  bind 127.0.0.1:{HAPROXY_PORT}
  server only 127.0.0.1:7000
"""
WORK = {
    "small requests on 50 connections": ("/", ["--connections=50"]),
    f"small requests on {CONNECTIONS} connections": ("/", [f"--connections={CONNECTIONS}"]),
    "answers of 1 MB on 8 connections": ("/large", ["--connections=8"]),
    "a new connection for each request": ("/", ["--connections=16", "--header=Connection: close"]),
}


def start_proxies(host: Host) -> None:
    host.write("/root/large", "x" * 1_000_000)
    backends = {"version": 1, "servers": ["127.0.0.1:7000"], "fallbacks": [], "ca": ""}
    host.write("/opt/controlplane-agent/balancer.json", json.dumps(backends))
    for name, config in (("server", SERVER), ("proxy", PROXY)):
        host.write(f"/root/{name}.cfg", config)
        host.sh(f"systemd-run --unit=bench-{name} -p LimitNOFILE=20000 haproxy -db -f /root/{name}.cfg")
    host.sh(f"systemd-run --unit=bench-balancer {AGENT} serve --part balancer")
    eventually(
        lambda: len(host.sh("ss -Hltn 'sport >= 7000 and sport < 8000'").splitlines()) == 3, "all three to listen"
    )


def requests_per_second(host: Host, port: int, path: str, options: list[str]) -> float:
    load = ["wrk", "--threads=1", f"--duration={SECONDS}", "--timeout=10", *options, f"http://127.0.0.1:{port}{path}"]
    report = Process(["nsenter", f"--net={NETWORK}-{host.name}", *load]).wait().stdout
    assert "Socket errors" not in report and "Non-2xx" not in report, report
    return float(re.findall(r"Requests/sec: *([0-9.]+)", report)[0])


def throughput(host: Host, runs: int) -> None:
    start_proxies(host)
    for name, (path, options) in WORK.items():
        pairs = [
            [requests_per_second(host, port, path, options) for port in (BALANCER[1], HAPROXY_PORT)]
            for _ in range(runs)
        ]
        ours, theirs = (median(side) for side in zip(*pairs, strict=True))
        print(f"{name}: {ours:.0f} a second, {ours / theirs:.2f} of HAProxy's {theirs:.0f} (target 0.9)")
    host.sh("systemctl stop 'bench-*'; rm -r /run/agent-balancer")


def memory(host: Host) -> str:
    """Each shared page counts once."""
    pids = set(host.sh("systemctl show -P MainPID 'agent-*.service'").split()) - {"0"}
    kib = sum(int(host.sh(f"grep ^Pss: /proc/{pid}/smaps_rollup").split()[1]) for pid in pids)
    return f"{len(pids)} services have {kib / 1024:.0f} MiB (target 96)"


def beside_haproxy(lab: Lab, runs: int) -> None:
    allow_many_sockets()
    config = {"virtualIP": "10.77.0.100", "localBalancer": True, "podNetwork": "routed", "backup": {"continuous": True}}
    [host] = lab.up("cp1", config=config)
    throughput(host, runs)
    host.agent("bootstrap")
    host.await_stream()
    time.sleep(10)
    print(f"at rest, {memory(host)}")
    clients = [client for _ in range(CONNECTIONS) if (client := Client(host, BALANCER, timeout=30)).answers()]
    print(f"{sum(client.answers() for client in clients)} of {CONNECTIONS} connections to the API server answer")
    print(f"with those, {memory(host)}")
