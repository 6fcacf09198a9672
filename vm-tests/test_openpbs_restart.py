"""Jobs that real OpenPBS restarts from a checkpoint, which it does with no launch event."""

import pytest

from harness.guest import FIRST, OTHER_USER, wait_for
from marks import UNDER_OPENPBS

pytestmark = UNDER_OPENPBS

CHECKPOINT = "#!/bin/sh\nmkdir -p $2; pkill -KILL -s $1; exit 0\n"
# As `su -` does, it gives the user's process none of the mom's variables.
RESTART = "#!/bin/sh\nsetpriv --reuid $1 --regid $2 --clear-groups env -i /bin/sleep 100$PBS_NODENUM\n"
# This one runs the job's script anew.
RERUN = "#!/bin/sh\nPBS_ENVIRONMENT=PBS_BATCH exec setpriv --reuid $1 --regid $2 --clear-groups /vm/job\n"
CONFIG = """$action checkpoint_abort 30 !/vm/checkpoint %sid %path
$action restart 30 !/vm/restart %uid %gid
$restart_transmogrify true
"""


@pytest.fixture
def checkpointing(cluster, guest):
    guest.write("/vm/checkpoint", CHECKPOINT, mode=0o755)
    guest.write("/vm/restart", RESTART, mode=0o755)
    with cluster.mom_config(CONFIG):
        yield cluster


def checkpoint(cluster, job):
    cluster.wait_for_session(job)
    cluster.client(f"qhold {job.id}")
    cluster.wait(job, "H")
    wait_for("its end", lambda: not any(job.id in node.records() for node in cluster.nodes))


def restart(cluster, job):
    cluster.client(f"qrls {job.id}; qrun {job.id}")
    cluster.wait(job, "R")


def test_the_clean_up_confines_restarted_jobs_and_qstat_follows(checkpointing, guest):
    cluster, node = checkpointing, checkpointing.first
    node.configure(limit_memory=True)
    job = cluster.start("tg036:ppn=1:mem=100mb", "-c", "s")
    checkpoint(cluster, job)
    assert cluster.start("tg036:ppn=1", user=OTHER_USER).placement().cpus == "0"
    restart(cluster, job)
    pid = guest.pid_of("/bin/sleep 1000")

    cluster.run_periodic_hook()

    wait_for("the job to be confined", lambda: node.placement(pid).cpus == "1", limit=30)
    wait_for("qstat to follow", lambda: cluster.shown(job)[FIRST].cpus == "1")
    assert node.memory_limit(job.id) == 100


def test_the_clean_up_fills_the_cpusets_of_a_restarted_job_on_two_hosts(checkpointing, guest):
    cluster = checkpointing
    job = cluster.start("tg036:ppn=1+tg037:ppn=2", "-c", "s")
    job.run(f"{job.pbsdsh_path} -n 1 -- /bin/sleep 999 >/dev/null 2>&1 &")
    guest.pid_of("/bin/sleep 999")
    checkpoint(cluster, job)
    restart(cluster, job)
    pids = [guest.pid_of(f"/bin/sleep 100{number}") for number in (0, 1)]

    cluster.run_periodic_hook()

    # The hosts share their pids, so either can take both processes.
    wait_for("the cpusets", lambda: all(job.id in cluster.first.cpuset_path(pid) for pid in pids), limit=30)


def test_a_restarted_job_is_confined_before_its_next_task(checkpointing, guest):
    cluster = checkpointing
    guest.write("/vm/restart", RERUN, mode=0o755)
    job = cluster.start("tg036:ppn=2", "-c", "s")
    checkpoint(cluster, job)
    guest.remove(job.directory)
    restart(cluster, job)
    wait_for("the script", job.is_listening)

    assert job.task_placement().cpus == "0-1"
    assert "\t0-1\n" in job.run("grep Cpus_allowed_list /proc/self/status").stdout


def test_in_observe_mode_qstat_stops_showing_a_restarted_jobs_old_cpus(checkpointing, guest):
    cluster = checkpointing
    job = cluster.start("tg036:ppn=1", "-c", "s")
    checkpoint(cluster, job)
    cluster.first.configure(mode="observe")
    restart(cluster, job)
    pid = guest.pid_of("/bin/sleep 1000")

    cluster.run_periodic_hook()

    wait_for("qstat to follow", lambda: not cluster.shown(job), limit=30)
    assert cluster.first.placement(pid).cpus == "0-3"
    findings = cluster.first.cpusetctl("audit --json", check=False).json()["findings"]
    assert [finding["kind"] for finding in findings] == ["unconfined"]
