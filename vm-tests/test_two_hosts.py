"""Two hosts with their own kernels, one on cgroup v1 and one on v2. The kind of guest is the server's."""

from contextlib import closing
from dataclasses import replace

import pytest

from harness.by_hand import STARTER
from harness.guest import USER, wait_for
from harness.job import STATUS
from harness.kernel import NoKernel
from harness.node import Placement
from harness.testbed import TORQUE_HAS_CGROUPS, TORQUE_PREFIX
from harness.two_hosts import TwoHosts
from marks import REAL

pytestmark = [
    pytest.mark.guests("v1", "v2", cores=2, megabytes_per_socket=512),
    REAL,
    pytest.mark.skipif(TORQUE_HAS_CGROUPS, reason="a Torque that is built with cgroups runs on v1 only"),
]


@pytest.fixture
def hosts(booted, machine):
    while booted:
        booted.popitem()[1].guest.close()
    try:
        hosts = TwoHosts(
            (machine, replace(machine, kind="v2" if machine.kind == "v1" else "v1")), TORQUE_PREFIX
        )
    except NoKernel as reason:
        pytest.skip(str(reason))
    with closing(hosts):
        hosts.setup()
        yield hosts
        # Shown only if the test has failed.
        print(hosts.logs())


def placement(hosts, job, node):
    return Placement.of_status(hosts.task(job, node, STATUS))


def leave_stray(hosts, job, node):
    """A process that pbs_mom misses, since it kills by session."""
    # The task stays until the stray has left its session, which the mom kills at the task's end.
    hosts.task(job, node, "setsid -f sleep 1001; until pgrep -fx 'sleep 1001'; do sleep 0.1; done")
    wait_for("the stray", lambda: "sleep 1001" in node.guest.processes().values())


def wait_until_empty(*nodes):
    for node in nodes:
        wait_for(
            f"{node.name} to be empty", lambda n=node: not (n.cpusets() or n.records() or n.guest.processes())
        )


def wait_for_clean_audit(hosts, jobs):
    """A node's report reaches the server with its next status."""

    def is_clean():
        result = hosts.sister.cpusetctl("audit --cluster --json", check=False)
        print(result)
        return result.status == 0 and result.json()["checked"] == jobs

    wait_for("a clean audit", is_clean)


def test_a_job_is_confined_limited_published_and_cleared_on_both(hosts):
    first, sister = hosts.nodes
    assert sorted(bool(node.guest.glob("/sys/fs/cgroup/cgroup.controllers")) for node in hosts.nodes) == [
        0,
        1,
    ]
    for node in hosts.nodes:
        node.configure(mode="align", limit_memory=True)
        node.cpusetctl("doctor")
    small = hosts.start_on({sister: 1})

    job = hosts.start_on({first: 2, sister: 2}, "-l", "mem=200mb")

    shown = hosts.qstat(job)
    assert shown["exec_host"] == f"{first.name}/0-1+{sister.name}/1-2"
    memset = f"memset {first.name}:0-1+{sister.name}:0-1"
    assert shown["comment"] == f"cpuset {first.name}:0-1+{sister.name}:2-3 {memset}"
    assert job.placement() == placement(hosts, job, first) == ("0-1", "0-1")
    assert placement(hosts, job, sister) == ("2-3", "0-1") and small.placement() == ("0", "0-1")
    assert [node.memory_limit(job.id) for node in hosts.nodes] == [100, 100]
    wait_for_clean_audit(hosts, 2)

    leave_stray(hosts, job, sister)
    hosts.delete(job, small)
    wait_until_empty(first, sister)
    runs = [run for node in hosts.nodes for run in node.history() if run["id"] == job.id]
    assert [(run["user"], run["cpus"]) for run in runs] == [(USER, "0-1"), (USER, "2-3")]


def test_a_sister_that_is_rebooted_under_a_job_refuses_its_tasks_until_it_is_mended(hosts):
    first, sister = hosts.nodes
    job = hosts.start_on({first: 2, sister: 2})
    hosts.wait_for_session(job)
    leave_stray(hosts, job, first)

    hosts.cut_sisters_power()
    first.cpusetctl("reconcile")
    hosts.boot_sister()

    # The mom takes the job up again, but has forgotten where its output goes, and so spawns no task for it.
    def task():
        return sister.run(f"PBS_JOBID={job.id} {STARTER} {STATUS}", user=USER, check=False)

    assert hosts.state(job) == "R" and placement(hosts, job, first) == ("0-1", "0-1")
    assert "sleep 1001" in first.guest.processes().values()
    assert sister.cpusets() == [] and task().status != 0 and sister.cpusetctl("health").stdout == "OK\n"
    [finding] = sister.cpusetctl("audit --json", check=False).json()["findings"]
    assert (finding["kind"], finding["job"]) == ("unconfined", job.id)

    newcomer = hosts.start_on({sister: 2})
    assert newcomer.placement() == ("2-3", "0-1")
    sister.cpusetctl("reconcile --move")
    assert Placement.of_status(task().stdout).cpus == "0-1"
    wait_for_clean_audit(hosts, 2)

    hosts.delete(job, newcomer)
    wait_until_empty(first, sister)


@pytest.mark.guests("v1", cores=2, megabytes_per_socket=512)
def test_a_job_whose_cpus_a_rebooted_sister_has_given_away_is_moved_and_published_anew(hosts):
    sister = hosts.sister
    sister.configure(mode="align")
    job = hosts.start_on({hosts.first: 2, sister: 2})
    hosts.wait_for_session(job)
    hosts.cut_sisters_power()
    hosts.boot_sister()

    newcomer = hosts.start_on({sister: 2})

    assert newcomer.placement().cpus == "0-1"
    assert sister.run(f"PBS_JOBID={job.id} {STARTER} true", user=USER, check=False).status != 0
    assert sister.cpusetctl("audit", check=False).status == 1
    sister.cpusetctl("reconcile --move")
    assert (sister.cpuset(newcomer.id).cpus, sister.cpuset(job.id).cpus) == ("0-1", "2-3")
    assert f"{sister.name}:2-3" in hosts.qstat(job)["comment"]
    wait_for_clean_audit(hosts, 2)


def test_while_the_server_is_away_jobs_go_on_and_end_and_nothing_is_killed(hosts):
    first, sister = hosts.nodes
    staying, ending = hosts.start_on({first: 2, sister: 2}), hosts.start_on({first: 1, sister: 1})
    hosts.wait_for_session(ending)
    leave_stray(hosts, staying, sister)

    hosts.stop_server()
    for node in hosts.nodes:
        node.configure(orphan_grace=1)
        wait_for("the mom to miss the server", lambda n=node: "for 3 MOM status update" in n.guest.syslog())
        assert node.cpusetctl("reconcile", check=False).status == 3
        assert node.cpusetctl("health").stdout == "OK\n"
        assert [placement(hosts, job, node) for job in (staying, ending)] == [("0-1", "0-1"), ("2", "0-1")]
    ending.tell_to_exit()
    wait_for("the epilogues", lambda: first.records() == sister.records() == [staying.id])
    assert first.cpusets() == sister.cpusets() == [staying.id]
    assert "sleep 1001" in sister.guest.processes().values()

    hosts.start_server()
    hosts.wait(ending)
    later = hosts.start_on({sister: 1, first: 1})
    assert hosts.qstat(later)["exec_host"] == f"{sister.name}/{later.placement().cpus}+{first.name}/2"
    assert placement(hosts, later, first) == ("2", "0-1")
    wait_for_clean_audit(hosts, 2)
    hosts.delete(staying, later)
    wait_until_empty(first, sister)
