"""The packages and the static programs, on a node."""

import os
import subprocess
from pathlib import Path

import pytest

from harness.guest import OTHER_USER, USER, wait_for
from harness.paths import newest_package
from marks import ALSO_UNDER_OPENPBS, OUR_LIMITS

pytestmark = pytest.mark.guests("v2")

TARGET = Path(__file__).resolve().parent.parent / "target"
EARLIER = Path(os.environ.get("UPGRADE_FROM", TARGET / "first-release/target"))
DEB, DEB_OF_1_0_1 = newest_package(TARGET, "deb"), newest_package(TARGET / "release-1.0.1/target", "deb")
INSTALL = {"deb": "dpkg --root=/ --admindir=/vm/db -i", "rpm": "rpm --dbpath=/vm/db --nodeps -U --force"}
REMOVE = {"deb": "dpkg --root=/ --admindir=/vm/db -r", "rpm": "rpm --dbpath=/vm/db -e"}


@pytest.mark.parametrize("kind", ["deb", "rpm"])
def test_an_upgrade_keeps_a_job_and_a_removal_leaves_a_mom_that_starts_jobs(bare_cluster, guest, kind):
    cluster, node = bare_cluster, bare_cluster.first
    earlier, package = (newest_package(directory, kind) for directory in (EARLIER, TARGET))
    if not (earlier and package) or guest.run(f"test -r {package}", check=False).status != 0:
        pytest.skip(f"needs `make first-release {kind}`, in a checkout with its history that guests can see")
    guest.run(
        "tar -cf /vm/staged.tar /usr/bin/cpusetctl /usr/libexec/cpusetctl;"
        "mkdir /vm/db; rm /etc/cpusetctl.toml"
    )
    try:
        guest.run(f"{INSTALL[kind]} {earlier}")
        assert guest.glob(f"{node.mom_priv}/*logue*") == []
        node.configure()
        node.setup()
        job = cluster.start("tg036:ppn=2")
        version = node.cpusetctl("--version").stdout

        guest.run(f"{INSTALL[kind]} {package}")
        assert node.cpusetctl("--version").stdout != version
        assert job.task_placement().cpus == "0-1"
        assert cluster.start("tg036:ppn=1").placement().cpus == "2"
        assert node.cpusetctl("audit --json").json()["checked"] == 2
        left = int(job.run("setsid sleep 1000 & echo $!").stdout)
        cluster.finish(job)
        assert job.id not in node.cpusets() + node.records() and left not in guest.processes()
        cluster.drain()

        guest.run(f"{REMOVE[kind]} cpusetctl")
        assert guest.glob("/usr/bin/cpusetctl") == guest.glob(f"{node.mom_priv}/*logue*") == []
        assert cluster.start("tg036:ppn=1").task_placement().cpus == "0-15"
    finally:
        guest.run("tar -C / -xpf /vm/staged.tar; rm -r /vm/db")


@pytest.mark.skipif(not (DEB_OF_1_0_1 and DEB), reason="needs `make release-1.0.1 deb`")
@OUR_LIMITS
@ALSO_UNDER_OPENPBS
@pytest.mark.guests("v1", "v2-systemd", cores=2)
@pytest.mark.spoils_guest
@pytest.mark.fresh_guest
def test_the_changelogs_steps_from_1_0_1_lose_no_job_and_leave_none_unconfined(bare_cluster, guest):
    cluster = bare_cluster
    cluster.reusable = False
    guest.run(f"mkdir /vm/db; rm /etc/cpusetctl.toml; {INSTALL['deb']} {DEB_OF_1_0_1}")
    assert "1.0.1" in cluster.first.cpusetctl("--version").stdout
    cluster.configure(limit_memory=True)
    cluster.setup()
    jobs = []

    # Each job is on one host. The two hosts share their processes, so one host's `reconcile` would take
    # the other's processes of the same job for escaped.
    def start(node, user=USER):
        job = cluster.start(*cluster.asking_for(f"{node.name}:ppn=1", mem=200), user=user)
        jobs.append((job, node, job.task_placement().cpus))

    def check_all():
        for job, node, cpus in jobs:
            assert job.task_placement().cpus == node.cpuset(job.id).cpus == cpus
            assert node.memory_limit(job.id) == 200
        assert len({(node.name, cpus) for _, node, cpus in jobs}) == len(jobs)

    start(cluster.first), start(cluster.sister, OTHER_USER)

    guest.run(f"{INSTALL['deb']} --force-confold {DEB}")
    start(cluster.first)
    check_all()
    for node in cluster.nodes:
        node.cpusetctl("reconcile --move", check=False)
        node.cpusetctl("config")
    cluster.qmgr("set server query_other_jobs=true")
    cluster.setup()
    start(cluster.first)

    check_all()
    for node in cluster.nodes:
        assert node.faults() == {}
        # OpenPBS shows a lifted fence only after the next periodic event.
        wait_for("the audit to find nothing", lambda node=node: not node.findings(), limit=300)
    for job, node, _ in jobs:
        assert node.cpuset(job.id).mems == "0-1"
        cluster.finish(job)
        assert node.total(job.id)["exit_status"] == 0


def test_the_static_programs_find_a_user_whom_only_a_name_service_knows(node, guest):
    for program in (TARGET / "stage").rglob("cpusetctl*"):
        if program.is_file() and program.read_bytes().startswith(b"\x7fELF"):
            segments = subprocess.check_output(["readelf", "--segments", program])
            assert b"interpreter" not in segments and b"Position-Independent" in segments
    # Like LDAP's, this module is a shared library.
    guest.run("mkdir -p /var/lib/extrausers; sed -i 's/^passwd:.*/& extrausers/' /etc/nsswitch.conf")
    guest.write("/var/lib/extrausers/passwd", "remote:x:3001:3001::/:/bin/sh\n")

    node.cpusetctl("create 1.tg036 --exec-host tg036/3 --user remote")

    task = "PBS_JOBID=1.tg036 /usr/libexec/cpusetctl/cpusetctl-starter cat /proc/self/cpuset"
    assert node.run(task, user=USER, check=False).status != 0
    assert node.run(f"setpriv --reuid=3001 env {task}").stdout == "/torque/1.tg036\n"
    node.cpusetctl("destroy 1")


@pytest.mark.guests("v2-systemd")
def test_the_timer_repairs_a_cpuset(cluster, guest):
    job = cluster.start("tg036:ppn=2")
    guest.write(f"{cluster.first.parent_cpuset}/{job.id}/cpuset.cpus", "5")
    # It fires at once, and doesn't boot the rest of the host's system.
    at_once = "[Timer]\nOnActiveSec=1ms\nAccuracySec=1ms\nRandomizedDelaySec=0\n"
    for kind, more in ("timer", at_once), ("service", ""):
        directory = f"/run/systemd/system/cpusetctl-reconcile.{kind}.d"
        guest.run(f"mkdir -p {directory}")
        guest.write(f"{directory}/test.conf", f"[Unit]\nDefaultDependencies=no\n{more}")

    guest.run("systemctl daemon-reload && systemctl start cpusetctl-reconcile.timer")

    def service():
        return guest.run("systemctl show -P ActiveState cpusetctl-reconcile.service").stdout.strip()

    wait_for("the repair", lambda: cluster.first.cpuset(job.id).cpus == "0-1")
    assert wait_for("the service to end", lambda: {service()} - {"activating"}) == {"inactive"}
    guest.run("systemctl stop cpusetctl-reconcile.timer")
