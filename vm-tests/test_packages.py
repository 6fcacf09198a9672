"""The packages and the static programs, on a node."""

import subprocess
from pathlib import Path

import pytest

from harness.guest import USER

pytestmark = pytest.mark.guests("v2")

TARGET = Path(__file__).resolve().parent.parent / "target"
INSTALL = {"deb": "dpkg --root=/ --admindir=/vm/db -i", "rpm": "rpm --dbpath=/vm/db --nodeps -U --force"}
REMOVE = {"deb": "dpkg --root=/ --admindir=/vm/db -r", "rpm": "rpm --dbpath=/vm/db -e"}


@pytest.mark.parametrize("kind", ["deb", "rpm"])
def test_an_upgrade_keeps_a_job_and_a_removal_leaves_a_mom_that_starts_jobs(bare_cluster, guest, kind):
    cluster, node = bare_cluster, bare_cluster.first
    packages = sorted(TARGET.glob(f"cpusetctl*.{kind}"))
    if not packages or guest.run(f"test -r {packages[-1]}", check=False).status != 0:
        pytest.skip(f"needs `make {kind}`, in a checkout that guests can see")
    install = f"{INSTALL[kind]} {packages[-1]}"
    guest.run(
        "tar -cf /vm/staged.tar /usr/bin/cpusetctl /usr/libexec/cpusetctl;"
        "mkdir /vm/db; rm /etc/cpusetctl.toml"
    )
    try:
        guest.run(install)
        assert guest.glob(f"{node.mom_priv}/*logue*") == []
        node.configure()
        node.setup()
        job = cluster.start("tg036:ppn=2")

        guest.run(install)
        assert job.task_placement().cpus == "0-1"
        assert cluster.start("tg036:ppn=1").placement().cpus == "2"
        cluster.drain()

        guest.run(f"{REMOVE[kind]} cpusetctl")
        assert guest.glob("/usr/bin/cpusetctl") == guest.glob(f"{node.mom_priv}/*logue*") == []
        assert cluster.start("tg036:ppn=1").task_placement().cpus == "0-15"
    finally:
        guest.run("tar -C / -xpf /vm/staged.tar; rm -r /vm/db")


def test_the_static_programs_find_a_user_whom_only_a_name_service_knows(node, guest):
    for program in (TARGET / "stage").rglob("cpusetctl*"):
        if program.is_file() and program.read_bytes().startswith(b"\x7fELF"):
            assert b"interpreter" not in subprocess.check_output(["readelf", "--segments", program])
    # Like LDAP's, this module is a shared library.
    guest.run("mkdir -p /var/lib/extrausers; sed -i 's/^passwd:.*/& extrausers/' /etc/nsswitch.conf")
    guest.write("/var/lib/extrausers/passwd", "remote:x:3001:3001::/:/bin/sh\n")

    node.cpusetctl("create 1.tg036 --exec-host tg036/3 --user remote")

    task = "PBS_JOBID=1.tg036 /usr/libexec/cpusetctl/cpusetctl-starter cat /proc/self/cpuset"
    assert node.run(task, user=USER, check=False).status != 0
    assert node.run(f"setpriv --reuid=3001 env {task}").stdout == "/torque/1.tg036\n"
    node.cpusetctl("destroy 1")
