"""`hide_gpus` on each hierarchy, with `create` and the starter and no PBS."""

import re

import pytest

from harness.by_hand import STARTER, in_job, touch
from harness.gpus import OPENABLE, make_device_nodes
from harness.guest import USER
from harness.machine import V1_UNDER_SYSTEMD
from harness.node import TICKETS
from marks import ALSO_ON_AN_OLD_KERNEL, ALSO_ON_ARM, SLOW, also_on_other_systems

pytestmark = pytest.mark.guests("v1", "v2", "v2-systemd")

# Two on the second NUMA node, and one on the first.
VIRTIO_GPUS = (
    *("-device", "pxb,id=far,bus=pci.0,bus_nr=0x40,numa_node=1"),
    *("-device", "pxb,id=near,bus=pci.0,bus_nr=0x60,numa_node=0"),
    *("-device", "virtio-gpu-pci,bus=far,addr=1", "-device", "virtio-gpu-pci,bus=far,addr=2"),
    *("-device", "virtio-gpu-pci,bus=near,addr=1"),
)


@pytest.fixture
def hiding(node, driver, create):
    node.configure(hide_gpus=True, pbs_bin="/vm/none")
    return create


def run_in(node, number, command, user=USER):
    node.guest.write("/vm/command", command)
    return node.run(f"PBS_JOBID={number}.s {STARTER} sh /vm/command", user=user).stdout


def openable(node, number):
    return run_in(node, number, OPENABLE).split()


@ALSO_ON_ARM
@ALSO_ON_AN_OLD_KERNEL
@also_on_other_systems
def test_a_job_opens_its_own_gpus_and_all_other_devices(node, guest, hiding):
    guest.remove("/dev/nvidia*")
    assert hiding(1, "--gpus 0,2").stdout.endswith("gpus 0,2\n")
    hiding(2)
    make_device_nodes(guest)
    hiding(1, "--gpus 0,2")
    if guest.glob("/run/systemd/system"):
        guest.run("systemctl daemon-reload")

    assert [openable(node, number) for number in (1, 2)] == [["0", "2", "255"], ["255"]]
    assert "Operation not permitted" in in_job(node, 1, "cat /dev/nvidia1").stderr
    assert node.run(OPENABLE, user=USER).stdout.split() == ["0", "1", "2", "255"]
    show = "head -c1 /dev/zero >/dev/null && "
    show += 'echo "$CUDA_VISIBLE_DEVICES/${ROCR_VISIBLE_DEVICES-unset}/${ZE_AFFINITY_MASK-unset}"'
    assert [run_in(node, number, show) for number in (1, 2)] == ["0,1/unset/unset\n", "/unset/unset\n"]
    assert node.shown("1")["gpus"] == "0,2" and "//0_2;2:2/0-1//;" in node.cpusetctl("report").stdout
    assert "here already" in hiding(1, "--gpus 1", check=False).stderr
    node.cpusetctl("destroy 1")
    assert node.history()[0]["gpus"] == "0,2"


@pytest.mark.guests("v1", cores=2, kernel_args=V1_UNDER_SYSTEMD)
def test_on_v1_under_systemd_limits_and_counters_outlast_a_reload(node, guest, hiding):
    node.configure(hide_gpus=True, limit_memory=True, pbs_bin="/vm/none")
    hiding(1, "--gpus 1 --mem 40mb")

    guest.run("systemctl daemon-reload")

    assert openable(node, 1) == ["1", "255"] and in_job(node, 1, touch(60)).status != 0
    assert node.shown("1")["cpu_seconds"] > 0


def test_with_the_setting_off_a_job_sees_all_and_gets_no_variable(node, hiding):
    node.configure(pbs_bin="/vm/none")
    hiding(1, "--gpus 1")

    seen = run_in(node, 1, f"{OPENABLE}; echo ${{CUDA_VISIBLE_DEVICES-unset}}")
    assert seen.split()[-3:] == ["2", "255", "unset"]
    assert node.shown("1")["gpus"] == "1" and openable(node, 1)[:2] == ["0", "1"]


@pytest.mark.guests("v1", "v2")
def test_a_container_in_the_job_gets_rules_of_its_own_and_no_more_gpus(node, guest, hiding):
    hiding(1, "--gpus 1")
    hiding(1)
    job = f"{node.parent_in('devices')}/1.s"
    inner = f"{job}/inner"
    guest.run(f"mkdir {inner}")
    if guest.kind.v1:
        guest.write(f"{inner}/devices.deny", "a")
        for rule in "c *:* m", "c 1:3 rwm", "c 195:1 rwm":
            guest.write(f"{inner}/devices.allow", rule)
    else:
        assert len(guest.run(f"bpftool cgroup show {job}").stdout.splitlines()) == 2
        # Another job's program serves as the container's.
        hiding(2, "--gpus 0-1")
        program = guest.run(f"bpftool cgroup show {node.parent_cpuset}/2.s").stdout.splitlines()[1].split()[0]
        guest.run(f"bpftool cgroup attach {inner} device id {program}")

    make_node = "mknod /tmp/node c 195 0 && rm /tmp/node"
    inside = guest.run(f"echo $$ >{inner}/cgroup.procs; {make_node} && {OPENABLE}")

    assert inside.stdout.split() == (["1"] if guest.kind.v1 else ["1", "255"])
    node.run("cpusetctl destroy 1; cpusetctl destroy 2")
    assert guest.glob(job) == []


@pytest.mark.guests("v1", "v2")
def test_the_capabilities_are_in_effect_only_for_the_rule_and_then_gone(node, guest, hiding):
    command = f"cpusetctl create 1.s --exec-host tg036/1 --user {USER}"
    guest.run(f"strace -o /tmp/trace -e trace=capset,symlink {command}")

    before_ticket = guest.read("/tmp/trace").partition(f"{TICKETS}/")[0]
    sets = re.findall(r"effective=(\S+), permitted=(\S+),", before_ticket)
    has_it = [tuple("CAP_SYS_ADMIN" in each for each in pair) for pair in sets]
    assert has_it[-3:] == [(True, True), (False, True), (False, False)]


@pytest.mark.guests("v2")
def test_a_gpu_that_is_missing_is_refused_and_so_is_a_kernel_without_bpf(node, guest, hiding):
    assert "there is no GPU 7, only 0-2" in hiding(1, "--gpus 7", check=False).stderr
    assert node.checks()["hiding GPUs"]["status"] == "ok"

    without_bpf = "strace -o /dev/null -e trace=bpf -e inject=bpf:error=ENOSYS cpusetctl"
    refusal = guest.run(f"{without_bpf} create 1.s --exec-host tg036/1 --user {USER}", check=False)

    assert refusal.status == 3 and "other GPUs can't be hidden" in refusal.stderr
    assert "CONFIG_CGROUP_BPF" in guest.run(f"{without_bpf} doctor", check=False).stdout
    assert node.cpusets() == node.records() == []


@pytest.mark.guests("legacy")
def test_without_the_controller_no_job_starts(node, hiding):
    assert "no devices controller" in hiding(1, check=False).stderr
    assert "mount -t cgroup -o devices" in node.faults()["hiding GPUs"]
    assert node.cpusetctl("health", check=False).status == 1 and node.cpusets() == []


@SLOW
@pytest.mark.guests("v1", "v2-systemd", cores=2, qemu_args=VIRTIO_GPUS)
def test_render_nodes_are_hidden_even_those_of_a_driver_that_comes_later(node, guest, create):
    node.configure(hide_gpus=True, pbs_bin="/vm/none")
    create(0)
    guest.load_modules("gpu")
    guest.run("chmod 666 /dev/dri/*D* /dev/dri/card*")
    create(1, "--gpus 2")

    opened = "for at in /dev/dri/*; do true 2>/dev/null <$at && readlink -f /sys/class/drm/${at##*/}; done"
    own, early = (run_in(node, number, f"{opened}; true").split() for number in (1, 0))

    assert early == [] and len(own) == 2 and all("pci0000:60" in path for path in own), own
