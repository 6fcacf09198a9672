"""Where things are on the host."""

import os
from pathlib import Path

from .machine import ARM, X86

CHECKOUT = Path(__file__).resolve().parents[2]
GUEST_FILES = CHECKOUT / "vm-tests/guest"
CACHE = CHECKOUT / "target/vm"
STAGE = Path(os.environ.get("CPUSETCTL_STAGE") or CHECKOUT / "target/stage")
STAGES = {X86: STAGE, ARM: CHECKOUT / f"target/stage-{ARM}"}
# The root of a guest that names no system of its own.
ROOTS = {X86: Path("/"), ARM: CACHE / f"root-{ARM}"}


def newest_package(directory: Path, kind: str) -> Path | None:
    """`kind` is `deb` or `rpm`."""
    return max(directory.glob(f"cpusetctl*.{kind}"), key=lambda path: path.stat().st_mtime, default=None)
