"""Jobs and logins on a node where SELinux enforces Debian's policy."""

import pytest

from harness.by_hand import STARTER, touch
from harness.guest import OTHER_USER, USER
from harness.node import SETTINGS, STORE
from harness.selinux import IMAGE, KERNEL_ARGS, ROOT, EnforcingNode

pytestmark = [
    pytest.mark.guests("v1", "v2", cores=2, kernel_args=KERNEL_ARGS),
    pytest.mark.skipif(
        not IMAGE.exists(),
        reason=f"there is no {IMAGE}: as root in vm-tests, run `python3 -m harness.selinux`",
    ),
    pytest.mark.spoils_guest,
]

CREATE = f"cpusetctl create 1.s --exec-host tg036/1 --user {USER} --mem 60mb"
CPUSET = "cat /proc/self/cpuset"
IN_THE_JOB = "/torque/1.s\n"


def ssh_check(node):
    checks = node.login("cpusetctl doctor --json", "root", check=False).json()["checks"]
    return next(check for check in checks if check["name"] == "ssh")


def is_refused(node):
    return "You have no job" in node.login("true", OTHER_USER, check=False).stderr


def test_jobs_and_adoption_need_no_module_and_refusing_a_login_needs_ours(guest):
    node = EnforcingNode(guest)
    guest.write(f"{ROOT}{SETTINGS}", "limit_memory = true\n")
    assert ":sshd_t:" in node.login("cat /proc/$PPID/attr/current", "root").stdout

    node.login(CREATE, "root")
    assert node.login(f"PBS_JOBID=1.s {STARTER} {CPUSET}").stdout == IN_THE_JOB
    node.use_pam_lines("session")
    assert node.login(CPUSET).stdout == IN_THE_JOB
    assert node.login(f"({touch(100)}); echo $?").stdout == "137\n"
    assert ssh_check(node)["status"] == "ok"

    node.use_pam_lines("session", "account")
    assert not is_refused(node)
    assert ssh_check(node)["cure"].startswith("semodule -i /usr/share/selinux/packages/cpusetctl.cil && ")
    node.load_module()
    node.login(ssh_check(node)["cure"], "root")
    assert ssh_check(node)["status"] == "ok"
    assert is_refused(node)

    # After a boot, the store is made anew. The new directory makes the mom's home an OpenPBS one.
    node.login(f"cpusetctl destroy 1.s && rm -r {STORE} && {CREATE}", "root")
    node.prepare("mkdir -p /var/spool/torque/mom_priv/hooks/tmp")
    assert is_refused(node)
    guest.syslog(clear=True)
    assert node.login(CPUSET).stdout == IN_THE_JOB
    assert "let in unconfined" not in guest.syslog()

    node.login("cpusetctl destroy 1.s", "root")
    assert guest.read("/sys/fs/selinux/enforce") == "1"
