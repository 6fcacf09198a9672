"""A job that `create` has made up, on a node where the server runs jobs of its own."""

import pytest

from harness.guest import OTHER_USER, wait_for
from harness.testbed import ANY_KIND

JOB = "9999.tg036"


@pytest.fixture
def process(cluster, node, guest):
    """In a job on CPUs 0-1."""
    node.cpusetctl(f"create {JOB} --exec-host tg036/0-1 --user {OTHER_USER} --no-publish")
    pid = guest.spawn("exec sleep 1000", user=OTHER_USER)
    node.cpusetctl(f"attach {JOB} {pid}")
    yield pid
    node.cpusetctl(f"destroy {JOB}", check=False)


@pytest.mark.guests(*ANY_KIND)
def test_it_gives_its_cpus_to_the_servers_jobs_and_lives(cluster, node, guest, process):
    first = cluster.start("tg036:ppn=1")
    assert process in guest.processes()
    assert (first.placement().cpus, node.placement(process).cpus) == ("0", "1,15")

    findings = node.cpusetctl("reconcile --json", check=False).json()["findings"]
    assert [(finding["kind"], finding["job"]) for finding in findings] == [("orphan", JOB)]
    assert node.placement(process).cpus == "1,15"

    rest = cluster.start("tg036:ppn=15")
    assert (rest.placement().cpus, node.placement(process).cpus) == ("1-15", "1,15")
    cluster.finish(rest)
    last = cluster.start("tg036:ppn=13")
    assert (last.placement().cpus, node.placement(process).cpus) == ("1-13", "14-15")


@pytest.mark.guests("v1", "v2-systemd", openpbs=True)
def test_it_outlives_the_clean_up_of_openpbs_and_moves_only_if_it_must(cluster, node, guest, process):
    cluster.run_periodic_hook()
    wait_for("the clean-up", lambda: node.is_noted_as_missing(JOB) or not node.records())
    assert process in guest.processes()
    beside = cluster.start("tg036:ppn=2")
    assert (beside.placement().cpus, node.placement(process).cpus) == ("2-3", "0-1")

    large = cluster.start("tg036:ppn=13")
    assert (large.placement().cpus, node.placement(process).cpus) == ("0-1,4-6,8-15", "7")
