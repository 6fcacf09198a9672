"""The files that NVIDIA's driver makes for its GPUs, with no driver behind them.

Opening a GPU therefore always fails: with ENXIO if the job may use that GPU, and with EPERM if it may not.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from .guest import FIRST, SISTER, Guest

DRIVER = "/proc/driver/nvidia"
COUNT = 3
# A shell command that prints the minor number of each device that it may open. 255 is the control device.
OPENABLE = (
    "for minor in 0 1 2 255; do"
    " busybox cat /dev/nvidia$minor 2>&1 | busybox grep -q 'No such device' && echo $minor; done; true"
)


def _address(minor: int) -> str:
    return f"0000:c{9 - minor}:00.0"


def make_device_nodes(guest: Guest) -> None:
    guest.run("for minor in 0 1 2 255; do busybox mknod -m 666 /dev/nvidia$minor c 195 $minor; done")


@contextmanager
def nvidia_gpus(guest: Guest) -> Iterator[None]:
    """Gives both hosts COUNT GPUs. Their order on the PCI bus is the reverse of their minor numbers."""
    for host in FIRST, SISTER:
        guest.run("busybox mount -t tmpfs -o mode=755 none /proc/driver", host=host)
        for minor in range(COUNT):
            directory = f"{DRIVER}/gpus/{_address(minor)}"
            guest.run(f"busybox mkdir -p {directory}", host=host)
            guest.write(f"{directory}/information", f"Model: \t none\nDevice Minor: \t {minor}\n", host=host)
    make_device_nodes(guest)
    try:
        yield
    finally:
        guest.remove("/dev/nvidia*")
        for host in SISTER, FIRST:
            guest.run("busybox umount /proc/driver", host=host, check=host == FIRST)


@contextmanager
def on_numa_nodes(guest: Guest, *nodes: int) -> Iterator[None]:
    """Gives each of the first host's GPUs a NUMA node, in the order of their minor numbers."""
    devices = "/sys/bus/pci/devices"
    places = [f"{devices}/{_address(minor)}" for minor in range(COUNT)]
    guest.run(f"busybox mount -t tmpfs -o mode=755 none {devices} && busybox mkdir {' '.join(places)}")
    for place, node in zip(places, nodes, strict=True):
        guest.write(f"{place}/numa_node", f"{node}\n")
    try:
        yield
    finally:
        guest.run(f"busybox umount {devices}")
