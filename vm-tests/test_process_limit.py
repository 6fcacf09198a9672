"""`max_processes`."""

from contextlib import closing

import pytest

from harness.by_hand import STARTER, create_job, in_job
from harness.guest import OTHER_USER, SISTER, USER, wait_for
from harness.ssh import Sshd
from harness.testbed import ANY_KIND
from marks import ALSO_UNDER_OPENPBS, MOMS_APART

pytestmark = pytest.mark.guests("v1", "v2", "v2-systemd")

# Unlike a shell, this bomb never gives up. Each process takes any place that becomes free.
BOMB = "perl -e 'while (1) { defined fork or select undef, undef, undef, 0.05 }'"
# This fills the job with processes that sleep.
FILL = "perl -e '1 while fork; sleep 1000'"


def pids_file(node, job_id, name):
    return (node.guest.read(f"{node.parent_in('pids')}/{job_id}/pids.{name}") or "").strip()


def wait_until_full(node, job_id):
    wait_for("a refused fork", lambda: pids_file(node, job_id, "events") not in ("", "max 0"))


def test_the_limit_can_be_switched_on_beside_running_jobs_and_stops_a_bomb(node, guest, create):
    create(1)
    assert pids_file(node, "1.s", "max") == "" and node.shown("1.s")["max_processes"] is None
    if guest.machine.kind == "v2-systemd":
        # With this, the scope has no pids controller, as under DefaultTasksAccounting=no.
        guest.run("systemctl set-property --runtime cpusetctl.scope TasksAccounting=no")

    node.configure(max_processes=20, pbs_bin="/vm/none")
    create(2, slots="2-5")
    if guest.machine.kind == "v2-systemd":
        guest.run("systemctl daemon-reload")
    guest.spawn(f"PBS_JOBID=2.s exec {STARTER} {BOMB}", user=USER)
    wait_until_full(node, "2.s")

    assert len(guest.processes()) == 20
    shown = node.shown("2.s")
    assert shown["max_processes"] == 20 and shown["refused_processes"] > 0
    assert in_job(node, 1, "for n in $(seq 21); do sleep 1000 >/dev/null 2>&1 & done").status == 0
    # A task still enters the full job, and can't fork there.
    task = in_job(node, 2, "echo here; /bin/true; echo forked")
    assert task.stdout == "here\n" and "fork" in task.stderr

    node.run("cpusetctl destroy 2.s; cpusetctl destroy 1.s")
    assert not guest.processes()
    assert "job 2.s: it reached its limit of 20 processes and threads on tg036" in guest.syslog()
    lines = {line["id"]: line for line in node.history()}
    assert lines["2.s"]["max_processes"] == 20 and lines["2.s"]["refused_processes"] > 0
    assert lines["1.s"]["max_processes"] is None and "job 1.s: it reached" not in guest.syslog()


@pytest.mark.guests("v1")
def test_a_node_without_the_controller_is_at_fault_until_it_is_mended(cluster, guest):
    node = cluster.first
    node.configure(max_processes=100)
    guest.run("umount /sys/fs/cgroup/pids")
    try:
        # A real mom asks for the node's health first, and wouldn't call the prologue at all.
        refused = create_job(node, check=False)
        assert refused.status == 3 and "no pids controller" in refused.stderr and not node.cpusets()
        assert "no pids controller" in node.health()
        cure = node.faults()["processes"]
    finally:
        guest.run("mount -t cgroup -o pids none /sys/fs/cgroup/pids")
    assert cure.startswith("mount -t cgroup -o pids none /sys/fs/cgroup/pids")
    assert "ERROR" not in node.health() and node.checks()["processes"]["status"] == "ok"


@ALSO_UNDER_OPENPBS
@MOMS_APART
def test_a_full_job_ends_cleanly_and_only_its_owner_is_told(cluster, guest):
    for node in cluster.nodes:
        node.configure(max_processes=24)
    neighbour = cluster.start("tg036:ppn=1", user=OTHER_USER)
    job = cluster.start("tg036:ppn=1+tg037:ppn=1")
    assert [pids_file(node, job.id, "max") for node in cluster.nodes] == ["24", "24"]

    job.task(f"setsid {FILL} >/dev/null 2>&1 & sleep 1", SISTER)
    wait_until_full(cluster.sister, job.id)
    assert job.task("echo here", SISTER) == "here\n"
    job.run(f"{BOMB} >/dev/null 2>&1 &")
    wait_until_full(cluster.first, job.id)
    assert neighbour.run("/bin/true").status == 0
    cluster.delete(job)

    told = f"cpusetctl: job {job.id}: it reached its limit of 24 processes and threads on tg036, and "
    wait_for("the line", lambda: any(line.startswith(told) for line in job.notices()))
    wait_for("the sister's log", lambda: "24 processes and threads on tg037" in guest.syslog())
    wait_for("the sister's line", lambda: "24 processes and threads on tg037" in "".join(job.notices()))
    neighbour.exit_after("echo fine")
    cluster.wait(neighbour)
    assert neighbour.notices() == []


@pytest.mark.guests(*ANY_KIND)
def test_a_login_into_a_full_job_fails_and_works_once_there_is_room(cluster, guest):
    node = cluster.first
    node.configure(max_processes=24)
    job = cluster.start("tg036:ppn=1")
    job.run(f"{FILL} >/dev/null 2>&1 &")
    wait_until_full(node, job.id)

    with closing(Sshd(guest, node.name)) as sshd:
        assert sshd.run("echo in", check=False).status == 255
        fillers = [str(pid) for pid, command in guest.processes().items() if command.startswith("perl")]
        guest.run(f"kill -KILL {' '.join(fillers)}")
        wait_for("room", lambda: int(pids_file(node, job.id, "current")) < 8)
        assert job.id in sshd.run("cat /proc/self/cpuset").stdout
