"""A job that an earlier release started goes on starting tasks as soon as the programs are replaced."""

import json

import pytest

from harness.by_hand import in_job
from harness.gpus import OPENABLE, nvidia_gpus
from harness.node import STORE
from harness.paths import CHECKOUT

pytestmark = pytest.mark.guests("v1", "v2")

# The links that each release stored for the job of the first test, by the kind of guest.
SAMPLES = json.loads((CHECKOUT / "tests/formats/tickets-1.json").read_text())


def store_links(guest, links):
    for directory, text in links.items():
        guest.run(f"cd {STORE}; mkdir -p {directory}; ln -sfn -- '{text}' {directory}/1.s")


def cgroups_of_a_task(node):
    lines = in_job(node, 1, "cat /proc/self/cgroup").stdout.splitlines()
    return [line for line in lines if "/torque/1.s" in line]


@pytest.mark.parametrize("release", SAMPLES)
def test_a_task_joins_all_its_cgroups_and_gets_its_gpus(node, guest, machine, create, release):
    node.configure(hide_gpus=True, limit_memory=True, pbs_bin="/vm/none")
    with nvidia_gpus(guest):
        create(1, "--gpus 0,2 --mem 100mb")
        expected = cgroups_of_a_task(node)
        assert len(expected) == (4 if guest.kind.v1 else 1)

        store_links(guest, SAMPLES[release][machine.kind])

        assert cgroups_of_a_task(node) == expected
        seen = in_job(node, 1, f"echo $CUDA_VISIBLE_DEVICES; {OPENABLE}").stdout.split()
        assert seen == ["0,1", "0", "2", "255"]
        node.cpusetctl("destroy 1.s")
    assert node.files_of_jobs() == []


def test_a_task_joins_its_cpuset_by_a_ticket_without_notes(node, guest, machine, create):
    """Release 0.2.0 wrote the same ticket as 1.0.1, and no notes."""
    node.configure(pbs_bin="/vm/none")
    create(1)

    store_links(guest, {"ready": SAMPLES["1.0.1"][machine.kind]["ready"]})

    assert in_job(node, 1, "cat /proc/self/cpuset").stdout.startswith("/torque/1.s")
