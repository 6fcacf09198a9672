"""`history_dir`: a share that fails holds no job up, and it keeps users' jobs from each other."""

import pytest

from harness.disk import ext4, frozen
from harness.guest import OTHER_USER, USER, wait_for
from harness.testbed import ANY_KIND

pytestmark = pytest.mark.guests(*ANY_KIND)


@pytest.fixture
def share(guest):
    guest.run("mkdir -p /vm/small && mount -t tmpfs -o size=1m,mode=755 none /vm/small")
    yield "/vm/small/history"
    guest.run("umount -l /vm/small")


def run(cluster, user=USER):
    job = cluster.start("tg036:ppn=1", user=user)
    cluster.finish(job)
    return job.id


def listed(cluster, user):
    return sorted(run["id"] for run in cluster.on_login_node("history --json", user=user).json()["jobs"])


def wait_until_listed(cluster, user, ids):
    cluster.first.health()
    wait_for(f"{user} to see {ids}", lambda: listed(cluster, user) == sorted(ids))


def test_lines_wait_for_a_share_that_is_away_or_full_and_follow_show_other_users(cluster, guest, share):
    node = cluster.first
    node.configure(history_dir=share)
    ids = [run(cluster)]
    assert "No such file" in node.checks()["history"]["detail"]

    guest.run(f"mkdir {share}; dd if=/dev/zero of=/vm/small/filler; true")
    ids.append(run(cluster, OTHER_USER))
    assert "No space left" in node.checks()["history"]["detail"]
    assert listed(cluster, "root") == []

    guest.remove("/vm/small/filler")
    wait_until_listed(cluster, "root", ids)
    wait_until_listed(cluster, USER, ids[:1])
    wait_until_listed(cluster, OTHER_USER, ids[1:])
    assert node.checks()["history"]["status"] == "ok"
    everything = f"cat {share}/all/*/* {share}/users/*/*/* {share}/users/$(id -u {USER})/*/*"
    assert guest.run(everything, user=OTHER_USER, check=False).stdout == ""

    node.configure(history_dir=share, show_other_users=True)
    wait_until_listed(cluster, USER, ids)
    node.configure(history_dir=share)
    node.health()
    wait_for(
        "the files to close", lambda: not guest.run(everything, user=USER, check=False).stdout.count(ids[1])
    )


def test_a_user_who_takes_anothers_directory_gets_no_lines_and_keeps_nobody_elses_back(cluster, guest, share):
    guest.run(f"mkdir {share}")
    cluster.first.configure(history_dir=share)
    cluster.first.checks()
    taken = f"{share}/users/$(id -u {USER})"
    guest.run(f"mkdir -m 777 {taken}", user=OTHER_USER)

    ids = [run(cluster), run(cluster, OTHER_USER)]

    wait_until_listed(cluster, OTHER_USER, ids[1:])
    assert guest.run(f"ls -A {taken}").stdout == "" and "an admin has to remove it" in guest.syslog()
    guest.run(f"rmdir {taken}")
    wait_until_listed(cluster, USER, ids[:1])


def test_a_share_that_hangs_costs_no_line_and_no_wait(cluster, guest):
    with ext4(guest, "/vm/disk") as disk:
        cluster.first.configure(history_dir=disk)
        with frozen(guest, disk):
            ids = [run(cluster), run(cluster)]
            assert cluster.first.health() == "OK\n" and "is late" not in guest.syslog()
            assert "doesn't answer" in cluster.first.checks()["history"]["detail"]
        wait_until_listed(cluster, "root", ids)
        wait_until_listed(cluster, USER, ids)
