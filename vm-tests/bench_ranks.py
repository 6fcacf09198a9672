"""Where the ranks of a hybrid program land, with `cpusetctl bind` and with each launcher's own binding.

Usage: `bench_ranks.py BOUND`, where BOUND is built from `tests/bench/bound.c`. It prints the counts for each
case, and then their sums for whole and for partial nodes.
"""

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache
from math import ceil
from pathlib import Path
from typing import NamedTuple

from harness import qemu
from harness.by_hand import create_job, in_job
from harness.guest import FIRST, Guest
from harness.machine import Machine
from harness.node import Node

# Two NUMA nodes, each with two L3 caches of 4 cores. QEMU gives each die a cache. Core N has the CPUs 2N and
# 2N+1.
MACHINE = Machine("v2", cores=8, threads=2, qemu_args=("-smp", "dies=2,cores=4"))
# The name of each job, its CPUs, and the numbers of ranks to start in it. The comments count the job's cores
# in each cache, with a bar between the NUMA nodes.
JOBS = [
    ("whole", "0-31", (2, 3, 4, 6, 8)),  # 4 4 | 4 4
    ("uneven", "8-31", (2, 3, 4)),  # 0 4 | 4 4
    ("shifted", "4-23", (2, 3, 5)),  # 2 4 | 4 0
    ("fragmented", "2-7,12-21,24-31", (2, 4, 5)),  # 3 2 | 3 4
]
OPEN_MPI, MPICH = "mpirun.openmpi", "mpiexec.mpich"
# The flags with which a launcher can give each rank `{cores}` cores. Each case goes to the best of them.
# Open MPI refuses those that don't fit the job.
FLAGS = {
    OPEN_MPI: [
        "--map-by slot:PE={cores}",
        "--map-by numa:PE={cores}",
        "--map-by l3cache:PE={cores}",
        "--map-by l3cache:span,PE={cores}",
        "--map-by numa:span,PE={cores}",
        "--map-by ppr:{per_node}:numa:PE={cores}",
        "--map-by ppr:{per_cache}:l3cache:PE={cores}",
        "--map-by numa --bind-to numa",
        "--map-by l3cache --bind-to l3cache",
    ],
    MPICH: [
        "-bind-to core:{cores}",
        "-bind-to numa",
        "-bind-to l3cache",
        "-map-by numa -bind-to core:{cores}",
        "-map-by l3cache -bind-to core:{cores}",
        "-map-by core:{one_more} -bind-to core:{cores}",
    ],
}
BIND_THREADS = "OMP_PLACES=cores OMP_PROC_BIND=close"


class Counts(NamedTuple):
    # Cores on which several ranks may run.
    shared: int
    # Ranks that may run on several NUMA nodes, and in several L3 caches.
    across_nodes: int
    across_caches: int
    # The job's cores, less the smallest rank's cores times the ranks. A parallel program runs at the pace of
    # its smallest rank, so it gains nothing from these.
    wasted: float
    # The job's cores on which no rank may run.
    idle: int
    remote_pages: int
    pages: int


@dataclass(frozen=True)
class Place:
    """What the kernel says of one CPU."""

    core: str
    cache: str
    node: str


def read_places(guest: Guest) -> dict[int, Place]:
    def place(directory: str) -> Place:
        core = guest.read(f"{directory}/topology/core_cpus_list")
        l3_cache = guest.read(f"{directory}/cache/index3/shared_cpu_list")
        [node] = guest.glob(f"{directory}/node*")
        assert core and l3_cache
        return Place(core, l3_cache, Path(node).name)

    places = {cpu: place(f"/sys/devices/system/cpu/cpu{cpu}") for cpu in range(guest.machine.cpus)}
    if len({place.cache for place in places.values()}) != 4:
        raise RuntimeError("this QEMU doesn't give each die an L3 cache of its own")
    return places


@dataclass(frozen=True)
class Case:
    places: dict[int, Place]
    job: str
    cores: int
    ranks: int

    def count(self, output: str) -> Counts:
        """Counts what the threads of `bound` have printed."""
        lines = [[int(word) for word in line.split()] for line in output.splitlines()]
        threads = Counter(line[3] for line in lines)
        cores_of: dict[int, set[Place]] = defaultdict(set)
        for _, _, _, pid, *cpus in lines:
            cores_of[pid].update(self.places[cpu] for cpu in cpus)
        if len(cores_of) != self.ranks:
            raise RuntimeError(f"{len(cores_of)} of {self.ranks} ranks have reported:\n{output}")
        ranks_on = Counter(core for cores in cores_of.values() for core in cores)
        # A rank has its part of a shared core, and can't use more cores than it has threads.
        smallest = min(
            min(threads[pid], sum(1 / ranks_on[core] for core in cores_of[pid])) for pid in threads
        )
        return Counts(
            shared=sum(ranks > 1 for ranks in ranks_on.values()),
            across_nodes=sum(len({core.node for core in cores}) > 1 for cores in cores_of.values()),
            across_caches=sum(len({core.cache for core in cores}) > 1 for cores in cores_of.values()),
            wasted=round(self.cores - smallest * self.ranks, 3),
            idle=self.cores - len(ranks_on),
            remote_pages=sum(line[2] for line in lines),
            pages=sum(line[1] for line in lines),
        )

    def smallest_rank(self, counts: Counts) -> float:
        return (self.cores - counts.wasted) / self.ranks


# Runs `bound` behind a launch line. The result is None if the launcher refuses the line.
Launch = Callable[[str], Counts | None]
# A rival's counts in one case, and the launch line that gave them.
Result = tuple[Counts, str]


def best(case: Case, launch: Launch, lines: Iterable[str], cores: int = 1) -> Result:
    """The line with the lowest counts. One that gives each rank `cores` cores beats one that doesn't."""

    def faults(counts: Counts) -> tuple[int, ...]:
        return counts.shared, case.smallest_rank(counts) < cores, counts.across_nodes, counts.across_caches

    results = []
    for line in lines:
        if counts := launch(line):
            results.append((counts, line))
            if not any(faults(counts)):
                break
    if not results:
        raise RuntimeError(f"no line has started {case.ranks} ranks in the {case.job} job")
    return min(results, key=lambda result: (faults(result[0]), result[0].remote_pages))


def compare(node: Node, case: Case) -> dict[str, Result]:
    """A launcher's flags need a number of cores for each rank. They are tried with the most that the job has
    for each, and with as many as `bind` has given."""

    @cache
    def launch(line: str) -> Counts | None:
        # Threads that spin would take the emulator's time from the others.
        result = in_job(node, 1, f"OMP_WAIT_POLICY=passive {line} /vm/bound")
        if result.status:
            print(
                f"refused: {line}: {' '.join(result.stderr.replace('--', '').split()):.80}", file=sys.stderr
            )
            return None
        return case.count(result.stdout)

    starts = {launcher: f"{launcher} -n {case.ranks}" for launcher in FLAGS}
    results = {f"bind, {name}": best(case, launch, [f"{starts[name]} cpusetctl bind"]) for name in FLAGS}
    most = case.cores // case.ranks
    as_bind = round(case.smallest_rank(results[f"bind, {MPICH}"][0]))
    per = {"per_node": ceil(case.ranks / 2), "per_cache": ceil(case.ranks / 4)}
    for launcher, start in starts.items():
        results[f"{launcher}, default"] = best(case, launch, [f"OMP_NUM_THREADS={most} {start}"])
        for name, cores in ("most cores", most), ("bind's cores", as_bind):
            choices = [flags.format(cores=cores, one_more=cores + 1, **per) for flags in FLAGS[launcher]]
            lines = [f"OMP_NUM_THREADS={cores} {BIND_THREADS} {start} {flags}" for flags in choices]
            results[f"{launcher}, {name}"] = best(case, launch, lines, cores)
    return results


class Table:
    """Prints each case's rows at once, and the sums at the end."""

    HEAD = "shared cores  across nodes  across caches  remote pages  idle cores  wasted cores"

    def __init__(self) -> None:
        self.parts: dict[str, list[tuple[Case, dict[str, Result]]]] = defaultdict(list)

    def add(self, case: Case, results: dict[str, Result]) -> None:
        self.parts["whole" if case.job == "whole" else "partial"].append((case, results))
        print(f"\n{f'{case.job}: {case.ranks} ranks, {case.cores} cores':<34}{self.HEAD}")
        for rival, (counts, line) in results.items():
            print(f"{self.row(rival, counts)}  {line.partition(f'-n {case.ranks}')[2]}", flush=True)

    def print_sums(self) -> None:
        for part, cases in self.parts.items():
            ranks, cores = sum(case.ranks for case, _ in cases), sum(case.cores for case, _ in cases)
            print(f"\n{f'all {part}: {ranks} ranks, {cores} cores':<34}{self.HEAD}")
            for rival in cases[0][1]:
                columns = zip(*(results[rival][0] for _, results in cases), strict=True)
                print(self.row(rival, Counts(*map(sum, columns))))

    @staticmethod
    def row(rival: str, counts: Counts) -> str:
        return (
            f"{rival:<34}{counts.shared:12}{counts.across_nodes:14}{counts.across_caches:15}"
            f"{counts.remote_pages / counts.pages:14.0%}{counts.idle:12}{counts.wasted:14.0f}"
        )


def with_load_balancing(machine: Machine) -> Machine:
    """Other guests balance no load, which would leave all of a rival's unbound threads on one CPU."""
    command = qemu.command(machine, Path(), Path(), Path(), 0)
    kernel_args = re.sub(r" isolcpus=\S+", "", command[command.index("-append") + 1])
    return replace(machine, qemu_args=(*machine.qemu_args, "-append", kernel_args))


def count_cores(cpus: str) -> int:
    ranges = [[int(end) for end in part.split("-")] for part in cpus.split(",")]
    return sum(last - first + 1 for first, last in ranges) // MACHINE.threads


def main() -> None:
    table = Table()
    with closing(Guest(with_load_balancing(MACHINE))) as guest:
        guest.copy_in(sys.argv[1], "/vm/bound")
        places, node = read_places(guest), Node(guest, FIRST)
        node.configure(pbs_bin="/vm/none")
        for job, cpus, rank_counts in JOBS:
            create_job(node, "1.s", cpus)
            for ranks in rank_counts:
                case = Case(places, job, count_cores(cpus), ranks)
                table.add(case, compare(node, case))
            node.cpusetctl("destroy 1.s")
    table.print_sums()


if __name__ == "__main__":
    main()
