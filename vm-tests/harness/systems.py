"""Releases of Debian that a guest can have as its root, in place of the host's.

`python3 -m harness.systems [SUITE...]`, as root, builds them from Debian's mirror under target/vm.
"""

import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from .machine import Machine
from .paths import CACHE, CHECKOUT, ROOTS, newest_package

MIRROR = "http://deb.debian.org/debian"
COMMON = [
    *("busybox-static", "klibc-utils", "iproute2", "mount", "procps", "python3", "numactl", "strace"),
    *("systemd", "libpam-systemd", "dbus", "openssh-client", "openssh-server", "openmpi-bin"),
]
PACKAGES = {
    # guest/init takes /bin and /usr/bin for one directory, and usrmerge makes them so.
    "bullseye": [*COMMON, "usrmerge"],
    "trixie": [*COMMON, "podman", "crun", "uidmap", "dbus-user-session"],
}


@dataclass(frozen=True)
class System:
    suite: str
    # The kernel's series. The newest kernel of that series is taken.
    linux: str
    # The kernel comes from the suite's backports.
    is_backported: bool = False

    @property
    def root(self) -> Path:
        return CACHE / f"root-{self.suite}"

    @property
    def kernel_packages(self) -> list[Path]:
        return sorted(self.root.glob(f"kernels/linux-*-{self.linux}.*.deb"))


SYSTEMS = {
    "debian11": System("bullseye", "5.10"),
    "debian13": System("trixie", "6.12"),
    "debian13-backports": System("trixie", "7.3", is_backported=True),
}


def root_of(machine: Machine) -> Path:
    """The directory that the guest mounts read-only as its root, under a writable overlay."""
    return SYSTEMS[machine.system].root if machine.system else ROOTS[machine.architecture]


def package() -> Path | None:
    """The package of cpusetctl that these guests install."""
    return newest_package(CHECKOUT / "target", "deb")


def missing(name: str) -> str:
    """Says what has to be built before a guest with this system can boot. Empty if all is there."""
    system = SYSTEMS[name]
    if not system.root.exists():
        cure = f"python3 -m harness.systems {system.suite}"
        return f"there is no {system.root}: run `{cure}` in vm-tests, as root"
    if not system.kernel_packages:
        return f"the mirror had no Linux {system.linux} when {system.root} was built"
    return "" if package() else "there is no package to install: run `make deb`"


def build(suite: str) -> None:
    """Builds the suite's root unless it exists. A run that is killed leaves no half of it there."""
    systems = [system for system in SYSTEMS.values() if system.suite == suite]
    root = systems[0].root
    if root.exists():
        return
    draft = root.with_suffix(".new")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    suites = [suite, *(f"{suite}-backports" for system in systems if system.is_backported)]
    subprocess.run(
        [
            *("mmdebstrap", "--variant=apt", f"--include={','.join(PACKAGES[suite])}"),
            # apt's lists are kept, because the kernels are chosen from them.
            "--skip=cleanup/apt/lists",
            *(suite, str(draft), *(f"deb {MIRROR} {each} main" for each in suites)),
        ],
        check=True,
    )
    for system in systems:
        _download_kernel(draft, system.linux)
    draft.rename(root)


def _download_kernel(root: Path, series: str) -> None:
    """Puts the packages of the series' newest kernel into the root's /kernels, and installs none."""
    options = ["-o", f"Dir={root}", "-o", "APT::Sandbox::User=root"]
    names = subprocess.check_output(["apt-cache", *options, "pkgnames", "linux-"], text=True).split()
    image = rf"linux-image-({re.escape(series)}\.\d+(?:-\d+|\+deb\d+)-amd64)"
    releases = [match[1] for name in names if (match := re.fullmatch(image, name))]
    if not releases:
        print(f"the mirror has no Linux {series}, so its tests will be skipped", file=sys.stderr)
        return
    release = max(releases, key=lambda name: [int(number) for number in re.findall(r"\d+", name)])
    # Newer kernels are split into two packages, and their linux-image only depends on those.
    parts = ["binary", "modules"] if f"linux-binary-{release}" in names else ["image"]
    (root / "kernels").mkdir(exist_ok=True)
    download = ["apt-get", "-qq", *options, "download", *(f"linux-{part}-{release}" for part in parts)]
    subprocess.run(download, cwd=root / "kernels", check=True)


if __name__ == "__main__":
    if set(sys.argv[1:]) - set(PACKAGES):
        sys.exit(f"the suites are {' and '.join(PACKAGES)}")
    if not shutil.which("mmdebstrap"):
        sys.exit("mmdebstrap is missing: apt-get install mmdebstrap")
    for each in sys.argv[1:] or PACKAGES:
        build(each)
