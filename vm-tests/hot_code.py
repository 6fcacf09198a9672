"""Prints the linker script that puts the code of a start and an end in one place: `hot_code.py PROGRAM`.

It runs those commands under callgrind in a guest, and leaves out of each function's name what differs
between compilers. PROGRAM needs its symbols.
"""

import re
import sys
from contextlib import closing
from pathlib import Path

from bench_start import JOBS, wire
from harness.guest import Guest
from harness.machine import Machine

HEAD = """/* Written by `make hot-code`: the functions that a start and an end run, linked side by side.
 * Scattered over the program, they cost each call some 25 more page faults. A name that is missing or
 * out of date only loses a little of that gain. */
SECTIONS { .text.hot : {"""
TAIL = "} } INSERT AFTER .text;"
HOOK = "--node tg036 --user user1 --exec-vnode '(tg036:ncpus=2)' 9.tg036"
CALLS = [
    "create 7.tg036 --exec-host tg036/4-11 --user user1",
    "attach 7.tg036 $(sleep 1000 >/dev/null 2>&1 & echo $!)",
    "destroy 7.tg036",
    f"prologue 8.tg036 user1 . . . . . {JOBS}/8.tg036.SC",
    "epilogue 8.tg036",
    f"hook begin --config /usr/share/doc/cpusetctl/cpusetctl.toml {HOOK}",
    f"hook end {HOOK}",
]


def patterns(profile: str) -> list[str]:
    """Of Rust's functions, in both its manglings. C's libraries have no section for each function."""
    names = re.findall(r"^fn=(_(?:ZN|R)[\w$.]+)", profile, re.MULTILINE)
    return sorted({re.sub(r"17h[0-9a-f]{16}E.*|Cs\w+?_|B\w{0,2}_|\.\d+$|$", "*", name) for name in names})


def main() -> None:
    callgrind = "valgrind -q --tool=callgrind --demangle=no --compress-strings=no --callgrind-out-file=/tmp/p"
    hot: list[str] = []
    with closing(Guest(Machine("v1"))) as guest:
        wire(guest)
        # The first start asks hwloc, which later ones don't.
        guest.run(f"cpusetctl {CALLS[0]}; cpusetctl {CALLS[2]}")
        for call in CALLS:
            guest.run(f"{callgrind} {Path(sys.argv[1]).resolve()} {call}")
            hot += patterns(guest.read("/tmp/p") or "")
    lines = [f"*(.text*.{re.sub(r'[*]+', '*', name)})" for name in hot]
    print(HEAD, *dict.fromkeys(lines), TAIL, sep="\n")


if __name__ == "__main__":
    main()
