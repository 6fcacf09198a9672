"""Aligned layouts, and how they get into qstat."""

import pytest

from harness.guest import OTHER_USER, SISTER
from harness.testbed import ANY_KIND, TORQUE_HAS_CGROUPS

pytestmark = pytest.mark.guests(*ANY_KIND)

# A PCI bus that the firmware puts on NUMA node 1, with one device on it.
GPU = "0000:41:00.0"
SMT_WITH_GPU = pytest.mark.guests(
    "v2",
    cores=2,
    threads=2,
    qemu_args=("-device", "pxb,id=far,bus_nr=0x40,numa_node=1", "-device", "pci-testdev,bus=far,addr=0"),
)


@SMT_WITH_GPU
def test_a_job_that_keeps_both_threads_of_its_core_busy_is_no_more_than_fully_efficient(cluster):
    cluster.configure(slots="core")
    job = cluster.start("tg036:ppn=1")

    job.run("/vm/work 1 2 & /vm/work 1 2; wait")
    cluster.finish(job)

    total = cluster.first.total(job.id)
    assert (total["cpu_count"], total["thread_count"]) == (1, 2)
    assert total["cpu_efficiency"] == pytest.approx(total["cpu_seconds"] / total["walltime"] / 2, abs=0.01)


def test_three_jobs_are_aligned_and_qstat_shows_it_before_their_first_instruction(cluster, guest):
    cluster.configure(mode="align", mems="local")
    # A login shell reads this before the job's script.
    guest.write("/vm/home/user1/.profile", f"{cluster.prefix}/bin/qstat -x $PBS_JOBID >~/first-$PBS_JOBID\n")
    jobs = [cluster.start(f"tg036:ppn={size}") for size in (4, 8, 4)]

    expected = [("0-3", "0"), ("8-15", "1"), ("4-7", "0")]
    assert [cluster.qstat(job)["exec_host"] for job in jobs] == ["tg036/0-3", "tg036/4-11", "tg036/12-15"]
    assert [job.placement() for job in jobs] == [job.task_placement() for job in jobs] == expected
    for job, (cpus, mems) in zip(jobs, expected, strict=True):
        assert f"cpuset tg036:{cpus} memset tg036:{mems}" in guest.read(f"/vm/home/user1/first-{job.id}")
    shown = cluster.first.cpusetctl(f"show --json {jobs[1].id}", user="user1").json()["jobs"][0]
    assert [shown[key] for key in ("slots", "published", "cpus", "verdict")] == ["4-11", "8-15", "8-15", "ok"]


def test_the_first_node_publishes_all_hosts_and_a_rerun_replaces_only_the_layout(cluster):
    cluster.configure(mode="align", mems="local")
    blocker = cluster.start("tg037:ppn=6", user=OTHER_USER)
    job = cluster.submit("tg036:ppn=2+tg037:ppn=4")
    cluster.client(f"qalter -W 'comment=\"ask ops, x=1\"' {job.id}")
    cluster.run(job)

    assert cluster.comment(job) == "cpuset tg036:0-1+tg037:8-11 memset tg036:0+tg037:1 | ask ops, x=1"
    assert job.task_placement(SISTER) == ("8-11", "1")
    cluster.requeue(job)
    cluster.finish(blocker)
    cluster.run(job)
    assert cluster.comment(job) == "cpuset tg036:0-1+tg037:0-3 memset tg036:0+tg037:0 | ask ops, x=1"


def test_a_job_does_not_start_when_the_server_refuses_its_layout(cluster, guest):
    cluster.configure(mode="align")
    cure = "qmgr -c 'set server operators += root@tg037'"
    assert cure not in cluster.sister.setup().stdout
    cluster.permit("query")
    assert cure in cluster.sister.setup().stdout and cure in cluster.first.setup().stdout
    job = cluster.submit("tg037:ppn=2")

    assert not cluster.try_run(job)
    assert cure in guest.syslog()
    assert cluster.sister.cpusets() == cluster.sister.records() == []
    assert cluster.sister.cpusetctl("health", check=False).stdout.startswith("ERROR")
    assert cure in cluster.sister.cpusetctl("doctor", check=False).stdout
    cluster.permit("operator")
    assert cluster.sister.cpusetctl("health").stdout == "OK\n"


def test_a_start_leaves_nothing_when_the_server_is_down(cluster):
    cluster.first.configure(mode="align", start_timeout=6)
    job = cluster.submit("tg036:ppn=2")
    cluster.stop_server()

    result = cluster.first.cpusetctl(f"create {job.id} --exec-host tg036/0-1 --user user1", check=False)

    assert (result.status, "pbs_server" in result.stderr) == (3, True)
    assert cluster.first.cpusets() == cluster.first.records() == []


def test_changing_the_mode_under_running_jobs_shares_no_cpu_and_breaks_no_task(cluster):
    small = cluster.start("tg036:ppn=4")
    cluster.configure(mode="align")
    large = cluster.start("tg036:ppn=8")
    cluster.configure(mode="exact", publish=True)
    last = cluster.start("tg036:ppn=4")

    assert [job.task_placement().cpus for job in (small, large, last)] == ["0-3", "8-15", "4-7"]
    assert cluster.comment(last).startswith("cpuset tg036:4-7 ")
    cluster.finish(last)

    # Without publishing nothing can stand in for 12-15, until the large job has moved to its slots.
    cluster.configure(mode="exact")
    refused = cluster.submit("tg036:ppn=4")
    assert not cluster.try_run(refused)
    assert "reconcile --move" in cluster.first.cpusetctl("doctor", check=False).stdout
    cluster.first.cpusetctl("reconcile --move")
    assert large.run("grep Cpus_allowed_list /proc/self/status").stdout.split()[1] == "4-11"
    assert cluster.comment(large).startswith("cpuset tg036:4-11 ")
    cluster.refresh(cluster.first)
    assert cluster.run(refused).placement().cpus == "12-15"


@pytest.mark.skipif(TORQUE_HAS_CGROUPS, reason="a Torque with cgroups leaves no job unconfined")
def test_a_job_from_before_setup_keeps_its_cpus_from_new_jobs_and_can_be_moved_in(bare_cluster):
    cluster, node = bare_cluster, bare_cluster.first
    old = cluster.start("tg036:ppn=6")
    node.configure(mode="align")
    assert "reconcile --move" in node.setup().stdout
    new = cluster.start("tg036:ppn=4", user=OTHER_USER)

    assert new.placement().cpus == "8-11"
    assert old.task("true") == ""
    assert node.cpusetctl("reconcile", check=False).status == 1
    node.cpusetctl("reconcile --move")
    moved = node.cpuset(old.id).cpus
    assert moved == "0-5" == old.task_placement().cpus
    assert old.run("grep Cpus_allowed_list /proc/self/status").stdout.split()[1] == moved
    assert cluster.comment(old).startswith(f"cpuset tg036:{moved} ")


@pytest.mark.skipif(not TORQUE_HAS_CGROUPS, reason="needs a TORQUE_PREFIX that is built with cgroups")
@pytest.mark.guests("v1")
@pytest.mark.parametrize(
    "mode, expected", [("exact", ["0-3", "4-11", "12-15"]), ("align", ["0-3", "8-15", "4-7"])]
)
def test_torques_own_cpusets_disagree_with_qstat_until_setup(bare_cluster, mode, expected):
    cluster, node = bare_cluster, bare_cluster.first

    def three_jobs():
        jobs = [cluster.start(f"tg036:ppn={size}") for size in (4, 8, 4)]
        assert cluster.qstat(jobs[1])["exec_host"] == "tg036/4-11"
        return jobs

    before = three_jobs()
    assert before[1].placement().cpus == "8-15"
    found = node.cpusetctl("audit --json", check=False).json()["findings"]
    assert [(one["server"], one["kernel"]) for one in found] == [("4-11", "8-15"), ("12-15", "4-7")]
    node.configure(mode=mode)
    node.setup()
    node.cpusetctl("reconcile --move")
    assert node.cpusetctl("audit --json").json()["checked"] == 3
    cluster.delete(*before)

    after = three_jobs()
    assert [job.placement().cpus for job in after] == [job.task_placement().cpus for job in after] == expected
    assert node.cpusetctl("audit --json").json()["checked"] == 3


# A Torque that makes cgroups runs only on v1.
@pytest.mark.guests("v1")
def test_a_moms_own_cpuset_is_rewritten_with_its_children_and_left_for_the_mom(node, guest):
    parent, script = node.parent_cpuset, "/tmp/mom_priv/jobs/1.tg036"
    guest.run(
        "cpusetctl create 9.tg036 --exec-host tg036/0 --user user1; cpusetctl destroy 9.tg036;"
        "mkdir -p /tmp/mom_priv/jobs"
    )
    # The cpuset 2.tg036 stands for a job whose prologue is still to come.
    for path, cpus in ("1.tg036", "8-15"), ("1.tg036/R0.t0", "8-9"), ("2.tg036", "4-7"):
        guest.run(f"mkdir {parent}/{path}")
        guest.run(f"cd {parent}/{path}; echo {cpus} >cpuset.cpus; echo 1 >cpuset.mems")
    guest.write(
        f"{script}.JB",
        "<job><jobid>1.tg036</jobid><attributes><exec_host>tg036/4-11</exec_host></attributes></job>",
    )

    node.cpusetctl(f"prologue 1.tg036 user1 user1 name '' batch '' {script}.SC")
    assert node.cpuset("1.tg036") == ("4-11", "0-1")
    assert node.cpuset("1.tg036/R0.t0") == ("4-5", "0-1")
    node.cpusetctl("epilogue 1.tg036")
    assert (node.cpusets(), node.records()) == (["1.tg036", "2.tg036"], [])
    guest.run(f"rmdir {parent}/1.tg036/R0.t0 {parent}/[12].tg036; rm -r /tmp/mom_priv")


@SMT_WITH_GPU
def test_a_job_is_aligned_near_its_gpu_or_without_it_if_that_cannot_be_found(node, guest):
    def start(number):
        job, script = f"{number}.tg036", f"/tmp/{number}"
        attributes = f"<exec_host>tg036/{number}</exec_host><exec_gpus>tg036-gpu/{number}</exec_gpus>"
        guest.write(f"{script}.JB", f"<job><jobid>{job}</jobid><attributes>{attributes}</attributes></job>")
        # The prologue runs as a sister's, and finds a layout in the comment. So it needs no other client.
        node.run(f"PBS_NODENUM=1 cpusetctl prologue {job} user1 user1 name '' batch '' {script}.SC")
        placed = node.cpuset(job)
        node.cpusetctl(f"epilogue {job}")
        return placed

    guest.run("mkdir -p /vm/only_qstat")
    table = "printf '\\n-----\\nrow\\n cpuset tg037:0\\n'"
    guest.write("/vm/only_qstat/qstat", f"#!/bin/sh\n{table}\n", mode=0o755)
    # What NVIDIA's driver would show.
    driver = f"/proc/driver/nvidia/gpus/{GPU}"
    guest.run(
        f"mount -t tmpfs none /proc/driver; mkdir -p {driver};"
        f"printf 'Device Minor: \\t 1\\n' >{driver}/information"
    )
    try:
        node.configure(mode="align", slots="core", pbs_bin="/vm/only_qstat")
        assert start(1) == ("4-5", "0-1")
        assert start(0) == ("0-1", "0-1")
        assert "without regard to GPU 0" in guest.syslog()
        guest.write("/etc/cpusetctl.toml", f'mode = "align"\ngpus = ["{GPU}"]\npbs_bin = "/vm/only_qstat"\n')
        assert start(0) == ("4", "0-1")
    finally:
        guest.run("umount /proc/driver")


@SMT_WITH_GPU
def test_an_offline_cpu_does_not_shift_the_slots_while_a_job_lives(node, guest):
    node.configure(slots="logical")
    create = "create {0}.tg036 --exec-host tg036/{0} --user user1 --no-publish"
    node.cpusetctl(create.format(3))
    guest.write("/sys/devices/system/cpu/cpu1/online", "0")
    try:
        node.cpusetctl(create.format(2))
        assert [node.cpuset(job).cpus for job in node.cpusets()] == ["2", "3"]
        assert "offline" in node.cpusetctl(create.format(1), check=False).stderr
    finally:
        guest.write("/sys/devices/system/cpu/cpu1/online", "1")
        node.run("cpusetctl destroy 2; cpusetctl destroy 3")


@SMT_WITH_GPU
def test_four_jobs_of_one_cpu_get_four_cores(cluster, guest):
    cluster.first.configure(mode="align")

    cpus = [cluster.start("tg036:ppn=1").placement().cpus for _ in range(4)]

    cores = {guest.read(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") for cpu in cpus}
    assert len(cores) == 4
