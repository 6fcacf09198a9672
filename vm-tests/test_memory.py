"""Memory nodes kill no job by default. Each NUMA node has 1 GB, and slots 0-7 are on the first."""

import re

import pytest

from harness.by_hand import MB, hold, in_job
from harness.disk import ext4
from harness.guest import OTHER_USER, USER, wait_for
from harness.testbed import BOTH_VERSIONS, FULL, HIERARCHIES
from marks import REAL, SLOW, WITHOUT_TORQUES_CGROUPS

pytestmark = pytest.mark.guests(*HIERARCHIES)


@pytest.fixture
def fenced(cluster):
    for node in cluster.nodes:
        node.configure(mems="local")
    return cluster


@pytest.mark.parametrize("settings", [{}, {"mems": "auto"}], ids=["default", "auto"])
def test_a_job_gets_all_memory_nodes_and_the_score_that_it_would_have_had(cluster, settings):
    cluster.first.configure(publish=True, **settings)

    for request in [], ["-l", "mem=100mb"]:
        job = cluster.start("tg036:ppn=1", *request)

        assert job.placement().mems == "0-1" and "memset tg036:0-1" in cluster.qstat(job)["comment"]
        assert job.task("cat /proc/self/oom_score_adj") == "0\n"
    assert ('is read as "all"' in cluster.first.cpusetctl("config").stdout) == bool(settings)


def test_a_job_that_states_no_memory_outgrows_its_numa_node_beside_a_neighbour(cluster, guest):
    modest = cluster.start("tg036:ppn=1", "-l", "mem=300mb")
    greedy = cluster.start("tg036:ppn=1", user=OTHER_USER)

    pids = [greedy.use_memory(1000), modest.use_memory(250)]

    assert set(pids) <= set(guest.processes())


def test_a_start_changes_neither_the_memory_nodes_nor_the_policy_of_a_running_job(node, guest, create):
    node.configure(mems="local", pbs_bin="/vm/none")
    create(8, "--mem 500mb")
    pid = hold(node, 8, 10, "numactl --membind=1")

    create(9, "--mem 800mb")

    assert [node.cpuset(job).mems for job in ("8.s", "9.s")] == ["1", "0-1"]
    assert set(re.findall(r"bind:\S+", guest.read(f"/proc/{pid}/numa_maps"))) == {"bind:1"}


@pytest.mark.fresh_guest  # Earlier tests' files take memory from the NUMA node.
def test_a_fence_is_sized_from_what_is_really_free(node, guest, create):
    node.configure(mems="local", pbs_bin="/vm/none")
    create(8, "--mem 300mb")
    hold(node, 8, 280)
    create(9, "--mem 300mb")
    # What the first job has touched is not taken off twice.
    assert node.cpuset("9.s").mems == "1"

    # These files are no part of the second job's request, which it hasn't touched yet.
    guest.run("taskset -c 8 fallocate -l 300M /dev/shm/left")
    try:
        create(10, "--mem 200mb")
    finally:
        guest.remove("/dev/shm/left")
    assert node.cpuset("10.s").mems == "0-1"


@pytest.mark.guests(*HIERARCHIES, *["legacy"] if FULL else [])
def test_a_job_that_outgrows_its_fence_is_told(fenced, guest):
    job, neighbour = fenced.start("tg036:ppn=1"), fenced.start("tg036:ppn=1", user=OTHER_USER)

    killed = job.use_memory(1100)

    assert killed not in guest.processes()
    for each in job, neighbour:
        fenced.finish(each)
    told = f"job {job.id}: the kernel killed its process {killed} (dd) on tg036 for lack of memory"
    told += ": NUMA node 0 was full. It asked for no memory, and its peak was"
    assert f"cpusetctl: {told}" in wait_for("the job's output", job.output) and told in guest.syslog()
    assert not re.search(f"job {neighbour.id}: .*kernel", guest.syslog())


def test_a_fence_that_the_settings_no_longer_ask_for_is_named_and_lifted(cluster, guest):
    node = cluster.first
    node.configure(mems="local", publish=True)
    earlier = cluster.start("tg036:ppn=2", "-l", "mem=300mb")
    pinned = earlier.use_memory(50)
    guest.run(f"taskset -pc 1 {pinned}")
    assert "Nothing to repair" in node.cpusetctl("reconcile --move").stdout

    node.configure(publish=True)
    assert f"job {earlier.id} is still fenced" in node.cpusetctl("doctor", check=False).stdout
    assert "Nothing to repair" in node.cpusetctl("reconcile").stdout
    assert "unfence: mems 0-1" in node.cpusetctl("reconcile --move").stdout

    assert earlier.task_placement() == ("0-1", "0-1")
    assert "memset tg036:0-1" in cluster.qstat(earlier)["comment"]
    assert guest.run(f"taskset -pc {pinned}").stdout.endswith(": 1\n")
    assert "still fenced" not in node.cpusetctl("doctor", check=False).stdout
    later = cluster.start("tg036:ppn=2", "-l", "mem=1000mb", user=OTHER_USER)
    assert {later.use_memory(950), earlier.use_memory(150), pinned} <= set(guest.processes())


def cached_megabytes(guest, path):
    return int(guest.run(f"fincore --bytes --noheadings --output RES {path}").stdout) // MB


@pytest.mark.guests(*BOTH_VERSIONS)
def test_pages_are_local_after_a_job_has_filled_the_node_with_file_cache(node, guest, create):
    node.configure(mems="all", pbs_bin="/vm/none")
    with ext4(guest, "/vm/disk") as disk:
        guest.run(f"truncate -s 1000M {disk}/input")
        create(8)
        assert in_job(node, 8, f"dd if={disk}/input of=/dev/null bs=4M").status == 0
        node.cpusetctl("destroy 8")

        create(9)
        hold(node, 9, 500)

        by_node = node.shown("9")["memory_by_node"]
        print(by_node)
        assert by_node.get("1", 0) >= 0.95 * sum(by_node.values())
        # The history has the figures from before the cache went.
        assert node.history()[0]["memory_peak_without_cache"] < 50 * MB < node.history()[0]["memory_peak"]


@pytest.mark.guests(*BOTH_VERSIONS)
def test_a_small_file_cache_stays_and_one_that_is_not_yet_written_goes(node, guest, create):
    node.configure(pbs_bin="/vm/none")
    guest.write("/proc/sys/vm/drop_caches", "1")
    with ext4(guest, "/vm/disk") as disk:
        guest.run(f"truncate -s 40M {disk}/input")
        create(8)
        create(9)
        in_job(node, 8, f"dd if={disk}/input of=/dev/null bs=4M")
        in_job(node, 9, f"dd if=/dev/zero of={disk}/output bs=4M count=40")

        node.run("cpusetctl destroy 8 && cpusetctl destroy 9")

        assert cached_megabytes(guest, f"{disk}/input") == 40
        assert cached_megabytes(guest, f"{disk}/output") < 16


@pytest.mark.guests(*BOTH_VERSIONS)
def test_file_cache_that_another_job_has_mapped_stays(node, guest, create):
    node.configure(pbs_bin="/vm/none")
    with ext4(guest, "/vm/disk") as disk:
        guest.run(f"truncate -s 150M {disk}/shared")
        create(8)
        create(9)
        in_job(node, 8, f"dd if={disk}/shared of=/dev/null bs=4M")
        flags = "flags=mmap.MAP_SHARED | mmap.MAP_POPULATE, prot=mmap.PROT_READ"
        program = f"file = open('{disk}/shared'); kept = mmap.mmap(file.fileno(), 0, {flags})"
        program += "; open('/tmp/mapped', 'w'); time.sleep(600)"
        guest.write("/tmp/map.py", f"import mmap, time; {program}")
        in_job(node, 9, "setsid -f python3 -S /tmp/map.py >/dev/null 2>&1")
        wait_for("the mapping", lambda: guest.glob("/tmp/mapped"))

        node.cpusetctl("destroy 8")

        left = cached_megabytes(guest, f"{disk}/shared")
        node.run("cpusetctl destroy 9; rm /tmp/map.py /tmp/mapped")
        assert left == 150


@pytest.mark.parametrize("resource", ["vmem", "pvmem"])
def test_virtual_memory_counts_where_it_is_all_that_a_job_states(fenced, resource):
    assert fenced.start("tg036:ppn=1", "-l", f"{resource}=1300mb").placement().mems == "0-1"


@REAL
@WITHOUT_TORQUES_CGROUPS
def test_the_memory_of_each_task_of_a_numa_request_counts(fenced, guest):
    script = "echo 'grep Mems_allowed_list /proc/self/status'"
    qsub = "qsub -L tasks=2:lprocs=1:memory=650mb -j oe -o ~/out"
    job_id = fenced.client(f"{script} | {qsub}", user=USER).stdout.strip()
    fenced.client(f"qrun -H tg036:ppn=2 {job_id}")

    assert wait_for("the job's output", lambda: guest.read("/vm/home/user1/out")).split()[1] == "0-1"


@SLOW
@WITHOUT_TORQUES_CGROUPS
def test_a_running_job_that_holds_more_than_one_numa_node_outlives_being_moved_in(bare_cluster, guest):
    job = bare_cluster.start("tg036:ppn=1")
    pids = [job.use_memory(1000)]
    bare_cluster.first.configure(mems="local")
    bare_cluster.first.run("cpusetctl setup && cpusetctl reconcile --move")

    pids.append(job.use_memory(200))

    assert set(pids) <= set(guest.processes())
    assert bare_cluster.first.placement(pids[0]) == ("0", "0-1")


def test_a_sister_that_may_not_read_the_job_takes_only_its_share_of_the_memory(fenced):
    fenced.permit("none")

    job = fenced.start("tg036:ppn=2+tg037:ppn=2", "-l", "mem=1000mb")

    assert job.placement().mems == job.task_placement("tg037").mems == "0"
