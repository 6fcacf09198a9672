"""What `setup`, `show` and a refused start do under OpenPBS only."""

from harness.guest import wait_for
from marks import UNDER_OPENPBS

pytestmark = UNDER_OPENPBS


def test_setup_converges(cluster):
    assert not cluster.first.cpusetctl("setup --json").json()["changed"]
    cluster.first.cpusetctl("setup --check")
    cluster.qmgr("set hook cpusetctl enabled = false")

    assert cluster.first.cpusetctl("setup --check", check=False).status == 1


def test_a_refused_start_is_in_both_logs_and_told_by_show(cluster):
    cluster.sister.configure(limit_memory=True, reserved_memory="1500mb")
    job = cluster.submit("tg037:ppn=1:mem=900mb")

    cluster.client(f"qrun {job.id}", check=False)

    cluster.wait(job, "Q")
    assert f"start-refused: user user1: job {job.id}: the server offers mem=" in cluster.guest.syslog()
    traced = cluster.client(f"tracejob -w 999 {job.id}").stdout
    assert f"refused on tg037: job {job.id}: the server offers" in traced
    [row] = cluster.first.cpusetctl(f"show --json {job.id}", user=job.user).json()["jobs"]
    assert row["status"] == "refused"


def test_a_job_that_the_scheduler_keeps_sending_to_a_node_that_refuses_it_is_not_running(cluster):
    # With its clients, the node would see that the server offers too much, and would go offline.
    cluster.sister.configure(limit_memory=True, reserved_memory="1500mb", pbs_bin="/vm/none")
    job = cluster.submit("tg037:ppn=1:mem=900mb")
    cluster.change("set server scheduling=true", undo="set server scheduling=false")
    wait_for("a second try", lambda: int(cluster.qstat(job).get("run_count", 0)) > 1)

    def rows_in_state_r():
        rows = cluster.first.cpusetctl(f"show --json {job.id}", user=job.user).json()["jobs"]
        return [row["status"] for row in rows if row["state"] == "R"]

    assert wait_for("one more try", rows_in_state_r) == ["refused"]
    cluster.qmgr("set server scheduling=false")


def test_the_picture_has_only_the_cpus_that_jobs_hold(cluster):
    node = cluster.first
    one, _ = cluster.start("tg036:ppn=1"), cluster.start("tg036:ppn=0")
    assert node.picture() == node.picture(one.id) == "A..."
    assert node.cpusetctl("show --json").json()["free_cpus"] == "1-3"

    node.configure(mode="observe")
    observed = cluster.start("tg036:ppn=2")

    assert (node.picture(), node.cpusetctl("show --json").json()["free_cpus"]) == ("A???", None)
    assert f"job {observed.id} holds 2 of the CPUs" in node.cpusetctl("show").stdout
