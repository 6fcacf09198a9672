"""One settings file on two hosts with their own hardware: 2×2 cores, and 1×4 cores of two threads."""

import re
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest

from harness.guest import FIRST, SISTER, wait_for
from harness.node import SETTINGS
from harness.openpbs import OpenPbs
from harness.testbed import PBS_EXEC, TORQUE_HAS_CGROUPS, TORQUE_PREFIX
from harness.two_hosts import TwoHosts
from harness.two_openpbs_hosts import Pair
from marks import REAL

FILE = """mode = "align"
limit_memory = true
default_memory = "40mb"

[node."*7"]
slots = "core"
reserved_cores = 1

[queue.big]
default_memory = "90mb"
"""
# By host, for two jobs that each have two slots on the first and one on the sister.
CPUS = {FIRST: ["0-1", "2-3"], SISTER: ["2-3", "4-5"]}
MEGABYTES = {FIRST: [80, 180], SISTER: [40, 90]}


@contextmanager
def alone(booted, machine, boot):
    while booted:
        booted.popitem()[1].guest.close()
    with closing(boot((machine, replace(machine, sockets=1, cores=4, threads=2)))) as hosts:
        yield hosts


def push(cluster):
    for node in cluster.nodes:
        node.run(f"cat >{SETTINGS} <<'END'\n{FILE}END")
    cluster.qmgr("create queue big queue_type=execution,enabled=true,started=true")


def check(cluster, jobs):
    for host, node in zip(CPUS, cluster.nodes, strict=True):
        for job, cpus, megabytes in zip(jobs, CPUS[host], MEGABYTES[host], strict=True):
            status = f"/tmp/status-{job.id}"
            job.pbsdsh(["/bin/cp", "/proc/self/status", status], node.name)
            assert re.search(r"Cpus_allowed_list:\s*(\S+)", node.run(f"cat {status}").stdout)[1] == cpus
            limit = node.run(f"cat /sys/fs/cgroup/torque/{job.id}/memory.max").stdout
            assert int(limit) >> 20 == megabytes


def wait_for_clean_audit(cluster):
    def is_clean():
        audit = cluster.first.cpusetctl("audit --cluster --json", check=False)
        assert audit.json()["findings"] == []
        return (audit.status, audit.json()["checked"], audit.json()["unchecked"]) == (0, 2, 0)

    wait_for("both nodes' reports", is_clean, limit=200)


@REAL
@pytest.mark.skipif(TORQUE_HAS_CGROUPS, reason="a Torque that is built with cgroups runs on v1 only")
@pytest.mark.guests("v2", cores=2)
def test_one_file_serves_both_hosts_and_two_queues_under_torque(booted, machine):
    with alone(booted, machine, lambda machines: TwoHosts(machines, TORQUE_PREFIX)) as cluster:
        push(cluster)
        cluster.qmgr(f"set node {cluster.sister.name} np=3")
        cluster.setup()
        sizes = {cluster.first: 2, cluster.sister: 1}

        jobs = [cluster.start_on(sizes, "-q", queue) for queue in ("batch", "big")]

        check(cluster, jobs)
        wait_for_clean_audit(cluster)


@pytest.mark.skipif(not PBS_EXEC, reason="PBS_EXEC doesn't name an installed OpenPBS")
@pytest.mark.guests("v2", cores=2, openpbs=True)
def test_one_file_serves_both_hosts_and_two_queues_under_openpbs(booted, machine):
    with alone(booted, machine, Pair) as guest:
        cluster = OpenPbs(guest, PBS_EXEC)
        push(cluster)
        cluster.qmgr(f"set node {SISTER} resources_available.ncpus=3")
        cluster.setup()

        jobs = [cluster.start("tg036:ppn=2+tg037:ppn=1", "-q", queue) for queue in ("workq", "big")]

        check(cluster, jobs)
        wait_for("the layouts", lambda: all(len(cluster.shown(job)) == 2 for job in jobs))
        cluster.run_periodic_hook()
        wait_for_clean_audit(cluster)
