"""A running guest, and the channel to `guest/agent.py` inside it."""

import json
import shlex
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from . import initramfs, qemu
from .kernel import kernel_for
from .machine import KINDS, Machine

FIRST, SISTER = "tg036", "tg037"
USER, OTHER_USER = "user1", "user2"
UIDS = {USER: 2001, OTHER_USER: 2002}
# Seconds. Only a hang should reach it, even on a busy host.
TIME_LIMIT = 60.0

T = TypeVar("T")


class GuestLost(Exception):
    """The guest has crashed or hangs."""


@dataclass(frozen=True)
class Result:
    status: int
    stdout: str
    stderr: str

    def json(self) -> Any:
        return json.loads(self.stdout)


@dataclass(frozen=True)
class Link:
    """One end of a pair of datagram sockets, and the last part of the address that the guest takes on it."""

    end: socket.socket
    host_number: int


def wait_for(what: str, probe: Callable[[], T | None], limit: float = TIME_LIMIT) -> T:
    """Returns the first true value of `probe`."""
    deadline = time.monotonic() + limit
    pause = 0.05
    while not (value := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {limit:.0f} s for {what}")
        # Probes take the emulator's time from what they wait for.
        time.sleep(pause)
        pause = min(pause * 1.5, 0.3)
    return value


class Guest:
    """One kernel that plays two hosts: SISTER has its own name, network, /etc, /run and /tmp.

    With a `link` it is one host only, and the other is the guest at the link's far end.
    """

    def __init__(self, machine: Machine, link: Link | None = None) -> None:
        self.machine = machine
        self.kind = KINDS[machine.kind]
        self.lost = False
        kernel = kernel_for(machine)
        self._scratch = tempfile.TemporaryDirectory(prefix="cpusetctl-vm-")
        scratch = Path(self._scratch.name)
        self._console = scratch / "console"
        image = initramfs.build(kernel, scratch, machine.architecture)
        self._socket, theirs = socket.socketpair()
        self._replies = self._socket.makefile("rb")
        with theirs:
            command = qemu.command(machine, kernel, image, self._console, theirs.fileno())
            descriptors = [theirs.fileno()]
            if link:
                command += qemu.link(link.end.fileno(), link.host_number)
                descriptors.append(link.end.fileno())
            self._qemu = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=descriptors)
        try:
            self._receive(2 * TIME_LIMIT)
            if link:
                self.load_modules("link")
                address = f"ip address add 10.0.0.{link.host_number}/24 dev eth0"
                self.run(f"ip link set lo up && {address} && ip link set eth0 up")
            else:
                self._sister_pid = int(self.run("/vm/make-sister").stdout)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._qemu.kill()
        self._qemu.wait()
        self._replies.close()
        self._socket.close()
        self._scratch.cleanup()

    def run(
        self,
        command: str,
        *,
        user: str = "root",
        host: str = FIRST,
        check: bool = True,
        limit: float = TIME_LIMIT,
    ) -> Result:
        """Runs a shell command in the user's home. What it starts in the background lives on."""
        home = "/" if user == "root" else f"/vm/home/{user}"
        argv = ["/bin/sh", "-c", f"cd {home}; {command}"]
        if user != "root":
            argv = ["/usr/bin/setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups", *argv]
        if host == SISTER:
            argv = [*self._enter_sister(), *argv]
        environment = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "HOME": home, "USER": user, "LOGNAME": user}
        status, stdout, stderr = self._call("run", argv, environment, limit, limit=limit)
        if status is None:
            raise TimeoutError(f"`{command}` still ran after {limit:.0f} s\n{stdout}{stderr}")
        if check and status != 0:
            raise RuntimeError(f"`{command}` ended with status {status}\n{stdout}{stderr}")
        return Result(status, stdout, stderr)

    def run_on_both(self, first: str, sister: str) -> None:
        """Runs a command on each host, at the same time."""
        there = shlex.join([*self._enter_sister(), "sh", "-c", sister])
        self.run(f"{there} & {first}; status=$?; wait $! && exit $status")

    def spawn(self, command: str, *, user: str = "root", host: str = FIRST) -> int:
        """Starts a shell command in a session of its own, and returns its pid."""
        started = self.run(f"setsid sh -c {shlex.quote(command)} & echo $!", user=user, host=host)
        return int(started.stdout.split()[0])

    def copy_in(self, program: str, target: str) -> None:
        """Installs a program of the host's, for anyone to run. The channel carries only text."""
        self.write(f"{target}.hex", Path(program).read_bytes().hex())
        self.run(f"busybox xxd -r -p {target}.hex >{target}; chmod a+rx {target}")

    def load_modules(self, purpose: str) -> None:
        """Those of `SPARE_MODULES` that aren't loaded yet."""
        self.run(f"for module in /vm/modules/{purpose}/*; do busybox insmod $module; done", check=False)

    # These start no process, which is what costs time under emulation.

    def read(self, path: str, *, host: str = FIRST) -> str | None:
        """Returns None if there is no such file."""
        text: str | None = self._call("read", self._root(host) + path)
        return text

    def write(self, path: str, text: str, *, mode: int = 0o644, host: str = FIRST) -> None:
        self._call("write", self._root(host) + path, text, mode)

    def glob(self, pattern: str, *, host: str = FIRST) -> list[str]:
        root = self._root(host)
        return sorted(path.removeprefix(root) for path in self._call("glob", root + pattern))

    def remove(self, *patterns: str, host: str = FIRST) -> None:
        """With all that is below."""
        self._call("remove", [self._root(host) + pattern for pattern in patterns])

    def describe(self, *patterns: str) -> list[list[object]]:
        """It changes when any of the files is added, removed or changed in any way."""
        return list(self._call("describe", patterns))

    def processes(self) -> dict[int, str]:
        """The command lines of the ordinary users' live processes, by pid."""
        return dict(self._call("processes", list(UIDS.values())))

    def pid_of(self, command: str) -> int:
        """Waits until an ordinary user has a process with this command line."""
        return wait_for(command, lambda: [pid for pid, line in self.processes().items() if line == command])[
            0
        ]

    def syslog(self, *, clear: bool = False) -> str:
        """What both hosts have sent to /dev/log."""
        return str(self._call("syslog", clear))

    def _enter_sister(self) -> list[str]:
        return ["/usr/bin/nsenter", f"--target={self._sister_pid}", "--mount", "--uts", "--net"]

    def _root(self, host: str) -> str:
        return f"/proc/{self._sister_pid}/root" if host == SISTER else ""

    def _call(self, *request: object, limit: float = 0) -> Any:
        if self.lost:
            raise GuestLost("the guest was lost earlier")
        self.lost = True
        self._socket.sendall(json.dumps(request).encode() + b"\n")
        reply = self._receive(limit + TIME_LIMIT)
        if "error" in reply:
            raise OSError(reply["error"])
        return reply["value"]

    def _receive(self, limit: float) -> Any:
        self._socket.settimeout(limit)
        # Stays set on any way out but a whole reply, or the next call would get this one's.
        self.lost = True
        try:
            reply = json.loads(self._replies.readline())
        except (OSError, ValueError) as error:
            console = self._console.read_text(errors="replace") if self._console.exists() else ""
            raise GuestLost(f"the guest doesn't answer; its console ends:\n{console[-4000:]}") from error
        self.lost = False
        return reply
