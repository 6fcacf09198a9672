"""`bind` in jobs, with a loop in place of a launcher. `test_mpi.py` has the real launchers."""

import re

import pytest

from harness.by_hand import in_job
from harness.gpus import nvidia_gpus, on_numa_nodes
from harness.guest import FIRST, SISTER, USER, wait_for
from harness.node import LOCK, SETTINGS, Placement
from harness.testbed import ANY_KIND
from marks import ALSO_UNDER_OPENPBS, REAL, UNDER_OPENPBS, also_on_other_systems

pytestmark = pytest.mark.guests(*ANY_KIND)

[ONLY_UNDER_OPENPBS] = UNDER_OPENPBS


def for_each_rank(count, command):
    """A shell line that runs the command once for each rank, with the variables that MPICH would set."""
    ranks = " ".join(map(str, range(count)))
    return f"export MPI_LOCALNRANKS={count}; for r in {ranks}; do MPI_LOCALRANKID=$r {command}; done"


def telling(variable, flags=""):
    return f"cpusetctl bind {flags} sh -c 'echo ${{{variable}-unset}}'"


def reported_gpus(count):
    return for_each_rank(count, "cpusetctl bind --report") + " | busybox sed 's/.* gpus //'"


@pytest.mark.guests("v1", "v2", "v2-systemd")
@also_on_other_systems
def test_ranks_divide_a_fragmented_job_whatever_binding_they_inherit(node, create):
    create(1, slots="1-2,5,9,11-12,15")
    launcher = "numactl --physcpubind=9 --membind=1"
    tell = "sh -c 'busybox cat /proc/self/status; busybox head -1 /proc/self/numa_maps; echo ==='"
    assert " bind:1 " in in_job(node, 1, f"{launcher} {tell}").stdout

    ran = in_job(node, 1, for_each_rank(2, f"{launcher} cpusetctl bind --report {tell}"))

    ranks = ran.stdout.split("===")[:-1]
    assert [Placement.of_status(rank) for rank in ranks] == [("1-2,5", "0-1"), ("9,11-12", "0-1")], ran
    assert [rank.splitlines()[-1].split()[1] for rank in ranks] == ["default"] * 2
    assert ran.stderr.splitlines() == [
        "cpusetctl: rank 0 of 2 on tg036: cpus 1-2,5 mems 0 gpus -",
        "cpusetctl: rank 1 of 2 on tg036: cpus 9,11-12 mems 1 gpus -",
    ]


def test_a_rank_goes_by_its_cgroup_and_not_by_the_job_that_its_variables_name(node, create):
    create(1, slots="2-3")
    create(2, slots="8-10")

    inside = in_job(node, 1, "PBS_JOBID=2.s taskset -c 3 cpusetctl bind --report")
    outside = node.run("PBS_JOBID=2.s taskset -c 5-6 cpusetctl bind --report", user=USER)

    assert inside.stdout.endswith(": cpus 2-3 mems 0 gpus -\n")
    assert outside.stdout.endswith(": cpus 5-6 mems 0 gpus - (in no job)\n")


def test_bind_calls_nobody_writes_nothing_and_waits_for_no_lock(node, guest, create):
    create(1, slots="2-3")
    holder = guest.spawn(f"exec 9>>{LOCK}; flock 9; exec sleep 1000")
    try:
        wait_for("the lock", lambda: guest.read(f"/proc/{holder}/comm") == "sleep\n")
        ran = in_job(node, 1, "strace -f cpusetctl bind /bin/busybox echo ran")
    finally:
        guest.run(f"kill {holder}")

    assert ran.stdout == "ran\n"
    assert re.findall(r'^execve\("(.*?)"', ran.stderr, re.M) == ["/usr/bin/cpusetctl", "/bin/busybox"]
    assert re.findall(r"^(?:clone3?|v?fork|socket|flock)\(.*|.*O_(?:WRONLY|RDWR).*", ran.stderr, re.M) == []


@pytest.mark.parametrize("hide_gpus", [True, False], ids=["hidden", "not-hidden"])
def test_each_rank_gets_the_nearest_of_its_jobs_gpus(node, guest, create, hide_gpus):
    node.configure(hide_gpus=hide_gpus, pbs_bin="/vm/none")
    with nvidia_gpus(guest), on_numa_nodes(guest, 0, 0, 1):
        create(1, "--gpus 0,2", slots="6-9")

        numbers = in_job(node, 1, reported_gpus(4))
        names = in_job(node, 1, for_each_rank(2, telling("CUDA_VISIBLE_DEVICES")))

    assert numbers.stdout.split() == ["0", "0", "2", "2"]
    # CUDA counts the GPUs that it can open by their addresses, which fall as the numbers rise.
    assert names.stdout.split() == ["1" if hide_gpus else "2", "0"]


def test_a_gpu_that_the_settings_leave_out_is_counted_by_cuda_but_dealt_to_nobody(node, guest):
    guest.write(SETTINGS, 'gpus = ["0000:c8:00.0", "0000:c9:00.0"]\n')
    with nvidia_gpus(guest):
        assert node.run(telling("CUDA_VISIBLE_DEVICES"), user=USER).stdout == "1,2\n"


@ALSO_UNDER_OPENPBS
def test_show_suggests_bind_for_a_crowd_and_bind_ends_the_crowding(cluster):
    def advice_for(prefix, expected_cpus):
        pids = job.run(for_each_rank(2, f"taskset -c 1 {prefix} sleep 1000 & echo $!")).stdout.split()
        wait_for("the ranks", lambda: list(cluster.guest.processes().values()).count("sleep 1000") == 2)
        assert [node.placement(pid).cpus for pid in pids] == expected_cpus
        shown = node.cpusetctl(f"show {job.id}", user=USER).stdout
        job.run(f"kill {' '.join(pids)}")
        wait_for("their end", lambda: "sleep 1000" not in cluster.guest.processes().values())
        return shown

    node, job = cluster.first, cluster.start("tg036:ppn=2")

    assert "mpirun cpusetctl bind" in advice_for("", ["1", "1"])
    assert "cpusetctl bind" not in advice_for("cpusetctl bind", ["0", "1"])


@ONLY_UNDER_OPENPBS
def test_openpbss_own_number_of_threads_is_replaced_but_not_the_users(cluster):
    tell = telling("OMP_NUM_THREADS", "--rank 0 --of 2")
    # The mom itself overwrites a value from qsub.
    job = cluster.start("tg036:ppn=4+tg037:ppn=4", "-v", "OMP_NUM_THREADS=7")
    assert job.run(f"echo $OMP_NUM_THREADS; {tell}; OMP_NUM_THREADS=3 {tell}").stdout.split() == [*"423"]
    assert job.task(f"echo $OMP_NUM_THREADS; {tell}", SISTER).split() == ["4", "2"]
    cluster.finish(job)

    job = cluster.start("tg036:ppn=4:ompthreads=3+tg037:ppn=4:ompthreads=1")
    assert [job.task(tell, host) for host in (FIRST, SISTER)] == ["3\n", "1\n"]
    assert job.run(telling("OMP_NUM_THREADS", "--threads 2")).stdout == "2\n"


# Torque can't take a node's last GPU away, so this has the guests of `test_gpus.py`.
@pytest.mark.guests(*ANY_KIND, cores=4)
@ALSO_UNDER_OPENPBS
@REAL
@pytest.mark.parametrize("hide_gpus", [True, False], ids=["hidden", "not-hidden"])
def test_each_host_deals_out_only_the_gpus_that_the_job_has_there(gpu_cluster, guest, hide_gpus):
    gpu_cluster.configure(hide_gpus=hide_gpus)
    hosts = [gpu_cluster.with_gpus("tg036:ppn=2", 3), gpu_cluster.with_gpus("tg037:ppn=2", 1)]

    job = gpu_cluster.start("+".join(hosts))

    on_first, on_sister = (job.task(reported_gpus(3), host).split() for host in (FIRST, SISTER))
    if guest.machine.openpbs and not hide_gpus:
        # Nobody has chosen the job's GPUs, and its request doesn't say which host has all three.
        assert on_first == on_sister == ["-"] * 3
        gpu_cluster.finish(job)
        on_first = gpu_cluster.start(hosts[0]).run(reported_gpus(3)).stdout.split()
    else:
        assert on_sister == [gpu_cluster.sister.shown(job.id)["gpus"]] * 3
    assert sorted(on_first) == ["0", "1", "2"]
