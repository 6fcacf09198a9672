"""Seeded starts, ends, reruns and kills through the hooks' commands, checked against the kernel."""

import random
from collections import Counter
from dataclasses import dataclass, field

from .guest import UIDS, USER, wait_for
from .node import Node

JOBS = "/vm/storm/mom_priv/jobs"
STARTER = "/usr/libexec/cpusetctl/cpusetctl-starter"


def numbers(text: str) -> set[int]:
    ranges = [item.split("-") for item in text.split(",")]
    return {number for ends in ranges for number in range(int(ends[0]), int(ends[-1]) + 1)}


@dataclass
class Running:
    slots: set[int]
    cpus: set[int]
    tasks: list[int] = field(default_factory=list)


class Storm:
    def __init__(self, node: Node, seed: int) -> None:
        self.node, self.guest = node, node.guest
        self.random = random.Random(seed)
        self.jobs: dict[str, Running] = {}
        self.counts: Counter[str] = Counter()
        self.guest.run(f"mkdir -p {JOBS}")

    def run(self, steps: int) -> None:
        for number in range(steps):
            free = set(range(self.guest.machine.cpus)).difference(*(job.slots for job in self.jobs.values()))
            chosen = self.random.choice(sorted(self.jobs)) if self.jobs else None
            step = self.random.choice(
                ["start"] * 4 * bool(free) + ["end", "end", "end", "rerun", "task"] * bool(chosen)
            )
            self.counts[step] += 1
            if step == "start" or chosen is None:
                self.start(f"{number}.tg036", free)
            elif step == "rerun":
                self.start(chosen, free | self.jobs[chosen].slots)
            elif step == "end":
                self.end(chosen)
            else:
                self.spawn(chosen)
            self.check()
        for job in sorted(self.jobs):
            self.end(job)
        self.check()
        assert self.guest.glob("/run/cpusetctl/*/*") == self.guest.glob("/run/cpusetctl/*/.*") == []
        self.guest.run("rm -r /vm/storm")

    def hook(self, arguments: str) -> None:
        """One call in four is first killed at a random moment. As a sister's, none publishes."""
        command = f"cpusetctl {arguments}"
        if self.random.random() < 0.25:
            delay = self.random.uniform(0.001, 0.08)
            killed = self.guest.run(f"PBS_NODENUM=1 timeout -s KILL {delay:.3f} {command}", check=False)
            self.counts["killed"] += killed.status != 0
        self.guest.run(f"PBS_NODENUM=1 exec {command}")

    def start(self, job: str, free: set[int]) -> None:
        slots = set(self.random.sample(sorted(free), self.random.randint(1, min(6, len(free)))))
        mode = self.random.choice(["exact", "align"])
        self.node.configure(mode=mode, publish=True)
        exec_host = f"<exec_host>tg036/{','.join(map(str, slots))}</exec_host>"
        owner = f"<execution_uid>{UIDS[USER]}</execution_uid>"
        self.guest.write(f"{JOBS}/{job}.JB", f"<job><jobid>{job}</jobid>{owner}{exec_host}</job>")
        self.jobs.pop(job, None)
        held = set().union(*(other.cpus for other in self.jobs.values()))

        self.hook(f"prologue {job} {USER} {USER} name '' batch '' {JOBS}/{job}.SC")

        cpus, mems = map(numbers, self.node.cpuset(job))
        assert len(cpus) == len(slots) and not cpus & held, (job, slots, cpus, held)
        assert mode == "align" or slots - held <= cpus, (job, slots, cpus, held)
        assert mems == {cpu // self.guest.machine.cores for cpu in cpus}
        self.jobs[job] = Running(slots, cpus)

    def end(self, job: str) -> None:
        self.hook(f"epilogue {job}")
        del self.jobs[job]

    def spawn(self, job: str) -> None:
        task = self.guest.run(f"PBS_JOBID={job} {STARTER} sh -c 'sleep 100000 & echo $!'", user=USER)
        pid = int(task.stdout)
        # In the middle of its exec a process has no command line, and isn't listed.
        wait_for("the task", lambda: self.guest.processes().get(pid) == "sleep 100000")
        self.jobs[job].tasks.append(pid)

    def check(self) -> None:
        assert self.node.cpusets() == self.node.records() == sorted(self.jobs)
        assert set(self.guest.processes()) == {pid for job in self.jobs.values() for pid in job.tasks}
        for name, job in self.jobs.items():
            assert numbers(self.node.cpuset(name).cpus) == job.cpus, name
            assert all(numbers(self.node.placement(pid).cpus) == job.cpus for pid in job.tasks), name
