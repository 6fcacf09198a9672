"""What a rank pays for `bind`, beside `taskset`, when 256 ranks of a job start at once.

Usage: `bench_bind_cost.py [CPUS…]`. Each number is the size of one guest, of whose CPUs the job has all.

Both rivals start `/bin/true`, and take turns. The figure is the time from the first rank's start to the last
one's end, divided by the ranks, in the best round. The status is 1 if `bind` takes over twice as long.
"""

import sys
import time
from contextlib import closing

from harness.by_hand import STARTER
from harness.gpus import COUNT, nvidia_gpus
from harness.guest import USER, Guest
from harness.machine import Machine
from harness.testbed import Testbed

SIZES = 16, 128
RANKS = 256
ROUNDS = 5
MOST = 2.0
# Seconds.
TIME_LIMIT = 600


def seconds_for_all(guest: Guest, job: str, prefix: str) -> float:
    ranks = " ".join(map(str, range(RANKS)))
    rank = f"MPI_LOCALRANKID=$rank {prefix} /bin/true"
    guest.write("/vm/ranks", f"export MPI_LOCALNRANKS={RANKS}\nfor rank in {ranks}; do {rank} & done\nwait\n")
    began = time.monotonic()
    ran = guest.run(f"PBS_JOBID={job} {STARTER} sh /vm/ranks", user=USER, limit=TIME_LIMIT)
    if ran.stderr:
        raise RuntimeError(f"a rank has failed: {ran.stderr}")
    return time.monotonic() - began


def compare(guest: Guest, gpus: int) -> float:
    """Prints a row of the table, and returns its ratio."""
    cpus, job = guest.machine.cpus, "1.s"
    with_gpus = f"--gpus 0-{gpus - 1}" if gpus else ""
    guest.run(f"cpusetctl create {job} --exec-host tg036/0-{cpus - 1} --user {USER} {with_gpus}")
    rivals = f"taskset -c $((rank * {cpus} / {RANKS}))", "cpusetctl bind"
    rounds = [[seconds_for_all(guest, job, rival) for rival in rivals] for _ in range(ROUNDS)]
    guest.run(f"cpusetctl destroy {job}")
    taskset, bind = (1000 * min(times) / RANKS for times in zip(*rounds, strict=True))
    print(f"{cpus:>4}{gpus:>6}{taskset:>8.1f} ms{bind:>8.1f} ms{bind / taskset:>7.2f}", flush=True)
    return float(bind / taskset)


def main() -> int:
    ratios = []
    print(f"CPUs  GPUs{'taskset':>11}{'bind':>11}  ratio")
    for cpus in [int(size) for size in sys.argv[1:]] or SIZES:
        testbed = Testbed(Machine("v2", cores=cpus // 4, threads=2))
        with closing(testbed.guest) as guest:
            testbed.nodes[0].configure(pbs_bin="/vm/none")
            ratios.append(compare(guest, 0))
            with nvidia_gpus(guest):
                ratios.append(compare(guest, COUNT))
    return int(max(ratios) > MOST)


if __name__ == "__main__":
    sys.exit(main())
