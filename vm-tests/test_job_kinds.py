"""Jobs other than a plain batch job that runs once."""

import pytest

from harness.guest import OTHER_USER, SISTER, wait_for
from harness.testbed import ANY_KIND
from marks import ALSO_UNDER_OPENPBS

pytestmark = pytest.mark.guests(*ANY_KIND)


def test_an_interactive_job_is_confined_and_keeps_its_terminal(cluster):
    cluster.start("tg036:ppn=8")
    job = cluster.start("tg036:ppn=2", interactive=True)

    assert job.placement() == job.task_placement() == ("8-9", "0-1")
    assert job.run("tty").stdout.startswith("/dev/pts/")
    cluster.finish(job)
    assert job.id not in cluster.first.cpusets()


@ALSO_UNDER_OPENPBS
def test_each_member_of_an_array_has_its_own_cpuset(cluster):
    one, two = (cluster.run(job) for job in cluster.submit_array("tg036:ppn=2+tg037:ppn=2", 2))

    assert cluster.first.cpusets() == cluster.sister.cpusets() == [one.id, two.id]
    assert [one.placement().cpus, two.placement().cpus] == ["0-1", "2-3"]
    cluster.finish(one)
    assert cluster.first.cpusets() == [two.id]
    assert [two.task_placement().cpus, two.task_placement(SISTER).cpus] == ["2-3", "2-3"]


def test_a_job_on_a_fragmented_node_gets_the_gaps(cluster):
    hole = cluster.start("tg036:ppn=2")
    cluster.start("tg036:ppn=6", user=OTHER_USER)
    cluster.finish(hole)
    job = cluster.start("tg036:ppn=3")

    assert cluster.qstat(job)["exec_host"] == "tg036/0-1,8"
    assert job.placement() == ("0-1,8", "0-1")


@pytest.mark.guests("v1", "v2-systemd")
def test_a_rerun_moves_to_its_new_slots(cluster):
    job = cluster.start("tg036:ppn=4+tg037:ppn=4")
    assert job.placement() == ("0-3", "0-1")
    cluster.requeue(job)
    cluster.start("tg036:ppn=8")
    cluster.start("tg037:ppn=1")

    cluster.run(job)

    assert cluster.qstat(job)["exec_host"] == "tg036/8-11+tg037/1-4"
    assert job.placement() == job.task_placement() == ("8-11", "0-1")
    assert job.task_placement(SISTER) == ("1-4", "0-1")


def test_an_exclusive_job_gets_the_whole_of_each_node(cluster):
    job = cluster.start("tg036:ppn=1+tg037:ppn=1", "-n")

    assert cluster.qstat(job)["exec_host"] == "tg036/0+tg037/0"
    for node in cluster.nodes:
        assert node.cpuset(job.id) == job.task_placement(node.name) == ("0-15", "0-1")


@pytest.mark.guests("v1", "v2-systemd")
def test_a_suspended_job_lends_its_cores_and_is_still_confined_when_it_resumes(cluster):
    job = cluster.start("tg036:ppn=4")
    cluster.suspend(job)

    urgent = cluster.start("tg036:ppn=6", user=OTHER_USER)
    assert urgent.placement().cpus == "0-5"
    cluster.finish(urgent)
    cluster.resume(job)

    assert job.run("grep Cpus_allowed_list /proc/self/status").stdout.split()[1] == "0-3"
    assert job.task_placement().cpus == "0-3"


@ALSO_UNDER_OPENPBS
def test_a_deleted_job_is_removed_from_both_nodes(cluster):
    job = cluster.start("tg036:ppn=2+tg037:ppn=2")
    assert cluster.first.cpusets() == cluster.sister.cpusets() == [job.id]

    cluster.delete(job)

    assert cluster.first.cpusets() == []
    wait_for("the sister's epilogue", lambda: not cluster.sister.cpusets())


def test_the_slots_come_from_pbsnodes_when_qstat_is_refused(cluster):
    cluster.permit("none")
    alone = cluster.start("tg037:ppn=8")
    spread = cluster.start("tg036:ppn=1+tg037:ppn=2")

    assert cluster.client(f"qstat -x {alone.id}", host=SISTER, check=False).status == 159
    assert alone.placement() == ("0-7", "0-1")
    assert spread.task_placement(SISTER) == ("8-9", "0-1")
