"""`doctor --cluster`, and the reasons in `nodes`. Both go by what the nodes have told the server."""

import re

import pytest

from harness.guest import FIRST, SISTER, USER, wait_for
from harness.node import SETTINGS
from harness.testbed import ANY_KIND
from marks import ALSO_UNDER_OPENPBS, REAL, UNDER_OPENPBS

pytestmark = pytest.mark.guests(*ANY_KIND)


def push(cluster, hosts=(FIRST, SISTER), top="", for_sister=""):
    """Gives `hosts` one settings file, which has a section for each node."""
    text = top
    for node in cluster.nodes:
        text += f"\n[node.{node.name}]\n"
        text += "".join(f'{key} = "{value}"\n' for key, value in node.base_settings.items())
    for host in hosts:
        cluster.guest.write(SETTINGS, text + for_sister, host=host)


def doctor(cluster, flags="", user=USER):
    return cluster.first.cpusetctl(f"doctor --cluster {flags}", user=user, check=False)


def reported(cluster, **expected):
    """Has the nodes report. Waits until the sister's row has the `expected` fields, and returns both rows."""
    if cluster.guest.machine.openpbs:
        cluster.run_periodic_hook()
    else:
        for node in cluster.nodes:
            momctl = f"momctl -h {node.name} -p {node.mom_port}"
            cluster.client(f"{momctl} -q status_update_time=1 && {momctl} -C")

    def rows():
        first, sister = doctor(cluster, "--json").json()["nodes"]
        is_new = first["health"] == "ok" and first["file"] == own_file
        return (first, sister) if is_new and expected.items() <= sister.items() else None

    own_file = doctor(cluster, "--json").json()["this_host"]["file"]
    return wait_for(f"the sister to report {expected}", rows)


def reason_in_nodes(cluster):
    return cluster.first.cpusetctl("nodes --json", user=USER).json()["nodes"][1]["reason"]


@ALSO_UNDER_OPENPBS
def test_a_section_makes_a_kind_of_node_and_an_edited_file_makes_a_finding(cluster):
    push(cluster, for_sister='mode = "observe"\n')

    first, sister = reported(cluster, mode="observe", health="ok", file_differs=False)

    release = cluster.first.cpusetctl("--version").stdout.split()[1]
    assert (first["release"], sister["release"], first["mode"]) == (release, release, "exact")
    assert first["settings"] != sister["settings"]
    for user in "root", USER:
        result = doctor(cluster, user=user)
        assert result.status == 0 and re.search(rf"\n1 +{release} +observe .* ok +{SISTER}\n", result.stdout)

    push(cluster, [SISTER], top="history = false")

    reported(cluster, mode="exact", health="ok", file_differs=True)
    result = doctor(cluster)
    assert result.status == 1 and f"differs: {SISTER}: settings file " in result.stdout


@ALSO_UNDER_OPENPBS
def test_a_node_with_invalid_settings_is_named_until_it_is_mended(cluster):
    push(cluster)
    push(cluster, [SISTER], top='mdoe = "align"')

    reported(cluster, health="fault", reason="the settings are invalid")

    result = doctor(cluster)
    assert result.status == 1 and f"fault: {SISTER}: the settings are invalid\n" in result.stdout
    push(cluster)
    reported(cluster, health="ok", reason=None)
    assert doctor(cluster).status == 0


@REAL
@ALSO_UNDER_OPENPBS
def test_nodes_gives_the_health_checks_reason_and_the_admins(cluster):
    reason = "reserved_memory leaves nothing for jobs"
    push(cluster, for_sister='reserved_memory = "1tb"\n')
    if not cluster.guest.machine.openpbs:
        cluster.qmgr("set server down_on_error=true")

    reported(cluster, health="fault", reason=reason, set_aside=False)

    assert reason_in_nodes(cluster) == reason
    assert re.search(f"{SISTER} .* {reason}\n", cluster.first.cpusetctl("nodes", user=USER).stdout)

    push(cluster)
    reported(cluster, health="ok")
    wait_for("the node to be back", lambda: reason_in_nodes(cluster) is None)
    note, back = ("-C", "-r") if cluster.guest.machine.openpbs else ("-N", "-c")
    cluster.client(f"pbsnodes -o {note} 'new disk' {SISTER}")
    try:
        assert reason_in_nodes(cluster) == "an admin has taken it offline (new disk)"
        result = doctor(cluster)
        assert result.status == 0 and f"offline: {SISTER}: an admin has" in result.stdout
    finally:
        cluster.client(f"pbsnodes {back} {note} '' {SISTER}")


def test_a_node_that_was_never_set_up_is_named(bare_cluster):
    push(bare_cluster)
    bare_cluster.first.setup()

    reported(bare_cluster, health="not-set-up", release=None)

    result = doctor(bare_cluster)
    assert result.status == 1 and f"not-set-up: {SISTER}: " in result.stdout


@UNDER_OPENPBS[0]
def test_an_openpbs_node_that_can_take_no_job_or_has_lost_its_mom_is_named(cluster):
    push(cluster)
    size = f"set node {SISTER} resources_available.ncpus="
    cluster.qmgr(f"{size}0")
    try:
        reported(cluster, health="fault", reason="it can take no job: the server has ncpus=0 for it")
        assert reason_in_nodes(cluster) == "the server has ncpus=0 for it"
    finally:
        cluster.qmgr(f"{size}{cluster.guest.machine.cpus}")

    with cluster.without_mom(cluster.sister):
        wait_for("the node to be down", lambda: reason_in_nodes(cluster))
        result = doctor(cluster)

    assert result.status == 1 and f"down: {SISTER}: the server doesn't hear from its mom\n" in result.stdout
