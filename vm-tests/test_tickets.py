"""A job's owner asks on a login node why the job died or was slow. The jobs run on two hosts.

Under Torque the answer comes from `history_dir`. Under OpenPBS it comes from the server, with no setting.
"""

import pytest

from harness.guest import FIRST, OTHER_USER, SISTER, wait_for
from harness.testbed import ANY_KIND
from marks import MOMS_APART, REAL

# Other guests boot without the kernel's pressure figures, to spare the emulator.
SMALL = {"cores": 2, "kernel_args": ("psi=1",)}
pytestmark = [
    pytest.mark.guests(*ANY_KIND, **SMALL),
    pytest.mark.also("openpbs", pytest.mark.guests("v1", "v2-systemd", openpbs=True, **SMALL)),
    MOMS_APART,
]

NODES = "tg036:ppn=1+tg037:ppn=1"


@pytest.fixture(autouse=True)
def site(cluster, guest):
    guest.run("rm -rf /vm/share; mkdir /vm/share")
    share = {} if guest.machine.openpbs else {"history_dir": "/vm/share"}
    cluster.configure(limit_memory=True, default_memory="64mb", allow_swap=True, **share)


def ask(cluster, job):
    """Returns the job's totals and the text that its owner reads, once both hosts' lines are there."""

    def whole():
        answer = cluster.on_login_node(f"history --json --job {job.id}").json()
        return answer["totals"] if {line["host"] for line in answer["jobs"]} == {FIRST, SISTER} else None

    cluster.wait(job)
    [total] = wait_for("both hosts' lines", whole)
    text = cluster.on_login_node(f"history --job {job.id.split('.')[0]}").stdout
    print(text)
    assert {FIRST, SISTER} <= {line.split()[0] for line in text.splitlines() if line}
    return total, text


def test_a_crash_is_told_from_a_failure_and_only_to_its_owner_and_root(cluster):
    crash, failure = cluster.start(NODES), cluster.start(NODES)
    crash.exit_after("sh -c 'kill -SEGV $$'")
    failure.tell_to_exit(7)

    total, text = ask(cluster, crash)
    assert (total["ending"], total["exit_status"], "crashed (SIGSEGV)" in text) == ("crashed", 139, True)
    total, _ = ask(cluster, failure)
    assert (total["ending"], total["exit_status"]) == ("failed", 7)
    assert "crashed" in cluster.on_login_node(f"history --job {crash.id}", user="root").stdout
    assert "no such runs" in cluster.on_login_node(f"history --job {crash.id}", user=OTHER_USER).stdout


@REAL
def test_a_job_that_idles_until_its_walltime_is_over_is_told_from_one_that_is_deleted(cluster):
    deleted, late = cluster.start(NODES), cluster.start(NODES, "-l", "walltime=20")
    cluster.delete(deleted)

    assert ask(cluster, deleted)[0]["ending"] == "deleted"
    wait_for("the walltime to be over", lambda: cluster.state(late) == "C", limit=180)
    total, text = ask(cluster, late)
    assert (total["ending"], "out of time" in text, "its CPUs were idle" in text) == (
        "out_of_time",
        True,
        True,
    )
    log = f"{cluster.first.pbs_home}/server_priv/accounting/*"
    assert [cluster.first.total(job.id, log)["ending"] for job in (deleted, late)] == [
        "deleted",
        "out_of_time",
    ]


@pytest.mark.parametrize("permission", ["operator", "none"])
def test_a_kill_for_memory_on_a_sister_reaches_the_owner_and_qstat(cluster, guest, permission):
    if guest.machine.openpbs and permission == "none":
        pytest.skip("OpenPBS's moms need no permission")
    if not guest.machine.openpbs:
        cluster.permit(permission)
    job = cluster.start(NODES)
    job.task("dd if=/dev/zero of=/dev/null bs=100M count=1; true", SISTER)
    job.tell_to_exit(0)

    total, text = ask(cluster, job)
    assert (total["ending"], total["exit_status"]) == ("out_of_memory", 0)
    assert f"for lack of memory on {SISTER}, where its limit was 64mb; ask for more" in text
    [notice] = wait_for("the line in the job's output", job.notices)
    assert f"on {SISTER} for lack of memory" in notice
    shown = cluster.qstat(job)
    if guest.machine.openpbs:
        assert f'"{SISTER}": "killed for memory"' in shown["resources_used.diag_messages"]
    else:
        assert notice in shown["checkpoint_restart_status"]
        assert (f"killed for memory on {SISTER}" in shown.get("comment", "")) == (permission == "operator")


@REAL
def test_a_share_and_the_server_together_give_each_host_once(cluster):
    cluster.configure(history_dir="/vm/share")
    job = cluster.start(NODES)
    cluster.delete(job)
    wait_for("both hosts' files", lambda: len(cluster.guest.glob("/vm/share/users/*/*/*")) == 2)

    total, _ = ask(cluster, job)
    assert (total["ending"], sorted(total["hosts"]), total["cpu_count"]) == ("deleted", [FIRST, SISTER], 2)


def test_a_job_that_thrashes_on_a_sister_is_told_to_ask_for_more(cluster, guest, swap):
    job = cluster.start(NODES)
    job.task("timeout 8 dd if=/dev/zero of=/dev/null bs=100M; true", SISTER)
    cause = "hit its memory limit" if guest.kind.v1 else "of its time waiting for memory at its limit"
    running = cluster.sister.shown(job.id)
    assert cause in running["slow"] and running["memory_limit_hits"] > 0
    metrics = cluster.sister.cpusetctl("metrics").stdout
    assert f'limit_hits_total{{jobid="{job.id}"}} {running["memory_limit_hits"]}' in metrics
    assert (f'stall_seconds_total{{jobid="{job.id}",resource="memory"}}' in metrics) != guest.kind.v1
    job.tell_to_exit(0)

    total, text = ask(cluster, job)
    [remark] = total["remarks"]
    assert remark.startswith(f"on {SISTER} it ") and cause in remark and remark in text
    assert (total["ending"], total["memory_stall_seconds"] is None) == ("finished", guest.kind.v1)
