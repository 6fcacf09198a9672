"""Real MPI programs on both hosts, started with the lines of docs/mpi.md."""

import base64
import os
import re
import shutil
import subprocess
from contextlib import closing
from typing import NamedTuple

import pytest

from harness.guest import FIRST, OTHER_USER, SISTER, USER, wait_for
from harness.node import OTHER_CONTROLLERS
from harness.paths import CHECKOUT, GUEST_FILES
from harness.ssh import Sshd
from marks import MOMS_APART, REAL

pytestmark = [pytest.mark.guests("v1", "v2", cores=4), REAL, MOMS_APART]

MANUAL = (CHECKOUT / "docs/mpi.md").read_text()
MB = 1 << 20
RANK_MEGABYTES = 20
# Seconds. Ranks spin until all have met, on the emulator's one thread.
LAUNCH_LIMIT = 240
# Each host has the cores 0-3 and 4-7 on its two NUMA nodes. Core N has the CPUs 2N and 2N+1.
WITH_SMT = pytest.mark.guests("v1", "v2-systemd", cores=4, threads=2)
ALSO_UNDER_OPENPBS_WITH_SMT = pytest.mark.also(
    "openpbs", pytest.mark.guests(*WITH_SMT.args, **WITH_SMT.kwargs, openpbs=True)
)


class Mpi(NamedTuple):
    compiler: str
    launcher: str
    # The manual's lines, without the program.
    default: str
    by_core: str
    two_cores_each: str = ""
    # The manual's lines with `bind`, for a job on two hosts.
    eight_ranks: str = ""
    hybrid: str = ""
    # The flags with which the launcher binds each rank's CPUs and memory by itself.
    own_binding: str = ""


OPEN_MPI = Mpi(
    "mpicc.openmpi",
    "mpirun.openmpi",
    "mpirun --hostfile $PBS_NODEFILE",
    "mpirun --hostfile $PBS_NODEFILE --bind-to core",
    "mpirun --hostfile $PBS_NODEFILE --map-by ppr:1:node:PE=2",
    "mpirun -n 8 --hostfile $PBS_NODEFILE cpusetctl bind",
    "mpirun --hostfile $PBS_NODEFILE --map-by ppr:2:node cpusetctl bind",
    "--bind-to core --mca hwloc_base_mem_alloc_policy local_only",
)
MPICH = Mpi(
    "mpicc.mpich",
    "mpiexec.mpich",
    "mpiexec",
    "mpiexec -bind-to core",
    "mpiexec -n 2 -ppn 1 -bind-to core:2",
    "mpirun -n 8 cpusetctl bind",
    "mpiexec -ppn 2 -n 4 cpusetctl bind",
    "-bind-to core -membind bind:0",
)
MPICH_TM = Mpi(
    "mpicc.mpich",
    os.environ.get("MPIEXEC_TM", ""),
    "mpiexec -launcher pbs",
    "mpiexec -launcher pbs -bind-to core",
)


def case(name, mpi, missing):
    is_here = shutil.which(mpi.compiler) and shutil.which(mpi.launcher)
    return pytest.param(mpi, id=name, marks=pytest.mark.skipif(not is_here, reason=f"needs {missing}"))


BY_SSH = [
    case("openmpi", OPEN_MPI, "Debian's openmpi-bin and libopenmpi-dev"),
    case("mpich", MPICH, "Debian's mpich and libmpich-dev"),
]
BY_TM = case("mpich-tm", MPICH_TM, "libmpich-dev, and in MPIEXEC_TM an mpiexec that is built with TM")


class Rank(NamedTuple):
    host: str
    pid: int
    sum_of_ranks: int
    # The ids of its OpenMP threads.
    threads: list[int]


@pytest.fixture
def launch(cluster, guest, mpi, tmp_path):
    """A function that has a job run a line of the manual, and returns the ranks once they have all met."""
    subprocess.run([mpi.compiler, "-fopenmp", "-o", tmp_path / "rank", GUEST_FILES / "rank.c"], check=True)
    guest.write("/tmp/rank", base64.b64encode((tmp_path / "rank").read_bytes()).decode())
    guest.run("busybox base64 -d /tmp/rank >/vm/rank; chmod 755 /vm/rank")
    for node in cluster.nodes:
        node.configure(limit_memory=True, **({"slots": "core"} if guest.machine.threads > 1 else {}))
    # A launcher that took no notice of the cpuset would begin with CPU 0, so that isn't the job's.
    cluster.start("tg036:ppn=1+tg037:ppn=1", user=OTHER_USER)

    def run(job, line, count=4, *, launchers_flags="", binds_flags=""):
        assert re.search(rf"^({re.escape(line)} ./solver|.*`{re.escape(line)} ./program`)", MANUAL, re.M)
        here = f"{job.directory}/ranks"
        words = [mpi.launcher, launchers_flags, *line.split()[1:], binds_flags]
        command = " ".join([*words, "/vm/rank", here, str(RANK_MEGABYTES)])
        guest.remove(here)
        job.run(f"mkdir {here}; ({command}; echo $? >{here}/status) </dev/null >{here}/log 2>&1 &")

        def reports():
            assert guest.read(f"{here}/status") is None, guest.read(f"{here}/log")
            texts = [guest.read(f"{here}/{rank}") for rank in range(count)]
            return all(texts) and [text.split() for text in texts]

        found = wait_for("the ranks", reports, LAUNCH_LIMIT)
        ranks = [Rank(host, int(pid), int(total), list(map(int, ids))) for host, pid, total, *ids in found]
        assert {rank.sum_of_ranks for rank in ranks} == {sum(range(count))}
        assert sorted(rank.host for rank in ranks) == sorted([FIRST, SISTER] * (count // 2))
        return ranks

    if mpi is MPICH_TM:
        yield run
    else:
        with closing(Sshd(guest, SISTER)) as sshd, sshd.trusting(USER):
            yield run


def start(cluster):
    return cluster.start(*cluster.asking_for("tg036:ppn=2+tg037:ppn=2", mem=300))


def cpus(node, ranks):
    """What each of the ranks on that host may run on."""
    return sorted(node.placement(rank.pid).cpus for rank in ranks if rank.host == node.name)


def cpu_seconds(guest, rank):
    user, system = guest.read(f"/proc/{rank.pid}/stat").split()[13:15]
    return (int(user) + int(system)) / 100


def check_are_limited_and_counted(cluster, job, ranks):
    guest = cluster.guest
    for node in cluster.nodes:
        own = [rank for rank in ranks if rank.host == node.name]
        for controller in ["cpuset", *OTHER_CONTROLLERS[:2]]:
            members = guest.read(f"{node.parent_in(controller)}/{job.id}/cgroup.procs").split()
            assert {str(rank.pid) for rank in own} <= set(members), (node.name, controller)
        assert node.memory_limit(job.id) == 300
        used = sum(cpu_seconds(guest, rank) for rank in own)
        shown = node.shown(job.id)
        assert shown["cpu_seconds"] >= used > 0
        assert shown["memory_used"] >= len(own) * RANK_MEGABYTES * MB


def finish_ranks(guest, job):
    guest.write(f"{job.directory}/ranks/stop", "")
    status = wait_for("the launcher", lambda: guest.read(f"{job.directory}/ranks/status"), LAUNCH_LIMIT)
    assert status == "0\n", guest.read(f"{job.directory}/ranks/log")


def alive(guest, ranks):
    processes = guest.processes()
    return [rank for rank in ranks if rank.pid in processes]


@pytest.mark.parametrize("mpi", [*BY_SSH, BY_TM])
def test_the_ranks_of_two_jobs_stay_in_their_own_and_go_with_qdel(cluster, guest, launch, mpi):
    before = set(guest.processes())
    bound = start(cluster)
    bound_ranks = launch(bound, mpi.by_core)
    # Its CPUs are in two sockets.
    free = start(cluster)
    free_ranks = launch(free, mpi.default)

    for node in cluster.nodes:
        assert cpus(node, bound_ranks) == ["1", "2"]
        assert cpus(node, free_ranks) == (["3", "4"] if mpi is OPEN_MPI else ["3-4", "3-4"])
    check_are_limited_and_counted(cluster, bound, bound_ranks)
    check_are_limited_and_counted(cluster, free, free_ranks)

    cluster.delete(bound)
    wait_for("the first job's ranks to end", lambda: not alive(guest, bound_ranks))
    assert alive(guest, free_ranks) == free_ranks
    # Neither the launcher nor a signal of the mom's can now have them end by themselves.
    helpers = set(guest.processes()) - before
    guest.run(f"kill -STOP {' '.join(map(str, helpers))}", check=False)
    cluster.delete(free)
    wait_for("ranks, daemons and logins to end", lambda: set(guest.processes()) <= before)
    wait_for("the cpusets to go", lambda: all(len(node.cpusets()) == 1 for node in cluster.nodes))
    for node in cluster.nodes:
        [run] = node.history(f"--job {free.id}")
        assert run["memory_peak"] >= 2 * RANK_MEGABYTES * MB


@pytest.mark.parametrize("mpi", BY_SSH)
def test_the_remote_shell_that_names_the_job_keeps_threaded_ranks_out_of_a_newer_one(
    cluster, guest, launch, mpi
):
    [profile] = re.findall(r"```sh\n(if .*?)```", MANUAL, re.DOTALL)
    [shell] = re.findall(r"```sh\n(#!.*?)```", (CHECKOUT / "docs/mpi.md").read_text(), re.DOTALL)
    guest.write("/usr/local/bin/job-ssh", shell, mode=0o755)
    guest.write(f"/vm/home/{USER}/.profile", profile)
    older, newer = start(cluster), start(cluster)

    ranks = launch(older, mpi.two_cores_each, count=2)

    assert [cpus(node, ranks) for node in cluster.nodes] == [["1-2"], ["1-2"]]
    assert [len(rank.threads) for rank in ranks] == [2, 2]
    check_are_limited_and_counted(cluster, older, ranks)
    cluster.delete(newer)
    wait_for("the sister's epilogue", lambda: newer.id not in cluster.sister.cpusets())
    finish_ranks(guest, older)


def start_for_bind(cluster, cores, ranks):
    """Starts a job that has so many cores on each host. OpenPBS also wants to know the ranks on each."""
    chunk = f"ppn={cores}" + (f":mpiprocs={ranks}" if cluster.guest.machine.openpbs else "")
    return cluster.start(*cluster.asking_for(f"{FIRST}:{chunk}+{SISTER}:{chunk}", mem=600))


def threads_cpus(node, ranks):
    """For each of the ranks on that host, what each of its OpenMP threads may run on."""
    own = [rank for rank in ranks if rank.host == node.name]
    return [sorted((node.placement(thread).cpus for thread in rank.threads), key=int) for rank in own]


@WITH_SMT
@ALSO_UNDER_OPENPBS_WITH_SMT
@pytest.mark.parametrize("mpi", BY_SSH)
def test_bind_gives_each_of_eight_ranks_a_core_of_its_job(cluster, guest, launch, mpi):
    job = start_for_bind(cluster, cores=4, ranks=4)

    ranks = launch(job, mpi.eight_ranks, count=8)

    for node in cluster.nodes:
        first, last = map(int, node.cpuset(job.id).cpus.split("-"))
        assert first > 0
        assert threads_cpus(node, ranks) == [[str(cpu)] for cpu in range(first, last, 2)]
    finish_ranks(guest, job)


@WITH_SMT
@ALSO_UNDER_OPENPBS_WITH_SMT
@pytest.mark.parametrize("mpi", BY_SSH)
def test_bind_gives_each_thread_of_a_hybrid_program_a_cpu_whatever_the_launcher_has_bound(
    cluster, guest, launch, mpi
):
    # The other user's job has core 0, so each rank gets the three cores that the first NUMA node has left.
    job = start_for_bind(cluster, cores=7, ranks=2)
    for launchers_flags, binds_flags, expected in [
        ("", "", ["2 4 6", "8 10 12"]),
        (mpi.own_binding, "--smt", ["2 3 4 5 6 7", "8 9 10 11 12 13"]),
    ]:
        ranks = launch(job, mpi.hybrid, launchers_flags=launchers_flags, binds_flags=binds_flags)

        for node in cluster.nodes:
            assert threads_cpus(node, ranks) == [each.split() for each in expected]
        for rank in ranks:
            assert guest.read(f"/proc/{rank.pid}/numa_maps").split()[1] == "default"
        finish_ranks(guest, job)
