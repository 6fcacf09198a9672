"""What goes another way on a kernel before 5.11, from the Debian package that OLD_KERNEL names.

It has no `cgroup.kill` and no `memory.peak`, v1 counts a child's memory against its parent only when asked,
and device programs count as locked memory.
"""

import os
import re

import pytest

from harness.by_hand import MB, STARTER, in_job, touch
from harness.guest import USER, wait_for
from test_confinement import (  # noqa: F401
    test_each_node_confines_its_own_part_of_a_job_and_no_mom_is_confined,
    test_the_epilogues_leave_no_process_and_no_cpuset,
    test_three_jobs_run_on_the_cores_that_the_server_shows,
)
from test_gpus_by_hand import hiding, test_a_job_opens_its_own_gpus_and_all_other_devices  # noqa: F401
from test_limits_by_hand import (
    test_the_reserve_holds_against_all_jobs_and_files_in_tmpfs_do_not_use_it_up as the_reserve_holds,
)

OLD_KERNEL = os.environ.get("OLD_KERNEL", "")
pytestmark = [
    pytest.mark.guests("v1", "v2", kernel_package=OLD_KERNEL),
    pytest.mark.skipif(
        not OLD_KERNEL, reason="OLD_KERNEL doesn't name a kernel package, such as Debian 11's"
    ),
]


@pytest.fixture(autouse=True)
def is_old(guest):
    release = guest.read("/proc/sys/kernel/osrelease")
    assert [int(number) for number in re.findall(r"\d+", release)[:2]] < [5, 11]


def test_a_job_over_its_limit_dies_alone_and_a_peak_is_not_made_up(node, guest, create):
    create(1, "--mem 40mb")
    create(2, "--mem 50mb")
    neighbour = guest.spawn(f"PBS_JOBID=2.s exec {STARTER} /vm/work 30 0 held", user=USER)
    wait_for("the neighbour's memory", lambda: guest.glob(f"/vm/home/{USER}/held"))

    assert in_job(node, 1, touch(30)).status == 0
    assert in_job(node, 1, touch(60)).status in (-9, 137)

    killed = node.shown("1")
    assert killed["oom_kills"] > 0 == node.shown("2")["oom_kills"] and neighbour in guest.processes()
    assert 39 <= killed["memory_peak"] / MB < 41 if guest.kind.v1 else killed["memory_peak"] is None
    node.cpusetctl("destroy 1")
    assert "(dd) on tg036 for lack of memory: the job went over its own limit" in guest.syslog()
    [run] = node.history()
    assert run["memory_limit"] == 40 * MB and run["oom_kills"] > 0 and run["cpu_seconds"] > 0


def test_the_reserve_holds(node, guest, create):
    # Imported under its own name, it would bring its own guests.
    the_reserve_holds(node, guest, create)
