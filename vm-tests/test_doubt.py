"""Nothing is killed on a doubt."""

import pytest

from harness.by_hand import JOB, create_job, start_task
from harness.faults import clients
from harness.guest import SISTER, USER
from harness.testbed import ANY_KIND
from marks import WITHOUT_TORQUES_CGROUPS

pytestmark = pytest.mark.guests(*ANY_KIND)


def test_a_qstat_that_denies_a_running_job_kills_nothing(cluster):
    node = cluster.first
    job = cluster.start("tg036:ppn=2")
    for qstat in "exit 153", "echo 'qstat: Unknown Job Id Error' >&2; exit 153":
        with clients(cluster, node, qstat=qstat):
            node.cpusetctl("reconcile", check=False)
        assert node.cpusets() == [job.id], qstat
    assert job.task_placement().cpus == "0-1"


def test_a_client_that_rewrites_ids_is_asked_with_the_servers_name(cluster):
    rewrites = 'case $* in *@*) exec $real "$@";; esac; echo "qstat: Unknown Job Id Error" >&2; exit 153'
    with clients(cluster, cluster.sister, qstat=rewrites):
        job = cluster.start("tg037:ppn=1")
        assert cluster.sister.cpusetctl("audit --json").json()["checked"] == 1
    assert job.task_placement(SISTER).cpus == "0"


@pytest.mark.parametrize("is_listed", [True, False])
def test_a_step_of_the_clock_reaps_no_job_whose_file_is_missing(cluster, guest, is_listed):
    node = cluster.sister
    cluster.permit("none")
    job = cluster.start("tg037:ppn=1")
    if not is_listed:
        cluster.suspend(job)
    guest.run(f"mkdir -p /tmp/aside; mv {node.mom_priv}/jobs/* /tmp/aside")
    try:
        cluster.start("tg037:ppn=1")
        # A real step of the clock would upset the daemons. To cpusetctl it only changes the files' ages.
        node.backdate_files()
        cluster.start("tg037:ppn=1")
        assert job.id in node.cpusets()
        node.configure(orphan_grace=0.1)
        cluster.start("tg037:ppn=1")
        assert (job.id in node.cpusets()) == is_listed
    finally:
        guest.run(f"mv /tmp/aside/* {node.mom_priv}/jobs" if job.id in node.cpusets() else "rm /tmp/aside/*")


@WITHOUT_TORQUES_CGROUPS
def test_a_second_mom_on_the_same_parent_is_refused_and_kills_nothing(cluster, guest):
    cluster.sister.configure(cgroup_parent="torque")
    job = cluster.start("tg036:ppn=1")

    assert not cluster.try_run(cluster.submit("tg037:ppn=1"))
    cluster.sister.cpusetctl("reconcile", check=False)

    assert job.task_placement().cpus == "0"
    assert "give each mom its own cgroup_parent" in guest.syslog()
    assert "another mom" in cluster.sister.cpusetctl("health", check=False).stdout
    cluster.finish(job)
    assert cluster.sister.cpusetctl("health").stdout == "OK\n"


def test_a_second_mom_on_the_same_state_is_refused_and_kills_nothing(cluster, guest):
    job = cluster.start("tg036:ppn=1")
    other = cluster.sister
    settings = {**other.base_settings, "node_name": SISTER, "orphan_grace": 0.1, "pbs_bin": "/vm/none"}
    guest.write("/etc/cpusetctl-2.toml", "".join(f"{key} = {value!r}\n" for key, value in settings.items()))
    job_file = f"<job><jobid>8.tg036</jobid><attributes><exec_host>{SISTER}/1</exec_host></attributes></job>"
    guest.write(f"{other.mom_priv}/jobs/8.tg036.JB", job_file)
    prologue = f"cpusetctl --config /etc/cpusetctl-2.toml prologue 8.tg036 {USER} g n r q a"

    starts = [guest.run(f"{prologue} {other.mom_priv}/jobs/8.tg036.SC", check=False) for _ in range(2)]

    guest.run(f"rm {other.mom_priv}/jobs/8.tg036.JB")
    assert job.id in cluster.first.cpusets()
    assert [(start.status, "its own /run/cpusetctl" in start.stderr) for start in starts] == [(3, True)] * 2


def test_a_qalter_that_only_pretends_starts_no_job(cluster, guest):
    with clients(cluster, cluster.first, {"mode": "align"}, qalter="exit 0"):
        assert not cluster.try_run(cluster.submit("tg036:ppn=2"))
    assert "qstat doesn't show the layout" in guest.syslog()


def test_destroy_asks_at_a_terminal_and_leaves_a_trace(cluster, guest):
    node = cluster.first
    job = cluster.start("tg036:ppn=1")

    asked = node.run(f"echo n | script -qec 'cpusetctl destroy {job.id}' /dev/null", check=False)

    assert (asked.status, "The server still runs" in asked.stdout, node.cpusets()) == (2, True, [job.id])
    node.run(f"echo y | SUDO_USER=ann script -qec 'cpusetctl destroy {job.id}' /dev/null")
    assert f"job {job.id}: destroyed by root for ann; processes killed: 2" in guest.syslog()
    create_job(node)
    start_task(node)
    assert node.cpusetctl(f"destroy {JOB}").stdout == ""
    assert f"job {JOB}: destroyed by root; processes killed: 1" in guest.syslog()
