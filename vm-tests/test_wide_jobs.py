"""A job on many hosts costs its first node a few clients, and the server a little for each host."""

from contextlib import contextmanager

import pytest

from harness import faults
from harness.guest import SISTER
from harness.testbed import ANY_KIND, TORQUE_PREFIX
from harness.wide_job import DIRECTORY, WideJob
from marks import WITHOUT_TORQUES_CGROUPS

pytestmark = pytest.mark.guests(*ANY_KIND)

# To tg037, which sees only its own slot, this looks like a job on 17 hosts.
SEVENTEEN = "+".join(["tg036:ppn=1"] * 16 + ["tg037:ppn=1"])
REPEATS_A_HOST = pytest.mark.skipif(
    bool(TORQUE_PREFIX), reason="a real mom hangs on a host that is named so often"
)
CALLS = "/vm/calls"


@contextmanager
def logged_clients(cluster, node, **settings):
    """Yields a function that returns each call so far as its client and first option."""
    cluster.guest.write(CALLS, "")
    scripts = {name: f'echo {name} $1 >>{CALLS}; exec $real "$@"' for name in ("qstat", "qalter", "pbsnodes")}
    with faults.clients(cluster, node, settings, momctl=f"echo momctl >>{CALLS}; exit 1", **scripts):
        yield lambda: cluster.guest.read(CALLS).splitlines()


def test_by_default_the_first_node_asks_no_sister(node):
    node.configure(pbs_bin=DIRECTORY)
    job = WideJob(node, 10_000)

    assert job.prologue().status == 0
    assert (job.calls(), job.comment()) == (["qstat"], "")
    job.epilogue()


def test_the_layout_of_ten_thousand_hosts_is_collected_by_a_few_clients_and_folded(node):
    node.configure(pbs_bin=DIRECTORY, mode="align", start_timeout=200, client_timeout=100)
    job = WideJob(node, 10_000, late=100)

    assert job.prologue().status == 0
    assert job.comment() == "cpuset #1-9900:0-1+#9901-10000:8-9 memset #1-9900:0-1+#9901-10000:1"
    assert len(job.calls()) <= 20
    job.epilogue()


@pytest.mark.parametrize("fault", ["a long comment", "an odd request"])
def test_a_jobs_own_fault_leaves_the_node_in_service(node, fault):
    node.configure(pbs_bin=DIRECTORY, mode="align")
    parts = "".join(f"<lprocs.{index}>1</lprocs.{index}>" for index in range(2_000))
    job = WideJob(
        node, 2, request=f"<req_information>{parts}</req_information>" * (fault == "an odd request")
    )
    job.set_comment("x" * 140_000 * (fault == "a long comment"))

    for _ in range(3):
        refused = job.prologue()
        assert refused.status != 0 and "mend it with" in refused.stderr

    assert (node.health(), node.cpusets()) == ("OK\n", [])


@REPEATS_A_HOST
@pytest.mark.parametrize(
    ("mode", "calls"), [("exact", ["pbsnodes -x"]), ("align", ["pbsnodes -x", "qstat -s", "qalter -W"])]
)
def test_a_sister_of_a_wide_job_never_reads_the_whole_job(cluster, mode, calls):
    with logged_clients(cluster, cluster.sister, mode=mode, limit_memory=True) as called:
        job = cluster.start(SEVENTEEN, "-l", "mem=1700mb")
        assert called() == calls

    assert job.task_placement(SISTER).cpus == "0"
    assert cluster.sister.memory_limit(job.id) == 100
    layout = "cpuset tg036:0-15+tg037:0 memset tg036:0-1+tg037:0-1"
    assert cluster.comment(job) == (layout if mode == "align" else "")


@REPEATS_A_HOST
def test_a_sister_asks_qstat_if_a_wide_job_may_be_exclusive(cluster):
    job = cluster.start(SEVENTEEN, "-n")

    assert job.task_placement(SISTER).cpus == "0-15"


def test_a_first_node_that_may_read_the_job_runs_no_momctl(cluster):
    with logged_clients(cluster, cluster.first) as called:
        cluster.start("tg036:ppn=2+tg037:ppn=2")
        assert called() == ["qstat -x"]


def test_a_first_node_that_may_not_read_the_job_does_not_wait_long_for_a_mute_sister(cluster):
    cluster.permit("none")
    with faults.clients(cluster, cluster.sister, momctl="exec sleep 1000"):
        job = cluster.start("tg037:ppn=2+tg036:ppn=2")

    lines = [line for line in cluster.guest.syslog().splitlines() if f"{job.id}: taken to run" in line]
    assert len(lines) == 1 and "within 1.8 s" in lines[0]


@WITHOUT_TORQUES_CGROUPS
def test_a_first_node_that_may_not_publish_refuses_a_job_whose_sister_needs_a_layout(cluster):
    cluster.permit("none")
    cluster.first.configure(mode="align")
    job = cluster.submit("tg037:ppn=2+tg036:ppn=2")

    assert not cluster.try_run(job)
    assert "operators += root@tg037" in cluster.guest.syslog()
    # Torque runs no epilogue on a sister if the first node has failed.
    cluster.first.cpusetctl("reconcile", check=False)
