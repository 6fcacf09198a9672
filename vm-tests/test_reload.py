"""On v1, systemd must not take a job's processes back into their units' cgroups when it reloads."""

import os
from contextlib import closing

import pytest

from harness.by_hand import start_task
from harness.guest import FIRST, USER, wait_for
from harness.machine import V1_UNDER_SYSTEMD
from harness.ssh import Sshd

OLD_SYSTEMD = os.environ.get("OLD_SYSTEMD_PREFIX", "")
CONTROLLERS = "cpuset", "memory", "cpuacct", "pids"
JOB = "1.s"


def cgroups(guest, pid):
    """The process's cgroups by controller. The cgroup in v2's hierarchy has the key ""."""
    lines = [line.split(":", 2) for line in guest.read(f"/proc/{pid}/cgroup").splitlines()]
    return {name: path for _, names, path in lines for name in names.split(",")}


@pytest.fixture
def processes(node, guest, create):
    """A process for each way into a job. All of them start in a unit that isn't delegated."""
    node.configure(limit_memory=True, max_processes=100, pbs_bin="/vm/none")
    create(1, "--mem 200mb")
    with closing(Sshd(guest, FIRST)) as sshd:
        sshd.spawn("exec sleep 1001")
        adopted = guest.pid_of("sleep 1001")
        sshd.configure(program="/usr/bin/true")
        sshd.spawn(f"exec cpusetctl enter {JOB} sleep 1002")
        entered = guest.pid_of("sleep 1002")
    return {"adopted": adopted, "entered": entered, "task": start_task(node, job=JOB)}


@pytest.mark.guests("v1", cores=2, kernel_args=V1_UNDER_SYSTEMD)
def test_a_jobs_processes_leave_their_unit_and_the_job_leaves_no_cgroup(node, guest, processes):
    # This systemd follows its units' processes in v2's hierarchy.
    units = {way: cgroups(guest, pid)[""] for way, pid in processes.items()}
    assert units == dict.fromkeys(processes, f"/torque/{JOB}")

    node.cpusetctl(f"destroy {JOB}")

    wait_for(f"the processes of {USER} to end", lambda: not guest.processes())
    assert not guest.glob(f"/sys/fs/cgroup/*/torque/{JOB}")


@pytest.mark.skipif(not OLD_SYSTEMD, reason="OLD_SYSTEMD_PREFIX doesn't name an installed systemd 239")
@pytest.mark.guests("v1", cores=2, kernel_args=("with_systemd=1", f"systemd_prefix={OLD_SYSTEMD}"))
def test_el8s_systemd_leaves_a_jobs_processes_in_its_limits(node, guest, processes):
    assert guest.run("systemctl show -P Version").stdout.startswith("239")

    for command in "daemon-reload", "daemon-reexec":
        # systemd answers the second call only when it has finished the first.
        guest.run(f"systemctl {command} && systemctl show -P Version")

        found = {
            (way, name): cgroups(guest, pid)[name] for way, pid in processes.items() for name in CONTROLLERS
        }
        assert found == dict.fromkeys(found, f"/torque/{JOB}")

    node.cpusetctl(f"destroy {JOB}")
    assert not guest.glob(f"/sys/fs/cgroup/*/torque/{JOB}")
