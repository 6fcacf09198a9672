"""The storm: random events in jobs' lives, sent to the commands that a mom's hooks call.

All six promises are checked after each event. The same seed gives the same events.
"""

import random
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from . import gpus
from .by_hand import STARTER
from .guest import USER, Result, wait_for
from .job import STATUS
from .node import Node, Placement, record_path
from .storm_promises import Promises
from .storm_server import HOME, SCRIPTS, Server, StormJob, numbers

PROGRAMS = "usr/bin/cpusetctl usr/libexec/cpusetctl"
# These settings are drawn anew whenever the settings are written.
SWITCHES = "gpu_usage", "cuda_uuids", "allow_swap", "remove_leftovers", "show_other_users"
BROKEN_CLIENTS = "exit 111", "exit 153", "exit 0", "echo '<Data><Job>'; exit", "kill -SEGV $$", "exec sleep 9"


class Storm:
    """The node's guest must have the GPUs of `gpus.py`."""

    def __init__(self, node: Node, seed: int) -> None:
        self.node, self.guest = node, node.guest
        self.random = random.Random(seed)
        self.server = Server(self.guest)
        self.promises = Promises(node, self.server)
        self.counts: Counter[str] = Counter()
        self.is_upgraded = True
        self.clock_step = 0
        self.configure()

    def run(self, steps: int) -> None:
        """A kind of event that hasn't happened yet is taken as soon as it is possible. Others are drawn."""
        for _ in range(steps):
            events = self.possible_events()
            new = [event for event in events if not self.counts[event.__name__]]
            [event] = new[:1] or self.random.choices(list(events), list(events.values()))
            self.counts[event.__name__] += 1
            event()
            assert not (broken := self.promises.broken()), (event.__name__, self.counts, broken)

    def run_earlier_release(self, tree: Path, steps: int) -> None:
        """Runs some steps with the release in `tree`, and then upgrades while that release's jobs run."""
        self.guest.run(f"tar -cf {HOME}/ours.tar {PROGRAMS} && tar -cC {tree} {PROGRAMS} | tar -xp")
        self.is_upgraded = False
        try:
            self.configure()
            self.run(steps)
        finally:
            self.guest.run(f"tar -xpf {HOME}/ours.tar")
            self.is_upgraded = True
        self.configure()

    def finish(self) -> None:
        for job in list(self.server.jobs.values()):
            self.stop(job)
        assert not (broken := self.promises.broken()), broken
        assert not (left := self.node.files_of_jobs()), left

    def close(self) -> None:
        self.guest.run(f"date -s @$(($(date +%s) - ({self.clock_step})))")
        self.guest.remove(HOME)

    def possible_events(self) -> dict[Callable[[], None], int]:
        """The events that can happen now, each with its weight in the draw."""
        running, free = bool(self.server.running()), bool(self.free_slots())
        is_lending = len(self.server.jobs) - len(self.server.running()) < 2
        weights = {
            self.start: 32 * free,
            self.task: 16 * running,
            self.rerun: 6 * running,
            self.suspend: 3 * running * is_lending,
            self.resume: 10 * bool(self.resumable()),
            self.end: 27 * bool(self.server.jobs),
            self.step_clock: 1,
        }
        if self.is_upgraded:
            weights |= {
                self.outgrow_limit: 3 * any(job.is_limited for job in self.server.running()),
                self.lose_state: 2 * running,
                self.break_clients: 1 * free,
                self.replug_cpu: 1,
                self.check_health: 2,
                self.observe: 2 * free,
                self.bind_rank: 2 * running,
                self.fork_too_much: 1 * any(job.max_processes for job in self.server.running()),
            }
        return {event: weight for event, weight in weights.items() if weight}

    # The events.

    def start(self) -> None:
        self.place(self.new_job(self.new_id(), self.free_slots()))

    def rerun(self) -> None:
        """Starts a running job again, as if the epilogue of its earlier run had never come."""
        earlier = self.any_running()
        self.note_end(earlier)
        self.place(self.new_job(earlier.id, self.free_slots() | earlier.slots))

    def end(self) -> None:
        self.stop(self.random.choice(list(self.server.jobs.values())))

    def task(self) -> None:
        job = self.any_running()
        openable = gpus.OPENABLE if job.hides_gpus and not job.tasks else "true"
        *minors, last = self.in_job(job, f"{openable}; sleep 100000 & echo $!").stdout.split()
        assert openable == "true" or set(map(int, minors)) == job.gpus | {255}, (job, minors)
        # In the middle of its exec a process has no command line, and isn't listed.
        wait_for("the task", lambda: self.guest.processes().get(int(last)) == "sleep 100000")
        job.tasks.append(int(last))

    def suspend(self) -> None:
        job = self.any_running()
        job.is_suspended = True
        self.server.update(job)

    def resume(self) -> None:
        job = self.random.choice(self.resumable())
        job.is_suspended = False
        self.server.update(job)

    def outgrow_limit(self) -> None:
        job = self.random.choice([job for job in self.server.running() if job.is_limited])
        assert self.in_job(job, "exec busybox dd if=/dev/zero of=/dev/null bs=64M count=1").status != 0, job
        told = self.stop(job, may_be_killed=False).stdout
        assert told.startswith(f"cpusetctl: job {job.id}: the kernel killed"), (job, told)

    def fork_too_much(self) -> None:
        job = self.random.choice([job for job in self.server.running() if job.max_processes])
        forks = f"for each in $(busybox seq {job.max_processes}); do busybox sleep 1000 & done; exit 0"
        assert self.in_job(job, forks).status != 0, job
        told = self.stop(job, may_be_killed=False).stdout
        assert f"cpusetctl: job {job.id}: " in told and str(job.max_processes) in told, (job, told)

    def bind_rank(self) -> None:
        job = self.any_running()
        rank = self.in_job(job, f"exec cpusetctl bind --rank 0 --of {len(job.cpus)} {STATUS}")
        cpus = numbers(Placement.of_status(rank.stdout).cpus)
        assert len(cpus) == 1 and cpus <= job.cpus, (job, rank)

    def observe(self) -> None:
        """Runs a whole job in observe mode, beside the confined jobs."""
        job = self.new_job(self.new_id(), self.free_slots())
        self.configure(mode="observe")
        self.server.update(job)
        self.call(self.prologue(job))
        assert self.node.record(job.id)["forecast"]["threads"] == len(job.slots), job
        self.stop(job)
        self.configure()

    def check_health(self) -> None:
        """This also samples the jobs' memory and GPUs."""
        self.guest.run("exec cpusetctl health", check=False)

    def lose_state(self) -> None:
        job = self.any_running()
        damage: list[Callable[[], object]] = [
            lambda: self.guest.run(f"rm {record_path(job.id)}"),
            lambda: self.guest.run(f"truncate -s 40 {record_path(job.id)}"),
            self.node.lose_notes_on_node,
        ]
        # `lose_ticket` edits the job's record, and knows only the current version of that.
        if not job.is_from_earlier_release:
            damage.append(lambda: self.node.lose_ticket(job.id))
        self.random.choice(damage)()
        self.call("reconcile")

    def break_clients(self) -> None:
        job = self.new_job(self.new_id(), self.free_slots())
        self.server.update(job)
        self.configure(start_timeout=1, client_timeout=1)
        self.guest.write(f"{HOME}/broken", self.random.choice(BROKEN_CLIENTS) + "\n")
        assert self.node.cpusetctl(self.prologue(job), check=False).status in (2, 3)
        self.server.forget(job)
        assert self.node.cpusetctl("reconcile", check=False).status in (2, 3)
        self.guest.remove(f"{HOME}/broken")
        self.configure()

    def replug_cpu(self) -> None:
        online = f"/sys/devices/system/cpu/cpu{self.random.randrange(1, self.guest.machine.cpus)}/online"
        self.guest.run(f"echo 0 >{online}; sleep 0.2; echo 1 >{online}; sleep 0.2")
        # v1 takes an unplugged CPU out of the parent cpuset for good. If `lose_state` has also removed the
        # note on the parent, cpusetctl assumes that the site withholds that CPU (see docs/architecture.md).
        # The storm then widens the parent, as an admin would.
        if self.guest.kind.v1 and not self.node.has_note_on_parent():
            self.counts["parent_widened"] += 1
            self.guest.write(f"{self.node.parent_cpuset}/cpuset.cpus", f"0-{self.guest.machine.cpus - 1}")
        self.call("reconcile")

    def step_clock(self) -> None:
        step = self.random.randint(-200_000, 200_000) - self.clock_step
        self.guest.run(f"date -s @$(($(date +%s) + ({step})))")
        self.clock_step += step

    # The steps that the events share.

    def free_slots(self) -> set[int]:
        return set(range(self.guest.machine.cpus)).difference(*(job.slots for job in self.server.running()))

    def resumable(self) -> list[StormJob]:
        return [
            job for job in self.server.jobs.values() if job.is_suspended and job.slots <= self.free_slots()
        ]

    def any_running(self) -> StormJob:
        return self.random.choice(self.server.running())

    def new_id(self) -> str:
        return f"{self.counts.total()}.tg036"

    def new_job(self, job_id: str, free: set[int]) -> StormJob:
        slots = self.random.sample(sorted(free), self.random.randint(1, min(6, len(free))))
        free_gpus = set(range(gpus.COUNT)).difference(*(job.gpus for job in self.server.jobs.values()))
        own_gpus = {gpu for gpu in free_gpus if self.random.random() < 0.3}
        return StormJob(job_id, set(slots), self.random.choice([None, 40, 48]), own_gpus)

    def configure(self, **settings: str | int | bool) -> None:
        settings |= {"publish": True, "pbs_home": HOME, "pbs_bin": f"{HOME}/bin"}
        if self.is_upgraded:
            settings |= {"hide_gpus": True, "history_dir": f"{HOME}/share"}
            settings |= {name: self.random.random() < 0.5 for name in SWITCHES}
        self.node.configure(**settings)

    def place(self, job: StormJob) -> None:
        mode, limits = self.random.choice(["exact", "align"]), self.is_upgraded and self.random.random() < 0.8
        job.is_limited, job.hides_gpus = limits and bool(job.megabytes), self.is_upgraded
        job.is_from_earlier_release = not self.is_upgraded
        job.max_processes = 30 if self.is_upgraded and self.random.random() < 0.5 else None
        settings: dict[str, str | int | bool] = {"limit_memory": True} if limits else {}
        settings |= {"max_processes": job.max_processes} if job.max_processes else {}
        self.configure(mode=mode, **settings)
        self.server.update(job)

        self.call(self.prologue(job))

        job.cpus = numbers(self.node.cpuset(job.id).cpus)
        assert len(job.cpus) == len(job.slots), job
        others = [other for other in self.server.jobs.values() if other is not job]
        if mode == "exact" and not any(other.slots & job.slots for other in others):
            assert job.slots.difference(*(other.cpus for other in others)) <= job.cpus, job

    def stop(self, job: StormJob, *, may_be_killed: bool = True) -> Result:
        result = self.call(f"epilogue {job.id}", may_be_killed=may_be_killed)
        self.server.forget(job)
        self.note_end(job)
        return result

    def note_end(self, job: StormJob) -> None:
        # Release 0.2.0 keeps no history.
        if self.is_upgraded:
            self.promises.ended.add(job.id)

    def prologue(self, job: StormJob) -> str:
        return f"prologue {job.id} {USER} {USER} name '' batch '' {SCRIPTS}/{job.id}.SC"

    def call(self, arguments: str, *, may_be_killed: bool = True) -> Result:
        """Runs cpusetctl. One call in four is first killed at a random moment, and then run again."""
        if may_be_killed and self.random.random() < 0.25:
            delay = self.random.uniform(0.001, 0.1)
            first = self.guest.run(f"timeout -s KILL {delay:.3f} cpusetctl {arguments}", check=False)
            self.counts["killed"] += first.status != 0
            if arguments.startswith("prologue"):
                self.promises.may_have_ended.add(arguments.split()[1])
        return self.guest.run(f"exec cpusetctl {arguments}")

    def in_job(self, job: StormJob, command: str) -> Result:
        self.guest.write(f"{HOME}/task", command)
        return self.guest.run(f"PBS_JOBID={job.id} {STARTER} sh {HOME}/task", user=USER, check=False)
