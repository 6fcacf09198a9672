"""The six promises, checked against the kernel. Each check yields a text for each breach."""

import itertools
import json
from collections.abc import Iterator

from .node import HISTORY, Node
from .storm_server import Server, numbers


class Promises:
    def __init__(self, node: Node, server: Server) -> None:
        self.node, self.guest, self.server = node, node.guest, server
        # The jobs that must have a new line in the history, because a run has ended since the last check.
        self.ended: set[str] = set()
        # The jobs that may have a new line. Their prologue was killed and run again, and the first prologue
        # can have come far enough to count as a run.
        self.may_have_ended: set[str] = set()

    def broken(self) -> list[str]:
        # The kernel's state is read once for all the checks, since a call into the guest is slow.
        self._cpusets = {job_id: self.node.cpuset(job_id) for job_id in self.server.jobs}
        self._pids = set(self.guest.processes())
        checks = self.agreement, self.no_sharing, self.containment, self.truth, self.wholeness, self.no_harm
        return [f"promise {number}: {what}" for number, check in enumerate(checks, 1) for what in check()]

    def agreement(self) -> Iterator[str]:
        for job in self.server.jobs.values():
            if (shown := self.server.shown(job)) != (given := self._cpus(job.id)) or given != job.cpus:
                yield f"{job} is shown on {shown}, and has {given}"

    def no_sharing(self) -> Iterator[str]:
        cpus = {job.id: self._cpus(job.id) for job in self.server.running()}
        for one, other in itertools.combinations(cpus, 2):
            if cpus[one] & cpus[other]:
                yield f"{one} and {other} share {cpus[one] & cpus[other]}"

    def containment(self) -> Iterator[str]:
        for job in self.server.jobs.values():
            for pid in job.tasks:
                if not (lines := self.guest.read(f"/proc/{pid}/cgroup")):
                    continue
                paths = dict(line.split(":")[1:] for line in lines.splitlines())
                needed = ["cpuset", *["memory"] * job.is_limited, *["devices"] * job.hides_gpus]
                needed += ["pids"] * bool(job.max_processes)
                is_inside = all(paths.get(name, paths.get("", "")).endswith(f"/{job.id}") for name in needed)
                if not is_inside or numbers(self.node.placement(pid).cpus) != job.cpus:
                    yield f"task {pid} of {job} is in {paths}"

    def truth(self) -> Iterator[str]:
        """The kernel has the layout that each record states, and the limit that each job should have."""
        for job in self.server.jobs.values():
            record = self.node.record(job.id)
            if not record or (record["layout"]["cpus"], record["layout"]["mems"]) != self._cpusets[job.id]:
                yield f"{job} has the record {record}"
            if job.is_limited and (limit := self.node.memory_limit(job.id)) != job.megabytes:
                yield f"{job} has a limit of {limit}"

    def wholeness(self) -> Iterator[str]:
        ids = sorted(self.server.jobs)
        for name, found in (
            ("cpusets", self.node.cpusets()),
            ("records", self.node.records()),
            ("tickets", self.node.tickets()),
        ):
            if found != ids:
                yield f"there are {name} for {found}, and the jobs are {ids}"
        yield from (f"{path} is left" for path in self.node.other_cgroups() if path.split("/")[-2] not in ids)
        yield from (f"process {pid} is left" for pid in self._pids - self._tasks())
        logged = {json.loads(line)["id"] for line in (self.guest.read(HISTORY) or "").splitlines()}
        if not self.ended <= logged <= self.ended | self.may_have_ended:
            yield f"the history has {logged}, and {self.ended} have ended"
        self.guest.remove(HISTORY)
        self.ended, self.may_have_ended = set(), set()

    def no_harm(self) -> Iterator[str]:
        yield from (f"task {pid} was killed" for pid in self._tasks() - self._pids)

    def _cpus(self, job_id: str) -> set[int]:
        return numbers(self._cpusets[job_id].cpus)

    def _tasks(self) -> set[int]:
        return {pid for job in self.server.jobs.values() for pid in job.tasks}
