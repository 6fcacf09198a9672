"""File systems on loop devices. Unlike the guest's tmpfs, they use file cache and can be made to hang."""

from collections.abc import Iterator
from contextlib import contextmanager

from .guest import Guest, wait_for


@contextmanager
def ext4(guest: Guest, mount: str, image: str = "/tmp/disk.img") -> Iterator[str]:
    """Mounts an empty file system of 2 GB that anyone can write to, and yields its mount point."""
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
    """Makes every write to the file system hang. Not even SIGKILL ends a process that waits there."""
    guest.run(f"fsfreeze --freeze {mount}")
    try:
        yield
    finally:
        guest.run(f"fsfreeze --unfreeze {mount}")
