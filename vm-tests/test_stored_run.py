"""The jobs that release 1.0.1 has started run on after an upgrade, by what that release left on the node.

`tests/formats/run-1/` has its store and its cgroups, as `harness/stored_run.py` captured them. These tests
go by behaviour alone, so they hold whatever files the present program keeps.
"""

import json

import pytest

from harness.by_hand import MB, touch
from harness.guest import OTHER_USER, USER, wait_for
from harness.job import STATUS
from harness.node import Placement
from harness.paths import CHECKOUT
from harness.stored_run import HOME, JOBS, LARGE, SETTINGS, SMALL, restore, run_task

pytestmark = pytest.mark.guests("v1", "v2")

CPUS = {SMALL: "0-1", LARGE: "8-15"}
# That release gave a job only its local memory nodes.
MEMS = {SMALL: "0", LARGE: "1"}
NEW = "4.tg036"


@pytest.fixture(autouse=True)
def captured(node, guest):
    captured = json.loads((CHECKOUT / f"tests/formats/run-1/{guest.machine.kind}.json").read_text())
    restore(node, captured)
    yield captured
    node.run("; ".join(f"cpusetctl epilogue {job}" for job in (SMALL, LARGE, NEW)))
    guest.remove(HOME)


def create_new(node, slots, flags=""):
    node.cpusetctl(f"create {NEW} --exec-host tg036/{slots} --user {USER} --no-publish {flags}")
    return node.cpuset(NEW).cpus


def test_their_tasks_are_let_in_confined_and_limited(node):
    for job, cpus in CPUS.items():
        megabytes = JOBS[job][2]
        assert Placement.of_status(run_task(node, job, STATUS).stdout) == (cpus, MEMS[job])
        assert run_task(node, job, touch(megabytes - 20)).status == 0
        assert run_task(node, job, touch(megabytes + 20)).status in (-9, 137)
        assert node.shown(job)["oom_kills"] > 0


def test_show_tells_of_them_what_that_release_told(node, captured):
    shown = node.cpusetctl("show --json").json()["jobs"]

    assert [row["id"] for row in shown] == [SMALL, LARGE]
    for now, then in zip(shown, captured["shown"], strict=True):
        assert {key: now[key] for key in then} == then
    assert node.health() == "OK\n"


def test_a_new_job_gets_none_of_their_cpus_and_leaves_them_as_they_are(node):
    assert create_new(node, "2-3,12-15") == "2-7"
    assert {job: node.cpuset(job).cpus for job in CPUS} == CPUS
    assert [node.memory_limit(job) for job in CPUS] == [64, 80]


def test_the_slots_keep_their_cpus_though_one_has_gone_offline(node, guest):
    switch = "/sys/devices/system/cpu/cpu2/online"
    guest.write(switch, "0")
    try:
        # Numbering the CPUs that are online anew would put slot 3 on CPU 4.
        assert create_new(node, "3", "--mode exact") == "3"
    finally:
        guest.write(switch, "1")


@pytest.mark.guests("v1")
def test_a_cpu_that_was_unplugged_is_not_taken_for_one_that_the_site_withholds(node, guest):
    for state in "01":
        guest.write("/sys/devices/system/cpu/cpu3/online", state)
        wait_for("the parent to lose it", lambda: node.cpuset(".").cpus == "0-2,4-15")

    assert create_new(node, "3", "--mode exact") == "3"


def test_the_kill_in_a_job_that_has_ended_is_still_counted(node, captured):
    def kills():
        return int(node.cpusetctl("metrics").stdout.partition("\ncpusetctl_oom_kills_total ")[2].split()[0])

    earlier = int(captured["store"]["/run/cpusetctl/oom-kills"]["link"])
    assert kills() == earlier > 0
    run_task(node, SMALL, touch(90))
    more = node.shown(SMALL)["oom_kills"]

    node.cpusetctl(f"epilogue {SMALL}")

    assert kills() == earlier + more > earlier


def test_the_reserve_is_lifted_when_its_setting_goes(node):
    assert node.memory_limit() is not None
    node.configure(**{key: value for key, value in SETTINGS.items() if key != "reserved_memory"})

    create_new(node, "2")

    assert node.memory_limit() is None


def test_they_end_cleanly_and_each_gets_its_line_in_the_history(node, guest):
    for job in CPUS:
        run_task(node, job, "setsid -f sleep 1000")
    wait_for("the tasks", lambda: list(guest.processes().values()) == ["sleep 1000"] * 2)

    for job in CPUS:
        node.cpusetctl(f"epilogue {job}")

    assert node.cpusets() == node.other_cgroups() == node.files_of_jobs() == [] and guest.processes() == {}
    runs = node.history(user="root")
    keys = "id", "user", "name", "queue", "cpus", "memory_limit", "oom_kills", "reaped"
    assert [[run[key] for key in keys] for run in runs] == [
        [SMALL, USER, "name-2", "batch", "0-1", 64 * MB, 0, False],
        [LARGE, OTHER_USER, "name-3", "batch", "8-15", 80 * MB, 0, False],
    ]
    assert all(0 <= run["ended"] - run["started"] < 300 and run["cpu_seconds"] > 0 for run in runs)
