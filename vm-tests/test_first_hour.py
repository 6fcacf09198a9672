"""From a mom without cpusetctl to limited jobs: the audit, `config --suggest`, `setup` and observe mode."""

import re

import pytest

from harness.guest import OTHER_USER, SISTER, USER, wait_for
from harness.machine import V1_UNDER_SYSTEMD
from harness.node import SETTINGS
from harness.testbed import ANY_KIND
from harness.work import OVERFILL
from marks import ALSO_UNDER_OPENPBS, OUR_LIMITS, REAL, WITHOUT_TORQUES_CGROUPS

pytestmark = pytest.mark.guests(*ANY_KIND)

WITH_SMT = pytest.mark.guests(ANY_KIND[0], cores=2, threads=2)


def install_suggestion(node):
    """Returns the file. It is written in two steps, so that the test's own paths are carried over."""
    node.run(f"cpusetctl config --suggest >/tmp/new.toml && cp /tmp/new.toml {SETTINGS}")
    return node.guest.read(SETTINGS, host=node.name)


def harm(node, user="root"):
    found = node.cpusetctl("history --harm --json", user=user).json()
    return found["observed"], {(row["id"], row["kind"]): row["reason"] for row in found["harm"]}


@OUR_LIMITS
@ALSO_UNDER_OPENPBS
def test_suggest_and_setup_give_confined_limited_and_accounted_jobs(bare_cluster):
    cluster = bare_cluster
    for node in cluster.nodes:
        install_suggestion(node)
    cluster.qmgr("set server query_other_jobs=false")
    cluster.setup()

    assert cluster.first.faults() == {} and cluster.first.checks()["mom's limits"]["status"] == "ok"
    job = cluster.start(*cluster.asking_for("tg036:ppn=2", mem=100))
    assert job.placement().cpus == "0-1"
    assert "unlimited" in job.run("grep 'Max data' /proc/self/limits").stdout
    job.exit_after(f"echo filling; {OVERFILL}")
    cluster.wait(job)
    assert "went over its own limit" in job.notices()[0]
    assert cluster.first.total(job.id)["ending"] == "out_of_memory"


@OUR_LIMITS
def test_the_moms_own_limits_come_back_when_ours_go(bare_cluster):
    node = bare_cluster.first
    before = node.mom_files()

    def ignores_memory(flags="", **settings):
        node.configure(**settings)
        node.setup(flags)
        return "$ignmem true" in node.guest.read(f"{node.mom_priv}/config")

    assert ignores_memory(limit_memory=True)
    node.configure(limit_memory=True, mode="observe")
    assert node.checks()["mom's limits"]["status"] == "advice"
    assert not ignores_memory(limit_memory=True, mode="observe")
    assert ignores_memory(limit_memory=True)
    assert not ignores_memory("--undo") and node.mom_files() == before


@WITH_SMT
@WITHOUT_TORQUES_CGROUPS
def test_on_smt_doctor_advises_and_setup_gives_the_server_whole_cores_until_it_is_undone(bare_cluster):
    cluster, node = bare_cluster, bare_cluster.first
    cluster.qmgr("set node tg036 np=8")
    smt = node.checks()["SMT"]
    assert smt["status"] == "advice" and "--bind-to core" in smt["detail"]
    assert '\nslots = "logical"\n' in install_suggestion(node)
    node.setup()
    busy = cluster.start("tg036:ppn=1")

    node.configure(slots="core")
    assert "first drain the node" in node.setup().stdout and cluster.pbsnodes(node)["np"] == "8"
    cluster.finish(busy)
    wait_for("the mom to forget the job", lambda: "would run qmgr" in node.setup("--dry-run").stdout)
    assert cluster.pbsnodes(node)["np"] == "8"
    assert "ran qmgr -c 'set node tg036 np=4'" in node.setup().stdout

    assert cluster.pbsnodes(node)["np"] == "4" and node.checks()["SMT"]["status"] == "ok"
    jobs = [cluster.start("tg036:ppn=1", user=user) for user in (USER, OTHER_USER)]
    assert [job.placement().cpus for job in jobs] == ["0-1", "2-3"]
    cluster.drain()
    node.setup("--undo")
    assert cluster.pbsnodes(node)["np"] == "8"


@WITH_SMT
@WITHOUT_TORQUES_CGROUPS
def test_a_node_that_is_no_operator_gets_settings_that_work_and_the_command_for_better_ones(bare_cluster):
    cluster, node = bare_cluster, bare_cluster.sister
    cluster.permit("none")
    file = install_suggestion(node)
    assert '\n#slots = "logical"\n' in file and "#   qmgr -c 'set server operators += root@tg037'\n" in file
    node.setup()
    assert cluster.start(f"{SISTER}:ppn=2").placement().cpus == "0-1"

    node.configure(slots="logical")
    assert "can start no job until it may publish" in node.setup().stdout


@REAL
@ALSO_UNDER_OPENPBS
def test_setup_tells_the_server_and_its_scheduler_of_the_gpus(bare_cluster, guest, driver):
    cluster, node = bare_cluster, bare_cluster.first
    cluster.reusable = False
    node.configure(hide_gpus=True)
    node.cpusetctl("setup")

    if guest.machine.openpbs:
        assert ', ngpus"' in guest.read(f"{node.pbs_home}/sched_priv/sched_config")
        wait_for("the scheduler", lambda: "restart on signal 1" in cluster.log("sched_logs"))
        cluster.count_gpus(len(driver.cards))
    assert node.checks()["GPUs"]["status"] == "ok"
    assert node.cpusetctl("setup --check").status == 0
    assert "\nhide_gpus = true\ngpu_usage = true\n" in install_suggestion(node)


@OUR_LIMITS
@pytest.mark.guests("v1", cores=2, kernel_args=V1_UNDER_SYSTEMD)
def test_setup_keeps_systemd_from_taking_jobs_out_of_their_limits(bare_cluster, guest):
    cluster, node, units = bare_cluster, bare_cluster.first, "/etc/systemd/system"
    cluster.reusable = False
    guest.write(
        f"{units}/pbs_mom.service",
        "[Unit]\nDefaultDependencies=no\n[Service]\nExecStart=/bin/sleep 1000\nKillMode=process\n",
    )
    guest.run("systemctl daemon-reload && systemctl start pbs_mom")
    for path in guest.glob("/sys/fs/cgroup/*/system.slice/pbs_mom.service/cgroup.procs"):
        guest.write(path, str(node.mom_pid))
    node.configure(limit_memory=True)
    assert "Delegate=yes" in node.checks()["systemd unit"]["detail"]

    node.setup()

    job = cluster.start(*cluster.asking_for("tg036:ppn=1", mem=100))
    guest.run("systemctl daemon-reload")
    assert f":memory:/torque/{job.id}\n" in job.run("cat /proc/self/cgroup").stdout
    assert node.checks()["systemd unit"]["status"] == "ok"
    cluster.finish(job)
    node.setup("--undo")
    assert guest.glob(f"{units}/pbs_mom.service.d") == []


@WITHOUT_TORQUES_CGROUPS
def test_a_torque_that_confines_nothing_is_told_so_plainly(bare_cluster):
    node = bare_cluster.first
    assert "Torque confines nothing" in node.cpusetctl("audit", user=USER).stdout
    node.setup()
    assert not node.cpusetctl("audit --json").json()["confines_nothing"]


@REAL
@WITHOUT_TORQUES_CGROUPS
@pytest.mark.fresh_guest
def test_the_head_node_of_such_a_torque_is_told_so_too(bare_cluster):
    bare_cluster.start("tg036:ppn=2")
    audit = bare_cluster.first.cpusetctl("audit --cluster", check=False)
    assert audit.status == 1 and "Torque confines nothing" in audit.stdout


@OUR_LIMITS
def test_observe_mode_lists_a_job_that_would_be_refused_while_it_runs_and_afterwards(cluster):
    node = cluster.first
    node.configure(mode="observe", limit_memory=True)
    assert "nothing can be predicted" in node.cpusetctl("history --harm").stdout
    fitting, large = (cluster.start("tg036:ppn=1", "-l", f"mem={size}") for size in ("100mb", "9gb"))

    while_running = harm(node), harm(node, OTHER_USER)
    cluster.delete(fitting, large)
    node.total(large.id), node.total(fitting.id)

    (observed, found), of_other_user = while_running
    assert (observed, list(found), of_other_user) == (2, [(large.id, "refused")], (0, {}))
    assert "asks for 9gb of memory" in found[large.id, "refused"]
    assert (harm(node), harm(node, OTHER_USER)) == while_running


@OUR_LIMITS
def test_a_sample_that_can_be_of_the_moms_own_fork_predicts_no_kill(cluster, guest):
    node = cluster.first
    node.configure(mode="observe", limit_memory=True)
    job = cluster.start("tg036:ppn=1", "-l", "mem=100mb")
    of_mom = int(re.search(r"VmRSS:\s*(\d+)", guest.read(f"/proc/{node.mom_pid}/status"))[1])

    node.cpusetctl(f"epilogue {job.id} {USER} {USER} name 0 '' mem={of_mom // 2}kb")
    assert "memory is unknown for 1 of them" in node.cpusetctl("history --harm").stdout

    wait_for("the job's line", node.history)
    assert node.history()[0]["forecast"]["used"]["memory"] is None


@REAL
@OUR_LIMITS
@ALSO_UNDER_OPENPBS
def test_observe_mode_lists_the_jobs_that_would_be_shrunk_or_killed(cluster, guest):
    node = cluster.first
    cluster.configure(mode="observe", limit_memory=True)
    fitting, hungry = (cluster.start(*cluster.asking_for("tg036:ppn=1", mem=100)) for _ in range(2))
    # Torque's mom doesn't count a process whose parent has exited, so the script waits for these.
    for job, megabytes in (fitting, 10), (hungry, 70):
        job.exit_after(" & ".join([f"/vm/work {megabytes} 0 /dev/null"] * 3))
    expected = {(hungry.id, "killed")}
    if not guest.machine.openpbs:
        script = "echo true | qsub -l ncpus=4 -j oe -o ~/out"
        shrunk = cluster.client(script, user=USER).stdout.strip()
        cluster.client(f"qrun -H tg036 {shrunk}")
        node.total(shrunk)
        expected.add((shrunk, "shrunk"))

    def is_sampled():
        # Torque's server learns the mom's figures only every five minutes.
        ask = f"qstat -f {hungry.id}" if guest.machine.openpbs else "momctl -d 2"
        kilobytes = re.findall(r"[ .]mem ?= ?(\d+)", cluster.client(ask).stdout)
        return any(int(each) > 200 << 10 for each in kilobytes)

    wait_for("the mom's sample", is_sampled, limit=150)
    cluster.delete(fitting, hungry)
    node.total(fitting.id), node.total(hungry.id)

    observed, found = harm(node)
    assert (observed, set(found)) == (len(expected) + 1, expected)
    assert found[hungry.id, "killed"].endswith("its limit would have been 100mb")


@pytest.mark.guests("v1")
def test_doctor_names_a_killer_that_the_site_has_switched_off(node, guest, create):
    parent = node.parent_in("memory")
    guest.run(f"mkdir -p {parent}; echo 1 >{parent}/memory.oom_control")
    create(1, "--mem 40mb")
    starter = "PBS_JOBID=1.s /usr/libexec/cpusetctl/cpusetctl-starter"
    guest.spawn(f"{starter} dd if=/dev/zero of=/dev/null bs=60M count=1; touch over", user=USER)
    wait_for("the stall", lambda: "under_oom 1" in guest.read(f"{parent}/1.s/memory.oom_control"))

    guest.run(node.faults()["OOM killer"])

    assert "OOM killer" not in node.checks()
    wait_for("the kill", lambda: guest.glob(f"/vm/home/{USER}/over"))
