"""One of the guest's two hosts: cpusetctl's files on it, and what the kernel says."""

import json
import re
from shlex import quote
from typing import Any, NamedTuple

from .guest import FIRST, USER, Guest, Result, wait_for

SETTINGS = "/etc/cpusetctl.toml"
HISTORY = "/var/log/cpusetctl/history.jsonl"
OTHER_CONTROLLERS = ["memory", "cpuacct", "devices", "cpu", "pids"]
# The defaults of `start_timeout` and `kill_timeout` together, in seconds.
LONGEST_START = 50

# Only these names, and the methods at the end of `Node`, know which files the store has.
STORE = "/run/cpusetctl"
LOCK = f"{STORE}/lock"
RECORDS = f"{STORE}/jobs"
TICKETS = f"{STORE}/ready"
# The file that cpusetctl opens to note that the limit on all jobs together is its own.
DRAFT_OF_RESERVE_NOTE = f"{STORE}/.node.json.new"


def record_path(job_id: str) -> str:
    return f"{RECORDS}/{job_id}.json"


def ticket_path(job_id: str) -> str:
    return f"{TICKETS}/{job_id}"


class Placement(NamedTuple):
    cpus: str
    mems: str

    @staticmethod
    def of_status(text: str) -> "Placement":
        """From the text of /proc/PID/status."""
        lists = re.findall(r"^(?:Cpus|Mems)_allowed_list:\s*(\S+)", text, re.MULTILINE)
        if len(lists) != 2:
            raise ValueError(f"not a process's status: {text!r}")
        return Placement(*lists)


class Node:
    def __init__(self, guest: Guest, name: str) -> None:
        self.guest = guest
        self.name = name
        # The two hosts share one kernel and one /var/spool. So the sister needs other names for its parent
        # cgroup and its mom's home.
        parent = "torque" if name == FIRST else "torque-sister"
        self.pbs_home = f"/var/spool/{parent}"
        self.mom_priv = f"{self.pbs_home}/mom_priv"
        self.parent_cpuset = f"{guest.kind.root}/{parent}"
        self.mom_port = 15003 if name == FIRST else 30003
        self.base_settings: dict[str, str | int | bool] = (
            {} if name == FIRST else {"pbs_home": self.pbs_home, "cgroup_parent": parent}
        )

    def run(self, command: str, *, user: str = "root", check: bool = True) -> Result:
        return self.guest.run(command, user=user, host=self.name, check=check)

    def cpusetctl(self, arguments: str, *, user: str = "root", check: bool = True) -> Result:
        return self.run(f"cpusetctl {arguments}", user=user, check=check)

    def configure(self, **settings: str | int | bool) -> None:
        """Writes the settings file anew, so the settings of an earlier call are gone."""
        lines = [
            f"{key} = {json.dumps(value)}\n" for key, value in {**self.base_settings, **settings}.items()
        ]
        self.guest.write(SETTINGS, "".join(lines), host=self.name)

    def setup(self, flags: str = "") -> Result:
        return self.cpusetctl(f"setup --pbs-home {self.pbs_home} {flags}")

    def try_setup(self, flags: str = "") -> Result:
        return self.cpusetctl(f"setup --pbs-home {self.pbs_home} {flags}", check=False)

    def mom_files(self) -> list[str]:
        """The name, mode, owner and checksum of every file that `setup` might change."""
        busy = r"\( -name jobs -o -name '*_logs' -o -name server_priv -o -name 'mom*.lock' \)"
        find = f"find {self.pbs_home}/* /etc/cpusetctl* {busy} -prune -o -printf '%p %m %u\\n'"
        return sorted(self.run(f"{find} -type f -exec cksum {{}} +").stdout.splitlines())

    def health(self) -> str:
        return self.cpusetctl("health", check=False).stdout

    def checks(self) -> dict[str, dict[str, Any]]:
        """All of `doctor`'s checks, by name."""
        checks = self.cpusetctl("doctor --json", check=False).json()["checks"]
        return {check["name"]: check for check in checks}

    def faults(self) -> dict[str, str | None]:
        """The cure for each of `doctor`'s checks that fails, by the check's name."""
        result = self.cpusetctl("doctor --json", check=False)
        failed = [check for check in result.json()["checks"] if check["status"] == "fault"]
        assert result.status == (1 if failed else 0), result
        return {check["name"]: check.get("cure") for check in failed}

    def findings(self, user: str = "root") -> list[tuple[str, str]]:
        """The kind and the job of each finding of `audit`."""
        findings = self.cpusetctl("audit --json", user=user, check=False).json()["findings"]
        return [(finding["kind"], finding["job"]) for finding in findings]

    @property
    def mom_pid(self) -> int | None:
        locks = [self.guest.read(path) or "" for path in self.guest.glob(f"{self.mom_priv}/mom*.lock")]
        pid = re.match(r"\d+", "".join(locks))
        return int(pid[0]) if pid else None

    def shown(self, job_id: str, user: str = "root") -> dict[str, Any]:
        [row] = self.cpusetctl(f"show --json {job_id}", user=user).json()["jobs"]
        return dict(row)

    def picture(self, job_id: str = "") -> str:
        """The picture that `show` draws, with one character for each CPU, such as "AAB."."""
        lines = self.cpusetctl(f"show {job_id}").stdout.splitlines()
        return "".join(line.split()[2] for line in lines if line.startswith("NUMA"))

    def history(self, arguments: str = "", user: str = USER) -> list[dict[str, Any]]:
        """The runs that `cpusetctl history` lists for the user."""
        return list(self.cpusetctl(f"history --json {arguments}", user=user).json()["jobs"])

    def total(self, job_id: str, *files: str) -> dict[str, Any]:
        """Waits until the job's only run is in `files`, or else in the history, and returns its totals."""
        command = f"history --json --job {job_id} {' '.join(files)}"
        [total] = wait_for("the job's line", lambda: self.cpusetctl(command).json()["totals"])
        return dict(total)

    def parent_in(self, controller: str) -> str:
        """The path of the jobs' parent cgroup in the hierarchy that has this controller."""
        return self.parent_cpuset.replace("/cpuset/", f"/{controller}/")

    def memory_limit_file(self, job_id: str = ".") -> str:
        name = "memory.limit_in_bytes" if self.guest.kind.v1 else "memory.max"
        return f"{self.parent_in('memory')}/{job_id}/{name}"

    def memory_limit(self, job_id: str = ".") -> int | None:
        """The job's limit in megabytes. Without an id, the limit on all jobs together."""
        text = self._text(self.memory_limit_file(job_id))
        return None if text == "max" or int(text) >= 1 << 62 else int(text) >> 20

    def other_cgroups(self) -> list[str]:
        """The paths of the jobs' cgroups in v1's other hierarchies."""
        parents = {self.parent_in(controller) for controller in OTHER_CONTROLLERS} - {self.parent_cpuset}
        return [path for parent in sorted(parents) for path in self.guest.glob(f"{parent}/*/")]

    def cpusets(self) -> list[str]:
        """The ids of the jobs that have a cpuset."""
        return [path.split("/")[-2] for path in self.guest.glob(f"{self.parent_cpuset}/*/")]

    def cpuset(self, job_id: str) -> Placement:
        """What the kernel grants to that job's cpuset."""
        files = self.guest.kind.cpus_file, self.guest.kind.mems_file
        return Placement(*(self._text(f"{self.parent_cpuset}/{job_id}/{name}") for name in files))

    def alter_cpuset(self, job_id: str, name: str, value: str) -> None:
        """Writes the job's `cpus` or `mems` behind cpusetctl's back."""
        prefix = "cpuset." if self.guest.kind.cpus_file.startswith("cpuset.") else ""
        self.guest.write(f"{self.parent_cpuset}/{job_id}/{prefix}{name}", value)

    def placement(self, pid: int) -> Placement:
        return Placement.of_status(self._text(f"/proc/{pid}/status"))

    def cpuset_path(self, pid: int) -> str:
        # A kernel that is built without v1 cpusets can lack /proc/PID/cpuset, as Debian's 7.3 does.
        path = self.guest.read(f"/proc/{pid}/cpuset") or self._text(f"/proc/{pid}/cgroup").removeprefix("0::")
        return path.strip()

    def _text(self, path: str) -> str:
        text = self.guest.read(path)
        if text is None:
            raise FileNotFoundError(path)
        return text.strip()

    # The store.

    def records(self) -> list[str]:
        """The ids of the jobs that have a record."""
        return [name.removesuffix(".json") for name in self._names(RECORDS)]

    def record(self, job_id: str) -> dict[str, Any]:
        """The job's record with all fields at one level, as in version 1. Empty if the job has none."""
        record = json.loads(self.guest.read(record_path(job_id), host=self.name) or "{}")
        return dict(record | record.get("run", {}) | record.get("placement", {}))

    def leave_orphan(self, job_id: str, slots: str, user: str) -> None:
        """Makes the cpuset and the record that a mom's job leaves behind if its epilogue never comes."""
        self.cpusetctl(f"create {job_id} --exec-host {self.name}/{slots} --user {user} --no-publish")
        record = json.loads(self.guest.read(record_path(job_id), host=self.name) or "")
        record.get("run", record)["mom"] = self.pbs_home
        self.guest.write(record_path(job_id), json.dumps(record), host=self.name)

    def tickets(self) -> list[str]:
        """The ids of the jobs whose tasks may start."""
        return self._names(TICKETS)

    def lose_ticket(self, job_id: str) -> None:
        """Removes a job's ticket, and backdates the job so that its start can't still be under way."""
        wait_for("the uptime", lambda: float(self._text("/proc/uptime").split()[0]) > LONGEST_START)
        record = json.loads(self.guest.read(record_path(job_id), host=self.name) or "")
        record["placement"]["since"] = 0
        self.guest.write(record_path(job_id), json.dumps(record), host=self.name)
        self.guest.remove(ticket_path(job_id), host=self.name)

    def files_of_jobs(self) -> list[str]:
        """Every file that the store has for one job or another, unfinished drafts included."""
        paths = self.guest.glob(f"{STORE}/*/*", host=self.name)
        paths += self.guest.glob(f"{STORE}/*/.*", host=self.name)
        # A sweeper's note belongs to a user, and stays until that user's next job.
        return [path for path in paths if not path.startswith(f"{STORE}/sweepers/")]

    def socket_directories(self) -> list[str]:
        """The jobs' directories for the sockets of tmux and screen, even those that are being removed."""
        return self._names(f"{STORE}/sockets") + self._names(f"{STORE}/discarded")

    def sweepers(self) -> list[str]:
        """The uids for which a process has been started to remove leftovers."""
        return self._names(f"{STORE}/sweepers")

    def is_noted_as_missing(self, job_id: str) -> bool:
        """Whether cpusetctl has noted that the mom has no file for the job."""
        return job_id in self._facts().get("missing", {})

    def backdate_files(self) -> None:
        """Makes every file in the store look an hour older, as a step of the clock would."""
        self.run(f"find {STORE} -exec touch -h -d '-1 hour' {{}} +")

    def note_failed_clients(self) -> None:
        """Notes that the last start failed because of the PBS clients, so that `health` tries them."""
        failures = {"count": 0, "last": 0, "fault": {"clients": ""}, "was_reproduced": True}
        self.run(f"ln -sf {quote(json.dumps(failures))} {STORE}/failures")

    def has_note_on_parent(self) -> bool:
        """Whether cpusetctl knows which CPUs the jobs' parent cpuset had when it last looked."""
        return bool(self._facts().get("parent"))

    def lose_notes_on_node(self) -> None:
        """Removes the caches and the notes on the node as a whole. The jobs' own files stay."""
        self.guest.remove(f"{STORE}/*.json", host=self.name)

    def cached_vnode(self) -> str:
        """What OpenPBS's server last said of the host's own vnode, as JSON. Empty if it wasn't asked."""
        return self.guest.read(f"{STORE}/vnode.json", host=self.name) or ""

    def cached_size(self) -> str:
        """The size that the node has reported and then seen on the server, as JSON. Empty until then."""
        return self.guest.read(f"{STORE}/size.json", host=self.name) or ""

    def cached_ncpus(self) -> dict[str, int]:
        """The `ncpus` that OpenPBS's server last gave for each of the host's vnodes."""
        return dict(json.loads(self.guest.read(f"{STORE}/ncpus.json", host=self.name) or "{}"))

    def _facts(self) -> dict[str, Any]:
        return dict(json.loads(self.guest.read(f"{STORE}/node.json", host=self.name) or "{}"))

    def _names(self, directory: str) -> list[str]:
        return [path.split("/")[-1] for path in self.guest.glob(f"{directory}/*", host=self.name)]
