"""What sites rely on under OpenPBS's stock cgroup hook, and no other file tests."""

import re
from contextlib import contextmanager, nullcontext

import pytest

from harness.guest import FIRST, OTHER_USER, SISTER, USER, wait_for
from harness.job import STATUS
from harness.node import Placement
from marks import UNDER_OPENPBS

pytestmark = UNDER_OPENPBS


def wait_until_gone(cluster, job):
    def is_gone():
        return all(job.id not in node.cpusets() + node.records() for node in cluster.nodes)

    wait_for(f"job {job.id} to leave the nodes", is_gone)


def started(cluster, *request, **options):
    job = cluster.submit(*request, **options)
    wait_for(f"the scheduler to start job {job.id}", job.is_listening)
    return job


@pytest.mark.parametrize("hosts", [[FIRST], [FIRST, SISTER]], ids=["one host", "two hosts"])
def test_a_job_that_is_preempted_by_a_checkpoint_frees_its_cpus_and_restarts_on_others(cluster, guest, hosts):
    def on_each(count):
        return "+".join(f"{host}:ppn={count}" for host in hosts)

    nodes = cluster.nodes[: len(hosts)]
    with cluster.checkpoints():
        cluster.schedule_with_preemption("C")
        victim = started(cluster, on_each(2), "-c", "s")
        cluster.wait_until_shown(victim, dict.fromkeys(hosts, ("0-1", "0-1")))

        urgent = started(cluster, on_each(3), "-q", "urgent", user=OTHER_USER)

        assert (cluster.state(victim), cluster.qstat(urgent)["run_count"]) == ("Q", "1")
        assert [node.cpusets() for node in nodes] == [[urgent.id]] * len(hosts)
        assert {urgent.task_placement(host) for host in hosts} == {("0-2", "0-1")}

        # With the scheduler paused, a job takes the victim's old CPUs before the victim can come back.
        cluster.qmgr("set server scheduling=false")
        cluster.finish(urgent)
        wait_until_gone(cluster, urgent)
        squatter = cluster.start(on_each(2), "-q", "urgent", user=OTHER_USER)
        assert squatter.placement().cpus == "0-1"
        guest.remove(victim.directory)
        cluster.qmgr("set server scheduling=true")
        wait_for("the restart", victim.is_listening)
        cluster.run_periodic_hook()

        wait_for(
            "the script to be confined", lambda: Placement.of_status(victim.run(STATUS).stdout).cpus == "2-3"
        )
        assert [node.cpuset(victim.id).cpus for node in nodes] == ["2-3"] * len(hosts)
        # After the restart of a job on several hosts, OpenPBS no longer merges the hosts' resources_used.
        if hosts == [FIRST]:
            cluster.wait_until_shown(victim, {FIRST: ("2-3", "0-1")})


def test_deleting_one_member_of_an_array_or_all_removes_just_their_cgroups(cluster):
    node = cluster.first
    node.configure(limit_memory=True)
    members = cluster.submit_array("tg036:ppn=1:mem=100mb", 4)
    one, two, three = map(cluster.run, members[:3])
    assert [node.memory_limit(member.id) for member in (one, two, three)] == [100] * 3

    cluster.delete(two)
    wait_until_gone(cluster, two)
    cluster.requeue(three)
    wait_until_gone(cluster, three)

    assert node.cpusets() == [one.id]
    assert cluster.run(members[3]).placement().cpus == two.placement().cpus == "1"
    cluster.wait_until_shown(members[3], {FIRST: ("1", "0-1")})
    cluster.client(f"qdel '{one.id.replace('[1]', '[]')}'")
    wait_for("an empty node", lambda: not node.cpusets() + node.records() + node.other_cgroups())


def test_a_chunk_with_memory_and_no_cpus_adds_to_the_limit_and_takes_no_cpu(cluster):
    cluster.configure(limit_memory=True)

    # pbsdsh counts only the chunks that have `mpiprocs`, which is 0 by default for a chunk without CPUs.
    chunks = "tg036:ppn=1:mem=100mb", "tg036:ppn=0:mem=50mb", "tg037:ppn=0:mem=70mb"
    job = cluster.start("+".join(f"{chunk}:mpiprocs=1" for chunk in chunks))

    assert [node.memory_limit(job.id) for node in cluster.nodes] == [150, 70]
    assert [job.placement().cpus, job.task_placement(SISTER).cpus] == ["0", "0-3"]
    cluster.wait_until_shown(job, {FIRST: ("0", "0-1"), SISTER: ("0-3", "0-1")})
    other = cluster.start("tg036:ppn=3+tg037:ppn=4")
    assert [other.placement().cpus, other.task_placement(SISTER).cpus] == ["1-3", "0-3"]


def test_a_job_that_needs_the_memory_of_a_second_numa_vnode_has_both_within_its_fence(cluster):
    node = cluster.sister
    node.configure(limit_memory=True, mems="local")
    with cluster.numa_vnodes(node, megabytes_each=800):
        job = cluster.start("tg037:ppn=1:mem=1200mb")

        assert re.fullmatch(r"\(tg037\[0]:.*\+tg037\[1]:mem=\w+\)", cluster.qstat(job)["exec_vnode"])
        assert (job.placement(), node.memory_limit(job.id)) == (("0", "0-1"), 1200)
        assert cluster.start("tg037[1]:ppn=2").placement().cpus == "2-3"


@contextmanager
def unkillable(guest, pid):
    """Nothing kills a process that v1's freezer holds."""
    guest.run("mkdir -p /vm/freezer; mount -t cgroup -o freezer none /vm/freezer; mkdir /vm/freezer/ice")
    guest.write("/vm/freezer/ice/cgroup.procs", str(pid))
    guest.write("/vm/freezer/ice/freezer.state", "FROZEN")
    try:
        yield
    finally:
        guest.write("/vm/freezer/ice/freezer.state", "THAWED")
        wait_for("the process to die", lambda: pid not in guest.processes())
        guest.run("rmdir /vm/freezer/ice; umount /vm/freezer")


@pytest.mark.guests("v1", cores=2, openpbs=True)
@pytest.mark.parametrize("vnodes", [[SISTER], [SISTER, "tg037[0]", "tg037[1]"]], ids=["one vnode", "numa"])
def test_an_unkillable_process_takes_the_host_offline_until_it_dies(cluster, guest, vnodes):
    def states():
        listing = cluster.client("pbsnodes -av -F json").json()["nodes"]
        return [(listing[name]["state"], listing[name].get("comment", "")) for name in vnodes]

    node = cluster.sister
    node.configure(kill_timeout=1)
    with cluster.numa_vnodes(node) if len(vnodes) > 1 else nullcontext():
        cluster.change(f"set node {vnodes[-1]} comment='rack 4'", undo=f"unset node {SISTER} comment")
        before = states()
        job = cluster.start("tg037:ppn=1")
        job.run("setsid sleep 1000 >/dev/null 2>&1 &")

        with unkillable(guest, guest.pid_of("sleep 1000")):
            cluster.finish(job)
            wait_for("the job to be stuck", lambda: "stuck" in node.health())
            cluster.run_periodic_hook()

            wait_for("the host to go offline", lambda: {state for state, _ in states()} == {"offline"})
            comments = [comment for _, comment in states()]
            assert all(re.match(f"cpusetctl: .*{job.id}", comment) for comment in comments)
            assert comments[-1].endswith(" | rack 4")
            assert node.cpusets() == [job.id]

        cluster.run_periodic_hook()
        wait_for("the host to come back", lambda: states() == before)
        assert node.cpusets() == node.records() == []
        assert cluster.start("tg037:ppn=4").placement().cpus == "0-3"


def test_a_sister_whose_mom_dies_during_the_start_leaves_nothing_on_the_first_node(cluster, guest):
    sister = cluster.sister
    job = cluster.submit("tg036:ppn=2+tg037:ppn=2")
    with cluster.stopped_mom(sister):
        cluster.client(f"qrun -a {job.id}")
        wait_for("the first node's cpuset", cluster.first.cpusets)

    cluster.wait(job, "Q")
    wait_until_gone(cluster, job)
    assert not job.has_started()
    assert cluster.run(job).placement() == job.task_placement(SISTER) == ("0-1", "0-1")


def test_many_small_jobs_at_once_each_start_at_the_first_try_on_a_cpu_of_their_own(cluster, guest):
    count = 24
    # Each job holds a lock that is named after its CPU, so it fails if another job has that CPU.
    script = """#!/bin/sh
        cpus=$(busybox awk '/Cpus_allowed_list/ { print $2 }' /proc/self/status)
        flock -n cpu-$(busybox hostname)-$cpus sleep 2 && echo $cpus >result-$PBS_ARRAY_INDEX"""
    guest.write("/vm/small", script, mode=0o755)
    array = cluster.client(
        f"qsub -f -J 1-{count} -l select=ncpus=1 -k oe /vm/small", user=USER
    ).stdout.strip()

    cluster.change("set server scheduling=true", undo="set server scheduling=false")

    wait_for("the array's end", lambda: cluster.client(f"qstat '{array}'", check=False).status, limit=300)
    results = [guest.read(path) for path in guest.glob(f"/vm/home/{USER}/result-*")]
    assert (len(results), set(results)) == (count, {f"{cpu}\n" for cpu in range(4)})
    events = re.findall(r"job \S+: (\w+)", guest.syslog())
    assert sorted(events) == ["ended"] * count + ["started"] * count
