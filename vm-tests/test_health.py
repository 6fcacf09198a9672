"""`health` is bad while starts fail for the node's own reasons, and good again once that is mended."""

import re

import pytest

from harness.faults import clients, held_lock, no_inodes
from harness.guest import SISTER, USER, wait_for
from harness.node import SETTINGS
from harness.testbed import ANY_KIND, TORQUE_HAS_CGROUPS
from marks import REAL, SLOW

pytestmark = pytest.mark.guests(*ANY_KIND)


QUICK = {"start_timeout": 6, "kill_timeout": 2}
# The prologue of a Torque with cgroups finds the job's file, and needs qstat only to publish.
NEEDS_QSTAT = QUICK | {"publish": TORQUE_HAS_CGROUPS}
FAULTS = {
    "qstat is broken": lambda cluster, node: clients(cluster, node, NEEDS_QSTAT, qstat="exit 127"),
    "qstat crashes": lambda cluster, node: clients(cluster, node, NEEDS_QSTAT, qstat="kill -SEGV $$"),
    "qstat has a banner": lambda cluster, node: clients(cluster, node, NEEDS_QSTAT, qstat="echo '<Welcome>'"),
    "no inodes": lambda _, node: no_inodes(node),
    "a held lock": lambda _, node: held_lock(node),
    # `health` has no probe for this fault, and learns of it only from failed starts.
    "qalter pretends": lambda cluster, node: clients(cluster, node, {"mode": "align"}, qalter="exit 0"),
}


def fail_until_unhealthy(cluster, node, job):
    for _ in range(2):
        if node.health() == "OK\n":
            assert not cluster.try_run(job)
    assert node.health().startswith("ERROR cpusetctl: ")


@pytest.mark.parametrize(
    "fault",
    [pytest.param(name, marks=[SLOW] if "crash" in name or "banner" in name else []) for name in FAULTS],
)
def test_health_is_bad_within_two_failed_starts_and_good_once_the_node_is_mended(cluster, guest, fault):
    node = cluster.first
    node.configure(**QUICK)
    job = cluster.submit("tg036:ppn=2")

    with FAULTS[fault](cluster, node):
        fail_until_unhealthy(cluster, node, job)

    assert "pbs_server is up" not in guest.syslog()
    wait_for("health", lambda: node.health() == "OK\n", limit=10)
    cluster.refresh(node)
    assert cluster.run(job).placement().cpus == "0-1"


@pytest.mark.guests("v1")
@pytest.mark.skipif(TORQUE_HAS_CGROUPS, reason="this Torque sets the limits itself")
def test_a_read_only_memory_hierarchy_stops_only_jobs_that_need_it(cluster, guest):
    node = cluster.first
    node.configure(limit_memory=True, default_memory="100mb")
    job = cluster.submit("tg036:ppn=2")
    guest.run("mount -o remount,bind,ro /sys/fs/cgroup/memory")
    try:
        assert not cluster.try_run(job)
        assert re.search("start-refused.*can't be limited.*Read-only.*mend it with", guest.syslog())
        assert node.cpusets() == node.other_cgroups() == node.records() == []
        assert "the kernel refuses" in node.health()
        assert "only root can tell" in node.cpusetctl("health", user=job.user, check=False).stdout

        node.configure()
        assert node.health() == "OK\n"
        cluster.refresh(node)
        cluster.finish(cluster.run(job))
        assert node.cpusets() == node.other_cgroups() == node.records() == []
    finally:
        guest.run("mount -o remount,bind,rw /sys/fs/cgroup/memory")


@REAL
def test_torque_takes_such_a_node_out_and_back_by_itself(cluster):
    node, job = cluster.first, cluster.submit("tg036:ppn=2")
    cluster.momctl(node, "status_update_time=5")

    with FAULTS["qstat is broken"](cluster, node):
        assert not cluster.try_run(job)
        wait_for("the node to be down", lambda: "down" in cluster.pbsnodes(node)["state"])

    wait_for("the node to be up", lambda: "down" not in cluster.pbsnodes(node)["state"])
    assert cluster.run(job).placement().cpus == "0-1"


@pytest.mark.parametrize("fault", ["no inodes", "a held lock", "a slip"])
def test_observe_mode_refuses_no_job(cluster, guest, fault):
    node = cluster.first
    node.configure(mode="observe", **QUICK)
    if fault == "a slip":
        guest.write(SETTINGS, f"{guest.read(SETTINGS)}mdoe = 1\n")

    with FAULTS.get(fault, FAULTS["no inodes"])(cluster, node):
        job = cluster.start("tg036:ppn=1")
        assert job.task("echo ran") == "ran\n"
        assert node.health() == "OK\n"
        cluster.finish(job)


@pytest.mark.parametrize("damage", [f"chown {USER}", "chmod g+w", "chmod a-x"])
def test_a_sites_hook_is_checked_at_every_run(bare_cluster, guest, damage):
    cluster, node, calls = bare_cluster, bare_cluster.first, f"/vm/home/{USER}/calls"
    hooks = ["prologue", "epilogue", "prologue.parallel", "epilogue.parallel"]
    for hook in hooks:
        guest.write(f"{node.mom_priv}/{hook}", f"#!/bin/sh\necho {hook} >>{calls}\n", mode=0o755)
    node.setup()
    site = f"cd {node.pbs_home}/cpusetctl-site"
    guest.run(f"{site}; {damage} {' '.join(hooks)}")

    statuses = [node.run(f"{node.mom_priv}/{hook} 7.tg036 {USER}", check=False).status for hook in hooks]

    assert (guest.read(calls), statuses) == (None, [2, 0, 2, 0])
    assert re.search("the site's script was not run.*mend it with: .*chmod", guest.syslog())
    assert node.health().startswith("ERROR")
    guest.run(f"{site}; chown root {' '.join(hooks)}; chmod 755 {' '.join(hooks)}")
    assert node.health() == "OK\n"
    cluster.refresh(node)
    cluster.finish(cluster.start("tg036:ppn=1"))
    assert guest.read(calls) == "prologue\nepilogue\n"


def test_a_sites_health_check_is_checked_at_every_run(bare_cluster, guest):
    node, check = bare_cluster.sister, "/vm/site-check"
    guest.run(f"rm -f {check}; echo '$node_check_script {check}' >>{node.mom_priv}/config")
    guest.write(check, "#!/bin/sh\necho fine\n", mode=0o755)
    node.setup()
    ours = f"{node.mom_priv}/cpusetctl-health"
    assert guest.run(ours, host=SISTER).stdout == "fine\n"

    assert guest.run(f"chown {USER} {check}; {ours}; chown root {check}", host=SISTER).stdout.startswith(
        "ERROR"
    )


def test_a_replaced_starter_and_a_prologue_that_the_mom_refuses_are_unhealthy(cluster, guest):
    node = cluster.first
    for damage in "echo '$job_starter /usr/bin/env' >>config", "chmod 644 prologue":
        guest.run(f"cd {node.mom_priv}; {damage}")
        assert node.health().startswith("ERROR"), damage
        node.setup()
        assert node.health() == "OK\n", damage
