"""Real OpenPBS: jobs that run in the CPUs or the memory of other jobs."""

import re
import time

from harness.guest import OTHER_USER, wait_for
from marks import UNDER_OPENPBS

pytestmark = UNDER_OPENPBS

SPIN = "taskset -c 0 sh -c 'while :; do :; done' >/dev/null 2>&1 & echo $!"


def test_a_job_without_cpus_yields_to_the_job_that_owns_the_cpu(cluster, guest):
    owner = cluster.start("tg036:ppn=2")
    guest_job = cluster.start("tg036:ppn=0", user=OTHER_USER)
    pids = [int(job.run(SPIN).stdout) for job in (owner, guest_job)]

    def nanoseconds_run():
        return [int(guest.read(f"/proc/{pid}/schedstat").split()[0]) for pid in pids]

    before = nanoseconds_run()
    time.sleep(5)
    of_owner, of_guest = (now - then for now, then in zip(nanoseconds_run(), before, strict=True))
    assert of_guest < of_owner / 10, (of_owner, of_guest)

    if not guest.kind.v1:
        guest.run("systemctl daemon-reload")
    later = cluster.start("tg036:ppn=1")
    name, expected = ("cpu.shares", [2048, 2, 1024]) if guest.kind.v1 else ("cpu.weight", [200, 1, 100])
    files = [f"{cluster.first.parent_in('cpu')}/{job.id}/{name}" for job in (owner, guest_job, later)]
    assert [int(guest.read(file)) for file in files] == expected


def test_with_allow_swap_a_suspended_job_is_paged_out_for_the_job_that_preempts_it(cluster, guest, swap):
    node = cluster.first
    total = int(re.search(r"MemTotal: +(\d+)", guest.read("/proc/meminfo"))[1]) >> 10
    settings = {"limit_memory": True, "reserved_memory": f"{total - 250}mb"}
    node.configure(**settings)
    cluster.schedule_with_preemption("S")
    assert "allow_swap = true" in node.checks()["preemption"]["cure"]
    node.configure(**settings, allow_swap=True)
    assert node.checks()["preemption"]["status"] == "ok"

    victim = cluster.submit("tg036:ppn=4:mem=200mb")
    wait_for("the first job", victim.is_listening)
    held = victim.use_memory(160)
    urgent = cluster.submit("tg036:ppn=4:mem=200mb", "-q", "urgent", user=OTHER_USER)
    wait_for("the urgent job", urgent.is_listening)
    pids = [held, urgent.use_memory(160)]

    assert all(guest.read(f"/proc/{pid}/cmdline") for pid in pids)
    assert int(re.search(r"VmSwap:\s+(\d+)", guest.read(f"/proc/{held}/status"))[1]) > 10 << 10
    assert node.findings() == []
    cluster.finish(urgent)
    cluster.wait(victim, "R")
    assert node.findings() == []
    cluster.drain()
