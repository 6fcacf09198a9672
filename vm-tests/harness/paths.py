"""Where things are on the host."""

import os
from pathlib import Path

from .machine import ARM, X86

CHECKOUT = Path(__file__).resolve().parents[2]
GUEST_FILES = CHECKOUT / "vm-tests/guest"
CACHE = CHECKOUT / "target/vm"
STAGE = Path(os.environ.get("CPUSETCTL_STAGE") or CHECKOUT / "target/stage")
STAGES = {X86: STAGE, ARM: CHECKOUT / f"target/stage-{ARM}"}
# What a guest has below its overlay.
ROOTS = {X86: Path("/"), ARM: CACHE / f"root-{ARM}"}
