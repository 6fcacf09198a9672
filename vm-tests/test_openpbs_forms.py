"""test_forms.py under OpenPBS, with vnodes of any name."""

import pytest

from harness.forms import differing, figures
from harness.guest import OTHER_USER, SISTER, USER, wait_for

pytestmark = pytest.mark.guests("v1", cores=2, openpbs=True)

LOG = "cat /var/spool/pbs/server_priv/accounting/*"


def test_every_form_of_openpbss_gives_the_same_figures_or_is_refused(cluster):
    assert figures(cluster, "qstat -f -F json") == []
    with cluster.numa_vnodes(cluster.sister):
        cluster.start("tg037:ppn=3", "-l", "walltime=1:00:00", "-v", "A='x|y'")
        cluster.start("tg036:ppn=2", "-N", "a-rather-long-name-for-a-job", user=OTHER_USER)
        cluster.submit("tg036:ppn=4")
        exact = ["3 3 3", "2 2 2"]
        wide = ["-f", "-fw", "-fx", "-f -F json", "-f -F dsv", "-f -F dsv -D ,", "-f -F dsv -D ::"]
        wide += ["-a", "-aw", "-r", "-n", "-n1", "-s", "-s1", "-ns", "-was1", "-wns1", "-T", "-Tw"]
        wide += ["-G", "-M", "-xa", "-ta"]
        nodes = ["-a", "-av", "-av -F json", "-av -F dsv", "-av -F dsv -D ,", "-aSj", "-avSj", "-aSjL"]
        nodes += ["-a -F json", "-a -F dsv", "-avSj -F json", "-aSj -F dsv"]
        expected = {f"qstat {options}": exact for options in [*wide, f"-u {USER},{OTHER_USER}"]}
        expected |= {f"pbsnodes {options}": exact for options in nodes}
        expected |= {f"qstat {options}": ["1 1 1+"] * 2 for options in ("", "-w", "-t", "-p", "-x")}
        of_queues = "-q", "-Q", "-Qf", "-Qf -F json", "-B", "-Bf", "-Bf -F json", "-Qf -F dsv"
        expected |= {f"qstat {options}": "-Q and -B" for options in of_queues}
        expected |= {f"pbsnodes -aS {form}": "pbsnodes -S" for form in ("", "-F json", "-F dsv")}
        expected |= {"qstat; pbsnodes -aSj": exact, "pbsnodes -a; pbsnodes -av": exact, LOG: exact}
        wait_for("the log", lambda: figures(cluster, LOG) == exact)

        assert differing(cluster, expected) == {}


@pytest.mark.parametrize("place, cpus, held", [("excl", 1, 2), ("exclhost", 4, 4)])
def test_vnodes_of_any_name_start_jobs_and_hold_what_the_scheduler_keeps(cluster, place, cpus, held):
    vnodes = ["left", "right"]
    lines = [f"{SISTER}: resources_available.ncpus = 0"]
    lines += [f"{vnode}: resources_available.ncpus = 2" for vnode in vnodes]
    with cluster.vnode_definitions(cluster.sister, lines, vnodes):
        wait_for("the vnodes", lambda: "right" in cluster.vnodes())
        job = cluster.start("tg037:ppn=1", "-l", f"place={place}")

        assert job.run("env -u OMP_NUM_THREADS nproc").stdout == f"{cpus}\n"
        assert figures(cluster, "qstat -f", "pbsnodes -av") == [f"1 1 {held}"]
        assert cluster.first.cpusetctl("usage --json").json()["rows"][0]["held"] == held
        assert cluster.first.cpusetctl("nodes --json").json()["nodes"][1]["free_cpus"] == 4 - held
