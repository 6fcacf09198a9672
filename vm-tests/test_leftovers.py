"""What jobs leave in /dev/shm and SysV IPC: `remove_leftovers`, and what is said without it."""

import re
import time
from contextlib import contextmanager

import pytest

from harness.by_hand import in_job, sleeper
from harness.guest import OTHER_USER, USER, wait_for
from harness.testbed import ANY_KIND
from marks import ALSO_UNDER_OPENPBS, SLOW

pytestmark = pytest.mark.guests(*ANY_KIND)
EACH_HIERARCHY = pytest.mark.guests("v1", "v2", "v2-systemd")

MAKE_IPC = "ipcmk -p 0666 -M 4096 -Q -S 2"
SWEPT = "leftovers of uid 2001: "


@pytest.fixture(autouse=True)
def clean_shm(guest):
    """OpenPBS's database has shared memory too, which has to stay."""
    yield
    for user in (USER, OTHER_USER):
        guest.run("ipcrm -a", user=user, check=False)
    guest.run("rm -f /tmp/holding; find /dev/shm -mindepth 1 ! -name 'PostgreSQL.*' -delete")


@pytest.fixture
def removing(node, create):
    node.configure(remove_leftovers=True, pbs_bin="/vm/none")
    return create


def names(guest):
    return sorted(guest.run("cd /dev/shm; busybox find . -mindepth 1").stdout.replace("./", "").split())


def ipc_ids(guest):
    """The ids of the segments, the queues and the semaphores, in the order in which ipcmk prints them."""
    tables = [guest.read(f"/proc/sysvipc/{kind}").splitlines()[1:] for kind in ("shm", "msg", "sem")]
    return [[row.split()[1] for row in table] for table in tables]


def wait_for_sweeper(guest):
    wait_for("the sweeper to exit", lambda: guest.run("busybox pidof cpusetctl", check=False).status == 1)


def test_only_what_is_the_users_alone_is_removed(node, guest, removing):
    removing(1)
    made = in_job(
        node,
        1,
        f"""set -e; {MAKE_IPC}; umask 0; echo >precious; cd /dev/shm
        head -c 8M /dev/zero >big; ln big twin; ln -s $HOME home; ln -s $HOME/precious link
        mkdir -p tree/closed shared cwd mount; echo >tree/closed/file; chmod 500 tree/closed
        for name in open mapped shared/own cwd/file; do echo >$name; done; mkfifo pipe dead-pipe
        perl -e 'socket S, 1, 1, 0; bind S, pack "Sa108", 1, "dead-socket" or die'""",
    )
    assert made.status == 0, made
    used = re.findall(r"\d+", in_job(node, 1, MAKE_IPC).stdout)
    others = re.findall(r"\d+", guest.run(MAKE_IPC, user=OTHER_USER).stdout)
    guest.run("cd /dev/shm; umask 0; echo >shared/theirs; mkdir theirs", user=OTHER_USER)
    guest.run("cd /dev/shm; echo >theirs/own; mkdir theirs/bound; echo >theirs/bound/own", user=USER)
    guest.run("cd /dev/shm; echo >roots; mount --bind theirs/bound mount")
    things = "open=open map=mapped open=pipe listen=socket cwd=cwd"
    things += " attach={} receive={} wait={}".format(*used)
    holder = guest.spawn(f"cd /dev/shm; exec /vm/hold {things}", user=OTHER_USER)
    wait_for("the holder", lambda: guest.glob("/tmp/holding"))
    guest.run("chown user1 /dev/shm/socket")

    try:
        node.cpusetctl("destroy 1.s")
        wait_for("the sweeper", lambda: SWEPT in guest.syslog())
        left, ids = names(guest), ipc_ids(guest)
    finally:
        guest.run(f"umount /dev/shm/mount; kill -KILL -{holder}")

    kept = "cwd cwd/file mapped mount mount/own open pipe roots shared shared/theirs socket"
    kept += " theirs theirs/bound theirs/bound/own theirs/own"
    assert left == kept.split()
    assert ids == [list(pair) for pair in zip(used, others, strict=True)]
    assert guest.read(f"/vm/home/{USER}/precious") == "\n"
    assert f"{SWEPT}removed 8mb in 13 items, and kept 10 that may be in use" in guest.syslog()


def test_nothing_is_removed_while_the_user_has_a_job_or_a_process(node, guest, removing):
    removing(1), removing(2), removing(3, user=OTHER_USER)
    in_job(node, 1, "echo >/dev/shm/left")
    node.cpusetctl("destroy 1.s")
    wait_for_sweeper(guest)
    assert names(guest) == ["left"]

    # The sweeper waits for the process, and the user's next job stops the sweeper.
    process = sleeper(guest)
    node.cpusetctl("destroy 2.s")
    wait_for("the sweeper's note", lambda: node.sweepers())
    removing(4)
    wait_for_sweeper(guest)
    assert names(guest) == ["left"] and "uid 2001's leftovers is put off" in guest.syslog()

    # A file that is made after the job's end may be staged in for the next job.
    node.cpusetctl("destroy 4.s")
    guest.run("echo >/dev/shm/later", user=USER)
    assert names(guest) == ["later", "left"]
    guest.run(f"kill {process}")
    wait_for("the sweeper", lambda: SWEPT in guest.syslog())
    assert names(guest) == ["later"]


def test_nothing_of_roots_is_removed(node, guest, removing):
    removing(1, user="root")
    guest.run("echo >/dev/shm/left")
    node.cpusetctl("destroy 1.s")
    wait_for_sweeper(guest)
    assert names(guest) == ["left"] and not node.sweepers()


@SLOW
def test_a_new_job_stops_a_long_removal_which_holds_up_no_end(node, guest, removing):
    count = 30_000
    removing(1)
    fill = f"""cd /dev/shm; perl -e 'open F, ">$_" or die for 1..{count}'"""
    guest.run(f"mount -o remount,nr_inodes={2 * count} /dev/shm")
    guest.run(fill, user=USER, limit=300)

    def files():
        total, free = guest.run("stat -f -c '%c %d' /dev/shm").stdout.split()
        return int(total) - int(free) - 1

    node.cpusetctl("destroy 1.s")
    wait_for("the first removals", lambda: files() < count)
    removing(2)
    left = files()
    wait_for_sweeper(guest)
    assert files() == left > 0

    node.cpusetctl("destroy 2.s")
    wait_for("the rest", lambda: files() == 0, limit=300)


@EACH_HIERARCHY
@ALSO_UNDER_OPENPBS
def test_a_jobs_leftovers_are_reported_and_go_once_the_site_asks(cluster, guest):
    node = cluster.first
    node.configure(job_summary=True)
    before = names(guest), ipc_ids(guest)
    job = cluster.start("tg036:ppn=1")
    job.exit_after(f"head -c 64M /dev/zero >/dev/shm/left; {MAKE_IPC}")
    cluster.wait(job)

    told = r"left here: 6[345]mb in /dev/shm"
    wait_for("the summary", lambda: re.search(told, "\n".join(job.notices())))
    wait_for("the job's end", lambda: not node.records())

    def detail(user):
        checks = node.cpusetctl("doctor --json", user=user, check=False).json()["checks"]
        return next(check["detail"] for check in checks if check["name"] == "tmpfs")

    assert detail("root").endswith(": user1 64mb in 4 items") and "user1" not in detail(OTHER_USER)

    node.configure(remove_leftovers=True)
    cluster.finish(cluster.start("tg036:ppn=1"))
    wait_for("the sweeper", lambda: f"{SWEPT}removed 64mb in 4 items" in guest.syslog())
    assert (names(guest), ipc_ids(guest)) == before


@contextmanager
def ended_beside_a_file_of_the_mom(cluster, other_job):
    """Ends a job that leaves `/dev/shm/left`, while the mom has a file for `other_job`."""
    cluster.first.configure(remove_leftovers=True)
    job = cluster.start("tg036:ppn=1")
    job.run("echo >/dev/shm/left")
    file = f"{cluster.first.mom_priv}/jobs/{other_job}.JB"
    cluster.guest.write(file, "")
    try:
        cluster.finish(job)
        yield
    finally:
        cluster.guest.remove(file)


@pytest.mark.guests("v1", "v2-systemd", cores=2, openpbs=True)
def test_an_ended_job_that_the_mom_keeps_holds_nothing_back_but_a_job_in_observe_mode_does(cluster, guest):
    cluster.first.configure(mode="observe")
    observed = cluster.start("tg036:ppn=1", user=OTHER_USER)
    with ended_beside_a_file_of_the_mom(cluster, "99999.tg036"):
        time.sleep(25)
        assert "left" in names(guest)
        cluster.finish(observed)
        wait_for("the removal", lambda: "left" not in names(guest))


def test_a_job_that_only_the_mom_knows_holds_the_removal_back(cluster, guest):
    with ended_beside_a_file_of_the_mom(cluster, "99999.elsewhere"):
        wait_for("the sweeper's note", cluster.first.sweepers)
        time.sleep(3)
        assert names(guest) == ["left"]
    wait_for("the removal", lambda: names(guest) == [])


@EACH_HIERARCHY
def test_doctor_notices_dying_cgroups_and_its_cure_works(node, guest, create):
    create(1)
    # Each cgroup stands for a job that leaves one tiny file.
    jobs = f"""perl -e '
        sub put {{ open my $file, ">", $_[0] or die "$_[0]: $!"; print $file $_[1] }}
        $parent = "{node.parent_in("memory")}";
        for (1..1100) {{
            mkdir "$parent/x$_"; put "$parent/x$_/cgroup.procs", 0; put "/dev/shm/$_", "x";
            rmdir "$parent/x" . ($_ - 1);
        }}' && rmdir {node.parent_in("memory")}/x1100"""
    guest.run(jobs, limit=120)

    check = node.checks()["dying cgroups"]
    assert check["status"] == "advice" and re.search(r"keeps 1\d\d\d removed cgroups", check["detail"])
    guest.remove("/dev/shm/*")
    wait_for("the cure", lambda: node.checks()["dying cgroups"]["status"] == "ok")
