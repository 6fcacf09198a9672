"""Jobs without PBS: `cpusetctl create` makes a job, and the starter runs its processes.

A function that takes a `number` works on the job `NUMBER.s`, as the fixture `create` names its jobs.
"""

from shlex import quote

from .guest import USER, Guest, Result, wait_for
from .node import Node

STARTER = "/usr/libexec/cpusetctl/cpusetctl-starter"
MB = 1 << 20
JOB = "7.tg036"


def create_job(node: Node, job: str = JOB, slots: str = "2-3", check: bool = True) -> Result:
    return node.cpusetctl(f"create {job} --exec-host tg036/{slots} --user {USER}", check=check)


def start_task(node: Node, command: str = "sleep 1000", job: str = JOB) -> int:
    """Starts a command in the background through the starter, and returns its pid."""
    started = node.run(f"PBS_JOBID={job} {STARTER} sh -c '{command} >/dev/null 2>&1 & echo $!'", user=USER)
    return int(started.stdout)


def sleeper(guest: Guest, prefix: str = "") -> int:
    """Starts a process of USER that is in no job, and returns its pid. `prefix` can be `taskset -c 5`."""
    pid = guest.spawn(f"exec {prefix} sleep 1000", user=USER)
    wait_for("sleep to start", lambda: guest.processes().get(pid) == "sleep 1000")
    return pid


def in_job(node: Node, number: int, command: str, user: str = USER) -> Result:
    return node.run(f"PBS_JOBID={number}.s {STARTER} sh -c {quote(command)}", user=user, check=False)


def touch(megabytes: int) -> str:
    """A shell command that uses this much memory, and then exits."""
    return f"exec dd if=/dev/zero of=/dev/null bs={megabytes}M count=1 iflag=fullblock"


def hold(node: Node, number: int, megabytes: int, prefix: str = "") -> int:
    """Starts a process in the job that keeps this much memory in use. Returns its pid once it has it all."""
    block = f"{prefix} dd if=/dev/zero bs={megabytes}M count=1 iflag=fullblock"
    command = f"mkfifo pipe{number}; PBS_JOBID={number}.s exec {STARTER} {block} 1<>pipe{number}"
    pid = node.guest.spawn(command, user=USER)
    wait_for("the memory", lambda: "pipe_write" in (node.guest.read(f"/proc/{pid}/wchan") or ""))
    return pid
