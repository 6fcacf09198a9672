"""`threads_per_core`, on hosts of 2 sockets of 2 cores with 2 threads."""

import pytest

from harness.guest import SISTER

pytestmark = [
    pytest.mark.guests("v2", cores=2, threads=2),
    pytest.mark.also("openpbs", pytest.mark.guests("v1", "v2-systemd", cores=2, threads=2, openpbs=True)),
]


def test_a_job_gets_the_first_thread_of_each_core_and_nobody_gets_the_others(cluster, guest):
    cluster.configure(slots="core", threads_per_core=1)
    node = cluster.first
    job = cluster.start("tg036:ppn=2+tg037:ppn=1")
    assert (job.placement().cpus, job.task_placement(SISTER).cpus) == ("0,2", "0")
    assert job.run("env -u OMP_NUM_THREADS nproc").stdout == "2\n"

    node.configure(slots="core")
    assert cluster.start("tg036:ppn=1").placement().cpus == "4-5"
    for each in cluster.jobs if guest.machine.openpbs else []:
        cluster.wait_for_session(each)
    assert node.shown(job.id)["verdict"] == "ok"
    assert node.cpusetctl("reconcile --move --json").json()["actions"] == []
    assert 'free_cpus{numa="0"} 0' in node.cpusetctl("metrics").stdout

    cluster.suspend(job)
    node.configure(slots="core", threads_per_core=1)
    cluster.resume(job)
    assert (node.cpuset(job.id).cpus, node.findings()) == ("0,2", [])


def test_show_and_metrics_give_a_jobs_cgroup(cluster):
    job = cluster.start("tg036:ppn=1")
    path = job.run("cat /proc/self/cpuset").stdout.strip()

    assert cluster.first.shown(job.id)["cgroup"] == path
    assert f'job_info{{jobid="{job.id}",cgroup="{path}"}} 1' in cluster.first.cpusetctl("metrics").stdout
    has_slots = not cluster.guest.machine.openpbs
    assert ["SLOTS" in cluster.first.cpusetctl(name).stdout for name in ("show", "nodes")] == [has_slots] * 2


def test_doctor_says_when_threads_per_core_has_no_effect(cluster):
    cluster.first.configure(threads_per_core=1)

    assert 'slots = "core"' in cluster.first.checks()["threads"]["cure"]
