"""A real Torque as EPEL builds it: 4.2.10, with cpusets, NUMA boards and its home in /var/lib/torque."""

import os

import pytest

from harness.guest import OTHER_USER, wait_for
from harness.node import SETTINGS
from harness.torque import TorqueWithBoards

PREFIX = os.environ.get("TORQUE_NUMA_PREFIX", "")
pytestmark = [
    # The kernel argument makes this machine unlike any other, so no test with another Torque shares it.
    pytest.mark.guests("legacy", cores=4, kernel_args=("torque=numa",)),
    pytest.mark.skipif(not PREFIX, reason="TORQUE_NUMA_PREFIX doesn't name a Torque with NUMA boards"),
]


@pytest.fixture
def epel(testbed, guest):
    """Before `setup`, and with no settings."""
    cluster = testbed.cluster(lambda: TorqueWithBoards(guest, PREFIX))
    guest.write(SETTINGS, "")
    return cluster


def test_a_mom_with_one_board_needs_no_setting_from_setup_to_undo(epel, guest):
    node = epel.first
    original = node.mom_files()
    assert "pbs_home" not in node.cpusetctl("setup").stdout

    first, second = epel.start("1:ppn=3"), epel.start("1:ppn=2", user=OTHER_USER)

    assert epel.qstat(second)["exec_host"] == "tg036-0/3+tg036-0/4"
    assert first.placement() == first.task_placement() == ("0-2", "0-1")
    assert second.placement() == second.task_placement() == ("3-4", "0-1")
    [shown] = node.cpusetctl(f"show --json {second.id}").json()["jobs"]
    assert (shown["host"], shown["slots"], shown["cpus"], shown["verdict"]) == ("tg036-0", "3-4", "3-4", "ok")
    assert node.faults() == {} and node.findings() == []

    def is_checked_by_report():
        epel.refresh(node)
        return "jobs checked: 2, unchecked: 0" in node.cpusetctl("audit --cluster", check=False).stdout

    wait_for("the node's report", is_checked_by_report)
    listed = epel.client("(qstat -f -t; grep -H . /dev/cpuset/torque/*/cpus) | cpusetctl audit -")
    assert listed.stdout == "jobs checked: 2, unchecked: 0; findings: 0\n"

    guest.write(f"{node.parent_cpuset}/{first.id}/cpus", "7")
    assert first.id in [job for _, job in node.findings()]
    node.cpusetctl("reconcile")
    assert first.task_placement().cpus == "0-2" and node.findings() == []

    first.run("setsid sleep 1001 >/dev/null 2>&1 &")
    epel.finish(first)
    epel.delete(second)
    wait_for("the jobs to go", lambda: not (node.cpusets() or node.records() or guest.processes()))
    wait_for("the mom to remove their files", lambda: not guest.glob(f"{node.mom_priv}/jobs/*"))
    assert {run["id"] for run in node.history()} == {first.id, second.id}

    assert "restart pbs_mom" in node.cpusetctl("setup --undo", check=False).stderr
    epel.restart_mom(node)
    node.cpusetctl("setup --undo")
    # This version keeps its copy of the output that it has delivered, with cpusetctl or without.
    guest.remove(f"{node.pbs_home}/spool/*.OU")
    assert node.mom_files() == original
    assert epel.start("1:ppn=1").task("echo ran") == "ran\n"


def test_align_mode_publishes_its_cpus_under_the_boards_name(epel, guest):
    node = epel.first
    guest.write(SETTINGS, 'mode = "align"\n')
    node.cpusetctl("setup")

    epel.start("1:ppn=2")
    job = epel.start("1:ppn=4")

    assert job.placement() == job.task_placement() == ("4-7", "0-1")
    assert epel.qstat(job)["comment"] == "cpuset tg036-0:4-7 memset tg036-0:0-1"
    assert node.findings() == []


def test_several_boards_are_refused_until_the_cure_has_joined_them(epel):
    node = epel.first
    epel.set_boards("0", "1")
    original = node.mom_files()

    refused = node.cpusetctl("setup", check=False)

    assert refused.status == 3 and "make nodes=0,1 the file's only line" in refused.stderr
    assert node.mom_files() == original
    assert "num_node_boards=1" in node.faults()["running mom"]
    epel.set_boards("0,1")
    node.cpusetctl("setup")
    assert node.shown(epel.start("1:ppn=6").id)["cpus"] == "0-5"


def test_a_board_that_has_fewer_cpus_than_the_server_has_slots_is_refused(epel):
    epel.set_boards("0")
    try:
        refused = epel.first.cpusetctl("setup", check=False)
    finally:
        epel.set_boards("0-1")

    assert refused.status == 3 and 'set reserved = "4-7"' in refused.stderr
