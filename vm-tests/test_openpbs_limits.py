"""What memory limits do under OpenPBS only. test_limits.py has the tests for both moms."""

from harness.guest import wait_for
from marks import UNDER_OPENPBS

pytestmark = UNDER_OPENPBS


def test_chunks_add_up_and_vmem_that_the_scheduler_ignores_gives_swap(cluster, swap):
    node = cluster.first
    node.configure(limit_memory=True)
    job = cluster.start("tg036:ppn=1:mem=30mb:vmem=100mb+tg036:ppn=1:mem=20mb:vmem=100mb")

    assert node.memory_limit(job.id) == 50
    assert job.task("dd if=/dev/zero of=/dev/null bs=80M count=1 status=none; echo $?") == "0\n"
    cluster.wait_for_session(job)
    node.cpusetctl("audit")


def test_the_mom_limits_address_space_for_pvmem_and_not_for_vmem_as_doctor_says(cluster):
    node = cluster.first
    node.configure(limit_memory=True)
    jobs = cluster.start("tg036:ppn=1:vmem=200mb"), cluster.start("tg036:ppn=1", "-l", "pvmem=200mb")

    assert [job.run("bash -c 'ulimit -v'").stdout for job in jobs] == ["unlimited\n", f"{200 << 10}\n"]
    assert "vmem does only if sched_config has it" in node.cpusetctl("doctor", check=False).stdout
    assert node.cpusetctl("config --json").json()["settings"]["publish"] is True


def test_a_job_that_releases_a_vnode_gives_back_its_memory(cluster):
    node = cluster.sister
    node.configure(limit_memory=True)
    with cluster.numa_vnodes(node):
        job = cluster.start("tg036:ppn=1+tg037[0]:ppn=1:vmem=100mb+tg037[1]:ppn=1:vmem=200mb")
        assert node.memory_limit(job.id) == 300
        cluster.wait_for_session(job)

        cluster.client(f"pbs_release_nodes -j {job.id} 'tg037[0]'")

        wait_for("the limit to follow", lambda: node.memory_limit(job.id) == 200)


def test_a_job_without_cpus_gets_one_cpus_share_of_the_memory_and_counts_as_none(cluster):
    node = cluster.first
    node.configure(limit_memory=True, default_memory="share")

    one, none = cluster.start("tg036:ppn=1"), cluster.start("tg036:ppn=0")

    assert node.memory_limit(none.id) == node.memory_limit(one.id) < 600
    cluster.finish(none)
    assert wait_for("its line", node.history)[0]["cpu_count"] == 0


def test_a_job_behind_a_fence_keeps_it_when_it_resumes_on_another_numa_node(cluster):
    cluster.first.configure(mems="local")
    job = cluster.start("tg036:ppn=2")
    cluster.suspend(job)
    assert cluster.start("tg036:ppn=2").placement() == job.placement() == ("0-1", "0")

    cluster.resume(job)

    assert job.task_placement() == ("2-3", "0")


def test_a_fence_that_the_settings_no_longer_ask_for_is_lifted_and_qstat_follows(cluster):
    node = cluster.first
    node.configure(mems="local")
    job = cluster.start("tg036:ppn=1")
    cluster.wait_for_session(job)
    wait_for("the layout", lambda: cluster.shown(job) == {node.name: ("0", "0")})
    node.configure()

    assert "unfence: mems 0-1" in node.cpusetctl("reconcile --move").stdout

    assert job.task_placement() == ("0", "0-1")
    cluster.run_periodic_hook()
    wait_for("the new layout", lambda: cluster.shown(job) == {node.name: ("0", "0-1")})
