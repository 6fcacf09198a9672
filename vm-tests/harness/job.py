"""A job that runs `guest/job`, and so does what a test tells it."""

import glob
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from shlex import join, quote

from .guest import Guest, Result, wait_for
from .node import Placement

STATUS = "cat /proc/self/status"


@dataclass
class Job:
    guest: Guest = field(repr=False)
    id: str
    user: str
    # The host of each slot, in the order of exec_host.
    vnodes: list[str]
    pbsdsh_path: str = field(repr=False)
    output_directory: str = field(repr=False)

    @property
    def directory(self) -> str:
        return f"/vm/home/{self.user}/jobs/{self.id}"

    def has_started(self) -> bool:
        """Whether the script has ever run."""
        return self.guest.read(f"{self.directory}/first-status") is not None

    def is_listening(self) -> bool:
        return bool(self.guest.glob(glob.escape(f"{self.directory}/requests")))

    def placement(self) -> Placement:
        """The CPUs and memory nodes that the script had when it began."""
        return Placement.of_status(self.guest.read(f"{self.directory}/first-status") or "")

    def task_placement(self, host: str | None = None) -> Placement:
        return Placement.of_status(self.task(STATUS, host))

    def run(self, command: str, *, check: bool = True) -> Result:
        """Runs one line in a subshell of the script. The line's output stays out of the job's output file."""
        directory = quote(self.directory)
        request = f"({command}) >{directory}/out 2>{directory}/err; echo $? >{directory}/replies"
        reply = self.guest.run(f"{self._send(request)}; read -r status <{directory}/replies; echo $status")
        stdout, stderr = (self.guest.read(f"{self.directory}/{name}") or "" for name in ("out", "err"))
        result = Result(int(reply.stdout), stdout, stderr)
        if check and result.status != 0:
            raise RuntimeError(f"in job {self.id}, `{command}` gave {result}")
        return result

    def pbsdsh(self, argv: Sequence[str], host: str | None = None, *, check: bool = True) -> int:
        """Starts one task on `host`, or else on the job's first host. Returns the task's exit status."""
        vnode = self.vnodes.index(host) if host else 0
        complaint = self.run(join([self.pbsdsh_path, "-n", str(vnode), *argv])).stderr
        # pbsdsh exits 0 whatever its tasks do.
        failure = re.search(r"exit status (\d+)", complaint)
        if complaint and (check or not failure):
            raise RuntimeError(f"in job {self.id}, the task {argv} failed: {complaint}")
        return int(failure[1]) if failure else 0

    def task(self, command: str, host: str | None = None) -> str:
        """Runs a shell command as a task, and returns its output."""
        output = f"{self.directory}/task"
        self.pbsdsh(["/bin/sh", "-c", f"exec >{quote(output)} 2>&1; {command}"], host)
        return self.guest.read(output) or ""

    def use_memory(self, megabytes: int) -> int:
        """Starts a process that keeps this much memory. Returns its pid once it has it all, or is dead."""
        # dd fills its whole block first, and then waits for ever to write it to a pipe that nobody reads.
        hold = f"dd if=/dev/zero bs={megabytes}M count=1 iflag=fullblock 1<>pipe"
        start = f"test -p pipe || mkfifo pipe; {hold} 2>/dev/null & echo $!"
        pid = int(self.run(f"cd {quote(self.directory)}; {start}").stdout)

        def is_settled() -> bool:
            status = self.guest.read(f"/proc/{pid}/status") or ""
            touched = [int(size) for size in re.findall(r"(?:RssAnon|VmSwap):\s*(\d+)", status)]
            # The kernel's count of resident memory lags by a few pages, so 2 MB less is enough.
            return not touched or sum(touched) >= (megabytes - 2) << 10 and "State:\tS" in status

        wait_for(f"{megabytes} MB to be touched", is_settled)
        return pid

    def exit_after(self, command: str) -> None:
        """Has the script run one last line and exit. It doesn't wait, as the line can kill the script."""
        self.guest.run(self._send(f"{command}; exit"))

    def tell_to_exit(self, status: int = 0) -> None:
        self.guest.run(self._send(f"exit {status}"))

    def output(self) -> str | None:
        """Standard output and error, once the mom has delivered them."""
        paths = self.guest.glob(f"{self.output_directory}/*")
        return "".join(self.guest.read(path) or "" for path in paths) if paths else None

    def notices(self) -> list[str]:
        """Waits for the job's output, and returns the lines that cpusetctl has added to it."""
        return re.findall(r"^cpusetctl.*", wait_for("the job's output", self.output), re.MULTILINE)

    def _send(self, request: str) -> str:
        return f"printf '%s\\n' {quote(request)} >{quote(self.directory)}/requests"
