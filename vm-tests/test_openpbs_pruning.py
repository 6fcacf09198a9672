"""Jobs with `tolerate_node_failures`, which start on spare chunks that a site's launch hook then releases."""

import pytest

from harness.faults import broken_settings
from harness.guest import FIRST, OTHER_USER, SISTER, wait_for
from marks import UNDER_OPENPBS

pytestmark = UNDER_OPENPBS

# The result has to be kept in a variable. OpenPBS returns the job without counting the reference, so
# pbs_python crashes if the result is dropped.
PRUNE = """
if event.job.in_ms_mom() and "PBS_NODEFILE" in event.env and event.job.tolerate_node_failures:
    kept = event.job.release_nodes(keep_select="{}")
    if kept is None:
        event.reject("too few nodes are left")
"""
TOLERANT = "-W", "tolerate_node_failures=job_start"


def prune_to(cluster, select, order=2):
    """cpusetctl's hook has the order 1. Of two hooks with the same order, the older runs first."""
    cluster.add_sites_hook("prune", "execjob_launch", PRUNE.format(select), order=order)


def wait_until_a_clean_up_shows(cluster, job, expected):
    """OpenPBS lets no hook set anything at a resize, so qstat follows only with the next clean-up."""
    cluster.wait_for_session(job)
    cluster.run_periodic_hook()
    cluster.wait_until_shown(job, expected)


@pytest.mark.parametrize("runs_first", ["ours", "the site's"])
def test_a_job_that_is_pruned_to_its_first_chunk_frees_the_rest_before_its_script_runs(cluster, runs_first):
    cluster.configure(limit_memory=True)
    prune_to(cluster, "ncpus=1:mem=100mb", order=2 if runs_first == "ours" else 1)
    if runs_first != "ours":
        # This installs our hook anew, which makes it the younger one.
        cluster.run_periodic_hook()

    job = cluster.start("tg036:ppn=1:mem=100mb+tg036:ppn=2:mem=200mb+tg037:ppn=2:mem=100mb", *TOLERANT)

    assert (job.placement(), cluster.first.memory_limit(job.id)) == (("2", "0-1"), 100)
    wait_for("the sister to be freed", lambda: not cluster.sister.cpusets() + cluster.sister.records())
    wait_until_a_clean_up_shows(cluster, job, {FIRST: ("2", "0-1")})
    other = cluster.start("tg036:ppn=3+tg037:ppn=4", user=OTHER_USER)
    assert [other.placement().cpus, other.task_placement(SISTER).cpus] == ["0-1,3", "0-3"]
    assert (job.task_placement().cpus, cluster.qstat(job)["run_count"]) == ("2", "1")


def test_a_sister_that_loses_one_of_its_chunks_keeps_the_others_share(cluster, guest):
    cluster.configure(limit_memory=True)
    prune_to(cluster, "ncpus=1:mem=100mb+ncpus=1:mem=200mb")

    job = cluster.start("tg036:ppn=1:mem=100mb+tg037:ppn=1:mem=200mb+tg037:ppn=2:mem=100mb", *TOLERANT)

    assert (job.task_placement(SISTER), cluster.sister.memory_limit(job.id)) == (("2", "0-1"), 200)
    # The hosts share their pids, so a clean-up would fill an empty cpuset with the first host's processes.
    job.run(f"{job.pbsdsh_path} -n 1 -- /bin/sleep 999 >/dev/null 2>&1 &")
    guest.pid_of("/bin/sleep 999")
    wait_until_a_clean_up_shows(cluster, job, {FIRST: ("0", "0-1"), SISTER: ("2", "0-1")})
    assert cluster.start("tg037:ppn=3").placement().cpus == "0-1,3"


def test_a_job_that_is_pruned_to_one_numa_vnode_stays_on_that_vnodes_cpus(cluster):
    with cluster.numa_vnodes(cluster.sister):
        prune_to(cluster, "ncpus=2")

        job = cluster.start("tg037[1]:ppn=2+tg037[0]:ppn=2", *TOLERANT)

        assert job.placement() == job.task_placement() == ("2-3", "0-1")
        wait_until_a_clean_up_shows(cluster, job, {SISTER: ("2-3", "0-1")})
        assert cluster.start("tg037[0]:ppn=2").placement().cpus == "0-1"


def test_a_job_goes_on_without_a_sister_that_cannot_confine_it(cluster):
    prune_to(cluster, "ncpus=1+ncpus=1")
    with broken_settings(cluster.sister):
        job = cluster.start("tg036:ppn=1+tg037:ppn=1+tg036:ppn=1", *TOLERANT)
        cluster.wait_for_session(job)

        assert cluster.qstat(job)["exec_vnode"] == "(tg036:ncpus=1)+(tg036:ncpus=1)"
        assert job.placement() == ("0-1", "0-1")
        cluster.wait_until_shown(job, {FIRST: ("0-1", "0-1")})
        assert cluster.sister.cpusets() == cluster.sister.records() == []
        assert cluster.vnodes() == {FIRST: "free", SISTER: "offline"}


@pytest.mark.parametrize("host", [FIRST, SISTER])
def test_a_resize_that_another_hook_refuses_requeues_the_job_and_leaves_nothing(cluster, guest, host):
    prune_to(cluster, "ncpus=1+ncpus=1")
    refuse = f"if pbs.get_local_nodename() == '{host}' and event.job.run_count == 1: event.reject('no')"
    cluster.add_sites_hook("refuse", "execjob_resize", refuse, order=2)
    job = cluster.submit("tg036:ppn=1+tg037:ppn=1+tg037:ppn=2", *TOLERANT)

    assert not cluster.try_run(job)

    assert f"job {job.id}: placed again" in guest.syslog()
    assert cluster.state(job) == "Q"
    wait_for("empty nodes", lambda: not any(node.cpusets() or node.records() for node in cluster.nodes))
    assert set(cluster.vnodes().values()) == {"free"}
    cluster.run(job)
    assert [job.placement().cpus, job.task_placement(SISTER).cpus] == ["0", "2"]
