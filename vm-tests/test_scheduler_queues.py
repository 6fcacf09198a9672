"""A long mixed queue under each of Torque's schedulers, on two nodes of 2 sockets with 4 cores each."""

import os

import pytest

from harness.job import STATUS
from harness.mixed_queue import MixedQueue, published, slots
from harness.node import Placement
from harness.schedulers import Maui, PbsSched
from harness.storm_server import numbers
from marks import MAUI, REAL, WITHOUT_TORQUES_CGROUPS

pytestmark = [pytest.mark.guests("v1", cores=4), REAL, WITHOUT_TORQUES_CGROUPS]

MODES = pytest.mark.parametrize("mode", ["exact", "align"])
JOBS = int(os.environ.get("QUEUE_JOBS", "200"))
ALL_CPUS = set(range(8))
# An emulated server can be too slow for Maui, which then defers the job that it meant to start.
BACKFILL = "BACKFILLPOLICY FIRSTFIT", "RESERVATIONPOLICY CURRENTHIGHEST", "DEFERTIME 00:00:20"
PREEMPTION = (
    "QOSWEIGHT 1",
    "QOSCFG[urgent] PRIORITY=10000 QFLAGS=PREEMPTOR",
    "QOSCFG[low] QFLAGS=PREEMPTEE",
    "CLASSCFG[urgent] QDEF=urgent",
    "CLASSCFG[low] QDEF=low",
)


def take_finished(queue, count):
    """The server's records of the queue's jobs since the last call, each with the CPUs that it saw."""
    seen, jobs = queue.cpus_seen(), queue.scheduler.jobs()
    queue.guest.remove("/vm/home/*/timed-jobs")
    assert len(seen) == count
    assert {(jobs[name]["exit_status"], jobs[name]["start_count"]) for name in seen} == {("0", "1")}
    return [(jobs[name], cpus) for name, cpus in seen.items()]


def assert_each_ran_where_qstat_says(finished, mode):
    for job, cpus in finished:
        granted, layout = slots(job), published(job)
        if mode == "align":
            assert {host: len(each) for host, each in layout.items()} == {
                host: len(each) for host, each in granted.items()
            }, job
        else:
            assert not layout, job
        assert cpus == (layout or granted)[next(iter(granted))], job


def assert_audits_saw_jobs(queue):
    print(f"{queue.audits} clean audits, which checked a job {queue.checked} times")
    print(f"jobs on whose slots the scheduler resumed another: {sorted(queue.resumed_upon)}")
    assert queue.checked >= JOBS / 4
    assert "start-refused" not in queue.guest.syslog()


def has_backfill(finished):
    """Whether a job started before one that was queued earlier."""
    jobs = [(int(job["Job_Id"].split(".")[0].split("[")[0]), int(job["start_time"])) for job, _ in finished]
    return any(rank < later and start > sooner + 2 for rank, start in jobs for later, sooner in jobs)


def run_with_preemption(queue, count, state_of_victim):
    """A job that has a whole node gives way, and goes on when the queue lets it."""
    maui, cluster = queue.scheduler, queue.cluster
    victim = maui.start("-q low -r y -l nodes=1:ppn=8,walltime=2:00:00")
    urgent = maui.submit("-q urgent -l nodes=2:ppn=8,walltime=5:00")
    queue.audit_until("the preemption", urgent.is_listening)
    assert cluster.state(victim) == state_of_victim
    assert numbers(urgent.placement().cpus) == ALL_CPUS

    queue.suspended = victim if state_of_victim == "S" else None
    queue.submit(count - 2)
    urgent.tell_to_exit()
    queue.work_off(until_running=victim)

    assert numbers(Placement.of_status(victim.run(STATUS).stdout).cpus) == ALL_CPUS
    # Jobs that need both nodes wait for it.
    victim.tell_to_exit()
    queue.work_off()
    return take_finished(queue, count - 2)


@MAUI
@MODES
def test_mauis_queue_is_clean_through_backfill_preemption_and_dedicated_nodes(cluster, mode):
    maui = Maui(cluster)
    maui.make_queue("low")
    maui.make_queue("urgent")
    cluster.configure(mode=mode)
    queue, dedicated = MixedQueue(maui), JOBS // 20
    shared, finished = JOBS - dedicated, []

    for policy, state, count in ("SUSPEND", "S", shared // 2), ("REQUEUE", "Q", shared - shared // 2):
        with maui.running(*BACKFILL, *PREEMPTION, f"PREEMPTPOLICY {policy}"):
            finished += run_with_preemption(queue, count, state)
    assert_each_ran_where_qstat_says(finished, mode)
    assert has_backfill(finished)

    cluster.configure(mode=mode, node_access="single-job")
    with maui.running(*BACKFILL, "NODEACCESSPOLICY SINGLEJOB"):
        queue.submit(dedicated)
        queue.work_off()
    for job, cpus in take_finished(queue, dedicated):
        assert cpus == ALL_CPUS, job
        assert published(job) == dict.fromkeys(slots(job), ALL_CPUS), job
    assert_audits_saw_jobs(queue)


@MODES
def test_pbs_scheds_queue_is_clean(cluster, mode):
    scheduler = PbsSched(cluster)
    cluster.configure(mode=mode)
    # The server answers its start of such a job with "Unknown node-attribute".
    queue = MixedQueue(scheduler, with_procs=False)

    with scheduler.running():
        queue.submit(JOBS)
        queue.work_off()

    finished = take_finished(queue, JOBS)
    assert_each_ran_where_qstat_says(finished, mode)
    assert all("Job started on" in job["comment"] for job, _ in finished)
    assert_audits_saw_jobs(queue)
