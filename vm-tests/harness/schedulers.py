"""Maui or pbs_sched in front of a real Torque, for the length of one test."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from xml.etree import ElementTree

from .cluster import Cluster
from .guest import FIRST, USER, Result, wait_for
from .job import Job

MAUI_PREFIX = os.environ.get("MAUI_PREFIX", "")
MAUI_HOME = "/var/spool/maui"
MAUI_CONFIG = f"""\
SERVERHOST {FIRST}
SERVERPORT 42559
SERVERMODE NORMAL
ADMIN1 root
RMCFG[{FIRST}] TYPE=PBS TIMEOUT=60
RMPOLLINTERVAL 00:00:02
LOGFILE maui.log
LOGLEVEL 1
"""


class Scheduler(ABC):
    def __init__(self, cluster: Cluster) -> None:
        self.cluster, self.guest = cluster, cluster.guest

    @abstractmethod
    def _start(self, lines: tuple[str, ...]) -> str:
        """Returns the file that has the daemon's pid."""

    @contextmanager
    def running(self, *lines: str) -> Iterator[None]:
        """Runs the scheduler with `lines` in its config. Afterwards all unfinished jobs are deleted."""
        lock = self._start(lines)
        pid = wait_for("the scheduler", lambda: re.match(r"\d+", self.guest.read(lock) or ""))[0]
        try:
            yield
        finally:
            self.guest.run(f"kill -KILL {pid}; rm {lock}", check=False)
            self.cluster.qmgr("set server scheduling=false")
            self.cluster.client("qdel all", check=False)
            wait_for("the jobs to end", lambda: not self.unfinished())

    def make_queue(self, name: str) -> None:
        """The queue stays after the test, because the server can't delete a queue with completed jobs."""
        if self.cluster.client(f"qstat -Q {name}", check=False).status != 0:
            self.cluster.qmgr(f"create queue {name} queue_type=execution,enabled=true,started=true")

    def submit(self, options: str, *, user: str = USER) -> Job:
        """Queues a job with qsub's `options` and no others, so the scheduler chooses its hosts."""
        output = self.guest.run("mktemp -d $HOME/qsub-XXXXXX", user=user).stdout.strip()
        job_id = self.cluster.client(f"qsub {options} -j oe -o {output}/ /vm/job", user=user).stdout.strip()
        return Job(self.guest, job_id, user, [], f"{self.cluster.prefix}/bin/pbsdsh", output)

    def start(self, options: str, *, user: str = USER) -> Job:
        return self.wait_for_start(self.submit(options, user=user))

    def wait_for_start(self, job: Job) -> Job:
        wait_for(f"the scheduler to start job {job.id}", job.is_listening)
        job.vnodes = (job.run("cat $PBS_NODEFILE").stdout).split()
        return job

    def jobs(self) -> dict[str, dict[str, str]]:
        """What the server says of each job and each member of an array, by id."""
        listing = self.cluster.client("qstat -x -t").stdout.strip() or "<Data/>"
        jobs = [{field.tag: field.text or "" for field in job} for job in ElementTree.fromstring(listing)]
        return {job["Job_Id"]: job for job in jobs}

    def unfinished(self) -> dict[str, str]:
        """The state of each job that isn't complete, by id."""
        # qstat's table is far shorter than its XML.
        rows = [line.split() for line in self.cluster.client("qstat -t").stdout.splitlines()[2:]]
        return {row[0]: row[4] for row in rows if row[4] != "C"}


class Maui(Scheduler):
    def _start(self, lines: tuple[str, ...]) -> str:
        self.guest.remove(MAUI_HOME)
        self.guest.run(f"mkdir {MAUI_HOME}; cd {MAUI_HOME}; mkdir log spool stats; touch maui-private.cfg")
        self.guest.write(f"{MAUI_HOME}/maui.cfg", MAUI_CONFIG + "".join(f"{line}\n" for line in lines))
        self.guest.run(f"MAUIHOMEDIR={MAUI_HOME} {MAUI_PREFIX}/sbin/maui")
        return f"{MAUI_HOME}/maui.pid"

    def client(self, command: str, *, check: bool = True) -> Result:
        return self.guest.run(f"MAUIHOMEDIR={MAUI_HOME} {MAUI_PREFIX}/bin/{command}", check=check)


class PbsSched(Scheduler):
    def _start(self, lines: tuple[str, ...]) -> str:
        private = f"{self.cluster.first.pbs_home}/sched_priv"
        self.guest.run(
            f"mkdir -p -m 750 {private} {private}/../sched_logs; cd {private};"
            "touch holidays dedicated_time resource_group"
        )
        self.guest.write(f"{private}/sched_config", "".join(f"{line}\n" for line in lines))
        # pbs_sched gives up on a cycle after three minutes. It starts jobs one by one, so under emulation
        # a cycle can take longer than that, and -a raises the limit.
        self.cluster.client("pbs_sched -a 3600")
        self.cluster.qmgr("set server scheduler_iteration=3,scheduling=true")
        return f"{private}/sched.lock"
