"""Real OpenPBS on two guests that have their own kernels and hardware, and share only a link."""

import socket
from contextlib import ExitStack, closing

from .guest import FIRST, SISTER, TIME_LIMIT, Guest, Link, Result
from .machine import Machine


class Pair(Guest):
    """Two guests that look like the single guest that `OpenPbs` expects.

    This object is the first host. It passes the sister's commands and files on to the second guest.
    """

    def __init__(self, machines: tuple[Machine, Machine]) -> None:
        with ExitStack() as stack:
            ours, theirs = map(stack.enter_context, socket.socketpair(type=socket.SOCK_DGRAM))
            self.sister = stack.enter_context(closing(Guest(machines[1], Link(theirs, 37))))
            self.sister.write("/proc/sys/kernel/hostname", SISTER)
            super().__init__(machines[0], Link(ours, 36))
            self._rest = stack.pop_all()

    def close(self) -> None:
        super().close()
        if hasattr(self, "_rest"):
            self._rest.close()

    def run(
        self,
        command: str,
        *,
        user: str = "root",
        host: str = FIRST,
        check: bool = True,
        limit: float = TIME_LIMIT,
    ) -> Result:
        return Guest.run(self._of(host), command, user=user, check=check, limit=limit)

    def read(self, path: str, *, host: str = FIRST) -> str | None:
        return Guest.read(self._of(host, path), path)

    def write(self, path: str, text: str, *, mode: int = 0o644, host: str = FIRST) -> None:
        Guest.write(self._of(host, path), path, text, mode=mode)

    def glob(self, pattern: str, *, host: str = FIRST) -> list[str]:
        return Guest.glob(self._of(host, pattern), pattern)

    def _of(self, host: str, path: str = "") -> Guest:
        return self.sister if host == SISTER or path.startswith("/var/spool/pbs-sister") else self
