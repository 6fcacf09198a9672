"""tmux and screen stay in the job that started them, where a user has several jobs on a node."""

import pytest

from harness.guest import OTHER_USER, USER
from harness.node import STORE
from harness.testbed import ANY_KIND

pytestmark = pytest.mark.guests(*ANY_KIND)

VARIABLES = 'echo "${TMUX_TMPDIR-usual} ${SCREENDIR-usual} ${TMUX-none}"'
TMUX = "tmux -f /dev/null"


@pytest.mark.also("openpbs", pytest.mark.guests("v1", "v2-systemd", openpbs=True))
def test_a_second_jobs_sessions_run_in_it_and_outlive_the_first_job(cluster, node, guest):
    guest.run("mkdir -p -m 1777 /run/screen")
    first, second = cluster.start("tg036:ppn=1"), cluster.start("tg036:ppn=2")
    first.run(f"{TMUX} new -d -s one sleep 1001")
    second.run(f"{TMUX} new -d -s two sleep 1002; screen -dmS three sleep 1003")

    pids = [guest.pid_of(f"sleep {seconds}") for seconds in (1001, 1002, 1003)]
    assert [node.placement(pid).cpus for pid in pids] == ["0", "1-2", "1-2"]
    # The first job has the usual directories, so a plain login finds its sessions.
    assert node.run("tmux ls -F '#S'", user=USER).stdout == "one\n"
    assert "three" not in first.run("screen -ls", check=False).stdout

    cluster.finish(first)
    assert node.cpusetctl(f"enter {second.id} tmux ls -F '#S'", user=USER).stdout == "two\n"
    assert "three" in node.cpusetctl(f"enter {second.id} screen -ls", user=USER).stdout
    cluster.finish(second)
    assert node.socket_directories() == []


@pytest.fixture
def three_jobs(node):
    """Jobs 1 and 2 are one user's, and job 3 is another's."""
    for number, user in (1, USER), (2, USER), (3, OTHER_USER):
        node.cpusetctl(f"create {number}.s --exec-host tg036/{number} --user {user}")
    yield
    node.run("for number in 1 2 3; do cpusetctl destroy $number.s; done", check=False)


def test_the_users_own_directories_stay_and_those_of_another_job_do_not(node, three_jobs):
    def seen(number, inherited="", user=USER):
        return node.run(f"{inherited} cpusetctl enter {number} sh -c '{VARIABLES}'", user=user).stdout.split()

    assert seen(1) == seen(3, user=OTHER_USER) == ["usual", "usual", "none"]
    for_tmux, for_screen, _ = seen(2)
    assert for_tmux.startswith(f"{STORE}/") and for_screen.startswith(for_tmux)
    assert seen(2, "TMUX_TMPDIR=/mine TMUX=/tmp/tmux-2001/default,1,0") == ["/mine", for_screen, "none"]
    # This is what `qsub -V` in job 2 passes on.
    passed_on = f"TMUX_TMPDIR={for_tmux} SCREENDIR={for_screen} TMUX={for_tmux}/tmux-2001/default,1,0"
    assert seen(1, passed_on) == ["usual", "usual", "none"]


def test_a_jobs_end_removes_what_is_in_its_directory_and_follows_no_link(node, guest, three_jobs):
    node.run("mkdir kept; echo text >kept/file", user=USER)
    fill = "cd ${TMUX_TMPDIR:?}; ln -s ~/kept link; mkdir -p a/b; mkfifo a/b/pipe; ln -s ~/kept a; chmod 0 a"
    node.cpusetctl(f"enter 2 sh -c '{fill}'", user=USER)

    node.cpusetctl("destroy 2")

    assert node.socket_directories() == []
    assert guest.read(f"/vm/home/{USER}/kept/file") == "text\n"
