"""A node as an earlier release left it under running jobs, captured once and put back for each test.

`CPUSETCTL_STAGE=TREE /usr/bin/python3 -m harness.stored_run DIRECTORY`, run in vm-tests, has the release in
TREE start the jobs below. It writes what the release then has in its store and its cgroups to DIRECTORY.
"""

import json
import re
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

from .by_hand import STARTER, touch
from .guest import FIRST, OTHER_USER, USER, Guest, Result
from .machine import Machine
from .node import STORE, Node

HOME = "/vm/stored-run"
SCRIPTS = f"{HOME}/mom_priv/jobs"
SETTINGS: dict[str, str | int | bool] = {
    "pbs_home": HOME,
    "pbs_bin": "/vm/none",
    "mode": "align",
    "slots": "logical",
    "limit_memory": True,
    "reserved_memory": "300mb",
}
# The owner, the slots and the megabytes of each job. KILLED outgrows its limit and ends before the capture.
KILLED, SMALL, LARGE = "1.tg036", "2.tg036", "3.tg036"
JOBS = {KILLED: (USER, "15", 40), SMALL: (USER, "0-1", 64), LARGE: (OTHER_USER, "4-11", 80)}
# The files of a cgroup that cpusetctl can write, in an order that the kernel accepts.
CGROUP_FILES = [
    *("cgroup.subtree_control", "cgroup.clone_children", "cpuset.cpus", "cpuset.mems"),
    *("cpuset.memory_migrate", "memory.limit_in_bytes", "memory.memsw.limit_in_bytes", "memory.swappiness"),
    *("memory.max", "memory.swap.max", "memory.oom.group"),
]


def run_task(node: Node, job_id: str, command: str) -> Result:
    return node.run(f"PBS_JOBID={job_id} {STARTER} sh -c '{command}'", user=JOBS[job_id][0], check=False)


def capture(node: Node) -> dict[str, Any]:
    guest = node.guest
    node.configure(**SETTINGS)
    for job_id, (user, _, megabytes) in JOBS.items():
        _write_moms_files(guest, job_id)
        arguments = (
            f"{job_id} {user} {user} name-{job_id[0]} mem={megabytes}mb batch '' {SCRIPTS}/{job_id}.SC"
        )
        # A sister's prologue needs no server, and notes no pid, which would mean nothing in another guest.
        node.run(f"PBS_NODENUM=1 cpusetctl prologue {arguments}")
        if job_id == KILLED:
            assert run_task(node, job_id, touch(60)).status != 0
            node.cpusetctl(f"epilogue {job_id}")
            guest.remove(f"{SCRIPTS}/{job_id}.*")

    store = {}
    for line in sorted(guest.run(f"find {STORE} -printf '%p %y %m %l\\n'").stdout.splitlines()):
        path, kind, mode, target = line.split(" ", 3)
        store[path] = {"mode": mode}
        if kind == "f":
            store[path]["text"] = guest.read(path) or ""
        elif kind == "l":
            store[path]["link"] = target
    cgroups = {}
    for path in sorted(guest.run("find /sys/fs/cgroup -type d -path '*torque*'").stdout.splitlines()):
        values = {name: guest.read(f"{path}/{name}") for name in CGROUP_FILES}
        cgroups[path] = {name: value.strip() for name, value in values.items() if value and value.strip()}
    return {
        "release": node.cpusetctl("--version").stdout.strip(),
        "clocks": _clocks(guest),
        "store": store,
        "cgroups": cgroups,
        "shown": node.cpusetctl("show --json").json()["jobs"],
    }


def restore(node: Node, captured: dict[str, Any]) -> None:
    """Leaves the node as it was captured. The jobs that ran then have no processes."""
    guest = node.guest
    node.configure(**SETTINGS)
    for job_id in SMALL, LARGE:
        _write_moms_files(guest, job_id)
    if not guest.kind.v1:
        guest.write(f"{guest.kind.root}/cgroup.subtree_control", "+cpuset +memory")
    for path, values in captured["cgroups"].items():
        guest.run(f"mkdir -p '{path}'")
        for name, value in values.items():
            text = re.sub(r"\w+", r"+\g<0>", value) if name == "cgroup.subtree_control" else value
            guest.write(f"{path}/{name}", text)

    # Three kinds of number belong to the guest that was captured, and are carried over to this one:
    # nanoseconds since boot, seconds since 1970, and the inode of the jobs' parent cpuset.
    shifts = {clock: now - captured["clocks"][clock] for clock, now in _clocks(guest).items()}
    inode = guest.run(f"stat -c %i {node.parent_cpuset}").stdout.strip()

    def carried_over(text: str) -> str:
        for clock, pattern in ("uptime", r'(?<=created":)\d+|^\d+(?==)'), ("time", r'(?<="started":)\d+'):
            for number in set(re.findall(pattern, text)):
                text = text.replace(number, str(int(number) + shifts[clock]))
        return re.sub(r'(?<="inode":)\d+', inode, text)

    for path, entry in captured["store"].items():
        if "text" in entry:
            guest.write(path, carried_over(entry["text"]), mode=int(entry["mode"], 8))
        elif "link" in entry:
            guest.run(f"busybox ln -s '{carried_over(entry['link'])}' {path}")
        else:
            guest.run(f"busybox mkdir -m {entry['mode']} {path}")


def _write_moms_files(guest: Guest, job_id: str) -> None:
    _, slots, megabytes = JOBS[job_id]
    attributes = (
        f"<exec_host>{FIRST}/{slots}</exec_host><Resource_List><mem>{megabytes}mb</mem></Resource_List>"
    )
    guest.run(f"busybox mkdir -p {SCRIPTS}")
    guest.write(f"{SCRIPTS}/{job_id}.SC", "")
    guest.write(
        f"{SCRIPTS}/{job_id}.JB", f"<job><jobid>{job_id}</jobid><attributes>{attributes}</attributes></job>"
    )


def _clocks(guest: Guest) -> dict[str, int]:
    seconds_since_boot = float((guest.read("/proc/uptime") or "").split()[0])
    return {"uptime": int(seconds_since_boot * 1e9), "time": int(guest.run("date +%s").stdout)}


if __name__ == "__main__":
    for each in "v1", "v2":
        with closing(Guest(Machine(each))) as booted:
            found = capture(Node(booted, FIRST))
        Path(sys.argv[1], f"{each}.json").write_text(json.dumps(found, indent=1) + "\n")
