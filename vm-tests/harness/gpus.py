"""The files that NVIDIA's driver makes for its GPUs, with no driver behind them.

Opening a GPU therefore always fails: with ENXIO if the job may use that GPU, and with EPERM if it may not.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from .guest import FIRST, SISTER, Guest

DRIVER = "/proc/driver/nvidia"
COUNT = 3
# A shell command that prints the minor number of each device that it may open. 255 is the control device.
OPENABLE = (
    "for minor in 0 1 2 255; do"
    " busybox cat /dev/nvidia$minor 2>&1 | busybox grep -q 'No such device' && echo $minor; done; true"
)


SMI, ANSWERS = "/usr/bin/nvidia-smi", "/vm/smi"
# No driver of the guest's has this major number.
CAPS_MAJOR = 511


def address(minor: int) -> str:
    return f"0000:c{9 - minor}:00.0"


def uuid(minor: int) -> str:
    return f"GPU-5d5ba0d6-d33d-2b2c-524d-9e3d8d2b8a7{minor}"


def instance_uuid(minor: int, gi: int, ci: int) -> str:
    return f"MIG-c6d4f1ef-42e4-5de3-91c7-45d71c87e{minor}{gi}{ci}"


def cap(minor: int, gi: int, ci: int | None = None) -> int:
    """The minor number of a GPU instance's device, or of a compute instance's. Each GPU has 15 and 15 * 8."""
    return 3 + minor * 135 + gi * 9 + (0 if ci is None else 1 + ci)


def can_open(*devices: str) -> str:
    """A shell command that prints those of the `devices` in /dev that it may open."""
    return (
        f"for device in {' '.join(devices)}; do"
        " busybox cat /dev/$device 2>&1 | busybox grep -q 'No such device' && echo $device; done; true"
    )


@dataclass
class Card:
    """What the driver and `nvidia-smi` say about one GPU, which has 40,960 MiB."""

    is_excluded: bool = False
    # The ids of each GPU instance and compute instance. An empty list is MIG mode without instances.
    instances: list[tuple[int, int]] | None = None
    percent: int = 0
    mebibytes: int = 0
    watts: float = 50


@dataclass
class Driver:
    """The GPUs of both hosts. Change `cards`, and call `show`."""

    guest: Guest
    cards: list[Card] = field(default_factory=lambda: [Card() for _ in range(COUNT)])

    def show(self) -> None:
        self._answer()
        names = [(f"gpu{minor}/gi{gi}", minor, gi) for minor in range(COUNT) for gi in range(15)]
        minors = "config 1\nmonitor 2\n"
        for name, minor, gi in names:
            minors += f"{name}/access {cap(minor, gi)}\n"
            minors += "".join(f"{name}/ci{ci}/access {cap(minor, gi, ci)}\n" for ci in range(8))
        directories = [f"{DRIVER}-caps"]
        for minor, card in enumerate(self.cards):
            mig = f"{DRIVER}/capabilities/gpu{minor}/mig"
            directories += [f"{DRIVER}/gpus/{address(minor)}", mig]
            directories += [f"{mig}/gi{gi}/ci{ci}" for gi, ci in card.instances or []]
        for host in FIRST, SISTER:
            self.guest.run(
                f"busybox rm -rf {DRIVER}/capabilities; busybox mkdir -p {' '.join(directories)}", host=host
            )
            self.guest.write(f"{DRIVER}-caps/mig-minors", minors, host=host)
            for minor, card in enumerate(self.cards):
                self.guest.write(
                    f"{DRIVER}/gpus/{address(minor)}/information",
                    f"Model: \t\t none\nGPU UUID: \t {uuid(minor)}\nDevice Minor: \t {minor}\n"
                    f"GPU Excluded:\t {'Yes' if card.is_excluded else 'No'}\n",
                    host=host,
                )

    def make_cap_nodes(self, *minors: int) -> list[str]:
        """Returns the nodes' names in /dev."""
        names = [f"nvidia-caps/nvidia-cap{minor}" for minor in minors]
        nodes = [
            f"busybox mknod -m 444 /dev/{n} c {CAPS_MAJOR} {m}" for n, m in zip(names, minors, strict=True)
        ]
        self.guest.run(" && ".join(["mkdir -p /dev/nvidia-caps", *nodes]))
        return names

    def calls(self) -> int:
        return len((self.guest.read(f"{ANSWERS}/calls") or "").splitlines())

    def _answer(self) -> None:
        table = listing = gpus = ""
        # nvidia-smi goes by the order on the bus.
        served = [
            (minor, card) for minor, card in reversed(list(enumerate(self.cards))) if not card.is_excluded
        ]
        for index, (minor, card) in enumerate(served):
            mode, busy = ("Disabled", card.percent) if card.instances is None else ("Enabled", "[N/A]")
            table += f"0000{address(minor).upper()}, {uuid(minor)}, {mode}, {busy}, {card.mebibytes}, 40960, "
            table += f"{card.watts:.2f}\n"
            listing += f"GPU {index}: NVIDIA A100-SXM4-40GB (UUID: {uuid(minor)})\n"
            devices = ""
            for number, (gi, ci) in enumerate(card.instances or []):
                listing += f"  MIG 1g.5gb      Device  {number}: (UUID: {instance_uuid(minor, gi, ci)})\n"
                devices += (
                    f"<mig_device>\n<index>{number}</index>\n<gpu_instance_id>{gi}</gpu_instance_id>\n"
                    f"<compute_instance_id>{ci}</compute_instance_id>\n"
                    "<fb_memory_usage>\n<total>4864 MiB</total>\n"
                    f"<used>{gi * 100} MiB</used>\n</fb_memory_usage>\n</mig_device>\n"
                )
            gpu = f'<gpu id="0000{address(minor).upper()}"><mig_devices>\n{devices}</mig_devices>\n'
            gpu += f"<uuid>{uuid(minor)}</uuid><minor_number>{minor}</minor_number></gpu>"
            self.guest.write(f"{ANSWERS}/{address(minor)}.xml", f"<nvidia_smi_log>{gpu}</nvidia_smi_log>\n")
            gpus += gpu
        self.guest.write(f"{ANSWERS}/all.xml", f"<nvidia_smi_log>{gpus}</nvidia_smi_log>\n")
        self.guest.write(f"{ANSWERS}/table", table)
        self.guest.write(f"{ANSWERS}/list", listing)


def make_device_nodes(guest: Guest) -> None:
    guest.run("for minor in 0 1 2 255; do busybox mknod -m 666 /dev/nvidia$minor c 195 $minor; done")


@contextmanager
def nvidia_gpus(guest: Guest) -> Iterator[Driver]:
    """Gives both hosts COUNT GPUs. Their order on the PCI bus is the reverse of their minor numbers."""
    guest.run(f"busybox mkdir -p {ANSWERS}")
    guest.write(f"{ANSWERS}/devices", f"{guest.read('/proc/devices')}{CAPS_MAJOR} nvidia-caps\n")
    guest.write(SMI, (Path(__file__).parents[1] / "guest/nvidia-smi").read_text(), mode=0o755)
    for host in FIRST, SISTER:
        guest.run("busybox mount -t tmpfs -o mode=755 none /proc/driver", host=host)
        guest.run(f"busybox mount --bind {ANSWERS}/devices /proc/devices", host=host)
    driver = Driver(guest)
    driver.show()
    make_device_nodes(guest)
    try:
        yield driver
    finally:
        for host in SISTER, FIRST:
            guest.run("busybox umount /proc/driver /proc/devices", host=host, check=host == FIRST)
            guest.remove("/run/cpusetctl/gpus.json", host=host)
        guest.remove("/dev/nvidia*", SMI, ANSWERS)


@contextmanager
def on_numa_nodes(guest: Guest, *nodes: int) -> Iterator[None]:
    """Gives each of the first host's GPUs a NUMA node, in the order of their minor numbers."""
    devices = "/sys/bus/pci/devices"
    places = [f"{devices}/{address(minor)}" for minor in range(COUNT)]
    guest.run(f"busybox mount -t tmpfs -o mode=755 none {devices} && busybox mkdir {' '.join(places)}")
    for place, node in zip(places, nodes, strict=True):
        guest.write(f"{place}/numa_node", f"{node}\n")
    try:
        yield
    finally:
        guest.run(f"busybox umount {devices}")
