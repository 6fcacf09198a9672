"""Logins through a real sshd and pam_exec."""

from contextlib import closing

import pytest

from harness.guest import FIRST, OTHER_USER, SISTER, USER, wait_for
from harness.node import SETTINGS
from harness.ssh import Sshd, logind
from harness.testbed import ANY_KIND
from marks import ALSO_UNDER_OPENPBS

pytestmark = pytest.mark.guests(*ANY_KIND)


@pytest.fixture
def sshd(guest):
    with closing(Sshd(guest, SISTER)) as daemon:
        yield daemon


def whole_node(guest):
    return f"0-{guest.machine.cpus - 1}", "0-1"


@ALSO_UNDER_OPENPBS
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


@ALSO_UNDER_OPENPBS
def test_a_login_stays_off_the_cpus_that_a_suspended_job_has_lent(cluster, guest, sshd):
    running, suspended = cluster.start("tg037:ppn=1"), cluster.start("tg037:ppn=1")
    cluster.suspend(suspended)
    lent = cluster.start("tg037:ppn=1", user=OTHER_USER).placement().cpus
    assert lent == suspended.placement().cpus == "1"

    assert sshd.placement() == running.placement()
    [shown] = cluster.sister.cpusetctl(f"show --json {suspended.id}").json()["jobs"]
    assert (shown["state"], shown["suspended"]) == ("S", True)
    assert "suspended" in sshd.run(f"cpusetctl enter {suspended.id} true", check=False).stderr
    cluster.finish(running)
    assert sshd.placement().cpus == f"0,2-{guest.machine.cpus - 1}"
    sshd.configure(refuse=True)
    assert sshd.run("true", check=False).status == 255


@ALSO_UNDER_OPENPBS
def test_a_login_lands_in_the_job_that_it_comes_from_or_in_the_one_that_it_names(cluster, guest, sshd):
    wide, newer = cluster.start("tg036:ppn=1+tg037:ppn=1"), cluster.start("tg037:ppn=1")
    assert sshd.placement() == cluster.sister.cpuset(wide.id)

    newest = cluster.start("tg036:ppn=1+tg037:ppn=1")
    script = "echo $$ >login; until test -e go; do sleep 0.3; done; echo lived >login"
    client = sshd.spawn(f"cpusetctl enter {wide.id.split('.')[0]} sh -c '{script}'")
    pid = int(wait_for("the login", lambda: guest.read(f"/vm/home/{USER}/login")))
    assert cluster.sister.placement(pid) == cluster.sister.cpuset(wide.id)
    assert not guest.read(f"{cluster.sister.parent_cpuset}/{newest.id}/cgroup.procs")
    assert (
        f"job {newest.id}: adopted a login of {USER}, which could also belong to {wide.id}" in guest.syslog()
    )
    cluster.delete(newer, newest)
    wait_for("the epilogues", lambda: cluster.sister.cpusets() == [wide.id])

    assert guest.read(f"/proc/{client}/cmdline")
    guest.write(f"/vm/home/{USER}/go", "")
    wait_for("the command to go on", lambda: guest.read(f"/vm/home/{USER}/login") == "lived\n")
    assert "you have no job" in sshd.run(f"cpusetctl enter {wide.id} true", OTHER_USER, check=False).stderr


@ALSO_UNDER_OPENPBS
def test_a_site_can_refuse_users_without_a_job_and_no_fault_locks_root_out(cluster, guest, sshd):
    sshd.configure(refuse=True)
    job = cluster.start("tg037:ppn=1")

    refused = sshd.run("true", OTHER_USER, check=False)
    assert refused.status == 255
    assert "You have no job on this node" in refused.stderr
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


@ALSO_UNDER_OPENPBS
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
