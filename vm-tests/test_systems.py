"""Debian 11 and 13, each with its own kernel, systemd, OpenSSH and Open MPI, and the package installed.

Tests in other files run there too, through `also_on_other_systems`.
"""

import re
from contextlib import closing

import pytest

from harness.by_hand import touch
from harness.gpus import OPENABLE
from harness.guest import OTHER_USER, SISTER, USER, wait_for
from harness.paths import CHECKOUT
from harness.ssh import Sshd, systems_own_sshd
from marks import also_on_other_systems

pytestmark = pytest.mark.no_usual_guests

MANUAL = (CHECKOUT / "docs/mpi.md").read_text()
# The versions of Debian, Linux, systemd, OpenSSH and Open MPI, and the type of /sys/fs/cgroup.
VERSIONS = {
    "debian11": ("11", "5.10", "247", "8", "4", "tmpfs"),
    "debian13": ("13", "6.12", "257", "10", "5", "cgroup2fs"),
    "debian13-backports": ("13", "7.3", "257", "10", "5", "cgroup2fs"),
}


@also_on_other_systems
def test_the_system_is_the_one_named_and_doctor_finds_no_fault_in_it(cluster, guest):
    def version(command, pattern):
        return re.search(pattern, guest.run(f"{command} 2>&1").stdout)[1]

    assert VERSIONS[guest.machine.system] == (
        version("cat /etc/debian_version", r"(\d+)"),
        version("uname -r", r"(\d+\.\d+)"),
        version("systemctl show -p Version", r"=(\d+)"),
        version("ssh -V", r"OpenSSH_(\d+)"),
        version("mpirun --version", r"\) (\d+)\."),
        version("stat -fc %T /sys/fs/cgroup", r"(\w+)"),
    )
    assert guest.read("/proc/1/comm") == "systemd\n"
    assert guest.run("dpkg -S /usr/bin/cpusetctl").stdout.startswith("cpusetctl:")
    assert cluster.first.faults() == {}


@also_on_other_systems
def test_a_login_lands_in_its_job_and_a_user_without_one_is_refused(cluster, guest):
    job = cluster.start("tg036:ppn=1+tg037:ppn=2")
    with closing(Sshd(guest, SISTER)) as sshd:
        sshd.configure(refuse=True)

        assert "You have no job on this node" in sshd.run("true", OTHER_USER, check=False).stderr
        assert sshd.placement("root").cpus == "0-15"
        client = sshd.spawn("setsid -f sleep 1001; exec sleep 1002")
        for command in "sleep 1001", "sleep 1002":
            assert cluster.sister.placement(guest.pid_of(command)).cpus == "0-1"
        # From OpenSSH 9.8 on, a connection's processes are `sshd-session`, and not copies of the listener.
        [connection] = [pid for pid, line in guest.processes().items() if line.startswith("sshd")]
        is_split = guest.machine.system != "debian11"
        assert guest.read(f"/proc/{connection}/comm") == ("sshd-session\n" if is_split else "sshd\n")
        assert cluster.sister.placement(connection).cpus == "0-1"
        cluster.finish(job)

        wait_for("the login to end", lambda: not guest.processes())
        wait_for("the connection to close", lambda: not guest.read(f"/proc/{client}/cmdline"))
        assert sshd.placement("root").cpus == "0-15"


@also_on_other_systems
def test_a_login_under_logind_keeps_the_jobs_cpus_limit_and_gpus_through_a_reload(cluster, guest, driver):
    node = cluster.first
    node.configure(limit_memory=True, hide_gpus=True)
    job = cluster.start(*cluster.asking_for("tg036:ppn=2", mem=100))
    with systems_own_sshd(guest) as sshd:
        wait = "mkfifo go; echo $$ $XDG_RUNTIME_DIR >login; read line <go"
        client = sshd.spawn(f"{wait}; ({OPENABLE}; ({touch(120)}); echo $?) >seen; exec sleep 1001")
        pid, runtime = wait_for("the login", lambda: guest.read(f"/vm/home/{USER}/login")).split()

        guest.run("systemctl daemon-reload")
        assert "/session-" in sshd.run("cat /proc/self/cgroup", OTHER_USER).stdout
        guest.run("systemctl daemon-reexec")
        guest.write(f"/vm/home/{USER}/go", "\n")
        guest.pid_of("sleep 1001")

        assert node.placement(int(pid)) == job.placement()
        assert guest.read(f"/vm/home/{USER}/seen").split() == ["255", "137"]
        assert job.run(OPENABLE).stdout.split() == ["255"] and node.memory_limit(job.id) == 100
        assert guest.glob(runtime) and node.findings() == []
        cluster.finish(job)
        wait_for("the connection to close", lambda: not guest.read(f"/proc/{client}/cmdline"))
        wait_for("logind to forget it", lambda: "sshd" not in sessions(guest))


def sessions(guest):
    """logind's files on its sessions. Each names the PAM service that opened it."""
    paths = [path for path in guest.glob("/run/systemd/sessions/*") if not path.endswith(".ref")]
    return "".join(guest.read(path) or "" for path in paths)


def ranks(job, line):
    """Launches with one of the manual's lines. Returns the host and the CPUs of each rank."""
    assert line in MANUAL
    ran = job.run(f"{line} --report grep Cpus_allowed_list /proc/self/status")
    reported = sorted(re.findall(r"rank \d+ of \d+ on (\w+): cpus (\S+) mems \S+ gpus -$", ran.stderr, re.M))
    assert sorted(cpus for _, cpus in reported) == sorted(ran.stdout.split()[1::2]), ran
    return reported


@also_on_other_systems
def test_bind_divides_each_hosts_cpus_under_the_systems_mpirun(cluster, guest):
    cluster.start("tg036:ppn=6+tg037:ppn=1", user=OTHER_USER)
    job = cluster.start("tg036:ppn=4+tg037:ppn=4")
    with closing(Sshd(guest, SISTER)) as sshd, sshd.trusting(USER):
        single = ranks(job, "mpirun -n 8 --hostfile $PBS_NODEFILE cpusetctl bind")
        hybrid = ranks(job, "mpirun --hostfile $PBS_NODEFILE --map-by ppr:2:node cpusetctl bind")

    assert single == [("tg036", cpu) for cpu in "6789"] + [("tg037", cpu) for cpu in "1234"]
    assert hybrid == [("tg036", "6-7"), ("tg036", "8-9"), ("tg037", "1-2"), ("tg037", "3-4")]


@also_on_other_systems
def test_the_manuals_remote_shell_brings_ranks_into_the_older_of_two_jobs(cluster, guest):
    older, _ = (cluster.start("tg036:ppn=1+tg037:ppn=1") for _ in range(2))
    script = re.search(r"#!/bin/bash\n.*\n", (CHECKOUT / "docs/mpi.md").read_text())[0]
    shell = "/usr/local/bin/job-ssh"
    guest.write(shell, script, mode=0o755)
    # Open MPI 4 heeds only the first variable, and Open MPI 5 only the second.
    exports = f"export OMPI_MCA_plm_rsh_agent={shell} PRTE_MCA_plm_ssh_agent={shell}"
    with closing(Sshd(guest, SISTER)) as sshd, sshd.trusting(USER):
        ran = older.run(f"{exports}; mpirun --hostfile $PBS_NODEFILE cat /proc/self/cgroup")

    assert f"/torque-sister/{older.id}\n" in ran.stdout
