"""What was decided about one run or one process is never done to another that has taken its name."""

from contextlib import contextmanager

import pytest

from harness.faults import clients
from harness.guest import wait_for
from harness.testbed import BOTH_VERSIONS

pytestmark = pytest.mark.guests(*BOTH_VERSIONS)

PATIENT = {"publish": True, "client_timeout": 60, "start_timeout": 120}


@contextmanager
def reconcile_held_up(cluster, job, flags=""):
    """The body runs after `reconcile` has looked at the node, and while it is publishing that job."""
    guest = cluster.guest
    guest.run("rm -f /vm/held-* /vm/reconciled; mkfifo /vm/held-until")
    hold = ">/vm/held-now; read -r _ </vm/held-until"
    qalter = f'case $* in *" {job.id}") test -e /vm/held-now || {{ {hold}; }};; esac; exec $real "$@"'
    with clients(cluster, cluster.first, PATIENT, qalter=qalter):
        guest.spawn(f"cpusetctl reconcile {flags}; echo $? >/vm/reconciled")
        wait_for("reconcile to publish", lambda: guest.glob("/vm/held-now"))
        try:
            yield
        finally:
            guest.run("echo >/vm/held-until")
            wait_for("reconcile to end", lambda: guest.read("/vm/reconciled"))


@pytest.fixture
def observed(cluster):
    """Two jobs. The larger is moved first."""
    cluster.first.configure(mode="observe")
    return cluster.start("tg036:ppn=4"), cluster.start("tg036:ppn=2")


def test_a_move_does_not_bring_back_a_job_that_has_ended(cluster, observed):
    large, small = observed

    with reconcile_held_up(cluster, large, "--move"):
        cluster.delete(small)

    assert cluster.first.cpusets() == cluster.first.records() == [large.id]


def test_a_move_leaves_a_later_run_where_it_is(cluster, observed):
    large, small = observed

    with reconcile_held_up(cluster, large, "--move"):
        cluster.requeue(small)
        other = cluster.start("tg036:ppn=2")
        cluster.run(small)

    assert [cluster.first.cpuset(job.id).cpus for job in (large, other, small)] == ["0-3", "4-5", "6-7"]
    assert cluster.qstat(small)["comment"].startswith("cpuset tg036:6-7 ")


def test_a_process_that_takes_an_escaped_ones_pid_is_neither_attached_nor_killed(cluster, guest):
    node = cluster.first
    node.configure(publish=True)
    unpublished, job = cluster.start("tg036:ppn=1"), cluster.start("tg036:ppn=1")
    cluster.client(f"qalter -W comment=erased {unpublished.id}")
    pid = int(job.run("sleep 1000 & echo $!").stdout)
    guest.write(f"{guest.kind.root if guest.kind.v1 else '/sys/fs/cgroup'}/cgroup.procs", str(pid))

    with reconcile_held_up(cluster, unpublished):
        guest.run(f"kill -KILL {pid}")
        wait_for("the pid to be free", lambda: not guest.glob(f"/proc/{pid}"))
        # A daemon's fork can get the pid first.
        take = f"echo {pid - 1} >/proc/sys/kernel/ns_last_pid; sleep 999 & test $! = {pid} || ! kill $!"
        wait_for("the pid to be taken", lambda: guest.run(take, check=False).status == 0)

    cpuset = node.cpuset_path(pid)
    cluster.finish(job)
    is_alive = guest.run(f"kill {pid}", check=False).status == 0
    assert (job.id in cpuset, is_alive) == (False, True)
