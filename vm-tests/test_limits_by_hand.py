"""Memory limits on each hierarchy, with `create` and the starter and no PBS."""

import re
from shlex import quote

import pytest

from harness.by_hand import MB, STARTER, hold, in_job, touch
from harness.disk import ext4
from harness.guest import OTHER_USER, USER, wait_for
from harness.node import DRAFT_OF_RESERVE_NOTE
from harness.testbed import HIERARCHIES
from marks import ALSO_ON_AN_OLD_KERNEL, ALSO_ON_ARM, also_on_other_systems

pytestmark = pytest.mark.guests("v1", "v2", "v2-systemd")


@ALSO_ON_ARM
def test_a_job_over_its_limit_dies_alone_and_that_is_counted(node, guest, create):
    assert create(1, "--mem 40mb").stdout.endswith("mems 0-1 memory 40mb\n")
    create(2, "--mem 50mb")
    neighbour = hold(node, 2, 30)

    assert in_job(node, 1, touch(30)).status == 0
    assert in_job(node, 1, touch(60)).status in (-9, 137)

    killed, kept = node.shown("1"), node.shown("2")
    assert (killed["memory_limit"], killed["oom_kills"] > 0, kept["oom_kills"]) == (40 * MB, True, 0)
    assert 39 <= killed["memory_peak"] / MB < 41 and killed["memory_used"] < MB
    assert 30 < kept["memory_used"] / MB < 32 and neighbour in guest.processes()
    metric = f"cpusetctl_oom_kills_total {killed['oom_kills']}\n"
    assert metric in node.cpusetctl("metrics").stdout
    node.cpusetctl("destroy 1")
    assert metric in node.cpusetctl("metrics").stdout
    assert "(dd) on tg036 for lack of memory: the job went over its own limit" in guest.syslog()
    create(1, "--mem 40mb")
    assert (node.shown("1")["oom_kills"], neighbour in guest.processes()) == (0, True)


@pytest.mark.guests("v1", "v2")
def test_an_end_that_has_to_be_repeated_counts_a_kill_once(node, create):
    create(1, "--mem 40mb")
    in_job(node, 1, touch(60))
    metric = f"cpusetctl_oom_kills_total {node.shown('1')['oom_kills']}\n"
    assert " 0" not in metric

    failed = node.run("strace -o /tmp/trace -e inject=rmdir:error=EIO cpusetctl destroy 1", check=False)
    assert (failed.status, node.records()) == (3, ["1.s"])
    assert metric in node.cpusetctl("metrics").stdout
    node.cpusetctl("destroy 1")

    assert metric in node.cpusetctl("metrics").stdout


@pytest.mark.guests("v1")
def test_a_task_keeps_its_own_cgroups_below_the_jobs_and_joins_the_rest(node, create):
    create(1, "--mem 40mb", slots="1-2")
    cpuset, memory = (f"{node.parent_in(name)}/1.s/R0.t0" for name in ("cpuset", "memory"))
    as_the_mom = f"mkdir {cpuset} {memory}; echo 2 >{cpuset}/cpuset.cpus; echo 0 >{cpuset}/cpuset.mems;"
    as_the_mom += f"echo 0 >{cpuset}/cgroup.procs; echo 0 >{memory}/cgroup.procs;"
    task = f"setpriv --reuid={USER} env PBS_JOBID=1.s {STARTER}"

    membership = node.run(f"{as_the_mom} exec {task} cat /proc/self/cgroup").stdout

    paths = dict(line.split(":")[1:] for line in membership.splitlines())
    assert (paths["cpuset"], paths["memory"]) == ("/torque/1.s/R0.t0", "/torque/1.s/R0.t0")
    assert paths["cpuacct"] == "/torque/1.s"


@also_on_other_systems
def test_the_script_outlives_a_process_that_goes_over_the_limit(node, create):
    create(1, "--mem 40mb")

    script = f"trap 'echo results are copied' EXIT; ({touch(60)}); echo $?"

    result = in_job(node, 1, f"exec bash -c {quote(script)}")

    assert result.stdout == "137\nresults are copied\n"


@pytest.fixture
def huge_pages(guest):
    pool = "/sys/devices/system/node/node1/hugepages/hugepages-2048kB/nr_hugepages"
    guest.write(pool, "150")
    yield int(guest.read(pool)) * 2
    guest.write(pool, "0")


@pytest.mark.guests(*HIERARCHIES)
def test_a_pool_of_huge_pages_is_not_the_jobs_memory_and_their_use_is_shown(node, guest, create, request):
    node.configure(limit_memory=True, default_memory="share", reserved_memory="100mb", pbs_bin="/vm/none")
    create(1, slots="0-7")
    without_pool = node.memory_limit()
    pool = request.getfixturevalue("huge_pages")

    create(2, slots="8-15")

    assert pool > 100 and node.memory_limit() == pytest.approx(without_pool - pool, abs=2)
    assert node.memory_limit("2.s") == pytest.approx((without_pool - pool) / 2, abs=2)
    assert re.search(rf"together {node.memory_limit()}mb", node.checks()["memory limits"]["detail"])
    huge = "import mmap, time; m = mmap.mmap(-1, 8 << 20, 0x40022); m.write(bytes(8 << 20)); time.sleep(999)"
    in_job(node, 2, f"setsid python3 -ISc '{huge}' >/dev/null 2>&1 &")
    wait_for("the huge pages", lambda: node.shown("2")["huge_pages_mapped"] == 8 * MB)
    assert "8mb of huge pages" in node.cpusetctl("show").stdout
    assert f'huge_pages_mapped_bytes{{jobid="2.s"}} {8 * MB}' in node.cpusetctl("metrics").stdout
    node.cpusetctl("destroy 2")


@pytest.mark.guests(*HIERARCHIES)
def test_a_start_that_is_killed_never_leaves_a_reserve_that_passes_for_the_sites(node, guest, create):
    node.configure(reserved_memory="100mb", pbs_bin="/vm/none")
    kill = f"-P {DRAFT_OF_RESERVE_NOTE} -e trace=openat -e inject=openat:signal=KILL"
    job = f"1.s --exec-host tg036/1 --user {USER}"
    guest.run(f"strace -f -o /tmp/trace {kill} cpusetctl create {job}", check=False)
    assert "killed by SIGKILL" in guest.read("/tmp/trace")

    node.configure(pbs_bin="/vm/none")
    create(2)

    assert node.memory_limit() is None


def test_a_job_swaps_only_what_vmem_adds(node, guest, create, swap):
    for number, flags in enumerate(["--mem 32mb", "--vmem 32mb", "--mem 32mb --vmem 64mb"]):
        create(number + 1, flags)

    assert [in_job(node, number, touch(44)).status == 0 for number in (1, 2, 3)] == [False, False, True]
    assert in_job(node, 3, touch(80)).status != 0
    assert node.checks()["swap"]["status"] == "ok"
    for number, flag in (1, "mem=64mb"), (2, "vmem=64mb"), (3, "vmem=128mb"):
        node.cpusetctl(f"destroy {number}")
        assert re.search(f"job {number}.s: the kernel killed .*: -l {flag}$", guest.syslog(), re.MULTILINE)
    assert node.total(3)["memory_needed"] >= 60 * MB


@pytest.mark.guests("v1", "v2")
def test_a_victim_within_its_request_that_has_read_files_is_not_told_to_ask_for_more(node, guest, create):
    total = sum(map(int, re.findall(r"MemTotal: *(\d+)", guest.read("/proc/meminfo")))) >> 10
    node.configure(reserved_memory=f"{total - 250}mb", pbs_bin="/vm/none")
    create(1, "--mem 100mb")
    create(2)
    with ext4(guest, "/vm/disk") as disk:
        guest.run(f"truncate -s 200M {disk}/input")
        in_job(node, 1, f"dd if={disk}/input of=/dev/null bs=1M")
        victim = hold(node, 1, 60)
        guest.write(f"/proc/{victim}/oom_score_adj", "1000")

        assert in_job(node, 2, touch(210)).status == 0

        node.cpusetctl("destroy 1")
    [line] = re.findall("job 1.s: the kernel killed .*", guest.syslog())
    assert line.endswith("Nothing shows that it needed more than that: run it again, and tell an admin")


def test_a_job_that_outgrows_its_own_binding_is_told_to_change_that(node, guest, create):
    create(1, "--mem 1500mb")

    assert in_job(node, 1, touch(1100).replace("exec", "exec numactl --membind=1")).status != 0

    node.cpusetctl("destroy 1")
    [line] = re.findall("job 1.s: the kernel killed .*", guest.syslog())
    assert "had bound its memory to NUMA node 1" in line and "admin" not in line


@pytest.mark.guests("v1", "v2")
@ALSO_ON_AN_OLD_KERNEL
def test_the_reserve_holds_against_all_jobs_and_files_in_tmpfs_do_not_use_it_up(node, guest, create):
    total = sum(map(int, re.findall(r"MemTotal: *(\d+)", guest.read("/proc/meminfo")))) >> 10
    node.configure(reserved_memory=f"{total - 64}mb", pbs_bin="/vm/none")
    create(1)
    assert (node.memory_limit(), node.memory_limit("1.s")) == (64, None)

    assert in_job(node, 1, touch(90)).status != 0
    in_job(node, 1, "head -c 48M /dev/zero >/dev/shm/left")
    node.cpusetctl("destroy 1")
    try:
        assert "the host was full, as far as jobs may fill it" in guest.syslog()
        assert "still hold 48mb" in node.checks()["tmpfs"]["detail"]
        create(1)
        assert in_job(node, 1, touch(40)).status == 0
    finally:
        guest.remove("/dev/shm/left")
    node.configure(pbs_bin="/vm/none")
    create(2)
    assert node.memory_limit() is None


@pytest.mark.guests(*HIERARCHIES)
def test_defaults_the_floor_and_memory_nodes_that_hold_the_limit(node, create):
    for number, (default, flags, slots, expected) in enumerate(
        [
            ("none", "", "0", (None, "0")),
            ("100mb", "", "1-2", (200, "0")),
            ("100mb", "--mem 1mb", "3", (32, "0")),
            ("600mb", "", "8-9", (1200, "0-1")),
        ]
    ):
        node.configure(limit_memory=True, mems="local", default_memory=default, pbs_bin="/vm/none")
        create(number, flags, slots=slots)
        assert (node.memory_limit(f"{number}.s"), node.cpuset(f"{number}.s").mems) == expected, default
    node.configure(limit_memory=True, default_memory="share", pbs_bin="/vm/none")
    create(9, slots="12-15")
    assert 470 < node.memory_limit("9.s") < 512


@pytest.mark.guests(*HIERARCHIES)
def test_a_limit_is_never_guessed(node, create):
    for flags, words in [
        ("--mem lots", ['"lots" is not a size', "512mb"]),
        ("--mem 1gb --vmem 2xb", ['"2xb" is not a size']),
        ("--mem 3gb", ["asks for 3gb of memory on tg036", "ask for less"]),
    ]:
        refusal = create(1, flags, check=False)
        assert refusal.status == 2 and all(word in refusal.stderr for word in words), refusal
    node.configure(reserved_memory="9gb")
    assert "leaves jobs nothing" in create(1, check=False).stderr
    assert "lower reserved_memory" in node.faults()["memory limits"]
    assert node.cpusetctl("health", check=False).stdout.startswith("ERROR")
    assert node.cpusets() == node.other_cgroups() == node.records() == []


@pytest.mark.guests("legacy")
def test_without_the_controller_limits_are_refused_and_use_is_unknown(node, create):
    assert "no memory controller" in create(1, "--mem 100mb", check=False).stderr
    assert "mount -t cgroup -o memory" in node.faults()["memory limits"]
    assert node.cpusets() == node.records() == []

    node.configure(pbs_bin="/vm/none")
    create(1, "--mem 100mb")
    row = node.shown("1")
    assert [row[key] for key in ("memory_limit", "memory_used", "memory_peak", "oom_kills")] == [None] * 4


def test_doctor_names_a_limit_of_the_sites_above_the_jobs(node, guest, create):
    settings = {"limit_memory": True, "pbs_bin": "/vm/none", "cgroup_parent": "site/pbs"}
    node.configure(**settings, reserved_memory="256mb")
    create(1)
    node.cpusetctl("destroy 1.s")
    assert node.checks()["memory limits"]["status"] == "ok"
    limit_file = node.memory_limit_file().replace("/torque/.", "/site")

    guest.run(f"echo 900M >{limit_file}")

    check = node.checks()["memory limits"]
    assert check["status"] != "ok" and "/site limits all jobs together to 900mb" in check["detail"]
    node.configure(**settings, reserved_memory="1200mb")
    assert node.checks()["memory limits"]["status"] == "ok"
    roots = {node.parent_in(each).removesuffix("/torque") for each in ("cpuset", "memory", "cpuacct")}
    guest.run("; ".join(f"rmdir {root}/site/pbs {root}/site" for root in roots))
    node.lose_notes_on_node()


@pytest.mark.guests("v1")
def test_a_controller_in_an_unusual_place_is_found_with_one_reading_of_the_mounts(node, guest, create):
    def move_mounts(source, target):
        for name in "memory", "cpuacct":
            guest.run(f"mkdir -p {target}/{name}; mount --move {source}/{name} {target}/{name}")

    move_mounts("/sys/fs/cgroup", "/vm/elsewhere")
    try:
        job = f"1.s --exec-host tg036/1 --user {USER} --mem 100mb"
        guest.run(f"strace -o /tmp/trace -e trace=openat cpusetctl create {job}")

        assert guest.read("/tmp/trace").count("/mountinfo") == 1
        assert guest.read("/vm/elsewhere/memory/torque/1.s/memory.limit_in_bytes") == f"{100 * MB}\n"
        membership = in_job(node, 1, "cat /proc/self/cgroup").stdout
        assert ":memory:/torque/1.s\n" in membership and ":cpuacct:/torque/1.s\n" in membership
        node.cpusetctl("destroy 1.s")
        assert guest.glob("/vm/elsewhere/*/torque/*/") == []
    finally:
        move_mounts("/vm/elsewhere", "/sys/fs/cgroup")


@pytest.mark.guests("v1")
def test_the_helper_takes_nobody_into_another_users_memory_cgroup(node, create):
    create(1, "--mem 100mb")
    join = "/usr/libexec/cpusetctl/cpusetctl-join 1.s; cat /proc/$$/cgroup"
    assert ":memory:/torque/1.s\n" in node.run(join, user=USER).stdout
    assert "1.s" not in node.run(join, user=OTHER_USER).stdout


@pytest.mark.guests("v1")
def test_counting_takes_no_job_out_of_the_sites_limit_on_the_mom(node, guest, create):
    node.configure(pbs_bin="/vm/none")
    site = "/sys/fs/cgroup/memory/site"
    guest.run(f"mkdir {site}; echo 500M >{site}/memory.limit_in_bytes")

    guest.run(f"echo $$ >{site}/cgroup.procs; cpusetctl create 1.s --exec-host tg036/1 --user {USER}")

    guest.run(f"rmdir {site}")
    assert (node.cpusets(), guest.glob(f"{node.parent_in('memory')}/1.s")) == (["1.s"], [])


@pytest.mark.guests("v2-systemd")
def test_a_scope_without_the_memory_controller_is_mended_by_the_cure_given(node, guest, create):
    scope = "--scope --unit=cpusetctl.scope --slice=cpusetctl.slice -p Delegate=cpuset -p MemoryAccounting=no"
    guest.run("systemctl stop cpusetctl.scope cpusetctl.slice; systemctl reset-failed", check=False)
    holder = guest.spawn(f"exec systemd-run {scope} sleep infinity")
    wait_for("the scope", lambda: guest.read(f"/proc/{holder}/comm") == "sleep\n")
    assert "memory" not in guest.read(f"{guest.kind.root}/cgroup.controllers")
    cure = "systemctl set-property --runtime cpusetctl.scope MemoryAccounting=yes"

    refused = node.run(f"cpusetctl create 1.s --exec-host tg036/1 --user {USER} --mem 40mb", check=False)
    assert refused.status == 3 and refused.stderr.endswith(f"mend it with: {cure}\n")
    assert node.faults()["memory limits"] == cure

    guest.run(cure)
    create(1, "--mem 40mb")
    guest.run("systemctl daemon-reload")

    assert node.memory_limit("1.s") == 40
    assert in_job(node, 1, touch(60)).status != 0
    assert guest.run("systemctl is-active cpusetctl.scope").stdout == "active\n"
    assert guest.read(f"/proc/{holder}/comm") == "sleep\n"


@pytest.mark.guests("v2-systemd")
def test_no_limit_is_set_where_systemd_would_kill_all_jobs_for_one(node, guest, create):
    scope = "--scope --unit=cpusetctl.scope --slice=cpusetctl.slice -p Delegate=yes -p OOMPolicy=stop"
    guest.run("systemctl stop cpusetctl.scope", check=False)
    holder = guest.spawn(f"exec systemd-run {scope} sleep infinity")
    wait_for("the scope", lambda: guest.read(f"/proc/{holder}/comm") == "sleep\n")
    try:
        create(1, "--mem 40mb")
        assert node.memory_limit("1.s") is None and "so no limit is set" in guest.syslog()
        assert "upgrade systemd" in node.faults()["memory limits"]
    finally:
        guest.run("systemctl stop cpusetctl.scope")
