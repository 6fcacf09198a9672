"""A log, an output or a disk that hangs costs what was to be written there, and nothing else."""

import pytest

from harness.by_hand import in_job
from harness.disk import ext4, frozen
from harness.guest import USER, wait_for
from harness.node import LOCK, RECORDS, record_path
from harness.testbed import ANY_KIND, BOTH_VERSIONS, FULL, HIERARCHIES
from marks import ALSO_UNDER_OPENPBS, SLOW

pytestmark = pytest.mark.guests(*BOTH_VERSIONS)


def hung_processes(guest):
    return guest.run("ps -o stat= -C cpusetctl", check=False).stdout.count("D")


@pytest.mark.guests(*ANY_KIND)
@ALSO_UNDER_OPENPBS
def test_jobs_start_and_end_beside_a_frozen_history_and_their_lines_follow(cluster, guest):
    node = cluster.first
    with ext4(guest, "/var/log/cpusetctl") as log:
        jobs = [cluster.start("tg036:ppn=1") for _ in range(2)]
        with frozen(guest, log):
            for job in jobs:
                cluster.finish(job)
            later = cluster.start("tg036:ppn=1")

            wait_for("the ends", lambda: node.cpusets() == [later.id])
            assert node.cpusetctl("health").stdout == "OK\n"
            # Each process that hangs adds to the load, by which a mom can refuse jobs.
            assert hung_processes(guest) == 1

        wait_for("the lines", lambda: {run["id"] for run in node.history()} == {job.id for job in jobs})


def test_the_line_outlives_a_kill_of_the_hooks_process_group(node, guest, create):
    node.configure(pbs_bin="/vm/none")
    create(1)
    # The child that writes the line is slow to leave the group.
    slowly = "strace -f -o /dev/null -e trace=setsid -e inject=setsid:delay_enter=2s"
    guest.run(
        f"setsid {slowly} cpusetctl destroy 1 >/dev/null 2>&1 & "
        f"while [ -e {record_path('1.s')} ]; do sleep 0.05; done; /bin/kill -KILL -- -$! || true"
    )

    assert [run["id"] for run in wait_for("its line", node.history)] == ["1.s"]


@pytest.mark.parametrize("command", ["epilogue 1.s", f"prologue 2.s {USER}"], ids=["a summary", "a refusal"])
def test_a_full_pipe_holds_up_no_hook(node, guest, create, command):
    node.configure(job_summary=True, pbs_bin="/vm/none")
    create(1)
    fill = "rm -f /tmp/full; mkfifo /tmp/full; exec 3<>/tmp/full; head -c 64K /dev/zero >&3"

    result = guest.run(f"{fill}; timeout -s KILL 30 cpusetctl {command} >&3 2>&3", check=False)

    assert result.status == (0 if "epilogue" in command else 3)
    wait_for("the writer to give up", lambda: guest.run("pgrep -r S,D -x cpusetctl", check=False).status == 1)


@pytest.mark.guests(*HIERARCHIES if FULL else ["v1"])
def test_a_job_whose_file_cache_cannot_be_written_ends_and_can_run_again(node, guest, create):
    node.configure(pbs_bin="/vm/none", kill_timeout=2)
    with ext4(guest, "/vm/below") as below, ext4(guest, "/vm/disk", f"{below}/image") as disk:
        create(8)
        with frozen(guest, below):
            assert in_job(node, 8, f"dd if=/dev/zero of={disk}/output bs=4M count=30").status == 0
            node.cpusetctl("destroy 8")
            assert node.cpusets() == node.records() == []

            create(8)
            assert in_job(node, 8, "true").status == 0
            node.cpusetctl("destroy 8")
            assert node.cpusetctl("health").stdout == "OK\n"
        wait_for("the last cgroup to go", lambda: not node.other_cgroups())


@pytest.mark.guests("v2-systemd")
def test_a_systemd_that_does_not_answer_is_not_waited_for_under_the_lock(node, guest, create):
    node.configure(pbs_bin="/vm/none")
    create(1)
    node.configure(limit_memory=True, pbs_bin="/vm/none")
    guest.write("/usr/sbin/systemctl", "#!/bin/sh\n: >/tmp/asked; exec sleep 1000\n", mode=0o755)
    try:
        guest.spawn(f"exec cpusetctl create 2.s --exec-host tg036/2 --user {USER}")
        wait_for("the question", lambda: guest.glob("/tmp/asked"))

        assert guest.run(f"flock --nonblock {LOCK} true", check=False).status == 0
    finally:
        guest.remove("/usr/sbin/systemctl", "/tmp/asked")
        guest.run("pkill -f '^sleep 1000'; while pgrep -x cpusetctl; do sleep 0.1; done")


@SLOW
def test_a_prologue_that_waits_where_no_deadline_reaches_kills_itself(node, guest):
    node.configure(start_timeout=1, kill_timeout=1, pbs_bin="/vm/none")
    # Opening a pipe blocks as a file on an NFS server that is down does.
    guest.run(f"mkdir -p {RECORDS} /vm/mom/mom_priv/jobs; mkfifo /vm/mom/mom_priv/jobs/1.s.JB")
    prologue = f"cpusetctl prologue 1.s {USER} {USER} name nodes=1 batch '' /vm/mom/mom_priv/jobs/1.s.SC"
    try:
        assert guest.run(f"timeout 40 {prologue}", check=False).status in (-9, 137)
    finally:
        guest.remove("/vm/mom")
