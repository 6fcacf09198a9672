"""`show` tells a job's owner why the job doesn't start, on a host that the job isn't on."""

import pytest

from harness.guest import OTHER_USER, SISTER, wait_for
from harness.testbed import ANY_KIND
from marks import MOMS_APART, OUR_LIMITS, REAL, UNDER_OPENPBS

pytestmark = pytest.mark.guests(*ANY_KIND)
OPENPBS = UNDER_OPENPBS[0]
REPORT = "resources_available.cpusets"
TOO_LARGE = f"{SISTER}: it asks for 900mb of memory on {SISTER}"
OFFER = f"{SISTER}: the server offers mem="


def row(cluster, job):
    shown = cluster.first.cpusetctl(f"show --json '{job.id}'", user=job.user).json()
    return (shown["jobs"] + shown["other_hosts"])[-1]


def wait_for_refusal(cluster, job, start):
    # Under OpenPBS, a periodic event that is under way can send its report after the refusal's. The next
    # one then has the refusal, two minutes later.
    wait_for(start, lambda: (row(cluster, job)["refusal"] or "").startswith(start), limit=200)
    assert row(cluster, job)["status"] == "refused"


def refuse_under_openpbs(cluster, job):
    cluster.sister.configure(limit_memory=True, reserved_memory="1500mb")
    cluster.client(f"qrun '{job.id}'", check=False)
    cluster.wait(job, "Q")


@pytest.mark.parametrize("permission", ["query", "none"])
@OUR_LIMITS
def test_a_torque_node_that_may_not_write_the_comment_reports_what_the_server_would_show(cluster, permission):
    cluster.permit(permission)
    cluster.sister.configure(limit_memory=True, reserved_memory="1500mb")
    job = cluster.submit("tg037:ppn=1", "-l", "mem=900mb")

    assert not cluster.try_run(job)
    cluster.refresh(cluster.sister)

    assert "refused" not in cluster.comment(job)
    wait_for_refusal(cluster, job, TOO_LARGE if permission == "query" else f"{SISTER}: the node is well, so")
    assert ("900mb" in cluster.client("pbsnodes -x", user=OTHER_USER).stdout) == (permission == "query")
    cluster.sister.configure()
    cluster.run(job)
    assert row(cluster, job)["refusal"] is None


def test_a_torque_jobs_comment_is_passed_on(cluster):
    job = cluster.submit("tg037:ppn=1")
    cluster.client(f"qalter -W 'comment=Not Running: Not enough memory available' {job.id}")

    text = cluster.first.cpusetctl(f"show {job.id}", user=job.user).stdout

    assert text.endswith("has no CPUs yet\n  its comment: Not Running: Not enough memory available\n")


@REAL
@MOMS_APART
def test_another_users_suspended_job_is_not_said_to_be_on_no_node(cluster):
    cluster.permit("none")
    job = cluster.start("tg037:ppn=1")
    cluster.suspend(job)
    cluster.refresh(cluster.sister)

    def told():
        return cluster.first.cpusetctl(f"show {job.id}", user=OTHER_USER, check=False).stderr

    wait_for("the sister's report", lambda: f"it is suspended on {SISTER}" in told())
    cluster.resume(job)


@OPENPBS
@pytest.mark.parametrize("first_chunk", ["", "tg036:ppn=1+"])
def test_a_refusal_on_any_openpbs_host_is_told_until_the_job_has_run(cluster, first_chunk):
    cluster.change("set server query_other_jobs=true", undo="unset server query_other_jobs")
    job = cluster.submit(f"{first_chunk}tg037:ppn=1:mem=900mb")

    refuse_under_openpbs(cluster, job)

    wait_for_refusal(cluster, job, OFFER)
    cluster.sister.configure()
    cluster.client(f"pbsnodes -r {SISTER}")
    cluster.run(job)
    cluster.requeue(job)
    assert (row(cluster, job)["status"], row(cluster, job)["refusal"]) == ("queued", None)


@OPENPBS
def test_a_report_has_only_the_kind_of_cause_if_the_openpbs_server_hides_jobs(cluster):
    cluster.change("set server query_other_jobs=false", undo="unset server query_other_jobs")
    job, sibling = cluster.submit_array("tg037:ppn=1:mem=900mb", 2)

    refuse_under_openpbs(cluster, job)

    wait_for_refusal(cluster, job, f"{SISTER}: the server offers more memory or GPUs there")
    assert row(cluster, sibling)["status"] == "queued"


@OPENPBS
def test_the_schedulers_comment_and_the_cause_of_a_hold_are_told(cluster):
    cluster.change("set server query_other_jobs=true", undo="unset server query_other_jobs")
    cluster.sister.configure(limit_memory=True, reserved_memory="1500mb")
    # OpenPBS holds a job at its 21st try, and this count spares the others.
    held = cluster.submit("tg037:ppn=1:mem=900mb", "-W", "run_count=20")
    too_wide = cluster.submit("tg036:ppn=99")

    cluster.change("set server scheduling=true", undo="set server scheduling=false")

    cluster.wait(held, "H")
    wait_for_refusal(cluster, held, OFFER)
    assert "ncpus" in wait_for("the scheduler's comment", lambda: row(cluster, too_wide)["comment"])
    # The periodic event makes a new report, which has to keep the refusal.
    old = cluster.pbsnodes(cluster.sister)[REPORT]
    cluster.run_periodic_hook()
    wait_for("a new report", lambda: cluster.pbsnodes(cluster.sister)[REPORT] != old)
    text = cluster.first.cpusetctl(f"show {held.id}", user=held.user).stdout
    assert f"Its start was refused on {OFFER}" in text and f"qrls -h s {held.id}\n" in text


@OPENPBS
def test_a_first_start_is_not_running_until_it_has_begun(cluster, guest):
    job = cluster.submit("tg036:ppn=1+tg037:ppn=1")
    # While the sister's mom is stopped, the start neither fails nor succeeds.
    guest.run(f"kill -STOP {cluster.sister.mom_pid}")
    try:
        guest.spawn(f"{cluster.prefix}/bin/qrun {job.id}")
        cluster.wait(job, "R")
        assert row(cluster, job)["status"] == "starting"
    finally:
        guest.run(f"kill -CONT {cluster.sister.mom_pid}")

    wait_for("the job to run", lambda: row(cluster, job)["status"] == "running")
