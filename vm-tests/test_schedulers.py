"""What Maui and pbs_sched make of a job, on two nodes of 2 sockets with 4 cores each."""

import pytest

from harness.guest import FIRST, OTHER_USER, SISTER, USER, wait_for
from harness.mixed_queue import MixedQueue, slots
from harness.schedulers import Maui, PbsSched
from harness.storm_server import numbers
from marks import MAUI, REAL, WITHOUT_TORQUES_CGROUPS

pytestmark = [pytest.mark.guests("v1", cores=4), REAL, WITHOUT_TORQUES_CGROUPS]

EXACTNODE = "JOBNODEMATCHPOLICY EXACTNODE"


def usage(cluster, options=""):
    """Its exit status, and of its one row the three figures and the reasons."""
    result = cluster.first.cpusetctl(f"usage --json {options}", check=False)
    [row] = result.json()["rows"]
    return result.status, (row["requested"], row["granted"], row["held"]), "; ".join(row["reasons"])


def cpusets(cluster, job):
    return {node.name: node.cpuset(job.id).cpus for node in cluster.nodes if job.id in node.cpusets()}


def findings(cluster):
    audit = cluster.first.cpusetctl("audit --cluster --json", check=False).json()
    return [(finding["kind"], finding["host"]) for finding in audit["findings"]]


# Faults that sites have reported.


@MAUI
def test_one_cpu_on_each_dedicated_node_passes_maxproc_but_not_usage(cluster):
    maui = Maui(cluster)
    cluster.configure(node_access="single-job")
    with maui.running(EXACTNODE, "NODEACCESSPOLICY SINGLEJOB", "USERCFG[DEFAULT] MAXPROC=4"):
        job = maui.start("-l nodes=2:ppn=1")
        other = maui.submit("-l nodes=1:ppn=1", user=OTHER_USER)
        wait_for(
            "Maui's verdict", lambda: "cannot run" in maui.client(f"checkjob {other.id}", check=False).stdout
        )

        assert slots(cluster.qstat(job)) == {FIRST: {0}, SISTER: {0}}
        assert cpusets(cluster, job) == {FIRST: "0-7", SISTER: "0-7"}
        status, figures, reasons = usage(cluster, "--limit 4")
        assert (status, figures) == (1, (2, 2, 16))
        assert "each job holds whole nodes" in reasons


@MAUI
@pytest.mark.parametrize("setting", ["resources_max", "resources_default"])
def test_a_job_that_inherits_its_queues_nodes_is_confined_on_each_and_usage_says_why(cluster, setting):
    maui, queue = Maui(cluster), setting.replace("_", "")[:15]
    maui.make_queue(queue)
    cluster.qmgr(f"set queue {queue} {setting}.nodes=2")
    with maui.running(EXACTNODE):
        job = maui.start(f"-q {queue}")
        if (
            setting == "resources_max"
            and "Resource_List.nodes" not in cluster.client(f"qstat -f {job.id}").stdout
        ):
            pytest.skip("only a Torque that is built with --enable-maxdefault hands on resources_max")

        assert cpusets(cluster, job) == {FIRST: "0", SISTER: "0"}
        _, figures, reasons = usage(cluster)
        assert figures == (2, 2, 2)
        assert setting in reasons


@MAUI
@pytest.mark.parametrize("resource, asked", [("ncpus", 4), ("procs", 3)])
def test_a_job_that_is_granted_one_slot_gets_one_cpu_and_the_request_that_works(cluster, resource, asked):
    maui = Maui(cluster)
    with maui.running(EXACTNODE):
        job = maui.start(f"-l {resource}={asked}")

        assert list(slots(cluster.qstat(job)).values()) == [{0}]
        assert list(cpusets(cluster, job).values()) == [job.placement().cpus] == ["0"]
        _, figures, reasons = usage(cluster)
        assert figures == (asked, 1, 1)
        assert resource in reasons
        cluster.finish(job)
        assert f"submit it with: -l nodes=1:ppn={asked}" in wait_for("its output", job.output)
        assert len(numbers(maui.start(f"-l nodes=1:ppn={asked}").placement().cpus)) == asked


# The comment.


def test_the_layout_stands_before_pbs_scheds_text_and_comes_back_after_a_stopped_queue(cluster):
    scheduler = PbsSched(cluster)
    cluster.configure(mode="align")
    MixedQueue(scheduler)
    with scheduler.running():
        job = scheduler.start(f"-l nodes={FIRST}:ppn=2+{SISTER}:ppn=3")
        layout = f"cpuset {FIRST}:0-1+{SISTER}:0-2 memset {FIRST}:0-1+{SISTER}:0-1"
        assert cluster.comment(job).startswith(f"{layout} | Job started on ")

        cluster.client("qstop batch")
        try:
            wait_for("pbs_sched to write over it", lambda: cluster.comment(job).startswith("Not Running"))
            both = [("unpublished", FIRST), ("unpublished", SISTER)]
            wait_for("audit to tell", lambda: findings(cluster) == both)
            assert cluster.sister.shown(job.id)["cpus"] == "0-2"
        finally:
            cluster.client("qstart batch")

        def is_mended():
            # A cycle that began before qstart writes over it once more.
            cluster.first.cpusetctl("reconcile", check=False)
            return not findings(cluster)

        wait_for("reconcile to publish it again", is_mended)
        assert cluster.comment(job).startswith(f"{layout} | Not Running")


# Suspension.


@MAUI
def test_audit_tells_when_maui_resumes_a_job_on_slots_that_another_has_by_then(cluster):
    maui = Maui(cluster)
    cluster.configure(mode="align")
    MixedQueue(maui)
    suspended = cluster.start(f"{FIRST}:ppn=4")
    cluster.suspend(suspended)
    newcomer = cluster.start(f"{FIRST}:ppn=4")

    # Maui counts four free CPUs, and doesn't know that they aren't the job's.
    with maui.running():
        cluster.wait(suspended, "R")

        assert slots(cluster.qstat(suspended)) == slots(cluster.qstat(newcomer))
        wait_for("audit to tell", lambda: findings(cluster) == [("overlap", FIRST)])


# A start that is refused.


def refuse_a_start(scheduler, host):
    """Returns the job, once its owner can read why it waits."""
    cluster = scheduler.cluster
    [node] = [node for node in cluster.nodes if node.name == host]
    # The server counts more CPUs than that leaves.
    node.configure(reserved="0-6")
    job = scheduler.submit(f"-l nodes={FIRST}:ppn=2+{SISTER}:ppn=2")

    def is_explained():
        shown = cluster.client(f"qstat -f -1 {job.id}", user=USER).stdout
        return "job_state = Q" in shown and f"cpusetctl: refused on {host}: " in shown

    wait_for("qstat to say why", is_explained)
    assert not job.has_started()
    return job


def mend(cluster):
    for node in cluster.nodes:
        node.configure()
        cluster.refresh(node)


@MAUI
@pytest.mark.parametrize("host", [FIRST, SISTER])
def test_a_refused_job_says_why_while_maui_defers_it_and_runs_when_released(cluster, host):
    maui = Maui(cluster)
    with maui.running():
        job = refuse_a_start(maui, host)
        wait_for("Maui to defer it", lambda: "Defer" in maui.client(f"checkjob {job.id}").stdout)
        mend(cluster)
        assert "refused on" in cluster.comment(job)

        maui.client(f"releasehold -a {job.id.split('.')[0]}")

        assert maui.wait_for_start(job).placement().cpus == "0-1"
        assert not cluster.comment(job)


@MAUI
def test_with_a_short_defertime_a_refused_job_runs_once_the_node_is_mended(cluster):
    maui = Maui(cluster)
    with maui.running("DEFERTIME 00:00:10"):
        job = refuse_a_start(maui, FIRST)
        mend(cluster)

        assert maui.wait_for_start(job).placement().cpus == "0-1"
