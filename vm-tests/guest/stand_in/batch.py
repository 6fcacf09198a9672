"""The stand-in server's state, and a job's way from queued to complete."""

import socket
import threading

from model import MOM_PORTS, Job, Node, Refusal, ask_mom, receive, tell_mom

jobs: dict[str, Job] = {}
nodes = {name: Node(name) for name in MOM_PORTS}
# The state that a running job gets when it ends, for the jobs that won't become complete.
next_state: dict[str, str] = {}
allocating = threading.Lock()


def running_on(host: str) -> list[Job]:
    """Slots stay held through the epilogue, but a suspended job holds none."""
    return [job for job in list(jobs.values()) if job.state in "RE" and host in job.hosts]


def allocate(job: Job) -> None:
    """Hands out the lowest free slots."""
    entries: list[tuple[str, list[int]]] = []
    for part in job.nodes.split("+"):
        host, _, ppn = part.partition(":ppn=")
        others = running_on(host)
        taken = [slot for other in others for slot in other.slots_on(host)]
        taken += [slot for name, slots in entries if name == host for slot in slots]
        free = [slot for slot in range(nodes[host].np) if slot not in taken]
        closed = nodes[host].down or (others and any(one.exclusive for one in [job, *others]))
        if closed or len(free) < int(ppn):
            raise Refusal(198, f"Resource temporarily unavailable MSG=cannot allocate node '{host}' {job.id}")
        entries.append((host, free[: int(ppn)]))
    job.slots, job.state = entries, "R"


def run(job: Job) -> None:
    with allocating:
        allocate(job)
    job.start_count += 1
    job.exit_status = None
    threading.Thread(target=_live, args=[job]).start()


def _live(job: Job) -> None:
    first, *sisters = job.hosts
    refused = [host for host in sisters if ask_mom(host, "join", job) != 0]
    if refused:
        for host in refused:
            nodes[host].down = True
        for host in sisters:
            ask_mom(host, "forget", job)
        _settle(job, "Q")
        return

    with tell_mom(first, "start", job) as connection:
        prologue, job.exit_status = _outcome(connection)
    job.state = "E"
    # After a failed prologue the first node's epilogue runs, but not the sisters'.
    for host in sisters:
        if prologue == 0 and ask_mom(host, "leave", job) != 0:
            nodes[host].down = True
        ask_mom(host, "forget", job)
    ask_mom(first, "finish", job)
    ask_mom(first, "forget", job)
    requeue = prologue > 1 and not job.interactive
    _settle(job, next_state.pop(job.id, "Q" if requeue else "C"))


def _outcome(connection: socket.socket) -> tuple[int, int]:
    """Two answers come: the job's process sends the prologue's status, and later the mom the job's."""
    prologue, status = receive(connection), receive(connection)
    return prologue, status if prologue == 0 else -2


def _settle(job: Job, state: str) -> None:
    if state == "Q":
        job.slots = []
    job.state = state


def signal(job: Job, number: int) -> None:
    for host in job.hosts:
        ask_mom(host, "signal", job, number)
