"""File systems on loop devices, which have file cache and can be made to hang."""

from collections.abc import Iterator
from contextlib import contextmanager

from .guest import Guest, wait_for


@contextmanager
def ext4(guest: Guest, mount: str, image: str = "/tmp/disk.img") -> Iterator[str]:
    """An empty one of 2 GB, in which anyone can write. Yields its mount point."""
    guest.load_modules("disk")
    options = "-q -b 4096 -N 64 -O ^has_journal,^resize_inode -E nodiscard"
    guest.run(f"truncate -s 2G {image} && mkfs.ext4 {options} {image} && mkdir -p {mount}")
    guest.run(f"mount -o loop,noinit_itable {image} {mount} && chmod 1777 {mount}")
    try:
        yield mount
    finally:
        wait_for("the disk to be free", lambda: guest.run(f"umount {mount}", check=False).status == 0)
        guest.remove(image)


@contextmanager
def frozen(guest: Guest, mount: str) -> Iterator[None]:
    """Every write to it hangs, and no signal ends that."""
    guest.run(f"fsfreeze --freeze {mount}")
    try:
        yield
    finally:
        guest.run(f"fsfreeze --unfreeze {mount}")
