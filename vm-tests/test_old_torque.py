"""Old versions and NUMA boards, as far as the stand-in can play them. test_boards.py has a real one."""

import pytest

from harness.guest import wait_for
from harness.testbed import ANY_KIND
from marks import STAND_IN

pytestmark = [pytest.mark.guests(*ANY_KIND), STAND_IN]


@pytest.fixture
def play(bare_cluster, guest):
    """A function that restarts a node's mom as an old version."""
    played = set()

    def restart(node, version):
        played.add(node)
        guest.write("/vm/stand_in/old-version", version)
        bare_cluster.restart_mom(node)
        guest.remove("/vm/stand_in/old-version")

    yield restart
    for node in played:
        bare_cluster.restart_mom(node)


def test_a_mom_that_gives_tasks_no_starter_is_refused_and_can_still_be_unwired(bare_cluster, play):
    node = bare_cluster.first
    original = node.mom_files()
    play(node, "4.2.1")

    for flags in "--dry-run", "":
        refused = node.try_setup(flags)
        assert refused.status == 3 and "upgrade Torque to 4.2.2" in refused.stderr
    assert node.mom_files() == original

    play(node, "4.2.2")
    node.setup()
    assert node.faults() == {}
    play(node, "2.5.13")
    assert node.faults() == {"running mom": "upgrade Torque to 4.2.2 or later"}
    assert "restart pbs_mom" in node.try_setup("--undo").stderr
    play(node, "2.5.13")
    node.setup("--undo")
    assert node.mom_files() == original


def test_hooks_that_are_given_no_script_know_their_mom_in_any_home(bare_cluster, play):
    node = bare_cluster.sister
    play(node, "4.2.10")
    bare_cluster.setup()
    node.configure(pbs_home="/var/spool/torque")

    for nodes in "tg037:ppn=2", "tg036:ppn=1+tg037:ppn=2":
        job = bare_cluster.start(nodes)
        assert node.record(job.id)["mom"] == node.pbs_home
        assert job.task_placement(node.name).cpus == "0-1"
        bare_cluster.finish(job)
        wait_for("the epilogue", lambda: not node.cpusets())


def test_several_boards_are_refused_with_the_layout_that_joins_them(bare_cluster, guest):
    node = bare_cluster.first
    guest.write(f"{node.mom_priv}/mom.layout", "nodes=0\nnodes=1\n")
    original = node.mom_files()

    refused = node.try_setup()

    assert refused.status == 3 and "make nodes=0,1 the file's only line" in refused.stderr
    assert node.mom_files() == original
    assert "num_node_boards=1" in node.faults()["running mom"]
