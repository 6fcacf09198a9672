"""History, summaries and `nodes` under a mom."""

import time

import pytest

from harness.guest import OTHER_USER, SISTER, USER, wait_for
from harness.node import HISTORY
from harness.testbed import ANY_KIND, TORQUE_PREFIX
from harness.work import MEGABYTES, SECONDS, run_known_work
from marks import ALSO_UNDER_OPENPBS, MOMS_APART, REAL, SLOW

pytestmark = pytest.mark.guests(*ANY_KIND)

MB = 1 << 20


@SLOW
@MOMS_APART
def test_known_work_on_two_hosts_is_reported_within_a_twentieth_and_40_mb(cluster, guest):
    job = run_known_work(cluster)
    guest.write("/tmp/sister", guest.read(HISTORY, host=SISTER))

    [total] = cluster.first.cpusetctl(f"history --json --job {job.id} {HISTORY} /tmp/sister").json()["totals"]

    print(total)
    assert sorted(total["hosts"]) == ["tg036", "tg037"] and total["cpu_count"] == 4
    assert total["cpu_seconds"] == pytest.approx(SECONDS, rel=0.05)
    assert (total["memory_needed_at_least"] or total["memory_needed"]) / MB < MEGABYTES + 20
    assert MEGABYTES <= total["memory_needed"] / MB < MEGABYTES + 40
    assert total["memory_request"] == 800 * MB


@ALSO_UNDER_OPENPBS
def test_each_run_is_a_line_and_the_summary_ends_the_output_with_the_name_as_text(cluster, guest):
    node = cluster.first
    node.configure(job_summary=True)
    # The real servers get milder names. They refuse the odd one, or can't deliver an output file for it.
    name = "a.b-c" if guest.machine.openpbs else "a=b%s" if TORQUE_PREFIX else 'a"\x1b[2J'
    job = cluster.start("tg036:ppn=3", "-N", name)
    cluster.requeue(job)
    cluster.run(job)

    job.exit_after("echo own; sleep 2")
    cluster.wait(job)

    lines = wait_for("the summary", lambda: job.notices()[-5:])
    assert lines[0].startswith(f"cpusetctl: job {job.id} ran for") and job.output().endswith("all 3\n")
    assert "=3" in lines[1] and "CPUs 0-2, memory nodes 0" in lines[2] and "of 3 CPUs" in lines[4]
    assert "neednodes" not in lines[1]
    runs = node.history(f"--user {USER} --since 1h")
    assert [(run["id"], run["name"], run["reaped"]) for run in runs] == [(job.id, name, False)] * 2
    assert "\x1b" not in guest.read(HISTORY) + node.cpusetctl("history").stdout
    assert node.history(f"--user {OTHER_USER}") == []


@MOMS_APART
@ALSO_UNDER_OPENPBS
def test_one_host_names_the_others_and_gives_no_advice(cluster, guest):
    cluster.first.configure(job_summary=True)
    job = cluster.start(*cluster.asking_for("tg036:ppn=3+tg037:ppn=1", mem=600))
    assert cluster.sister.shown(job.id)["missing_hosts"] == ["tg036"]

    job.exit_after("echo own; sleep 2")
    cluster.wait(job)

    assert "missing:   what it used on tg037," in wait_for("the summary", lambda: job.notices())[-1]
    assert "advice" not in job.output()
    # Without a file, `history` would also ask the server, and OpenPBS's has every host's line.
    totals = [node.total(job.id, HISTORY) for node in cluster.nodes]
    assert [total["missing_hosts"] for total in totals] == [["tg037"], ["tg036"]]
    assert {total["memory_needed"] for total in totals} == {None}
    assert "missing: tg037" in cluster.first.cpusetctl(f"history --job {job.id} {HISTORY}").stdout
    guest.write("/tmp/sister", guest.read(HISTORY, host=SISTER))
    whole = cluster.first.total(job.id, HISTORY, "/tmp/sister")
    assert whole["missing_hosts"] == [] and whole["memory_needed"] > 0


def servers_walltime(cluster, job):
    return cluster.first.total(job.id, f"{cluster.first.pbs_home}/server_priv/accounting/*")["walltime"]


@REAL
@ALSO_UNDER_OPENPBS
def test_the_walltime_leaves_out_a_suspension(cluster):
    job = cluster.start("tg036:ppn=1")
    cluster.wait_for_session(job)
    cluster.suspend(job)
    time.sleep(6)
    cluster.resume(job)
    cluster.finish(job)

    assert cluster.first.total(job.id)["walltime"] == pytest.approx(servers_walltime(cluster, job), abs=1)


@REAL
def test_a_job_from_before_setup_has_its_whole_walltime(bare_cluster):
    job = bare_cluster.start("tg036:ppn=1")
    time.sleep(6)
    bare_cluster.setup()
    bare_cluster.finish(job)

    walltime = bare_cluster.first.total(job.id)["walltime"]
    assert walltime > 6 and walltime == pytest.approx(servers_walltime(bare_cluster, job), abs=1)


@ALSO_UNDER_OPENPBS
def test_a_reaped_job_is_in_the_history(cluster):
    node = cluster.first
    node.leave_orphan("999.tg036", "1", USER)

    node.cpusetctl("reconcile")

    assert [(run["id"], run["reaped"]) for run in node.history()] == [("999.tg036", True)]


@ALSO_UNDER_OPENPBS
def test_nodes_tells_a_user_where_there_is_room(cluster, guest):
    cpus = guest.machine.cpus
    cluster.start("tg036:ppn=3")

    def free():
        answer = cluster.first.cpusetctl("nodes --json", user=OTHER_USER).json()
        return [(node["name"], node["cpus"], node["free_cpus"]) for node in answer["nodes"]]

    assert free() == [("tg036", cpus, cpus - 3), ("tg037", cpus, cpus)]
    assert ["tg036", "###" + "." * (cpus - 3), "free"] == cluster.first.cpusetctl("nodes").stdout.split()[5:8]


@REAL
def test_the_servers_accounting_log_is_read_beside_the_nodes_history(cluster):
    job = cluster.start("tg036:ppn=2+tg037:ppn=2")
    cluster.finish(job)

    def totals(*files):
        logs = f"{cluster.first.pbs_home}/server_priv/accounting/* {' '.join(files)}"
        return cluster.first.cpusetctl(f"history --json --job {job.id} {logs}").json()["totals"]

    [total] = wait_for("the record", totals)
    assert (total["hosts"], total["cpu_count"]) == (["tg036", "tg037"], 4)
    # One node's line can raise a lower bound, but doesn't replace the record of the whole job.
    [merged] = totals(HISTORY)
    assert all(merged[key] == total[key] for key in ("hosts", "cpu_count", "walltime", "is_whole"))
