"""Jobs that won't end, epilogues that don't come, and a node that changes under its jobs."""

import pytest

from harness.by_hand import JOB, STARTER, create_job, start_task
from harness.guest import SISTER, USER, wait_for
from harness.node import LOCK, STORE, record_path
from harness.testbed import ANY_KIND, BOTH_VERSIONS
from marks import REAL, SLOW, WITHOUT_TORQUES_CGROUPS

pytestmark = pytest.mark.guests(*BOTH_VERSIONS)

# CHURN forks 800 processes, and each repeats the statement in `{}` for ever. The first process writes to
# /tmp/go once they all exist.
CHURN = """import os, resource
resource.setrlimit(resource.RLIMIT_NPROC, (800, 800))
gate, opener = os.pipe()
try:
    while os.fork():
        pass
    os.close(opener)
    os.read(gate, 1)
except OSError:
    os.write(os.open("/tmp/go", os.O_WRONLY), b"\\n")
    os.close(opener)
while True:
    try:
        {}
    except OSError:
        pass
"""


def test_forking_trees_daemons_stopped_processes_and_nested_cgroups_all_end(node, guest):
    create_job(node)
    # Each generation starts the next in a new session and exits, so a list of them is stale at once.
    guest.write("/vm/hop", "#!/bin/sh\nsetsid /vm/hop &\n", mode=0o755)
    guest.run("cp /bin/sleep '/vm/a b) c'")
    nested = f"{node.parent_cpuset}/{JOB}/a"
    guest.run(
        f"mkdir -p {nested}/b; cd {nested};"
        "test ! -e cpuset.cpus || { echo 2 >cpuset.cpus; echo 0 >cpuset.mems; }"
    )
    guest.write(f"{nested}/cgroup.procs", str(start_task(node)))
    guest.run(f"kill -STOP {start_task(node)}")
    start_task(node, 'setsid "/vm/a b) c" 1000')
    start_task(node, "/vm/hop & /vm/hop")

    node.cpusetctl(f"epilogue {JOB}")

    assert node.cpusets() == node.records() == []
    assert guest.processes() == {}


def test_an_unkillable_job_is_stuck_and_holds_its_cpus_until_it_dies(node, guest):
    node.configure(kill_timeout=1)
    create_job(node)
    # Nothing kills a process that v1's freezer holds.
    guest.run("mkdir -p /vm/freezer; mount -t cgroup -o freezer none /vm/freezer; mkdir /vm/freezer/ice")
    guest.write("/vm/freezer/ice/cgroup.procs", str(start_task(node)))
    guest.write("/vm/freezer/ice/freezer.state", "FROZEN")
    try:
        ended = node.cpusetctl(f"epilogue {JOB}", check=False)
        assert (ended.status, "stuck" in ended.stderr) == (3, True)
        assert node.cpusetctl("show --json").json()["jobs"][0]["verdict"] == "stuck"
        assert "stuck" in create_job(node, "8.tg036", "3-4", check=False).stderr
        assert node.cpusets() == [JOB]
        assert node.health().startswith("ERROR")
    finally:
        guest.write("/vm/freezer/ice/freezer.state", "THAWED")
    wait_for("health to reap it", lambda: node.health() == "OK\n")
    assert node.cpusets() == []
    guest.run("rmdir /vm/freezer/ice; umount /vm/freezer")


def test_a_full_run_fails_starts_whole_and_stops_no_task_or_end(node, guest):
    guest.run(f"mkdir -p {STORE}; mount -t tmpfs -o size=64k,mode=755 none {STORE}")
    try:
        create_job(node)
        guest.run(f"cat /dev/zero >{STORE}/filler", check=False)
        refused = create_job(node, "8.tg036", "4", check=False)
        assert (refused.status, "df /run" in refused.stderr, node.cpusets()) == (3, True, [JOB])
        assert node.health().startswith("ERROR")
        assert node.placement(start_task(node)).cpus == "2-3"
        node.cpusetctl(f"epilogue {JOB}")
        assert (node.cpusets(), guest.processes(), node.health()) == ([], {}, "OK\n")
    finally:
        guest.run(f"umount {STORE}")


@pytest.mark.parametrize("damage", ["rm", "truncate -s 40"])
def test_a_job_without_a_whole_record_still_holds_starts_tasks_and_ends(node, guest, damage):
    create_job(node, slots="0-1")
    guest.run(f"{damage} {record_path(JOB)}")

    node.cpusetctl(f"create 8.tg036 --exec-host tg036/2-3 --user {USER} --mode align --no-publish")

    assert [node.placement(start_task(node)).cpus, node.cpuset("8.tg036").cpus] == ["0-1", "2-3"]
    node.run(f"cpusetctl epilogue {JOB}; cpusetctl epilogue 8.tg036")
    assert guest.processes() == {}


def test_a_dead_jobs_cpuset_is_reaped_for_the_next_job(cluster, guest):
    # The mom has a file for the job at first. Otherwise the job would count as made by hand, and be spared.
    guest.write(f"{cluster.first.mom_priv}/jobs/9999.tg036.SC", "")
    create_job(cluster.first, "9999.tg036", "0-1")
    guest.remove(f"{cluster.first.mom_priv}/jobs/9999.tg036.SC")
    pid = start_task(cluster.first, job="9999.tg036")

    job = cluster.start("tg036:ppn=2")

    assert (job.placement().cpus, cluster.first.cpusets()) == ("0-1", [job.id])
    assert pid not in guest.processes()
    assert "9999.tg036: reaped" in guest.syslog()


def test_the_epilogue_of_an_earlier_run_spares_the_current_one(cluster):
    job = cluster.start("tg036:ppn=2")
    first_session = job.run("ps -o sid= -p $$").stdout.strip()
    cluster.requeue(job)
    cluster.run(job)

    cluster.first.run(f"{cluster.first.mom_priv}/epilogue {job.id} {USER} {USER} name {first_session}")

    assert job.task_placement().cpus == "0-1"


def test_jobs_get_their_cpus_back_after_those_were_offline(cluster, guest):
    node = cluster.first
    cluster.start("tg036:ppn=2")
    whole, part = cluster.start("tg036:ppn=1"), cluster.start("tg036:ppn=2")
    for state in "01":
        for cpu in 2, 3:
            guest.write(f"/sys/devices/system/cpu/cpu{cpu}/online", state)

    node.cpusetctl("reconcile")

    for job, cpus in (whole, "2"), (part, "3-4"):
        assert job.run("grep Cpus_allowed_list /proc/self/status").stdout.split()[1] == cpus
        assert job.task_placement().cpus == cpus


@pytest.mark.guests("v2-systemd")
def test_jobs_outlive_systemds_reexecution_and_the_holders_death(node, guest):
    create_job(node)
    pid = start_task(node)
    kill_holder = f"kill $(cat {guest.kind.root}/holder/cgroup.procs)"

    guest.run(f"systemctl daemon-reexec; systemctl daemon-reload; {kill_holder}")
    create_job(node, "8.tg036", "4")

    assert node.placement(pid).cpus == node.placement(start_task(node)).cpus == "2-3"
    guest.run(f"cpusetctl destroy 7; cpusetctl destroy 8; {kill_holder}")
    create_job(node)
    assert node.placement(start_task(node)).cpus == "2-3"
    node.cpusetctl("destroy 7")


@pytest.mark.guests("v1")
def test_a_second_cpuset_mount_is_passed_over(node, guest):
    root = guest.kind.root
    guest.run(
        f"mkdir -p /vm/runtime; mount -t cgroup -o cpuset none /vm/runtime;"
        f"umount {root}; mount -t cgroup -o cpuset none {root}"
    )
    try:
        assert f"at {root}\n" in node.cpusetctl("show").stdout
    finally:
        guest.run("umount /vm/runtime")


@pytest.mark.guests(*ANY_KIND)
def test_a_server_that_hangs_fails_a_start_in_time_and_kills_nothing(node, guest):
    guest.run("mkdir -p /vm/hung")
    for client in "qstat", "pbsnodes":
        guest.write(f"/vm/hung/{client}", "#!/bin/sh\nexec sleep 1000\n", mode=0o755)
    node.configure(pbs_bin="/vm/hung", start_timeout=4, client_timeout=1)
    create_job(node)
    pid = start_task(node)

    refused = node.cpusetctl(f"prologue 8.tg036 {USER}", check=False)
    create_job(node, "9.tg036", "2-3")
    node.note_failed_clients()
    node.configure(pbs_bin="/vm/hung", client_timeout=1000)

    assert (refused.status, "didn't finish" in refused.stderr) == (3, True)
    assert (node.cpusets(), pid in guest.processes()) == ([JOB, "9.tg036"], True)
    assert node.health().startswith("ERROR")
    node.run("cpusetctl destroy 7; cpusetctl destroy 9")


@REAL
@pytest.mark.guests(*ANY_KIND)
@WITHOUT_TORQUES_CGROUPS
def test_a_broken_node_is_taken_out_after_one_start_and_taken_back_once_mended(cluster, guest):
    cluster.qmgr("set node tg036 np=20")
    job = cluster.submit("tg036:ppn=20")
    assert not cluster.try_run(job)

    # The mom refuses at once, but tells the server only with its next status.
    assert cluster.client(f"qrun {job.id}", check=False).status != 0
    wait_for("the reason", lambda: "ERROR cpusetctl" in cluster.pbsnodes(cluster.first)["status"], limit=120)
    wait_for("the node to be down", lambda: "down" in cluster.pbsnodes(cluster.first)["state"])
    assert guest.syslog().count("have no CPU") == 1
    cluster.qmgr("set node tg036 np=16")
    wait_for("the node to be up", lambda: "down" not in cluster.pbsnodes(cluster.first)["state"], limit=120)
    assert cluster.start("tg036:ppn=2").placement().cpus == "0-1"


@REAL
def test_running_and_suspended_jobs_outlive_a_restart_of_the_mom(cluster):
    node = cluster.first
    running, suspended = cluster.start("tg036:ppn=2"), cluster.start("tg036:ppn=3")
    cluster.suspend(suspended)
    cluster.restart_mom(node)

    assert node.cpusetctl("reconcile").stdout == "Nothing to repair.\n"
    cluster.resume(suspended)
    for job, cpus in (running, "0-1"), (suspended, "2-4"):
        assert job.run("grep Cpus_allowed_list /proc/self/status").stdout.split()[1] == cpus


@REAL
def test_a_purged_job_does_not_disturb_the_one_that_gets_its_slots(cluster):
    purged = cluster.start("tg036:ppn=2+tg037:ppn=2")
    purged.task("setsid sleep 1000 >/dev/null 2>&1 &", "tg037")
    cluster.client(f"qdel -p {purged.id}")
    cluster.jobs.remove(purged)

    job = cluster.start("tg036:ppn=2+tg037:ppn=2")

    assert job.placement().cpus == job.task_placement("tg037").cpus == "0-1"

    # A purged job lives for as long as its moms have it. The server tells a mom to drop the job once the job
    # shows in that mom's status. A mom can drop it without an epilogue, and then the next start reaps it.
    def is_gone():
        left = [node for node in cluster.nodes if purged.id in node.cpusets() + node.records()]
        for node in cluster.nodes:
            cluster.refresh(node)
        for node in left:
            if not cluster.guest.glob(f"{node.mom_priv}/jobs/{purged.id.split('.')[0]}.*"):
                cluster.finish(cluster.start(f"{node.name}:ppn=1"))
        return not left

    wait_for("the purged job to go", is_gone, limit=180)
    assert job.id in cluster.first.cpusets() and job.id in cluster.sister.cpusets()
    assert job.task_placement("tg037").cpus == "0-1"


@pytest.mark.guests("v1", "legacy")
def test_a_job_whose_cpus_were_all_offline_is_found_and_ends(node, guest):
    create_job(node, slots="3")
    create_job(node, "8.tg036", "4")
    pids = [start_task(node, "setsid sleep 1000"), start_task(node, "setsid env -i sleep 1000")]
    neighbour = start_task(node, job="8.tg036")
    guest.write("/sys/devices/system/cpu/cpu3/online", "0")
    wait_for("the kernel's move", lambda: all(node.cpuset_path(pid) == "/torque" for pid in pids))
    guest.write("/sys/devices/system/cpu/cpu3/online", "1")

    node.cpusetctl(f"epilogue {JOB}")

    assert list(guest.processes()) == [neighbour]
    create_job(node, slots="3")
    node.run("cpusetctl destroy 7; cpusetctl destroy 8")


@pytest.mark.guests("v1")
def test_a_process_in_the_jobs_parent_is_a_finding(cluster, guest):
    node = cluster.first
    cluster.start("tg036:ppn=1")
    pid = guest.spawn("exec sleep 1000")
    guest.write(f"{node.parent_cpuset}/cgroup.procs", str(pid))

    found = node.cpusetctl("reconcile --json", check=False).json()["findings"]

    guest.run(f"kill {pid}")
    assert [(one["kind"], one["pids"]) for one in found] == [("escaped", [pid])]


@SLOW
@pytest.mark.guests("v1", "v2")
@pytest.mark.parametrize("work", ["os.fork()", "pass"])
def test_a_job_that_keeps_forking_or_spinning_on_every_cpu_ends(node, guest, work):
    node.configure(kill_timeout=1)
    create_job(node, slots="0-15")
    guest.write("/vm/churn.py", CHURN.format(work))
    end = f"read -r _ </tmp/go; exec cpusetctl epilogue {JOB}"
    guest.run("rm -f /tmp/go; mkfifo -m 666 /tmp/go")
    start = f"setpriv --reuid {USER} env PBS_JOBID={JOB} {STARTER} python3 -IS /vm/churn.py"

    ended = guest.run(f"{start} >/dev/null 2>&1 & {end}", check=False, limit=300)

    assert (ended.status, ended.stderr, guest.processes()) == (0, "", {})


def test_an_epilogue_kills_without_the_lock(node, guest):
    node.configure(start_timeout=3)
    create_job(node)
    start_task(node, "setsid sleep 1000")

    node.run(f"flock {LOCK} cpusetctl epilogue {JOB}", check=False)

    survivors = guest.processes()
    node.cpusetctl("destroy 7")
    assert survivors == {}


@pytest.mark.parametrize(
    "lost, permission",
    [("ticket", "operator"), (STORE, "operator"), (STORE, "none")],
    ids=["the ticket", "the store", "the store, and no qstat"],
)
def test_a_lost_ticket_is_a_finding_and_reconcile_mends_it(cluster, guest, lost, permission):
    node = cluster.sister
    job = cluster.start("tg036:ppn=1+tg037:ppn=1")
    cluster.permit(permission)
    if lost == "ticket":
        node.lose_ticket(job.id)
    else:
        node.run(f"rm -r {lost}")
    assert job.pbsdsh(["/bin/true"], SISTER, check=False) == 254
    assert f"job {job.id}: a task was refused" in guest.syslog()

    found = node.cpusetctl("audit --json", check=False).json()["findings"]
    node.cpusetctl("reconcile", check=False)

    assert "unready" in [one["kind"] for one in found]
    assert job.task_placement(SISTER).cpus == "0"


@pytest.mark.guests("v2-systemd")
@pytest.mark.parametrize("command", ["health", "reconcile"])
def test_an_idle_job_keeps_its_cpuset_since_the_holder_is_revived(node, guest, command):
    create_job(node)
    pid = start_task(node)
    holder = f"{guest.kind.root}/holder/cgroup.procs"
    guest.run(f"kill $(cat {holder})")
    wait_for("the holder to die", lambda: not guest.read(holder))

    node.cpusetctl(command, check=False)

    guest.run(f"kill {pid}; sleep 1")
    assert node.placement(start_task(node)).cpus == "2-3"
    node.cpusetctl("destroy 7")


@pytest.mark.guests("v1")
@WITHOUT_TORQUES_CGROUPS
def test_a_sister_does_not_take_an_earlier_runs_cpuset_for_the_moms_own(cluster, guest):
    node, job = cluster.sister, cluster.submit("tg036:ppn=1+tg037:ppn=1")
    # The earlier run has had no epilogue, and has lost its record. Only its ticket is left.
    node.cpusetctl(f"create {job.id} --exec-host tg037/5 --user {USER}")
    guest.remove(record_path(job.id), host=node.name)

    assert cluster.run(job).task_placement(node.name).cpus == "0"
    cluster.finish(job)

    wait_for("the sister's epilogue", lambda: not node.records())
    assert node.cpusets() == []
