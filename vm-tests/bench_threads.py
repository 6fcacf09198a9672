"""How the time of each command that looks at a job grows with the job's threads.

Usage: `bench_threads.py THREADS [SMALL LARGE]`, where THREADS is built from `tests/bench/threads.c`.

One job runs first SMALL and then LARGE sleeping threads in one process. The status is 1 if the time of
a command grows more than one and a half times as fast as the threads.
"""

import sys
import time
from contextlib import closing

from harness.cluster import Cluster
from harness.guest import Guest, wait_for
from harness.job import Job
from harness.machine import Machine
from harness.testbed import Testbed

COMMANDS = ["show JOB", "show --load JOB", "show", "audit", "report", "reconcile"]
SIZES = 2_000, 16_000
ROUNDS = 3
SLACK = 1.5
# Seconds.
TIME_LIMIT = 1200


def shortest_time(guest: Guest, command: str) -> float:
    times = []
    for _ in range(ROUNDS):
        began = time.monotonic()
        guest.run(f"cpusetctl {command} >/dev/null", limit=TIME_LIMIT)
        times.append(time.monotonic() - began)
    return min(times)


def measure(cluster: Cluster, job: Job, threads: int) -> list[float]:
    """Seconds, in the order of COMMANDS."""
    guest = cluster.guest
    pid = int(job.run(f"/vm/threads {threads} & echo $!").stdout)

    def status() -> str:
        return guest.read(f"/proc/{pid}/status") or ""

    def have_started() -> bool:
        if not status():
            raise RuntimeError(f"the guest has no room for {threads} threads")
        return f"Threads:\t{threads}\n" in status()

    wait_for("the threads to start", have_started, TIME_LIMIT)
    times = [shortest_time(guest, command.replace("JOB", job.id)) for command in COMMANDS]
    guest.run(f"kill {pid}")
    wait_for("the threads to end", lambda: "Threads:\t1\n" in status() or not status(), TIME_LIMIT)
    return times


def main() -> int:
    small, large = [int(size) for size in sys.argv[2:]] or SIZES
    testbed = Testbed(Machine("v2", cores=2, megabytes_per_socket=1536))
    with closing(testbed.guest) as guest:
        guest.copy_in(sys.argv[1], "/vm/threads")
        guest.write("/proc/sys/kernel/threads-max", str(4 * large))
        cluster = testbed.cluster()
        cluster.ensure_setup()
        job = cluster.start("tg036:ppn=2")
        # The kernel has set each user's limit by the guest's memory.
        guest.run(f"prlimit --nproc=unlimited --pid {int(job.run('echo $$').stdout)}")
        columns = [measure(cluster, job, threads) for threads in (small, large)]
    print(f"{'threads':<16}{small:>9}{large:>9}{large / small:>7.1f}")
    for command, few, many in zip(COMMANDS, *columns, strict=True):
        print(f"{command:<16}{few:>8.2f}s{many:>8.2f}s{many / few:>7.1f}")
    return int(any(many / few > SLACK * large / small for few, many in zip(*columns, strict=True)))


if __name__ == "__main__":
    sys.exit(main())
