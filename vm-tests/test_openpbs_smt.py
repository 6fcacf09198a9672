"""Real OpenPBS on hosts of 4 cores with 2 threads each, where `ncpus` can count either."""

import pytest

from harness.guest import SISTER, wait_for

pytestmark = pytest.mark.guests("v1", "v2-systemd", cores=2, threads=2, openpbs=True)


def set_ncpus(cluster, count):
    command = "set node tg036 resources_available.ncpus={}"
    cluster.change(command.format(count), undo=command.format(8))


def have_counted_cores_all_along(cluster):
    set_ncpus(cluster, 4)
    # A clean-up may have stored the old number, and the node would go by that until the next one.
    cluster.first.lose_notes_on_node()


def start_on(cluster, *counts):
    return [cluster.start(f"tg036:ppn={count}").placement().cpus for count in counts]


def test_a_cpu_is_a_core_where_ncpus_counts_cores_and_every_command_agrees(cluster, guest):
    node = cluster.first
    have_counted_cores_all_along(cluster)
    checks = {check["name"]: check for check in node.cpusetctl("doctor --json").json()["checks"]}
    assert (checks["ncpus"]["status"], "as many cores" in checks["ncpus"]["detail"]) == ("ok", True)
    assert node.cpusetctl("config --json").json()["settings"]["slots"] == "core"

    assert start_on(cluster, 1) == ["0-1"]
    guest.run("rm -rf /run/clients; mkdir /run/clients")
    for client in "qstat", "pbsnodes":
        guest.write(f"/run/clients/{client}", "#!/bin/sh\necho $0 $* >>/run/clients/calls\n", mode=0o755)
    node.configure(pbs_bin="/run/clients")
    begin = "hook {} --node=tg036 --user=user1 --exec-vnode='(tg036:ncpus=1)' 99.s"
    assert '"2-3"' in node.cpusetctl(begin.format("begin")).stdout
    node.cpusetctl(begin.format("end"))
    assert guest.read("/run/clients/calls") is None
    node.configure()
    assert start_on(cluster, 1, 1, 1) == ["2-3", "4-5", "6-7"]

    for job in cluster.jobs:
        cluster.wait_for_session(job)
    assert node.cpusetctl("reconcile --move --json").json()["actions"] == []
    assert {job["verdict"] for job in node.cpusetctl("show --json").json()["jobs"]} == {"ok"}
    node.cpusetctl("health")


def test_jobs_that_have_threads_keep_them_and_later_jobs_get_whole_cores(cluster):
    have_counted_cores_all_along(cluster)
    cluster.first.configure(slots="os")
    [early] = start_on(cluster, 1)
    cluster.first.configure()

    assert (early, *start_on(cluster, 2, 1)) == ("0", "4-7", "2-3")


def test_a_start_that_needs_a_raised_ncpus_gets_threads_at_once(cluster):
    have_counted_cores_all_along(cluster)
    assert start_on(cluster, 1) == ["0-1"]

    set_ncpus(cluster, 8)

    assert start_on(cluster, 6) == ["2-7"]


def test_the_clean_up_follows_a_lowered_ncpus(cluster):
    assert start_on(cluster, 2) == ["0-1"]
    set_ncpus(cluster, 4)

    cluster.run_periodic_hook()

    wait_for("the clean-up", lambda: 4 in cluster.first.cached_ncpus().values(), limit=30)
    assert start_on(cluster, 1) == ["2-3"]


def test_the_ncpus_of_numa_vnodes_add_up(cluster):
    with cluster.numa_vnodes(cluster.sister):
        jobs = [cluster.start(f"{SISTER}[{index}]:ppn=1") for index in (1, 1, 0)]

        assert [job.placement().cpus for job in jobs] == ["4-5", "6-7", "0-1"]
        assert cluster.sister.cpusetctl("config --json").json()["settings"]["slots"] == "core"
