"""`show JOBID…`, on a job's node and on a host that it doesn't run on."""

import pytest

from harness.guest import OTHER_USER, SISTER, USER, wait_for
from harness.testbed import ANY_KIND
from marks import ALSO_UNDER_OPENPBS, MOMS_APART, REAL

pytestmark = pytest.mark.guests(*ANY_KIND)


def show(cluster, *ids, user=USER):
    """On the first host, which has none of the jobs on the sister."""
    return cluster.first.cpusetctl(
        "show --json " + " ".join(f"'{each}'" for each in ids), user=user, check=False
    )


def fields(rows, *names):
    return [tuple(row[name] for name in names) for row in rows]


def kernels_word(cluster, job, user=USER):
    if cluster.guest.machine.openpbs:
        cluster.run_periodic_hook()
    else:
        cluster.refresh(cluster.sister)

    def rows():
        return [row for row in show(cluster, job.id, user=user).json()["jobs"] if row["source"] == "kernel"]

    return wait_for("the sister's report", rows)


@MOMS_APART
@ALSO_UNDER_OPENPBS
def test_jobs_that_run_elsewhere_wait_have_ended_or_are_unknown_are_told_as_such(cluster):
    cluster.sister.configure(reserved_cores=1)
    ended = cluster.start("tg037:ppn=1")
    cluster.finish(ended)
    running, queued = cluster.start("tg037:ppn=1"), cluster.submit("tg037:ppn=1")
    # OpenPBS's mom sends the layout a moment after the start.
    wait_for("the layout", lambda: show(cluster, running.id).json()["jobs"][0]["cpus"])

    shown = show(cluster, ended.id, running.id.partition(".")[0], queued.id, "99999")

    assert fields(shown.json()["jobs"], "id", "status", "host", "cpus", "mems") == [
        (ended.id, "ended", None, None, None),
        (running.id, "running", SISTER, "1", "0-1"),
        (queued.id, "queued", None, None, None),
    ]
    assert (shown.status, shown.json()["error"]["kind"]) == (2, "no-such-job")
    assert fields(kernels_word(cluster, running), "cpus", "verdict") == [("1", "ok")]
    text = cluster.first.cpusetctl(f"show {running.id} {queued.id}", user=USER).stdout
    assert "the kernel's" in text and f"job {queued.id} is queued" in text


@MOMS_APART
def test_of_another_users_job_the_nodes_reports_tell(cluster):
    cluster.sister.configure(reserved_cores=1)
    job = cluster.start("tg037:ppn=2")

    assert fields(kernels_word(cluster, job, OTHER_USER), "host", "cpus") == [(SISTER, "1-2")]


@REAL
@ALSO_UNDER_OPENPBS
@MOMS_APART
def test_an_array_lists_its_members(cluster):
    first, second = cluster.submit_array("tg037:ppn=1", 2)
    cluster.run(first)
    cluster.wait_for_session(first)
    number = first.id.partition("[")[0]

    for name in number, f"{number}[]":
        rows = show(cluster, name).json()["jobs"]
        assert fields(rows, "id", "status") == [(first.id, "running"), (second.id, "queued")]
    on_its_node = cluster.sister.cpusetctl(f"show --json {number}", user=USER).json()["jobs"]
    assert fields(on_its_node, "id", "source") == [(first.id, "kernel"), (second.id, "server")]


@REAL
@MOMS_APART
def test_another_users_array_is_not_told_as_unknown(cluster):
    cluster.permit("none")
    first, _ = cluster.submit_array("tg037:ppn=1", 2)
    number = first.id.partition("[")[0]
    assert show(cluster, number, user=OTHER_USER).json()["error"]["kind"] == "permission"

    cluster.run(first)

    rows = show(cluster, number, user=OTHER_USER).json()["jobs"]
    assert fields(rows, "id", "host") == [(first.id, SISTER)]


@ALSO_UNDER_OPENPBS
def test_on_its_node_a_jobs_processes_are_listed_and_a_crowd_is_named(cluster):
    job = cluster.start("tg036:ppn=2+tg037:ppn=2")
    shown = show(cluster, job.id).json()
    assert (fields(shown["jobs"], "crowding"), fields(shown["other_hosts"], "host")) == (
        [(None,)],
        [(SISTER,)],
    )

    job.run("for each in 1 2 3; do taskset -c 1 sleep 1000 & done")

    def bound():
        members = show(cluster, job.id).json()["jobs"][0]["members"]
        return [member["affinity"] for member in members if member["name"] == "sleep"]

    wait_for("the three to be bound", lambda: bound() == ["1"] * 3)
    assert (
        "crowd onto CPUs 1, though it has 0-1" in cluster.first.cpusetctl(f"show {job.id}", user=USER).stdout
    )


def test_the_slots_of_an_unconfined_job_are_not_free_and_its_processes_are_unknown(cluster):
    if cluster.makes_cpusets:
        pytest.skip("this Torque confines every job by itself")
    node = cluster.first
    node.configure(mode="observe", reserved_cores=1)
    cluster.start("tg036:ppn=2")
    node.configure(reserved_cores=1)
    confined = cluster.start("tg036:ppn=1")

    shown = node.cpusetctl("show --json --load").json()

    assert fields(shown["jobs"], "verdict", "processes", "running_threads")[0] == ("unconfined", None, None)
    assert shown["free_cpus"] == show(cluster, confined.id).json()["free_cpus"] == "4-15"
    assert (node.picture(), node.picture(confined.id)) == ("-AAB" + "." * 12, "---A" + "." * 12)


def test_a_named_job_is_not_ok_while_another_runs_on_its_cpus(cluster):
    node = cluster.first
    named, other = cluster.start("tg036:ppn=1"), cluster.start("tg036:ppn=1")

    node.alter_cpuset(other.id, "cpus", "0-1")

    assert node.shown(named.id)["verdict"] == "overlap"


@MOMS_APART
def test_other_memory_nodes_than_the_published_are_a_mismatch_from_any_host(cluster):
    cluster.sister.configure(publish=True)
    job = cluster.start("tg037:ppn=1")

    cluster.sister.alter_cpuset(job.id, "mems", "0")

    [row] = wait_for("the report", lambda: [row for row in kernels_word(cluster, job) if row["mems"] == "0"])
    assert row["verdict"] == "mismatch"
    assert "memory nodes: server 0-1, kernel 0" in cluster.first.cpusetctl(f"show {job.id}").stdout


def test_inside_a_job_show_does_not_count_itself(cluster):
    job = cluster.start("tg036:ppn=1")

    [row] = job.run(f"cpusetctl show --load --json {job.id}").json()["jobs"]

    names = [member["name"] for member in row["members"]]
    assert (row["running_threads"], row["processes"]) == (0, len(names)) and "cpusetctl" not in names


def test_a_job_that_ends_while_its_load_is_watched_is_not_called_idle(cluster, guest):
    job = cluster.start("tg036:ppn=4")
    # The watch begins by reading /proc/stat.
    stop = "strace -o /tmp/watch -P /proc/stat -e trace=openat -e inject=openat:signal=STOP:when=1"
    guest.spawn(f"{stop} cpusetctl show --load >/tmp/load 2>&1; echo status $? >>/tmp/load")
    wait_for("the watch to begin", lambda: "stopped by" in (guest.read("/tmp/watch") or ""))
    cluster.finish(job)

    guest.run("pkill -CONT -x cpusetctl")

    wait_for("the watch to end", lambda: "status" in guest.read("/tmp/load"))
    assert guest.read("/tmp/load").endswith(f"job {job.id}: it ended while it was watched\nstatus 0\n")


@REAL
def test_a_job_that_is_sent_again_after_a_refusal_is_not_running(cluster, guest):
    cluster.sister.configure(reserved="1-15")
    job = cluster.submit("tg036:ppn=2+tg037:ppn=2")
    assert not cluster.try_run(job)
    cluster.sister.configure()
    cluster.refresh(cluster.sister)

    # While the sister's mom is stopped, the start neither fails nor succeeds.
    guest.run(f"kill -STOP {cluster.sister.mom_pid}")
    try:
        guest.spawn(f"{cluster.prefix}/bin/qrun {job.id}")
        cluster.wait(job, "R")
        assert fields(show(cluster, job.id).json()["jobs"], "state", "status") == [("R", "refused")]
    finally:
        guest.run(f"kill -CONT {cluster.sister.mom_pid}")

    wait_for("the script", job.is_listening)
    assert cluster.first.shown(job.id)["status"] == "running"
