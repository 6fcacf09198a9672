"""OpenPBS's scheduler preempts by itself, on two nodes of 2 sockets with 2 cores each."""

from contextlib import contextmanager

import pytest

from harness.guest import FIRST, OTHER_USER, SISTER, wait_for
from harness.job import STATUS
from harness.node import Placement
from marks import UNDER_OPENPBS

pytestmark = UNDER_OPENPBS


def started(cluster, *request, **options):
    job = cluster.submit(*request, **options)
    wait_for(f"the scheduler to start job {job.id}", job.is_listening)
    return job


def placement_now(job):
    return Placement.of_status(job.run(STATUS).stdout)


def assert_clean(cluster, checked):
    audit = cluster.first.cpusetctl("audit --json").json()
    assert (audit["findings"], audit["checked"]) == ([], checked)


@contextmanager
def vnodes_of_other_names(cluster):
    """The sister has a CPU on its own vnode, and the others on two that aren't named after it."""
    sizes = {SISTER: 1, "left": 1, "right": 2}
    lines = [f"{vnode}: resources_available.ncpus = {size}" for vnode, size in sizes.items()]
    with cluster.vnode_definitions(cluster.sister, lines, ["left", "right"]):
        wait_for("the vnodes", lambda: "right" in cluster.vnodes())
        yield


@pytest.mark.parametrize("order, state", [("S", "S"), ("R", "Q")], ids=["suspend", "requeue"])
def test_a_preempted_job_gives_up_its_cpus_and_goes_on_with_others(cluster, order, state):
    cluster.schedule_with_preemption(order)
    victim = started(cluster, "tg036:ppn=2+tg037:ppn=2", "-r", "y")
    assert victim.placement() == victim.task_placement(SISTER) == ("0-1", "0-1")
    cluster.wait_until_shown(victim, dict.fromkeys([FIRST, SISTER], ("0-1", "0-1")))

    urgent = started(cluster, "tg036:ppn=3+tg037:ppn=3", "-q", "urgent", user=OTHER_USER)

    assert cluster.state(victim) == state
    assert urgent.placement() == urgent.task_placement(SISTER) == ("0-2", "0-1")
    assert [victim.id in node.cpusets() for node in cluster.nodes] == [state == "S"] * 2
    cluster.wait_until_shown(urgent, dict.fromkeys([FIRST, SISTER], ("0-2", "0-1")))
    assert_clean(cluster, 2 if state == "S" else 1)

    # With the scheduler paused, a job takes the victim's old CPUs before the victim can come back.
    cluster.qmgr("set server scheduling=false")
    cluster.finish(urgent)
    wait_for("the sister to be freed", lambda: urgent.id not in cluster.sister.cpusets())
    squatter = cluster.start("tg036:ppn=2+tg037:ppn=2", "-q", "urgent")
    assert squatter.placement() == ("0-1", "0-1")
    cluster.qmgr("set server scheduling=true")
    cluster.wait(victim, "R")

    assert placement_now(victim) == victim.task_placement(SISTER) == ("2-3", "0-1")
    cluster.wait_until_shown(victim, dict.fromkeys([FIRST, SISTER], ("2-3", "0-1")))
    assert_clean(cluster, 2)


def test_a_job_on_vnodes_of_any_name_gets_their_sum_and_is_preempted_and_resumed(cluster):
    with vnodes_of_other_names(cluster):
        cluster.schedule_with_preemption("S")
        victim = started(cluster, "tg037:ppn=4")
        assert all(f"{vnode}:" in cluster.qstat(victim)["exec_vnode"] for vnode in (SISTER, "left", "right"))
        assert victim.placement() == ("0-3", "0-1")

        urgent = started(cluster, "tg037:ppn=2", "-q", "urgent", user=OTHER_USER)
        assert (cluster.state(victim), urgent.placement()) == ("S", ("0-1", "0-1"))
        cluster.finish(urgent)

        cluster.wait(victim, "R")
        assert placement_now(victim) == ("0-3", "0-1")
        cluster.wait_until_shown(victim, {SISTER: ("0-3", "0-1")})
