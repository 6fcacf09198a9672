"""Real OpenPBS on hosts of 2 sockets of 2 cores with 2 threads, which report their own size."""

import pytest

from harness.gpus import COUNT, nvidia_gpus
from harness.guest import FIRST, SISTER, wait_for

pytestmark = pytest.mark.guests("v1", "v2-systemd", cores=2, threads=2, openpbs=True)

PARTS = [f"{FIRST}[0]", f"{FIRST}[1]"]
CORES = {"slots": "core", "threads_per_core": 1}


@pytest.fixture(autouse=True)
def new_node_afterwards(cluster):
    """What a hook has set on a node outlives the hook, so the node is made anew after each test."""
    yield
    cluster.drain()
    cluster.first.configure()
    cluster.qmgr(*(f"delete node {name}" for name in sorted(offers(cluster), reverse=True)))
    cluster.restart_mom_as_new_node(cluster.first)


def offers(cluster, resource="ncpus"):
    """How much of a resource each vnode of the first host offers. Sizes are in megabytes."""
    vnodes = cluster.client("pbsnodes -av -F json").json()["nodes"]
    amounts = {name: str(it["resources_available"].get(resource, -1)) for name, it in vnodes.items()}
    return {
        name: int(amount.rstrip("kmb")) >> (10 if amount.endswith("kb") else 0)
        for name, amount in amounts.items()
        if name.startswith(FIRST)
    }


def report(cluster, expected, **settings):
    cluster.first.configure(**settings)
    cluster.run_periodic_hook()
    wait_for(f"the server to offer {expected}", lambda: offers(cluster) == expected)


def test_a_host_reports_its_size_less_the_reserve_and_again_when_that_changes(cluster, guest):
    total = offers(cluster, "mem")[FIRST]
    with nvidia_gpus(guest):
        report(cluster, {FIRST: 3}, node_resources="host", reserved=1, reserved_memory="500mb", **CORES)
        assert (offers(cluster, "mem"), offers(cluster, "ngpus")) == ({FIRST: total - 501}, {FIRST: COUNT})
        assert cluster.start("tg036:ppn=3").placement().cpus == "2,4,6"
        assert cluster.first.faults() == {}
        cluster.drain()

    report(cluster, {FIRST: 8}, node_resources="host")
    assert (offers(cluster, "mem"), offers(cluster, "ngpus")) == ({FIRST: total - 1}, {FIRST: 0})

    # An admin can offer less until the mom's next start, but not more.
    cluster.run_periodic_hook()
    wait_for("the node to see its size on the server", lambda: '"ncpus":8' in cluster.first.cached_size())
    cluster.qmgr(
        f"set node {FIRST} resources_available.ncpus=6", f"unset node {FIRST} resources_available.cpusets"
    )
    cluster.run_periodic_hook()
    wait_for("the next report", lambda: "resources_available.cpusets" in cluster.pbsnodes(cluster.first))
    assert offers(cluster) == {FIRST: 6}
    cluster.restart_mom(cluster.first)
    wait_for("the size from the mom's start", lambda: offers(cluster) == {FIRST: 8})
    cluster.qmgr(f"set node {FIRST} resources_available.ncpus=9")
    report(cluster, {FIRST: 8}, node_resources="host")


def test_numa_vnodes_outlive_a_restart_hold_their_own_cores_and_are_emptied_for_one_vnode(cluster):
    split = {FIRST: 0, PARTS[0]: 2, PARTS[1]: 2}
    report(cluster, split, node_resources="numa", **CORES)
    cluster.restart_mom(cluster.first)

    job = cluster.start("tg036[0]:ppn=1+tg036[1]:ppn=1")
    assert job.placement().cpus == "0,4"
    assert cluster.start("tg036[1]:ppn=1").placement().cpus == "6"
    assert (cluster.first.faults(), cluster.first.health()) == ({}, "OK\n")
    assert cluster.first.cpusetctl("audit --cluster --json", check=False).json()["unusable_nodes"] == []
    cluster.drain()

    report(cluster, {FIRST: 4, PARTS[0]: 0, PARTS[1]: 0}, node_resources="host", **CORES)


def test_vnodes_that_nothing_reports_are_noticed_before_and_after_they_turn_stale(cluster):
    node, split = cluster.first, {FIRST: 0, PARTS[0]: 4, PARTS[1]: 4}
    report(cluster, split, node_resources="numa")
    node.configure()
    assert "turn Stale at the mom's next start" in node.checks()["vnodes' states"]["detail"]

    cluster.restart_mom_without_waiting(node)
    wait_for(
        "Stale vnodes",
        lambda: cluster.vnodes() == dict.fromkeys(PARTS, "Stale") | {FIRST: "free", SISTER: "free"},
    )

    assert 'node_resources = "numa"' in node.faults()["vnodes' states"]
    assert "can take no job: the vnodes that have its CPUs are Stale" in node.health()
    audit = node.cpusetctl("audit --cluster", check=False)
    assert (audit.status, "node tg036 can take no job" in audit.stdout) == (1, True), audit

    report(cluster, split, node_resources="numa")
    wait_for("the vnodes to be back", lambda: set(cluster.vnodes().values()) == {"free"})
    assert cluster.start("tg036[1]:ppn=4").placement().cpus == "4-7"


def test_a_node_that_offers_more_memory_than_it_has_leaves_service_and_the_job_runs_elsewhere(cluster):
    node = cluster.first
    node.configure(limit_memory=True, reserved_memory="1gb")
    cluster.change("set server scheduling=true", undo="set server scheduling=false")
    cluster.client(f"pbsnodes -o {SISTER}")

    job = cluster.submit("1:ncpus=1:mem=1500mb")
    wait_for("the node to leave service", lambda: "offline" in cluster.vnodes()[FIRST])

    assert "the server offers mem=" in cluster.pbsnodes(node)["comment"]
    assert "ask for less" not in cluster.log("server_logs")
    cluster.client(f"pbsnodes -r {SISTER}")
    cluster.qmgr("set server scheduling=true")
    cluster.wait(job, "R")
    assert (cluster.qstat(job)["exec_host"], int(cluster.qstat(job)["run_count"]) <= 3) == ("tg037/0", True)

    node.configure(limit_memory=True, reserved_memory="1gb", node_resources="host")
    cluster.run_periodic_hook()
    wait_for("the smaller offer", lambda: offers(cluster, "mem")[FIRST] < 1024)
    cluster.run_periodic_hook()
    wait_for("the node to come back", lambda: cluster.vnodes()[FIRST] == "free")
