"""A node on which SELinux enforces Debian's policy.

The host's files have no labels, so the node is a small Debian of its own, which a guest enters by chroot.
`python3 -m harness.selinux` builds its image, as root. SELinux is never switched on outside the guest.
"""

import re
import shutil
import subprocess
import tempfile
import zlib
from pathlib import Path
from shlex import quote

from .guest import FIRST, OTHER_USER, UIDS, USER, Guest, Result
from .paths import CACHE, CHECKOUT
from .ssh import CLIENT, CONFIG, HOME

MODULE = CHECKOUT / "hooks/selinux/cpusetctl.cil"
DEBIAN = CACHE.resolve() / "root-selinux"
# The image has the module compiled into a second policy, so a change to the module needs a new image.
IMAGE = CACHE.resolve() / f"selinux-{zlib.crc32(MODULE.read_bytes()):08x}.img"
KERNEL_ARGS = ("lsm=selinux",)

ROOT = "/vm/selinux"
POLICY = "/etc/selinux/default"
LABEL = f"setfiles -F {POLICY}/contexts/files/file_contexts"
PROGRAMS = "/usr/bin/cpusetctl /usr/libexec/cpusetctl"


class EnforcingNode:
    """A real sshd runs in sshd_t, with Debian's own PAM file. The module isn't loaded at first."""

    def __init__(self, guest: Guest) -> None:
        self.guest = guest
        guest.load_modules("disk")
        guest.run(f"mkdir {ROOT}; cp {IMAGE} {ROOT}.img && mount -o loop {ROOT}.img {ROOT}")
        guest.run(
            f"mount -t selinuxfs none /sys/fs/selinux && cp -a --parents {PROGRAMS} {ROOT} && cd {ROOT} && "
            "mount --rbind /proc proc && mount --rbind /sys sys && mount --rbind /dev dev && "
            f"mount -t tmpfs -o mode=755 tmpfs run && mkdir run/sshd {HOME} && cp .{HOME}/key {HOME}"
        )
        self._debians_pam = guest.read(f"{ROOT}/etc/pam.d/sshd") or ""
        self.prepare(f"load_policy && {LABEL} /dev /run {PROGRAMS}")
        # The policy has no way from the agent's domain to sshd's, so sshd starts before it is enforced.
        self.prepare(f"runcon system_u:system_r:sshd_t:s0-s0:c0.c1023 /usr/sbin/sshd -f {HOME}/config")
        guest.write("/sys/fs/selinux/enforce", "1")

    def prepare(self, command: str) -> Result:
        """Runs a command as root in the agent's domain, which is quicker than a login."""
        return self.guest.run(f"chroot {ROOT} sh -c {quote(command)}")

    def login(self, command: str, user: str = USER, *, check: bool = True) -> Result:
        return self.guest.run(f"{CLIENT} {user}@{FIRST} {quote(command)}", check=check)

    def use_pam_lines(self, *stages: str) -> None:
        """Gives sshd the lines of docs/mpi.md for these stages, after Debian's own."""
        lines = re.findall(r"^(\w+)( .*pam_.*\n)", (CHECKOUT / "docs/mpi.md").read_text(), re.MULTILINE)
        ours = "".join(stage + rest for stage, rest in lines if stage in stages)
        self.guest.write(f"{ROOT}/etc/pam.d/sshd", self._debians_pam + ours)

    def load_module(self) -> None:
        """Has the effect of `semodule -i`, which would take a minute under emulation."""
        self.prepare(f"cp -r /with-module/. {POLICY} && load_policy")


def build() -> None:
    if not DEBIAN.exists():
        draft = DEBIAN.with_suffix(".new")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        packages = "--include=selinux-policy-default,policycoreutils,openssh-server"
        subprocess.run(["mmdebstrap", "--variant=essential", packages, "bookworm", draft], check=True)
        draft.rename(DEBIAN)
    with tempfile.TemporaryDirectory(dir=DEBIAN.parent) as scratch:
        root, image = Path(scratch, "root"), Path(scratch, "image")
        subprocess.run(["cp", "-a", DEBIAN, root], check=True)
        shutil.copy(MODULE, root)
        (root / HOME[1:]).mkdir(parents=True)
        (root / HOME[1:] / "config").write_text(CONFIG.replace(f"{HOME}/pid", "none"))
        script = f"""
            useradd -m -p '*' -u {UIDS[USER]} {USER}
            useradd -m -p '*' -u {UIDS[OTHER_USER]} {OTHER_USER}
            ssh-keygen -q -t ed25519 -N '' -f {HOME}/key
            mkdir -p /var/spool/torque/mom_priv/jobs
            cp -a {POLICY} /without-module
            semodule --noreload --install {MODULE.name}
            mv {POLICY} /with-module
            mv /without-module {POLICY}
            {LABEL} /
            chcon -R system_u:object_r:etc_t:s0 /vm
        """
        # setfiles needs /proc.
        chroot = ["unshare", "--fork", "--pid", f"--mount-proc={root}/proc", "chroot", str(root)]
        subprocess.run([*chroot, "sh", "-ec", script], check=True)
        subprocess.run(
            ["mke2fs", "-q", "-t", "ext4", "-O", "^has_journal", "-d", root, image, "320M"], check=True
        )
        image.rename(IMAGE)


if __name__ == "__main__":
    build()
