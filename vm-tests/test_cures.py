"""A cure that could harm running jobs says what comes first, and works when that is done."""

import re

import pytest

from harness.guest import wait_for
from harness.testbed import ANY_KIND
from marks import REAL, WITHOUT_TORQUES_CGROUPS

pytestmark = [pytest.mark.guests(*ANY_KIND), REAL, WITHOUT_TORQUES_CGROUPS]


def test_following_doctors_cure_for_np_on_a_busy_node_loses_no_slot(cluster, node):
    cluster.qmgr("set node tg036 np=20")
    job = cluster.start("tg036:ppn=1")
    checks = node.cpusetctl("doctor --json", check=False).json()["checks"]
    [cure] = [check["cure"] for check in checks if check["name"] == "np"]

    for step in re.findall(r"pbsnodes -[oc] \w+|wait for its jobs|qmgr -c '.*?'", cure):
        if step.startswith("wait"):
            cluster.finish(job)
        else:
            cluster.client(step)
    cluster.drain()

    wait_for("the node", lambda: cluster.pbsnodes(node)["state"] == "free")
    assert cluster.start("tg036:ppn=16").placement().cpus == "0-15"
