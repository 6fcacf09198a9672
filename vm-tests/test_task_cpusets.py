"""Torque 6's `qsub -L`, whose `cpt` asks for a cpuset for each task."""

import pytest

from harness.guest import FIRST, USER, wait_for
from harness.job import STATUS, Job
from harness.node import Placement
from harness.testbed import TORQUE_HAS_CGROUPS
from marks import REAL

pytestmark = [pytest.mark.guests("v1", cores=4), REAL]


@pytest.fixture
def job(cluster, guest):
    """Two tasks of two CPUs on slots 3-6, which straddle the sockets and so aren't Torque's own choice."""
    cluster.start("tg036:ppn=3")
    qsub = "qsub -L tasks=2:lprocs=2:cpt -j oe -o /dev/null /vm/job"
    job_id = cluster.client(qsub, user=USER).stdout.strip()
    job = Job(guest, job_id, USER, [FIRST] * 4, f"{cluster.prefix}/bin/pbsdsh", "")
    cluster.jobs.append(job)
    cluster.client(f"qrun -H tg036:ppn=4 {job_id}")
    wait_for("the job", job.is_listening)
    assert job.placement().cpus == "3-6"
    return job


def cpus_of_each_slots_task(job):
    paths = [f"{job.directory}/slot-{slot}" for slot in range(len(job.vnodes))]
    job.run(f"{job.pbsdsh_path} -s /bin/sh -c '{STATUS} >{job.directory}/slot-$PBS_VNODENUM'")
    return [Placement.of_status(job.guest.read(path) or "").cpus for path in paths]


@pytest.mark.skipif(not TORQUE_HAS_CGROUPS, reason="needs a TORQUE_PREFIX that is built with cgroups")
def test_each_task_keeps_a_cpuset_of_its_own_among_the_jobs_new_cpus(cluster, job):
    node = cluster.first
    assert cluster.qstat(job)["cpuset_string"] == "tg036:4-7"

    assert [node.cpuset(f"{job.id}/R0.t{task}").cpus for task in (0, 1)] == ["3-4", "5-6"]
    assert cpus_of_each_slots_task(job) == ["3-4", "3-4", "5-6", "5-6"]
    assert node.findings() == []


@pytest.mark.skipif(TORQUE_HAS_CGROUPS, reason="needs a TORQUE_PREFIX that is built without cgroups")
def test_without_torques_cgroups_the_tasks_share_the_jobs_cpus(cluster, job):
    assert cpus_of_each_slots_task(job) == ["3-6"] * 4
    assert cluster.first.findings() == []
