"""A lab: its hosts, load balancer, repository and object store."""

import fcntl
import json
import secrets
from collections.abc import Sequence
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, Self

from . import opinion
from .api import Api, EtcdApi, ProxiedApi, lab_network
from .config import IPV6_ONLY, PREBUILT, S3_CREDENTIALS, Config, example, merged
from .host import ADMIN, ETCD_PKI, Env, Host
from .paths import AGENT, LAB_COMMAND, LAB_DIR, SHARE, STATE
from .process import Process, Result, lab_command
from .waiting import eventually, together
from .writer import Writer

PASSWORD = "lab"
REPOSITORY = "/lab/share/repo"
# The load balancer's two ports. The strict one closes the connections to a server that is unready.
STRICT, DRAINING = "10.77.0.1:6443", "10.77.0.1:7443"


class Lab:
    """Empty on entering `with`, and taken down on leaving it unless `keep` is set."""

    def __init__(self) -> None:
        self._minio: Process | None = None
        self.hosts: dict[str, Host] = {}
        self.keep = False

    def __enter__(self) -> Self:
        STATE.mkdir(parents=True, exist_ok=True)
        self._lock = (STATE / "lab.lock").open("w")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise RuntimeError("the lab is in use, by another run or by a fixture of a wider scope") from None
        self.clear()
        return self

    def clear(self) -> None:
        lab_command("down")
        self.hosts.clear()
        (SHARE / "pids").mkdir(parents=True)
        (SHARE / "password").touch(0o600)
        (SHARE / "password").write_text(PASSWORD + "\n")

    def __exit__(self, *_: object) -> None:
        with self._lock:
            if not self.keep:
                lab_command("down")

    def __getitem__(self, name: str) -> Host:
        return self.hosts[name]

    def up(
        self,
        *names: str,
        version: str = "1.33.4",
        defaults: bool = False,
        config: Config | None = None,
        images: Sequence[str] = (),
        ipv6: bool = False,
        agent: Path | None = AGENT,
    ) -> list[Host]:
        """Boot new hosts with the agent and examples/lab.yaml. `images` are more names, as `scripts/lab` takes them.

        With `defaults` the hosts get the etcd and the CoreDNS that kubeadm asks for, which are compiled on first use.
        """
        settings = merged(example(), {"kubernetesVersion": f"v{version}"} | (IPV6_ONLY if ipv6 else {}))
        settings = merged(merged(settings, {} if defaults else PREBUILT), config or {})
        release = version if defaults else f"kubernetes-{version}"
        hosts = [Host(name, "+".join([release, *images]), settings, agent, ipv6) for name in names]
        self.hosts |= {host.name: host for host in hosts}
        lab_command("up", *hosts[0].up_arguments, *names)
        lab_command("lb")
        together(hosts, Host.provision)
        return hosts

    def one_host(self, container: bool = False, **options: Any) -> Host:
        """cp1, bootstrapped and behind the load balancer. Takes the options of `up`."""
        [cp1] = self.up("cp1", **options)
        cp1.agent("bootstrap", container=container)
        self.wait_for_endpoint()
        return cp1

    def three_hosts(self, container: bool = False, **options: Any) -> list[Host]:
        """cp1 to cp3 as voters, with one backup from before the joins. Takes the options of `up`."""
        cp1 = self.one_host(container, **options)
        cp1.agent("backup", container=container)
        others = self.up("cp2", "cp3", **options)
        for host in others:
            host.agent("join", container=container)
        return [cp1, *others]

    def replace(self, *hosts: Host) -> None:
        """Destroy their disks, all before any boots again."""
        together(hosts, Host.wipe)
        together(hosts, Host.boot)

    @property
    def endpoint(self) -> str:
        """The load balancer's address."""
        return "fd77::1" if any(host.ipv6 for host in self.hosts.values()) else "10.77.0.1"

    def wait_for_endpoint(self) -> None:
        """The load balancer notices a ready API server only at its next check."""
        eventually(Api(self.endpoint).ready, "an API server behind the load balancer", every=0.1)

    def second_opinion(self, timeout: float = opinion.PATIENCE) -> list[str]:
        """If `status` says healthy, prove it with stock tools. Returns the names of what was proven."""
        return opinion.second_opinion(list(self.hosts.values()), timeout)

    def assert_restorable(self, host: Host, timeout: float = opinion.PATIENCE, env: Env | None = None) -> None:
        """Whatever `status` says, the repository has this host's cluster, up to now if the backup is continuous."""
        opinion.assert_restorable(host, timeout, env)

    def assert_one_cluster(self, host: Host, timeout: float = opinion.PATIENCE) -> None:
        """Whatever `status` says, no other etcd serves this cluster's data, and one host has its virtual IP."""
        hosts = list(self.hosts.values())
        opinion.assert_one_cluster(host, hosts, timeout)
        if address := opinion.config_of(host).get("virtualIP"):
            opinion.assert_one_holder(address, hosts, timeout)

    def writer(self, host: Host, connections: int = 1, fresh: bool = False, pause: float = 0.2) -> Writer:
        """Through the load balancer, with that host's admin credentials as they are now."""
        kubeconfig = host.read(ADMIN)
        return Writer(lambda: Api(self.endpoint, kubeconfig), connections, fresh, pause)

    def etcd_writer(self, host: Host, connections: int, pause: float) -> Writer:
        identity = host.sh(f"cat {ETCD_PKI}/healthcheck-client.crt {ETCD_PKI}/healthcheck-client.key")
        return Writer(lambda: EtcdApi(host.address, identity), connections, pause=pause)

    def client_go_writer(self, host: Host, server: str = DRAINING) -> Writer:
        """Three connections of client-go, as controllers and kubectl have."""
        kubeconfig = SHARE / f"kubeconfig-{secrets.token_hex(4)}"
        kubeconfig.write_text(host.read(ADMIN))
        options = [f"--kubeconfig={kubeconfig}", f"--server=https://{server}", "--tls-server-name=kubernetes"]

        def connect() -> Api:
            kubectl = str(LAB_DIR / "k8s/1.33.4/bin/kubectl")
            proxy = self.start(kubectl, *options, "proxy", "--port=0")
            port = eventually(
                lambda: "".join(proxy.stdout).partition("127.0.0.1:")[2].strip(), "kubectl proxy", every=0.1
            )
            return ProxiedApi(int(port))

        return Writer(connect, 3)

    def start(self, *command: str) -> Process:
        """Start one of this machine's programs on the lab's network. It ends with the lab."""
        return Process([LAB_COMMAND, "net", *command])

    def restic(self, *args: str, repository: str = REPOSITORY, code: int | None = 0) -> Result:
        """Stock restic on the hosts' repository."""
        path = repository.replace("/lab/share", str(SHARE))
        restic = [str(LAB_DIR / "tools/bin/restic"), "--no-cache", "-r", path, "-p", str(SHARE / "password")]
        return self.start(*restic, *args).wait(code)

    def snapshots(self) -> list[dict[str, Any]]:
        return list(json.loads(self.restic("snapshots", "--json").stdout))

    def minio(self, credentials: Env = S3_CREDENTIALS) -> tuple[str, Env]:
        """Start an S3 server, or restart it. Returns a restic repository on it, and the variables that open it."""
        if self._minio:
            self._minio.stop()
        user, secret = credentials.values()
        settings = [f"MINIO_ROOT_USER={user}", f"MINIO_ROOT_PASSWORD={secret}", "MINIO_UPDATE=off", "MINIO_BROWSER=off"]
        settings.append("MINIO_PROMETHEUS_AUTH_TYPE=public")
        server = [str(LAB_DIR / "tools/bin/minio"), "server", "--address", "10.77.0.1:9000", str(SHARE / "minio")]
        process = self._minio = self.start("env", f"HOME={SHARE}", *settings, *server)

        def ready() -> bool:
            with lab_network(), closing(HTTPConnection("10.77.0.1", 9000, timeout=2)) as connection:
                connection.request("GET", "/minio/health/cluster")
                status = connection.getresponse().status
            assert status == 200, f"status {status} from {process.transcript()}"
            return True

        eventually(ready, "MinIO", timeout=30)
        return "s3:http://10.77.0.1:9000/backups", dict(credentials)
