"""`podNetwork: routed`, its NetworkPolicies, and the check that workloads work."""

import json
import time

import pytest
import workloads

from harness import eventually, together

# Name: its namespace, its label `app`, its host, and the number of its port `http`.
PODS = {
    "db": ("a", "db", 0, 8080),
    "db2": ("a", "db", 1, 8081),
    "web": ("a", "web", 1, 8080),
    "near": ("a", "web", 0, 8081),
    "other": ("b", "web", 1, 8080),
}
PORTS = (8080, 8081, 8082)
DB, WEB = ({"matchLabels": {"app": app}} for app in ("db", "web"))
TEAM_B = {"matchLabels": {"kubernetes.io/metadata.name": "b"}}


def ingress(*rules):
    return {"podSelector": DB, "policyTypes": ["Ingress"], "ingress": list(rules)}


def egress(*rules):
    return {"podSelector": WEB, "policyTypes": ["Egress"], "egress": list(rules)}


def block(without):
    return {"ipBlock": {"cidr": "10.244.0.0/16", "except": [f"@{without}@/32"]}}


# The specs, what they allow and what they deny. `svc` is the Service of `db`, and the port is 8080 by default.
POLICIES = {
    "deny ingress": ([ingress()], "db>web db>svc web>other", "web>db near>db web>svc db2>db"),
    "pod selector": (
        [ingress({"from": [{"podSelector": WEB}]})],
        "web>db near>db web>svc",
        "other>db other>svc db2>db",
    ),
    "namespace selector": (
        [ingress({"from": [{"namespaceSelector": TEAM_B}]})],
        "other>db other>svc",
        "web>db web>svc",
    ),
    "both selectors": (
        [ingress({"from": [{"namespaceSelector": {}, "podSelector": WEB}]})],
        "other>db web>db",
        "db2>db",
    ),
    "ingress block": ([ingress({"from": [block("web")]})], "other>db near>db other>svc", "web>db web>svc"),
    "named port": ([ingress({"ports": [{"port": "http"}]})], "web>db near>db2:8081 web>svc", "web>db:8081 near>db2"),
    "range": ([ingress({"ports": [{"port": 8081, "endPort": 8082}]})], "web>db:8081 web>db:8082", "web>db web>svc"),
    "protocol": ([ingress({"ports": [{"protocol": "UDP"}]})], "db>web", "web>db"),
    "two policies add up": (
        [ingress({"ports": [{"port": 8082}]}), ingress({"from": [{"namespaceSelector": TEAM_B}]})],
        "web>db:8082 other>db",
        "web>db",
    ),
    "deny egress": ([egress()], "db>web other>db", "web>db web>svc near>db web>other"),
    "egress selector": ([egress({"to": [{"podSelector": DB}]})], "web>db web>svc near>db2", "web>near near>other"),
    "egress block": ([egress({"to": [block("db")]})], "web>near near>db2", "web>db web>svc"),
    "egress named port": ([egress({"ports": [{"port": "http"}]})], "web>svc near>db2:8081", "web>db:8081 near>db2"),
    "both ends must allow": ([egress({"to": [{"podSelector": DB}]}), ingress()], "other>web", "web>db web>svc"),
}


class Site:
    def __init__(self, lab):
        config = {"podNetwork": "routed", "coreDNS": {"enabled": True, "imageTag": "v1.12.0"}}
        self.cp1, self.w6 = self.hosts = lab.up("cp1", "w6", config=config, images=["coredns-1.12.0"])
        # As Docker leaves one host, and an owner's own rules the other.
        together(self.hosts, lambda host: host.sh("rm /etc/cni/net.d/*; ip route flush root 10.244.0.0/16"))
        self.cp1.sh("iptables -P FORWARD DROP")
        self.w6.sh("nft 'table inet own { chain forward { type filter hook forward priority 0; counter reject; }; }'")
        self.cp1.agent("bootstrap")
        lab.wait_for_endpoint()
        self.w6.agent("join", "--ticket=-", stdin=self.cp1.agent("ticket").stdout)
        for namespace in "ab":
            self.cp1.kubectl("create", "namespace", namespace)
        self.addresses = {}
        for name in PODS:
            eventually(lambda name=name: self.apply(self.pod(name)), "the default service account")
        self.cp1.kubectl("wait", "--for=condition=Ready", "pod", "--all", "-A", "--timeout=120s")
        self.addresses = {it["metadata"]["name"]: it["status"]["podIP"] for it in self.cp1.get("pods", "-A")["items"]}
        self.cp1.kubectl("-n", "a", "expose", "pod", "db", "--port=8080", "--selector=name=db")
        self.addresses["svc"] = self.cp1.get("-n", "a", "service", "db")["spec"]["clusterIP"]

    def pod(self, name, script="", like=None):
        namespace, app, host, http = PODS[like or name]
        servers = "".join(f"httpd -p {port} -h /; " for port in PORTS)
        command = ["/bin/sh", "-c", f"{script}echo hello >/index.html; {servers}exec sleep infinity"]
        ports = [{"name": "http", "containerPort": http}]
        container = {"name": "main", "image": "registry.k8s.io/pause:3.10", "command": command, "ports": ports}
        spec = {"nodeName": self.hosts[host].name, "containers": [container], "terminationGracePeriodSeconds": 0}
        metadata = {"name": name, "namespace": namespace, "labels": {"app": app, "name": name}}
        return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}

    def apply(self, *objects):
        text = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        for name, address in self.addresses.items():
            text = text.replace(f"@{name}@", address)
        return self.cp1.kubectl("apply", "--validate=false", "-f", "-", stdin=text)

    def set_policies(self, specs):
        self.cp1.kubectl("-n", "a", "delete", "networkpolicies", "--all")
        for number, spec in enumerate(specs):
            metadata = {"name": f"p{number}", "namespace": "a"}
            self.apply(
                {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": spec}
            )

    def reaches(self, way):
        source, _, target = way.partition(">")
        target, _, port = target.partition(":")
        fetch = f"wget -qO- -T1 http://{self.addresses[target]}:{port or 8080} 2>/dev/null; true"
        return self.cp1.kubectl("-n", PODS[source][0], "exec", source, "--", "sh", "-c", fetch) == "hello"

    def assert_open(self, allowed, denied="", timeout=15):
        ways = allowed.split() + denied.split()

        def holds():
            passing = [way for way, passes in zip(ways, together(ways, self.reaches), strict=True) if passes]
            assert passing == allowed.split()
            return True

        eventually(holds, "the specified result", timeout=timeout)

    def await_fault(self, *words):
        def is_named():
            said = self.cp1.agent("status", code=1).stdout
            assert all(word in said for word in words), said
            return True

        eventually(is_named, "the fault", timeout=120, every=2)

    def await_health(self):
        assert self.cp1.agent("status", "--wait", "-o=json").json()["workloads"] is True


@pytest.fixture(scope="module")
def site(module_lab):
    return Site(module_lab)


pytestmark = pytest.mark.full


def test_pods_reach_each_other_whatever_the_hosts_forwarding_policy_is(site):
    site.assert_open("web>db near>db db>web other>svc db>svc")
    site.await_health()
    for host in site.hosts:
        host.sh("nft flush ruleset; iptables -A FORWARD -j REJECT; iptables-legacy -P FORWARD DROP")
    site.assert_open("web>db near>db")
    eventually(lambda: "masquerade" in site.cp1.sh("nft list table ip controlplane-agent"), "the table", timeout=5)
    site.cp1.sh("iptables-save | iptables-restore")
    time.sleep(2)
    assert site.cp1.sh("iptables -S FORWARD").count("controlplane-agent") == 2
    site.cp1.kubectl("-n", "kube-system", "delete", "pods", "-l", "k8s-app=kube-proxy")
    site.assert_open("other>svc", timeout=60)


def test_deleted_routes_come_back(site):
    site.cp1.sh("ip route flush proto 91")
    eventually(lambda: site.cp1.sh("ip route show proto 91"), "the route", timeout=2, every=0.1)


@pytest.mark.parametrize("name", POLICIES)
def test_a_policy_gives_the_specified_result(site, name):
    specs, allowed, denied = POLICIES[name]
    site.set_policies(specs)
    site.assert_open(allowed, denied)


def test_a_policy_holds_from_a_pods_first_packet_and_without_the_service(site):
    site.set_policies([egress()])
    site.assert_open("other>db", "web>db")
    site.apply(site.pod("new", script="wget -qO- -T2 http://@db@:8080; echo tried; ", like="web"))
    assert "hello" not in eventually(lambda: "tried" in (log := site.cp1.kubectl("-n", "a", "logs", "new")) and log)
    site.w6.sh("nft delete table ip controlplane-agent-policies")
    site.assert_open("other>db", "web>db")
    site.w6.sh("systemctl stop agent-pod-network")
    site.assert_open("other>db", "web>db")
    site.w6.agent("up")
    site.set_policies([])
    site.assert_open("web>db")
    assert "policies" not in site.w6.sh("nft list tables")


def test_status_notices_a_dead_pod_network_kube_proxy_or_dns_on_any_node(site):
    site.await_health()
    site.w6.sh("echo 0 >/proc/sys/net/ipv4/ip_forward")
    site.await_fault("does not reach", "on w6", "ip_forward")
    site.w6.sh("echo 1 >/proc/sys/net/ipv4/ip_forward")
    for program, words in (("kube-proxy", "kube-proxy does not work on w6"), ("coredns", "CoreDNS does not")):
        host = site.w6 if program == "kube-proxy" else site.cp1
        pids = " ".join(host.sh(f"pgrep -x {program}").split())
        host.sh(f"kill -STOP {pids}")
        site.await_fault(words)
        host.sh(f"kill -CONT {pids} || true")
    site.await_health()
    site.cp1.run_pod("client", site.w6)
    workloads.serve(site.cp1, "server", site.cp1)
    workloads.assert_reaches(site.cp1, "client", "server")


def test_turning_it_off_and_reset_remove_its_routes_and_rules(site):
    site.set_policies([ingress()])
    site.assert_open("", "web>db")
    site.w6.agent("reset", "--yes")
    site.cp1.configure({"podNetwork": None})
    site.cp1.agent("upgrade")
    for host in site.hosts:
        left = host.sh(
            "ip route show proto 91; nft list ruleset; iptables-legacy -S; ls /etc/cni/net.d /etc/systemd/system"
        )
        assert "controlplane-agent" not in left and " via " not in left and "agent-pod-network" not in left
    site.cp1.agent("reset", "--yes", "--lose-data", "--lose-quorum")
