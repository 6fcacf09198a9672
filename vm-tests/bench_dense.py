"""Times `health` and `report` beside 250 jobs, against beside one. pbs_mom waits for both.

`bench_dense.py TREE` times another staged tree too, such as that from before a change.

The two nodes are in one guest, each with a store and a parent cpuset of its own, and they take turns.
"""

import statistics
import sys
from collections import defaultdict
from contextlib import closing

from harness.guest import Guest
from harness.machine import Machine
from harness.node import STORE

JOBS = 1, 250
ROUNDS = 40
COMMANDS = "health", "report"


def make_node(guest: Guest, jobs: int) -> None:
    """The jobs all share one slot, as suspended jobs can, because the guest has only 16 slots."""
    guest.write(f"/etc/{jobs}.toml", f'pbs_bin = "/nowhere"\ncgroup_parent = "node{jobs}"\n')
    create = f"cpusetctl --config /etc/{jobs}.toml create $job.tg036 --exec-host tg036/0 --user user1"
    guest.run(f"for job in $(seq {jobs}); do {create}; done; mv {STORE} {STORE}.{jobs}", limit=900)


def measure(guest: Guest, programs: list[str]) -> dict[tuple[str, str, int], float]:
    """The lower quartile of the milliseconds of each program's commands, beside each number of jobs."""
    script = f"""
        for round in $(seq {ROUNDS}); do for jobs in {" ".join(map(str, JOBS))}; do
            mv {STORE}.$jobs {STORE}
            for program in {" ".join(programs)}; do for command in {" ".join(COMMANDS)}; do
                start=${{EPOCHREALTIME/./}}
                said=$($program --config /etc/$jobs.toml $command)
                echo $program $command $jobs $((${{EPOCHREALTIME/./}} - start))
                # What a command has left to a child must not slow the next one.
                while pgrep ^cpusetctl >/dev/null; do :; done
            done; done
            mv {STORE} {STORE}.$jobs
        done; done"""
    guest.write("/vm/time-dense", script)
    times = defaultdict(list)
    for line in guest.run("bash -e /vm/time-dense", limit=900).stdout.splitlines():
        program, command, jobs, microseconds = line.split()
        times[program, command, int(jobs)].append(int(microseconds) / 1000)
    return {key: statistics.quantiles(values)[0] for key, values in times.items()}


def main(other_trees: list[str]) -> None:
    few, many = JOBS
    print(f"{'lower quartiles, in ms':<44}{f'{few} job':>8}{f'{many} jobs':>10}{'ratio':>7}")
    for kind in "v1", "v2":
        with closing(Guest(Machine(kind))) as guest:
            programs = {"/usr/bin/cpusetctl": "staged"}
            for number, tree in enumerate(other_trees):
                guest.copy_in(f"{tree}/usr/bin/cpusetctl", f"/usr/bin/cpusetctl{number}")
                programs[f"/usr/bin/cpusetctl{number}"] = tree
            for jobs in JOBS:
                make_node(guest, jobs)
            times = measure(guest, list(programs))
        for program, name in programs.items():
            for command in COMMANDS:
                alone, crowded = times[program, command, few], times[program, command, many]
                print(f"{f'{kind}, {command}, {name}':<44}{alone:8.1f}{crowded:10.1f}{crowded / alone:7.1f}")


if __name__ == "__main__":
    main(sys.argv[1:])
