"""What an ordinary user can and can't make root's programs do."""

import pytest

from harness.guest import OTHER_USER, USER, wait_for
from harness.node import LOCK
from harness.testbed import ANY_KIND, HIERARCHIES

pytestmark = pytest.mark.guests(*HIERARCHIES)

LIBEXEC = "/usr/libexec/cpusetctl"
JOIN = f"{LIBEXEC}/cpusetctl-join"
WHERE = "cat /proc/$$/cpuset"


@pytest.fixture
def jobs(node):
    for job, user in (1, USER), (2, USER), (3, OTHER_USER):
        node.cpusetctl(f"create {job}.tg036 --exec-host tg036/{job} --user {user}")
    yield
    node.run("for job in 1 2 3; do cpusetctl destroy $job; done")


def test_the_helper_moves_only_its_callers_own_parent_into_the_callers_own_job(node, guest, jobs):
    assert node.run(f"{JOIN} 1.tg036; {WHERE}", user=USER).stdout.endswith("/torque/1.tg036\n")
    for command, cause, job in [
        (f"{JOIN} 3.tg036", "not yours", None),
        (f"PBS_JOBID=3.tg036 {LIBEXEC}/cpusetctl-starter true", "not yours", None),
        (f"{JOIN} 1.tg036 1", "nothing else", None),
        (f"{JOIN} 1.tg036; {JOIN} 2.tg036", "another job", "1.tg036"),
        *(
            (f"{JOIN} '{odd}'", "no such job", None)
            for odd in ("", "..", "1.tg036/../3.tg036", "1" * 5000, "9\n")
        ),
        ("cpusetctl attach 1.tg036 $$", "needs root", None),
        ("cpusetctl destroy 3.tg036", "needs root", None),
        (f"flock {LOCK} true", "Permission denied", None),
    ]:
        result = node.run(f"{command}; {WHERE}", user=USER)
        assert cause in result.stderr, command
        assert result.stdout.strip().endswith(job) if job else "torque" not in result.stdout, command

    assert "job 3.tg036: a task was refused: not started: that job is not yours" in guest.syslog()

    # A task that becomes the helper has root's process as its parent.
    result = node.run(f"setpriv --reuid {USER} {JOIN} 1.tg036; {WHERE}")
    assert "parent process is not yours" in result.stderr and "torque" not in result.stdout


@pytest.mark.guests(*ANY_KIND)
def test_root_runs_nothing_that_is_not_roots_and_passes_on_little(node, guest):
    guest.run("mkdir -p /vm/spy")
    spy = "#!/bin/sh\n(grep CapPrm /proc/self/status; env; ls /proc/$$/fd/) >/vm/spy/seen\nexit 153\n"
    guest.write("/vm/spy/qstat", spy, mode=0o755)
    node.configure(pbs_bin="/vm/spy")
    prologue = f"SECRET=1 cpusetctl prologue 1.tg036 {USER} 7</dev/null"

    assert "doesn't know this job" in node.run(prologue, check=False).stderr
    seen = guest.read("/vm/spy/seen")
    assert "CapPrm:\t00000000008804e2\n" in seen and "SECRET" not in seen and "\n7\n" not in seen
    for path in "/vm/spy/qstat", "/vm/spy", "/etc/cpusetctl.toml":
        refused = node.run(f"rm -f /vm/spy/seen; chown {USER} {path}; {prologue}; chown root {path}")
        assert f"others can change {path}" in refused.stderr
        assert guest.read("/vm/spy/seen") is None


@pytest.mark.guests(*ANY_KIND)
def test_a_name_and_an_account_full_of_special_characters_stay_text(cluster, guest):
    cluster.first.configure(mode="align")
    odd = "x$(id>~/ran)`id>~/ran`;'\"</Job_Name><exec_host>tg036/9</exec_host>&amp;%s"
    job = cluster.start("tg036:ppn=2", "-N", odd.replace("/", "|"), "-A", f"--help{odd}\x1b[2J")

    assert job.placement().cpus == "0-1"
    printed = cluster.first.run("cpusetctl show; cpusetctl audit; cpusetctl usage; cpusetctl metrics").stdout
    assert "jobs checked: 1" in printed and "\x1b" not in printed + guest.syslog()
    assert guest.glob("/ran") == guest.glob("/root/ran") == guest.glob("/vm/home/*/ran") == []


def test_a_process_that_takes_the_pid_of_the_helpers_parent_does_not_stay_in_the_job(node, guest, jobs):
    members = f"{node.parent_cpuset}/1.tg036/cgroup.procs"
    held = f"strace -f -o /tmp/held -u {USER} -P {members} -e trace=write -e inject=write:delay_enter=4s"
    guest.spawn(f"rm -f /tmp/held; {held} sh -c '{JOIN} 1.tg036 & echo $$ >/dev/shm/parent; wait'")
    wait_for("the helper's write", lambda: "write(" in (guest.read("/tmp/held") or ""))
    pid = int(guest.read("/dev/shm/parent"))
    guest.run(f"kill -KILL {pid}; rm /dev/shm/parent")
    wait_for("the pid to be free", lambda: not guest.glob(f"/proc/{pid}"))

    other = f"setpriv --reuid {OTHER_USER} sleep 1000"
    taker = guest.run(f"echo {pid - 1} >/proc/sys/kernel/ns_last_pid; {other} & echo $!").stdout

    wait_for("the helper to end", lambda: "exited with" in guest.read("/tmp/held"))
    cpuset = node.cpuset_path(pid)
    guest.run(f"kill {pid}")
    assert (int(taker), "torque" in cpuset) == (pid, False)
    assert f"process {pid} took the pid" in guest.syslog()


@pytest.mark.guests(*ANY_KIND)
def test_a_full_pipe_does_not_keep_the_helper_running_as_root(node):
    fill = "mkfifo pipe; exec 3<>pipe; head -c 65536 /dev/zero >&3; trap '' ALRM"
    assert node.run(f"{fill}; (exec {JOIN} 9.tg036 2>&3); echo $?", user=USER).stdout == "142\n"
