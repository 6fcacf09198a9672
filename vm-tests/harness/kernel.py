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

from .machine import ARM, KINDS, Kind, Machine
from .paths import CACHE
from .systems import SYSTEMS

# The modules that a guest needs to boot, in the order of loading. A module is skipped if the kernel's package
# lacks it, since the kernel then has it built in or doesn't need it.
MODULES = [
    *("virtio_ring", "virtio", "virtio_pci_legacy_dev", "virtio_pci_modern_dev", "virtio_pci"),
    *("virtio_console", "netfs", "fscache", "9pnet", "9pnet_virtio", "9p", "overlay", "veth"),
]
# The modules that a test loads when it needs them, by purpose and in the order of loading.
SPARE_MODULES = {
    "swap": ["zsmalloc", "lzo_compress", "lzo-rle", "lz4_compress", "lz4hc_compress", "zram"],
    "gpu": ["drm", "drm_kms_helper", "drm_shmem_helper", "virtio_dma_buf", "virtio-gpu"],
    "disk": ["loop", "crc16", "crc32c_generic", "mbcache", "jbd2", "ext4"],
    "link": ["failover", "net_failover", "virtio_net"],
}
PLACES = {
    module: f"{directory}/{index:02}-{module}.ko"
    for directory, modules in {"modules": MODULES, **SPARE_MODULES}.items()
    for index, module in enumerate(modules)
}
# Only the listed modules are kept from a package. So the directory is named after the lists, and a change to
# them causes a new download.
KERNELS = CACHE / f"{zlib.crc32(repr(PLACES).encode()):08x}"
# From this version on, Debian builds its kernels without v1 cpusets.
FIRST_NEW = [6, 12]


class NoKernel(Exception):
    """This Debian offers no kernel for that kind of guest."""


def kernel_for(machine: Machine) -> Path:
    """Returns a directory with `vmlinuz`, `modules/` and a directory for each purpose in SPARE_MODULES."""
    kind = KINDS[machine.kind]
    given = [Path(machine.kernel_package)] if machine.kernel_package else []
    if machine.system:
        given = SYSTEMS[machine.system].kernel_packages
    architecture = "arm64" if machine.architecture == ARM else "amd64"
    choice = "new" if kind.new_kernel else "v1" if kind.v1 else "old"
    directory = KERNELS / (given[0].stem if given else f"kernel-{choice}-{architecture}")
    KERNELS.mkdir(parents=True, exist_ok=True)
    with open(KERNELS / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if directory.exists():
            return directory
        if given:
            _keep(given, directory)
        else:
            package = _choose(kind, architecture)
            if not (KERNELS / package).exists():
                _download(package, architecture)
            # The link records which package was chosen, so later runs need neither apt nor the network.
            directory.unlink(missing_ok=True)
            directory.symlink_to(package)
    return directory


def _version(package: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", package)]


def _choose(kind: Kind, architecture: str) -> str:
    found = subprocess.check_output(["apt-cache", "search", "--names-only", "^linux-image-[0-9]"], text=True)
    # The cloud kernels lack 9p, and names with two numbers are metapackages.
    names: list[str] = re.findall(
        rf"^(linux-image-\d+\.\d+\.\d+(?:-\d+|\+\w+|\+\w+\+\d+)?-{architecture}) ", found, re.MULTILINE
    )
    if not names:
        cure = f"dpkg --add-architecture {architecture}; apt-get update"
        raise RuntimeError(f"apt knows no linux-image-*-{architecture} package: run `{cure}`")
    old = [name for name in names if _version(name) < FIRST_NEW]
    if kind.v1 and not old:
        raise NoKernel("this Debian has only kernels from 6.12 on, which it builds without v1 cpusets")
    return max(names if kind.new_kernel or not old else old, key=_version)


def _download(package: str, architecture: str) -> None:
    with tempfile.TemporaryDirectory(dir=KERNELS) as scratch:
        apt = ["apt-get", "-qq", "-o", "APT::Sandbox::User=root", "download", f"{package}:{architecture}"]
        subprocess.run(apt, cwd=scratch, check=True)
        _keep(list(Path(scratch).glob("*.deb")), KERNELS / package)


def _keep(debs: list[Path], directory: Path) -> None:
    """Unpacks a kernel's packages into `directory`. A run that is killed leaves no half of them there."""
    with tempfile.TemporaryDirectory(dir=KERNELS) as scratch:
        unpacked = Path(scratch, "unpacked")
        for purpose in "modules", *SPARE_MODULES:
            (unpacked / purpose).mkdir(parents=True)
        for deb in debs:
            _unpack(deb, unpacked)
        (unpacked / "vmlinuz").write_bytes(_without_xz((unpacked / "vmlinuz").read_bytes()))
        unpacked.rename(directory)


def _unpack(deb: Path, into: Path) -> None:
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


def _without_xz(image: bytes) -> bytes:
    """Returns the kernel without its xz compression, a form that QEMU can boot too.

    An emulated kernel would spend a third of its boot on unpacking itself.
    """
    setup_sectors, payload_offset = image[0x1F1], int.from_bytes(image[0x248:0x24C], "little")
    payload = image[(setup_sectors + 1) * 512 + payload_offset :]
    return lzma.LZMADecompressor().decompress(payload) if payload.startswith(b"\xfd7zXZ") else image


if __name__ == "__main__":
    for each in KINDS:
        with contextlib.suppress(NoKernel):
            kernel_for(Machine(each))
