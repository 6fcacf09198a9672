"""Under real OpenPBS, a broken node leaves service, and nothing else is the worse for the hook."""

import pytest

from harness.disk import ext4, frozen
from harness.faults import broken_settings, held_lock, no_inodes
from harness.guest import FIRST, SISTER, USER, wait_for
from marks import UNDER_OPENPBS

pytestmark = UNDER_OPENPBS


def state(cluster, node):
    found = cluster.pbsnodes(node)
    return found["state"], found.get("comment", "")


@pytest.mark.parametrize("fault", ["settings", "inodes", "lock"])
def test_a_broken_node_goes_offline_so_that_the_job_runs_elsewhere_and_comes_back(cluster, fault):
    node = cluster.first
    cluster.change("set node tg036 comment='rack 4'", undo="unset node tg036 comment")
    node.configure(start_timeout=4)
    broken = {"settings": broken_settings, "inodes": no_inodes, "lock": held_lock}[fault]
    with broken(node):
        job = cluster.submit("ncpus=1")
        cluster.change("set server scheduling=true", undo="set server scheduling=false")
        wait_for("the job to start", job.is_listening)

        cluster.qmgr("set server scheduling=false")
        attributes = cluster.qstat(job)
        assert attributes["exec_host"].startswith(SISTER) and int(attributes["run_count"]) in (2, 3)
        is_offline, comment = state(cluster, node)
        assert (is_offline, comment[:11], comment[-9:]) == ("offline", "cpusetctl: ", " | rack 4")

    cluster.run_periodic_hook()
    wait_for("the node to come back", lambda: state(cluster, node) == ("free", "rack 4"))
    assert cluster.start("tg036:ppn=1").placement().cpus == "0"


def test_a_node_that_an_admin_took_offline_stays_so_and_undo_frees_only_ours(cluster):
    first, sister = cluster.nodes
    cluster.client(f"pbsnodes -o -C 'new disk' {SISTER}")
    with no_inodes(first), no_inodes(sister):
        cluster.run_periodic_hook()
        wait_for("the first node to go offline", lambda: state(cluster, first)[0] == "offline")
        first.cpusetctl("setup --undo", check=False)
    assert state(cluster, first) == ("free", "")

    cluster.setup()

    wait_for("the sister's report", sister.cached_vnode)
    assert state(cluster, sister) == ("offline", "new disk")


def test_a_leftover_torque_directory_and_a_silent_server_kill_nothing(cluster, guest):
    node = cluster.first
    job = cluster.start("tg036:ppn=1")
    guest.run("mkdir -p /var/spool/torque/mom_priv/jobs")
    try:
        node.configure(orphan_grace=0.1, pbs_bin="/vm/none")
        for listed in job.id, job.id, "", "":
            node.cpusetctl(f"hook periodic --node={FIRST} {listed}")
            assert node.cpusets() == [job.id]
        node.configure()
        assert "/var/spool/torque has a mom's files too" in node.cpusetctl("doctor").stdout
    finally:
        guest.run("rm -r /var/spool/torque")


def test_a_job_whose_script_cannot_be_confined_is_requeued_but_a_refused_task_ends_alone(cluster, guest):
    node = cluster.first
    prologue = f"{node.mom_priv}/prologue"
    guest.write(prologue, f"#!/bin/sh\nrm $0; rmdir {node.parent_cpuset}/$1\n", mode=0o755)
    job = cluster.submit("tg036:ppn=1")

    cluster.client(f"qrun {job.id}", check=False)

    wait_for("the refusal", lambda: "its cpuset is gone" in guest.syslog())
    assert wait_for("the outcome", lambda: cluster.state(job) in ("Q", "C") and cluster.state(job)) == "Q"
    cluster.run(job)
    node.lose_ticket(job.id)
    job.run(f"{job.pbsdsh_path} -n 0 -- /bin/touch ran", check=False)
    node.cpusetctl("reconcile")
    assert (job.task_placement().cpus, cluster.qstat(job)["run_count"]) == ("0", "2")
    assert guest.glob(f"/vm/home/{USER}/ran") == []


@pytest.mark.parametrize(
    "sharing, place, expected", [("ignore_excl", "excl", ["0", "1"]), ("force_excl", "free", ["0-3"])]
)
def test_a_vnodes_sharing_decides_with_the_jobs_place(cluster, sharing, place, expected):
    with cluster.vnode_definitions(cluster.sister, [f"{SISTER}: sharing = {sharing}"]):
        wait_for("the server", lambda: cluster.pbsnodes(cluster.sister)["sharing"] == sharing)
        cluster.sister.cpusetctl(f"hook periodic --node={SISTER}")

        jobs = [cluster.start("tg037:ppn=1", "-l", f"place={place}") for _ in expected]

        assert [job.placement().cpus for job in jobs] == expected


def test_jobs_that_keep_to_their_memory_live_whichever_touches_it_first(cluster, guest):
    first = cluster.start("tg036:ppn=1:mem=650mb")
    cluster.start("tg036:ppn=2")
    second = cluster.start("tg036:ppn=1:vmem=650mb")

    pids = [second.use_memory(580), first.use_memory(580)]

    assert set(pids) <= set(guest.processes())
    assert cluster.shown(first) == {FIRST: ("0", "0-1")}


def test_an_output_that_hangs_costs_the_summary_and_nothing_else(cluster, guest):
    cluster.first.configure(job_summary=True)
    # With `-k d` the job writes straight to its output, so the mom itself has nothing to copy.
    job = cluster.submit("tg036:ppn=1", "-k", "oed")
    with ext4(guest, job.output_directory) as disk:
        cluster.run(job)
        with frozen(guest, disk):
            job.tell_to_exit()

            wait_for("the job's end", lambda: cluster.state(job) == "C", limit=40)
            # Under a recent Python, OpenPBS 23.06 doesn't let a hook write to the mom's log.
            assert f"gave up on the output of job {job.id}" in cluster.log("mom_logs") + guest.syslog()
            assert cluster.start("tg036:ppn=1").placement().cpus == "0"
