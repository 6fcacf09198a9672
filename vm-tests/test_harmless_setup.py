"""`setup` and `--undo` change nothing but what they say, and refuse a node that they can't serve."""

import pytest

from harness.cluster import MOM_CONFIG
from harness.guest import USER, wait_for
from harness.strace import changing_calls
from harness.testbed import ANY_KIND, TORQUE_PREFIX
from marks import SLOW, STAND_IN, WITHOUT_TORQUES_CGROUPS

pytestmark = pytest.mark.guests(*ANY_KIND)

SETTINGS = ["rcpcmd", "loglevel", "status_update_time", "check_poll_time", "cuda_visible_devices"]


def deliver(cluster, job, word):
    """Ends a job whose output, and under real Torque its stage-out, has to go to another host."""
    job.pbsdsh(["/bin/echo", word])
    job.run(f"echo {word} >result")
    cluster.finish(job)
    assert wait_for("the job's output", job.output, limit=20) == f"{word}\n"
    if TORQUE_PREFIX:
        assert cluster.guest.read(f"/vm/home/{USER}/staged") == f"{word}\n"


def test_output_arrives_and_the_mom_keeps_its_settings_through_setup_and_undo(bare_cluster):
    cluster, node = bare_cluster, bare_cluster.sister
    stage = ["-W", f"stageout=/vm/home/{USER}/result@tg036:/vm/home/{USER}/staged"] if TORQUE_PREFIX else []

    def settings():
        diagnosis = cluster.client(f"momctl -h {node.name} -p {node.mom_port} -d 0").stdout
        return [diagnosis.split()[1], *(cluster.momctl(node, name) for name in SETTINGS)]

    cluster.momctl(node, "loglevel=1")
    before = settings()
    deliver(cluster, cluster.start("tg037:ppn=1", *stage), "before")
    running = cluster.start("tg037:ppn=1", *stage)

    node.setup()
    deliver(cluster, running, "wired")
    assert settings() == before
    running = cluster.start("tg037:ppn=1", *stage)

    node.setup("--undo")
    deliver(cluster, running, "undone")
    assert settings() == before
    node.cpusetctl("reconcile")


def test_doctor_finds_a_mom_that_a_plain_sighup_has_damaged(cluster, guest):
    node = cluster.first
    guest.run(f"kill -HUP {node.mom_pid}")

    cure = wait_for("the fault", lambda: node.faults().get("running mom"), limit=10)

    assert "restart pbs_mom with -p" in cure
    assert "restart pbs_mom with -p" in node.setup().stdout
    cluster.restart_mom(node)
    assert node.faults() == {}


def test_a_mom_with_another_config_is_refused_until_that_is_linked(bare_cluster, guest):
    node = bare_cluster.first
    guest.write("/vm/site.conf", MOM_CONFIG + "site !echo mine\n")
    bare_cluster.restart_mom(node, "-c /vm/site.conf")
    try:
        original = node.mom_files()
        assert node.try_setup("--dry-run").status == 3
        refused = node.try_setup()
        assert (refused.status, node.mom_files()) == (3, original)

        guest.run(refused.stderr.partition("mend it with: ")[2])
        node.setup()

        assert bare_cluster.momctl(node, "site") == "site=mine"
        assert "$job_starter" in guest.read("/vm/site.conf")
        assert bare_cluster.start("tg036:ppn=1").task_placement().cpus == "0"
    finally:
        bare_cluster.drain()
        bare_cluster.restart_mom(node)


def test_a_config_that_is_a_link_to_nowhere_is_left_alone(bare_cluster, guest):
    node = bare_cluster.first
    guest.run(f"ln -sfn /vm/unmounted/config {node.mom_priv}/config")
    original = node.mom_files()

    for flags in "", "--dry-run", "--undo":
        refused = node.try_setup(flags)
        assert (refused.status, "leads nowhere" in refused.stderr, node.mom_files()) == (3, True, original), (
            flags
        )


def test_a_dry_run_of_a_setup_that_would_stop_fails(bare_cluster, guest):
    helper = "/usr/libexec/cpusetctl/cpusetctl-join"
    guest.run(f"chmod 755 {helper}")
    shown = bare_cluster.first.try_setup("--dry-run")
    guest.run(f"chmod 4755 {helper}")

    assert (shown.status, "chmod 4755" in shown.stderr) == (3, True)


@SLOW
def test_undo_restores_the_files_wherever_setup_was_killed(bare_cluster, guest):
    node = bare_cluster.first
    guest.write(f"{node.mom_priv}/prologue", "#!/bin/sh\n", mode=0o500)
    original = node.mom_files()
    renames = [call for call in changing_calls(guest, "cpusetctl setup") if "rename" in call]
    assert len(renames) > 5
    node.setup("--undo")

    for call in renames:
        assert guest.run(f"strace -o /dev/null {call}:signal=KILL cpusetctl setup", check=False).status != 0
        node.setup("--undo")
        assert node.mom_files() == original, call
        assert bare_cluster.momctl(node, "rcpcmd") == "rcpcmd=/usr/bin/scp -rpB", call


@STAND_IN
def test_an_old_mom_keeps_the_hooks_until_it_has_dropped_the_starter(bare_cluster, guest):
    node = bare_cluster.first
    guest.write("/vm/stand_in/old-version", "")
    bare_cluster.restart_mom(node)
    guest.run("rm /vm/stand_in/old-version")
    original = node.mom_files()
    node.setup()

    undone = [node.try_setup("--undo") for _ in range(2)]

    try:
        bare_cluster.finish(bare_cluster.start("tg036:ppn=1"))
    finally:
        bare_cluster.restart_mom(node)
    assert [(each.status, "restart pbs_mom" in each.stderr) for each in undone] == [(3, True)] * 2
    node.setup("--undo")
    assert node.mom_files() == original


@WITHOUT_TORQUES_CGROUPS
@pytest.mark.guests("v1")
@pytest.mark.parametrize("has_parent", [True, False])
def test_a_boot_cpuset_keeps_its_cpus(bare_cluster, guest, has_parent):
    node = bare_cluster.first
    for name, cpus in [("boot", "0"), ("torque", "1-15")][: 1 + has_parent]:
        guest.run(f"cd {guest.kind.root}; mkdir {name}; echo {cpus} >{name}/cpuset.cpus")
        guest.write(f"{guest.kind.root}/{name}/cpuset.mems", "0-1")
    guest.write(f"{guest.kind.root}/boot/cpuset.cpu_exclusive", "1")
    try:
        refused = node.try_setup()
        assert (refused.status, 'reserved = "0"' in refused.stderr) == (3, True)
        node.configure(reserved="0")
        bare_cluster.qmgr("set node tg036 np=15")
        node.setup()

        assert bare_cluster.start("tg036:ppn=2").placement().cpus == "1-2"
        assert (guest.read(f"{node.parent_cpuset}/cpuset.cpus"), node.faults()) == ("1-15\n", {})
    finally:
        guest.run(f"rmdir {guest.kind.root}/boot")


@pytest.mark.guests("v2-systemd")
def test_the_scope_stops_after_the_mom_and_doctor_names_the_limits_that_jobs_leave(node, guest):
    node.configure(pbs_home="/vm/mom")
    guest.run("mkdir -p /vm/mom/mom_priv; cp /bin/sleep /vm/mom/pbs_mom")
    count = f"cat {node.parent_cpuset}/7.tg036/cgroup.procs >/vm/mom/at-stop"
    unit = "[Unit]\nDefaultDependencies=no\n[Service]\nType=exec\n"
    unit += "ExecStart=/vm/mom/pbs_mom 1000\nMemoryMax=900M\n"
    guest.write("/etc/systemd/system/pbs_mom.service", f"{unit}ExecStop=/bin/sh -c 'sleep 1; {count}'\n")
    both = "cpusetctl.scope pbs_mom.service"
    target = f"[Unit]\nDefaultDependencies=no\nConflicts={both}\nAfter={both}\n"
    guest.write("/etc/systemd/system/both-stop.target", target)
    guest.run("systemctl start pbs_mom; systemctl show -P MainPID pbs_mom >/vm/mom/mom_priv/mom.lock")
    pid = guest.spawn("exec sleep 1000", user=USER)
    node.run(f"cpusetctl create 7.tg036 --exec-host tg036/0 --user {USER}; cpusetctl attach 7 {pid}")

    def check():
        checks = node.cpusetctl("doctor --json", check=False).json()["checks"]
        return next(check for check in checks if check["name"] == "systemd unit")

    try:
        found = check()
        assert (found["status"], "MemoryMax=943718400" in found["detail"]) == ("advice", True)
        first, _, command = found["cure"].partition(" then ")
        assert "drain" in first
        guest.run(command)
        assert check()["status"] == "ok"
    finally:
        # As at a shutdown, both are stopped in one go.
        guest.run("systemctl start --job-mode=replace both-stop.target")
        at_stop = guest.read("/vm/mom/at-stop")
        guest.run("systemctl stop both-stop.target; systemctl revert cpusetctl.slice")
        guest.run("rm -r /vm/mom /etc/systemd/system/pbs_mom.* /etc/systemd/system/both-stop.target")
        guest.run("systemctl daemon-reload")
        node.cpusetctl("destroy 7")
    assert at_stop == f"{pid}\n"
