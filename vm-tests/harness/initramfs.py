"""The guest's first file system.

The image carries `guest/`, and the staged tree or the package. So a guest works even if it can't see the
checkout, as when the checkout is under /tmp.
"""

import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from . import systems
from .kernel import SPARE_MODULES
from .machine import X86, Machine
from .paths import GUEST_FILES, ROOTS, STAGES


def missing(architecture: str) -> str:
    """Says what has to be built before a guest of this architecture can boot. Empty if all is there."""
    stage, root = STAGES[architecture], ROOTS[architecture]
    if not (stage / "usr/bin/cpusetctl").exists():
        if architecture == X86:
            return f"{stage} has no usr/bin/cpusetctl: run `make stage`, or set CPUSETCTL_STAGE"
        return f"{stage} has no usr/bin/cpusetctl: run `make stage TRIPLE={architecture}-unknown-linux-gnu`"
    return "" if root.exists() else f"there is no {root}: run `make arm-root`"


def build(kernel: Path, scratch: Path, machine: Machine) -> Path:
    architecture = machine.architecture
    if reason := systems.missing(machine.system) if machine.system else missing(architecture):
        raise RuntimeError(reason)
    tree = scratch / "initramfs"
    shutil.copytree(kernel / "modules", tree / "modules")
    shutil.copy(systems.root_of(machine) / "bin/busybox", tree)
    shutil.copy(GUEST_FILES / "init", tree)
    built = scratch / "built"
    shutil.copytree(GUEST_FILES, built)
    # The Python modules are compiled here, because that would take seconds in each guest.
    subprocess.run([*_python(machine), "-m", "compileall", "-b", "-q", "-d", GUEST_FILES, built], check=True)
    for module in list(built.rglob("*.py")):
        module.unlink()
    cc = "cc" if architecture == X86 else f"{architecture}-linux-gnu-gcc"
    subprocess.run([cc, "-static", "-s", "-o", "client", "client.c"], cwd=built / "stand_in", check=True)
    for directory in SPARE_MODULES:
        shutil.copytree(kernel / directory, built / "modules" / directory)
    with tarfile.open(tree / "files.tar", "w") as archive:
        if machine.system:
            archive.add(str(systems.package()), "vm/cpusetctl.deb")
        else:
            _add_files(archive, STAGES[architecture], Path("."))
        _add_files(archive, built, Path("vm"), mode=0o755)
    names = "\n".join(str(path.relative_to(tree)) for path in sorted(tree.rglob("*")))
    image = scratch / "initramfs.cpio"
    with open(image, "wb") as output:
        cpio = ["/bin/busybox", "cpio", "-o", "-H", "newc"]
        subprocess.run(cpio, cwd=tree, input=names.encode(), stdout=output, check=True)
    return image


def _python(machine: Machine) -> list[str]:
    """The command that runs the guest's version of Python on the host. Bytecode suits only one version."""
    if not machine.system:
        return [sys.executable]
    usr = systems.root_of(machine) / "usr"
    libraries = usr / "lib/x86_64-linux-gnu"
    loader = [f"{libraries}/ld-linux-x86-64.so.2", "--library-path", str(libraries)]
    return ["env", f"PYTHONHOME={usr}", *loader, f"{usr}/bin/python3", "-BS"]


def _add_files(archive: tarfile.TarFile, source: Path, target: Path, mode: int | None = None) -> None:
    """Adds the files under `source`, all owned by root.

    Directories get no entry, so that unpacking doesn't change the mode of a directory such as /usr.
    """

    def as_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.uid = member.gid = 0
        member.uname = member.gname = "root"
        member.mode = mode or member.mode
        return member

    for path in source.rglob("*"):
        if path.is_symlink() or path.is_file():
            archive.add(path, str(target / path.relative_to(source)), filter=as_root)
