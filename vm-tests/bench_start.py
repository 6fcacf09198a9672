"""Times a job's start in one guest. The things that are compared take turns, so they meet the same noise.

`bench_start.py FLOOR` compares cpusetctl with other ways to confine a job. FLOOR is built from
`tests/bench/floor.c`.

`bench_start.py --against TREE` compares the staged tree with another, such as that from before a change.
"""

import statistics
import sys
from collections import defaultdict
from contextlib import closing

from harness.gpus import nvidia_gpus
from harness.guest import Guest
from harness.machine import Machine
from harness.node import STORE

JOBS = "/var/spool/torque/mom_priv/jobs"
SECTIONS = 20, 50, 100, 1000
PROGRAMS = {
    "/usr/bin/cpusetctl": "755",
    "/usr/libexec/cpusetctl/cpusetctl-starter": "755",
    "/usr/libexec/cpusetctl/cpusetctl-join": "4755",
}
COMPARED = {
    "cpusetctl": "create, attach and destroy",
    "cpusetctl_with_limit": "the same with a memory limit",
    "prologue": "a prologue",
    "task": "a task, through the starter",
    "epilogue": "an epilogue",
    "bare_task": "a task without cpusetctl, which shows the noise",
}


def measure(guest: Guest, rounds: int, *names: str) -> dict[str, list[float]]:
    """The milliseconds that each way of `guest/time-starts` takes. An extra round first warms the caches."""
    lines = guest.run(f"/vm/time-starts {rounds + 1} {' '.join(names)}", limit=600).stdout.splitlines()
    times = defaultdict(list)
    for name, microseconds in map(str.split, lines[len(names) :]):
        times[name].append(int(microseconds) / 1000)
    return times


def medians(guest: Guest, rounds: int, *names: str) -> dict[str, float]:
    return {name: statistics.median(values) for name, values in measure(guest, rounds, *names).items()}


def wire(guest: Guest) -> None:
    """Makes a mom's home with cpusetctl's hooks and one job's file, and the settings files to be timed."""
    # Without `pbs_bin`, any PBS clients that the host has installed would be called, and their time counted.
    guest.write("/etc/cpusetctl.toml", 'pbs_bin = "/nowhere"\n')
    guest.write("/etc/limits.toml", 'pbs_bin = "/nowhere"\nlimit_memory = true\n')
    guest.write("/etc/all.toml", 'pbs_bin = "/nowhere"\nlimit_memory = true\nhide_gpus = true\n')
    for count in SECTIONS:
        sections = (f'[node."n{n:04}"]\nslots = "core"\nreserved_cores = 1\n' for n in range(count))
        guest.write(f"/etc/fleet_{count}.toml", "".join([guest.read("/etc/limits.toml") or "", *sections]))
    guest.run(f"mkdir -p {JOBS}; cpusetctl setup")
    guest.write(f"{JOBS}/8.tg036.JB", "<job><jobid>8.tg036</jobid><exec_host>tg036/12-15</exec_host></job>")


def add_jobs(guest: Guest, first: int, last: int) -> None:
    """The jobs all share one slot, as suspended jobs can, because the guest has only 16 slots."""
    create = "cpusetctl create $job.tg036 --exec-host tg036/0 --user user1"
    guest.run(f"for job in $(seq {first} {last}); do {create}; : >{JOBS}/$job.tg036.SC; done", limit=600)


def compare_with_tree(tree: str) -> None:
    with closing(Guest(Machine("v1"))) as guest:
        wire(guest)
        for program, mode in PROGRAMS.items():
            guest.copy_in(tree + program, f"{program}.other")
            guest.run(f"chmod {mode} {program}.other")
        # Each tree gets a store of its own. Otherwise each would replace the other's copy of the topology.
        guest.run(f"mkdir -p {STORE} {STORE}.other")
        paths = " ".join([*PROGRAMS, STORE])
        swap = f"for at in {paths}; do mv $at $at.swap; mv $at.other $at; mv $at.swap $at.other; done"

        ours: dict[str, list[float]] = defaultdict(list)
        theirs: dict[str, list[float]] = defaultdict(list)
        for times in [ours, theirs] * 10:
            for name, values in measure(guest, 5, *COMPARED).items():
                times[name] += values
            guest.run(swap)

    print(f"{'medians of 50, in ms':<52}{'other':>8}{'staged':>8}{'ratio':>7}")
    for name, title in COMPARED.items():
        other, staged = statistics.median(theirs[name]), statistics.median(ours[name])
        print(f"{title:<52}{other:8.1f}{staged:8.1f}{staged / other:7.2f}")


def compare_with_other_ways(floor_program: str) -> None:
    with closing(Guest(Machine("v1"))) as guest:
        guest.copy_in(floor_program, "/vm/floor")
        wire(guest)

        hooks = medians(guest, 30, "prologue", "task", "bare_task", "epilogue")
        # cset takes seconds, so it is in every fifteenth round only.
        ways = medians(guest, 4, *["floor", "cpusetctl", "script"] * 15, "cset")
        print("create, attach and destroy     ms  against the floor  against cpusetctl")
        for name, time in ways.items():
            print(f"{name:<26}{time:7.1f}{time / ways['floor']:19.2f}{time / ways['cpusetctl']:19.2f}")
        floor, ours = medians(guest, 60, "floor_with_limit", "cpusetctl_with_limit").values()
        print(f"With a memory limit, against a floor that sets one too: {ours / floor:.2f} ({ours:.1f} ms)")
        with nvidia_gpus(guest):
            ours, floor = medians(guest, 60, "cpusetctl_with_all", "floor_with_all").values()
        print(f"With GPUs hidden too, by both: {ours / floor:.2f} ({ours:.1f} ms)")
        plain, *fleets = medians(
            guest, 30, "cpusetctl_with_limit", *(f"fleet_{n}" for n in SECTIONS)
        ).values()
        for count, time in zip(SECTIONS, fleets, strict=True):
            print(f"With {count} node sections in the settings, against none: {time / plain:.2f}")
        bare = hooks["bare_task"]
        print(f"\nIn starts of a task that does nothing ({bare:.1f} ms):")
        print(f"a prologue {hooks['prologue'] / bare:.1f}, an epilogue {hooks['epilogue'] / bare:.1f},")
        print(f"the starter and its helper, for each task {hooks['task'] / bare - 1:.1f}")

        costs = []
        for first, last in (101, 125), (126, 350):
            add_jobs(guest, first, last)
            crowded = medians(guest, 15, "prologue", "bare_task", "epilogue")
            costs.append(crowded["prologue"] / crowded["bare_task"])
        print(f"a prologue beside 25 jobs {costs[0]:.1f}, and beside 250 {costs[1]:.1f}")
        resident = guest.run(
            f"/usr/bin/time -f %M cpusetctl prologue 8.tg036 user1 . . . . . {JOBS}/8.tg036.SC"
        )
        print(f"\nA prologue beside 250 jobs has {int(resident.stderr) / 1024:.1f} MB resident.")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--against", other_tree]:
            compare_with_tree(other_tree)
        case [program]:
            compare_with_other_ways(program)
        case _:
            sys.exit(__doc__)
