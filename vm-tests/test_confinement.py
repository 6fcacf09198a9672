"""Everything that a job starts is in its cpuset, on every kind of hierarchy."""

from harness.guest import OTHER_USER, SISTER, wait_for
from marks import ALSO_ON_AN_OLD_KERNEL, ALSO_UNDER_OPENPBS, also_on_other_systems


@ALSO_ON_AN_OLD_KERNEL
@also_on_other_systems
def test_three_jobs_run_on_the_cores_that_the_server_shows(cluster):
    expected = [("0-3", "0-1"), ("4-11", "0-1"), ("12-15", "0-1")]
    jobs = [cluster.start(f"tg036:ppn={size}") for size in (4, 8, 4)]

    for job, (cpus, mems) in zip(jobs, expected, strict=True):
        assert cluster.qstat(job)["exec_host"] == f"tg036/{cpus}"
        assert job.placement() == (cpus, mems)
        assert job.task_placement() == (cpus, mems)
        assert cluster.first.cpuset(job.id) == (cpus, mems)
        [shown] = cluster.first.cpusetctl(f"show --json {job.id}", user=OTHER_USER).json()["jobs"]
        assert shown | {"id": job.id, "host": "tg036", "slots": cpus, "cpus": cpus, "mems": mems} == shown

    cluster.finish(jobs[1])
    assert cluster.first.cpusets() == cluster.first.records() == sorted([jobs[0].id, jobs[2].id])


@ALSO_ON_AN_OLD_KERNEL
@also_on_other_systems
def test_each_node_confines_its_own_part_of_a_job_and_no_mom_is_confined(cluster):
    def moms():
        # systemd gives its own slices cpusets when our scope asks for one, so the path can change.
        return [
            ("torque" in node.cpuset_path(node.mom_pid), node.placement(node.mom_pid))
            for node in cluster.nodes
        ]

    before = moms()
    cluster.start("tg037:ppn=8")
    job = cluster.start("tg036:ppn=2+tg037:ppn=3")

    assert cluster.qstat(job)["exec_host"] == "tg036/0-1+tg037/8-10"
    assert job.placement() == job.task_placement() == ("0-1", "0-1")
    assert job.task_placement(SISTER) == ("8-10", "0-1")
    assert moms() == before == [(False, ("0-15", "0-1"))] * 2


@also_on_other_systems
def test_a_job_does_not_inherit_the_affinity_of_a_pinned_mom(cluster, guest):
    for node in cluster.nodes:
        guest.run(f"taskset -apc 0-2 {node.mom_pid}")
    job = cluster.start("tg036:ppn=6+tg037:ppn=6")

    assert job.placement().cpus == job.task_placement().cpus == "0-5"
    assert job.task_placement(SISTER).cpus == "0-5"
    assert [node.placement(node.mom_pid).cpus for node in cluster.nodes] == ["0-2", "0-2"]


@ALSO_ON_AN_OLD_KERNEL
@ALSO_UNDER_OPENPBS
@also_on_other_systems
def test_the_epilogues_leave_no_process_and_no_cpuset(cluster, guest):
    job = cluster.start("tg036:ppn=2+tg037:ppn=2")
    # pbs_mom kills by session, so it misses these.
    job.run("setsid -f sleep 1001 >/dev/null 2>&1")
    # A task that ended before its child had left the session would take that along.
    job.task("setsid -w sh -c 'sleep 1002 &'", SISTER)
    wait_for("both strays", lambda: {"sleep 1001", "sleep 1002"} <= set(guest.processes().values()))

    cluster.finish(job)

    assert cluster.first.cpusets() == cluster.first.records() == []
    assert "sleep 1001" not in guest.processes().values()
    # The server doesn't wait for a sister's epilogue.
    wait_for("the sister's epilogue", lambda: not cluster.sister.records())
    assert cluster.sister.cpusets() == []
    assert guest.processes() == {}
