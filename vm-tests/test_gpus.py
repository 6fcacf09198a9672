"""`hide_gpus` under a real mom."""

import pytest

from harness.gpus import COUNT, OPENABLE
from harness.guest import OTHER_USER, SISTER, wait_for
from harness.node import record_path
from harness.testbed import ANY_KIND
from marks import ALSO_UNDER_OPENPBS, REAL

# Torque can't take a node's last GPU away, so these have guests that no other test gets.
pytestmark = [pytest.mark.guests(*ANY_KIND, cores=4), REAL]

TELL = f'{OPENABLE}; echo "=$CUDA_VISIBLE_DEVICES"'


def gpus(node, job):
    """As `show` has them, one by one."""
    first, _, last = node.shown(job.id)["gpus"].partition("-")
    return [str(number) for number in range(int(first), int(last or first) + 1)]


@ALSO_UNDER_OPENPBS
def test_script_tasks_and_sisters_open_what_the_server_shows_and_count_it_from_0(gpu_cluster):
    one = gpu_cluster.start(gpu_cluster.with_gpus("tg036:ppn=1+tg037:ppn=1", 1), user=OTHER_USER)
    two = gpu_cluster.start(gpu_cluster.with_gpus("tg036:ppn=1+tg037:ppn=1", 2), "-v", "OWN=a b")
    none = gpu_cluster.start("tg036:ppn=1")

    for node in gpu_cluster.nodes:
        assert sorted(gpus(node, one) + gpus(node, two)) == ["0", "1", "2"]
        assert two.task(TELL, node.name).split() == [*gpus(node, two), "255", "=0,1"]
    assert one.run(TELL).stdout.split() == [*gpus(gpu_cluster.first, one), "255", "=0"]
    assert none.run(TELL).stdout.split() == ["255", "="] and two.run("echo $OWN").stdout == "a b\n"
    if gpu_cluster.guest.machine.openpbs:
        wait_for("the sister's", lambda: SISTER in gpu_cluster.qstat(two).get("resources_used.gpuset", ""))
    for node in gpu_cluster.nodes:
        # The hosts share their pids, so each takes the other's processes for escaped.
        audit = node.cpusetctl("audit --json", check=False).json()
        assert audit["checked"] >= 2 and {finding["kind"] for finding in audit["findings"]} <= {"escaped"}
        assert node.checks()["GPUs"]["status"] == "ok"
    free = [each["free_gpus"] for each in gpu_cluster.first.cpusetctl("nodes --json").json()["nodes"]]
    # This OpenPBS's scheduler isn't set to count them.
    assert free == [COUNT if gpu_cluster.guest.machine.openpbs else 0] * 2
    expected = gpu_cluster.sister.shown(two.id)["gpus"]
    gpu_cluster.finish(two)
    assert wait_for("the sister's line", gpu_cluster.sister.history)[0]["gpus"] == expected


@ALSO_UNDER_OPENPBS
def test_audit_finds_a_rule_that_is_gone_and_reconcile_sets_it_again(gpu_cluster, guest):
    node, job = gpu_cluster.first, gpu_cluster.start(gpu_cluster.with_gpus("tg036:ppn=1", 1))
    [own], cgroup = gpus(node, job), f"{node.parent_in('devices')}/{job.id}"
    gpu_cluster.wait_for_session(job)
    for is_record_lost in False, True:
        if is_record_lost:
            guest.remove(record_path(job.id))
            node.cpusetctl("reconcile")
        if guest.kind.v1:
            guest.write(f"{cgroup}/devices.allow", "a")
        else:
            program = guest.run(f"bpftool cgroup show {cgroup}").stdout.splitlines()[1].split()[0]
            guest.run(f"bpftool cgroup detach {cgroup} device id {program}")

        assert f"GPUs: server {own}, kernel 0-2" in node.cpusetctl("audit", check=False).stdout
        node.cpusetctl("reconcile")
        assert job.run(OPENABLE).stdout.split() == [own, "255"]


def test_a_node_that_may_not_read_the_job_goes_by_the_gpu_file_or_refuses(gpu_cluster, guest):
    gpu_cluster.permit("none")
    job = gpu_cluster.start("tg037:ppn=1:gpus=2")
    assert job.run(TELL).stdout.split() == [*gpus(gpu_cluster.sister, job), "255", "=0,1"]
    assert gpu_cluster.start("tg036:ppn=1+tg037:ppn=1").task(TELL, SISTER).split() == ["255", "="]

    assert not gpu_cluster.try_run(gpu_cluster.submit("tg036:ppn=1:gpus=1+tg037:ppn=1:gpus=1"))
    assert "its GPUs are unknown" in guest.syslog()
    assert "a job with GPUs" in gpu_cluster.sister.checks()["permission"]["detail"]
