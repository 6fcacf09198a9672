"""Under real OpenPBS whose server has a node's full name."""

import pytest

from harness.faults import broken_settings
from harness.guest import FIRST, SISTER, wait_for
from marks import UNDER_OPENPBS

pytestmark = UNDER_OPENPBS


@pytest.mark.spoils_guest
def test_the_node_gains_no_vnode_from_its_report_and_still_leaves_service(cluster, guest):
    node = cluster.sister
    name = cluster.give_full_name(node)
    report = cluster.pbsnodes(cluster.first).get("resources_available.cpusets")
    cluster.run_periodic_hook()
    wait_for("a report", lambda: cluster.pbsnodes(cluster.first).get("resources_available.cpusets") != report)

    assert cluster.start("tg037:ppn=1").placement().cpus == "0"
    assert list(cluster.vnodes()) == [FIRST, name]
    assert f"PBS_MOM_NODE_NAME={name}" in node.cpusetctl("doctor").stdout
    cluster.drain()

    with broken_settings(node):
        cluster.client(f"qrun {cluster.submit('tg037:ppn=1').id}", check=False)
        wait_for("the node to go offline", lambda: cluster.vnodes()[name] == "offline")
    cluster.run_periodic_hook()
    wait_for("the node to come back", lambda: cluster.vnodes()[name] == "free")

    # doctor's cure.
    guest.run(f"echo PBS_MOM_NODE_NAME={name} >>/etc/pbs.conf", host=SISTER)
    cluster.qmgr(f"delete node {SISTER}")
    cluster.restart_mom(node)
    wait_for("its report", lambda: "cpusets" in cluster.client(f"pbsnodes -v {name}").stdout, limit=150)
    assert list(cluster.vnodes()) == [FIRST, name]
    assert "PBS_MOM_NODE_NAME" not in node.cpusetctl("doctor").stdout
    assert cluster.start("tg037:ppn=1").placement().cpus == "0"
