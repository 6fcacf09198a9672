"""Jobs without PBS: `create` makes job N.s, and the starter runs its processes."""

from shlex import quote

from .guest import USER, Result, wait_for
from .node import Node

STARTER = "/usr/libexec/cpusetctl/cpusetctl-starter"
MB = 1 << 20


def in_job(node: Node, number: int, command: str, user: str = USER) -> Result:
    return node.run(f"PBS_JOBID={number}.s {STARTER} sh -c {quote(command)}", user=user, check=False)


def touch(megabytes: int) -> str:
    return f"exec dd if=/dev/zero of=/dev/null bs={megabytes}M count=1 iflag=fullblock"


def hold(node: Node, number: int, megabytes: int, prefix: str = "") -> int:
    """Returns the pid of a process of that job that has touched so much, and keeps it."""
    block = f"{prefix} dd if=/dev/zero bs={megabytes}M count=1 iflag=fullblock"
    command = f"mkfifo pipe{number}; PBS_JOBID={number}.s exec {STARTER} {block} 1<>pipe{number}"
    pid = node.guest.spawn(command, user=USER)
    wait_for("the memory", lambda: "pipe_write" in (node.guest.read(f"/proc/{pid}/wchan") or ""))
    return pid
