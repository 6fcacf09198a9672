"""A seeded queue of short jobs, which a scheduler works off while `audit --cluster` runs again and again."""

import random
import re
import time
from collections.abc import Callable

from .guest import OTHER_USER, USER, wait_for
from .job import Job
from .schedulers import Scheduler
from .storm_server import numbers

# qsub's options for each kind of request, and how many jobs the request makes.
REQUESTS = [
    ("-l nodes=1:ppn=1", 1),
    ("-l nodes=1:ppn=2", 1),
    ("-l nodes=1:ppn=3", 1),
    ("-l nodes=1:ppn=5", 1),
    ("-l nodes=2:ppn=1", 1),
    ("-l nodes=2:ppn=4", 1),
    ("-l procs=3", 1),
    ("-l ncpus=2", 1),
    ("-l nodes=1:ppn=1 -t 1-4", 4),
]
# The queue counts as stalled if no job starts or ends for this many seconds.
STALL_LIMIT = 180
# The seconds between audits. Each audit takes emulator time away from the jobs.
PAUSE = 6


class MixedQueue:
    def __init__(self, scheduler: Scheduler, seed: int = 1, *, with_procs: bool = True) -> None:
        self.scheduler, self.cluster, self.guest = scheduler, scheduler.cluster, scheduler.guest
        self.random = random.Random(seed)
        self.requests = [each for each in REQUESTS if with_procs or "procs" not in each[0]]
        self.audits = 0
        # How many jobs all the audits together have checked.
        self.checked = 0
        # A suspended job that has a whole node. Maui may resume it while another job still has one of its
        # slots, so an overlap with this job is no failure. `resumed_upon` collects those other jobs.
        self.suspended: Job | None = None
        self.resumed_upon: set[str] = set()
        # An earlier test's completed jobs would slow every audit.
        self.cluster.client("qdel -p $(qselect -s C)", check=False)
        for node in self.cluster.nodes:
            self.cluster.refresh(node)
            self.cluster.momctl(node, "status_update_time=4")
        wait_for("the reports", lambda: self.cluster.client("pbsnodes -x").stdout.count("cpusets:v1") == 2)

    def submit(self, count: int) -> None:
        """Submits `count` jobs. Every kind of request is used once before any kind is used again."""
        requests: list[str] = []
        while count:
            for request, jobs in self.random.sample(self.requests, len(self.requests)):
                if jobs <= count:
                    requests.append(request)
                    count -= jobs
        for first in range(0, len(requests), 10):
            user = self.random.choice([USER, OTHER_USER])
            commands = [self._qsub(request) for request in requests[first : first + 10]]
            self.cluster.client(" && ".join(commands), user=user)
            self.audit()

    def _qsub(self, options: str) -> str:
        # The scheduler backfills by walltime, so the walltimes vary. No job runs nearly that long.
        minutes, seconds = self.random.choice([5, 10, 30]), self.random.randint(3, 8)
        times = f"-l walltime={minutes}:00 -v SECONDS_TO_RUN={seconds}"
        return f"qsub {options} {times} -S /bin/sh -k oe /vm/timed-job"

    def audit(self) -> None:
        result = self.cluster.first.cpusetctl("audit --cluster --json", check=False)
        audit = result.json()
        findings = []
        for finding in audit["findings"]:
            pair = {finding["job"], finding.get("other")}
            if finding["kind"] == "overlap" and self.suspended and self.suspended.id in pair:
                assert self.cluster.state(self.suspended) != "S", finding
                self.resumed_upon |= pair - {self.suspended.id}
            else:
                findings.append(finding)
        assert not (findings or audit["damaged"] or audit["unchecked_nodes"]), (
            result.stdout + self.cluster.client("qstat -t -ns; pbsnodes").stdout
        )
        self.audits += not audit["findings"]
        self.checked += audit["checked"]

    def audit_until(self, what: str, is_reached: Callable[[], object]) -> None:
        def probe() -> object:
            time.sleep(PAUSE)
            self.audit()
            return is_reached()

        wait_for(what, probe, limit=STALL_LIMIT)

    def work_off(self, until_running: Job | None = None) -> None:
        """Keeps auditing until no job is left, or until the job `until_running` runs."""
        states = self.scheduler.unfinished()

        def has_changed() -> bool:
            nonlocal states
            before, states = states, self.scheduler.unfinished()
            return states != before

        while states and not (until_running and states[until_running.id] == "R"):
            self.audit_until(f"one of {states} to start or end", has_changed)

    def cpus_seen(self) -> dict[str, set[int]]:
        """The CPUs that each job's script was allowed to use in its last run, by job id."""
        logs = "".join(self.guest.read(path) or "" for path in self.guest.glob("/vm/home/*/timed-jobs"))
        return {job: numbers(cpus) for job, cpus in map(str.split, logs.splitlines())}


def slots(job: dict[str, str]) -> dict[str, set[int]]:
    """The job's slots by host, in the order of `exec_host`."""
    found: dict[str, set[int]] = {}
    for host, listed in re.findall(r"(\w+)/([\d,-]+)", job["exec_host"]):
        found.setdefault(host, set()).update(numbers(listed))
    return found


def published(job: dict[str, str]) -> dict[str, set[int]]:
    """The CPUs that the job's comment shows, by host."""
    layout = re.match(r"cpuset (\S+) memset", job.get("comment", ""))
    entries = re.findall(r"(\w+):([\d,-]+)", layout[1] if layout else "")
    return {host: numbers(cpus) for host, cpus in entries}
