"""Where things are on the host."""

import os
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
GUEST_FILES = CHECKOUT / "vm-tests/guest"
CACHE = CHECKOUT / "target/vm"
STAGE = Path(os.environ.get("CPUSETCTL_STAGE") or CHECKOUT / "target/stage")
