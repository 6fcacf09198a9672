"""Times the prologue of a job's first node for ever more hosts, and counts the clients that it starts.

The clients are scripts that answer at once, so the times leave out the server's work.
"""

from contextlib import closing

from harness.guest import FIRST, Guest
from harness.machine import Machine
from harness.node import Node
from harness.wide_job import DIRECTORY, PROLOGUE, WideJob

HOSTS = 1, 1_000, 10_000
ROUNDS = 5


def time_prologue(job: WideJob) -> tuple[int, int]:
    """Returns the microseconds of one prologue, and its number of clients."""
    calls_before = len(job.calls())
    script = f"start=${{EPOCHREALTIME/./}}; cpusetctl {PROLOGUE}; echo $((${{EPOCHREALTIME/./}} - start))"
    job.node.guest.write("/vm/time-wide", script)
    microseconds = int(job.node.run("bash -e /vm/time-wide").stdout)
    clients = len(job.calls()) - calls_before
    job.epilogue()
    return microseconds, clients


def main() -> None:
    print(f"{'mode':<7}{'hosts':>7}{'ms':>7}{'against one host':>18}{'clients':>9}")
    with closing(Guest(Machine("v2"))) as guest:
        node = Node(guest, FIRST)
        for mode in "exact", "align":
            node.configure(pbs_bin=DIRECTORY, mode=mode)
            times = []
            for hosts in HOSTS:
                job = WideJob(node, hosts)
                best, clients = min(time_prologue(job) for _ in range(ROUNDS))
                times.append(best)
                print(f"{mode:<7}{hosts:>7}{best / 1000:>7.0f}{best / times[0]:>18.1f}{clients:>9}")


if __name__ == "__main__":
    main()
