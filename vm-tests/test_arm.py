"""The packages of `make deb rpm stage TRIPLE=aarch64-unknown-linux-gnu`, and a guest that installs one."""

import base64
import subprocess

import pytest

from harness.guest import SISTER, wait_for
from harness.machine import ARM
from harness.paths import CHECKOUT, STAGES, newest_package
from marks import ON_ARM

TRIPLE = f"{ARM}-unknown-linux-gnu"
PROGRAMS = ["bin/cpusetctl", "libexec/cpusetctl/cpusetctl-starter", "libexec/cpusetctl/cpusetctl-join"]
pytestmark = ON_ARM


def package(kind):
    return newest_package(CHECKOUT / "target" / TRIPLE, kind) or pytest.skip(
        f"needs make {kind} TRIPLE={TRIPLE}"
    )


def output(*command):
    return subprocess.check_output(command, text=True)


@pytest.mark.usefixtures("machine")
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_is_static_stripped_and_position_independent(program):
    facts = output("readelf", "--file-header", "--segments", "--sections", STAGES[ARM] / "usr" / program)
    assert "AArch64" in facts and "Position-Independent" in facts
    assert "interpreter" not in facts and ".symtab" not in facts


@pytest.mark.usefixtures("machine")
def test_the_rpm_is_for_arm_and_has_the_man_pages():
    query = "rpm", "--query", "--package", package("rpm")
    assert output(*query, "--queryformat", "%{ARCH} %{OS}") == "aarch64 linux"
    assert "/usr/share/man/man1/cpusetctl.1.gz\n" in output(*query, "--list")


def test_the_deb_installs_confines_a_job_on_two_hosts_and_goes(bare_cluster, guest):
    cluster = bare_cluster
    # This guest doesn't see the host's files.
    guest.write("/vm/package", base64.b64encode(package("deb").read_bytes()).decode())
    guest.run(
        "tar -cf /vm/staged.tar /usr/bin/cpusetctl /usr/libexec/cpusetctl; mkdir /vm/db;"
        "rm -r /usr/bin/cpusetctl /usr/libexec/cpusetctl /etc/cpusetctl.toml;"
        "base64 -d /vm/package >/vm/package.deb"
    )
    try:
        guest.run("dpkg --root=/ --admindir=/vm/db -i /vm/package.deb")
        assert guest.glob("/usr/share/man/man1/cpusetctl.1.gz")
        cluster.first.configure()
        cluster.setup()
        cluster.first.cpusetctl("doctor")

        job = cluster.start("tg036:ppn=1+tg037:ppn=5")
        assert job.placement() == job.task_placement() == ("0", "0-1")
        assert job.task_placement(SISTER) == ("0-4", "0-1")
        cluster.finish(job)
        wait_for("the sister's epilogue", lambda: not cluster.sister.records())

        guest.run("dpkg --root=/ --admindir=/vm/db -r cpusetctl")
        assert guest.glob("/usr/bin/cpusetctl") == guest.glob(f"{cluster.first.mom_priv}/*logue*") == []
    finally:
        guest.run("tar -C / -xpf /vm/staged.tar; rm -r /vm/db")
