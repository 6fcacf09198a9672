"""Memory nodes kill no job that keeps to its request. Each NUMA node has 1 GB, and slots 0-7 are on one."""

import pytest

from harness.guest import OTHER_USER, wait_for
from harness.testbed import HIERARCHIES
from marks import REAL, SLOW, WITHOUT_TORQUES_CGROUPS

pytestmark = pytest.mark.guests(*HIERARCHIES)


def test_two_jobs_that_together_need_more_than_their_numa_node_both_live(cluster, guest):
    cluster.first.configure(publish=True)
    first = cluster.start("tg036:ppn=1", "-l", "mem=350mb")
    assert first.placement().mems == "0"
    second = cluster.start("tg036:ppn=1", "-l", "mem=850mb", user=OTHER_USER)

    # The later job comes first, and fills the node that the earlier one had alone.
    pids = [second.use_memory(780), first.use_memory(320)]

    assert set(pids) <= set(guest.processes())
    assert cluster.qstat(first)["comment"].strip() == "cpuset tg036:0 memset tg036:0-1"
    cluster.first.cpusetctl("audit")


@pytest.mark.fresh_guest  # Earlier tests' files take memory from the NUMA node.
def test_a_job_that_states_no_memory_and_outgrows_its_node_dies_alone_and_is_told(cluster, guest):
    modest = cluster.start("tg036:ppn=1", "-l", "mem=600mb")
    greedy = cluster.start("tg036:ppn=1", user=OTHER_USER)
    kept = modest.use_memory(540)

    killed = greedy.use_memory(500)

    assert (kept in guest.processes(), killed in guest.processes()) == (True, False)
    for job in greedy, modest:
        cluster.finish(job)
    told = f"job {greedy.id}: the kernel killed its process {killed} (dd) on tg036 for lack of memory"
    told += ": NUMA node 0 was full. It asked for no memory, and its peak was"
    assert f"cpusetctl: {told}" in wait_for("the job's output", greedy.output) and told in guest.syslog()
    assert f"job {modest.id}: the kernel" not in guest.syslog()


@SLOW
def test_many_small_tasks_of_such_a_job_die_before_a_daemon(cluster, guest):
    hold = "taskset -c 0 dd if=/dev/zero bs=150M count=1 iflag=fullblock 1<>/tmp/pipe"
    daemon = guest.spawn(f"rm -f /tmp/pipe; mkfifo /tmp/pipe; exec {hold}")
    greedy = cluster.start("tg036:ppn=1")

    pids = [greedy.use_memory(90) for _ in range(12)]

    is_alive = bool(guest.read(f"/proc/{daemon}/cmdline"))
    guest.run(f"kill {daemon}", check=False)
    assert is_alive and not set(pids) <= set(guest.processes())


@pytest.mark.parametrize("resource", ["vmem", "pvmem"])
def test_virtual_memory_counts_where_it_is_all_that_a_job_states(cluster, resource):
    assert cluster.start("tg036:ppn=1", "-l", f"{resource}=1300mb").placement().mems == "0-1"


@REAL
@WITHOUT_TORQUES_CGROUPS
def test_the_memory_of_each_task_of_a_numa_request_counts(cluster, guest):
    script = "echo 'grep Mems_allowed_list /proc/self/status'"
    qsub = "qsub -L tasks=2:lprocs=1:memory=650mb -j oe -o ~/out"
    job_id = cluster.client(f"{script} | {qsub}", user="user1").stdout.strip()
    cluster.client(f"qrun -H tg036:ppn=2 {job_id}")

    assert wait_for("the job's output", lambda: guest.read("/vm/home/user1/out")).split()[1] == "0-1"


def test_auto_gives_all_memory_only_to_a_job_that_states_none_and_is_advised(bare_cluster):
    node = bare_cluster.first
    assert 'mems = "auto"' in node.setup().stdout and 'mems = "auto"' in node.cpusetctl("doctor").stdout
    node.configure(mems="auto")

    jobs = [bare_cluster.start("tg036:ppn=1", *request) for request in ([], ["-l", "mem=100mb"])]

    assert [job.placement().mems for job in jobs] == ["0-1", "0"]
    assert "auto" not in node.cpusetctl("doctor").stdout


@SLOW
@WITHOUT_TORQUES_CGROUPS
def test_a_running_job_that_holds_more_than_one_numa_node_outlives_being_moved_in(bare_cluster, guest):
    job = bare_cluster.start("tg036:ppn=1")
    pids = [job.use_memory(1000)]
    bare_cluster.first.run("cpusetctl setup && cpusetctl reconcile --move")

    pids.append(job.use_memory(200))

    assert set(pids) <= set(guest.processes())
    assert bare_cluster.first.placement(pids[0]) == ("0", "0-1")


def test_a_sister_that_may_not_read_the_job_takes_only_its_share_of_the_memory(cluster):
    cluster.permit("none")

    job = cluster.start("tg036:ppn=2+tg037:ppn=2", "-l", "mem=1000mb")

    assert job.placement().mems == job.task_placement("tg037").mems == "0"
