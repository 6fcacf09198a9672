"""The storm's server. It is only a set of files, from which `guest/storm-client` answers as qstat would."""

import re
from dataclasses import dataclass, field

from .guest import USER, Guest

HOME = "/vm/storm"
SCRIPTS = f"{HOME}/mom_priv/jobs"


def numbers(text: str) -> set[int]:
    ranges = [item.split("-") for item in text.split(",") if item]
    return {number for ends in ranges for number in range(int(ends[0]), int(ends[-1]) + 1)}


@dataclass
class StormJob:
    id: str
    slots: set[int]
    megabytes: int | None = None
    gpus: set[int] = field(default_factory=set)
    # Whether the job must have a memory limit and hidden GPUs, given the settings at its start.
    is_limited: bool = False
    hides_gpus: bool = False
    max_processes: int | None = None
    is_from_earlier_release: bool = False
    is_suspended: bool = False
    cpus: set[int] = field(default_factory=set)
    tasks: list[int] = field(default_factory=list)


class Server:
    def __init__(self, guest: Guest) -> None:
        self.guest = guest
        self.jobs: dict[str, StormJob] = {}
        links = "; ".join(f"ln -s /vm/storm-client bin/{name}" for name in ("qstat", "qalter", "pbsnodes"))
        guest.run(f"mkdir -p {SCRIPTS}; cd {HOME}; mkdir bin jobs comments share; {links}")
        self._list_jobs()

    def running(self) -> list[StormJob]:
        return [job for job in self.jobs.values() if not job.is_suspended]

    def update(self, job: StormJob) -> None:
        if job.id not in self.jobs:
            self.guest.write(f"{HOME}/comments/{job.id}", "\n")
            self.guest.write(f"{SCRIPTS}/{job.id}.SC", "")
        self.jobs[job.id] = job
        fields = {
            "Job_Id": job.id,
            "euser": USER,
            "job_state": "S" if job.is_suspended else "R",
            "exec_host": f"tg036/{','.join(map(str, job.slots))}",
            "exec_gpus": "+".join(f"tg036-gpu/{gpu}" for gpu in job.gpus),
            "Resource_List": f"<mem>{job.megabytes}mb</mem>" if job.megabytes else "",
        }
        xml = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items() if value)
        self.guest.write(f"{HOME}/jobs/{job.id}", xml + "\n")
        self._list_jobs()

    def forget(self, job: StormJob) -> None:
        del self.jobs[job.id]
        self.guest.remove(f"{HOME}/*/{job.id}", f"{SCRIPTS}/{job.id}.SC")
        self._list_jobs()

    def shown(self, job: StormJob) -> set[int]:
        """The CPUs that a user reads in `qstat`."""
        layout = re.match(r"cpuset tg036:(\S+)", self.guest.read(f"{HOME}/comments/{job.id}") or "")
        return numbers(layout[1]) if layout else job.slots

    def _list_jobs(self) -> None:
        jobs = ",".join(f"{slot}/{job.id}" for job in self.running() for slot in job.slots)
        node = f"<name>tg036</name><state>free</state><np>{self.guest.machine.cpus}</np><jobs>{jobs}</jobs>"
        self.guest.write(f"{HOME}/node", f"<Data><Node>{node}</Node></Data>\n")
