"""Child processes whose output can be read while they run."""

import json
import os
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from .paths import LAB_COMMAND
from .waiting import eventually

Event = dict[str, Any]


def event_in(line: str) -> Event | None:
    return json.loads(line) if line.startswith("{") else None


@dataclass(frozen=True)
class Result:
    code: int
    stdout: str
    stderr: str
    seconds: float

    def json(self) -> Any:
        return json.loads(self.stdout)

    @property
    def output(self) -> str:
        return self.stdout + self.stderr

    @property
    def events(self) -> list[Event]:
        """What the agent reported under `--output json`."""
        return [event for line in self.stderr.splitlines() if (event := event_in(line))]

    def steps(self, state: str = "done") -> list[str]:
        return [e["step"] for e in self.events if e.get("event") == "step" and e["state"] == state]


class Process:
    def __init__(self, argv: Sequence[str], stdin: str | bytes = b"", title: str = "") -> None:
        self.title = title or shlex.join(argv).replace(LAB_COMMAND, "lab")
        self.stdout: list[str] = []
        self.stderr: list[str] = []
        self._started = self._ended = time.monotonic()
        self._arrivals: list[float] = []  # of the lines of stderr
        pipe = subprocess.PIPE
        # A session of its own has no terminal, so nothing can ask the person who runs the tests a question.
        self._child = subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True)
        self._threads = [
            threading.Thread(target=self._feed, args=(self._child.stdin, stdin), daemon=True),
            threading.Thread(target=self._collect, args=(self._child.stdout, self.stdout), daemon=True),
            threading.Thread(target=self._collect, args=(self._child.stderr, self.stderr), daemon=True),
        ]
        self._reaper = threading.Thread(target=self._reap, daemon=True)
        for thread in (*self._threads, self._reaper):
            thread.start()

    @staticmethod
    def _feed(stream: IO[bytes], data: str | bytes) -> None:
        with suppress(BrokenPipeError), stream:
            stream.write(data.encode() if isinstance(data, str) else data)

    def _collect(self, stream: IO[bytes], lines: list[str]) -> None:
        with stream:
            for line in stream:
                if lines is self.stderr:
                    self._arrivals.append(time.monotonic())
                lines.append(line.decode(errors="replace"))

    def _reap(self) -> None:
        self._child.wait()
        self._ended = time.monotonic()
        for thread in self._threads:
            thread.join(2)  # a daemon that it started may keep the pipes open

    @property
    def running(self) -> bool:
        return self._reaper.is_alive()

    @property
    def process_id(self) -> int:
        """Also that of its process group."""
        return self._child.pid

    @property
    def _status(self) -> Path:
        return Path(f"/proc/{self.process_id}/status")

    def peak_memory(self, field: str = "VmHWM") -> float:
        """Follow it to its end and give the peak of that field of its status in MiB, which leaves out its children."""
        status, peak = self._status, 0
        while self.running:
            with suppress(OSError):
                for line in status.read_text().splitlines():
                    if line.startswith(f"{field}:"):
                        peak = max(peak, int(line.split()[1]))
            time.sleep(0.02)
        return peak / 1024

    def lines(self, timeout: float = 300) -> Iterator[str]:
        """Its stderr from the first line, live, until it ends."""
        deadline, seen = time.monotonic() + timeout, 0
        while self.running or seen < len(self.stderr):
            if seen < len(self.stderr):
                yield self.stderr[seen]
                seen += 1
            elif time.monotonic() > deadline:
                raise AssertionError(f"still running after {timeout} s: {self.transcript()}")
            else:
                time.sleep(0.005)

    def wait_line(self, match: str | Callable[[str], bool], timeout: float = 300) -> str:
        for line in self.lines(timeout):
            if match in line if isinstance(match, str) else match(line):
                return line
        raise AssertionError(f"ended before it printed {match!r}: {self.transcript()}")

    def wait(self, code: int | None = 0, timeout: float = 300) -> Result:
        """Wait for its end and assert its exit code; `None` accepts any."""
        self._reaper.join(timeout)
        if self.running:
            os.killpg(self._child.pid, signal.SIGKILL)
            raise AssertionError(f"still running after {timeout} s: {self.transcript()}")
        if code is not None and self._child.returncode != code:
            raise AssertionError(f"exit {self._child.returncode}, not {code}: {self.transcript()}")
        return Result(self._child.returncode, "".join(self.stdout), "".join(self.stderr), self._ended - self._started)

    def stop(self) -> None:
        """By SIGKILL. For a program of this machine; a host's needs `AgentProcess.kill`."""
        self._child.kill()
        self.wait(None)

    def timeline(self) -> str:
        """Its stderr, with the seconds from its start to each line."""
        lines = [*zip(self._arrivals, self.stderr, strict=False), (self._ended, "(end)\n")]
        return f"{self.title}\n" + "".join(f"{at - self._started:7.2f}  {line}" for at, line in lines)

    def transcript(self) -> str:
        return f"{self.title}\n{''.join(self.stderr[-80:] + self.stdout[-40:])}"


class AgentProcess(Process):
    """The agent behind nsenter or a container runtime. It leaves its own PID in `pid_file`."""

    def __init__(self, argv: Sequence[str], stdin: str, title: str, host_proc: Path, pid_file: Path) -> None:
        super().__init__(argv, stdin, title)
        self._host_proc, self._pid_file = host_proc, pid_file

    @property
    def pid(self) -> int:
        """As its host numbers it."""
        return int(eventually(self._pid_file.read_text, "the agent to start", every=0.005))

    def wait_step(self, step: str, state: str = "started", timeout: float = 300) -> None:
        """Needs `--output json`."""
        wanted = {"event": "step", "step": step, "state": state}
        self.wait_line(lambda line: wanted.items() <= (event_in(line) or {}).items(), timeout)

    def _send(self, number: int) -> None:
        """Signal the agent alone, not its children, unless it has ended."""
        with suppress(FileNotFoundError, ProcessLookupError):
            process = os.open(self._host_proc / str(self.pid), os.O_DIRECTORY)
            try:
                signal.pidfd_send_signal(process, number)
            finally:
                os.close(process)

    def kill(self, number: int = signal.SIGKILL) -> Result:
        """The exit code tells whether it had ended before."""
        self._send(number)
        return self.wait(code=None)

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """For a fault that takes longer to set up than a step takes to run."""
        self._send(signal.SIGSTOP)
        yield
        with suppress(ProcessLookupError):
            os.killpg(self._child.pid, signal.SIGCONT)  # nsenter stops along with its child

    @property
    def _status(self) -> Path:
        return self._host_proc / str(self.pid) / "status"


def lab_command(*args: str, timeout: float = 7200) -> Result:
    """It may compile several releases of Kubernetes, or wait while another lab does."""
    return Process([LAB_COMMAND, *args]).wait(timeout=timeout)
