"""All that real Torque's clients print of one moment gives the same figures; and a node without memory."""

import pytest

from harness.forms import differing, figures
from harness.guest import OTHER_USER, USER, wait_for
from harness.testbed import ANY_KIND, FULL
from marks import REAL, SLOW


@REAL
@pytest.mark.guests(*ANY_KIND[:1])
@pytest.mark.fresh_guest  # It reads all of the accounting log.
def test_every_form_of_torques_gives_the_same_figures_or_is_refused(cluster):
    cluster.start("tg036:ppn=2+tg037:ppn=2", "-l", "walltime=1:00:00")
    cluster.start("tg036:ppn=1", "-N", "a-rather-long-name-for-a-job", user=OTHER_USER)
    cluster.submit("tg036:ppn=16")
    exact = ["4 4 4", "1 1 1"]
    wide = ["-f", "-f -1", "-f -t", "-x", "-f -x", "-a", "-r", "-n", "-n -1", "-s", "-ns", "-ns -1"]
    wide += ["-R", "-Rn", "-G", "-M", "-ta", f"-u {USER},{OTHER_USER}", "-c -a"]
    expected = {f"qstat {options}": exact for options in wide}
    expected |= {f"pbsnodes {options}": exact for options in ("", "-a", "-x", "tg036 tg037")}
    expected |= {f"qstat {options}": ["1 1 1+"] * 2 for options in ("", "-t", "-l", "-e", "-c")}
    expected |= {f"qstat {options}": "-Q and -B" for options in ("-q", "-Q", "-Qf", "-B", "-Bf")}
    expected |= {"qstat; pbsnodes": exact, "qstat -i": [], "pbsnodes -l all": "qstat -f"}
    expected["cat /var/spool/torque/server_priv/accounting/*"] = exact
    wait_for("the log", lambda: figures(cluster, "cat /var/spool/torque/server_priv/accounting/*") == exact)

    assert differing(cluster, expected) == {}


@SLOW
@pytest.mark.guests(*["v1", "v2"] if FULL else ["v2"], sockets=3, cores=2, sockets_without_memory=(1,))
def test_a_node_without_memory_comes_last_and_its_jobs_get_anothers(node, guest):
    node.configure(mode="align", mems="local", pbs_bin="/vm/none")
    for job in range(3):
        slots = f"tg036/{2 * job}-{2 * job + 1}"
        node.cpusetctl(f"create {job}.s --exec-host {slots} --user {USER} --no-publish")
    placed = [node.cpuset(f"{job}.s") for job in range(3)]
    task = "PBS_JOBID=2.s /usr/libexec/cpusetctl/cpusetctl-starter /vm/work 20 0"

    node.run(task, user=USER)

    node.run("for job in 0 1 2; do cpusetctl destroy $job; done")
    assert [each.cpus for each in placed] == ["0-1", "4-5", "2-3"] and placed[0].mems == placed[2].mems == "0"
