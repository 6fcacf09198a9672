"""QEMU's command line."""

import os
import re
from pathlib import Path

from .machine import ARM, Machine
from .systems import root_of

# Pointer authentication is slow to emulate, so the board gets a Cortex-A72, which lacks it.
ARM_BOARD = ["-machine", "virt,gic-version=3", "-accel", "tcg,thread=single", "-cpu", "cortex-a72"]


def command(machine: Machine, kernel: Path, initramfs: Path, console: Path, channel: int) -> list[str]:
    is_arm = machine.architecture == ARM
    root = root_of(machine)
    kernel_args = "console=ttyAMA0" if is_arm else "console=ttyS0"
    # norandmaps lets the emulator reuse its translations from one exec to the next.
    kernel_args += " quiet panic=-1 norandmaps nokaslr mitigations=off cryptomgr.notests"
    kernel_args += " init_on_alloc=0 nowatchdog audit=0 tsc=reliable no_timer_check"
    # These turn off background work and hardening, which would cost the emulator a fifth of its time.
    kernel_args += " numa_balancing=disable transparent_hugepage=never lsm=capability psi=0"
    kernel_args += " randomize_kstack_offset=off hardened_usercopy=off noautogroup rodata=off lpj=8000000"
    # isolcpus turns off load balancing, which spares the emulator many interrupts. A process then stays on
    # its CPU until something moves it.
    kernel_args += f" isolcpus=domain,1-{machine.cpus - 1}"
    return [
        # --pdeathsig ends the guest if the test run is killed.
        *("setpriv", "--pdeathsig", "KILL", f"qemu-system-{machine.architecture}"),
        *("-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-nic", "none"),
        *(ARM_BOARD if is_arm else _accelerator()),
        *_hardware(machine),
        *("-kernel", str(kernel / "vmlinuz"), "-initrd", str(initramfs)),
        *("-append", " ".join([kernel_args, f"kind={machine.kind}", *machine.kernel_args])),
        *("-serial", f"file:{console}"),
        *("-virtfs", f"local,path={root},mount_tag=host,security_model=none,readonly=on,multidevs=remap"),
        *("-device", "virtio-serial-pci,max_ports=2", "-chardev", f"socket,id=agent,fd={channel}"),
        *("-device", "virtserialport,chardev=agent"),
        *machine.qemu_args,
    ]


def link(descriptor: int, host_number: int) -> list[str]:
    """A network card whose cable is one end of a socket pair, so it reaches only the guest at the other."""
    card = f"virtio-net-pci,netdev=link,romfile=,mac=52:54:00:00:00:{host_number}"
    return ["-netdev", f"socket,id=link,fd={descriptor}", "-device", card]


def _accelerator() -> list[str]:
    # Some virtual machines have a /dev/kvm on which guests hang. Such machines lack the vmx or svm flag.
    has_flag = re.search(r"^flags.* (vmx|svm)\b", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    if has_flag and _opens("/dev/kvm"):
        return ["-accel", "kvm", "-cpu", "host"]
    # A guest has many more CPUs than the host. Emulating them all in one thread then starts processes
    # several times as fast as a thread for each.
    return ["-accel", "tcg,thread=single", "-cpu", "qemu64,vendor=GenuineIntel"]


def _opens(device: str) -> bool:
    try:
        os.close(os.open(device, os.O_RDWR))
    except OSError:
        return False
    return True


def _hardware(machine: Machine) -> list[str]:
    size = machine.megabytes_per_socket
    args = ["-smp", f"sockets={machine.sockets},cores={machine.cores},threads={machine.threads}"]
    args += ["-m", f"{size * (machine.sockets - len(machine.sockets_without_memory))}M"]
    for socket in range(machine.sockets):
        if socket in machine.sockets_without_memory:
            args += ["-numa", f"node,nodeid={socket}"]
        else:
            args += ["-object", f"memory-backend-ram,id=memory{socket},size={size}M"]
            args += ["-numa", f"node,nodeid={socket},memdev=memory{socket}"]
        args += ["-numa", f"cpu,node-id={socket},socket-id={socket}"]
    return args
