"""Each of doctor's checks, with that one thing broken."""

import pytest

from harness.guest import wait_for
from harness.testbed import ANY_KIND
from marks import OUR_LIMITS, REAL

HELPER = "/usr/libexec/cpusetctl/cpusetctl-join"
LIBEXEC = "/usr/libexec/cpusetctl"
PRIVATE = "/var/spool/torque/mom_priv"
SETTINGS = "/etc/cpusetctl.toml"


@pytest.mark.guests(*ANY_KIND)
def test_each_fault_is_found_and_its_cure_mends_it(cluster):
    node = cluster.first
    assert node.faults() == {}
    # If a row has no command in `mends`, doctor's own cure is run: all of it, or its part after "then".
    for check, breaks, cure, mends in [
        ("settings", f"chmod 666 {SETTINGS}", "chmod go-w", None),
        ("programs", f"chmod 755 {HELPER}", "chmod 4755", None),
        ("programs", f"chown user1 {LIBEXEC}/cpusetctl-starter", "chown", None),
        ("programs", f"mount -o bind,nosuid {LIBEXEC} {LIBEXEC}", "suid", f"umount {LIBEXEC}"),
        ("hooks", f"chmod 775 {PRIVATE}/prologue", "chmod 755", None),
        ("hooks", f"chown user1 {PRIVATE}/epilogue", "chown root", None),
        ("hooks", f"rm {PRIVATE}/prologue.parallel", "setup", None),
        ("mom config", f"sed -i /job_starter/d {PRIVATE}/config", "setup", None),
        (
            "time limits",
            f"echo '$prologalarm 30' >>{PRIVATE}/config",
            "$prologalarm 70",
            f"sed -i s/alarm.30/alarm\\ 70/ {PRIVATE}/config",
        ),
        (
            "node name",
            f"echo 'node_name = \"other\"' >>{SETTINGS}",
            "node_name",
            f"sed -i /node_name/d {SETTINGS}",
        ),
        (
            "ssh",
            "echo 'session optional pam_exec.so /bin/x/cpusetctl adopt' >/etc/pam.d/sshd",
            "/usr/bin/",
            "rm /etc/pam.d/sshd",
        ),
        ("np", "qmgr -c 'set node tg036 np=20'", "np=16", "qmgr -c 'set node tg036 np=16'"),
    ]:
        cluster.client(breaks)
        found = node.faults()
        assert list(found) == [check] and cure in found[check], (breaks, found)
        cluster.client(mends or found[check].rpartition(" then ")[2])
    assert node.faults() == {}


@REAL
@pytest.mark.guests(*ANY_KIND)
def test_a_time_limit_that_only_the_running_mom_still_has_is_found(cluster, guest):
    node = cluster.first
    guest.run(f"sed -i '1i $prologalarm 30' {PRIVATE}/config")
    cluster.restart_mom(node)
    guest.run(f"sed -i 1d {PRIVATE}/config")
    assert list(node.faults()) == ["time limits"]
    cluster.restart_mom(node)
    assert node.faults() == {}


@pytest.mark.guests(*ANY_KIND)
@OUR_LIMITS
def test_doctor_claims_only_what_is_so(cluster):
    node = cluster.first
    node.configure(mode="observe", limit_memory=True, reserved_memory="0.1", gpus=["00000000:1A:00.0"])
    found = node.checks()
    assert found["memory limits"]["detail"].startswith("off while the mode is observe")
    assert (found["settings"]["status"], "its unit" in found["settings"]["cure"]) == ("advice", True)
    assert "this node has 0; 0 is 0000:1a:00.0, where no driver" in found["GPUs"]["detail"]


@pytest.mark.guests("v1")
def test_a_missing_hierarchy_is_found(node, guest):
    assert "hierarchy" not in node.faults()
    guest.run(f"umount {guest.kind.root}")
    try:
        assert "mount" in node.faults()["hierarchy"]
        assert node.cpusetctl("health", check=False).stdout.startswith("ERROR")
    finally:
        guest.run(f"mount -t cgroup -o cpuset cgroup {guest.kind.root}")


@pytest.mark.guests("v2-systemd")
def test_a_unit_that_would_kill_jobs_is_found(node, guest):
    # In observe mode jobs stay in the mom's unit, as they always do on v1.
    node.configure(mode="observe", pbs_home="/vm/mom")
    guest.run("mkdir -p /vm/mom/mom_priv; cp /bin/sleep /vm/mom/pbs_mom")
    unit = "[Unit]\nDefaultDependencies=no\n[Service]\nExecStart=/vm/mom/pbs_mom 1000\n"
    guest.write("/etc/systemd/system/pbs_mom.service", unit)
    guest.run("systemctl start pbs_mom; systemctl show -P MainPID pbs_mom >/vm/mom/mom_priv/mom.lock")
    try:
        cure = wait_for("the mom", lambda: node.faults().get("systemd unit"))
        assert "KillMode=process" in cure
        guest.run(cure)
        assert "systemd unit" not in node.faults()
    finally:
        guest.run(
            "systemctl stop pbs_mom; rm -r /vm/mom /etc/systemd/system/pbs_mom.*; systemctl daemon-reload"
        )
