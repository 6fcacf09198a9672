"""The advice at the end of a job's output, and what comes of pasting it into qsub."""

import re

import pytest

from harness.guest import USER, wait_for
from harness.testbed import ANY_KIND
from marks import ALSO_UNDER_OPENPBS, OUR_LIMITS, REAL

pytestmark = pytest.mark.guests(*ANY_KIND)

OPENPBS = pytest.mark.guests("v2-systemd", cores=2, openpbs=True)
HOLD_100_MB = "dd if=/dev/zero bs=100M count=1 iflag=fullblock 2>/dev/null | sleep 3"
# This needs 600 MB of address space, and touches none of it.
MAP_600_MB = "sleep 3; dd if=/dev/null of=/dev/null bs=600M count=1"


def output_of(cluster, resources, script, flags="", meanwhile=""):
    """Runs a script that has `resources` in a #PBS line, with `flags` for qsub. Returns its output.

    `meanwhile` is a command to run once the job has been sent to its node, with `{}` for the job's id.
    """
    guest, output = cluster.guest, f"/vm/home/{USER}/advice.out"
    guest.remove(output)
    guest.write("/vm/advice.sh", f"#!/bin/sh\n#PBS -l {resources}\necho begun\n{script}\n", mode=0o755)
    foreground = "-f" if guest.machine.openpbs else ""
    qsub = f"qsub {foreground} -j oe -o {output} {flags} /vm/advice.sh"
    job_id = cluster.client(qsub, user=USER).stdout.strip()
    cluster.client(f"qrun {job_id}; {meanwhile.format(job_id) or 'true'}")
    wait_for("the summary", lambda: "used here" in (guest.read(output) or ""), limit=120)
    wait_for("the job's CPUs to be free", lambda: not cluster.client("qselect -s RE").stdout.strip())
    print(qsub, resources, guest.read(output), sep="\n")
    return guest.read(output)


def configure(cluster, **settings):
    for node in cluster.nodes:
        node.configure(job_summary=True, **settings)


def switch_off_torques_limits(cluster):
    path = f"{cluster.first.mom_priv}/config"
    cluster.guest.write(path, "$ignmem true\n$ignvmem true\n" + cluster.guest.read(path))
    cluster.reload_mom(cluster.first)


@ALSO_UNDER_OPENPBS
def test_only_a_job_that_ends_with_status_0_gets_advice(cluster):
    configure(cluster)
    for status in 0, 1:
        job = cluster.start("tg036:ppn=3")

        job.exit_after(f"echo own; sleep 3; exit {status}")
        cluster.wait(job)

        assert ("ask for 1 here" in wait_for("the summary", job.notices)[-1]) == (status == 0)


@REAL
@ALSO_UNDER_OPENPBS
def test_a_job_that_is_deleted_or_out_of_time_gets_no_advice(cluster):
    configure(cluster)
    cpus = "select=1:ncpus=2:host=tg036" if cluster.guest.machine.openpbs else "nodes=tg036:ppn=2"

    assert "advice" not in output_of(cluster, cpus, "sleep 99", meanwhile="sleep 8; qdel {}")
    late = output_of(cluster, cpus, "sleep 99", "-l walltime=00:00:04")
    assert "exceeded limit" in late and "advice" not in late


@REAL
@OUR_LIMITS
def test_torque_gives_advice_on_memory_only_where_it_limits_no_address_space(cluster):
    configure(cluster)
    for resource in "mem", "vmem":
        limited = output_of(cluster, f"nodes=tg036:ppn=1,{resource}=900mb", MAP_600_MB)
        assert "PBS's own memory limit" in limited and "advice" not in limited

    switch_off_torques_limits(cluster)
    request = "nodes=tg036:ppn=1,mem=900mb"
    size = re.search(r"so (\w+) would do", output_of(cluster, request, MAP_600_MB))[1]
    assert "0+0 records out" in output_of(cluster, request, MAP_600_MB, f"-l mem={size}")


@REAL
@OUR_LIMITS
def test_a_torque_job_that_takes_the_advice_on_cpus_keeps_its_memory(cluster):
    configure(cluster, limit_memory=True, default_memory="64mb")
    switch_off_torques_limits(cluster)
    for memory, flag in (",pmem=64mb", "-l pmem=256mb"), ("", "-l mem=256mb"):
        advised = output_of(cluster, f"nodes=tg036:ppn=4{memory}", HOLD_100_MB)
        assert "ask for 1 here" in advised and advised.endswith(f": {flag}\n")

        again = output_of(cluster, f"nodes=tg036:ppn=1{memory}", HOLD_100_MB, flag)
        assert "a limit of 256mb" in again and "killed" not in again


@OPENPBS
def test_openpbs_gives_no_advice_on_memory_beside_pvmem(cluster):
    configure(cluster)
    request = "select=1:ncpus=1:mem=900mb:host=tg036"

    plain = output_of(cluster, request, MAP_600_MB)
    assert "no memory limit" in plain and "64mb would do" in plain
    limited = output_of(cluster, request, MAP_600_MB, "-l pvmem=900mb")
    assert "PBS's own memory limit" in limited and "advice" not in limited


@OPENPBS
def test_an_openpbs_job_that_takes_the_advice_on_cpus_keeps_its_memory(cluster):
    configure(cluster, limit_memory=True, default_memory="64mb")
    request = "select=1:ncpus=4:host=tg036"

    flag = re.search(r"memory: (-l select=\S+)", output_of(cluster, request, HOLD_100_MB))[1]

    again = output_of(cluster, request, HOLD_100_MB, flag)
    assert "of 1 CPU " in again and "a limit of 256mb" in again and "killed" not in again


@OPENPBS
@pytest.mark.parametrize("resources", ["nodes=1:ppn=2,mem=64mb", "ncpus=1,mem=64mb"])
def test_an_openpbs_job_without_select_is_given_a_flag_that_qsub_takes(cluster, resources):
    configure(cluster, limit_memory=True)

    flag = re.search(r"\(or (-l \S+), if you submit", output_of(cluster, resources, HOLD_100_MB))[1]

    again = output_of(cluster, resources, HOLD_100_MB, flag)
    assert flag == "-l mem=128mb" and "a limit of 128mb" in again and "killed" not in again
