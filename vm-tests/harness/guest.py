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
# The seconds that a command or a wait may take. Only a hang should take so long, even on a busy host.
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
    """A network cable between two guests, as one of them sees it.

    `end` is its end of a pair of datagram sockets. The guest's address is 10.0.0.`host_number`.
    """

    end: socket.socket
    host_number: int


def wait_for(what: str, probe: Callable[[], T | None], limit: float = TIME_LIMIT) -> T:
    """Calls `probe` until it returns a true value, and returns that value."""
    deadline = time.monotonic() + limit
    pause = 0.05
    while not (value := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {limit:.0f} s for {what}")
        # The pause grows, because each probe takes emulator time away from the thing that is awaited.
        time.sleep(pause)
        pause = min(pause * 1.5, 0.3)
    return value


class Guest:
    """One kernel that plays two hosts: SISTER has its own name, network, /etc, /run and /tmp.

    A guest with a `link` plays one host only. The other host is the guest at the link's far end.
    """

    def __init__(self, machine: Machine, link: Link | None = None) -> None:
        self.machine = machine
        self.kind = KINDS[machine.kind]
        self.lost = False
        kernel = kernel_for(machine)
        self._scratch = tempfile.TemporaryDirectory(prefix="cpusetctl-vm-")
        scratch = Path(self._scratch.name)
        self._console = scratch / "console"
        image = initramfs.build(kernel, scratch, machine)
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
            self._receive((5 if machine.system else 2) * TIME_LIMIT)
            if machine.system:
                self.run("dpkg -i /vm/cpusetctl.deb", limit=2 * TIME_LIMIT)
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
        """Runs a shell command in the user's home. Its background processes keep running afterwards."""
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
        """Copies a program from the host, for anyone to run. The channel carries only text, hence hex."""
        self.write(f"{target}.hex", Path(program).read_bytes().hex())
        self.run(f"busybox xxd -r -p {target}.hex >{target}; chmod a+rx {target}")

    def load_modules(self, purpose: str) -> None:
        """Loads the kernel modules of `SPARE_MODULES[purpose]`. Some of them may be loaded already."""
        self.run(f"for module in /vm/modules/{purpose}/*; do busybox insmod $module; done", check=False)

    # The methods below are much faster than `run`, because starting a process is slow under emulation.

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
        """Removes the files that match, and directories with all their contents."""
        self._call("remove", [self._root(host) + pattern for pattern in patterns])

    def describe(self, *patterns: str) -> list[list[object]]:
        """Returns a value that differs once any matching file has been added, removed or changed."""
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
        # The guest counts as lost until the whole reply is read. After a timeout or a Ctrl-C, the next call
        # would otherwise read this call's reply.
        self.lost = True
        try:
            reply = json.loads(self._replies.readline())
        except (OSError, ValueError) as error:
            console = self._console.read_text(errors="replace") if self._console.exists() else ""
            raise GuestLost(f"the guest doesn't answer; its console ends:\n{console[-4000:]}") from error
        self.lost = False
        return reply
