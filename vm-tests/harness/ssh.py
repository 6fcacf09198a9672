"""A real sshd, with the PAM lines of docs/mpi.md."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from shlex import quote

from .guest import FIRST, USER, Guest, Result
from .job import STATUS
from .node import Placement
from .paths import CHECKOUT

HOME = "/vm/ssh"
PROGRAM = "/usr/bin/cpusetctl"
CONFIG = f"""HostKey {HOME}/key
AuthorizedKeysFile {HOME}/key.pub
PidFile {HOME}/pid
StrictModes no
UsePAM yes
KexAlgorithms curve25519-sha256
"""
CLIENT = f"ssh -n -F none -i {HOME}/key -o BatchMode=yes -o StrictHostKeyChecking=no"
CLIENT += " -o UserKnownHostsFile=/dev/null"
# Minimal units for logind and D-Bus. Debian's own units would start the rest of the host's system too.
# user@.service does nothing, because no test needs a user's own systemd.
UNITS = {
    "dbus.socket": "[Socket]\nListenStream=/run/dbus/system_bus_socket",
    "dbus.service": "Requires=dbus.socket\n[Service]\nType=notify\n"
    "ExecStart=/usr/bin/dbus-daemon --system --address=systemd: --nofork --nopidfile --systemd-activation",
    "systemd-logind.service": "Requires=dbus.service\nAfter=dbus.service\n[Service]\n"
    "BusName=org.freedesktop.login1\nExecStart=/lib/systemd/systemd-logind",
    "user-runtime-dir@.service": "StopWhenUnneeded=yes\n[Service]\nType=oneshot\nRemainAfterExit=yes\n"
    "ExecStart=/lib/systemd/systemd-user-runtime-dir start %i\n"
    "ExecStop=/lib/systemd/systemd-user-runtime-dir stop %i",
    "user@.service": "Requires=user-runtime-dir@%i.service\nAfter=user-runtime-dir@%i.service\n"
    "[Service]\nType=oneshot\nRemainAfterExit=yes\nExecStart=/bin/true",
}


class Sshd:
    def __init__(self, guest: Guest, host: str) -> None:
        self.guest = guest
        self.host = host
        if not guest.glob(HOME):
            guest.run(f"mkdir {HOME}; ssh-keygen -q -t ed25519 -N '' -f {HOME}/key")
        _add_user(guest, host, "sshd", 100)
        guest.write(f"{HOME}/config", CONFIG)
        self.configure()
        guest.run(f"mkdir -p /run/sshd; /usr/sbin/sshd -f {HOME}/config", host=host)

    def configure(self, *, refuse: bool = False, program: str = PROGRAM, site: str = "") -> None:
        """Writes sshd's PAM file. `site` has the site's own lines, which come before cpusetctl's."""
        manual = (CHECKOUT / "docs/mpi.md").read_text().replace(PROGRAM, program)
        ours = re.findall(rf"^(?:session{'|account' if refuse else ''}) .*pam_.*\n", manual, re.MULTILINE)
        base = "".join(f"{stage} required pam_permit.so\n" for stage in ("auth", "account", "session"))
        self.guest.write("/etc/pam.d/sshd", base + site + "".join(ours), host=self.host)

    @contextmanager
    def trusting(self, user: str) -> Iterator[None]:
        """Within the block, the user's plain `ssh HOST` logs in without a password, as MPI launchers need."""
        own = f"/vm/home/{user}/.ssh"
        self.guest.run(f"mkdir {own}; cp {HOME}/key {own}/id_ed25519")
        self.guest.write(f"{own}/config", "BatchMode yes\nStrictHostKeyChecking no\nLogLevel ERROR\n")
        self.guest.run(f"chown -R {user} {own}")
        try:
            yield
        finally:
            self.guest.remove(own)

    def close(self) -> None:
        self.guest.run(f"kill $(cat {HOME}/pid)")

    def run(self, command: str, user: str = USER, *, check: bool = True) -> Result:
        return self.guest.run(self._client(command, user), check=check)

    def spawn(self, command: str, user: str = USER) -> int:
        """Returns the client's pid."""
        return self.guest.spawn(f"exec {self._client(command, user)}")

    def placement(self, user: str = USER) -> Placement:
        return Placement.of_status(self.run(STATUS, user).stdout)

    def _client(self, command: str, user: str) -> str:
        return f"{CLIENT} {user}@{self.host} {quote(command)}"


@contextmanager
def logind(guest: Guest) -> Iterator[None]:
    """The real logind and D-Bus, on the first host."""
    _add_user(guest, FIRST, "messagebus", 102)
    for name, text in UNITS.items():
        guest.write(f"/run/systemd/system/{name}", f"[Unit]\nDefaultDependencies=no\n{text}\n")
    guest.run("systemctl daemon-reload && systemctl start systemd-logind")
    try:
        yield
    finally:
        guest.run("systemctl stop systemd-logind dbus.socket dbus.service")


@contextmanager
def systems_own_sshd(guest: Guest) -> Iterator[Sshd]:
    """An sshd on the first host of a system of its own, whose PAM file has `pam_systemd` as it is shipped."""
    shipped = guest.read("/etc/pam.d/sshd") or ""
    sshd = Sshd(guest, FIRST)
    try:
        sshd.configure(site=shipped)
        yield sshd
    finally:
        sshd.close()
        guest.write("/etc/pam.d/sshd", shipped)
        # A user's own systemd would outlive the last login by ten seconds.
        guest.run("systemctl stop 'user-*.slice'")


def _add_user(guest: Guest, host: str, name: str, uid: int) -> None:
    passwd = guest.read("/etc/passwd", host=host) or ""
    if f"\n{name}:" not in passwd:
        guest.write("/etc/passwd", f"{passwd}{name}:x:{uid}:{uid}::/:/bin/false\n", host=host)
