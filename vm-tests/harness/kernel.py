"""Debian's kernels, downloaded once and unpacked under target/vm. Nothing is installed."""

import contextlib
import fcntl
import lzma
import re
import subprocess
import tarfile
import tempfile
import zlib
from pathlib import Path

from .machine import KINDS, Kind
from .paths import CACHE

# In the order of loading. A kernel that has one built in, or doesn't need it, has no such file.
MODULES = [
    *("virtio_ring", "virtio", "virtio_pci_legacy_dev", "virtio_pci_modern_dev", "virtio_pci"),
    *("virtio_console", "netfs", "fscache", "9pnet", "9pnet_virtio", "9p", "overlay", "veth"),
]
# The same, for those that a test loads when it needs them.
SPARE_MODULES = {
    "swap": ["zsmalloc", "lzo_compress", "lzo-rle", "lz4_compress", "lz4hc_compress", "zram"],
    "gpu": ["drm", "drm_kms_helper", "drm_shmem_helper", "virtio_dma_buf", "virtio-gpu"],
}
PLACES = {
    module: f"{directory}/{index:02}-{module}.ko"
    for directory, modules in {"modules": MODULES, **SPARE_MODULES}.items()
    for index, module in enumerate(modules)
}
# Another list of modules needs another download.
KERNELS = CACHE / f"{zlib.crc32(repr(PLACES).encode()):08x}"
FIRST_NEW = [6, 12]


class NoKernel(Exception):
    """This Debian offers no kernel for that kind of guest."""


def kernel_for(kind: Kind) -> Path:
    """Returns a directory with `vmlinuz`, `modules/` and one for each of SPARE_MODULES."""
    directory = KERNELS / ("kernel-new" if kind.new_kernel else "kernel-v1" if kind.v1 else "kernel-old")
    KERNELS.mkdir(parents=True, exist_ok=True)
    with open(KERNELS / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not directory.exists():
            package = _choose(kind)
            if not (KERNELS / package).exists():
                _download(package)
            # The link keeps the choice, so later runs need neither apt nor the network.
            directory.unlink(missing_ok=True)
            directory.symlink_to(package)
    return directory


def _version(package: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", package)]


def _choose(kind: Kind) -> str:
    found = subprocess.check_output(["apt-cache", "search", "--names-only", "^linux-image-[0-9]"], text=True)
    # The cloud kernels lack 9p, and names with two numbers are metapackages.
    names: list[str] = re.findall(
        r"^(linux-image-\d+\.\d+\.\d+(?:-\d+|\+\w+|\+\w+\+\d+)?-amd64) ", found, re.MULTILINE
    )
    if not names:
        raise RuntimeError("apt knows no linux-image-*-amd64 package: run apt-get update")
    old = [name for name in names if _version(name) < FIRST_NEW]
    if kind.v1 and not old:
        raise NoKernel("this Debian has only kernels from 6.12 on, which it builds without v1 cpusets")
    return max(names if kind.new_kernel or not old else old, key=_version)


def _download(package: str) -> None:
    with tempfile.TemporaryDirectory(dir=KERNELS) as scratch:
        apt = ["apt-get", "-qq", "-o", "APT::Sandbox::User=root", "download", package]
        subprocess.run(apt, cwd=scratch, check=True)
        unpacked = Path(scratch, "unpacked")
        _unpack(next(Path(scratch).glob("*.deb")), unpacked)
        unpacked.rename(KERNELS / package)


def _unpack(deb: Path, into: Path) -> None:
    for directory in "modules", *SPARE_MODULES:
        (into / directory).mkdir(parents=True)
    with (
        subprocess.Popen(["dpkg-deb", "--fsys-tarfile", deb], stdout=subprocess.PIPE) as dpkg,
        tarfile.open(fileobj=dpkg.stdout, mode="r|") as archive,
    ):
        for member in archive:
            name = Path(member.name).name
            module = name.partition(".ko")[0]
            if name.startswith("vmlinuz"):
                target = into / "vmlinuz"
            elif ".ko" in name and module in PLACES:
                target = into / PLACES[module]
            else:
                continue
            if member.isfile() and (file := archive.extractfile(member)):
                target.write_bytes(lzma.decompress(file.read()) if name.endswith(".xz") else file.read())
    if dpkg.returncode != 0:
        raise RuntimeError(f"dpkg-deb cannot unpack {deb.name}")
    (into / "vmlinuz").write_bytes(_without_xz((into / "vmlinuz").read_bytes()))


def _without_xz(image: bytes) -> bytes:
    """Unpacking itself from xz is a third of an emulated kernel's boot. QEMU boots the bare kernel too."""
    setup_sectors, payload_offset = image[0x1F1], int.from_bytes(image[0x248:0x24C], "little")
    payload = image[(setup_sectors + 1) * 512 + payload_offset :]
    return lzma.LZMADecompressor().decompress(payload) if payload.startswith(b"\xfd7zXZ") else image


if __name__ == "__main__":
    for each in KINDS.values():
        with contextlib.suppress(NoKernel):
            kernel_for(each)
