"""What a guest is made of: its kind of cgroup hierarchy and its hardware."""

from dataclasses import dataclass

X86, ARM = "x86_64", "aarch64"


@dataclass(frozen=True)
class Kind:
    # The directory in which cpusetctl makes its `cgroup_parent`.
    root: str
    # The files of a cpuset that tell what the kernel really grants.
    cpus_file: str
    mems_file: str
    # Boot Debian's newest kernel. From 6.12 on, a process keeps its affinity when it joins a cpuset. The
    # other kinds get an older kernel, because Debian builds the new ones without v1 cpusets.
    new_kernel: bool = False
    v1: bool = False


KINDS = {
    "v1": Kind("/sys/fs/cgroup/cpuset", "cpuset.effective_cpus", "cpuset.effective_mems", v1=True),
    "legacy": Kind("/dev/cpuset", "effective_cpus", "effective_mems", v1=True),
    "v2": Kind("/sys/fs/cgroup", "cpuset.cpus.effective", "cpuset.mems.effective"),
    "v2-systemd": Kind(
        "/sys/fs/cgroup/cpusetctl.slice/cpusetctl.scope",
        "cpuset.cpus.effective",
        "cpuset.mems.effective",
        new_kernel=True,
    ),
}


# With these `kernel_args`, a v1 guest boots systemd, and systemd mounts the hierarchies.
V1_UNDER_SYSTEMD = ("with_systemd=1", "systemd.unified_cgroup_hierarchy=0")


@dataclass(frozen=True, order=True)
class Machine:
    """Each socket is one NUMA node. Tests with equal machines share one boot."""

    kind: str
    sockets: int = 2
    cores: int = 8
    threads: int = 1
    megabytes_per_socket: int = 1024
    sockets_without_memory: tuple[int, ...] = ()
    kernel_args: tuple[str, ...] = ()
    qemu_args: tuple[str, ...] = ()
    # The guest's cluster is OpenPBS, not Torque.
    openpbs: bool = False
    # The architecture's name is the one that `uname -m` prints.
    architecture: str = X86
    # The path of a Debian kernel package to boot, in place of the kind's own kernel.
    kernel_package: str = ""
    # A name in `systems.SYSTEMS`. The guest then has that system's root and kernel.
    system: str = ""

    @property
    def cpus(self) -> int:
        return self.sockets * self.cores * self.threads
