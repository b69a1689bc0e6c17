"""What starts a lab host again after it has shut itself down."""

import threading
from typing import Self

from .host import Host

# systemd would wait 90 s for the pods that are left.
QUICK_SHUTDOWN = """mkdir -p /etc/systemd/system.conf.d
printf '[Manager]\\nDefaultTimeoutStopSec=5\\n' >/etc/systemd/system.conf.d/lab.conf
systemctl daemon-reload"""


class Firmware:
    """Inside `with`, a host that goes off boots again, unless it is among `broken`."""

    def __init__(self, hosts: list[Host]) -> None:
        self.boots: list[str] = []
        self.broken: set[str] = set()
        self.most_off = 0
        self._hosts = hosts
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        for host in self._hosts:
            host.sh(QUICK_SHUTDOWN)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._stop.wait(1):
            off = [host for host in self._hosts if not host.is_on()]
            self.most_off = max(self.most_off, len(off))
            for host in off:
                if host.name not in self.broken:
                    self.boots.append(host.name)
                    host.boot()
                    host.sh("rm -f /run/nologin")
