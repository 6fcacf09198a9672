"""Logins through a real sshd and pam_exec. test_openpbs_adopt.py runs the same under OpenPBS."""

from contextlib import closing

import pytest

from harness.guest import FIRST, OTHER_USER, SISTER, USER, wait_for
from harness.node import SETTINGS
from harness.ssh import Sshd, logind
from harness.testbed import ANY_KIND

pytestmark = pytest.mark.guests(*ANY_KIND)


@pytest.fixture
def sshd(guest):
    with closing(Sshd(guest, SISTER)) as daemon:
        yield daemon


def whole_node(guest):
    return f"0-{guest.machine.cpus - 1}", "0-1"


def test_a_login_lands_in_the_users_newest_job_and_ends_with_it(cluster, guest, sshd):
    older, newer = cluster.start("tg037:ppn=1"), cluster.start("tg036:ppn=1+tg037:ppn=2")
    assert sshd.placement(OTHER_USER) == sshd.placement("root") == whole_node(guest)
    cluster.start("tg037:ppn=1", user=OTHER_USER)

    assert sshd.placement() == cluster.sister.cpuset(newer.id)
    client = sshd.spawn("setsid -f sleep 1001; exec sleep 1002")
    sleeps = {"sleep 1001", "sleep 1002"}
    wait_for("the login", lambda: sleeps <= set(guest.processes().values()))
    cluster.finish(newer)

    wait_for("the login to end", lambda: not sleeps & set(guest.processes().values()))
    wait_for("the connection to close", lambda: not guest.read(f"/proc/{client}/cmdline"))
    assert sshd.placement() == cluster.sister.cpuset(older.id)


def test_a_site_can_refuse_users_without_a_job_and_no_fault_locks_root_out(cluster, guest, sshd):
    sshd.configure(refuse=True)
    job = cluster.start("tg037:ppn=1")

    refused = sshd.run("true", OTHER_USER, check=False)
    assert refused.status == 255
    assert "You have no job on this node." in refused.stderr
    assert sshd.placement() == cluster.sister.cpuset(job.id)
    assert sshd.placement("root") == whole_node(guest)

    guest.write(SETTINGS, "mode = \n", host=SISTER)
    assert sshd.placement("root") == sshd.placement() == whole_node(guest)
    assert f"login of {USER}: let in unconfined: {SETTINGS}" in guest.syslog()
    cluster.sister.configure()

    sshd.configure(refuse=True, program="/usr/bin/missing")
    assert sshd.placement("root") == whole_node(guest)
    assert sshd.run("true", check=False).status == 255
    sshd.configure(program="/usr/bin/missing")
    assert sshd.placement() == whole_node(guest)


def test_the_owner_of_a_job_that_is_only_observed_is_let_in_unconfined(cluster, guest, sshd):
    cluster.sister.configure(mode="observe")
    sshd.configure(refuse=True)
    cluster.start("tg037:ppn=1")

    assert sshd.placement() == whole_node(guest)
    assert sshd.run("true", OTHER_USER, check=False).status == 255


@pytest.mark.guests("v2-systemd")
def test_a_login_is_taken_from_pam_systemds_scope(cluster, guest):
    job = cluster.start("tg036:ppn=2")
    with logind(guest), closing(Sshd(guest, FIRST)) as sshd:
        sshd.configure(site="session required pam_systemd.so\n")

        assert "/session-" in sshd.run("cat /proc/self/cgroup", OTHER_USER).stdout
        client = sshd.spawn("echo $$ $XDG_RUNTIME_DIR >login; exec sleep 1001")
        pid, runtime = wait_for("the login", lambda: guest.read(f"/vm/home/{USER}/login")).split()
        # logind gets time to notice that its scope is empty.
        guest.run("systemctl daemon-reload; sleep 2")
        assert cluster.first.placement(int(pid)) == job.placement()
        assert guest.glob(runtime)

        cluster.finish(job)
        wait_for("the connection to close", lambda: not guest.read(f"/proc/{client}/cmdline"))
        wait_for("logind to forget it", lambda: not guest.glob("/run/systemd/sessions/*"))
