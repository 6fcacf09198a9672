"""Apart from its CPUs and memory nodes, a job can't tell that cpusetctl is there."""

import re

import pytest

from harness.guest import SISTER, USER, wait_for
from harness.testbed import TORQUE_PREFIX

pytestmark = pytest.mark.guests("v2")

# Writes down what a process has inherited.
PROBE = r"""#!/bin/sh
exec >"$HOME/probed" 2>&1
printf 'argument <%s>\n' "$@"
tr '\0' '\n' </proc/$$/environ | sort
grep -E '^(Umask|Uid|Gid|Groups|SigBlk|SigIgn|Cap...|NoNewPrivs):' /proc/self/status
cat /proc/self/limits
echo "sockets $(ls -l /proc/self/fd | grep -c socket:)"
echo "other descriptors $(ls -l /proc/self/fd | grep -vc socket:)"
pwd
"""
# No argument is empty, because Torque never starts a task on a sister if one is.
ARGUMENTS = ["two words", "--help", "$HOME"]
# The dynamic loader removes these variables from the environment of a setuid program.
FRAGILE = "LD_LIBRARY_PATH=/vm/lib,TMPDIR=/vm/home/user1"


def inheritance(cluster, guest, interactive):
    """What a job's script and its tasks on both nodes find, less what differs between any two jobs."""
    arguments = [] if interactive else ["-F", "one two"]
    job = cluster.start("tg036:ppn=1+tg037:ppn=1", "-v", FRAGILE, *arguments, interactive=interactive)

    def probed():
        text = guest.read(f"/vm/home/{USER}/probed").replace(job.id, "JOBID")
        if TORQUE_PREFIX:
            # A real mom passes on whichever sockets of its own it has open. It skips a task number
            # if it hasn't yet noticed that the last pbsdsh has gone.
            text = re.sub(r"(?m)^(sockets |PBS_TASKNUM=).*\n", "", text)
        return re.sub(r"(?m)^PBS_JOBCOOKIE=.*\n", "", text).splitlines()

    job.run('/vm/home/user1/probe "$@"')
    found = {"script": probed()}
    for host in "tg036", SISTER:
        job.pbsdsh(["/vm/home/user1/probe", *ARGUMENTS], host)
        found[host] = probed()
    cluster.finish(job)
    return found


@pytest.mark.parametrize("interactive", [False, True], ids=["batch", "interactive"])
def test_environment_arguments_and_login_shell_are_as_without_cpusetctl(bare_cluster, guest, interactive):
    guest.write(f"/vm/home/{USER}/probe", PROBE, mode=0o755)
    guest.write(f"/vm/home/{USER}/.profile", "export LOGIN_SHELL=$0\n")
    without = inheritance(bare_cluster, guest, interactive)
    assert {"LOGIN_SHELL=-bash", *FRAGILE.split(",")} <= set(without["script"])
    assert {"argument <two words>", *FRAGILE.split(",")} <= set(without[SISTER])

    bare_cluster.setup()

    assert inheritance(bare_cluster, guest, interactive) == without


def test_a_job_keeps_its_exit_status_and_its_output_holds_only_its_own_words(cluster, guest):
    job = cluster.start("tg036:ppn=2+tg037:ppn=2")
    assert job.placement().cpus == "0-1"
    job.pbsdsh(["/bin/echo", "hello"])
    assert job.pbsdsh(["/bin/sh", "-c", "exit 7"], SISTER, check=False) == 7

    cluster.finish(job, 3)

    assert cluster.qstat(job)["exit_status"] == "3"
    assert wait_for("the job's output", job.output) == "hello\n"


def test_each_start_and_end_is_one_line_in_syslog(cluster, guest):
    job = cluster.start("tg036:ppn=4")
    cluster.finish(job)

    lines = [line for line in guest.syslog().splitlines() if "cpusetctl" in line and job.id in line]
    assert len(lines) == 2
    assert "0-3" in lines[0]


def test_observe_logs_the_layout_and_confines_nothing(cluster, guest):
    for node in cluster.nodes:
        node.configure(mode="observe")
    job = cluster.start("tg036:ppn=4+tg037:ppn=3")

    assert job.placement() == job.task_placement() == job.task_placement(SISTER) == ("0-15", "0-1")
    assert cluster.first.cpusets() == cluster.sister.cpusets() == []
    assert re.search(rf"cpusetctl.*{job.id}.*\b0-3\b", guest.syslog())
    assert re.search(rf"cpusetctl.*{job.id}.*\b0-2\b", guest.syslog())


def test_a_task_that_is_given_the_scripts_environment_is_no_login_shell(cluster, guest):
    job = cluster.start("tg036:ppn=1+tg037:ppn=1")

    for vnode in 0, 1:
        job.run(f"{job.pbsdsh_path} -E -n {vnode} /bin/bash -c 'echo $0 >name'")
        assert guest.read(f"/vm/home/{USER}/name") == "/bin/bash\n"
