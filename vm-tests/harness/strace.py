"""Finds the system calls at which strace can kill a command or make it fail."""

import re
from collections import Counter
from itertools import groupby

from .guest import Guest

CHANGES = "mkdir,rmdir,rename,symlink,unlink,openat,write,flock,kill,pidfd_send_signal,bpf"


def changing_calls(guest: Guest, command: str) -> list[str]:
    """Runs the command, and returns strace's options for each of its system calls that changes something.

    The caller appends the fault, such as `:signal=KILL`. The options name a call by its place in a count,
    as in "the second write". Calls on a file are counted for that file alone. Otherwise every later number
    would shift when a job's end happens to need one more round of killing.
    """
    guest.run(f"strace -y -o /tmp/trace -e trace={CHANGES} {command}")
    seen: Counter[tuple[str, str]] = Counter()
    calls = []
    for name, arguments in re.findall(r"^(\w+)\((.*)", guest.read("/tmp/trace") or "", re.MULTILINE):
        path = re.match(r'(?:\d+<|"|AT_FDCWD\S* ")(/(?:run|sys|var)/[^">]+)', arguments)
        # On v1, the cgroup that probes the devices controller has a pid in its name, so its path changes.
        on_file = f"-P {path[1]} " if path and name != "symlink" and "/probe-" not in path[1] else ""
        seen.update({(name, ""), (name, on_file)})
        if name != "openat" or "O_RDONLY" not in arguments:
            calls.append(f"{on_file}-e trace={name} -e inject={name}:when={seen[name, on_file]}")
    return _without_long_repeats(calls)


def _without_long_repeats(calls: list[str]) -> list[str]:
    """Keeps only the first two and the last of over ten equal calls in a row.

    On v1, hiding GPUs takes over 150 writes to `devices.deny`. Trying a fault at each would take minutes.
    """
    kept = []
    for _, group in groupby(calls, key=lambda call: call.partition(":when=")[0]):
        repeats = list(group)
        kept += repeats if len(repeats) <= 10 else [*repeats[:2], repeats[-1]]
    return kept
