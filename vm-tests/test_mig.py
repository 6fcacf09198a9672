"""MIG instances, and GPUs that can't work. The driver's files and `nvidia-smi` are stand-ins."""

import pytest

from harness.by_hand import STARTER
from harness.gpus import ANSWERS, SMI, address, can_open, cap, instance_uuid, uuid
from harness.guest import OTHER_USER, SISTER, USER, wait_for
from harness.testbed import ANY_KIND
from marks import ALSO_UNDER_OPENPBS, REAL

BY_HAND = pytest.mark.guests("v1", "v2", "v2-systemd")
# Torque can't take a node's last GPU away, so these share the guests of test_gpus.py.
UNDER_A_MOM = pytest.mark.guests(*ANY_KIND, cores=4)
CARDS = "nvidia0", "nvidia1", "nvidia2"


@pytest.fixture
def hiding(node, driver, create):
    node.configure(hide_gpus=True, pbs_bin="/vm/none")
    return create


def seen_by(node, number, devices):
    """The devices that the job can open, and its variable."""
    node.guest.write("/vm/command", f'{can_open(*devices)}; echo "=$CUDA_VISIBLE_DEVICES"')
    return node.run(f"PBS_JOBID={number}.s {STARTER} sh /vm/command", user=USER).stdout.split()


@BY_HAND
def test_a_job_opens_its_own_instance_and_no_other_that_is_there_or_comes_later(node, driver, hiding):
    driver.cards[0].instances, driver.cards[2].instances = [(2, 0), (1, 0), (1, 1)], [(5, 0)]
    driver.show()
    gi1, ci10, ci11, gi2, ci20, gi5, ci50, later = driver.make_cap_nodes(
        *(
            cap(0, 1),
            cap(0, 1, 0),
            cap(0, 1, 1),
            cap(0, 2),
            cap(0, 2, 0),
            cap(2, 5),
            cap(2, 5, 0),
            cap(0, 9, 0),
        )
    )
    devices = *CARDS, gi1, ci10, ci11, gi2, ci20, gi5, ci50, later
    for number, gpus in enumerate(["1", "3", "2,4", None]):
        hiding(number, f"--gpus {gpus}" if gpus else "")

    assert seen_by(node, 0, devices) == ["nvidia0", gi1, ci11, f"={instance_uuid(0, 1, 1)}"]
    assert seen_by(node, 1, devices[:-1]) == ["nvidia1", "=0"]
    both = f"={instance_uuid(0, 2, 0)},{instance_uuid(2, 5, 0)}"
    assert seen_by(node, 2, devices) == ["nvidia0", "nvidia2", gi2, ci20, gi5, ci50, both]
    assert seen_by(node, 3, devices[:-1]) == ["="]
    assert [node.shown(f"{number}.s")["gpus"] for number in range(4)] == ["1", "3", "2,4", ""]
    assert node.shown("1.s")["gpu_uuids"] == [uuid(1)]
    assert driver.calls() == 4, "only the first start asks"
    ranks = [f"cpusetctl bind --rank {rank} --of 2 printenv CUDA_VISIBLE_DEVICES" for rank in (0, 1)]
    node.guest.write("/vm/command", "; ".join(ranks))
    dealt = node.run(f"PBS_JOBID=2.s {STARTER} sh /vm/command", user=USER).stdout.split()
    assert sorted(dealt) == both[1:].split(",")


@BY_HAND
def test_a_gpu_keeps_its_number_while_an_idle_one_is_split(node, driver, hiding):
    hiding(0, "--gpus 1")
    driver.cards[0].instances = [(1, 0), (2, 0)]
    driver.show()
    hiding(1, "--gpus 3")
    hiding(2, "--gpus 2")

    assert [seen_by(node, number, CARDS)[0] for number in range(3)] == ["nvidia1", "nvidia2", "nvidia0"]
    assert [node.shown(f"{number}.s")["gpus"] for number in range(3)] == ["1", "3", "2"]


@BY_HAND
def test_a_gpu_that_cant_work_is_left_out_and_doctor_has_its_cure(node, driver, hiding):
    driver.cards[0].is_excluded, driver.cards[1].instances = True, []
    driver.show()
    hiding(0, "--gpus 0")
    refusal = hiding(1, "--gpus 1", check=False).stderr
    doctor = node.cpusetctl("doctor", check=False).stdout

    assert seen_by(node, 0, CARDS) == ["nvidia2", "=0"]
    assert f"only 0; the GPU at {address(1)} is in MIG mode" in refusal
    assert f"excludes the GPU at {address(0)}" in doctor and "NVreg_ExcludedGpus" in doctor
    assert f"nvidia-smi -i {address(1)} -mig 0" in doctor and "-cgi" in doctor


@pytest.mark.guests("v2")
@pytest.mark.parametrize("fault", ["hangs", "is missing"])
def test_an_nvidia_smi_that_fails_costs_no_job_and_not_the_nodes_health(node, guest, driver, hiding, fault):
    node.configure(hide_gpus=True, gpu_usage=True, pbs_bin="/vm/none")
    driver.cards[0].instances = [(1, 0), (2, 0)]
    driver.show()
    guest.run(f"touch {ANSWERS}/hangs" if fault == "hangs" else f"mv {SMI} {SMI}.away")
    hiding(0, "--gpus 1")
    hiding(1, "--gpus 2")

    assert driver.calls() == (fault == "hangs"), "only the first start waits"
    assert seen_by(node, 0, CARDS) == ["nvidia0", "=0"]
    assert [node.health() for _ in range(3)] == ["OK\n"] * 3
    assert driver.calls() <= 2, "no survey starts beside one that hangs"
    assert node.shown("0.s")["gpu_samples"] is None and node.checks()["nvidia-smi"]["status"] == "advice"

    guest.run(f"rm -f {ANSWERS}/hangs; mv {SMI}.away {SMI}; pkill -fx 'sleep 987'", check=False)
    wait_for("a sample", lambda: node.health() and node.shown("0.s")["gpu_samples"])
    assert node.shown("0.s")["gpu_memory_peak"] == 200 << 20 and "nvidia-smi" not in node.checks()


@pytest.mark.guests("v2")
def test_a_gpu_in_mig_mode_stays_left_out_while_nvidia_smi_fails(node, guest, driver, hiding):
    driver.cards[0].instances = []
    driver.show()
    hiding(0)
    guest.remove(SMI)
    driver.cards[2].instances = [(1, 0)]
    driver.show()

    assert "there is no GPU 2, only 0-1" in hiding(1, "--gpus 2", check=False).stderr


@pytest.mark.guests("v2")
def test_a_numa_node_that_the_firmware_gives_to_a_gpu_is_not_the_hosts_memory(node, guest, hiding):
    nodes = "/sys/devices/system/node"
    guest.run("echo 0 >/vm/has_cpu; echo 1 >/vm/has_generic_initiator; rm -f /run/cpusetctl/machine.json")
    for name in "has_cpu", "has_generic_initiator":
        guest.run(f"mount --bind /vm/{name} {nodes}/{name}")
    try:
        node.configure(hide_gpus=True, limit_memory=True, pbs_bin="/vm/none")
        total = int(guest.run(f"grep MemTotal {nodes}/node0/meminfo").stdout.split()[-2])
        assert hiding(0, f"--mem {total + 1024}kb", check=False).status != 0
    finally:
        guest.run(f"umount {nodes}/has_cpu {nodes}/has_generic_initiator; rm -f /run/cpusetctl/machine.json")
    hiding(0, f"--mem {total + 1024}kb")


@REAL
@UNDER_A_MOM
@ALSO_UNDER_OPENPBS
def test_jobs_get_instances_from_the_server_on_each_host(gpu_cluster, driver):
    driver.cards[0].instances, driver.cards[1].is_excluded, driver.cards[2].instances = (
        [(1, 0), (2, 0)],
        True,
        [(1, 0)],
    )
    driver.show()
    instances = {instance_uuid(minor, gi, 0): cap(minor, gi, 0) for minor, gi in [(0, 1), (0, 2), (2, 1)]}
    devices = dict(zip(instances, driver.make_cap_nodes(*instances.values()), strict=True))
    tell = f"{can_open(*devices.values())}; echo $CUDA_VISIBLE_DEVICES"
    one = gpu_cluster.start(gpu_cluster.with_gpus("tg036:ppn=1+tg037:ppn=1", 1), user=OTHER_USER)
    two = gpu_cluster.start(gpu_cluster.with_gpus("tg036:ppn=1+tg037:ppn=1", 2))

    for node in gpu_cluster.nodes:
        its = [node.shown(job.id)["gpu_uuids"] for job in (one, two)]
        assert sorted(its[0] + its[1]) == sorted(instances)
        assert two.task(tell, node.name).split() == [*(devices[name] for name in its[1]), ",".join(its[1])]
        # The hosts share their pids.
        assert {kind for kind, _ in node.findings()} <= {"escaped"}
        assert node.checks()["GPUs"]["status"] == "ok"
    [own] = gpu_cluster.first.shown(one.id)["gpu_uuids"]
    assert one.run(tell).stdout.split() == [devices[own], own]


@REAL
@UNDER_A_MOM
@ALSO_UNDER_OPENPBS
def test_what_a_jobs_gpus_did_is_in_show_metrics_the_history_the_summary_and_qstat(
    gpu_cluster, guest, driver
):
    cluster, is_openpbs = gpu_cluster, guest.machine.openpbs
    cluster.configure(hide_gpus=True, gpu_usage=True, cuda_uuids=True, job_summary=True)
    if is_openpbs:
        cluster.first.cpusetctl("setup")
        wait_for(
            "the resources", lambda: all(n.checks()["GPU usage"]["status"] == "ok" for n in cluster.nodes)
        )
    for card in driver.cards:
        card.percent, card.mebibytes, card.watts = 30, 4096, 100
    driver.show()
    job = cluster.start(cluster.with_gpus("tg036:ppn=1+tg037:ppn=1", 2))
    uuids = cluster.first.shown(job.id)["gpu_uuids"]

    def sample_both():
        for node in reversed(cluster.nodes):
            before = node.shown(job.id)["gpu_samples"]
            wait_for("a sample", lambda n=node, b=before: n.health() and n.shown(job.id)["gpu_samples"] != b)

    assert job.run("echo $CUDA_VISIBLE_DEVICES").stdout == ",".join(uuids) + "\n" and len(uuids) == 2
    sample_both()
    for command, parts in [
        (f"show {job.id}", ["its 2 GPUs were busy 30 % of the time, held 8gb at the peak", uuids[1]]),
        ("metrics", [f'job_gpu_utilization_ratio{{jobid="{job.id}"}} 0.3\n', f'uuid="{uuids[0]}"']),
    ]:
        output = cluster.first.cpusetctl(command).stdout
        assert [part for part in parts if part not in output] == []
    if is_openpbs:
        cluster.run_periodic_hook()
        wait_for("both hosts' figures", lambda: cluster.qstat(job).get("resources_used.gpupercent") == "120")
    sample_both()
    cluster.finish(job)

    [line] = wait_for("the sister's line", cluster.sister.history)
    assert (line["gpu_utilization"], line["gpu_memory_peak"], len(line["gpu_uuids"])) == (0.3, 8 << 30, 2)
    assert line["gpu_joules"] == pytest.approx(200 * line["walltime"], abs=1)
    assert "GPUs:      its 2 GPUs were busy 30 % of the time" in wait_for("the output", job.output)
    if is_openpbs:
        figures = cluster.qstat(job)
        assert [figures[f"resources_used.{name}"] for name in ("gpupercent", "gpumemmaxpercent")] == [
            "120",
            "40",
        ]
        [total] = cluster.on_login_node(f"history --json --job {job.id}").json()["totals"]
        assert (total["gpu_utilization"], total["gpu_memory_peak"]) == (0.3, 16 << 30)
        assert (
            f"{SISTER}  " in (told := cluster.on_login_node(f"history --job {job.id}").stdout)
            and uuids[0] in told
        )


@pytest.mark.guests("v2")
def test_amds_figures_and_uuid_come_from_sysfs(node, guest, create):
    card = "/vm/pci/0000:c1:00.0"
    figures = {
        "unique_id": "a1b2c3d4e5f60718",
        "gpu_busy_percent": 80,
        "hwmon/hwmon3/power1_input": 300_000_000,
    }
    figures |= {"mem_info_vram_used": 3 << 30, "mem_info_vram_total": 64 << 30}
    guest.run(f"mkdir -p {card}/hwmon/hwmon3")
    for name, value in figures.items():
        guest.write(f"{card}/{name}", f"{value}\n")
    guest.run("mount --bind /vm/pci /sys/bus/pci/devices")
    try:
        guest.write("/etc/cpusetctl.toml", 'gpus = ["c1:00.0"]\ngpu_usage = true\npbs_bin = "/vm/none"\n')
        create(0, "--gpus 0")
        shown = wait_for("a mean", lambda: node.health() and (it := node.shown("0.s"))["gpu_joules"] and it)
    finally:
        guest.run("umount /sys/bus/pci/devices; rm -r /vm/pci")
    assert (shown["gpu_utilization"], shown["gpu_memory_peak"]) == (0.8, 3 << 30)
    assert shown["gpu_uuids"] == ["GPU-a1b2c3d4e5f60718"]
