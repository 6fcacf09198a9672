"""A job that can't have exactly its cores goes back to the queue, and syslog says why and what to do."""

import pytest

from harness.guest import wait_for
from harness.testbed import ANY_KIND, TORQUE_PREFIX
from marks import WITHOUT_TORQUES_CGROUPS

SOME_GUESTS = pytest.mark.guests(*ANY_KIND)


def assert_requeued(cluster, nodes, cause, cure):
    job = cluster.submit(nodes)

    assert not cluster.try_run(job)
    assert cluster.state(job) == "Q"
    log = "".join(line for line in cluster.guest.syslog().splitlines(True) if "cpusetctl" in line)
    assert [word for word in [job.id, *cause, cure] if word not in log] == [], log
    for node in cluster.nodes:
        assert node.cpusets() == node.records() == []
    return job


def assert_kept_out(cluster, nodes, cause, cure):
    """For a fault that `health` finds. A real mom runs `health` first, so it never gets to the prologue."""
    if not TORQUE_PREFIX:
        return assert_requeued(cluster, nodes, cause, cure)
    job, node = cluster.submit(nodes), cluster.first

    assert cluster.client(f"qrun {job.id}", check=False).status != 0
    cluster.wait(job, "Q")
    wait_for("the reason", lambda: "ERROR cpusetctl" in cluster.pbsnodes(node)["status"], limit=120)
    doctor = node.cpusetctl("doctor", check=False)
    assert [word for word in [*cause, cure] if word not in doctor.stdout + doctor.stderr] == [], doctor
    assert node.cpusets() == node.records() == []
    return job


@SOME_GUESTS
@WITHOUT_TORQUES_CGROUPS
def test_slots_that_the_hardware_lacks(cluster):
    cluster.qmgr("set node tg036 np=20")
    assert_requeued(cluster, "tg036:ppn=20", cause=["16-19", "0-15"], cure="set node tg036 np=16")


@SOME_GUESTS
@WITHOUT_TORQUES_CGROUPS
def test_slots_that_a_sister_lacks(cluster):
    cluster.qmgr("set node tg037 np=20")
    assert_requeued(cluster, "tg036:ppn=1+tg037:ppn=18", cause=["16-17"], cure="set node tg037 np=16")


@WITHOUT_TORQUES_CGROUPS
def test_an_offline_cpu_until_it_is_back(cluster, guest):
    switch = "/sys/devices/system/cpu/cpu2/online"
    guest.write(switch, "0")
    try:
        job = assert_requeued(cluster, "tg036:ppn=4", cause=["offline"], cure="chcpu --enable 2")
    finally:
        guest.write(switch, "1")

    assert cluster.run(job).placement().cpus == "0-3"


@SOME_GUESTS
def test_a_host_that_is_not_in_exec_host(cluster):
    cluster.first.configure(node_name="tg099")
    assert_requeued(cluster, "tg036:ppn=2", cause=["tg099", "tg036"], cure="node_name")


@SOME_GUESTS
def test_an_unknown_setting_until_it_is_mended(cluster):
    cluster.first.configure(mood="exact")
    job = assert_kept_out(cluster, "tg036:ppn=2", cause=["mood", "/etc/cpusetctl.toml"], cure="mode")

    cluster.first.configure(mode="exact")
    cluster.refresh(cluster.first)
    assert cluster.run(job).placement().cpus == "0-1"


@pytest.mark.guests("v1")
def test_a_cpuset_controller_that_is_not_mounted(cluster, guest):
    # What is left is a directory on tmpfs, where every write succeeds.
    guest.run(f"umount {guest.kind.root}")
    try:
        assert_kept_out(cluster, "tg036:ppn=2", cause=["cpuset controller"], cure="mount")
        assert guest.glob(f"{guest.kind.root}/*") == []
    finally:
        guest.run(f"mount -t cgroup -o cpuset cgroup {guest.kind.root}")


@pytest.mark.guests("v2", cores=1, kernel_args=("cgroup_disable=cpuset",))
def test_a_kernel_without_the_cpuset_controller(bare_cluster):
    node = bare_cluster.first
    assert node.cpusetctl("setup", check=False).status == 3
    # Observing needs no cpusets, so this is how such a node comes to be wired.
    node.configure(mode="observe")
    node.setup()
    node.configure(mode="exact")

    assert_kept_out(bare_cluster, "tg036:ppn=1", cause=["cpuset controller"], cure="cgroup_disable")
    # Without this undo, a real mom would stay down for the next test.
    node.cpusetctl("setup --undo")


@SOME_GUESTS
def test_an_id_that_is_a_path(cluster, guest):
    # No server hands out such an id, so the test calls the mom's hook itself.
    node = cluster.first
    for job_id in "../0.tg036", "/tmp/0.tg036", "..":
        arguments = f"{job_id} user1 user1 STDIN nodes=1 batch '' {node.mom_priv}/jobs/0.tg036.SC"
        result = node.run(f"{node.mom_priv}/prologue {arguments}", check=False)
        assert result.status >= 2, "pbs_mom requeues from 2 up"
        assert job_id in result.stderr
        assert "job id" in result.stderr

    assert node.cpusets() == node.records() == []
    assert guest.glob(f"{guest.kind.root}/0.tg036") == guest.glob("/tmp/0.tg036*") == []


@SOME_GUESTS
def test_a_job_whose_prologue_was_killed_does_not_run_unconfined(cluster, guest):
    # pbs_mom takes this for a success, so only the starter can stop the job.
    guest.write(f"{cluster.first.mom_priv}/prologue", "#!/bin/sh\nkill -KILL $$ # before cpusetctl\n")
    job = cluster.submit("tg036:ppn=2")

    assert not cluster.try_run(job)
    assert job.id in wait_for("the job's output", job.output)
