"""What goes another way on a kernel before 5.11, from the Debian package that OLD_KERNEL names.

It has no `cgroup.kill` and no `memory.peak`, v1 counts a child's memory against its parent only when asked,
and device programs count as locked memory.
"""

from harness.by_hand import MB, STARTER, in_job, touch
from harness.guest import USER, wait_for
from marks import ON_AN_OLD_KERNEL

pytestmark = ON_AN_OLD_KERNEL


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
