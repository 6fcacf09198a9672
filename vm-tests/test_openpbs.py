"""A job's life under real OpenPBS, on two nodes of 2 sockets with 2 cores each."""

import pytest

from harness.guest import FIRST, OTHER_USER, SISTER, USER, wait_for
from harness.job import STATUS
from harness.node import SETTINGS, Placement, record_path
from marks import UNDER_OPENPBS

pytestmark = UNDER_OPENPBS


def test_the_schedulers_jobs_of_1_2_and_1_cpus_get_0_then_2_3_then_1(cluster):
    cluster.change("set server scheduling=true", undo="set server scheduling=false")
    for size, expected in [(1, ("0", "0-1")), (2, ("2-3", "0-1")), (1, ("1", "0-1"))]:
        job = cluster.submit(f"tg036:ppn={size}")
        wait_for("the job to start", job.is_listening)

        assert job.placement() == cluster.first.cpuset(job.id) == expected
        cluster.wait_until_shown(job, {FIRST: expected})


def test_each_host_adds_up_its_chunks_and_qstat_shows_them_all(cluster):
    cluster.start("tg037:ppn=1")
    job = cluster.start("tg036:ppn=1+tg037:ppn=2+tg036:ppn=2")

    kernel = {node.name: node.cpuset(job.id) for node in cluster.nodes}
    assert kernel == {FIRST: ("0-2", "0-1"), SISTER: ("2-3", "0-1")}
    assert job.placement() == job.task_placement() == kernel[FIRST]
    assert job.task_placement(SISTER) == kernel[SISTER]
    cluster.wait_until_shown(job, kernel)
    assert [node.placement(node.mom_pid).cpus for node in cluster.nodes] == ["0-3", "0-3"]

    cluster.finish(job)
    [ended] = [line for line in cluster.log("server_priv/accounting").splitlines() if f";E;{job.id};" in line]
    assert '"tg037": "2-3"' in ended


def test_an_exclusive_job_gets_the_whole_of_each_host(cluster):
    job = cluster.start("tg036:ppn=1+tg037:ppn=1", "-l", "place=scatter:excl")

    assert job.placement() == job.task_placement(SISTER) == ("0-3", "0-1")
    cluster.wait_until_shown(job, {FIRST: ("0-3", "0-1"), SISTER: ("0-3", "0-1")})
    cluster.first.cpusetctl("audit")


def test_a_job_with_no_cpus_may_use_all_and_holds_none(cluster):
    before = cluster.start("tg036:ppn=1")
    job = cluster.start("tg036:ppn=0:mem=100mb")
    after = cluster.start("tg036:ppn=3")

    assert [each.placement().cpus for each in (before, job, after)] == ["0", "0-3", "1-3"]
    cluster.wait_until_shown(job, {FIRST: ("0-3", "0-1")})
    cluster.first.cpusetctl("audit")


def test_a_rerun_is_placed_anew(cluster):
    job = cluster.start("tg036:ppn=2+tg037:ppn=1")
    cluster.requeue(job)
    cluster.start("tg036:ppn=1+tg037:ppn=1")

    cluster.run(job)

    assert [job.placement(), job.task_placement(SISTER)] == [("2-3", "0-1"), ("1", "0-1")]
    cluster.wait_until_shown(job, {FIRST: ("2-3", "0-1"), SISTER: ("1", "0-1")})


def test_pbs_attach_confines_the_users_process_and_refuses_anothers(cluster, guest):
    job = cluster.start("tg036:ppn=1+tg037:ppn=2")
    own, foreign = (guest.spawn("exec sleep 1000", user=user, host=SISTER) for user in (USER, OTHER_USER))

    def attach(pid):
        return cluster.client(f"pbs_attach -j {job.id} -p {pid}", user=USER, host=SISTER, check=False).status

    assert attach(own) == 0
    assert attach(foreign) != 0
    assert [cluster.sister.placement(pid).cpus for pid in (own, foreign)] == ["0-1", "0-3"]
    assert f"process {foreign} is not its user's" in guest.syslog()
    cluster.finish(job)
    wait_for("the attached process to end", lambda: list(guest.processes()) == [foreign])
    guest.run(f"kill {foreign}")


def test_a_resumed_job_shares_nothing_with_the_job_that_took_its_cpus(cluster):
    job = cluster.start("tg036:ppn=2+tg037:ppn=2")
    cluster.wait_until_shown(job, {FIRST: ("0-1", "0-1"), SISTER: ("0-1", "0-1")})
    cluster.suspend(job)
    urgent = cluster.start("tg036:ppn=2+tg037:ppn=1", user=OTHER_USER)
    assert [node.cpuset(urgent.id).cpus for node in cluster.nodes] == ["0-1", "0"]
    cluster.first.cpusetctl("audit")

    cluster.resume(job)

    assert Placement.of_status(job.run(STATUS).stdout) == job.task_placement(SISTER) == ("2-3", "0-1")
    cluster.wait_until_shown(job, {FIRST: ("2-3", "0-1"), SISTER: ("2-3", "0-1")})
    cluster.first.cpusetctl("audit")


def test_a_released_host_is_freed_and_the_rest_of_the_job_stays(cluster):
    job = cluster.start("tg036:ppn=2+tg037:ppn=2")
    cluster.wait_until_shown(job, {FIRST: ("0-1", "0-1"), SISTER: ("0-1", "0-1")})

    cluster.client(f"pbs_release_nodes -j {job.id} {SISTER}", user=USER)

    wait_for("the sister to be freed", lambda: not cluster.sister.cpusets())
    assert cluster.first.cpuset(job.id) == job.task_placement() == ("0-1", "0-1")
    cluster.first.cpusetctl("audit")


@pytest.mark.parametrize("host", [FIRST, SISTER])
def test_a_failed_begin_leaves_nothing_and_requeues_with_its_reason(cluster, guest, host):
    node = cluster.first if host == FIRST else cluster.sister
    node.configure(reserved="0-2")
    job = cluster.submit("tg036:ppn=2+tg037:ppn=2")

    cluster.client(f"qrun {job.id}", check=False)

    reason = f"job {job.id}: it needs 2 CPUs, but only 1 of {host}'s 1 are free"
    wait_for("the reason", lambda: reason in guest.syslog())
    cluster.wait(job, "Q")
    assert not job.has_started()
    assert reason in guest.run(f"cat {node.pbs_home}/mom_logs/*").stdout
    assert host == SISTER or reason in cluster.log("server_logs")
    wait_for("empty nodes", lambda: not any(node.cpusets() or node.records() for node in cluster.nodes))
    node.configure()
    cluster.client(f"pbsnodes -r {host}")
    assert cluster.run(job).task_placement(SISTER) == ("0-1", "0-1")


def test_a_running_job_goes_on_by_the_last_good_settings_after_a_slip(cluster, guest):
    cluster.sister.configure(reserved="0")
    job = cluster.start("tg036:ppn=1+tg037:ppn=1")
    cluster.wait_until_shown(job, {FIRST: ("0", "0-1"), SISTER: ("1", "0-1")})
    cluster.suspend(job)
    cluster.start("tg037:ppn=1")
    assert "ok, suspended" in cluster.first.cpusetctl("show").stdout
    guest.write(SETTINGS, "mode = \n", host=SISTER)

    cluster.resume(job)

    assert job.task_placement(SISTER) == ("2", "0-1")
    cluster.finish(job)
    wait_for("the sister to be freed", lambda: job.id not in cluster.sister.cpusets())
    assert f"running jobs keep the last good settings: {SETTINGS}" in guest.syslog()


def test_the_periodic_hook_reaps_a_job_whose_end_never_came(cluster, guest):
    job = cluster.start("tg037:ppn=1")
    cluster.sister.cpusetctl(
        f"hook begin --node {SISTER} --user {USER} --exec-vnode '(tg037:ncpus=2)' 9999.tg036"
    )

    cluster.run_periodic_hook()

    wait_for("the clean-up", lambda: cluster.sister.cpusets() == cluster.sister.records() == [job.id])
    assert "job 9999.tg036: reaped, since the server doesn't know it" in guest.syslog()


def test_show_audit_usage_and_reconcile_work(cluster, guest):
    cluster.start("tg036:ppn=1", user=OTHER_USER)
    job = cluster.start("tg036:ppn=2+tg037:ppn=3")
    first = cluster.first
    cluster.wait_until_shown(job, {FIRST: ("2-3", "0-1"), SISTER: ("0-2", "0-1")})

    [shown] = first.cpusetctl(f"show --json {job.id}", user=OTHER_USER).json()["jobs"]
    assert (shown["cpus"], shown["mems"]) == ("2-3", "0-1")
    # The sister's audit would take the first host's processes for its own, since they share a kernel.
    assert first.cpusetctl("audit --json").json()["checked"] == 2
    rows = first.cpusetctl("usage --json").json()["rows"]
    assert {row["name"]: row["held"] for row in rows} == {USER: 5, OTHER_USER: 1}

    guest.write(f"{first.parent_cpuset}/{job.id}/cpuset.cpus", "0,2")
    findings = first.cpusetctl("audit --json", check=False).json()["findings"]
    assert {finding["kind"] for finding in findings} == {"mismatch", "overlap"}
    first.cpusetctl("reconcile")
    assert first.cpuset(job.id).cpus == "2-3"

    guest.run(f"rm {record_path(job.id)}")
    first.cpusetctl("reconcile")
    assert job.id in first.records()
    assert cluster.start("tg036:ppn=1").placement().cpus == "1"


def test_the_head_node_audits_the_cluster_from_the_periodic_hooks_reports(cluster, guest):
    job = cluster.start("tg036:ppn=1+tg037:ppn=3")
    cluster.wait_until_shown(job, {FIRST: ("0", "0-1"), SISTER: ("0-2", "0-1")})
    guest.write(f"{cluster.sister.parent_cpuset}/{job.id}/cpuset.cpus", "0,2")

    def audit():
        result = cluster.first.cpusetctl("audit --cluster --json", check=False).json()
        return result["findings"] and (result["findings"], result["notes"])

    cluster.run_periodic_hook()

    [finding], notes = wait_for("the finding", audit)
    assert any("Confirm it with cpusetctl audit on its node" in note for note in notes)
    assert (finding["job"], finding["kernel"]) == (job.id, "0,2")
    cluster.sister.cpusetctl("reconcile")
    assert cluster.sister.cpuset(job.id).cpus == "0-2"


def test_a_job_with_more_chunks_than_fit_into_an_argument_runs(cluster):
    cluster.first.configure(limit_memory=True)
    job = cluster.start("tg036:ppn=1:mem=100mb+6000:tg036:ppn=0:mem=4kb")

    assert (job.placement().cpus, cluster.first.memory_limit(job.id)) == ("0", 123)
    cluster.finish(job)


def test_tmux_in_a_users_second_job_runs_in_that_job(cluster, guest):
    first, second = cluster.start("tg036:ppn=1"), cluster.start("tg036:ppn=2", "-v", "TOKEN=hunter2")
    first.run("tmux -f /dev/null new -d sleep 1001")
    second.run("tmux -f /dev/null new -d sleep 1002")
    second.task("tmux new -d sleep 1003")

    def cpus_of(command):
        pids = wait_for(command, lambda: [pid for pid, line in guest.processes().items() if line == command])
        return cluster.first.placement(pids[0]).cpus

    assert [cpus_of(f"sleep {seconds}") for seconds in (1001, 1002, 1003)] == ["0", "2-3", "2-3"]
    cluster.finish(first)
    assert cpus_of("sleep 1002") == "2-3" and "hunter2" not in cluster.log("mom_logs")


def test_the_first_hosts_layout_is_read_before_any_sister_has_reported(cluster):
    with cluster.mom_config("$min_check_poll 100\n$max_check_poll 120\n"):
        job = cluster.start("tg036:ppn=2+tg037:ppn=1")
        cluster.wait_for_session(job)

        shown = cluster.first.shown(job.id)

        assert list(cluster.shown(job)) == ["tg036"]
        assert (shown["published"], shown["verdict"]) == ("0-1", "ok")
