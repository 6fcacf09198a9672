"""`create`, `attach`, `destroy` and `show` on each kind of hierarchy, with no PBS and no settings."""

import pytest

from harness.by_hand import sleeper
from harness.guest import OTHER_USER, USER

JOB = "7.tg036"


@pytest.fixture
def job(node):
    # A host can be listed twice. Only here is that tested, since pbs_mom 6.1.3 hangs on such a job.
    node.cpusetctl(f"create {JOB} --exec-host tg036/6-7+tg035/0-3+tg036/8-9 --user {USER}")
    yield JOB
    node.cpusetctl(f"destroy {JOB}")


def test_a_process_is_confined_by_attach_and_ended_by_destroy(node, guest, job):
    assert node.cpuset(job) == ("6-9", "0-1")
    pids = [sleeper(guest), sleeper(guest, "taskset -c 5-6")]

    node.cpusetctl(f"attach {job} {pids[0]} {pids[1]}")
    for pid in pids:
        assert node.placement(pid) == ("6-9", "0-1")
        assert node.cpuset_path(pid).endswith(f"/torque/{job}")

    node.cpusetctl(f"destroy {job}")
    assert node.cpusets() == node.records() == []
    assert guest.processes() == {}


def test_show_tells_an_ordinary_user_what_the_kernel_has_now(node, guest, job):
    def shown():
        return node.cpusetctl("show --json 7", user=OTHER_USER, check=False).json()["jobs"][0]

    assert [shown()[key] for key in ("id", "slots", "cpus", "mems")] == [job, "6-9", "6-9", "0-1"]
    cpus_file = "cpus" if guest.machine.kind == "legacy" else "cpuset.cpus"
    guest.write(f"{node.parent_cpuset}/{job}/{cpus_file}", "6-7")
    assert [shown()[key] for key in ("slots", "cpus")] == ["6-9", "6-7"]


@pytest.mark.guests("v2")
def test_show_is_in_colour_only_on_a_terminal(node, job):
    piped = node.cpusetctl("show", user=OTHER_USER).stdout
    on_terminal = node.run("TERM=xterm script -qec 'cpusetctl show' /dev/null", user=OTHER_USER).stdout

    assert job in piped
    assert "\x1b[" not in piped
    assert "\x1b[" in on_terminal


def test_the_parent_cpuset_is_made_again_and_is_readable_whatever_the_umask(node, job):
    node.cpusetctl(f"destroy {job}")
    node.run(f"test ! -d {node.parent_cpuset} || rmdir {node.parent_cpuset}")

    node.run(f"umask 077; cpusetctl create {job} --exec-host tg036/8 --user {USER}")

    assert node.run(f"stat -c %a {node.parent_cpuset} {node.parent_cpuset}/{job}").stdout == "755\n755\n"
    assert node.cpuset(job) == ("8", "0-1")


def test_a_refused_create_leaves_nothing(node):
    for job_id, exec_host, cause in [
        (JOB, "tg036/14-17", "16-17"),
        (JOB, "tg035/0-3", "tg035"),
        ("../7.tg036", "tg036/0", "../7.tg036"),
    ]:
        result = node.cpusetctl(f"create {job_id} --exec-host {exec_host} --user {USER}", check=False)
        assert result.status in (2, 3)
        assert cause in result.stderr
        assert node.cpusets() == node.records() == []


@pytest.mark.guests("v2-systemd")
def test_a_job_stays_confined_when_systemd_reloads(node, guest, job):
    pid = sleeper(guest)
    node.cpusetctl(f"attach {job} {pid}")

    guest.run("systemctl daemon-reload")

    assert node.placement(pid) == node.cpuset(job) == ("6-9", "0-1")
