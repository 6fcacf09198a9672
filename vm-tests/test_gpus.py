"""`hide_gpus` under real Torque. test_openpbs_gpus.py runs most of these under OpenPBS."""

import pytest

from harness.gpus import COUNT, OPENABLE, nvidia_gpus
from harness.guest import OTHER_USER, SISTER, wait_for
from harness.testbed import ANY_KIND
from marks import REAL
from test_doctor import checks

# Torque can't take a node's last GPU away, so these have guests that no other test gets.
pytestmark = [pytest.mark.guests(*ANY_KIND, cores=4), REAL]

TELL = f'{OPENABLE}; echo "=$CUDA_VISIBLE_DEVICES"'


@pytest.fixture
def hiding(cluster, guest):
    for node in cluster.nodes:
        node.configure(hide_gpus=True)
    cluster.count_gpus(COUNT)
    with nvidia_gpus(guest):
        yield cluster
        cluster.drain()
    if guest.machine.openpbs:
        cluster.count_gpus(0)


def gpus(node, job):
    """As `show` has them, one by one."""
    first, _, last = node.shown(job.id)["gpus"].partition("-")
    return [str(number) for number in range(int(first), int(last or first) + 1)]


def test_script_tasks_and_sisters_open_what_the_server_shows_and_count_it_from_0(hiding):
    one = hiding.start(hiding.with_gpus("tg036:ppn=1+tg037:ppn=1", 1), user=OTHER_USER)
    two = hiding.start(hiding.with_gpus("tg036:ppn=1+tg037:ppn=1", 2), "-v", "OWN=a b")
    none = hiding.start("tg036:ppn=1")

    for node in hiding.nodes:
        assert sorted(gpus(node, one) + gpus(node, two)) == ["0", "1", "2"]
        assert two.task(TELL, node.name).split() == [*gpus(node, two), "255", "=0,1"]
    assert one.run(TELL).stdout.split() == [*gpus(hiding.first, one), "255", "=0"]
    assert none.run(TELL).stdout.split() == ["255", "="] and two.run("echo $OWN").stdout == "a b\n"
    if hiding.guest.machine.openpbs:
        wait_for("the sister's", lambda: SISTER in hiding.qstat(two).get("resources_used.gpuset", ""))
    for node in hiding.nodes:
        # The hosts share their pids, so each takes the other's processes for escaped.
        audit = node.cpusetctl("audit --json", check=False).json()
        assert audit["checked"] >= 2 and {finding["kind"] for finding in audit["findings"]} <= {"escaped"}
        assert checks(node)["GPUs"]["status"] == "ok"
    free = [each["free_gpus"] for each in hiding.first.cpusetctl("nodes --json").json()["nodes"]]
    # This OpenPBS's scheduler isn't set to count them.
    assert free == [COUNT if hiding.guest.machine.openpbs else 0] * 2
    expected = hiding.sister.shown(two.id)["gpus"]
    hiding.finish(two)
    assert wait_for("the sister's line", hiding.sister.history)[0]["gpus"] == expected


def test_audit_finds_a_rule_that_is_gone_and_reconcile_sets_it_again(hiding, guest):
    node, job = hiding.first, hiding.start(hiding.with_gpus("tg036:ppn=1", 1))
    [own], cgroup = gpus(node, job), f"{node.parent_in('devices')}/{job.id}"
    hiding.wait_for_session(job)
    for is_record_lost in False, True:
        if is_record_lost:
            guest.remove(f"/run/cpusetctl/jobs/{job.id}.json")
            node.cpusetctl("reconcile")
        if guest.kind.v1:
            guest.write(f"{cgroup}/devices.allow", "a")
        else:
            program = guest.run(f"bpftool cgroup show {cgroup}").stdout.splitlines()[1].split()[0]
            guest.run(f"bpftool cgroup detach {cgroup} device id {program}")

        assert f"GPUs: server {own}, kernel 0-2" in node.cpusetctl("audit", check=False).stdout
        node.cpusetctl("reconcile")
        assert job.run(OPENABLE).stdout.split() == [own, "255"]


def test_a_node_that_may_not_read_the_job_goes_by_the_gpu_file_or_refuses(hiding, guest):
    hiding.permit("none")
    job = hiding.start("tg037:ppn=1:gpus=2")
    assert job.run(TELL).stdout.split() == [*gpus(hiding.sister, job), "255", "=0,1"]
    assert hiding.start("tg036:ppn=1+tg037:ppn=1").task(TELL, SISTER).split() == ["255", "="]

    assert not hiding.try_run(hiding.submit("tg036:ppn=1:gpus=1+tg037:ppn=1:gpus=1"))
    assert "its GPUs are unknown" in guest.syslog()
