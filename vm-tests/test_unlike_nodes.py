"""Whatever settings each of a job's nodes has, the server shows the CPUs that the job runs on."""

import pytest

from harness.guest import SISTER, wait_for
from harness.testbed import ANY_KIND
from marks import SLOW

pytestmark = pytest.mark.guests(*ANY_KIND)

BOTH = "tg036:ppn=2+tg037:ppn=2"


@pytest.mark.parametrize("mode", ["exact", pytest.param("observe", marks=SLOW)])
def test_a_first_node_that_needs_no_layout_publishes_that_of_its_sister(cluster, mode):
    cluster.first.configure(mode=mode)
    cluster.sister.configure(reserved="0-1")
    cluster.qmgr("set node tg037 np=14")
    expected = {"exact": "cpuset tg036:0-1+tg037:2-3 memset tg036:0-1+tg037:0-1"}
    expected["observe"] = "cpuset tg037:2-3 memset tg037:0-1"

    job = cluster.start(BOTH)

    assert (job.task_placement(SISTER).cpus, cluster.comment(job)) == ("2-3", expected[mode])
    cluster.client(f"qalter -W comment=lost {job.id}")

    def is_mended():
        cluster.sister.cpusetctl("reconcile", check=False)
        return cluster.comment(job) != "lost"

    # For a job's first minute, or until the server knows its session, the first node may still publish.
    wait_for("the layout", is_mended, limit=90)
    assert cluster.comment(job).endswith("| lost") and "tg037:2-3" in cluster.comment(job)


def test_nodes_that_all_have_the_defaults_need_no_permission(cluster):
    cluster.permit("none")

    job = cluster.start("tg037:ppn=2+tg036:ppn=2")

    assert (job.task_placement("tg036").cpus, cluster.comment(job)) == ("0-1", "")


@pytest.mark.parametrize("mode", ["exact", "observe"])
def test_a_rerun_drops_the_earlier_runs_layout(cluster, mode):
    for node in cluster.nodes:
        node.configure(mode="align")
    job = cluster.start(BOTH)
    stale = cluster.comment(job)
    cluster.requeue(job)
    for node in cluster.nodes:
        node.configure(mode=mode)
    cluster.start(BOTH)

    cluster.run(job)

    assert "cpuset tg036:0-1" in stale and "cpuset tg036:0-1" not in cluster.comment(job)
    cluster.client(f"qalter -W 'comment={stale}' {job.id}")
    cluster.first.cpusetctl("reconcile", check=False)
    assert "cpuset tg036:0-1" not in cluster.comment(job)
