"""What a job uses and has used, on each hierarchy, with `create` and the starter and no PBS."""

import shutil
import subprocess

import pytest

from harness.by_hand import MB, STARTER, hold, in_job, touch
from harness.disk import ext4
from harness.guest import USER, wait_for
from harness.node import HISTORY
from harness.testbed import HIERARCHIES

pytestmark = pytest.mark.guests(*HIERARCHIES)


@pytest.fixture
def job(create):
    create(1, "--mem 200mb", slots="0-3")
    return "1.s"


@pytest.mark.guests("v1", "v2", "v2-systemd")
def test_a_run_is_one_line_that_counts_a_detached_child_and_tells_the_cache_apart(node, guest, job):
    in_job(node, 1, "setsid /vm/work 40 1.5 done & dd if=/usr/bin/qemu-system-x86_64 of=/dev/null bs=1M")
    wait_for("the work", lambda: guest.glob(f"/vm/home/{USER}/done"))
    shown = node.shown(job)

    node.cpusetctl("destroy 1")

    [run] = node.history()
    facts = [run[key] for key in ("id", "user", "host", "cpus", "mems", "memory_limit", "oom_kills")]
    assert facts == [job, USER, "tg036", "0-3", "0-1", 200 * MB, 0]
    assert 1.5 <= shown["cpu_seconds"] <= run["cpu_seconds"] < 3.5
    assert 40 < run["memory_peak_without_cache"] / MB < 50 and run["memory_peak"] >= shown["memory_used"]
    assert list(shown["memory_by_node"]) == ["0"] and run["ended"] - run["started"] >= 1


@pytest.mark.guests("v1", "v2")
def test_what_a_job_held_lies_between_the_two_ends_whatever_it_does_with_files(node, guest, create):
    node.configure(pbs_bin="/vm/none")
    with ext4(guest, "/vm/disk") as disk:
        guest.run(f"truncate -s 300M {disk}/input")
        for number, held, script in [
            (1, 200, touch(200)),
            (2, 200, f"({touch(200)}); dd if={disk}/input of=/dev/null bs=1M"),
            (3, 1, f"dd if=/dev/zero of={disk}/scratch bs=1M count=200; rm {disk}/scratch"),
        ]:
            create(number, "--mem 600mb")
            assert in_job(node, number, script).status == 0
            shown = node.shown(f"{number}.s")
            node.cpusetctl(f"destroy {number}")

            for figures in shown, node.total(number):
                least, most = figures["memory_needed_at_least"], figures["memory_needed"]
                print(script, least, most)
                assert (least or 0) / MB < held + 10 and most / MB >= held
    # The lower end is null where it equals the upper end.
    least, most = node.total(1)["memory_needed_at_least"], node.total(1)["memory_needed"]
    assert 190 < (most if least is None else least) / MB <= most / MB < 220


def test_a_host_without_a_history_says_so(node, guest):
    guest.run("rm -rf /var/log/cpusetctl")
    for user in USER, "root":
        assert node.cpusetctl("history", user=user).stdout.startswith("this host has no history")


@pytest.mark.guests("legacy")
def test_what_the_kernel_does_not_count_is_unknown(node, create):
    node.configure(pbs_bin="/vm/none")
    create(1)
    assert node.cpusetctl("show --load --json").json()["jobs"][0]["busy_cpus"] is None
    node.cpusetctl("destroy 1")

    [run] = node.history()
    keys = "cpu_seconds", "memory_peak", "memory_peak_without_cache", "oom_kills"
    assert [run[key] for key in keys] == [None] * 4 and run["cpus"] == "1"
    assert node.cpusetctl("history").stdout.count("unknown") == 5


def test_a_full_or_read_only_disk_fails_no_job_and_tears_no_line(node, guest, create):
    def run(number):
        create(number)
        node.cpusetctl(f"destroy {number}")

    node.configure(show_other_users=True, pbs_bin="/vm/none")
    guest.run("mkdir /var/log/cpusetctl; mount -t tmpfs -o size=4k,mode=755 tmpfs /var/log/cpusetctl")
    try:
        run(1)
        line = guest.read(HISTORY)
        guest.write(HISTORY, line + "\n" * (4000 - len(line)))
        run(2)
        guest.run("mount -o remount,ro,size=1m /var/log/cpusetctl")
        run(3)
        guest.run("mount -o remount,rw /var/log/cpusetctl")
        run(4)
        node.configure(history=False, show_other_users=True, pbs_bin="/vm/none")
        run(5)

        assert [run["id"] for run in node.history()] == ["1.s", "4.s"]
        assert "No space left" in guest.syslog() and "Read-only" in guest.syslog()
    finally:
        guest.run("umount /var/log/cpusetctl")


def test_the_history_is_read_across_its_rotations(node, guest, create):
    for number in 1, 2, 3:
        guest.run("logrotate -f -s /tmp/rotated /usr/share/doc/cpusetctl/logrotate")
        create(number)
        node.cpusetctl(f"destroy {number}")

    assert guest.glob(f"{HISTORY}*") == [HISTORY, f"{HISTORY}.1", f"{HISTORY}.2.gz"]
    assert len(guest.glob("/var/log/cpusetctl/users/*/*")) == 3
    for user in USER, "root":
        assert [run["id"] for run in node.history(user=user)] == ["1.s", "2.s", "3.s"]


def test_load_tells_a_user_of_idle_cpus_crowded_threads_and_remote_memory(node, guest, create):
    node.configure(pbs_bin="/vm/none")
    # The test's own commands run on CPU 0, so that one is not idle.
    for number, slots in (1, "1-3,6"), (2, "4"), (3, "5"):
        create(number, slots=slots)
    spin = "taskset -c {} sh -c 'while :; do :; done'"
    for number, cpu in (1, 1), (2, 4), (2, 4), (2, 4):
        guest.spawn(f"PBS_JOBID={number}.s exec {STARTER} {spin.format(cpu)}", user=USER)
    # Pages come from the node of the CPU that touches them.
    guest.write(f"{node.parent_cpuset}/3.s/cpuset.cpus", "8")
    hold(node, 3, 30)
    guest.write(f"{node.parent_cpuset}/3.s/cpuset.cpus", "5")

    idle, crowded, remote = node.cpusetctl("show --load --json", user=USER).json()["jobs"]

    assert 0.5 < idle["busy_cpus"] < 1.2 and idle["remarks"][0].endswith("CPUs 2-3,6 are idle")
    assert "3 running threads on 1 CPU" in crowded["remarks"][0]
    assert "on NUMA node 1, which is remote" in remote["remarks"][-1]
    assert "busy, from 0 to 9" in node.cpusetctl("show --load 1", user=USER).stdout


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool, from Prometheus")
def test_promtool_accepts_the_metrics(node, job):
    in_job(node, 1, "true")
    text = node.cpusetctl("metrics").stdout

    for name in "cpu_seconds_total", "memory_bytes", "memory_peak_bytes", "oom_kills_total":
        assert f'cpusetctl_job_{name}{{jobid="{job}"}} ' in text
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)


@pytest.mark.parametrize("jobs", [1, 20])
def test_a_health_check_samples_memory_however_many_jobs_there_are(node, guest, create, jobs):
    for number in range(1, jobs + 1):
        create(number, slots="1")
    hold(node, jobs, 30)

    assert node.cpusetctl("health").stdout == "OK\n"

    assert wait_for("a sample", lambda: node.record(f"{jobs}.s")["memory_sampled"]) >= 30 * MB
